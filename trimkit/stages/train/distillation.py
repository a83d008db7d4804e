"""Distillation targets: the teacher's outputs and its last feature map."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.adapters.protocols.training import Trainer
from trimkit.algorithms.training.distillation import match_feature_channels
from trimkit.core.errors import InputError
from trimkit.core.signature import InputArrays, Signature
from trimkit.data.dataset import Dataset, Split
from trimkit.stages.train.batches import (
    SampleBlock,
    get_inference_batch_size,
    iterate_batches,
)
from trimkit.tasks.statistics import has_positions

FEATURE_STEP_FRACTION = 0.7
"""Feature distillation converges faster, but a small student needs its last steps for the output loss."""
MAX_CACHE_BYTES = 256 << 20

type IndexedOutputs = dict[int, np.ndarray]
"""A batch of channels-last outputs, by index in the signature."""


def check_teacher(teacher: Signature, student: Signature) -> None:
    teacher_shapes, student_shapes = ([list(spec.shape) for spec in x.outputs] for x in (teacher, student))
    if teacher_shapes != student_shapes:
        raise InputError(
            f"`teacher` has outputs of shape {teacher_shapes}, but the student model has {student_shapes}. "
            "They must be equal."
        )


class DistillationTeacher:
    def __init__(
        self, trainer: Trainer, model: FloatModel, data: Dataset, output_indices: Collection[int]
    ) -> None:
        self.trainer, self.signature, self.data = trainer, model.signature, data
        self._output_indices = output_indices
        self._channels: np.ndarray | None = None
        self._feature_steps = 0.0
        self.caches_training_outputs = True
        """Whether to predict the whole training split once, which a run shorter than an epoch must not."""
        self._infer = trainer.create_inference_function(model)

    def match_features(self, student: FloatModel, batch: InputArrays, step_count: int) -> None:
        """Enable feature distillation if the features of `student` correlate with the teacher's."""
        if any(map(has_positions, self.signature.outputs)):
            return  # The last feature map is then an output, which has its own loss term.
        _, teacher_features = self._infer(batch)
        _, student_features = self.trainer.create_inference_function(student)(batch)
        if teacher_features is not None and student_features is not None:
            self._channels = match_feature_channels(student_features, teacher_features)
            self._feature_steps = FEATURE_STEP_FRACTION * step_count

    def predict_block(self, block: SampleBlock) -> tuple[IndexedOutputs, np.ndarray | None]:
        """Return the outputs for a training block, and its features during feature distillation."""
        channels = self._channels if block.steps[0] < self._feature_steps else None
        can_cache = self.caches_training_outputs and not self.data.has_augmentation
        if channels is None and can_cache and (cache := self._training_cache):
            return {index: outputs[block.indices] for index, outputs in cache.items()}, None
        size, batches, feature_maps = get_inference_batch_size(self.data.train, self.signature), [], []
        for start in range(0, len(block.indices), size):
            outputs, features = self._infer([array[start : start + size] for array in block.inputs])
            batches.append(outputs)
            if features is not None and channels is not None:
                feature_maps.append(features.take(channels, axis=-1))
        return self._concatenate_batches(batches), np.concatenate(feature_maps) if feature_maps else None

    def predict_validation_batch(self, indices: np.ndarray, batch: InputArrays) -> IndexedOutputs:
        if cache := self._validation_cache:
            return {index: outputs[indices] for index, outputs in cache.items()}
        return dict(enumerate(self._infer(batch)[0]))

    @property
    def has_training_cache(self) -> bool:
        return "_training_cache" in vars(self)

    @cached_property
    def _training_cache(self) -> IndexedOutputs:
        return self._predict_split_if_small(self.data.train)

    @cached_property
    def _validation_cache(self) -> IndexedOutputs:
        return self._predict_split_if_small(self.data.validation)

    def _predict_split_if_small(self, split: Split) -> IndexedOutputs:
        is_small = len(split) * self.signature.output_bytes <= MAX_CACHE_BYTES
        has_fixed_size = not any(self.signature.outputs[index].dynamic_axes for index in self._output_indices)
        if not (is_small and has_fixed_size):
            return {}
        batches = iterate_batches(split, self.signature)
        return self._concatenate_batches([self._infer(batch)[0] for _, batch in batches])

    def _concatenate_batches(self, batches: list[list[np.ndarray]]) -> IndexedOutputs:
        return {index: np.concatenate([batch[index] for batch in batches]) for index in self._output_indices}
