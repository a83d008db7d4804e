"""Writes nodes as TFLite operators, following LiteRT's int8 and 16x8 specifications."""

import copy
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole
from trimkit.algorithms.quantization.parameters import UNIT_RANGE_16_BITS, QuantizationParameters
from trimkit.algorithms.quantization.plan import LayerWeights, QuantizationPlan
from trimkit.algorithms.quantization.weight_rounding import quantize_round_to_nearest
from trimkit.formats.tflite.builder import TfliteBuilder, create_quantization
from trimkit.formats.tflite.flatbuffer import LAYER_KINDS, get_dtype_name
from trimkit.formats.tflite.kernels import DYNAMIC_VERSIONS, INT8_VERSIONS, INT16_VERSIONS
from trimkit.formats.tflite.reader import (
    SHARED_QPARAMS_OPERATORS,
    TfliteReader,
    to_tensor_index,
    to_tensor_name,
)
from trimkit.formats.tflite.weights import get_lookup_operands, iterate_bodies
from trimkit.formats.weight_inventory import CompressedConstant

_UNIT_SCALE = QuantizationParameters(1.0, 128)


def _copy_with_unit_axes(template: schema.TensorT, axis_count: int) -> schema.TensorT:
    """Return a copy of `template` whose last `axis_count` axes have size 1."""
    tensor = copy.copy(template)
    tensor.shape, tensor.shapeSignature = (
        None if shape is None else [*shape[:-axis_count], *[1] * axis_count]
        for shape in (template.shape, template.shapeSignature)
    )
    return tensor


