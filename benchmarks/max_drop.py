"""The file of `trimkit compress --max-drop` beside the fastest file of another tool within the same drop.

Every file is scored on test data that the search never reads, with a paired 95% bootstrap interval, and
all are timed in turn at batch 1 on one thread. The float file counts as another tool's. trimkit runs with an
empty cache, unless --reuse keeps the file of an earlier call.
"""

import argparse
import json
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

import int8
import numpy as np
import pruning
import text
import text_peers
from common import create_workspace, get_asset_path, parse_benchmarks, print_table, run_trimkit
from scipy.stats import spearmanr

from trimkit.formats.model_file import ModelFile
from trimkit.formats.onnx.session import create_inference_session
from trimkit.formats.timing import measure_latencies_ms

BOOTSTRAP_COUNT = 1000
TIMED_SENTENCE_COUNT = 16
HELD_OUT_NAMES = ("mpnet", "mnist_cnn")
"""The search was never tuned on these."""


class ImageCase:
    def __init__(self, name: str, model: dict, data: dict, format_name: str, peers: list) -> None:
        self.case = int8.BenchmarkCase(f"max_drop-{name}", model, data, format_name, peers)
        self.data = data
        self.model_arguments = [model.get("file") or model["weights"]]
        if "architecture" in model:
            self.model_arguments += ["--set", f"model.architecture={model['architecture']}"]

    def create_peer_files(self) -> dict[str, Path]:
        return {result.tool: result.file.path for result in self.case.score_peers()}

    def create_scorer(self, path: Path):
        """Return a function from test sample indices to the score in points."""
        is_correct = self.case.predict_probabilities(path).argmax(axis=1) == self.case.dataset.test.labels
        return lambda indices: 100 * is_correct[indices].mean()

    def count_test_samples(self) -> int:
        return len(self.case.dataset.test)

    def measure_latencies(self, paths: list[Path]) -> list[float]:
        signature = self.case.file_manifest.get_signature()
        return int8.measure_latencies([ModelFile(path, signature, threads=1) for path in paths])


class TextCase:
    def __init__(self, name: str, benchmark: text.TextBenchmark, is_quick: bool) -> None:
        self.case = text.BenchmarkCase(name, benchmark, None)
        self.data, self.model_arguments = self.case.data, [f"hf:{benchmark.model}"]
        self.peers = text_peers.DYNAMIC_QUANTIZERS + ([] if is_quick else text_peers.STATIC_QUANTIZERS)

    def create_peer_files(self) -> dict[str, Path]:
        return {"float": self.case.float_path} | {
            tool.__name__.removeprefix("quantize_").replace("_", " "): self.case.quantize_with_peer(tool)
            for tool in self.peers
        }

    def create_scorer(self, path: Path):
        answers, _ = self.case.load_outputs(path)
        labels = self.case.test_table[self.case.benchmark.label_column].to_numpy()
        if self.case.is_embedding:
            similarities = np.vecdot(answers[::2], answers[1::2])
            return lambda indices: 100 * spearmanr(similarities[indices], labels[indices]).statistic
        return lambda indices: 100 * np.mean(answers[indices].argmax(axis=1) == labels[indices])

    def count_test_samples(self) -> int:
        return len(self.case.test_table)

    def measure_latencies(self, paths: list[Path]) -> list[float]:
        """Return the mean over random test sentences, each at its own length."""
        sessions = [create_inference_session(path, threads=1) for path in paths]
        latencies = [
            measure_latencies_ms([lambda x=x, feeds=feeds: x.run(None, feeds) for x in sessions], seconds=0.1)
            for feeds in self.case.test_samples[:TIMED_SENTENCE_COUNT]
        ]
        return np.mean(latencies, axis=0).tolist()


def create_image_case(name: str, is_quick: bool) -> ImageCase:
    onnx_peers = int8.ONNX_PEERS[:2] if is_quick else int8.ONNX_PEERS
    if name == "fashion_cnn":
        (case,) = (case for case in int8.list_tflite_cases() if case.name == "fashion_cnn.keras")
        return ImageCase(name, case.model, case.data, case.format, case.peers)
    if name == "resnet20":  # Its data section has the augmentation that the model was trained with.
        recipe = pruning.create_recipe(name, [])
        return ImageCase(name, recipe["model"], recipe["data"], "onnx", onnx_peers)
    data = {"source": "arrays", "path": str(get_asset_path("data/mnist.npz"))}
    model = {"file": str(get_asset_path("models/mnist_cnn.onnx"))}
    # onnxruntime's per-channel quantization raises a ValueError on this model's biases.
    return ImageCase(name, model, data, "onnx", [onnx_peers[0], *onnx_peers[3:]])


