"""Several outputs and dynamic axes reach every format, from factories, modules and `.pt2` files."""

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.torch_helpers import SUFFIXES, ZOO, assert_file_matches, create_model, run_file_outputs

from trimkit.adapters.protocols.provider import ExampleData
from trimkit.core.errors import InputError, StageError
from trimkit.options.model import ModelOptions

IMAGE_AXES = {2: "height", 3: "width"}


def export_model(model, format_name, directory):
    path = directory / f"exported{SUFFIXES[format_name]}"
    return path, model.export(format_name, path)


def reload_model(model, directory):
    from trimkit.adapters.torch import provider

    model.save(directory)
    return provider.load_model(directory)


def create_batch(model, batch_size, **sizes):
    return model.signature.resize_axes(sizes).create_example_inputs(batch_size, seed=5)


def save_program(network, directory, dynamic_axes=()):
    import torch

    shapes = (dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC),)
    program = torch.export.export(network, (torch.zeros(1, 3, 8, 10),), dynamic_shapes=shapes)
    torch.export.save(program, directory / "source.pt2")
    return str(directory / "source.pt2")


@run_in_framework_process("torch")
def test_nested_outputs_get_names_kinds_and_layouts(tmp_path):
    model = reload_model(create_model((8, 6, 3), factory=f"{ZOO}:NestedOutputs"), tmp_path)

    assert [
        (spec.name, spec.shape, spec.dtype, spec.kind, spec.channels_first, spec.is_batched)
        for spec in model.signature.outputs
    ] == [
        ("maps_mask", (4, 8, 6), "float32", "probabilities", True, True),
        ("maps_cells", (8, 6, 4), "float32", "logits", False, True),
        ("scores_positive", (1,), "float32", "probabilities", False, True),
        ("scores_label", (1,), "int64", "values", False, True),
        ("scores_logits_0", (2,), "float32", "logits", False, True),
        ("scores_logits_1", (2,), "float32", "logits", False, True),
        ("scores_rows", (48, 4), "float32", "logits", False, False),
        ("scores_anchors", (5,), "float32", "values", False, False),
        ("x_output", (4, 48), "float32", "logits", True, True),
    ]
    path, _ = export_model(model, "native", tmp_path)
    graph_model = create_model((8, 6, 3), file=str(path))
    assert graph_model.signature == model.signature
    assert_file_matches(model, *export_model(graph_model, "native", tmp_path), create_batch(model, 3))


@pytest.mark.parametrize("format_name", ["onnx", "tflite"])
@run_in_framework_process("torch")
def test_every_output_is_exported(format_name, tmp_path):
    model = create_model((8, 6, 3), factory=f"{ZOO}:NestedOutputs")

    path, signature = export_model(model, format_name, tmp_path)

    for batch_size in (1, 4):
        assert_file_matches(model, path, signature, create_batch(model, batch_size))


@run_in_framework_process("torch")
def test_data_dependent_size_stays_dynamic(tmp_path):
    model = create_model((6,), factory=f"{ZOO}:Thresholded")
    batch = [100 * create_batch(model, 20)[0]]

    assert not model.signature.outputs[1].is_batched
    assert list(model.signature.outputs[1].dynamic_axes) == [0]
    assert 0 < len(model.predict_outputs(batch)[1]) < 20
    assert_file_matches(model, *export_model(model, "onnx", tmp_path), batch)
    with pytest.raises(StageError, match="'output_1' depends on the input's values"):
        export_model(model, "tflite", tmp_path)


