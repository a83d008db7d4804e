"""Reads checkpoints from before PyTorch 1.6, which `torch.load` accepts only with `weights_only=False`.

Such a file is five pickles (three of header, the content, the storages' keys) and then each storage's bytes.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_HEADER_BYTES = 8


class _IgnoredObject:
    """Replaces the objects other than tensors that training scripts store in a checkpoint."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def _rebuild_tensor(storage: torch.Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> torch.Tensor:
    return storage.as_strided(shape, strides, storage.storage_offset() + offset)


_STORAGE_DTYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_ALLOWED_GLOBALS = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_DTYPES.items()},
    **dict.fromkeys(
        ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"), _IgnoredObject
    ),
    **dict.fromkeys(("argparse.Namespace", "_codecs.encode", "torch.Size", "torch.device"), _IgnoredObject),
    **dict.fromkeys(("collections.Counter", "__builtin__.set"), _IgnoredObject),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, max_bytes: int = 0) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, torch.Tensor] = {}
        self._remaining_bytes = max_bytes

    def find_class(self, module: str, name: str) -> Any:
        if (path := f"{module}.{name}") not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"GLOBAL {path}")
        return _ALLOWED_GLOBALS[path]

    def persistent_load(self, reference: Any) -> torch.Tensor:
        if reference[0] == "module":
            raise pickle.UnpicklingError("GLOBAL torch.nn.Module")
        _, dtype, key, _, count, view = reference
        if key not in self.storages:
            self._remaining_bytes -= count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise EOFError("its storages are larger than the file")
            self.storages[key] = torch.empty(count, dtype=dtype)
        return self.storages[key].narrow(0, *view[1:]) if view else self.storages[key]


def load_legacy_checkpoint(path: Path) -> Any:
    with path.open("rb") as file:
        if _RestrictedUnpickler(file).load() != _MAGIC:
            raise pickle.UnpicklingError
        for _ in range(2):
            _RestrictedUnpickler(file).load()
        content = (unpickler := _RestrictedUnpickler(file, path.stat().st_size)).load()
        for key in _RestrictedUnpickler(file).load():
            file.seek(_STORAGE_HEADER_BYTES, 1)
            buffer = unpickler.storages.pop(key).view(torch.uint8).numpy()
            if file.readinto(buffer) < buffer.size:
                raise EOFError("it ends inside a storage")
    if unpickler.storages:
        raise EOFError(f"{len(unpickler.storages)} of its storages have no data")
    return content
