"""Fake quantizers with straight-through gradients, for activations and kernels."""

import math
from typing import Any

import numpy as np

from trimkit.adapters.keras.backend import keras, tf
from trimkit.algorithms.quantization.calibration.clipping import ClippingSearch
from trimkit.algorithms.quantization.parameters import QuantizationParameters


class KerasActivationQuantizer:
    """An affine quantizer with a trainable scale and zero point, as in LSQ+."""

    def __init__(self, initial: QuantizationParameters, learns_zero_point: bool) -> None:
        self._initial = initial
        self._log_scale_ratio = keras.Variable(np.float32(0), name="log_scale_ratio")
        fraction = np.float32(initial.zero_point / initial.quant_max)
        self._zero_point_fraction = keras.Variable(
            fraction, trainable=learns_zero_point, name="zero_point_fraction"
        )
        self.variables = [self._log_scale_ratio, self._zero_point_fraction]

    def __call__(self, x: Any) -> Any:
        return _fake_quantize(x, *self._compute_scale_and_zero_point(), quant_max=self._initial.quant_max)

    def get_qparams(self) -> QuantizationParameters:
        scale, zero_point = self._compute_scale_and_zero_point()
        return QuantizationParameters(float(scale), round(float(zero_point)), self._initial.bits)

    def _compute_scale_and_zero_point(self) -> tuple[Any, Any]:
        fraction = tf.clip_by_value(self._zero_point_fraction.value, 0, 1)
        zero_point = _round_straight_through(fraction * self._initial.quant_max)
        return self._initial.scale * tf.exp(self._log_scale_ratio.value), zero_point


class KerasKernelQuantizer:
    """A per-channel quantizer with zero point 0. If `learns_clipping`, each channel's range is trainable.

    `folded_scale` is the variable whose sign export folds into each channel. `quant_range` applies to the
    folded kernel, so it is mirrored for the channels where that sign is negative.
    """

    def __init__(
        self,
        kernel: Any,
        channel_axes: list[int],
        quant_range: tuple[int, int],
        learns_clipping: bool,
        folded_scale: Any = None,
    ) -> None:
        self.kernel, self._folded_scale = kernel, folded_scale
        self._quant_min, self._quant_max = quant_range
        self._reduced_axes = [axis for axis in range(kernel.ndim) if axis not in channel_axes]
        self._channel_shape = [size if axis in channel_axes else 1 for axis, size in enumerate(kernel.shape)]
        self.variables = []
        if learns_clipping:
            weights = np.transpose(kernel.numpy() * self._get_signs(), channel_axes + self._reduced_axes)
            matrix = weights.reshape(math.prod(self._channel_shape), -1)
            ratios = ClippingSearch().search_weight_ratios(matrix, *quant_range)
            self.variables = [keras.Variable(np.log(ratios), name="log_clipping_ratio")]

    def __call__(self) -> Any:
        weights = tf.convert_to_tensor(self.kernel.value)
        max_abs = tf.stop_gradient(self._compute_max_abs(weights))
        if self.variables:
            max_abs *= tf.reshape(tf.minimum(tf.exp(self.variables[0].value), 1), self._channel_shape)
        scale = tf.maximum(max_abs, 1e-12) / self._quant_max * self._get_signs()
        # Clipping just short of the next integer preserves the gradient of the largest weight.
        clipped = tf.clip_by_value(weights / scale, self._quant_min - 0.49, self._quant_max + 0.49)
        return _round_straight_through(clipped) * scale

    def _compute_max_abs(self, weights: Any) -> Any:
        return tf.reduce_max(tf.abs(weights), self._reduced_axes, keepdims=True)

    def _get_signs(self) -> Any:
        if self._folded_scale is None:
            return 1.0
        return tf.reshape(tf.where(self._folded_scale.value < 0, -1.0, 1.0), self._channel_shape)


class KerasPerTensorQuantizer(KerasKernelQuantizer):
    """Gives all channels one scale after export has folded `norm`, a BatchNorm layer or None, into them."""

    def __init__(self, kernel: Any, channel_axes: list[int], quant_range: tuple[int, int], norm: Any) -> None:
        super().__init__(kernel, channel_axes, quant_range, learns_clipping=False)
        self._norm = norm

    def _compute_max_abs(self, weights: Any) -> Any:
        factors, norm = 1.0, self._norm
        if norm is not None:
            factors = tf.math.rsqrt(norm.moving_variance.value + norm.epsilon)
            factors *= 1.0 if norm.gamma is None else tf.maximum(tf.abs(norm.gamma.value), 1e-12)
        return tf.reduce_max(tf.abs(weights) * factors) / factors


@tf.custom_gradient
def _round_straight_through(x: Any) -> Any:
    return tf.round(x), lambda gradient: gradient


def _fake_quantize(x: Any, scale: Any, zero_point: Any, quant_max: int) -> Any:
    @tf.custom_gradient  # Takes half as many passes over the tensor as automatic differentiation.
    def forward(x: Any, scale: Any, zero_point: Any) -> Any:
        scaled = x * (1 / scale)
        clipped = tf.clip_by_value(scaled, -zero_point, quant_max - zero_point)
        rounded = tf.round(clipped)

        def compute_gradients(upstream: Any) -> tuple[Any, Any, Any]:
            x_gradient = tf.where(scaled == clipped, upstream, 0.0)
            scale_gradient = tf.reduce_sum(upstream * rounded - x_gradient * clipped)
            return x_gradient, scale_gradient, scale * tf.reduce_sum(x_gradient - upstream)

        return rounded * scale, compute_gradients

    return forward(x, scale, zero_point)
