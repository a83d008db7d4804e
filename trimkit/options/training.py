"""Options of the stages that train."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from trimkit.options.base import Options

DEFAULT_PRUNING_FRACTION = 0.5


class StepSchedule(Options):
    every: PositiveInt = Field(30, description="Epochs between learning rate decays.")
    factor: float = Field(0.1, gt=0, le=1, description="The learning rate multiplier per decay.")


class PlateauSchedule(Options):
    patience: PositiveInt = Field(10, description="Epochs without a better validation loss before a decay.")
    factor: float = Field(0.5, gt=0, le=1, description="The learning rate multiplier per decay.")


class ScheduleOptions(Options):
    step: StepSchedule | None = Field(None, description="Decay the learning rate at fixed intervals.")
    plateau: PlateauSchedule | None = Field(None, description="Decay it when the validation loss plateaus.")

    @model_validator(mode="after")
    def _require_one_key(self) -> Self:
        if (self.step is None) == (self.plateau is None):
            raise ValueError("give exactly one of step and plateau")
        return self


class TrainOptions(Options):
    epochs: NonNegativeInt | None = Field(
        None, description="Passes over the training split; unset, 10, or up to 200 for small data."
    )
    batch_size: PositiveInt = Field(64, description="Samples per step.")
    optimizer: Literal["adam", "adamw", "sgd", "muon"] | None = Field(
        None, description="Unset, `adam`; `muon` to fine-tune a convolutional model after `method: channels`."
    )
    learning_rate: PositiveFloat | None = Field(
        None, description="The initial rate; unset, one that suits the optimizer and the model's state."
    )
    momentum: float = Field(0.9, ge=0, lt=1, description="For `sgd`.")
    weight_decay: NonNegativeFloat | None = Field(
        None, description="On kernels. Decoupled with `adamw` (0.01 if unset), else an L2 term (0)."
    )
    l1: NonNegativeFloat = Field(0, description="L1 penalty on kernels.")
    schedule: Literal["constant", "cosine", "linear", "step", "plateau"] | ScheduleOptions | None = Field(
        None, description="Unset, `cosine`; `constant` for a new model with a given `learning_rate`."
    )
    early_stopping: PositiveInt | None = Field(
        None, description="Epochs without a better validation loss before stopping."
    )
    keep: Literal["best", "last"] = Field(
        "best", description="Keep the epoch with the lowest validation loss, or the last."
    )
    class_weight: Literal["balanced"] | None = Field(
        None, description="Weight each class inversely to its frequency in the training split."
    )
    teacher: str | None = Field(None, description="A model to distill from, or `none`.")


class PruneOptions(TrainOptions):
    method: Literal["magnitude", "channels"] = Field(
        "magnitude", description="Zero individual weights, or remove channels."
    )
    sparsity: float | None = Field(None, gt=0, lt=1, description="Fraction of weights to zero; 0.5 if unset.")
    scope: Literal["layer", "global"] = Field(
        "layer", description="Give each layer the same sparsity, or rank weights across layers."
    )
    pattern: str | None = Field(
        None, pattern=r"^[0-9]{1,3}:[0-9]{1,3}$", description='Keep N of every M weights, such as "2:4".'
    )
    ramp: Literal["constant", "polynomial"] | None = Field(
        None, description="Reach the sparsity at once, or gradually (the default without `pattern`)."
    )
    begin_step: NonNegativeInt = Field(0, description="The training step at which pruning starts.")
    frequency: PositiveInt | None = Field(
        None, description="Steps between mask updates; at most 100 if unset."
    )
    macs: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="For `channels`: the fraction of multiply-accumulates to keep; 0.5 if unset.",
    )
    max_drop: NonNegativeFloat | None = Field(
        None,
        description="Maximize pruning within this validation drop, in points of the primary metric.",
    )
    target_bytes: PositiveInt | None = Field(None, description="Minimize pruning for this final file size.")
    exclude: list[str] = Field([], description="Patterns of layer names to leave unpruned.")

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        set_keys = self.model_dump(exclude_defaults=True).keys()
        amount_keys = [
            key for key in ("sparsity", "pattern", "macs", "max_drop", "target_bytes") if key in set_keys
        ]
        if self.pattern:
            keep_count, group_size = self.n_m_pattern
            if not 0 < keep_count < group_size:
                raise ValueError("`pattern` N:M keeps N of every M weights, so N must be from 1 to M - 1")
            if self.sparsity and abs(self.sparsity - (1 - keep_count / group_size)) < 0.01:
                amount_keys.remove("sparsity")
        magnitude_keys = sorted(
            set_keys & {"sparsity", "scope", "pattern", "ramp", "begin_step", "frequency"}
        )
        conflicts = {
            "`macs` needs `method: channels`": self.macs and self.method != "channels",
            f"`{', '.join(magnitude_keys)}` needs `method: magnitude`, not `channels`": magnitude_keys
            and self.method == "channels",
            f"`{'` and `'.join(amount_keys)}` each set how much to prune; give only one": len(amount_keys)
            > 1,
            "`pattern` is set at once in each layer, so it takes neither `scope: global` nor "
            "`ramp: polynomial`": self.pattern and (self.scope == "global" or self.ramp == "polynomial"),
        }
        for message, has_conflict in conflicts.items():
            if has_conflict:
                raise ValueError(message)
        return self

    @property
    def n_m_pattern(self) -> tuple[int, int]:
        """N and M of `pattern`."""
        assert self.pattern
        keep_count, group_size = self.pattern.split(":")
        return int(keep_count), int(group_size)
