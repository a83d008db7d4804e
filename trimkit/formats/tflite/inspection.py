"""Reads a TFLite file's layers from its flatbuffer."""

import math
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from trimkit.core.signature import InputArrays
from trimkit.formats.conventions import IoConventions, Operator, OperatorGraph
from trimkit.formats.model_info import ModelInfo, create_layer_info
from trimkit.formats.tflite import flatbuffer
from trimkit.formats.tflite.flatbuffer import LAYER_KINDS, TfliteFlatbuffer, get_dtype_name, get_shape
from trimkit.formats.tflite.session import resize_tensors

_CONVERSION_OPERATORS = ("QUANTIZE", "DEQUANTIZE", "DENSIFY")
_ONNX_OPERATOR_TYPES = {
    **{name: name.title() for name in ("SOFTMAX", "EXP", "LOG", "ADD", "SUB", "MUL", "DIV", "CAST")},
    **{name: name.title() for name in ("RESHAPE", "SQUEEZE", "TRANSPOSE", "TILE", "GATHER", "SHAPE")},
    **dict.fromkeys(_CONVERSION_OPERATORS, "Identity"),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK"), "Slice"),
    **dict.fromkeys(("CONCATENATION", "PACK"), "Concat"),
    **dict.fromkeys(("FULLY_CONNECTED", "BATCH_MATMUL"), "MatMul"),
    **dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), "NonMaxSuppression"),
    "EXPAND_DIMS": "Unsqueeze",
    "BROADCAST_TO": "Expand",
    "GATHER_ND": "GatherND",
    "LOGISTIC": "Sigmoid",
    "LOG_SOFTMAX": "LogSoftmax",
    "SUM": "ReduceSum",
    "WHERE": "NonZero",
    "UNIQUE": "Unique",
    "TOPK_V2": "TopK",
    "MEAN": "ReduceMean",
    "SCATTER_ND": "Scatter",
    "ONE_HOT": "OneHot",
    "TFLite_Detection_PostProcess": "NonMaxSuppression",
    **{name: "Conv" for name, kind in LAYER_KINDS.items() if "conv" in kind},
}


def _dequantize_weights(file: TfliteFlatbuffer, index: int) -> np.ndarray:
    while index in file.producers and file.get_operator_type(file.producers[index]) in _CONVERSION_OPERATORS:
        index = file.producers[index].inputs[0]
    tensor = file.tensors[index]
    if not file.is_constant(index) or get_dtype_name(tensor) == "int4":
        return np.empty(0, np.float32)
    values = file.get_constant(index).astype(np.float32)
    if tensor.sparsity:
        return np.pad(values, (0, math.prod(get_shape(tensor)) - values.size))
    if not (qparams := flatbuffer.get_quantization(tensor)):
        return values
    shape = [-1 if axis == qparams.quantizedDimension else 1 for axis in range(values.ndim)]
    zero_points = np.reshape(qparams.zeroPoint, shape).astype(np.float32)
    return (values - zero_points) * np.reshape(qparams.scale, shape)


def inspect_model(path: Path, sample: InputArrays) -> ModelInfo:
    file = TfliteFlatbuffer.from_bytes(content := path.read_bytes())
    resize_tensors(file, content, sample)
    batch_size = max(get_shape(file.tensors[file.graph.inputs[0]])[0], 1)
    layers, float_operators = [], set()
    for operator in (operator for operator in file.operators if operator.outputs):
        operator_type, output = file.get_operator_type(operator), file.tensors[operator.outputs[0]]
        if get_dtype_name(output) == "float32" and operator_type not in _CONVERSION_OPERATORS:
            float_operators.add(operator_type)
        if (kind := LAYER_KINDS.get(operator_type)) is None:
            continue
        kernel = file.tensors[operator.inputs[1]]
        input_shape = get_shape(file.tensors[operator.inputs[2 if kind == "conv_transpose" else 0]])
        if kind == "matmul":
            macs = math.prod(get_shape(output)) * input_shape[-2 if operator.builtinOptions.adjX else -1]
        else:
            positions = (input_shape if kind == "conv_transpose" else get_shape(output))[:-1]
            macs = math.prod(positions) * math.prod(get_shape(kernel))
        name, weights = file.get_layer_name(operator), _dequantize_weights(file, operator.inputs[1])
        # Integer weights with a float input select a dynamic-range kernel, which also multiplies integers.
        is_integer = "int" in get_dtype_name(kernel)
        layers.append((create_layer_info(name, kind, weights, macs // batch_size, is_integer), weights))
    return ModelInfo(layers, sorted(float_operators))


def _is_channels_first(file: TfliteFlatbuffer, index: int) -> bool:
    """TFLite convolutions are channels-last, so a channels-first input is transposed first."""
    return any(
        file.get_operator_type(operator) == "TRANSPOSE"
        and file.is_constant(operator.inputs[1])
        and list(file.get_constant(operator.inputs[1])) == [0, 2, 3, 1]
        for operator in file.operators
        if index in operator.inputs
    )


def _describe_operator(file: TfliteFlatbuffer, operator: schema.OperatorT) -> Operator:
    operator_type = file.get_custom_name(operator) or file.get_operator_type(operator)
    inputs = operator.inputs
    is_transpose = operator_type == "TRANSPOSE" and file.is_constant(inputs[1])
    inputs = inputs[::-1] if operator_type == "SPLIT" else inputs  # Its first operand is the axis.
    ranks = {len(get_shape(file.tensors[index])) for index in (*inputs[:1], *operator.outputs[:1])}
    return Operator(
        _ONNX_OPERATOR_TYPES.get(operator_type, operator_type),
        list(map(str, inputs)),
        list(map(str, operator.outputs)),
        channel_axis=-1 if "CONV" in operator_type or "SOFTMAX" in operator_type else None,
        permutation=file.get_constant(inputs[1]).tolist() if is_transpose else None,
        changes_axes=len(ranks) > 1,
    )


def infer_conventions(path: Path) -> IoConventions:
    file = TfliteFlatbuffer.from_bytes(path.read_bytes())
    scalars = (
        index
        for index, tensor in enumerate(file.tensors)
        if math.prod(get_shape(tensor)) == 1 and get_dtype_name(tensor) in ("float32", "float16")
    )
    ones = {str(index) for index in scalars if file.is_constant(index) and file.get_constant(index) == 1}
    operators = OperatorGraph([_describe_operator(file, operator) for operator in file.operators], ones)
    return IoConventions(
        {name: _is_channels_first(file, index) for name, index in file.list_inputs().items()},
        operators.describe_outputs({name: str(index) for name, index in file.list_outputs().items()}),
    )
