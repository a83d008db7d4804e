"""TFLite files on LiteRT."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from trimkit.core.errors import InputError, summarize_error
from trimkit.core.parallel import get_core_count
from trimkit.formats.session import FileTensorSpec, RuntimeSession
from trimkit.formats.tflite import flatbuffer

_STDERR_LOCK = threading.Lock()


@contextlib.contextmanager
def _suppress_stderr() -> Iterator[None]:
    """LiteRT logs its XNNPACK banner directly to file descriptor 2, and has no option to disable it."""
    sys.stderr.flush()
    stderr_copy = os.dup(2)
    with Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr_copy, 2)
        os.close(stderr_copy)


class ResizingInterpreter:
    """An interpreter that is resized only when the inputs' shapes change."""

    def __init__(self, content: bytes, threads: int | None = None, uses_delegate: bool = True) -> None:
        self._content, self._threads = content, threads or get_core_count()
        self._resolver = (
            OpResolverType.AUTO if uses_delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        )
        self._create_interpreter()
        self._has_resource_variables = flatbuffer.has_resource_variables(content)

    def _create_interpreter(self) -> None:
        self.interpreter = Interpreter(
            model_content=self._content,
            num_threads=self._threads,
            experimental_op_resolver_type=self._resolver,
        )
        self._shapes: list[tuple[int, ...]] | None = None

    def reset_state(self) -> None:
        """Restore the initial recurrent state. LiteRT resets resource variables only in a new interpreter."""
        if self._shapes is None:
            return
        if self._has_resource_variables:
            self._create_interpreter()
        else:
            self.interpreter.reset_all_variables()

    def invoke(self, inputs: list[int], arrays: Sequence[np.ndarray], outputs: list[int]) -> list[np.ndarray]:
        """Run `arrays`. `inputs` and `outputs` are tensor indices."""
        interpreter = self.interpreter
        if (shapes := [array.shape for array in arrays]) != self._shapes:
            for index, shape in zip(inputs, shapes, strict=True):
                interpreter.resize_tensor_input(index, shape)
            with _STDERR_LOCK, _suppress_stderr():
                try:
                    interpreter.allocate_tensors()
                except RuntimeError:
                    self._create_interpreter()  # LiteRT does not recover from shapes that it rejects.
                    raise
            self._shapes = shapes
        for index, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]


class TfliteSession(RuntimeSession):
    def __init__(self, content: bytes, threads: int | None, uses_delegate: bool = True) -> None:
        self._interpreter = ResizingInterpreter(content, threads, uses_delegate)
        interpreter = self._interpreter.interpreter
        if signature_key := flatbuffer.get_main_signature_key(content):
            # The converter reorders tensors; only the signature keeps the model's own names.
            runner = interpreter.get_signature_runner(signature_key)
            inputs, outputs = runner.get_input_details(), runner.get_output_details()
        else:
            inputs, outputs = (
                flatbuffer.name_uniquely((details["name"], details) for details in tensors)
                for tensors in (interpreter.get_input_details(), interpreter.get_output_details())
            )
        self.inputs = [_create_tensor_spec(name, details) for name, details in inputs.items()]
        if flatbuffer.has_variable_tensors(content):
            # The state tensors are not resized with the inputs, so they fix the batch size.
            self.inputs = [
                replace(spec, shape=(int(details["shape"][0]), *spec.shape[1:]))
                for spec, details in zip(self.inputs, inputs.values(), strict=True)
            ]
        self._input_indices = [details["index"] for details in inputs.values()]
        self.outputs = [_create_tensor_spec(name, details) for name, details in outputs.items()]
        self._output_indices = [details["index"] for details in outputs.values()]

    def reset_state(self) -> None:
        self._interpreter.reset_state()

    def invoke(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._interpreter.invoke(self._input_indices, arrays, self._output_indices)

    def trace_shapes(self, sample: Sequence[np.ndarray]) -> dict[int, tuple[int, ...]]:
        """Return each tensor's shape by index. A delegate would not update its internal tensors."""
        self.invoke(self.encode_sample(sample))
        tensors = self._interpreter.interpreter.get_tensor_details()
        return {details["index"]: tuple(details["shape"].tolist()) for details in tensors}


def _create_tensor_spec(name: str, details: dict[str, Any]) -> FileTensorSpec:
    shape = tuple(int(size) if size > 0 else None for size in details["shape_signature"])
    scale, zero_point = details["quantization"]
    quantization = (scale, zero_point) if scale else None
    return FileTensorSpec(name, shape, np.dtype(details["dtype"]).name, quantization)


def resize_tensors(file: flatbuffer.TfliteFlatbuffer, content: bytes, sample: Sequence[np.ndarray]) -> bool:
    """Set the shapes in `file`, which was read from `content`, to those for `sample`, if they differ."""
    shapes = (flatbuffer.get_shape(file.tensors[index]) for index in file.list_inputs().values())
    if all(array.shape[1:] == shape[1:] for array, shape in zip(sample, shapes, strict=True)):
        return False
    for index, shape in TfliteSession(content, 1, uses_delegate=False).trace_shapes(sample).items():
        if index < len(file.tensors) and not file.is_constant(index):  # Kernels append scratch tensors.
            file.tensors[index].shape = list(shape)
    return True


def open_session(source: Path | bytes, threads: int | None = None) -> RuntimeSession:
    if isinstance(source, bytes):
        return TfliteSession(source, threads)
    try:
        return TfliteSession(source.read_bytes(), threads)
    except (ValueError, RuntimeError) as error:
        cause = summarize_error(error)
        raise InputError(f"{source} is not a valid TFLite file (truncated?): {cause}") from error
