"""Implements `GraphSlicer` for TFLite graphs."""

import copy
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from trimkit.algorithms.pruning import channel_rules as rules
from trimkit.algorithms.pruning.channel_rules import ChannelMask, ChannelRule, GraphEdit, Shapes
from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole
from trimkit.formats.tflite.flatbuffer import TfliteFlatbuffer
from trimkit.formats.tflite.graph import TfliteGraph
from trimkit.formats.tflite.reader import TfliteReader, to_tensor_index, to_tensor_name

_ELEMENTWISE_OPERATORS = {
    *("ADD", "SUB", "MUL", "DIV", "POW", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "SELECT_V2", "CAST"),
    *("ABS", "NEG", "SQRT", "RSQRT", "SQUARE", "EXP", "LOG", "TANH", "LOGISTIC", "GELU", "ELU", "HARD_SWISH"),
    *("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "LEAKY_RELU", "PRELU", "GREATER", "LESS"),
}
_SPATIAL_OPERATORS = {"MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"}
_REDUCTIONS = {"MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"}
_INDEXING_OPERATORS = {"SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK", "GATHER"}


def get_channel_rule(graph: TfliteGraph, node: GraphNode, shapes: Shapes) -> ChannelRule | None:
    reader = graph.reader
    operator = reader.operators[node.name]
    op_type, options = reader.file.get_operator_type(operator), operator.builtinOptions
    operands = list(map(to_tensor_name, operator.inputs))
    if reader.prerequisites[node.name] or not node.inputs:
        return None
    if op_type in _ELEMENTWISE_OPERATORS:
        return rules.Elementwise()
    if operands[op_type == "SPLIT"] != node.inputs[0]:
        return None
    if op_type in ("CONCATENATION", "BATCH_MATMUL") and not all(
        len(shapes.get(x, ())) >= 2 for x in operands
    ):
        return None
    if op_type == "CONCATENATION":
        return rules.Concatenation(operands, options.axis)
    if op_type == "BATCH_MATMUL":
        return rules.MatrixProduct(operands, (bool(options.adjX), bool(options.adjY)))
    if op_type in ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "SHAPE"):
        return rules.ShapeQuery() if op_type == "SHAPE" else rules.Reshape()
    if op_type in _SPATIAL_OPERATORS:
        return rules.Mixing([1, 2])
    return _get_axis_rule(reader.file, operator, node, shapes) if len(node.inputs) == 1 else None


def _get_axis_rule(
    file: TfliteFlatbuffer, operator: schema.OperatorT, node: GraphNode, shapes: Shapes
) -> ChannelRule | None:
    op_type = file.get_operator_type(operator)
    if op_type in ("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"):
        return rules.Mixing([-1])
    if op_type in _INDEXING_OPERATORS:
        return _get_indexing_rule(file, operator, node, shapes)
    if len(operator.inputs) < 2 or operator.inputs[1] < 0 or not file.is_constant(operator.inputs[1]):
        return None
    parameter = file.get_constant(operator.inputs[1])
    if op_type == "TRANSPOSE":
        return rules.Transpose(parameter.tolist())
    if op_type in _REDUCTIONS:
        return rules.Mixing(np.unique(parameter % len(shapes[node.inputs[0]])).tolist())
    if op_type == "MIRROR_PAD":
        return rules.Mixing(np.flatnonzero(parameter.any(axis=1)).tolist())
    return rules.Padding(parameter.tolist()) if op_type in ("PAD", "PADV2") else None


def _get_split_axis(file: TfliteFlatbuffer, operator: schema.OperatorT) -> int:
    index = {"SPLIT": 0, "SPLIT_V": 2}.get(file.get_operator_type(operator))
    return operator.builtinOptions.axis if index is None else file.get_constant(operator.inputs[index]).item()


