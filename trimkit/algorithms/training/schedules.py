"""Training duration, and the learning rate and sparsity schedules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trimkit.core.errors import InputError
from trimkit.options.training import (
    PlateauSchedule,
    PruneOptions,
    ScheduleOptions,
    StepSchedule,
    TrainOptions,
)

TrainingPurpose = Literal["new", "recover", "adjust"]
"""Training from scratch, recovering the accuracy of a pruned model, or fine-tuning a trained one."""

ADAM_LEARNING_RATES = {"new": 1e-2, "recover": 1e-2, "adjust": 1e-3}
SGD_LEARNING_RATES = {"new": 0.05, "recover": 0.02, "adjust": 0.003}
SMALL_MODEL_WEIGHT_COUNT = 15_000
WARMUP_FRACTION, LINEAR_WARMUP_FRACTION = 0.03, 0.1
SPARSITY_RAMP_FRACTION = 0.6
TRANSFORMER_DEFAULTS = {"epochs": 3, "batch_size": 32, "optimizer": "adamw", "schedule": "linear"}
TRANSFORMER_LEARNING_RATE, TRANSFORMER_WIDTH, MAX_TRANSFORMER_LEARNING_RATE = 3e-5, 768, 1e-4
"""The usual rate for BERT's hidden size. Narrower models have larger weights, and need a higher one."""


def apply_transformer_defaults(options: TrainOptions, width: int) -> TrainOptions:
    """Fill the unset `options` for a pretrained transformer whose hidden size is `width`."""
    set_keys = options.model_dump(exclude_unset=True, exclude_none=True).keys()
    defaults: dict[str, object] = dict(TRANSFORMER_DEFAULTS)
    if options.optimizer != "sgd":
        rate = TRANSFORMER_LEARNING_RATE * TRANSFORMER_WIDTH / width
        defaults["learning_rate"] = min(rate, MAX_TRANSFORMER_LEARNING_RATE)
    return options.model_copy(update={key: value for key, value in defaults.items() if key not in set_keys})


@dataclass(frozen=True)
class TrainingDuration:
    epochs: int
    batch_size: int
    steps_per_epoch: int
    batch_fraction: float = 1.0
    """The mean batch size over `batch_size`. It is below 1 if samples differ in size."""

    @classmethod
    def from_options(
        cls, options: TrainOptions, group_counts: Sequence[int], is_cheap: bool
    ) -> TrainingDuration:
        """`group_counts` holds the number of samples of each size, because a batch has only one size.

        If `is_cheap`, a small dataset defaults to more than 10 epochs, to reach about 1500 steps.
        """
        batch_size = min(options.batch_size, sum(group_counts))
        steps_per_epoch = sum(math.ceil(count / batch_size) for count in group_counts)
        batch_fraction = sum(group_counts) / (steps_per_epoch * batch_size) if len(group_counts) > 1 else 1.0
        default = min(max(10, math.ceil(1500 / steps_per_epoch)), 200) if is_cheap else 10
        epochs = default if options.epochs is None else options.epochs
        return cls(epochs, batch_size, steps_per_epoch, batch_fraction)

    @property
    def step_count(self) -> int:
        return self.epochs * self.steps_per_epoch


