"""A project directory with a recipe, a small float ONNX model and data, in which tests run the CLI."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

RECIPE = """\
name: tiny
data: {source: arrays, path: data.npz}
model: {file: net.onnx}
stages:
  - {stage: quantize, name: small, effort: fast}
  - {stage: evaluate, require: {min_accuracy: 0.5}}
"""
COMMAND = [sys.executable, "-P", "-m", "trimkit"]
TIMEOUT_SECONDS = 300


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_model_and_data(directory, seed=0):
    rng = np.random.default_rng(seed)
    centers, labels = rng.normal(size=(3, 16)).astype("float32"), np.arange(300) % 3
    np.savez(
        directory / "data.npz", x=centers[labels] + rng.normal(0, 2, (300, 16)).astype("float32"), y=labels
    )
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> net (float[N,16] x) => (float[N,3] y)'
        "{ y = Gemm<transB=1>(x, weight, bias) }"
    )
    for name, array in (("weight", centers), ("bias", -0.5 * np.square(centers).sum(axis=1))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, directory / "net.onnx")


@dataclass
class Project:
    directory: Path
    environment: dict = field(default_factory=dict)

    @classmethod
    def create(cls, directory, recipe=RECIPE):
        write_model_and_data(directory)
        (directory / "recipe.yaml").write_text(recipe)
        return cls(directory)

    @property
    def cache_directory(self):
        return self.directory / "cache"

    def start(self, *arguments, command=COMMAND):
        return subprocess.Popen(
            [*command, *map(str, arguments)],
            cwd=self.directory,
            env=os.environ
            | {"TRIMKIT_CACHE": str(self.cache_directory), "COLUMNS": "200"}
            | self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, status=0, command=COMMAND):
        """Run the command, assert its exit `status`, and return its stdout and stderr."""
        return wait_for_exit(self.start(*arguments, command=command), status)

    def read_results(self, out="runs/tiny"):
        return json.loads((self.directory / out / "results.json").read_bytes())

    def list_entries(self, file_name="entry.json"):
        """Return (key, modification time) of each cache entry that contains `file_name`."""
        records = (
            path.with_name("entry.json") for path in self.cache_directory.glob(f"entries/*/{file_name}")
        )
        return {(record.parent.name, record.stat().st_mtime_ns) for record in records}


def wait_for_exit(process, status=0):
    try:
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


def get_sizes_and_accuracies(results):
    return {file["path"]: (file["bytes"], file["metrics"]["accuracy"]) for file in results["artifacts"]}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result
