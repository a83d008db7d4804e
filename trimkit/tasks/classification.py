"""One class per sample, token or pixel, from scores on the last axis or from integer class indices."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from trimkit.algorithms.metrics import classification
from trimkit.algorithms.training.losses import LossName
from trimkit.core.errors import InputError
from trimkit.core.signature import OutputSpec, TargetSpec
from trimkit.core.tokenizer_spec import list_placeholder_labels
from trimkit.tasks import statistics
from trimkit.tasks.tensor import TensorAccumulator

MIN_LOST_SAMPLE_COUNT = 3
_INDEX_BITS = 32


class _SparseCounts:
    """Weighted counts of (label, prediction) pairs. A dense matrix is too large for a vocabulary."""

    def __init__(self) -> None:
        self._keys, self.weights = np.zeros(0, np.int64), np.zeros(0)

    def add(self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> None:
        keys = (labels.astype(np.int64) << _INDEX_BITS) + predictions.astype(np.int64) % 2**_INDEX_BITS
        keys = np.concatenate([self._keys, keys])
        self._keys = np.sort(np.unique_values(keys))
        self.weights = np.bincount(np.searchsorted(self._keys, keys), np.concatenate([self.weights, weights]))

    def get_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(self._keys, 2**_INDEX_BITS)

    def count_correct(self, class_count: int) -> np.ndarray:
        labels, predictions = self.get_pairs()
        return np.bincount(labels, self.weights * (labels == predictions), class_count)[:class_count]


class _ClassificationAccumulator(TensorAccumulator):
    def __init__(self, task: ClassificationTask, target: TargetSpec | None, is_detailed: bool) -> None:
        super().__init__(task.spec)
        self._task, self._is_detailed = task, is_detailed
        self._names = target.names if target else None
        self._class_count = task.class_count or len(self._names or ())
        self._confusion, self._kl, self._is_finite = _SparseCounts(), statistics.RunningMean(), True
        self._reference_counts, self._own_counts = _SparseCounts(), _SparseCounts()
        self._sample = statistics.RowSample(is_bounded=statistics.has_positions(task.spec))

    def update(
        self,
        outputs: np.ndarray,
        targets: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        reference: np.ndarray | None = None,
    ) -> None:
        super().update(outputs, reference=reference)
        scores, predictions = self._predict_rows(outputs)
        self._is_finite &= scores is None or bool(np.isfinite(scores).all())
        labels = None
        if targets is not None:
            shape = outputs.shape if scores is None else outputs.shape[: max(outputs.ndim - 1, 1)]
            labels = statistics.reshape_targets(self._spec, targets, shape).ravel()
            row_weights = statistics.expand_weights(weights, len(outputs), len(labels))
            is_counted = (labels >= 0) & (row_weights > 0)
            self._confusion.add(labels[is_counted], predictions[is_counted], row_weights[is_counted])
            if self._is_detailed and scores is not None:
                self._sample.add(
                    scores[is_counted].astype(np.float32), labels[is_counted], row_weights[is_counted]
                )
        if reference is None or not len(predictions):
            return
        if reference.shape != outputs.shape:  # The number of predictions depends on the data.
            self._agreement.add(0, len(predictions))
            return
        expected_scores, expected = self._predict_rows(reference)
        if scores is not None and expected_scores is not None:
            self._agreement.add(np.mean(expected == predictions), len(expected))
            self._kl.add(max(classification.compute_kl_divergence(expected_scores, scores), 0), len(expected))
        labels = expected if labels is None else labels
        for counts, values in ((self._reference_counts, expected), (self._own_counts, predictions)):
            correct = values[(values == labels) & (labels >= 0)]
            counts.add(correct, correct, np.ones(len(correct)))

    def _predict_rows(self, outputs: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Return the probabilities, if the output has scores, and the class of each position."""
        if self._spec.is_discrete:
            return None, outputs.ravel().astype(np.int64)
        scores = self._task.decode_outputs(outputs)
        scores = scores.reshape(-1, scores.shape[-1])
        return scores, scores.argmax(axis=1)

    def compute(self) -> dict[str, Any]:
        metrics, names = super().compute(), statistics.get_column_names(self._names, self._class_count)
        if self._kl.weight:
            metrics["kl"] = self._kl.value
        if self._agreement.weight and names:
            metrics["lost_classes"] = [names[index] for index in self._find_lost_classes()]
        if len(weights := self._confusion.weights):
            labels, predictions = self._confusion.get_pairs()
            metrics["accuracy"] = float(weights @ (labels == predictions) / weights.sum())
            if self._is_detailed and self._is_finite:
                metrics |= self._compute_confusion_metrics(names) | self._compute_ranking_metrics(names)
        return metrics if self._is_finite else statistics.invalidate_metrics(metrics)

    def _compute_confusion_metrics(self, names: list[str]) -> dict[str, Any]:
        from sklearn.metrics import f1_score, jaccard_score, recall_score

        labels, predictions = self._confusion.get_pairs()
        options = {"y_true": labels, "y_pred": predictions, "sample_weight": self._confusion.weights}
        classes = np.unique(labels)
        recalls = recall_score(**options, labels=classes, average=None)

        def map_class_names(indices: np.ndarray, values: np.ndarray) -> dict[str, float | None]:
            value_by_index = dict(zip(indices.tolist(), values.tolist(), strict=True))
            return {name: value_by_index.get(index) for index, name in enumerate(names)}

        totals = np.bincount(labels, self._confusion.weights)
        metrics = {
            "balanced_accuracy": float(recalls.mean()),
            "f1": float(f1_score(**options, average="macro")),
            "recall_by_class": map_class_names(classes, recalls),
            "frequency_by_class": map_class_names(classes, totals[classes] / totals.sum()),
        }
        if statistics.has_positions(self._spec):
            ious = jaccard_score(**options, average=None)
            metrics["mean_iou"] = float(ious.mean())
            metrics["iou_by_class"] = map_class_names(np.union1d(labels, predictions), ious)
        return metrics

    def _compute_ranking_metrics(self, names: list[str]) -> dict[str, Any]:
        if self._spec.is_discrete:
            return {}
        scores, labels, weights = self._sample.get_arrays()
        metrics = {
            "top5": classification.compute_top_k_accuracy(scores, labels, 5, weights)
            if len(names) > 5
            else 1.0
        }
        for metric in ("auc", "average_precision"):
            metrics |= statistics.compute_ranking_metric(metric, scores, labels.__eq__, weights, names)
        return metrics

    def _find_lost_classes(self) -> list[int]:
        """Return the classes whose recall is below half of the reference's.

        Without labels, the reference's predictions are the labels. A class must lose at least
        log2(class_count) samples, so that among many small classes none is reported by chance.
        """
        expected, actual = (
            counts.count_correct(self._class_count) for counts in (self._reference_counts, self._own_counts)
        )
        min_lost_count = max(MIN_LOST_SAMPLE_COUNT, math.log2(self._class_count))
        return np.flatnonzero((expected - actual >= min_lost_count) & (2 * actual < expected)).tolist()


