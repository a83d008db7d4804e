"""Implements `GraphFormat` for TFLite files."""

from pathlib import Path

from trimkit.core.signature import Signature
from trimkit.formats.session import AxisNames, match_input_order
from trimkit.formats.tflite.builder import serialize_model
from trimkit.formats.tflite.flatbuffer import TfliteFlatbuffer, get_shape
from trimkit.formats.tflite.graph import TfliteGraph
from trimkit.formats.tflite.metadata import append_associated_files
from trimkit.formats.tflite.session import resize_tensors
from trimkit.formats.tflite.sparse import encode_sparse_weights

__all__ = [
    "declare_dynamic_axes",
    "encode_sparse_weights",
    "inline_external_data",
    "normalize_graph",
    "open_graph",
]


def inline_external_data(path: Path) -> bytes:
    return path.read_bytes()


def declare_dynamic_axes(content: bytes, inputs: AxisNames, outputs: AxisNames) -> bytes:
    """TFLite has no axis names, and marks a dynamic axis as -1 in a tensor's shape signature."""
    file = TfliteFlatbuffer.from_bytes(content)
    for indices, axis_names in ((file.list_inputs(), inputs), (file.list_outputs(), outputs)):
        for name, axes in axis_names.items():
            tensor = file.tensors[indices[name]]
            sizes = get_shape(tensor) if tensor.shapeSignature is None else tensor.shapeSignature
            tensor.shapeSignature = [-1 if axis in axes else int(size) for axis, size in enumerate(sizes)]
    return append_associated_files(serialize_model(file.model), content)


def normalize_graph(path: Path, signature: Signature) -> None:
    """Store the example size of each free axis in place of 1. TFLite Micro runs the stored shapes."""
    if not any(spec.dynamic_axes or spec.fixed_axes for spec in signature.inputs):
        return
    file = TfliteFlatbuffer.from_bytes(content := path.read_bytes())
    arrays = signature.to_model_layout(signature.create_example_inputs(1))
    if resize_tensors(
        file, content, [arrays[index] for index in match_input_order(signature, [*file.list_inputs()])]
    ):
        path.write_bytes(append_associated_files(serialize_model(file.model), content))


def open_graph(path: Path, signature: Signature) -> TfliteGraph:
    return TfliteGraph(path.read_bytes(), signature)
