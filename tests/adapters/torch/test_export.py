"""Float PyTorch models give the same outputs in every format, on that format's runtime."""

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.torch_helpers import SUFFIXES, ZOO, create_model, create_zoo_model, run_file

from trimkit.core.errors import StageError


def get_operator_types(path):
    if path.suffix == ".onnx":
        import onnx

        return {node.name: node.op_type for node in onnx.load(path).graph.node}
    from ai_edge_litert.tools import flatbuffer_utils

    flatbuffer = flatbuffer_utils.read_model(str(path))
    graph = flatbuffer.subgraphs[0]
    return {
        graph.tensors[op.outputs[0]].name.decode(): flatbuffer_utils.opcode_to_name(
            flatbuffer, op.opcodeIndex
        )
        for op in graph.operators
    }


@pytest.mark.parametrize("format_name", SUFFIXES)
@pytest.mark.parametrize("name", ["Convolutions", "Activations", "UncommonLayers", "Sequences"])
@run_in_framework_process("torch")
def test_standard_layers_export_with_dynamic_batch_size(name, format_name, tmp_path):
    model, path = create_zoo_model(name), tmp_path / f"model{SUFFIXES[format_name]}"
    model.network.train()

    signature = model.export(format_name, path)

    assert list(tmp_path.iterdir()) == [path]
    assert str(ZOO.parent).encode() not in path.read_bytes()
    assert model.network.training
    for batch_size in (1,) if (name, format_name) == ("UncommonLayers", "tflite") else (1, 5):
        actual = run_file(path, signature, signature.create_example_inputs(batch_size, seed=7))
        expected = model.predict(model.signature.create_example_inputs(batch_size, seed=7))
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("format_name", ["onnx", "tflite"])
@run_in_framework_process("torch")
def test_files_keep_layer_names_and_need_no_transposes(format_name, tmp_path):
    model, path = create_zoo_model("Small"), tmp_path / f"model{SUFFIXES[format_name]}"

    signature = model.export(format_name, path)

    operator_types = get_operator_types(path)
    assert {"stem.0", "depthwise", "head"} <= set(operator_types)
    assert not {"transpose", "batchnormalization", "mul", "shape"} & {
        kind.lower() for kind in operator_types.values()
    }
    assert signature.inputs[0].channels_first == (format_name == "onnx")
    assert path.stat().st_size < 4 * sum(weight.numel() for weight in model.network.parameters()) + 3000
    batch = signature.create_example_inputs(3)
    np.testing.assert_allclose(run_file(path, signature, batch), model.predict(batch), atol=1e-5)


@run_in_framework_process("torch")
def test_tflite_image_output_is_channels_last(tmp_path):
    model, path = create_zoo_model("build_autoencoder"), tmp_path / "model.tflite"

    signature = model.export("tflite", path)

    batch = signature.create_example_inputs(2)
    assert signature.outputs[0].shape == (8, 6, 3)
    expected = np.moveaxis(model.predict(batch), 1, -1)
    np.testing.assert_allclose(run_file(path, signature, batch), expected, atol=1e-5)


@run_in_framework_process("torch")
def test_tflite_falls_back_to_static_batch_size(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    model, path = create_zoo_model("ClassToken"), tmp_path / "model.tflite"

    signature = model.export("tflite", path)

    batch = signature.create_example_inputs(1)
    assert Interpreter(str(path)).get_input_details()[0]["shape_signature"][0] == 1
    np.testing.assert_allclose(run_file(path, signature, batch), model.predict(batch), atol=1e-5)


@pytest.mark.parametrize("format_name", ["onnx", "tflite"])
@pytest.mark.parametrize(("name", "cause"), [("Branching", "branches on"), ("Eigenvalues", "eig")])
@run_in_framework_process("torch")
def test_conversion_error_names_the_cause(name, cause, format_name, tmp_path):
    with pytest.raises(StageError, match=cause):
        create_zoo_model(name).export(format_name, tmp_path / "model")


@pytest.mark.parametrize("name", ["Small", "Sequences", "ClassToken"])
@run_in_framework_process("torch")
def test_static_batch_pt2_exports_with_dynamic_batch_size(name, tmp_path):
    import torch

    from trimkit.adapters.torch import provider
    from trimkit.adapters.torch.fx.archive import create_example_tensors

    original = create_zoo_model(name)
    example = create_example_tensors(original.signature, 1)
    torch.export.save(torch.export.export(original.network, example), tmp_path / "fixed.pt2")
    create_model(None, file=str(tmp_path / "fixed.pt2")).save(tmp_path)

    signature = provider.load_model(tmp_path).export("onnx", tmp_path / "model.onnx")

    batch = signature.create_example_inputs(5)
    assert signature == original.signature
    actual = run_file(tmp_path / "model.onnx", signature, batch)
    np.testing.assert_allclose(actual, original.predict(batch), atol=1e-5)
