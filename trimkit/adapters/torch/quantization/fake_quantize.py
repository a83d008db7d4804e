"""Differentiable fake quantizers for activations and weights."""

from typing import Any

import torch
from torch import Tensor, nn

from trimkit.adapters.protocols.qat import get_weight_quant_range
from trimkit.algorithms.quantization.calibration.clipping import ClippingSearch
from trimkit.algorithms.quantization.parameters import QuantizationParameters

_CLAMP_MARGIN = 0.49
"""Clamping just below the next rounding boundary keeps the gradient of the extreme weights."""


def _round_ste(values: Tensor) -> Tensor:
    """Round with the straight-through estimator (STE) as the gradient."""
    return values + (values.round() - values).detach()


class _LsqPlusFunction(torch.autograd.Function):
    """LSQ+ fake quantization. The explicit gradient takes half as many passes over the tensor as autograd."""

    @staticmethod
    def forward(context: Any, values: Tensor, scale: Tensor, zero_point: Tensor, quant_max: int) -> Tensor:
        scaled = values.float() / scale
        clipped = scaled.clamp(-zero_point, quant_max - zero_point)
        rounded = clipped.round()
        if any(context.needs_input_grad):
            in_range = scaled.eq_(clipped)
            context.save_for_backward(in_range, torch.addcmul(rounded, in_range, clipped, value=-1), scale)
        return rounded.mul_(scale)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        in_range, scale_derivative, scale = context.saved_tensors
        input_grad = grad * in_range
        zero_point_grad = (input_grad.sum() - grad.sum()) * scale if context.needs_input_grad[2] else None
        return input_grad, (grad * scale_derivative).sum(), zero_point_grad, None


class _LsqFunction(torch.autograd.Function):
    """Learned step size quantization (LSQ) in the dtype of the input."""

    @staticmethod
    def forward(context: Any, values: Tensor, scale_tensor: Tensor, quant_min: int, quant_max: int) -> Tensor:
        scale = float(scale_tensor)
        outputs = (values * (1 / scale)).clamp_(quant_min, quant_max).round_().mul_(scale)
        context.save_for_backward(values, outputs)
        context.scale, context.value_range = scale, (quant_min * scale, quant_max * scale)
        return outputs

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        values, outputs = context.saved_tensors
        input_grad = torch.ops.aten.hardtanh_backward(grad, values, *context.value_range)
        scale_grad = (grad * outputs).addcmul_(input_grad, values, value=-1).sum().float() / context.scale
        return input_grad, scale_grad, None, None


class ActivationQuantizer(nn.Module):
    """Learns a scale and a zero point. Both parameters are relative, so they can share a learning rate."""

    def __init__(self, qparams: QuantizationParameters, is_symmetric: bool = False) -> None:
        super().__init__()
        self.initial_qparams = qparams = qparams.to_symmetric() if is_symmetric else qparams
        self.log_scale_ratio = nn.Parameter(torch.zeros(()))
        fraction = torch.tensor(qparams.zero_point / qparams.quant_max)
        self.zero_point_fraction = nn.Parameter(
            fraction, requires_grad=qparams.zero_point > 0 and not is_symmetric
        )

    @property
    def scale(self) -> Tensor:
        return self.initial_qparams.scale * self.log_scale_ratio.exp()

    @property
    def zero_point(self) -> Tensor:
        return _round_ste(self.zero_point_fraction.clamp(0, 1) * self.initial_qparams.quant_max)

    def forward(self, values: Tensor) -> Tensor:
        return _LsqPlusFunction.apply(values, self.scale, self.zero_point, self.initial_qparams.quant_max)

    @torch.no_grad()
    def get_qparams(self) -> QuantizationParameters:
        zero_point = round(float(self.zero_point))
        return QuantizationParameters(float(self.scale), zero_point, self.initial_qparams.bits)


class LowBitActivationQuantizer(ActivationQuantizer):
    """Learns only the scale. Supports bfloat16, whose precision suffices at low bit widths."""

    def forward(self, values: Tensor) -> Tensor:
        zero_point, quant_max = self.initial_qparams.zero_point, self.initial_qparams.quant_max
        return _LsqFunction.apply(values, self.scale, -zero_point, quant_max - zero_point)

    def get_extra_state(self) -> tuple[Any, ...]:
        """Checkpoint `initial_qparams`, since a resumed run may calibrate to different ones."""
        return tuple(self.initial_qparams)

    def set_extra_state(self, state: tuple[Any, ...]) -> None:
        self.initial_qparams = QuantizationParameters(*state)


class WeightQuantizer(nn.Module):
    """Symmetric per-channel quantization. Scales are learned below 8 bits, and max-abs at 8 bits."""

    def __init__(self, weight: Tensor, bits: int, is_depthwise: bool, is_per_tensor: bool = False) -> None:
        super().__init__()
        self.is_per_tensor = is_per_tensor
        self.quant_min, self.quant_max = get_weight_quant_range(bits, is_depthwise, is_per_tensor)
        self.log_scale_ratios = None
        if bits < 8:
            self.log_scale_ratios = nn.Parameter(torch.zeros(len(weight)))
            self.register_buffer("initial_scales", self._search_scales(weight.detach().flatten(1)))

    def compute_scales(self, weight: Tensor) -> Tensor:
        """Return the per-channel scales, shaped to broadcast against `weight`."""
        if self.log_scale_ratios is None:
            scales = self._compute_max_abs_scales(weight.detach().flatten(1))
        else:
            scales = self.initial_scales * self.log_scale_ratios.exp()
        return scales.reshape(-1, *[1] * (weight.ndim - 1))

    def forward(self, weight: Tensor) -> Tensor:
        scales = self.compute_scales(weight)
        clamped = (weight / scales).clamp(self.quant_min - _CLAMP_MARGIN, self.quant_max + _CLAMP_MARGIN)
        return _round_ste(clamped) * scales

    def _compute_max_abs_scales(self, matrix: Tensor) -> Tensor:
        scales = matrix.abs().amax(1).clamp_min(1e-12) / self.quant_max
        return scales.max().expand_as(scales) if self.is_per_tensor else scales

    def _search_scales(self, matrix: Tensor) -> Tensor:
        ratios = ClippingSearch().search_weight_ratios(matrix, self.quant_min, self.quant_max)
        return torch.from_numpy(ratios) * self._compute_max_abs_scales(matrix)


class LearnedRounding(nn.Module):
    """Learns each weight's quantized value and each channel's scale independently. Preserves zeros."""

    def __init__(self, weight: Tensor, quantizer: WeightQuantizer) -> None:
        super().__init__()
        self.quant_min, self.quant_max = quantizer.quant_min, quantizer.quant_max
        self.register_buffer("initial_scales", quantizer.compute_scales(weight).detach())
        self.register_buffer("nonzero_mask", weight != 0)
        self.latent_weight = nn.Parameter(weight.detach() / self.initial_scales)
        """The weight in units of `initial_scales`, before rounding."""
        self.log_scale_ratios = nn.Parameter(torch.zeros_like(self.initial_scales))

    def forward(self, _: Tensor) -> Tensor:
        self.latent_weight.data.clamp_(self.quant_min - _CLAMP_MARGIN, self.quant_max + _CLAMP_MARGIN)
        scales = self.initial_scales * self.log_scale_ratios.exp()
        return _round_ste(self.latent_weight) * self.nonzero_mask * scales
