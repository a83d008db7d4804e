"""Infers a network's inputs by recording the operators that it runs on candidate layouts and dtypes."""

import inspect
import math
from collections.abc import Mapping, Sequence
from itertools import islice, product

import numpy as np
from torch import nn

from trimkit.adapters.torch.fx.archive import create_example_tensors
from trimkit.adapters.torch.loading.recorder import (
    CONVOLUTIONS,
    OTHER_LAYERS,
    RESHAPES,
    TRANSPOSES,
    OperatorRecorder,
    record_operators,
)
from trimkit.adapters.torch.outputs import list_tensors
from trimkit.core.errors import InputError, ShapeError, summarize_error
from trimkit.core.signature import Signature, TensorSpec

SHAPE_ADVICE = "Check `data.preprocess` (resize, center_crop, reshape) and `data.layout`."
_MAX_ATTEMPTS = 256
_IMAGE_CHANNEL_COUNTS = (1, 3, 4)


def _get_input_names(network: nn.Module, data_names: Sequence[str]) -> list[str]:
    """Return the names of the `forward` parameters that receive `data_names`, in order."""
    parameters = inspect.signature(network.forward).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if not positional:
        return list(data_names)
    required_count = sum(p.default is p.empty for p in positional)
    names = [p.name for p in positional[: max(required_count, len(data_names))]]
    if not (len(names) == 1 == len(data_names) or set(names) == set(data_names)):
        raise InputError(f"the model's inputs are {names}, but the data holds {list(data_names)}")
    return names


def _list_specs(name: str, sample: np.ndarray) -> list[TensorSpec]:
    """Return the layouts and dtypes in which a model may accept `sample`, the most common first."""
    shape = sample.shape[1:]
    layouts = [(shape, True), (shape, False)] if len(shape) > 1 else [(shape, False)]
    if len(shape) == 2:
        layouts.reverse()
    if len(shape) < 3:
        layouts.append(((*shape, 1), True))
    elif shape[-1] == 1:
        layouts.append((shape[:-1], False))
    # With several channels, the element order of a flattened sample is ambiguous.
    if len(shape) == 2 or (len(shape) > 2 and shape[-1] == 1):
        layouts.append(((math.prod(shape),), False))
    dtypes = ["float32"]
    if np.array_equal(sample, np.rint(sample)):
        dtypes.insert(int(sample.dtype.kind != "i" or len(shape) > 1), "int64")
    if sample.dtype == bool:
        dtypes.insert(0, "bool")
    return [
        TensorSpec(name=name, shape=shape, dtype=dtype, channels_first=channels_first)
        for dtype, (shape, channels_first) in product(dtypes, layouts)
    ]


def infer_inputs(
    network: nn.Module,
    candidates: Sequence[Sequence[TensorSpec]],
    batch_size: int = 2,
    is_transposed: bool = False,
) -> tuple[TensorSpec, ...]:
    """Return the first combination of `candidates`, one per input, that runs and matches the operators.

    `is_transposed` says that the samples were stored channels-first.
    """
    failures: list[str] = []
    fallbacks: dict[int, tuple[TensorSpec, ...]] = {}
    for specs in islice(product(*candidates), _MAX_ATTEMPTS):
        try:
            inputs = create_example_tensors(Signature(inputs=specs), batch_size)
            recorder, result = record_operators(network, inputs)
        except Exception as error:
            failures.append(summarize_error(error))
            continue
        if recorder.normalizes_over_batch_only:
            raise InputError(
                "the model applies BatchNorm with `track_running_stats=False` to flat features, so its "
                "output for a batch of 1 would be constant. Train it with `track_running_stats=True`."
            )
        if not (shapes := [list(tensor.shape) for tensor in list_tensors(result)]):
            raise InputError(f"the model returns a {type(result).__name__} that holds no tensor")
        has_batched_output = any(shape[:1] == [batch_size] for shape in shapes)
        if not has_batched_output and recorder.splits_samples:
            failures.append(f"{batch_size} samples give an output of {shapes[0]}")
        elif len(specs) != 1 or _matches_layout(specs[0], recorder):
            if has_batched_output and (is_transposed or not _permutes_flat_features(specs[0], recorder)):
                return specs
            fallbacks.setdefault(0 if has_batched_output else 2, specs)
        elif len(specs[0].shape) == 2 and not specs[0].channels_first:
            # Sequence data may already be in the model's layout.
            fallbacks.setdefault(1 if has_batched_output else 3, specs)
    if fallbacks:
        return fallbacks[min(fallbacks)]
    descriptions = ", ".join(f"'{specs[0].name}' of {list(specs[0].shape)}" for specs in candidates)
    cause = f": {failures[0]}" if failures else ""
    message = f"wrong input shape: the model does not take samples {descriptions} (channels last){cause}."
    raise ShapeError(message, SHAPE_ADVICE)


def _permutes_flat_features(spec: TensorSpec, recorder: OperatorRecorder) -> bool:
    """Whether `spec` transposes arrays that are not channels-last images, for a model that flattens them."""
    is_flattened = recorder.find_first(CONVOLUTIONS, TRANSPOSES, OTHER_LAYERS) in OTHER_LAYERS
    return is_flattened and spec.channels_first and spec.shape[-1] not in _IMAGE_CHANNEL_COUNTS


def _matches_layout(spec: TensorSpec, recorder: OperatorRecorder) -> bool:
    """A sample can run in the wrong layout by chance, so the first operators decide."""
    if len(spec.shape) == 2:
        first = recorder.find_first(CONVOLUTIONS, TRANSPOSES, OTHER_LAYERS, RESHAPES)
        return spec.channels_first == (first in CONVOLUTIONS)
    if len(spec.shape) > 2 and not spec.channels_first:
        return recorder.find_first(CONVOLUTIONS, TRANSPOSES) not in CONVOLUTIONS
    return True


def list_input_candidates(network: nn.Module, sample: Mapping[str, np.ndarray]) -> list[list[TensorSpec]]:
    names = _get_input_names(network, list(sample))
    arrays = list(sample.values()) if len(sample) == 1 else [sample[name] for name in names]
    return [_list_specs(name, array) for name, array in zip(names, arrays, strict=True)]
