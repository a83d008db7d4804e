"""Reads the result of a user's factory function: arrays, or loaders that are streamed to disk."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trimkit.core.errors import InputError, TrimkitError, summarize_error
from trimkit.core.user_code import import_object
from trimkit.data.archives import write_arrays
from trimkit.data.dataset import SPLIT_NAMES
from trimkit.data.samples import SPLIT_ALIASES, SourceData, to_sample_array
from trimkit.data.sources import SourceRequest
from trimkit.data.sources.arrays import (
    ARRAY_KEY_PATTERN,
    NamedArrays,
    build_array_partition,
    build_array_source,
)
from trimkit.data.sources.batches import LabeledArrays, is_map_style, parse_batch, stream_to_disk
from trimkit.data.sources.shuffling import disable_shuffling, has_sampler, sort_by_content
from trimkit.data.storage import move_axis
from trimkit.options.data import DataOptions

_MAX_ARRAY_LIST_LENGTH = 3
"""A longer list of arrays of one rank holds samples or batches, not `[x1, x2, y]`."""


def read_source(request: SourceRequest) -> SourceData:
    options, reference = request.options, str(request.options.factory)
    factory, origin = import_object(reference), Path(reference).name
    try:
        return _build_source(factory(**options.arguments or {}), options, request.scratch_directory, origin)
    except TrimkitError:
        raise
    except Exception as error:
        raise InputError(f"{reference} failed: {type(error).__name__}: {summarize_error(error)}") from error


def save_samples(data: Any, path: Path) -> str | None:
    """Write `data`, in any form that a factory may return, as an `.npz`. Return its layout, if known."""
    origin, layout = "the data", None
    arrays: NamedArrays = {}
    if _has_array_keys(data):
        arrays = {key: to_sample_array(value, origin) for key, value in data.items()}
        arrays = {
            key: array
            for key, array in arrays.items()
            if array.dtype != object or ARRAY_KEY_PATTERN.fullmatch(key)
        }
        splits = {}
    else:
        splits = _group_by_split(data, origin)
    for split, value in splits.items():
        location, is_torch = f"the {split} partition of {origin}", _is_pytorch(value)
        batch = _read_partition(
            value, path.parent / split, location, None, is_torch, _is_split(split, splits)
        )
        ranks = {array.ndim for array in batch.inputs.values()}
        layout = "channels_first" if is_torch and max(ranks) > 3 else layout
        arrays |= {f"x_{split}_{name}": array for name, array in batch.inputs.items()}
        arrays |= {f"y_{split}{f'_{key}' if key else ''}": array for key, array in batch.targets.items()}
    if layout and 3 in ranks:  # `layout` also transposes sequences, which PyTorch stores channels-last.
        arrays = {key: move_axis(array, -1, 0) if array.ndim == 3 else array for key, array in arrays.items()}
    write_arrays(path, arrays)
    return layout


def _disable_workers(loader: Any) -> Any:
    """Return a `DataLoader` that reads in this process, where the cache observes which files it opens."""
    if not getattr(loader, "num_workers", 0) or not hasattr(loader, "batch_sampler") or loader.worker_init_fn:
        return loader
    in_process = copy.copy(loader)
    vars(in_process).update(num_workers=0, timeout=0)
    return in_process


def _has_array_keys(data: Any) -> bool:
    """Return whether `data` is a dict with the keys of an `.npz`."""
    if not isinstance(data, Mapping):
        return False
    matches = [match for key in data if (match := ARRAY_KEY_PATTERN.fullmatch(str(key)))]
    has_input = any(match["role"] == "x" and (match["split"] or not match["name"]) for match in matches)
    return has_input or ({match["role"] for match in matches} == {"x", "y"} and "y" not in data)


def _build_source(data: Any, options: DataOptions, directory: Path, origin: str) -> SourceData:
    declared_rank = 2 if options.layout == "channels_first" else None
    if _has_array_keys(data):
        prefixes = (str(options.split.group), str(options.weight))
        keys = (key for key in data if ARRAY_KEY_PATTERN.fullmatch(key) or key.startswith(prefixes))
        arrays = {key: to_sample_array(data[key], origin) for key in keys}
        return build_array_source(arrays, origin, declared_rank, options.split.group, options.weight)
    if options.split.group is not None:
        raise InputError(f"`split.group` needs {origin} to return a dict with `x`, `y` and the group's array")
    partitions, splits = {}, _group_by_split(data, origin)
    for name, value in splits.items():
        location = f"the {name} partition of {origin}"
        rank = 3 if options.layout is None and _is_pytorch(value) else declared_rank
        batch = _read_partition(
            value, directory / name, location, options, bool(rank), _is_split(name, splits)
        )
        weights = batch.weights.get("")
        if options.weight is not None and weights is None and _is_split(name, splits):
            raise InputError(
                f"`data.weight` needs {location} to consist of dicts with the key '{options.weight}'"
            )
        partitions[name] = build_array_partition(batch.inputs, batch.targets, location, rank, weights=weights)
    return SourceData(partitions)


def _is_split(name: str, splits: Mapping[str, Any]) -> bool:
    """Return whether the partition `name` is the one from which samples are held out."""
    return name == "train" or len(splits) == 1 or (name == "validation" and "train" not in splits)


def _read_partition(
    value: Any,
    path_prefix: Path,
    origin: str,
    options: DataOptions | None,
    is_channels_first: bool,
    is_split: bool,
) -> LabeledArrays:
    """`options` is None for in-memory data, whose files the cache does not track."""
    weight_key = None if not options or options.weight is None else str(options.weight)
    is_batched = options.batched if options else None
    if _is_array_list(value):
        is_batched = np.ndim(value[0]) > 3 if is_batched is None else is_batched
    elif not _is_loader(value):
        return parse_batch(value, origin, weight_key)
    loader = disable_shuffling(value) if has_sampler(value) else value
    loader = _disable_workers(loader) if options else loader
    arrays = stream_to_disk(loader, path_prefix, origin, weight_key, is_batched, is_channels_first)
    # A stream does not expose whether it shuffles.
    if is_split and not (has_sampler(value) or is_map_style(value) or isinstance(value, list)):
        return LabeledArrays(*sort_by_content(arrays, path_prefix))
    return arrays


def _is_pytorch(value: Any) -> bool:
    """Return whether `value` is a PyTorch loader, data set or tensor, whose images are channels-first."""
    if isinstance(value, tuple | list) and value:
        return _is_pytorch(value[0])
    is_data_set = is_map_style(value) and not isinstance(value, np.generic)
    return hasattr(value, "batch_sampler") or hasattr(value, "requires_grad") or is_data_set


def _group_by_split(data: Any, origin: str) -> dict[str, Any]:
    if data is None:
        raise InputError(f"{origin} returned None")
    if isinstance(data, Mapping) and any(key in SPLIT_ALIASES for key in data):
        for key in data.keys() - SPLIT_ALIASES.keys():
            raise InputError(f"{origin} returned the split '{key}'; use train, validation and test")
        return {SPLIT_ALIASES[key]: value for key, value in data.items() if value is not None}
    if isinstance(data, tuple) and all(isinstance(item, tuple) or _is_loader(item) for item in data):
        return dict(zip(("train", "test") if len(data) == 2 else SPLIT_NAMES, data, strict=True))
    return {"train": data}


def _is_array_list(value: Any) -> bool:
    """Return whether `value` is a list of unlabeled samples or batches."""
    if not isinstance(value, list) or not all(hasattr(item, "shape") for item in value):
        return False
    is_one_rank = len({len(item.shape) for item in value}) == 1
    return is_one_rank and (
        len(value) > _MAX_ARRAY_LIST_LENGTH or len({item.shape[:1] for item in value}) > 1
    )


def _is_loader(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], tuple | Mapping)
    is_in_memory = isinstance(value, tuple | Mapping) or hasattr(value, "shape")
    return not is_in_memory and (isinstance(value, Iterable) or is_map_style(value))
