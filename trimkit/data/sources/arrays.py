"""Reads an `.npz` file or a directory of IDX files."""

import re
import struct
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.data.archives import read_arrays, read_bytes
from trimkit.data.samples import (
    DEFAULT_INPUT_NAME,
    SPLIT_ALIASES,
    ArraySamples,
    Partition,
    SourceData,
    validate_weights,
)
from trimkit.data.sources import SourceRequest
from trimkit.data.storage import RaggedArray, SampleArray, move_axis
from trimkit.data.targets import RawTarget, TargetArray
from trimkit.options.data import IDX_PATTERN

ARRAY_KEY_PATTERN = re.compile(rf"(?i)(?P<role>[xy])(_(?P<split>{'|'.join(SPLIT_ALIASES)}))?(_(?P<name>.+))?")
NamedArrays = dict[str, SampleArray]
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_source(request: SourceRequest) -> SourceData:
    options = request.options
    path = Path(str(options.path))
    arrays = _read_idx_directory(path) if path.is_dir() else read_arrays(path, request.scratch_directory)
    is_channels_first = options.layout == "channels_first"
    if options.layout is None:  # Use the manifest's layout if it describes arrays of the same shape.
        shapes = {array.shape[1:] for array in arrays.values()}
        is_channels_first = any(
            spec.layout == "channels_first" and (spec.shape[-1], *spec.shape[:-1]) in shapes
            for spec in request.stored_preprocessing.inputs.values()
        )
    channels_first_rank = 2 if is_channels_first else None
    return build_array_source(arrays, str(path), channels_first_rank, options.split.group, options.weight)


def group_arrays(arrays: Mapping[str, SampleArray]) -> tuple[dict[str, NamedArrays], dict[str, NamedArrays]]:
    """Group arrays with keys such as `x`, `y_train` and `x_test_NAME` into inputs and targets by split."""
    inputs: dict[str, NamedArrays] = defaultdict(dict)
    targets: dict[str, NamedArrays] = defaultdict(dict)
    for key, array in arrays.items():
        if match := ARRAY_KEY_PATTERN.fullmatch(key):
            split = SPLIT_ALIASES[(match["split"] or "train").lower()]
            if match["role"] in "xX":
                inputs[split][match["name"] or DEFAULT_INPUT_NAME] = array
            else:
                targets[split][match["name"] or ""] = array
    return inputs, targets


def find_split_key(keys: Collection[str], name: str | int | None, split: str) -> str | None:
    """Return the key of the array `name` in `split`: `NAME_SPLIT`, or plain `NAME` for training."""
    candidates = [f"{name}_{alias}" for alias, alias_split in SPLIT_ALIASES.items() if alias_split == split]
    candidates += [str(name)] if split == "train" else []
    return None if name is None else next((key for key in candidates if key in keys), None)


def build_array_source(
    arrays: Mapping[str, SampleArray],
    origin: str,
    channels_first_rank: int | None,
    group_key: str | int | None,
    weight_key: str | int | None,
) -> SourceData:
    reserved_keys = (group_key, weight_key)
    inputs_by_split, targets = group_arrays({key: arrays[key] for key in arrays if key not in reserved_keys})
    if not inputs_by_split:
        raise InputError(f"{origin} has {list(arrays)}; it needs `x` and `y`, or `x_train`, `y_train`, ...")
    partitions = {}
    for split, inputs in inputs_by_split.items():
        columns = []
        for recipe_key, name in (("split.group", group_key), ("data.weight", weight_key)):
            key = find_split_key(arrays, name, split)
            if name is not None and not key and (split == "train" or len(inputs_by_split) == 1):
                raise InputError(f"`{recipe_key}`: {origin} has no array '{name}', only {list(arrays)}")
            columns.append(arrays[key] if key else None)
        location = f"the {split} partition of {origin}" if len(inputs_by_split) > 1 else origin
        partitions[split] = build_array_partition(
            inputs, targets[split], location, channels_first_rank, *columns
        )
    return SourceData(partitions)


def build_array_partition(
    inputs: NamedArrays,
    targets: NamedArrays,
    origin: str,
    channels_first_rank: int | None = None,
    groups: SampleArray | None = None,
    weights: SampleArray | None = None,
) -> Partition:
    samples = ArraySamples(inputs, origin, channels_first_rank)
    if "" in targets and len(targets) > 1:
        progress.add_note(
            f"{origin} has `y`, so it ignores the other targets: {sorted(filter(None, targets))}."
        )
        targets = {"": targets[""]}
    roles = [*(("labels", array) for array in targets.values()), ("groups", groups), ("weights", weights)]
    for role, array in roles:
        is_invalid_rank = role != "labels" and isinstance(array, RaggedArray)
        if array is not None and (array.shape[:1] != (len(samples),) or is_invalid_rank):
            raise InputError(f"{origin} has {len(samples)} samples, but {role} of shape {list(array.shape)}")
    # A target has a channel axis only if it has as many axes as an input; a mask has one less.
    transposed_ranks = {inputs[name].ndim for name in samples.transposed_inputs}
    raw_targets: dict[str, RawTarget] = {
        key: TargetArray(move_axis(array, 0, -1) if array.ndim in transposed_ranks else array, origin)
        for key, array in targets.items()
    }
    return Partition(
        samples,
        raw_targets,
        None if groups is None else np.asarray(groups),
        None if weights is None else validate_weights(np.asarray(weights), origin),
    )


def _read_idx_directory(directory: Path) -> dict[str, np.ndarray]:
    paths: dict[str, Path] = {}
    for path in sorted(filter(Path.is_file, directory.glob(IDX_PATTERN))):
        role = "y" if "label" in path.name else "x"
        key = f"{role}_{'test' if re.search('t10k|test', path.name) else 'train'}"
        first_path = paths.setdefault(key, path)
        if first_path.name != path.name.removesuffix(".gz") and first_path != path:
            raise InputError(f"{directory} has more than one data set: {first_path.name} and {path.name}")
    if not paths:
        raise InputError(f"{directory} contains no IDX files, such as train-images-idx3-ubyte.gz")
    return {key: _read_idx_file(path) for key, path in paths.items()}


def _read_idx_file(path: Path) -> np.ndarray:
    content = read_bytes(path)
    try:
        type_code, rank = struct.unpack_from(">xxBB", content)
        shape = struct.unpack_from(f">{rank}I", content, 4)
        return np.frombuffer(content, _IDX_DTYPES[type_code], offset=4 + 4 * rank).reshape(shape)
    except (struct.error, KeyError, ValueError) as error:
        raise InputError(f"{path} is truncated, or not an IDX file") from error
