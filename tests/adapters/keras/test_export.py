import os
from collections import Counter

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.keras_helpers import ZOO, create_model

from trimkit.core.errors import InputError, StageError


def export_and_verify(model, format_name, directory, batch_sizes=(1, 4)):
    """Export `model`, compare the file's outputs with the model's, and return the operator counts."""
    import onnx
    import onnxruntime
    from ai_edge_litert.interpreter import Interpreter

    path = directory / f"model.{format_name}"
    signature = model.export(format_name, path)
    assert not any(spec.channels_first for spec in signature.inputs)
    for batch_size in batch_sizes:
        batch = signature.create_example_inputs(batch_size, seed=batch_size)
        feed = {spec.name: array for spec, array in zip(signature.inputs, batch, strict=True)}
        if format_name == "onnx":
            (actual,) = onnxruntime.InferenceSession(path).run(None, feed)
        else:
            (actual,) = Interpreter(str(path)).get_signature_runner()(**feed).values()
        np.testing.assert_allclose(
            actual[:, None] if actual.ndim == 1 else actual, model.predict(batch), rtol=1e-4, atol=1e-4
        )
    if format_name == "onnx":
        return Counter(node.op_type for node in onnx.load(path).graph.node)
    return Counter(op["op_name"] for op in Interpreter(str(path))._get_ops_details())


@pytest.mark.parametrize(
    "name", ["activations", "images", "volumes", "signals", "recurrent", "text", "channels_first"]
)
@run_in_framework_process("keras")
def test_every_standard_layer_converts_with_dynamic_batch_size(name, tmp_path):
    model = create_model(factory=f"{ZOO}:build_{name}")
    operators = export_and_verify(model, "tflite", tmp_path) + export_and_verify(model, "onnx", tmp_path)
    assert not [op for op in operators if op.startswith(("Flex", "VAR_", "WHILE", "Loop", "SPACE_TO_BATCH"))]
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "model.tflite"}


@run_in_framework_process("keras without oneDNN")
def test_batch_size_is_dynamic_without_onednn(tmp_path):
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    for name in ("images", "channels_first"):
        export_and_verify(create_model(factory=f"{ZOO}:build_{name}"), "tflite", tmp_path)


@run_in_framework_process("keras")
def test_resnet_converts_to_folded_operators(tmp_path):
    model = create_model(architecture="resnet20")
    rng = np.random.default_rng(0)
    for weight in model.network.weights:
        if weight.ndim == 1:
            weight.assign(rng.uniform(0.5, 1, weight.shape))
    tflite, onnx = (export_and_verify(model, name, tmp_path) for name in ("tflite", "onnx"))
    assert tflite == {"CONV_2D": 19, "ADD": 9, "MAX_POOL_2D": 2, "PAD": 4, "MEAN": 1, "FULLY_CONNECTED": 1}
    assert (onnx["Conv"], onnx["Transpose"], onnx["GlobalAveragePool"], onnx["Mul"]) == (19, 1, 1, 0)


