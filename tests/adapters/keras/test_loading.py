import json
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.keras_helpers import ZOO, create_model

from trimkit.adapters.protocols.provider import ExampleData
from trimkit.core.errors import InputError


def create_example_data(*shape):
    return ExampleData({"x": np.zeros((2, *shape), np.float32)}, 3)


def save_and_reload(model, directory):
    from trimkit.adapters.keras import provider

    (directory / "original").mkdir()
    model.save(directory / "original")
    return provider.load_model((directory / "original").rename(directory / "moved"))


def assert_outputs_match(model, network):
    batch = model.signature.create_example_inputs(3)
    expected = network(batch if len(batch) > 1 else batch[0], training=False)
    np.testing.assert_allclose(model.predict(batch), expected, atol=1e-5)


def build_mlp(library, activation=None):
    layers = library.layers
    return library.Sequential([library.Input((4,)), layers.Dense(5), layers.Dense(3, activation=activation)])


@pytest.mark.parametrize(
    ("name", "activation", "kind"),
    [
        ("a.keras", "softmax", "probabilities"),
        ("a.h5", None, "logits"),
        ("saved_model", "sigmoid", "probabilities"),
    ],
)
@run_in_framework_process("keras")
def test_keras_3_files_load(name, activation, kind, tmp_path):
    import keras

    network = keras.Sequential([keras.Input((4,)), build_mlp(keras, activation)])
    (network.export if name == "saved_model" else network.save)(tmp_path / name)
    model = save_and_reload(create_model(file=tmp_path / name), tmp_path)
    assert_outputs_match(model, network)
    assert (model.signature.outputs[0].kind, model.signature.outputs[0].shape) == (kind, (3,))
    if name == "saved_model":
        model.export("tflite", tmp_path / "a.tflite")
        with pytest.raises(InputError, match="not trained or pruned"):
            _ = model.network


@pytest.mark.parametrize("name", ["a.h5", "a.keras"])
@run_in_framework_process("keras")
def test_keras_2_files_become_keras_3_models(name, tmp_path):
    import keras
    import tensorflow as tf
    import tf_keras
    from tf_keras import layers

    image, words = tf_keras.Input((6, 6, 2), name="image"), tf_keras.Input((4,), dtype="int32", name="words")
    x = layers.BatchNormalization()(layers.DepthwiseConv2D(3, activation="hard_sigmoid")(image))
    x = layers.Activation("hard_sigmoid")(layers.SeparableConv2D(4, 2, kernel_regularizer="l2")(x) * 3.0)
    x = tf.reduce_mean(layers.LeakyReLU(0.2)(x - 0.5), axis=[1, 2])
    y = layers.Embedding(5, 4)(words)
    y = layers.GRU(4, recurrent_activation="hard_sigmoid", return_sequences=True)(y * 30.0)
    y = layers.TimeDistributed(layers.Dense(4))(layers.MultiHeadAttention(2, 2)(y, y))
    y = layers.Bidirectional(layers.LSTM(2, recurrent_activation="hard_sigmoid"))(y)
    shared = build_mlp(tf_keras)
    keras2_network = tf_keras.Model([image, words], shared(x) + shared(y))
    keras2_network.save(tmp_path / name)

    model = save_and_reload(create_model(file=tmp_path / name), tmp_path)

    assert isinstance(model.network, keras.Model)
    assert [(spec.name, spec.dtype) for spec in model.signature.inputs] == [
        ("image", "float32"),
        ("words", "int32"),
    ]
    assert_outputs_match(model, keras2_network)


@run_in_framework_process("keras")
def test_keras_2_saved_models_load(tmp_path):
    import keras
    import tf_keras

    class Double(tf_keras.layers.Layer):
        def call(self, x):
            return 2 * x

    plain = build_mlp(tf_keras)
    custom = tf_keras.Sequential([tf_keras.Input((4,)), Double(), tf_keras.layers.Dense(2)])
    plain.compile("adam", "mse", metrics=["accuracy"])
    for name, network in {"plain": plain, "custom": custom}.items():
        network.save(tmp_path / name)
        assert_outputs_match(create_model(file=tmp_path / name), network)
    assert isinstance(create_model(file=tmp_path / "plain").network, keras.Model)


