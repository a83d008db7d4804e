"""Keras models keep their named outputs and dynamic axes in every format."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.in_process import compress_in_process, get_artifacts_by_name
from support.keras_helpers import create_model

from trimkit.adapters.protocols.provider import ExampleData
from trimkit.core.errors import InputError


def create_example_data(**shapes):
    return ExampleData({name: np.zeros((2, *shape), np.float32) for name, shape in shapes.items()}, None)


def load_in_memory_model(network, data, directory, dynamic_axes=None):
    from trimkit.adapters.keras import provider

    data = replace(data, dynamic_axes=dynamic_axes or {})
    options = provider.save_in_memory_model(network, data, directory)
    model = create_model(data, file=options.file, dynamic_axes=data.dynamic_axes)
    (directory / "saved").mkdir()
    model.save(directory / "saved")
    return provider.load_model(directory / "saved")


def export_and_compare(model, network, path, sizes=({},), batch_size=2):
    """Compare the file on its bare runtime with the eager `network`, and return the file's signature."""
    import keras
    import onnxruntime
    from ai_edge_litert.interpreter import Interpreter

    signature = model.export(path.suffix[1:], path)
    names = [spec.name for spec in signature.outputs]
    for axis_sizes in sizes:
        batch = signature.resize_axes(axis_sizes).create_example_inputs(batch_size)
        feed = {spec.name: array for spec, array in zip(signature.inputs, batch, strict=True)}
        if path.suffix == ".onnx":
            session = onnxruntime.InferenceSession(path)
            assert [output.name for output in session.get_outputs()] == names
            outputs = session.run(None, feed)
        else:
            outputs = map(Interpreter(str(path)).get_signature_runner()(**feed).get, names)
        expected_outputs = keras.tree.flatten(network(batch if len(batch) > 1 else batch[0]))
        for actual, expected in zip(outputs, expected_outputs, strict=True):
            np.testing.assert_allclose(actual, expected.numpy(), atol=1e-4, strict=True)
    return signature


@run_in_framework_process("keras")
def test_outputs_keep_their_order_shapes_and_dtypes(tmp_path):
    import keras
    from keras import layers, ops

    x = keras.Input((6,), name="x")
    scores = layers.Dense(3, "softmax", name="scores")(x)
    boxes = layers.Dense(4, name="boxes")(x)
    extras = {"index": ops.argmax(scores, -1), "mask": ops.greater(boxes, 0), "total": ops.sum(boxes, 0)}
    network = keras.Model(x, [scores, boxes, scores, x, extras])

    model = load_in_memory_model(network, create_example_data(x=(6,)), tmp_path)

    assert [(x.name, x.shape, x.dtype, x.kind, x.is_batched) for x in model.signature.outputs] == [
        ("scores", (3,), "float32", "probabilities", True),
        ("boxes", (4,), "float32", "logits", True),
        ("scores_1", (3,), "float32", "probabilities", True),
        ("x_1", (6,), "float32", "values", True),
        ("index", (1,), "int32", "values", True),
        ("mask", (4,), "bool", "values", True),
        ("total", (4,), "float32", "values", False),
    ]
    for name in ("model.onnx", "model.tflite"):
        export_and_compare(model, network, tmp_path / name)


@run_in_framework_process("keras")
def test_custom_model_keeps_output_order_and_value_dependent_sizes(tmp_path):
    import keras
    import tensorflow as tf

    class Selector(keras.Model):
        def call(self, x):
            return x * 2, {"positive": tf.boolean_mask(x, x > 0)}, x + 1

    network = Selector()
    network(np.zeros((1, 6), np.float32))

    model = load_in_memory_model(network, create_example_data(x=(6,)), tmp_path, {"x": {1: "length"}})

    assert [(x.name, x.dynamic_axes, x.is_batched) for x in model.signature.outputs] == [
        ("output_0", {0: "length"}, True),
        ("positive", {0: "positive_count_0"}, False),
        ("output_2", {0: "length"}, True),
    ]
    export_and_compare(model, network, tmp_path / "model.onnx", ({}, {"length": 11}))


