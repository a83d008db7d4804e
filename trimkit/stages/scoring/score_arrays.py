"""Records the content of scores.npz, which `Artifact.scores` in core/results.py describes."""

import math

import numpy as np

from trimkit.core.results import get_score_key
from trimkit.core.signature import OutputSpec
from trimkit.stages.scoring.inference import OutputArrays, SplitScorer
from trimkit.tasks import get_task
from trimkit.tasks.statistics import RowSample, has_positions

type ScoreArrays = dict[str, np.ndarray]

MAX_SMALL_OUTPUT_SIZE = 1024
"""Outputs of up to this many values per sample, and per-sample class scores, are stored for every sample."""
MAX_STORED_VALUES = 2**21
"""Shared by the other outputs. Each is stored for at least one sample."""
_CLASS_TASKS = ("classification", "multi_label")


def get_complete_outputs(arrays: ScoreArrays, output_count: int) -> OutputArrays | None:
    """Return each output of every sample, or None if any was stored only in part."""
    outputs = [arrays[get_score_key("outputs", index)] for index in range(output_count)]
    return outputs if all(len(output) == len(arrays["rows"]) for output in outputs) else None


def _is_small(spec: OutputSpec) -> bool:
    is_class_vector = spec.task in _CLASS_TASKS and not has_positions(spec)
    return is_class_vector or (math.prod(spec.shape) <= MAX_SMALL_OUTPUT_SIZE and not spec.dynamic_axes)


class ScoreRecorder:
    def __init__(self, scorer: SplitScorer) -> None:
        self._scorer, specs = scorer, scorer.signature.outputs
        max_value_count = MAX_STORED_VALUES / max(sum(not _is_small(spec) for spec in specs), 1)
        self._recorders = [
            _OutputRecorder(spec, math.inf if _is_small(spec) else max_value_count) for spec in specs
        ]

    @property
    def is_recording(self) -> bool:
        return not all(recorder.is_full for recorder in self._recorders)

    def add_batch(self, outputs: OutputArrays, targets: list[np.ndarray | None]) -> None:
        for recorder, output, target in zip(self._recorders, outputs, targets, strict=True):
            recorder.add_batch(output, target)

    def get_arrays(self) -> ScoreArrays:
        indices = np.concatenate(self._scorer.batch_indices)
        arrays = {"rows": self._scorer.split.source_indices[indices]}
        if (weights := self._scorer.load_weights(indices)) is not None:
            arrays["weights"] = weights
        for index, recorder in enumerate(self._recorders):
            arrays |= {get_score_key(name, index): array for name, array in recorder.get_arrays().items()}
        return arrays


class _OutputRecorder:
    def __init__(self, spec: OutputSpec, max_value_count: float) -> None:
        self._spec, self._remaining_count, self.is_full = spec, max_value_count, False
        self._outputs, self._targets = list[np.ndarray](), list[np.ndarray]()
        self._rows, self._row_names = RowSample(is_bounded=has_positions(spec)), list[str]()

    def add_batch(self, outputs: np.ndarray, targets: np.ndarray | None) -> None:
        if self._spec.task in _CLASS_TASKS and outputs.size:
            self._add_class_rows(outputs, targets)
        self.is_full |= bool(self._outputs) and outputs.shape[1:] != self._outputs[0].shape[1:]
        if self.is_full:
            return
        count = int(
            min(len(outputs), max(self._remaining_count / max(outputs[0].size, 1), not self._outputs))
        )
        self._remaining_count -= outputs[:count].size
        self.is_full = count < len(outputs)
        # A slice would keep the whole batch in memory, and NumPy pickles the runtime's string objects.
        self._outputs.append(outputs[:count].astype(str if outputs.dtype == object else outputs.dtype))
        if targets is not None and self._spec.task not in _CLASS_TASKS:
            shape = outputs.shape if self._spec.task == "regression" else (len(outputs),)
            self._targets.append(targets.reshape(shape)[:count].copy())

    def _add_class_rows(self, outputs: np.ndarray, targets: np.ndarray | None) -> None:
        rows: ScoreArrays = {}
        is_kept: slice | np.ndarray = slice(None)
        if not self._spec.is_discrete:
            scores = get_task(self._spec).decode_outputs(outputs)
            rows["probabilities"] = scores.reshape(-1, scores.shape[-1]).astype(np.float32)
        if targets is not None:
            is_multi_label = self._spec.task == "multi_label"
            labels = (
                targets.reshape(-1, outputs.shape[-1]).astype(np.int8) if is_multi_label else targets.ravel()
            )
            rows["labels"], is_kept = labels, (labels >= 0).reshape(len(labels), -1).all(axis=1)
        if rows:
            self._row_names = list(rows)
            self._rows.add(*(array[is_kept] for array in rows.values()))

    def get_arrays(self) -> ScoreArrays:
        arrays = dict(zip(self._row_names, self._rows.get_arrays(), strict=True))
        parts = {"outputs": self._outputs, "targets": self._targets}
        return arrays | {name: np.concatenate(batches) for name, batches in parts.items() if batches}
