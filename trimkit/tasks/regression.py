"""Continuous targets. Each metric is scikit-learn's, averaged over the last axis, from running sums."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trimkit.algorithms.training.losses import LossName
from trimkit.core.errors import InputError
from trimkit.core.signature import OutputSpec, TargetSpec
from trimkit.tasks.statistics import RunningVariance, expand_weights, matches_shape, reshape_targets
from trimkit.tasks.tensor import TensorAccumulator


class _RegressionAccumulator(TensorAccumulator):
    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(spec)
        self._targets, self._absolute_errors, self._squared_errors = (
            RunningVariance(),
            np.zeros(()),
            np.zeros(()),
        )
        self._column_count = spec.column_count

    def update(
        self,
        outputs: np.ndarray,
        targets: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        reference: np.ndarray | None = None,
    ) -> None:
        super().update(outputs, reference=reference)
        if targets is None:
            return
        rows = reshape_targets(self._spec, targets, outputs.shape).reshape(-1, self._column_count)
        row_weights = expand_weights(weights, len(outputs), len(rows))
        errors = np.subtract(outputs.reshape(rows.shape), rows, dtype=np.float64)
        self._targets.add(rows, row_weights)
        self._absolute_errors = self._absolute_errors + row_weights @ np.abs(errors)
        self._squared_errors = self._squared_errors + row_weights @ np.square(errors)

    def compute(self) -> dict[str, Any]:
        if not (weight := self._targets.weight):
            return super().compute()
        deviations, errors = self._targets.squared_deviations, self._squared_errors
        with np.errstate(divide="ignore", invalid="ignore"):  # A constant column scores 1 or 0.
            r2 = np.where(deviations > 0, 1 - errors / deviations, 1 - np.sign(errors))
        return super().compute() | {
            "r2": float(r2.mean()),
            "mae": float(self._absolute_errors.mean() / weight),
            "rmse": float(np.sqrt(errors / weight).mean()),
        }


@dataclass
class RegressionTask:
    spec: OutputSpec
    loss: LossName = "squared_error"

    def get_primary_metric(self, has_targets: bool) -> str:
        return "r2" if has_targets else "explained_variance"

    def validate(self, target: TargetSpec | None) -> None:
        shape = self.spec.channels_last_shape
        if target and target.kind == "classes":
            raise InputError(
                f"`task: regression` needs numeric targets for output '{self.spec.name}', "
                "but the data has class labels"
            )
        if target and not matches_shape(self.spec, shape, target.shape):
            raise InputError(
                f"`task: regression` needs one target per output value, but output '{self.spec.name}' has "
                f"shape {list(shape)} and the targets have {list(target.shape)}"
            )

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def create_accumulator(self, target: TargetSpec | None, is_detailed: bool = True) -> TensorAccumulator:
        return _RegressionAccumulator(self.spec)
