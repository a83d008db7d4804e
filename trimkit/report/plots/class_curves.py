"""One-versus-rest ROC and precision-recall curves, subsampled to the resolution of a plot."""

from typing import NamedTuple

import numpy as np

from trimkit.algorithms.metrics.classification import compute_roc_points
from trimkit.core.results import Artifact
from trimkit.report.report_data import OutputView

SIGNAL_EFFICIENCIES = (0.3, 0.5, 0.8)
"""The true positive rates at which the report lists the background rejection, 1 / FPR."""
MAX_CLASS_COUNT = 10
POINTS_PER_AXIS = 60


class RocCurve(NamedTuple):
    """True and false positive rates, in ascending order."""

    tpr: np.ndarray
    fpr: np.ndarray
    negative_count: int
    prevalence: float
    """The weighted fraction of positive samples."""

    def interpolate_fpr(self, tpr: float) -> float:
        """Return the lowest false positive rate at `tpr`, interpolating across tied scores."""
        index = int(np.searchsorted(self.tpr, tpr))
        segment = slice(index - 1, index + 1)
        return float(np.interp(tpr, self.tpr[segment], self.fpr[segment]))

    def compute_precision(self) -> np.ndarray:
        """Return the precision at each recall in `tpr`. With no positive prediction, it is the next one."""
        true_positives = self.prevalence * self.tpr
        predicted = true_positives + (1 - self.prevalence) * self.fpr
        first_index = int(np.count_nonzero(predicted == 0))
        return np.pad(true_positives[first_index:] / predicted[first_index:], (first_index, 0), "edge")


type CurveOverlay = list[tuple[Artifact, RocCurve]]


def compute_roc_curve(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None = None
) -> RocCurve:
    """Return points of the exact curve that approximate it on a linear and on a logarithmic FPR axis."""
    fpr, tpr = compute_roc_points(scores, is_positive, drop_intermediate=False, weights=weights)
    negative_count = int(np.sum(~is_positive))
    tpr_targets = [*np.linspace(0, 1, POINTS_PER_AXIS).clip(1 / is_positive.sum()), *SIGNAL_EFFICIENCIES]
    fpr_targets = np.geomspace(1 / negative_count, 1, POINTS_PER_AXIS)
    segment_ends = np.union1d(np.searchsorted(tpr, tpr_targets), np.searchsorted(fpr, fpr_targets))
    indices = np.union1d(segment_ends - 1, segment_ends)
    return RocCurve(
        tpr[indices], fpr[indices], negative_count, float(np.average(is_positive, weights=weights))
    )


def compute_class_curves(output: OutputView, metric: str = "auc") -> dict[int, CurveOverlay]:
    """Return the plotted artifacts' curves for the `MAX_CLASS_COUNT` classes with the lowest `metric`."""
    curves: dict[int, CurveOverlay] = {}
    for artifact in output.report.plotted:
        if scores := output.read_class_scores(artifact):
            probabilities, labels, weights = scores
            curves = curves or {index: [] for index in _select_lowest_classes(output, labels, metric)}
            for index, overlay in curves.items():
                is_positive = labels[:, index] > 0 if labels.ndim > 1 else labels == index
                overlay.append((artifact, compute_roc_curve(probabilities[:, index], is_positive, weights)))
    return curves


def _select_lowest_classes(output: OutputView, labels: np.ndarray, metric: str) -> list[int]:
    def compute_mean_value(index: int) -> float:
        values = [output.get_class_metric(artifact, metric, index) for artifact in output.report.plotted]
        return sum(1.0 if value is None else value for value in values) / len(values)

    positive_counts = np.count_nonzero(labels, axis=0) if labels.ndim > 1 else np.bincount(labels)
    present = np.flatnonzero((positive_counts > 0) & (positive_counts < len(labels))).tolist()
    return sorted(sorted(present, key=compute_mean_value)[:MAX_CLASS_COUNT])
