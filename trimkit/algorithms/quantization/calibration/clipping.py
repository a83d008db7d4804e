"""Calibration and clipping search for the initial ranges of trainable quantizers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.core.errors import InputError
from trimkit.core.signature import InputArrays

_SAMPLED_VALUE_COUNT = 2**15
"""The number of values per tensor on which the clipping error is measured."""


@dataclass(frozen=True)
class ClippingSearch:
    """Selects the fraction of a min/max range that minimizes the quantization error."""

    ratios: tuple[float, ...] = tuple(np.linspace(1, 0.1, 37).tolist())
    """The candidate fractions."""
    error_power: float = 2.4
    """The exponent of the absolute error."""

    def search_qparams(
        self, values: np.ndarray, low: float, high: float, bits: int, weights: np.ndarray | None = None
    ) -> QuantizationParameters:
        """Clip the range [`low`, `high`] for the least error on `values`, each weighted by `weights`."""
        weights = np.ones_like(values) if weights is None else weights
        candidates = (QuantizationParameters.from_range(low * r, high * r, bits) for r in self.ratios)
        return min(
            candidates, key=lambda q: abs(q.fake_quantize(values) - values) ** self.error_power @ weights
        )

    def search_weight_ratios(self, matrix: Any, quant_min: int, quant_max: int) -> np.ndarray:
        """Return the fraction of its largest magnitude at which to clip each row of `matrix`.

        `matrix` is a NumPy array or a PyTorch CPU tensor, which is faster for large layers.
        """
        peaks = abs(matrix)[np.arange(len(matrix)), abs(matrix).argmax(1)].clip(1e-12)[:, None]
        errors = []
        for scales in (ratio * (peaks / quant_max) for ratio in self.ratios):
            quantized = (matrix / scales).round().clip(quant_min, quant_max) * scales
            errors.append((abs(quantized - matrix) ** self.error_power).sum(1).tolist())
        return np.array(self.ratios, np.float32)[np.argmin(errors, axis=0)]


def calibrate_activations[Key](
    batches: Iterable[InputArrays],
    trace_batch: Callable[[InputArrays, Callable[[Key, np.ndarray], None]], object],
    bits: Mapping[Key, int],
) -> tuple[dict[Key, QuantizationParameters], dict[Key, tuple[float, float]], InputArrays]:
    """Return the initial qparams and the min/max range of each tensor in `bits`, and a one-sample batch.

    `trace_batch(batch, record)` runs the model and calls `record(key, values)` for each of those tensors.
    """
    rng = np.random.default_rng(0)
    ranges = dict.fromkeys(bits, (0.0, 0.0))
    sampled: dict[Key, np.ndarray] = defaultdict(lambda: np.empty(0, np.float32))

    def record(key: Key, values: np.ndarray) -> None:
        ranges[key] = min(ranges[key][0], float(values.min())), max(ranges[key][1], float(values.max()))
        # At 8 bits clipping gains little, and a sample would miss the rare values that it affects.
        if bits[key] < 8:
            pool = np.concatenate([sampled[key], rng.choice(values.ravel(), _SAMPLED_VALUE_COUNT // 4)])
            sampled[key] = rng.permutation(pool)[:_SAMPLED_VALUE_COUNT]

    probe: InputArrays = []
    for batch in batches:
        probe = probe or [np.array(array[:1]) for array in batch]
        trace_batch(batch, record)
    if not probe:
        raise InputError("`mode: qat` requires training samples, but the recipe's `data` has none")
    qparams = {key: QuantizationParameters.from_range(*ranges[key], bits[key]) for key in bits}
    for key, values in sampled.items():
        qparams[key] = ClippingSearch().search_qparams(values, *ranges[key], bits[key])
    return qparams, ranges, probe
