"""Measures how changes to a graph's layers affect its outputs, on samples that no statistic has seen."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from scipy.optimize import isotonic_regression

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.metrics.classification import to_probabilities
from trimkit.algorithms.metrics.divergence import OutputDivergence
from trimkit.algorithms.pruning.channel_analysis import ChannelAnalysis
from trimkit.algorithms.pruning.channel_ranking import ChannelGroup
from trimkit.algorithms.pruning.graph_structure import GraphStructure
from trimkit.algorithms.pruning.graph_sweep import GraphSweep, SegmentedGraph
from trimkit.algorithms.quantization.graph import Tensors
from trimkit.core import progress
from trimkit.core.signature import OutputSpec

PROBE_FRACTIONS = (0.5, 0.8)
PROBED_SAMPLE_RATIO = 3
"""The probes run one in this many held-out samples."""
MAX_PART_COUNT = 16
"""A chunk's divergence is computed per sample, or in this many parts."""
NOISE_SCALE = 0.2
"""Relative to the standard deviation of a position's channels."""
MAX_FIRST_POSITION_SHARE = 2
"""The first position weighs at most this many times as much as all others together."""


class GraphProbes:
    def __init__(
        self,
        structure: GraphStructure,
        segments: SegmentedGraph,
        inputs: Sequence[Tensors],
        specs: Mapping[int, OutputSpec],
        is_batch_free: bool,
    ) -> None:
        """`specs` holds the outputs that count, by index. `is_batch_free` says that chunks may be split."""
        self._structure, self._segments, self._specs = structure, segments, specs
        self._sample_counts = [len(next(iter(tensors.values()))) for tensors in inputs]
        self._is_batch_free = is_batch_free
        self._expected = list(map(self._select_outputs, GraphSweep(segments, inputs).compute_outputs()))
        self._divergence = OutputDivergence(self._expected, list(specs.values()))
        self._probe_inputs, self._probe_expected = [], []
        margins = [self._compute_margins(outputs) for outputs in self._expected] if is_batch_free else [None]
        if margins[0] is None:
            count = -(-len(inputs) // PROBED_SAMPLE_RATIO)
            self._probe_inputs, self._probe_expected = list(inputs[:count]), self._expected[:count]
            return
        # A classifier's least confident samples are the first to change their class.
        for tensors, outputs, chunk_margins in zip(inputs, self._expected, margins, strict=True):
            assert chunk_margins is not None
            rows = np.argsort(chunk_margins)[: -(-len(chunk_margins) // PROBED_SAMPLE_RATIO)]
            self._probe_inputs.append({name: values[rows] for name, values in tensors.items()})
            self._probe_expected.append([values[rows] for values in outputs])

    def _select_outputs(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [outputs[index] for index in self._specs]

    def _compute_margins(self, outputs: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return the lead of each sample's top class, if the only output is a classification."""
        (spec, *others), scores = self._specs.values(), outputs[0]
        if others or spec.task != "classification" or spec.kind == "values" or scores.ndim != 2:
            return None
        second, first = np.sort(to_probabilities(scores, spec.kind), axis=1)[:, -2:].T
        return first - second

    def compute_divergence(self, outputs: Sequence[Sequence[np.ndarray]]) -> float:
        """Return the mean divergence of a model, given its `outputs` for each held-out chunk."""
        values = map(
            self._divergence.compute, self._expected, map(self._select_outputs, outputs), strict=True
        )
        return float(np.average(list(values), weights=self._sample_counts))

    def _measure_loss(self, sweep: GraphSweep, layers: Mapping[str, LinearLayer]) -> float:
        """Return the squared mean root of the samples' divergences. One sample could dominate their mean."""
        values = []
        for expected, outputs in zip(self._probe_expected, sweep.compute_outputs(layers), strict=False):
            actual, count = self._select_outputs(outputs), len(expected[0])
            parts = (
                np.array_split(np.arange(count), min(count, MAX_PART_COUNT)) if self._is_batch_free else [...]
            )
            values += [
                self._divergence.compute([x[i] for x in expected], [x[i] for x in actual]) for i in parts
            ]
        return float(np.sqrt(np.maximum(values, 0)).mean() ** 2)

    def measure_first_position_weights(
        self, names: Sequence[str], rng: np.random.Generator
    ) -> dict[str, float]:
        """Return how much more the outputs depend on the first position of a residual sum than on another.

        A transformer classifier reads only its class token, which therefore dominates the last blocks.
        """
        structure, weights = self._structure, {}
        sweep = GraphSweep(self._segments, self._probe_inputs[: -(-len(self._probe_inputs) // 4)])
        for name in names:
            total = structure.residual_sums.get(name)
            node = structure.graph.nodes[structure.node_indices[name]]
            shape = structure.shapes[node.inputs[0]]
            if not (total and total.is_normalized and total.is_shortcut_earlier and len(shape) == 3):
                continue
            sweep.run_layer(name)
            lengths = [tensors[total.shortcut].shape[1] for tensors in sweep.chunks]
            if structure.shapes[total.shortcut][:-1] != shape[:-1] or min(lengths) < 2:
                continue
            first, others = (
                self._measure_loss(_add_noise(sweep, total.shortcut, node.outputs[0], positions, rng), {})
                for positions in (slice(1), slice(1, None))
            )
            share = min(first / max(others, 1e-30), MAX_FIRST_POSITION_SHARE)
            weights[name] = max(share * (float(np.mean(lengths)) - 1), 1)
        return weights

    def measure_sensitivities(
        self, analysis: ChannelAnalysis, groups: Sequence[ChannelGroup], block_groups: Collection[int]
    ) -> list[np.ndarray]:
        """Return each group's output divergence by the number of removed channels."""
        indices = self._structure.node_indices
        first_consumers = [min(group.inputs, key=indices.__getitem__) for group in groups]
        sweep, curves = GraphSweep(self._segments, self._probe_inputs), dict[int, np.ndarray]()
        for index in sorted(range(len(groups)), key=lambda index: indices[first_consumers[index]]):
            progress.report_progress(len(curves), len(groups), "measuring sensitivity")
            sweep.run_until(first_consumers[index])
            width, fractions = groups[index].width, PROBE_FRACTIONS[: 1 if len(groups) > 32 else None]
            counts = sorted({max(1, int(x * width)) for x in (*fractions, *[1] * (index in block_groups))})
            losses = []
            for count in counts:
                probe = sweep.copy()
                if count == width:  # The effect of removing a block is large enough for few samples.
                    del probe.chunks[-(-len(probe.chunks) // 3) :]
                losses.append(
                    self._measure_loss(probe, drop_empty_biases(analysis.build_probe_layers(index, count)))
                )
            ranking = analysis.rankings[index]
            # A loss that grows more slowly than the layer's own error is noise, which pooling reduces.
            errors = np.maximum(ranking.errors[counts], 1e-9)
            ratios = np.exp(isotonic_regression(np.log(np.maximum(losses, 1e-12) / errors)).x)
            curves[index] = ranking.scale_errors(counts, ratios * errors)
        return [curves[index] for index in range(len(groups))]


def drop_empty_biases(layers: Mapping[str, LinearLayer]) -> dict[str, LinearLayer]:
    """Zero the bias of each convolution that has no weights left. Adding it would need a float operator."""
    return {
        name: LinearLayer(layer.weight, np.zeros_like(layer.bias), layer.geometry)
        if layer.geometry.kernel and not layer.weight.any()
        else layer
        for name, layer in layers.items()
    }


def _add_noise(
    sweep: GraphSweep, shortcut: str, output: str, positions: slice, rng: np.random.Generator
) -> GraphSweep:
    noisy = sweep.copy()
    for index, tensors in enumerate(sweep.chunks):
        values = tensors[output].reshape(tensors[shortcut].shape).copy()
        scales = NOISE_SCALE * (values + tensors[shortcut])[:, positions].std(axis=-1, keepdims=True)
        values[:, positions] += scales * rng.standard_normal(values[:, positions].shape, np.float32)
        noisy.chunks[index] = tensors | {output: values.reshape(tensors[output].shape)}
    return noisy
