"""The frozen float model, with hooks that record the channel moments at its BatchNorm layers."""

import copy
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from trimkit.adapters.torch.device import DeviceRunner, InputTensors
from trimkit.adapters.torch.model import TorchModel
from trimkit.adapters.torch.pruning.layer_view import WEIGHTED_LAYER_TYPES, BatchNorm, StopForward
from trimkit.algorithms.metrics.logits import to_logits
from trimkit.algorithms.quantization.synthetic_samples import find_class_output


@dataclass(frozen=True)
class ChannelMoments:
    """Per-channel moments of a batch or of each sample, with the layer's running statistics as targets."""

    mean: torch.Tensor
    variance: torch.Tensor
    target_mean: torch.Tensor
    target_std: torch.Tensor

    @property
    def std(self) -> torch.Tensor:
        return (self.variance + 1e-6).sqrt()

    @property
    def error_scale(self) -> torch.Tensor:
        """The target std with a lower bound, so that nearly constant channels do not dominate the loss."""
        return self.target_std.clamp(min=0.1 * self.target_std.mean() + 1e-6)

    def pool_samples(self) -> ChannelMoments:
        """Return the whole batch's moments."""
        if self.mean.ndim == 1:
            return self
        variance = self.variance.mean(0) + self.mean.var(0, correction=0)
        return ChannelMoments(self.mean.mean(0), variance, self.target_mean, self.target_std)

    def compute_squared_errors(self) -> torch.Tensor:
        """Return the squared error of the mean plus that of the std."""
        return (self.mean - self.target_mean).square() + (self.std - self.target_std).square()

    def compute_relative_error(self) -> torch.Tensor:
        return (self.compute_squared_errors() / self.error_scale.square()).mean()


def compute_moments(
    x: torch.Tensor, per_sample: bool, targets: tuple[torch.Tensor, torch.Tensor] | None = None
) -> ChannelMoments:
    """Axis 1 of `x` holds the channels. `targets` is (mean, std), and defaults to (0, 1)."""
    mean, variance = _MeanAndVariance.apply(x, per_sample)
    targets = targets or (mean.new_zeros(x.shape[1]), mean.new_ones(x.shape[1]))
    return ChannelMoments(mean, variance, *targets)


class _MeanAndVariance(torch.autograd.Function):
    """Several times faster than `var_mean`: its backward pass is one multiply-add."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, per_sample: bool) -> tuple[torch.Tensor, torch.Tensor]:
        dtype = torch.promote_types(x.dtype, torch.float32)
        if per_sample:
            flat = x.movedim(1, -1).reshape(len(x), -1, x.shape[1]).to(dtype)
            mean = flat.mean(1)
            variance = (flat - mean[:, None]).square_().mean(1)
        else:
            running_statistics = x.new_zeros(2, x.shape[1], dtype=dtype)
            mean, variance = torch.batch_norm_update_stats(x, *running_statistics, 1.0)
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(
        ctx: Any, mean_gradient: torch.Tensor, variance_gradient: torch.Tensor
    ) -> tuple[torch.Tensor, None]:
        x, mean = ctx.saved_tensors
        inverse_count, shape = mean.numel() / x.numel(), (-1, x.shape[1], *[1] * (x.ndim - 2))
        slope = 2 * inverse_count * variance_gradient
        offset = inverse_count * mean_gradient - slope * mean
        if mean.ndim == 1:
            # On a CPU this kernel is faster than broadcasting.
            ones = torch.ones_like(mean)
            return torch.batch_norm(x, slope, offset, 0 * ones, ones, False, 0.0, 1e-12, False), None
        return torch.addcmul(offset.view(shape), x, slope.view(shape)).to(x.dtype), None


@dataclass
class TeacherOutput:
    logits: torch.Tensor = field(default_factory=torch.Tensor)
    """Of the class output. Empty if the model has none."""
    moments: list[ChannelMoments] = field(default_factory=list)
    """In execution order."""


class Teacher:
    """Records each BatchNorm's input moments or, if there is none, each weighted layer's output moments."""

    def __init__(self, model: TorchModel) -> None:
        self.network = copy.deepcopy(model.network).eval().requires_grad_(False)
        self.runner = DeviceRunner(model.signature, self.network)
        self._class_index = find_class_output(model.signature)
        self.class_count = 0
        """0 if the model has no class output."""
        if self._class_index is not None:
            self.class_count = max(2, math.prod(model.signature.outputs[self._class_index].shape))
        modules = list(self.network.modules())
        norms = [m for m in modules if isinstance(m, BatchNorm) and m.running_var is not None]
        self._output, self._per_sample_from, self._depth = TeacherOutput(), math.inf, math.inf
        for norm in norms:
            norm.register_forward_pre_hook(self._record_norm_input)
        self.has_statistics = bool(self(self.runner.create_example_inputs(2)).moments)
        if not self.has_statistics:
            for layer in modules:
                if isinstance(layer, WEIGHTED_LAYER_TYPES):
                    layer.register_forward_hook(self._record_layer_output)
        self.layer_count = len(self(self.runner.create_example_inputs(2)).moments)

    def __call__(
        self, batch: InputTensors, per_sample_from: float = math.inf, depth: float = math.inf
    ) -> TeacherOutput:
        """Record per-sample moments from layer index `per_sample_from` on, and stop after `depth` layers."""
        output = self._output = TeacherOutput()
        self._per_sample_from, self._depth = per_sample_from, depth
        with suppress(StopForward):
            outputs = self.runner(self.network, batch)
            if self.class_count:
                output.logits = self.to_logits(outputs)
        return output

    def to_logits(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        """Return the class output among `outputs`, which are the teacher's or a student's, as logits."""
        assert self._class_index is not None
        scores, spec = outputs[self._class_index], self.runner.signature.outputs[self._class_index]
        return to_logits(scores.reshape(len(scores), -1), spec.kind, torch)

    def _record_norm_input(self, norm: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        self._record_moments(inputs[0], (norm.running_mean, norm.running_var.sqrt()))

    def _record_layer_output(self, layer: nn.Module, _: Any, outputs: torch.Tensor) -> None:
        if outputs.ndim < 2 or not outputs.numel():  # Such as a layer on a data-dependent selection.
            return
        channels_first = outputs.movedim(-1, 1) if isinstance(layer, nn.Linear) else outputs
        self._record_moments(channels_first.clone(), None)  # An in-place activation may follow.

    def _record_moments(self, x: torch.Tensor, targets: tuple[torch.Tensor, torch.Tensor] | None) -> None:
        moments = self._output.moments
        moments.append(compute_moments(x, len(moments) >= self._per_sample_from, targets))
        if len(moments) >= self._depth:
            raise StopForward
