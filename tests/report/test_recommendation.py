"""A degraded artifact is never recommended, and an unmeasured requirement is never met."""

import io
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from rich.console import Console
from support.model_builders import build_onnx, save_onnx
from support.report_fixtures import create_run

from trimkit.core.signature import OutputSpec, Signature, TensorSpec
from trimkit.data.prepare import prepare_dataset
from trimkit.options.base import Options
from trimkit.options.data import DataOptions
from trimkit.options.jobs import ScoreJobOptions
from trimkit.options.stages import Requirements
from trimkit.pipeline.output.artifacts import list_violations
from trimkit.report.compare import compare_runs
from trimkit.report.degradation import measure_degradation
from trimkit.report.eligibility import find_rejections
from trimkit.report.page import write_report
from trimkit.report.rows import select_best_artifacts
from trimkit.report.table import print_table
from trimkit.stages import evaluate
from trimkit.stages.job import Job

LABELS = (np.arange(1000) < 20).astype(int)
CLASSES = ["normal", "fraud"]


def create_scores(predictions, labels=None, class_count=2):
    probabilities = np.eye(class_count)[predictions]
    scores = {"outputs": probabilities, "probabilities": probabilities}
    return scores if labels is None else scores | {"labels": labels}


def create_artifact(path, size, metrics, **fields):
    defaults = {"latency_ms": size / 1000, "missed": [], "test_digest": "digest"}
    return defaults | {"path": path, "bytes": size, "metrics": metrics} | fields


def create_artifacts(reference, candidate, **fields):
    summary = run_score_stage(own=candidate, baseline=reference)
    return [
        create_artifact("source", 4000, **run_score_stage(is_baseline=True, own=reference)),
        create_artifact("small", 1000, **summary, baseline="source", float_parent="source", **fields),
    ]


def get_recommended_paths(artifacts):
    return {artifact["path"] for _, artifact in select_best_artifacts(artifacts)}


def run_score_stage(is_baseline=False, **scores_by_role):
    """Run the evaluate stage on ONNX files that look up each role's `outputs` by sample index."""
    own = scores_by_role["own"]
    with TemporaryDirectory() as name:
        directory, labels = Path(name), {"y": own["labels"]} if "labels" in own else {}
        np.savez(directory / "data.npz", x=np.arange(len(own["outputs"]))[:, None], **labels)
        section = {"source": "arrays", "path": str(directory / "data.npz")}
        options = DataOptions.model_validate(section | ({"classes": CLASSES} if labels else {}))
        inputs = {"data": directory / "data"}
        prepare_dataset(options, inputs["data"], is_evaluation_only=True)
        for role, scores in scores_by_role.items():
            inputs[f"{role}_export"] = inputs[f"{role}_outputs"] = export = directory / role
            save_lookup_model(export, scores["outputs"], "probabilities" in scores)
            evaluate.run(Job(None, Options(), {"export": export, "data": inputs["data"]}, export, export))
        evaluate.score_outputs(
            Job(None, ScoreJobOptions(is_baseline=is_baseline), inputs, directory, directory)
        )
        return json.loads((directory / "summary.json").read_bytes(), parse_constant=lambda _: None)


def save_lookup_model(directory, outputs, is_classifier):
    directory.mkdir()
    shape = outputs.shape[1:]
    graph = f"graph (int64[n, 1] x) => (float[n, {str(list(shape))[1:-1]}] y) {{ y = GatherND(table, x) }}"
    save_onnx(build_onnx(graph, table=np.float32(outputs)), directory)
    meaning = {"kind": "probabilities", "task": "classification"} if is_classifier else {}
    signature = Signature(
        inputs=(TensorSpec(name="x", shape=(1,), dtype="int64"),),
        outputs=(OutputSpec(name="y", shape=shape, **meaning),),
    )
    (directory / "signature.json").write_text(signature.model_dump_json())


@pytest.mark.parametrize(
    ("require", "expected"),
    [
        ({}, "source"),
        ({"max_bytes": 5000}, "source"),
        ({"max_drop": 9}, "small"),
        ({"min_accuracy": 0.9}, "small"),
    ],
)
def test_only_an_accuracy_requirement_replaces_the_default_limit(require, expected):
    predictions = (np.arange(1000) < 100).astype(int)
    artifacts = create_artifacts(
        create_scores(LABELS, LABELS), create_scores(predictions, LABELS), require=require
    )
    assert get_recommended_paths(artifacts) == {expected}
    assert bool(select_best_artifacts(artifacts[1:])) == (expected == "small")


