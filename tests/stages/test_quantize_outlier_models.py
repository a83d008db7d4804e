"""Quantizes float ONNX models with outlier channels, on which min/max calibration fails."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import bare_runtimes, in_process

import trimkit

CHANNEL_COUNT = 16
DEFAULT_AND_FAST = [{"name": "best"}, {"name": "fast", "effort": "fast", "max_drop": 100.0}]


class NetworkBuilder:
    def __init__(self, side):
        self.side = side
        self.nodes, self.constants, self.rng = [], [], np.random.default_rng(0)

    def add_node(self, op, *inputs, name="", **attributes):
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"k{len(self.constants)}")
            if not isinstance(value, str):
                self.constants.append(numpy_helper.from_array(np.asarray(value, np.float32), names[-1]))
        self.nodes.append(
            helper.make_node(op, names, [output := f"t{len(self.nodes)}"], name or output, **attributes)
        )
        return output

    def add_conv(self, source, name, inputs, size, scales=1.0, group=1):
        weight = self.rng.normal(size=(CHANNEL_COUNT, inputs, size, size)) / np.sqrt(inputs) / size
        return self.add_node("Conv", source, weight * scales, name=name, group=group, pads=[size // 2] * 4)

    def add_activation(self, kind, source):
        return (
            self.add_node("Mul", source, self.add_node("Sigmoid", source))
            if kind == "Silu"
            else self.add_node(kind, source)
        )

    def serialize(self):
        graph = helper.make_graph(
            self.nodes,
            "network",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 3, self.side, self.side])],
            [helper.make_tensor_value_info(self.nodes[-1].output[0], onnx.TensorProto.FLOAT, None)],
            self.constants,
        )
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8
        ).SerializeToString()


def write_project(directory, activation, outlier_scale, side=8, sample_count=1500):
    """Write a model with one channel `outlier_scale` times larger than the rest, and data that it labels."""
    builder = NetworkBuilder(side)
    scales = np.where(np.arange(CHANNEL_COUNT) == 0, outlier_scale, 1).reshape(-1, 1, 1, 1)
    x = builder.add_activation(activation, builder.add_conv("x", "stem", 3, 1, scales))
    x = builder.add_activation(
        activation, builder.add_conv(x, "depthwise", 1, 3, 1 / scales, group=CHANNEL_COUNT)
    )
    for index in range(2):
        x = builder.add_activation(activation, builder.add_conv(x, f"mix{index}", CHANNEL_COUNT, 3, 2))
    features = builder.add_node("Flatten", builder.add_node("GlobalAveragePool", x))
    images = builder.rng.normal(size=(sample_count, side, side, 3)) / 2 + builder.rng.normal(
        size=(sample_count, 1, 1, 3)
    )
    batch = np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)
    pooled = bare_runtimes.run_model(builder.serialize(), batch)
    # Uncorrelated logits: random projections of these features give near-duplicate classes, and so ties.
    weight = np.linalg.svd(pooled - pooled.mean(axis=0), full_matrices=False).Vh[:3].T
    weight *= 3 / (pooled @ weight).std(axis=0)
    builder.add_node("Gemm", features, weight, -pooled.mean(axis=0) @ weight, name="head")
    (directory / "net.onnx").write_bytes(builder.serialize())
    np.savez(
        directory / "data.npz", x=images, y=bare_runtimes.run_model(builder.serialize(), batch).argmax(axis=1)
    )
    return batch


def run_quantize(directory, *options):
    recipe = {
        "data": {"source": "arrays", "path": str(directory / "data.npz"), "split": {"validation": 0.3}},
        "model": {"file": str(directory / "net.onnx")},
        "stages": [*({"stage": "quantize", **entry} for entry in options), {"stage": "evaluate"}],
    }
    artifacts = in_process.run_in_process(recipe, directory / "out").artifacts
    return {artifact["model"]: artifact for artifact in artifacts}


def test_equalization_handles_outlier_channels_without_float_fallback(tmp_path):
    write_project(tmp_path, "Relu", 60)
    artifacts = run_quantize(tmp_path, *DEFAULT_AND_FAST)
    assert artifacts["best"]["metrics"]["kl"] < artifacts["fast"]["metrics"]["kl"] / 5
    assert artifacts["best"]["integer_share"] == 1


@pytest.mark.parametrize("activation", ["HardSwish", "Silu"])
def test_gated_activations_use_integer_kernels_with_equal_outputs_on_any_cpu(activation, tmp_path):
    batch = write_project(tmp_path, activation, 1)[:32]
    artifacts = run_quantize(tmp_path, {"name": "best", "full_integer": True}, DEFAULT_AND_FAST[1])
    assert artifacts["best"]["metrics"]["kl"] < min(artifacts["fast"]["metrics"]["kl"], 0.004)
    assert artifacts["best"]["macs"] == artifacts["source"]["macs"]
    path = tmp_path / "out" / artifacts["best"]["path"]
    kernels = bare_runtimes.list_onnx_kernels(path, tmp_path)
    assert (kernels.count("QLinearConv"), kernels.count("QLinearMul"), kernels.count("Mul")) == (4, 4, 0)
    np.testing.assert_allclose(
        bare_runtimes.run_on_haswell({path: batch}, tmp_path)[0],
        bare_runtimes.run_model(path.read_bytes(), batch),
        atol=1e-6,
    )


@pytest.fixture(scope="module")
def outlier_model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outlier_model")
    write_project(directory, "HardSwish", 300)
    return directory


def test_only_sensitive_layers_fall_back_to_float(outlier_model_directory):
    artifacts = run_quantize(outlier_model_directory, *DEFAULT_AND_FAST)
    assert artifacts["best"]["metrics"]["kl"] < artifacts["fast"]["metrics"]["kl"] / 20
    assert artifacts["best"]["integer_share"] > 0.9
    records = artifacts["best"]["sensitivity"]
    assert sum(record["harm_share"] for record in records[:2]) > 0.9


def test_inaccurate_full_integer_plan_fails_with_layers_and_suggestions(outlier_model_directory):
    with pytest.raises(trimkit.StageError, match=r"below 15 dB\. Worst layers: stem.* Try .*`mode: qat`"):
        run_quantize(outlier_model_directory, {"full_integer": True})


def test_fast_effort_falls_back_on_large_samples(tmp_path):
    write_project(tmp_path, "HardSwish", 300, side=72, sample_count=300)
    artifact = run_quantize(tmp_path, {"effort": "fast", "calibration_samples": 16})["quantize"]
    assert artifact["metrics"]["agreement"] >= 0.95
    assert any("fell back" in note for note in artifact["notes"])


def test_max_drop_selects_the_fastest_plan_within_the_limit(outlier_model_directory):
    artifacts = run_quantize(
        outlier_model_directory, {"name": "loose", "max_drop": 100.0}, {"name": "tight", "max_drop": 1.5}
    )
    assert artifacts["loose"]["integer_share"] == 1
    assert artifacts["tight"]["metrics"]["drop"] <= 1.5 < artifacts["loose"]["metrics"]["drop"]


def test_onnxruntime_leaves_a_single_excluded_layer_in_float(tmp_path):
    write_project(tmp_path, "Relu", 1)
    artifact = run_quantize(tmp_path, {"exclude": ["mix0"]})["quantize"]
    assert [layer["integer"] for layer in artifact["layers"]] == [True, True, False, True, True]
    assert (
        bare_runtimes.list_onnx_kernels(tmp_path / "out" / artifact["path"], tmp_path).count("QLinearConv")
        == 3
    )


def test_excluded_layers_stay_in_float(outlier_model_directory):
    layers = run_quantize(outlier_model_directory, {"exclude": ["stem", "depth*"]})["quantize"]["layers"]
    assert [layer["integer"] for layer in layers[:4]] == [False, False, True, True]
    with pytest.raises(trimkit.InputError, match=r"'steem' matches no layer\. The layers are: stem"):
        run_quantize(outlier_model_directory, {"exclude": ["steem"]})


def test_test_split_does_not_affect_the_file(tmp_path):
    write_project(tmp_path, "Relu", 10)
    x, y = np.load(tmp_path / "data.npz").values()
    contents = []
    for factor in (1, 50):
        np.savez(
            tmp_path / "data.npz",
            x_train=x[:1000],
            y_train=y[:1000],
            x_test=x[1000:] * factor,
            y_test=y[1000:],
        )
        contents.append(
            (tmp_path / "out" / run_quantize(tmp_path, {"max_drop": 2.0})["quantize"]["path"]).read_bytes()
        )
    assert contents[0] == contents[1]
