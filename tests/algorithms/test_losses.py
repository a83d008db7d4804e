import numpy as np
import pytest
from scipy import special
from scipy.spatial.distance import cosine
from sklearn.metrics import log_loss, mean_squared_error

from trimkit.algorithms.training.distillation import TEMPERATURE
from trimkit.algorithms.training.losses import (
    NUMPY_OPERATIONS,
    LossTerm,
    compute_teacher_targets,
    compute_total_loss,
)

ACTUAL, EXPECTED = np.random.default_rng(0).normal(size=(2, 40, 3)).astype(np.float32)
WEIGHTS = np.linspace(0, 2, 40)
ACTIVATIONS = {"cross_entropy": lambda x: special.softmax(x, axis=1), "binary_cross_entropy": special.expit}


def compute_loss(term, outputs, targets):
    """Use one sample of 40 positions, each with its entry of `WEIGHTS`."""
    return compute_total_loss([term], [outputs[None]], [[targets, WEIGHTS[:, None]]], NUMPY_OPERATIONS)


@pytest.mark.parametrize("kind", ["logits", "probabilities"])
@pytest.mark.parametrize("loss", ACTIVATIONS)
def test_class_losses_match_scikit_learn_and_scipy(loss, kind):
    activate, is_binary = ACTIVATIONS[loss], loss == "binary_cross_entropy"
    outputs, teacher_outputs = (x if kind == "logits" else activate(x) for x in (ACTUAL, EXPECTED))
    labels = np.float32(EXPECTED > 0) if is_binary else EXPECTED.argmax(axis=1)
    weights = np.repeat(WEIGHTS, 3) if is_binary else WEIGHTS
    probabilities = activate(ACTUAL).ravel() if is_binary else activate(ACTUAL)

    actual = compute_loss(LossTerm(0, loss, kind, 3), outputs, labels)

    assert actual == pytest.approx(log_loss(labels.ravel(), probabilities, sample_weight=weights), rel=1e-4)

    term = LossTerm(0, loss, kind, 3, has_teacher=True, coefficient=0.5)
    teacher, student = activate(EXPECTED / TEMPERATURE), activate(ACTUAL / TEMPERATURE)
    entropies = special.rel_entr(teacher, student)
    divergences = (
        (entropies + special.rel_entr(1 - teacher, 1 - student)).mean(1) if is_binary else entropies.sum(1)
    )

    actual = compute_loss(term, outputs, compute_teacher_targets(term, teacher_outputs))

    assert actual == pytest.approx(0.5 * TEMPERATURE**2 * np.average(divergences, weights=WEIGHTS), rel=1e-3)


def test_value_losses_match_scikit_learn_and_scipy():
    squared_error, distance = (
        compute_loss(LossTerm(0, loss, "values", 3), ACTUAL, EXPECTED) for loss in ("squared_error", "cosine")
    )

    assert squared_error == pytest.approx(mean_squared_error(EXPECTED, ACTUAL, sample_weight=WEIGHTS))
    distances = list(map(cosine, ACTUAL, EXPECTED, strict=True))
    assert distance == pytest.approx(np.average(distances, weights=WEIGHTS), rel=1e-5)
