"""Reads optionally compressed files within a decompression limit."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from trimkit.core.errors import InputError, summarize_error
from trimkit.core.files import DECOMPRESSION_LIMIT
from trimkit.data.storage import RaggedArray, SampleArray, wrap_flat_values

_MIN_MEMORY_MAP_BYTES = 2**24
_SHAPES_SUFFIX = ".shapes"
"""`NAME.shapes` holds the sample shapes of a ragged array, whose values `NAME` holds as a vector."""


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`, decompressed if its suffix is `.gz`."""
    with _translate_read_errors(path):
        if path.suffix.lower() != ".gz":
            return path.read_bytes()
        content = bytearray()
        with gzip.open(path) as file:
            while block := file.read(2**22):
                content += block
                DECOMPRESSION_LIMIT.check_size(path, len(content))
        return bytes(content)


def read_arrays(path: Path, scratch_directory: Path | None = None) -> dict[str, SampleArray]:
    """Return the arrays of an `.npz` file by name, or the array of an `.npy` file as `x`.

    Large arrays are extracted to `scratch_directory`, if it is given, and memory-mapped.
    """
    with _translate_read_errors(path):
        if path.suffix.lower() == ".npy":
            return {"x": np.lib.format.open_memmap(path, mode="r")}
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            DECOMPRESSION_LIMIT.check_size(path, sum(member.file_size for member in members))
            arrays: dict[str, np.ndarray] = {}
            for member in members:
                name = member.filename.removesuffix(".npy")
                if scratch_directory and member.file_size >= _MIN_MEMORY_MAP_BYTES:
                    arrays[name] = np.lib.format.open_memmap(archive.extract(member, scratch_directory), "r")
                else:
                    arrays[name] = np.lib.format.read_array(archive.open(member))
            return {
                name: wrap_flat_values(array, arrays[key])
                if (key := name + _SHAPES_SUFFIX) in arrays
                else array
                for name, array in arrays.items()
                if not name.endswith(_SHAPES_SUFFIX)
            }


def write_arrays(path: Path, arrays: Mapping[str, SampleArray]) -> None:
    """Write an `.npz` file that `read_arrays` reads."""
    members: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if array.dtype == object:
            raise InputError(
                f"the array '{name}' of the data has missing values, or objects other than numbers"
            )
        if isinstance(array, RaggedArray):
            members[name] = np.concatenate([array.read_sample(row).ravel() for row in range(len(array))])
            members[name + _SHAPES_SUFFIX] = array.sample_shapes
        else:
            members[name] = array
    np.savez(path, allow_pickle=False, **members)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = summarize_error(error)
        if "allow_pickle" in reason:
            reason = "it contains pickled objects, which can execute code; save numbers or strings instead"
        raise InputError(f"cannot read {path}: {reason}") from error
