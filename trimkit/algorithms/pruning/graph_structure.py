"""The prunable structure of a graph: its channel groups, attention heads and residual blocks."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.pruning.channel_ranking import RemovedChannels
from trimkit.algorithms.pruning.channel_rules import GraphEdit, GraphSlicer, Mixing, Shapes
from trimkit.algorithms.pruning.channel_tracing import TracedGroup, build_masks, trace_channel_groups
from trimkit.algorithms.quantization.graph import GraphNode, ModelGraph


@dataclass(frozen=True)
class ResidualSum:
    """The addition of a layer's output and a tensor of the same shape."""

    node: GraphNode
    branch: str
    """The operand that holds the layer's output."""
    shortcut: str
    is_shortcut_earlier: bool
    """Whether `shortcut` is computed before the layer runs."""
    is_normalized: bool
    """Whether a normalization over the channels reads the sum."""


class GraphStructure:
    def __init__(self, graph: ModelGraph, slicer: GraphSlicer, shapes: Shapes) -> None:
        self.graph, self.shapes, self._slicer = graph, shapes, slicer
        self.node_indices = {node.name: index for index, node in enumerate(graph.nodes)}
        self._producer_indices = {name: i for i, node in enumerate(graph.nodes) for name in node.outputs}
        self._consumers: dict[str, list[GraphNode]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self._consumers[name].append(node)
        layer_nodes = (node for node in graph.nodes if node.name in graph.layers)
        self.residual_sums = {node.name: total for node in layer_nodes if (total := self._find_sum(node))}
        """By the name of the layer."""

    def trace_groups(self, excluded: Collection[str]) -> list[TracedGroup]:
        """Return the candidate groups in which no `excluded` layer loses outputs."""
        graph = self.graph
        groups = trace_channel_groups(
            graph, self.shapes, lambda node: self._slicer.get_channel_rule(graph, node, self.shapes)
        )
        return [traced for traced in groups if traced.group.outputs.keys().isdisjoint(excluded)]

    def _find_sum(self, layer_node: GraphNode) -> ResidualSum | None:
        node, is_dense = layer_node, not self.graph.layers[layer_node.name].geometry.kernel
        channel_count = self.shapes[node.outputs[0]][-1]
        while True:
            branch, consumers = node.outputs[0], self._consumers[node.outputs[0]]
            if node.clip or len(consumers) != 1 or branch in self.graph.outputs:
                return None
            (node,) = consumers
            if not (
                is_dense and node.op == "reshape" and self.shapes[node.outputs[0]][-1:] == (channel_count,)
            ):
                break
        if node.op != "add" or len(node.inputs) != 2 or len({self.shapes[x] for x in node.inputs}) != 1:
            return None
        (shortcut,) = set(node.inputs) - {branch}
        is_earlier = self._producer_indices.get(shortcut, -1) < self.node_indices[layer_node.name]
        return ResidualSum(
            node, branch, shortcut, is_earlier, is_dense and self._is_normalized(node.outputs[0])
        )

    def _is_normalized(self, tensor: str) -> bool:
        rules = (self._slicer.get_channel_rule(self.graph, x, self.shapes) for x in self._consumers[tensor])
        rank = len(self.shapes[tensor])
        return any(isinstance(rule, Mixing) and [x % rank for x in rule.axes] == [rank - 1] for rule in rules)

    def find_blocks(self, groups: Sequence[TracedGroup], excluded: Collection[str]) -> dict[int, set[str]]:
        """Return the indices of the `groups` that may be empty, each with the nodes that this removes."""
        blocks, bypassed_sums = {}, set()
        for index, traced in enumerate(groups):
            (name, indices), *others = traced.group.inputs.items()
            total = self.residual_sums.get(name)
            if others or not total or indices.size != self.graph.layers[name].weight.shape[-1]:
                continue
            remaining = self._bypass_branches([name])
            unused = self.node_indices.keys() - {node.name for node in remaining}
            is_closed = all(traced.tensors.keys().isdisjoint(node.outputs) for node in remaining)
            if is_closed and unused.isdisjoint(excluded) and total.node.name not in bypassed_sums:
                blocks[index] = unused
                bypassed_sums.add(total.node.name)
        return blocks

    def _bypass_branches(self, layer_names: Collection[str]) -> list[GraphNode]:
        """Return the nodes that remain if the residual sums of `layer_names` read only their shortcuts."""
        shortcuts = {self.residual_sums[x].node.name: self.residual_sums[x].shortcut for x in layer_names}
        used, remaining = set(self.graph.outputs), []
        for node in reversed(self.graph.nodes):
            # An output that never had a consumer is a state update, or a graph output of another type.
            is_root = not any(self._consumers[name] for name in node.outputs)
            if is_root or not used.isdisjoint(node.outputs):
                remaining.append(
                    replace(node, inputs=(shortcuts[node.name],)) if node.name in shortcuts else node
                )
                used.update(remaining[-1].inputs)
        return remaining[::-1]

    def remove_channels(
        self, groups: Sequence[TracedGroup], channels: Sequence[np.ndarray], layers: Mapping[str, LinearLayer]
    ) -> ModelGraph:
        """Return a graph without `channels`, by group. `layers` replace the originals, at their full size."""
        removed = RemovedChannels.from_groups([traced.group for traced in groups], channels)
        sliced = {
            name: _slice_layer(name, layers.get(name, x), removed) for name, x in self.graph.layers.items()
        }
        emptied = [name for name, layer in sliced.items() if not layer.weight.shape[-1]]
        nodes = self._bypass_branches(emptied)
        edit = GraphEdit(
            nodes,
            {node.name: sliced[node.name] for node in nodes if node.name in sliced},
            build_masks(groups, channels, self.shapes),
            {self.residual_sums[name].node.name: sliced[name].bias for name in emptied},
        )
        return self._slicer.apply_edit(self.graph, edit)

    def mask_channels(self, removed: RemovedChannels, layers: Mapping[str, LinearLayer]) -> ModelGraph:
        """Return the original graph with the weights of `layers`, and zeros for the `removed` inputs.

        `layers` are those of the pruned graph, or at their full size if that has removed them.
        """
        masked = dict(self.graph.layers)
        for name, layer in layers.items():
            original = masked[name]
            if layer.weight.shape == original.weight.shape:
                masked[name] = layer
                continue
            weight, bias = np.zeros_like(original.weight), original.bias.copy()
            rows = np.delete(np.arange(len(weight)), removed.outputs.get(name, []))
            columns = np.delete(np.arange(weight.shape[-1]), removed.inputs.get(name, []))
            weight[..., columns] = original.weight.take(columns, -1)
            kept_rows = weight[rows]
            kept_rows[..., columns] = layer.weight
            weight[rows], bias[rows] = kept_rows, layer.bias
            masked[name] = replace(original, weight=weight, bias=bias)
        return self._slicer.apply_edit(self.graph, GraphEdit(self.graph.nodes, masked, {}, {}))


def _slice_layer(name: str, layer: LinearLayer, removed: RemovedChannels) -> LinearLayer:
    if name not in removed.outputs and name not in removed.inputs:
        return layer
    weight, bias = (
        removed.slice_kernel(name, layer.weight),
        np.delete(layer.bias, removed.outputs.get(name, [])),
    )
    geometry = replace(layer.geometry, groups=len(weight)) if layer.is_depthwise else layer.geometry
    return replace(layer, weight=np.ascontiguousarray(weight), bias=bias, geometry=geometry)
