"""Common model types are quantized to int8, from a factory or from memory."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import framework_process
from support.framework_process import run_in_framework_process
from support.in_process import compress_in_process, get_artifacts_by_name, run_in_process

import trimkit
from trimkit.algorithms.metrics.classification import compute_sqnr_db

ZOO_DIRECTORY = Path(__file__).parents[1] / "support"
BOTH_FORMATS = "onnx,tflite"


def generate_floats(*shape):
    return np.random.default_rng(0).standard_normal((100, *shape)).astype(np.float32)


def generate_tokens(count):
    return np.random.default_rng(0).integers(0, 10, (100, count))


# These cover nested and shared layers, 1-D, depthwise and grouped convolutions, LSTM and GRU, attention,
# embeddings, named inputs, and a bare matrix product.
@pytest.mark.parametrize(
    ("framework", "name", "samples", "formats", "min_integer_fraction"),
    [
        ("keras", "build_residual", generate_floats(8, 8, 1), BOTH_FORMATS, 1),
        ("keras", "build_signals", generate_floats(8, 4), BOTH_FORMATS, 0.5),
        (
            "keras",
            "build_text",
            {"words": generate_tokens(5), "extra": generate_floats(3)},
            BOTH_FORMATS,
            0.5,
        ),
        # Unit inputs leave this untrained network with nearly constant outputs.
        ("torch", "Convolutions", 10 * generate_floats(8, 8, 3), "onnx", 0.95),
        ("torch", "Sequences", {"extras": generate_floats(3), "tokens": generate_tokens(6)}, "onnx", 0.5),
        ("torch", "SliceAssignment", generate_floats(6), "onnx", 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@run_in_framework_process()
def test_model_types_are_quantized_to_int8(framework, name, samples, formats, min_integer_fraction, tmp_path):
    results = compress_in_process(
        f"{ZOO_DIRECTORY}/{framework}_zoo.py:{name}", samples, tmp_path, format=formats
    )

    json.dumps(results, allow_nan=False)
    for format_name in formats.split(","):
        artifact = get_artifacts_by_name(results)[f"quantized.{format_name}"]
        assert artifact["integer_share"] >= min_integer_fraction and artifact["metrics"]["sqnr_db"] > 15
        assert any(not layer["integer"] for layer in artifact["layers"]) == (artifact["integer_share"] < 1)
        scores = np.load(tmp_path / artifact["scores"])
        outputs = trimkit.load(tmp_path / artifact["path"]).predict(samples).outputs
        np.testing.assert_allclose(outputs[scores["rows"]], scores["outputs"], atol=1e-4)


@run_in_framework_process("torch")
def test_autoencoder_manifest_records_output_layout(tmp_path):
    images = generate_floats(3, 3, 3)  # The shape is the same in both layouts.

    compress_in_process(
        f"{ZOO_DIRECTORY}/torch_zoo.py:build_autoencoder", images, tmp_path, format=BOTH_FORMATS
    )

    for name in ("onnx", "tflite"):
        source, quantized = (
            trimkit.load(tmp_path / f"torch/{model}.{name}").predict(images).outputs
            for model in ("source", "quantized")
        )
        assert compute_sqnr_db(source, quantized) > 25
    onnx_file, tflite_file = (trimkit.load(tmp_path / f"torch/source.{name}") for name in ("onnx", "tflite"))
    output_specs = [
        (file.manifest["output"]["layout"], file.manifest["output"]["kind"])
        for file in (onnx_file, tflite_file)
    ]
    assert output_specs == [("channels_first", "values"), ("channels_last", "values")]
    expected = onnx_file.predict(images).outputs.transpose(0, 2, 3, 1)
    np.testing.assert_allclose(tflite_file.predict(images).outputs, expected, atol=1e-5)


@run_in_framework_process("keras")
def test_channels_first_keras_model_outputs_channels_last(tmp_path):
    import keras

    model = keras.Sequential(
        [keras.Input((2, 4, 5)), keras.layers.Conv2D(3, 1, data_format="channels_first")]
    )
    images = generate_floats(4, 5, 2)

    compress_in_process(model, images, tmp_path, format=BOTH_FORMATS)

    expected = images @ model.layers[0].kernel.numpy()[0, 0]
    for name in ("onnx", "tflite"):
        outputs = trimkit.load(tmp_path / f"keras/source.{name}").predict(images).outputs
        np.testing.assert_allclose(outputs, expected, atol=1e-5)


def test_training_without_labels_is_rejected(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.ones((40, 3)))
    data = {"source": "arrays", "path": str(tmp_path / "data.npz")}
    recipe = {
        "data": data,
        "model": {"architecture": "mlp"},
        "frameworks": "torch",
        "stages": [{"stage": "train"}],
    }
    with pytest.raises(trimkit.InputError, match="label"):
        framework_process.call_in_framework_process("torch", run_in_process, recipe, tmp_path)


@run_in_framework_process("keras")
def test_a_subclassed_keras_model_in_memory_with_one_sigmoid(tmp_path):
    import keras
    from support.keras_zoo import Subclassed

    keras.utils.set_random_seed(0)
    model, samples = Subclassed(), generate_floats(4)
    expected = model(samples).numpy()[:, 0]
    labels = np.where(expected > 0.5, "yes", "no")

    files = get_artifacts_by_name(
        compress_in_process(model, (samples, labels), tmp_path, format=BOTH_FORMATS)
    )

    for name in ("onnx", "tflite"):
        assert (
            files[f"source.{name}"]["metrics"]["accuracy"] == files[f"quantized.{name}"]["integer_share"] == 1
        )
        prediction = trimkit.load(tmp_path / f"keras/quantized.{name}").predict(samples)
        assert prediction.classes == ["no", "yes"]
        assert np.abs(prediction.scores[:, 1] - expected).mean() < 0.01


@run_in_framework_process("torch")
def test_a_pytorch_model_in_memory_with_its_loader(tmp_path):
    import torch
    from support.torch_zoo import Small

    torch.manual_seed(0)
    model, images = Small().eval(), torch.randn(100, 3, 8, 8)
    expected = model(images).detach()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, expected.argmax(1)), 32)

    results = compress_in_process(
        model.train(), loader, tmp_path / "first", settings={"data.classes": list("abcd")}
    )

    source, quantized = results.artifacts
    assert model.training and source["metrics"]["accuracy"] == quantized["integer_share"] == 1
    outputs = trimkit.load(results.folder / quantized["path"]).predict(images).outputs
    np.testing.assert_allclose(outputs, expected, atol=0.05)
    repeated_run = run_in_process(results.folder / "recipe.yaml", tmp_path / "again")
    assert repeated_run.artifacts[-1]["metrics"] == quantized["metrics"]
