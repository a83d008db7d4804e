"""An output with no declared meaning, which is scored against the float model's."""

from copy import copy
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from trimkit.algorithms.metrics import fidelity
from trimkit.algorithms.metrics.classification import to_sqnr_db
from trimkit.algorithms.metrics.selection import RowMatcher, RowMatches
from trimkit.algorithms.training.losses import LossName
from trimkit.core.signature import OutputSpec, TargetSpec
from trimkit.tasks.protocol import MetricAccumulator
from trimkit.tasks.statistics import RunningMean, RunningVariance

MAX_SCALE_BATCH_COUNT = 32
"""The first reference batches of a selection give the scale of its columns."""


class TensorAccumulator:
    """Compares outputs with their reference. The other tasks extend it, so they report `sqnr_db` too."""

    def __init__(self, spec: OutputSpec) -> None:
        self._spec, self._noise, self._agreement = spec, 0.0, RunningMean()
        self._by_element, self._earlier_shapes = RunningVariance(), RunningVariance()
        """Of the latest samples, which have one shape, and of all earlier values as scalars."""

    def update(
        self,
        outputs: np.ndarray,
        targets: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        reference: np.ndarray | None = None,
    ) -> None:
        if reference is None:
            return
        expected, actual = fidelity.stack_batches([reference], [outputs])
        if expected.size and self._spec.is_discrete:
            self._agreement.add(np.mean(expected == actual), expected.size)
        if not expected.size or not (expected.dtype.kind == "f" or expected.dtype in (np.uint8, np.int8)):
            return  # Wider integers are indices, whose differences mean nothing.
        self._noise += float(fidelity.compute_squared_errors(expected, actual).sum(dtype=np.float64))
        finite = np.nan_to_num(expected, posinf=0, neginf=0)
        if reference.shape != outputs.shape:
            finite = finite[None]  # `stack_batches` has flattened the batch.
        if self._by_element.mean.shape != finite.shape[1:]:
            self._earlier_shapes.add_elements(self._by_element)
            self._by_element = RunningVariance()
        self._by_element.add(finite)

    def _compute_signal_energy(self) -> float:
        """Center on each element's mean over the samples, or else on the overall mean, or else on zero."""
        by_element, overall = self._by_element, copy(self._earlier_shapes)
        has_enough_rows = not overall.weight and by_element.weight >= fidelity.MIN_CENTERING_ROWS
        if has_enough_rows and by_element.squared_deviations.any():
            return float(by_element.squared_deviations.sum())
        overall.add_elements(by_element)
        return float(overall.squared_deviations or overall.weight * overall.mean**2)

    def compute(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {"agreement": self._agreement.value} if self._agreement.weight else {}
        if self._by_element.weight:
            signal = self._compute_signal_energy()
            metrics["sqnr_db"] = to_sqnr_db(signal, self._noise)
            if self._spec.task in ("tensor", "regression"):
                metrics["explained_variance"] = 1 - self._noise / max(signal, 1e-30)
        return metrics


class SelectionAccumulator:
    """Compares detections and other selected rows as sets. An unmatched row loses its whole variance."""

    def __init__(self, spec: OutputSpec) -> None:
        self._spec, self._totals = spec.as_channels_last(), np.zeros(3)
        self._scale_batches: list[np.ndarray] = []

    def update(
        self,
        outputs: np.ndarray,
        targets: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        reference: np.ndarray | None = None,
    ) -> None:
        if reference is None:
            return
        expected, actual = ([x] if self._spec.is_batched else list(x) for x in (reference, outputs))
        if len(self._scale_batches) < MAX_SCALE_BATCH_COUNT:
            self._scale_batches += expected
            self._matcher = RowMatcher(self._spec, self._scale_batches)
        self._totals += astuple(self._matcher.match_rows(expected, actual))

    def compute(self) -> dict[str, Any]:
        matches = RowMatches(*self._totals.tolist())
        if not matches.row_count:
            return {}
        metrics = {"agreement": 1 - matches.unmatched_fraction}
        if not self._spec.is_discrete:
            noise = (matches.squared_error + matches.unmatched_count) / matches.row_count
            metrics |= {"explained_variance": 1 - noise, "sqnr_db": to_sqnr_db(1, noise)}
        return metrics


@dataclass
class TensorTask:
    spec: OutputSpec
    loss: LossName = "squared_error"

    def get_primary_metric(self, has_targets: bool) -> str:
        return "agreement" if self.spec.is_discrete else "explained_variance"

    def validate(self, target: TargetSpec | None) -> None:
        """Any output fits, and targets are ignored."""

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def create_accumulator(self, target: TargetSpec | None, is_detailed: bool = True) -> MetricAccumulator:
        return SelectionAccumulator(self.spec) if self.spec.is_selection else TensorAccumulator(self.spec)
