"""Implements `GraphSlicer` for ONNX graphs."""

import copy
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from trimkit.algorithms.pruning import channel_rules as rules
from trimkit.algorithms.pruning.channel_rules import ChannelMask, ChannelRule, GraphEdit, Shapes
from trimkit.algorithms.quantization.graph import GraphNode
from trimkit.formats.onnx.graph import OnnxGraph
from trimkit.formats.onnx.operators import get_attribute, get_operator_type
from trimkit.formats.onnx.reader import OnnxReader
from trimkit.formats.onnx.rewrites.row_wise import (
    ELEMENTWISE_OPERATORS,
    NORMALIZATIONS,
    REDUCTIONS,
    SOFTMAXES,
)

_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_POOLS = {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_CHANNEL_NORMALIZATIONS = {"BatchNormalization", "InstanceNormalization"}
"""Their constants are vectors along axis 1."""
_ELEMENTWISE_OPERATORS = {*ELEMENTWISE_OPERATORS, "PRelu"}


def get_channel_rule(graph: OnnxGraph, node: GraphNode, shapes: Shapes) -> ChannelRule | None:
    reader = graph.reader
    operators = reader.operators[node.name]
    if reader.prerequisites[node.name] or not node.inputs:
        return None
    if all(get_operator_type(operator) in _ELEMENTWISE_OPERATORS for operator in operators):
        return rules.Elementwise()
    operator, op_type = operators[0], get_operator_type(operators[0])
    operands = list(operator.input)
    if len(operators) > 1 or operands[0] != node.inputs[0]:
        return None
    if op_type == "Shape":
        return rules.ShapeQuery()
    if op_type in ("Concat", "MatMul") and not all(len(shapes.get(name, ())) >= 2 for name in operands):
        return None
    if op_type == "Concat":
        return rules.Concatenation(operands, get_attribute(operator, "axis", 0))
    if op_type == "MatMul":
        return rules.MatrixProduct(operands)
    if op_type in _RESHAPES:
        return rules.Reshape()
    if op_type in ("Split", "Slice", "Gather"):
        return _get_indexing_rule(operator, reader.constants, shapes)
    return _get_axis_rule(operator, node, reader.constants, shapes) if len(node.outputs) == 1 else None


def _get_axis_rule(
    operator: onnx.NodeProto, node: GraphNode, constants: Mapping[str, np.ndarray], shapes: Shapes
) -> ChannelRule | None:
    op_type, shape = get_operator_type(operator), shapes[node.inputs[0]]
    rank, axis = len(shape), get_attribute(operator, "axis", -1)
    if op_type == "Resize" and not get_attribute(operator, "axes", None):
        return rules.Mixing(np.flatnonzero(np.not_equal(shape, shapes[node.outputs[0]])).tolist())
    if len(node.inputs) > 1 or not rank:
        return None
    if op_type == "Transpose":
        return rules.Transpose(get_attribute(operator, "perm", range(rank)[::-1]))
    if op_type in _POOLS | _CHANNEL_NORMALIZATIONS:
        return rules.Mixing(range(2, rank))
    if op_type in SOFTMAXES | NORMALIZATIONS:
        return rules.Mixing([axis] if op_type in SOFTMAXES else range(axis % rank, rank))
    if op_type in REDUCTIONS and len(operator.input) == 2 and np.size(constants.get(operator.input[1], [])):
        return rules.Mixing(constants[operator.input[1]].tolist())
    if op_type == "Pad" and not any(operator.input[3:]):
        amounts = constants[operator.input[1]].reshape(2, -1).T
        if get_attribute(operator, "mode", b"constant") == b"constant" and amounts.min() >= 0:
            return rules.Padding(amounts.tolist())
        return rules.Mixing(np.flatnonzero(amounts.any(axis=1)).tolist())
    return None


def _get_indexing_rule(
    operator: onnx.NodeProto, constants: Mapping[str, np.ndarray], shapes: Shapes
) -> ChannelRule | None:
    source, rank = operator.input[0], len(shapes[operator.input[0]])
    axis = get_attribute(operator, "axis", 0) % rank
    if operator.op_type == "Split":
        if not all(name in shapes for name in operator.output):
            return None
        stops = np.cumsum([shapes[name][axis] for name in operator.output]).tolist()
        return rules.Indexing([{axis: slice(*bounds)} for bounds in zip([0, *stops], stops, strict=False)])
    if operator.op_type == "Gather":
        indices = constants.get(operator.input[1])
        if indices is not None and indices.shape in ((), (1,)):
            start = indices.item() % shapes[source][axis]
            return rules.Indexing([{axis: slice(start, start + 1)}])
        return rules.Mixing([axis]) if len(shapes[operator.output[0]]) == rank else None
    starts, ends, axes, steps = (*operator.input[1:], "", "")[:4]
    if axes not in constants:
        return None
    indices = (constants[axes] % rank).tolist()
    if not {starts, ends, steps or ends} <= constants.keys():
        return rules.Mixing(indices)
    strides = constants[steps] if steps else np.ones(len(indices))
    bounds = list(zip(indices, constants[starts].tolist(), constants[ends].tolist(), strides, strict=True))
    ranges = {index: slice(start, end) for index, start, end, step in bounds if step == 1}
    return rules.Indexing([ranges], [index for index in indices if index not in ranges])


def apply_edit(graph: OnnxGraph, edit: GraphEdit) -> OnnxGraph:
    reader = copy.copy(graph.reader)
    reader.nodes, reader.layers = list(edit.nodes), edit.layers
    reader.operators, reader.constants = dict(reader.operators), dict(reader.constants)
    reader.tensor_types = dict(reader.tensor_types)
    for name, mask in edit.masks.items():
        sizes = list(reader.tensor_types[name].shape)
        sizes[mask.axis] = mask.kept_count
        reader.tensor_types[name] = reader.tensor_types[name]._replace(shape=tuple(sizes))
    for node in edit.nodes:
        is_masked = not edit.masks.keys().isdisjoint(node.outputs) or node.op in ("split", "slice", "gather")
        if node.name in edit.branch_constants:
            _NodeEditor(reader, node).replace_branch(edit.branch_constants[node.name])
        elif is_masked and node.name not in edit.layers:
            _NodeEditor(reader, node).apply_masks(edit.masks)
    return graph.replace_reader(reader)


class _NodeEditor:
    """Edits copies of a node's operators. Each changed constant is a new one, because others may share it."""

    def __init__(self, reader: OnnxReader, node: GraphNode) -> None:
        self._reader, self._node = reader, node
        self._operators = reader.operators[node.name] = list(map(copy.deepcopy, reader.operators[node.name]))

    def _add_constant(self, values: np.ndarray) -> str:
        name = f"{self._reader.unused_prefix}pruned{len(self._reader.constants)}"
        self._reader.constants[name] = values
        return name

    def replace_branch(self, constant: np.ndarray) -> None:
        (addition,), (shortcut,) = self._operators, self._node.inputs
        addition.op_type = "Add" if constant.any() else "Identity"
        addition.input[:] = [shortcut, self._add_constant(constant)] if constant.any() else [shortcut]

    def apply_masks(self, masks: Mapping[str, ChannelMask]) -> None:
        operator, constants = self._operators[0], self._reader.constants
        op_type, source = operator.op_type, masks.get(operator.input[0])
        if op_type in ("Split", "Slice", "Gather"):
            if source:
                self._map_indices(operator, source)
            return
        mask = masks[self._node.outputs[0]]
        rank = len(self._reader.tensor_types[self._node.outputs[0]].shape)
        if op_type == "Reshape" or (op_type == "Resize" and any(operator.input[3:])):
            self._set_size(operator, 1 if op_type == "Reshape" else 3, mask, rank)
        elif op_type == "Pad":
            amounts = mask.map_padding(constants[operator.input[1]].reshape(2, -1).T)
            operator.input[1] = self._add_constant(amounts.T.ravel())
        elif op_type in _ELEMENTWISE_OPERATORS or (
            op_type in _CHANNEL_NORMALIZATIONS and mask.axis + rank == 1
        ):
            mask = mask._replace(axis=-1) if op_type in _CHANNEL_NORMALIZATIONS else mask
            for index, name in enumerate(operator.input):
                if (
                    name in constants
                    and (sliced := mask.slice_operand(constants[name])) is not constants[name]
                ):
                    operator.input[index] = self._add_constant(sliced)

    def _set_size(self, operator: onnx.NodeProto, index: int, mask: ChannelMask, rank: int) -> None:
        """Replace the size of the masked axis in a shape operand."""
        target, is_masked_axis = operator.input[index], np.arange(-rank, 0) == mask.axis
        if (sizes := self._reader.constants.get(target)) is not None:
            sizes = np.where(is_masked_axis & (sizes > 0), mask.kept_count, sizes)
            operator.input[index] = self._add_constant(sizes)
            return
        operands = [self._add_constant(x) for x in (is_masked_axis, np.array(mask.kept_count, np.int64))]
        operator.input[index] = f"{operands[0]}/shape"
        self._operators.insert(0, helper.make_node("Where", [*operands, target], [operator.input[index]]))

    def _map_indices(self, operator: onnx.NodeProto, mask: ChannelMask) -> None:
        constants, types = self._reader.constants, self._reader.tensor_types
        rank = len(types[operator.input[0]].shape)
        if operator.op_type == "Slice":
            is_masked_axis = constants[operator.input[3]] % rank == mask.axis + rank
            for index in (1, 2) if is_masked_axis.any() else ():
                bounds = constants[operator.input[index]]
                mapped = np.where(is_masked_axis, mask.map_index(bounds[is_masked_axis].item()), bounds)
                operator.input[index] = self._add_constant(mapped)
        elif get_attribute(operator, "axis", 0) % rank != mask.axis + rank:
            return
        elif operator.op_type == "Gather":
            indices = constants[operator.input[1]]
            operator.input[1] = self._add_constant(np.full_like(indices, mask.map_index(indices.item())))
        else:
            sizes = np.array([types[name].shape[mask.axis] for name in operator.output], np.int64)
            operator.input[1:] = [self._add_constant(sizes)]
            del operator.attribute[:]
            operator.attribute.append(helper.make_attribute("axis", mask.axis + rank))
