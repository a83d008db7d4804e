"""Converts a TFLite file's operators into the nodes and layers of a `ModelGraph`."""

import copy
import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from trimkit.algorithms.layer import LayerGeometry, LinearLayer
from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.core.errors import InputError
from trimkit.formats.names import reserve_unique_name
from trimkit.formats.tflite import weights
from trimkit.formats.tflite.flatbuffer import LINEAR_OPERATORS, TfliteFlatbuffer, get_dtype_name, get_shape
from trimkit.formats.tflite.kernels import SLOW_INT8_OPERATORS
from trimkit.formats.tflite.passes import fold_float16_constants
from trimkit.formats.weight_inventory import WeightInventory

_CLIPS = {
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_0_TO_1": (0.0, 1.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}
_FUSED_CLIPS = {
    code: _CLIPS[name] for name, code in vars(schema.ActivationFunctionType).items() if name in _CLIPS
}
_DATA_MOVEMENT_OPERATORS = {
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V"),
    *("UNPACK", "GATHER", "GATHER_ND", "TILE", "BROADCAST_TO", "REVERSE_V2", "PAD", "PADV2", "MIRROR_PAD"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "REDUCE_MAX"),
    *("REDUCE_MIN", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
}
SHARED_QPARAMS_OPERATORS = {
    *("CONCATENATION", "PACK", "MAXIMUM", "MINIMUM", "SELECT", "SELECT_V2", "FILL", "EMBEDDING_LOOKUP")
}
"""Operators whose integer kernel needs the same quantization parameters on every operand and the output."""
_COMPUTE_OPERATORS = {
    *("ADD", "SUB", "MUL", "MEAN", "SUM", "BATCH_MATMUL", "TRANSPOSE_CONV", "SQUARED_DIFFERENCE", "RSQRT"),
    *("LOGISTIC", "TANH", "SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", "HARD_SWISH", "LEAKY_RELU", "PRELU"),
    *("ELU", "GELU", "ABS", "EXP", "LOG", *SHARED_QPARAMS_OPERATORS, *_CLIPS),
}
_FIXED_QPARAMS = {
    "LOGISTIC": QuantizationParameters(1 / 256, 0),
    "SOFTMAX": QuantizationParameters(1 / 256, 0),
    "TANH": QuantizationParameters(1 / 128, 128),
    "L2_NORMALIZATION": QuantizationParameters(1 / 128, 128),
    "LOG_SOFTMAX": QuantizationParameters(16 / 256, 255),
}
_OPS = {
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), "reshape"),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "pool"),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), "conv"),
    **dict.fromkeys(_CLIPS, "relu"),
    "FULLY_CONNECTED": "dense",
    "BATCH_MATMUL": "matmul",
    "LOGISTIC": "sigmoid",
}
_OPAQUE_TYPES = (schema.TensorType.RESOURCE, schema.TensorType.VARIANT)


def to_tensor_name(index: int) -> str:
    """Name a tensor by its index: the names in the file are not unique, and can be kilobytes long."""
    return f"t{index}"


def to_tensor_index(name: str) -> int:
    return int(name[1:])


