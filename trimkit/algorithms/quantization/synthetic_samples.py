"""Samples synthesized from a model, which replace calibration data in data-free quantization."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from trimkit.core.signature import InputArrays, Signature, squeeze_shape


def find_class_output(signature: Signature) -> int | None:
    """Return the index of the output whose elements the samples must cover evenly, if there is one.

    That is a per-sample classification, or else a model's only output if it is a `tensor` vector: without
    labels a classifier's task is unknown, and maximizing each element of any vector diversifies the samples.
    """
    for index, spec in enumerate(signature.outputs):
        is_vector = spec.is_batched and not spec.dynamic_axes and len(squeeze_shape(spec.shape)) <= 1
        is_undeclared = spec.task == "tensor" and len(signature.outputs) == 1 and math.prod(spec.shape) > 1
        has_classes = spec.task == "classification" and math.prod(spec.channels_last_shape[:-1]) == 1
        if is_vector and not spec.is_discrete and (has_classes or is_undeclared):
            return index
    return None


@dataclass(frozen=True)
class SyntheticSamples:
    inputs: InputArrays
    labels: np.ndarray
    """The class that the float model predicts for each sample, or 0 if it has no class output."""
    shallow_features: np.ndarray
    """Pooled features of an early layer, one row per sample."""
    deep_features: np.ndarray
    """The same for a late layer."""

    def save(self, directory: Path) -> None:
        np.savez(directory / "inputs.npz", *self.inputs)
        arrays = {"labels": self.labels, "shallow": self.shallow_features, "deep": self.deep_features}
        np.savez(directory / "synthetic.npz", allow_pickle=False, images=self.inputs[0], **arrays)

    @classmethod
    def load(cls, directory: Path) -> Self:
        with np.load(directory / "inputs.npz") as inputs, np.load(directory / "synthetic.npz") as arrays:
            return cls(list(inputs.values()), arrays["labels"], arrays["shallow"], arrays["deep"])
