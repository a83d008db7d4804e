"""Assembles a TFLite flatbuffer from new and copied parts."""

import contextlib
import copy
import hashlib
from collections.abc import Iterator, Sequence
from typing import override

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.schema_py_generated import QuantizationParametersT as Quantization

from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.formats.tflite.flatbuffer import AlignedBuffer, TfliteFlatbuffer, get_builtin_code
from trimkit.formats.weight_inventory import CompressedConstant


class _DeduplicatingBuilder(flatbuffers.Builder):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._vectors: dict[tuple[str, bytes], int] = {}

    def create_shared_vector(self, values: np.ndarray) -> int:
        if (key := (values.dtype.name, values.tobytes())) not in self._vectors:
            self._vectors[key] = self.CreateNumpyVector(values)
        return self._vectors[key]


class _SharedQuantization(Quantization):
    """Equal vectors are stored once: a channel's zero point takes 8 bytes, for the weights and the bias."""

    @override
    def Pack(self, builder: _DeduplicatingBuilder) -> int:
        scales, zero_points = map(builder.create_shared_vector, (self.scale, self.zeroPoint))
        schema.QuantizationParametersStart(builder)
        schema.QuantizationParametersAddScale(builder, scales)
        schema.QuantizationParametersAddZeroPoint(builder, zero_points)
        schema.QuantizationParametersAddQuantizedDimension(builder, self.quantizedDimension)
        return schema.QuantizationParametersEnd(builder)


def create_quantization(scales: np.ndarray | float, zero_point: int = 0, axis: int = 0) -> Quantization:
    scales = np.atleast_1d(np.asarray(scales, np.float32))
    zero_points = np.full(len(scales), zero_point, np.int64)
    return _SharedQuantization(scale=scales, zeroPoint=zero_points, quantizedDimension=axis)


def _to_signed_quantization(qparams: QuantizationParameters) -> Quantization:
    return create_quantization(qparams.scale, qparams.zero_point - 2 ** (qparams.bits - 1))


def serialize_model(model: schema.ModelT) -> bytes:
    """Return the flatbuffer, after emptying the buffers of `model` that nothing refers to."""
    tensors = (tensor for graph in model.subgraphs for tensor in graph.tensors)
    used_buffers = {item.buffer for item in (*tensors, *(model.metadata or []))}
    for unused in set(range(len(model.buffers))) - used_buffers:
        model.buffers[unused] = schema.BufferT()
    builder = _DeduplicatingBuilder(sum(len(b.data) for b in model.buffers if b.data is not None) + 65536)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


