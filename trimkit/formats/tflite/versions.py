"""Sets the operator versions of a finished file from its operands, as TensorFlow's `op_version.cc` does."""

from ai_edge_litert import schema_py_generated as schema

from trimkit.formats.tflite.flatbuffer import TfliteFlatbuffer, get_dtype_name, get_quantization
from trimkit.formats.tflite.kernels import INT8_VERSIONS, INT16_VERSIONS

_VERSIONS_BY_DTYPE = {"int8": INT8_VERSIONS, "int16": INT16_VERSIONS}
_DATA_OPERAND_INDICES = {"FILL": 1, "SELECT": 1, "SPLIT": 1, "TRANSPOSE_CONV": 2}
"""The operand whose dtype selects the kernel, where that is not the first."""
_RESCALING_MUL_VERSION = 3
"""For a MUL whose requantization multiplier is at least 1."""


def raise_operator_versions(file: TfliteFlatbuffer) -> bool:
    """Raise each operator code to the version that its operators need. Return whether any changed."""
    is_changed = False
    for graph in file.model.subgraphs:
        for operator in graph.operators:
            code = file.model.operatorCodes[operator.opcodeIndex]
            version = _get_min_version(file.get_operator_type(operator), operator, graph.tensors)
            if version > code.version:
                code.version, is_changed = version, True
    return is_changed


def _get_min_version(operator_type: str, operator: schema.OperatorT, tensors: list[schema.TensorT]) -> int:
    if not operator.inputs:
        return 1
    dtype = get_dtype_name(tensors[operator.inputs[_DATA_OPERAND_INDICES.get(operator_type, 0)]])
    if (operator_type, dtype) == ("MUL", "int8"):
        first, second, output = (get_quantization(tensors[i]) for i in (*operator.inputs, *operator.outputs))
        if first and second and output and first.scale[0] * second.scale[0] >= output.scale[0]:
            return _RESCALING_MUL_VERSION
    return _VERSIONS_BY_DTYPE.get(dtype, {}).get(operator_type, 1)
