"""Vectors on the last axis whose cosine similarity is their meaning."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trimkit.algorithms.training.losses import LossName
from trimkit.core.errors import InputError
from trimkit.core.signature import OutputSpec, TargetSpec
from trimkit.tasks.statistics import RunningMean, reshape_targets
from trimkit.tasks.tensor import TensorAccumulator


def compute_cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cosine similarities along the last axis. A zero vector is similar only to itself."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    norms = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    cosines = np.vecdot(first, second) / np.where(norms == 0, 1, norms)
    return np.where((first == second).all(axis=-1), 1, cosines)


class _EmbeddingAccumulator(TensorAccumulator):
    """With `targets`, which are similarity scores, axis 1 of the outputs holds the two members of a pair."""

    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(spec)
        self._cosine, self._pairs = RunningMean(), list[np.ndarray]()

    def update(
        self,
        outputs: np.ndarray,
        targets: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        reference: np.ndarray | None = None,
    ) -> None:
        super().update(outputs, reference=reference)
        if reference is not None:
            cosines = compute_cosines(reference, outputs)
            self._cosine.add(cosines.mean(), cosines.size)
        if targets is not None:
            similarities = compute_cosines(outputs[:, 0], outputs[:, 1]).ravel()
            self._pairs.append(
                np.stack([similarities, reshape_targets(self._spec, targets, similarities.shape)])
            )

    def compute(self) -> dict[str, Any]:
        metrics = super().compute() | ({"cosine": self._cosine.value} if self._cosine.weight else {})
        if self._pairs:
            from scipy.stats import spearmanr

            similarities, scores = np.concatenate(self._pairs, axis=1)
            if not np.ptp(scores):
                return metrics | {"spearman": None}
            is_collapsed = np.ptp(similarities) == 0
            metrics["spearman"] = 0.0 if is_collapsed else float(spearmanr(similarities, scores).statistic)
        return metrics


@dataclass
class EmbeddingTask:
    spec: OutputSpec
    loss: LossName = "cosine"

    def get_primary_metric(self, has_targets: bool) -> str:
        return "spearman" if has_targets else "cosine"

    def validate(self, target: TargetSpec | None) -> None:
        shape = self.spec.channels_last_shape
        if self.spec.is_discrete or not shape or shape[-1] < 2:
            raise InputError(
                f"`task: embedding` needs float vectors, but output '{self.spec.name}' is "
                f"{self.spec.dtype} with shape {list(shape)}"
            )

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def create_accumulator(self, target: TargetSpec | None, is_detailed: bool = True) -> TensorAccumulator:
        return _EmbeddingAccumulator(self.spec)
