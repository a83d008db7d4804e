"""Running optimizer steps. The framework-independent loop chooses batches, learning rates and duration."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.pruning.magnitude import PruningMasks
from trimkit.algorithms.training.losses import LossTerm, TermTargets
from trimkit.core.signature import InputArrays

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
"""Adam's constants. `EPSILON` is added to the square root of the bias-corrected second moment."""

StepCost = Literal["tiny", "medium", "large"]
"""A tiny step is mostly overhead, and runs best on few threads; a large one benefits from bfloat16."""
InferenceFunction = Callable[[InputArrays], tuple[list[np.ndarray], np.ndarray | None]]
"""Returns a batch's outputs, and its last feature map if the model has one. All are channels-last."""


@dataclass(frozen=True)
class TrainerSettings:
    """The loss is `losses.compute_total_loss`, followed by `losses.add_feature_loss` for target features.

    `weight_decay` and `l1` apply to trainable variables of rank 2 or more, and are not in the reported loss.
    """

    loss_terms: tuple[LossTerm, ...]
    optimizer: Literal["adam", "adamw", "sgd", "muon"]
    momentum: float
    weight_decay: float
    l1: float
    step_cost: StepCost
    step_count: int
    muon_scales: Mapping[str, float] = field(default_factory=dict)
    """Step scale by name, for the kernels that use Muon instead of Adam. For a gradient g, the update is
    m = BETA1 * m + g; kernel -= learning_rate * scale * muon.orthogonalize(g + BETA1 * m).
    """
    channel_scales: Mapping[str, np.ndarray] = field(default_factory=dict)
    """A scale per output channel, by name in `KernelAdapter.get_affine_layers`.

    The optimizer and the regularizers act on that layer's weight and bias divided by the scale.
    """
    has_variable_sizes: bool = False
    """Whether blocks differ in their batch size and in the sizes of dynamic axes."""


@dataclass(frozen=True)
class StepBlock:
    """Consecutive steps. The first axis of every array is the step."""

    first_step: int
    learning_rates: np.ndarray
    inputs: InputArrays
    targets: list[TermTargets]
    """One entry per loss term."""
    target_features: np.ndarray | None
    """The teacher's last feature map, during feature distillation."""
    seed: int
    """Seeds dropout."""


class Trainer[M: FloatModel = FloatModel](Protocol):
    uses_gpu: bool

    def train_block(self, block: StepBlock) -> float:
        """Run the steps, applying the masks after each, and return their mean loss."""

    def create_inference_function(self, model: M) -> InferenceFunction:
        """`model` is the trained model or its teacher. It runs on the trainer's device and precision."""

    def set_masks(self, masks: PruningMasks) -> None:
        """Zero the weights where `masks` is False, now and after every step."""

    def get_state(self, include_optimizer: bool) -> list[np.ndarray]:
        """Return copies of the model's variables, optionally followed by the optimizer's."""

    def set_state(self, state: list[np.ndarray]) -> None:
        """Restore a result of `get_state`, with or without the optimizer variables."""


class TrainingAdapter[M: FloatModel = FloatModel](Protocol):
    def open_trainer(self, model: M, settings: TrainerSettings) -> AbstractContextManager[Trainer[M]]:
        """Train `model` in place. On exit, it is on the CPU and in inference mode."""