class LearningRateSchedule:
    def __init__(
        self, options: TrainOptions, duration: TrainingDuration, purpose: TrainingPurpose, weight_count: int
    ) -> None:
        self.duration = duration
        if options.optimizer == "sgd":
            default = SGD_LEARNING_RATES[purpose]
        else:
            # Adam moves every weight by about the rate, and a wide layer's weights are small.
            size_factor = min(1, math.sqrt(SMALL_MODEL_WEIGHT_COUNT / max(weight_count, 1)))
            default = ADAM_LEARNING_RATES[purpose] * size_factor
        self.peak = options.learning_rate or default * math.sqrt(duration.batch_fraction)
        option = options.schedule
        self.kind: StepSchedule | PlateauSchedule | str | None
        if isinstance(option, ScheduleOptions):
            self.kind = option.step or option.plateau
        elif option == "step":
            self.kind = StepSchedule.model_validate({})
        else:
            self.kind = PlateauSchedule.model_validate({}) if option == "plateau" else option
        is_user_defined = purpose == "new" and (option is not None or options.learning_rate is not None)
        if not is_user_defined and self._needs_cosine_decay():
            self.kind = "cosine"
        has_warmup = not is_user_defined and option != "constant"
        warmup_fraction = LINEAR_WARMUP_FRACTION if option == "linear" else WARMUP_FRACTION
        self._warmup_steps = int(warmup_fraction * duration.step_count) if has_warmup else 0

    def _needs_cosine_decay(self) -> bool:
        """Fine-tuning must end on a low rate, which a schedule meant for a longer run never reaches."""
        if isinstance(self.kind, StepSchedule):
            return self.kind.every >= self.duration.epochs
        if isinstance(self.kind, PlateauSchedule):
            return self.kind.patience >= self.duration.epochs
        return self.kind is None

    def compute_base_rates(self, steps: np.ndarray, losses: list[float]) -> np.ndarray:
        """Return the rates without warmup. `losses` holds one loss per epoch at the target sparsity."""
        if isinstance(self.kind, StepSchedule):
            period = self.kind.every * self.duration.steps_per_epoch
            return self.peak * self.kind.factor ** (steps // period)
        if self.kind == "cosine":
            return self.peak * (1 + np.cos(np.pi * steps / self.duration.step_count)) / 2
        if self.kind == "linear":
            return self.peak * (1 - steps / self.duration.step_count)
        scale = 1.0
        if isinstance(self.kind, PlateauSchedule):
            counts = count_epochs_since_best(losses)
            scale = self.kind.factor ** sum(count > 0 and count % self.kind.patience == 0 for count in counts)
        return np.full(len(steps), self.peak * scale)

    def compute_rates(self, steps: np.ndarray, losses: list[float]) -> np.ndarray:
        warmup_scale = np.minimum(1, (steps + 1) / (self._warmup_steps + 1))
        return (self.compute_base_rates(steps, losses) * warmup_scale).astype(np.float32)


def count_epochs_since_best(losses: list[float]) -> list[int]:
    """Return, after each epoch, how many epochs have passed since the lowest loss so far."""
    best_epoch, counts = 0, []
    for epoch, loss in enumerate(losses):
        best_epoch = epoch if loss < losses[best_epoch] else best_epoch
        counts.append(epoch - best_epoch)
    return counts


def build_sparsity_schedule(options: PruneOptions, duration: TrainingDuration) -> dict[int, float]:
    """Map each pruning step to the fraction of the final sparsity to apply before it."""
    begin, remaining = options.begin_step, duration.step_count - options.begin_step
    run_length = f"the run has only {duration.step_count} steps "
    run_length += f"({duration.epochs} epochs of {duration.steps_per_epoch})"
    if remaining <= 0:
        raise InputError(
            f"pruning would never start: `begin_step` is {begin}, and {run_length}. "
            "Lower it, or raise `epochs`."
        )
    if options.pattern or options.ramp == "constant" or remaining == 1:
        return {begin: 1.0}
    frequency = options.frequency or min(max(1, int(SPARSITY_RAMP_FRACTION * remaining / 20)), 100)
    if frequency >= remaining:
        raise InputError(
            f"pruning would never reach its sparsity: the first update is at step {begin + frequency} "
            f"(`begin_step` + `frequency`), and {run_length}. Lower them, raise `epochs`, "
            "or set `ramp: constant`."
        )
    update_count = max(1, int(SPARSITY_RAMP_FRACTION * remaining / frequency))
    return {
        begin + index * frequency: 1 - (1 - index / update_count) ** 3 for index in range(1, update_count + 1)
    }
