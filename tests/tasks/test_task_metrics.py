"""Metrics that are streamed in batches equal scikit-learn's on the whole arrays."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import spearmanr
from sklearn import metrics as reference_metrics

from trimkit.core.errors import InputError
from trimkit.core.signature import OutputSpec, TargetSpec
from trimkit.tasks import get_task, statistics
from trimkit.tasks.summary import select_worst_metrics

SAMPLE_COUNT = 120


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["unweighted", "weighted"])
def weights(request, rng):
    return rng.uniform(0.1, 3, SAMPLE_COUNT) if request.param == "weighted" else None


def stream_metrics(task, outputs, targets=None, weights=None, reference=None, names=None, shape=None):
    kind = "logits" if task in ("classification", "multi_label") else "values"
    spec = OutputSpec(shape=shape or outputs.shape[1:], dtype=outputs.dtype.name, kind=kind, task=task)
    accumulator = get_task(spec).create_accumulator(TargetSpec(kind="classes", shape=(), names=names))
    for start in range(0, len(outputs), 50):
        arrays = (outputs, targets, weights, reference)
        accumulator.update(*(None if array is None else array[start : start + 50] for array in arrays))
    return accumulator.compute()


def assert_metrics(actual, **expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_classification(rng, weights):
    labels = rng.integers(0, 7, SAMPLE_COUNT)
    logits = rng.normal(size=(SAMPLE_COUNT, 7)) + 1.5 * np.eye(7)[labels]
    metrics = stream_metrics("classification", logits, labels, weights, names=tuple("abcdefg"))
    predictions, scores, options = logits.argmax(1), softmax(logits, 1), {"sample_weight": weights}
    assert_metrics(
        metrics,
        accuracy=reference_metrics.accuracy_score(labels, predictions, **options),
        balanced_accuracy=reference_metrics.balanced_accuracy_score(labels, predictions, **options),
        f1=reference_metrics.f1_score(labels, predictions, average="macro", **options),
        top5=reference_metrics.top_k_accuracy_score(labels, scores, k=5, **options),
        auc=reference_metrics.roc_auc_score(labels, scores, multi_class="ovr", **options),
        average_precision=reference_metrics.average_precision_score(labels, scores, **options),
    )
    recalls = reference_metrics.recall_score(labels, predictions, average=None, **options)
    assert metrics["recall_by_class"] == pytest.approx(dict(zip("abcdefg", recalls, strict=True)))
    assert "mean_iou" not in metrics


@pytest.mark.parametrize("has_class_indices", [False, True])
def test_segmentation_ignores_unlabeled_pixels(rng, weights, has_class_indices):
    labels = rng.integers(-1, 3, (SAMPLE_COUNT, 4, 5))
    logits = rng.normal(size=(*labels.shape, 3)) + np.eye(3)[labels]
    outputs = logits.argmax(-1) if has_class_indices else logits
    metrics = stream_metrics("classification", outputs, labels, weights, names=tuple("abc"))
    mask = labels >= 0
    pixel_weights = None if weights is None else (weights[:, None, None] * mask)[mask]
    arguments = {"y_true": labels[mask], "y_pred": logits.argmax(-1)[mask], "sample_weight": pixel_weights}
    assert_metrics(
        metrics,
        accuracy=reference_metrics.accuracy_score(**arguments),
        mean_iou=reference_metrics.jaccard_score(**arguments, average="macro"),
    )


def test_multi_label(rng, weights):
    labels = np.float32(rng.random((SAMPLE_COUNT, 4)) < 0.3)
    logits = rng.normal(size=labels.shape) + 2 * labels - 1
    options = {"sample_weight": weights, "average": "macro"}
    assert_metrics(
        stream_metrics("multi_label", logits, labels, weights),
        average_precision=reference_metrics.average_precision_score(labels, expit(logits), **options),
        auc=reference_metrics.roc_auc_score(labels, expit(logits), **options),
        f1=reference_metrics.f1_score(labels, logits > 0, **options),
    )
    with pytest.raises(InputError, match=r"`task: multi_label` needs labels of 0 or 1"):
        stream_metrics("multi_label", logits, 2 * labels)


def test_regression_with_a_large_offset_and_a_constant_column(rng, weights):
    targets = rng.normal(size=(SAMPLE_COUNT, 3)) * [1, 50, 0] + [1e8, 0, 0.1]
    outputs = targets + rng.normal(size=targets.shape) * [0.5, 5, 0]
    assert_metrics(
        stream_metrics("regression", outputs, targets, weights),
        r2=reference_metrics.r2_score(targets, outputs, sample_weight=weights),
        mae=reference_metrics.mean_absolute_error(targets, outputs, sample_weight=weights),
        rmse=reference_metrics.root_mean_squared_error(targets, outputs, sample_weight=weights),
    )


def test_embedding(rng):
    pairs, scores = rng.normal(size=(SAMPLE_COUNT, 2, 8)), rng.random(SAMPLE_COUNT)
    reference = pairs + rng.normal(size=pairs.shape) / 3
    distances = reference_metrics.pairwise.paired_cosine_distances
    assert_metrics(
        stream_metrics("embedding", pairs, scores, reference=reference, shape=(8,)),
        spearman=spearmanr(-distances(pairs[:, 0], pairs[:, 1]), scores).statistic,
        cosine=1 - distances(pairs.reshape(-1, 8), reference.reshape(-1, 8)).mean(),
    )


def test_tensor_error_is_relative_to_the_variance_about_the_mean(rng):
    reference = rng.normal(size=(SAMPLE_COUNT, 3, 2)) + np.array([100, -40])
    outputs = reference + 0.1 + rng.normal(size=reference.shape) / 10
    relative_error = np.mean((outputs - reference) ** 2) / reference.var(axis=0).mean()
    assert_metrics(
        stream_metrics("tensor", outputs, reference=reference),
        explained_variance=1 - relative_error,
        sqnr_db=-10 * np.log10(relative_error),
    )


def test_missing_detections_count_as_error():
    accumulator = get_task(OutputSpec(shape=(2, 2), is_batched=False)).create_accumulator(None)
    reference = np.float32([[[1, -1], [1, -1]]])
    accumulator.update(reference, reference=reference)
    accumulator.update(reference[:, :1], reference=reference)
    assert_metrics(accumulator.compute(), explained_variance=0.75)


@pytest.mark.parametrize("task", ["classification", "multi_label", "regression"])
def test_nan_in_one_output_is_the_worst_value(rng, task):
    outputs = rng.normal(size=(SAMPLE_COUNT, 3))
    targets = outputs.argmax(1) if task == "classification" else np.float32(outputs > 0)
    intact = stream_metrics(task, outputs, targets)
    outputs[70, 1] = np.nan
    worst = select_worst_metrics([intact, stream_metrics(task, outputs, targets)])
    name = get_task(OutputSpec(shape=(3,), task=task)).get_primary_metric(True)
    assert np.isfinite(intact[name]) and np.isnan(worst[name])


def test_segmentation_memory_does_not_grow_with_the_sample_count(rng, monkeypatch):
    monkeypatch.setattr(statistics, "MAX_SAMPLED_VALUES", 20_000)
    logits = rng.normal(size=(4, 32, 32, 3))
    task = get_task(OutputSpec(shape=logits.shape[1:], kind="logits", task="classification"))

    def measure_retained_bytes(batch_count):
        tracemalloc.start()
        accumulator = task.create_accumulator(None)
        for _ in range(batch_count):
            accumulator.update(logits, logits.argmax(-1), reference=logits)
        retained_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert accumulator.compute()["mean_iou"] == 1
        return retained_bytes

    assert measure_retained_bytes(4) * 2 > measure_retained_bytes(64)
