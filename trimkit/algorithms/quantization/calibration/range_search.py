"""Searches for the quantization range with the least squared error after the next activation function."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trimkit.algorithms.quantization.calibration.peaks import estimate_sparse_peaks
from trimkit.algorithms.quantization.calibration.statistics import TensorStatistics, ValueRange
from trimkit.algorithms.quantization.graph import OperatorRole
from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.algorithms.quantization.parameters import QuantizationParameters

BoundedActivation = tuple[Callable[[np.ndarray], np.ndarray], ValueRange]
"""An activation function, and the input range outside which it is constant."""


@dataclass(frozen=True)
class RangeSearchTuning:
    peak_neighbor_count: int = 4
    """The number of values near a feature map's peak, which the recorded extrema omit."""
    headroom: float = 1.1
    """Widens the observed range, which unseen samples slightly exceed."""
    equalized_headroom: float = 1.2
    """Channel scales are fitted to the observed peaks, so every channel of an unseen sample may overshoot."""
    int16_headroom: float = 2
    """At 16 bits, one clipped value costs more than the rounding error of a bit less."""


DEFAULT_TUNING = RangeSearchTuning()


def _compute_sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _compute_hard_sigmoid(x: np.ndarray) -> np.ndarray:
    return np.clip(x / 6 + 0.5, 0, 1)


ACTIVATIONS: dict[str, BoundedActivation] = {
    "sigmoid": (_compute_sigmoid, (-9, 9)),
    "tanh": (np.tanh, (-4.5, 4.5)),
    "hard_sigmoid": (_compute_hard_sigmoid, (-3, 3)),
    "hard_swish": (lambda x: x * _compute_hard_sigmoid(x), (-3, np.inf)),
    "silu": (lambda x: x * _compute_sigmoid(x), (-9, np.inf)),
    "gelu": (lambda x: x * _compute_sigmoid(1.702 * x), (-4.5, np.inf)),
}
_IDENTITY: BoundedActivation = (lambda x: x, (-np.inf, np.inf))


def get_next_activation(executor: GraphExecutor, tensor: str) -> BoundedActivation:
    """Return the activation function that is `tensor`'s only consumer, or else the identity."""
    consumers = executor.consumers[tensor]
    if tensor in executor.graph.outputs or not consumers:
        return _IDENTITY
    first, ops = consumers[0], sorted(consumer.op for consumer in consumers)
    if ops == ["mul", "sigmoid"] and set(consumers[1].inputs) == {tensor, *first.outputs}:
        return ACTIVATIONS["silu"]
    if ops == ["relu"] and (clip := first.clip):
        return (lambda x: np.clip(x, *clip)), clip
    if ops in (["reshape"], ["transpose"]) and first.role == OperatorRole.DATA_MOVEMENT:
        return get_next_activation(executor, first.outputs[0])
    return ACTIVATIONS.get(first.op, _IDENTITY) if len(consumers) == 1 else _IDENTITY


