"""The interface of a prediction task. Every array is a channels-last batch of one output."""

from typing import Any, Protocol

import numpy as np

from trimkit.algorithms.training.losses import LossName
from trimkit.core.signature import OutputSpec, TargetSpec


class MetricAccumulator(Protocol):
    """Streams batches, in memory that does not grow with the number of positions."""

    def update(
        self,
        outputs: np.ndarray,
        targets: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        reference: np.ndarray | None = None,
    ) -> None:
        """Add a batch, with its sample `weights` and the float model's outputs as `reference`."""

    def compute(self) -> dict[str, Any]:
        """Return the metrics of results.json that the given targets and references allow.

        Non-finite outputs give NaN. A metric that the targets do not define is None.
        """


class PredictionTask(Protocol):
    spec: OutputSpec
    loss: LossName
    """The loss that the trainers apply to this output, against targets or a teacher."""

    def get_primary_metric(self, has_targets: bool) -> str:
        """Return the name of the metric that `drop` and `max_drop` refer to. Higher is better."""

    def validate(self, target: TargetSpec | None) -> None:
        """Raise InputError, naming `task`, if the output or `target` does not fit this task."""

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return probabilities on the last axis for class tasks, and otherwise the values.

        The class indices of an integer classification output are returned unchanged.
        """

    def create_accumulator(self, target: TargetSpec | None, is_detailed: bool = True) -> MetricAccumulator:
        """Unless `is_detailed`, the metrics that need scikit-learn are omitted, except the primary one."""
