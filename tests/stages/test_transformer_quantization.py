"""Outlier and sparse channels of transformers are equalized without leaving a layer in float."""

import numpy as np
from support.in_process import compress_in_process
from support.model_builders import build_onnx, create_array
from support.planning import create_planner, fit_best_plan, measure_sqnr_db
from support.random_graphs import OnnxTestGraph, compute_centered_sqnr_db, create_parameters, run_outputs


def test_outlier_channel_after_layer_norm_keeps_integer_layers_accurate(tmp_path):
    rng, builder = np.random.default_rng(0), OnnxTestGraph((6, 32))
    channel_scales = np.float32(np.where(np.arange(32) == 3, 80, 1))
    embedded = builder.add_dense(builder.input, *create_parameters(rng, 32, 32))
    normalized = builder.add_node("LayerNormalization", [embedded, channel_scales], embedded.shape)
    kernel, bias = create_parameters(rng, 32, 32)
    branch = builder.add_dense(normalized, kernel / channel_scales, bias)
    shortcut = builder.add_elementwise("Div", normalized, channel_scales)
    (tmp_path / "model.onnx").write_bytes(
        content := builder.serialize([builder.add_elementwise("Add", branch, shortcut)])
    )
    samples = np.float32(rng.normal(size=(400, 6, 32)))

    run = compress_in_process(tmp_path / "model.onnx", samples[:300], tmp_path / "output")

    artifact = run.artifacts[-1]
    (actual,) = run_outputs((run.folder / artifact["path"]).read_bytes(), samples[300:])
    assert artifact["integer_share"] == 1
    assert compute_centered_sqnr_db(run_outputs(content, samples[300:])[0], actual) > 33


def measure_best_sqnr_db(content, calibration_samples, test_samples, directory):
    (path := directory / "model.onnx").write_bytes(content)
    planner = create_planner(path, calibration_samples)
    return measure_sqnr_db(planner, fit_best_plan(planner), test_samples)


def test_channel_that_no_calibration_sample_activates_is_not_clipped(tmp_path):
    rng, builder = np.random.default_rng(0), OnnxTestGraph((2, 256))
    bias = np.float32(np.where(np.arange(256) == 0, 20, -6))
    hidden = builder.add_dense(builder.input, 10 * np.eye(256, dtype=np.float32), bias)
    activated = builder.add_node("Softplus", [hidden], hidden.shape)
    kernel, bias = create_parameters(rng, 16, 256)
    content = builder.serialize([builder.add_dense(activated, kernel, bias)])
    # Each of the first 20 words occurs once, and the test samples hold only other words.
    words, calibration_samples = np.eye(256, dtype=np.float32), np.zeros((200, 2, 256), np.float32)
    calibration_samples[::10, 0] = words[1:21]

    assert measure_best_sqnr_db(content, calibration_samples, words[56:].reshape(100, 2, 256), tmp_path) > 20


def test_patch_embedding_with_an_outlier_channel_is_equalized(tmp_path):
    gains = np.float32(np.where(np.arange(16) == 3, 100, 1))
    model = build_onnx(
        """vit (float[n, 3, 8, 8] x) => (float[n, 4, 8] y) {
            patches = Conv <strides = [4, 4]> (x, kernel)
            flat = Reshape(patches, shape)
            tokens = Transpose <perm = [0, 2, 1]> (flat)
            scaled = Div(tokens, gains)
            normalized = LayerNormalization(scaled, ones)
            y = MatMul(normalized, head)
        }""",
        kernel=create_array(16, 3, 4, 4) * gains[:, None, None, None],
        shape=np.int64([0, 16, 4]),
        gains=gains,
        ones=np.ones(16, np.float32),
        head=create_array(16, 8),
    )
    images = create_array(300, 3, 8, 8)

    assert measure_best_sqnr_db(model.SerializeToString(), images[:200], images[200:], tmp_path) > 28
