"""`quantizer: framework` delivers what the framework's documented flow gives on the same samples."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.digits import build_keras_multi_head, get_model_options, load_arrays
from support.framework_process import run_in_framework_process
from support.in_process import get_artifacts_by_name, run_in_process

import trimkit
from trimkit.stages.quantize import stage as quantize_stage

CONFIG = Path(__file__).parents[2] / "configs" / "compare_quantizers.yaml"
GRADIENT_MODELS = Path(__file__).parents[1] / "support" / "gradient_models.py"
QUANTIZE = {"stage": "quantize", "name": "int8", "quantizer": "framework"}


def write_digits(directory):
    np.savez(path := directory / "digits.npz", **load_arrays())
    return {"source": "arrays", "path": str(path)}


def run_and_record_samples(recipe, directory, settings=()):
    """Return the run's artifacts by file name, and the calibration samples of each quantize task."""
    select_samples, recorded = quantize_stage.select_calibration_samples, []

    def record_samples(*arguments):
        samples = select_samples(*arguments)
        recorded.append(samples.take(np.arange(len(samples)))[0])
        return samples

    with mock.patch.object(quantize_stage, "select_calibration_samples", record_samples):
        return get_artifacts_by_name(run_in_process(recipe, directory / "out", settings)), recorded


@run_in_framework_process("keras")
def test_the_example_recipe_compares_both_quantizers_on_the_same_samples(tmp_path):
    settings = {"frameworks": ["keras"], "data": write_digits(tmp_path), "stages.float.learning_rate": 0.01}
    settings |= {f"stages.{name}-int8.calibration_samples": 100 for name in ("framework", "trimkit")}

    files, (first_samples, second_samples) = run_and_record_samples(CONFIG, tmp_path, settings)

    assert list(files) == ["float.tflite", "framework-int8.tflite", "trimkit-int8.tflite"]
    np.testing.assert_array_equal(first_samples, second_samples)
    for name in ("framework-int8.tflite", "trimkit-int8.tflite"):
        assert (files[name]["precision"], files[name]["integer_share"]) == ("int8", 1)
        assert files[name]["metrics"]["accuracy"] > 0.85 and files[name]["metrics"]["drop"] < 1


@run_in_framework_process("keras")
def test_the_tflite_file_equals_the_converters(tmp_path):
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(4, 3, activation="relu"), keras.layers.Flatten(), keras.layers.Dense(10)]
    (model := keras.Sequential([keras.Input((8, 8, 1)), *layers])).save(tmp_path / "model.keras")
    np.savez(tmp_path / "images.npz", x=(images := load_arrays()["x_test"]))
    data = {"source": "arrays", "path": str(tmp_path / "images.npz")}
    stages = [QUANTIZE | {"full_integer": True}, {"stage": "export", "from": "int8"}]
    recipe = {"model": {"file": str(tmp_path / "model.keras")}, "data": data, "stages": stages}

    _, (samples,) = run_and_record_samples(recipe, tmp_path)

    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([sample[None]] for sample in samples)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    (tmp_path / "expected.tflite").write_bytes(converter.convert())
    expected, actual = (
        trimkit.load(tmp_path / name) for name in ("expected.tflite", "out/keras/int8.tflite")
    )
    assert actual.manifest["inputs"][0]["dtype"] == actual.manifest["output"]["dtype"] == "int8"
    np.testing.assert_array_equal(actual.predict(images).outputs, expected.predict(images).outputs)


@run_in_framework_process("torch")
def test_the_pt2_file_equals_pt2es(tmp_path):
    import torch
    from support.digits import train_classifier
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    torch.save((network := train_classifier().network).state_dict(), tmp_path / "weights.pt")
    model = get_model_options() | {"weights": str(tmp_path / "weights.pt")}
    stages = [QUANTIZE | {"calibration_samples": 64}, {"stage": "export", "from": "int8"}]
    recipe = {"model": model, "data": write_digits(tmp_path), "stages": stages}

    files, (samples,) = run_and_record_samples(recipe, tmp_path)

    images = torch.tensor(samples).movedim(-1, 1)
    config = x86.get_default_x86_inductor_quantization_config(reduce_range=True)
    quantizer = x86.X86InductorQuantizer().set_global(config)
    (observed := prepare_pt2e(torch.export.export(network, (images,)).module(), quantizer))(images)
    program = torch.export.load(tmp_path / "out" / files["int8.pt2"]["path"])
    torch.testing.assert_close(program.module()(images), convert_pt2e(observed)(images))
    assert [x.dtype for x in program.state_dict.values() if x.ndim > 1] == [torch.int8] * 6
    assert [layer["name"] for layer in files["int8.pt2"]["layers"]][-2:] == ["last.0", "head"]