@pytest.mark.parametrize(("detected_count", "expected"), [(0, "source"), (9, "source"), (18, "small")])
def test_file_that_loses_a_rare_class_is_not_recommended(detected_count, expected):
    candidate = create_scores((np.arange(1000) < detected_count).astype(int), LABELS)
    artifacts = create_artifacts(create_scores(LABELS, LABELS), candidate, require={"max_drop": 3})
    assert get_recommended_paths(artifacts) == {expected}


def test_lost_classes_without_labels_ignore_classes_with_few_samples():
    predictions = np.r_[np.arange(100), np.full(20, 7)]
    reference, candidate = (
        create_scores(values, class_count=100) for values in (predictions, np.maximum(predictions, 8))
    )
    assert measure_degradation(reference, candidate, None)["lost_classes"] == ["7"]


@pytest.mark.parametrize(("noise_std", "expected"), [(0.05, "small"), (0.6, "source"), (np.nan, "source")])
def test_regression_error_is_relative_to_the_variance_of_the_outputs(noise_std, expected):
    signal, noise = np.random.default_rng(0).normal(size=(2, 500, 1))
    artifacts = create_artifacts({"outputs": 100 + signal}, {"outputs": 100 + signal + noise_std * noise})
    assert get_recommended_paths(artifacts) == {expected}


def test_low_agreement_is_rejected_without_labels():
    artifact = create_artifact(
        "small", 1, {"accuracy": None, "agreement": 0.9, "sqnr_db": 30}, baseline="source"
    )
    assert find_rejections([artifact]) == {"small": "90.0% agreement with source"}


@pytest.mark.parametrize("is_pruned", [True, False])
def test_pruned_file_needs_a_measurement(is_pruned):
    artifact = create_artifact("small", 1, {"accuracy": None}, is_pruned=is_pruned, latency_ms=None)
    assert bool(select_best_artifacts([artifact])) != is_pruned


def test_terminal_and_html_reject_a_lost_class_in_a_stored_run_without_that_metric(tmp_path):
    create_run(tmp_path / "run")
    path = tmp_path / "run/keras/sparse-int8.tflite.npz"
    scores = dict(np.load(path))
    scores["probabilities"][:, 1] = 0
    np.savez(path, **scores)
    merged = compare_runs([tmp_path / "run"], tmp_path)
    console = Console(file=io.StringIO())
    print_table(merged, console)
    write_report(merged, tmp_path, tmp_path / "report")
    terminal, page = console.file.getvalue(), (tmp_path / "report/report.html").read_text()
    reason = "less than half the recall of dense on class quark"
    assert f"Not recommended: run/keras/sparse-int8.tflite ({reason})" in terminal
    assert "Smallest and fastest: run/torch/sparse-int8.onnx" in terminal
    assert f"Not recommended: {reason}" in page
    assert "keras/sparse-int8" not in page.partition('id="files"')[0]


@pytest.mark.parametrize(("is_baseline", "expected_count"), [(True, 0), (False, 1)])
def test_max_drop_is_missed_without_a_baseline(is_baseline, expected_count):
    scores = create_scores(LABELS, LABELS)
    summary = run_score_stage(is_baseline, own=scores, parent=scores)
    violations = list_violations(create_artifact("small", 1, **summary), Requirements(max_drop=1))
    assert len(violations) == expected_count and all("needs a baseline" in text for text in violations)


def test_nan_outputs_meet_no_accuracy_requirement():
    scores = {name: np.full((1000, 2), np.nan) for name in ("outputs", "probabilities")} | {"labels": LABELS}
    summary = run_score_stage(own=scores, baseline=create_scores(LABELS, LABELS))
    require = Requirements(min_accuracy=0.9, min_auc=0.1, max_drop=5)
    assert len(list_violations(create_artifact("small", 1, **summary), require)) == 3


def test_sqnr_without_labels_includes_the_error_of_pruning():
    outputs = np.random.default_rng(0).normal(size=(200, 4, 4))
    outputs -= outputs.mean(axis=0)
    pruned = {"outputs": 0.9 * outputs}
    summary = run_score_stage(own=pruned, parent=pruned, baseline={"outputs": outputs})
    assert summary["metrics"]["sqnr_db"] == pytest.approx(20)
