"""Dense layers have one weight scale for the targets that run on TFLite Micro."""

from dataclasses import replace

import numpy as np
import pytest
from support.model_builders import create_array
from support.planning import create_planner, fit_best_plan, measure_sqnr_db
from support.random_graphs import TfliteTestGraph, create_parameters

from trimkit.algorithms.quantization.learned_parameters import LearnedParameters
from trimkit.formats.tflite.flatbuffer import TfliteFlatbuffer

SAMPLES, TEST_SAMPLES = create_array(256, 2, 2, 8), create_array(200, 2, 2, 8)
PLAN_FUNCTIONS = {
    "min_max": lambda planner: planner.plan_min_max(),
    "gptq": fit_best_plan,
    "learned": lambda planner: planner.plan_learned(LearnedParameters([SAMPLES[:1]], [])),
    "dynamic": lambda planner: planner.plan_weight_only(True, np.arange(len(SAMPLES))),
}


def write_model(directory, max_channel_ratio=1):
    """The magnitudes of the hidden dense layer's rows differ by up to `max_channel_ratio`."""
    rng, builder = np.random.default_rng(0), TfliteTestGraph(SAMPLES.shape[1:])
    scales = np.geomspace(1, max_channel_ratio, 32, dtype=np.float32)
    features = builder.add_mean(builder.add_convolution(builder.input, *create_parameters(rng, 16, 1, 1, 8)))
    kernel, bias = create_parameters(rng, 32, 16)
    hidden = builder.add_dense(features, kernel * scales[:, None], bias * scales)
    kernel, bias = create_parameters(rng, 4, 32)
    output = builder.add_dense(builder.add_elementwise("Relu", hidden), kernel / scales, bias)
    (directory / "model.tflite").write_bytes(builder.serialize([output]))
    return directory / "model.tflite"


def count_weight_scales(content):
    file = TfliteFlatbuffer.from_bytes(content)
    layers = (op for op in file.operators if file.get_operator_type(op) == "FULLY_CONNECTED")
    return [len(file.tensors[layer.inputs[1]].quantization.scale) for layer in layers]


@pytest.mark.parametrize("method", PLAN_FUNCTIONS)
@pytest.mark.parametrize(
    ("target", "expected"), [("cpu", [32, 4]), ("tflite_micro", [1, 1]), ("ethos_u", [1, 1])]
)
def test_dense_weight_scale_count(method, target, expected, tmp_path):
    planner = create_planner(write_model(tmp_path), SAMPLES, target=target)

    plan = PLAN_FUNCTIONS[method](planner)

    assert count_weight_scales(planner.graph.serialize(plan)) == expected
    assert np.ptp(next(iter(plan.weights.values())).scales) > 0, "a convolution keeps its per-channel scales"
    assert measure_sqnr_db(planner, plan, TEST_SAMPLES) > 25


def test_equalization_recovers_rows_of_small_magnitude(tmp_path):
    planner = create_planner(write_model(tmp_path, 50), SAMPLES, target="tflite_micro", full_integer=True)

    assert measure_sqnr_db(planner, planner.plan_min_max(), TEST_SAMPLES) < 18
    assert measure_sqnr_db(planner, fit_best_plan(planner), TEST_SAMPLES) > 25


def test_learned_per_tensor_weights_are_stored_exactly(tmp_path):
    planner = create_planner(write_model(tmp_path), SAMPLES, target="tflite_micro")
    name, layer = list(planner.graph.layers.items())[1]
    integers = np.rint(layer.weight / np.abs(layer.weight).max() * 127)
    planner.graph.layers[name] = replace(layer, weight=np.float32(integers / 100))

    np.testing.assert_array_equal(PLAN_FUNCTIONS["learned"](planner).weights[name].values, integers)
