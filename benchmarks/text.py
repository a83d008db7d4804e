"""trimkit's default int8 text models beside other tools': error, size, latency, batch dependence and cost.

Every tool gets the same float file and calibration sentences, and each test sentence runs alone at its own
length. Other tools' files and all outputs are cached in runs/benchmarks/text.
"""

import argparse
import hashlib
import json
import re
import shutil
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import pandas as pd
import text_peers as peers
from common import (
    create_workspace,
    get_asset_path,
    parse_benchmarks,
    print_table,
    run_in_new_process,
    run_trimkit,
)
from scipy.special import softmax
from scipy.stats import spearmanr

import trimkit
from trimkit.algorithms.metrics.classification import compute_kl_divergence
from trimkit.core.manifest import Manifest, read_manifest
from trimkit.data.dataset import Dataset
from trimkit.data.prepare import prepare_dataset
from trimkit.data.text.tokenizer import TextTokenizer
from trimkit.formats.onnx.files import open_graph
from trimkit.formats.onnx.session import create_inference_session
from trimkit.options.data import DataOptions
from trimkit.stages.quantize.calibration_data import select_calibration_samples

LATENCY_SHAPES = [(1, 16), (32, 16), (1, 256), (32, 256)]
"""Pairs of batch size and length."""
MIN_TOKENS_PER_ROUND = 256
PADDED_BATCH_SIZE = 8
SST2, STSB = ("sst2_train.tsv", "sst2_dev.tsv"), ("stsb_train.csv", "stsb_test.csv")

Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class TextBenchmark:
    model: str
    tables: tuple[str, str]
    """The training and test tables in data/text."""
    text_columns: tuple[str, ...]
    label_column: str | None = None
    is_held_out: bool = False
    """Whether trimkit was never tuned on the model."""


BENCHMARKS = {
    "distilbert": TextBenchmark(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", SST2, ("sentence",), "label"
    ),
    "minilm": TextBenchmark(
        "sentence-transformers/all-MiniLM-L6-v2", STSB, ("sentence1", "sentence2"), "score"
    ),
    "cross_encoder": TextBenchmark(
        "cross-encoder/ms-marco-MiniLM-L6-v2", STSB, ("sentence1", "sentence2"), is_held_out=True
    ),
    "ner": TextBenchmark("dslim/bert-base-NER", STSB, ("sentence1",), is_held_out=True),
}


@dataclass
class FileResult:
    tool: str
    path: Path
    error: float
    score: float | None
    batch_changes: list[float]
    """The largest change of an answer in a padded batch, at the test lengths and at an unseen length."""
    latencies_ms: list[float] = field(default_factory=list)


def compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def resize_sample(sample: Feeds, batch_size: int, length: int) -> Feeds:
    """Repeat the tokens of `sample` to fill a batch."""
    return {name: np.tile(np.resize(values, length), (batch_size, 1)) for name, values in sample.items()}