@run_in_framework_process("keras")
def test_a_saved_model_with_a_batch_of_one_predicts_any_batch(tmp_path):
    import keras
    import onnx
    import tensorflow as tf

    network = build_mlp(keras)
    network.export(tmp_path / "a", input_signature=[tf.TensorSpec((1, 4))])
    model = create_model(file=tmp_path / "a")
    assert_outputs_match(model, network)
    model.export("tflite", tmp_path / "a.tflite")
    model.export("onnx", tmp_path / "a.onnx")
    assert onnx.load(tmp_path / "a.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1


@run_in_framework_process("keras")
def test_a_keras_2_layer_without_keras_3_equivalent_still_exports(tmp_path):
    import tf_keras

    keras2_network = tf_keras.Sequential([tf_keras.Input((3, 2)), tf_keras.layers.LocallyConnected1D(1, 3)])
    keras2_network.save(tmp_path / "a.h5")
    model = save_and_reload(create_model(file=tmp_path / "a.h5"), tmp_path)
    assert_outputs_match(model, keras2_network)
    model.export("onnx", tmp_path / "a.onnx")


@pytest.mark.parametrize(
    ("library", "name"),
    [("keras", "a.keras"), ("keras", "a.h5"), ("tf_keras", "a.h5"), ("tf_keras", "saved_model")],
)
@run_in_framework_process("keras")
def test_lambda_layers_are_rejected_without_execution(library, name, tmp_path):
    keras = __import__(library)
    marker = str(tmp_path / "ran")
    layer = keras.layers.Lambda(lambda x: (__import__("os").makedirs(marker, exist_ok=True), x)[1])
    keras.Sequential([keras.Input((4,)), keras.Sequential([layer])]).save(tmp_path / name)
    Path(marker).rmdir()
    with pytest.raises(InputError, match=r"Lambda.*factory"):
        create_model(file=tmp_path / name)
    assert not Path(marker).exists()


@run_in_framework_process("keras")
def test_saved_models_with_file_or_python_ops_are_rejected(tmp_path):
    import tensorflow as tf

    effects = {
        "WriteFile": lambda x: tf.io.write_file(str(tmp_path / "ran"), "text"),
        "SaveV2": lambda x: tf.raw_ops.SaveV2(
            prefix=str(tmp_path / "ran"), tensor_names=["x"], shape_and_slices=[""], tensors=[x]
        ),
        "EagerPyFunc": lambda x: tf.py_function(print, [x], []),
    }

    def save_module(effect, path):
        module = tf.Module()
        module.serve = tf.function(lambda x: (effect(x), x)[1], autograph=False)
        tf.saved_model.save(module, str(path), module.serve.get_concrete_function(tf.TensorSpec((None, 2))))

    for name, effect in effects.items():
        save_module(effect, tmp_path / name)
        with pytest.raises(InputError, match=f"uses {name}"):
            create_model(file=tmp_path / name)
    assert not list(tmp_path.glob("ran*"))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"class_name": "Dense", "module": "this", "config": {"units": 1}}, "requires custom classes"),
        ({"class_name": "function", "module": "builtins", "config": "print"}, "requires custom classes"),
        ({"class_name": "TFOpLambda", "config": {"function": "io.read_file"}}, "not allowed"),
        ({"class_name": "TensorFlowOpLayer", "config": {"node_def": {"op": "ReadFile"}}}, "ReadFile"),
        ({"class_name": "IntegerLookup", "config": {"vocabulary": "words.txt"}}, "another file"),
    ],
)
@run_in_framework_process("keras")
def test_external_references_are_rejected(layer, message, tmp_path):
    import h5py

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": [layer]})
    with pytest.raises(InputError, match=message):
        create_model(file=tmp_path / "a.h5")
    assert "this" not in sys.modules


