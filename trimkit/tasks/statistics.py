"""Streaming statistics that several tasks share. Their memory does not depend on the sample count."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trimkit.algorithms.metrics.classification import compute_auc, compute_average_precision
from trimkit.core.errors import InputError
from trimkit.core.parallel import parallel_map
from trimkit.core.signature import OutputSpec, squeeze_shape

MAX_SAMPLED_VALUES = 2**21
"""Bounds the scores of a per-position output that are kept for ranking metrics and plots."""
_RANKING_METRICS: dict[str, Callable[..., float | None]] = {
    "auc": compute_auc,
    "average_precision": compute_average_precision,
}


def has_positions(spec: OutputSpec) -> bool:
    """Return whether the output has a prediction per token or pixel, and not one per sample."""
    shape = spec.channels_last_shape
    return bool(spec.dynamic_axes or squeeze_shape(shape if spec.is_discrete else shape[:-1]))


def matches_shape(spec: OutputSpec, expected: Sequence[int], actual: Sequence[int]) -> bool:
    """Compare per-sample shapes without their size-1 axes. Dynamic sizes are checked on each batch."""
    expected, actual = squeeze_shape(expected), squeeze_shape(actual)
    if len(expected) != len(actual):
        return False
    return sum(first != second for first, second in zip(expected, actual, strict=True)) <= len(
        spec.dynamic_axes
    )


def reshape_targets(spec: OutputSpec, targets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a batch of `targets` with the `shape` of the predictions."""
    if squeeze_shape(targets.shape[1:]) != squeeze_shape(shape[1:]):
        raise InputError(
            f"`task: {spec.task}` needs targets of shape {list(shape[1:])} for output '{spec.name}', "
            f"but the data has {list(targets.shape[1:])}"
        )
    return np.asarray(targets).reshape(shape)


def expand_weights(weights: np.ndarray | None, sample_count: int, row_count: int) -> np.ndarray:
    """Return the weight of each of `row_count` positions, which is that of its sample."""
    if weights is None:
        return np.ones(row_count)
    return np.repeat(np.asarray(weights, np.float64), row_count // sample_count)


def get_column_names(names: Sequence[str] | None, count: int) -> list[str]:
    return list(names) if names and len(names) == count else list(map(str, range(count)))


class RunningMean:
    def __init__(self) -> None:
        self._total, self.weight = 0.0, 0.0

    def add(self, mean: float, weight: float) -> None:
        self._total, self.weight = self._total + mean * weight, self.weight + weight

    @property
    def value(self) -> float | None:
        return float(self._total / self.weight) if self.weight else None


class RunningVariance:
    """Chan's parallel algorithm over axis 0, which is stable if the mean is far larger than the std."""

    def __init__(self) -> None:
        self.weight, self.mean, self.squared_deviations = 0.0, np.zeros(()), np.zeros(())

    def add(self, rows: np.ndarray, weights: np.ndarray | None = None) -> None:
        if not (weight := len(rows) if weights is None else weights.sum()):
            return
        if len(rows) == 1:
            return self._merge(weight, rows[0], np.zeros(()))
        # Relative to the first row, a constant column has a variance of exactly zero.
        offsets = np.subtract(rows, rows[0], dtype=np.float64)
        mean_offset = np.average(offsets, axis=0, weights=weights)
        variance = np.average(np.square(offsets - mean_offset), axis=0, weights=weights)
        self._merge(weight, rows[0] + mean_offset, weight * variance)

    def add_elements(self, other: RunningVariance) -> None:
        """Add every element that `other` has seen, as a scalar."""
        if other.weight:
            mean = np.asarray(other.mean.mean())
            deviations = other.squared_deviations.sum() + other.weight * np.square(other.mean - mean).sum()
            self._merge(other.weight * other.mean.size, mean, deviations)

    def _merge(self, weight: float, mean: np.ndarray, squared_deviations: np.ndarray) -> None:
        shift, fraction = mean - self.mean, weight / (self.weight + weight)
        self.squared_deviations = (
            self.squared_deviations + squared_deviations + shift**2 * (self.weight * fraction)
        )
        self.mean, self.weight = self.mean + shift * fraction, self.weight + weight


class RowSample:
    """A uniform sample of the rows of parallel arrays. Streams of equal length give equal rows."""

    def __init__(self, is_bounded: bool) -> None:
        """If `is_bounded`, the first array is limited to `MAX_SAMPLED_VALUES`."""
        self._is_bounded, self._rng, self._rate = is_bounded, np.random.default_rng(0), 1.0
        self._chunks: list[list[np.ndarray]] = []
        self._value_count = 0

    def add(self, *arrays: np.ndarray) -> None:
        self._append([*arrays, self._rng.random(len(arrays[0]))])
        while self._is_bounded and self._value_count > MAX_SAMPLED_VALUES:
            chunks, self._chunks, self._value_count = self._chunks, [], 0
            self._rate /= 2
            for chunk in chunks:
                self._append(chunk)

    def _append(self, arrays: list[np.ndarray]) -> None:
        is_kept = arrays[-1] < self._rate
        if is_kept.any() or not self._chunks:
            self._chunks.append([array[is_kept] for array in arrays])
            self._value_count += self._chunks[-1][0].size

    def get_arrays(self) -> list[np.ndarray]:
        return [np.concatenate(parts) for parts in zip(*self._chunks, strict=True)][:-1]


def compute_ranking_metric(
    metric: str,
    scores: np.ndarray,
    get_positives: Callable[[int], np.ndarray],
    weights: np.ndarray,
    names: Sequence[str],
) -> dict[str, Any]:
    """Return `auc` or `average_precision` for each column of `scores`, and its mean where it is defined."""
    function, sample_weights = _RANKING_METRICS[metric], None if (weights == 1).all() else weights
    values = list(
        parallel_map(
            lambda index: function(scores[:, index], get_positives(index), sample_weights), range(len(names))
        )
    )
    defined = [value for value in values if value is not None]
    return {
        metric: float(np.mean(defined)) if defined else None,
        f"{metric}_by_class": dict(zip(names, values, strict=True)),
    }


def invalidate_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return NaN for each scalar metric. The argmax of NaN is class 0, which would score its frequency."""
    return {name: np.nan for name, value in metrics.items() if isinstance(value, float)}
