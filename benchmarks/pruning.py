"""Accuracy, size and latency of pruned CIFAR-10 models.

    python benchmarks/pruning.py [resnet20] [peer] [resnet8] [sparse] [latency]

`peer` reads the files that `resnet20` left, and `latency` those of `resnet20` and `resnet8`.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from common import create_workspace, get_asset_path, measure_latencies, parse_benchmarks, print_table

import trimkit
from trimkit.core import manifest
from trimkit.formats.model_file import open_model_file

FORMATS = ("onnx", "tflite")
MLPERF_FILE = "models/cifar10_resnet8_int8.tflite"
NORMALIZATION_STEPS = [
    {"scale": 1 / 255},
    {"normalize": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}},
]


def create_cifar_data(preprocess: list) -> dict:
    return {"source": "arrays", "path": str(get_asset_path("data/cifar10.npz")), "preprocess": preprocess}


def create_recipe(model: str, stages: list[dict]) -> dict:
    if model == "resnet20":
        framework, data = "torch", create_cifar_data(NORMALIZATION_STEPS)
        source = {"architecture": "resnet20", "weights": str(get_asset_path("models/cifar10_resnet20.th"))}
    else:
        framework, data, source = (
            "keras",
            create_cifar_data([]),
            {"file": str(get_asset_path("models/cifar10_resnet8.h5"))},
        )
    # ResNet-8 has never seen a black border, so it is a poor teacher on padded crops.
    data["augment"] = [{"random_crop": {"padding": 4}}, "flip"] if model == "resnet20" else ["flip"]
    return {"frameworks": [framework], "data": data, "model": source, "stages": stages}


def prune_half(model: str, epochs: int, extra_stages: Sequence[dict] = ()) -> None:
    stages = [
        {"stage": "prune", "name": "half", "method": "channels", "macs": 0.5, "epochs": epochs},
        {"stage": "quantize", "name": "half-int8"},
        {"stage": "quantize", "name": "source-int8", "from": "source"},
        {"stage": "export", "formats": list(FORMATS)},
        *extra_stages,
        {"stage": "evaluate"},
    ]
    trimkit.run(create_recipe(model, stages), out=create_workspace(f"pruning/{model}"), quiet=True)


def read_artifacts(benchmark: str) -> dict[tuple[str, str], dict]:
    """Return the artifacts of an earlier run of `benchmark`, by model and format."""
    directory = create_workspace(f"pruning/{benchmark}")
    if not (directory / "results.json").exists():
        sys.exit(f"Run the benchmark `{benchmark}` first.")
    artifacts = json.loads((directory / "results.json").read_text())["artifacts"]
    return {
        (artifact["model"], artifact["format"]): artifact | {"path": directory / artifact["path"]}
        for artifact in artifacts
    }


def print_files(title: str, files: dict[str, dict]) -> None:
    """Compare files with the first."""
    first = next(iter(files.values()))
    rows = [
        (
            name,
            f"{file['metrics']['accuracy']:.2%}",
            f"{100 * (first['metrics']['accuracy'] - file['metrics']['accuracy']):.2f}",
            f"{file['macs'] / first['macs']:.1%}",
            f"{file['sparsity']:.1%}",
            f"{file['bytes']:,}",
            f"{file['bytes'] / first['bytes']:.2f}",
        )
        for name, file in files.items()
    ]
    print_table((title, "Accuracy", "Drop", "MACs", "Zeros", "Bytes", "Of the first"), rows)


def benchmark_resnet20(epochs: int) -> None:
    prune_half("resnet20", epochs)
    artifacts = read_artifacts("resnet20")
    print_files(
        "ResNet-20, ONNX", {name: artifacts[name, "onnx"] for name in ("source", "half", "half-int8")}
    )


def benchmark_peer(epochs: int) -> None:
    artifacts, path = read_artifacts("resnet20"), create_workspace("pruning/peer") / "peer.onnx"
    source, half = artifacts["source", "onnx"], artifacts["half", "onnx"]
    script = Path(__file__).parent / "baselines" / "magnitude_pruner.py"
    inputs = (
        get_asset_path("models/cifar10_resnet20.th"),
        get_asset_path("data/cifar10.npz"),
        half["macs"] / source["macs"],
    )
    subprocess.run([sys.executable, script, *map(str, (*inputs, epochs, path))], check=True)
    (peer_artifact,) = trimkit.evaluate(path, create_cifar_data(NORMALIZATION_STEPS))["artifacts"]
    print_files("ResNet-20, ONNX", {"source": source, "trimkit": half, "Torch-Pruning": peer_artifact})


def benchmark_resnet8(epochs: int) -> None:
    # MLPerf's file takes and gives integers, so the compared file does too.
    integer_stage = {"stage": "quantize", "name": "half-integer", "from": "half", "full_integer": True}
    prune_half(
        "resnet8",
        epochs,
        [integer_stage, {"stage": "export", "name": "export-integer", "from": "half-integer"}],
    )
    artifacts = read_artifacts("resnet8")
    print_files(
        "ResNet-8, TFLite", {name: artifacts[name, "tflite"] for name in ("source", "half", "half-int8")}
    )
    (peer_artifact,) = trimkit.evaluate(get_asset_path(MLPERF_FILE), create_cifar_data([]))["artifacts"]
    print_files(
        "ResNet-8, int8 TFLite",
        {"MLPerf Tiny": peer_artifact, "trimkit": artifacts["half-integer", "tflite"]},
    )


def benchmark_sparse(_: int) -> None:
    stages = [
        {"stage": "prune", "name": "sparse", "sparsity": 0.75, "epochs": 0},
        {"stage": "export", "formats": ["tflite"]},
        {"stage": "evaluate"},
    ]
    trimkit.run(create_recipe("resnet8", stages), out=create_workspace("pruning/sparse"), quiet=True)
    artifacts = read_artifacts("sparse")
    print_files(
        "ResNet-8, TFLite, no fine-tuning", {name: artifacts[name, "tflite"] for name in ("source", "sparse")}
    )


def measure_speedup(title: str, before: Path, after: Path) -> tuple[str, ...]:
    files = [open_model_file(path, manifest.read_manifest(path), threads=1) for path in (before, after)]
    before_ms, after_ms = measure_latencies(files)
    return title, f"{before_ms:.3f}", f"{after_ms:.3f}", f"{before_ms / after_ms:.2f}"


def benchmark_latency(_: int) -> None:
    artifacts = {model: read_artifacts(model) for model in ("resnet20", "resnet8")}
    rows = [
        measure_speedup(
            f"{model}, {name}, {precision}",
            *(files[stem + suffix, name]["path"] for stem in ("source", "half")),
        )
        for model, files in artifacts.items()
        for name in FORMATS
        for precision, suffix in (("float", ""), ("int8", "-int8"))
    ]
    trimkit_path = artifacts["resnet8"]["half-integer", "tflite"]["path"]
    rows.append(
        measure_speedup(
            "resnet8, tflite, int8, against MLPerf Tiny", get_asset_path(MLPERF_FILE), trimkit_path
        )
    )
    print_table(("File", "Whole (ms)", "Halved (ms)", "Speed-up"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=10)
    functions = (benchmark_resnet20, benchmark_peer, benchmark_resnet8, benchmark_sparse, benchmark_latency)
    arguments = parse_benchmarks(
        parser, {function.__name__.removeprefix("benchmark_"): function for function in functions}
    )
    for benchmark in arguments.benchmarks.values():
        benchmark(arguments.epochs)
