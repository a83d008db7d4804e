import functools

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.keras_helpers import ZOO, create_model

from trimkit.adapters.protocols.training import StepBlock, TrainerSettings
from trimkit.algorithms.quantization.learned_parameters import compute_fingerprint
from trimkit.algorithms.quantization.weight_rounding import recover_scales
from trimkit.algorithms.training.losses import LossTerm
from trimkit.core.errors import InputError
from trimkit.options.quantize import QuantizeOptions


@functools.cache
def load_digit_images():
    """Return unnormalized images and their labels."""
    from sklearn.datasets import load_digits

    data = load_digits()
    return (data.images[..., None] * 16).astype(np.float32), data.target


def train_model(model, step_count, learning_rate, masks=None):
    from trimkit.adapters.keras.training import trainer as training

    images, labels = load_digit_images()
    indices = np.random.default_rng(0).integers(0, 1400, (step_count, 32))
    terms = (LossTerm(0, "cross_entropy", model.signature.outputs[0].kind, 10),)
    with training.open_trainer(
        model, TrainerSettings(terms, "adam", 0.9, 0, 0, "medium", step_count)
    ) as trainer:
        trainer.set_masks(masks or {})
        trainer.train_block(
            StepBlock(
                0,
                np.full(step_count, learning_rate, np.float32),
                [images[indices]],
                [[labels[indices]]],
                None,
                0,
            )
        )


@functools.cache
def get_trained_model():
    model = create_model(factory=f"{ZOO}:build_residual")
    train_model(model, 200, 1e-2)
    return model


def compute_accuracy(model):
    images, labels = load_digit_images()
    return np.mean(model.predict([images[1400:]]).argmax(1) == labels[1400:])


def prepare_qat(model, batch=None, **options):
    from trimkit.adapters.keras.quantization import qat

    batches = iter([batch or [load_digit_images()[0][:200]]])
    return qat.prepare_qat(model, batches, QuantizeOptions(mode="qat", **options))


def is_quantized(weight, *max_magnitudes):
    """Return whether each channel is a scaled integer vector whose peak is one of `max_magnitudes`."""
    rows = weight.reshape(len(weight), -1)
    quantized_values = (
        rows / np.maximum(np.abs(rows).max(1, keepdims=True), 1e-20) * np.reshape(max_magnitudes, (-1, 1, 1))
    )
    return np.abs(quantized_values - np.rint(quantized_values)).max(2).min(0).max() < 1e-3


@run_in_framework_process("keras")
def test_qat_recovers_accuracy_and_keeps_zeros_and_statistics():
    from trimkit.adapters.keras.pruning import kernels

    source = get_trained_model()
    original_weights = source.network.get_weights()
    mask = np.random.default_rng(0).random((24, 72)) < 0.5
    model = prepare_qat(source, weight_bits=3, activation_bits=3)
    train_model(model, 1, 0, {"hidden": mask})
    initial_accuracy, initial_qparams = compute_accuracy(model), model.finalize()[1].qparams

    train_model(model, 300, 1e-3, {"hidden": mask})
    finalized, learned = model.finalize()

    assert compute_accuracy(model) > initial_accuracy + 0.02
    weights = {name: kernel.weight for name, kernel in kernels.get_kernels(finalized).items()}
    assert all(is_quantized(weight, 3, 4) for weight in weights.values())
    assert not weights["hidden"][~mask].any()
    assert [qparams.bits for _, qparams in learned.qparams] == [8, 3, 8, 3, 8]
    assert all(
        new.scale != old.scale for (_, new), (_, old) in zip(learned.qparams, initial_qparams, strict=True)
    )
    for old, unchanged, new in zip(
        original_weights, source.network.weights, finalized.network.weights, strict=True
    ):
        np.testing.assert_array_equal(old, unchanged)
        assert not new.name.startswith("moving") or np.array_equal(old, new)


