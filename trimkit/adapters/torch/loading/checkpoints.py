"""Reads checkpoints without executing their code, extracts the state dict, and loads it strictly."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from trimkit.adapters.torch.fx.archive import TORCH_FILE_LIMIT
from trimkit.adapters.torch.loading import legacy_checkpoints
from trimkit.core.errors import InputError, summarize_error

_WRAPPER_KEYS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "net",
    "network",
    "weights",
    "params",
)
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
# Training scripts also store their arguments, and metrics as NumPy scalars.
_SAFE_GLOBALS = [
    argparse.Namespace,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
]


def load_weights(network: nn.Module, path: Path, ignored_modules: Collection[str] = ()) -> None:
    """Load every tensor of `network`. The checkpoint may also hold those of `ignored_modules`."""
    expected = network.state_dict(keep_vars=True)
    state = _strip_prefixes(read_state_dict(path), expected)
    state = {name: tensor for name, tensor in state.items() if name.partition(".")[0] not in ignored_modules}
    # safetensors stores tied weights once, and old checkpoints lack BatchNorm's counters.
    loaded_ids = {id(expected[name]) for name in state if name in expected}
    missing = [name for name, tensor in expected.items() if id(tensor) not in loaded_ids]
    problems = {
        "missing": [name for name in missing if not name.endswith("num_batches_tracked")],
        "unexpected": [name for name in state if name not in expected],
        "of the wrong shape (check the class count)": [
            f"{name} is {list(tensor.shape)}, not {list(expected[name].shape)}"
            for name, tensor in state.items()
            if name in expected and not nn.parameter.is_lazy(expected[name])
            if tensor.shape != expected[name].shape
        ],
        "with NaN values": [name for name, tensor in state.items() if tensor.isnan().any()],
    }
    messages = [
        f"{len(names)} {kind}: {_abbreviate_names(names)}" for kind, names in problems.items() if names
    ]
    if messages:
        raise InputError(f"the weights in {path} do not fit the model. Tensors: {'; '.join(messages)}")
    network.load_state_dict(state, strict=False)


def read_state_dict(path: Path) -> dict[str, torch.Tensor]:
    """Return the state dict of a checkpoint, which may be nested in other mappings."""
    content = _load_checkpoint(path)
    while isinstance(content, Mapping):
        if content and all(isinstance(value, torch.Tensor) for value in content.values()):
            TORCH_FILE_LIMIT.check_size(path, sum(tensor.nbytes for tensor in content.values()))
            return {str(name): tensor for name, tensor in content.items()}
        mappings = {key: value for key, value in content.items() if isinstance(value, Mapping)}
        keys = [key for key in _WRAPPER_KEYS if key in mappings] or list(mappings)
        content = mappings[keys[0]] if keys else None
    raise InputError(f"{path} holds no state dict; save one with `torch.save(model.state_dict(), path)`")


def _load_checkpoint(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if not zipfile.is_zipfile(path):
            return legacy_checkpoints.load_legacy_checkpoint(path)
        with zipfile.ZipFile(path) as archive:
            TORCH_FILE_LIMIT.check_archive(path, archive)
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except Exception as error:
        match = re.search(r"GLOBAL (\S+)|TorchScript", str(error))
        if match and isinstance(error, pickle.UnpicklingError | RuntimeError):
            raise InputError(
                f"{path} is an unsafe pickle: loading it would run code ({match[1] or match[0]}). If you "
                "trust it, save only the weights with `torch.save(model.state_dict(), path)` or safetensors."
            ) from error
        cause = (
            "it cannot be unpickled" if isinstance(error, pickle.UnpicklingError) else summarize_error(error)
        )
        raise InputError(f"{path} is truncated or not a PyTorch checkpoint: {cause}") from error


def _strip_prefixes(state: dict[str, torch.Tensor], expected: Collection[str]) -> dict[str, torch.Tensor]:
    """Remove the name prefixes that wrappers such as DataParallel, torch.compile and Lightning add."""
    stripped = {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}
    while not any(name in expected for name in stripped):
        if len({name.partition(".")[0] for name in stripped}) > 1 or any("." not in n for n in stripped):
            return state
        stripped = {name.partition(".")[2]: tensor for name, tensor in stripped.items()}
    return stripped


def _abbreviate_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
