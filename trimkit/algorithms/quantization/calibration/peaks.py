"""Estimates the largest value that each channel reaches on unseen samples."""

import math
from dataclasses import dataclass

import numpy as np

from trimkit.algorithms.quantization.calibration.statistics import TensorStatistics
from trimkit.algorithms.quantization.graph_executor import GraphExecutor


@dataclass(frozen=True)
class PeakTuning:
    margin_exponent: float = 0.7
    """A channel's expected peak is its observed peak times (largest / median peak) to this power."""
    max_negative_fraction: float = 0.2
    """Of its maximum, for a tensor to count as the output of an activation function."""
    clipped_sample_fraction: float = 0.024
    """Of unseen samples, about this fraction exceed the shared level in one of the sparse channels."""
    max_sparse_margin: float = 1.5
    """Caps the margin of one sparse channel, which would otherwise take the range from all the others."""
    sparse_headroom: float = 1.1


DEFAULT_TUNING = PeakTuning()


def estimate_peaks(peaks: np.ndarray, bound: float, tuning: PeakTuning = DEFAULT_TUNING) -> np.ndarray:
    """`peaks` has a column per channel. The margin grows with the variation in that column."""
    largest = np.maximum(peaks.max(axis=0), 0)
    median_ratio = np.clip(np.median(peaks, axis=0) / np.maximum(largest, 1e-20), 1 / 16, 1)
    return np.minimum(largest / median_ratio**tuning.margin_exponent, bound)


def estimate_sparse_peaks(
    executor: GraphExecutor, tensor: str, statistics: TensorStatistics, tuning: PeakTuning = DEFAULT_TUNING
) -> np.ndarray | None:
    """Return None unless `tensor` is the output of the activation function in a transformer's block.

    Its channels may respond to a single class or word, which calibration can miss. So any of them may reach
    the level of the channels whose largest peak the other samples do not predict.
    """
    producer, peaks = executor.producers.get(tensor), np.sort(statistics.top_maxima, axis=0)
    is_one_sided = -statistics.bottom_minima.min() < tuning.max_negative_fraction * peaks.max()
    if not (producer and producer.op == "channel_scale" and is_one_sided and len(peaks) > 1):
        return None
    unpredicted = np.sort(peaks[-1] * (peaks[-1] > estimate_peaks(peaks[:-1], np.inf, tuning)))
    level = unpredicted[-math.ceil(tuning.clipped_sample_fraction * len(executor.samples)) :][0]
    estimates = np.minimum(estimate_peaks(peaks, np.inf, tuning), tuning.max_sparse_margin * peaks[-1])
    return tuning.sparse_headroom * np.maximum(estimates, level)
