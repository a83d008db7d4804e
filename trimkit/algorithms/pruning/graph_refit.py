"""Records what a graph's layers compute, and fits the layers of a pruned graph to reproduce it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trimkit.algorithms.layer import LinearLayer, OutputPositions
from trimkit.algorithms.least_squares import DEFAULT_TUNING, LeastSquaresSolver
from trimkit.algorithms.pruning.channel_analysis import ChannelAnalysis
from trimkit.algorithms.pruning.channel_ranking import RemovedChannels
from trimkit.algorithms.pruning.graph_structure import GraphStructure
from trimkit.algorithms.pruning.graph_sweep import GraphSweep, SegmentedGraph
from trimkit.algorithms.quantization.graph import ModelGraph, Tensors
from trimkit.core import progress

MAX_ROW_COUNT = 2**15
MAX_PATCH_VALUES = 2**26
"""Bounds the memory for one layer's sampled receptive fields."""


@dataclass(frozen=True)
class _LayerTargets:
    positions: list[OutputPositions]
    """For each chunk."""
    values: np.ndarray
    """One row per position: the layer's output before its activation, plus `shortcut`."""
    weights: np.ndarray
    shortcut: str | None
    """The other operand of the layer's residual sum, whose errors the layer then also compensates."""


class GraphRefitter:
    def __init__(
        self,
        structure: GraphStructure,
        inputs: Sequence[Tensors],
        layer_names: Sequence[str],
        mask_input: str | None,
    ) -> None:
        """`layer_names` are in execution order. `mask_input` is zero at the padding of a sequence."""
        self._structure, self._inputs, self._mask_input = structure, inputs, mask_input
        self.layer_names = layer_names
        self._targets: dict[str, _LayerTargets] = {}

    def record_targets(
        self,
        segments: SegmentedGraph,
        analysis: ChannelAnalysis,
        first_position_weights: Mapping[str, float],
        rng: np.random.Generator,
    ) -> None:
        """Run the original graph once, and add each consumer's inputs to `analysis`."""
        sweep, graph = GraphSweep(segments, self._inputs), self._structure.graph
        for index, name in enumerate(self.layer_names):
            progress.report_progress(index, len(self.layer_names), "collecting statistics")
            sweep.run_until(name)
            node, layer = graph.nodes[segments.node_indices[name]], graph.layers[name]
            shapes = [layer.geometry.compute_output_shape(x[node.inputs[0]].shape) for x in sweep.chunks]
            positions = self._sample_positions(layer, shapes, rng)
            patches = _extract_patches(layer, sweep.chunks, node.inputs[0], positions)
            total = self._structure.residual_sums.get(name)
            shortcut = total.shortcut if total and total.is_shortcut_earlier else None
            values = _gather_rows(layer, sweep.chunks, shortcut, shapes, positions) if shortcut else 0
            sweep.run_layer(name)
            if node.clip:
                values = values + patches @ layer.matrix[0].T + layer.bias
            else:
                values = values + _gather_rows(layer, sweep.chunks, node.outputs[0], shapes, positions)
            weights = np.ones(len(values), np.float32)
            if shortcut and total and total.is_normalized:
                variances = values.var(axis=1)
                weights /= variances + 1e-3 * np.median(variances) + 1e-30
            if name in first_position_weights:
                weights[np.concatenate([x[1] for x in positions]) == 0] *= first_position_weights[name]
            weights /= weights.mean()
            self._targets[name] = _LayerTargets(positions, values, weights, shortcut)
            analysis.add_patches(name, patches, weights, rng)

    def _sample_positions(
        self, layer: LinearLayer, shapes: Sequence[tuple[int, ...]], rng: np.random.Generator
    ) -> list[OutputPositions]:
        column_count = layer.matrix.shape[-1]
        row_count = max(DEFAULT_TUNING.rows_per_column * column_count, DEFAULT_TUNING.min_row_count)
        row_count = min(row_count, MAX_ROW_COUNT, MAX_PATCH_VALUES // column_count)
        candidates = []
        for inputs, shape in zip(self._inputs, shapes, strict=True):
            mask = inputs.get(self._mask_input or "", np.ones(()))
            is_masked = mask.shape == shape and mask.any() and mask.min() >= 0
            candidates.append(np.flatnonzero(mask) if is_masked else np.arange(math.prod(shape)))
        fraction = min(row_count / sum(map(len, candidates)), 1)
        selections = (rng.choice(x, math.ceil(fraction * len(x)), replace=False) for x in candidates)
        return list(map(np.unravel_index, map(np.sort, selections), shapes, strict=True))

    def refit_layers(
        self, pruned: ModelGraph, removed: RemovedChannels, constants: Mapping[str, np.ndarray]
    ) -> None:
        """In execution order, replace the layers of `pruned`. Each also compensates for upstream errors.

        `constants` holds the vector that replaces the output tensor of each removed residual branch.
        """
        names = [x for x in self.layer_names if x in pruned.layers]
        segments = SegmentedGraph(pruned, names)
        first_index = min(self._structure.node_indices[name] for name in removed.inputs)
        names = [name for name in names if self._structure.node_indices[name] >= first_index]
        sweep = GraphSweep(segments, self._inputs)
        for index, name in enumerate(names):
            progress.report_progress(index, len(names), "refitting")
            sweep.run_until(name)
            layer, targets = pruned.layers[name], self._targets[name]
            source = pruned.nodes[segments.node_indices[name]].inputs[0]
            patches = _extract_patches(layer, sweep.chunks, source, targets.positions)
            errors = np.delete(targets.values, removed.outputs.get(name, []), 1)
            errors -= patches @ layer.matrix[0].T + layer.bias
            if targets.shortcut and targets.shortcut in constants:
                errors -= np.delete(constants[targets.shortcut], removed.outputs.get(name, []))
            elif targets.shortcut:
                shapes = [layer.geometry.compute_output_shape(x[source].shape) for x in sweep.chunks]
                errors -= _gather_rows(layer, sweep.chunks, targets.shortcut, shapes, targets.positions)
            pruned.layers[name] = _solve_weighted(layer, patches, errors, targets.weights)
            sweep.run_layer(name, pruned.layers[name])


def _extract_patches(
    layer: LinearLayer, chunks: Sequence[Tensors], name: str, positions: Sequence[OutputPositions]
) -> np.ndarray:
    pairs = zip(chunks, positions, strict=True)
    return np.concatenate([layer.geometry.extract_patches(tensors[name], x)[0] for tensors, x in pairs])


def _gather_rows(
    layer: LinearLayer,
    chunks: Sequence[Tensors],
    name: str,
    shapes: Sequence[tuple[int, ...]],
    positions: Sequence[OutputPositions],
) -> np.ndarray:
    """Return rows of a tensor that is laid out like the output of `layer`, or like a reshape of it."""
    rows = []
    for tensors, shape, indices in zip(chunks, shapes, positions, strict=True):
        values = tensors[name] if layer.geometry.kernel else tensors[name].reshape(*shape, -1)
        rows.append(layer.geometry.gather_outputs(values, indices)[0])
    return np.concatenate(rows)


def _solve_weighted(
    layer: LinearLayer, patches: np.ndarray, errors: np.ndarray, weights: np.ndarray
) -> LinearLayer:
    """Return the layer that minimizes the weighted `errors`. This overwrites `patches` and `errors`."""
    mean_input, mean_error = (weights @ rows / len(rows) for rows in (patches, errors))
    solver, weight = LeastSquaresSolver(layer, 1), layer.weight
    if solver.has_covariance:
        for rows, mean in ((patches, mean_input), (errors, mean_error)):
            rows -= mean
            rows *= np.sqrt(weights)[:, None]
        solver.add_errors(patches[None], errors[None])
        weight = solver.solve(is_centered=False).weight
    bias = layer.bias + mean_error - (weight - layer.weight).reshape(len(weight), -1) @ mean_input
    return replace(layer, weight=weight, bias=bias.astype(np.float32))
