"""Writes plain QDQ with signed integers and zero points of 0: for `target: portable` and for 16 bits.

A quantized tensor feeds only DequantizeLinear, and every other operator reads and writes float. Each consumer
then chooses its own integer kernels.
"""

from collections.abc import Mapping
from typing import override

import numpy as np
import onnx

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.quantization.graph import GraphNode
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.algorithms.quantization.plan import LayerWeights
from trimkit.formats.onnx.operators import iterate_graphs
from trimkit.formats.onnx.pixel_packing import PixelPacking
from trimkit.formats.onnx.writer import OnnxWriter

PORTABLE_OPSET = 20
"""From opset 21, onnxruntime on x86 fails to load int8 QDQ through which it has moved a Transpose."""


def lower_opset(model: onnx.ModelProto) -> None:
    """Declare `PORTABLE_OPSET` if it defines all operators alike. Later opsets mostly add only dtypes."""
    operators = (operator for graph in iterate_graphs(model.graph) for operator in graph.node)
    if all(operator.domain or _exists_in_portable_opset(operator) for operator in operators):
        for entry in model.opset_import:
            entry.version = PORTABLE_OPSET if entry.domain in ("", "ai.onnx") else entry.version


def _exists_in_portable_opset(operator: onnx.NodeProto) -> bool:
    # Opset 21 changed GroupNormalization's scale from per group to per channel.
    if operator.op_type == "GroupNormalization" or not onnx.defs.has(operator.op_type, PORTABLE_OPSET):
        return False
    attributes = onnx.defs.get_schema(operator.op_type, PORTABLE_OPSET).attributes
    return all(attribute.name in attributes for attribute in operator.attribute)


class SymmetricWriter(OnnxWriter):
    @override
    def get_zero_point(self, qparams: QuantizationParameters) -> np.integer:
        assert qparams.is_symmetric
        return np.int16(0) if qparams.bits == 16 else np.int8(0)

    @override
    def _find_packing(self, node: GraphNode) -> PixelPacking | None:
        return None

    @override
    def _add_computation(
        self, node: GraphNode, inputs: Mapping[str, str], output: str, packing: PixelPacking | None
    ) -> None:
        is_concatenation = (
            node.op == "concat" and self.reader.tensor_types[node.outputs[0]].dtype == np.float32
        )
        if not (is_concatenation and self.plan.is_portable and self.plan.integer_nodes):
            return super()._add_computation(node, inputs, output, packing)
        # Without VNNI, OpenVINO computes wrong values once it has moved a signed quantizer across a Concat.
        self._copy_node(node, inputs, {0: f"{output}/concatenated"})
        self._add_fusion_barrier(f"{output}/concatenated", output)

    def _add_fusion_barrier(self, values: str, output: str = "") -> str:
        """Add an operator that changes no value, and that no runtime moves a quantizer across."""
        return self.add_operator("Max", [values, self.add_constant(-np.inf, np.float32)], output)

    @override
    def _add_data_movement(self, node: GraphNode) -> None:
        source, *other_inputs = node.inputs
        inputs = {source: self.to_dequantized(source)} | {name: self.to_float(name) for name in other_inputs}
        self._copy_node(node, inputs, {index: f"{name}/raw" for index, name in enumerate(node.outputs)})
        for name in node.outputs:
            self.set_quantized(name, self.quantize(f"{name}/raw", self.plan.qparams[source]))

    @override
    def _add_gated_activation(self, node: GraphNode, inputs: Mapping[str, str], output: str) -> None:
        self._copy_node(node, inputs, {0: output})

    @override
    def _add_unfused_input(self, node: GraphNode, tensor: str) -> str:
        """TensorRT takes no per-channel activations."""
        return self._add_fusion_barrier(self.to_dequantized(tensor))

    @override
    def _add_transposed_weights(self, layer: LinearLayer, weights: LayerWeights) -> str:
        if not self.plan.is_portable or weights.scales is None:
            return super()._add_transposed_weights(layer, weights)
        return self.add_weights(weights.values.T, weights.bits)

    @override
    def _has_quantized_kernel(self, node: GraphNode) -> bool:
        """TensorRT takes an int8 constant only as the input of DequantizeLinear."""
        return self.plan.is_portable or super()._has_quantized_kernel(node)

    @override
    def _has_integer_bias(self, node: GraphNode) -> bool:
        """TensorRT cannot dequantize int32. The runtimes that need an integer bias quantize it themselves."""
        return not self.plan.is_portable and super()._has_integer_bias(node)
