"""Confidence intervals for a difference in accuracy between two files scored on the same samples."""

from typing import NamedTuple

import numpy as np

NORMAL_QUANTILE = 1.959964


class ConfidenceInterval(NamedTuple):
    """The 95% limits, in accuracy points."""

    low: float
    high: float

    @property
    def contains_zero(self) -> bool:
        return self.low <= 0 <= self.high


def compute_drop_interval(mask_pairs: list[tuple[np.ndarray, np.ndarray]]) -> ConfidenceInterval:
    """`mask_pairs` holds, for each seed, the per-sample correctness of the baseline and of the candidate.

    This is Agresti and Min's interval: Wald's, after adding half a sample to each cell of the 2x2 table,
    so that two files that never disagree get a nonzero width. The variance across seeds is added.
    """
    differences = np.array([baseline.astype(np.int8) - candidate for baseline, candidate in mask_pairs])
    sample_means = differences.mean(axis=0)
    adjusted_count = len(sample_means) + 2
    center = sample_means.sum() / adjusted_count
    variance = ((np.square(sample_means).sum() + 1) / adjusted_count - center**2) / adjusted_count
    squared_margin = NORMAL_QUANTILE**2 * variance
    if (seed_count := len(mask_pairs)) > 1:
        from scipy.special import stdtrit

        seed_variance = differences.mean(axis=1).var(ddof=1)
        squared_margin += stdtrit(seed_count - 1, 0.975) ** 2 * seed_variance / seed_count
    margin = np.sqrt(squared_margin)
    return ConfidenceInterval(100 * float(max(center - margin, -1)), 100 * float(min(center + margin, 1)))
