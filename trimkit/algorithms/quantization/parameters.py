"""Per-tensor affine quantization."""

from typing import NamedTuple, Self

import numpy as np


class QuantizationParameters(NamedTuple):
    """Maps an unsigned integer `q` to the real value `scale * (q - zero_point)`."""

    scale: float
    zero_point: int
    bits: int = 8

    @classmethod
    def from_range(cls, low: float, high: float, bits: int = 8) -> Self:
        """Return parameters for [low, high], adjusted to represent 0.0 exactly.

        16-bit parameters are symmetric, as LiteRT's kernels require.
        """
        low, high = min(float(low), 0.0), max(float(high), 0.0)
        scale = float(np.float32(max(high - low, 1e-6) / (2**bits - 1)))
        qparams = cls(scale, min(round(-low / scale), 2**bits - 1), bits)
        return qparams.to_symmetric() if bits == 16 else qparams

    @property
    def quant_max(self) -> int:
        return 2**self.bits - 1

    @property
    def bounds(self) -> tuple[float, float]:
        return -self.zero_point * self.scale, (self.quant_max - self.zero_point) * self.scale

    @property
    def is_symmetric(self) -> bool:
        """Whether the zero point is 0 once the integers are signed."""
        return self.zero_point == 2 ** (self.bits - 1)

    def to_symmetric(self) -> Self:
        """Return the symmetric parameters with the smallest range that covers `bounds`."""
        (low, high), midpoint = self.bounds, 2 ** (self.bits - 1)
        scale = float(np.float32(max(-low / midpoint, high / (midpoint - 1))))
        return self._replace(scale=scale, zero_point=midpoint)

    def to_16_bits(self) -> Self:
        """Return 16-bit parameters that represent each value of these exactly."""
        return self if self.bits == 16 else self._replace(scale=self.scale / 128, zero_point=2**15, bits=16)

    def is_within(self, bounds: tuple[float, float]) -> bool:
        """Return whether quantization makes clipping to `bounds` redundant."""
        return bounds[0] - self.scale / 2 <= self.bounds[0] and self.bounds[1] <= bounds[1] + self.scale / 2

    def align_to_breakpoint(self, value: float) -> Self:
        """Widen the range until it represents `-value` exactly, and therefore `value` if that is in range."""
        low, high = min(self.bounds[0], -value), self.bounds[1]
        step_count = max(int(self.quant_max * value / (high - low) + 1e-3), 1)
        zero_point = min(round(-low * step_count / value), self.quant_max)
        return self._replace(scale=float(np.float32(value / step_count)), zero_point=zero_point)

    def quantize(self, values: np.ndarray) -> np.ndarray:
        quantized = np.clip(np.rint(values / self.scale) + self.zero_point, 0, self.quant_max)
        return quantized.astype(np.uint16 if self.bits == 16 else np.uint8)

    def fake_quantize(self, values: np.ndarray, channel_scales: np.ndarray | None = None) -> np.ndarray:
        """Quantize and dequantize `values`. `channel_scales` are applied before and divided out after."""
        scale, inverse = np.float32(self.scale), np.float32(1 / self.scale)
        with np.errstate(over="ignore"):  # Attention mask constants saturate.
            result = np.asarray(values * (inverse if channel_scales is None else channel_scales / scale))
        np.rint(result, out=result)
        np.clip(result, -self.zero_point, self.quant_max - self.zero_point, out=result)
        result *= scale if channel_scales is None else scale / channel_scales
        return result


UNIT_RANGE_16_BITS = QuantizationParameters(2**-15, 2**15, 16)
"""The output parameters of the int16 kernels for sigmoid, tanh and softmax."""
