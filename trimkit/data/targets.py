"""Decides whether each target holds classes or values, and encodes it."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.results import TaskName, TaskOption
from trimkit.core.signature import TargetSpec
from trimkit.data.labels import NUMBER_PATTERN, Labels, are_continuous, infer_classes
from trimkit.data.storage import RaggedArray, SampleArray, iter_array_chunks

IGNORED_INDEX = -1
VALUE_TASKS = ("regression", "multi_label")
_IGNORED_LABELS = (-1, -100, "", b"")
_VOID_LABEL = 255
_MAX_MASK_CLASS_COUNT = 200
"""A uint8 target with more distinct values is a grayscale image."""
_MAX_CLASS_COUNT = 2**20
_QUANTILE_STRATUM_COUNT = 10


@dataclass(frozen=True)
class TargetArray:
    """A target as its source holds it, channels-last."""

    values: SampleArray
    origin: str
    column_names: tuple[str, ...] | None = None
    """Set if `values` is a matrix of table columns."""


RawTarget = Labels | TargetArray


@dataclass(frozen=True)
class EncodedTarget:
    """One target in all partitions."""

    kind: Literal["classes", "values"]
    arrays: Mapping[str, SampleArray]
    encode_batch: Callable[[np.ndarray], np.ndarray]
    names: tuple[str, ...] | None = None
    is_binary: bool = False
    labels: Mapping[str, Labels] | None = None
    """Set for one class per sample."""

    def iter_batches(self, partition_name: str, rows: np.ndarray) -> Iterator[np.ndarray]:
        return (self.encode_batch(batch) for _, batch in iter_array_chunks(self.arrays[partition_name], rows))

    def get_spec(self, shape: tuple[int, ...]) -> TargetSpec:
        return TargetSpec(kind=self.kind, shape=shape, names=self.names, is_binary=self.is_binary)

    def compute_strata(self, partition_name: str) -> np.ndarray | None:
        """Return each sample's class, rarest label, or decile of its single value. Otherwise return None."""
        array = self.arrays[partition_name]
        if isinstance(array, RaggedArray) or array.ndim > 2:
            return None
        if self.kind == "classes":
            return array if self.labels else None
        if self.is_binary:
            label_mask = array.reshape(len(array), -1).astype(bool)
            label_mask = label_mask[:, np.argsort(label_mask.sum(axis=0), kind="stable")]
            return np.where(label_mask.any(axis=1), label_mask.argmax(axis=1) + 1, 0)
        if array.size > len(array):
            return None
        values = self.encode_batch(array).ravel()
        stratum_count = min(_QUANTILE_STRATUM_COUNT, len(values) // _QUANTILE_STRATUM_COUNT + 1)
        return np.digitize(values, np.quantile(values, np.arange(1, stratum_count) / stratum_count))


def get_target_task(task: TaskOption, key: str) -> TaskName | None:
    """Return the task that the recipe key `task` gives to the target `key`, if it determines its encoding."""
    if isinstance(task, dict):
        candidates = {task.get(key)} if key else set(task.values()) - {"tensor", "embedding"}
        task = candidates.pop() if len(candidates) == 1 else None
    return None if task in ("tensor", "embedding") else task


def encode_target(
    raw_targets: Mapping[str, RawTarget], task: TaskName | None, names: list[str] | None
) -> EncodedTarget:
    """Encode one target, given by partition. `names` are the declared classes or labels, if any."""
    labels = {name: target for name, target in raw_targets.items() if isinstance(target, Labels)}
    if labels and task not in VALUE_TASKS:
        return _encode_sample_classes(labels, names)
    targets = {
        name: TargetArray(target.to_array(), "the data") if isinstance(target, Labels) else target
        for name, target in raw_targets.items()
    }
    reader = _TargetReader(targets, task, names)
    if task in VALUE_TASKS:
        return reader.encode_values()
    if vectors := reader.read_label_vectors():
        floats = [vector for vector in vectors.values() if vector.dtype.kind == "f"]
        if floats and not (names or task) and are_continuous(np.hstack(floats)):
            return reader.encode_values()
        if not names and any((vector != np.rint(vector)).any() for vector in floats):
            raise reader.create_task_error("class labels", "fractions; use `task: regression`")
        columns = reader.column_names or ()
        if not names and len(columns) > 1 and not any(re.fullmatch(NUMBER_PATTERN, name) for name in columns):
            names = list(columns)  # One-hot columns are named after their classes.
        return _encode_sample_classes({name: Labels.from_array(row) for name, row in vectors.items()}, names)
    return reader.encode_position_classes() if reader.has_position_classes() else reader.encode_values()


def _encode_sample_classes(labels: Mapping[str, Labels], names: list[str] | None) -> EncodedTarget:
    classes = names or infer_classes(list(labels.values()))
    arrays = {name: partition_labels.get_class_indices(classes) for name, partition_labels in labels.items()}
    return EncodedTarget("classes", arrays, np.asarray, tuple(classes), labels=labels)


class _TargetReader:
    """Inspects the arrays of one target in chunks, and validates them for the task."""

    def __init__(self, targets: Mapping[str, TargetArray], task: TaskName | None, names: list[str] | None):
        self.targets, self.task, self.names = targets, task, names
        self.arrays = {name: target.values for name, target in targets.items()}
        first = next(iter(targets.values()))
        self.origin, self.column_names, self.shape = first.origin, first.column_names, first.values.shape[1:]
        kinds = {array.dtype.kind for array in self.arrays.values()}
        if kinds - set("biufSU"):
            raise InputError(f"the targets in {self.origin} are neither numbers nor text")
        self.dtype_kind = next(kind for kind in "USfiub" if kind in kinds)
        self.is_text = self.dtype_kind in "SU"
        if self.dtype_kind == "f":
            self._require_finite_values()

    def _iter_batches(self) -> Iterator[np.ndarray]:
        return (batch for array in self.arrays.values() for _, batch in iter_array_chunks(array))

    def _require_finite_values(self) -> None:
        for target in self.targets.values():
            for rows, batch in iter_array_chunks(target.values) if target.values.dtype.kind == "f" else ():
                valid_mask = np.abs(batch) <= np.finfo(np.float32).max
                if not valid_mask.all():
                    row = rows[valid_mask.reshape(len(rows), -1).all(axis=1).argmin()]
                    raise InputError(
                        f"{target.origin}: the label of sample {row} is NaN or infinite. "
                        "Remove the samples whose target is missing."
                    )

    def create_task_error(self, expected: str, actual: str) -> InputError:
        return InputError(
            f"`task: {self.task}` needs {expected}, but the targets in {self.origin} are {actual}"
        )

    @cached_property
    def is_integral(self) -> bool:
        return self.dtype_kind != "f" or all(
            (batch == np.rint(batch)).all() for batch in self._iter_batches()
        )

    @cached_property
    def distinct_values(self) -> np.ndarray:
        batches = map(np.unique, self._iter_batches())
        values = next(batches)
        for batch in batches:
            values = np.union1d(values, batch)
        return values

    def _is_one_hot(self, batch: np.ndarray) -> bool:
        """With `task: classification`, smoothed rows count too."""
        if batch.dtype.kind in "SU" or batch.ndim < 2 or batch.shape[-1] < 2:
            return False
        is_valid = (batch >= 0) if self.task and batch.dtype.kind == "f" else (batch == 0) | (batch == 1)
        return bool(is_valid.all() and np.allclose(batch.sum(axis=-1, dtype=float), 1, atol=1e-3))

    def read_label_vectors(self) -> dict[str, np.ndarray] | None:
        """Return each partition's labels if every sample has exactly one, as a scalar or a one-hot row."""
        vectors = {}
        for name, array in self.arrays.items():
            if isinstance(array, RaggedArray) or array.ndim > 2:
                return None
            if array.size == len(array):
                vectors[name] = array.reshape(-1)
            elif all(self._is_one_hot(batch) for _, batch in iter_array_chunks(array)):
                vectors[name] = array.argmax(axis=1)
            else:
                return None
        return vectors

    @cached_property
    def is_one_hot_per_position(self) -> bool:
        return len(self.shape) > 1 and all(map(self._is_one_hot, self._iter_batches()))

    def has_position_classes(self) -> bool:
        if self.column_names and self.task:
            raise self.create_task_error(
                "one class per sample", "not one-hot; use `task: multi_label`, or give `task` by output name"
            )
        if self.task or self.is_text or self.is_one_hot_per_position:
            return True
        position_shape = self.shape[:-1] if self.shape[-1:] == (1,) else self.shape
        if self.column_names or len(position_shape) > 2 or not self.is_integral:
            return False
        values = self.distinct_values[~np.isin(self.distinct_values, (-1, -100))]
        if not len(values) or values[0] < 0 or values[-1] >= _MAX_CLASS_COUNT:
            return False
        if len(self.shape) > 1:
            return len(values) <= _MAX_MASK_CLASS_COUNT
        is_ragged = any(isinstance(array, RaggedArray) for array in self.arrays.values())
        return self.dtype_kind in "iu" and (is_ragged or not np.isin(self.distinct_values, (0, 1)).all())

    def encode_position_classes(self) -> EncodedTarget:
        if self.is_one_hot_per_position:
            classes = self.names or list(map(str, range(self.shape[-1])))
            if len(classes) != self.shape[-1]:
                raise InputError(
                    f"{self.origin} is one-hot with {self.shape[-1]} classes, not {len(classes)}"
                )
            dtype = np.min_scalar_type(-len(classes))
            return EncodedTarget(
                "classes", self.arrays, lambda batch: batch.argmax(axis=-1).astype(dtype), tuple(classes)
            )
        if not self.is_integral:
            raise self.create_task_error("class indices", "fractions; use `task: regression`")
        values = self.distinct_values
        classes, indices = self._map_position_labels(values)
        indices = indices.astype(np.min_scalar_type(-len(classes)))

        def encode_batch(batch: np.ndarray) -> np.ndarray:
            if batch.ndim > 2 and self.shape[-1] == 1:
                batch = batch[..., 0]
            elif batch.ndim > 3 and self.shape[0] == 1:
                batch = batch[:, 0]
            return indices[np.searchsorted(values, batch)]

        return EncodedTarget("classes", self.arrays, encode_batch, tuple(classes))

    def _map_position_labels(self, values: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Return the classes, and the class index of each of the distinct `values`."""
        labels, names = values.tolist(), self.names
        ignored = {label for label in _IGNORED_LABELS if str(label) not in (names or ())}
        if _VOID_LABEL in labels and str(_VOID_LABEL) not in (names or ()):
            if labels == [0, _VOID_LABEL] and (not names or len(names) == 2):
                return names or ["0", "1"], np.arange(2)  # A black and white mask.
            if len(names) <= _VOID_LABEL if names else labels[-1] == _VOID_LABEL and 254 not in labels:
                progress.add_note(f"Positions with the label {_VOID_LABEL} are void, and are ignored.")
                ignored.add(_VOID_LABEL)
        valid_mask = np.array([label not in ignored for label in labels], bool)
        if not valid_mask.any():
            raise InputError(f"every position of the targets in {self.origin} has an ignored label")
        valid_values = values[valid_mask] if self.is_text else values[valid_mask].astype(np.int64)
        valid_labels = Labels.from_array(valid_values)
        if not names and not self.is_text:
            if not 0 <= valid_values[0] <= valid_values[-1] < _MAX_CLASS_COUNT:
                raise self.create_task_error("class indices", f"{valid_values[0]} to {valid_values[-1]}")
            names = list(map(str, range(max(valid_values[-1] + 1, 2))))
        classes = names or infer_classes([valid_labels])
        indices = np.full(len(values), IGNORED_INDEX)
        indices[valid_mask] = valid_labels.get_class_indices(classes)
        return classes, indices

    def encode_values(self) -> EncodedTarget:
        def encode_batch(batch: np.ndarray) -> np.ndarray:
            try:
                return (batch[:, None] if batch.ndim == 1 else batch).astype(np.float32)
            except ValueError as error:
                raise self.create_task_error("numbers", f"text, such as '{batch.flat[0]}'") from error

        is_binary = True
        for batch in map(encode_batch, self._iter_batches()):
            is_binary = is_binary and bool(((batch == 0) | (batch == 1)).all())
            if self.task == "multi_label" and (outliers := batch[(batch < 0) | (batch > 1)]).size:
                raise self.create_task_error("0 or 1 per label", f"other numbers, such as {outliers[0]:g}")
        width = self.shape[-1] if self.shape else 1
        if self.names and len(self.names) != width and is_binary and width > 1 and len(self.shape) == 1:
            raise InputError(
                f"{self.origin} has {width} labels per sample, but `data.classes` or the model's manifest "
                f"lists {len(self.names)}"
            )
        names = tuple(self.names) if self.names and len(self.names) == width else self.column_names
        arrays = {
            name: encode_batch(np.asarray(array)) for name, array in self.arrays.items() if self.is_text
        }
        return EncodedTarget("values", self.arrays | arrays, encode_batch, names, is_binary)
