"""Every quantized file reproduces its float model, or the run fails with the cause."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from support import in_process
from support.random_graphs import (
    BUILDERS,
    add_masked_softmax,
    build_random_graph,
    compute_centered_sqnr_db,
    create_parameters,
    run_outputs,
)

import trimkit
from trimkit.formats.onnx.graph import OnnxGraph

parametrize_formats = pytest.mark.parametrize("format_name", BUILDERS)
STAGE_VARIANTS = [{}, {"effort": "fast"}, {"mode": "dynamic"}, {"mode": "weights"}, {"full_integer": True}]


def quantize_file(directory, content, samples, labels=None, **options):
    """Return the quantized file's entry in results.json and its content."""
    path = directory / ("model.tflite" if content[4:8] == b"TFL3" else "model.onnx")
    path.write_bytes(content)
    stages = [{"stage": "quantize", **options}, {"stage": "export", "from": "quantize", "io": "float"}]
    recipe = {"model": {"file": str(path)}, "stages": stages}
    if samples is not None:
        np.savez(directory / "data.npz", x=samples, **({} if labels is None else {"y": labels}))
        recipe["data"] = {"source": "arrays", "path": str(directory / "data.npz")}
    (artifact,) = in_process.run_in_process(recipe, directory / "output").artifacts
    return artifact, (directory / "output" / artifact["path"]).read_bytes()


def build_mlp(format_name, input_scales, output_scales, offsets=0, has_softmax=False):
    """Return a two-layer model that expects inputs of `input_scales` around `offsets`."""
    rng, builder = np.random.default_rng(0), BUILDERS[format_name]((len(input_scales),))
    kernel, bias = create_parameters(rng, 64, len(input_scales))
    kernel = np.float32(kernel / input_scales)
    hidden = builder.add_dense(builder.input, kernel, np.float32(bias - (kernel * offsets).sum(axis=1)))
    kernel, bias = create_parameters(rng, len(output_scales), 64)
    parameters = np.float32(kernel * np.array(output_scales)[:, None]), np.float32(bias * output_scales)
    output = builder.add_dense(builder.add_elementwise("Relu", hidden), *parameters)
    return builder.serialize([builder.add_softmax(output) if has_softmax else output])


def create_samples(count, scales, offsets=0):
    return np.float32(np.random.default_rng(count).normal(size=(count, len(scales))) * scales + offsets)


@parametrize_formats
@pytest.mark.parametrize("seed", range(25))
def test_random_graph_is_within_limits_or_rejected(format_name, seed, tmp_path):
    content, samples = build_random_graph(format_name, seed, 1000)
    options = STAGE_VARIANTS[seed % len(STAGE_VARIANTS)]
    try:
        _, quantized = quantize_file(tmp_path, content, samples[:600], calibration_samples=256, **options)
    except trimkit.StageError as error:
        assert options.get("full_integer")
        assert "`full_integer" in str(error)
        return

    outputs = zip(run_outputs(content, samples[600:]), run_outputs(quantized, samples[600:]), strict=True)
    assert min(compute_centered_sqnr_db(expected, actual) for expected, actual in outputs) >= 20


@parametrize_formats
@pytest.mark.parametrize("options", STAGE_VARIANTS[:4], ids=str)
def test_column_with_large_offset_keeps_first_layer_in_float(format_name, options, tmp_path):
    scales, offsets = np.ones(6), np.array([2020, 0, 0, 0, 0, 0])
    content, samples = build_mlp(format_name, scales, [1, 1], offsets), create_samples(300, scales, offsets)

    artifact, quantized = quantize_file(tmp_path, content, create_samples(800, scales, offsets), **options)

    assert compute_centered_sqnr_db(run_outputs(content, samples)[0], run_outputs(quantized, samples)[0]) > 25
    ((weight_count, reason),) = [(entry["weights"], entry["reason"]) for entry in artifact["float_weights"]]
    assert (weight_count, "raw input columns" in reason) == (6 * 64, True)


@pytest.mark.parametrize("options", [{}, {"max_drop": 0.5}], ids=str)
def test_class_with_one_sample_in_5000_is_calibrated_and_kept(options, tmp_path):
    builder, rng = BUILDERS["onnx"]((4,)), np.random.default_rng(0)
    hidden = builder.add_elementwise(
        "Relu", builder.add_dense(builder.input, np.eye(4, dtype="f"), np.zeros(4, "f"))
    )
    content = builder.serialize(
        [builder.add_dense(hidden, np.float32([[0] * 4, [1, 0, 0, 0]]), np.float32([0, -8]))]
    )
    samples, labels = np.float32(rng.normal(size=(60_000, 4))), (np.arange(60_000) % 5000 == 0).astype(int)
    samples[labels == 1, 0] = 12

    artifact, quantized = quantize_file(tmp_path, content, samples, labels, **options)

    assert run_outputs(quantized, samples[labels == 1])[0].argmax(axis=1).all()
    assert artifact["integer_share"] == 1