@run_in_framework_process("torch")
def test_a_model_that_pt2e_leaves_in_float_is_refused(tmp_path):
    import torch

    program = torch.export.export(torch.nn.ConvTranspose2d(1, 2, 3), (torch.zeros(2, 1, 8, 8),))
    torch.export.save(program, tmp_path / "model.pt2")
    np.savez(tmp_path / "images.npz", x=load_arrays()["x_test"][:20])
    data = {"source": "arrays", "path": str(tmp_path / "images.npz")}
    stages = [QUANTIZE, {"stage": "export", "from": "int8"}]
    recipe = {"model": {"file": str(tmp_path / "model.pt2")}, "data": data, "stages": stages}

    with pytest.raises(trimkit.StageError, match="PT2E quantizes no layer"):
        run_in_process(recipe, tmp_path / "out")


def iterate_images_of_two_sizes():
    for index, image in enumerate(load_arrays()["x_test"][:40]):
        yield image[index % 2 :]


@pytest.mark.parametrize("framework", ["keras", "torch"])
@run_in_framework_process()
def test_several_outputs_and_dynamic_axes(framework, tmp_path):
    def get_reference(function):
        return f"{function.__code__.co_filename}:{function.__name__}"

    model = {"factory": get_reference(build_keras_multi_head)}
    if framework == "torch":
        model = {"factory": f"{GRADIENT_MODELS}:MultiHead", "dynamic_axes": {"images": {2: "h", 3: "w"}}}
    data = {"source": "python", "factory": get_reference(iterate_images_of_two_sizes)}
    stages = [QUANTIZE, {"stage": "export", "from": "int8", "formats": ["native"]}, {"stage": "evaluate"}]
    recipe = {"frameworks": [framework], "model": model, "data": data, "stages": stages}

    (artifact,) = run_in_process(recipe, tmp_path).artifacts

    assert all(artifact["outputs"][name]["sqnr_db"] > 10 for name in ("classes", "ink", "mask"))


@run_in_framework_process("keras")
def test_a_large_loss_is_reported_without_a_fallback(tmp_path):
    import keras

    dense = keras.layers.Dense(1, use_bias=False)
    (model := keras.Sequential([keras.Input((2,)), dense])).set_weights([np.float32([[1], [1e-4]])])
    model.save(tmp_path / "model.keras")
    # One input scale cannot represent both columns.
    columns = np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32) * np.float32([1, 1e4])
    np.savez(tmp_path / "columns.npz", x=columns)
    data = {"source": "arrays", "path": str(tmp_path / "columns.npz")}
    stages = [QUANTIZE, {"stage": "export", "from": "int8"}, {"stage": "evaluate"}]
    recipe = {"model": {"file": str(tmp_path / "model.keras")}, "data": data, "stages": stages}

    (artifact,) = run_in_process(recipe, tmp_path / "out").artifacts

    assert artifact["integer_share"] == 1 and artifact["metrics"]["sqnr_db"] < 3


@run_in_framework_process("keras")
def test_a_microcontroller_file_has_one_scale_per_dense_layer(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    stages = [{"stage": "train", "epochs": 2}, QUANTIZE, {"stage": "export", "from": "int8"}]
    recipe = {"frameworks": ["keras"], "model": {"architecture": "small_cnn"}, "stages": stages}

    run_in_process(recipe | {"data": write_digits(tmp_path), "target": "tflite_micro"}, tmp_path / "out")

    tensors = Interpreter(str(tmp_path / "out/keras/int8.tflite")).get_tensor_details()
    matrices = [x for x in tensors if len(x["shape"]) == 2 and x["shape"][0] == 10]
    assert [len(x["quantization_parameters"]["scales"]) for x in matrices] == [1]
    assert (tmp_path / "out/keras/int8.h").is_file()


PRUNE_TO_SIZE = {"stage": "prune", "target_bytes": 2000}


@pytest.mark.parametrize(
    ("framework", "overrides", "message"),
    [
        ("keras", {"stages": [QUANTIZE | {"mode": "qat"}]}, "cannot take `mode`"),
        ("keras", {"stages": [QUANTIZE | {"max_drop": 1, "weight_bits": 4}]}, "`max_drop`, `weight_bits`"),
        ("keras", {"stages": [QUANTIZE, {"stage": "export", "formats": ["onnx"]}]}, r"only a \.tflite file"),
        ("torch", {"stages": [QUANTIZE, {"stage": "export", "formats": ["onnx"]}]}, r"only a \.pt2 file"),
        ("torch", {"stages": [QUANTIZE | {"full_integer": True}]}, "keeps some operators in float"),
        ("torch", {"stages": [QUANTIZE], "target": "tflite_micro"}, "`target: tflite_micro` cannot use"),
        ("keras", {"stages": [QUANTIZE], "target": "portable"}, "`target: portable` cannot use"),
        ("keras", {"stages": [PRUNE_TO_SIZE, QUANTIZE]}, "target_bytes.*size of trimkit's file"),
        ("onnx", {"stages": [QUANTIZE], "model": {"file": "model.onnx"}}, "needs the Keras or PyTorch model"),
    ],
)
def test_unsupported_combinations_are_refused_before_any_task(
    framework, overrides, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").touch()
    recipe = {"frameworks": [framework], "model": {"architecture": "mlp"}, "data": write_digits(tmp_path)}

    with pytest.raises(trimkit.InputError, match=message):
        trimkit.run(recipe | overrides, tmp_path / "out", quiet=True)

    assert not (tmp_path / "out").exists()
