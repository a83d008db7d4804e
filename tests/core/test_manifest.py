import hashlib
import json
from pathlib import Path

import pytest

import trimkit
from trimkit.core.errors import InputError
from trimkit.core.manifest import Manifest, ManifestInput, ManifestOutput, read_manifest
from trimkit.core.signature import OutputSpec, Signature, TensorSpec

TENSOR = {"name": "x", "shape": [None, 3, 8, 6], "dtype": "int8", "layout": "channels_first"}
INPUT = TENSOR | {"quantization": {"scale": 0.5, "zero_point": -3}, "dynamic_axes": {}, "fixed_axes": {}}
OUTPUT = TENSOR | {"quantization": None, "dynamic_axes": {"2": "height"}, "kind": "values"}
OUTPUT |= {"task": "regression", "is_batched": True, "is_selection": False, "label_names": None}
COMPUTED_CONTENT = {"output": OUTPUT, "task": "regression"}
VERSION_1_PATH = Path(__file__).parent / "version_1" / "source.onnx"
"""Written by `trimkit compress` of version 0.2.0, with standardization in `data.preprocess`."""
CONTENT = {
    "format_version": 2,
    "inputs": [INPUT],
    "outputs": [OUTPUT],
    "batch_size": None,
    "sha256": hashlib.sha256(b"model").hexdigest(),
    "classes": ["a", "\udc94"],
    "preprocessing": {"inputs": {"x": {"shape": [8, 6, 3], "dtype": "uint8", "steps": [{"resize": 8}]}}},
    "data": {"samples": 60, "split": {"test": 0.2}, "test_digest": "digest"},
    "model": "int8",
    "framework": "torch",
    "format": "onnx",
    "precision": "int8",
    "lineage": [{"name": "source", "stage": "source", "options": {"file": "\udc94.pt2"}}],
    "libraries": {"numpy": "2"},
}


def write_model(directory, content):
    (directory / "model.onnx").write_bytes(b"model")
    (directory / "model.onnx.json").write_text(json.dumps(content))
    return directory / "model.onnx"


@pytest.mark.parametrize("extra", [{}, {"micro": {"peak_activation_bytes": 1, "operators": ["ADD"]}}])
def test_round_trip_preserves_values_and_key_order(tmp_path, extra):
    manifest = read_manifest(write_model(tmp_path, CONTENT | extra | COMPUTED_CONTENT))
    assert json.dumps(manifest.model_dump()) == json.dumps(CONTENT | extra | COMPUTED_CONTENT)


def test_signature_is_float_and_channels_last(tmp_path):
    (spec,) = read_manifest(write_model(tmp_path, CONTENT)).get_signature().inputs
    assert (spec.shape, spec.dtype, spec.channels_first) == ((8, 6, 3), "float32", True)


def test_signature_round_trip_indexes_axes_in_the_file_layout(tmp_path):
    axes = {"dynamic_axes": {0: "height"}, "fixed_axes": {1: "width"}}
    signature = Signature(
        inputs=(TensorSpec(name="image", shape=(8, 6, 3), channels_first=True, **axes),),
        outputs=(
            OutputSpec(name="mask", shape=(2, 8, 6), channels_first=True, dynamic_axes={1: "height"}),
            OutputSpec(
                name="boxes", shape=(5, 4), dtype="int64", is_batched=False, dynamic_axes={0: "count"}
            ),
            OutputSpec(name="label", shape=(3,), kind="logits", task="classification"),
        ),
    )
    inputs = [ManifestInput.from_spec(spec, None) for spec in signature.inputs]
    outputs = [ManifestOutput.from_spec(spec, None) for spec in signature.outputs]
    content = Manifest(
        format_version=2, inputs=inputs, outputs=outputs, sha256=CONTENT["sha256"]
    ).model_dump()

    assert read_manifest(write_model(tmp_path, content)).get_signature() == signature
    (image,) = content["inputs"]
    assert image["shape"] == [None, 3, 8, 6]
    assert (image["dynamic_axes"], image["fixed_axes"]) == ({2: "height"}, {3: "width"})
    assert [output["dynamic_axes"] for output in content["outputs"]] == [{2: "height"}, {0: "count"}, {}]
    assert content["task"] == {"mask": "tensor", "boxes": "tensor", "label": "classification"}


def test_version_1_file_keeps_its_keys_and_predictions():
    stored = json.loads(VERSION_1_PATH.with_suffix(".onnx.json").read_bytes())
    model = trimkit.load(VERSION_1_PATH)

    rows = [{"height": 50, "width": 70}, {"height": 70, "width": 50}, {"height": 30, "width": 40}]
    assert model.predict(rows).labels == ["disc", "rod", "star"]
    assert (model.manifest["format_version"], model.manifest["task"]) == (2, "classification")
    assert stored.pop("output").items() <= model.manifest["output"].items()
    assert stored.pop("inputs")[0].items() <= model.manifest["inputs"][0].items()
    assert stored.pop("format_version") == 1
    assert stored.items() <= model.manifest.items()


@pytest.mark.parametrize(("kind", "task"), [("values", "tensor"), ("probabilities", "classification")])
def test_version_1_task_without_classes_follows_the_output_kind(tmp_path, kind, task):
    content = json.loads(VERSION_1_PATH.with_suffix(".onnx.json").read_bytes())
    content |= {"classes": None, "output": content["output"] | {"kind": kind}, "sha256": CONTENT["sha256"]}
    assert read_manifest(write_model(tmp_path, content)).task == task


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "is damaged"),
        ({"format_version": 2}, "not a trimkit manifest"),
        (CONTENT | {"classes": 3}, "is damaged"),
        (CONTENT | {"outputs": []}, "is damaged"),
        (CONTENT | {"format_version": 1}, "is damaged"),
        (CONTENT | {"inputs": [TENSOR | {"dynamic_axes": {"4": "width"}}]}, "is damaged"),
        (CONTENT | {"inputs": [TENSOR | {"shape": [None, None]}]}, "is damaged"),
        ({"format_version": 3, "sha256": ""}, "format version 3"),
    ],
)
def test_invalid_manifest_raises_an_input_error(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_manifest(write_model(tmp_path, content))
