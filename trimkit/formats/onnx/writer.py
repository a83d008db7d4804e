"""Writes nodes as ONNX operators, in the QuantizeLinear and DequantizeLinear form that onnxruntime fuses."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.algorithms.quantization.plan import LayerWeights, QuantizationPlan
from trimkit.formats.onnx.builder import OnnxBuilder
from trimkit.formats.onnx.inspection import PACKED_KERNEL_MARKER
from trimkit.formats.onnx.operators import get_attribute, list_operands, rename_operands
from trimkit.formats.onnx.pixel_packing import PixelPacking, find_pixel_packing
from trimkit.formats.onnx.reader import OnnxReader
from trimkit.formats.weight_inventory import CompressedConstant


class OnnxWriter(OnnxBuilder):
    def __init__(self, reader: OnnxReader, plan: QuantizationPlan, layers: Mapping[str, LinearLayer]) -> None:
        super().__init__(reader.unused_prefix)
        self.reader, self.plan, self.layers = reader, plan, layers
        self._quantized_names: dict[str, str] = {}
        """The name of the quantized version of each tensor that has one."""
        self._quantized_only: set[str] = set()
        self._opaque_values: set[str] = set()

    def set_quantized(self, tensor: str, quantized: str) -> None:
        """Record that `tensor` exists only as the integer value `quantized`."""
        self._quantized_names[tensor] = quantized
        self._quantized_only.add(tensor)

    def to_quantized(self, tensor: str) -> str:
        if tensor not in self._quantized_names:
            self._quantized_names[tensor] = self.quantize(tensor, self.plan.qparams[tensor])
        return self._quantized_names[tensor]

    def to_dequantized(self, tensor: str) -> str:
        return self.dequantize(self.to_quantized(tensor), self.plan.qparams[tensor])

    def to_float(self, tensor: str) -> str:
        return self.to_dequantized(tensor) if tensor in self._quantized_only else tensor

    def add_node(self, node: GraphNode) -> None:
        is_integer, output = node.name in self.plan.integer_nodes, node.outputs[0]
        if is_integer and node.role == OperatorRole.DATA_MOVEMENT:
            return self._add_data_movement(node)
        packing = self._find_packing(node) if is_integer else None
        inputs = {name: self._add_input(node, name, packing) for name in node.inputs}
        if node.name in self.plan.input_scales:
            scales = self.add_constant(self.plan.input_scales[node.name])
            inputs = {name: self.add_operator("Mul", [values, scales]) for name, values in inputs.items()}

        has_float_output = node.name in self.plan.float_outputs
        qparams = self.plan.qparams[output] if is_integer and not has_float_output else None
        # Quantization already clips if its range lies within the activation's range.
        is_clipped = node.op == "relu" or (qparams and node.clip and qparams.is_within(node.clip))
        clip, output_scales = None if is_clipped else node.clip, self.plan.output_scales.get(node.name)
        result = f"{output}/raw" if clip or qparams or output_scales is not None else output
        if node.can_fold_scales and output_scales is not None and not clip:
            self._copy_node(node, inputs, {0: output}, output_scales)
            output_scales = None
        else:
            self._add_computation(node, inputs, result, packing)
        if clip and qparams and self.plan.is_portable:
            # onnxruntime has an integer kernel only for an operator whose output is quantized directly.
            result = self.dequantize(self.quantize(result, qparams), qparams)
        if clip:
            clipped = f"{output}/clipped" if qparams or output_scales is not None else output
            result = self._add_clip(result, clip, clipped, is_fusable=not has_float_output)
        if output_scales is not None:
            result = self.add_operator("Mul", [result, self.add_constant(output_scales)], output)
        if qparams:
            quantized = self.quantize(result, qparams)
            if packing and packing.output_factor > 1:
                quantized = self.repack_pixels(quantized, len(self.layers[node.name].weight))
            self.set_quantized(output, quantized)

    def _add_input(self, node: GraphNode, tensor: str, packing: PixelPacking | None) -> str:
        if packing and packing.input_factor > 1:
            channel_count = packing.input_factor * self.layers[node.name].weight.shape[-1]
            packed = self.repack_pixels(self.to_quantized(tensor), channel_count)
            return self.dequantize(packed, self.plan.qparams[tensor])
        if node.op == "shape":
            return self._quantized_names.get(tensor, tensor)
        if node.name in self.plan.integer_nodes:
            return self.to_dequantized(tensor)
        has_weights = node.role == OperatorRole.LAYER or node.op == "convtranspose"
        if not (has_weights and tensor in self._quantized_only) or node.outputs[0] in self._float_node_inputs:
            return self.to_float(tensor)
        return self._add_unfused_input(node, tensor)

    def _add_unfused_input(self, node: GraphNode, tensor: str) -> str:
        """Dequantize per channel, or onnxruntime would quantize a float layer between quantized tensors."""
        qparams, axis = self.plan.qparams[tensor], -1 if node.op == "dense" else 1
        channel_count = self.reader.tensor_types[tensor].shape[axis]
        scales = self.add_constant(np.full(channel_count, qparams.scale, np.float32))
        zero_points = self.add_constant(np.full(channel_count, qparams.zero_point, np.uint8))
        return self.dequantize_per_channel(self._quantized_names[tensor], axis, scales, zero_points)

    @cached_property
    def _float_node_inputs(self) -> set[str]:
        float_nodes = (node for node in self.reader.nodes if node.name not in self.plan.integer_nodes)
        return {name for node in float_nodes if node.op != "shape" for name in node.inputs}

    def _add_computation(
        self, node: GraphNode, inputs: Mapping[str, str], output: str, packing: PixelPacking | None
    ) -> None:
        """Add the node's operators, without its fused activation, channel scales and output quantization."""
        operator = self.reader.operators[node.name][-1]
        if node.role == OperatorRole.LAYER:
            self._add_layer(node, inputs[node.inputs[0]], output, packing)
        elif node.name in self.plan.integer_nodes and node.op in ("silu", "hard_swish"):
            self._add_gated_activation(node, inputs, output)
        elif node.op == "embedding" and (table := self._compress(node, operator.input[0])):
            self._add_embedding(table, inputs[operator.input[1]], output, node.name)
        else:
            index = next(i for i, name in enumerate(operator.output) if name in self.reader.tensor_types)
            self._copy_node(node, inputs, {index: output})

    def _add_gated_activation(self, node: GraphNode, inputs: Mapping[str, str], output: str) -> None:
        """Add SiLU or hard-swish as the product of the input and its gate, with integer kernels."""
        source = node.inputs[0]
        if node.breakpoint_value is None:
            gate_qparams = QuantizationParameters.from_range(0, 1)
            gate = self.quantize(self.add_operator("Sigmoid", [self.to_dequantized(source)]), gate_qparams)
        else:
            # A hard sigmoid is the quantized input, clipped and then dequantized with other parameters.
            qparams = self.plan.qparams[source]
            radius = max(round(node.breakpoint_value / qparams.scale), 1)
            gate_qparams = QuantizationParameters(1 / (2 * radius), max(qparams.zero_point - radius, 0))
            maximum = min(qparams.zero_point + radius, qparams.quant_max)
            gate = self.clip_quantized(self.to_quantized(source), gate_qparams.zero_point, maximum)
        self.add_operator("Mul", [inputs[source], self.dequantize(gate, gate_qparams)], output, node.name)

    def _add_clip(self, values: str, bounds: tuple[float, float], output: str, is_fusable: bool) -> str:
        # onnxruntime would fuse Relu or Clip into a Gemm with a float output, and run both in float.
        if not is_fusable:
            minimum, maximum = (self.add_constant(bound, np.float32) for bound in bounds)
            values = self.add_operator("Min", [values, maximum]) if math.isfinite(bounds[1]) else values
            return self.add_operator("Max", [values, minimum], output)
        if bounds == (0, math.inf):
            return self.add_operator("Relu", [values], output)
        limits = [self.add_constant(bound, np.float32) if math.isfinite(bound) else "" for bound in bounds]
        return self.add_operator("Clip", [values, *limits], output)

    def _copy_node(
        self,
        node: GraphNode,
        inputs: Mapping[str, str],
        outputs: Mapping[int, str],
        scales: np.ndarray | None = None,
    ) -> onnx.NodeProto:
        """Copy the node's operators, with their constants multiplied by `scales`. Return the last one."""
        for original in self.reader.prerequisites[node.name]:
            if self._opaque_values.isdisjoint(original.output):
                operator = self._copy_operator(node, original, inputs)
                # Its tensor outputs belong to another node.
                operator.output[:] = [
                    f"{name}/unused" if name in self.reader.tensor_types else name for name in original.output
                ]
        for original in self.reader.operators[node.name]:
            operator = self._copy_operator(node, original, inputs, scales)
        for index, name in outputs.items():
            if operator.output[index]:
                operator.output[index] = name
        return operator

    def _copy_operator(
        self,
        node: GraphNode,
        original: onnx.NodeProto,
        inputs: Mapping[str, str],
        scales: np.ndarray | None = None,
    ) -> onnx.NodeProto:
        operands, constants = dict(inputs), self.reader.constants
        for name in filter(constants.__contains__, list_operands(original)):
            if scales is not None:
                operands[name] = self.add_constant(constants[name] * scales.ravel())
            elif compressed := self._compress(node, name):
                operands[name] = self.cast_to_float(self.add_constant(compressed.values), compressed.scales)
            elif name not in self.initializers:
                self.initializers[name] = numpy_helper.from_array(constants[name], name)
        operator = copy.deepcopy(original)
        rename_operands(operator, operands)
        self.operators.append(operator)
        self._opaque_values.update(x for x in original.output if x and x not in self.reader.tensor_types)
        return operator

    def _compress(self, node: GraphNode, constant_name: str) -> CompressedConstant | None:
        return self.reader.inventory.compress(node.name, constant_name, self.plan)

    def _add_embedding(self, table: CompressedConstant, indices: str, output: str, name: str) -> None:
        """Gather the stored rows and dequantize only those, so that the table also stays small in memory."""
        rows = self.add_operator("Gather", [self.add_constant(table.values), indices], name=name)
        if table.scales is None:
            self.add_operator("Cast", [rows], output, to=TensorProto.FLOAT)
            return
        if table.axis == 0:
            scales = self.add_operator("Gather", [self.add_constant(table.scales), indices])
        else:
            scales = self.add_constant(table.scales[0])
        self.add_operator("Mul", [self.cast_to_float(rows), scales], output)

    def _add_data_movement(self, node: GraphNode) -> None:
        """Apply the operator directly to the uint8 values, which needs no fusion."""
        source, *other_inputs = node.inputs
        quantized, qparams = self.to_quantized(source), self.plan.qparams[source]
        if node.clip:
            clipped = self.clip_quantized(quantized, *qparams.quantize(np.array(node.clip)))
            return self.set_quantized(node.outputs[0], clipped)
        inputs = {source: quantized} | {name: self.to_float(name) for name in other_inputs}
        operator = self._copy_node(node, inputs, {i: f"{name}/q" for i, name in enumerate(node.outputs)})
        if operator.op_type == "Pad":
            operator.input[2:] = [self.add_constant(qparams.zero_point, np.uint8)]
        for name in node.outputs:
            self.set_quantized(name, f"{name}/q")

    def _add_layer(self, node: GraphNode, source: str, output: str, packing: PixelPacking | None) -> None:
        layer, op_type = self.layers[node.name], self.reader.operators[node.name][0].op_type
        weights = self.plan.weights.get(node.name) or LayerWeights(layer.weight, layer.bias)
        if node.name in self.plan.dynamic_nodes:
            return self._add_dynamic_layer(node, source, output, weights)
        if len(self.reader.tensor_types[node.inputs[0]].shape) == 2:
            # onnxruntime would fuse MatMul and Add into a Gemm with a float bias, which runs in float.
            op_type = "Gemm"
        if packing:
            assert weights.scales is not None
            kernel = self._add_packed_kernel(weights, packing)
            tiled_bias, scales = (np.tile(x, packing.output_factor) for x in (weights.bias, weights.scales))
            weights = replace(weights, bias=tiled_bias, scales=scales)
        elif op_type == "MatMul":
            kernel = self._add_transposed_weights(layer, weights)
        else:
            values = np.moveaxis(weights.values, -1, 1) if op_type == "Conv" else weights.values
            kernel = self.add_weights(values, weights.bits)
        kernel = self._dequantize_kernel(node, kernel, weights, axis=int(op_type == "MatMul"))

        if op_type == "MatMul" and node.name in self.plan.float_outputs and not weights.bias.any():
            self.add_operator("MatMul", [source, kernel], output, node.name)
            return
        attributes = self._get_conv_attributes(node, packing) if op_type == "Conv" else {}
        attributes |= {"transB": 1} if op_type == "Gemm" else {}
        # onnxruntime quantizes a float bias only if the output is quantized too.
        if op_type == "MatMul" or (node.name in self.plan.float_outputs and not self._has_integer_bias(node)):
            product = self.add_operator(
                op_type, [source, kernel], f"{output}/product", node.name, **attributes
            )
            self.add_operator("Add", [product, self.add_constant(weights.bias)], output)
            return
        if self._has_integer_bias(node):
            integer_bias, scales = weights.quantize_bias(self.plan.qparams[node.inputs[0]])
            bias = self.dequantize_per_channel(self.add_constant(integer_bias), 0, self.add_constant(scales))
        else:
            bias = self.add_constant(weights.bias)
        self.add_operator(op_type, [source, kernel, bias], output, node.name, **attributes)

    def _has_integer_bias(self, node: GraphNode) -> bool:
        return node.name in self.plan.integer_nodes

    def _has_quantized_kernel(self, node: GraphNode) -> bool:
        """Return whether the layer's integer weights go through DequantizeLinear."""
        return node.name in self.plan.integer_nodes

    def _dequantize_kernel(self, node: GraphNode, kernel: str, weights: LayerWeights, axis: int) -> str:
        scales = weights.scales
        if scales is not None and self._has_quantized_kernel(node):
            zeros = self.add_constant(np.zeros(len(scales), np.int8))
            return self.dequantize_per_channel(kernel, axis, self.add_constant(scales), zeros)
        if weights.values.dtype == np.float32:
            return kernel
        shape = (-1, *[1] * (weights.values.ndim - 1 - axis))
        return self.cast_to_float(kernel, None if scales is None else scales.reshape(shape))

    def _get_conv_attributes(self, node: GraphNode, packing: PixelPacking | None) -> dict[str, Any]:
        geometry = (packing or self.layers[node.name]).geometry
        attributes = {
            "kernel_shape": geometry.kernel,
            "strides": geometry.strides,
            "dilations": geometry.dilations,
            "group": geometry.groups,
        }
        # SAME padding depends on the input size, which may differ from the calibration size.
        auto_pad = get_attribute(self.reader.operators[node.name][0], "auto_pad", b"")
        if b"SAME" in auto_pad and not packing:
            return attributes | {"auto_pad": auto_pad}
        return attributes | {"pads": [pad[side] for side in (0, 1) for pad in geometry.padding]}

    def _find_packing(self, node: GraphNode) -> PixelPacking | None:
        if node.op != "conv" or not self.reader.has_fixed_sizes:
            return None
        widths = (self.reader.tensor_types[name].shape[-1] for name in (node.inputs[0], node.outputs[0]))
        return find_pixel_packing(self.layers[node.name], *widths)

    def _add_packed_kernel(self, weights: LayerWeights, packing: PixelPacking) -> str:
        """Store the kernel once. Constant folding creates its shifted copies at load time."""
        kernel = self.add_weights(weights.values, weights.bits)
        copies = [
            self.add_operator("Pad", [kernel, self.add_constant([0, 0, left, 0, 0, 0, right, 0], np.int64)])
            for left, right in packing.kernel_padding
        ]
        concatenated = self.add_operator("Concat", copies, axis=0)
        channel_count = packing.input_factor * weights.values.shape[-1]
        return self.reshape_channels(concatenated, channel_count, PACKED_KERNEL_MARKER + kernel)

    def _add_transposed_weights(self, layer: LinearLayer, weights: LayerWeights) -> str:
        """Return a dense weight as (inputs, outputs). A tied weight shares its table's initializer."""
        if layer.is_tied:
            table = self.add_weights(weights.values, weights.bits)
            return self.add_operator("Transpose", [table], perm=(1, 0))
        return self.add_weights(weights.values.T, weights.bits)

    def _add_dynamic_layer(self, node: GraphNode, source: str, output: str, weights: LayerWeights) -> None:
        names = [f"{output}/{suffix}" for suffix in ("levels", "scale", "zero_point")]
        self.operators.append(helper.make_node("DynamicQuantizeLinear", [source], names))
        quantized, scale, zero_point = names
        zeros = self.add_constant(np.zeros(len(weights.bias), np.int8))
        kernel = self._add_transposed_weights(self.layers[node.name], weights)
        sums = self.add_operator("MatMulInteger", [quantized, kernel, zero_point, zeros], name=node.name)
        sums = self.cast_to_float(sums)
        scales = self.add_operator("Mul", [scale, self.add_constant(weights.scales)])
        product = self.add_operator("Mul", [sums, scales])
        self.add_operator("Add", [product, self.add_constant(weights.bias)], output)
