"""The validation loss and metrics after an epoch, accumulated one batch at a time."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from trimkit.adapters.protocols.training import InferenceFunction
from trimkit.algorithms.metrics.logits import expand_binary_scores
from trimkit.algorithms.training.losses import NUMPY_OPERATIONS, compute_term_loss
from trimkit.stages.train.batches import iterate_batches, normalize_weights
from trimkit.stages.train.distillation import DistillationTeacher
from trimkit.stages.train.objective import OutputObjective, TrainingObjective
from trimkit.tasks import get_task
from trimkit.tasks.statistics import RunningMean, expand_weights


@dataclass(frozen=True)
class ValidationResult:
    loss: float
    metrics: dict[str, float]
    """Each primary metric by name. Of outputs with the same metric, the worst."""


def validate_model(
    infer: InferenceFunction, objective: TrainingObjective, teacher: DistillationTeacher | None
) -> ValidationResult | None:
    """Compare each output with its targets, or else with the teacher. Return None without samples."""
    split = objective.data.validation
    if not len(split):
        return None
    outputs = objective.outputs
    terms = [x for x in objective.terms if x.has_teacher == (outputs[x.output_index].target_key is None)]
    losses, sample_weights = [RunningMean() for _ in terms], normalize_weights(split)
    metrics = [_PrimaryMetric(output) for output in outputs.values()]
    has_teacher_terms = any(term.has_teacher for term in terms)
    for indices, batch in iterate_batches(split, objective.signature):
        actual, targets = infer(batch)[0], split.load_targets(indices)
        expected = teacher.predict_validation_batch(indices, batch) if teacher and has_teacher_terms else {}
        weights = None if sample_weights is None else sample_weights[indices]
        objective.check_target_shapes(actual, targets)
        encoded = objective.encode_batch(terms, targets, expected, weights)
        for term, arrays, loss in zip(terms, encoded, losses, strict=True):
            values, key = actual[term.output_index], outputs[term.output_index].target_key
            count = (
                int(np.count_nonzero(targets[key] >= 0))
                if key is not None and term.uses_logits
                else values.size
            )
            with np.errstate(all="ignore"):  # The caller reports a non-finite loss.
                loss.add(compute_term_loss(term, values, arrays, NUMPY_OPERATIONS), count)
        for metric, (index, output) in zip(metrics, outputs.items(), strict=True):
            if output.target_key is None:
                metric.update(actual[index], None, weights, expected[index])
            else:
                metric.update(actual[index], targets[output.target_key], weights, None)
    values_by_name = defaultdict(list)
    for metric in metrics:
        if (value := metric.compute()) is not None and math.isfinite(value):
            values_by_name[metric.name].append(value)
    total_loss = sum(loss.value or 0.0 for loss in losses)
    return ValidationResult(total_loss, {name: min(values) for name, values in values_by_name.items()})


class _PrimaryMetric:
    """Accuracy is computed from the scores directly: decoding them would slow down a small model's epochs."""

    def __init__(self, output: OutputObjective) -> None:
        task, self._output = get_task(output.spec), output
        self.name = task.get_primary_metric(output.target_key is not None)
        self._accuracy, self._accumulator = RunningMean(), task.create_accumulator(None, is_detailed=False)

    def update(
        self,
        outputs: np.ndarray,
        targets: np.ndarray | None,
        weights: np.ndarray | None,
        reference: np.ndarray | None,
    ) -> None:
        if self.name != "accuracy" or targets is None:
            self._accumulator.update(outputs, targets, weights, reference)
            return
        scores = expand_binary_scores(outputs.reshape(-1, self._output.width), self._output.spec.kind, np)
        labels = targets.ravel()
        row_weights = expand_weights(weights, len(outputs), len(labels)) * (labels >= 0)
        if total := row_weights.sum():
            self._accuracy.add(row_weights[scores.argmax(axis=1) == labels].sum() / total, total)

    def compute(self) -> float | None:
        return self._accuracy.value if self._accuracy.weight else self._accumulator.compute().get(self.name)
