"""The result of `trimkit.load(...).predict`, and the decoding of each output for its task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trimkit.core.signature import OutputSpec
from trimkit.tasks import get_task
from trimkit.tasks.classification import ClassificationTask
from trimkit.tasks.multi_label import DECISION_THRESHOLD
from trimkit.tasks.statistics import get_column_names, has_positions

type SampleArrays = np.ndarray | list[np.ndarray]
"""One entry per sample: an array, or a list if the samples differ in shape."""


@dataclass(frozen=True)
class OutputDecoder:
    spec: OutputSpec
    label_names: list[str] | None
    """From the manifest: the names of the classes, labels or regression targets."""

    @cached_property
    def classes(self) -> list[str] | None:
        if self.spec.task == "multi_label":
            return get_column_names(self.label_names, (self.spec.channels_last_shape or (1,))[-1])
        if self.spec.task != "classification":
            return None
        class_count = ClassificationTask(self.spec).class_count
        return get_column_names(self.label_names, class_count) if class_count else self.label_names

    def compute_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Return probabilities, with the classes on the last axis, or else `outputs` unchanged."""
        spec = self.spec
        if not self.classes or spec.is_discrete:
            return outputs
        scores = get_task(spec).decode_outputs(spec.to_channels_last(outputs)).astype(np.float32)
        return scores if has_positions(spec) else scores.reshape(len(scores), -1)

    def decode_labels(self, scores: SampleArrays) -> list[Any] | None:
        """Return the class name of each sample or position, or for `multi_label` a list of label names."""
        if self.spec.task not in ("classification", "multi_label"):
            return None
        if isinstance(scores, list):
            return [labels for sample in scores for labels in self.decode_labels(sample[None]) or []]
        if self.spec.task == "multi_label":
            return self._list_positive_labels(scores > DECISION_THRESHOLD)
        if not self.spec.is_discrete:
            return np.array(self.classes, object)[scores.argmax(axis=-1)].tolist()
        indices = scores.astype(int) if has_positions(self.spec) else scores.astype(int).ravel()
        names = dict(enumerate(self.classes or ()))
        return np.vectorize(lambda index: names.get(index, str(index)), [object])(indices).tolist()

    def _list_positive_labels(self, decisions: np.ndarray) -> list[Any]:
        if decisions.ndim > 1:
            return list(map(self._list_positive_labels, decisions))
        return [name for name, is_positive in zip(self.classes or (), decisions, strict=True) if is_positive]


def select_by_output(decoders: Sequence[OutputDecoder], values: Sequence[Any]) -> Any:
    """Return the value of the only output, or a dict by output name."""
    if len(decoders) == 1:
        return values[0]
    return {decoder.spec.name: value for decoder, value in zip(decoders, values, strict=True)}


@dataclass(frozen=True, repr=False)
class Prediction:
    """With several outputs, `outputs`, `scores`, `classes` and `labels` are dicts by output name."""

    names: list[str]
    """For each sample, its file name or its 0-based index."""
    decoders: Sequence[OutputDecoder]
    output_arrays: Sequence[SampleArrays]
    """In the order of `decoders`."""

    @classmethod
    def concatenate(cls, predictions: Sequence[Prediction]) -> Prediction:
        names = [name for prediction in predictions for name in prediction.names]
        batches_by_output = zip(*(prediction.output_arrays for prediction in predictions), strict=True)
        return cls(names, predictions[0].decoders, list(map(concatenate_batches, batches_by_output)))

    @cached_property
    def score_arrays(self) -> list[SampleArrays]:
        return [
            [decoder.compute_scores(sample[None])[0] for sample in outputs]
            if isinstance(outputs, list)
            else decoder.compute_scores(outputs)
            for decoder, outputs in zip(self.decoders, self.output_arrays, strict=True)
        ]

    @property
    def outputs(self) -> Any:
        """The file's outputs as real numbers, in the file's layout."""
        return select_by_output(self.decoders, self.output_arrays)

    @property
    def scores(self) -> Any:
        """The probability of each class or label, on the last axis; for other tasks, the outputs."""
        return select_by_output(self.decoders, self.score_arrays)

    @property
    def classes(self) -> Any:
        """The names of the classes or labels, or None for other tasks."""
        return select_by_output(self.decoders, [decoder.classes for decoder in self.decoders])

    @property
    def labels(self) -> Any:
        """The most probable class of each sample or position, or its labels with a probability above 0.5."""
        pairs = zip(self.decoders, self.score_arrays, strict=True)
        return select_by_output(self.decoders, [decoder.decode_labels(scores) for decoder, scores in pairs])

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Prediction({len(self)} samples, classes={self.classes!r}, scores={self.scores!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if isinstance(self.scores, Mapping):
            raise TypeError(f"the model has the outputs {list(self.scores)}; select one with `scores[NAME]`")
        return np.array(self.scores, dtype, copy=copy)


def concatenate_batches(batches: Sequence[Any]) -> SampleArrays:
    if all(isinstance(batch, np.ndarray) for batch in batches) and len({x.shape[1:] for x in batches}) == 1:
        return np.concatenate(batches)
    return [sample for batch in batches for sample in batch]
