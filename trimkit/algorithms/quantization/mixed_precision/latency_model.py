"""A rough model of single-core latency, used only to compare precision configurations.

Timing the candidates instead would make the selected file depend on the machine and its load.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from trimkit.algorithms.quantization.assignment import PrecisionAssignment
from trimkit.algorithms.quantization.calibration.equalization import EqualizationGroup
from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole
from trimkit.algorithms.quantization.graph_executor import GraphExecutor


@dataclass(frozen=True)
class LatencyModel:
    """Nanoseconds from onnxruntime's profiler on an x86 core with VNNI. Pairs are (float, integer)."""

    per_call: float = 1100
    per_mac: tuple[float, float] = (0.0080, 0.0021)
    per_depthwise_mac: tuple[float, float] = (0.040, 0.028)
    per_weight: tuple[float, float] = (0.10, 0.05)
    per_element: Mapping[str, tuple[float, float]] = MappingProxyType(
        {"conv": (0.10, 0.075), "dense": (0.10, 0.10), "silu": (0.15, 0.41), "hard_swish": (0.26, 0.19)}
    )
    per_other_element: tuple[float, float] = (0.16, 0.19)
    per_converted_element: float = 0.11
    per_scaled_element: float = 0.23
    per_unfused_element: float = 0.40
    """A float gated activation that reads integers converts them twice, and runs as two operators."""
    per_reordered_element: float = 0.36
    """Float convolutions keep their tensors in a memory layout of their own."""

    def estimate_latency(
        self, executor: GraphExecutor, assignment: PrecisionAssignment, groups: Sequence[EqualizationGroup]
    ) -> float:
        """Return the nanoseconds per sample, including the run-time channel scales of `groups`."""
        sizes = executor.sizes
        scaled_nodes = (node for group in groups for node in group.scaled_nodes if not node.can_fold_scales)
        total = sum(self.per_call + sizes[node.outputs[0]] * self.per_scaled_element for node in scaled_nodes)
        scaled_consumers = {node.name for group in groups for node in group.scaled_consumers}
        quantized_tensors, float_layout_tensors = set[str](), set(executor.graph.inputs)
        for node in executor.graph.nodes:
            is_integer = node.name in assignment.integer_nodes
            is_float_conv = node.op == "conv" and not is_integer
            is_float_gate = node.op in ("silu", "hard_swish") and not is_integer
            unfused_cost = (is_float_gate and node.name not in scaled_consumers) * self.per_unfused_element
            for name in node.inputs:
                if (name in quantized_tensors) != is_integer:
                    total += self.per_call + sizes[name] * (self.per_converted_element + unfused_cost)
                if (is_float_conv or is_integer) and (name in float_layout_tensors) == is_integer:
                    total += self.per_call + sizes[name] * self.per_reordered_element
            if assignment.has_quantized_output(node):
                quantized_tensors.update(node.outputs)
            if is_float_conv or (not is_integer and float_layout_tensors.intersection(node.inputs)):
                float_layout_tensors.update(node.outputs)
            total += self._estimate_kernel(executor, node, assignment.integer_nodes)
        return total

    def _estimate_kernel(self, executor: GraphExecutor, node: GraphNode, integer_nodes: set[str]) -> float:
        is_integer = node.name in integer_nodes
        producer = executor.producers.get(node.inputs[0]) if node.inputs else None
        follows_float_conv = producer and producer.op == "conv" and producer.name not in integer_nodes
        if node.op == "reshape" or (node.op == "hard_swish" and follows_float_conv and not is_integer):
            return 0  # A view, or fused into the convolution.
        per_element = self.per_element.get(node.op, self.per_other_element)
        latency = self.per_call + sum(executor.sizes[name] for name in node.outputs) * per_element[is_integer]
        if node.role != OperatorRole.LAYER:
            return latency
        layer = executor.graph.layers[node.name]
        per_mac = (self.per_depthwise_mac if layer.is_depthwise else self.per_mac)[is_integer]
        memory_latency = layer.weight.size * self.per_weight[is_integer]
        return latency + max(executor.macs[node.name] * per_mac, memory_latency)

    def estimate_float_latency(self, executor: GraphExecutor) -> float:
        return self.estimate_latency(executor, PrecisionAssignment(), ())
