"""Implements `GraphFormat` for ONNX files.

The private functions work on protobuf messages: onnx-ir has no sparse initializers, and the opset converter
and the constant folder are external.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx_ir.passes import common

from trimkit.core.errors import InputError, summarize_error
from trimkit.core.signature import Signature
from trimkit.formats.onnx import passes
from trimkit.formats.onnx.graph import OnnxGraph
from trimkit.formats.onnx.operators import iterate_graphs
from trimkit.formats.onnx.rewrites.selection import SelectionPushdownPass
from trimkit.formats.onnx.session import Level, optimize_model
from trimkit.formats.session import AxisNames

OPSET = 21
"""The first opset with 4-bit integers."""


def inline_external_data(path: Path) -> bytes:
    return onnx.load(path).SerializeToString()


def declare_dynamic_axes(content: bytes, inputs: AxisNames, outputs: AxisNames) -> bytes:
    model = onnx.load_from_string(content)
    for values, axis_names in ((model.graph.input, inputs), (model.graph.output, outputs)):
        for value in values:
            for axis, name in axis_names.get(value.name, {}).items():
                if axis < len(dimensions := value.type.tensor_type.shape.dim):
                    dimensions[axis].dim_param = name
    for graph in iterate_graphs(model.graph):
        del graph.value_info[:]  # onnxruntime would fold these stale shapes into constants.
    return model.SerializeToString()


def normalize_graph(path: Path, signature: Signature) -> None:
    """Inline functions, upgrade the opset, and fold the constants of a float32 model."""
    model = passes.apply_passes(
        _densify_initializers(onnx.load(path)),
        common.InlinePass(),
        common.RemoveInitializersFromInputsPass(),
        common.LiftConstantsToInitializersPass(),
    )
    model.ir_version = max(model.ir_version, 10)
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx") and entry.version < OPSET:
            model = _upgrade_opset(model, entry.version)
    # onnxruntime would replace float16 operators that have no CPU kernel by casts and float32 operators.
    onnx.save(model if passes.has_other_float_weights(model) else _fold_constants(model), path)


def _densify_initializers(model: onnx.ModelProto) -> onnx.ModelProto:
    for sparse in model.graph.sparse_initializer:
        values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        dense = np.zeros(sparse.dims, values.dtype)
        dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = values
        model.graph.initializer.append(numpy_helper.from_array(dense, sparse.values.name))
    del model.graph.sparse_initializer[:]
    return model


def _upgrade_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        upgraded = onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise InputError(
            f"the ONNX model cannot be converted from opset {opset} to {OPSET}: {summarize_error(error)}. "
            f"Export it with opset {OPSET} or later."
        ) from error
    _restore_graph_metadata(model.graph, upgraded.graph)
    return upgraded


def _fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants and BatchNorm. At its basic level onnxruntime emits standard operators only."""
    folded = onnx.load_from_string(optimize_model(model.SerializeToString(), Level.ORT_ENABLE_BASIC))
    domains = {"", *(node.domain for graph in iterate_graphs(folded.graph) for node in graph.node)}
    opsets = [entry for entry in folded.opset_import if entry.domain in domains]
    del folded.opset_import[:], folded.graph.value_info[:]
    folded.opset_import.extend(opsets)
    _restore_graph_metadata(model.graph, folded.graph)
    return folded


def _restore_graph_metadata(source: onnx.GraphProto, target: onnx.GraphProto) -> None:
    """Copy the descriptions of the graph and of its inputs and outputs, which the rewriters discard."""
    values = {value.name: value for value in (*source.input, *source.output)}
    pairs = [(values[value.name], value) for value in (*target.input, *target.output)]
    for original, rewritten in ((source, target), *pairs):
        rewritten.doc_string = original.doc_string
        del rewritten.metadata_props[:]
        rewritten.metadata_props.extend(original.metadata_props)


def open_graph(path: Path, signature: Signature) -> OnnxGraph:
    model = onnx.load(path)
    if passes.has_other_float_weights(model):
        model = _fold_constants(passes.apply_passes(model, passes.Float32ConversionPass()))
    model = passes.apply_passes(
        model,
        common.LiftSubgraphInitializersToMainGraphPass(),
        passes.GemmAddendSplitPass(),
        passes.ConstantOutputPass(),
        SelectionPushdownPass(signature),
    )
    return OnnxGraph(model, signature)


def encode_sparse_weights(content: bytes) -> bytes:
    return content
