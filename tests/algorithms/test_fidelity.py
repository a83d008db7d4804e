import numpy as np
import pytest

from trimkit.algorithms.metrics.fidelity import (
    FidelityLimits,
    OutputComparison,
    find_selection_violations,
    stack_output,
)
from trimkit.algorithms.metrics.selection import match_rows
from trimkit.core.signature import OutputSpec


def find_violations(expected, actual, kind):
    return " ".join(OutputComparison(expected, actual, kind).find_violations(FidelityLimits()))


def test_lost_rare_class_is_a_violation_though_agreement_is_high():
    logits = np.float32(np.random.default_rng(0).normal(size=(2000, 5)) * [4, 4, 4, 4, 0] - [0, 0, 0, 0, 99])
    logits[:8, 4] = logits[:8].max(axis=1) + 0.01
    lowered = logits - np.float32([0, 0, 0, 0, 0.02])

    assert find_violations(logits, logits, "logits") == ""
    assert "8 of the 8 predictions of class 4" in find_violations(logits, lowered, "logits")


def test_error_is_measured_about_the_mean():
    rng = np.random.default_rng(0)
    values = np.float32(1000 + rng.normal(size=(500, 1)))

    assert "SQNR is 6." in find_violations(values, values + np.float32(0.48), "values")


def test_scores_concatenated_with_pixel_boxes_are_checked():
    rng = np.random.default_rng(0)
    detections = np.float32(rng.random((20, 84, 50)) * np.where(np.arange(84) < 4, 640, 1)[:, None])

    assert "axis 1" in find_violations(detections, np.rint(detections / 2.5) * 2.5, "values")


@pytest.mark.parametrize("kind", ["values", "logits", "probabilities"])
def test_nan_output_is_a_violation(kind):
    values = np.random.default_rng(0).random((300, 3), np.float32)
    corrupted = values.copy()
    corrupted[5, 1] = np.nan

    assert find_violations(values, corrupted, kind)


def find_output_violations(spec, expected, actual):
    arrays = stack_output(spec, [expected], [actual])
    rows_per_sample = len(arrays[0]) / len(expected)
    comparison = OutputComparison(*arrays, spec.kind, task=spec.task, rows_per_sample=rows_per_sample)
    return " ".join(comparison.find_violations(FidelityLimits()))


def test_classes_are_compared_per_pixel():
    spec = OutputSpec(shape=(3, 16, 16), kind="logits", task="classification", channels_first=True)
    logits = np.float32(np.random.default_rng(0).normal(size=(50, *spec.shape)) * 4)
    logits[:, 2] = logits[:, :2].max(axis=1) + np.where(np.arange(16) < 1, 0.01, -5)
    lowered = logits - np.float32([0, 0, 0.02])[:, None, None]

    assert find_output_violations(spec, logits, logits + 0.1) == ""
    assert "800 of the 800 predictions of class 2" in find_output_violations(spec, logits, lowered)


def test_labels_are_compared_independently():
    spec, rng = OutputSpec(shape=(40,), kind="logits", task="multi_label"), np.random.default_rng(0)
    logits = np.float32(rng.normal(size=(1000, 40)) * 3)
    noisy = logits + np.float32(rng.normal(size=logits.shape) * 0.05)
    logits[:, 7], noisy[:, 7] = -3, -3

    assert find_output_violations(spec, logits, noisy) == ""
    logits[:20, 7], noisy[:20, 7] = 0.01, -0.01
    assert "20 of the 20 predictions of class 7" in find_output_violations(spec, logits, noisy)


def test_embeddings_are_compared_by_cosine_about_their_mean():
    spec = OutputSpec(shape=(64,), task="embedding")
    vectors, noise = np.float32(np.random.default_rng(0).normal(size=(2, 200, 64)))

    assert find_output_violations(spec, vectors + 50, vectors + 50 + 0.11 * noise) == ""
    assert "cosine" in find_output_violations(spec, vectors + 50, vectors + 50 + 0.16 * noise)


def test_detections_are_compared_as_sets():
    spec = OutputSpec(shape=(1, 4), dynamic_axes={0: "count"}, is_batched=False, is_selection=True)
    boxes = list(np.float32(np.random.default_rng(0).random((50, 12, 4))))
    expected = [rows[1:] for rows in boxes]

    def find_set_violations(actual):
        return " ".join(find_selection_violations(match_rows(spec, expected, actual), FidelityLimits()))

    assert find_set_violations([rows[::-1] for rows in boxes]) == ""
    assert "unmatched" in find_set_violations([rows[:5] for rows in expected])
    assert "SQNR" in find_set_violations([rows + 0.04 for rows in expected])
