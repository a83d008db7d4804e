"""Selects the calibration samples and the accuracy check's held-out samples, never from the test split."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trimkit.algorithms.quantization.graph import ModelGraph
from trimkit.core.signature import InputArrays, Signature
from trimkit.data.dataset import Dataset, Split
from trimkit.data.preprocessing.steps import is_token_dtype
from trimkit.stages.samples import LazySamples

MIN_HELD_OUT_COUNT = 200
"""With fewer unused samples, the accuracy check also reads calibration samples."""
MIN_CALIBRATION_CLASS_COUNT, MIN_HELD_OUT_CLASS_COUNT = 8, 32
"""Samples per class that are added if a random draw would miss a rare class."""
MASK_INPUT_NAME = "attention_mask"
TOKEN_INPUT_NAMES = (MASK_INPUT_NAME, "input_ids", "token_type_ids", "position_ids")
LENGTH_SAMPLE_COUNT = 256
"""The samples from which the mean sequence length is estimated."""
REFERENCE_MACS_PER_TOKEN = 43e6
"""Six transformer blocks of width 768."""


class TokenBudget(NamedTuple):
    token_count: int
    """At `REFERENCE_MACS_PER_TOKEN`. A smaller model gets proportionally more, and a larger one as many."""
    min_sample_count: int
    """Layers after pooling see one row per sample, however long it is."""


CALIBRATION_BUDGET, HELD_OUT_BUDGET = TokenBudget(4500, 32), TokenBudget(10_000, 64)


def select_calibration_samples(
    data: Dataset, signature: Signature, count: int | None, seed: int, graph: ModelGraph | None = None
) -> LazySamples:
    """With `graph`, the default for `count` is also bounded by the work on token sequences."""
    if not count:
        nbytes = data.train.nbytes_per_sample
        count = 256 if nbytes > 50_000 else 512 if nbytes > 2000 else 2048
        count = limit_sample_count(count, CALIBRATION_BUDGET, data, signature, graph)
    selected, _ = _split_training_samples(data, count, seed)
    return _bind_samples(signature, [(data.train, selected)])


def limit_sample_count(
    count: int, budget: TokenBudget, data: Dataset, signature: Signature, graph: ModelGraph | None
) -> int:
    """Return `count`, or the smaller number of token sequences of mean length that `budget` allows."""
    is_sequence = [len(spec.shape) == 1 and is_token_dtype(np.dtype(spec.dtype)) for spec in signature.inputs]
    if not (graph and all(is_sequence) and len(data.train)) or data.preprocessing.table:
        return count
    reader = _SampleReader(signature, data.train, data.train.sample_indices(LENGTH_SAMPLE_COUNT, 0))
    macs_per_token = sum(layer.weight.size for layer in graph.layers.values())
    token_count = budget.token_count * max(REFERENCE_MACS_PER_TOKEN / max(macs_per_token, 1), 1)
    return min(count, max(round(token_count / reader.sizes[:, 0].mean()), budget.min_sample_count))


class _SampleReader:
    """Reads the samples at `rows` of a split: of a pair only the first member, and without padding."""

    def __init__(self, signature: Signature, split: Split, rows: np.ndarray) -> None:
        self._signature, self._split, self._rows = signature, split, rows
        names: dict[str, Any] = {name: name for name in split.inputs}
        members: Sequence[dict[str, Any]] = signature.split_pairs(names) or [names]
        self._names = members[0]
        """The name in `split` of each input that is read."""
        self.sizes = np.hstack([split.input_shapes[name][rows] for name in self._names.values()])
        """One row per sample, which is equal for the samples that can share a batch."""
        self._spans = self._find_token_spans()
        if self._spans is not None:
            self.sizes = np.hstack([np.diff(self._spans), self.sizes])

    def _find_token_spans(self) -> np.ndarray | None:
        """Return each sample's start and stop index, if an attention mask on a dynamic axis gives them."""
        inputs = self._signature.inputs
        index = next((index for index, spec in enumerate(inputs) if spec.name == MASK_INPUT_NAME), None)
        if index is None or len(inputs[index].shape) != 1 or not inputs[index].dynamic_axes:
            return None
        spans = []
        for sample_index in range(len(self._rows)):
            mask = self._read_padded(np.array([sample_index]))[index][0]
            positions = np.flatnonzero(mask)
            is_binary = len(positions) and (mask[positions] == 1).all()  # An additive mask is 0 at tokens.
            spans.append((positions[0], positions[-1] + 1) if is_binary else (0, len(mask)))
        return np.array(spans)

    def _read_padded(self, indices: np.ndarray) -> InputArrays:
        batch = {key: self._split.load_input(name, self._rows[indices]) for key, name in self._names.items()}
        return self._signature.bind_inputs(batch)

    def read_samples(self, indices: np.ndarray) -> InputArrays:
        batch = self._read_padded(indices)
        if self._spans is None:
            return batch
        inputs = self._signature.inputs
        # An exporter may give the token axis another name in each input.
        axis_names = {spec.dynamic_axes.get(0) for spec in inputs if spec.name in TOKEN_INPUT_NAMES}
        for index, spec in enumerate(inputs):
            for axis in (axis for axis, name in spec.dynamic_axes.items() if name in axis_names):
                samples = zip(batch[index], self._spans[indices], strict=True)
                batch[index] = np.stack([sample.take(range(*span), axis) for sample, span in samples])
        return batch


