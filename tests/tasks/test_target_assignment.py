"""Targets reach the right output, column and axis of an ONNX file."""

import hashlib
import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from support.in_process import compress_in_process
from support.model_builders import build_onnx, create_array, run_file, save_onnx

import trimkit
from trimkit.api import evaluate as evaluate_module
from trimkit.core.manifest import read_manifest
from trimkit.core.signature import OutputSpec, Signature, TargetSpec, TensorSpec
from trimkit.tasks import TaskEvidence, match_targets, resolve_tasks

SAMPLES, KERNEL = create_array(120, 4), create_array(4, 3)
LOGITS = SAMPLES @ KERNEL
SIGMOID_GRAPH = "g (float[n, 4] x) => (float[n, 3] y) { t = MatMul(x, kernel) y = Sigmoid(t) }"
HEADS_GRAPH = """g (float[n, 4] x) => (float[n, 3] tags, float[n, 3] kind) {
    t = MatMul(x, kernel) u = Neg(t) tags = Sigmoid(u) kind = Softmax(t) }"""
SETTINGS = {"stages.quantized.effort": "fast"}


@pytest.fixture(autouse=True)
def skip_latency(monkeypatch):
    monkeypatch.setattr(evaluate_module, "measure_latencies", lambda files: [None] * len(files))


def save_model(directory, graph, kernel=KERNEL, **constants):
    return save_onnx(build_onnx(graph, kernel=kernel, **constants), directory)


def save_arrays(directory, **arrays):
    np.savez(directory / "data.npz", **arrays)
    return directory / "data.npz"


def save_table(directory, **columns):
    pd.DataFrame(SAMPLES, columns=list("abcd")).assign(**columns).to_csv(directory / "data.csv", index=False)
    return directory / "data.csv"


def compress_source(path, data, **keywords):
    """Return the path of the float file, which has a manifest."""
    run = compress_in_process(path, data, path.parent / "out", settings=SETTINGS, **keywords)
    return run.folder / run.artifacts[0]["path"]


def evaluate_outputs(*arguments, **keywords):
    return trimkit.evaluate(*arguments, **keywords)["artifacts"][0]["outputs"]


def test_normalized_relu_output_is_regression(tmp_path):
    graph = """g (float[n, 4] x) => (float[n, 3] y, float[n, 4] stats) {
        y = MatMul(x, kernel) stats = Relu(x) }"""
    samples = np.abs(SAMPLES) / np.abs(SAMPLES).sum(axis=1, keepdims=True)
    data = save_arrays(tmp_path, x=samples, y_stats=samples)
    output = read_manifest(compress_source(save_model(tmp_path, graph), data)).outputs[1]
    assert (output.task, output.kind) == ("regression", "values")


@pytest.mark.parametrize("task", ["regression", "multi_label"])
def test_columns_are_matched_to_label_names(tmp_path, task):
    targets = expit(LOGITS) if task == "regression" else (LOGITS > 0).astype(int)
    columns = dict(zip(("red", "green", "blue"), targets.T, strict=True))
    data = save_table(tmp_path, **columns)
    path = compress_source(save_model(tmp_path, SIGMOID_GRAPH), data, label=list(columns), task=task)
    output = evaluate_outputs(path, data, label=["green", "blue", "red"])["y"]
    assert output[output["primary_metric"]] == pytest.approx(1)
    # The manifest of a regression output does not record the sigmoid.
    scores = trimkit.load(path, task="multi_label").predict(SAMPLES).scores
    np.testing.assert_allclose(scores, expit(LOGITS), atol=1e-5)


@pytest.mark.parametrize("labels", [["mass"], ["mass", "height"]])
def test_column_goes_to_the_output_of_its_name(tmp_path, labels):
    graph = """g (float[n, 4] x) => (float[n, 1] height, float[n, 1] mass) {
        mass = MatMul(x, kernel) height = Neg(mass) }"""
    columns = {"mass": LOGITS[:, 0], "height": -LOGITS[:, 0]}
    data = save_table(tmp_path, **{name: columns[name] for name in labels})
    path, options = save_model(tmp_path, graph, KERNEL[:, :1]), {"label": labels, "task": "regression"}
    for file in (path, compress_source(path, data, **options)):
        outputs = evaluate_outputs(file, data, **options)
        scores = {name: output["r2"] for name, output in outputs.items() if output.get("r2") is not None}
        assert scores == pytest.approx(dict.fromkeys(labels, 1))


@pytest.mark.parametrize("task", [None, "classification"])
def test_unnamed_classes_prefer_softmax_to_sigmoid(tmp_path, task):
    path, data = save_model(tmp_path, HEADS_GRAPH), save_arrays(tmp_path, x=SAMPLES, y=LOGITS.argmax(1))
    assert evaluate_outputs(path, data, task=task)["kind"]["accuracy"] == 1
    run = compress_in_process(path, data, tmp_path / "out", settings=SETTINGS, task=task)
    assert run.artifacts[0]["outputs"]["kind"]["accuracy"] == 1
    outputs = read_manifest(run.folder / run.artifacts[0]["path"]).outputs
    assert [output.label_names for output in outputs] == [None, ["0", "1", "2"]]


