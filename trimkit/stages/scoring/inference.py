"""Runs a model on batches of a split, and pairs each output with its targets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimkit.core.errors import InputError
from trimkit.core.parallel import prefetch_map
from trimkit.core.signature import Signature, TargetSpec
from trimkit.data.dataset import Dataset, NamedInputs, Split, iter_group_batches
from trimkit.stages.samples import choose_batch_size
from trimkit.stages.scoring.custom_metric import PredictOutputs
from trimkit.tasks import get_task, match_targets
from trimkit.tasks.protocol import MetricAccumulator
from trimkit.tasks.statistics import has_positions

type OutputArrays = list[np.ndarray]
"""One batch: a channels-last array per output, with the samples on axis 0."""


@dataclass
class SplitScorer:
    """Connects the outputs of any model with this `signature` to the targets of one split of `data`."""

    signature: Signature
    data: Dataset
    split: Split
    indices: np.ndarray | None = None
    """The samples to score, or None for all of them, in order."""

    @property
    def sample_count(self) -> int:
        return len(self.split if self.indices is None else self.indices)

    @cached_property
    def target_keys(self) -> list[str | None]:
        keys = match_targets(self.signature, self.data.target_specs)
        if len(self.split) and self.signature.split_pairs(self.split.load_batch([0])):
            score_key = _find_similarity_key(self.data.target_specs)
            for index, spec in enumerate(self.signature.outputs):
                keys[index] = score_key if spec.task == "embedding" and not has_positions(spec) else None
        return keys

    @cached_property
    def primary_metrics(self) -> list[str]:
        return [
            get_task(spec).get_primary_metric(key is not None)
            for spec, key in zip(self.signature.outputs, self.target_keys, strict=True)
        ]

    @cached_property
    def batch_size(self) -> int:
        if self.signature.requires_single_samples:
            return 1
        return choose_batch_size(max(self.split.nbytes_per_sample, self.signature.output_bytes))

    def create_accumulators(self, is_detailed: bool) -> list[MetricAccumulator]:
        names = self.data.class_names if len(self.target_keys) == 1 else None
        default = TargetSpec(kind="classes", shape=(), names=tuple(names)) if names else None
        return [
            get_task(spec).create_accumulator(
                default if key is None else self.data.target_specs[key], is_detailed
            )
            for spec, key in zip(self.signature.outputs, self.target_keys, strict=True)
        ]

    @cached_property
    def batch_indices(self) -> list[np.ndarray]:
        if self.indices is None:
            return list(self.split.iter_batch_indices(self.batch_size))
        return list(iter_group_batches(self.split.group_by_size(self.indices), self.batch_size))

    def iter_batches(self) -> Iterator[tuple[np.ndarray, NamedInputs]]:
        """Yield each of `batch_indices` with its inputs."""
        return zip(self.batch_indices, prefetch_map(self.split.load_batch, self.batch_indices), strict=True)

    def load_targets(self, indices: np.ndarray) -> list[np.ndarray | None]:
        targets = self.split.load_targets(indices) if any(key is not None for key in self.target_keys) else {}
        return [None if key is None else targets[key] for key in self.target_keys]

    def load_weights(self, indices: np.ndarray) -> np.ndarray | None:
        return None if self.split.weights is None else self.split.weights[indices]

    def predict_batch(self, predict_outputs: PredictOutputs, batch: NamedInputs) -> OutputArrays:
        """For pairs, axis 1 of a vector output holds both members, and other outputs are the first's."""
        signature = self.signature
        first, *others = (
            [
                spec.to_channels_last(np.asarray(output) if spec.is_batched else np.asarray(output)[None])
                for spec, output in zip(
                    signature.outputs, predict_outputs(signature.bind_inputs(member)), strict=True
                )
            ]
            for member in signature.split_pairs(batch) or [batch]
        )
        if others:
            return [
                output if key is None else np.stack([output, other], axis=1)
                for key, output, other in zip(self.target_keys, first, others[0], strict=True)
            ]
        return [output[:, None] if output.ndim == 1 else output for output in first]


def _find_similarity_key(target_specs: Mapping[str, TargetSpec]) -> str | None:
    if not target_specs:
        return None
    (key, spec), *others = target_specs.items()
    if others or not spec.is_similarity_score:
        raise InputError("`task: embedding` needs one similarity score per pair, as the data's only target")
    return key
