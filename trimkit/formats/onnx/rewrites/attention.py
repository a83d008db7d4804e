"""Removes two elementwise operators from each attention block of a plan, without changing its outputs.

Attention averages the value vectors, so channel scales after it fold into the value layer. The key layer's
bias adds the same amount to every score of a row, which the softmax cancels.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from trimkit.algorithms.quantization.graph import GraphNode
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.formats.onnx.operators import get_attribute
from trimkit.formats.onnx.reader import OnnxReader


def fold_attention_constants(
    reader: OnnxReader, plan: QuantizationPlan, outputs: Collection[str]
) -> QuantizationPlan:
    """Return an equivalent plan. `outputs` are the graph's output tensors."""
    tracker = _ChannelTracker(reader, plan, outputs)
    weights, output_scales = dict(plan.weights), dict(plan.output_scales)
    for node in reader.nodes:
        layer = weights.get(node.name)
        if node.op != "dense" or node.name not in plan.float_outputs or node.clip or layer is None:
            continue
        assert layer.scales is not None
        chain = list(tracker.iterate_chain(node))
        if tracker.is_key_layer(node, chain):
            weights[node.name] = replace(layer, bias=np.zeros_like(layer.bias))
        elif scale_node := tracker.find_value_scale(node, chain):
            scales = output_scales.pop(scale_node.name).ravel()
            weights[node.name] = replace(layer, bias=layer.bias * scales, scales=layer.scales * scales)
    return replace(plan, weights=weights, output_scales=output_scales)


def _is_constant_along(channels: np.ndarray, axis: int) -> bool:
    """An axis of size 1 proves nothing, because it may be dynamic."""
    return channels.ndim >= 2 and channels.shape[axis] > 1 and not np.ptp(channels, axis=axis).any()


class _ChannelTracker:
    """Follows a dense layer's output with an array that holds each element's channel index."""

    def __init__(self, reader: OnnxReader, plan: QuantizationPlan, outputs: Collection[str]) -> None:
        self._reader, self._plan, self._outputs = reader, plan, outputs
        self._consumers: dict[str, list[GraphNode]] = defaultdict(list)
        for node in reader.nodes:
            for name in node.inputs if node.op != "shape" else ():
                self._consumers[name].append(node)

    def iterate_chain(self, node: GraphNode) -> Iterator[GraphNode]:
        """Yield the float nodes after `node`, for as long as each is the only consumer of the one before."""
        while (tensor := node.outputs[0]) not in self._outputs and len(self._consumers[tensor]) == 1:
            (node,) = self._consumers[tensor]
            operators, plan = self._reader.operators[node.name], self._plan
            is_scaled = node.name in plan.input_scales or node.name in plan.output_scales
            if node.name in plan.integer_nodes or node.clip or (is_scaled and node.op != "channel_scale"):
                return
            if list(operators[0].input).count(tensor) != 1:
                return
            yield node

    def is_key_layer(self, layer: GraphNode, chain: list[GraphNode]) -> bool:
        channels, successors = self._track_to_product(layer, chain)
        if not successors or not _is_constant_along(channels, -1):
            return False
        for node in successors[1:]:
            if node.op == "softmax":
                rank = len(self._get_shape(node))
                return get_attribute(self._reader.operators[node.name][0], "axis", -1) in (-1, rank - 1)
            if node.op != "add" and not self._is_scalar_product(node):
                break
        return False

    def find_value_scale(self, layer: GraphNode, chain: list[GraphNode]) -> GraphNode | None:
        """Return the scaled `channel_scale` node that receives the channels of `layer` in their order."""
        channels, successors = self._track_to_product(layer, chain)
        if not successors or not _is_constant_along(channels, -2):
            return None
        averaged = np.broadcast_to(channels[..., :1, :], self._get_shape(successors[0]))
        channels, successors = self._track_channels(averaged, successors[1:])
        expected = np.arange(self._get_shape(layer)[-1])
        if not successors or channels.shape[-1] != len(expected) or (channels != expected).any():
            return None
        node = successors[0]
        return node if node.op == "channel_scale" and node.name in self._plan.output_scales else None

    def _track_to_product(
        self, layer: GraphNode, chain: list[GraphNode]
    ) -> tuple[np.ndarray, list[GraphNode]]:
        """Return a MatMul's right operand and the chain from that MatMul on, which is empty without one."""
        shape = self._get_shape(layer)
        channels, successors = self._track_channels(np.broadcast_to(np.arange(shape[-1]), shape), chain)
        tensor = [layer, *chain][len(chain) - len(successors)].outputs[0]
        is_operand = successors and successors[0].op == "matmul" and successors[0].inputs[1:] == (tensor,)
        is_matrix = is_operand and len(self._reader.tensor_types[successors[0].inputs[0]].shape) >= 2
        return channels, successors if is_matrix else []

    def _track_channels(
        self, channels: np.ndarray, chain: list[GraphNode]
    ) -> tuple[np.ndarray, list[GraphNode]]:
        """Apply the leading nodes of `chain` that only move or scale values, and return the other nodes."""
        for index, node in enumerate(chain):
            if node.op == "reshape":
                channels = channels.reshape(self._get_shape(node))
            elif node.op == "transpose":
                channels = channels.transpose(
                    get_attribute(self._reader.operators[node.name][0], "perm", None)
                )
            elif not self._is_scalar_product(node):
                return channels, chain[index:]
        return channels, []

    def _is_scalar_product(self, node: GraphNode) -> bool:
        """Return whether `node` multiplies or divides its input by a constant of rank 0."""
        operands = self._reader.operators[node.name][0].input
        factors = {"mul": operands, "div": operands[1:]}.get(node.op, ())
        constants = self._reader.constants
        return any(name in constants and constants[name].ndim == 0 for name in factors)

    def _get_shape(self, node: GraphNode) -> tuple[int, ...]:
        return self._reader.tensor_types[node.outputs[0]].shape
