"""Applies `model.dynamic_axes` to an ONNX or TFLite file."""

from pathlib import Path

from trimkit.adapters.dynamic_axes import apply_dynamic_axes
from trimkit.core.errors import InputError, summarize_error
from trimkit.core.signature import Signature
from trimkit.formats.comparison import find_other_sizes, resize_inputs
from trimkit.formats.model_file import ModelFile
from trimkit.formats.registry import get_graph_format
from trimkit.formats.session import AxisNames


def free_axes(source: ModelFile, axes: AxisNames, path: Path) -> Signature:
    """Write `source` to `path` with dynamic input `axes`, and return the new file's signature."""
    inputs = apply_dynamic_axes(source.signature.inputs, axes)
    graph_format, signature = (
        get_graph_format(source.format),
        source.signature.model_copy(update={"inputs": inputs}),
    )
    content = graph_format.inline_external_data(source.path)
    all_output_axes = {
        spec.name: {axis: f"{spec.name}_axis_{axis}" for axis in range(1, len(spec.shape))}
        for spec in source.session.outputs
    }
    path.write_bytes(graph_format.declare_dynamic_axes(content, axes, all_output_axes))
    file = ModelFile(path, signature)
    _require_other_sizes(file, {name for names in axes.values() for name in names.values()})
    probed_axes = {spec.name: spec.dynamic_axes for spec in file.probe_outputs()}
    outputs = tuple(x.model_copy(update={"dynamic_axes": probed_axes[x.name]}) for x in signature.outputs)
    output_axes = {
        spec.name: {index + spec.is_batched: name for index, name in spec.dynamic_axes.items()}
        for spec in outputs
    }
    path.write_bytes(graph_format.declare_dynamic_axes(content, axes, output_axes))
    return signature.model_copy(update={"outputs": outputs})


def _require_other_sizes(file: ModelFile, names: set[str]) -> None:
    signature, inputs = file.signature, file.signature.create_example_inputs(1)
    other_sizes = find_other_sizes(signature, file.predict_outputs, inputs)
    for name in sorted(names.difference(*other_sizes)):
        size, cause = 2 * signature.dynamic_sizes[name], "the outputs lose their batch axis"
        try:
            file.predict_outputs(resize_inputs(signature, inputs, {name: size}))
        except Exception as error:  # The runtimes' exceptions share no other base class.
            cause = summarize_error(error)
        raise InputError(
            f"`model.dynamic_axes` cannot free the axis '{name}', because a weight or a constant shape in "
            f"the file fixes its size. At size {size}: {cause}"
        )