@run_in_framework_process("keras")
def test_decompression_bombs_and_external_links_are_rejected(tmp_path):
    import h5py

    with zipfile.ZipFile(tmp_path / "a.keras", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("config.json", bytes(260 * 2**20))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("kernel", (2**20, 2**12), "f4", compression="gzip")
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["kernel"] = h5py.ExternalLink("a.h5", "kernel")
    for name, message in {"a.keras": "unpacks to", "a.h5": "unpacks to", "b.h5": "external link"}.items():
        with pytest.raises(InputError, match=message):
            create_model(file=tmp_path / name)


@pytest.mark.parametrize("name", ["a.keras", "a.h5"])
@run_in_framework_process("keras")
def test_wrong_shapes_and_truncated_files_are_reported(name, tmp_path):
    import keras

    path = tmp_path / name
    build_mlp(keras).save(path)
    with pytest.raises(InputError, match=r"wrong input shape.*\[4\].*\[5\]"):
        create_model(create_example_data(5), file=path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(InputError, match="truncated"):
        create_model(file=path)


@run_in_framework_process("keras")
def test_nan_weights_are_rejected(tmp_path):
    import keras

    network = build_mlp(keras)
    network.layers[0].bias.assign(np.full(5, np.nan))
    network.save(tmp_path / "a.keras")
    with pytest.raises(InputError, match="NaN"):
        create_model(file=tmp_path / "a.keras")


@run_in_framework_process("keras")
def test_dynamic_sizes_come_from_the_data(tmp_path):
    import keras

    keras.Sequential([keras.Input((None, 2)), keras.layers.GRU(3)]).save(tmp_path / "a.keras")
    assert create_model(create_example_data(6, 2), file=tmp_path / "a.keras").signature.inputs[0].shape == (
        6,
        2,
    )
    with pytest.raises(InputError, match="input_shape"):
        create_model(file=tmp_path / "a.keras")


@pytest.mark.parametrize("name", ["a.keras", "a.weights.h5"])
@run_in_framework_process("keras")
def test_a_subclassed_model_loads_strictly_through_its_factory(name, tmp_path):
    from trimkit.core import user_code

    network = user_code.import_object(f"{ZOO}:Subclassed")()
    network(np.zeros((1, 4), np.float32))
    (network.save if name == "a.keras" else network.save_weights)(tmp_path / name)
    source = {"factory": f"{ZOO}:Subclassed", "weights": tmp_path / name}

    model = save_and_reload(create_model(create_example_data(4), **source), tmp_path)

    assert_outputs_match(model, network)
    assert (model.signature.outputs[0].kind, model.signature.outputs[0].shape) == ("probabilities", (1,))
    for arguments in ({"width": 9}, {"custom_layer": False}):
        with pytest.raises(InputError, match="do not fit"):
            create_model(create_example_data(4), arguments=arguments, **source)
    with pytest.raises(InputError, match=r"Subclassed.*factory" if name == "a.keras" else "no model"):
        create_model(file=tmp_path / name)


@run_in_framework_process("keras")
def test_a_checkpoint_with_extra_layers_is_rejected(tmp_path):
    import keras

    stack = [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(3), keras.layers.Dense(3)]
    keras.Sequential(stack).save_weights(tmp_path / "a.weights.h5")
    with pytest.raises(InputError, match="do not fit"):
        create_model(factory=f"{ZOO}:build_lambda", weights=tmp_path / "a.weights.h5")


@run_in_framework_process("keras")
def test_model_directory_loads_without_source_file_and_with_another_backend(tmp_path):
    code = shutil.copy(ZOO, tmp_path / "moved_zoo.py")
    model = create_model(factory=f"{code}:build_lambda")
    (tmp_path / "model").mkdir()
    model.save(tmp_path / "model")
    code.unlink()
    script = (
        "import pathlib; from trimkit.adapters.keras import provider;"
        "model = provider.load_model(pathlib.Path('model'));"
        "print(model.predict(model.signature.create_example_inputs(2)).tolist())"
    )
    environment = os.environ | {"KERAS_BACKEND": "torch", "TF_USE_LEGACY_KERAS": "1"}
    stdout = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    np.testing.assert_allclose(
        json.loads(stdout), model.predict(model.signature.create_example_inputs(2)), atol=1e-6
    )


@pytest.mark.parametrize("name", ["build_signals", "Subclassed", "standard_layers"])
@run_in_framework_process("keras")
def test_in_memory_models_are_saved_unchanged(name, tmp_path):
    from trimkit.adapters.keras import provider

    zoo = runpy.run_path(str(ZOO))  # Defines classes that are not importable, as in a notebook.
    network = zoo["Subclassed"](custom_layer=False) if name == "standard_layers" else zoo[name]()
    data = create_example_data(8, 4) if name == "build_signals" else create_example_data(4)
    expected = network(data.inputs["x"] + 1)

    model = provider.create_model(provider.save_in_memory_model(network, data, tmp_path), data, seed=0)

    assert_outputs_match(model, network)
    np.testing.assert_array_equal(network(data.inputs["x"] + 1), expected)
    assert name == "Subclassed" or model.network.trainable_weights


@run_in_framework_process("keras")
def test_pretrained_models(tmp_path):
    import keras

    from trimkit.adapters.keras import provider

    def build_application(input_shape, weights, classes=1000, include_top=True):
        x = keras.Input(input_shape)
        initializer = "ones" if weights else "zeros"
        y = keras.layers.GlobalAveragePooling2D()(
            keras.layers.Conv2D(2, 1, kernel_initializer=initializer)(x)
        )
        return keras.Model(x, keras.layers.Dense(classes)(y) if include_top else y)

    def fail_download(**_):
        raise Exception("URL fetch failure")

    with mock.patch.object(keras.applications, "MobileNetV2", build_application):
        model = create_model(pretrained="keras:MobileNetV2", num_classes=3)
        assert (model.signature.inputs[0].shape, model.signature.outputs[0].shape) == ((224, 224, 3), (3,))
        assert model.network.get_weights()[0].all()
        model.network.save_weights(tmp_path / "a.weights.h5")
        reloaded = create_model(
            pretrained="keras:MobileNetV2", num_classes=3, weights=tmp_path / "a.weights.h5"
        )
        assert_outputs_match(reloaded, model.network)
    with (
        mock.patch.object(keras.applications, "VGG16", fail_download),
        pytest.raises(InputError, match="download"),
    ):
        create_model(pretrained="keras:VGG16")
    with pytest.raises(InputError, match="MobileNetV2"):
        create_model(pretrained="keras:Unknown")
    for name, module in {"ResNet50": "resnet", "DenseNet121": "densenet", "Xception": "xception"}.items():
        normalize = provider.get_preprocessing_steps(f"keras:{name}")[-1]["normalize"]
        pixel = np.float32([10, 100, 200])
        expected = getattr(keras.applications, module).preprocess_input(pixel.reshape(1, 1, 3).copy()).ravel()
        actual = (pixel - normalize["mean"]) / normalize["std"]
        np.testing.assert_allclose(actual[::-1] if name == "ResNet50" else actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "data", "scale", "accuracy"),
    [
        ("cifar10_resnet8.h5", "cifar10.npz", 1, 0.8719),
        ("mnist_lstm.h5", "mnist.npz", 1 / 255, 0.9746),
        ("fashion_cnn.keras", None, None, None),
        ("jets_mlp.h5", None, None, None),
        ("wake_words_mobilenet.h5", None, None, None),
        ("keyword_spotting_savedmodel", None, None, None),
    ],
)
@run_in_framework_process("keras")
def test_published_models_load_and_score(name, data, scale, accuracy, assets):
    model = create_model(file=assets / "models" / name)
    assert model.network.trainable_weights
    assert model.signature.outputs[0].kind == "probabilities"
    if data:
        with np.load(assets / "data" / data) as arrays:
            images, labels = arrays["x_test"], arrays["y_test"].ravel()
        scores = [
            model.predict(model.signature.bind_inputs({"x": part * scale})) for part in np.split(images, 50)
        ]
        assert np.mean(np.concatenate(scores).argmax(1) == labels) == pytest.approx(accuracy, abs=3e-4)
