"""Sample arrays whose samples may differ in size, and their memory-mapped file format."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trimkit.core.errors import InputError

_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class RaggedArray:
    """Samples of one rank and dtype, but of any size, which are read on demand."""

    read_sample: Callable[[int], np.ndarray]
    sample_shapes: np.ndarray
    """One row per sample."""
    dtype: np.dtype

    def __len__(self) -> int:
        return len(self.sample_shapes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The sample count, then the largest size on each axis."""
        return (len(self), *self.sample_shapes.max(axis=0).tolist())

    @property
    def ndim(self) -> int:
        return 1 + self.sample_shapes.shape[1]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return stack_samples([self.read_sample(row) for row in rows])


SampleArray = np.ndarray | RaggedArray


def stack_samples(samples: Sequence[np.ndarray]) -> np.ndarray:
    if len(shapes := {sample.shape for sample in samples}) > 1:
        raise ValueError(f"a batch cannot mix the sample shapes {sorted(shapes)}; use `Split.group_by_size`")
    return np.stack(samples)


def collect_samples(samples: Sequence[np.ndarray], origin: str) -> SampleArray:
    """Return `samples` as one array, which is ragged only if their shapes differ."""
    if len({sample.shape for sample in samples}) == 1:
        return np.stack(samples)
    if len(ranks := {sample.ndim for sample in samples}) > 1:
        raise InputError(f"the samples of {origin} differ in their number of axes: {sorted(ranks)}")
    dtype = np.result_type(*{sample.dtype for sample in samples if sample.size})
    shapes = np.array([sample.shape for sample in samples])
    return RaggedArray(lambda row: samples[row].astype(dtype, copy=False), shapes, dtype)


def get_sample_shapes(array: SampleArray) -> np.ndarray:
    """Return the shape of each sample, as the rows of a matrix."""
    if isinstance(array, RaggedArray):
        return array.sample_shapes
    return np.broadcast_to(np.array(array.shape[1:], np.int64), (len(array), array.ndim - 1))


def move_axis(array: SampleArray, source: int, destination: int) -> SampleArray:
    """Move an axis of each sample. `source` and `destination` index the sample's axes, not the batch's."""
    order = list(range(array.ndim - 1))
    order.insert(destination % len(order), order.pop(source))
    if isinstance(array, RaggedArray):
        shapes = array.sample_shapes[:, order]
        return RaggedArray(lambda row: array.read_sample(row).transpose(order), shapes, array.dtype)
    return array.transpose(0, *(axis + 1 for axis in order))


def iter_chunks(rows: np.ndarray, bytes_per_sample: int) -> Iterator[np.ndarray]:
    size = max(1, _CHUNK_BYTES // max(1, bytes_per_sample))
    return (rows[start : start + size] for start in range(0, len(rows), size))


def split_runs(rows: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Split `rows` wherever consecutive rows of the matrix `keys` differ."""
    return np.split(rows, np.flatnonzero(np.diff(keys, axis=0).any(axis=1)) + 1)


def iter_array_chunks(
    array: SampleArray, rows: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield `rows` (by default, all) in order, as (indices, batch) pairs of bounded size."""
    rows = np.arange(len(array)) if rows is None else rows
    runs = split_runs(rows, array.sample_shapes[rows]) if isinstance(array, RaggedArray) else [rows]
    bytes_per_sample = math.prod(array.shape[1:]) * array.dtype.itemsize
    return ((chunk, array[chunk]) for run in runs for chunk in iter_chunks(run, bytes_per_sample))


class SampleWriter:
    """Appends batches to a file. Unlike a memory map, this reports a full disk as an error."""

    def __init__(self, path_prefix: Path) -> None:
        self._path_prefix = path_prefix
        self._counts: list[int] = []
        self._shapes: list[tuple[int, ...]] = []
        self._dtype = np.dtype(np.float32)
        _get_values_path(path_prefix).write_bytes(b"")

    def append_batch(self, batch: np.ndarray, origin: str = "the data") -> None:
        if not self._counts:
            self._dtype = batch.dtype
        elif batch.ndim - 1 != len(self._shapes[0]) or not np.can_cast(batch.dtype, self._dtype):
            raise InputError(
                f"{origin}: shape or dtype changes at sample {sum(self._counts)}, from "
                f"{list(self._shapes[-1])} {self._dtype} to {list(batch.shape[1:])} {batch.dtype}"
            )
        self._counts.append(len(batch))
        self._shapes.append(batch.shape[1:])
        with _get_values_path(self._path_prefix).open("ab") as file:
            file.write(np.ascontiguousarray(batch, self._dtype).ravel().data)

    def finish(self) -> SampleArray:
        """Write the sample shapes, and return the samples, memory-mapped."""
        shapes = np.array(self._shapes or [()], np.int64)
        counts = self._counts or [0]
        np.savez(f"{self._path_prefix}.npz", shapes=shapes, counts=counts, dtype=self._dtype.str)
        return open_samples(self._path_prefix)


def write_samples(path_prefix: Path, batches: Iterable[np.ndarray]) -> SampleArray:
    writer = SampleWriter(path_prefix)
    for batch in batches:
        writer.append_batch(batch)
    return writer.finish()


def open_samples(path_prefix: Path) -> SampleArray:
    with np.load(f"{path_prefix}.npz") as header:
        shapes, counts, dtype = header["shapes"], header["counts"], np.dtype(str(header["dtype"]))
    path = _get_values_path(path_prefix)
    values = np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
    if (shapes == shapes[0]).all():
        return values.reshape(counts.sum(), *shapes[0])
    return wrap_flat_values(values, np.repeat(shapes, counts, axis=0))


def wrap_flat_values(values: np.ndarray, shapes: np.ndarray) -> RaggedArray:
    """View the concatenated `values` of samples, whose shapes are the rows of `shapes`."""
    offsets = np.cumsum([0, *shapes.prod(axis=1)])
    if values.shape != (offsets[-1],):
        raise ValueError(
            f"the sample shapes need {offsets[-1]} values, but the array has {list(values.shape)}"
        )
    return RaggedArray(
        lambda row: values[offsets[row] : offsets[row + 1]].reshape(shapes[row]), shapes, values.dtype
    )


def _get_values_path(path_prefix: Path) -> Path:
    return Path(f"{path_prefix}.bin")
