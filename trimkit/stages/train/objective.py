"""Builds the loss terms of each output from its task, and encodes their targets and weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.training.distillation import DISTILLATION_WEIGHT
from trimkit.algorithms.training.losses import LossTerm, TermTargets, compute_teacher_targets
from trimkit.core.errors import InputError
from trimkit.core.signature import OutputSpec, Signature
from trimkit.data.dataset import Dataset, iter_group_batches
from trimkit.stages.train.batches import (
    get_inference_batch_size,
    predict_channels_last,
)
from trimkit.tasks import get_task, match_targets
from trimkit.tasks.statistics import RunningVariance, expand_weights, reshape_targets

MAX_STANDARDIZED_COLUMNS = 64
"""More unnamed columns are one quantity, such as pixels or a spectrum, and share one standard deviation."""
MIN_RELATIVE_STD = 1e-6
"""A column whose standard deviation is below this fraction of its mean is constant in float32."""
MAX_CHECKED_SIZES = 64
MAX_TARGET_BATCHES, MAX_TEACHER_BATCHES = 64, 4
"""The inference batches from which means and standard deviations are estimated."""


def is_trainable_output(spec: OutputSpec) -> bool:
    """Return whether the output has float values that correspond by position to targets or a teacher's."""
    return spec.is_batched and not (spec.is_discrete or spec.is_selection)


@dataclass
class OutputObjective:
    """How one output is trained."""

    index: int
    spec: OutputSpec
    target_key: str | None
    moments: tuple[np.ndarray, np.ndarray] | None = None
    """The mean and standard deviation of each column, for the squared error."""
    class_weights: np.ndarray | None = None
    """By class for `classification`, and by value (0 or 1) and label for `multi_label`."""

    @property
    def width(self) -> int:
        return self.spec.column_count

    def list_terms(self, has_teacher: bool) -> list[LossTerm]:
        term = LossTerm(self.index, get_task(self.spec).loss, self.spec.kind, self.width)
        if not has_teacher:
            return [term]
        teacher_term = replace(term, has_teacher=True)
        if self.target_key is not None:
            return [
                replace(term, coefficient=1 - DISTILLATION_WEIGHT),
                replace(teacher_term, coefficient=DISTILLATION_WEIGHT),
            ]
        # The cosine alone would let the vectors' norms drift.
        return [
            teacher_term,
            *([replace(teacher_term, loss="squared_error")] if term.loss == "cosine" else []),
        ]

    def set_moments(self, variance: RunningVariance, has_named_columns: bool) -> None:
        mean, variances = variance.mean, variance.squared_deviations / variance.weight
        if self.width > MAX_STANDARDIZED_COLUMNS and not has_named_columns:
            variances = np.full(self.width, variances.mean())
        std = np.sqrt(variances)
        constant_std = np.where(mean != 0, np.abs(mean), std.max() or 1)
        self.moments = mean, np.where(std > MIN_RELATIVE_STD * np.abs(mean), std, constant_std)

    def fit_class_weights(self, batches: Iterator[np.ndarray]) -> None:
        """Give each class that occurs the same total weight, and the samples a mean weight of 1."""
        if self.spec.task == "multi_label":
            rows = (batch.reshape(-1, self.width) for batch in batches)
            counts = sum(np.stack([(labels == value).sum(axis=0) for value in (0, 1)]) for labels in rows)
        else:
            counts = sum(np.bincount(batch[batch >= 0], minlength=max(self.width, 2)) for batch in batches)
        counts = np.asarray(counts)
        self.class_weights = counts.sum(axis=0) / np.maximum(np.count_nonzero(counts, axis=0) * counts, 1)
        self.class_weights[counts == 0] = 1

    def reshape_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return class indices with shape (positions,), or else values with shape (positions, width)."""
        if self.spec.task == "classification":
            return targets.astype(np.int64).ravel()
        return targets.astype(np.float32).reshape(-1, self.width)

    def compute_label_weights(self, labels: np.ndarray, step_count: int) -> np.ndarray | None:
        """Return the class weights, and 0 for ignored labels so that each step's mean excludes them."""
        if self.spec.task == "regression" or (self.class_weights is None and labels.min() >= 0):
            return None
        labels = labels.reshape(len(labels), -1)
        is_valid = (labels >= 0).reshape(step_count, -1)
        weights = (is_valid / np.maximum(is_valid.mean(axis=1, keepdims=True), 1e-12)).reshape(labels.shape)
        if self.class_weights is None:
            return weights
        class_weights = self.class_weights.reshape(len(self.class_weights), -1)
        return weights * np.take_along_axis(class_weights, np.maximum(labels, 0).astype(np.intp), 0)


