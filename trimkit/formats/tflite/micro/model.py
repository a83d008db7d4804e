"""Reads the properties of a TFLite file that firmware needs."""

import struct
from dataclasses import dataclass
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from trimkit.core.errors import StageError
from trimkit.core.manifest import MicroRequirements
from trimkit.formats.tflite import flatbuffer
from trimkit.formats.tflite.flatbuffer import TfliteFlatbuffer, decode_name, get_dtype_name, get_shape
from trimkit.formats.tflite.micro.arena import compute_peak_activation_bytes, estimate_arena_bytes

_FLOAT_DTYPES = ("float", "bfloat", "complex")


@dataclass(frozen=True)
class MicroTensorSpec:
    name: str
    shape: list[int]
    dtype: str
    scale: float
    zero_point: int


class MicroModel:
    def __init__(self, path: Path) -> None:
        self.content = path.read_bytes()
        if self.content[4:8] != b"TFL3":
            raise StageError(f"{path.name} is not a TFLite file")
        try:
            self.file = file = TfliteFlatbuffer.from_bytes(self.content)
        except (struct.error, ValueError, TypeError, IndexError) as error:
            raise StageError(f"{path.name} is a corrupt TFLite file") from error
        operators = (operator for graph in file.model.subgraphs for operator in graph.operators)
        self.operators = sorted({file.get_custom_name(op) or file.get_operator_type(op) for op in operators})
        self.inputs = _create_tensor_specs(file, file.graph.inputs, file.list_inputs())
        """In the order of the interpreter's `input(i)`."""
        self.outputs = _create_tensor_specs(file, file.graph.outputs, file.list_outputs())

    def find_float_tensor(self) -> str | None:
        tensors = (tensor for graph in self.file.model.subgraphs for tensor in graph.tensors)
        return next((decode_name(x) for x in tensors if get_dtype_name(x).startswith(_FLOAT_DTYPES)), None)

    def estimate_requirements(self) -> MicroRequirements:
        """Return the requirements that static analysis gives."""
        return MicroRequirements(
            peak_activation_bytes=compute_peak_activation_bytes(self.file),
            operators=self.operators,
            arena_bytes=estimate_arena_bytes(self.file),
            is_arena_measured=False,
        )


def _create_tensor_specs(
    file: TfliteFlatbuffer, indices: list[int], indices_by_name: dict[str, int]
) -> list[MicroTensorSpec]:
    names = {index: name for name, index in indices_by_name.items()}
    return [_create_tensor_spec(file.tensors[index], names.get(index)) for index in indices]


def _create_tensor_spec(tensor: schema.TensorT, name: str | None) -> MicroTensorSpec:
    qparams, shape = flatbuffer.get_quantization(tensor), list(get_shape(tensor))
    scale, zero_point = (float(qparams.scale[0]), int(qparams.zeroPoint[0])) if qparams else (1.0, 0)
    return MicroTensorSpec(name or decode_name(tensor), shape, get_dtype_name(tensor), scale, zero_point)
