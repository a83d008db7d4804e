"""A plan without its weights: node precisions, activation quantization parameters and channel scales."""

from dataclasses import dataclass, field, replace

import numpy as np

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.quantization.assignment import PrecisionAssignment
from trimkit.algorithms.quantization.calibration.equalization import EqualizationGroup
from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole, SubgraphRunner, Tensors
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.algorithms.quantization.plan import LayerWeights, QuantizationPlan


@dataclass(frozen=True)
class ActivationPlan:
    assignment: PrecisionAssignment
    qparams: dict[str, QuantizationParameters]
    channel_scales: dict[str, np.ndarray] = field(default_factory=dict)
    """By tensor name, shaped to broadcast against the tensor."""
    groups: list[EqualizationGroup] = field(default_factory=list)

    def apply_channel_scales(self, node: GraphNode, layer: LinearLayer, exponent: int = 1) -> LinearLayer:
        """Fold the scales of `node`'s input and output into `layer`. An `exponent` of -1 reverts that."""
        input_scales, output_scales = map(self.channel_scales.get, (node.inputs[0], node.outputs[0]))
        if input_scales is None and output_scales is None:
            return layer
        bias_factors = np.ones_like(layer.bias) if output_scales is None else output_scales.ravel()
        factors = bias_factors.reshape(layer.geometry.groups, -1, 1)
        if input_scales is not None:
            factors = factors / layer.broadcast_input_channels(input_scales)
        weight = (layer.matrix * factors**exponent).reshape(layer.weight.shape)
        return replace(layer, weight=weight, bias=layer.bias * bias_factors**exponent)

    def fake_quantize(self, name: str, values: np.ndarray) -> np.ndarray:
        if name not in self.assignment.quantized_tensors:
            return values
        return self.qparams[name].fake_quantize(values, self.channel_scales.get(name))

    def quantize_inputs(self, node: GraphNode, tensors: Tensors, producers: dict[str, GraphNode]) -> Tensors:
        """Return `node`'s inputs. An integer node fake-quantizes those that their producer left in float."""
        inputs = {name: tensors[name] for name in node.inputs}
        for name in inputs if node.name in self.assignment.integer_nodes else ():
            if not (name in producers and self.assignment.has_quantized_output(producers[name])):
                inputs[name] = self.fake_quantize(name, inputs[name])
        return inputs

    def simulate_node(self, node: GraphNode, runner: SubgraphRunner, inputs: Tensors) -> Tensors:
        """Return `node`'s outputs, fake-quantized if its kernel rounds them."""
        outputs = runner(inputs)
        is_exact = node.role == OperatorRole.DATA_MOVEMENT and node.op not in ("pool", "resize_bilinear")
        if is_exact or not self.assignment.has_quantized_output(node):
            return outputs
        return {name: self.fake_quantize(name, values) for name, values in outputs.items()}

    def create_plan(self, weights: dict[str, LayerWeights]) -> QuantizationPlan:
        integer_nodes, float_outputs = set(self.assignment.integer_nodes), set(self.assignment.float_outputs)
        plan = QuantizationPlan(integer_nodes, float_outputs, self.qparams, weights)
        scales = self.channel_scales
        for group in self.groups:
            for node in (*group.scaled_consumers, *group.gated_nodes):
                plan.input_scales[node.name] = 1 / scales[node.inputs[0]]
            for node in (*group.scaled_producers, *group.gated_nodes):
                plan.output_scales[node.name] = scales[node.outputs[0]]
        return plan