def test_tie_among_later_outputs_is_refused(tmp_path):
    graph = """g (float[n, 4] x) => (float[n, 4] features, float[n, 3] color, float[n, 3] kind) {
        features = Relu(x) t = MatMul(x, kernel) u = Neg(t) color = Softmax(u) kind = Softmax(t) }"""
    path, data = save_model(tmp_path, graph), save_arrays(tmp_path, x=SAMPLES, y=LOGITS.argmax(1))
    with pytest.raises(trimkit.InputError, match=r"fits the outputs \['color', 'kind'\] equally"):
        trimkit.evaluate(path, data)
    assert evaluate_outputs(path, data, task={"kind": "classification"})["kind"]["accuracy"] == 1


def test_class_labels_for_an_embedding_output_are_refused(tmp_path):
    data = save_arrays(tmp_path, x=SAMPLES, y_kind=LOGITS.argmax(1))
    with pytest.raises(trimkit.InputError, match=r"`task: embedding`.*'kind'.*class labels"):
        trimkit.evaluate(save_model(tmp_path, HEADS_GRAPH), data, task={"kind": "embedding"})


def test_label_without_positives_is_omitted_from_the_averages(tmp_path):
    data = save_arrays(tmp_path, x=SAMPLES, y=(LOGITS > 0) * [0, 1, 1])
    output = evaluate_outputs(save_model(tmp_path, SIGMOID_GRAPH), data)["y"]
    assert (output["f1"], output["average_precision"]) == pytest.approx((1, 1))


def create_sequence_model(directory, length, declared_length=None):
    """Return the path of a 1-D convolution, and its channels-first inputs and outputs."""
    size = declared_length or length
    graph = f"g (float[n, 3, {size}] x) => (float[n, 4, {size}] y) {{ y = Conv(x, kernel) }}"
    path, samples = save_model(directory, graph, create_array(4, 3, 1)), create_array(60, 3, length)
    return path, samples, run_file(path, samples)[0]


@pytest.mark.parametrize("declared_length", [None, "length"])
@pytest.mark.parametrize(
    ("length", "is_last", "layout"),
    [
        (4, False, None),
        (4, True, None),
        (4, False, "channels_first"),
        (3, False, "channels_first"),
        (3, True, "channels_last"),
    ],
)
def test_sequence_layouts(tmp_path, length, is_last, layout, declared_length):
    path, *arrays = create_sequence_model(tmp_path, length, declared_length)
    samples, targets = (array.mT if is_last else array for array in arrays)
    data = save_arrays(tmp_path, x=samples, y=targets)
    output = evaluate_outputs(path, data, settings={"data.layout": layout} if layout else {})["y"]
    assert output["r2"] == pytest.approx(1)


@pytest.mark.parametrize("is_last", [False, True])
def test_sequences_are_compressed_and_predicted_in_either_layout(tmp_path, is_last):
    path, samples, expected = create_sequence_model(tmp_path, 5)
    samples = samples.mT if is_last else samples
    for file in (path, compress_source(path, save_arrays(tmp_path, x=samples))):
        np.testing.assert_allclose(trimkit.load(file).predict(samples).outputs, expected, atol=1e-5)


def test_square_sequences_need_a_layout(tmp_path):
    path, samples, expected = create_sequence_model(tmp_path, 3)
    data = save_arrays(tmp_path, x=samples)
    for function in (trimkit.evaluate, compress_source):
        with pytest.raises(trimkit.InputError, match=r"both layouts.*`data.layout`"):
            function(path, data)
    with pytest.warns(UserWarning, match="file's own layout"):
        np.testing.assert_allclose(trimkit.load(path).predict(samples).outputs, expected, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"data.layout": "channels_first"}])
def test_version_1_manifest_keeps_the_layout_of_the_file(tmp_path, settings):
    graph = "g (float[n, 3, 3] x) => (float[n, 12] y) { c = Conv(x, kernel) y = Flatten(c) }"
    path, samples = save_model(tmp_path, graph, create_array(4, 3, 1)), create_array(60, 3, 3)
    data = save_arrays(tmp_path, x=samples, y=run_file(path, samples)[0])
    manifest = {
        "format_version": 1,
        "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
        "inputs": [{"name": "x", "shape": [None, 3, 3], "dtype": "float32", "layout": "channels_last"}],
        "output": {"name": "y", "shape": [None, 12], "dtype": "float32", "kind": "values"},
        "preprocessing": {"inputs": {"input": {"shape": [3, 3], "layout": "channels_last"}}},
    }
    path.with_name(f"{path.name}.json").write_text(json.dumps(manifest))
    assert evaluate_outputs(path, data, settings=settings)["y"]["r2"] == pytest.approx(1)


def test_column_name_selects_the_output_of_a_model_that_is_loaded_after_the_data():
    outputs = tuple(OutputSpec(name=name, shape=(1,)) for name in ("height", "mass"))
    signature = Signature(inputs=(TensorSpec(name="x", shape=(4,)),), outputs=outputs)

    def match_columns(*columns):
        targets = {"": TargetSpec(kind="values", shape=(len(columns),), column_names=columns)}
        resolved = resolve_tasks(
            signature, lambda _: [LOGITS[:4, :1]] * 2, "regression", TaskEvidence(targets)
        )
        return match_targets(resolved, targets)

    assert match_columns("mass") == [None, ""]
    with pytest.raises(trimkit.InputError, match="Give `task` by output name"):
        match_columns("mass", "height")
