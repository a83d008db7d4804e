"""Deterministic training batches, identical across frameworks and after a restart."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.training.schedules import TrainingDuration
from trimkit.core.parallel import prefetch_map
from trimkit.core.signature import InputArrays, Signature
from trimkit.data.dataset import Split

MAX_BLOCK_BYTES = 32 << 20
INFERENCE_BATCH_BYTES = 2 << 20


@dataclass(frozen=True)
class SampleBlock:
    """The samples of consecutive steps, all within one epoch."""

    steps: np.ndarray
    indices: np.ndarray
    inputs: InputArrays
    targets: dict[str, np.ndarray]
    weights: np.ndarray | None
    seed: int


@dataclass(frozen=True)
class BlockLoader:
    split: Split
    signature: Signature
    size_groups: list[np.ndarray]
    """The indices of `split`, grouped by sample size."""
    duration: TrainingDuration
    seed: int
    max_steps: int
    boundaries: Iterable[int]
    """Steps that must begin a block."""

    def iterate_from(self, step: int) -> Iterator[SampleBlock]:
        """Yield blocks from `step` on, loading each while the previous one trains."""
        iterate_indices = (
            self._iterate_grouped_indices if len(self.size_groups) > 1 else self._iterate_indices
        )
        return prefetch_map(lambda block: self._load_block(*block), iterate_indices(step))

    @cached_property
    def _sample_weights(self) -> np.ndarray | None:
        return normalize_weights(self.split)

    def _load_block(self, steps: np.ndarray, indices: np.ndarray) -> SampleBlock:
        rng = np.random.default_rng([self.seed, 1, steps[0]])
        batch, targets = self.split.load_labeled_batch(indices, augmentation_rng=rng)
        inputs = self.signature.bind_inputs(batch)
        weights = None if self._sample_weights is None else self._sample_weights[indices]
        if len(self.size_groups) > 1:
            # A step's loss is a mean, which would give the samples of a small batch more weight.
            batch_fraction = len(set(indices.tolist())) * self.duration.steps_per_epoch / len(self.split)
            weights = batch_fraction * (np.ones(len(indices)) if weights is None else weights)
        return SampleBlock(steps, indices, inputs, targets, weights, int(rng.integers(2**31)))

    def _iterate_grouped_indices(self, step: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield one step per block, whose batch holds samples of one size."""
        batch_size, steps_per_epoch = self.duration.batch_size, self.duration.steps_per_epoch
        for epoch in range(step // steps_per_epoch, self.duration.epochs):
            rng = np.random.default_rng([self.seed, 0, epoch])
            batches = [
                batch
                for group in self.size_groups
                for batch in np.array_split(rng.permutation(group), math.ceil(len(group) / batch_size))
            ]
            for index in rng.permutation(steps_per_epoch)[step % steps_per_epoch :]:
                # BatchNorm cannot train on a single value per channel.
                yield np.array([step]), np.resize(batches[index], max(len(batches[index]), 2))
                step += 1

    def _iterate_indices(self, step: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        batch_size, steps_per_epoch = self.duration.batch_size, self.duration.steps_per_epoch
        steps_in_memory = MAX_BLOCK_BYTES // (batch_size * count_sample_bytes(self.split, self.signature))
        max_steps = max(1, min(self.max_steps, steps_in_memory))
        for epoch in range(step // steps_per_epoch, self.duration.epochs):
            # The last batch is padded with samples of the first, so that all batches have the same shape.
            shuffled = np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.split))
            order = np.resize(shuffled, (steps_per_epoch, batch_size))
            first, end = epoch * steps_per_epoch, (epoch + 1) * steps_per_epoch
            while step < end:
                stop = min(
                    step + max_steps, end, *(boundary for boundary in self.boundaries if boundary > step)
                )
                yield np.arange(step, stop), order[step - first : stop - first].ravel()
                step = stop


def count_sample_bytes(split: Split, signature: Signature) -> int:
    """Return the size of one sample's inputs or of its outputs, whichever is larger."""
    return max(split.nbytes_per_sample, signature.output_bytes, 1)


def get_inference_batch_size(split: Split, signature: Signature) -> int:
    sample_bytes = count_sample_bytes(split, signature)
    min_batch_size = np.clip(MAX_BLOCK_BYTES // sample_bytes, 1, 16)
    return int(np.clip(INFERENCE_BATCH_BYTES // sample_bytes, min_batch_size, 8192))


def normalize_weights(split: Split) -> np.ndarray | None:
    """Return the sample weights with a mean of 1, so that their unit does not change the step size."""
    return None if split.weights is None else split.weights / (split.weights.mean() or 1)


def select_example_indices(split: Split, signature: Signature) -> np.ndarray:
    """Return one inference batch of random samples, of the most frequent size among them."""
    indices = split.sample_indices(get_inference_batch_size(split, signature), 0)
    return max(split.group_by_size(indices), key=len)


def iterate_batches(split: Split, signature: Signature) -> Iterator[tuple[np.ndarray, InputArrays]]:
    """Yield the indices and inputs of every sample, in order."""
    size = get_inference_batch_size(split, signature)
    return zip(
        split.iter_batch_indices(size), map(signature.bind_inputs, split.iter_batches(size)), strict=True
    )


def predict_channels_last(model: FloatModel, batch: InputArrays) -> list[np.ndarray]:
    outputs = zip(model.signature.outputs, model.predict_outputs(batch), strict=True)
    return [spec.to_channels_last(output) for spec, output in outputs]
