"""The cost of a graph as a function of its group widths: estimated latency, MACs or weights."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, override

import numpy as np

from trimkit.algorithms.pruning.channel_allocation import AllocationSettings, CostTerm, WidthCost
from trimkit.algorithms.pruning.channel_tracing import TracedGroup
from trimkit.algorithms.pruning.graph_structure import GraphStructure
from trimkit.algorithms.quantization.graph import GraphNode
from trimkit.algorithms.quantization.mixed_precision.latency_model import LatencyModel

CostUnit = Literal["latency", "macs", "weights"]

LATENCY_MODEL = LatencyModel(per_mac=(0.03, 0.012), per_depthwise_mac=(0.12, 0.09))
"""For a core without VNNI, where multiply-accumulates take longer relative to reading weights."""
MAX_WIDTH_COUNT = 96
"""Wide groups use a larger multiple, which bounds the steps of the allocation."""


class GraphCost(WidthCost):
    def __init__(
        self,
        structure: GraphStructure,
        traced_groups: Sequence[TracedGroup],
        unit: CostUnit,
        batch_size: int,
        blocks: Mapping[int, Collection[str]],
        position_counts: Mapping[str, int],
    ) -> None:
        """`batch_size` is that of the traced shapes. `blocks` has the nodes that an empty group removes.

        `position_counts` overrides the traced output positions per sample of some layers.
        """
        self._position_counts = position_counts
        self._structure, self._traced_groups, self._batch_size = structure, traced_groups, batch_size
        self._groups = [traced.group for traced in traced_groups]
        layers = structure.graph.layers
        self.is_spatial = [
            any(len(structure.shapes[name]) > 2 for name in traced.tensors)
            or any(layers[name].geometry.kernel for name in traced.group.outputs)
            for traced in traced_groups
        ]
        terms = [(node.name, x) for node in structure.graph.nodes for x in self._iterate_terms(node, unit)]
        self._set_terms([term for _, term in terms], self._groups)
        self._block_terms = {
            group: np.array([name in nodes for name, _ in terms]) for group, nodes in blocks.items()
        }

    def _iterate_terms(self, node: GraphNode, unit: CostUnit) -> Iterator[CostTerm]:
        model, layer = LATENCY_MODEL, self._structure.graph.layers.get(node.name)
        if layer:
            traced_count = self._count_elements(node.outputs[0]) / len(layer.weight)
            macs = self._position_counts.get(node.name, traced_count) * layer.weight.size
            per_mac = (model.per_depthwise_mac if layer.is_depthwise else model.per_mac)[1]
            latency = max(macs * per_mac, layer.weight.size * model.per_weight[1])
            cost = {"latency": latency, "macs": macs, "weights": layer.weight.size}[unit]
            yield CostTerm.from_layer(cost, node.name, layer, self._groups)
        if unit != "latency" or node.op in ("reshape", "channel_scale"):
            return
        yield self._create_tensor_term(model.per_call, None)
        per_element = model.per_element.get(node.op, model.per_other_element)[1]
        if node.op == "matmul":  # Attention multiplies in float.
            per_element += self._structure.shapes[node.inputs[0]][-1] * model.per_mac[0]
        for name in node.outputs:
            yield self._create_tensor_term(self._count_elements(name) * per_element, name)

    def _count_elements(self, tensor: str) -> float:
        return math.prod(self._structure.shapes[tensor]) / self._batch_size

    def _create_tensor_term(self, cost: float, tensor: str | None) -> CostTerm:
        fractions = np.zeros(len(self._groups))
        for index, traced in enumerate(self._traced_groups):
            if tensor and tensor in traced.tensors:
                axis, indices = traced.tensors[tensor]
                fractions[index] = indices.shape[1] / self._structure.shapes[tensor][axis]
        return CostTerm(cost, fractions.tolist(), [0] * len(fractions))

    @override
    def list_widths(
        self, group: int, conv_multiple: int, allow_narrow: bool, settings: AllocationSettings
    ) -> np.ndarray:
        width = int(self.full_widths[group])
        if self._groups[group].has_heads:
            widths = np.arange(width, 0, -1)
        elif (factor := width // (MAX_WIDTH_COUNT * settings.conv_multiple)) > 0:
            widths = settings.list_widths(width, factor * settings.conv_multiple, allow_narrow)
        else:
            widths = super().list_widths(group, conv_multiple, allow_narrow, settings)
        return np.append(widths, 0) if group in self._block_terms else widths

    @override
    def _compute_kept_fractions(self, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs, inputs = super()._compute_kept_fractions(widths)
        for group in self._block_terms.keys() & np.flatnonzero(widths == 0).tolist():
            outputs[self._block_terms[group]] = inputs[self._block_terms[group]] = 0
        return outputs, inputs

    @property
    @override
    def minimum(self) -> float:
        return self(np.array([group not in self._block_terms for group in range(len(self._groups))], int))
