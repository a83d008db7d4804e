"""Reads an ONNX file's layers, and finds which of them onnxruntime runs with integer kernels."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from trimkit.core.signature import InputArrays
from trimkit.formats.conventions import IoConventions, Operator, OperatorGraph
from trimkit.formats.model_info import ModelInfo, create_layer_info
from trimkit.formats.onnx.operators import get_attribute
from trimkit.formats.onnx.session import (
    TARGET_KEY,
    Level,
    OnnxSession,
    create_inference_session,
    optimize_model,
)

PACKED_KERNEL_MARKER = "Shifted copies of "
"""The `doc_string` of a pixel-packed kernel is this prefix and the name of the stored kernel."""

# Operator type: (layer kind, input index of the weights).
_FLOAT_LAYERS = {
    "Conv": ("conv", 1),
    "ConvTranspose": ("conv_transpose", 1),
    **dict.fromkeys(("Gemm", "MatMul"), ("dense", 1)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), ("recurrent", 1)),
}
_INTEGER_LAYERS = {
    "QLinearConv": ("conv", 3),
    "ConvInteger": ("conv", 1),
    **dict.fromkeys(("QGemm", "QLinearMatMul"), ("dense", 3)),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"), ("dense", 1)),
    "DynamicQuantizeLSTM": ("recurrent", 1),
}
_LAYERS = _FLOAT_LAYERS | _INTEGER_LAYERS
_FLOAT_KERNELS = {*_FLOAT_LAYERS, "FusedConv", "FusedGemm", "FusedMatMul"}
_DATA_MOVEMENT_OPERATORS = {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast", "Shape", "Constant"),
    *("Concat", "Slice", "Split", "Gather", "Pad", "Expand", "MaxPool", "Clip"),
}
_WEIGHT_DECODERS = ("DequantizeLinear", "QuantizeLinear", "Cast", "Mul", "Reshape", "Transpose", "Identity")


class _GraphIndex:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.producers = {name: node for node in graph.node for name in node.output}
        self.constants = {tensor.name: tensor for tensor in graph.initializer}

    def evaluate_constant(self, name: str) -> np.ndarray | None:
        """Return the float32 values of a constant, which `_WEIGHT_DECODERS` may compute from others."""
        if name in self.constants:
            return numpy_helper.to_array(self.constants[name]).astype(np.float32)
        if (node := self.producers.get(name)) is None:
            return None
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return numpy_helper.to_array(node.attribute[0].t).astype(np.float32)
        if node.doc_string.startswith(PACKED_KERNEL_MARKER):
            kernel = self.evaluate_constant(node.doc_string.removeprefix(PACKED_KERNEL_MARKER))
            return None if kernel is None else np.moveaxis(kernel, -1, 1)
        if node.op_type not in _WEIGHT_DECODERS:
            return None
        operands = []
        for operand_name in filter(None, node.input):
            if (operand := self.evaluate_constant(operand_name)) is None:
                return None
            operands.append(operand)
        return _evaluate_operator(node, *operands)

    def read_weights(self, node: onnx.NodeProto) -> tuple[str, np.ndarray]:
        """Return a layer's kind and its weights, which are empty unless they are constant."""
        kind, index = _LAYERS[node.op_type]
        weights = self.evaluate_constant(node.input[index])
        if weights is None and kind == "dense":
            weights = self.evaluate_constant(node.input[0])
        if weights is None:
            kind, weights = "matmul" if kind == "dense" else kind, np.empty(0, np.float32)
        if kind == "recurrent" and (recurrent_weights := self.evaluate_constant(node.input[2])) is not None:
            weights = np.concatenate([weights.ravel(), recurrent_weights.ravel()])
        return kind, weights


