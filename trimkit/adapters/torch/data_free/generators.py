"""Networks that turn latent vectors into standardized samples, for inputs of any shape."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from trimkit.adapters.torch.device import InputTensors
from trimkit.core.signature import Signature

LEAKY_RELU_SLOPE, GDFQ_EPSILON = 0.2, 0.8
_MAX_SMALL_IMAGE_SIDE, _LIGHT_INITIAL_SIDE, _GDFQ_INITIAL_SIDE, _DENSE_WIDTH = 64, 8, 56, 256


class SampleGenerator(nn.Module):
    """A decoder for each of a model's inputs. BatchNorm always uses batch statistics."""

    def __init__(
        self, latent_size: int, decoders: Sequence[nn.Module], embedding: nn.Embedding | None
    ) -> None:
        super().__init__()
        self.latent_size, self.decoders, self.embedding = latent_size, nn.ModuleList(decoders), embedding

    def forward(self, latents: torch.Tensor, labels: torch.Tensor) -> InputTensors:
        latents = latents if self.embedding is None else latents * self.embedding(labels)
        return [decoder(latents, labels) for decoder in self.decoders]


def is_large_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and max(shape[:2]) > _MAX_SMALL_IMAGE_SIDE


def build_conditional_generator(signature: Signature, class_count: int) -> SampleGenerator:
    """Return GDFQ's generator: labels condition the latents, or the BatchNorm layers for large images."""
    shapes = [spec.shape for spec in signature.inputs]
    is_large = all(map(is_large_image, shapes))

    def build_decoder(shape: tuple[int, ...]) -> nn.Module:
        if len(shape) != 3:
            return _DenseDecoder(100, shape)
        widths = [128, 128, *[64] * (_count_upsamplings(shape, _GDFQ_INITIAL_SIDE) - 1)]
        norm_classes = class_count if is_large else 1
        return _ImageDecoder(100, shape, widths, norm_classes, GDFQ_EPSILON, ends_at_full_size=True)

    decoders = [build_decoder(shape) for shape in shapes]
    return SampleGenerator(100, decoders, None if is_large else nn.Embedding(class_count, 100))


def build_light_generator(signature: Signature, widths: Sequence[int] = (64, 32, 16)) -> SampleGenerator:
    """Return a generator like Genie's, narrow enough to cost a fraction of the model's own pass."""

    def build_decoder(shape: tuple[int, ...]) -> nn.Module:
        if len(shape) != 3:
            return _DenseDecoder(256, shape)
        stage_count = _count_upsamplings(shape, _LIGHT_INITIAL_SIDE)
        stage_widths = [widths[min(stage, len(widths) - 1)] for stage in range(stage_count)]
        return _ImageDecoder(256, shape, stage_widths, 1, 1e-5, ends_at_full_size=False)

    return SampleGenerator(256, [build_decoder(spec.shape) for spec in signature.inputs], None)


def _count_upsamplings(shape: tuple[int, ...], max_initial_side: int) -> int:
    return max(2, math.ceil(math.log2(max(shape[:2]) / max_initial_side)))


class _ConditionalBatchNorm(nn.Module):
    """BatchNorm with a scale and shift per class. With one class, it is ordinary BatchNorm."""

    def __init__(self, channels: int, class_count: int, epsilon: float) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(class_count, channels))
        self.shift = nn.Parameter(torch.zeros(class_count, channels))
        self.epsilon = epsilon

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if len(self.scale) == 1:
            return functional.batch_norm(x, None, None, self.scale[0], self.shift[0], True, eps=self.epsilon)
        scale, shift = (part[labels, :, None, None].to(x.dtype) for part in (self.scale, self.shift))
        return _standardize(x.float(), self.epsilon).to(x.dtype) * scale + shift


class _ImageDecoder(nn.Module):
    def __init__(
        self,
        latent_size: int,
        shape: Sequence[int],
        widths: list[int],
        class_count: int,
        epsilon: float,
        ends_at_full_size: bool,
    ) -> None:
        """Upsample by 2 after each of `widths`, except after the last if `ends_at_full_size`."""
        super().__init__()
        self.shape, self.ends_at_full_size = shape, ends_at_full_size
        self.initial_size = [-(-side // 2 ** (len(widths) - ends_at_full_size)) for side in shape[:2]]
        self.dense = nn.Linear(latent_size, widths[0] * math.prod(self.initial_size))
        self.first_norm = _ConditionalBatchNorm(widths[0], class_count, 1e-5)
        self.convolutions = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(widths))
        self.norms = nn.ModuleList(_ConditionalBatchNorm(width, class_count, epsilon) for width in widths[1:])
        self.last = nn.Conv2d(widths[-1], shape[2], 3, padding=1)

    def forward(self, latents: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.dense(latents).view(len(latents), *self.initial_size, -1)
        x = self.first_norm(x.movedim(-1, 1), labels)
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = functional.leaky_relu(norm(convolution(_upsample(x)), labels), LEAKY_RELU_SLOPE)
        x = self.last(x if self.ends_at_full_size else _upsample(x))[:, :, : self.shape[0], : self.shape[1]]
        x = x.to(latents.dtype).contiguous()
        # At a high learning rate tanh saturates on unnormalized input, which produces binary images.
        return _standardize((x if self.ends_at_full_size else _standardize(x) / 2).tanh()).movedim(1, -1)


class _DenseDecoder(nn.Module):
    def __init__(self, latent_size: int, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = shape
        self.first, self.last = (
            nn.Linear(latent_size, _DENSE_WIDTH),
            nn.Linear(_DENSE_WIDTH, math.prod(shape)),
        )

    def forward(self, latents: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        x = self.last(functional.leaky_relu(self.first(latents), LEAKY_RELU_SLOPE)).to(latents.dtype)
        return _standardize(x.view(-1, *self.shape[-1:] or (1,))).view(len(latents), *self.shape)


def _upsample(x: torch.Tensor) -> torch.Tensor:
    return functional.interpolate(x, scale_factor=2.0)


def _standardize(x: torch.Tensor, epsilon: float = 1e-5) -> torch.Tensor:
    return functional.batch_norm(x, None, None, training=True, eps=epsilon)
