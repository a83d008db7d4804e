"""trimkit's default int8 files beside other tools': error, latency and cost.

Every tool gets the same float model, calibration samples and test samples. Other tools' files and all
scores are kept in runs/benchmarks/int8, so a second call only quantizes with trimkit and times again.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean

import int8_peers as peers
import numpy as np
from common import (
    create_workspace,
    get_asset_path,
    measure_latencies,
    print_table,
    run_in_new_process,
    run_trimkit,
)

import trimkit
from trimkit.algorithms.metrics.classification import compute_kl_divergence, to_probabilities
from trimkit.core import manifest
from trimkit.core.parallel import parallel_map
from trimkit.data.dataset import Dataset
from trimkit.data.prepare import prepare_dataset
from trimkit.formats.model_file import ModelFile
from trimkit.formats.model_info import summarize_layers
from trimkit.options.data import DataOptions
from trimkit.stages.quantize.calibration_data import select_calibration_samples

DEVELOPMENT_MODELS = [
    "resnet18.a1_in1k",
    "resnet50.tv_in1k",
    "mobilenetv2_100.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "efficientnet_b0.ra_in1k",
    "deit_tiny_patch16_224.fb_in1k",
]
UNSEEN_MODELS = ["resnet50.a1_in1k", "mobilenetv3_large_100.ra_in1k"]
ONNX_PEERS = [
    peers.quantize_onnxruntime_default,
    peers.quantize_onnxruntime_per_channel,
    peers.quantize_onnxruntime_percentile,
    peers.quantize_nncf_mixed,
]


@dataclass
class FileResult:
    tool: str
    kl: float
    accuracy: float | None
    file: ModelFile
    milliseconds: float = 0


@dataclass
class BenchmarkCase:
    name: str
    model: dict
    data: dict
    format: str
    peers: list

    @cached_property
    def directory(self) -> Path:
        return create_workspace(f"int8/{self.name}.{self.format}")

    def create_recipe(self, *stages):
        return {"name": "case", "data": self.data, "model": self.model, "stages": list(stages)}

    def export_float(self) -> None:
        formats = [self.format, "native"] if peers.quantize_tflite_converter in self.peers else [self.format]
        recipe = self.create_recipe({"stage": "export", "formats": formats})
        run = trimkit.run(recipe, self.directory / "float", quiet=True)
        shutil.copy(run.folder / (run.artifacts[0]["path"] + ".json"), self.directory / "manifest.json")

    @cached_property
    def float_files(self) -> list[Path]:
        """The file in the case's format, then any native one."""
        if not (self.directory / "manifest.json").exists():
            self.export_float()
        artifacts = json.loads((self.directory / "float/results.json").read_bytes())["artifacts"]
        return [self.directory / "float" / artifact["path"] for artifact in artifacts]

    @cached_property
    def file_manifest(self) -> manifest.Manifest:
        return manifest.read_manifest(self.float_files[0])

    @cached_property
    def dataset(self) -> Dataset:
        shutil.rmtree(self.directory / "data", ignore_errors=True)
        prepare_dataset(
            DataOptions.model_validate(self.data), self.directory / "data", manifest=self.file_manifest
        )
        return Dataset.open(self.directory / "data")

    @cached_property
    def test_batches(self) -> list:
        """Decoded once for all the files."""
        test, signature = self.dataset.test, self.file_manifest.get_signature()
        return [
            signature.bind_inputs(batch)
            for batch in test.iter_batches(1 if test.nbytes_per_sample > 100_000 else 64)
        ]

    def quantize_with(self, tool, target: Path) -> float:
        """Return the seconds that another tool took, with reading its samples as trimkit does."""
        signature = self.file_manifest.get_signature()
        rows = select_calibration_samples(self.dataset, signature, None, 0).to_model_layout(signature)
        with tempfile.TemporaryDirectory() as scratch:
            start = time.perf_counter()
            (samples,) = rows.take(np.arange(len(rows)))
            read_seconds = time.perf_counter() - start
            np.save(path := Path(scratch, "samples.npy"), samples)
            arguments = (tool, self.float_files[-1], target, self.file_manifest.inputs[0].name, path)
            return read_seconds + run_in_new_process(peers.time_quantizer, *arguments)

    def quantize(self, **options) -> tuple[Path, float | None, float]:
        """Return trimkit's file, its quantize stage's seconds unless cached, and the peak gigabytes."""
        self.export_float()
        export = {"stage": "export", "formats": [self.format], "from": "int8"}
        if peers.quantize_ai_edge in self.peers:
            export["io"] = "integer"  # As its files have: they leave rounding the input to the caller.
        directory = self.directory / "-".join(["trimkit", *map(str, options.values())])
        recipe = self.directory / "recipe.json"
        recipe.write_text(
            json.dumps(self.create_recipe({"stage": "quantize", "name": "int8", **options}, export))
        )
        log, gigabytes = run_trimkit("run", recipe, "--out", directory)
        seconds = re.search(r"quantize int8 .* ([\d.]+) s", log)
        return next(directory.glob(f"*/int8.{self.format}")), seconds and float(seconds[1]), gigabytes

    def predict_probabilities(self, path: Path) -> np.ndarray:
        cache_path = self.directory / f"{hashlib.sha256(path.read_bytes()).hexdigest()}.npy"
        if not cache_path.exists():
            file = ModelFile(path, self.file_manifest.get_signature(), threads=1)
            map_batches = (
                parallel_map if self.format == "onnx" else map
            )  # A LiteRT interpreter serves one thread.
            outputs = np.concatenate(list(map_batches(file.predict, self.test_batches)))
            np.save(cache_path, to_probabilities(outputs, file.signature.outputs[0].kind).astype(np.float32))
        return np.load(cache_path)

    def score_file(self, tool: str, path: Path) -> FileResult:
        actual, labels = self.predict_probabilities(path), self.dataset.test.labels
        error = compute_kl_divergence(self.predict_probabilities(self.float_files[0]), actual)
        accuracy = None if labels is None else 100 * float(np.mean(actual.argmax(axis=1) == labels))
        return FileResult(
            tool, error, accuracy, ModelFile(path, self.file_manifest.get_signature(), threads=1)
        )

    def score_peers(self) -> list[FileResult]:
        """Return the float file's result, then each other tool's."""
        results = [self.score_file("float", self.float_files[0])]
        for tool in self.peers:
            path = self.directory / f"{tool.__name__}.{self.format}"
            if not path.exists():
                self.quantize_with(tool, path)
            results.append(self.score_file(tool.__name__.removeprefix("quantize_").replace("_", " "), path))
        return results

    def compare_files(self) -> list[FileResult]:
        """Return the results of `score_peers` and then trimkit's, timed interleaved."""
        path, seconds, gigabytes = self.quantize()
        results = [*self.score_peers(), self.score_file("trimkit", path)]
        for result, latency_ms in zip(
            results, measure_latencies([item.file for item in results]), strict=True
        ):
            result.milliseconds = latency_ms
        integer_fraction = summarize_layers(results[-1].file.inspect_model())["integer_share"]
        cost = f"{seconds:.0f} s and {gigabytes:.1f} GB" if seconds else "nothing (cached)"
        print(f"{self.name}: trimkit's file is {integer_fraction:.0%} integer; quantizing took {cost}")
        rows = (
            [
                result.tool,
                f"{result.kl:.3g}",
                f"{result.accuracy or np.nan:.2f}",
                f"{result.milliseconds:.3g}",
                result.file.path.stat().st_size,
            ]
            for result in results
        )
        print_table(["Tool", "KL", "Accuracy", "ms", "Bytes"], rows)
        return results


