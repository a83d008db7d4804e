"""Access to the tensors, operators and buffers of a TFLite flatbuffer."""

from collections.abc import Iterable
from typing import Self, override

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from trimkit.formats.names import reserve_unique_name

_OPERATOR_TYPES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_DTYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
ALIGNMENT = 16
"""In bytes, of the buffers in a file and of the tensors in an arena."""
LINEAR_OPERATORS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
LAYER_KINDS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D"), "conv"),
    "TRANSPOSE_CONV": "conv_transpose",
    "FULLY_CONNECTED": "dense",
    "BATCH_MATMUL": "matmul",
}


class AlignedBuffer(schema.BufferT):
    """The schema requires 16-byte alignment, which its generated Python code omits."""

    @override
    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.data is not None:
            builder.Prep(ALIGNMENT, len(self.data))
        return super().Pack(builder)


class TfliteFlatbuffer:
    """A mutable model. `graph`, `tensors`, `operators` and `signature` are those of its main subgraph."""

    def __init__(self, model: schema.ModelT) -> None:
        self.model, self.graph = model, model.subgraphs[0]
        for graph in model.subgraphs:
            # The flatbuffer omits empty vectors and names.
            graph.tensors, graph.operators = graph.tensors or [], graph.operators or []
            for operator in graph.operators:
                operator.inputs = [] if operator.inputs is None else list(map(int, operator.inputs))
                operator.outputs = [] if operator.outputs is None else list(map(int, operator.outputs))
            for tensor in graph.tensors:
                tensor.name = tensor.name or b""
        self.tensors, self.operators = self.graph.tensors, self.graph.operators
        self.producers = {index: operator for operator in self.operators for index in operator.outputs}
        self.signature = next((entry for entry in model.signatureDefs or [] if not entry.subgraphIndex), None)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls(flatbuffer_utils.read_model_from_bytearray(bytearray(content)))

    def list_inputs(self) -> dict[str, int]:
        """Return the inputs' tensor indices by name, in the order of the session."""
        return self._name_tensors(self.signature and self.signature.inputs, self.graph.inputs)

    def list_outputs(self) -> dict[str, int]:
        return self._name_tensors(self.signature and self.signature.outputs, self.graph.outputs)

    def _name_tensors(self, entries: list[schema.TensorMapT] | None, indices: list[int]) -> dict[str, int]:
        if entries:
            return dict(sorted((decode_name(entry), entry.tensorIndex) for entry in entries))
        return name_uniquely((decode_name(self.tensors[index]), int(index)) for index in indices)

    def get_operator_type(self, operator: schema.OperatorT) -> str:
        code = get_builtin_code(self.model.operatorCodes[operator.opcodeIndex])
        return _OPERATOR_TYPES.get(code, f"operator {code}")

    def get_custom_name(self, operator: schema.OperatorT) -> str:
        """Return the name of a custom operator, or an empty string for a built-in one."""
        return (self.model.operatorCodes[operator.opcodeIndex].customCode or b"").decode(errors="replace")

    def get_data(self, index: int, subgraph_index: int = 0) -> np.ndarray | None:
        return self.model.buffers[self.model.subgraphs[subgraph_index].tensors[index].buffer].data

    def is_constant(self, index: int, subgraph_index: int = 0) -> bool:
        data = self.get_data(index, subgraph_index)
        return data is not None and len(data) > 0

    def get_constant(self, index: int, subgraph_index: int = 0) -> np.ndarray:
        """Return a tensor's stored values. For a sparse tensor, that is a vector of the nonzero values."""
        tensor = self.model.subgraphs[subgraph_index].tensors[index]
        values = np.frombuffer(self.model.buffers[tensor.buffer].data, get_dtype_name(tensor))
        return values if tensor.sparsity else values.reshape(get_shape(tensor))

    def add_buffer(self, values: np.ndarray) -> int:
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return len(self.model.buffers) - 1

    def add_tensor(self, tensor: schema.TensorT) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_operator_code(self, code: int) -> int:
        self.model.operatorCodes.append(schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=code))
        return len(self.model.operatorCodes) - 1

    def get_layer_name(self, operator: schema.OperatorT) -> str:
        """Return the name of the source layer. The converter joins fused layers' names with semicolons."""
        parts = decode_name(self.tensors[operator.outputs[0]]).split(";")
        if parts[0].startswith(("StatefulPartitionedCall", "PartitionedCall", "Identity", "serving_default")):
            names = (decode_name(self.tensors[i]) for i in operator.inputs if i >= 0 and self.is_constant(i))
            parts = next((name for name in names if "/" in name), parts[0]).split(";")
        suffixes = ("MatMul", "onvolution", "Conv2D", "depthwise")
        layer_names = [part for part in parts if part.rstrip("_0123456789").endswith(suffixes)]
        operator_type = self.get_operator_type(operator)
        return ((layer_names or parts) if operator_type in LAYER_KINDS else parts)[0] or operator_type.lower()


