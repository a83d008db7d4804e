"""Loads a PyTorch checkpoint of a built-in architecture for a process that must not import PyTorch.

A child process runs the PyTorch adapter, which is found through its entry point.
"""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trimkit.adapters import get_frameworks
from trimkit.adapters.architectures import ArchitectureSpec
from trimkit.adapters.protocols.provider import ExampleData
from trimkit.core.errors import InputError, StageError
from trimkit.options.model import ModelOptions


def uses_torch_checkpoint(options: ModelOptions) -> bool:
    """Whether `options` gives a built-in architecture the weights of a PyTorch checkpoint."""
    suffix = Path(options.weights or "").suffix.lower()
    return bool(options.architecture) and suffix in get_frameworks()["torch"].weight_suffixes


def load_checkpoint_weights(spec: ArchitectureSpec, options: ModelOptions) -> ArchitectureSpec:
    """Return `spec` with the tensors of `options.weights`, which must match it exactly."""
    sizes = {"input_shape": list(spec.input_shape), "num_classes": spec.output_width}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "weights.npz"
        options_json = options.model_copy(update=sizes).model_dump_json()
        command = [sys.executable, "-P", "-m", __name__, options_json, str(path)]
        process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if process.returncode == InputError.exit_status:
            raise InputError(process.stdout.strip())
        if process.returncode:
            raise StageError(f"PyTorch exited with status {process.returncode} on reading {options.weights}")
        with np.load(path) as arrays:
            return replace(spec, weights={name: arrays[name] for name in spec.weights})


def _convert_checkpoint(options_json: str, output_path: str) -> None:
    provider = get_frameworks()["torch"].provider
    try:
        options = ModelOptions.model_validate_json(options_json)
        model: Any = provider.create_model(options, ExampleData(None, None), seed=0)
    except InputError as error:
        print(error)
        sys.exit(error.exit_status)
    np.savez(output_path, **{name: tensor.numpy() for name, tensor in model.network.state_dict().items()})


if __name__ == "__main__":
    _convert_checkpoint(*sys.argv[1:])
