"""Independent binary labels on the last axis."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trimkit.algorithms.training.losses import LossName
from trimkit.core.errors import InputError
from trimkit.core.signature import OutputSpec, TargetSpec
from trimkit.tasks import statistics
from trimkit.tasks.tensor import TensorAccumulator

DECISION_THRESHOLD = 0.5


class _MultiLabelAccumulator(TensorAccumulator):
    def __init__(self, task: MultiLabelTask, target: TargetSpec | None, is_detailed: bool) -> None:
        super().__init__(task.spec)
        self._task, self._is_detailed = task, is_detailed
        self._names = target.names if target else None
        self._label_totals = np.zeros(())
        self._sample = statistics.RowSample(is_bounded=statistics.has_positions(task.spec))
        self._true_positives, self._positive_totals, self._is_finite = np.zeros(()), np.zeros(()), True

    def update(
        self,
        outputs: np.ndarray,
        targets: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        reference: np.ndarray | None = None,
    ) -> None:
        super().update(outputs, reference=reference)
        scores = self._decode_rows(outputs)
        self._is_finite &= bool(np.isfinite(scores).all())
        decisions = scores > DECISION_THRESHOLD
        if reference is not None:
            is_equal = decisions == (self._decode_rows(reference) > DECISION_THRESHOLD)
            self._agreement.add(is_equal.all(axis=1).mean(), len(scores))
        if targets is None:
            return
        labels = statistics.reshape_targets(self._spec, targets, outputs.shape).reshape(scores.shape)
        if not np.isin(labels, (-1, 0, 1)).all():
            raise InputError(f"`task: multi_label` needs labels of 0 or 1 for output '{self._spec.name}'")
        row_weights = statistics.expand_weights(weights, len(outputs), len(scores)) * (labels >= 0).all(
            axis=1
        )
        is_positive, is_counted = labels > 0, row_weights > 0
        self._true_positives = self._true_positives + row_weights @ (decisions & is_positive)
        self._positive_totals = self._positive_totals + row_weights @ decisions + row_weights @ is_positive
        self._label_totals = self._label_totals + row_weights @ is_positive
        self._sample.add(scores[is_counted], is_positive[is_counted], row_weights[is_counted])

    def _decode_rows(self, outputs: np.ndarray) -> np.ndarray:
        return self._task.decode_outputs(outputs).reshape(-1, outputs.shape[-1] if outputs.ndim > 1 else 1)

    def compute(self) -> dict[str, Any]:
        metrics = super().compute()
        if self._positive_totals.any():
            scores, is_positive, weights = self._sample.get_arrays()
            names = statistics.get_column_names(self._names, scores.shape[1])
            has_positives = self._label_totals > 0
            f1_scores = 2 * self._true_positives[has_positives] / self._positive_totals[has_positives]
            metrics["f1"] = float(f1_scores.mean()) if f1_scores.size else None
            for metric in ("average_precision", "auc") if self._is_detailed else ("average_precision",):
                metrics |= statistics.compute_ranking_metric(
                    metric, scores, is_positive.T.__getitem__, weights, names
                )
        return metrics if self._is_finite else statistics.invalidate_metrics(metrics)


@dataclass
class MultiLabelTask:
    spec: OutputSpec
    loss: LossName = "binary_cross_entropy"

    def get_primary_metric(self, has_targets: bool) -> str:
        return "average_precision" if has_targets else "agreement"

    def validate(self, target: TargetSpec | None) -> None:
        name, shape = self.spec.name, self.spec.channels_last_shape
        if self.spec.is_discrete:
            raise InputError(
                f"`task: multi_label` needs float scores, but output '{name}' is {self.spec.dtype}"
            )
        if target and target.kind == "classes" and len(target.names or ()) > 2:
            raise InputError(
                f"`task: multi_label` needs a 0/1 column per label for output '{name}', "
                "but the data has one class per sample"
            )
        if target and not statistics.matches_shape(self.spec, shape, target.shape):
            raise InputError(
                f"`task: multi_label` needs one 0/1 label per score, but output '{name}' has shape "
                f"{list(shape)} and the labels have {list(target.shape)}"
            )

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        if self.spec.kind == "probabilities":
            return outputs
        from scipy.special import expit

        return expit(outputs.astype(np.float64))

    def create_accumulator(self, target: TargetSpec | None, is_detailed: bool = True) -> TensorAccumulator:
        return _MultiLabelAccumulator(self, target, is_detailed)
