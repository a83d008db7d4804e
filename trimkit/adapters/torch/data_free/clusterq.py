"""Generator losses: GDFQ's BatchNorm loss, and ClusterQ's class centroid losses."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import nn
from torch.nn import functional

from trimkit.adapters.torch.data_free.settings import GdfqSettings
from trimkit.adapters.torch.data_free.teacher import ChannelMoments


def compute_batch_norm_loss(layers: Sequence[ChannelMoments]) -> torch.Tensor:
    """Return the mean squared error of the batch means and variances from the running statistics."""
    errors = [
        functional.mse_loss(m.mean, m.target_mean) + functional.mse_loss(m.variance, m.target_std**2)
        for m in map(ChannelMoments.pool_samples, layers)
    ]
    return torch.stack(errors).mean()


def get_first_deep_index(layer_count: int) -> int:
    return max(0, (layer_count + 1) // 2 - 2)


def compute_deep_statistics(layers: Sequence[ChannelMoments]) -> list[torch.Tensor]:
    """Return each sample's means and stds, normalized by the running statistics, per deep layer."""
    deep = layers[get_first_deep_index(len(layers)) :]
    return [torch.cat([(m.mean - m.target_mean) / m.error_scale, m.std / m.error_scale], 1) for m in deep]


class ClassCentroids(nn.Module):
    """One row per class, holding the concatenated statistics of the deep layers."""

    def __init__(
        self, class_count: int, widths: Sequence[int], latent_size: int, settings: GdfqSettings
    ) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("values", torch.zeros(class_count, sum(widths)))
        self.register_buffer("is_initialized", torch.zeros(class_count, dtype=torch.bool))
        self.register_buffer("directions", torch.randn(latent_size, sum(widths)) / math.sqrt(latent_size))
        # Every layer has the same total weight, regardless of its width.
        feature_weights = [torch.full((width,), 1 / (width * len(widths))) for width in widths]
        self.register_buffer("feature_weights", torch.cat(feature_weights))

    @torch.no_grad()
    def update(self, batches: Iterable[tuple[Sequence[torch.Tensor], torch.Tensor]]) -> None:
        """Move toward the class means of (statistics, soft labels) `batches`. A new class starts there."""
        sums, counts = torch.zeros_like(self.values), self.values.new_zeros(len(self.values))
        for statistics, soft_labels in batches:
            sums += soft_labels.T @ torch.cat(list(statistics), 1)
            counts += soft_labels.sum(0)
        is_present = counts >= self.settings.min_soft_count
        means, is_initialized = (
            sums[is_present] / counts[is_present, None],
            self.is_initialized[is_present, None],
        )
        averaged = self.values[is_present].lerp(means, self.settings.centroid_update_rate)
        self.values[is_present] = torch.where(is_initialized, averaged, means)
        self.is_initialized |= is_present

    def compute_alignment_loss(
        self, statistics: Sequence[torch.Tensor], soft_labels: torch.Tensor
    ) -> torch.Tensor:
        is_present = self.is_initialized & (soft_labels.sum(0) >= self.settings.min_soft_count)
        weights = soft_labels.detach()[:, is_present]
        means = weights.T @ torch.cat(list(statistics), 1) / weights.sum(0)[:, None]
        errors = (means - self.values[is_present]).square() @ self.feature_weights
        return errors.sum() / is_present.sum().clamp(min=1)

    def compute_diversity_loss(
        self, statistics: Sequence[torch.Tensor], soft_labels: torch.Tensor, latents: torch.Tensor
    ) -> torch.Tensor:
        """Offset each target by a projection of `latents`. Independent noise would average out."""
        weights = soft_labels.detach() * self.is_initialized
        coverage = weights.sum(1, keepdim=True)
        offsets = self.settings.diversity_std * latents @ self.directions
        targets = weights @ self.values / coverage.clamp(min=1e-6) + offsets
        return (coverage * (torch.cat(list(statistics), 1) - targets).square() @ self.feature_weights).mean()
