"""Shuffled, stratified splits that handle rare classes and keep groups together."""

import numpy as np
from numpy.random import Generator


def split_indices(
    rows: np.ndarray, fraction: float, labels: np.ndarray | None, groups: np.ndarray | None, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the remaining `rows` and the held-out `fraction`. `labels` and `groups` are indexed by row."""
    if fraction == 0 or len(rows) < 2:
        return rows, rows[:0]
    rows = rng.permutation(rows)
    strata = np.zeros(len(rows), np.int64) if labels is None else labels[rows]
    if groups is None:
        held_out_mask = _select_held_out(strata, np.ones(len(rows), np.int64), fraction, rng)
    else:
        _, first_indices, group_indices, sizes = np.unique(
            groups[rows], return_index=True, return_inverse=True, return_counts=True
        )
        order = rng.permutation(len(sizes))
        group_mask = np.empty(len(sizes), bool)
        group_mask[order] = _select_held_out(strata[first_indices][order], sizes[order], fraction, rng)
        held_out_mask = group_mask[group_indices]
    return rows[~held_out_mask], rows[held_out_mask]


def _select_held_out(strata: np.ndarray, sizes: np.ndarray, fraction: float, rng: Generator) -> np.ndarray:
    """Give the groups of each stratum evenly spaced quantiles, and return a mask of the lowest `fraction`."""
    mask = np.zeros(len(sizes), bool)
    if len(sizes) < 2:
        return mask
    order = np.argsort(strata.astype(np.min_scalar_type(strata.max())), kind="stable")
    strata, sizes = strata[order], sizes[order]
    totals = np.bincount(strata, sizes)
    cumulative_sizes = np.cumsum(sizes) - (np.cumsum(totals) - totals)[strata]
    quantiles = (cumulative_sizes - sizes * rng.random(len(totals))[strata]) / totals[strata]
    quantiles += cumulative_sizes == totals[strata]  # The last group of each stratum is selected last.
    ranking = np.argsort(quantiles, kind="stable")
    count = 1 + np.abs(np.cumsum(sizes[ranking])[:-1] - fraction * sizes.sum()).argmin()
    mask[order[ranking[:count]]] = True
    return mask
