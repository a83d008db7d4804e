"""The terminal table, results.csv and report.html of real runs, for each task."""

import csv
import io
import re

import numpy as np
import pytest
from rich.console import Console
from sklearn.metrics import jaccard_score, precision_recall_curve
from support.in_process import compress_in_process
from support.model_builders import build_onnx, create_array, save_onnx

from trimkit.report.compare import compare_runs
from trimkit.report.eligibility import find_rejections
from trimkit.report.page import REPORT_FILE_NAMES, write_report
from trimkit.report.plots.class_curves import compute_roc_curve
from trimkit.report.rows import select_best_artifacts
from trimkit.report.table import print_table

SAMPLES, KERNEL, BIAS = create_array(600, 4), create_array(4, 3), np.float32([3, 0, 0])
LOGITS = SAMPLES @ KERNEL + BIAS
NOISY_LOGITS = LOGITS + create_array(600, 3, scale=0.5)
LINEAR_GRAPH = "g (float[n, 4] x) => (float[n, 3] y) { y = Gemm(x, kernel, bias) }"
COMMON_PLOTS = {"tradeoff", "weights", "sensitivity", "outputs"}


def compress_graph(directory, graph, arrays, **keywords):
    directory.mkdir(exist_ok=True)
    np.savez(directory / "data.npz", **arrays)
    path = save_onnx(build_onnx(graph, kernel=KERNEL, bias=BIAS), directory)
    return compress_in_process(path, directory / "data.npz", directory / "run", **keywords)


def render_table(results):
    stream = io.StringIO()
    print_table(results, Console(file=stream, width=80))
    return stream.getvalue()


def get_table_titles(results):
    return render_table(results).split("\n")[1].split()


def render_report(run):
    """Return the page's text, the names of the task's plots, and the quantized file's row of results.csv."""
    write_report(run, run.folder, directory := run.folder / "report")
    assert {path.name for path in directory.iterdir()} <= set(REPORT_FILE_NAMES)
    text = " ".join(re.sub("<[^>]*>", " ", (directory / "report.html").read_text()).split())
    *_, row = csv.DictReader((directory / "results.csv").read_text().splitlines())
    return text, {path.stem for path in directory.glob("*.png")} - COMMON_PLOTS, row


def test_regression_report_and_comparison(tmp_path):
    run = compress_graph(tmp_path, LINEAR_GRAPH, {"x": SAMPLES, "y": NOISY_LOGITS}, task="regression")
    metrics = run.artifacts[-1]["metrics"]

    text, plots, row = render_report(run)

    assert get_table_titles(run)[4:8] == ["R²", "Drop", "MAE", "RMSE"]
    assert plots == {"regression"} and "R² against size and latency" in text and "ccuracy" not in text
    assert (row["primary_metric"], float(row["r2"]), row["drop_low"]) == ("r2", metrics["r2"], "")
    merged = compare_runs([run.folder], tmp_path / "comparison")
    assert f"{metrics['r2']:.4f}" in render_table(merged)


def test_multi_label_report(tmp_path):
    run = compress_graph(tmp_path, LINEAR_GRAPH, {"x": SAMPLES, "y": NOISY_LOGITS > 0}, task="multi_label")

    text, plots, row = render_report(run)

    assert get_table_titles(run)[4:7] == ["AP", "Drop", "F1"]
    assert plots == {"precision_recall", "roc"} and "By label" in text and "rejection" not in text
    assert (
        float(row["average_precision.1"]) == run.artifacts[-1]["metrics"]["average_precision_by_class"]["1"]
    )


def test_only_an_unbalanced_classifier_shows_recall_f1_and_average_precision(tmp_path):
    labels = NOISY_LOGITS.argmax(axis=1)
    rows = np.concatenate(
        [np.flatnonzero(labels == index)[: np.bincount(labels).min()] for index in range(3)]
    )
    balanced = compress_graph(tmp_path / "balanced", LINEAR_GRAPH, {"x": SAMPLES[rows], "y": labels[rows]})
    unbalanced = compress_graph(tmp_path, LINEAR_GRAPH, {"x": SAMPLES, "y": labels})

    text, plots, _ = render_report(unbalanced)

    assert get_table_titles(unbalanced)[4:9] == ["Accuracy", "Drop", "Recall", "F1", "AP"]
    assert not {"Recall", "F1", "AP"} & set(get_table_titles(balanced))
    assert plots == {"precision_recall", "roc", "roc_log", "confusion"}
    assert re.search(r"Accuracy \S+ .*Recall \S+ .*F1 \S+ .*AP \S+ .*All files", text.partition("to ship")[2])


