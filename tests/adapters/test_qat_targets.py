"""QAT trains with the scales and zero points that the target's file will have."""

import numpy as np
from support.framework_process import run_in_framework_process
from support.keras_helpers import create_model
from support.torch_helpers import create_zoo_model

from trimkit.adapters import get_frameworks
from trimkit.algorithms.quantization.weight_rounding import recover_scales
from trimkit.options.quantize import QuantizeOptions


def finalize_qat(framework, model, target, **options):
    batches, options = [model.signature.create_example_inputs(16)], QuantizeOptions(mode="qat", **options)
    return get_frameworks()[framework].qat.prepare_qat(model, batches, options, target).finalize()


def assert_has_one_scale(weight):
    integers = weight / recover_scales(weight, 127, 8, is_per_tensor=True)[0]
    np.testing.assert_allclose(integers, np.rint(integers), atol=1e-2)


def assert_activations_follow_the_recipe(framework, model):
    _, portable = finalize_qat(framework, model, "portable")
    _, int16 = finalize_qat(framework, model, "cpu", activation_bits=16)
    assert {(qparams.bits, qparams.is_symmetric) for _, qparams in portable.qparams} == {(8, True)}
    assert {qparams.bits for _, qparams in int16.qparams} == {16}


def build_normalized_mlp():
    import keras

    gamma = keras.initializers.RandomUniform(-3, 3, seed=0)
    layers = [keras.layers.Dense(16), keras.layers.BatchNormalization(gamma_initializer=gamma)]
    return keras.Sequential([keras.Input((8,)), *layers, keras.layers.ReLU(), keras.layers.Dense(4)])


@run_in_framework_process("keras")
def test_keras_quantizers_follow_the_target():
    model = create_model(factory=f"{__file__}:build_normalized_mlp")

    hidden, norm, _, head = finalize_qat("keras", model, "tflite_micro")[0].network.layers

    assert_has_one_scale(hidden.kernel.numpy() * norm.gamma.numpy())
    assert_has_one_scale(head.kernel.numpy())
    assert_activations_follow_the_recipe("keras", model)


@run_in_framework_process("torch")
def test_torch_quantizers_follow_the_target():
    model = create_zoo_model("Small")

    finalized, _ = finalize_qat("torch", model, "tflite_micro")

    assert_has_one_scale(finalized.network.get_submodule("head").weight.detach().numpy())
    assert_activations_follow_the_recipe("torch", model)
