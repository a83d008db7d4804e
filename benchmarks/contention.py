"""Times the training of a small PyTorch CNN under CPU load, with default threads and with one thread.

python benchmarks/contention.py [--load PROCESS_COUNT] [--samples 8000]

With GOMP_SPINCOUNT=300000 in the environment, workers spin as GNU OpenMP does by default.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import print_table

TIMEOUT_SECONDS = 55
NETWORK_SOURCE = """\
from torch import nn

def build_network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(800, 10),
    )
"""
RECIPE = {
    "frameworks": ["torch"],
    "data": {"source": "arrays", "path": "data.npz", "layout": "channels_first"},
    "model": {"factory": "network.py:build_network"},
    "stages": [
        {"stage": "train", "epochs": 3, "batch_size": 32},
        {"stage": "export", "formats": ["native"]},
    ],
}


def write_project(directory: Path, sample_count: int) -> None:
    rng = np.random.default_rng(0)
    labels = np.arange(sample_count) % 10
    images = rng.normal(size=(10, 1, 28, 28))[labels] + rng.normal(0, 4, (sample_count, 1, 28, 28))
    np.savez(directory / "data.npz", x=images.astype(np.float32), y=labels)
    (directory / "network.py").write_text(NETWORK_SOURCE)
    (directory / "recipe.yaml").write_text(json.dumps(RECIPE))


@contextlib.contextmanager
def create_cpu_load(process_count: int) -> Iterator[None]:
    # A separate session, like a worker's, gets its own share from a scheduler that groups by session.
    source = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    processes = [
        subprocess.Popen([sys.executable, "-c", source], start_new_session=True) for _ in range(process_count)
    ]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def time_training(directory: Path, thread_count: int) -> float:
    """Return the seconds of the train task, or infinity if the run exceeds `TIMEOUT_SECONDS`."""
    environment = os.environ | {
        "TRIMKIT_THREADS": str(thread_count),
        "TRIMKIT_CACHE": str(directory / "cache"),
    }
    command = [sys.executable, "-m", "trimkit", "run", "recipe.yaml", "--force"]
    try:
        process = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return float("inf")
    if process.returncode or not (match := re.search(r"train \(torch\) ([\d.]+) s", process.stderr)):
        raise RuntimeError(f"the run reported no training time:\n{process.stderr}")
    return float(match[1])


def main() -> None:
    core_count = os.process_cpu_count() or 1
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", type=int, default=core_count, help="the number of spinning processes")
    parser.add_argument("--samples", type=int, default=8000, help="the number of generated images")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory, create_cpu_load(arguments.load):
        write_project(Path(directory), arguments.samples)
        single_seconds, default_seconds = (time_training(Path(directory), count) for count in (1, core_count))
    print_table(
        ["Spinning processes", "Seconds, 1 thread", f"Seconds, {core_count} threads", "Ratio"],
        [[arguments.load, single_seconds, default_seconds, f"{default_seconds / single_seconds:.2f}"]],
    )


if __name__ == "__main__":
    main()