@run_in_framework_process("torch")
def test_dynamic_axes_of_a_static_batch_pt2_file_stay_dynamic(tmp_path):
    original = create_model(factory=f"{ZOO}:SpatialAttention", dynamic_axes={"x": IMAGE_AXES})
    source_path = save_program(original.network, tmp_path, IMAGE_AXES)

    model = reload_model(create_model(None, file=source_path), tmp_path)

    assert model.signature.dynamic_sizes == {"height": 8, "width": 10}
    assert [spec.dynamic_axes for spec in model.signature.outputs] == [
        {1: "height", 2: "width"},
        {0: "output_1_axis_1"},
    ]
    batch = create_batch(model, 3, height=21, width=6)
    assert_file_matches(original, *export_model(original, "onnx", tmp_path), batch)
    for actual, expected in zip(model.predict_outputs(batch), original.predict_outputs(batch), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@run_in_framework_process("torch")
def test_transformer_encoder_keeps_a_dynamic_length(tmp_path):
    from trimkit.adapters.torch import provider

    sample = dict.fromkeys(("input_ids", "attention_mask"), np.ones((2, 8), np.int64))
    options = ModelOptions(factory=f"{ZOO}:Encoder", dynamic_axes={name: {1: "tokens"} for name in sample})
    model = provider.create_model(options, ExampleData(sample, None), seed=0)

    path, signature = export_model(model, "onnx", tmp_path)

    assert [spec.dynamic_axes for spec in signature.outputs] == [{0: "tokens"}, {}]
    for batch_size, length in ((1, 2), (5, 40)):
        assert_file_matches(model, path, signature, create_batch(model, batch_size, tokens=length))


@run_in_framework_process("torch")
def test_tflite_convolutions_keep_dynamic_image_size(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    model = create_model(factory=f"{ZOO}:build_strided_convolutions", dynamic_axes={"input": IMAGE_AXES})

    path, signature = export_model(model, "tflite", tmp_path)

    interpreter = Interpreter(str(path))
    assert interpreter.get_input_details()[0]["shape_signature"].tolist() == [-1, -1, -1, 3]
    assert interpreter.get_output_details()[0]["shape_signature"].tolist() == [-1, -1, -1, 2]
    assert_file_matches(model, path, signature, create_batch(model, 2, height=13, width=18))


@pytest.mark.parametrize("format_name", SUFFIXES)
@run_in_framework_process("torch")
def test_axis_that_python_code_branches_on_is_fixed(format_name, tmp_path):
    model = create_model(factory=f"{ZOO}:ParityBranch", dynamic_axes={"x": {2: "height"}})

    path, signature = export_model(model, format_name, tmp_path)

    assert (signature.inputs[0].dynamic_axes, signature.inputs[0].fixed_axes) == ({}, {0: "height"})
    assert not signature.outputs[0].dynamic_axes
    assert_file_matches(model, path, signature, create_batch(model, 2))


@run_in_framework_process("torch")
def test_axes_that_cannot_be_dynamic_are_rejected(tmp_path):
    for axes, message in [
        ({"y": {2: "height"}}, r"inputs are \['x'\]"),
        ({"x": {4: "depth"}}, "last axis is 3"),
        ({"x": {1: "size", 2: "size"}}, "must have one size"),
        ({"x": {1: "channels"}}, "fails at every size"),
    ]:
        with pytest.raises(InputError, match=message):
            create_model(factory=f"{ZOO}:SpatialAttention", dynamic_axes=axes)
    static_path = save_program(create_model(factory=f"{ZOO}:build_segmenter").network, tmp_path)
    with pytest.raises(InputError, match="holds its size as a constant"):
        create_model(None, file=static_path, dynamic_axes={"x": IMAGE_AXES})


@run_in_framework_process("torch")
def test_quantized_pt2_keeps_outputs_and_dynamic_axes(tmp_path):
    from support.in_process import compress_in_process, get_artifacts_by_name

    original = create_model(factory=f"{ZOO}:SpatialAttention", dynamic_axes={"x": IMAGE_AXES})
    np.save(tmp_path / "samples.npy", create_batch(original, 40)[0])
    settings = ["model.dynamic_axes={x: {2: height, 3: width}}", "stages.quantized.effort=fast"]

    results = compress_in_process(
        original.network, tmp_path / "samples.npy", tmp_path / "out", format="native", settings=settings
    )

    path = tmp_path / "out" / get_artifacts_by_name(results)["quantized.pt2"]["path"]
    batch = create_batch(original, 3, height=14, width=9)
    outputs = run_file_outputs(path, original.signature, batch)
    for actual, expected in zip(outputs.values(), original.predict_outputs(batch), strict=True):
        assert 0 < np.abs(actual - expected).mean() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("shape", "is_transposed", "channels_first"),
    [((1, 8, 8), False, False), ((8, 8, 1), False, True), ((2, 4, 8), True, True)],
)
@run_in_framework_process("torch")
def test_only_images_are_transposed_for_a_model_that_flattens(shape, is_transposed, channels_first):
    from trimkit.adapters.torch import provider

    data = ExampleData({"x": np.full((2, *shape), 0.5, np.float32)}, None, is_transposed)

    model = provider.create_model(ModelOptions(factory=f"{ZOO}:FixedView"), data, seed=0)

    assert model.signature.inputs[0].channels_first == channels_first
