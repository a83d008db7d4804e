"""The evaluate stage, `trimkit.evaluate` and the validation scorer, on ONNX files."""

import numpy as np
import pytest
from sklearn.metrics import jaccard_score, r2_score
from support.in_process import compress_in_process, run_in_process
from support.model_builders import build_onnx, create_array, run_file, save_onnx

import trimkit
from trimkit.core.signature import OutputSpec, Signature, TensorSpec
from trimkit.data.dataset import Dataset
from trimkit.data.prepare import prepare_dataset
from trimkit.options.data import DataOptions
from trimkit.pipeline.execution.local import LocalExecutor
from trimkit.stages.scoring import score_arrays
from trimkit.stages.scoring.validation import ValidationScorer

SAMPLES, KERNEL = create_array(400, 16), create_array(16, 3)
METRIC_SOURCE = """
from pathlib import Path
import numpy as np

def score(predict, split):
    assert split in ("validation", "test")
    scale = float(Path(__file__).with_name("scale.txt").read_text())
    return scale * float(np.mean(predict({"x": np.eye(16, dtype="float32")})["y"] > 0))
"""


def save_dense_model(directory):
    graph = "graph (float[n, 16] x) => (float[n, 3] y) { y = MatMul(x, kernel) }"
    return save_onnx(build_onnx(graph, kernel=KERNEL), directory)


def save_data(directory, **arrays):
    np.savez(directory / "data.npz", **arrays)
    return directory / "data.npz"


def test_each_output_is_scored_and_metrics_holds_the_worst(tmp_path):
    graph = """graph (float[n, 16] x) => (float[n, 3] kind, float[n, 3] price, float[n, 3] extra) {
        kind = MatMul(x, kernel) price = Neg(kind) extra = Relu(kind) }"""
    path, logits = save_onnx(build_onnx(graph, kernel=KERNEL), tmp_path), SAMPLES @ KERNEL
    prices = create_array(400, 3) - logits
    data = save_data(tmp_path, x=SAMPLES, y_kind=logits.argmax(1), y_price=prices)
    require = {"min_metrics": {"r2": 0.999, "extra.explained_variance": 0.9, "mean_iou": 0.1}}
    with pytest.raises(trimkit.RequirementError) as raised:
        compress_in_process(path, data, tmp_path / "out", settings={"stages.evaluate.require": require})
    source, quantized = raised.value.run.artifacts
    outputs, metrics = quantized["outputs"], quantized["metrics"]
    assert [output["task"] for output in outputs.values()] == ["classification", "regression", "tensor"]
    rows = np.load(tmp_path / "out" / quantized["scores"])["rows"]
    actual = run_file(tmp_path / "out" / quantized["path"], SAMPLES[rows])
    assert metrics["accuracy"] == np.mean(actual[0].argmax(1) == logits.argmax(1)[rows])
    assert metrics["r2"] == pytest.approx(r2_score(prices[rows], actual[1]))
    assert outputs["price"]["drop"] == pytest.approx(100 * (source["metrics"]["r2"] - metrics["r2"]))
    assert outputs["extra"]["drop"] == pytest.approx(100 * (1 - outputs["extra"]["explained_variance"]))
    assert metrics["drop"] == max(output["drop"] for output in outputs.values())
    assert metrics["sqnr_db"] == min(output["sqnr_db"] for output in outputs.values())
    for artifact in (source, quantized):
        assert [text.split()[0] for text in artifact["missed"]] == ["min_metrics.r2", "min_metrics.mean_iou"]


def test_large_outputs_are_stored_in_part_and_scored_in_full(tmp_path, monkeypatch):
    monkeypatch.setattr(score_arrays, "MAX_STORED_VALUES", 5000)
    graph = "graph (float[n, 4, 20, 20] x) => (float[n, 3, 20, 20] y) { y = Conv(x, kernel) }"
    path = save_onnx(build_onnx(graph, kernel=create_array(3, 4, 1, 1)), tmp_path)
    images = create_array(60, 4, 20, 20)
    (expected,) = run_file(path, images)
    masks = (expected + create_array(*expected.shape)).argmax(1)
    masks[:, 0] = -1
    data = save_data(tmp_path, x_train=images, y_train=masks, x_test=images, y_test=masks)
    run = compress_in_process(path, data, tmp_path / "out", settings={"data.layout": "channels_first"})
    quantized = run.artifacts[1]
    (actual,) = run_file(run.folder / quantized["path"], images)
    assert len(np.load(run.folder / quantized["scores"])["outputs"]) == 4
    mean_iou = jaccard_score(masks[:, 1:].ravel(), actual.argmax(1)[:, 1:].ravel(), average="macro")
    assert quantized["metrics"]["mean_iou"] == pytest.approx(mean_iou)
    assert quantized["metrics"]["agreement"] == pytest.approx(np.mean(actual.argmax(1) == expected.argmax(1)))