def create_timm_case(name: str, format_name: str = "onnx", tools=ONNX_PEERS) -> BenchmarkCase:
    root = get_asset_path("data/imagenet")
    data = {"source": "images", "path": str(root), "classes": str(root / "classes.txt")}
    return BenchmarkCase(name, {"pretrained": f"timm:{name}"}, data, format_name, tools)


def list_tflite_cases() -> list[BenchmarkCase]:
    pixels = {"scale": 1 / 255}
    # The wake-word model's own data is unavailable, so it runs on unlabeled photographs.
    photographs = create_workspace("int8/photographs")
    for path in get_asset_path("data/imagenet").glob("*/*/*"):
        link = photographs / path.parents[1].name / path.name
        link.parent.mkdir(exist_ok=True)
        link.exists() or link.symlink_to(path)
    keras_models = {
        "cifar10_resnet8.h5": {"source": "arrays", "path": str(get_asset_path("data/cifar10.npz"))},
        "fashion_cnn.keras": {
            "source": "arrays",
            "path": "/usr/share/datasets/fashion-mnist",
            "preprocess": [pixels],
        },
        "wake_words_mobilenet.h5": {
            "source": "images",
            "path": str(photographs),
            "preprocess": [{"resize": [96, 96]}, pixels],
        },
    }
    return [
        *(
            BenchmarkCase(
                name,
                {"file": str(get_asset_path(f"models/{name}"))},
                data,
                "tflite",
                [peers.quantize_tflite_converter],
            )
            for name, data in keras_models.items()
        ),
        *(create_timm_case(name, "tflite", [peers.quantize_ai_edge]) for name in DEVELOPMENT_MODELS[2:4]),
    ]