def _get_indexing_rule(
    file: TfliteFlatbuffer, operator: schema.OperatorT, node: GraphNode, shapes: Shapes
) -> ChannelRule | None:
    op_type, options, shape = (
        file.get_operator_type(operator),
        operator.builtinOptions,
        shapes[node.inputs[0]],
    )
    if op_type == "GATHER":
        axis, indices = options.axis % len(shape), file.get_constant(operator.inputs[1])
        is_single = indices.shape in ((), (1,)) and not options.batchDims
        return rules.Indexing([{axis: slice(1)}], [axis]) if is_single else None
    if op_type in ("SPLIT", "SPLIT_V", "UNPACK"):
        axis = _get_split_axis(file, operator) % len(shape)
        stops = np.cumsum([1 if op_type == "UNPACK" else shapes[x][axis] for x in node.outputs]).tolist()
        ranges = [{axis: slice(*bounds)} for bounds in zip([0, *stops], stops, strict=False)]
        return rules.Indexing(ranges)
    starts, ends, *strides = (file.get_constant(index).tolist() for index in operator.inputs[1:])
    if op_type == "SLICE":
        ends = [None if size < 0 else start + size for start, size in zip(starts, ends, strict=True)]
        return rules.Indexing([dict(enumerate(map(slice, starts, ends, strict=True)))])
    if options.ellipsisMask or options.newAxisMask or options.offset:
        return None
    keys = {}
    for axis, (start, end, stride) in enumerate(zip(starts, ends, strides[0], strict=True)):
        bounds = (
            None if options.beginMask >> axis & 1 else start,
            None if options.endMask >> axis & 1 else end,
        )
        is_shrunk = options.shrinkAxisMask >> axis & 1
        keys[axis] = slice(start, start + 1 or None) if is_shrunk else slice(*bounds, stride)
    return rules.Indexing([keys], [axis for axis, key in keys.items() if key.step not in (None, 1)])


def apply_edit(graph: TfliteGraph, edit: GraphEdit) -> TfliteGraph:
    reader = copy.copy(graph.reader)
    reader.file, reader.operators = _copy_file(reader.file), dict(reader.operators)
    reader.prerequisites, reader.nodes, reader.layers = dict(reader.prerequisites), [], edit.layers
    for name, mask in edit.masks.items():
        tensor = reader.file.tensors[to_tensor_index(name)] = copy.copy(
            reader.file.tensors[to_tensor_index(name)]
        )
        tensor.shape, tensor.shapeSignature = (
            _resize_axis(x, mask) for x in (tensor.shape, tensor.shapeSignature)
        )
    for node in edit.nodes:
        editor = _NodeEditor(reader, node)
        if node.name in edit.branch_constants:
            editor.replace_branch(edit.branch_constants[node.name])
        elif node.name not in edit.layers and not edit.masks.keys().isdisjoint((*node.inputs, *node.outputs)):
            editor.apply_masks(edit.masks)
        reader.nodes.append(editor.node)
    return graph.replace_reader(reader)


def _copy_file(file: TfliteFlatbuffer) -> TfliteFlatbuffer:
    """Return a copy to which tensors, buffers and operator codes can be added."""
    file = copy.copy(file)
    file.model, file.graph = copy.copy(file.model), copy.copy(file.graph)
    file.tensors = file.graph.tensors = list(file.tensors)
    file.model.subgraphs = [file.graph, *file.model.subgraphs[1:]]
    file.model.buffers, file.model.operatorCodes = list(file.model.buffers), list(file.model.operatorCodes)
    return file


def _resize_axis(sizes: np.ndarray | list[int] | None, mask: ChannelMask) -> list[int] | None:
    """A size of -1 stays dynamic."""
    if sizes is None:
        return None
    axes = enumerate(sizes, -len(sizes))
    return [mask.kept_count if axis == mask.axis and size > 0 else int(size) for axis, size in axes]


