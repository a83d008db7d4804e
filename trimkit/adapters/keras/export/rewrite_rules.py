"""Rewrites a frozen graph into basic operations that the converters map one to one."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from trimkit.adapters.keras.backend import tf
from trimkit.adapters.keras.export.frozen_graph import FrozenGraph

RewriteRule = Callable[..., Any]
"""Maps an operation and placeholders for its inputs to a replacement output, or to None for no change."""

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def apply_rules(frozen: FrozenGraph, rules: dict[str, RewriteRule]) -> FrozenGraph:
    """Apply `rules` by operation type. A replacement keeps the name of the original operation."""
    if not any(node.op in rules for node in frozen.graph_def.node):
        return frozen
    graph, graph_def = frozen.import_graph(), tf.compat.v1.GraphDef()
    graph_def.versions.CopyFrom(frozen.graph_def.versions)
    graph_def.library.CopyFrom(frozen.graph_def.library)
    for node in frozen.graph_def.node:
        rule = rules.get(node.op)
        nodes = _build_replacement(graph.get_operation_by_name(node.name), rule) if rule else []
        graph_def.node.extend(nodes or [node])
    return replace(frozen, graph_def=graph_def)


def _build_replacement(op: Any, rule: RewriteRule) -> list[Any]:
    with tf.Graph().as_default() as scratch_graph:
        with tf.name_scope(f"{op.name}_parts/"):
            result = rule(op, *map(create_placeholder, op.inputs))
        if result is None:
            return []
        tf.identity(result, name=f"{op.name}/")
    sources = dict(scratch_graph.get_collection("sources"))
    nodes = [node for node in scratch_graph.as_graph_def().node if node.name not in sources]
    for node in nodes:
        node.input[:] = [sources.get(name, name) for name in node.input]
    return nodes


def create_placeholder(tensor: Any) -> Any:
    """Return a placeholder that represents `tensor` of the frozen graph inside a rule."""
    placeholder = tf.compat.v1.placeholder(tensor.dtype, tensor.shape)
    placeholder.graph.add_to_collection("sources", (placeholder.op.name, tensor.name))
    return placeholder


def _expand_einsum(op: Any, *operands: Any) -> Any:
    """Rewrite a two-operand einsum as one matrix product, which has an integer kernel."""
    terms, result = op.get_attr("equation").decode().split("->")
    if len(operands) != 2 or "." in terms or any(x.shape.rank is None for x in operands):
        return None
    (left, right), (x, y) = terms.split(","), operands
    sizes = {axis: size for axis, size in zip(left + right, [*x.shape, *y.shape], strict=True) if size}
    shared = [axis for axis in result if axis in left and axis in right]
    summed = [axis for axis in left if axis in right and axis not in result]
    rows = [axis for axis in result if axis not in right]
    columns = [axis for axis in result if axis not in left]
    is_matmul = sorted(left) == sorted(shared + rows + summed)
    is_matmul &= sorted(right) == sorted(shared + summed + columns)
    if not is_matmul:
        return None

    def get_size(axis: str) -> Any:
        return sizes.get(axis) or (
            tf.shape(x)[left.index(axis)] if axis in left else tf.shape(y)[right.index(axis)]
        )

    def reshape_axes(tensor: Any, source: list[list[str]], target: list[list[str]]) -> Any:
        """Each group of einsum axes in `source` and `target` is one axis of the tensor."""
        if source == target:
            return tensor
        dynamic_groups = [group for group in target if not set(group) <= set(sizes)]
        shape = [-1 if dynamic_groups == [group] else math.prod(map(get_size, group)) for group in target]
        return tf.reshape(tensor, shape)

    def reorder_axes(tensor: Any, current_axes: str | list[str], target_axes: str | list[str]) -> Any:
        permutation = [current_axes.index(axis) for axis in target_axes]
        return tensor if list(current_axes) == list(target_axes) else tf.transpose(tensor, permutation)

    def split_axes(axes: list[str]) -> list[list[str]]:
        return [[axis] for axis in axes]

    def convert_to_matrices(tensor: Any, axes: str, first: list[str], second: list[str]) -> Any:
        ordered = shared + first + second
        target = [*split_axes(shared), first, second]
        return reshape_axes(reorder_axes(tensor, axes, ordered), split_axes(ordered), target)

    product = tf.matmul(
        convert_to_matrices(x, left, rows, summed), convert_to_matrices(y, right, summed, columns)
    )
    axes = shared + rows + columns
    return reorder_axes(
        reshape_axes(product, [*split_axes(shared), rows, columns], split_axes(axes)), axes, result
    )


def _set_list_element_shape(op: Any, *inputs: Any) -> Any:
    """Set a TensorList's element shape, which TFLite requires and which is static for a batch size of 1."""
    arguments = dict(zip((argument.name for argument in op.op_def.input_arg), inputs, strict=True))
    element_shape = tf.get_static_value(op.inputs[list(arguments).index("element_shape")])
    source = next(other for other in op.graph.get_operations() if other.type == "Placeholder")
    if element_shape is None or element_shape.ndim != 1 or source.outputs[0].shape[0] != 1:
        return None
    attributes = {
        name: op.get_attr(name) for name in ("element_dtype", "num_elements") if name in op.node_def.attr
    }
    return getattr(tf.raw_ops, op.type)(**arguments | attributes | {"element_shape": np.abs(element_shape)})


