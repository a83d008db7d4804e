"""The scalar divergence between two models' outputs, which the quantizer minimizes."""

from collections.abc import Sequence

import numpy as np

from trimkit.algorithms.metrics import fidelity
from trimkit.algorithms.metrics.classification import MIN_PROBABILITY, compute_kl_divergence, to_probabilities
from trimkit.algorithms.metrics.selection import RowMatcher
from trimkit.core.signature import OutputSpec

TEMPERATURE = 2
"""Softens class probabilities, so that few samples measure their divergence well."""
MAX_DIVERGENCE = 1e6
MAX_SCORE_ROWS = 2**14
"""The KL divergence of all pixels of a segmentation would take longer than its forward pass."""
UNMATCHED_ROW_COST = 0.05
"""Makes the default `max_unmatched_fraction` cost about as much as the default `min_sqnr_db`."""


class OutputDivergence:
    """Sums over all outputs: KL divergence for class scores, and otherwise squared error over variance."""

    def __init__(self, reference: Sequence[Sequence[np.ndarray]], specs: Sequence[OutputSpec]) -> None:
        """`reference` holds the float model's outputs for each of several batches."""
        self._specs = specs
        self._matchers: dict[int, RowMatcher] = {}
        self._variances: dict[int, np.ndarray] = {}
        for index, (spec, batches) in enumerate(zip(specs, zip(*reference, strict=True), strict=True)):
            if spec.is_selection:
                self._matchers[index] = RowMatcher(spec, batches)
            elif spec.kind == "values":
                self._variances[index] = _estimate_variance(fidelity.stack_output(spec, batches, batches)[0])

    def compute(self, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
        """Return the mean divergence per sample of one batch."""
        total = sum(
            self._compute_output(index, expected[index], actual[index]) for index in range(len(expected))
        )
        return total if total < MAX_DIVERGENCE else MAX_DIVERGENCE

    def _compute_output(self, index: int, expected: np.ndarray, actual: np.ndarray) -> float:
        spec = self._specs[index]
        if spec.is_selection:
            matches = self._matchers[index].match_rows([expected], [actual])
            return matches.mean_squared_error + UNMATCHED_ROW_COST * matches.unmatched_fraction
        expected, actual = fidelity.stack_output(spec, [expected], [actual])
        if expected.dtype.kind != "f":
            # Noise at an angle t to the signal flips a fraction t / pi of binary decisions.
            return float(np.pi * np.mean(expected != actual)) ** 2 if expected.size else 0
        if spec.kind != "values":
            if len(expected) > MAX_SCORE_ROWS:
                rows = np.random.default_rng(0).integers(len(expected), size=MAX_SCORE_ROWS)
                expected, actual = expected[rows], actual[rows]
            return TEMPERATURE**2 * compute_kl_divergence(
                *(_apply_temperature(spec, x) for x in (expected, actual))
            )
        variance = self._variances[index]
        is_finite = np.isfinite(expected)
        errors = np.square(
            np.where(is_finite, expected, 0) - np.where(is_finite, actual, 0), dtype=np.float64
        )
        variance = variance if variance.ndim == errors.ndim - 1 else variance.mean()
        return float((errors / variance).sum() / max(errors.size, 1))


def _apply_temperature(spec: OutputSpec, scores: np.ndarray) -> np.ndarray:
    if spec.task != "classification":
        scores = scores.reshape(-1, 1)  # Each label is a binary decision.
    if spec.kind == "logits":
        return to_probabilities(scores / TEMPERATURE, "logits")
    return np.maximum(to_probabilities(scores, "probabilities"), MIN_PROBABILITY) ** (1 / TEMPERATURE)


def _estimate_variance(values: np.ndarray) -> np.ndarray:
    """Return an output's variance, per channel on narrow axes."""
    if values.dtype.kind != "f" or not values.size:
        return np.ones(())
    power = fidelity.compute_signal_power(values)
    variance = np.full((1,) * power.ndim, power.mean() or 1)
    for axis in (axis for axis, length in enumerate(power.shape) if 1 < length <= fidelity.MAX_NARROW_AXIS):
        channel_power = fidelity.average_by_channel(power, axis)
        variance = np.minimum(variance, np.where(channel_power > 0, channel_power, np.inf))
    return variance
