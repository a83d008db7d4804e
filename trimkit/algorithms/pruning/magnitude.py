"""Magnitude pruning: per-layer zero counts and masks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

PruningMasks = dict[str, np.ndarray]
"""True where a weight is kept, by kernel name, in the layout of `Kernel.weight`."""


@dataclass(frozen=True)
class Kernel:
    weight: np.ndarray
    """(outputs, *window, inputs per group)."""
    is_depthwise: bool = False


def compute_row_scales(weight: np.ndarray) -> np.ndarray:
    """Return the factors that give each output channel of `weight` a norm of 1, shaped to broadcast."""
    norms = np.sqrt(np.square(weight, dtype=np.float64).sum(tuple(range(1, weight.ndim)), keepdims=True))
    return (1 / np.where(norms > 0, norms, 1)).astype(np.float32)


def allocate_zero_counts(kernels: Mapping[str, Kernel], sparsity: float, scope: str) -> dict[str, int]:
    """Return the zero count per kernel, so that the overall fraction of zeros is `sparsity`."""
    sizes = {name: kernel.weight.size for name, kernel in kernels.items()}
    target_count = sparsity * sum(sizes.values())
    # Depthwise kernels are small and sensitive, so skip them if the other kernels can absorb their zeros.
    non_depthwise = {name: size for name, size in sizes.items() if not kernels[name].is_depthwise}
    if target_count <= sum(non_depthwise.values()) * (sparsity + (1 - sparsity) / 3):
        sizes = non_depthwise
    if scope == "global":
        scores = {name: _compute_lamp_scores(kernels[name].weight) for name in sizes}
        rank = max(math.ceil(target_count) - 1, 0)
        threshold = np.partition(np.concatenate(list(scores.values())), rank)[rank]
        counts = {name: int(np.count_nonzero(values <= threshold)) for name, values in scores.items()}
    else:
        fraction = target_count / sum(sizes.values())
        counts = {name: math.ceil(fraction * size - 1e-6) for name, size in sizes.items()}
    return {name: min(count, sizes[name] - 1) for name, count in counts.items()}


def _compute_lamp_scores(weight: np.ndarray) -> np.ndarray:
    """Return each squared weight over the sum of all squares at least as large, which is scale-invariant."""
    squares = np.sort(np.square(weight, dtype=np.float64), axis=None)
    return squares / np.maximum(np.cumsum(squares[::-1])[::-1], 1e-300)


def compute_magnitude_mask(weight: np.ndarray, zero_count: int) -> np.ndarray:
    mask = np.ones(weight.size, bool)
    mask[np.argpartition(np.abs(weight), zero_count, axis=None)[:zero_count]] = False
    return mask.reshape(weight.shape)


def compute_n_m_mask(weight: np.ndarray, n: int, m: int) -> np.ndarray:
    """Keep the `n` largest of every `m` consecutive inputs. An incomplete last group is zero-padded."""
    input_count = weight.shape[-1]
    rows = np.pad(np.abs(weight).reshape(-1, input_count), ((0, 0), (0, -input_count % m)))
    ranks = np.argsort(np.argsort(-rows.reshape(-1, m), kind="stable"))
    return (ranks < n).reshape(rows.shape)[:, :input_count].reshape(weight.shape)


def get_nonzero_masks(kernels: Mapping[str, Kernel]) -> PruningMasks:
    return {name: kernel.weight != 0 for name, kernel in kernels.items() if not kernel.weight.all()}