class TrainingObjective:
    """The loss terms of a model's outputs, against the data's targets and an optional teacher."""

    def __init__(
        self, signature: Signature, data: Dataset, has_teacher: bool, uses_targets: bool = True
    ) -> None:
        self.signature, self.data = signature, data
        keys = match_targets(signature, data.target_specs if uses_targets else {})
        self.outputs = {
            index: OutputObjective(index, spec, key)
            for index, (spec, key) in enumerate(zip(signature.outputs, keys, strict=True))
            if is_trainable_output(spec) and (has_teacher or key is not None)
        }
        self.terms = tuple(
            term for output in self.outputs.values() for term in output.list_terms(has_teacher)
        )

    def fit_statistics(self, class_weight: str | None, teacher: FloatModel | None) -> None:
        """Fit the class weights, and the moments of the targets or else of the teacher's outputs."""
        labeled = [output for output in self.outputs.values() if output.target_key is not None]
        classifiers = [output for output in labeled if output.spec.task != "regression"]
        if class_weight and not classifiers:
            tasks = ", ".join(dict.fromkeys(spec.task for spec in self.signature.outputs))
            raise InputError(
                f"`class_weight` needs a labeled `classification` or `multi_label` output, but `task` is "
                f"{tasks}. Use `data.weight` for sample weights."
            )
        for output in classifiers if class_weight else ():
            output.fit_class_weights(self._iterate_targets(output))
        indices = {term.output_index for term in self.terms if term.loss == "squared_error"}
        unlabeled = {index: RunningVariance() for index in indices if self.outputs[index].target_key is None}
        for batch in self._iterate_teacher_outputs(teacher) if teacher and unlabeled else ():
            for index, variance in unlabeled.items():
                variance.add(batch[index].reshape(-1, self.outputs[index].width))
        for output in (self.outputs[index] for index in indices):
            if output.target_key is None:
                output.set_moments(unlabeled[output.index], has_named_columns=False)
                continue
            variance = RunningVariance()
            for targets in self._iterate_targets(output, MAX_TARGET_BATCHES):
                variance.add(targets.reshape(-1, output.width))
            output.set_moments(
                variance, has_named_columns=bool(self.data.target_specs[output.target_key].names)
            )

    def check_dynamic_shapes(self, model: FloatModel, size_groups: Sequence[np.ndarray]) -> None:
        """Check the targets of one sample per size, where the signature does not fix the output's shape."""
        if not any(output.spec.dynamic_axes for output in self.outputs.values()):
            return
        for group in size_groups[:MAX_CHECKED_SIZES]:
            batch, targets = self.data.train.load_labeled_batch(group[:1])
            self.check_target_shapes(predict_channels_last(model, self.signature.bind_inputs(batch)), targets)

    def check_target_shapes(self, outputs: Sequence[np.ndarray], targets: Mapping[str, np.ndarray]) -> None:
        """Raise InputError unless a batch of `targets` has one entry per position of `outputs`."""
        for index, output in self.outputs.items():
            if output.target_key is not None:
                shape = outputs[index].shape[: -1 if output.spec.task == "classification" else None]
                reshape_targets(output.spec, targets[output.target_key], shape)

    def encode_batch(
        self,
        terms: Sequence[LossTerm],
        targets: Mapping[str, np.ndarray],
        teacher_outputs: Mapping[int, np.ndarray],
        sample_weights: np.ndarray | None,
    ) -> list[TermTargets]:
        """Return the arrays of each of `terms` for one batch."""
        steps = self.encode_steps(terms, targets, teacher_outputs, sample_weights, step_count=1)
        return [[array[0] for array in arrays] for arrays in steps]

    def encode_steps(
        self,
        terms: Sequence[LossTerm],
        targets: Mapping[str, np.ndarray],
        teacher_outputs: Mapping[int, np.ndarray],
        sample_weights: np.ndarray | None,
        step_count: int,
    ) -> list[TermTargets]:
        """Return the arrays of each of `terms` for the samples of `step_count` steps, by step on axis 0."""
        encoded = []
        for term in terms:
            output, factors = self.outputs[term.output_index], []
            if output.target_key is not None:
                values = output.reshape_targets(targets[output.target_key])
                if (label_weights := output.compute_label_weights(values, step_count)) is not None:
                    values = np.maximum(values, 0)
                    factors.append(label_weights.reshape(step_count, -1, label_weights.shape[1]))
            if term.has_teacher:
                values = compute_teacher_targets(term, teacher_outputs[term.output_index])
            if sample_weights is not None:
                weights = expand_weights(sample_weights, len(sample_weights), len(values))
                factors.append(weights.reshape(step_count, -1, 1))
            if term.loss == "squared_error" and output.moments:
                factors.append(np.tile(output.moments[1] ** -2, (step_count, 1, 1)))
            step_values = values.reshape(step_count, -1, *values.shape[1:])
            encoded.append([step_values, np.float32(math.prod(factors))] if factors else [step_values])
        return encoded

    def _iterate_indices(self, batch_count: float) -> Iterator[np.ndarray]:
        split = self.data.train
        batch_size = get_inference_batch_size(split, self.signature)
        indices = split.sample_indices(int(min(len(split), batch_count * batch_size)), 0)
        return iter_group_batches(split.group_by_size(indices), batch_size)

    def _iterate_targets(
        self, output: OutputObjective, batch_count: float = math.inf
    ) -> Iterator[np.ndarray]:
        assert output.target_key is not None
        for indices in self._iterate_indices(batch_count):
            yield self.data.train.load_targets(indices)[output.target_key]

    def _iterate_teacher_outputs(self, teacher: FloatModel) -> Iterator[list[np.ndarray]]:
        for indices in self._iterate_indices(MAX_TEACHER_BATCHES):
            yield predict_channels_last(
                teacher, self.signature.bind_inputs(self.data.train.load_batch(indices))
            )
