"""Static checks that TFLite Micro has a kernel for every operator. They do not need its interpreter."""

from collections.abc import Collection, Iterator

from ai_edge_litert import schema_py_generated as schema

from trimkit.core.errors import StageError
from trimkit.formats.tflite.flatbuffer import LAYER_KINDS, TfliteFlatbuffer, get_dtype_name, get_quantization
from trimkit.formats.tflite.micro.operators import FLOAT_ONLY_OPERATORS, RESOLVER_METHODS

_STATIC_OPERAND_INDICES = {"FILL": 0, "BROADCAST_TO": 1, "EXPAND_DIMS": 1, "PAD": 1, "PADV2": 1, "SPLIT": 0}
"""The operand that determines the output's shape, which must be constant."""


def validate_kernels(file: TfliteFlatbuffer, accelerated_operators: Collection[str] = ()) -> None:
    """Raise StageError for each operator that cannot run, unless it is in `accelerated_operators`."""
    if problems := sorted(set(_list_problems(file, accelerated_operators))):
        raise StageError(f"TFLite Micro has no {', and no '.join(problems)}")


def _list_problems(file: TfliteFlatbuffer, accelerated_operators: Collection[str]) -> Iterator[str]:
    for subgraph_index, graph in enumerate(file.model.subgraphs):
        for operator in graph.operators:
            name = file.get_custom_name(operator) or file.get_operator_type(operator)
            if name in accelerated_operators:
                continue
            if name not in RESOLVER_METHODS:
                yield f"kernel for {name} (replace the layer)"
            elif problem := _find_dtype_problem(name, operator, graph.tensors):
                yield problem
            elif (index := _STATIC_OPERAND_INDICES.get(name)) is not None and not file.is_constant(
                operator.inputs[index], subgraph_index
            ):
                yield f"kernel for {name} with a computed shape"


def _find_dtype_problem(name: str, operator: schema.OperatorT, tensors: list[schema.TensorT]) -> str | None:
    inputs = [tensors[index] for index in operator.inputs if index >= 0]
    dtypes = list(map(get_dtype_name, inputs))
    if name in FLOAT_ONLY_OPERATORS and dtypes[0] != "float32":
        return f"integer kernel for {name} (replace the layer)"
    if name == "SELECT_V2" and dtypes[1] in ("int32", "int64", "bool"):
        return f"kernel for SELECT_V2 on {dtypes[1]}"
    if name in ("TRANSPOSE", "UNPACK") and dtypes[0] == "bool":
        return f"kernel for {name} on a mask (remove `mask_zero` or `Masking`)"
    if name in ("GATHER", "GATHER_ND") and dtypes[1] != "int32":
        return f"kernel for {name} with {dtypes[1]} indices"
    is_hybrid = name in LAYER_KINDS and "float32" in dtypes and "int8" in dtypes
    is_compressed = name == "DEQUANTIZE" and (dtypes[0] == "float16" or _is_per_channel(inputs[0]))
    if is_hybrid or is_compressed:
        return "kernel for a float layer with compressed weights (quantize with `full_integer: true`)"
    return None


def _is_per_channel(tensor: schema.TensorT) -> bool:
    qparams = get_quantization(tensor)
    return qparams is not None and len(qparams.scale) > 1