def search_qparams(
    executor: GraphExecutor,
    tensor: str,
    statistics: TensorStatistics,
    channel_scales: np.ndarray | None,
    bits: int,
    tuning: RangeSearchTuning = DEFAULT_TUNING,
) -> QuantizationParameters:
    """Return the parameters for `tensor` after its multiplication by `channel_scales`."""
    sampled, minima, maxima = statistics.sampled_values, statistics.bottom_minima, statistics.top_maxima
    scales = np.ones(sampled.shape[1], np.float32) if channel_scales is None else channel_scales
    if bits == 16:
        extrema = np.clip([minima, maxima], *get_next_activation(executor, tensor)[1]) * scales
        return compute_16_bit_qparams(executor, tensor, extrema.min(), extrema.max())
    if (producer := executor.producers.get(tensor)) is None:
        return compute_qparams(minima.min(), maxima.max(), bits, sampled)
    activation, bounds = get_next_activation(executor, tensor)
    low = min(float((np.clip(tuning.headroom * minima, *bounds) * scales).min()), 0)
    high = max(float((np.clip(tuning.headroom * maxima, *bounds) * scales).max()), 0)
    if producer.clip:
        low, high = max(low, producer.clip[0]), min(high, producer.clip[1])
    if tensor in executor.graph.outputs or low == high:
        return compute_qparams(low, high, bits)
    if (
        channel_scales is not None
        and (peaks := estimate_sparse_peaks(executor, tensor, statistics)) is not None
    ):
        return compute_qparams(low, (peaks * scales).max(), bits)

    # The activation's slope scales the rounding noise. A ReLU's exact zeros have none.
    slopes = (activation(sampled + 0.01) - activation(sampled - 0.01)) / 0.02 * (sampled != 0)
    rounding_noise = float(np.mean(np.square(slopes / scales))) / 12 / (2**bits - 1) ** 2
    is_feature_map = executor.sizes[tensor] > 4 * len(scales)
    neighbor_count = tuning.peak_neighbor_count if is_feature_map else 1
    extremum_weight = neighbor_count / (statistics.position_count * len(scales))
    ratios = np.geomspace(1, 0.2 if bits == 8 else 0.03, 20)

    def compute_clipping_errors(bound: float, sign: int) -> np.ndarray:
        """Return the error of clipping at each of `ratios * bound`: the larger of two estimates."""
        estimates = []
        for values, weight in (sampled, 1 / sampled.size), (np.vstack([maxima, minima]), extremum_weight):
            rows, channels = np.nonzero(sign * values * scales > abs(bound) * ratios[-1])
            outliers, limits = values[rows, channels], np.outer(ratios * bound, 1 / scales[channels])
            clipped = (np.minimum if sign > 0 else np.maximum)(outliers, limits.astype(np.float32))
            errors = np.square(activation(clipped) - activation(outliers), dtype=np.float64)
            estimates.append(errors.sum(axis=1) * weight)
        return np.maximum(*estimates)

    lower_bounds, upper_bounds = ratios * low, ratios * high
    errors = rounding_noise * np.square(upper_bounds - lower_bounds[:, None])
    errors = errors + compute_clipping_errors(low, -1)[:, None] + compute_clipping_errors(high, 1)
    low_index, high_index = np.unravel_index(errors.argmin(), errors.shape)
    low, high = float(lower_bounds[low_index]), float(upper_bounds[high_index])
    if scales.max() > 1 and bits == 8:
        max_high = min(producer.clip[1] if producer.clip else np.inf, bounds[1] * float(scales.max()))
        high = min(high * tuning.equalized_headroom, max_high)
    return compute_qparams(low, high, bits)


def compute_16_bit_qparams(
    executor: GraphExecutor, tensor: str, low: float, high: float, tuning: RangeSearchTuning = DEFAULT_TUNING
) -> QuantizationParameters:
    """Return parameters that clip nothing, for a tensor with the observed range [low, high]."""
    producer = executor.producers.get(tensor)
    minimum, maximum = producer.clip if producer and producer.clip else (-np.inf, np.inf)
    low, high = (float(bound) * tuning.int16_headroom for bound in (low, high))
    return compute_qparams(max(low, minimum), min(high, maximum), 16)


def compute_qparams(
    low: float, high: float, bits: int, values: np.ndarray | None = None
) -> QuantizationParameters:
    """Return parameters for [low, high]. They are lossless if `values` are few and evenly spaced."""
    low, high = (float(np.nan_to_num(bound, posinf=1e4, neginf=-1e4)) for bound in (low, high))
    qparams = QuantizationParameters.from_range(low, high if low or high else 1, bits)
    if values is not None and 1 < len(distinct := np.unique(values)) <= 2**bits:
        spacing = float(np.diff(distinct).min())
        is_evenly_spaced = np.abs(distinct / spacing - np.rint(distinct / spacing)).max() < 0.01
        if is_evenly_spaced and spacing >= qparams.scale * 0.999:
            scale = spacing / max(int(spacing / qparams.scale + 0.001), 1)
            zero_point = min(round(-min(low, 0) / scale), qparams.quant_max)
            return QuantizationParameters(float(np.float32(scale)), zero_point, bits)
    return qparams
