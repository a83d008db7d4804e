import subprocess
import sys

import pytest
from support import framework_process
from support.in_process import run_in_process

CLASSES = ["red", "green", "blue"]


@pytest.fixture(scope="session")
def completed_run(photos, tmp_path_factory):
    """A run with float and int8 files of both formats, trained on `photos`."""
    steps = [{"resize": 10}, {"center_crop": 8}, "standardize"]
    recipe = {
        "frameworks": ["keras"],
        "data": {"source": "images", "path": str(photos), "preprocess": steps, "classes": CLASSES},
        "model": {"architecture": "small_cnn"},
        "stages": [
            {"stage": "train", "name": "dense", "epochs": 5, "batch_size": 8, "learning_rate": 0.01},
            {"stage": "quantize", "name": "int8", "full_integer": True},
            {"stage": "export", "formats": ["onnx", "tflite", "native"]},
            {"stage": "evaluate"},
        ],
    }
    return framework_process.call_in_framework_process(
        "keras", run_in_process, recipe, tmp_path_factory.mktemp("completed_run")
    )


@pytest.fixture
def run_command(tmp_path):
    def run_command(*arguments, flags=()):
        command_line = [sys.executable, *flags, "-m", "trimkit", *map(str, arguments)]
        return subprocess.run(command_line, cwd=tmp_path, capture_output=True, text=True)

    return run_command