@dataclass
class ClassificationTask:
    spec: OutputSpec
    loss: LossName = "cross_entropy"

    @property
    def class_count(self) -> int | None:
        """None for an output of class indices. A single score is that of the second of two classes."""
        return None if self.spec.is_discrete else max((*self.spec.channels_last_shape[-1:], 2))

    def get_primary_metric(self, has_targets: bool) -> str:
        return "accuracy" if has_targets else "agreement"

    def validate(self, target: TargetSpec | None) -> None:
        """Indices and label names may omit classes of the model; `require_all_classes` is stricter."""
        if not target:
            return
        name, shape = self.spec.name, self.spec.channels_last_shape
        if target.kind != "classes":
            raise InputError(
                f"`task: classification` needs class labels for output '{name}', but the data has values of "
                f"shape {list(target.shape)}. Set `task` to `multi_label` or `regression`, "
                "or list the classes as `data.classes`."
            )
        if not statistics.matches_shape(
            self.spec, shape if self.spec.is_discrete else shape[:-1], target.shape
        ):
            raise InputError(
                f"`task: classification` needs one label per prediction, but output '{name}' has shape "
                f"{list(shape)} (classes last) and each sample's labels have shape {list(target.shape)}"
            )
        count, names = self.class_count, target.names or ()
        has_indices = count and all(label.isdecimal() and int(label) < count for label in names)
        if not (has_indices or self.find_output_labels(target)):
            self.require_class_count(len(names))

    def find_output_labels(self, target: TargetSpec) -> list[str] | None:
        """Return the model's own label names, if each per-sample class of `target` is exactly one of them."""
        if target.shape or not (target.names and self.class_count):
            return None
        name_counts = Counter(map(str.casefold, self.spec.label_names or ()))
        if all(name_counts[name.casefold()] == 1 for name in target.names):
            return list(self.spec.label_names or ())
        placeholders = list_placeholder_labels(self.class_count)
        return placeholders if set(target.names) <= set(placeholders) else None

    def require_class_count(self, class_count: int) -> None:
        if self.class_count not in (None, class_count):
            raise InputError(
                f"wrong class count: the model outputs shape {list(self.spec.shape)} as '{self.spec.name}', "
                f"but the data has {class_count} classes. If the data lacks some of the model's classes, "
                "list them all, in the model's order, as `data.classes`. If the model is not a classifier, "
                "set `task` to `regression`, `embedding` or `tensor`."
            )

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        if self.spec.is_discrete:
            return outputs
        outputs = outputs[:, None] if outputs.ndim == 1 else outputs
        if not outputs.size:
            return outputs
        probabilities = classification.to_probabilities(
            outputs.reshape(-1, outputs.shape[-1]), self.spec.kind
        )
        return probabilities.reshape(*outputs.shape[:-1], -1)

    def create_accumulator(self, target: TargetSpec | None, is_detailed: bool = True) -> TensorAccumulator:
        return _ClassificationAccumulator(self, target, is_detailed)
