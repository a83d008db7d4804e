"""Generates Python snippets that run an artifact on its runtime, without trimkit."""

from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from trimkit.core.manifest import Manifest, ManifestTensor


def generate_snippet(path: str, manifest: Manifest) -> str | None:
    """Return code that assigns the output for one sample to `y`, or several outputs to `y0`, `y1` and so on.

    Tensor names and paths appear only in string literals.
    """
    if not (generate_code := CODE_GENERATORS.get(PurePosixPath(path).suffix.lower())):
        return None
    names = _list_variable_names("x", manifest.inputs)
    imports, inference_lines = generate_code(path, manifest, names)
    lines = ["import numpy as np", *imports, ""]
    for name, spec in zip(names, manifest.inputs, strict=True):
        lines += _generate_input_code(name, spec)
    lines += inference_lines
    for name, output in zip(_list_variable_names("y", manifest.outputs), manifest.outputs, strict=True):
        if qparams := output.quantization:
            offset = _format_addend(-qparams.zero_point)
            lines.append(f"{name} = ({name}.astype('float32') {offset}) * {qparams.scale!r}")
        arguments = name if len(manifest.outputs) == 1 else f"{output.name!r}, {name}"
        lines.append(f"print({arguments})  # {OUTPUT_DESCRIPTIONS[output.kind]}")
    return "\n".join(lines)


def _list_variable_names(prefix: str, tensors: Sequence[ManifestTensor]) -> list[str]:
    return [prefix] if len(tensors) == 1 else [f"{prefix}{index}" for index in range(len(tensors))]


def _assign_outputs(manifest: Manifest, list_expression: str) -> str:
    names = _list_variable_names("y", manifest.outputs)
    return f"{', '.join(names)} = {list_expression}" + "[0]" * (len(names) == 1)


def _format_addend(number: int) -> str:
    return f"{'-' if number < 0 else '+'} {abs(number)}"


def _generate_input_code(name: str, spec: ManifestTensor) -> list[str]:
    shape = tuple(size or 1 for size in spec.shape)
    qparams = spec.quantization
    layout = f", channels {'first' if spec.layout == 'channels_first' else 'last'}" * (len(shape) > 3)
    dtype = "float32" if qparams else spec.dtype
    axes = f", any size on axis {' and '.join(map(str, spec.dynamic_axes))}" * bool(spec.dynamic_axes)
    lines = [f"{name} = np.zeros({shape}, {dtype!r})  # your preprocessed input{layout}{axes}"]
    if qparams:
        limits = np.iinfo(spec.dtype)
        quantized = f"np.rint({name} / {qparams.scale!r}) {_format_addend(qparams.zero_point)}"
        lines.append(f"{name} = np.clip({quantized}, {limits.min}, {limits.max}).astype({spec.dtype!r})")
    return lines


def _format_feed_dict(manifest: Manifest, names: list[str]) -> str:
    pairs = (f"{spec.name!r}: {name}" for spec, name in zip(manifest.inputs, names, strict=True))
    return "{" + ", ".join(pairs) + "}"


def _generate_onnx_code(path: str, manifest: Manifest, names: list[str]) -> tuple[list[str], list[str]]:
    feed, output_names = _format_feed_dict(manifest, names), [output.name for output in manifest.outputs]
    return ["import onnxruntime"], [
        f"session = onnxruntime.InferenceSession({path!r})",
        _assign_outputs(manifest, f"session.run({output_names!r}, {feed})"),
    ]


def _generate_tflite_lookup(role: str) -> list[str]:
    """Return code that maps the names of the tensors of `role`, `input` or `output`, to their details."""
    return [
        f"{role}s = {{detail['name']: detail for detail in interpreter.get_{role}_details()}}",
        f"if interpreter.get_signature_list():  # the file's order of {role}s is arbitrary: bind by name",
        f"    {role}s = interpreter.get_signature_runner().get_{role}_details()",
    ]


def _generate_tflite_code(path: str, manifest: Manifest, names: list[str]) -> tuple[list[str], list[str]]:
    def list_index_expressions(role: str, tensors: Sequence[ManifestTensor]) -> list[str]:
        if len(tensors) == 1:
            return [f"interpreter.get_{role}_details()[0]['index']"]
        lines.extend(_generate_tflite_lookup(role))
        return [f"{role}s[{tensor.name!r}]['index']" for tensor in tensors]

    lines = [f"interpreter = Interpreter({path!r})"]
    input_indices = list_index_expressions("input", manifest.inputs)
    output_indices = list_index_expressions("output", manifest.outputs)
    inputs = list(zip(input_indices, names, strict=True))
    if any(spec.dynamic_axes for spec in manifest.inputs):
        lines += [f"interpreter.resize_tensor_input({index}, {name}.shape)" for index, name in inputs]
    lines.append("interpreter.allocate_tensors()")
    lines += [f"interpreter.set_tensor({index}, {name})" for index, name in inputs]
    lines.append("interpreter.invoke()")
    outputs = zip(output_indices, _list_variable_names("y", manifest.outputs), strict=True)
    lines += [f"{name} = interpreter.get_tensor({index})" for index, name in outputs]
    return ["from ai_edge_litert.interpreter import Interpreter"], lines


def _generate_keras_code(path: str, manifest: Manifest, names: list[str]) -> tuple[list[str], list[str]]:
    batch = names[0] if len(names) == 1 else f"[{', '.join(names)}]"
    return ["import keras"], [
        f"model = keras.saving.load_model({path!r}, compile=False)",
        f"tensors = keras.tree.flatten(model({batch}, training=False))",
        _assign_outputs(manifest, "[np.asarray(tensor) for tensor in tensors]"),
    ]


def _generate_pt2_code(path: str, manifest: Manifest, names: list[str]) -> tuple[list[str], list[str]]:
    imports = ["import torch", "from torch.utils._pytree import tree_leaves"]
    if manifest.precision != "float32":
        imports.append("import torch.ao.quantization.fx._decomposed  # registers the quantized operators")
    batch = ", ".join(f"torch.from_numpy({name})" for name in names)
    return imports, [
        f"model = torch.export.load({path!r}).module()",
        f"tensors = filter(torch.is_tensor, tree_leaves(model({batch})))",
        _assign_outputs(manifest, "[tensor.detach().numpy() for tensor in tensors]"),
    ]


CODE_GENERATORS = {
    ".onnx": _generate_onnx_code,
    ".tflite": _generate_tflite_code,
    ".keras": _generate_keras_code,
    ".pt2": _generate_pt2_code,
}
OUTPUT_DESCRIPTIONS = {"logits": "logits", "probabilities": "probabilities", "values": "the model's output"}