def create_text_case(name: str, is_quick: bool) -> TextCase:
    mpnet = text.TextBenchmark(
        "sentence-transformers/all-mpnet-base-v2", text.STSB, ("sentence1", "sentence2"), "score"
    )
    return TextCase(name, text.BENCHMARKS.get(name, mpnet), is_quick)


BENCHMARKS = {
    "distilbert": create_text_case,
    "minilm": create_text_case,
    "fashion_cnn": create_image_case,
    "resnet20": create_image_case,
    "mpnet": create_text_case,
    "mnist_cnn": create_image_case,
}


@dataclass
class FileResult:
    tool: str
    score: float
    drop: float
    interval: np.ndarray
    latency_ms: float

    def format_drop(self) -> str:
        return "{:z.2f} ({:z.2f} to {:z.2f})".format(self.drop, *self.interval)


def run_search(name: str, case, arguments: argparse.Namespace) -> tuple[Path, float]:
    """Return trimkit's file and the seconds of the whole command, and print its candidates."""
    directory = create_workspace(f"max_drop/{name}")
    data_path, seconds_path = directory / "data.yaml", directory / "seconds.json"
    if not (arguments.reuse and seconds_path.exists()):
        data_path.write_text(json.dumps({"data": case.data}))
        options = ["--data", data_path, "--max-drop", arguments.max_drop, "--minutes", arguments.minutes]
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRIMKIT_CACHE=cache):
            start = time.perf_counter()
            log, _ = run_trimkit(
                "compress", *case.model_arguments, *map(str, options), "--out", directory / "run"
            )
            seconds_path.write_text(json.dumps(time.perf_counter() - start))
        (directory / "compress.log").write_text(log)
    artifact = json.loads((directory / "run/results.json").read_bytes())["artifacts"][-1]
    rows = (
        [f"{value:.3g}" if isinstance(value, float) else value for value in candidate.values()]
        for candidate in artifact["candidates"]
    )
    print_table(list(artifact["candidates"][0]), rows)
    return directory / "run" / artifact["path"], json.loads(seconds_path.read_text())


def compare_files(case, paths: dict[str, Path]) -> list[FileResult]:
    """The first of `paths` is the float file."""
    count, scorers = case.count_test_samples(), [case.create_scorer(path) for path in paths.values()]
    resamples = [np.arange(count), *np.random.default_rng(0).integers(count, size=(BOOTSTRAP_COUNT, count))]
    scores = np.array([list(map(scorer, resamples)) for scorer in scorers])
    latencies = case.measure_latencies(list(paths.values()))
    return [
        FileResult(tool, values[0], drops[0], np.percentile(drops[1:], [2.5, 97.5]), latency_ms)
        for tool, values, drops, latency_ms in zip(paths, scores, scores[0] - scores, latencies, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-drop", type=float, default=1)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--quick", action="store_true", help="leave out the slowest of the other tools")
    parser.add_argument("--reuse", action="store_true", help="keep trimkit's files of an earlier call")
    arguments = parse_benchmarks(parser, BENCHMARKS)
    groups: dict[str, list[tuple[float, list]]] = {}
    for name, create_case in arguments.benchmarks.items():
        case = create_case(name, arguments.quick)
        paths = case.create_peer_files()
        paths["trimkit"], seconds = run_search(name, case, arguments)
        *peers, result = results = compare_files(case, paths)
        rows = ([x.tool, f"{x.score:.2f}", x.format_drop(), f"{x.latency_ms:.4g}"] for x in results)
        print_table([name, "Score", "Drop (95% interval)", "ms"], rows)
        peer = min((x for x in peers if x.drop <= arguments.max_drop), key=lambda x: x.latency_ms)
        speedup = peer.latency_ms / result.latency_ms
        row = [name, result.format_drop(), peer.tool, f"{speedup:.2f}", f"{seconds:.0f}"]
        title = "Held-out models" if name in HELD_OUT_NAMES else "Development models"
        groups.setdefault(title, []).append((speedup, row))
    for title, entries in groups.items():
        speedups, rows = zip(*entries, strict=True)
        mean_row = ["Geometric mean", "", "", f"{geometric_mean(speedups):.2f}", ""]
        header = [title, "Drop (95% interval)", "Fastest other file", "Speedup", "Seconds"]
        print_table(header, [*rows, mean_row])


if __name__ == "__main__":
    main()
