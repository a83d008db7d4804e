"""Selects the channel scales of an equalization group."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from trimkit.algorithms.quantization.calibration.equalization import EqualizationGroup
from trimkit.algorithms.quantization.calibration.peaks import estimate_peaks, estimate_sparse_peaks
from trimkit.algorithms.quantization.calibration.range_search import get_next_activation
from trimkit.algorithms.quantization.calibration.statistics import TensorStatistics
from trimkit.algorithms.quantization.graph_executor import GraphExecutor


@dataclass(frozen=True)
class EqualizationTuning:
    max_scale: float = 64
    """Caps the scale of a channel that is almost never active during calibration."""
    gptq_noise_fraction: float = 0.4
    """The fraction of weight rounding noise that remains after GPTQ."""
    transformer_gptq_noise_fraction: float = 0.05
    """The same behind a `channel_scale` node, where strongly correlated inputs let GPTQ cancel far more."""


DEFAULT_TUNING = EqualizationTuning()


def compute_channel_scales(
    executor: GraphExecutor,
    statistics: dict[str, TensorStatistics],
    weight_quant_max: dict[str, int],
    per_tensor_layers: Container[str],
    activation_step_count: int,
    is_symmetric: bool,
    group: EqualizationGroup,
    tuning: EqualizationTuning = DEFAULT_TUNING,
) -> np.ndarray:
    """Return the scales, all at least 1, that minimize the predicted output noise of the consumer layers."""
    peaks = {}
    for name in group.axes:
        _, (lower_bound, upper_bound) = get_next_activation(executor, name)
        negative = estimate_peaks(-statistics[name].bottom_minima, -lower_bound)
        sparse = estimate_sparse_peaks(executor, name, statistics[name])
        sides = (
            negative,
            estimate_peaks(statistics[name].top_maxima, upper_bound) if sparse is None else sparse,
        )
        peaks[name] = (np.maximum(*sides), np.maximum(*sides)) if is_symmetric else sides
    relative_peaks = [
        side / side.mean()
        for sides in peaks.values()
        for side in sides
        if side.mean() > 0.02 * max(sides[0].mean(), sides[1].mean())
    ]
    if not relative_peaks:
        return np.ones(len(negative), np.float32)
    max_abs = np.max(relative_peaks, axis=0)
    max_scales = max_abs.max() / np.maximum(max_abs, max_abs.max() / tuning.max_scale)
    for name, (_, positive) in peaks.items():
        # A ReLU6 still clips at 6, so no channel may be scaled beyond that.
        if (clip := executor.producers[name].clip) and np.isfinite(clip[1]):
            max_scales = np.minimum(max_scales, np.maximum(clip[1] / np.maximum(positive, 1e-9), 1))

    # These producers round all rows with one scale, which no row may raise. A scaled row rounds more finely.
    producer_noise = np.zeros(len(max_scales))
    for node in (executor.producers[name] for name in group.axes):
        if node.name in per_tensor_layers:
            magnitudes = np.abs(weight := executor.graph.layers[node.name].weight).max(axis=1) + 1e-20
            max_scales = np.minimum(max_scales, magnitudes.max() / magnitudes)
            input_variance = statistics[node.inputs[0]].sampled_values.var(axis=0).mean() * weight.shape[1]
            producer_noise += (magnitudes.max() / weight_quant_max[node.name]) ** 2 * input_variance

    is_transformer = any(node.op == "channel_scale" for node in group.scaled_producers)
    weight_fraction = tuning.transformer_gptq_noise_fraction if is_transformer else tuning.gptq_noise_fraction

    def predict_noise(scales: np.ndarray) -> float:
        total = 0.0
        for node in group.consumer_layers:
            layer, (negative, positive) = executor.graph.layers[node.name], peaks[node.inputs[0]]
            variance = layer.broadcast_input_channels(statistics[node.inputs[0]].sampled_values.var(axis=0))
            inverse_squares = np.square(layer.broadcast_input_channels(1 / scales))
            squares = np.square(layer.matrix)
            input_scale = ((negative * scales).max() + (positive * scales).max()) / activation_step_count
            scaled_squares = squares * inverse_squares
            squared_weight_scales = scaled_squares.max(axis=-1) / weight_quant_max[node.name] ** 2
            if node.name in per_tensor_layers:
                squared_weight_scales[:] = squared_weight_scales.max()
            weight_noise = (squared_weight_scales * (variance / inverse_squares).sum(axis=-1)).sum()
            weight_noise += (scaled_squares * layer.broadcast_input_channels(producer_noise)).sum()
            noise = input_scale**2 * scaled_squares.sum() + weight_fraction * weight_noise
            total += noise / ((squares * variance).sum() + 1e-20)
        return total

    candidates = [(max_scales**exponent).astype(np.float32) for exponent in (1, 0.8, 0.6, 0.4, 0.2, 0)]
    return min(candidates, key=predict_noise)
