"""A reproducible sample order for loaders that shuffle, so that one data set always has one split."""

import copy
import hashlib
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from trimkit.data.storage import SampleArray, iter_array_chunks, write_samples


def has_sampler(loader: Any) -> bool:
    """Return whether `loader` is a PyTorch `DataLoader` that reads its data set by index."""
    return hasattr(loader, "batch_sampler") and not hasattr(loader.dataset, "__iter__")


def disable_shuffling(loader: Any) -> Any:
    """Return a copy of a `DataLoader` that yields each reachable sample once, in index order."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler) or loader.sampler
    if isinstance(sampler, list | range) or type(sampler).__name__ == "SequentialSampler":
        return loader
    indices: Sequence[int]
    if type(sampler).__name__ == "RandomSampler":
        indices = range(len(sampler.data_source))
    elif type(sampler).__name__ == "WeightedRandomSampler":
        indices = np.flatnonzero(np.asarray(sampler.weights)).tolist()
    else:
        indices = np.unique(np.hstack(list(sampler))).tolist()
    batches = [list(batch) for batch in batched(indices, loader.batch_size or 64, strict=False)]
    sequential = copy.copy(loader)
    # DataLoader forbids assigning these attributes, and a subclass may have another constructor.
    vars(sequential).update(
        sampler=indices, batch_sampler=None if loader.batch_sampler is None else batches, _iterator=None
    )
    return sequential


def sort_by_content(
    groups: Sequence[dict[str, SampleArray]], path_prefix: Path
) -> list[dict[str, SampleArray]]:
    """Sort the samples of each array by the hash of the first group, the inputs, and then by the others."""
    inputs, *others = (list(group.values()) for group in groups)
    keys = [_hash_samples(inputs)]
    for array in (array for arrays in others for array in arrays):
        if isinstance(array, np.ndarray) and array.ndim <= 2:
            keys[:0] = array.reshape(len(array), -1).T
        else:
            keys.insert(0, _hash_samples([array]))
    order = np.lexsort(keys)

    def write_sorted(array: SampleArray, name: str) -> SampleArray:
        batches = (batch for _, batch in iter_array_chunks(array, order))
        return write_samples(Path(f"{path_prefix}.sorted{name}"), batches)

    return [
        {key: write_sorted(group[key], f"{group_index}.{index}") for index, key in enumerate(group)}
        for group_index, group in enumerate(groups)
    ]


def _hash_samples(arrays: Sequence[SampleArray]) -> np.ndarray:
    columns = ((sample for _, batch in iter_array_chunks(array) for sample in batch) for array in arrays)
    rows = zip(*columns, strict=True)
    return np.array([hashlib.sha256(b"".join(sample.tobytes() for sample in row)).digest() for row in rows])
