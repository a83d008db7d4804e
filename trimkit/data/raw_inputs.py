"""Converts raw rows, arrays and images to model inputs with a manifest's `preprocessing`."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import InputPreprocessing, PreprocessingSpec
from trimkit.core.signature import Signature, squeeze_shape
from trimkit.data import images
from trimkit.data.archives import read_arrays
from trimkit.data.dataset import SPLIT_NAMES, NamedInputs, iter_batch_indices, iter_uniform_batch_indices
from trimkit.data.preprocessing.steps import cast_to_model_input, compile_steps, count_sizing_steps
from trimkit.data.samples import to_sample_array, validate_batch
from trimkit.data.sources.arrays import group_arrays
from trimkit.data.storage import RaggedArray, SampleArray, collect_samples, get_sample_shapes

NamedBatches = Iterator[tuple[list[str], NamedInputs]]
_DynamicAxes = Mapping[str, Collection[int]]
_INPUT_ORIGIN = "the input"


def read_raw_inputs(
    preprocessing: PreprocessingSpec,
    raw: Any,
    batch_size: int,
    signature: Signature | None = None,
    classes: Sequence[str] | None = None,
) -> NamedBatches:
    """Yield the sample names (file names or indices) and the model inputs of each batch.

    Samples may have any size on a dynamic axis of `signature`; a batch never mixes sizes. The model's
    `classes` help to identify the columns of a table that has no header.
    """
    inputs, schema = preprocessing.inputs, preprocessing.table
    dynamic_axes = _get_dynamic_axes(inputs, signature)
    if isinstance(raw, str | os.PathLike):
        raw = Path(raw)
        if not raw.exists():
            raise InputError(f"no such file or directory: {raw}")
        if raw.suffix.lower() in (".npy", ".npz"):
            raw = _read_input_arrays(raw)
    if named_sources := _list_image_sources(raw, bool(schema)):
        if schema or len(inputs) > 1:
            raise InputError(f"this model takes {'rows of a table' if schema else list(inputs)}, not images")
        return _iter_image_batches(named_sources, inputs, batch_size, dynamic_axes)
    if schema or isinstance(raw, Path):
        return _iter_table_batches(raw, preprocessing, batch_size, classes, dynamic_axes)
    return _iter_array_batches(raw, inputs, batch_size, dynamic_axes)


def _get_dynamic_axes(inputs: dict[str, InputPreprocessing], signature: Signature | None) -> _DynamicAxes:
    """Return the axes of each raw input that may have any size."""
    axes = {spec.name: spec.dynamic_axes for spec in signature.inputs} if signature else {}
    if len(axes) == 1:  # Pairs for an embedding model are two raw inputs.
        axes = dict.fromkeys(inputs, *axes.values())
    return {name: axes.get(name, ()) for name in inputs}


def _read_input_arrays(path: Path) -> Any:
    """Return the inputs of the first partition present among test, validation and train, or all arrays."""
    arrays = read_arrays(path)
    partitions = group_arrays(arrays)[0]
    inputs = next((partitions[name] for name in reversed(SPLIT_NAMES) if name in partitions), arrays)
    return next(iter(inputs.values())) if len(inputs) == 1 else inputs


def _list_image_sources(raw: Any, is_table_model: bool) -> list[tuple[str, images.ImageSource]]:
    if isinstance(raw, Path) and raw.is_dir():
        if not (files := images.list_image_files(raw)):
            raise InputError(f"{raw} contains no images")
        return [(file.relative_to(raw).as_posix(), file) for file in files]
    if isinstance(raw, Path):
        return [(raw.name, raw)] if raw.suffix.lower() in images.IMAGE_SUFFIXES else []
    items = raw if isinstance(raw, list | tuple) else [raw]
    if is_table_model or not all(isinstance(item, str | os.PathLike | Image.Image) for item in items):
        return []
    return [
        (str(index), item) if isinstance(item, Image.Image) else (str(item), Path(item))
        for index, item in enumerate(items)
    ]


def _iter_image_batches(
    named_sources: Sequence[tuple[str, Any]],
    inputs: dict[str, InputPreprocessing],
    batch_size: int,
    dynamic_axes: _DynamicAxes,
) -> NamedBatches:
    ((name, spec),) = inputs.items()
    if spec.takes_image_files is False:
        raise InputError(
            "this model's data was not 0-255 pixels, so its manifest does not define how to scale an image "
            "file. Pass arrays as the model takes them, or rebuild it with `data` that has `preprocess`."
        )
    sizing_count = count_sizing_steps(spec.steps)
    if spec.bit_depth != 16:
        images.require_full_range((source, images.read_16_bit_maximum(source)) for _, source in named_sources)
    for start in range(0, len(named_sources), batch_size):
        sample_names, sources = zip(*named_sources[start : start + batch_size], strict=True)
        samples = images.decode_images(
            sources, images.get_channel_count(spec.shape), spec.steps[:sizing_count]
        )
        names_by_shape = {sample.shape: name for sample, name in zip(samples, sample_names, strict=True)}
        if len(names_by_shape) > 1 and not dynamic_axes[name]:
            first, second, *_ = (f"{name} is {list(shape)}" for shape, name in names_by_shape.items())
            raise InputError(
                f"the images differ in size: {first}, and {second}, but the model takes one size"
            )
        for rows in iter_uniform_batch_indices(np.array([sample.shape for sample in samples]), batch_size):
            batch = np.stack([samples[row] for row in rows])
            if not sizing_count:
                batch = _to_batch(
                    batch, spec.model_copy(update={"layout": "channels_last"}), name, dynamic_axes
                )
            batch = compile_steps(spec.steps[sizing_count:], batch.shape[1:])(batch)
            yield (
                [images.escape_file_name(sample_names[row]) for row in rows],
                {name: cast_to_model_input(batch)},
            )


def _iter_table_batches(
    raw: Any,
    preprocessing: PreprocessingSpec,
    batch_size: int,
    classes: Sequence[str] | None,
    dynamic_axes: _DynamicAxes,
) -> NamedBatches:
    # Only tables need pyarrow, which is slow to import.
    from trimkit.data.tables.dialect import Dialect
    from trimkit.data.tables.features import FeatureEncoder, align_columns, read_numeric_column
    from trimkit.data.tables.files import build_table, read_table
    from trimkit.data.tables.row_index import drop_row_index

    schema = preprocessing.table
    if isinstance(raw, Path):
        table = read_table(raw, Dialect(keeps_missing_rows=True), schema)
        table = drop_row_index(table, schema, classes) if schema else table
    else:
        table = build_table(raw, _INPUT_ORIGIN, schema)
    if not schema:
        index_columns = table.find_index_columns()
        if not (features := [name for name in table.columns if name not in index_columns]):
            raise InputError(f"{table.origin} has no feature column, only the row index {index_columns}")
        matrix = np.stack([read_numeric_column(table, name) for name in features], axis=1)
        yield from _iter_array_batches(matrix, preprocessing.inputs, batch_size, dynamic_axes)
        return
    encoder = FeatureEncoder(align_columns(table, schema), schema.features)
    ((name, spec),) = preprocessing.inputs.items()
    transform = compile_steps(spec.steps, (encoder.width,))
    for rows in iter_batch_indices(len(table), batch_size):
        yield list(map(str, rows)), {name: cast_to_model_input(transform(encoder.encode_rows(rows)))}


def _iter_array_batches(
    raw: Any, inputs: dict[str, InputPreprocessing], batch_size: int, dynamic_axes: _DynamicAxes
) -> NamedBatches:
    if isinstance(raw, list | tuple) and raw and all(isinstance(sample, Mapping) for sample in raw):
        raw = {name: [sample.get(name) for sample in raw] for name in raw[0]}
    if len(inputs) == 1 and not isinstance(raw, Mapping):
        raw = dict.fromkeys(inputs, raw)
    if not isinstance(raw, Mapping) or inputs.keys() - raw.keys():
        raise InputError(f"this model takes the inputs {list(inputs)}; pass a dict or an .npz with each")
    try:
        arrays = {name: _to_samples(raw[name], spec, name, dynamic_axes) for name, spec in inputs.items()}
    except ValueError as error:
        raise InputError(f"{_INPUT_ORIGIN} is not an array: its samples differ in shape") from error
    if len(counts := {len(array) for array in arrays.values()}) > 1:
        raise InputError(f"the inputs differ in their number of samples: {sorted(counts)}")
    compile_input_steps = lru_cache(len(inputs))(lambda name, shape: compile_steps(inputs[name].steps, shape))
    for rows in iter_uniform_batch_indices(
        np.hstack(list(map(get_sample_shapes, arrays.values()))), batch_size
    ):
        batch = {name: validate_batch(array[rows], rows, _INPUT_ORIGIN) for name, array in arrays.items()}
        batch = {name: compile_input_steps(name, array.shape[1:])(array) for name, array in batch.items()}
        yield list(map(str, rows)), {name: cast_to_model_input(array) for name, array in batch.items()}


def _to_samples(raw: Any, spec: InputPreprocessing, name: str, dynamic_axes: _DynamicAxes) -> SampleArray:
    array = to_sample_array(raw, _INPUT_ORIGIN)
    if not isinstance(array, RaggedArray):
        return _to_batch(array, spec, name, dynamic_axes)
    if not (dynamic_axes[name] or count_sizing_steps(spec.steps)):
        raise InputError(f"{_INPUT_ORIGIN} is not an array: its samples differ in shape")
    batches = (_to_batch(array.read_sample(row), spec, name, dynamic_axes) for row in range(len(array)))
    return collect_samples([sample for batch in batches for sample in batch], _INPUT_ORIGIN)


def _match_dynamic_shape(
    array: np.ndarray, spec: InputPreprocessing, axes: Collection[int]
) -> np.ndarray | None:
    """Return a channels-last batch, if `array` differs from `spec.shape` only in its size on `axes`.

    It may be a single sample, and may lack or add a channel axis of size 1.
    """
    is_channels_first = spec.layout == "channels_first"
    for batch in (array, array[np.newaxis]):
        candidates = [np.moveaxis(batch, 1, -1) if is_channels_first and batch.ndim > 2 else batch]
        if spec.shape[-1:] == (1,) and len(spec.shape) - 1 not in axes:
            candidates.append(batch[..., np.newaxis])
        elif batch.ndim > 2 and batch.shape[-1] == 1:
            candidates.append(batch[..., 0])
        for candidate in (candidate for candidate in candidates if candidate.ndim == len(spec.shape) + 1):
            if all(axis in axes or size == spec.shape[axis] for axis, size in enumerate(candidate.shape[1:])):
                return candidate
    return None


def _to_batch(
    array: np.ndarray, spec: InputPreprocessing, name: str, dynamic_axes: _DynamicAxes
) -> np.ndarray:
    """Return one or more samples as a channels-last batch. They may be flat, or differ in size-1 axes."""
    if (axes := dynamic_axes[name]) and (batch := _match_dynamic_shape(array, spec, axes)) is not None:
        return batch
    is_channels_first = spec.layout == "channels_first"
    shape = (spec.shape[-1], *spec.shape[:-1]) if is_channels_first else spec.shape
    accepted_shapes = [squeeze_shape(shape), [np.prod(shape)]]
    if squeeze_shape(array.shape[1:]) in accepted_shapes or squeeze_shape(array.shape) in accepted_shapes:
        array = array.reshape(-1, *shape)
    elif count_sizing_steps(spec.steps) and array.ndim - len(shape) in (0, 1):
        array = array[np.newaxis] if array.ndim == len(shape) else array
    else:
        actual = f"has {list(array.shape)}, including any batch axis" if array.ndim else "is not an array"
        hint = "; the manifest has no `resize` step" if len(squeeze_shape(shape)) > 1 and array.ndim else ""
        if axes:
            free_axes = sorted((axis + is_channels_first) % len(shape) for axis in axes)
            hint = f"; only the sample axes {free_axes} may have another size"
        raise InputError(
            f"wrong input shape: '{name}' takes samples of {list(shape)}, but the input {actual}{hint}"
        )
    return np.moveaxis(array, 1, -1) if is_channels_first else array