def name_uniquely[Value](items: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    """A file without a signature may give several inputs or outputs the same name."""
    used_names: set[str] = set()
    return {reserve_unique_name(name, used_names): value for name, value in items}


def get_builtin_code(code: schema.OperatorCodeT) -> int:
    return max(code.builtinCode, code.deprecatedBuiltinCode)


def decode_name(item: schema.TensorT | schema.TensorMapT) -> str:
    return (item.name or b"").decode(errors="replace")


def get_dtype_name(tensor: schema.TensorT) -> str:
    return _DTYPE_NAMES[tensor.type]


def get_shape(tensor: schema.TensorT) -> tuple[int, ...]:
    return () if tensor.shape is None else tuple(map(int, tensor.shape))


def get_quantization(tensor: schema.TensorT) -> schema.QuantizationParametersT | None:
    """Return None for an unquantized tensor, even if it has an empty quantization table."""
    qparams = tensor.quantization
    return qparams if qparams and qparams.scale is not None and len(qparams.scale) else None


# The following functions read the serialized model directly, which is much faster than unpacking it.


def has_variable_tensors(content: bytes) -> bool:
    """Return whether the main subgraph holds the state of a fused recurrent operator."""
    graph = schema.Model.GetRootAs(content).Subgraphs(0)
    return any(graph.Tensors(index).IsVariable() for index in range(graph.TensorsLength()))


def has_quantized_tensors(content: bytes) -> bool:
    graph, types = schema.Model.GetRootAs(content).Subgraphs(0), schema.TensorType
    return any(graph.Tensors(i).Type() in (types.INT8, types.INT16) for i in range(graph.TensorsLength()))


def has_aligned_buffers(content: bytes) -> bool:
    model, start = schema.Model.GetRootAs(content), np.frombuffer(content, np.uint8).ctypes.data
    buffers = filter(schema.Buffer.DataLength, map(model.Buffers, range(model.BuffersLength())))
    return all((buffer.DataAsNumpy().ctypes.data - start) % ALIGNMENT == 0 for buffer in buffers)


def has_resource_variables(content: bytes) -> bool:
    return has_operator(content, "ASSIGN_VARIABLE")


def has_loops(content: bytes) -> bool:
    return has_operator(content, "WHILE")


def has_operator(content: bytes, operator_type: str) -> bool:
    model = schema.Model.GetRootAs(content)
    codes = (model.OperatorCodes(index).BuiltinCode() for index in range(model.OperatorCodesLength()))
    return getattr(schema.BuiltinOperator, operator_type) in codes


def get_main_signature_key(content: bytes) -> str | None:
    model = schema.Model.GetRootAs(content)
    signatures = (model.SignatureDefs(index) for index in range(model.SignatureDefsLength()))
    return next((entry.SignatureKey().decode() for entry in signatures if entry.SubgraphIndex() == 0), None)
