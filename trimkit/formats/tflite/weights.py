"""Finds the weights of a TFLite file that are outside its layers, including those in other subgraphs."""

from collections.abc import Iterator

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from trimkit.formats.tflite.flatbuffer import TfliteFlatbuffer, get_dtype_name
from trimkit.formats.weight_inventory import WeightInventory

_WEIGHT_INDICES = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "EMBEDDING_LOOKUP"), range(1, 2)),
    **dict.fromkeys(("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"), range(1, 2)),
    **dict.fromkeys(("GATHER", "GATHER_ND"), range(1)),
    **dict.fromkeys(("BATCH_MATMUL", "FULLY_CONNECTED"), range(2)),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "SVDF"), range(1, 3)),
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), range(1, 17)),
    "BIDIRECTIONAL_SEQUENCE_RNN": range(1, 7),
    "BIDIRECTIONAL_SEQUENCE_LSTM": range(1, 35),
}
"""The input indices that hold weights, by operator type. Biases in these ranges have rank 1."""
_BODY_FIELDS = [f"{name}SubgraphIndex" for name in ("then", "else", "cond", "body", "decomposition")]


def list_bodies(operator: schema.OperatorT) -> list[int]:
    """Return the indices of the subgraphs that a branch, loop or composite operator calls."""
    options = (operator.builtinOptions, operator.builtinOptions2)
    return [getattr(option, field) for option in options for field in _BODY_FIELDS if hasattr(option, field)]


def iterate_bodies(file: TfliteFlatbuffer, operator: schema.OperatorT) -> Iterator[int]:
    """Yield the indices of the subgraphs that `operator` calls, directly or through nested operators."""
    for subgraph_index in list_bodies(operator):
        yield subgraph_index
        for inner in file.model.subgraphs[subgraph_index].operators:
            yield from iterate_bodies(file, inner)


def get_lookup_operands(file: TfliteFlatbuffer, operator: schema.OperatorT) -> tuple[int, int] | None:
    """Return the tensor indices (table, row indices) if `operator` gathers rows of a constant matrix."""
    operator_type, options = file.get_operator_type(operator), operator.builtinOptions
    if operator_type == "EMBEDDING_LOOKUP":
        indices, table = operator.inputs
    elif operator_type == "GATHER" and not (options and (options.axis or options.batchDims)):
        table, indices = operator.inputs
    else:
        return None
    return (table, indices) if file.is_constant(table) and len(file.tensors[table].shape) >= 2 else None


def _is_weight_operand(file: TfliteFlatbuffer, operator: schema.OperatorT, input_index: int) -> bool:
    """An operand of IF or WHILE is a weight if a body uses the corresponding input as one."""
    operator_type = file.get_operator_type(operator)
    if operator_type not in ("IF", "WHILE"):
        return input_index in _WEIGHT_INDICES.get(operator_type, ())
    body_input_index = input_index - (operator_type == "IF")
    return body_input_index >= 0 and any(
        _is_weight_operand(file, inner, index)
        for body in (file.model.subgraphs[subgraph_index] for subgraph_index in list_bodies(operator))
        for inner in body.operators
        for index, tensor_index in enumerate(inner.inputs)
        if tensor_index == body.inputs[body_input_index]
    )


def _iterate_float_constants(
    file: TfliteFlatbuffer, operator: schema.OperatorT, subgraph_index: int
) -> Iterator[tuple[tuple[int, int], np.ndarray, str, bool]]:
    """Yield ((subgraph index, tensor index), values, operator type, is_weight), also for the bodies."""
    tensors = file.model.subgraphs[subgraph_index].tensors
    for input_index, index in enumerate(operator.inputs):
        is_float = index >= 0 and get_dtype_name(tensors[index]) in ("float16", "float32", "float64")
        if is_float and file.is_constant(index, subgraph_index):
            is_weight = _is_weight_operand(file, operator, input_index)
            values = file.get_constant(index, subgraph_index)
            yield (subgraph_index, index), values, file.get_operator_type(operator), is_weight
    for body_index in list_bodies(operator):
        for inner in file.model.subgraphs[body_index].operators:
            yield from _iterate_float_constants(file, inner, body_index)


def record_constants(
    file: TfliteFlatbuffer, operator: schema.OperatorT, node_name: str, inventory: WeightInventory
) -> None:
    for constant in _iterate_float_constants(file, operator, 0):
        inventory.add(node_name, *constant)


def record_other_signatures(file: TfliteFlatbuffer, inventory: WeightInventory) -> None:
    """List the weights of every signature except the main subgraph's: no data exists to verify them."""
    for signature in file.model.signatureDefs or []:
        name, subgraph_index = signature.signatureKey.decode(), signature.subgraphIndex
        reason = f"only the first signature is quantized, not '{name}'"
        for operator in file.model.subgraphs[subgraph_index].operators if subgraph_index else []:
            for key, values, _, is_weight in _iterate_float_constants(file, operator, subgraph_index):
                if is_weight and values.ndim >= 2:
                    inventory.add_unsupported(name, key, values.size, reason)
