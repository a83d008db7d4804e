"""Structured pruning of a float ONNX or TFLite file, without labels or gradients."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.layer_patterns import match_excluded_nodes
from trimkit.algorithms.pruning.channel_allocation import allocate_widths
from trimkit.algorithms.pruning.channel_analysis import (
    ChannelAnalysis,
    NoPrunableChannelsError,
    filter_valid_groups,
    select_trial_channels,
)
from trimkit.algorithms.pruning.channel_ranking import CovarianceSettings, PrunableLayer, RemovedChannels
from trimkit.algorithms.pruning.channel_tracing import TracedGroup
from trimkit.algorithms.pruning.graph_cost import CostUnit, GraphCost
from trimkit.algorithms.pruning.graph_probes import GraphProbes, drop_empty_biases
from trimkit.algorithms.pruning.graph_refit import MAX_ROW_COUNT, GraphRefitter
from trimkit.algorithms.pruning.graph_structure import GraphStructure
from trimkit.algorithms.pruning.graph_sweep import SegmentedGraph
from trimkit.algorithms.quantization.graph import ModelGraph
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.core.signature import Signature
from trimkit.formats.comparison import Tolerance, verify_equivalence
from trimkit.formats.model_file import ModelFile
from trimkit.formats.registry import detect_format, get_graph_format, get_graph_slicer
from trimkit.stages.prune.file_samples import PruningSamples
from trimkit.stages.quantize.calibration_data import MASK_INPUT_NAME
from trimkit.stages.samples import LazySamples
from trimkit.tasks.intermediate import is_intermediate_output

SLICING_TOLERANCE = Tolerance(absolute=1e-7, peak_relative=2e-4)


@dataclass(frozen=True)
class PrunedFile:
    path: Path
    cost_fraction: float
    divergence: float
    """`OutputDivergence` from the original file, measured on samples that no weight was fitted to."""
    description: str
    """What remains, such as "41 of 72 heads, 5,120 of 19,200 channels"."""


class FilePruner:
    """Analyzes a float file once, and then writes pruned and refitted copies of any cost.

    The pruned files have the inputs, outputs and signature of the original, and are ready for `open_graph`.
    """

    def __init__(
        self,
        path: Path,
        signature: Signature,
        samples: LazySamples,
        unit: CostUnit = "latency",
        exclude: Sequence[str] = (),
        effort: float = 1,
        can_remove_blocks: bool = True,
        seed: int = 0,
    ) -> None:
        """`path` is a normalized file, as the convert stage writes it. Raises `NoPrunableChannelsError`.

        `samples` are channels-last, such as `select_pruning_samples` returns. As many are read as fit a
        compute budget, which is proportional to `effort`.
        """
        self._format, self._signature = detect_format(path), signature
        graph = get_graph_format(self._format).open_graph(path, signature)
        self._samples = PruningSamples(graph, signature, samples, effort)
        slicer = get_graph_slicer(self._format)
        self._structure = structure = GraphStructure(graph, slicer, self._samples.shapes)
        excluded = match_excluded_nodes(graph, list(exclude))
        self._traced_groups = filter_valid_groups(self._list_candidates(excluded), self._is_removal_exact)
        if not self._traced_groups:
            raise NoPrunableChannelsError
        self._groups = [traced.group for traced in self._traced_groups]
        blocks = structure.find_blocks(self._traced_groups, excluded) if can_remove_blocks else {}
        batch_size, counts = self._samples.traced_batch_size, self._get_position_counts(unit)
        self.cost = GraphCost(structure, self._traced_groups, unit, batch_size, blocks, counts)
        """Maps group widths to the remaining fraction of the cost. `cost.minimum` is the lowest."""
        self._analyze_graph(graph, blocks.keys(), np.random.default_rng(seed))
        self._measurements: dict[float, float] = {}
        """The ratio of measured to predicted divergence, by the cost of each written file."""
        self.select_widths = cache(self._allocate_widths)
        """Maps a fraction of the cost to the width of each group."""

    def _analyze_graph(
        self, graph: ModelGraph, block_groups: Collection[int], rng: np.random.Generator
    ) -> None:
        structure, signature, samples = self._structure, self._signature, self._samples
        layers = {
            name: PrunableLayer(x, 1, True, np.ones(len(x.weight), np.float32))
            for name, x in graph.layers.items()
        }
        settings = CovarianceSettings(max_rows_per_batch=2 * MAX_ROW_COUNT)
        self._analysis = ChannelAnalysis(layers, self._groups, settings)
        names = [node.name for node in graph.nodes if node.name in self._analysis.consumers]
        segments = SegmentedGraph(graph, names)
        specs = {i: x for i, x in enumerate(signature.outputs) if not is_intermediate_output(x, signature)}
        self._probes = GraphProbes(structure, segments, samples.held_out, specs, samples.is_batch_free)
        input_names = dict(zip((spec.name for spec in signature.inputs), graph.inputs, strict=True))
        self._refitter = GraphRefitter(structure, samples.fitting, names, input_names.get(MASK_INPUT_NAME))
        first_position_weights = self._probes.measure_first_position_weights(names, rng)
        self._refitter.record_targets(segments, self._analysis, first_position_weights, rng)
        self._sensitivities = self._probes.measure_sensitivities(self._analysis, self._groups, block_groups)

    def _allocate_widths(self, fraction: float) -> tuple[int, ...]:
        return tuple(allocate_widths(self.cost, self._sensitivities, fraction).tolist())

    def _sum_sensitivities(self, widths: Sequence[int]) -> float:
        """The errors of different groups are correlated, so their magnitudes add up."""
        pairs = zip(self._sensitivities, widths, strict=True)
        return sum(math.sqrt(curve[-1 - width]) for curve, width in pairs) ** 2

    def estimate_divergence(self, fraction: float) -> float:
        """Predict `PrunedFile.divergence` without running the model. Each written file improves this."""
        widths = self.select_widths(fraction)
        costs = sorted(self._measurements)
        log_ratios = [math.log(self._measurements[cost]) for cost in costs]
        log_ratio = np.interp(self.cost(np.array(widths)), costs, log_ratios) if costs else 0
        return math.exp(log_ratio) * self._sum_sensitivities(widths)

    def write_pruned_file(self, fraction: float, path: Path) -> PrunedFile:
        """Write the most accurate file within `fraction` of the cost, or else the cheapest one."""
        return self.write_widths(self.select_widths(fraction), path)

    def write_widths(self, widths: Sequence[int], path: Path) -> PrunedFile:
        pruned, removed, emptied = self.prune_graph(widths)
        file = self._write_verified_file(pruned, removed, emptied, path)
        outputs = [file.predict_outputs(batch) for batch in self._samples.held_out_batches]
        cost, divergence = self.cost(np.array(widths)), self._probes.compute_divergence(outputs)
        if divergence > 0 and (predicted := self._sum_sensitivities(widths)) > 0:
            self._measurements[cost] = divergence / predicted
        return PrunedFile(path, cost, divergence, self.describe_widths(widths))

    def prune_graph(
        self, widths: Sequence[int], should_refit: bool = True
    ) -> tuple[ModelGraph, RemovedChannels, dict[str, LinearLayer]]:
        """Return the refitted graph, what it lacks, and the compensated consumers at their full size."""
        channels = self._analysis.select_removed_channels(widths)
        removed = RemovedChannels.from_groups(self._groups, channels)
        layers = drop_empty_biases(self._analysis.eliminate_channels(channels))
        pruned = self._structure.remove_channels(self._traced_groups, channels, layers)
        if layers and should_refit:
            sums = self._structure.residual_sums
            constants = {
                sums[name].branch: layers[name].bias
                for name in (layers.keys() - pruned.layers.keys()) & sums.keys()
            }
            self._refitter.refit_layers(pruned, removed, constants)
        return pruned, removed, layers

    def describe_widths(self, widths: Sequence[int]) -> str:
        is_head = np.array([group.has_heads for group in self._groups])
        parts = [
            f"{np.sum(widths, where=mask):,} of {self.cost.full_widths.sum(where=mask):,} {noun}"
            for noun, mask in (("attention heads", is_head), ("prunable channels", ~is_head))
            if mask.any()
        ]
        block_count = list(widths).count(0)
        blocks = f", without {block_count} residual block{'s' * (block_count > 1)}" if block_count else ""
        return " and ".join(parts) + blocks

    def _get_position_counts(self, unit: CostUnit) -> dict[str, int]:
        return {}

    def _list_candidates(self, excluded: frozenset[str]) -> list[TracedGroup]:
        return self._structure.trace_groups(excluded)

    def _is_removal_exact(self, traced_groups: list[TracedGroup]) -> bool:
        try:
            self._verify_trial_removal(traced_groups)
        except MemoryError, OSError:
            raise
        except Exception:  # Each runtime and framework has its own exceptions for a wrong shape.
            return False
        return True

    def _verify_trial_removal(self, traced_groups: list[TracedGroup]) -> None:
        groups = [traced.group for traced in traced_groups]
        channels = select_trial_channels(groups)
        pruned = self._structure.remove_channels(traced_groups, channels, {})
        with TemporaryDirectory() as directory:
            path = Path(directory, f"model.{self._format}")
            self._write_verified_file(pruned, RemovedChannels.from_groups(groups, channels), {}, path)

    def _write_verified_file(
        self, pruned: ModelGraph, removed: RemovedChannels, layers: Mapping[str, LinearLayer], path: Path
    ) -> ModelFile:
        """Write `pruned`, and verify it against the original graph with zeros for the removed weights."""
        path.write_bytes(pruned.serialize(QuantizationPlan()))
        get_graph_format(self._format).normalize_graph(path, self._signature)
        file, masked = (
            ModelFile(path, self._signature),
            self._structure.mask_channels(removed, {**layers, **pruned.layers}),
        )
        with TemporaryDirectory() as directory:
            (masked_path := Path(directory, path.name)).write_bytes(masked.serialize(QuantizationPlan()))
            reference = ModelFile(masked_path, self._signature)
        message = "the pruned file differs from the masked original"
        verify_equivalence(reference, file, self._samples.check_batch, SLICING_TOLERANCE, message)
        return file
