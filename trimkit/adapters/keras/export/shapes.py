"""Rewrites that replace shape computations with constants, without fixing a dynamic axis."""

import itertools
from typing import Any

import numpy as np

from trimkit.adapters.dynamic_axes import has_dynamic_sizes
from trimkit.adapters.keras.backend import tf
from trimkit.adapters.keras.export.frozen_graph import FrozenGraph
from trimkit.adapters.keras.export.rewrite_rules import apply_rules, create_placeholder
from trimkit.core.signature import Signature

_VALUE_DEPENDENT_OPS = ("Where", "Unique", "NonMaxSuppression", "DynamicPartition")
"""Prefixes of the operation types whose output shape depends on the input values."""


def make_reshapes_static(frozen: FrozenGraph, signature: Signature) -> FrozenGraph:
    """Give a constant target shape to each reshape with at most one dynamic axis, which becomes -1."""
    constants = {node.name for node in frozen.graph_def.node if node.op == "Const"}
    reshapes = [n.name for n in frozen.graph_def.node if n.op == "Reshape" and n.input[1] not in constants]
    if not reshapes:
        return frozen
    # Two runs identify the sizes that depend on the batch size, but not `ceil(height / 32)` or a count.
    is_measurable = not (
        frozen.has_fixed_batch
        or has_dynamic_sizes(signature)
        or any(node.op.startswith(_VALUE_DEPENDENT_OPS) for node in frozen.graph_def.node)
    )
    measured_shapes = _measure_shapes(frozen, reshapes, signature) if is_measurable else {}

    def set_target(op: Any, x: Any, _: Any) -> Any:
        shape = measured_shapes.get(op.name, op.outputs[0].shape)
        if (
            op.inputs[1].op.type == "Const"
            or shape.rank is None
            or list(shape).count(None) > 1
            or 0 in list(shape)
        ):
            return None
        return tf.reshape(x, [size or -1 for size in shape])

    return apply_rules(frozen, {"Reshape": set_target})


def _measure_shapes(frozen: FrozenGraph, names: list[str], signature: Signature) -> dict[str, Any]:
    """Return the output shape of each named operation, with None where it depends on the batch size."""
    tensors = [f"{name}:0" for name in names]
    try:
        small_shapes, large_shapes = (
            [x.shape for x in frozen.evaluate_tensors(tensors, signature.create_example_inputs(batch_size))]
            for batch_size in (2, 3)
        )
    except tf.errors.UnimplementedError:  # Without oneDNN, a CPU has no channels-first convolution.
        return {}
    return {
        name: tf.TensorShape(small).most_specific_compatible_shape(large)
        for name, small, large in zip(names, small_shapes, large_shapes, strict=True)
    }


def measure_transposed_crops(frozen: FrozenGraph, signature: Signature) -> dict[str, list[int]]:
    """Return, by name, the rows and columns that each transposed convolution of a dynamic size crops."""
    ops = [
        op
        for op in frozen.import_graph().get_operations()
        if op.type == "Conv2DBackpropInput"
        and op.get_attr("data_format") == b"NHWC"
        and None in op.inputs[2].shape[1:3]
        and _depends_only_on_shape(op.inputs[0], op.inputs[2])
    ]
    if not ops:
        return {}
    tensors = [tensor.name for op in ops for tensor in op.inputs]
    values = frozen.evaluate_tensors(tensors, signature.create_example_inputs(1))
    crops = {}
    for op, (output_shape, kernel, x) in zip(ops, itertools.batched(values, 3, strict=True), strict=True):
        strides, dilations = (np.array(op.get_attr(name)[1:3]) for name in ("strides", "dilations"))
        full_size = strides * (np.array(x.shape[1:3]) - 1) + dilations * (np.array(kernel.shape[:2]) - 1) + 1
        crops[op.name] = (full_size - output_shape[1:3]).tolist()
    return crops


def _depends_only_on_shape(tensor: Any, source: Any) -> bool:
    """Return whether `tensor` is computed from constants and the shape of `source` alone."""
    op = tensor.op
    if op.type == "Shape":
        return op.inputs[0] is (source.op.inputs[0] if source.op.type == "ExpandDims" else source)
    return (
        tensor.dtype.is_integer
        and op.type != "Placeholder"
        and all(_depends_only_on_shape(x, source) for x in op.inputs)
    )


def restore_dilated_convolutions(frozen: FrozenGraph, signature: Signature) -> FrozenGraph:
    """Rewrite each SpaceToBatchND, convolution and BatchToSpaceND as one dilated convolution."""

    def find_producer(node: Any) -> Any:
        source = node.inputs[0].op
        return find_producer(source) if source.type in ("Squeeze", "ExpandDims") else source

    def restore_convolution(op: Any, *_: Any) -> Any:
        layer = find_producer(op)
        if (
            layer.type not in ("Conv2D", "DepthwiseConv2dNative")
            or find_producer(layer).type != "SpaceToBatchND"
        ):
            return None
        source, rates, pads = find_producer(layer).inputs
        tensors = (rates, pads, op.inputs[2])
        values = [tf.get_static_value(tensor) for tensor in tensors]
        if any(value is None for value in values):
            # The paddings and the crops depend on the dynamic sizes, but their difference does not.
            values = frozen.evaluate_tensors([x.name for x in tensors], signature.create_example_inputs(1))
        return _build_dilated_convolution(layer, create_placeholder(source), values[0], values[1] - values[2])

    return apply_rules(frozen, {"BatchToSpaceND": restore_convolution})


def _build_dilated_convolution(layer: Any, x: Any, rates: np.ndarray, pads: np.ndarray) -> Any:
    kernel = create_placeholder(layer.inputs[1])
    total_padding = (np.array(kernel.shape[2 - len(rates) : 2]) - 1) * rates
    is_same_padding = (pads == np.stack([total_padding // 2, total_padding - total_padding // 2], 1)).all()
    if pads.any() and not is_same_padding:
        x = tf.pad(x, [[0, 0], *pads, [0, 0]])
    is_1d = len(rates) == 1
    y = getattr(tf.raw_ops, layer.type)(
        input=tf.expand_dims(x, 1) if is_1d else x,
        filter=kernel,
        strides=[1] * 4,
        padding="SAME" if is_same_padding else "VALID",
        dilations=[1] * (3 - len(rates)) + [*map(int, rates), 1],
    )
    return tf.squeeze(y, 1) if is_1d else y
