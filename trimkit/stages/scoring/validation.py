"""Measures a model's primary metric on the validation split, for `max_drop`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri, stdtrit

from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.results import REFERENCE_METRICS
from trimkit.core.signature import Signature
from trimkit.data.dataset import Dataset
from trimkit.stages.scoring.custom_metric import PredictOutputs, compute_custom_metric
from trimkit.stages.scoring.inference import OutputArrays, SplitScorer
from trimkit.tasks import get_task
from trimkit.tasks.intermediate import is_intermediate_output
from trimkit.tasks.protocol import MetricAccumulator
from trimkit.tasks.statistics import has_positions

MAX_BLOCK_COUNT = 16
MIN_BLOCK_SIZE = 16
"""Of a metric that needs several samples, such as a correlation. Per-position outputs need only one."""
MAX_CACHED_VALUES = 2**25
"""Bounds the memory for the baseline's outputs. Beyond it, they are computed again."""
DEFAULT_CONFIDENCE = 0.95
CUSTOM_METRIC_MARGIN = 2
"""A custom metric has no confidence bound, so this multiple of its drop stands for one."""


@dataclass(frozen=True)
class MetricScore:
    metric: str
    output_name: str | None
    """None for the custom metric."""
    value: float
    block_values: np.ndarray
    """The metric on disjoint blocks of samples. It is empty for the custom metric."""
    is_per_sample: bool = False
    """Whether each block is one sample's weighted correctness."""
    agreement: float | None = None
    """With the baseline's classes. Measured only with `compares_classes`, like `lost_classes`."""
    lost_classes: tuple[str, ...] = ()


@dataclass(frozen=True)
class MetricDrop:
    """The loss of a primary metric against the baseline, in points. Non-finite outputs give infinity."""

    metric: str
    output_name: str | None
    points: float
    upper_bound: float
    """The one-sided confidence bound. For the custom metric, which has no blocks, it equals `points`."""

    @property
    def points_with_margin(self) -> float:
        """`upper_bound`, or its substitute for the custom metric."""
        return self.upper_bound * (CUSTOM_METRIC_MARGIN if self.output_name is None else 1)


class ValidationScorer:
    """Scores models with the same `signature` as `baseline`, given their `predict_outputs`."""

    def __init__(
        self,
        signature: Signature,
        data: Dataset | None,
        baseline: PredictOutputs,
        metric: str | None = None,
        max_sample_count: int | None = None,
        compares_classes: bool = False,
    ) -> None:
        """`metric` is the recipe's, which replaces every output's own metric and needs no `data`."""
        self._signature, self._baseline, self._metric = signature, baseline, metric
        self._cached_outputs: list[OutputArrays] = []
        self._cached_value_count, self._compares_classes = 0, compares_classes
        if metric:
            return
        if data is None or not len(data.validation):
            raise InputError("`max_drop` is measured on the validation split, which is empty")
        indices = np.sort(data.validation.sample_indices(max_sample_count or len(data.validation), 0))
        self._scorer = SplitScorer(signature, data, data.validation, indices)

    @cached_property
    def baseline_scores(self) -> list[MetricScore]:
        return self.measure_scores(self._baseline)

    def measure_drop(self, predict_outputs: PredictOutputs) -> MetricDrop:
        """Return the largest drop among the outputs, with the largest upper bound."""
        return self.compute_drop(self.measure_scores(predict_outputs))

    def compute_drop(self, scores: list[MetricScore], confidence: float = DEFAULT_CONFIDENCE) -> MetricDrop:
        """Like `measure_drop`, given `measure_scores`. `baseline_scores` gives the lowest bound."""
        drops = [
            _compare_scores(*pair, confidence) for pair in zip(self.baseline_scores, scores, strict=True)
        ]
        worst = max(drops, key=lambda drop: drop.points)
        return MetricDrop(
            worst.metric, worst.output_name, worst.points, max(drop.upper_bound for drop in drops)
        )

    def measure_scores(self, predict_outputs: PredictOutputs) -> list[MetricScore]:
        """Return the custom metric, or else the primary metric of each output."""
        if self._metric:
            value = compute_custom_metric(self._metric, self._signature, predict_outputs, "validation")
            return [MetricScore("custom", None, value, np.zeros(0))]
        scorer = self._scorer
        trackers = {
            index: _OutputTracker(scorer, index, self._compares_classes)
            for index, spec in enumerate(self._signature.outputs)
            if not is_intermediate_output(spec, self._signature)
        }
        needs_references = any(tracker.needs_reference for tracker in trackers.values())
        for indices, outputs, references in self._predict_batches(predict_outputs, needs_references):
            targets, weights = scorer.load_targets(indices), scorer.load_weights(indices)
            for index, tracker in trackers.items():
                tracker.update(outputs[index], targets[index], weights, references[index])
        return [tracker.compute_score() for tracker in trackers.values()]

    def _predict_batches(
        self, predict_outputs: PredictOutputs, needs_references: bool
    ) -> Iterator[tuple[np.ndarray, OutputArrays, OutputArrays]]:
        """Yield sample indices, the model's outputs and, if `needs_references`, the baseline's."""
        scorer = self._scorer
        for batch_index, (indices, batch) in enumerate(scorer.iter_batches()):
            progress.report_progress(batch_index, len(scorer.batch_indices), "validating")
            outputs = references = scorer.predict_batch(predict_outputs, batch)
            if needs_references and batch_index < len(self._cached_outputs):
                references = self._cached_outputs[batch_index]
            elif needs_references:
                references = (
                    outputs
                    if predict_outputs is self._baseline
                    else scorer.predict_batch(self._baseline, batch)
                )
                self._cached_value_count += sum(output.size for output in references)
                if self._cached_value_count <= MAX_CACHED_VALUES:
                    self._cached_outputs.append(references)
            yield indices, outputs, references