class TfliteBuilder:
    def __init__(self, source: TfliteFlatbuffer) -> None:
        self.source = source
        self.model = schema.ModelT(3, description=b"trimkit", buffers=[schema.BufferT()], operatorCodes=[])
        self.graph = schema.SubGraphT(name=b"main", tensors=[], operators=[])
        self._buffers: dict[bytes, int] = {}
        self._codes: dict[tuple[int, int, bytes | None], int] = {}
        self._constants: dict[tuple[object, ...], int] = {}
        self.model.subgraphs = [self.graph, *map(self._copy_subgraph, source.model.subgraphs[1:])]

    def _copy_subgraph(self, original: schema.SubGraphT) -> schema.SubGraphT:
        """Copy a loop or branch body, or the subgraph of another signature."""
        graph = copy.copy(original)
        graph.tensors = [self._copy_with_buffer(tensor) for tensor in original.tensors]
        graph.operators = [copy.copy(operator) for operator in original.operators]
        for operator in graph.operators:
            operator.opcodeIndex = self._copy_operator_code(operator)
        return graph

    def _copy_with_buffer[Item: (schema.TensorT, schema.MetadataT)](self, original: Item) -> Item:
        item, data = copy.copy(original), self.source.model.buffers[original.buffer].data
        item.buffer = 0 if data is None or not len(data) else self._add_buffer(bytes(data))
        return item

    def copy_metadata(self, entries: Sequence[schema.MetadataT]) -> None:
        self.model.description = self.source.model.description or self.model.description
        self.model.metadata = [self._copy_with_buffer(entry) for entry in entries] or None

    def copy_tensor(self, index: int) -> int:
        """Copy a tensor of the source's main subgraph with its data, whatever its type."""
        return self._add_tensor(self._copy_with_buffer(self.source.tensors[index]))

    @contextlib.contextmanager
    def prepend_to_subgraph(self, subgraph_index: int) -> Iterator[None]:
        """Add tensors and operators to another subgraph, before its existing operators."""
        main_graph, main_constants = self.graph, self._constants
        self.graph, self._constants = self.model.subgraphs[subgraph_index], {}
        existing_operators, self.graph.operators = self.graph.operators, []
        yield
        self.graph.operators += existing_operators
        self.graph, self._constants = main_graph, main_constants

    def dequantize(self, constant: CompressedConstant, output: int) -> int:
        """Store `constant`, and dequantize it into the tensor `output`. LiteRT does that only once."""
        scales = constant.scales
        qparams = None if scales is None else create_quantization(scales.ravel(), axis=constant.axis)
        source = self.add_constant(constant.values, qparams)
        return self.add_operator("DEQUANTIZE", 5 if qparams else 3, [source], output)

    def _add_buffer(self, data: bytes) -> int:
        key = hashlib.sha256(data).digest()
        if key not in self._buffers:
            self._buffers[key] = len(self.model.buffers)
            self.model.buffers.append(AlignedBuffer(data=np.frombuffer(data, np.uint8)))
        return self._buffers[key]

    def _add_operator_code(self, builtin: int, version: int, custom: bytes | None = None) -> int:
        if (key := (builtin, version, custom)) not in self._codes:
            code = schema.OperatorCodeT(min(builtin, 127), custom, version, builtin)
            self._codes[key] = len(self.model.operatorCodes)
            self.model.operatorCodes.append(code)
        return self._codes[key]

    def _copy_operator_code(self, operator: schema.OperatorT, min_version: int = 1) -> int:
        code = self.source.model.operatorCodes[operator.opcodeIndex]
        return self._add_operator_code(
            get_builtin_code(code), max(code.version, min_version), code.customCode
        )

    def _add_tensor(self, tensor: schema.TensorT) -> int:
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add_activation(
        self, template: schema.TensorT, name: str, qparams: QuantizationParameters | None = None
    ) -> int:
        """Add a tensor with the shape of `template`. It is int8 or int16 if it has `qparams`."""
        tensor = copy.copy(template)
        tensor.name, tensor.buffer = name.encode(), 0
        tensor.quantization = qparams and _to_signed_quantization(qparams)
        tensor.type = getattr(schema.TensorType, f"INT{qparams.bits}") if qparams else template.type
        return self._add_tensor(tensor)

    def add_quantized_constant(self, values: np.ndarray, qparams: QuantizationParameters) -> int:
        signed = np.asarray(qparams.quantize(values) ^ 2 ** (qparams.bits - 1)).view(f"int{qparams.bits}")
        return self.add_constant(signed, _to_signed_quantization(qparams))

    def add_constant(self, values: np.ndarray, qparams: Quantization | None = None) -> int:
        """Store an array once, however many operators use it."""
        buffer = self._add_buffer(values.tobytes())
        qparams_key = qparams and (qparams.scale.tobytes(), qparams.zeroPoint[0])
        if (key := (buffer, values.shape, values.dtype.name, qparams_key)) not in self._constants:
            dtype, name = getattr(schema.TensorType, values.dtype.name.upper()), b"k%d" % len(self._constants)
            tensor = schema.TensorT(list(values.shape), dtype, buffer, name, qparams, hasRank=True)
            self._constants[key] = self._add_tensor(tensor)
        return self._constants[key]

    def add_operator(
        self, operator_type: str, version: int, inputs: Sequence[int], output: int, options: object = None
    ) -> int:
        code = self._add_operator_code(getattr(schema.BuiltinOperator, operator_type), version)
        options_type = getattr(schema.BuiltinOptions, type(options).__name__[:-1]) if options else 0
        self.graph.operators.append(schema.OperatorT(code, list(inputs), [output], options_type, options))
        return output

    def copy_operator(
        self, original: schema.OperatorT, version: int, inputs: Sequence[int], outputs: Sequence[int]
    ) -> schema.OperatorT:
        operator = copy.copy(original)
        operator.opcodeIndex = self._copy_operator_code(original, version)
        operator.inputs, operator.outputs = list(inputs), list(outputs)
        operator.builtinOptions = copy.copy(original.builtinOptions)
        operator.debugMetadataIndex = -1
        if original.intermediates is not None:
            operator.intermediates = [self.copy_tensor(index) for index in original.intermediates]
        self.graph.operators.append(operator)
        return operator
