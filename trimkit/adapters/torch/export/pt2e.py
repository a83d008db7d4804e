"""Applies a `QuantizationPlan` with torchao's PT2E, using the plan's qparams and quantized weights.

The operators form the patterns that torchao's Inductor passes lower to oneDNN's integer kernels.
"""

import copy
from typing import Any

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # Registers the quantize and dequantize operators.
from torch import fx
from torch._subclasses import FakeTensorMode
from torchao.quantization.pt2e import PlaceholderObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import (
    FixedQParamsQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
)

from trimkit.adapters.torch.fx import deserialize
from trimkit.adapters.torch.fx.nodes import FoldedModel, list_constants
from trimkit.adapters.torch.weights import to_array, to_tensor
from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.algorithms.quantization.plan import LayerWeights, QuantizationPlan

aten = torch.ops.aten
_DYNAMIC_SPEC = QuantizationSpec(
    torch.uint8,
    PlaceholderObserver.with_args(eps=2**-24),
    quant_min=0,
    quant_max=255,
    qscheme=torch.per_tensor_affine,
    is_dynamic=True,
)


def apply_plan(folded: FoldedModel, plan: QuantizationPlan) -> fx.GraphModule:
    writer = _PlanWriter(folded, plan)
    for node in folded.nodes:
        writer.add_node(node)
    module = deserialize.assemble_module(writer.graph, writer.attributes)
    if not writer.annotations:
        return module
    return convert_pt2e(prepare_pt2e(module, _PlanQuantizer(writer.annotations)), fold_quantize=False)


class _PlanQuantizer(Quantizer):
    def __init__(self, annotations: dict[fx.Node, QuantizationAnnotation]) -> None:
        super().__init__()
        self.annotations = annotations

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        # PT2E skips nodes whose `val` is not a tensor. It never reads the shape.
        tensor = FakeTensorMode().from_tensor(torch.zeros(1))
        for fx_node, annotation in self.annotations.items():
            fx_node.meta.update(quantization_annotation=annotation, val=tensor)
        return model

    def validate(self, model: fx.GraphModule) -> None:
        pass


def _create_fixed_spec(qparams: QuantizationParameters) -> FixedQParamsQuantizationSpec:
    return FixedQParamsQuantizationSpec(torch.uint8, qparams.scale, qparams.zero_point, 0, qparams.quant_max)


def _find_fused_addends(folded: FoldedModel, plan: QuantizationPlan) -> set[str]:
    """Return the convolution outputs that stay unrounded, so that one kernel also adds the residual."""
    integer_nodes = [node for node in folded.nodes if node.name in plan.integer_nodes]
    candidates = {
        node.outputs[0]
        for node in integer_nodes
        if node.op == "conv" and not node.clip and len(folded.fx_nodes[node.name][0].users) == 1
    }
    addends = set[str]()
    for node in integer_nodes:
        if node.op == "add" and len(node.inputs) == 2:
            shape, other_shape = (folded.shapes[name] for name in node.inputs)
            if shape == other_shape and len(shape) == 4:
                addends.update([name for name in node.inputs if name in candidates][:1])
    return addends


