"""Runs the code that the report shows, with a ramp in place of its zeros, and checks the output."""

import contextlib
import html
import re

import numpy as np
import onnx
import pytest
from support.framework_process import call_in_framework_process
from support.model_builders import build_onnx, save_onnx
from support.report_fixtures import create_manifest, create_run, write_tflite

from trimkit.report.page import write_report
from trimkit.report.snippets import generate_snippet

RAMP = np.linspace(-9, 9, 40, dtype="float32").reshape(1, 40)
QPARAMS = {"scale": 0.05, "zero_point": -3}


def extract_snippet(directory, path, inputs=("x",), qparams=None, precision="float32"):
    results = create_run(directory)
    artifact = results["artifacts"][0]
    artifact.update(path=path, scores=None, history=[], weight_histogram=None)
    tensor = {"shape": [None, 40], "dtype": "int8" if qparams else "float32", "quantization": qparams}
    manifest = create_manifest(
        precision=precision,
        inputs=[{"name": name, **tensor} for name in inputs],
        outputs=[{"name": "y", "kind": "values", **tensor}],
    )
    (directory / f"{path}.json").write_text(manifest.model_dump_json())
    write_report(results | {"artifacts": [artifact]}, directory, directory)
    code = html.unescape(
        re.search("<code[^>]*>(.*?)</code>", (directory / "report.html").read_text(), re.S)[1]
    )
    assert "trimkit" not in code
    return code


def run_snippet(code, directory):
    """The first input is the ramp, and any other stays zero."""
    namespace = {"ramp": RAMP}
    with contextlib.chdir(directory):
        exec(code.replace("np.zeros(", "ramp + np.zeros(", 1), namespace)
    return namespace["y"]


def test_onnx_snippet_escapes_the_path_and_binds_inputs(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> g (float[N,40] b, float[N,40] a) => (float[N,40] y)'
        "{ y = Sub(a, b) }"
    )
    name = 'it\'s "a" <model>\n.onnx'
    onnx.save(model, tmp_path / name)
    np.testing.assert_allclose(run_snippet(extract_snippet(tmp_path, name, "ab"), tmp_path), RAMP)


def test_integer_tflite_rounds_and_clips(tmp_path):
    write_tflite(tmp_path / "net.tflite", ["RELU"])
    output = run_snippet(extract_snippet(tmp_path, "net.tflite", qparams=QPARAMS), tmp_path)
    np.testing.assert_allclose(output, np.clip(RAMP, 0, 6.5), atol=0.0251)


@pytest.mark.parametrize("signature", [True, False])
def test_tflite_binds_inputs_by_name(tmp_path, signature):
    write_tflite(tmp_path / "net.tflite", ["SUB"], inputs="ab", dtype="FLOAT32", has_signature=signature)
    np.testing.assert_allclose(run_snippet(extract_snippet(tmp_path, "net.tflite", "ab"), tmp_path), RAMP)


def test_onnx_snippet_assigns_every_output_by_name(tmp_path):
    graph = "g (float[N,40] x) => (float[N,40] a, float[N,40] b) { a = Neg(x) b = Relu(x) }"
    path = save_onnx(build_onnx(graph), tmp_path)
    outputs = [{"name": name, "kind": "values", "shape": [None, 40], "dtype": "float32"} for name in "ba"]
    manifest = create_manifest(inputs=[outputs[0] | {"name": "x"}], outputs=outputs)
    actual = run_snippet(generate_snippet(path.name, manifest) + "\ny = [y0, y1]", tmp_path)
    np.testing.assert_allclose(actual, [np.maximum(RAMP, 0), -RAMP])


def test_tflite_snippet_resizes_a_dynamic_axis(tmp_path):
    write_tflite(tmp_path / "net.tflite", ["RELU"], dtype="FLOAT32", width=1)
    tensor = {"name": "x", "shape": [None, 40], "dtype": "float32", "dynamic_axes": {1: "length"}}
    code = generate_snippet("net.tflite", create_manifest(inputs=[tensor]))
    np.testing.assert_allclose(run_snippet(code, tmp_path), np.maximum(RAMP, 0))


def save_keras(path):
    import keras

    keras.Sequential([keras.Input((40,)), keras.layers.Dropout(0.5), keras.layers.ReLU()]).save(path)


def save_torch(path):
    import torch

    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(torch.nn.ReLU(), (torch.zeros(2, 40),), dynamic_shapes=(batch,))
    torch.export.save(program, path)


def save_torch_with_two_outputs(path):
    import torch

    class Network(torch.nn.Module):
        def forward(self, x):
            return {"b": x.relu(), "a": -x}

    torch.export.save(torch.export.export(Network(), (torch.zeros(1, 40),)), path)


def test_pt2_snippet_unpacks_a_dict_of_outputs(tmp_path):
    call_in_framework_process("torch", save_torch_with_two_outputs, tmp_path / "net.pt2")
    outputs = [{"name": name, "kind": "values", "shape": [1, 40], "dtype": "float32"} for name in "ba"]
    manifest = create_manifest(precision="float32", inputs=[outputs[0] | {"name": "x"}], outputs=outputs)
    code = generate_snippet("net.pt2", manifest) + "\ny = [y0, y1]"
    actual = call_in_framework_process("torch", run_snippet, code, tmp_path)
    np.testing.assert_allclose(actual, [np.maximum(RAMP, 0), -RAMP])


@pytest.mark.parametrize(
    ("framework", "save", "name"), [("keras", save_keras, "net.keras"), ("torch", save_torch, "net.pt2")]
)
def test_native_snippet_runs_in_its_framework(tmp_path, framework, save, name):
    call_in_framework_process(framework, save, tmp_path / name)
    output = call_in_framework_process(
        framework, run_snippet, extract_snippet(tmp_path, name, precision="int8"), tmp_path
    )
    np.testing.assert_allclose(output, np.maximum(RAMP, 0))
