"""Searches for the fastest plan that passes the accuracy check, falling back to higher precisions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import dropwhile
from typing import NamedTuple, Self

import numpy as np

from trimkit.algorithms.bisection import find_first_passing
from trimkit.algorithms.layer_patterns import get_layer_name
from trimkit.algorithms.quantization.calibration.input_columns import has_raw_input_columns
from trimkit.algorithms.quantization.learned_parameters import LearnedParameters
from trimkit.algorithms.quantization.mixed_precision.search import PrecisionConfig
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.algorithms.quantization.plan_evaluator import PlanEvaluator
from trimkit.algorithms.quantization.planner import QuantizationPlanner, QuantizationResult
from trimkit.algorithms.quantization.ptq import PostTrainingQuantizer
from trimkit.core import progress
from trimkit.core.errors import StageError
from trimkit.core.results import SensitivityRecord
from trimkit.options.quantize import QuantizeOptions
from trimkit.stages.quantize.accuracy_check import AccuracyCheck

MAX_PHASE_LENGTH = 7
MAX_FLOAT_WEIGHT_FRACTION = 1 / 3
"""With more float32 weights beside the int8 ones, a float16 file is smaller."""
RANKING_SAMPLE_COUNT = 16


class PlanCandidate(NamedTuple):
    create: Callable[[], QuantizationResult]
    requires_proof: bool = False
    """Whether it is less accurate than the default, so that only a proven `max_drop` admits it."""

    @classmethod
    def from_plan(cls, plan: QuantizationPlan) -> Self:
        return cls(partial(QuantizationResult, plan))


class PlanSearch:
    def __init__(
        self,
        planner: QuantizationPlanner,
        check: AccuracyCheck,
        options: QuantizeOptions,
        learned: LearnedParameters | None,
    ) -> None:
        """The probe of `learned` is in the graph's layout."""
        self._planner, self._check, self._options, self._learned = planner, check, options, learned
        self._sensitivity: list[SensitivityRecord] = []
        self._violations: list[str] = []
        """The first violation of each rejected candidate."""

    def find_plan(self) -> QuantizationResult:
        for candidates in self._list_phases():
            if result := find_first_passing(candidates, self._try_candidate):
                if self._violations:
                    precision = self._describe_fallback(result.plan)
                    progress.add_note(
                        f"fell back to {precision}. With the first plan, {self._violations[0]}."
                    )
                return replace(result, sensitivity=result.sensitivity or self._mark_float_layers(result.plan))
        raise self._create_error()

    def _describe_fallback(self, plan: QuantizationPlan) -> str:
        if not (self._can_widen_activations and plan.has_16_bit_activations):
            return "a higher precision"
        count = sum(qparams.bits == 16 for qparams in plan.qparams.values())
        return f"int16 for {count} of {len(plan.qparams)} tensors, which needs a runtime with 16x8 kernels"

    def _try_candidate(self, candidate: PlanCandidate) -> QuantizationResult | None:
        result = candidate.create()
        progress.report_progress(0, 1, "checking fidelity")
        violations = self._check.find_violations(result.plan, candidate.requires_proof)
        if not candidate.requires_proof:
            self._violations += violations[:1]
        return None if violations else result

    def _mark_float_layers(self, plan: QuantizationPlan) -> list[SensitivityRecord]:
        records = self._sensitivity
        return [{**record, "left_float": record["layer"] not in plan.integer_nodes} for record in records]

    def _list_phases(self) -> Iterator[list[PlanCandidate]]:
        """Yield lists of candidates, from the fastest to the most accurate. Each list is bisected."""
        options, planner = self._options, self._planner
        if options.mode in ("static", "qat"):
            yield from self._list_static_phases()
        elif options.mode == "dynamic":
            yield [PlanCandidate.from_plan(self._plan_weights(is_dynamic=True))]
        elif options.mode == "weights" and options.is_low_bit:
            yield [PlanCandidate.from_plan(self._plan_weights())]
        if options.is_low_bit and not self._learned:
            bits = max(options.activation_bits, 8)
            self._options = options.model_copy(update={"weight_bits": 8, "activation_bits": bits})
            settings = replace(planner.settings, weight_bits=8, activation_bits=bits)
            self._planner = QuantizationPlanner(planner.executor, settings)
            yield from self._list_phases()
        elif not (options.full_integer or options.is_low_bit):
            if options.mode != "float16":
                yield from self._list_weight_phases(self._plan_weights(), MAX_FLOAT_WEIGHT_FRACTION)
            yield from self._list_weight_phases(planner.plan_float16(), 1)

    def _list_static_phases(self) -> Iterator[list[PlanCandidate]]:
        planner, learned = self._planner, self._learned
        if learned:
            yield [PlanCandidate.from_plan(planner.plan_learned(learned))]
        elif self._options.effort == "fast":
            yield [PlanCandidate.from_plan(planner.plan_min_max())]
        quantizer = PostTrainingQuantizer(planner, self._evaluator)

        def fit_config(config: PrecisionConfig) -> QuantizationResult:
            if learned:
                float_nodes = config.list_float_nodes(quantizer.groups)
                return QuantizationResult(planner.plan_learned(learned, float_nodes, config.int16_tensors))
            return quantizer.fit_plan(config)

        default = PrecisionConfig() if learned else quantizer.precision_search.select_default_config()
        if default != PrecisionConfig() and self._check.can_resolve_max_drop:
            yield [PlanCandidate(partial(fit_config, PrecisionConfig()), requires_proof=True)]
            configs = [entry.config for entry in quantizer.precision_search]
            faster = _subsample_geometrically(configs[1 : configs.index(default)])
            yield [PlanCandidate(partial(fit_config, config), requires_proof=True) for config in faster]
        if not learned:
            yield [PlanCandidate(partial(fit_config, default))]
        remaining = dropwhile(lambda entry: entry.config != default, quantizer.precision_search)
        configs = [entry.config for entry in remaining if entry.integer_fraction]
        self._sensitivity = quantizer.summarize_sensitivity()
        yield [PlanCandidate(partial(fit_config, config)) for config in _subsample_geometrically(configs[1:])]
        if self._can_widen_activations:
            configs = _subsample_geometrically(quantizer.precision_search.list_int16_configs())
            yield [PlanCandidate(partial(fit_config, config)) for config in configs]

    @property
    def _can_widen_activations(self) -> bool:
        options = self._options
        return options.full_integer and options.activation_bits == 8 and self._planner.graph.has_int16_kernels

    def _list_weight_phases(
        self, plan: QuantizationPlan, max_float_fraction: float
    ) -> Iterator[list[PlanCandidate]]:
        """Yield `plan`, then the same with increasingly many of its most sensitive weights in float32."""
        yield [PlanCandidate.from_plan(plan)]
        sizes = self._planner.count_weights()
        names = [*plan.weights, *plan.constant_dtypes]
        chunk_count = -(-RANKING_SAMPLE_COUNT // self._planner.executor.chunk_size)
        divergences = {
            name: self._evaluator.compute_divergence(plan.select_nodes({name}), chunk_count) for name in names
        }
        names.sort(key=lambda name: -divergences[name] / sizes[name] ** 0.5)
        fractions = np.cumsum([sizes[name] for name in names]) / max(sum(sizes.values()), 1)
        counts = _subsample_geometrically(
            [index + 1 for index in range(len(names) - 1) if fractions[index] <= max_float_fraction]
        )
        yield [PlanCandidate.from_plan(plan.select_nodes(set(names[count:]))) for count in counts]

    @cached_property
    def _evaluator(self) -> PlanEvaluator:
        return PlanEvaluator(self._planner)

    def _plan_weights(self, is_dynamic: bool = False) -> QuantizationPlan:
        planner = self._planner
        rounded = planner.plan_weight_only(is_dynamic)
        if not planner.settings.has_data or (self._options.effort == "fast" and not self._violations):
            return rounded
        fitted = planner.plan_weight_only(is_dynamic, self._evaluator.fit_indices)
        return min(fitted, rounded, key=self._evaluator.compute_divergence)

    def _create_error(self) -> StageError:
        options = self._options
        worst = sorted(self._sensitivity, key=lambda record: -record["harm_share"])[:3]
        layers = ", ".join(
            f"{get_layer_name(record['layer'])} ({record['harm_share']:.0%} of the error)" for record in worst
        )
        has_raw_columns = options.full_integer and (
            self._planner.unnormalized_layers or has_raw_input_columns(self._planner.executor)
        )
        suggestions = {
            "`full_integer: false`": options.full_integer,
            "a model that takes normalized inputs, since one int8 scale cannot hold its raw columns": (
                has_raw_columns
            ),
            "`activation_bits: 16`, which also widens the inputs and outputs": self._can_widen_activations,
            "more `weight_bits` or `activation_bits`": self._learned and options.is_low_bit,
            "`mode: qat`": options.mode == "static" and (options.full_integer or options.is_low_bit),
            "a larger `max_drop`" if options.max_drop is not None else "`max_drop`": not options.data_free,
        }
        return StageError(
            f"no quantized file passes the fidelity check. With the last plan, {self._violations[-1]}. "
            + (f"Worst layers: {layers}. " if worst else "")
            + f"Try {'; '.join(text for text, applies in suggestions.items() if applies) or 'real data'}."
        )


def _subsample_geometrically[Item](items: list[Item]) -> list[Item]:
    """Return at most `MAX_PHASE_LENGTH` of `items`, most densely at the start."""
    positions = np.geomspace(1, len(items), MAX_PHASE_LENGTH) if items else ()
    return [items[position - 1] for position in sorted({round(position) for position in positions})]