@run_in_framework_process("keras")
def test_conversion_preserves_learned_qparams_and_weights(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    finalized, learned = prepare_qat(get_trained_model()).finalize()
    finalized.export("tflite", tmp_path / "a.tflite")

    runtime = Interpreter(str(tmp_path / "a.tflite"), experimental_preserve_all_tensors=True)
    runtime.allocate_tensors()
    source = runtime.get_input_details()[0]["index"]
    runtime.set_tensor(source, learned.probe[0])
    runtime.invoke()
    operators = [op for op in runtime._get_ops_details() if op["op_name"] != "DELEGATE"]
    tensors = {op["op_name"] + str(op["index"]): op["outputs"][0] for op in operators[:-1]} | {
        "input": source
    }
    matched = learned.match_tensors(
        {name: compute_fingerprint(runtime.get_tensor(index)) for name, index in tensors.items()}
    )
    assert {name.rstrip("0123456789") for name in tensors.keys() - matched.keys()} == {
        "MAX_POOL_2D",
        "RESHAPE",
    }
    assert set(matched.values()) == {qparams for _, qparams in learned.qparams}
    assert is_quantized(runtime.get_tensor(operators[0]["inputs"][1]), 63)


@run_in_framework_process("keras")
def test_4_bit_weights_stay_in_range_after_folding_negative_scales(tmp_path):
    import keras
    import onnx

    layers, signs = keras.layers, np.tile(np.float32([1, -1]), 8)
    norm = layers.BatchNormalization()
    stack = [layers.Dense(16), norm, layers.ReLU(), layers.Dense(16), layers.Rescaling(-1.0), layers.ReLU()]
    network = keras.Sequential([keras.Input((256,)), *stack, layers.Dense(64)])
    norm.gamma.assign(signs)
    rng = np.random.default_rng(0)
    for layer in (network.layers[0], network.layers[3], network.layers[6]):
        layer.kernel.assign(rng.laplace(size=layer.kernel.shape))
    network.save(tmp_path / "model.keras")
    source = create_model(file=tmp_path / "model.keras")

    finalized, _ = prepare_qat(source, source.signature.create_example_inputs(8), weight_bits=4).finalize()
    finalized.export("onnx", tmp_path / "model.onnx")

    minima = {}
    for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer:
        if (weight := onnx.numpy_helper.to_array(tensor).T).ndim == 2:
            quantized = weight / recover_scales(weight, 7, 4)[:, None]
            np.testing.assert_allclose(quantized, np.rint(quantized).clip(-8, 7), atol=1e-2)
            minima[weight.shape] = np.rint(quantized).min(1)
    assert minima[16, 256][signs > 0].min() == minima[16, 256][signs < 0].min() == -8
    assert minima[16, 16].min() == -7  # The sign of the folded factor is unknown during training.


@run_in_framework_process("keras")
def test_excluded_layers_keep_float_weights():
    from trimkit.adapters.keras.pruning import kernels

    finalized, learned = prepare_qat(get_trained_model(), exclude=["stem"]).finalize()
    assert [name for name, k in kernels.get_kernels(finalized).items() if not is_quantized(k.weight, 63)] == [
        "stem/first",
        "depthwise",
    ]
    assert compute_fingerprint(learned.probe[0]) not in [values for values, _ in learned.qparams]


@pytest.mark.parametrize("name", ["Subclassed", "build_text", "build_signals"])
@run_in_framework_process("keras")
def test_qat_simulates_subclassed_and_functional_models(name):
    import tensorflow as tf

    source = create_model(factory=f"{ZOO}:{name}", **({"input_shape": [4]} if name == "Subclassed" else {}))
    batch = source.signature.create_example_inputs(16)
    model = prepare_qat(source, batch)

    expected = source.predict(batch)
    assert 0 < np.abs(model.predict(batch) - expected).max() < 0.1 * np.abs(expected).max()
    assert 0 < np.abs(model.finalize()[0].predict(batch) - expected).max() < 0.1 * np.abs(expected).max()
    with tf.GradientTape() as tape:
        outputs = model.forward(batch, training=True)
    weights = [variable.value for variable in model.network.trainable_variables]
    assert all(gradient is not None for gradient in tape.gradient(outputs, weights))


@pytest.mark.parametrize("method", ["auto", "zeroq", "noise"])
@run_in_framework_process("keras")
def test_synthetic_samples_match_the_data_scale(method, tmp_path):
    from trimkit.adapters.keras.data_free import synthesis

    settings = synthesis.KerasSynthesisSettings(max_steps=100)
    samples = synthesis.synthesize_samples(get_trained_model(), method, 40, 600, 0, tmp_path, settings)

    (images,), real_images = samples.inputs, load_digit_images()[0]
    assert (images.shape, samples.shallow_features.shape, samples.deep_features.shape) == (
        (40, 8, 8, 1),
        (40, 8),
        (40, 24),
    )
    assert images.mean() == pytest.approx(real_images.mean(), abs=0.3 * float(real_images.std()))
    assert images.std() == pytest.approx(real_images.std(), rel=0.3)
    np.testing.assert_array_equal(samples.labels, get_trained_model().predict([images]).argmax(1))
    assert method != "auto" or len(set(samples.labels)) == 10
    assert (
        compute_accuracy(prepare_qat(get_trained_model(), [images]))
        > compute_accuracy(get_trained_model()) - 0.01
    )


@run_in_framework_process("keras")
def test_synthesis_without_batch_norm_adds_a_note_and_resumes(tmp_path):
    from trimkit.adapters.keras.data_free import synthesis
    from trimkit.core import progress

    events, model = [], create_model(factory=f"{ZOO}:build_lambda")
    progress.set_listener(events.append)
    first = synthesis.synthesize_samples(model, "auto", 64, 600, 0, tmp_path)
    max(tmp_path.iterdir()).unlink()
    second = synthesis.synthesize_samples(model, "auto", 64, 0, 0, tmp_path)

    assert set(first.labels) == {0, 1, 2}
    np.testing.assert_array_equal(first.inputs[0][:32], second.inputs[0][:32])
    assert not np.array_equal(first.inputs[0][32:], second.inputs[0][32:])
    assert any("no BatchNorm" in event["text"] for event in events)
    with pytest.raises(InputError, match="words"):
        synthesis.synthesize_samples(create_model(factory=f"{ZOO}:build_text"), "auto", 8, 1, 0, tmp_path)