class _OutputTracker:
    """Accumulates one output's primary metric, overall and by block."""

    def __init__(self, scorer: SplitScorer, output_index: int, compares_classes: bool) -> None:
        spec = self._spec = scorer.signature.outputs[output_index]
        self._task, self._metric = get_task(spec), scorer.primary_metrics[output_index]
        self._is_per_sample = spec.task == "classification" and not has_positions(spec)
        min_size = 1 if has_positions(spec) or self._metric in REFERENCE_METRICS else MIN_BLOCK_SIZE
        block_count = 0 if self._is_per_sample else min(MAX_BLOCK_COUNT, scorer.sample_count // min_size)
        self._overall, *self._blocks = (
            self._task.create_accumulator(None, False) for _ in range(block_count + 1)
        )
        self._sample_count, self._correctness, self._weights = 0, list[np.ndarray](), list[np.ndarray]()
        has_comparison = compares_classes and spec.task == "classification"
        self._comparison = self._task.create_accumulator(None, False) if has_comparison else None
        self.needs_reference = has_comparison or scorer.target_keys[output_index] is None

    def update(
        self,
        outputs: np.ndarray,
        targets: np.ndarray | None,
        weights: np.ndarray | None,
        baseline_outputs: np.ndarray,
    ) -> None:
        if self._comparison:
            self._comparison.update(outputs, targets, reference=baseline_outputs)
        reference = baseline_outputs if targets is None else None
        arrays = (outputs, targets, weights, reference)
        self._overall.update(outputs, targets, weights, reference)
        if self._is_per_sample:
            labels = (
                self._predict_classes(reference) if reference is not None else np.asarray(targets).ravel()
            )
            sample_weights = (labels >= 0) * (1 if weights is None or targets is None else weights)
            self._correctness.append(sample_weights * (self._predict_classes(outputs) == labels))
            self._weights.append(sample_weights)
        # Interleaving balances the blocks if the split is sorted.
        for offset in range(min(len(self._blocks), len(outputs))):
            rows = slice(offset, None, len(self._blocks))
            block = self._blocks[(self._sample_count + offset) % len(self._blocks)]
            block.update(outputs[rows], *(None if array is None else array[rows] for array in arrays[1:]))
        self._sample_count += len(outputs)

    def _predict_classes(self, outputs: np.ndarray) -> np.ndarray:
        return (
            outputs if self._spec.is_discrete else self._task.decode_outputs(outputs).argmax(axis=-1)
        ).ravel()

    def _compute_value(self, accumulator: MetricAccumulator) -> float:
        value = accumulator.compute().get(self._metric)
        # An output that is empty in both models has not changed.
        return (1 if self._metric in REFERENCE_METRICS else math.nan) if value is None else value

    def compute_score(self) -> MetricScore:
        if self._is_per_sample:
            block_values = np.concatenate(self._correctness) / np.concatenate(self._weights).mean()
        else:
            block_values = np.array([self._compute_value(block) for block in self._blocks])
        value = self._compute_value(self._overall)
        comparison = self._comparison.compute() if self._comparison else {}
        agreement, lost_classes = comparison.get("agreement"), tuple(comparison.get("lost_classes") or ())
        return MetricScore(
            self._metric, self._spec.name, value, block_values, self._is_per_sample, agreement, lost_classes
        )


def _compare_scores(baseline: MetricScore, score: MetricScore, confidence: float) -> MetricDrop:
    if not math.isfinite(baseline.value):
        raise InputError(
            f"`max_drop` needs the baseline's {score.metric} on the validation split, which is undefined"
        )
    drop, losses = baseline.value - score.value, baseline.block_values - score.block_values
    losses = losses[np.isfinite(losses)]
    if not math.isfinite(drop):
        drop = bound = math.inf
    elif score.is_per_sample:  # A pseudocount of one loss keeps the bound above zero if nothing changed.
        std = math.sqrt(np.square(losses - losses.mean()).sum() + 1)
        bound = min((losses.sum() + 1 + ndtri(confidence) * std) / len(losses), 1)
    elif len(losses) > 1:
        bound = drop + stdtrit(len(losses) - 1, confidence) * losses.std(ddof=1) / math.sqrt(len(losses))
    else:
        bound = drop if score.output_name is None else math.inf
    return MetricDrop(score.metric, score.output_name, 100 * drop, 100 * float(bound))
