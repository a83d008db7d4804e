"""Finds the channels of a graph that must be removed together, by propagating a label for each channel.

A label array has its tensor's rank, with size 1 on each axis along which it is constant. Operators that
combine channels merge their labels, which is how the channels of an attention head become one unit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from trimkit.algorithms.pruning import channel_rules as rules
from trimkit.algorithms.pruning.channel_ranking import ChannelGroup, ChannelUses
from trimkit.algorithms.pruning.channel_rules import ChannelMask, ChannelRule, Shapes
from trimkit.algorithms.quantization.graph import GraphNode, ModelGraph

FIXED = 0
"""The label of the channels that cannot be removed."""


@dataclass(frozen=True)
class TracedGroup:
    group: ChannelGroup
    tensors: dict[str, tuple[int, np.ndarray]]
    """For each tensor, the negative channel axis and the indices on it, with one row per channel."""


def trace_channel_groups(
    graph: ModelGraph, shapes: Shapes, get_rule: Callable[[GraphNode], ChannelRule | None]
) -> list[TracedGroup]:
    tracer = _LabelTracer(graph, shapes)
    for node in graph.nodes:
        if node.name in graph.layers:
            tracer.add_layer(node)
        else:
            tracer.add_operator(node, get_rule(node))
    tracer.fix_tensors(graph.outputs)
    return tracer.list_groups()


def build_masks(
    groups: Sequence[TracedGroup], removed: Sequence[np.ndarray], shapes: Shapes
) -> dict[str, ChannelMask]:
    """Return the mask of each tensor that changes. `removed` holds the channel indices of each group."""
    masks: dict[str, ChannelMask] = {}
    for traced, channels in zip(groups, removed, strict=True):
        for name, (axis, indices) in traced.tensors.items() if len(channels) else ():
            mask = masks.setdefault(name, ChannelMask(axis, np.ones(shapes[name][axis], bool)))
            mask.is_kept[indices[channels]] = False
    return masks


def _collapse_constant_axes(labels: np.ndarray) -> np.ndarray:
    for axis in range(labels.ndim):
        if (labels == (first := labels.take([0], axis))).all():
            labels = first
    return labels


def _list_positions(labels: np.ndarray) -> Iterable[tuple[int, list[int]]]:
    positions = defaultdict(list)
    for index, label in enumerate(labels.ravel().tolist()):
        if label != FIXED:
            positions[label].append(index)
    return positions.items()


class _LabelTracer:
    def __init__(self, graph: ModelGraph, shapes: Shapes) -> None:
        self._graph, self._shapes = graph, shapes
        self._label_count = FIXED + 1
        self._edges = [np.zeros((2, 0), int)]
        self._labels: dict[str, np.ndarray] = {}
        self._layer_labels: dict[tuple[str, str], np.ndarray] = {}

    def _create_labels(self, count: int) -> np.ndarray:
        self._label_count += count
        return np.arange(self._label_count - count, self._label_count)

    def _merge_labels(self, first: np.ndarray, second: np.ndarray | int) -> None:
        self._edges.append(np.stack(np.broadcast_arrays(first, second)).reshape(2, -1))

    def _merge_along(self, labels: np.ndarray, axes: Iterable[int]) -> np.ndarray:
        for axis in axes:
            if labels.shape[axis] > 1:
                self._merge_labels(labels, first := labels.take([0], axis))
                labels = first
        return labels

    def _get_labels(self, name: str) -> np.ndarray:
        return self._labels.get(name, np.full((1,) * len(self._shapes[name]), FIXED))

    def _set_labels(self, name: str, labels: np.ndarray) -> None:
        """A label that fills a tensor is fixed."""
        if labels.size and (labels := _collapse_constant_axes(labels)).size > 1:
            self._labels[name] = labels
        else:
            self._merge_labels(labels, FIXED)

    def fix_tensors(self, names: Iterable[str]) -> None:
        for name in self._labels.keys() & names:
            self._merge_labels(self._labels[name], FIXED)

    def add_layer(self, node: GraphNode) -> None:
        layer, (source, *_), (output,) = self._graph.layers[node.name], node.inputs, node.outputs
        axis, shape = layer.geometry.channel_axis, self._shapes[source]
        is_flattening = shape[axis] != layer.input_channel_count
        if layer.is_tied or is_flattening or (layer.geometry.groups > 1 and not layer.is_depthwise):
            return self.fix_tensors([source])
        labels = self._merge_along(self._get_labels(source), np.delete(np.arange(len(shape)), axis))
        labels = np.broadcast_to(labels.ravel(), shape[axis])
        if not layer.is_depthwise:
            self._layer_labels["inputs", node.name], labels = labels, self._create_labels(len(layer.weight))
        self._layer_labels["outputs", node.name] = labels
        channels_last = labels.reshape(*[1] * (len(self._shapes[output]) - 1), -1)
        self._set_labels(output, np.moveaxis(channels_last, -1, axis))

    def add_operator(self, node: GraphNode, rule: ChannelRule | None) -> None:
        if isinstance(rule, rules.ShapeQuery) or self._labels.keys().isdisjoint(node.inputs):
            return
        if rule is None or not all(np.prod(self._shapes[name]) for name in (*node.inputs, *node.outputs)):
            return self.fix_tensors(node.inputs)
        match rule:
            case rules.Elementwise():
                results = [self._broadcast([(self._labels.get(x), self._shapes[x]) for x in node.inputs])]
            case rules.MatrixProduct():
                results = [self._multiply_matrices(rule)]
            case rules.Concatenation():
                results = [self._concatenate(rule)]
            case _:
                self.fix_tensors(node.inputs[1:])
                results = self._apply_unary_rule(node, rule)
        for name, labels in zip(node.outputs, results, strict=True):
            rank = len(self._shapes[name])
            self._set_labels(name, labels.reshape((1,) * (rank - labels.ndim) + labels.shape))

    def _apply_unary_rule(self, node: GraphNode, rule: ChannelRule) -> list[np.ndarray]:
        labels, shape = self._get_labels(node.inputs[0]), self._shapes[node.inputs[0]]
        output_shape = self._shapes[node.outputs[0]]
        match rule:
            case rules.Transpose(permutation):
                return [labels.transpose(permutation)]
            case rules.Mixing(axes):
                labels = self._merge_along(labels, axes)
                return [labels if len(output_shape) == len(shape) else labels.squeeze(tuple(axes))]
            case rules.Padding(amounts):
                return [self._pad(labels, amounts)]
            case rules.Indexing(ranges, mixed_axes):
                labels = self._merge_along(labels, mixed_axes)
                return [
                    self._select(labels, shape, by_axis, self._shapes[name])
                    for by_axis, name in zip(ranges, node.outputs, strict=True)
                ]
        return [np.broadcast_to(labels, shape).reshape(output_shape)]

    def _select(
        self,
        labels: np.ndarray,
        shape: Sequence[int],
        ranges: Mapping[int, slice],
        output_shape: Sequence[int],
    ) -> np.ndarray:
        key = tuple(ranges.get(axis, slice(None)) for axis in range(len(shape)))
        selected = np.broadcast_to(labels, shape)[key]
        return selected if len(shape) == len(output_shape) else selected.reshape(output_shape)

    def _broadcast(self, operands: Sequence[tuple[np.ndarray | None, Sequence[int]]]) -> np.ndarray:
        """An operand without labels keeps its shape, so no channel can be removed along its axes."""
        result, *others = np.broadcast_arrays(*(labels for labels, _ in operands if labels is not None))
        for labels in others:
            self._merge_labels(result, labels)
        shapes = (shape for labels, shape in operands if labels is None)
        axes = {axis for shape in shapes for axis in range(-len(shape), 0) if shape[axis] > 1}
        return self._merge_along(result, (axis for axis in axes if axis >= -result.ndim))

    def _multiply_matrices(self, rule: rules.MatrixProduct) -> np.ndarray:
        operands = []
        for name, is_transposed, axis in zip(rule.operands, rule.is_transposed, (-1, -2), strict=True):
            labels, shape = self._labels.get(name), list(self._shapes[name])
            if is_transposed:
                labels, shape[-2:] = None if labels is None else labels.mT, (shape[-1], shape[-2])
            shape[axis] = 1
            operands.append((None if labels is None else self._merge_along(labels, [axis]), shape))
        return self._broadcast(operands)

    def _concatenate(self, rule: rules.Concatenation) -> np.ndarray:
        parts = [self._get_labels(name) for name in rule.operands]
        axis = rule.axis % parts[0].ndim
        other_sizes = np.max([np.delete(part.shape, axis) for part in parts], axis=0)
        shapes = (np.insert(other_sizes, axis, self._shapes[name][axis]) for name in rule.operands)
        result = np.concatenate(list(map(np.broadcast_to, parts, shapes, strict=True)), axis)
        # On any other axis, all operands must keep the same channels.
        return self._merge_along(result, [axis]) if (other_sizes > 1).any() else result

    def _pad(self, labels: np.ndarray, amounts: Sequence[Sequence[int]]) -> np.ndarray:
        axes = [axis for axis, size in enumerate(labels.shape) if size > 1]
        if len(axes) != 1:
            return self._merge_along(labels, (axis for axis in axes if any(amounts[axis])))
        before, after = map(self._create_labels, amounts[axes[0]])
        padded = np.concatenate([before, labels.ravel(), after])
        return padded.reshape([-1 if size > 1 else 1 for size in labels.shape])

    def _resolve_labels(self) -> np.ndarray:
        """Return the representative of each label."""
        edges, count = np.hstack(self._edges), self._label_count
        adjacency = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), (count, count))
        components = connected_components(adjacency, directed=False)[1]
        representatives = np.where(components == components[FIXED], FIXED, components + 1)
        is_fixed = np.zeros(count + 1, bool)
        for labels in self._labels.values():
            resolved = _collapse_constant_axes(representatives[labels])
            # A tensor can lose positions along one axis only.
            if np.count_nonzero(np.greater(resolved.shape, 1)) != 1:
                is_fixed[resolved] = True
        return np.where(is_fixed[representatives], FIXED, representatives)

    def list_groups(self) -> list[TracedGroup]:
        representatives = self._resolve_labels()
        layer_uses: dict[int, ChannelUses] = defaultdict(dict)
        for use, labels in self._layer_labels.items():
            for label, indices in _list_positions(representatives[labels]):
                layer_uses[label][use] = indices
        tensor_uses: dict[int, dict[str, list[int]]] = defaultdict(dict)
        axes = {}
        for name, labels in self._labels.items():
            resolved = _collapse_constant_axes(representatives[labels])
            axes[name] = int(np.argmax(resolved.shape)) - resolved.ndim
            for label, indices in _list_positions(resolved):
                tensor_uses[label][name] = indices
        by_pattern = defaultdict(list)
        for label, uses in layer_uses.items():
            all_uses = (*uses.items(), *tensor_uses[label].items())
            by_pattern[tuple((use, len(indices)) for use, indices in all_uses)].append(label)
        groups = []
        for members in by_pattern.values():
            (group,) = ChannelGroup.from_uses(layer_uses[label] for label in members)
            tensors = {
                name: (axes[name], np.array([tensor_uses[label][name] for label in members]))
                for name in tensor_uses[members[0]]
            }
            if group.width > 1 and group.inputs:
                groups.append(TracedGroup(group, tensors))
        return groups
