"""Writes a TFLite file and its preprocessing constants as source code that is valid C and C++."""

import json
import math
import re
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from trimkit.core.errors import StageError
from trimkit.core.manifest import Manifest
from trimkit.core.preprocessing_spec import PreprocessingSpec, TableSchema, parse_step
from trimkit.formats.tflite.flatbuffer import ALIGNMENT
from trimkit.formats.tflite.micro.model import MicroModel, MicroTensorSpec
from trimkit.formats.tflite.micro.operators import RESOLVER_METHODS

BYTES_PER_LINE = 16


def write_c_array(
    tflite_path: Path,
    manifest: Manifest,
    output_directory: Path,
    stem: str,
    compiled_path: Path | None = None,
) -> None:
    """Write `<stem>.h` and `<stem>.c`. The array holds Vela's output at `compiled_path`, if that is given.

    `manifest.micro` has the requirements of the file in the array.
    """
    model = MicroModel(tflite_path)
    _validate_io(model, f"{stem}.tflite")
    assert manifest.micro
    preprocessing = manifest.preprocessing or PreprocessingSpec()
    steps = {name: spec.steps for name, spec in preprocessing.inputs.items()}
    if len(steps) == 1 == len(model.inputs):
        steps = {model.inputs[0].name: next(iter(steps.values()))}
    inputs = _describe_tensors(model.inputs, "input")
    manifest_inputs = {spec.name: spec for spec in manifest.inputs}
    for description in inputs:
        tensor = description["tensor"]
        description |= _fold_preprocessing(steps.get(tensor.name, [])) | {"channel_stride": 1}
        if manifest_inputs.get(tensor.name, manifest.inputs[0]).is_channels_first:
            description |= _to_channels_first(description["mean"], description["std"], tensor.shape)
    outputs, manifest_outputs = (
        _describe_tensors(model.outputs, "output"),
        {x.name: x for x in manifest.outputs},
    )
    for description in outputs:
        output = manifest_outputs.get(description["tensor"].name, manifest.output)
        label_names = output.label_names if len(outputs) > 1 else None
        description |= {"kind": output.kind, "task": output.task, "label_names": label_names}
    name = _to_c_identifier(stem)
    context = {
        "name": name,
        "NAME": name.upper(),
        "content": compiled_path.read_bytes() if compiled_path else model.content,
        "micro": manifest.micro,
        "alignment": ALIGNMENT,
        "methods": [RESOLVER_METHODS[operator] for operator in manifest.micro.operators],
        "inputs": inputs,
        "outputs": outputs,
        "output_kind": manifest.output.kind,
        "classes": manifest.classes or [],
        "features": _list_features(preprocessing.table) if preprocessing.table else [],
    }
    environment = Environment(
        loader=PackageLoader("trimkit.formats.tflite.micro"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        c_string=_to_c_string, c_float=_to_c_float, c_initializers=_to_c_initializers, c_bytes=_to_c_bytes
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    for suffix in ("h", "c"):
        source = environment.get_template(f"model.{suffix}.jinja").render(context)
        (output_directory / f"{stem}.{suffix}").write_text(source, encoding="ascii")


def _validate_io(model: MicroModel, file_name: str) -> None:
    if (tensor_name := model.find_float_tensor()) is not None:
        raise StageError(
            f"`c_array` needs a full-integer file, but {file_name} has the float tensor '{tensor_name}'. "
            "Quantize with `full_integer: true`, and export with `io: integer`."
        )
    if shapes := [spec.shape for spec in model.inputs if spec.shape[:1] != [1]]:
        raise StageError(f"`c_array` needs a batch of 1, but {file_name} has the input shape {shapes[0]}")


def _describe_tensors(tensors: list[MicroTensorSpec], prefix: str) -> list[dict[str, Any]]:
    return [
        {
            "tensor": tensor,
            "label": f"{prefix}{index}" if len(tensors) > 1 else prefix,
            "size": math.prod(tensor.shape),
            "type": "uint8_t" if tensor.dtype == "bool" else f"{tensor.dtype}_t",
            # Wider integers, such as token ids, are not quantized.
            "limits": np.iinfo(tensor.dtype) if tensor.dtype in ("int8", "uint8", "int16") else None,
        }
        for index, tensor in enumerate(tensors)
    ]


def _fold_preprocessing(steps: list[Any]) -> dict[str, Any]:
    """Fold the arithmetic steps into one `(raw - mean) / std`, whose constants repeat along the input."""
    mean, std = np.zeros(1), np.ones(1)
    layout_steps = []
    for step in steps:
        name, settings = parse_step(step)
        if name == "scale":
            std = std / settings
        elif name in ("normalize", "standardize"):
            mean, std, step_mean, step_std = _repeat_to_equal_length(
                mean, std, settings["mean"], settings["std"]
            )
            mean, std = mean + step_mean * std, std * step_std
        else:
            layout_steps.append(_to_raw_padding(step, mean, std))
            if name == "bgr":
                mean, std = mean[::-1], std[::-1]
    return {"mean": mean.tolist(), "std": std.tolist(), "steps": json.dumps(layout_steps).replace('"', "")}


def _repeat_to_equal_length(*parts: Any) -> list[np.ndarray]:
    return [np.resize(part, math.lcm(*map(len, parts))) for part in parts]


def _to_raw_padding(step: Any, mean: np.ndarray, std: np.ndarray) -> Any:
    """Return `step` with its padding value in raw units. `mean` and `std` fold the steps that precede it."""
    name, settings = parse_step(step)
    if name == "pad_to_multiple" and mean.any():
        settings = {"size": settings, "fill": [0]}
    if not isinstance(settings, dict) or "fill" not in settings:
        return step
    mean, std, fill = _repeat_to_equal_length(mean, std, settings["fill"])
    return {name: settings | {"fill": [float(f"{value:.7g}") for value in mean + std * fill]}}


def _to_channels_first(mean: list[float], std: list[float], shape: list[int]) -> dict[str, Any]:
    """Reorder constants that repeat along a channels-last sample, for an input of `shape`."""
    planes = np.stack([np.resize(part, math.prod(shape)).reshape(-1, shape[1]).T for part in (mean, std)])
    channel_stride = planes.shape[2] if (planes == planes[..., :1]).all() else 1
    mean, std = planes[..., ::channel_stride].reshape(2, -1).tolist()
    return {"mean": mean, "std": std, "channel_stride": channel_stride}


def _list_features(table: TableSchema) -> list[tuple[str, float | str]]:
    """Return the name and the fill value for missing data of each tabular input feature."""
    values: list[tuple[str, float | str]] = []
    for feature in table.features:
        name, fill_value = feature.name, feature.fill
        one_hot = [(f"{name}={value}", float(value == fill_value)) for value in feature.categories or []]
        values += one_hot or [(name, fill_value)]
    return values


def _to_c_identifier(stem: str) -> str:
    name = "_".join(re.findall(r"[a-z0-9]+", stem.lower(), re.ASCII))
    return name if name[:1].isalpha() else f"net_{name}".rstrip("_")


def _to_c_string(text: str) -> str:
    """Quote as UTF-8. Octal escapes have a fixed length, and escaping `?` rules out trigraphs."""
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _to_c_float(value: float) -> str:
    return f"{np.float32(value)!s}f"


def _to_c_initializers(items: list[str]) -> str:
    return textwrap.indent(",\n".join(items), "    ")


def _to_c_bytes(content: bytes) -> str:
    lines = (content[start : start + BYTES_PER_LINE] for start in range(0, len(content), BYTES_PER_LINE))
    return "\n".join(f"    0x{line.hex(' ').replace(' ', ', 0x')}," for line in lines)
