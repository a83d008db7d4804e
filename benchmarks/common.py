"""Utilities shared by the benchmark scripts."""

import argparse
import multiprocessing
import os
import resource
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

# Importing trimkit also turns telemetry off, before any runtime is imported.
from trimkit.formats.timing import measure_latencies_ms

os.environ["NNCF_CI"] = "1"
sys.modules["openvino.tools.ovc"] = None  # NNCF imports OpenVINO, whose converter would send telemetry.


def get_asset_path(name: str) -> Path:
    if "TRIMKIT_TEST_ASSETS" not in os.environ:
        sys.exit(
            "Set TRIMKIT_TEST_ASSETS to the directory that holds data/ and models/; see docs/benchmarks.md."
        )
    return Path(os.environ["TRIMKIT_TEST_ASSETS"], name).resolve()


def create_workspace(name: str) -> Path:
    """Return the directory for one benchmark's files."""
    directory = Path("runs", "benchmarks", name).resolve()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def measure_latencies(files: Sequence) -> list[float]:
    """Average many short interleaved timings: a shared host changes speed within a long one."""
    calls = [file.create_timed_call(file.signature.create_example_inputs(1)) for file in files]
    return np.mean([measure_latencies_ms(calls, seconds=0.1) for _ in range(10)], axis=0).tolist()


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _discard_output) as process:
        return process.submit(function, *arguments).result()


def _discard_output() -> None:
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def run_trimkit(*arguments: object) -> tuple[str, float]:
    """Return a command's log, and the peak gigabytes of its largest process."""
    # A process's peak starts from its parent's, and this one may be large.
    return run_in_new_process(_run_trimkit, *arguments)


def _run_trimkit(*arguments: object) -> tuple[str, float]:
    process = subprocess.run([sys.executable, "-m", "trimkit", *arguments], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)
    return process.stderr, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def parse_benchmarks(parser: argparse.ArgumentParser, benchmarks: Mapping[str, object]) -> argparse.Namespace:
    """Parse the command line. Its `benchmarks` are the selected entries of `benchmarks`, by default all."""
    parser.add_argument("names", nargs="*", metavar="BENCHMARK", help=", ".join(benchmarks))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - benchmarks.keys():
        parser.error(f"unknown benchmark: {unknown.pop()}")
    arguments.benchmarks = {name: benchmarks[name] for name in arguments.names or benchmarks}
    return arguments
