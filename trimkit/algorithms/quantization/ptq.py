"""Post-training quantization for `effort: best`: range search, equalization, mixed precision and GPTQ."""

from collections.abc import Container, Mapping
from functools import partial

import numpy as np

from trimkit.algorithms.quantization.activation_plan import ActivationPlan
from trimkit.algorithms.quantization.assignment import assign_precisions, find_source_tensor
from trimkit.algorithms.quantization.calibration import equalization, range_search, statistics
from trimkit.algorithms.quantization.calibration.channel_scales import compute_channel_scales
from trimkit.algorithms.quantization.graph import OperatorRole
from trimkit.algorithms.quantization.mixed_precision import sensitivity
from trimkit.algorithms.quantization.mixed_precision.latency_model import LatencyModel
from trimkit.algorithms.quantization.mixed_precision.search import MixedPrecisionSearch, PrecisionConfig
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.algorithms.quantization.plan_evaluator import PlanEvaluator
from trimkit.algorithms.quantization.planner import QuantizationPlanner, QuantizationResult
from trimkit.core import progress
from trimkit.core.parallel import parallel_map
from trimkit.core.results import SensitivityRecord

MAX_FLOAT_WEIGHT_COUNT = 2000
"""A larger layer stores integer weights even if it computes in float."""
MAX_SEARCHED_MAGNITUDE = 1e18
"""The range search squares values in float32. Only attention masks are larger."""
MAX_SECOND_FIT_NANOSECONDS = 0.3e9
"""If a pass over the samples is faster than this, the model is also fitted without equalization.
A slower model gets that second fit only if the first is worse than min/max."""