def test_evaluate_compares_a_source_with_its_quantized_file_on_the_test_split(tmp_path):
    path = save_dense_model(tmp_path)
    data = save_data(tmp_path, x=SAMPLES, y=(SAMPLES @ KERNEL + create_array(400, 3) > 0).astype(int))
    run = compress_in_process(path, data, tmp_path / "out", task="multi_label")
    stored = run.artifacts[1]
    source, quantized = trimkit.evaluate([path, run.folder / stored["path"]], data)["artifacts"]
    assert source["test_samples"] == quantized["test_samples"] == 80
    assert source["test_digest"] == quantized["test_digest"] == stored["test_digest"]
    for name in ("average_precision", "drop", "sqnr_db"):
        assert quantized["metrics"][name] == pytest.approx(stored["metrics"][name], abs=1e-6)


def test_argmax_output_is_scored(tmp_path):
    graph = """graph (float[n, 16] x) => (int64[n] y) {
        logits = MatMul(x, kernel) y = ArgMax<axis = 1, keepdims = 0>(logits) }"""
    labels = (SAMPLES @ KERNEL).argmax(1)
    labels[:40] = (labels[:40] + 1) % 3
    path, data = (
        save_onnx(build_onnx(graph, kernel=KERNEL), tmp_path),
        save_data(tmp_path, x=SAMPLES, y=labels),
    )
    assert trimkit.evaluate(path, data)["artifacts"][0]["metrics"]["accuracy"] == pytest.approx(0.9)
    mask = labels != 1
    data = save_data(tmp_path, x=SAMPLES[mask], y=labels[mask])
    accuracy = np.mean((SAMPLES @ KERNEL).argmax(1)[mask] == labels[mask])
    assert trimkit.evaluate(path, data)["artifacts"][0]["metrics"]["accuracy"] == pytest.approx(accuracy)


def test_scored_pairs_give_spearman(tmp_path):
    first, second = SAMPLES @ KERNEL, SAMPLES[::-1] @ KERNEL
    cosines = np.vecdot(first, second) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    data = save_data(tmp_path, x_x_a=SAMPLES, x_x_b=SAMPLES[::-1], y=np.exp(cosines))
    run = compress_in_process(
        save_dense_model(tmp_path), data, tmp_path / "out", task="embedding", max_drop=1
    )
    source, quantized = run.artifacts
    assert source["metrics"]["spearman"] == pytest.approx(1, abs=1e-3)
    assert quantized["primary_metric"] == "spearman" and 0.99 < quantized["metrics"]["cosine"] <= 1


def test_metric_is_rerun_when_a_file_that_it_reads_changes(tmp_path, monkeypatch):
    run_task = LocalExecutor.run  # Only a worker process tracks reads. The report's plots are slow.
    monkeypatch.setattr(
        LocalExecutor,
        "run",
        lambda self, task, *arguments: (
            [] if task.function == "report:run" else run_task(self, task, *arguments)
        ),
    )
    (tmp_path / "metric.py").write_text(METRIC_SOURCE)
    recipe = {
        "model": {"file": str(save_dense_model(tmp_path))},
        "metric": f"{tmp_path / 'metric.py'}:score",
        "stages": [{"stage": "evaluate"}],
    }
    for scale in (1, 0.5):
        (tmp_path / "scale.txt").write_text(str(scale))
        (artifact,) = trimkit.run(recipe, tmp_path / "out", quiet=True).artifacts
        assert artifact["primary_metric"] == "custom"
        assert artifact["metrics"]["custom"] == pytest.approx(scale * np.mean(KERNEL > 0))
    (tmp_path / "metric.py").write_text("def score(predict, split):\n    return 0.125\n")
    assert run_in_process(recipe, tmp_path / "out").artifacts[0]["metrics"]["custom"] == 0.125


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda predict, split: 87.5, r"`metric`.*fraction.*87.5"),
        (lambda predict, split: float("nan"), r"`metric`.*fraction.*nan"),
        (lambda predict, split: None, r"`metric`.*fraction.*None"),
        (lambda predict, split: predict({"x": SAMPLES})["z"], r"`metric`.*KeyError"),
        (lambda predict, split: predict({"x": SAMPLES, "z": SAMPLES}), r"`metric`.*inputs are \['x'\]"),
    ],
)
def test_faulty_metric_is_reported(tmp_path, metric, message):
    with pytest.raises(trimkit.InputError, match=message):
        trimkit.evaluate(save_dense_model(tmp_path), metric=metric)


