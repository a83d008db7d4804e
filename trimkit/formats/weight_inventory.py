"""Weight-only quantization of the constants of nodes that are not layers, for any file format."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.core.results import FloatWeights

MIN_WEIGHT_COUNT = 128
"""Below this element count, the dequantization operators take more bytes than int8 saves."""
_QUANT_MAX, _SCALE_BITS = 127, 32


@dataclass(frozen=True)
class CompressedConstant:
    values: np.ndarray
    """int8 with `scales`, or float16 without."""
    scales: np.ndarray | None = None
    """Has the rank of `values`, and size 1 on every axis except `axis`."""
    axis: int = 0

    def dequantize(self) -> np.ndarray:
        return self.values.astype(np.float32) * (np.float32(1) if self.scales is None else self.scales)


def quantize_constant(values: np.ndarray) -> CompressedConstant:
    """Quantize to symmetric int8, per channel on the axis with the lowest rate-distortion cost.

    The distortion is the noise-to-signal ratio of each slice on each axis, so that rows or columns of small
    magnitude keep their precision. The rate is the storage of the scales, in bits per weight.
    """
    magnitudes, axes = np.abs(values), range(values.ndim)
    other_axes = [tuple(other for other in axes if other != axis) for axis in axes]
    maxima = [magnitudes.max(axis=others, keepdims=True).astype(np.float64) for others in other_axes]
    inverse_powers = [np.divide(1, np.square(m), out=np.zeros_like(m), where=m > 0) for m in maxima]

    def compute_cost(axis: int) -> float:
        distortion = sum(np.mean(np.square(maxima[axis]) * inverse) for inverse in inverse_powers)
        return np.log2(distortion + 1e-30) / 2 + _SCALE_BITS * values.shape[axis] / values.size

    axis = min(axes, key=compute_cost)
    scales = np.maximum(maxima[axis] / _QUANT_MAX, 1e-12).astype(np.float32)
    return CompressedConstant(np.rint(values / scales).astype(np.int8), scales, axis)


def _get_float_reason(values: np.ndarray, operator_type: str, is_weight: bool) -> str | None:
    if not is_weight:
        return f"constant operand of {operator_type}, which has no weight-only quantization"
    if values.dtype != np.float32:
        return f"{operator_type} computes in {values.dtype}"
    if values.size < MIN_WEIGHT_COUNT:
        return f"{operator_type} has fewer than {MIN_WEIGHT_COUNT} weights"
    if not np.abs(values).max() <= np.finfo(np.float16).max:
        return f"{operator_type} has weights that are not finite in float16"
    return None


class WeightInventory:
    """The constants of the nodes that are not layers. A key identifies one constant within its file."""

    def __init__(self) -> None:
        self._weights: dict[str, dict[Hashable, np.ndarray]] = defaultdict(dict)
        self._unsupported: dict[Hashable, FloatWeights] = {}
        self.tied_layers: dict[Hashable, str] = {}
        """The name of the dense layer that shares a constant, by the constant's key."""
        self._quantized: dict[Hashable, CompressedConstant] = {}

    @property
    def unsupported_weights(self) -> list[FloatWeights]:
        return list(self._unsupported.values())

    def add(
        self, node_name: str, key: Hashable, values: np.ndarray, operator_type: str, is_weight: bool
    ) -> None:
        """Record a constant operand. `is_weight` is true for a kernel, a matrix factor or a lookup table."""
        is_large_matrix = values.size >= MIN_WEIGHT_COUNT and values.squeeze().ndim >= 2
        if values.dtype.kind != "f" or not (values.ndim >= 2 if is_weight else is_large_matrix):
            return
        if reason := _get_float_reason(values, operator_type, is_weight):
            self.add_unsupported(node_name, key, values.size, reason)
        else:
            self._weights[node_name][key] = values

    def add_unsupported(self, node_name: str, key: Hashable, weight_count: int, reason: str) -> None:
        self._unsupported.setdefault(key, FloatWeights(layer=node_name, weights=weight_count, reason=reason))

    def count_weights(self, node_name: str) -> int:
        return sum(values.size for values in self._weights[node_name].values())

    def tie_layers(self, layers: Mapping[str, LinearLayer]) -> dict[str, LinearLayer]:
        """Return `layers`, with `is_tied` set on each dense layer whose weight equals a recorded constant."""
        for weights in self._weights.values():
            for key, values in weights.items():
                for name, layer in layers.items():
                    if values.ndim == 2 and np.array_equal(values, layer.weight):
                        self.tied_layers.setdefault(key, name)
        tied_names = set(self.tied_layers.values())
        return {name: replace(layer, is_tied=name in tied_names) for name, layer in layers.items()}

    def compress(self, node_name: str, key: Hashable, plan: QuantizationPlan) -> CompressedConstant | None:
        """Return a node's constant as `plan` stores it, or None if it stays unchanged."""
        if node_name not in plan.constant_dtypes or key not in self._weights[node_name]:
            return None
        values = self._weights[node_name][key]
        if plan.constant_dtypes[node_name] == "float16":
            return CompressedConstant(values.astype(np.float16))
        tied_weights = plan.weights.get(self.tied_layers.get(key, ""))
        if tied_weights and tied_weights.scales is not None and tied_weights.bits == 8:
            scales = tied_weights.scales[:, None]
            # A plan that refits or rescales the layer unties it from the table.
            if (np.abs(tied_weights.dequantize() - values) <= scales).all():
                return CompressedConstant(tied_weights.values, scales)
        if key not in self._quantized:
            self._quantized[key] = quantize_constant(values)
        return self._quantized[key]