def _expand_pool_3d(op: Any, x: Any) -> Any:
    """Pool each slice, then across the slices."""
    pool = tf.nn.max_pool2d if op.type == "MaxPool3D" else tf.nn.avg_pool2d
    window, strides, padding = op.get_attr("ksize"), op.get_attr("strides"), op.get_attr("padding").decode()
    slices = pool(tf.reshape(x, [-1, *x.shape[2:]]), window[2:4], strides[2:4], padding)
    stacks = tf.reshape(slices, [-1, x.shape[1], math.prod(slices.shape[1:3]), x.shape[-1]])
    return tf.reshape(pool(stacks, [window[1], 1], [strides[1], 1], padding), [-1, *op.outputs[0].shape[1:]])


def _expand_erfc(op: Any, y: Any) -> Any:
    """Rewrite GELU's `erfc(-x * c)` in the form that onnxruntime fuses."""
    product = op.inputs[0].op
    if product.type == "Mul" and product.inputs[0].op.type == "Neg":
        factor = tf.get_static_value(product.inputs[1])
        if factor is not None and factor.all():
            return tf.math.erf(create_placeholder(product.inputs[0].op.inputs[0]) / (1 / factor)) + 1
    return 1 - tf.math.erf(y)


def _replace_division(op: Any, x: Any, _: Any) -> Any:
    """Multiply by the reciprocal: tf2onnx moves a transpose past Mul but not past Div."""
    divisor = tf.get_static_value(op.inputs[1])
    is_in_gelu = any(consumer.type == "Erf" for consumer in op.outputs[0].consumers())
    return None if divisor is None or is_in_gelu or x.dtype != tf.float32 else x * (1 / divisor)


def _replace_spatial_mean(op: Any, x: Any, _: Any) -> Any:
    """Use average pooling, which keeps the convolutions' layout and has an integer kernel."""
    axes = tf.get_static_value(op.inputs[1])
    if x.shape.rank != 4 or axes is None or sorted(np.ravel(axes) % 4) != [1, 2] or None in x.shape[1:]:
        return None
    pooled = tf.nn.avg_pool2d(x, list(x.shape[1:3]), 1, "VALID")
    return pooled if op.get_attr("keep_dims") else tf.reshape(pooled, [-1, x.shape[-1]])


def _expand_softplus(_: Any, x: Any) -> Any:
    """The converter's own expansion overflows for inputs above 88."""
    return tf.nn.relu(x) + tf.math.log(1 + tf.exp(-tf.abs(x)))


def _expand_selu(_: Any, x: Any) -> Any:
    return _SELU_SCALE * tf.nn.relu(x) + _SELU_SCALE * _SELU_ALPHA * tf.nn.elu(tf.minimum(x, 0))


def _drop_negative_zero_guard(op: Any, _condition: Any, _replacement: Any, x: Any) -> Any:
    """Keras's argmax and argmin replace -0.0 by a tiny number, with bit operations that no format has."""
    condition, replacement = op.inputs[0].op, tf.get_static_value(op.inputs[1])
    is_tiny = replacement is not None and np.all(replacement == -np.finfo(np.float32).tiny)
    return x if is_tiny and condition.type == "LogicalAnd" and x.dtype == tf.float32 else None