class PostTrainingQuantizer:
    def __init__(self, planner: QuantizationPlanner, evaluator: PlanEvaluator) -> None:
        self.planner, self.executor, self.evaluator = planner, planner.executor, evaluator
        executor, supports_scales = self.executor, planner.graph.supports_channel_scales
        fixed_layers = equalization.find_shared_layers(executor) | planner.excluded_nodes
        is_int16 = planner.settings.activation_bits == 16
        # A 16-bit hard-swish multiplies its input by a constant, which can hold channel scales at no cost.
        gated_ops = ("hard_swish",) if is_int16 else ()
        assignment = assign_precisions(executor, planner.excluded_nodes, planner.settings.full_integer)
        self.groups = [
            group
            for group in equalization.find_groups(executor, fixed_layers, gated_ops)
            if not group.scaled_nodes
            or (supports_scales and (group.is_foldable or not planner.settings.full_integer))
            if not group.is_patch_embedding
            or assignment.integer_nodes.isdisjoint(x.name for x in group.scaled_consumers)
            if not (group.gated_nodes and group.axes.keys() & planner.int8_only_tensors)
        ]
        axes = {name: axis for group in self.groups for name, axis in group.axes.items()}
        progress.report_progress(0, 1, "observing ranges")
        self.statistics = statistics.collect_statistics(executor, planner.sample_indices, axes)
        planner.ranges = statistics.get_ranges(self.statistics)
        compute_scales = partial(
            compute_channel_scales,
            executor,
            self.statistics,
            planner.weight_quant_max,
            planner.per_tensor_layers,
            2 ** max(planner.settings.activation_bits, 8) - 1,
            is_int16 or planner.is_portable,
        )
        self.channel_scales = list(parallel_map(compute_scales, self.groups))
        self._qparams_cache: dict[tuple[str, bool, int], QuantizationParameters] = {}

        progress.report_progress(0, 1, "measuring sensitivity")
        self._float_latency = LatencyModel().estimate_float_latency(executor)
        quantized_tensors = planner.assign_precisions().quantized_tensors
        trial_count = len({find_source_tensor(executor, name) for name in quantized_tensors})
        sample_count = sensitivity.choose_sample_count(trial_count, self._float_latency)
        # A small batch spends its time on reading the weights, so samples of one size go together.
        trial_indices = np.concatenate(executor.samples.group_by_size(evaluator.fit_indices))[:sample_count]
        self.precision_search = MixedPrecisionSearch(
            planner, self.groups, self._measure_sensitivities, trial_indices
        )

    def _measure_sensitivities(
        self, config: PrecisionConfig, tensors: set[str], indices: np.ndarray
    ) -> dict[str, float]:
        activation_plan, divergence = self._plan_activations(config), self.evaluator.divergence
        return sensitivity.measure_sensitivities(self.executor, indices, activation_plan, tensors, divergence)

    def _plan_activations(self, config: PrecisionConfig, is_equalized: bool = True) -> ActivationPlan:
        executor = self.executor
        assignment = self.planner.assign_precisions(config.list_float_nodes(self.groups))
        groups, channel_scales = [], {}
        for index, (group, scales) in enumerate(zip(self.groups, self.channel_scales, strict=True)):
            is_selected = index in config.runtime_scaled_groups or (is_equalized and group.is_foldable)
            # A scaled ReLU6 clips early, which is harmless only where quantization clips there anyway.
            preserves_clipping = all(
                assignment.has_quantized_output(node) and node.role != OperatorRole.DATA_MOVEMENT
                for name in group.axes
                if (node := executor.producers[name]).clip and np.isfinite(node.clip[1])
            )
            if is_selected and preserves_clipping:
                groups.append(group)
                for name, axis in group.axes.items():
                    rank = len(executor.shapes[name])
                    channel_scales[name] = scales.reshape(-1, *[1] * (rank - 1 - axis % rank))
        searched = parallel_map(partial(self._search_qparams, config, channel_scales), executor.shapes)
        qparams = self.planner.constrain_qparams(
            assignment, dict(zip(executor.shapes, searched, strict=True))
        )
        return ActivationPlan(assignment, qparams, channel_scales, groups)

    def _search_qparams(
        self, config: PrecisionConfig, channel_scales: Mapping[str, np.ndarray], name: str
    ) -> QuantizationParameters:
        bits = self.planner.get_activation_bits(name, config.int16_tensors)
        if not np.abs(bounds := self.planner.ranges[name]).max() < MAX_SEARCHED_MAGNITUDE:
            return range_search.compute_qparams(*bounds, max(bits, 8))
        if (key := (name, name in channel_scales, bits)) not in self._qparams_cache:
            scales = channel_scales[name].ravel() if name in channel_scales else None
            self._qparams_cache[key] = range_search.search_qparams(
                self.executor, name, self.statistics[name], scales, bits
            )
        return self._qparams_cache[key]

    def fit_plan(self, config: PrecisionConfig) -> QuantizationResult:
        """Return the plan for `config`, or the min/max plan if that diverges less on the held-out samples."""
        min_max = self.planner.plan_min_max()
        fitted = self._fit_weights(self._plan_activations(config))
        sqnr_db = {record["layer"]: record["sqnr_db"] for record in fitted.sensitivity}
        records = self.summarize_sensitivity(sqnr_db, min_max.integer_nodes)
        results = [fitted, QuantizationResult(min_max, records)]
        divergences = [self.evaluator.compute_divergence(result.plan) for result in results]
        is_fast = self._float_latency * len(self.evaluator.fit_indices) < MAX_SECOND_FIT_NANOSECONDS
        if any(group.is_foldable for group in self.groups) and (is_fast or divergences[0] > divergences[1]):
            results.append(self._fit_weights(self._plan_activations(config, is_equalized=False)))
            divergences.append(self.evaluator.compute_divergence(results[-1].plan))
        return results[divergences.index(min(divergences))]

    def _fit_weights(self, activation_plan: ActivationPlan) -> QuantizationResult:
        planner, integer_nodes = self.planner, activation_plan.assignment.integer_nodes
        quant_max = {
            name: layer_quant_max
            for name, layer_quant_max in planner.select_quant_max(integer_nodes).items()
            if name in integer_nodes or planner.graph.layers[name].weight.size > MAX_FLOAT_WEIGHT_COUNT
        }
        reconstruction = planner.create_reconstruction(activation_plan, quant_max)
        weights = reconstruction.fit_weights(self.evaluator.fit_indices)
        plan = planner.compress_constants(activation_plan.create_plan(weights))
        return QuantizationResult(plan, self.summarize_sensitivity(reconstruction.sqnr_db, integer_nodes))

    def summarize_sensitivity(
        self, sqnr_db: Mapping[str, float] | None = None, integer_nodes: Container[str] = ()
    ) -> list[SensitivityRecord]:
        """Return each node's fraction of the sensitivity. A graph input counts toward its first consumer."""
        executor, sensitivities = self.executor, self.precision_search.sensitivities
        fractions, total = dict.fromkeys(executor.graph.layers, 0.0), sum(sensitivities.values()) or 1
        for name, divergence in sensitivities.items():
            producer = executor.producers.get(name)
            node = producer if producer and producer.op != "channel_scale" else executor.consumers[name][0]
            fractions[node.name] = fractions.get(node.name, 0) + divergence / total
        return [
            SensitivityRecord(
                layer=node.name,
                sqnr_db=(sqnr_db or {}).get(node.name, 0),
                harm_share=fractions[node.name],
                left_float=node.name not in integer_nodes,
            )
            for node in executor.graph.nodes
            if node.name in fractions
        ]
