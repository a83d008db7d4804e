"""Whole jobs against tutorial-style scripts: whole processes, on a cold cache.

python benchmarks/pipeline.py [jets] [mnist] [resnet18] [scoring] [commands]
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from common import create_workspace, get_asset_path, parse_benchmarks, print_table

import trimkit
from trimkit.data.preprocessing.steps import compile_steps

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
CONFIGS = BENCHMARK_DIRECTORY.parent / "configs"
TRIMKIT = (sys.executable, "-m", "trimkit")
HEADER = (
    "Job",
    "Baseline (s)",
    "trimkit (s)",
    "Speed-up",
    "In CPU time",
    "Baseline accuracy",
    "trimkit accuracy",
)
JET_ROWS, CIFAR_IMAGES = 830_000, (256, 4096)


@dataclass
class Timing:
    seconds: float
    cpu_seconds: float
    accuracies: list[float] = field(default_factory=list)


def time_command(*command: object, cache: Path | None = None) -> tuple[Timing, str]:
    def get_cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    environment = os.environ | ({"TRIMKIT_CACHE": str(cache)} if cache else {})
    cpu, start = get_cpu_seconds(), time.perf_counter()
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    if process.returncode:
        sys.exit(process.stderr[-3000:])
    return Timing(time.perf_counter() - start, get_cpu_seconds() - cpu), process.stdout


def time_baseline(script: str, *arguments: object) -> Timing:
    timing, output = time_command(sys.executable, BENCHMARK_DIRECTORY / "baselines" / script, *arguments)
    timing.accuracies = json.loads(output.splitlines()[-1])
    return timing


@dataclass
class RecipeJob:
    """A reference recipe on local data."""

    config: str
    settings: dict[str, object]
    omitted_stages: tuple[str, ...]
    """Stages that the baseline has no match for."""

    @property
    def directory(self) -> Path:
        return create_workspace(f"pipeline/{self.config}")

    def build_command(self, subcommand: str) -> list[object]:
        settings = self.settings | {f"stages.{name}": None for name in self.omitted_stages}
        flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        output_arguments = ["--out", self.directory / "out"] if subcommand == "run" else []
        return [*TRIMKIT, subcommand, CONFIGS / f"{self.config}.yaml", *flags, *output_arguments]

    def run(self, clears_cache: bool = True) -> Timing:
        if clears_cache:
            shutil.rmtree(self.directory)
        timing, _ = time_command(*self.build_command("run"), cache=self.directory / "cache")
        artifacts = json.loads((self.directory / "out" / "results.json").read_text())["artifacts"]
        timing.accuracies = [artifact["metrics"]["accuracy"] for artifact in artifacts]
        return timing


def format_row(title: str, baseline_timing: Timing, trimkit_timing: Timing) -> tuple[str, ...]:
    return (
        title,
        f"{baseline_timing.seconds:.2f}",
        f"{trimkit_timing.seconds:.2f}",
        f"{baseline_timing.seconds / trimkit_timing.seconds:.2f}",
        f"{baseline_timing.cpu_seconds / trimkit_timing.cpu_seconds:.2f}",
        *(
            ", ".join(f"{value:.2%}" for value in timing.accuracies)
            for timing in (baseline_timing, trimkit_timing)
        ),
    )


def save_arrays(name: str, **arrays: np.ndarray) -> Path:
    path = create_workspace("pipeline") / f"{name}.npz"
    np.savez(path, **arrays)
    return path


def create_jet_job(scale: float) -> tuple[RecipeJob, Path]:
    """Generate a table as large as the real one: five overlapping classes, of three clusters each."""
    rng, count = np.random.default_rng(0), int(scale * JET_ROWS)
    clusters = rng.integers(0, 15, count)
    points = rng.normal(0, 0.65, (15, 16))[clusters] + rng.normal(size=(count, 16))
    x, y, test_count = (points * np.geomspace(0.1, 100, 16)).astype(np.float32), clusters % 5, count // 5
    path = save_arrays(
        "jets", x_train=x[test_count:], y_train=y[test_count:], x_test=x[:test_count], y_test=y[:test_count]
    )
    data = {
        "source": "arrays",
        "path": str(path),
        "split": {"validation": 0.25},
        "preprocess": ["standardize"],
    }
    settings = {"frameworks": ["keras"], "data": data, "stages.sparse.begin_step": int(scale * 2000)}
    return RecipeJob("jet_tagging", settings, ("dense-dynamic", "dense-int8", "sparse-dynamic")), path


def create_image_job(config: str, path: Path, epochs: int, omitted_stages: tuple[str, ...]) -> RecipeJob:
    """As in the baseline, every training image is trained on."""
    data = {
        "data.source": "arrays",
        "data.name": None,
        "data.path": str(path),
        "data.split": {"validation": 0},
    }
    return RecipeJob(config, data | {"frameworks": ["torch"], "stages.dense.epochs": epochs}, omitted_stages)


def save_image_subset(name: str, train: int, test: int) -> Path:
    with np.load(get_asset_path(f"data/{name}.npz")) as data:
        return save_arrays(name, **{key: data[key][: train if "train" in key else test] for key in data})


def benchmark_jets(scale: float) -> None:
    job, path = create_jet_job(scale)
    baseline_timing = time_baseline(
        "jets_keras.py", path, job.settings["stages.sparse.begin_step"], create_workspace("pipeline")
    )
    print_table(HEADER, [format_row("Jet tagging in Keras: dense, sparse, int8", baseline_timing, job.run())])


def benchmark_mnist(scale: float) -> None:
    path = save_image_subset("mnist", int(scale * 60_000), 10_000)
    trimkit_timing = create_image_job("mnist", path, 5, ("dynamic", "static")).run()
    print_table(
        HEADER,
        [
            format_row(
                "MNIST in PyTorch, 5 epochs",
                time_baseline("images_torch.py", "mnist", path, 5),
                trimkit_timing,
            )
        ],
    )


def benchmark_resnet18(scale: float) -> None:
    """Starting and exporting would dominate a short run, so the rate comes from the difference of two."""
    small_count, large_count = (
        CIFAR_IMAGES[0],
        max(int(scale * CIFAR_IMAGES[1]) // 128 * 128, 2 * CIFAR_IMAGES[0]),
    )
    runs = []
    for count in (small_count, large_count):
        path = save_image_subset("cifar10", count, 200)
        job = create_image_job("cifar10_resnet18", path, 1, ("pruned", "pruned-int8", "dense-int8"))
        runs.append((time_baseline("images_torch.py", "cifar", path, 1), job.run()))
    baseline_timing, trimkit_timing = (
        Timing(long.seconds - short.seconds, long.cpu_seconds - short.cpu_seconds)
        for short, long in zip(*runs, strict=True)
    )
    rates = " against ".join(
        f"{(large_count - small_count) / timing.seconds:.0f}" for timing in (trimkit_timing, baseline_timing)
    )
    rows = [
        format_row(f"ResNet-18, {count} images", *run)
        for count, run in zip((small_count, large_count), runs, strict=True)
    ]
    print_table(
        HEADER,
        [*rows, format_row(f"The difference: {rates} images a second", baseline_timing, trimkit_timing)],
    )


def build_jet_file(scale: float) -> tuple[RecipeJob, Path, Path]:
    """Return the jet job, which is now cached, with its data and its int8 file."""
    job, data = create_jet_job(scale)
    job.run(clears_cache=False)
    return job, data, job.directory / "out" / "keras" / "sparse-int8.tflite"


def benchmark_scoring(scale: float) -> None:
    from baselines.tflite_loop import score_file

    _, path, file = build_jet_file(scale)
    with np.load(path) as data:
        raw, labels = data["x_test"], data["y_test"]
    predictor = trimkit.load(file)
    (spec,) = predictor.manifest["preprocessing"]["inputs"].values()
    prepared = compile_steps(spec["steps"], tuple(spec["shape"]))(raw.copy())

    def time_in_process(function) -> Timing:
        cpu, start = time.process_time(), time.perf_counter()
        accuracy = function()
        return Timing(time.perf_counter() - start, time.process_time() - cpu, [accuracy])

    loop = time_in_process(lambda: score_file(file, prepared, labels))
    batched = time_in_process(
        lambda: float(np.mean(trimkit.load(file).predict(raw).scores.argmax(1) == labels))
    )
    baseline_timing = time_baseline("tflite_loop.py", file, save_arrays("prepared", x=prepared, y=labels))
    trimkit_timing, output = time_command(
        *TRIMKIT, "evaluate", file, "--data", save_arrays("raw", x=raw, y=labels), "--json"
    )
    trimkit_timing.accuracies = [json.loads(output)["artifacts"][0]["metrics"]["accuracy"]]
    rows = [
        format_row(f"Scoring {len(labels):,} rows, in a running process", loop, batched),
        format_row(
            "The same as a command; `trimkit evaluate` adds AUC and latency", baseline_timing, trimkit_timing
        ),
    ]
    print_table(HEADER, rows)


def benchmark_commands(scale: float) -> None:
    job, _, file = build_jet_file(scale)
    one_row = create_workspace("pipeline") / "row.csv"
    one_row.write_text(",".join(["0.5"] * 16) + "\n")
    lines = {
        "`--help`": (*TRIMKIT, "--help"),
        "`check`": job.build_command("check"),
        "`inspect`": (*TRIMKIT, "inspect", file),
        "`run`, fully cached": job.build_command("run"),
        "`predict`, one row": (*TRIMKIT, "predict", file, one_row),
    }
    rows = []
    for title, line in lines.items():
        seconds = statistics.median(
            time_command(*line, cache=job.directory / "cache")[0].seconds for _ in range(3)
        )
        rows.append((title, f"{seconds:.2f}"))
    print_table(("Command", "Seconds (median of 3)"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="fraction of the full data, for a quick trial"
    )
    functions = (benchmark_jets, benchmark_mnist, benchmark_resnet18, benchmark_scoring, benchmark_commands)
    arguments = parse_benchmarks(
        parser, {function.__name__.removeprefix("benchmark_"): function for function in functions}
    )
    for benchmark in arguments.benchmarks.values():
        benchmark(arguments.scale)
