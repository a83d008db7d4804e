"""Converts a frozen graph to TFLite's built-in operators."""

import itertools
import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.python.convert_phase import ConverterError
from tensorflow.lite.tools import flatbuffer_utils

from trimkit.adapters.dynamic_axes import fix_dynamic_axes
from trimkit.adapters.keras.backend import tf
from trimkit.adapters.keras.export.frozen_graph import FrozenGraph
from trimkit.adapters.keras.loading.inputs import make_inputs_static
from trimkit.core import progress
from trimkit.core.errors import StageError
from trimkit.core.signature import InputArrays, Signature
from trimkit.formats.comparison import (
    PredictOutputsFunction,
    Tolerance,
    find_other_sizes,
    is_close,
    resize_inputs,
)

RESIZING_TOLERANCE = Tolerance(peak_relative=1e-3, equal_nan=True)

_CONVERSION_ERRORS = (StageError, RuntimeError, ValueError, TypeError, tf.errors.OpError)


def convert_graph(
    build_graph: Callable[[Signature, int | None], FrozenGraph],
    signature: Signature,
    predict_outputs: PredictOutputsFunction,
) -> tuple[bytes, Signature]:
    """Return a flatbuffer and its signature, in which the axes and the batch are dynamic if that verifies.

    `predict_outputs` is the model's. The dynamic axes have priority over a dynamic batch size.
    """
    static_signature = signature.model_copy(update={"inputs": make_inputs_static(signature.inputs)})
    signatures = [signature, static_signature] if signature.dynamic_sizes else [signature]
    batch_sizes = (1,) if signature.requires_unit_batch else (None, 1)
    *attempts, last_attempt = itertools.product(signatures, batch_sizes)
    for candidate, batch_size in attempts:
        with suppress(*_CONVERSION_ERRORS):
            graph = build_graph(candidate, batch_size)
            content = _run_converter(graph, candidate)
            run_file = _open_runner(content, candidate)
            is_batch_valid = graph.has_fixed_batch or _supports_dynamic_batch(run_file, candidate)
            if is_batch_valid and _supports_dynamic_axes(run_file, candidate, predict_outputs):
                break
    else:
        candidate, batch_size = last_attempt
        content = _run_converter(build_graph(candidate, batch_size), candidate)
    if batch_size == 1 and not signature.requires_unit_batch:
        progress.add_note("This model converts to TFLite only with a batch size of 1.")
    if candidate is signature:
        return content, signature
    return content, fix_dynamic_axes(signature, "TFLite", "an operator requires static shapes")


def _run_converter(graph: FrozenGraph, signature: Signature) -> bytes:
    # With no object to track, the converter skips its slow round trip through a SavedModel.
    converter = tf.lite.TFLiteConverter([graph.to_function()])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    converter._experimental_disable_batchmatmul_unfold = True
    try:
        model = flatbuffer_utils.convert_bytearray_to_object(converter.convert())
    except ConverterError as error:
        raise StageError(_format_converter_error(str(error))) from error
    subgraph = model.subgraphs[0]

    def create_tensor_map(name: str, index: int) -> schema.TensorMapT:
        tensor_map = schema.TensorMapT()
        tensor_map.name, tensor_map.tensorIndex = name, int(index)
        return tensor_map

    signature_def = schema.SignatureDefT()
    signature_def.signatureKey = "serving_default"
    input_indices = {subgraph.tensors[index].name.decode(): index for index in subgraph.inputs}
    subgraph.inputs = [input_indices[name.removesuffix(":0")] for name in graph.inputs]
    input_names = [spec.name for spec in signature.inputs]
    signature_def.inputs = list(map(create_tensor_map, input_names, subgraph.inputs, strict=True))
    output_names = [spec.name for spec in signature.outputs]
    signature_def.outputs = list(map(create_tensor_map, output_names, subgraph.outputs, strict=True))
    for tensor_map in (*signature_def.outputs, *signature_def.inputs):  # An output may be an input tensor.
        subgraph.tensors[tensor_map.tensorIndex].name = tensor_map.name
    model.signatureDefs = [signature_def]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _format_converter_error(log: str) -> str:
    if unsupported := sorted(set(re.findall(r"'tf\.(\w+)' op", log))):
        names = ", ".join(unsupported)
        return f"TFLite has no built-in operator for {names}. Replace the layer, or try `onnx`."
    return f"the TFLite converter failed: {' '.join(log.split())[:400]}"


def _open_runner(content: bytes, signature: Signature) -> PredictOutputsFunction:
    runner = Interpreter(model_content=content).get_signature_runner()

    def run_file(batch: InputArrays) -> list[np.ndarray]:
        outputs = runner(**{spec.name: x for spec, x in zip(signature.inputs, batch, strict=True)})
        return [outputs[spec.name] for spec in signature.outputs]

    return run_file


def _supports_dynamic_batch(run_file: PredictOutputsFunction, signature: Signature) -> bool:
    """Compare batched and per-sample outputs in LiteRT: on some CPUs TensorFlow cannot run the graph."""
    inputs = signature.create_example_inputs(3)
    batched = run_file(inputs)
    per_sample = zip(*(run_file([x[[row]] for x in inputs]) for row in range(3)), strict=True)
    return all(
        _is_equivalent(np.concatenate(rows), actual)
        for spec, rows, actual in zip(signature.outputs, per_sample, batched, strict=True)
        # An axis that depends on the values may be padded to the longest sample.
        if spec.is_batched and len({row.shape for row in rows}) == 1
    )


def _supports_dynamic_axes(
    run_file: PredictOutputsFunction, signature: Signature, predict_outputs: PredictOutputsFunction
) -> bool:
    if not signature.dynamic_sizes:
        return True
    inputs = signature.create_example_inputs(1)
    for sizes in ({}, *find_other_sizes(signature, predict_outputs, inputs)):
        batch = resize_inputs(signature, inputs, sizes)
        for expected, actual in zip(predict_outputs(batch), run_file(batch), strict=True):
            # The model returns an output of shape (batch,) as (batch, 1).
            if not _is_equivalent(expected, actual[:, None] if actual.ndim == 1 < expected.ndim else actual):
                return False
    return True


def _is_equivalent(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.dtype.kind == "f":
        return is_close(expected, actual, RESIZING_TOLERANCE)
    # An index or a mask changes where two scores are nearly tied.
    return expected.shape == actual.shape and int(np.sum(expected != actual)) <= 0.01 * expected.size
