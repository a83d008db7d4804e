import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimkit.algorithms.layer import LayerGeometry, LinearLayer
from trimkit.algorithms.least_squares import LeastSquaresSolver
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.algorithms.quantization.plan import LayerWeights, QuantizationPlan
from trimkit.algorithms.quantization.weight_rounding import (
    quantize_gptq,
    quantize_round_to_nearest,
    recover_scales,
)

seeds = st.integers(0, 2**32 - 1)
bit_widths = st.integers(2, 8)
any_qparams = st.builds(
    QuantizationParameters.from_range, st.floats(-1e3, 0), st.floats(1e-3, 1e3), bit_widths
)


def create_heavy_tailed(seed, shape, sparsity=0.0):
    rng = np.random.default_rng(seed)
    return (rng.standard_t(3, shape) * (rng.random(shape) >= sparsity)).astype(np.float32)


def create_hessian(seed, size):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(400, 4)) @ rng.normal(size=(4, size)) + 0.2 * rng.normal(size=(400, size))
    return (inputs.T @ inputs / 400).astype(np.float32)[None]


@given(any_qparams, seeds)
def test_qparams_represent_zero_and_round_to_nearest(qparams, seed):
    values = np.random.default_rng(seed).uniform(*qparams.bounds, 200).astype(np.float32)
    rounded = qparams.fake_quantize(values)
    assert qparams.fake_quantize(np.zeros(1, np.float32)) == 0
    assert np.abs(rounded - values).max() <= qparams.scale * 0.501
    np.testing.assert_allclose(
        (qparams.quantize(rounded).astype(int) - qparams.zero_point) * qparams.scale, rounded, rtol=1e-5
    )
    np.testing.assert_allclose(
        qparams.fake_quantize(np.array([-1e9, 1e9], np.float32)), qparams.bounds, rtol=1e-5
    )


@given(st.floats(-40, 0), st.floats(0.1, 200))
def test_aligned_qparams_represent_the_breakpoint(low, high):
    qparams = QuantizationParameters.from_range(low, high)
    aligned = qparams.align_to_breakpoint(3)
    assert aligned.fake_quantize(np.array([-3], np.float32)) == pytest.approx(-3)
    assert aligned.bounds[1] >= qparams.bounds[1] - aligned.scale


@given(seeds, bit_widths, st.floats(0, 0.9))
def test_gptq_preserves_zeros_and_stays_in_range(seed, bits, sparsity):
    matrix, quant_max = create_heavy_tailed(seed, (1, 6, 40), sparsity), 2 ** (bits - 1) - 1
    quantized, scales = quantize_gptq(
        matrix, np.zeros(6), create_hessian(seed, 40), matrix != 0, quant_max, bits
    )
    assert not quantized[matrix == 0].any()
    assert -quant_max - 1 <= quantized.min() <= quantized.max() <= quant_max
    assert (scales > 0).all()


@given(seeds)
def test_gptq_halves_the_error_of_round_to_nearest(seed):
    matrix, hessian, bias = create_heavy_tailed(seed, (1, 16, 40)), create_hessian(seed, 40), np.zeros(16)
    quantized, scales = quantize_gptq(matrix, bias, hessian, matrix != 0, 127)

    def compute_output_error(weights):
        error = weights.dequantize() - matrix[0]
        return np.trace(error @ hessian[0] @ error.T)

    assert (
        compute_output_error(LayerWeights(quantized[0], bias, scales))
        < compute_output_error(quantize_round_to_nearest(matrix[0], bias, 127)) / 2
    )


@given(seeds)
def test_no_pair_of_weights_can_saturate_16_bits(seed):
    matrix, bias = create_heavy_tailed(seed, (1, 8, 40)), np.zeros(8)
    gptq_values, _ = quantize_gptq(matrix, bias, create_hessian(seed, 40), matrix != 0, 64, is_paired=True)
    for quantized in (
        gptq_values,
        quantize_round_to_nearest(matrix[0], bias, 64, is_paired=True).values,
    ):
        pairs = quantized.astype(int).reshape(-1, 2)
        assert 255 * pairs.clip(min=0).sum(axis=1).max() < 2**15
        assert 255 * pairs.clip(max=0).sum(axis=1).min() >= -(2**15)
        assert np.abs(pairs).max() > 64


@given(seeds, bit_widths)
def test_recovered_scales_requantize_losslessly(seed, bits):
    quant_max = 2 ** (bits - 1) - 1
    weight = quantize_round_to_nearest(
        create_heavy_tailed(seed, (5, 30)), np.zeros(5), quant_max, bits
    ).dequantize()
    requantized = quantize_round_to_nearest(
        weight, np.zeros(5), quant_max, bits, scales=recover_scales(weight, quant_max, bits)
    )
    np.testing.assert_allclose(requantized.dequantize(), weight, rtol=1e-4)


def test_near_zero_channel_keeps_its_bias():
    input_qparams, bias = QuantizationParameters.from_range(0, 1), np.array([5], np.float32)
    quantized, scales = quantize_round_to_nearest(
        np.full((1, 4), 1e-12, np.float32), bias, 127, input_qparams=input_qparams
    ).quantize_bias(input_qparams)
    np.testing.assert_allclose(quantized * scales, bias, rtol=1e-5)


def refit_layer(inputs, targets):
    layer = LinearLayer(
        np.zeros((targets.shape[-1], inputs.shape[-1]), np.float32),
        np.zeros(targets.shape[-1], np.float32),
        LayerGeometry(),
    )
    solver = LeastSquaresSolver(layer, len(inputs))
    solver.add_outputs(inputs.astype(np.float32), targets.astype(np.float32))
    return solver.solve()


@given(seeds)
def test_least_squares_recovers_a_linear_map(seed):
    rng = np.random.default_rng(seed)
    inputs, weight = rng.normal(1, 1, (4000, 12)), rng.normal(size=(3, 12))
    layer = refit_layer(inputs, inputs @ weight.T + 2)
    np.testing.assert_allclose(inputs @ layer.weight.T + layer.bias, inputs @ weight.T + 2, atol=0.5)


def test_least_squares_does_not_overfit_per_sample_noise():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(64, 1, 48)) + 0.3 * rng.normal(size=(64, 50, 48))
    noise = np.broadcast_to(rng.normal(size=(64, 1, 32)), (64, 50, 32))
    unregularized = np.linalg.lstsq(inputs.reshape(-1, 48), noise.reshape(-1, 32))[0]
    assert np.square(refit_layer(inputs, noise).weight).sum() < np.square(unregularized).sum() / 10


def test_plan_round_trips_through_save_and_load(tmp_path):
    weights = quantize_round_to_nearest(create_heavy_tailed(0, (3, 4)), np.ones(3, np.float32), 7, bits=4)
    plan = QuantizationPlan(
        {"a/b"},
        {"a/b"},
        {"x": QuantizationParameters(0.5, 3, 4)},
        {"a/b": weights},
        output_scales={"n": np.ones((2, 1))},
    )
    plan.save(tmp_path)
    loaded = QuantizationPlan.load(tmp_path)
    assert (loaded.integer_nodes, loaded.float_outputs, loaded.qparams) == (
        plan.integer_nodes,
        plan.float_outputs,
        plan.qparams,
    )
    assert (loaded.weights["a/b"].bits, loaded.output_scales["n"].shape) == (4, (2, 1))
    np.testing.assert_array_equal(loaded.weights["a/b"].dequantize(), weights.dequantize())
