"""One contract for both adapters on both runtimes."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from sklearn.datasets import load_digits
from support import bare_runtimes

import trimkit
from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.algorithms.quantization.planner import QuantizationPlanner, QuantizationSettings
from trimkit.core import manifest
from trimkit.formats.registry import get_graph_format
from trimkit.stages.samples import wrap_arrays

PAIRS = list(itertools.product(["keras", "torch"], ["onnx", "tflite"]))
MODES = ["dynamic", "weights", "float16"]
parametrize_pairs = pytest.mark.parametrize(("framework", "format_name"), PAIRS)


def create_recipe(data, model, train, *extra_stages):
    stages = [
        {"stage": "train", "name": "dense", **train},
        {"stage": "prune", "name": "sparse", "sparsity": 0.75},
        {"stage": "quantize", "name": "int8", "full_integer": True},
        {"stage": "quantize", "name": "dense-int8", "from": "dense"},
        *extra_stages,
        {"stage": "export", "formats": ["onnx", "tflite"]},
        {"stage": "evaluate"},
    ]
    return {"frameworks": ["keras", "torch"], "data": data, "model": model, "stages": stages}


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory):
    data = {"source": "builtin", "name": "digits", "preprocess": [{"scale": 0.0625}, {"reshape": [8, 8, 1]}]}
    extra_stages = [
        *({"stage": "quantize", "name": mode, "mode": mode} for mode in MODES),
        {"stage": "quantize", "name": "qat", "mode": "qat", "epochs": 2, "learning_rate": 1e-3},
        {"stage": "quantize", "name": "fast", "effort": "fast"},
    ]
    recipe = create_recipe(
        data, {"architecture": "small_cnn"}, {"epochs": 12, "learning_rate": 0.01}, *extra_stages
    )
    return trimkit.run(recipe, tmp_path_factory.mktemp("pairs"), quiet=True)


@pytest.fixture(scope="module")
def images():
    return (load_digits().images[..., None] / 16).astype(np.float32)


def get_artifact(run, model, framework, format_name):
    (match,) = (
        artifact
        for artifact in run.artifacts
        if (artifact["model"], artifact["framework"], artifact["format"]) == (model, framework, format_name)
    )
    return match


def assert_accuracy_matches_runtime(run, artifact, inputs, labels):
    row_indices = np.load(run.folder / artifact["scores"])["rows"]
    predictions = bare_runtimes.predict_file(run.folder / artifact["path"], inputs[row_indices]).argmax(
        axis=1
    )
    # Dynamic quantization depends on the batch, which can flip a near tie.
    tolerance = 0.01 if artifact["precision"] == "dynamic" else 2e-4
    assert np.mean(predictions == labels[row_indices]) == pytest.approx(
        artifact["metrics"]["accuracy"], abs=tolerance
    )


def test_reported_accuracy_matches_the_bare_runtime(completed_run, images):
    assert len(completed_run.artifacts) == 9 * len(PAIRS)
    for artifact in completed_run.artifacts:
        assert_accuracy_matches_runtime(completed_run, artifact, images, load_digits().target)
        assert artifact["bytes"] == (completed_run.folder / artifact["path"]).stat().st_size
        assert artifact["metrics"]["accuracy"] > 0.85
        assert artifact["latency_ms"] > 0


@parametrize_pairs
@pytest.mark.parametrize("model", ["int8", "qat", "fast", *MODES])
def test_quantized_files_preserve_sparsity_and_predictions(completed_run, model, framework, format_name):
    artifact = get_artifact(completed_run, model, framework, format_name)
    assert artifact["sparsity"] >= 0.745
    assert artifact["metrics"]["agreement"] > 0.97
    assert (artifact["integer_share"] == 1) == (model not in MODES)
    assert (artifact["integer_share"] == 0) == (model in ("weights", "float16"))


@parametrize_pairs
def test_the_default_effort_beats_min_max_and_reports_sensitivity(completed_run, framework, format_name):
    best, fast = (get_artifact(completed_run, model, framework, format_name) for model in ("int8", "fast"))
    assert best["metrics"]["sqnr_db"] > fast["metrics"]["sqnr_db"]
    assert sum(row["harm_share"] for row in best["sensitivity"]) == pytest.approx(1)
    assert all(row["sqnr_db"] > 20 for row in best["sensitivity"])


@pytest.mark.parametrize("framework", ["keras", "torch"])
def test_full_integer_files_contain_only_integer_kernels(completed_run, framework, tmp_path):
    kernels = bare_runtimes.list_onnx_kernels(completed_run.folder / framework / "int8.onnx", tmp_path)
    assert {"QLinearConv", "QGemm"} <= set(kernels)
    assert not {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul"} & set(kernels)
    tensors = Interpreter(str(completed_run.folder / framework / "int8.tflite")).get_tensor_details()
    assert {np.dtype(tensor["dtype"]).name for tensor in tensors} == {"int8", "int32"}


def test_onnx_outputs_are_equal_on_a_cpu_without_vnni(completed_run, images, tmp_path):
    paths = [
        completed_run.folder / artifact["path"]
        for artifact in completed_run.artifacts
        if artifact["format"] == "onnx" and artifact["integer_share"] == 1
    ]
    batches = {path: bare_runtimes.encode_input(path, images[:64]) for path in paths}
    for path, emulated in zip(paths, bare_runtimes.run_on_haswell(batches, tmp_path), strict=True):
        np.testing.assert_allclose(
            emulated, bare_runtimes.run_model(path.read_bytes(), batches[path]), rtol=1e-6, atol=1e-6
        )


@parametrize_pairs
def test_serialized_file_reflects_plan_edits(completed_run, images, framework, format_name):
    path = completed_run.folder / framework / f"dense.{format_name}"
    signature = manifest.read_manifest(path).get_signature()
    graph = get_graph_format(format_name).open_graph(path, signature)
    plan = QuantizationPlanner(
        GraphExecutor(graph, wrap_arrays([images[:64]]).to_model_layout(signature)),
        QuantizationSettings("logits"),
    ).plan_min_max()
    batch, last = bare_runtimes.encode_input(path, images[:8]), list(graph.layers)[-1]
    before = bare_runtimes.run_model(graph.serialize(plan), batch)

    weights = plan.weights[last]
    reversed_classes = replace(
        weights, values=weights.values[::-1], bias=weights.bias[::-1], scales=weights.scales[::-1]
    )
    after = bare_runtimes.run_model(
        graph.serialize(replace(plan, weights=plan.weights | {last: reversed_classes})), batch
    )
    np.testing.assert_allclose(after, before[:, ::-1], atol=1e-5)

    # With this scale every pixel rounds to zero, so all images give the same output.
    first = next(node for node in graph.nodes if node.name in graph.layers)
    coarse = dict.fromkeys([*graph.inputs, *first.inputs], QuantizationParameters(4.0, 0))
    outputs = bare_runtimes.run_model(graph.serialize(replace(plan, qparams=plan.qparams | coarse)), batch)
    assert np.ptp(outputs, axis=0).max() == 0 < np.ptp(before, axis=0).min()


def assert_int8_is_close(run, inputs, labels, min_accuracy):
    for artifact in run.artifacts:
        assert_accuracy_matches_runtime(run, artifact, inputs, labels)
        assert artifact["metrics"]["accuracy"] > min_accuracy
        if parent := {"int8": "sparse", "dense-int8": "dense"}.get(artifact["model"]):
            float_artifact = get_artifact(run, parent, artifact["framework"], artifact["format"])
            assert artifact["metrics"]["accuracy"] > float_artifact["metrics"]["accuracy"] - 0.005
            assert artifact["integer_share"] == 1
        assert (artifact["sparsity"] >= 0.745) == (artifact["model"] in ("sparse", "int8"))


def test_mnist(assets, tmp_path):
    data = {"source": "arrays", "path": str(assets / "data/mnist.npz"), "preprocess": [{"scale": 1 / 255}]}
    run = trimkit.run(
        create_recipe(data, {"architecture": "small_cnn"}, {"epochs": 1, "learning_rate": 0.005}),
        tmp_path,
        quiet=True,
    )
    arrays = np.load(data["path"])
    assert_int8_is_close(run, arrays["x_test"][..., None] * np.float32(1 / 255), arrays["y_test"], 0.96)


def test_gamma_telescope(assets, tmp_path):
    data = {"source": "table", "path": str(assets / "data/tables/magic04.data"), "label": 10}
    run = trimkit.run(
        create_recipe(data, {"architecture": "mlp"}, {"epochs": 10, "learning_rate": 0.005}),
        tmp_path,
        quiet=True,
    )
    cells = np.loadtxt(data["path"], str, delimiter=",")
    (spec,) = bare_runtimes.read_manifest(tmp_path / "keras/dense.onnx")["preprocessing"]["inputs"].values()
    (statistics,) = spec["steps"][0].values()
    inputs = (cells[:, :10].astype(np.float32) - np.float32(statistics["mean"])) / np.float32(
        statistics["std"]
    )
    assert_int8_is_close(run, inputs, (cells[:, 10] == "h").astype(int), 0.85)
