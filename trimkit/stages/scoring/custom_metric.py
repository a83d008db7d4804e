"""Calls the user's `metric` function with a model's `predict`."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from trimkit.core import user_code
from trimkit.core.errors import InputError, TrimkitError, summarize_error
from trimkit.core.signature import InputArrays, Signature, TensorSpec

type PredictOutputs = Callable[[InputArrays], list[np.ndarray]]
type CustomMetric = str | Callable[..., float]
"""A function, or a reference such as `file.py:function`."""


def compute_custom_metric(
    metric: CustomMetric,
    signature: Signature,
    predict_outputs: PredictOutputs,
    split: Literal["validation", "test"],
) -> float:
    def predict(inputs: Any) -> dict[str, np.ndarray]:
        return _predict_named_outputs(signature, predict_outputs, inputs)

    name = metric if isinstance(metric, str) else getattr(metric, "__name__", repr(metric))
    function = user_code.import_object(metric) if isinstance(metric, str) else metric
    try:
        result = function(predict, split)
    except TrimkitError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"`metric` {name}(predict, '{split}') failed: {type(error).__name__}: {summarize_error(error)}"
        ) from error
    value = math.inf
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        value = math.inf if isinstance(result, str) else float(result)
    # On the validation split, an undefined value rejects one candidate of a search.
    if value > 1 + 1e-6 or (split == "test" and not math.isfinite(value)):
        raise InputError(
            f"`metric` {name} must return a fraction of at most 1, higher being better, not {result!r:.60}"
        )
    return value


def _predict_named_outputs(
    signature: Signature, predict_outputs: PredictOutputs, inputs: Any
) -> dict[str, np.ndarray]:
    """Accept images in either layout and answer in that layout, so that one function serves every format."""
    names = [spec.name for spec in signature.inputs]
    batch = dict(inputs) if isinstance(inputs, Mapping) else {names[0]: inputs}
    if len(batch) == 1 == len(names):
        batch = dict(zip(names, batch.values(), strict=True))
    if set(batch) != set(names):
        raise InputError(f"`metric` called `predict` with {list(batch)}, but the model's inputs are {names}")
    is_transposed = False
    for spec in signature.inputs:
        array = np.asarray(batch[spec.name])
        channels_first = _is_channels_first(spec, array)
        is_transposed |= channels_first != spec.channels_first
        batch[spec.name] = np.moveaxis(array, 1, -1) if channels_first else array
    outputs = {}
    for output_spec, output in zip(
        signature.outputs, predict_outputs(signature.bind_inputs(batch)), strict=True
    ):
        if is_transposed and output_spec.channels_first:
            output = np.moveaxis(output, 1, -1)
        elif is_transposed and len(output_spec.shape) == 3 and not signature.inputs[0].channels_first:
            output = np.moveaxis(output, -1, 1)
        outputs[output_spec.name] = output
    return outputs


def _is_channels_first(spec: TensorSpec, array: np.ndarray) -> bool:
    """Return the model's own layout, unless only the other one fits `array`."""

    def fits_layout(channels_first: bool) -> bool:
        shape = (*array.shape[2:], array.shape[1]) if channels_first else array.shape[1:]
        sizes = enumerate(zip(shape, spec.shape, strict=True))
        return all(actual == expected or index in spec.dynamic_axes for index, (actual, expected) in sizes)

    if array.ndim != len(spec.shape) + 1 or array.ndim < 3:
        return False
    is_other_layout = (
        array.ndim == 4 and not fits_layout(spec.channels_first) and fits_layout(not spec.channels_first)
    )
    return spec.channels_first != is_other_layout
