"""Selects the samples with which a file is pruned, within budgets for compute and memory."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from trimkit.algorithms.quantization.graph import ModelGraph, Tensors
from trimkit.core.errors import InputError
from trimkit.core.signature import InputArrays, Signature
from trimkit.data.dataset import Dataset
from trimkit.stages.quantize.calibration_data import select_calibration_samples
from trimkit.stages.samples import LazySamples

MAX_SAMPLE_COUNT = 4096
MIN_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class SampleBudget:
    """MACs are those of one forward pass."""

    fitting_macs: float = 5e11
    min_fitting_count: int = 64
    live_bytes: int = 2**29
    """For the tensors that are live between two nodes, over all fitting samples."""
    held_out_macs: float = 1.1e11
    held_out_count_range: tuple[int, int] = (12, 512)
    held_out_group_count: int = 6
    """Samples of varying size are held out at this many sizes or more."""
    chunk_values: int = 2**20
    """Of a chunk's largest tensor."""


DEFAULT_BUDGET = SampleBudget()


def _require_sample_count(count: int) -> None:
    if count < MIN_SAMPLE_COUNT:
        raise InputError(
            f"pruning a file needs {MIN_SAMPLE_COUNT} training samples, but the data has {count}"
        )


def select_pruning_samples(data: Dataset, signature: Signature, seed: int) -> LazySamples:
    """Return shuffled training samples without padding, for `FilePruner`."""
    _require_sample_count(len(data.train))
    return select_calibration_samples(data, signature, MAX_SAMPLE_COUNT, seed)


class PruningSamples:
    def __init__(
        self,
        graph: ModelGraph,
        signature: Signature,
        samples: LazySamples,
        effort: float,
        budget: SampleBudget = DEFAULT_BUDGET,
    ) -> None:
        _require_sample_count(len(samples))
        self._graph, self._signature, self._samples, self._budget = graph, signature, samples, budget
        is_batched = (
            all(spec.is_batched for spec in signature.outputs) and not signature.requires_single_samples
        )
        self._fixed_batch_size = graph.batch_size or (None if is_batched else 1)
        self.is_batch_free = self._fixed_batch_size is None
        self.traced_batch_size = self._fixed_batch_size or 2
        groups = samples.group_by_size(np.arange(len(samples)))
        self._sizes = np.zeros(len(samples))
        """Relative to the traced sample."""
        for group in groups:
            self._sizes[group] = sum(array.size for array in samples.take(group[:1]))
        typical = min(groups, key=lambda group: abs(self._sizes[group[0]] - self._sizes.mean()))
        self._sizes /= self._sizes[typical[0]]
        self.check_batch = samples.take(np.resize(typical, 3))
        self.shapes = self._trace_shapes(np.resize(typical, self.traced_batch_size))
        """Of every tensor, for samples of about the mean size."""
        counts = {name: math.prod(shape) / self.traced_batch_size for name, shape in self.shapes.items()}
        self._max_values = max(counts.values())
        nodes = (node for node in graph.nodes if node.name in graph.layers)
        macs = max(sum(counts[x.outputs[0]] * graph.layers[x.name].matrix.shape[-1] for x in nodes), 1)

        held_out_size = np.clip(effort * budget.held_out_macs / macs, *budget.held_out_count_range)
        held_out = self._select_held_out(groups, min(held_out_size, self._sizes.sum() / 4))
        self.held_out_batches = [samples.take(chunk) for chunk in held_out]
        self.held_out = list(map(self._to_tensors, self.held_out_batches))
        remaining = np.setdiff1d(np.arange(len(samples)), np.concatenate(held_out))
        max_size = min(
            effort * budget.fitting_macs / macs, budget.live_bytes / 4 / _count_live_values(graph, counts)
        )
        count = max(
            int(np.searchsorted(np.cumsum(self._sizes[remaining]), max_size)), budget.min_fitting_count
        )
        chunks = (
            chunk for group in samples.group_by_size(remaining[:count]) for chunk in self._split_group(group)
        )
        self.fitting = [self._to_tensors(samples.take(chunk)) for chunk in chunks]

    def _trace_shapes(self, chunk: np.ndarray) -> dict[str, tuple[int, ...]]:
        graph, tensors = self._graph, self._to_tensors(self._samples.take(chunk))
        outputs = [name for node in graph.nodes for name in node.outputs]
        tensors |= graph.compile_subgraph(graph.nodes, outputs, graph.layers)(tensors)
        return {name: values.shape for name, values in tensors.items()}

    def _to_tensors(self, batch: InputArrays) -> Tensors:
        return dict(zip(self._graph.inputs, self._signature.to_model_layout(batch), strict=True))

    def _split_group(self, indices: np.ndarray) -> list[np.ndarray]:
        """A fixed batch size is filled up with repeated indices."""
        free_size = np.clip(self._budget.chunk_values / self._max_values / self._sizes[indices[0]], 1, 256)
        chunks = np.array_split(indices, math.ceil(len(indices) / int(self._fixed_batch_size or free_size)))
        return [np.resize(chunk, self._fixed_batch_size or len(chunk)) for chunk in chunks]

    def _select_held_out(self, groups: list[np.ndarray], total_size: float) -> list[np.ndarray]:
        """Take samples from few `groups`, because large chunks run faster."""
        group_size = total_size / min(len(groups), self._budget.held_out_group_count)
        chunks: list[np.ndarray] = []
        for group in groups:
            size = self._sizes[group[0]]
            indices = group[: max(round(min(group_size, total_size) / size), 1)]
            chunks += self._split_group(indices)
            if (total_size := total_size - size * len(indices)) < 1:
                break
        return chunks


def _count_live_values(graph: ModelGraph, counts: dict[str, float]) -> float:
    """Return the most values per sample that are live after any node."""
    use_counts = Counter(name for node in graph.nodes for name in node.inputs)
    live = peak = sum(counts[name] for name in graph.inputs)
    for node in graph.nodes:
        use_counts.subtract(node.inputs)
        live += sum(counts[name] for name in node.outputs)
        live -= sum(counts[name] for name in node.inputs if not use_counts[name])
        peak = max(peak, live)
    return peak