class TfliteReader:
    def __init__(self, content: bytes) -> None:
        self.file = file = TfliteFlatbuffer.from_bytes(content)
        fold_float16_constants(file)
        int8_indices = (i for i, tensor in enumerate(file.tensors) if get_dtype_name(tensor) == "int8")
        if any(map(file.is_constant, int8_indices)) or any(map(self._is_quantized_or_sparse, file.operators)):
            raise InputError("this TFLite file is already quantized or sparse: start from the float model")
        self.nodes: list[GraphNode] = []
        self.layers: dict[str, LinearLayer] = {}
        self.operators: dict[str, schema.OperatorT] = {}
        self.prerequisites: dict[str, list[schema.OperatorT]] = {}
        """By node name: the earlier operators that create or update the resources which the node may use."""
        self.inventory = WeightInventory()
        self._node_names: set[str] = set()
        resource_operators: list[schema.OperatorT] = []
        pending_count = 0
        constant_outputs = sorted(filter(file.is_constant, set(map(int, file.graph.outputs))))
        for operator in (*map(self._create_constant_producer, constant_outputs), *file.operators):
            if all(map(self._is_opaque, operator.outputs)):
                resource_operators.append(operator)
                pending_count += 1
            elif any(map(self._is_opaque, operator.inputs)) or weights.list_bodies(operator):
                self._add_node(operator, list(resource_operators))
                pending_count = 0
            else:
                self._add_node(operator, [])
        if pending_count:
            self._add_node(self._create_placeholder(), resource_operators)
        self.layers = self.inventory.tie_layers(self.layers)
        weights.record_other_signatures(file, self.inventory)

    def _is_quantized_or_sparse(self, operator: schema.OperatorT) -> bool:
        op_type = self.file.get_operator_type(operator)
        if op_type == "DEQUANTIZE":
            return self.file.tensors[operator.inputs[0]].type != schema.TensorType.FLOAT16
        return op_type in ("QUANTIZE", "DENSIFY")

    def _is_opaque(self, index: int) -> bool:
        return index >= 0 and self.file.tensors[index].type in _OPAQUE_TYPES

    def _create_placeholder(self) -> schema.OperatorT:
        """Return a RANK operator, which gives the node of the final state updates a tensor output."""
        output = self.file.add_tensor(schema.TensorT([], schema.TensorType.INT32, name=b"state_update"))
        code = self.file.add_operator_code(schema.BuiltinOperator.RANK)
        return schema.OperatorT(code, [int(self.file.graph.inputs[0])], [output])

    def _create_constant_producer(self, index: int) -> schema.OperatorT:
        """Return a RESHAPE that produces the constant graph output `index` from a copy of its tensor."""
        code, output = self.file.add_operator_code(schema.BuiltinOperator.RESHAPE), self.file.tensors[index]
        operator = schema.OperatorT(code, [self.file.add_tensor(copy.copy(output))], [index])
        output.buffer = 0
        operator.builtinOptionsType = schema.BuiltinOptions.ReshapeOptions
        operator.builtinOptions = schema.ReshapeOptionsT(newShape=list(get_shape(output)))
        self.file.producers[index] = operator
        return operator

    def _add_node(self, operator: schema.OperatorT, prerequisites: list[schema.OperatorT]) -> None:
        file, op_type = self.file, self.file.get_operator_type(operator)
        name = reserve_unique_name(file.get_layer_name(operator), self._node_names)
        self.operators[name], self.prerequisites[name] = operator, prerequisites
        if layer := self._read_layer(operator, op_type):
            self.layers[name] = layer
        else:
            for member in (*prerequisites, operator):
                weights.record_constants(file, member, name, self.inventory)
        self.nodes.append(self._create_node(name, operator, op_type))

    def is_float(self, index: int) -> bool:
        return index >= 0 and self.file.tensors[index].type == schema.TensorType.FLOAT32

    def _create_node(self, name: str, operator: schema.OperatorT, op_type: str) -> GraphNode:
        file = self.file
        operands = [index for member in (operator, *self.prerequisites[name]) for index in member.inputs]
        inputs = [i for i in operands if i >= 0 and not file.is_constant(i) and not self._is_opaque(i)]
        inputs = [index for index in inputs if index in file.producers or index in file.graph.inputs]
        inputs.sort(key=lambda index: not self.is_float(index))
        has_float_input = any(map(self.is_float, inputs))
        role, fixed_qparams = OperatorRole.FLOAT, _FIXED_QPARAMS.get(op_type)
        if name in self.layers:
            role = OperatorRole.LAYER
        elif self._has_integer_kernel(operator, op_type):
            is_data_movement = op_type in _DATA_MOVEMENT_OPERATORS and has_float_input
            role = OperatorRole.DATA_MOVEMENT if is_data_movement else OperatorRole.COMPUTE
            tables = [index for index in operator.inputs if self.is_float(index) and file.is_constant(index)]
            if tables and not has_float_input:  # Calibration may not visit every row of an embedding.
                table = file.get_constant(tables[0])
                fixed_qparams = QuantizationParameters.from_range(table.min(), table.max())
        has_resources = bool(self.prerequisites[name])
        op = f"{op_type.lower()}_with_resources" if has_resources else self._get_op(operator, op_type)
        activation = getattr(operator.builtinOptions, "fusedActivationFunction", None)
        return GraphNode(
            name,
            op,
            role,
            tuple(dict.fromkeys(map(to_tensor_name, inputs))),
            tuple(to_tensor_name(index) for index in operator.outputs if not self._is_opaque(index)),
            clip=_CLIPS.get(op_type) or _FUSED_CLIPS.get(activation),
            fixed_qparams=fixed_qparams,
            has_slow_integer_kernel=op_type in SLOW_INT8_OPERATORS,
            weight_count=self.inventory.count_weights(name),
        )

    def _has_integer_kernel(self, operator: schema.OperatorT, op_type: str) -> bool:
        kernel_and_bias = (index for index in operator.inputs[1::2] if index >= 0)
        if op_type == "TRANSPOSE_CONV" and not all(map(self.file.is_constant, kernel_and_bias)):
            return False
        return self.is_float(operator.outputs[0]) and op_type in _DATA_MOVEMENT_OPERATORS | _COMPUTE_OPERATORS

    def _get_op(self, operator: schema.OperatorT, op_type: str) -> str:
        file, inputs = self.file, operator.inputs
        if weights.get_lookup_operands(file, operator):
            return "embedding"
        if op_type == "PADV2" and not (file.is_constant(inputs[2]) and file.get_constant(inputs[2]) == 0):
            return "padding"
        if op_type not in ("PAD", "PADV2", "MEAN", "SUM"):
            return _OPS.get(op_type, op_type.lower())
        if not file.is_constant(inputs[1]):
            return f"dynamic_{op_type.lower()}"
        if "PAD" in op_type:
            return "pad_channels" if file.get_constant(inputs[1])[-1].any() else "pad"
        axes, rank = file.get_constant(inputs[1]).ravel(), len(file.tensors[inputs[0]].shape)
        return "reduce_channels" if rank - 1 in axes % rank else "mean"

    def _read_layer(self, operator: schema.OperatorT, op_type: str) -> LinearLayer | None:
        if op_type not in LINEAR_OPERATORS:
            return None
        file, options = self.file, operator.builtinOptions
        source, kernel, bias_index = (*operator.inputs, -1)[:3]
        if not (self.is_float(source) and self.is_float(kernel)):
            return None
        if file.is_constant(source) or not all(file.is_constant(i) for i in (kernel, bias_index) if i >= 0):
            return None
        weight, geometry = file.get_constant(kernel), LayerGeometry()
        if op_type != "FULLY_CONNECTED":
            weight = weight.transpose(3, 1, 2, 0) if op_type == "DEPTHWISE_CONV_2D" else weight
            _, *sizes, channels = get_shape(file.tensors[source])
            strides, groups = (options.strideH, options.strideW), channels // weight.shape[-1]
            dilations = (options.dilationHFactor, options.dilationWFactor)
            geometry = LayerGeometry(weight.shape[1:3], strides, dilations, ((0, 0), (0, 0)), groups)
            if options.padding == schema.Padding.SAME:
                geometry = geometry.with_same_padding(sizes)
        bias = file.get_constant(bias_index).ravel() if bias_index >= 0 else np.zeros(len(weight), np.float32)
        return LinearLayer(np.ascontiguousarray(weight), bias, geometry)
