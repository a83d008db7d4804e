"""Statistics that show whether a classifier's predictions correspond to the labels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimkit.algorithms.metrics.classification import MIN_PROBABILITY, compute_auc

MIN_SAMPLE_COUNT = 20
MIN_MINORITY_SAMPLE_COUNT = 5
MIN_BINARY_AUC = 0.6
MIN_MULTICLASS_AUC = 0.7
MIN_PERMUTATION_Z_SCORE = 3
MIN_RECALL_DELTA = 0.1
MIN_IMPROVED_CLASS_FRACTION = 0.8


@dataclass(frozen=True)
class LabeledPredictions:
    """Class probabilities on a stratified sample of a dataset."""

    probabilities: np.ndarray
    labels: np.ndarray
    class_frequencies: np.ndarray
    """Each class's fraction of the whole dataset."""

    @cached_property
    def class_counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=len(self.class_frequencies))

    @cached_property
    def _sample_weights(self) -> np.ndarray:
        weights = self.class_frequencies[self.labels] / self.class_counts[self.labels]
        return weights / weights.sum()

    @cached_property
    def accuracy(self) -> float:
        return float(self._sample_weights @ (self.probabilities.argmax(axis=1) == self.labels))

    @cached_property
    def mean_auc(self) -> float:
        """One-versus-rest, over the sampled classes. Saturated probabilities count as ties."""
        clipped = np.clip(self.probabilities, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        areas = [compute_auc(clipped[:, index], self.labels == index) for index in np.unique(self.labels)]
        return float(np.mean([0.5 if area is None else area for area in areas]))

    def is_no_better_than_constant(self) -> bool:
        """Return whether neither the accuracy nor the ranking beats predicting the majority class."""
        is_majority = self.labels == self.class_frequencies.argmax()
        if len(self.labels) < MIN_SAMPLE_COUNT or np.sum(~is_majority) < MIN_MINORITY_SAMPLE_COUNT:
            return False
        is_correct = self.probabilities.argmax(axis=1) == self.labels
        deltas = self._sample_weights * (is_correct.astype(float) - is_majority)
        if deltas.sum() > 2 * np.linalg.norm(deltas):  # Two standard errors of the paired difference.
            return False
        return self.mean_auc < (MIN_BINARY_AUC if len(self.class_counts) == 2 else MIN_MULTICLASS_AUC)

    def find_output_order(self, min_z_score: float = MIN_PERMUTATION_Z_SCORE) -> np.ndarray | None:
        """Return the class that each output predicts, or None if that is the class with the same index.

        Classes move only in cycles, such as a swap, so one class that is mistaken for another is no evidence.
        """
        if len(self.class_counts) == 2 and self.class_counts.min() >= MIN_SAMPLE_COUNT:
            # A model with a rare class may never predict it, but it still ranks the samples in reverse.
            standard_error = np.sqrt(np.sum(1 / self.class_counts) / 12)
            if self.mean_auc < min(1 - MIN_BINARY_AUC, 0.5 - min_z_score * standard_error):
                return np.array([1, 0])
        classes = np.flatnonzero(self.class_counts)
        counts, predictions = self.class_counts[classes], self.probabilities.argmax(axis=1)
        confusion = np.zeros((len(classes), len(self.class_counts)))
        np.add.at(confusion, (np.searchsorted(classes, self.labels), predictions), 1)
        recalls = confusion[:, classes] / counts[:, None]
        if np.array_equal(recalls.diagonal(), recalls.max(axis=1)):
            return None
        from scipy.optimize import linear_sum_assignment

        rows, outputs = linear_sum_assignment(recalls + 1e-9 * np.eye(len(classes)), maximize=True)
        before, after = recalls.diagonal(), recalls[rows, outputs]

        def is_significant(indices: list[int]) -> bool:
            deltas = (after - before)[indices]
            standard_error = np.sqrt(((after + before) / counts)[indices].sum())
            return bool(deltas.mean() >= MIN_RECALL_DELTA and deltas.sum() > min_z_score * standard_error)

        cycles = [
            cycle
            for cycle in _list_cycles(outputs)
            if np.mean(after[cycle] > before[cycle]) >= MIN_IMPROVED_CLASS_FRACTION
        ]
        moved = [index for cycle in cycles for index in cycle]
        if not (2 * len(moved) > len(classes) and is_significant(moved)):
            moved = [index for cycle in cycles if is_significant(cycle) for index in cycle]
        if not moved:
            return None
        order = np.arange(len(self.class_counts))
        order[classes[outputs[moved]]] = classes[moved]
        return order


def _list_cycles(permutation: np.ndarray) -> list[list[int]]:
    cycles, remaining = [], set(range(len(permutation)))
    while remaining:
        cycle = [remaining.pop()]
        while (index := int(permutation[cycle[-1]])) in remaining:
            remaining.remove(index)
            cycle.append(index)
        cycles.append(cycle)
    return cycles