@pytest.mark.parametrize("task", ["classification", "multi_label", "regression", "embedding", "tensor"])
def test_validation_drop_and_its_bound_grow_with_the_error(tmp_path, task):
    outputs = SAMPLES @ KERNEL
    targets = {"classification": outputs.argmax(1), "multi_label": outputs > 0, "regression": outputs}
    path = save_data(tmp_path, x=SAMPLES, **({"y": targets[task]} if task in targets else {}))
    options = DataOptions.model_validate(
        {"source": "arrays", "path": str(path), "split": {"validation": 0.5}}
    )
    prepare_dataset(options, tmp_path / "data", task=task)
    signature = Signature(
        inputs=(TensorSpec(name="x", shape=(16,)),),
        outputs=(OutputSpec(shape=(3,), kind="logits", task=task),),
    )
    scorer = ValidationScorer(signature, Dataset.open(tmp_path / "data"), lambda batch: [batch[0] @ KERNEL])
    exact, noisy, broken = (
        scorer.measure_drop(lambda batch, scale=scale: [batch[0] @ (KERNEL + scale * KERNEL[::-1])])
        for scale in (0, 0.6, np.nan)
    )
    assert exact.points == pytest.approx(0) and exact.upper_bound < 2
    assert 2 < noisy.points < noisy.upper_bound < 3 * noisy.points
    assert broken.points == np.inf


def test_metric_gets_outputs_in_the_layout_of_its_inputs(tmp_path):
    graph = "graph (float[n, 3, 6, 8] x) => (float[n, 2, 6, 8] y) { y = Conv(x, kernel) }"
    path = save_onnx(build_onnx(graph, kernel=create_array(2, 3, 1, 1)), tmp_path)
    images = create_array(5, 3, 6, 8)
    (expected,) = run_file(path, images)

    def score(predict, split):
        first, last = predict({"x": images})["y"], predict({"x": np.moveaxis(images, 1, -1)})["y"]
        return np.mean([first == expected, np.moveaxis(last, -1, 1) == expected])

    assert trimkit.evaluate(path, metric=score)["artifacts"][0]["metrics"]["custom"] == 1


def test_outputs_without_a_batch_axis_or_a_fixed_size_are_scored(tmp_path):
    graph = """graph (float[n, 16] x) => (float[count] kept, float total) {
        scores = MatMul(x, kernel) flat = Reshape(scores, shape) mask = Greater(flat, zero)
        kept = Compress(flat, mask) total = ReduceSum<keepdims = 0>(scores) }"""
    paths = []
    for name, scale in (("first", 1), ("second", 1.1)):
        (tmp_path / name).mkdir()
        constants = {"kernel": np.float32(scale * KERNEL), "shape": np.array([-1]), "zero": np.float32(0)}
        paths.append(save_onnx(build_onnx(graph, **constants), tmp_path / name))
    outputs = trimkit.evaluate(paths, save_data(tmp_path, x=SAMPLES))["artifacts"][1]["outputs"]
    scores = SAMPLES @ KERNEL
    totals = scores.sum(axis=1)
    expected = 1 - 0.01 * np.mean(totals**2) / totals.var()
    assert outputs["total"]["explained_variance"] == pytest.approx(expected, abs=1e-5)
    # Selected values are compared as sets: each must have a neighbor within 0.2 standard deviations.
    distances = [np.abs(row[row > 0, None] - 1.1 * row[row > 0]) for row in scores if (row > 0).any()]
    nearest = np.concatenate([matrix.min(axis) for matrix in distances for axis in (0, 1)])
    # The deviation is estimated from the first samples, so it is known only approximately.
    lower, upper = (np.mean(nearest <= factor * scores[scores > 0].std()) for factor in (0.17, 0.23))
    assert lower <= outputs["kept"]["agreement"] <= upper < 1
