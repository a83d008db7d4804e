"""Names the outputs of a network or a serving function, and infers their specs."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from tensorflow.python.util import nest

from trimkit.adapters.keras.backend import tf
from trimkit.core.errors import InputError
from trimkit.core.signature import OutputKind, OutputSpec
from trimkit.formats.names import reserve_unique_name

_PASS_THROUGH_OPS = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Cast", "StridedSlice")
_PROBABILITY_OPS = ("Softmax", "Sigmoid")
_UNBOUNDED_OPS = ("LogSoftmax", "MatMul", "BatchMatMulV2", "Conv2D", "BiasAdd")


def flatten_outputs(result: Any, layer_names: Sequence[str], input_names: Iterable[str]) -> dict[str, Any]:
    """Return the tensors of a nested `result` by unique name, with floating-point ones as float32.

    A name consists of the tensor's keys in `result`. Without keys it is the entry of `layer_names`, if any.
    """
    items = [(path, value) for path, value in nest.flatten_with_tuple_paths(result) if value is not None]
    if not items:
        raise InputError("the model returns no tensor")
    used_names, outputs = set(input_names), {}
    for index, (path, value) in enumerate(items):
        if len(items) == 1:
            name = "output"
        elif keys := list(itertools.dropwhile(lambda key: not isinstance(key, str), path)):
            name = "_".join(map(str, keys))
        else:
            name = layer_names[index] if len(layer_names) == len(items) else f"output_{index}"
        name = reserve_unique_name(name, used_names, "_", first_number=1)
        outputs[name] = _convert_output(name, value)
    return outputs


def sort_output_names(names: Iterable[str]) -> list[str]:
    """Sort a serving function's output `names`, with `output_2` before `output_10`."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number.group().zfill(12), name))


def _convert_output(name: str, value: Any) -> Any:
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise InputError(f"the model's output '{name}' is a {type(value).__name__}, but must be dense")
    tensor = tf.convert_to_tensor(value)
    if tensor.dtype.is_floating:
        return tf.cast(tensor, tf.float32)
    if not (tensor.dtype.is_integer or tensor.dtype.is_bool):
        raise InputError(
            f"the model's output '{name}' has dtype {tensor.dtype.name}, but must be float, integer or bool"
        )
    return tensor


def infer_output_spec(
    name: str,
    tensor: Any,
    shapes: Mapping[int, tuple[int, ...]],
    is_input_channels_first: bool,
) -> OutputSpec:
    """Describe a traced output `tensor`, given its `shapes` by batch size. No axis is marked as dynamic."""
    is_batched = all(shape[:1] == (batch_size,) for batch_size, shape in shapes.items())
    shape = (shapes[1][1:] or (1,)) if is_batched else shapes[1]
    # An image output has the layout of the first input.
    channels_first = is_batched and len(shape) == 3 and is_input_channels_first
    return OutputSpec(
        name=name,
        shape=shape,
        dtype=np.dtype(tensor.dtype.as_numpy_dtype).name,
        kind=_infer_kind(tensor, channels_first),
        channels_first=channels_first,
        is_batched=is_batched,
    )


def _infer_kind(tensor: Any, channels_first: bool) -> OutputKind:
    """Return what the final operation proves. Task resolution keeps `logits` only for class scores."""
    if not tensor.dtype.is_floating:
        return "values"
    # A softmax over axis 1 ends in a transpose.
    while tensor.op.type in _PASS_THROUGH_OPS or (channels_first and tensor.op.type == "Transpose"):
        tensor = tensor.op.inputs[0]
    if tensor.op.type in _PROBABILITY_OPS:
        return "probabilities"
    return "logits" if tensor.op.type in _UNBOUNDED_OPS else "values"