@pytest.mark.parametrize("mode", ["weights", "dynamic", "float16"])
@pytest.mark.parametrize(("scale", "offset"), [(1e4, 0), (1, 2000)])
def test_raw_columns_stay_accurate_without_data(mode, scale, offset, tmp_path):
    scales, offsets = np.array([scale, 1, 1, 1]), np.array([offset, 0, 0, 0])
    content, samples = build_mlp("onnx", scales, [1], offsets), create_samples(300, scales, offsets)

    _, quantized = quantize_file(tmp_path, content, None, mode=mode)

    assert compute_centered_sqnr_db(run_outputs(content, samples)[0], run_outputs(quantized, samples)[0]) > 30


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_small_target_beside_large_target_is_kept(effort, tmp_path):
    content, samples = build_mlp("tflite", np.ones(8), [1e5, 1, 1]), create_samples(300, np.ones(8))

    artifact, quantized = quantize_file(tmp_path, content, create_samples(800, np.ones(8)), effort=effort)

    (expected,), (actual,) = run_outputs(content, samples), run_outputs(quantized, samples)
    assert compute_centered_sqnr_db(expected, actual, axis=0).min() > 20
    assert any("1 of 2 layers compute in float" in note for note in artifact["notes"])


@parametrize_formats
def test_full_integer_failure_names_layer_and_cause(format_name, tmp_path):
    scales = np.array([1, 1, 1, 3e3])
    with pytest.raises(
        trimkit.StageError, match=r"SQNR .* Worst layers: \S+ .*`full_integer: false`.* raw columns"
    ):
        quantize_file(
            tmp_path, build_mlp(format_name, scales, [1]), create_samples(500, scales), full_integer=True
        )


@pytest.mark.parametrize("constant", [-1e4, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("options", [{"effort": "fast"}, {"full_integer": True}], ids=str)
def test_mask_constant_sets_no_range(constant, options, tmp_path):
    rng, builder = np.random.default_rng(0), BUILDERS["tflite"]((8,))
    scores = builder.add_dense(builder.input, *create_parameters(rng, 8, 8))
    weights = add_masked_softmax(builder, scores, builder.input, constant)
    content = builder.serialize([builder.add_dense(weights, *create_parameters(rng, 1, 8))])
    samples = np.float32(rng.choice([-1, 0, 1], (900, 8)) * (np.arange(8) > 0))

    artifact, quantized = quantize_file(tmp_path, content, samples[:600], **options)

    (expected,), (actual,) = run_outputs(content, samples[600:]), run_outputs(quantized, samples[600:])
    assert compute_centered_sqnr_db(expected, actual) > 22
    assert artifact["integer_share"] == 1


def test_runtime_rejection_falls_back_to_integer_weights(tmp_path):
    serialize, scales = OnnxGraph.serialize, np.ones(8)

    def corrupt_integer_plans(graph, plan, integer_io=False):
        return b"corrupt" if plan.integer_nodes else serialize(graph, plan, integer_io)

    with mock.patch.object(OnnxGraph, "serialize", corrupt_integer_plans):
        artifact, _ = quantize_file(tmp_path, build_mlp("onnx", scales, [1]), create_samples(400, scales))

    assert (artifact["precision"], artifact["float_weights"]) == ("weights", [])
    assert any("the runtime rejects it" in note for note in artifact["notes"])


def test_inaccurate_two_bit_plan_falls_back_and_reports_its_precision(tmp_path):
    scales = np.geomspace(1, 3, 8)
    content, samples = build_mlp("onnx", scales, [1]), create_samples(600, scales)

    artifact, quantized = quantize_file(
        tmp_path, content, samples, weight_bits=2, activation_bits=2, effort="fast"
    )

    assert compute_centered_sqnr_db(run_outputs(content, samples)[0], run_outputs(quantized, samples)[0]) > 6
    assert any("fell back" in note for note in artifact["notes"])


@pytest.mark.parametrize(("sample_count", "is_admitted"), [(60, False), (6000, True)])
def test_max_drop_loosens_limits_only_if_validation_resolves_it(sample_count, is_admitted, tmp_path):
    scales = np.array([70, 1, 1, 1, 1, 1, 1, 1])
    content, samples = (
        build_mlp("onnx", scales, [3, 3], has_softmax=True),
        create_samples(sample_count, scales),
    )
    arguments = tmp_path, content, samples, run_outputs(content, samples)[0].argmax(axis=1)

    if is_admitted:
        assert quantize_file(*arguments, full_integer=True, max_drop=30)[0]["integer_share"] == 1
    with pytest.raises(trimkit.StageError, match="fidelity check"):
        quantize_file(*arguments, full_integer=True, **({} if is_admitted else {"max_drop": 30}))


def test_layer_with_50000_inputs_needs_bounded_memory(tmp_path):
    rng, builder = np.random.default_rng(0), BUILDERS["onnx"]((50_000,))
    content = builder.serialize([builder.add_dense(builder.input, *create_parameters(rng, 8, 50_000))])
    samples = create_samples(80, np.ones(50_000))

    tracemalloc.start()
    try:
        artifact, _ = quantize_file(tmp_path, content, samples)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak_bytes < 400e6
    assert artifact["integer_share"] == 1