def benchmark_onnx(names: list[str], tools: list) -> None:
    rows, errors, speeds = [], [], []
    for name in names:
        reference, *peer_results, trimkit_result = create_timm_case(name, tools=tools).compare_files()
        best = min(peer_results, key=lambda result: result.kl)
        accurate = [
            result.milliseconds for result in peer_results if result.accuracy >= reference.accuracy - 1
        ]
        errors.append(trimkit_result.kl / best.kl)
        speeds.append(peer_results[0].milliseconds / trimkit_result.milliseconds)
        times = (
            f"{trimkit_result.milliseconds / peer:.2f}"
            for peer in (reference.milliseconds, min(accurate, default=np.nan))
        )
        rows.append(
            [
                name,
                f"{trimkit_result.kl:.4f}",
                f"{best.kl:.4f} ({best.tool})",
                f"{errors[-1]:.2f}",
                f"{trimkit_result.milliseconds:.2f}",
                f"{speeds[-1]:.2f}",
                *times,
            ]
        )
    rows.append(
        [
            "Geometric mean",
            "",
            "",
            f"{geometric_mean(errors):.2f}",
            "",
            f"{geometric_mean(speeds):.2f}",
            "",
            "",
        ]
    )
    header = ["Model", "KL", "Best other KL", "KL ratio", "ms", "Speed-up on onnxruntime's default"]
    print_table([*header, "Time over float's", "Time over the fastest accurate peer's"], rows)


def benchmark_tflite() -> None:
    rows = []
    for case in list_tflite_cases():
        _, peer, trimkit_result = case.compare_files()
        reference = case.predict_probabilities(case.float_files[0])
        has_softmax = case.file_manifest.output.kind == "probabilities"
        floor = (
            f"{compute_kl_divergence(reference, np.rint(reference * 256).clip(0, 255) / 256):.3g}"
            if has_softmax
            else ""
        )
        figures = (
            trimkit_result.kl,
            peer.kl,
            trimkit_result.kl / peer.kl,
            trimkit_result.milliseconds,
            peer.milliseconds,
        )
        rows.append([case.name, peer.tool, *(f"{figure:.3g}" for figure in figures), floor])
    print_table(
        ["Model", "Other tool", "KL", "Its KL", "KL ratio", "ms", "Its ms", "KL of an int8 softmax alone"],
        rows,
    )


def benchmark_cost() -> None:
    rows = []
    for name in (DEVELOPMENT_MODELS[1], DEVELOPMENT_MODELS[2]):
        case = create_timm_case(name)
        with tempfile.TemporaryDirectory() as scratch:
            seconds = case.quantize_with(peers.quantize_onnxruntime_default, Path(scratch, "file.onnx"))
        rows += [[name, "onnxruntime default", f"{seconds:.1f}", ""]]
        rows += [[name, "effort: fast", *(f"{figure:.1f}" for figure in case.quantize(effort="fast")[1:])]]
    # Only the validation directory has enough images for calibration; nothing is scored here.
    case = create_timm_case(DEVELOPMENT_MODELS[2])
    case.data |= {
        "path": str(get_asset_path("data/imagenet/val")),
        "split": {"test": 0.005, "validation": 0.005},
    }
    case.name += "-memory"
    for count in (128, 1280):
        rows += [
            [
                DEVELOPMENT_MODELS[2],
                f"{count} images",
                *(f"{figure:.1f}" for figure in case.quantize(calibration_samples=count)[1:]),
            ]
        ]
    print_table(["Model", "Quantizer", "Seconds", "Peak GB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["onnx", "unseen", "tflite", "cost", "peers"])
    parser.add_argument("models", nargs="*", help="timm names, in place of the benchmark's own")
    parser.add_argument("--quick", action="store_true", help="of the ONNX peers, only onnxruntime's default")
    arguments = parser.parse_args()
    if arguments.benchmark == "peers":
        for case in [
            *map(create_timm_case, arguments.models or DEVELOPMENT_MODELS + UNSEEN_MODELS),
            *list_tflite_cases(),
        ]:
            print(case.name, {result.tool: round(result.kl, 4) for result in case.score_peers()}, flush=True)
    elif arguments.benchmark in ("onnx", "unseen"):
        names = arguments.models or (DEVELOPMENT_MODELS if arguments.benchmark == "onnx" else UNSEEN_MODELS)
        benchmark_onnx(names, ONNX_PEERS[:1] if arguments.quick else ONNX_PEERS)
    else:
        with tempfile.TemporaryDirectory() as cache:
            if arguments.benchmark == "cost":
                os.environ["TRIMKIT_CACHE"] = cache
            benchmark_cost() if arguments.benchmark == "cost" else benchmark_tflite()


if __name__ == "__main__":
    main()