@pytest.mark.parametrize(("library", "file_name"), [("keras", "saved_model"), ("tf_keras", "model.h5")])
@run_in_framework_process("keras")
def test_dictionary_outputs_load_from_files(library, file_name, tmp_path):
    keras = __import__(library)
    x = keras.Input((4,))
    network = keras.Model(x, {"size": keras.layers.Dense(2)(x), "kind": keras.layers.Dense(3, "sigmoid")(x)})
    (network.export if file_name == "saved_model" else network.save)(tmp_path / file_name)

    model = create_model(file=tmp_path / file_name)

    batch = model.signature.create_example_inputs(3)
    assert [x.name for x in model.signature.outputs] == ["kind", "size"]
    assert model.signature.outputs[0].kind == "probabilities"
    for spec, actual in zip(model.signature.outputs, model.predict_outputs(batch), strict=True):
        np.testing.assert_allclose(actual, network(batch[0])[spec.name], atol=1e-5)


def build_unet(size):
    import keras
    from keras import layers

    image = keras.Input((size, size, 2), name="image")
    encoder = keras.Sequential([keras.Input((size, size, 2)), layers.Conv2D(3, 3, 2, "same")])
    features = layers.Conv2D(3, 3, padding="same", dilation_rate=2)(encoder(image))
    transposed = layers.Conv2DTranspose(2, 3, 2, "same")(features)
    merged = layers.Concatenate()([image, transposed, layers.UpSampling2D()(features)])
    anchors = layers.Reshape((-1, 3))(layers.MaxPooling2D(32, padding="same")(features))
    return keras.Model(image, {"mask": layers.Conv2D(3, 1, activation="softmax")(merged), "anchors": anchors})


@pytest.mark.parametrize(("size", "file_name"), [(None, "model.tflite"), (8, "model.onnx")])
@run_in_framework_process("keras")
def test_declared_and_freed_image_sizes_stay_dynamic(size, file_name, tmp_path):
    import keras

    network, reference = build_unet(size), build_unet(None)
    reference.set_weights(network.get_weights())
    axes = size and {"image": {1: "height", 2: "width"}}
    model = load_in_memory_model(network, create_example_data(image=(8, 8, 2)), tmp_path, axes)

    sizes = ({}, {"height": 70, "width": 6}, {"height": 4, "width": 130})
    signature = export_and_compare(model, reference, tmp_path / file_name, sizes)

    assert signature.inputs[0].dynamic_axes == signature.outputs[1].dynamic_axes == {0: "height", 1: "width"}
    assert list(signature.outputs[0].dynamic_axes) == [0]
    model.export("native", tmp_path / "native.keras")
    assert keras.saving.load_model(tmp_path / "native.keras").inputs[0].shape == (None, None, None, 2)


@run_in_framework_process("keras")
def test_attention_keeps_tied_and_independent_lengths(tmp_path):
    import keras
    from keras import layers

    inputs = [keras.Input((None, 4), name=name) for name in ("tokens", "positions", "memory")]
    x = inputs[0] + inputs[1]
    x = layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
    x = layers.MultiHeadAttention(2, 2)(x, inputs[2])
    network = keras.Model(inputs, layers.TimeDistributed(layers.Dense(3))(x))
    data = create_example_data(tokens=(5, 4), positions=(5, 4), memory=(5, 4))
    model = load_in_memory_model(network, data, tmp_path)

    for name in ("model.onnx", "model.tflite"):
        signature = export_and_compare(model, network, tmp_path / name, ({}, {"length": 7, "length_2": 3}))
        names = [spec.dynamic_axes[0] for spec in (*signature.inputs, *signature.outputs)]
        assert names == ["length", "length", "length_2", "length"]


@run_in_framework_process("keras")
def test_recurrent_length_stays_dynamic(tmp_path):
    import keras

    network = keras.Sequential([keras.Input((None, 2), name="x"), keras.layers.GRU(3, return_sequences=True)])
    model = load_in_memory_model(network, create_example_data(x=(4, 2)), tmp_path)

    for name, batch_size in {"model.onnx": 2, "model.tflite": 1}.items():
        signature = export_and_compare(model, network, tmp_path / name, ({}, {"length": 9}), batch_size)
        assert signature.dynamic_sizes == {"length": 4}


