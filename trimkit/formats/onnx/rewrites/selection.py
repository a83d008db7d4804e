"""Computes only the positions that a constant Gather or Slice selects, such as a classifier's class token."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trimkit.core.signature import Signature
from trimkit.formats.onnx.passes import create_unique_name
from trimkit.formats.onnx.rewrites.row_wise import (
    MATRIX_PRODUCTS,
    InputAxes,
    find_input_axes,
    has_row_wise_axes,
)
from trimkit.formats.onnx.rewrites.shapes import TracedShapes, is_static, trace_shapes

_MIN_OPEN_SLICE_END = 2**31 - 1
"""Exporters write at least this value for a slice that runs to the end of its axis."""

Region = dict[ir.Node, tuple[int, InputAxes]]
"""The nodes to narrow in execution order, each with the selected axis of its output and of its inputs."""


class SelectionPushdownPass(ir.passes.InPlacePass):
    """Move a selection of positions above the row-wise operators whose other positions nothing reads.

    Every operator keeps its name. The graph changes only if a matrix product becomes smaller.
    """

    def __init__(self, signature: Signature) -> None:
        self._signature = signature

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, modified = model.graph, False
        sources = [node.outputs[0] for node in reversed(graph) if _is_only_selected(node)]
        ancestors = _list_row_wise_ancestors(sources)
        if not any(node.op_type in MATRIX_PRODUCTS for node in ancestors):
            return ir.passes.PassResult(model, modified=False)
        values = [value for node in ancestors for value in (*node.inputs, *node.outputs) if value is not None]
        shapes = trace_shapes(model, self._signature, values)
        for source in sources:
            if source in shapes and _is_only_selected(source.producer()):
                modified |= self._push_selections(graph, source, shapes)
        return ir.passes.PassResult(model, modified=modified)

    def _push_selections(self, graph: ir.Graph, source: ir.Value, shapes: TracedShapes) -> bool:
        selections = {}
        for node, _ in _list_value_uses(source):
            if (selection := _read_selection(node, shapes[source])) is None:
                return False
            selections[node] = selection
        axis, *other_axes = {axis for axis, _ in selections.values()}
        positions = np.unique(np.concatenate([indices.ravel() for _, indices in selections.values()]))
        if other_axes or not 0 < len(positions) < shapes[source][axis].max():
            return False
        region = self._find_region(graph, source, axis, shapes)
        if not any(node.op_type in MATRIX_PRODUCTS for node in region):
            return False
        editor = _RegionEditor(graph, positions)
        for node, (output_axis, input_axes) in region.items():
            # The traced shape is stale from here on, which keeps later regions out of this one.
            editor.narrow_node(node, output_axis, input_axes, rank=len(shapes.pop(node.outputs[0])))
        for node, (_, indices) in selections.items():
            editor.replace_selection(node, axis, np.searchsorted(positions, indices))
        return True

    def _find_region(self, graph: ir.Graph, source: ir.Value, axis: int, shapes: TracedShapes) -> Region:
        region: Region = {}
        use_axes = dict.fromkeys(_list_value_uses(source), axis)
        for node in reversed(graph):
            output = node.outputs[0]
            is_traced = all(value in shapes for value in (*node.inputs, output) if value is not None)
            if not has_row_wise_axes(node) or not is_traced or output.is_graph_output():
                continue
            axes = {use_axes.get(use) for use in _list_value_uses(output)}
            if len(axes) != 1 or (output_axis := axes.pop()) is None:
                continue
            if input_axes := find_input_axes(node, output_axis, shapes, bool(self._signature.dynamic_sizes)):
                region[node] = output_axis, input_axes
                use_axes |= {(node, index): input_axis for index, input_axis in input_axes.items()}
        return dict(reversed(region.items()))


class _RegionEditor:
    """Narrows nodes to `positions`. It must receive them in execution order."""

    def __init__(self, graph: ir.Graph, positions: np.ndarray) -> None:
        self._graph, self._positions = graph, positions
        self._selected: dict[tuple[ir.Value, int], ir.Value] = {}
        self._full_axes: dict[ir.Value, tuple[ir.Value, int]] = {}
        """For each narrowed value, a value and its axis that still have the original size."""

    def narrow_node(self, node: ir.Node, axis: int, input_axes: InputAxes, rank: int) -> None:
        output, is_selected_axis = node.outputs[0], np.arange(rank) == axis
        for index, input_axis in input_axes.items():
            narrowed = self._select_positions(node, _get_input(node, index), input_axis)
            node.replace_input_with(index, narrowed)
            self._full_axes[output] = self._full_axes[narrowed]
        output.shape = None
        if node.op_type == "Reshape":
            target, count = _get_input(node, 1), np.int64(len(self._positions))
            if (sizes := _get_constant(target)) is not None:
                target = self._add_constant(np.where(is_selected_axis, count, sizes))
            else:
                target = self._add_operator(node, "Where", [is_selected_axis, count, target])
            node.replace_input_with(1, target)
        for consumer in filter(self._is_shape_operator, output.consumers()):
            self._restore_size(consumer, is_selected_axis, *self._full_axes[output])

    def replace_selection(self, node: ir.Node, axis: int, indices: np.ndarray) -> None:
        gather = ir.node(
            "Gather", [node.inputs[0], self._add_constant(indices)], {"axis": axis}, name=node.name
        )
        ir.convenience.replace_nodes_and_values(
            self._graph, node, [node], [gather], node.outputs, gather.outputs
        )

    def _is_shape_operator(self, node: ir.Node) -> bool:
        return _reads_only_shape(node, self._graph)

    def _select_positions(self, consumer: ir.Node, value: ir.Value, axis: int) -> ir.Value:
        if value in self._full_axes:
            return value
        if (value, axis) not in self._selected:
            if (constant := _get_constant(value)) is not None:
                selected = self._add_constant(constant.take(self._positions, axis))
            else:
                selected = self._add_operator(consumer, "Gather", [value, self._positions], axis=axis)
            self._selected[value, axis], self._full_axes[selected] = selected, (value, axis)
        return self._selected[value, axis]

    def _restore_size(self, node: ir.Node, is_selected_axis: np.ndarray, full: ir.Value, axis: int) -> None:
        """Make the consumers of the Shape `node` see the size from before the narrowing."""
        mask = is_selected_axis[node.attributes.get_int("start") : node.attributes.get_int("end")]
        if mask.any():
            size = self._add_operator(node, "Shape", [full], start=axis, end=axis + 1)
            shape = self._add_operator(node, "Shape", node.inputs, **node.attributes)
            where = ir.node("Where", [self._add_constant(mask), size, shape])
            ir.convenience.replace_nodes_and_values(
                self._graph, node, [node], [where], node.outputs, where.outputs
            )

    def _add_constant(self, values: np.ndarray | np.generic) -> ir.Value:
        name = create_unique_name(self._graph, f"selection/constant{len(self._graph.initializers)}")
        value = ir.val(name, const_value=ir.tensor(np.asarray(values), name=name))
        self._graph.register_initializer(value)
        return value

    def _add_operator(
        self, successor: ir.Node, op_type: str, inputs: Sequence[Any], **attributes: Any
    ) -> ir.Value:
        """Insert an operator before `successor`. Arrays among `inputs` become initializers."""
        values = [value if isinstance(value, ir.Value) else self._add_constant(value) for value in inputs]
        name = create_unique_name(self._graph, f"selection/{op_type}{len(self._graph)}")
        node = ir.node(op_type, values, attributes, outputs=[ir.Value(name=name)], name=name)
        self._graph.insert_before(successor, node)
        return node.outputs[0]


def _get_input(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def _get_constant(value: ir.Value) -> np.ndarray | None:
    return None if value.const_value is None else value.const_value.numpy()


def _reads_only_shape(node: ir.Node, graph: object) -> bool:
    return (node.domain, node.op_type) == ("", "Shape") and node.graph is graph


def _list_value_uses(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """Return the (consumer, input index) pairs that read the elements of `value`."""
    return [(node, index) for node, index in value.uses() if not _reads_only_shape(node, value.graph)]


def _is_only_selected(producer: ir.Node | None) -> bool:
    """Return whether only Gather and Slice operators with constant indices read the output of `producer`."""
    if producer is None or not has_row_wise_axes(producer) or producer.outputs[0].is_graph_output():
        return False
    consumers = [node for node, _ in _list_value_uses(producer.outputs[0])]
    return bool(consumers) and all(
        (node.domain, node.op_type) in (("", "Gather"), ("", "Slice"))
        and node.graph is producer.graph
        and all(value is None or value.const_value is not None for value in node.inputs[1:])
        for node in consumers
    )


def _list_row_wise_ancestors(values: Iterable[ir.Value | None]) -> list[ir.Node]:
    ancestors: dict[ir.Node, None] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        if value and (node := value.producer()) and node not in ancestors and has_row_wise_axes(node):
            ancestors[node] = None
            pending += node.inputs
    return list(ancestors)


def _read_selection(node: ir.Node, shape: np.ndarray) -> tuple[int, np.ndarray] | None:
    """Return the axis and the indices of the Gather that equals `node` at every input size, if one does."""
    operands = [None if value is None else _get_constant(value) for value in node.inputs[1:]]
    if node.op_type == "Gather":
        return node.attributes.get_int("axis", 0) % len(shape), np.asarray(operands[0], np.int64)
    starts, ends, axes, steps = (*operands, None, None)[:4]
    assert starts is not None and ends is not None
    if starts.size != 1 or (steps is not None and steps.item() != 1):
        return None
    start, end, axis = starts.item(), ends.item(), 0 if axes is None else axes.item() % len(shape)
    # Slice clamps its bounds, so only the first and the last position exist at every size.
    if (start, end) == (0, 1) or (start == -1 and end >= _MIN_OPEN_SLICE_END):
        return axis, np.array([start], np.int64)
    return (axis, np.arange(shape[axis, 0])[start:end]) if is_static(shape[axis]) else None
