"""ONNX files on onnxruntime."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import GraphOptimizationLevel as Level

from trimkit.core.errors import InputError, summarize_error
from trimkit.core.parallel import get_core_count
from trimkit.formats.session import FileTensorSpec, RuntimeSession

QUANTIZATION_KEY = "trimkit.io_quantization"
"""The metadata key for the qparams of integer inputs and outputs, which ONNX has no field for."""
TARGET_KEY = "trimkit.target"
"""The metadata key that marks a quantized file as `portable`."""
_DTYPES = {"float": "float32", "double": "float64"}
_PLACEHOLDER_NAMES = ("none", "unk", "unknown", "dynamic")


def create_inference_session(
    source: Path | bytes,
    threads: int | None = None,
    level: Level = Level.ORT_ENABLE_ALL,
    optimized_path: Path | None = None,
    is_transient: bool = False,
    fuses_int8: bool = False,
) -> onnxruntime.InferenceSession:
    """Load a model. With `is_transient`, the session frees its working memory after each run.

    `fuses_int8` selects integer kernels for signed activations, which is the default only on ARM.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or get_core_count()
    options.graph_optimization_level = level
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = not is_transient
    # Threads that spin after a run would starve the NumPy work between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if fuses_int8:
        options.add_session_config_entry("session.qdqisint8allowed", "1")
    if optimized_path:
        options.optimized_model_filepath = str(optimized_path)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def optimize_model(source: bytes, level: Level, fuses_int8: bool = False) -> bytes:
    """Return the model after onnxruntime's graph optimizations at `level`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "optimized.onnx")
        create_inference_session(source, 1, level, optimized_path=path, fuses_int8=fuses_int8)
        return path.read_bytes()


class OnnxSession(RuntimeSession):
    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session = session
        qparams = json.loads(session.get_modelmeta().custom_metadata_map.get(QUANTIZATION_KEY, "{}"))

        def create_spec(value: onnxruntime.NodeArg) -> FileTensorSpec:
            dtype = value.type.removeprefix("tensor(").removesuffix(")")
            shape = tuple(size if isinstance(size, int) and size > 0 else None for size in value.shape)
            quantization = tuple(qparams[value.name]) if qparams.get(value.name) else None
            # Exporters write the same placeholder, such as "?", for unrelated axes.
            names = {
                axis: name
                for axis, name in enumerate(value.shape)
                if isinstance(name, str) and name.isidentifier() and name.lower() not in _PLACEHOLDER_NAMES
            }
            return FileTensorSpec(value.name, shape, _DTYPES.get(dtype, dtype), quantization, names)

        self.inputs = [create_spec(value) for value in session.get_inputs()]
        # String, sequence and map outputs stay in the file, but are not scored.
        outputs = (create_spec(value) for value in session.get_outputs() if value.type.startswith("tensor("))
        self.outputs = [output for output in outputs if output.dtype != "string"]
        self._output_names = [output.name for output in self.outputs]

    def create_feeds(self, arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {spec.name: array for spec, array in zip(self.inputs, arrays, strict=True)}

    def invoke(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._session.run(self._output_names, self.create_feeds(arrays))


def open_session(source: Path | bytes, threads: int | None = None) -> RuntimeSession:
    try:
        session = OnnxSession(create_inference_session(source, threads))
    except Exception as error:
        if isinstance(source, bytes):
            raise
        cause = summarize_error(error)
        raise InputError(f"{source} is not a valid ONNX file (truncated?): {cause}") from error
    if not session.outputs:
        raise InputError(
            "the ONNX model has only string, sequence or map outputs. Export it with a numeric tensor "
            "output (in skl2onnx, with the option zipmap=False)."
        )
    return session