def _bind_samples(signature: Signature, parts: Sequence[tuple[Split, np.ndarray]]) -> LazySamples:
    """Concatenate the samples at the given indices of several splits."""
    readers = [_SampleReader(signature, split, rows) for split, rows in parts if len(rows)]
    counts = [len(reader.sizes) for reader in readers]
    part_indices, offsets = np.repeat(np.arange(len(readers)), counts), np.cumsum([0, *counts])

    def read_samples(indices: np.ndarray) -> InputArrays:
        sources = part_indices[indices]
        batches = [
            readers[source].read_samples(indices[sources == source] - offsets[source])
            for source in np.unique(sources)
        ]
        if len(batches) == 1:
            return batches[0]
        order = np.argsort(np.argsort(sources, kind="stable"))
        return [np.concatenate(arrays)[order] for arrays in zip(*batches, strict=True)]

    sizes = np.vstack([reader.sizes for reader in readers])
    return LazySamples(len(sizes), read_samples, np.unique(sizes, axis=0, return_inverse=True)[1])


def _split_training_samples(data: Dataset, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of `count` calibration samples and of the remaining samples, both shuffled."""
    shuffled = data.train.sample_indices(len(data.train), seed)
    # Every other sample of a rare class is left for the accuracy check.
    return _take_with_rare_classes(data, shuffled, count, MIN_CALIBRATION_CLASS_COUNT, stride=2)


def _take_with_rare_classes(
    data: Dataset, indices: np.ndarray, count: int, min_class_count: int, stride: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Split training `indices` into the first `count` and the rest, moving rare classes forward."""
    is_required = np.zeros(len(indices), bool)
    if data.classes and data.train.labels is not None and 2 * min_class_count * len(data.classes) <= count:
        labels = data.train.labels[indices]
        class_counts = np.bincount(labels[:count], minlength=len(data.classes))
        for label in np.flatnonzero(class_counts < min_class_count):
            is_required[np.flatnonzero(labels == label)[::stride][:min_class_count]] = True
    order = np.argsort(~is_required, kind="stable")
    return indices[np.sort(order[:count])], indices[order[count:]]


def select_held_out_samples(
    data: Dataset | None, signature: Signature, calibration: LazySamples, seed: int, max_count: int
) -> LazySamples:
    """Return the samples for the fidelity check, of which up to half are validation samples.

    Training samples that calibration did not read follow them, and then the calibration samples, whose first
    quarter no weight was fitted to.
    """
    max_count = max(max_count, 16)
    if data is None:
        return replace(calibration, count=min(len(calibration), MIN_HELD_OUT_COUNT, max_count))
    nbytes = data.train.nbytes_per_sample
    count = min(MIN_HELD_OUT_COUNT if nbytes > 50_000 else 2000 if nbytes > 2000 else 10_000, max_count)
    validation = data.validation.sample_indices(count // 2, 0)
    calibrated, unused = _split_training_samples(data, len(calibration), seed)
    unused_count = max(count - len(validation), count // 2)
    unused, _ = _take_with_rare_classes(data, unused, unused_count, MIN_HELD_OUT_CLASS_COUNT)
    held_out_count = len(validation) + len(unused)
    total_count = min(count, max(held_out_count + len(calibrated) // 4, MIN_HELD_OUT_COUNT))
    train = np.concatenate([unused, calibrated[: max(total_count - held_out_count, 0)]])
    return _bind_samples(signature, [(data.validation, validation), (data.train, train)])