@run_in_framework_process("keras")
def test_fixed_batch_model_exports_with_batch_size_one(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    model = create_model(factory=f"{ZOO}:build_fixed_batch")
    model.export("tflite", tmp_path / "model.tflite")
    (details,) = Interpreter(str(tmp_path / "model.tflite")).get_input_details()
    assert list(details["shape_signature"]) == [1, 4]


@run_in_framework_process("keras")
def test_loops_convert(tmp_path):
    import keras

    for name, steps in {"saved": 3, "long.keras": 130}.items():
        network = keras.Sequential([keras.Input((steps, 2)), keras.layers.GRU(2, return_sequences=True)])
        (network.export if name == "saved" else network.save)(tmp_path / name)
    saved_model = create_model(file=str(tmp_path / "saved"))
    assert export_and_verify(saved_model, "tflite", tmp_path, batch_sizes=[1])["WHILE"] == 1
    assert export_and_verify(create_model(file=str(tmp_path / "long.keras")), "onnx", tmp_path)["Loop"] == 1


@run_in_framework_process("keras")
def test_a_mobile_block_needs_one_transpose(tmp_path):
    operators = export_and_verify(create_model(factory=f"{ZOO}:build_mobile"), "onnx", tmp_path)
    counts = [operators[name] for name in ("Transpose", "HardSwish", "GlobalAveragePool", "Conv")]
    assert counts == [1, 1, 2, 3]


@pytest.mark.parametrize("format_name", ["tflite", "onnx"])
@run_in_framework_process("keras")
def test_error_names_the_unsupported_operator(format_name, tmp_path):
    with pytest.raises(StageError, match="Digamma"):
        create_model(factory=f"{ZOO}:build_unconvertible").export(format_name, tmp_path / "model")


@pytest.mark.parametrize("custom_layer", [False, True])
@run_in_framework_process("keras")
def test_a_subclassed_model_exports_in_inference_mode(custom_layer, tmp_path):
    from trimkit.adapters.keras import provider

    model = create_model(
        factory=f"{ZOO}:Subclassed", arguments={"custom_layer": custom_layer}, input_shape=[4]
    )
    export_and_verify(model, "tflite", tmp_path)
    signature = model.export("native", tmp_path / "model.keras")
    batch = signature.create_example_inputs(3)
    native = provider.load_native_model(tmp_path / "model.keras", signature)
    np.testing.assert_allclose(native.predict(batch), model.predict(batch), atol=1e-6)
    assert (tmp_path / "model.source").exists() == custom_layer


@run_in_framework_process("keras")
def test_native_files_are_described_layer_by_layer(tmp_path):
    import keras

    from trimkit.adapters.keras import inspection

    layers = keras.layers
    stack = [layers.Conv1D(4, 3, name="conv"), layers.LSTM(2, name="lstm"), layers.Dense(3, name="head")]
    network = keras.Sequential([keras.Input((7, 2)), *stack])
    stack[-1].kernel.assign([[0, 0, 0], [1, 1, 1]])
    network.save(tmp_path / "model.keras")

    descriptions = inspection.describe_layers(
        tmp_path / "model.keras", create_model(file=str(tmp_path / "model.keras")).signature
    )

    actual = [(info["kind"], info["macs"], weights.size) for info, weights in descriptions]
    assert actual == [
        ("conv", 24 * 5, 24),
        ("recurrent", 32 * 5, 32),
        ("recurrent", 16 * 5, 16),
        ("dense", 6, 6),
    ]
    assert descriptions[-1][0]["sparsity"] == 0.5


@pytest.mark.parametrize("file_name", ["model.keras", "saved_model"])
@run_in_framework_process("keras")
def test_integer_lookups_convert(file_name, tmp_path):
    import keras
    from keras import layers
    from support.torch_helpers import run_file

    vocabulary, codes = [70, -5, 2**40, 2**40 + 1, 300], keras.Input((3,), dtype="int64", name="codes")
    embedded = layers.Embedding(7, 2)(layers.IntegerLookup(vocabulary=vocabulary, num_oov_indices=2)(codes))
    modes = ("multi_hot", "count", "one_hot")
    encoded = [layers.IntegerLookup(vocabulary=vocabulary, output_mode=mode)(codes) for mode in modes]
    features = [layers.Flatten()(keras.ops.cast(x, "float32")) for x in (embedded, *encoded)]
    network = keras.Model(codes, layers.Dense(4)(layers.Concatenate()(features)))
    (network.save if file_name == "model.keras" else network.export)(tmp_path / file_name)
    model = create_model(file=str(tmp_path / file_name))
    batch = np.random.default_rng(0).choice([*vocabulary, -9, 12, 2**40 + 2], (32, 3))

    for format_name in ("onnx", "tflite"):
        path = tmp_path / f"model.{format_name}"
        actual = run_file(path, model.export(format_name, path), [batch])
        np.testing.assert_allclose(actual, network(batch), atol=1e-5)


@pytest.mark.parametrize(("name", "shape"), [("argmax", (4, 4, 3)), ("argmin", (6,))])
@run_in_framework_process("keras")
def test_index_outputs_convert(name, shape, tmp_path):
    import keras

    x = keras.Input(shape)
    keras.Model(x, getattr(keras.ops, name)(keras.layers.Dense(5)(x), axis=-1)).save(tmp_path / "model.keras")
    model = create_model(file=str(tmp_path / "model.keras"))

    assert (model.signature.outputs[0].kind, model.signature.outputs[0].dtype) == ("values", "int32")
    assert export_and_verify(model, "tflite", tmp_path)[f"ARG_{name[3:].upper()}"] == 1
    assert export_and_verify(model, "onnx", tmp_path)[f"Arg{name[3:].title()}"] == 1


@pytest.mark.parametrize("file_name", ["model.keras", "saved_model"])
@run_in_framework_process("keras")
def test_stateful_layers_are_rejected_by_name(file_name, tmp_path):
    import keras
    import tensorflow as tf

    network = keras.Sequential(
        [keras.Input(batch_shape=(1, 3, 2)), keras.layers.LSTM(2, stateful=True, name="memory")]
    )
    if file_name == "model.keras":
        network.save(tmp_path / file_name)
    else:
        network.export(tmp_path / file_name, input_signature=[tf.TensorSpec((1, 3, 2))])

    with pytest.raises(InputError, match=r"memory.*stateful=False"):
        create_model(file=str(tmp_path / file_name))