class BenchmarkCase:
    def __init__(self, name: str, benchmark: TextBenchmark, test_sample_count: int | None) -> None:
        self.name, self.benchmark, self.directory = name, benchmark, create_workspace(f"text/{name}")
        train_path, test_path = (get_asset_path(f"data/text/{table}") for table in benchmark.tables)
        dialect = {"sep": "\t", "quoting": 3} if test_path.suffix == ".tsv" else {}
        table = pd.read_csv(test_path, keep_default_na=False, **dialect)
        self.test_table = table.sample(min(test_sample_count or len(table), len(table)), random_state=0)
        self.test_table.to_csv(subset_path := self.directory / test_path.name, index=False, **dialect)
        self.data = {"source": "table", "path": str(train_path), "test_path": str(subset_path)}
        self.data["text"] = list(benchmark.text_columns)
        if benchmark.label_column:
            self.data["label"] = benchmark.label_column

    @cached_property
    def float_path(self) -> Path:
        """The export fills trimkit's cache, so that PyTorch is not part of the measured peak memory."""
        recipe = {
            "name": self.name,
            "data": self.data,
            "model": {"pretrained": f"hf:{self.benchmark.model}"},
            "stages": [{"stage": "export", "formats": ["onnx"]}],
        }
        run = trimkit.run(recipe, self.directory / "float", quiet=True)
        return run.folder / run.artifacts[0]["path"]

    @cached_property
    def float_digest(self) -> str:
        return compute_digest(self.float_path)

    @cached_property
    def manifest(self) -> Manifest:
        return read_manifest(self.float_path)

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer.from_manifest(self.manifest)

    @property
    def is_embedding(self) -> bool:
        return self.tokenizer.spec.pair_encoding == "separate"

    @cached_property
    def test_samples(self) -> list[Feeds]:
        """The two sentences of an embedding model's pair are consecutive samples."""
        texts = self.test_table[list(self.benchmark.text_columns)].itertuples(index=False, name=None)
        chunks = self.tokenizer.encode_samples(texts, "the test table", self.is_embedding)
        return [
            {name: np.array([sequence.inputs[name]]) for name in self.tokenizer.spec.input_names}
            for chunk in chunks
            for sequences in chunk
            for sequence in sequences
        ]

    @cached_property
    def calibration_samples(self) -> list[Feeds]:
        """The sentences that trimkit's quantize stage selects."""
        directory, signature = self.directory / "data", self.manifest.get_signature()
        shutil.rmtree(directory, ignore_errors=True)
        prepare_dataset(DataOptions.model_validate(self.data), directory, manifest=self.manifest)
        graph = open_graph(self.float_path, signature)
        samples = select_calibration_samples(Dataset.open(directory), signature, None, 0, graph)
        batches = (samples.take(np.array([index])) for index in range(len(samples)))
        return [dict(zip(graph.inputs, batch, strict=True)) for batch in batches]

    def quantize_with_trimkit(self) -> tuple[Path, str]:
        """Return the file of the default `trimkit compress`, and the cost of its last uncached run."""
        directory, benchmark = self.directory / "trimkit", self.benchmark
        arguments = ["--data", self.data["path"], "--set", f"data.test_path={self.data['test_path']}"]
        arguments += [argument for column in benchmark.text_columns for argument in ("--text", column)]
        arguments += ["--label", benchmark.label_column] if benchmark.label_column else []
        log, gigabytes = run_trimkit("compress", f"hf:{benchmark.model}", *arguments, "--out", directory)
        path = directory / "torch" / "quantized.onnx"
        cost_path = self.directory / f"{compute_digest(path)}.cost.json"
        if seconds := re.search(r"quantize quantized .* ([\d.]+) s", log):
            cost_path.write_text(json.dumps({"seconds": float(seconds[1]), "gigabytes": gigabytes}))
        if not cost_path.exists():
            return path, "an unknown time (cached)"
        return path, "{seconds:.0f} s and {gigabytes:.1f} GB".format(**json.loads(cost_path.read_text()))

    def quantize_with_peer(self, quantize) -> Path:
        path = self.directory / f"{quantize.__name__}.{self.float_digest}.onnx"
        if not path.exists():
            samples = self.calibration_samples if quantize in peers.STATIC_QUANTIZERS else []
            partial_path = self.directory / "partial.onnx"
            run_in_new_process(quantize, self.float_path, partial_path, samples)
            partial_path.rename(path)
        return path

    def predict_answers(self, session, batch: Feeds) -> list[np.ndarray]:
        """Return each sample's unit embedding, or its probabilities with one row per label or real token."""
        (outputs,) = session.run(["sentence_embedding" if self.is_embedding else "logits"], batch)
        outputs = outputs.astype(np.float64)
        if self.is_embedding:
            outputs /= np.linalg.norm(outputs, axis=-1, keepdims=True)
        else:
            # A single logit is a binary classifier's.
            outputs = softmax(outputs * [0, 1] if outputs.shape[-1] == 1 else outputs, axis=-1)
        if outputs.ndim == 2:
            return list(outputs[:, None])
        return [rows[mask == 1] for rows, mask in zip(outputs, batch["attention_mask"], strict=True)]

    def measure_batch_change(self, session, samples: list[Feeds]) -> float:
        """Return the largest difference between answers for `samples` alone and in one padded batch."""
        length = max(sample["input_ids"].shape[1] for sample in samples)
        batch = {}
        for name in samples[0]:
            pad_value = self.tokenizer.spec.pad_id if name == "input_ids" else 0
            batch[name] = np.full((len(samples), length + 1), pad_value)
            for row, sample in zip(batch[name], samples, strict=True):
                row[: sample[name].shape[1]] = sample[name][0]
        pairs = zip(samples, self.predict_answers(session, batch), strict=True)
        return max(
            np.abs(self.predict_answers(session, sample)[0] - actual).max() for sample, actual in pairs
        )

    def load_outputs(self, path: Path) -> tuple[np.ndarray, list[float]]:
        """Return the answers for the test samples, and `FileResult.batch_changes`."""
        cache_path = self.directory / f"{compute_digest(path)}.{len(self.test_table)}.npz"
        if not cache_path.exists():
            session, samples = create_inference_session(path), self.test_samples
            answers = np.concatenate([self.predict_answers(session, sample)[0] for sample in samples])
            unseen_length = 16 + max(sample["input_ids"].shape[1] for sample in self.calibration_samples)
            batches = samples[:PADDED_BATCH_SIZE], [*samples[:2], resize_sample(samples[0], 1, unseen_length)]
            changes = [self.measure_batch_change(session, batch) for batch in batches]
            np.savez(cache_path, answers=answers, changes=changes)
        with np.load(cache_path) as arrays:
            return arrays["answers"], arrays["changes"].tolist()

    def score_file(self, tool: str, path: Path) -> FileResult:
        (expected, _), (actual, batch_changes) = map(self.load_outputs, (self.float_path, path))
        labels = self.test_table.get(self.benchmark.label_column)
        if self.is_embedding:
            error = 1 - np.vecdot(expected, actual).mean()
            score = 100 * spearmanr(np.vecdot(actual[::2], actual[1::2]), labels).statistic
        else:
            error = compute_kl_divergence(expected, actual)
            score = None if labels is None else 100 * np.mean(actual.argmax(axis=1) == labels)
        return FileResult(tool, path, error, score, batch_changes)

    def measure_latencies(self, results: list[FileResult], round_count: int) -> None:
        """Time the files in turn on one thread. CPU time leaves out the other processes of a loaded host."""
        sessions = [create_inference_session(result.path, threads=1) for result in results]
        for batch_size, length in LATENCY_SHAPES:
            batch, durations = resize_sample(self.test_samples[0], batch_size, length), [[] for _ in sessions]
            for _ in range(round_count):
                for session, session_durations in zip(sessions, durations, strict=True):
                    for _ in range(max(MIN_TOKENS_PER_ROUND // (batch_size * length), 1)):
                        start = time.thread_time()
                        session.run(None, batch)
                        session_durations.append(time.thread_time() - start)
            for result, session_durations in zip(results, durations, strict=True):
                result.latencies_ms.append(1000 * median(session_durations))

    def compare_files(self, quantizers: list, round_count: int) -> tuple[FileResult, FileResult]:
        """Print every file's results. Return trimkit's and those of the peer with the least error."""
        float_result, peer_results = self.score_file("float", self.float_path), []
        for quantize in quantizers:
            tool = quantize.__name__.removeprefix("quantize_").replace("_", " ")
            peer_results.append(self.score_file(tool, self.quantize_with_peer(quantize)))
        path, cost = self.quantize_with_trimkit()
        result = self.score_file("trimkit", path)
        if round_count:
            self.measure_latencies([*peer_results, result], round_count)
        print(f"{self.benchmark.model}, {len(self.test_table)} test samples: quantizing took {cost}")
        header = ["Tool", "Error", "Score", "Bytes", "Batch change", "At an unseen length"]
        header += [f"ms, {batch_size} x {length}" for batch_size, length in LATENCY_SHAPES]
        print_table(header, map(format_result, [float_result, *peer_results, result]))
        return result, min(peer_results, key=lambda peer: peer.error)


def format_result(result: FileResult) -> list[object]:
    return [
        result.tool,
        f"{result.error:.3g}",
        "" if result.score is None else f"{result.score:.2f}",
        result.path.stat().st_size,
        *(f"{change:.2g}" for change in result.batch_changes),
        *([f"{latency:.4g}" for latency in result.latencies_ms] or [""] * len(LATENCY_SHAPES)),
    ]


def print_summary(title: str, comparisons: dict[str, tuple[FileResult, FileResult]]) -> None:
    ratios, rows = [], []
    for name, (result, peer) in comparisons.items():
        ratios.append(result.error / peer.error)
        size_ratio = result.path.stat().st_size / peer.path.stat().st_size
        speedups = ", ".join(f"{x:.2f}" for x in np.divide(peer.latencies_ms, result.latencies_ms))
        rows.append([name, peer.tool, f"{ratios[-1]:.2f}", f"{size_ratio:.3f}", speedups])
    print(f"{title}: the geometric mean of the error ratios is {geometric_mean(ratios):.2f}")
    print_table(["Model", "Best peer", "Error ratio", "Size ratio", "Speedups"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="compare with the dynamic quantizers only")
    parser.add_argument("--samples", type=int, metavar="N", help="test on N random rows (default: all)")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="timing rounds; 0 skips timing")
    arguments = parse_benchmarks(parser, BENCHMARKS)
    quantizers = peers.DYNAMIC_QUANTIZERS + ([] if arguments.quick else peers.STATIC_QUANTIZERS)
    groups = {}
    for name, benchmark in arguments.benchmarks.items():
        comparison = BenchmarkCase(name, benchmark, arguments.samples).compare_files(
            quantizers, arguments.rounds
        )
        groups.setdefault("Held-out models" if benchmark.is_held_out else "Development models", {})[name] = (
            comparison
        )
    for title, comparisons in groups.items():
        print_summary(title, comparisons)


if __name__ == "__main__":
    main()
