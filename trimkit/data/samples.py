"""The result of reading a source: partitions, each with samples of one kind."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import InputPreprocessing, PreprocessingSpec
from trimkit.core.results import TaskOption
from trimkit.data.preprocessing.steps import is_token_dtype
from trimkit.data.storage import (
    RaggedArray,
    SampleArray,
    collect_samples,
    get_sample_shapes,
    iter_array_chunks,
    move_axis,
    write_samples,
)
from trimkit.data.targets import RawTarget

DEFAULT_INPUT_NAME = "input"
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class SampleCollection(Protocol):
    def __len__(self) -> int: ...

    def describe_inputs(self, rows: np.ndarray, stored: PreprocessingSpec) -> PreprocessingSpec:
        """Return the preprocessing without steps. Values that `stored` lacks are fitted on `rows`."""

    def write_split(self, rows: np.ndarray, directory: Path, preprocessing: PreprocessingSpec) -> None:
        """Validate the samples at `rows`, and store them in `directory`."""

    def compute_digest(self, rows: np.ndarray) -> bytes:
        """Hash the samples at `rows` before preprocessing."""


@dataclass(frozen=True)
class Partition:
    samples: SampleCollection
    targets: dict[str, RawTarget] = field(default_factory=dict)
    """By the NAME of `y_NAME`, or by "" for the only target."""
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None


@dataclass(frozen=True)
class SourceData:
    partitions: dict[str, Partition]
    """By split name. An unpartitioned source has only `train`."""
    classes: list[str] | None = None
    """The class order that the source defines, if any."""
    target_task: TaskOption = None
    """The task by which targets are encoded, if the source determines it."""


def to_numpy(value: Any) -> np.ndarray:
    """Convert an array, a list, a DataFrame or a tensor of any framework."""
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    return np.array(array.tolist()) if array.dtype == object else array


def to_sample_array(value: Any, origin: str) -> SampleArray:
    """Like `to_numpy`, but `value` may also be a sequence of samples that differ in size."""
    is_sequence = isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object)
    if not is_sequence or not np.shape(next(iter(value), 0)):
        return to_numpy(value)
    return collect_samples([to_numpy(sample) for sample in value], origin)


def validate_weights(weights: np.ndarray, origin: str) -> np.ndarray:
    if weights.dtype.kind not in "biuf" or weights.size != len(weights):
        raise InputError(f"`data.weight`: {origin} needs one number per sample")
    weights = weights.ravel()
    if not (valid_mask := (weights >= 0) & (weights <= np.finfo(np.float32).max)).all():
        row = valid_mask.argmin()
        raise InputError(
            f"`data.weight`: sample {row} (counting from 0) of {origin} has the weight {weights[row]}; "
            "weights must be finite and not negative"
        )
    return weights.astype(np.float32)


def get_storage_dtype(dtype: np.dtype) -> np.dtype:
    return dtype.newbyteorder("=") if is_token_dtype(dtype) or dtype == np.uint8 else np.dtype(np.float32)


def validate_batch(batch: np.ndarray, rows: np.ndarray, origin: str) -> np.ndarray:
    """Return `batch` in its storage dtype. Raise `InputError` for non-numeric or non-finite values."""
    if batch.dtype.kind not in "biuf":
        raise InputError(f"{origin} contains {batch.dtype} values, not numbers")
    with np.errstate(over="ignore"):
        batch = np.ascontiguousarray(batch, get_storage_dtype(batch.dtype))
    if batch.dtype.kind == "f" and not (finite_mask := np.isfinite(batch)).all():
        row = rows[~finite_mask.reshape(len(batch), -1).all(axis=1)].min()
        raise InputError(f"{origin}: sample {row} (counting from 0) contains NaN or infinity")
    return batch


class ArraySamples:
    """Named arrays, viewed channels-last."""

    def __init__(self, arrays: dict[str, SampleArray], origin: str, channels_first_rank: int | None) -> None:
        """Samples with at least `channels_first_rank` axes are stored channels-first."""
        if any(array.ndim == 0 or 0 in array.shape for array in arrays.values()):
            raise InputError(f"{origin} contains no samples")
        counts = {name: len(array) for name, array in arrays.items()}
        if len(set(counts.values())) > 1:
            raise InputError(f"the inputs in {origin} differ in their number of samples: {counts}")
        self.origin = origin
        self.transposed_inputs = {
            name for name, array in arrays.items() if channels_first_rank and array.ndim > channels_first_rank
        }
        self.arrays = {
            name: array[:, None] if isinstance(array, np.ndarray) and array.ndim == 1 else array
            for name, array in arrays.items()
        }
        self.arrays |= {name: move_axis(arrays[name], 0, -1) for name in self.transposed_inputs}
        for array in arrays.values():
            if isinstance(array, RaggedArray) and not (is_filled := array.sample_shapes.all(axis=1)).all():
                raise InputError(f"{origin}: sample {is_filled.argmin()} (counting from 0) is empty")

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def describe_inputs(self, rows: np.ndarray, stored: PreprocessingSpec) -> PreprocessingSpec:
        inputs = {}
        for name, array in self.arrays.items():
            maximum = max(batch.max() for batch in self._iter_batches(array, rows[:64]))
            inputs[name] = InputPreprocessing(
                shape=get_sample_shapes(array)[rows[0]].tolist(),
                dtype=maximum.dtype.name,
                layout="channels_first" if name in self.transposed_inputs else "channels_last",
                # Floats with a small range are already scaled, by an unknown transform.
                takes_image_files=bool(maximum.dtype == np.uint8 or 127 < maximum <= 255),
            )
        return PreprocessingSpec(inputs=inputs)

    def write_split(self, rows: np.ndarray, directory: Path, preprocessing: PreprocessingSpec) -> None:
        expected = {name: list(spec.shape) for name, spec in preprocessing.inputs.items()}
        actual = {name: list(array.shape[1:]) for name, array in self.arrays.items()}
        # Whether sizes may differ depends on the model, so `Dataset.require_sizes` checks them.
        if actual.keys() != expected.keys() or any(
            len(actual[name]) != len(expected[name]) for name in actual
        ):
            raise InputError(
                f"{self.origin} has sample shapes {actual}, but another partition has {expected}"
            )
        for index, name in enumerate(expected):
            write_samples(directory / f"x{index}", self._iter_batches(self.arrays[name], rows))

    def compute_digest(self, rows: np.ndarray) -> bytes:
        digest = hashlib.sha256()
        for name in sorted(self.arrays):
            for batch in self._iter_batches(self.arrays[name], rows):
                digest.update(batch.data)
        return digest.digest()

    def _iter_batches(self, array: SampleArray, rows: np.ndarray) -> Iterator[np.ndarray]:
        return (validate_batch(batch, chunk, self.origin) for chunk, batch in iter_array_chunks(array, rows))
