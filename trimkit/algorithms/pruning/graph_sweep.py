"""Runs a graph on many samples at once, one segment after another, so that each layer sees all its inputs."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.quantization.graph import ModelGraph, SubgraphRunner, Tensors
from trimkit.core.parallel import parallel_map


class SegmentedGraph:
    """A graph in which each layer of `layer_names` is a segment, as is each run of nodes between them."""

    def __init__(self, graph: ModelGraph, layer_names: Iterable[str]) -> None:
        self.graph, nodes = graph, graph.nodes
        self.node_indices = {node.name: index for index, node in enumerate(nodes)}
        starts = [self.node_indices[name] for name in layer_names]
        boundaries = sorted({0, len(nodes), *starts, *(start + 1 for start in starts)})
        self.stops = dict(pairwise(boundaries))
        """The end of each segment, by its start."""
        self._last_use = {name: index for index, node in enumerate(nodes) for name in node.inputs}
        self._last_use |= dict.fromkeys(graph.outputs, len(nodes))
        self._runners: dict[int, SubgraphRunner] = {}

    def get_step(self, start: int, layers: Mapping[str, LinearLayer]) -> Callable[[Tensors], Tensors]:
        """Return a function that maps the live tensors before a segment to those after it."""
        nodes = self.graph.nodes[start : (stop := self.stops[start])]
        produced = [name for node in nodes for name in node.outputs]
        outputs = [name for name in produced if self._last_use.get(name, -1) >= stop] or produced
        if nodes[0].name in layers:
            return partial(self._run_segment, self.graph.compile_subgraph(nodes, outputs, layers), stop)
        if start not in self._runners:
            self._runners[start] = self.graph.compile_subgraph(nodes, outputs, self.graph.layers)
        return partial(self._run_segment, self._runners[start], stop)

    def _run_segment(self, runner: SubgraphRunner, stop: int, tensors: Tensors) -> Tensors:
        items = (tensors | runner(tensors)).items()
        return {name: values for name, values in items if self._last_use.get(name, -1) >= stop}


class GraphSweep:
    def __init__(self, segments: SegmentedGraph, inputs: Sequence[Tensors]) -> None:
        self._segments, self._index = segments, 0
        self.chunks = list(inputs)
        """The live tensors of each chunk of samples."""

    def copy(self) -> Self:
        sweep = copy.copy(self)
        sweep.chunks = list(self.chunks)
        return sweep

    def run_until(self, name: str) -> None:
        """Run the nodes before the layer `name`."""
        self._advance(self._segments.node_indices[name], {})

    def run_layer(self, name: str, layer: LinearLayer | None = None) -> None:
        """Run up to and including the layer `name`, with the weights of `layer` if that is given."""
        self._advance(self._segments.node_indices[name] + 1, {name: layer} if layer else {})

    def compute_outputs(self, layers: Mapping[str, LinearLayer] | None = None) -> list[list[np.ndarray]]:
        """Run the remaining nodes with `layers` in place of their own, and return each chunk's outputs."""
        graph = self._segments.graph
        self._advance(len(graph.nodes), layers or {})
        return [[tensors[name] for name in graph.outputs] for tensors in self.chunks]

    def _advance(self, stop: int, layers: Mapping[str, LinearLayer]) -> None:
        while self._index < stop:
            for index, tensors in enumerate(
                parallel_map(self._segments.get_step(self._index, layers), self.chunks)
            ):
                self.chunks[index] = tensors
            self._index = self._segments.stops[self._index]
