"""Per-tensor calibration statistics, whose size does not grow with the sample count."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.core.errors import StageError
from trimkit.core.parallel import parallel_map

EXTREMUM_COUNT = 32
SAMPLED_VALUE_COUNT, MIN_SAMPLED_POSITIONS = 60_000, 256

ValueRange = tuple[float, float]


@dataclass
class TensorStatistics:
    """All arrays have one column per channel."""

    top_maxima: np.ndarray
    """The largest per-sample maxima."""
    bottom_minima: np.ndarray
    sampled_values: np.ndarray
    """The values at random positions."""
    position_count: int
    """The total number of observed positions."""

    def merge(self, other: TensorStatistics) -> None:
        self.top_maxima = np.vstack([self.top_maxima, other.top_maxima])
        self.bottom_minima = np.vstack([self.bottom_minima, other.bottom_minima])
        if len(self.top_maxima) > 2 * EXTREMUM_COUNT:
            self.trim_extrema()
        self.position_count += other.position_count

    def trim_extrema(self) -> None:
        self.top_maxima = np.sort(self.top_maxima, axis=0)[-EXTREMUM_COUNT:]
        self.bottom_minima = np.sort(self.bottom_minima, axis=0)[:EXTREMUM_COUNT]


def compute_ranges(executor: GraphExecutor, max_magnitude: float | None = None) -> dict[str, ValueRange]:
    """Return each float tensor's minimum and maximum over all samples, among values below `max_magnitude`."""

    def compute_range(values: np.ndarray) -> ValueRange:
        values = values if max_magnitude is None else values[np.abs(values) < max_magnitude]
        return values.min(initial=0), values.max(initial=0)

    def observe_chunk(chunk: np.ndarray) -> dict[str, ValueRange]:
        return {name: compute_range(x) for name, x in executor.trace_chunk(chunk) if name in executor.shapes}

    ranges = dict.fromkeys(executor.shapes, (0.0, 0.0))
    for observed in parallel_map(observe_chunk, executor.split_chunks(np.arange(len(executor.samples)))):
        for name, (low, high) in observed.items():
            ranges[name] = np.minimum(ranges[name][0], low), np.maximum(ranges[name][1], high)
    _require_finite(executor, ranges)
    return ranges


def collect_statistics(
    executor: GraphExecutor, indices: np.ndarray, axes: Mapping[str, int]
) -> dict[str, TensorStatistics]:
    """Observe every float tensor: per channel if `axes` lists it, else as a single channel."""
    chunks = executor.split_chunks(indices)

    def observe_chunk(index: int) -> dict[str, TensorStatistics]:
        chunk, interval = chunks[index], (index / len(chunks), (index + 1) / len(chunks))
        rng = np.random.default_rng(int(chunk[0]))
        return {
            name: _observe_tensor(values, axes.get(name), len(chunk), interval, rng)
            for name, values in executor.trace_chunk(chunk)
            if name in executor.shapes
        }

    merged: dict[str, TensorStatistics] = {}
    sampled_values: dict[str, list[np.ndarray]] = {name: [] for name in executor.shapes}
    for observed in parallel_map(observe_chunk, range(len(chunks))):
        for name, statistics in observed.items():
            if len(statistics.sampled_values):
                sampled_values[name].append(statistics.sampled_values)
            if merged.setdefault(name, statistics) is not statistics:
                merged[name].merge(statistics)
    for name, statistics in merged.items():
        statistics.trim_extrema()
        statistics.sampled_values = np.vstack(sampled_values.pop(name))
    _require_finite(executor, get_ranges(merged))
    return merged


def get_ranges(statistics: Mapping[str, TensorStatistics]) -> dict[str, ValueRange]:
    return {name: (entry.bottom_minima.min(), entry.top_maxima.max()) for name, entry in statistics.items()}


def _require_finite(executor: GraphExecutor, ranges: Mapping[str, ValueRange]) -> None:
    """Check only the maxima, because masked logits may be negative infinity."""
    if not all(np.isfinite(ranges[name][1]) for name in ranges.keys() & executor.graph.outputs):
        raise StageError("the float model outputs NaN or infinity on the calibration samples")


def _observe_tensor(
    values: np.ndarray, axis: int | None, batch_size: int, interval: ValueRange, rng: np.random.Generator
) -> TensorStatistics:
    """`interval` is this batch's part of [0, 1], which sets its quota of the sampled values."""
    values = values if values.size else np.zeros(1, np.float32)
    batch_size = batch_size if values.ndim > 1 and len(values) % batch_size == 0 else 1
    if axis is None:
        # Take the extrema of several slices per sample, so that the tails hold more than its single peak.
        slices = values.reshape(batch_size * math.gcd(values.size // batch_size, 16), -1)
        maxima, minima = slices.max(axis=1)[:, None], slices.min(axis=1)[:, None]
        positions = values.reshape(1, -1, 1)
    elif axis % values.ndim == values.ndim - 1:
        positions = values.reshape(batch_size, -1, values.shape[-1])
        maxima, minima = positions.max(axis=1), positions.min(axis=1)
    else:
        planes = values.reshape(len(values), values.shape[1], -1)
        maxima, minima, positions = planes.max(axis=2), planes.min(axis=2), planes.mT
    position_count = positions.shape[0] * positions.shape[1]
    total_quota = max(SAMPLED_VALUE_COUNT / positions.shape[2], MIN_SAMPLED_POSITIONS)
    start, stop = (math.ceil(fraction * total_quota) for fraction in interval)
    indices = rng.choice(position_count, min(position_count, stop - start), replace=False)
    return TensorStatistics(maxima, minima, positions[np.divmod(indices, positions.shape[1])], position_count)