def _evaluate_operator(node: onnx.NodeProto, values: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    if node.op_type == "Transpose":
        return values.transpose(get_attribute(node, "perm", None))
    if not parameters:
        return values
    if node.op_type == "Reshape":
        return values.reshape(parameters[0].astype(int))
    if node.op_type == "Mul":
        return values * parameters[0]
    axis = get_attribute(node, "axis", 1) % values.ndim
    shape = [-1 if other == axis else 1 for other in range(values.ndim)]
    qparams = (*parameters, np.zeros(1, np.float32))[:2]
    scale, zero_point = (array.ravel()[: values.shape[axis]].reshape(shape) for array in qparams)
    if node.op_type == "QuantizeLinear":
        return np.rint(values / scale) + zero_point
    return (values - zero_point) * scale


def inspect_model(path: Path, sample: InputArrays) -> ModelInfo:
    model = onnx.load(path)
    graph = _GraphIndex(model.graph)
    nodes = [n for n in model.graph.node if n.op_type in _LAYERS and n.domain in ("", "com.microsoft")]
    names = [node.name or node.output[0] for node in nodes]
    for index, node in enumerate(nodes):
        node.name = f"<{index}>"  # The name of a fused node contains those of its source nodes.
    is_portable = any((entry.key, entry.value) == (TARGET_KEY, "portable") for entry in model.metadata_props)
    optimized = optimize_model(model.SerializeToString(), Level.ORT_ENABLE_EXTENDED, fuses_int8=is_portable)
    kernels = onnx.load_from_string(optimized)
    float_kernels = " ".join(node.name for node in kernels.graph.node if node.op_type in _FLOAT_KERNELS)
    tensor_names = [name for node in nodes for name in (node.input[0], *node.output) if name]
    shapes, batch_size = _trace_shapes(model, list(dict.fromkeys(tensor_names)), sample)

    layers = []
    for name, node in zip(names, nodes, strict=True):
        kind, weights = graph.read_weights(node)
        input_shape, output_shape = shapes[node.input[0]], shapes[next(filter(None, node.output))]
        if kind == "recurrent":
            macs = math.prod(input_shape[:2]) * weights.size
        elif kind in ("dense", "matmul"):
            macs = math.prod(output_shape) * input_shape[0 if get_attribute(node, "transA", 0) else -1]
        else:
            macs = math.prod(output_shape if kind == "conv" else input_shape) * math.prod(weights.shape[1:])
        producer = graph.producers.get(node.input[0])
        is_qdq = producer is not None and producer.op_type == "DequantizeLinear"
        is_integer = node.op_type in _INTEGER_LAYERS or (is_qdq and node.name not in float_kernels)
        layers.append((create_layer_info(name, kind, weights, macs // batch_size, is_integer), weights))

    operators = {node.op_type for node in kernels.graph.node} - {*_DATA_MOVEMENT_OPERATORS, *_INTEGER_LAYERS}
    integer_markers = ("QLinear", "uantizeLinear", "Nhwc")
    return ModelInfo(layers, sorted(op for op in operators if not any(m in op for m in integer_markers)))


def _trace_shapes(
    model: onnx.ModelProto, names: list[str], sample: InputArrays
) -> tuple[dict[str, tuple[int, ...]], int]:
    """Return the tensors' shapes and the batch size. Shape inference would stop at contrib operators."""
    shape_names = [f"<shape {index}>" for index in range(len(names))]
    for name, shape_name in zip(names, shape_names, strict=True):
        model.graph.node.add(op_type="Shape", input=[name], output=[shape_name])
        model.graph.output.add(name=shape_name)
    runtime = create_inference_session(model.SerializeToString(), 1, Level.ORT_DISABLE_ALL, is_transient=True)
    session = OnnxSession(runtime)
    shapes = runtime.run(shape_names, session.create_feeds(session.encode_sample(sample))) if names else []
    return dict(zip(names, map(tuple, shapes), strict=True)), session.batch_size or 1


def _is_channels_first(graph: onnx.GraphProto, value: onnx.ValueInfoProto) -> bool:
    """ONNX convolutions are channels-first, and so is an input that reaches one with its axes unchanged."""
    reachable_names = {value.name}
    for node in graph.node:
        if reachable_names.intersection(node.input):
            if "Conv" in node.op_type:
                return len(value.type.tensor_type.shape.dim) >= 3
            if node.op_type not in ("Transpose", "Reshape", "Unsqueeze", "Shape", "Gather"):
                reachable_names.update(node.output)
    return False


def _describe_operator(node: onnx.NodeProto) -> Operator:
    operator_type, channel_axis = node.op_type.removeprefix("QLinear"), None
    if "Conv" in operator_type:
        channel_axis = 1
    elif "Softmax" in operator_type:
        channel_axis = get_attribute(node, "axis", None)
    permutation, changes_axes = get_attribute(node, "perm", None), not get_attribute(node, "keepdims", 1)
    return Operator(operator_type, node.input, node.output, channel_axis, permutation, changes_axes)


def _list_ones(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the scalar constants that equal 1."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    constants = [node for node in graph.node if node.op_type == "Constant"]
    tensors |= {node.output[0]: node.attribute[0].t for node in constants if node.attribute[0].HasField("t")}
    return {node.output[0] for node in constants if get_attribute(node, "value_float", 0) == 1} | {
        name
        for name, tensor in tensors.items()
        if math.prod(tensor.dims) == 1 and not tensor.external_data and numpy_helper.to_array(tensor) == 1
    }


def infer_conventions(path: Path) -> IoConventions:
    graph = onnx.load(path, load_external_data=False).graph
    operators = OperatorGraph([_describe_operator(node) for node in graph.node], _list_ones(graph))
    return IoConventions(
        {value.name: _is_channels_first(graph, value) for value in graph.input},
        operators.describe_outputs({value.name: value.name for value in graph.output}),
    )
