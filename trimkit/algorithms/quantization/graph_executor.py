"""Runs a graph in float, by node or by segment, on small chunks of samples."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np

from trimkit.algorithms.quantization.graph import GraphNode, ModelGraph, SubgraphRunner, Tensors
from trimkit.core.signature import InputArrays

CHUNK_BYTES = 2**22
"""Target size of a chunk's largest tensor, chosen to fit in the CPU cache."""
SEGMENT_COUNT = 16


class CalibrationSamples(Protocol):
    """Inputs in the graph's layout, read on demand."""

    def __len__(self) -> int: ...

    def take(self, indices: np.ndarray) -> InputArrays:
        """The samples at `indices` must have equal sizes."""

    def group_by_size(self, indices: np.ndarray) -> list[np.ndarray]: ...


class GraphExecutor:
    def __init__(self, graph: ModelGraph, samples: CalibrationSamples, is_batched: bool = True) -> None:
        """Samples run one at a time unless `is_batched`, which says that every output has a batch axis."""
        self.graph, self.samples = graph, samples
        nodes = graph.nodes
        self.producers = {name: node for node in nodes for name in node.outputs}
        self.consumers: dict[str, list[GraphNode]] = defaultdict(list)
        """The nodes that read a tensor's values, and not just its shape."""
        for node in nodes:
            for name in node.inputs if node.op != "shape" else ():
                self.consumers[name].append(node)
        self._last_use = {name: index for index, node in enumerate(nodes) for name in node.inputs}
        self._last_use |= dict.fromkeys(graph.outputs, len(nodes))
        self._segment_length = math.ceil(len(nodes) / SEGMENT_COUNT)
        self._runners: dict[tuple[int, int], SubgraphRunner] = {}

        fixed_batch_size = graph.batch_size or (None if is_batched else 1)
        batch_size, groups = fixed_batch_size or 2, samples.group_by_size(np.arange(len(samples)))
        # The memory estimates must hold for the largest samples.
        largest = max(groups, key=lambda group: sum(array.size for array in samples.take(group[:1])))
        example = dict(self.trace_chunk(np.resize(largest, batch_size)))
        self.shapes = {name: values.shape for name, values in example.items() if values.dtype == np.float32}
        """Of each float tensor, for an example batch."""
        self.sizes = {name: values.size / batch_size for name, values in example.items()}
        """Elements per sample."""
        max_size = max(self.sizes.values())
        max_chunk_size = 256 if len(groups) == 1 else min(max(map(len, groups)), 256)
        self.chunk_size = fixed_batch_size or int(np.clip(CHUNK_BYTES / 4 // max_size, 1, max_chunk_size))
        self.macs = {
            node.name: self.sizes[node.outputs[0]] * graph.layers[node.name].matrix.shape[-1]
            for node in nodes
            if node.name in graph.layers
        }

    def split_chunks(
        self, indices: np.ndarray, samples: CalibrationSamples | None = None
    ) -> list[np.ndarray]:
        """Split `indices` into chunks of equal sample size. They index `samples`, or the executor's own."""
        groups = (samples or self.samples).group_by_size(indices)
        return [chunk for group in groups for chunk in self.split_group(group)]

    def split_group(self, indices: np.ndarray) -> list[np.ndarray]:
        """Split `indices` in order. A fixed batch size is filled up with repeated indices."""
        chunks = np.split(indices, range(self.chunk_size, len(indices), self.chunk_size))
        return [np.resize(chunk, self.graph.batch_size or len(chunk)) for chunk in chunks if len(chunk)]

    def read_inputs(self, chunk: np.ndarray) -> Tensors:
        return dict(zip(self.graph.inputs, self.samples.take(chunk), strict=True))

    def get_runner(self, start: int, stop: int) -> SubgraphRunner:
        """Return a runner for `nodes[start:stop]`. It returns all outputs of one node, else the live ones."""
        if (start, stop) not in self._runners:
            nodes = self.graph.nodes[start:stop]
            produced = [name for node in nodes for name in node.outputs]
            live = [name for name in produced if self._last_use.get(name, -1) >= stop]
            outputs = produced if len(nodes) == 1 or not live else live
            self._runners[start, stop] = self.graph.compile_subgraph(nodes, outputs, self.graph.layers)
        return self._runners[start, stop]

    def release_segment_runners(self) -> None:
        """Free the copy of the weights that `compute_outputs` holds. Its next call compiles them again."""
        self._runners = {key: runner for key, runner in self._runners.items() if key[1] - key[0] == 1}

    def select_live[Value](self, tensors: Mapping[str, Value], index: int) -> dict[str, Value]:
        """Return the entries of `tensors` that `nodes[index:]` or the graph's outputs need."""
        return {name: values for name, values in tensors.items() if self._last_use.get(name, -1) >= index}

    def run_node(self, tensors: Tensors, index: int) -> Tensors:
        return tensors | self.get_runner(index, index + 1)(tensors)

    def trace_chunk(self, chunk: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        return self.trace_inputs(self.read_inputs(chunk))

    def trace_inputs(self, tensors: Tensors) -> Iterator[tuple[str, np.ndarray]]:
        """Yield every tensor of a forward pass, keeping only the live ones in memory."""
        yield from tensors.items()
        for index, node in enumerate(self.graph.nodes):
            tensors = self.run_node(self.select_live(tensors, index), index)
            yield from ((name, tensors[name]) for name in node.outputs)

    def compute_outputs(self, tensors: Tensors, start: int = 0) -> list[np.ndarray]:
        """Run `nodes[start:]`: by node up to a segment boundary, then by segment, which the runtime fuses."""
        node_count, length = len(self.graph.nodes), self._segment_length
        while start < node_count:
            stop = start + 1 if start % length else min(start + length, node_count)
            tensors = self.select_live(tensors | self.get_runner(start, stop)(tensors), stop)
            start = stop
        return [tensors[name] for name in self.graph.outputs]
