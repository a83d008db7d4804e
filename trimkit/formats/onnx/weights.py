"""Finds the weights of an ONNX operator, including those in its bodies."""

from collections.abc import Mapping

import numpy as np
import onnx

from trimkit.formats.onnx.operators import get_operator_type, iterate_operands
from trimkit.formats.weight_inventory import MIN_WEIGHT_COUNT, WeightInventory

_WEIGHT_INDICES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "DeformConv"), range(1, 2)),
    **dict.fromkeys(("Gather", "GatherND"), range(1)),
    **dict.fromkeys(("Gemm", "MatMul"), range(2)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), range(1, 3)),
    "Einsum": range(2**31),
}
"""The input indices that hold weights, by operator type."""


def get_module_name(operator: onnx.NodeProto, constants: Mapping[str, np.ndarray]) -> str | None:
    """Return the name of the PyTorch module whose weight `operator` uses, if the initializer has it."""
    indices = _WEIGHT_INDICES.get(get_operator_type(operator), ())
    names = (name for index, name in enumerate(operator.input) if index in indices and name in constants)
    return next((name.removesuffix(".weight") for name in names if name.endswith(".weight")), None)


def record_constants(
    constants: Mapping[str, np.ndarray], operator: onnx.NodeProto, node_name: str, inventory: WeightInventory
) -> None:
    for consumer, index in iterate_operands(operator):
        name, operator_type = consumer.input[index], get_operator_type(consumer)
        is_weight = index in _WEIGHT_INDICES.get(operator_type, ())
        is_bias = operator_type in _WEIGHT_INDICES and not is_weight
        if name in constants and not is_bias:
            inventory.add(node_name, name, constants[name], operator_type, is_weight)
    for attribute in operator.attribute:
        if len(attribute.floats) >= MIN_WEIGHT_COUNT:
            reason = f"attribute {attribute.name} of {get_operator_type(operator)} must be float"
            inventory.add_unsupported(node_name, (node_name, attribute.name), len(attribute.floats), reason)
