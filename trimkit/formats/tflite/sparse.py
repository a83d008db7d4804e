"""Stores a pruned TFLite file's weights in CSR format, which LiteRT densifies once, at load time."""

import copy

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from trimkit.formats.tflite.builder import serialize_model
from trimkit.formats.tflite.flatbuffer import LINEAR_OPERATORS, TfliteFlatbuffer
from trimkit.formats.tflite.metadata import append_associated_files

_OVERHEAD_BYTES = 400
"""The size of the extra tensor, operator and index tables of one sparse weight."""


def encode_sparse_weights(content: bytes) -> bytes:
    """Encode only float weights: XNNPACK does not support sparse int8 weights."""
    file = TfliteFlatbuffer.from_bytes(content)
    kernels = {op.inputs[1] for op in file.operators if file.get_operator_type(op) in LINEAR_OPERATORS}
    densify_code = file.add_operator_code(schema.BuiltinOperator.DENSIFY)
    densify_operators = []
    for index in sorted(kernels):
        dense = file.tensors[index]
        if dense.type != schema.TensorType.FLOAT32 or dense.sparsity or not file.is_constant(index):
            continue
        weight = file.get_constant(index)
        rows = weight.reshape(-1, weight.shape[-1])
        segments = _to_smallest_dtype(np.concatenate([[0], np.cumsum(np.count_nonzero(rows, axis=1))]))
        columns, values = _to_smallest_dtype(np.nonzero(rows)[1]), rows[rows != 0]
        if values.size and segments.nbytes + columns.nbytes + values.nbytes + _OVERHEAD_BYTES < weight.nbytes:
            sparse = copy.copy(dense)
            sparse.name, sparse.buffer, dense.buffer = b"sparse%d" % index, file.add_buffer(values), 0
            sparse.sparsity = _create_csr_parameters(weight.shape, segments, columns)
            densify_operators.append(schema.OperatorT(densify_code, [file.add_tensor(sparse)], [index]))
    if not densify_operators:
        return content
    file.operators[:0] = densify_operators
    return min(content, append_associated_files(serialize_model(file.model), content), key=len)


def _to_smallest_dtype(indices: np.ndarray) -> np.ndarray:
    max_index = indices.max(initial=0)
    return indices.astype(np.uint8 if max_index < 2**8 else np.uint16 if max_index < 2**16 else np.int32)


def _create_index_vector(indices: np.ndarray) -> tuple[int, object]:
    type_name = f"{indices.dtype.name.capitalize()}Vector"
    return getattr(schema.SparseIndexVector, type_name), getattr(schema, f"{type_name}T")(values=indices)


def _create_csr_parameters(
    shape: tuple[int, ...], segments: np.ndarray, columns: np.ndarray
) -> schema.SparsityParametersT:
    csr_axis = schema.DimensionMetadataT(format=schema.DimensionType.SPARSE_CSR)
    csr_axis.arraySegmentsType, csr_axis.arraySegments = _create_index_vector(segments)
    csr_axis.arrayIndicesType, csr_axis.arrayIndices = _create_index_vector(columns)
    axes = [*(schema.DimensionMetadataT(denseSize=size) for size in shape[:-1]), csr_axis]
    return schema.SparsityParametersT(traversalOrder=list(range(len(shape))), blockMap=[], dimMetadata=axes)