def _expand_bincount(op: Any, indices: Any, _size: Any, weights: Any) -> Any:
    """Write the `multi_hot` and `count` encodings as a reduction over one-hot vectors."""
    # The size is `min(maxlength, max(minlength, ...))`, which is static if the two bounds are equal.
    minimum = op.inputs[1].op
    is_clamped = minimum.type == "Minimum" and minimum.inputs[1].op.type == "Maximum"
    if not is_clamped or weights.shape.num_elements() != 0:
        return None
    max_length, min_length = (tf.get_static_value(x.inputs[0]) for x in (minimum, minimum.inputs[1].op))
    if max_length is None or max_length != min_length:
        return None
    reduce = tf.reduce_max if op.get_attr("binary_output") else tf.reduce_sum
    return tf.cast(reduce(_encode_one_hot(indices, max_length, tf.float32), axis=-2), op.outputs[0].dtype)


def _expand_integer_one_hot(op: Any, indices: Any, _depth: Any, on_value: Any, off_value: Any) -> Any:
    """tf2onnx fails on a OneHot with integer values."""
    depth = tf.get_static_value(op.inputs[1])
    if not on_value.dtype.is_integer or depth is None or op.get_attr("axis") not in (-1, indices.shape.rank):
        return None
    return _encode_one_hot(indices, depth, on_value.dtype) * (on_value - off_value) + off_value


def _encode_one_hot(indices: Any, depth: int, dtype: Any) -> Any:
    return tf.cast(tf.equal(tf.expand_dims(indices, -1), tf.constant(np.arange(depth), indices.dtype)), dtype)


def _correct_integer_modulo(_: Any, x: Any, divisor: Any) -> Any:
    """tf2onnx gives an integer remainder the dividend's sign. This form is right with either sign."""
    return (x % divisor + divisor) % divisor if x.dtype.is_integer else None


def _expand_new_axes(op: Any, x: Any, *_: Any) -> Any:
    """Rewrite an index such as `x[None, :, None]`, which TFLite converts only for static shapes."""
    strides = tf.get_static_value(op.inputs[3])
    if x.shape.rank is None or x.shape.is_fully_defined() or strides is None or (strides != 1).any():
        return None
    new_axes, ellipsis = op.get_attr("new_axis_mask"), op.get_attr("ellipsis_mask")
    whole_axes = op.get_attr("begin_mask") & op.get_attr("end_mask")
    if not new_axes or new_axes | ellipsis | whole_axes != 2 ** len(strides) - 1:
        return None
    ellipsis_rank = op.outputs[0].shape.rank - len(strides) + 1
    for index in range(len(strides)):
        if new_axes >> index & 1:
            x = tf.expand_dims(x, index + ellipsis_rank - 1 if 0 < ellipsis < 2**index else index)
    return x


_COMMON_RULES: dict[str, RewriteRule] = {
    "DenseBincount": _expand_bincount,
    "Einsum": _expand_einsum,
    "Expm1": lambda _, x: tf.exp(x) - 1,
    "Log1p": lambda _, x: tf.math.log(1 + x),
    "SelectV2": _drop_negative_zero_guard,
}
ONNX_RULES: dict[str, RewriteRule] = _COMMON_RULES | {
    "Erfc": _expand_erfc,
    "FloorMod": _correct_integer_modulo,
    "Mean": _replace_spatial_mean,
    "OneHot": _expand_integer_one_hot,
    "RealDiv": _replace_division,
}
TFLITE_RULES: dict[str, RewriteRule] = _COMMON_RULES | {
    "AvgPool3D": _expand_pool_3d,
    "MaxPool3D": _expand_pool_3d,
    "TensorListReserve": _set_list_element_shape,
    "TensorListStack": _set_list_element_shape,
    "StridedSlice": _expand_new_axes,
    "Softplus": _expand_softplus,
    "Softsign": lambda _, x: x / (1 + tf.abs(x)),
    "Selu": _expand_selu,
}
