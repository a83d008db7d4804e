"""Writes a model as a float TFLite or ONNX file."""

import math
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from trimkit.adapters.keras.export import rewrite_rules, shapes
from trimkit.adapters.keras.export.folding import fold_affine_ops, fold_constants
from trimkit.adapters.keras.export.frozen_graph import FrozenGraph
from trimkit.adapters.keras.loading.signature import extract_error_message
from trimkit.core.errors import StageError, TrimkitError
from trimkit.core.signature import InputArrays, Signature, TensorSpec

MAX_ONNX_UNROLL_STEPS = 128
"""Longer sequences are exported as loops, because conversion time is quadratic in the step count."""


class FreezableModel(Protocol):
    signature: Signature

    def predict_outputs(self, batch: InputArrays) -> list[np.ndarray]: ...

    def freeze(
        self, inputs: tuple[TensorSpec, ...], batch_size: int | None, max_unroll_steps: float
    ) -> FrozenGraph: ...


def export_float_file(model: FreezableModel, format_name: str, path: Path) -> Signature:
    """Return the signature of the written file."""
    try:
        content, signature = (_convert_to_onnx if format_name == "onnx" else _convert_to_tflite)(model)
    except TrimkitError, OSError:
        raise
    except Exception as error:
        raise StageError(f"conversion to {format_name} failed: {extract_error_message(error)}") from error
    path.write_bytes(content)
    return signature


def _convert_to_onnx(model: FreezableModel) -> tuple[bytes, Signature]:
    from trimkit.adapters.keras.export import onnx as to_onnx

    signature = model.signature.as_channels_last()
    graph = _prepare_graph(model, MAX_ONNX_UNROLL_STEPS, rewrite_rules.ONNX_RULES, signature, None)
    return to_onnx.convert_graph(graph, signature), signature


def _convert_to_tflite(model: FreezableModel) -> tuple[bytes, Signature]:
    from trimkit.adapters.keras.export import tflite as to_tflite

    def predict_outputs(batch: InputArrays) -> list[np.ndarray]:
        pairs = zip(model.signature.outputs, model.predict_outputs(batch), strict=True)
        return [spec.to_channels_last(output) for spec, output in pairs]

    build_graph = partial(_prepare_graph, model, math.inf, rewrite_rules.TFLITE_RULES)
    return to_tflite.convert_graph(build_graph, model.signature.as_channels_last(), predict_outputs)


def _prepare_graph(
    model: FreezableModel,
    max_unroll_steps: float,
    rules: dict[str, rewrite_rules.RewriteRule],
    signature: Signature,
    batch_size: int | None,
) -> FrozenGraph:
    graph = fold_constants(model.freeze(signature.inputs, batch_size, max_unroll_steps))
    graph = shapes.make_reshapes_static(shapes.restore_dilated_convolutions(graph, signature), signature)
    return fold_affine_ops(fold_constants(rewrite_rules.apply_rules(graph, rules)))