class _NodeEditor:
    """Edits a copy of a node's operator. Each changed constant is a new one, because others may share it."""

    def __init__(self, reader: TfliteReader, node: GraphNode) -> None:
        self._reader, self._file, self.node = reader, reader.file, node
        self._operator = operator = reader.operators[node.name] = copy.copy(reader.operators[node.name])
        operator.inputs, operator.builtinOptions = list(operator.inputs), copy.copy(operator.builtinOptions)

    def _add_constant(self, values: np.ndarray) -> int:
        dtype, buffer = getattr(schema.TensorType, values.dtype.name.upper()), self._file.add_buffer(values)
        return self._file.add_tensor(schema.TensorT(list(values.shape), dtype, buffer, b"pruned"))

    def _get_operand(self, index: int) -> np.ndarray:
        return self._file.get_constant(self._operator.inputs[index])

    def _set_operand(self, index: int, values: np.ndarray | list[int] | None) -> None:
        self._operator.inputs[index] = self._add_constant(np.asarray(values, self._get_operand(index).dtype))

    def replace_branch(self, constant: np.ndarray) -> None:
        self._operator.inputs = [to_tensor_index(self.node.inputs[0]), self._add_constant(constant)]

    def apply_masks(self, masks: Mapping[str, ChannelMask]) -> None:
        op_type, mask = self._file.get_operator_type(self._operator), masks.get(self.node.outputs[0])
        if op_type in _INDEXING_OPERATORS and self.node.inputs[0] in masks:
            self._map_indices(op_type, masks[self.node.inputs[0]])
        elif mask and op_type == "RESHAPE":
            self._set_size(mask)
        elif mask and op_type in ("PAD", "PADV2"):
            self._set_operand(1, mask.map_padding(self._get_operand(1)))
        elif mask and op_type in _ELEMENTWISE_OPERATORS:
            for index, tensor in enumerate(self._operator.inputs):
                if self._file.is_constant(tensor):
                    self._set_operand(index, mask.slice_operand(self._get_operand(index)))

    def _set_size(self, mask: ChannelMask) -> None:
        """Replace the size of the masked axis in the target of a RESHAPE."""
        operator, file, reader = self._operator, self._file, self._reader
        if operator.builtinOptions:
            operator.builtinOptions.newShape = _resize_axis(operator.builtinOptions.newShape, mask)
        if len(operator.inputs) < 2:
            return
        if file.is_constant(target := operator.inputs[1]):
            return self._set_operand(1, _resize_axis(self._get_operand(1), mask))
        is_masked_axis = np.arange(-file.tensors[target].shape[0], 0) == mask.axis
        operands = [self._add_constant(x) for x in (is_masked_axis, np.array(mask.kept_count, np.int32))]
        output = operator.inputs[1] = file.add_tensor(copy.copy(file.tensors[target]))
        name, code = (
            f"{self.node.name}/shape{output}",
            file.add_operator_code(schema.BuiltinOperator.SELECT_V2),
        )
        reader.operators[name], reader.prerequisites[name] = (
            schema.OperatorT(code, [*operands, target], [output]),
            [],
        )
        inputs, outputs = (to_tensor_name(target),), (to_tensor_name(output),)
        reader.nodes.append(GraphNode(name, "select_v2", OperatorRole.FLOAT, inputs, outputs))
        self.node = replace(self.node, inputs=(self.node.inputs[0], *outputs))

    def _set_split_sizes(self, mask: ChannelMask) -> None:
        """The parts of a SPLIT may no longer be equal, so it becomes a SPLIT_V."""
        operator, axis = self._operator, _get_split_axis(self._file, self._operator)
        shapes = [self._file.tensors[index].shape for index in operator.outputs]
        if axis in (mask.axis, mask.axis + len(shapes[0])):
            operands = (np.array(x, np.int32) for x in ([shape[axis] for shape in shapes], axis))
            operator.inputs = [to_tensor_index(self.node.inputs[0]), *map(self._add_constant, operands)]
            operator.opcodeIndex = self._file.add_operator_code(schema.BuiltinOperator.SPLIT_V)
            operator.builtinOptionsType = schema.BuiltinOptions.SplitVOptions
            operator.builtinOptions = schema.SplitVOptionsT(len(shapes))

    def _map_indices(self, op_type: str, mask: ChannelMask) -> None:
        if op_type in ("SPLIT", "SPLIT_V"):
            self._set_split_sizes(mask)
        if op_type not in ("SLICE", "STRIDED_SLICE"):
            return
        starts, ends = (self._get_operand(index).copy() for index in (1, 2))
        axis = mask.axis + len(self._file.tensors[self._operator.inputs[0]].shape)
        if axis < len(starts):
            start, end = starts[axis], ends[axis]
            starts[axis] = mask.map_index(start)
            if op_type == "STRIDED_SLICE":
                ends[axis] = mask.map_index(end)
            elif end >= 0:
                ends[axis] = mask.map_index(start + end) - starts[axis]
            self._set_operand(1, starts)
            self._set_operand(2, ends)
