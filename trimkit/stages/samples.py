"""Sample access and batch sizing that several stages share."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from trimkit.core.errors import InputError
from trimkit.core.signature import InputArrays, Signature
from trimkit.data.dataset import Dataset, NamedInputs

BATCH_BYTES = 2**22


@dataclass(frozen=True)
class LazySamples:
    """Samples that are bound to a model's inputs and read on demand."""

    count: int
    read: Callable[[np.ndarray], InputArrays]
    """Takes the indices of samples that have equal sizes."""
    size_keys: np.ndarray | None = None
    """One integer per sample, equal for samples of equal size. None if all sizes are equal."""

    def __len__(self) -> int:
        return self.count

    def take(self, indices: np.ndarray) -> InputArrays:
        return self.read(indices)

    def group_by_size(self, indices: np.ndarray) -> list[np.ndarray]:
        """Partition `indices` into groups that `take` accepts, in order of first occurrence."""
        keys = np.zeros(len(indices), int) if self.size_keys is None else self.size_keys[indices]
        return [indices[keys == key] for key in dict.fromkeys(keys.tolist())]

    def to_model_layout(self, signature: Signature) -> LazySamples:
        return replace(self, read=lambda indices: signature.to_model_layout(self.read(indices)))


def wrap_arrays(arrays: InputArrays) -> LazySamples:
    return LazySamples(len(arrays[0]), lambda indices: [array[indices] for array in arrays])


def read_training_batch(data: Dataset, count: int) -> NamedInputs:
    if not len(data.train):
        raise InputError("the data has no training samples")
    return data.train.load_batch(data.train.group_by_size(data.train.sample_indices(count, 0))[0])


def choose_batch_size(sample_bytes: int) -> int:
    return int(np.clip(BATCH_BYTES // max(sample_bytes, 1), 1, 4096 if sample_bytes < 1000 else 128))
