"""Folds constants, and folds BatchNorm and other constant affine operations into the preceding layer."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np

from trimkit.adapters.keras.backend import tf
from trimkit.adapters.keras.export.frozen_graph import FrozenGraph

BIAS_SUFFIX = "/biased"
"""Appended to a layer's name to name its BiasAdd."""

_LINEAR_OPS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "MatMul", "BatchMatMulV2")
_DATA_MOVEMENT_OPS = ("Identity", "Squeeze", "Reshape")


def fold_constants(frozen: FrozenGraph) -> FrozenGraph:
    """Precompute the tensors that do not depend on the inputs. Grappler would also rename the layers."""
    constant_ops = set()
    constant_names: dict[str, str] = {}
    for op in frozen.import_graph().get_operations():
        if op.type == "Const" or (
            op.inputs and not op._is_stateful and all(x.op in constant_ops for x in op.inputs)
        ):
            constant_ops.add(op)
        else:
            inputs = [x for x in op.inputs if x.op in constant_ops and x.op.type != "Const"]
            computed = [x for x in inputs if x.dtype != tf.variant]
            constant_names |= {x.name: f"{x.op.name}/value_{x.value_index}" for x in computed}
    if not constant_names:
        return frozen
    graph_def = copy.deepcopy(frozen.graph_def)
    for node in graph_def.node:
        node.input[:] = [constant_names.get(x if ":" in x else f"{x}:0", x) for x in node.input]
    values = frozen.evaluate_tensors(list(constant_names))
    graph_def.node.extend(map(_create_constant_node, constant_names.values(), values, strict=True))
    return replace(frozen, graph_def=graph_def).remove_unused_nodes()


def fold_affine_ops(frozen: FrozenGraph) -> FrozenGraph:
    """Return a graph in which each layer is one operation and one BiasAdd."""
    graph_def = copy.deepcopy(frozen.graph_def)
    nodes = {node.name: node for node in graph_def.node}
    for op in frozen.import_graph().get_operations():
        kernel = _get_float_constant(op.inputs[1]) if op.type in _LINEAR_OPS else None
        if kernel is not None and _is_foldable(op, kernel):
            graph_def.node.extend(_fold_into_layer(op, kernel, nodes))
    return replace(frozen, graph_def=graph_def).remove_unused_nodes()


def _is_foldable(op: Any, kernel: np.ndarray) -> bool:
    if "MatMul" in op.type:
        return kernel.ndim == 2 and op.outputs[0].shape.rank is not None
    return op.get_attr("data_format").endswith(b"C") and op.outputs[0].shape[-1] is not None


def _fold_into_layer(layer: Any, kernel: np.ndarray, nodes: dict[str, Any]) -> list[Any]:
    """Replace the affine nodes that follow `layer` with identities in `nodes`, and return the new nodes."""
    tensor = layer.outputs[0]
    channel_count = tensor.shape[-1]
    scale, shift, folded_ops = np.ones(channel_count), np.zeros(channel_count), []
    while len(consumers := _list_value_consumers(tensor)) == 1:
        (op,) = consumers
        if op.type not in _DATA_MOVEMENT_OPS:
            if (affine := _get_scale_and_shift(op, tensor, channel_count)) is None:
                break
            scale, shift = scale * affine[0], shift * affine[0] + affine[1]
            folded_ops.append((op, tensor))
        tensor = op.outputs[0]
    if not folded_ops:
        return []
    for op, source in folded_ops:
        nodes[op.name].CopyFrom(_create_node(op.name, "Identity", source.name))
    new_nodes = []
    if (scale != 1).any():
        kernel = kernel * _broadcast_to_kernel(layer, kernel, scale).astype(np.float32)
        new_nodes.append(_create_constant_node(f"{layer.name}/kernel", kernel))
        nodes[layer.name].input[1] = new_nodes[0].name
    new_nodes.append(_create_constant_node(f"{layer.name}/bias", shift.astype(np.float32)))
    new_nodes.append(_create_node(layer.name + BIAS_SUFFIX, "BiasAdd", layer.name, new_nodes[-1].name))
    consumer = nodes[_list_value_consumers(layer.outputs[0])[0].name]
    consumer.input[0] = new_nodes[-1].name
    return new_nodes


def _list_value_consumers(tensor: Any) -> list[Any]:
    return [op for op in tensor.consumers() if op.type != "Shape"]


def _get_scale_and_shift(op: Any, source: Any, channel_count: int) -> tuple[Any, Any] | None:
    """Return the per-channel scale and shift that `op` applies to `source`, or None if it is not affine."""
    constants = [_get_float_constant(x) for x in op.inputs if x is not source]
    values = [_to_channel_vector(constant, source, channel_count) for constant in constants]
    if not values or any(value is None for value in values) or op.outputs[0].shape.rank != source.shape.rank:
        return None
    if op.node_def.attr.get("data_format") and op.get_attr("data_format").startswith(b"NC"):
        return None
    is_first_operand = op.inputs[0] is source
    match op.type:
        case "BiasAdd" | "Add" | "AddV2":
            return 1, values[0]
        case "Mul":
            return values[0], 0
        case "Sub":
            return (1, -values[0]) if is_first_operand else (-1, values[0])
        case "RealDiv" if is_first_operand:
            return 1 / values[0], 0
        case "FusedBatchNorm" | "FusedBatchNormV3" if not op.get_attr("is_training"):
            gamma, beta, mean, variance = values
            factor = gamma / np.sqrt(variance + op.get_attr("epsilon"))
            return factor, beta - mean * factor
    return None


def _to_channel_vector(value: np.ndarray | None, source: Any, channel_count: int) -> Any:
    """Return `value` with one element per channel, or None. The channels may span several trailing axes."""
    if value is None or source.shape.rank is None:
        return None
    if value.size == 1:
        return np.full(channel_count, value.item())
    for start in range(source.shape.rank - 1, 0, -1):
        axes = tuple(source.shape[start:])
        if value.shape[-len(axes) :] == axes and math.prod(axes) == channel_count == value.size:
            return value.astype(np.float64).ravel()
    return None


def _broadcast_to_kernel(layer: Any, kernel: np.ndarray, scale: np.ndarray) -> np.ndarray:
    if layer.type == "DepthwiseConv2dNative":
        return scale.reshape(kernel.shape[-2:])
    is_transposed = any(x in layer.node_def.attr and layer.get_attr(x) for x in ("transpose_b", "adj_y"))
    return scale[:, None] if is_transposed or layer.type == "Conv2DBackpropInput" else scale


def _get_float_constant(tensor: Any) -> np.ndarray | None:
    if tensor.op.type != "Const" or tensor.dtype != tf.float32:
        return None
    return tf.make_ndarray(tensor.op.get_attr("value"))


def _create_node(name: str, op: str, *inputs: str) -> Any:
    dtype = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
    return tf.compat.v1.NodeDef(name=name, op=op, input=inputs, attr={"T": dtype})


def _create_constant_node(name: str, value: np.ndarray) -> Any:
    tensor, attribute = tf.make_tensor_proto(value), tf.compat.v1.AttrValue
    attributes = {"dtype": attribute(type=tensor.dtype), "value": attribute(tensor=tensor)}
    return tf.compat.v1.NodeDef(name=name, op="Const", attr=attributes)