def test_segmentation_and_tensor_outputs_are_reported_separately(tmp_path):
    graph = """g (float[n, 3, 2, 4] x) => (float[n, 3, 2, 4] features, float[n, 3, 2, 3] mask) {
        features = Relu(x)
        mask = MatMul(x, kernel)
    }"""
    images, labels = SAMPLES.reshape(-1, 3, 2, 4), (NOISY_LOGITS - BIAS).argmax(axis=1).reshape(-1, 3, 2)
    run = compress_graph(tmp_path, graph, {"x": images, "y_mask": labels}, task={"mask": "classification"})
    outputs, scores = run.artifacts[-1]["outputs"], np.load(run.folder / run.artifacts[-1]["scores"])

    text, plots, row = render_report(run)

    assert {"iou", "confusion", "output_errors"} <= plots and "By class: mask" in text
    assert "mIoU" in get_table_titles(run) and "worst of 2 outputs" in render_table(run)
    assert float(row["outputs.features.sqnr_db"]) == outputs["features"]["sqnr_db"] and row["drop_low"] == ""
    expected_ious = jaccard_score(scores["labels_1"], scores["probabilities_1"].argmax(axis=1), average=None)
    assert [float(row[f"outputs.mask.iou.{index}"]) for index in range(3)] == pytest.approx(expected_ious)


def test_embedding_report_plots_the_scored_pairs(tmp_path):
    first, second = LOGITS[:300], LOGITS[300:]
    cosines = np.vecdot(first, second) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    arrays = {"x_a": SAMPLES[:300], "x_b": SAMPLES[300:], "y": cosines}
    run = compress_graph(tmp_path, LINEAR_GRAPH, arrays, task="embedding")
    assert render_report(run)[1] == {"similarity"} and get_table_titles(run)[4] == "Spearman"


def test_precision_matches_scikit_learn_with_sample_weights():
    scores, is_positive, weights = LOGITS[:, 1], NOISY_LOGITS[:, 1] > 1, np.abs(SAMPLES[:, 0])
    curve = compute_roc_curve(scores, is_positive, weights)
    expected = np.column_stack(precision_recall_curve(is_positive, scores, sample_weight=weights)[:2])
    actual = np.column_stack([curve.compute_precision(), curve.tpr])
    assert len(actual) > 50 and np.abs(actual[:, None] - expected).max(axis=2).min(axis=1).max() < 1e-5


def create_artifact(path, size, outputs, primary_metric=None, require=None, **metrics):
    """`outputs` maps each name to its task, its primary metric and its metrics."""
    outputs = {
        name: {"task": task, "primary_metric": metric, **values}
        for name, (task, metric, values) in outputs.items()
    }
    first = next(iter(outputs.values()))
    return {
        **{"path": path, "bytes": size, "latency_ms": None, "missed": [], "baseline": "source"},
        **{"metrics": first | metrics, "outputs": outputs, "require": require or {}},
        "primary_metric": primary_metric or first["primary_metric"],
    }


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (("regression", "r2", {"r2": 0.7, "drop": 6, "sqnr_db": 30}), "6.0 R² points below source"),
        (("regression", "r2", {"r2": 0.7, "drop": 4, "sqnr_db": 9}), None),
        (("regression", "r2", {"r2": None, "sqnr_db": 30}), "its R² could not be measured"),
        (("embedding", "cosine", {"cosine": 0.9, "sqnr_db": 30}), "90.0% cosine similarity with source"),
        (("embedding", "cosine", {"cosine": 0.99, "sqnr_db": 3}), None),
        (("tensor", "agreement", {"agreement": 0.98, "sqnr_db": 3}), None),
        (("tensor", "explained_variance", {"sqnr_db": 9}), "a centered SQNR of 9.0 dB against source"),
    ],
)
def test_default_limit_applies_to_the_primary_metric(output, reason):
    assert find_rejections([create_artifact("small", 1, {"y": output})]).get("small") == reason


def test_every_output_has_a_limit_unless_a_custom_metric_or_a_requirement_replaces_it():
    outputs = {
        "label": ("classification", "accuracy", {"accuracy": 0.9, "drop": 0}),
        "boxes": ("tensor", "explained_variance", {"sqnr_db": 9}),
    }
    artifacts = [
        create_artifact("default", 1, outputs),
        create_artifact("required", 1, outputs, require={"min_metrics": {"explained_variance": 0.8}}),
        create_artifact("custom", 1, outputs, "custom", custom=0.3, drop=1),
        create_artifact("custom_drop", 1, outputs, "custom", custom=0.3, drop=7),
    ]
    assert find_rejections(artifacts) == {
        "default": "a centered SQNR of 9.0 dB against source on output 'boxes'",
        "custom_drop": "7.0 custom metric points below source",
    }


def test_files_of_different_runs_are_ranked_by_their_primary_metric():
    poor, fair, good = (
        create_artifact(str(r2), size, {"y": ("regression", "r2", {"r2": r2})})
        for size, r2 in ((500, 0.5), (1000, 0.77), (1020, 0.8))
    )
    assert find_rejections([poor, fair, good]) == {"0.5": "30.0 R² points below the best file"}
    assert select_best_artifacts([poor, fair, good]) == [("Smallest", good)]
