"""Loss terms as data, and their evaluation in any array library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from trimkit.algorithms.metrics.logits import PROBABILITY_FLOOR, to_logits
from trimkit.algorithms.training.distillation import FEATURE_WEIGHT, OUTPUT_WEIGHT, TEMPERATURE
from trimkit.core.signature import OutputKind

LossName = Literal["cross_entropy", "binary_cross_entropy", "squared_error", "cosine"]
EPSILON = 1e-8

type TermTargets = list[Any]
"""A term's targets with shape (positions, columns), optionally followed by weights that broadcast to it.

The targets of a `cross_entropy` term that has no teacher are class indices, with shape (positions,).
"""


@dataclass(frozen=True)
class LossTerm:
    """The weighted mean of a loss over the positions of one output."""

    output_index: int
    loss: LossName
    kind: OutputKind
    width: int
    """The channels-last output is reshaped to (positions, width)."""
    has_teacher: bool = False
    """Whether the targets come from `compute_teacher_targets`."""
    coefficient: float = 1.0

    @property
    def uses_logits(self) -> bool:
        return self.loss in ("cross_entropy", "binary_cross_entropy")


@dataclass(frozen=True)
class LossOperations:
    """The operations whose names or fastest implementations differ between array libraries."""

    xp: Any
    """The array namespace: `numpy`, `torch` or `keras.ops`."""
    log_softmax: Callable[[Any], Any]
    """Over the columns of a matrix."""
    softplus: Callable[[Any], Any]
    cross_entropy: Callable[[Any, Any], Any]
    """Maps logits and class indices to one loss per row."""


def _compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    # Reductions along a short contiguous axis are many times slower.
    values = np.asfortranarray(logits)
    values = values - values.max(axis=1, keepdims=True)
    return values - np.log(np.exp(values).sum(axis=1, keepdims=True))


NUMPY_OPERATIONS = LossOperations(
    np,
    _compute_log_softmax,
    lambda values: np.logaddexp(0, values),
    lambda logits, labels: -_compute_log_softmax(logits)[np.arange(len(labels)), labels],
)


def compute_total_loss(
    terms: Sequence[LossTerm], outputs: Sequence[Any], targets: Sequence[TermTargets], ops: LossOperations
) -> Any:
    """Return the sum of `terms` on a batch of channels-last `outputs`, which are in signature order."""
    total = None
    for term, term_targets in zip(terms, targets, strict=True):
        loss = compute_term_loss(term, outputs[term.output_index], term_targets, ops)
        loss = loss if term.coefficient == 1 else term.coefficient * loss
        total = loss if total is None else total + loss
    return total


def compute_term_loss(term: LossTerm, outputs: Any, targets: TermTargets, ops: LossOperations) -> Any:
    """Return the loss of `term`, without its coefficient."""
    xp, (expected, *weights) = ops.xp, targets
    actual = _to_loss_inputs(term, outputs, xp)
    if term.loss == "squared_error":
        losses = xp.square(actual - expected)
    elif term.loss == "cosine":
        squared_norms = xp.sum(xp.square(actual), 1) * xp.sum(xp.square(expected), 1)
        losses = 1 - xp.sum(actual * expected, 1) / xp.sqrt(squared_norms + EPSILON**2)
    elif term.has_teacher:
        losses = TEMPERATURE**2 * _compute_kl_divergence(term, actual / TEMPERATURE, expected, ops)
    elif term.loss == "cross_entropy":
        losses = ops.cross_entropy(actual, expected)
    else:
        losses = ops.softplus(actual) - expected * actual
    if weights:
        losses = (losses if len(losses.shape) == 2 else losses[:, None]) * weights[0]
    return xp.mean(losses)


def add_feature_loss(loss: Any, features: Any, target_features: Any, xp: Any) -> Any:
    """Combine `loss` with the squared error of a feature map, relative to the target's variance."""
    variance = xp.mean(xp.square(target_features - xp.mean(target_features)))
    error = xp.mean(xp.square(features - target_features))
    return OUTPUT_WEIGHT * loss + FEATURE_WEIGHT * error / (variance + EPSILON)


def compute_teacher_targets(term: LossTerm, outputs: np.ndarray) -> np.ndarray:
    """Return a teacher's probabilities at `TEMPERATURE` if `term` uses logits, and otherwise its values."""
    outputs = outputs.astype(np.float32, copy=False)
    if term.uses_logits and term.kind == "probabilities":
        outputs = np.clip(outputs, 0, 1)
    values = _to_loss_inputs(term, outputs, np)
    if term.loss == "cross_entropy":
        return np.exp(_compute_log_softmax(values / TEMPERATURE), order="C")
    return np.exp(-np.logaddexp(0, -values / TEMPERATURE)) if term.uses_logits else values


def _to_loss_inputs(term: LossTerm, outputs: Any, xp: Any) -> Any:
    """Return `outputs` with one row per position, as logits if `term` uses them."""
    if len(outputs.shape) != 2 or outputs.shape[1] != term.width:
        outputs = xp.reshape(outputs, (-1, term.width))
    if term.loss == "cross_entropy":
        return to_logits(outputs, term.kind, xp)
    if term.uses_logits and term.kind == "probabilities":
        probabilities = xp.clip(outputs, 0, 1)
        return xp.log(probabilities + EPSILON) - xp.log(1 - probabilities + EPSILON)
    return outputs


def _compute_kl_divergence(term: LossTerm, logits: Any, probabilities: Any, ops: LossOperations) -> Any:
    log_probabilities = ops.xp.log(probabilities + PROBABILITY_FLOOR)
    if term.loss == "cross_entropy":
        return ops.xp.sum(probabilities * (log_probabilities - ops.log_softmax(logits)), 1)
    log_complements = ops.xp.log(1 - probabilities + PROBABILITY_FLOOR)
    entropy = -probabilities * log_probabilities - (1 - probabilities) * log_complements
    return ops.softplus(logits) - probabilities * logits - entropy