@run_in_framework_process("keras")
def test_two_head_recurrent_model_compresses(tmp_path):
    import keras
    import onnxruntime

    x = keras.Input((None, 32), name="x")
    state = keras.layers.GRU(64)(x)
    heads = {"kind": keras.layers.Dense(3, "softmax")(state), "size": keras.layers.Dense(2)(state)}
    network = keras.Model(x, heads)
    samples = np.random.default_rng(0).standard_normal((64, 9, 32), np.float32)
    np.savez(tmp_path / "data.npz", x=samples[:, :6])

    results = compress_in_process(network, tmp_path / "data.npz", tmp_path / "out", format="onnx")

    source, quantized = map(get_artifacts_by_name(results).get, ("source.onnx", "quantized.onnx"))
    assert quantized["bytes"] < 0.5 * source["bytes"]
    session = onnxruntime.InferenceSession(tmp_path / "out" / quantized["path"])
    for name, expected in network(samples).items():
        error = session.run([name], {"x": samples})[0] - expected
        assert np.std(error) < 0.1 * np.std(expected)


@run_in_framework_process("keras")
def test_full_integer_fixes_a_recurrent_length(tmp_path):
    import keras
    from ai_edge_litert.interpreter import Interpreter

    network = keras.Sequential([keras.Input((None, 4)), keras.layers.SimpleRNN(4)])
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).standard_normal((64, 2, 4), np.float32))
    settings = {"stages.quantized.full_integer": True}

    compress_in_process(network, tmp_path / "data.npz", tmp_path / "out", format="tflite", settings=settings)

    (details,) = Interpreter(str(tmp_path / "out/keras/quantized.tflite")).get_input_details()
    assert (list(details["shape_signature"][1:]), details["dtype"]) == ([2, 4], np.int8)


@run_in_framework_process("keras")
def test_tflite_fixes_an_axis_that_it_cannot_keep(tmp_path):
    import keras

    network = keras.Sequential([keras.Input((None, 4, 4, 1), name="x"), keras.layers.MaxPooling3D()])
    model = load_in_memory_model(network, create_example_data(x=(6, 4, 4, 1)), tmp_path)

    signature = export_and_compare(model, network, tmp_path / "model.tflite")

    assert model.signature.outputs[0].dynamic_axes
    assert (signature.inputs[0].fixed_axes, signature.dynamic_sizes) == ({0: "depth"}, {})
    assert not signature.outputs[0].dynamic_axes


@run_in_framework_process("keras")
def test_axes_that_cannot_be_freed_are_rejected(tmp_path):
    import keras

    network = keras.Sequential([keras.Input((4, 2), name="x"), keras.layers.Flatten(), keras.layers.Dense(3)])
    network.save(tmp_path / "model.keras")
    network.export(tmp_path / "saved_model")

    for file_name, axes, message in [
        ("model.keras", {"x": {1: "length"}}, r"dynamic_axes` frees \['length'\]"),
        ("model.keras", {"y": {1: "length"}}, r"'y', but the model's inputs are \['x'\]"),
        ("model.keras", {"x": {3: "length"}}, "axis 3 of 'x'"),
        ("model.keras", {"x": {1: "length", 2: "length"}}, "sizes 4 and 2"),
        ("saved_model", {"x": {1: "length"}}, "SavedModel fixes its size at 4"),
    ]:
        with pytest.raises(InputError, match=message):
            create_model(file=tmp_path / file_name, dynamic_axes=axes)


@run_in_framework_process("keras")
def test_traces_contain_no_cudnn_operations_with_a_gpu(tmp_path):
    import keras
    from keras.src.backend.tensorflow import rnn

    from trimkit.adapters.keras.loading.signature import trace_function

    keras.Sequential([keras.Input((3, 2)), keras.layers.LSTM(2)]).save(tmp_path / "model.keras")
    with mock.patch.object(rnn, "_is_gpu_available", return_value=True):
        model = create_model(file=tmp_path / "model.keras")
        training_graph = trace_function(model.forward, model.signature.inputs).graph
        graphs = [model.freeze(model.signature.inputs, None, steps) for steps in (0, math.inf)]
        assert model.predict(model.signature.create_example_inputs(2)).shape == (2, 2)

    assert "CudnnRNN" in str(training_graph.as_graph_def())
    assert not any("CudnnRNN" in str(graph.graph_def) for graph in graphs)