class _PlanWriter:
    def __init__(self, folded: FoldedModel, plan: QuantizationPlan) -> None:
        self.folded, self.plan = folded, plan
        self.graph = copy.deepcopy(folded.module.graph)
        self.copies = dict(zip(folded.module.graph.nodes, self.graph.nodes, strict=True))
        self.attributes: dict[str, Any] = deserialize.get_state_tensors(folded.module)
        self.annotations: dict[fx.Node, QuantizationAnnotation] = {}
        self._fused_addends = _find_fused_addends(folded, plan)
        self._constant_names: dict[tuple[str, bytes], str] = {}

    def add_node(self, node: GraphNode) -> None:
        plan, fx_nodes = self.plan, self.folded.fx_nodes[node.name]
        first, last = self.copies[fx_nodes[0]], self.copies[fx_nodes[-1]]
        # Channel scaling of earlier nodes may replace the arguments, but never reorders them.
        sources = zip(fx_nodes[0].all_input_nodes, first.all_input_nodes, strict=True)
        inputs = {
            source.name: current for source, current in sources if source.name in self.folded.float_tensors
        }
        if node.name in plan.integer_nodes:
            self._get_annotation(first).input_qspec_map = {
                current: _create_fixed_spec(plan.qparams[name])
                for name, current in inputs.items()
                if name not in self._fused_addends
            }
            has_float_output = node.name in plan.float_outputs or node.outputs[0] in self._fused_addends
            if node.role != OperatorRole.DATA_MOVEMENT and not has_float_output:
                self._get_annotation(last).output_qspec = _create_fixed_spec(plan.qparams[node.outputs[0]])
        elif node.name in plan.dynamic_nodes:
            self._get_annotation(first).input_qspec_map = dict.fromkeys(inputs.values(), _DYNAMIC_SPEC)
        with self.graph.inserting_before(first):
            if node.role == OperatorRole.LAYER:
                self._rewrite_layer(node, first)
            else:
                self._compress_constants(node, first)
            if node.name in plan.input_scales:
                for source in inputs.values():
                    first.replace_input_with(source, self._multiply(source, plan.input_scales[node.name]))
        if node.name in plan.output_scales:
            consumers = list(last.users)
            with self.graph.inserting_before(last.next):
                product = self._multiply(last, plan.output_scales[node.name])
            for consumer in consumers:
                consumer.replace_input_with(last, product)

    def _get_annotation(self, fx_node: fx.Node) -> QuantizationAnnotation:
        return self.annotations.setdefault(fx_node, QuantizationAnnotation(_annotated=True))

    def _add_constant(self, name: str, tensor: torch.Tensor) -> fx.Node:
        """Add a `get_attr` node. A layer with several calls stores each of its tensors once."""
        key = (name.partition("#")[0] + name.rpartition(".")[2], tensor.numpy().tobytes())
        target = name.replace("#", "_call_")
        if target in self._constant_names.values():
            target = f"{target}_{len(self._constant_names)}"
        target = self._constant_names.setdefault(key, target)
        self.attributes[target] = tensor
        return self.graph.create_node("get_attr", target)

    def _multiply(self, source: fx.Node, channel_scales: np.ndarray) -> fx.Node:
        constant = self._add_constant(f"gains_{len(self._constant_names)}", torch.tensor(channel_scales))
        return self.graph.call_function(aten.mul.Tensor, (source, constant))

    def _rewrite_layer(self, node: GraphNode, fx_node: fx.Node) -> None:
        layer = self.folded.layers[node.name]
        weights = self.plan.weights.get(node.name)
        weights = weights or LayerWeights(to_array(layer.weight), layer.bias.detach().numpy())
        kernel_values = to_tensor(weights.values).contiguous()
        kernel = self._add_float_constant(f"{node.name}.weight", kernel_values, weights.scales)
        bias_values = weights.bias
        if node.name in self.plan.integer_nodes:  # The integer kernels take the bias in float.
            bias_values = np.multiply(*weights.quantize_bias(self.plan.qparams[node.inputs[0]]))
        bias = self._add_constant(f"{node.name}.bias", torch.tensor(bias_values, dtype=torch.float32))
        fx_node.op, fx_node.target = "call_function", layer.operator
        fx_node.args = (fx_node.args[0], kernel, bias, *layer.settings.values())

    def _compress_constants(self, node: GraphNode, fx_node: fx.Node) -> None:
        inventory = self.folded.inventory
        for source in list_constants(fx_node):
            if compressed := inventory.compress(node.name, source.target, self.plan):
                # A tied embedding table takes its layer's name, so that equal values are stored once.
                tied_layer = inventory.tied_layers.get(source.target)
                name = f"{tied_layer}.weight" if tied_layer else f"{source.target}_{compressed.values.dtype}"
                scales = None if compressed.scales is None else compressed.scales.ravel()
                values = torch.tensor(compressed.values)
                dequantized = self._add_float_constant(name, values, scales, compressed.axis)
                fx_node.replace_input_with(source, dequantized)

    def _add_float_constant(
        self, name: str, values: torch.Tensor, scales: np.ndarray | None, axis: int = 0
    ) -> fx.Node:
        constant = self._add_constant(name, values)
        if scales is not None:
            limits = torch.iinfo(values.dtype)
            scale_constant = self._add_constant(f"{name}_scales", torch.tensor(scales))
            # Inductor requires the zero points, which eager mode treats as optional.
            zeros = self._add_constant(f"zeros_{len(scales)}", torch.zeros(len(scales), dtype=torch.int32))
            dequantize = torch.ops.quantized_decomposed.dequantize_per_channel.default
            return self.graph.call_function(
                dequantize, (constant, scale_constant, zeros, axis, limits.min, limits.max, values.dtype)
            )
        if values.dtype != torch.float32:
            return self.graph.call_function(aten.to.dtype, (constant, torch.float32))
        return constant
