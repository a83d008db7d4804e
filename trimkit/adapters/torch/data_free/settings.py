"""Hyperparameters of the data-free methods. Step counts are limits; the time budget usually ends first."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class InversionSettings:
    """ZeroQ and Genie."""

    batch_size: int = 32
    max_steps: int = 500
    min_steps: int = 5
    """Per batch, even after the deadline: ZeroQ's nearly constant initial samples would ruin calibration."""
    label_weight: float = 0.02
    zeroq_learning_rate: float = 0.5
    zeroq_initial_max_abs: float = 0.024
    zeroq_plateau_steps: int = 100
    generator_learning_rate: float = 0.01
    latent_learning_rate: float = 0.1
    residual_learning_rate: float = 0.15
    residual_initial_std: float = 0.5
    warmup_fraction: float = 0.15
    """The fraction of the time in which Genie trains on a batch that it discards."""


@dataclass(frozen=True)
class GdfqSettings:
    """GDFQ, and ClusterQ from `epochs` on."""

    batch_size: int = 32
    max_steps: int = 80_000
    warmup_fraction: float = 0.25
    learning_rate: float = 1e-3
    betas: tuple[float, float] = (0.5, 0.999)
    temperature: float = 20.0
    batch_norm_weight: float = 0.1
    epochs: int = 20
    """Centroids are updated once per epoch, on `centroid_samples_per_class` or within the time fraction."""
    centroid_samples_per_class: int = 64
    centroid_time_fraction: float = 0.05
    centroid_update_rate: float = 0.2
    min_soft_count: float = 0.5
    """The sum of soft labels from which a class counts as present."""
    alignment_weight: float = 0.3
    diversity_weight: float = 1.0
    diversity_std: float = 0.2
    """The size of each sample's target offset from its centroid."""


@dataclass(frozen=True)
class DataFreeSettings:
    inversion: InversionSettings = field(default_factory=InversionSettings)
    gdfq: GdfqSettings = field(default_factory=GdfqSettings)


DEFAULT_SETTINGS = DataFreeSettings()