class TfliteWriter:
    def __init__(
        self, reader: TfliteReader, plan: QuantizationPlan, layers: Mapping[str, LinearLayer]
    ) -> None:
        self.reader, self.file, self.plan, self.layers = reader, reader.file, plan, layers
        self.builder = TfliteBuilder(reader.file)
        self._tensor_indices: dict[str, dict[QuantizationParameters | None, int]] = {}
        """The index of each version of a tensor, by qparams. The first version is the producer's output."""
        self._dequantized_indices: dict[int, int] = {}
        self._prerequisite_count = 0

    def _add_activation(
        self, tensor: str, qparams: QuantizationParameters | None = None, name: str = ""
    ) -> int:
        name = name or f"{tensor}.{len(self.builder.graph.tensors)}"
        return self.builder.add_activation(self.file.tensors[to_tensor_index(tensor)], name, qparams)

    def declare_tensor(
        self, tensor: str, qparams: QuantizationParameters | None = None, name: str = ""
    ) -> int:
        index = self._add_activation(tensor, qparams, name)
        self._tensor_indices.setdefault(tensor, {})[qparams] = index
        return index

    def convert_tensor(self, tensor: str, qparams: QuantizationParameters | None) -> int:
        """Return the index of `tensor` with `qparams`, or in float for None. Add a conversion if needed."""
        indices = self._tensor_indices[tensor]
        if qparams not in indices:
            source, output = next(iter(indices.values())), self.declare_tensor(tensor, qparams)
            is_int16 = get_dtype_name(self.builder.graph.tensors[source]) == "int16"
            op_type, version = ("QUANTIZE", 2) if qparams else ("DEQUANTIZE", 3 if is_int16 else 2)
            self.builder.add_operator(op_type, version, [source], output)
        return indices[qparams]

    def add_node(self, node: GraphNode) -> None:
        original, is_integer = self.reader.operators[node.name], node.name in self.plan.integer_nodes
        op_type = self.file.get_operator_type(original)
        qparams = self._select_kernel_qparams(node, op_type) if is_integer else {}
        is_int16 = any(entry.bits == 16 for entry in qparams.values())
        self._add_prerequisites(node)
        self._compress_bodies(node)
        if not is_integer and self._add_embedding(node):
            return self._apply_output_scale(node)
        inputs = self._add_inputs(node, op_type, qparams)
        inputs = inputs if is_integer else self._apply_input_scale(node, inputs)
        layer_name, names = node.name if op_type in LAYER_KINDS else "", map(to_tensor_name, original.outputs)
        outputs = [self.declare_tensor(name, qparams.get(name), layer_name) for name in names]
        if is_int16 and op_type == "HARD_SWISH":
            return self._add_int16_hard_swish(node, *inputs, *outputs)
        if is_int16 and op_type == "SQUARED_DIFFERENCE":
            return self._add_int16_squared_difference(node, inputs, *outputs)
        is_dynamic = node.name in self.plan.dynamic_nodes
        integer_versions = INT16_VERSIONS if is_int16 else INT8_VERSIONS
        versions = DYNAMIC_VERSIONS if is_dynamic else integer_versions if is_integer else {}
        operator = self.builder.copy_operator(original, versions.get(op_type, 1), inputs, outputs)
        if is_dynamic and op_type == "FULLY_CONNECTED":
            operator.builtinOptions.asymmetricQuantizeInputs = True
        if is_int16 and op_type in ("ADD", "SUB") and operator.builtinOptions:
            operator.builtinOptions.potScaleInt16 = False
        self._apply_output_scale(node)

    def _select_kernel_qparams(self, node: GraphNode, op_type: str) -> dict[str, QuantizationParameters]:
        """Return the parameters of an integer node's tensors. One 16-bit tensor widens all the others."""
        qparams = self.plan.qparams
        qparams = {name: qparams[name] for name in (*node.inputs, *node.outputs) if name in qparams}
        # Sharing the output's qparams is exact for these operators, except that average pooling rounds.
        # TFLite Micro's RELU6 does not rescale.
        if op_type in (*SHARED_QPARAMS_OPERATORS, "RELU6") or node.role == OperatorRole.DATA_MOVEMENT:
            return dict.fromkeys(qparams, qparams[node.outputs[0]])
        if all(entry.bits == 8 for entry in qparams.values()):
            return qparams
        qparams = {name: entry.to_16_bits() for name, entry in qparams.items()}
        return qparams | {node.outputs[0]: UNIT_RANGE_16_BITS} if node.fixed_qparams else qparams

    def _add_int16_hard_swish(self, node: GraphNode, source: int, output: int) -> None:
        """There is no such kernel, so compute x * relu(x / 6 + 1/2), with a gate that saturates at 1.

        The factor of the gate also undoes the input's channel scales, which the output keeps.
        """
        builder, relu = self.builder, schema.ActivationFunctionType.RELU
        factors = self.plan.input_scales.get(node.name, np.ones(1)).ravel() / 6
        sixth = builder.add_quantized_constant(
            factors, QuantizationParameters.from_range(0, factors.max(), 16)
        )
        half = builder.add_quantized_constant(np.full(1, 0.5), UNIT_RANGE_16_BITS)
        scaled, gate = (self._add_activation(node.outputs[0], UNIT_RANGE_16_BITS) for _ in range(2))
        self._add_int16_operator("MUL", [source, sixth], scaled, schema.MulOptionsT())
        self._add_int16_operator("ADD", [scaled, half], gate, schema.AddOptionsT(relu, potScaleInt16=False))
        self._add_int16_operator("MUL", [source, gate], output, schema.MulOptionsT())

    def _add_int16_squared_difference(self, node: GraphNode, inputs: list[int], output: int) -> None:
        max_abs = self.plan.qparams[node.outputs[0]].bounds[1] ** 0.5
        difference = self._add_activation(node.outputs[0], QuantizationParameters.from_range(0, max_abs, 16))
        self._add_int16_operator("SUB", inputs, difference, schema.SubOptionsT(potScaleInt16=False))
        self._add_int16_operator("MUL", [difference, difference], output, schema.MulOptionsT())

    def _add_int16_operator(self, op_type: str, inputs: list[int], output: int, options: object) -> None:
        self.builder.add_operator(op_type, INT16_VERSIONS[op_type], inputs, output, options)

    def _add_inputs(
        self, node: GraphNode, op_type: str, qparams: Mapping[str, QuantizationParameters]
    ) -> list[int]:
        """`qparams` is empty for a float node."""
        operands = self.reader.operators[node.name].inputs
        if node.role == OperatorRole.LAYER:
            source = self.convert_tensor(node.inputs[0], input_qparams := qparams.get(node.inputs[0]))
            return [source, *self._add_layer_parameters(node, op_type, input_qparams)]
        if not qparams:
            return [self._add_operand(node, index) for index in operands]
        if op_type == "TRANSPOSE_CONV":
            return self._add_transpose_conv_inputs(node, qparams[node.inputs[0]])
        is_shared = op_type in SHARED_QPARAMS_OPERATORS or node.role == OperatorRole.DATA_MOVEMENT
        is_shared = is_shared or not any(name in qparams for name in node.inputs)
        return [self._add_integer_operand(node, index, qparams, is_shared) for index in operands]

    def _apply_input_scale(self, node: GraphNode, inputs: list[int]) -> list[int]:
        scales = self.plan.input_scales.get(node.name)
        if scales is None or (source := self.convert_tensor(node.inputs[0], None)) not in inputs:
            return inputs
        scaled = self._add_channel_scale(node.inputs[0], scales)
        return [scaled if index == source else index for index in inputs]

    def _apply_output_scale(self, node: GraphNode) -> None:
        if (scales := self.plan.output_scales.get(node.name)) is not None:
            self._tensor_indices[node.outputs[0]] = {None: self._add_channel_scale(node.outputs[0], scales)}

    def _add_channel_scale(self, tensor: str, scales: np.ndarray) -> int:
        source, output = self.convert_tensor(tensor, None), self._add_activation(tensor)
        factors = self.builder.add_constant(scales.ravel())
        return self.builder.add_operator("MUL", 1, [source, factors], output)

    def _add_prerequisites(self, node: GraphNode) -> None:
        """Each node's prerequisites extend those of the nodes before it."""
        for original in self.reader.prerequisites[node.name][self._prerequisite_count :]:
            inputs = self._apply_input_scale(node, [self._add_operand(node, i) for i in original.inputs])
            outputs = [self.declare_tensor(to_tensor_name(index)) for index in original.outputs]
            self.builder.copy_operator(original, 1, inputs, outputs)
            self._prerequisite_count += 1

    def _compress(self, node: GraphNode, index: int, subgraph_index: int = 0) -> CompressedConstant | None:
        return self.reader.inventory.compress(node.name, (subgraph_index, index), self.plan)

    def _compress_bodies(self, node: GraphNode) -> None:
        for subgraph_index in iterate_bodies(self.file, self.reader.operators[node.name]):
            with self.builder.prepend_to_subgraph(subgraph_index):
                for index, tensor in enumerate(list(self.builder.graph.tensors)):
                    if tensor.buffer and (compressed := self._compress(node, index, subgraph_index)):
                        tensor.buffer = 0
                        self.builder.dequantize(compressed, index)

    def _add_embedding(self, node: GraphNode) -> bool:
        """Gather int8 rows and dequantize only those. Return False unless `node` reads an int8 table."""
        operands = get_lookup_operands(self.file, self.reader.operators[node.name])
        table = self._compress(node, operands[0]) if operands else None
        if not operands or table is None or table.scales is None:
            return False
        builder, output = self.builder, node.outputs[0]
        indices = self._add_operand(node, operands[1])
        rows = self._add_activation(output, _UNIT_SCALE, f"{output}.rows")
        builder.add_operator(
            "GATHER", 2, [builder.add_constant(table.values, create_quantization(1.0)), indices], rows
        )
        unscaled = self._add_activation(output, name=f"{output}.unscaled")
        builder.add_operator("DEQUANTIZE", 2, [rows], unscaled)
        if table.axis == 0:
            template = _copy_with_unit_axes(self.file.tensors[to_tensor_index(output)], table.values.ndim - 1)
            scales = builder.add_activation(template, f"{output}.scales")
            builder.add_operator("GATHER", 1, [builder.add_constant(table.scales), indices], scales)
        else:
            scales = builder.add_constant(table.scales[0])
        builder.add_operator("MUL", 1, [unscaled, scales], self.declare_tensor(output))
        return True

    def _add_operand(self, node: GraphNode, index: int) -> int:
        """Return the new index of an operand that the operator reads unquantized."""
        file, name = self.file, to_tensor_name(index)
        if index < 0:
            return index
        if not file.is_constant(index):
            if name not in self._tensor_indices:  # State, or a constant with no elements.
                return self.declare_tensor(name)
            if node.op == "shape":
                return next(iter(self._tensor_indices[name].values()))
            return self.convert_tensor(name, None)
        if get_dtype_name(file.tensors[index]) not in np.sctypeDict:  # Strings and packed integers.
            return self.builder.copy_tensor(index)
        if not (compressed := self._compress(node, index)):
            return self.builder.add_constant(file.get_constant(index))
        if index not in self._dequantized_indices:
            output = self._add_activation(name, name=f"weights.{name}")
            self._dequantized_indices[index] = self.builder.dequantize(compressed, output)
        return self._dequantized_indices[index]

    def _add_integer_operand(
        self, node: GraphNode, index: int, qparams: Mapping[str, QuantizationParameters], is_shared: bool
    ) -> int:
        """Return the new index of an integer operand. A constant that `is_shared` has the output's scale."""
        name, output_qparams = to_tensor_name(index), qparams[node.outputs[0]]
        if not self.reader.is_float(index):
            return self._add_operand(node, index)
        if not self.file.is_constant(index):
            if name not in self._tensor_indices:
                return self.declare_tensor(name)
            return self.convert_tensor(name, qparams[name])
        values = self.file.get_constant(index)
        if node.op == "mul" and len(node.inputs) == 1:
            # A larger factor, such as a mask constant, would saturate equally but overflow the kernel.
            max_factor = output_qparams.scale * output_qparams.quant_max / qparams[node.inputs[0]].scale
            values = values.clip(-max_factor, max_factor)
        min_max = QuantizationParameters.from_range(values.min(), values.max(), output_qparams.bits)
        return self.builder.add_quantized_constant(values, output_qparams if is_shared else min_max)

    def _add_layer_parameters(
        self, node: GraphNode, op_type: str, input_qparams: QuantizationParameters | None
    ) -> list[int]:
        layer, builder, is_depthwise = self.layers[node.name], self.builder, op_type == "DEPTHWISE_CONV_2D"
        weights = self.plan.weights.get(node.name) or LayerWeights(layer.weight, layer.bias)
        if op_type == "FULLY_CONNECTED" and weights.scales is not None and not np.ptp(weights.scales):
            weights = replace(weights, scales=weights.scales[:1])
        values, axis = (weights.values.transpose(3, 1, 2, 0), 3) if is_depthwise else (weights.values, 0)
        qparams = None if weights.scales is None else create_quantization(weights.scales, axis=axis)
        kernel = builder.add_constant(values, qparams)
        if input_qparams:
            # Otherwise, each step of an unrolled cell would store its own scales for the same zero bias.
            # An int16 kernel takes the type of its accumulator from the bias.
            can_omit_bias = (
                op_type == "FULLY_CONNECTED" and not weights.bias.any() and input_qparams.bits == 8
            )
            return [kernel, -1 if can_omit_bias else self._add_integer_bias(weights, input_qparams)]
        if values.dtype != np.float32 and node.name not in self.plan.dynamic_nodes:
            template = self.file.tensors[self.reader.operators[node.name].inputs[1]]
            dequantized = builder.add_activation(template, f"weights.{len(builder.graph.tensors)}")
            kernel = builder.add_operator("DEQUANTIZE", 5 if qparams else 3, [kernel], dequantized)
        return [kernel, builder.add_constant(weights.bias)]

    def _add_integer_bias(self, weights: LayerWeights, input_qparams: QuantizationParameters) -> int:
        values, scales = weights.quantize_bias(
            input_qparams, np.int64 if input_qparams.bits == 16 else np.int32
        )
        return self.builder.add_constant(values, create_quantization(scales))

    def _add_transpose_conv_inputs(self, node: GraphNode, input_qparams: QuantizationParameters) -> list[int]:
        shape_index, kernel_index, _, bias_index = (*self.reader.operators[node.name].inputs, -1)[:4]
        weight = self.file.get_constant(kernel_index)
        bias = self.file.get_constant(bias_index) if bias_index >= 0 else np.zeros(len(weight), np.float32)
        weights = quantize_round_to_nearest(weight, bias, 127, input_qparams=input_qparams)
        assert weights.scales is not None
        return [
            self._add_operand(node, shape_index),
            self.builder.add_constant(weights.values, create_quantization(weights.scales)),
            self.convert_tensor(node.inputs[0], input_qparams),
            self._add_integer_bias(weights, input_qparams),
        ]
