"""Compares outputs such as detections, whose rows depend on the data in number or in order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trimkit.core.signature import OutputSpec

MAX_MATCH_DISTANCE = 0.2
"""The RMS difference of two float rows that still match, in standard deviations of each column."""


@dataclass(frozen=True)
class RowMatches:
    """The counts include the rows of both outputs."""

    row_count: float
    unmatched_count: float
    squared_error: float
    """Summed over the matched rows, relative to each column's variance."""

    @property
    def unmatched_fraction(self) -> float:
        return self.unmatched_count / max(self.row_count, 1)

    @property
    def mean_squared_error(self) -> float:
        return self.squared_error / max(self.row_count - self.unmatched_count, 1)


class RowMatcher:
    """Pairs each row with the nearest one of the same sample. All arguments are lists of batches."""

    def __init__(self, spec: OutputSpec, reference: Sequence[np.ndarray]) -> None:
        """The float model's outputs in `reference` give the scale of each column."""
        self._spec = spec
        samples = self._split_samples(reference)
        self._holds_row_count = _holds_row_count(spec, samples)
        self._scales = np.ones(1) if spec.is_discrete else _estimate_column_scales(samples)

    def match_rows(self, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> RowMatches:
        pairs = zip(self._split_samples(expected), self._split_samples(actual), strict=True)
        if self._holds_row_count:
            results = [(a.sum() + b.sum(), abs(a.sum() - b.sum()), 0.0) for a, b in pairs]
        else:
            max_distance = 0 if self._spec.is_discrete else MAX_MATCH_DISTANCE
            results = [_match_sample(a / self._scales, b / self._scales, max_distance) for a, b in pairs]
        return RowMatches(*np.sum(results, axis=0).tolist())

    def _split_samples(self, batches: Sequence[np.ndarray]) -> list[np.ndarray]:
        spec = self._spec
        return [_to_rows(spec, x) for batch in batches for x in (batch if spec.is_batched else [batch])]


def match_rows(spec: OutputSpec, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> RowMatches:
    return RowMatcher(spec, expected).match_rows(expected, actual)


def _to_rows(spec: OutputSpec, sample: np.ndarray) -> np.ndarray:
    """Rows lie along the first dynamic axis, or else along the first axis of a size above 1."""
    values = np.nan_to_num(np.atleast_1d(sample).astype(np.float32)).astype(np.float64)
    long_axes = (axis for axis, size in enumerate(spec.shape) if size > 1)
    values = np.moveaxis(values, min(spec.dynamic_axes or long_axes, default=0), 0)
    return values.reshape(len(values), math.prod(values.shape[1:]))


def _holds_row_count(spec: OutputSpec, samples: Sequence[np.ndarray]) -> bool:
    is_scalar = math.prod(spec.shape) == 1 and not spec.dynamic_axes
    return is_scalar and all((rows % 1 == 0).all() and (rows >= 0).all() for rows in samples)


def _estimate_column_scales(samples: Sequence[np.ndarray]) -> np.ndarray:
    if len({rows.shape[1] for rows in samples}) > 1:
        samples = [rows.reshape(-1, 1) for rows in samples]
    rows = np.concatenate(samples)
    if not rows.size:
        return np.ones(1)
    scales = np.maximum(rows.std(axis=0), 0.05 * np.abs(rows).mean(axis=0))
    return np.where(scales > 0, scales, 1)


def _match_sample(expected: np.ndarray, actual: np.ndarray, max_distance: float) -> tuple[int, int, float]:
    from scipy.spatial import KDTree  # It is slow to import, and few models need it.

    row_count = len(expected) + len(actual)
    if not (expected.size and actual.size) or expected.shape[1] != actual.shape[1]:
        return row_count, 0 if expected.shape == actual.shape else row_count, 0
    distances = np.concatenate([KDTree(actual).query(expected)[0], KDTree(expected).query(actual)[0]])
    distances /= math.sqrt(expected.shape[1])
    is_matched = distances <= max_distance
    unmatched_count = max(int(np.sum(~is_matched)), abs(len(expected) - len(actual)))
    return row_count, unmatched_count, float(np.square(distances[is_matched]).sum())
