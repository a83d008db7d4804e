"""Parses the batches and samples of in-memory data and loaders, and streams loaders to disk."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trimkit.core.errors import InputError
from trimkit.data.samples import DEFAULT_INPUT_NAME, to_sample_array, validate_batch
from trimkit.data.sources.arrays import NamedArrays
from trimkit.data.storage import SampleArray, SampleWriter, collect_samples, iter_array_chunks

_LABEL_KEYS = ("label", "labels", "y", "target")
_INFINITE_CARDINALITY = -1
_DETECTION_ITEM_COUNT = 16
_MAX_IN_MEMORY_TARGET_SIZE = 16


class LabeledArrays(NamedTuple):
    inputs: NamedArrays
    targets: NamedArrays
    weights: NamedArrays
    """Empty, or with one entry."""


def is_map_style(value: Any) -> bool:
    return hasattr(value, "__getitem__") and not isinstance(value, Iterable)


def parse_batch(value: Any, origin: str, weight_key: str | None, is_collated: bool = False) -> LabeledArrays:
    """Parse `x`, `(x, y)`, `(x1, x2, ..., y)` or a dict. `x` and `y` may each be a dict or a tuple.

    A `DataLoader` converts tuples to lists, which `is_collated` indicates.
    """
    targets: Any = None
    inputs, weights = value, {}
    if isinstance(value, tuple | list):
        inputs, targets = (value[0], None) if len(value) == 1 else (value[:-1], value[-1])
        inputs = value[0] if len(value) == 2 else inputs
    elif isinstance(value, Mapping):
        inputs = dict(value)
        weights = {"": inputs.pop(weight_key)} if weight_key in inputs else {}
        prefixed_targets = {
            key[2:]: inputs.pop(key) for key in value if str(key).startswith("y_") and key in inputs
        }
        targets = next((inputs.pop(key) for key in _LABEL_KEYS if key in inputs), prefixed_targets)
    if _has_several_targets(targets, is_collated):
        targets = {f"output_{index}": item for index, item in enumerate(targets)}
    named_targets = targets if isinstance(targets, Mapping) else {} if targets is None else {"": targets}
    target_arrays = _convert_arrays(named_targets, origin)
    if isinstance(inputs, tuple | list) and _has_several_inputs(inputs, target_arrays):
        inputs = {f"{DEFAULT_INPUT_NAME}_{index}": item for index, item in enumerate(inputs)}
    named_inputs = inputs if isinstance(inputs, Mapping) else {DEFAULT_INPUT_NAME: inputs}
    return LabeledArrays(
        _convert_arrays(named_inputs, origin), target_arrays, _convert_arrays(weights, origin)
    )


def _convert_arrays(values: Mapping[Any, Any], origin: str) -> NamedArrays:
    return {str(name): to_sample_array(value, origin) for name, value in values.items()}


def _has_several_targets(targets: Any, is_collated: bool) -> bool:
    is_tuple = isinstance(targets, tuple) or (is_collated and isinstance(targets, list))
    return is_tuple and any(len(getattr(item, "shape", ())) for item in targets)


def _has_several_inputs(items: Sequence[Any], targets: NamedArrays) -> bool:
    """Distinguish several inputs, each with one row per target, from a list of samples."""
    if isinstance(items, tuple):
        return True
    count = next((array.shape[:1] for array in targets.values()), ())
    shapes = [tuple(getattr(item, "shape", ())) for item in items]
    return (
        bool(count)
        and all(shape[:1] == count for shape in shapes)
        and (count[0] != len(items) or count[0] < 4)
    )


def _are_single_samples(items: Sequence[LabeledArrays], is_list: bool, is_channels_first: bool) -> bool:
    """Return whether the first `items` of an iterable are samples. In doubt, they are batches."""
    first = items[0]
    if len({array.shape[:1] for array in chain(*(group.values() for group in first))} - {()}) > 1:
        return True
    if any(array.ndim == 0 for group in first for array in group.values()):
        return True
    arrays = [next(iter(item.inputs.values())) for item in items]
    shapes = [array.shape for array in arrays]
    if len(shapes[0]) != 3:
        return False
    if is_channels_first:  # A batch of images would have four axes.
        return {shape[0] for shape in shapes} in ({1}, {3}) and len({shape[1] for shape in shapes}) > 1
    if {shape[-1] for shape in shapes} not in ({1}, {3}):
        return False
    has_masks = any(target.shape[:2] == shapes[0][:2] for target in first.targets.values())
    # Only the last batch has another size.
    has_irregular_sizes = len({shape[0] for shape in shapes[:-1]}) > 1 and (has_masks or not first.targets)
    return (
        arrays[0].dtype == np.uint8
        or has_irregular_sizes
        or (has_masks and (is_list or len(set(shapes[0][:2])) == 1))
    )


def _iter_batches(
    loader: Any, origin: str, weight_key: str | None, is_batched: bool | None, is_channels_first: bool
) -> Iterator[LabeledArrays]:
    if hasattr(loader, "cardinality") and int(loader.cardinality()) == _INFINITE_CARDINALITY:
        raise InputError(f"{origin} is infinite; remove `.repeat()`")
    is_collated = getattr(loader, "batch_sampler", None) is not None
    values = (loader[index] for index in range(len(loader))) if is_map_style(loader) else loader
    items = (parse_batch(value, origin, weight_key, hasattr(loader, "batch_sampler")) for value in values)
    if is_batched is None and (is_collated or is_map_style(loader)):
        is_batched = is_collated
    first_items = list(islice(items, _DETECTION_ITEM_COUNT if is_batched is None else 0))
    if first_items:
        is_batched = not _are_single_samples(first_items, isinstance(loader, list), is_channels_first)
    for item in chain(first_items, items):
        yield item if is_batched else LabeledArrays(*map(_add_batch_axis, item))


def _add_batch_axis(arrays: NamedArrays) -> NamedArrays:
    return {name: np.asarray(array)[np.newaxis] for name, array in arrays.items()}


class _TargetCollector:
    """Keeps text and small targets in memory, where their dtype may widen, and streams others to disk."""

    def __init__(self, path_prefix: Path, origin: str) -> None:
        self._path_prefix, self._origin = path_prefix, origin
        self._batches: list[np.ndarray] = []
        self._writer: SampleWriter | None = None

    def append_batch(self, batch: np.ndarray, origin: str) -> None:
        is_large = batch.dtype.kind in "biuf" and batch[0].size > _MAX_IN_MEMORY_TARGET_SIZE
        if is_large and not self._batches:
            self._writer = self._writer or SampleWriter(self._path_prefix)
        if self._writer:
            self._writer.append_batch(batch, origin)
        else:
            self._batches.append(batch.copy())

    def finish(self) -> SampleArray:
        if self._writer:
            return self._writer.finish()
        if len({batch.shape[1:] for batch in self._batches}) == 1:
            return np.concatenate(self._batches)
        return collect_samples([sample for batch in self._batches for sample in batch], self._origin)


def stream_to_disk(
    loader: Any,
    path_prefix: Path,
    origin: str,
    weight_key: str | None,
    is_batched: bool | None,
    is_channels_first: bool,
) -> LabeledArrays:
    """Read `loader` once, and return its arrays, which are memory-mapped unless they are small."""
    writers: list[dict[str, SampleWriter | _TargetCollector]] = []
    count = 0
    for batch in _iter_batches(loader, origin, weight_key, is_batched, is_channels_first):
        writers = writers or _create_writers(batch, path_prefix, origin)
        if (actual := [sorted(group) for group in batch]) != (
            expected := [sorted(group) for group in writers]
        ):
            raise InputError(
                f"{origin}: the inputs and targets change at sample {count}, from {expected} to {actual}"
            )
        sizes = [array.shape[:1] for group in batch for array in group.values()]
        if len(set(sizes)) > 1 or not sizes[0]:
            raise InputError(
                f"{origin}: the arrays of the batch at sample {count} differ in their number of samples. "
                "If it yields single samples, set `data.batched: false`."
            )
        for group, group_writers in zip(batch, writers, strict=True):
            for name, array in group.items():
                for rows, chunk in iter_array_chunks(array):
                    chunk = validate_batch(chunk, rows + count, origin) if group is batch.inputs else chunk
                    group_writers[name].append_batch(chunk, origin)
        count += sizes[0][0]
    if not count:
        raise InputError(f"{origin} contains no samples")
    return LabeledArrays(*({name: writer.finish() for name, writer in group.items()} for group in writers))


def _create_writers(
    batch: LabeledArrays, path_prefix: Path, origin: str
) -> list[dict[str, SampleWriter | _TargetCollector]]:
    writers: list[dict[str, SampleWriter | _TargetCollector]] = [{} for _ in batch]
    for group_index, group in enumerate(batch):
        for index, name in enumerate(group):
            path = Path(f"{path_prefix}.{group_index}.{index}")
            writers[group_index][name] = _TargetCollector(path, origin) if group_index else SampleWriter(path)
    return writers
