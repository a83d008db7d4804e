"""Priors on a model's inputs for data-free synthesis: per-channel scale, and image smoothness."""

import torch
from torch import nn
from torch.nn import functional

from trimkit.adapters.torch.data_free.teacher import Teacher, compute_moments
from trimkit.adapters.torch.device import InputTensors
from trimkit.adapters.torch.training.optimization import run_optimizer_step, scale_learning_rates

MAX_PIXEL_STDS = 3.0
"""Clamps standardized pixels: real pixels are bounded, and one outlier would set the calibration range."""
_FIT_STEPS, _FIT_ELEMENTS, _SMOOTHNESS_WEIGHT = 60, 2**17, 0.5


class InputScaler(nn.Module):
    """Maps standardized samples to inputs, with a mean and std fitted to the first BatchNorm's statistics."""

    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        runner = teacher.runner
        shapes = [spec.shape for spec in runner.signature.inputs]
        self.means = nn.ParameterList(torch.zeros(shape[-1:]) for shape in shapes)
        self.log_stds = nn.ParameterList(torch.zeros(shape[-1:]) for shape in shapes)
        self.to(runner.device)
        if teacher.has_statistics:
            # Moments of few values in a channel are noisy, so small inputs use a larger batch.
            batch_size = min(512, max(2, _FIT_ELEMENTS // runner.input_size))
            noise = [generate_pink_noise(batch_size, shape).to(runner.device) for shape in shapes]
            self._fit_to_statistics(teacher, noise)
        self.requires_grad_(False)

    def forward(self, standardized: InputTensors) -> InputTensors:
        return [
            log_std.exp() * (mean + (x.clamp(-MAX_PIXEL_STDS, MAX_PIXEL_STDS) if x.ndim == 4 else x))
            for x, mean, log_std in zip(standardized, self.means, self.log_stds, strict=True)
        ]

    def _fit_to_statistics(self, teacher: Teacher, noise: InputTensors) -> None:
        # With one input the first layer's statistics suffice, so the rest of the network is skipped.
        depth = 1 if len(noise) == 1 else teacher.layer_count
        with torch.no_grad():
            first = teacher(noise, depth=1).moments[0]
            for log_std in self.log_stds:
                log_std += (first.error_scale.mean() / first.std.mean()).log()
        optimizer = torch.optim.Adam(self.parameters(), 0.05, (0.8, 0.99))
        for step in range(_FIT_STEPS):
            scale_learning_rates(optimizer, 1 - step / _FIT_STEPS)
            layers = teacher(self(noise), depth=depth).moments
            run_optimizer_step(optimizer, sum(moments.compute_relative_error() for moments in layers))


def generate_pink_noise(batch_size: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Return noise with equal power per coarse octave and correlated channels, like natural images."""
    if len(shape) != 3:
        return torch.randn(batch_size, *shape)
    *sides, channels = shape
    total = torch.zeros(batch_size, channels, *sides)
    for level in range(max(sides).bit_length()):
        size = [-(-side // 2**level) for side in sides]
        noise = torch.randn(batch_size, 1, *size) + 0.5 * torch.randn(batch_size, channels, *size)
        total += functional.interpolate(noise, sides, mode="bilinear") * min(1, 2**level / 4)
    return ((total - total.mean()) / total.std()).movedim(1, -1)


def compute_standardization_loss(standardized: InputTensors, per_sample: bool = False) -> torch.Tensor:
    """Return the squared error of the channel moments from a mean of 0 and a std of 1."""
    channels_first = (x.movedim(-1, 1) if x.ndim > 1 else x[:, None] for x in standardized)
    moments = (compute_moments(x, per_sample and x.ndim > 2) for x in channels_first)
    return sum(m.compute_squared_errors().sum(-1).mean() for m in moments)


def compute_total_variation_loss(standardized: InputTensors) -> torch.Tensor:
    """The image prior for models without BatchNorm statistics."""
    images = (x for x in standardized if x.ndim == 4)
    differences = (x.diff(dim=axis) for x in images for axis in (1, 2) if x.shape[axis] > 1)
    return _SMOOTHNESS_WEIGHT * sum(difference.abs().mean() for difference in differences)
