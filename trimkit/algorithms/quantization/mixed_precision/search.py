"""Greedy mixed-precision search: moves nodes to float in order of divergence reduction per added latency."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import or_
from typing import NamedTuple

import numpy as np

from trimkit.algorithms.quantization.assignment import find_source_tensor, find_value_consumers, split_blocks
from trimkit.algorithms.quantization.calibration.equalization import EqualizationGroup
from trimkit.algorithms.quantization.mixed_precision.latency_model import LatencyModel
from trimkit.algorithms.quantization.planner import QuantizationPlanner


@dataclass(frozen=True)
class MixedPrecisionTuning:
    fallback_threshold: float = 0.025
    """A model whose divergence is below this stays all-integer."""
    screening_fraction: float = 0.2
    """Of the trial samples. The others are measured only if these exceed half of `fallback_threshold`."""
    target_divergence: float = 0.006
    """Any other model falls back until it reaches this, as far as the latency cost is justified."""
    latency_exponent: float = 6
    """A fallback must cut the divergence by this many percent for each percent of added latency cost."""
    float_penalty_exponent: float = 0.2
    """Raises the latency cost of float MACs, because other processors gain more from integers than x86."""
    min_integer_fraction: float = 0.5
    """Of the MACs that could be integer. Only an accuracy limit pushes a file below it."""
    latency_model: LatencyModel = field(default_factory=LatencyModel)


DEFAULT_TUNING = MixedPrecisionTuning()


@dataclass(frozen=True)
class PrecisionConfig:
    """The differences from the all-integer model."""

    float_nodes: frozenset[str] = frozenset()
    runtime_scaled_groups: frozenset[int] = frozenset()
    """Indices of the groups that are equalized although they are not foldable."""
    int16_tensors: frozenset[str] = frozenset()
    """Source tensors, in the sense of `find_source_tensor`, that have 16 bits in an int8 model."""

    def list_float_nodes(self, groups: Sequence[EqualizationGroup]) -> frozenset[str]:
        scaled_groups = (groups[index] for index in self.runtime_scaled_groups)
        return self.float_nodes | {node.name for group in scaled_groups for node in group.scaled_nodes}


class PrecisionCandidate(NamedTuple):
    """A configuration with its estimates."""

    config: PrecisionConfig
    divergence: float
    latency: float
    """In nanoseconds."""
    integer_fraction: float
    latency_cost: float
    """The latency in milliseconds, with the penalty for float MACs."""


class MixedPrecisionSearch:
    def __init__(
        self,
        planner: QuantizationPlanner,
        groups: list[EqualizationGroup],
        measure_sensitivities: Callable[[PrecisionConfig, set[str], np.ndarray], dict[str, float]],
        trial_indices: np.ndarray,
        tuning: MixedPrecisionTuning = DEFAULT_TUNING,
    ) -> None:
        """`measure_sensitivities(config, tensors, indices)` returns the divergence due to each tensor."""
        self.planner, self.executor, self.groups, self.tuning = planner, planner.executor, groups, tuning
        self._measure_sensitivities = measure_sensitivities
        self._group_indices = {name: index for index, group in enumerate(groups) for name in group.axes}
        self._sources = {name: find_source_tensor(self.executor, name) for name in self.executor.shapes}
        self._blocks, excluded_nodes = split_blocks(self.executor), planner.excluded_nodes
        self._macs = {name: macs for name, macs in self.executor.macs.items() if name not in excluded_nodes}
        tensors = self._find_quantized_sources(PrecisionConfig())
        self._trial_indices = trial_indices
        self._measured_count = min(
            max(round(tuning.screening_fraction * len(trial_indices)), 2), len(trial_indices)
        )
        self.sensitivities = measure_sensitivities(
            PrecisionConfig(), tensors, trial_indices[: self._measured_count]
        )
        self._scaled_sensitivities: dict[str, float] = {}
        """The same with run-time channel scales."""

    def _measure_remaining_samples(self) -> None:
        if len(indices := self._trial_indices[self._measured_count :]):
            measured = self._measure_sensitivities(PrecisionConfig(), set(self.sensitivities), indices)
            weight, self._measured_count = len(indices) / len(self._trial_indices), len(self._trial_indices)
            for name, value in measured.items():
                self.sensitivities[name] += weight * (value - self.sensitivities[name])

    def _find_quantized_sources(self, config: PrecisionConfig) -> set[str]:
        assignment = self.planner.assign_precisions(config.list_float_nodes(self.groups))
        return {self._sources[name] for name in assignment.quantized_tensors}

    def _evaluate_config(self, config: PrecisionConfig) -> PrecisionCandidate:
        tuning, scaled_groups = self.tuning, config.runtime_scaled_groups
        assignment = self.planner.assign_precisions(config.list_float_nodes(self.groups))
        divergence = tuning.target_divergence / 4 + sum(
            self._scaled_sensitivities[name]
            if self._group_indices.get(name) in scaled_groups and name in self._scaled_sensitivities
            else self.sensitivities.get(name, 0)
            for name in sorted({self._sources[name] for name in assignment.quantized_tensors})
        )
        groups = [self.groups[index] for index in scaled_groups]
        latency = tuning.latency_model.estimate_latency(self.executor, assignment, groups)
        integer_macs = sum(count for name, count in self._macs.items() if name in assignment.integer_nodes)
        integer_fraction = integer_macs / (sum(self._macs.values()) or 1)
        latency_cost = latency / 1e6 / max(integer_fraction, 0.01) ** tuning.float_penalty_exponent
        return PrecisionCandidate(config, divergence, latency, integer_fraction, latency_cost)

    def _is_group_float(self, index: int, float_nodes: frozenset[str]) -> bool:
        """Return whether none of the group's tensors is quantized, so that equalizing it has no benefit."""
        return all(
            node.name in float_nodes
            for name in self.groups[index].axes
            for node in (self.executor.producers[name], *self.executor.consumers[name])
        )

    def _list_fallback_configs(self, config: PrecisionConfig) -> Iterator[PrecisionConfig]:
        executor, scaled_groups = self.executor, config.runtime_scaled_groups
        tensors = self._find_quantized_sources(config) & self.sensitivities.keys()
        ranked = sorted(tensors, key=lambda name: (-self.sensitivities[name], name))[:16]
        # A whole block in float needs no internal conversions, and is often no slower.
        blocks = [block for block in self._blocks if not block <= config.float_nodes]
        consumers = {node.name for name in ranked[:6] for node in find_value_consumers(executor, name)}
        node_sets = [*accumulate(blocks[:4], or_), *(block for block in blocks if block & consumers)]
        for float_nodes in dict.fromkeys(config.float_nodes | nodes for nodes in node_sets):
            useful_groups = (index for index in scaled_groups if not self._is_group_float(index, float_nodes))
            yield PrecisionConfig(float_nodes, frozenset(useful_groups))
        for name in ranked:
            nodes = {node.name for node in find_value_consumers(executor, name)}
            if (producer := executor.producers.get(name)) and not producer.supports_float_output:
                nodes.add(producer.name)
            yield PrecisionConfig(config.float_nodes | nodes, scaled_groups)
            if name in self._scaled_sensitivities and self._group_indices[name] not in scaled_groups:
                yield PrecisionConfig(config.float_nodes, scaled_groups | {self._group_indices[name]})

    def __iter__(self) -> Iterator[PrecisionCandidate]:
        """Yield candidates in order of decreasing divergence, starting with the all-integer one."""
        self._measure_remaining_samples()
        yield (current := self._evaluate_config(PrecisionConfig()))
        if self.planner.settings.full_integer:
            return
        unfoldable = frozenset(index for index, group in enumerate(self.groups) if not group.is_foldable)
        tensors = {
            name
            for name, value in self.sensitivities.items()
            if value > self.tuning.target_divergence / 100 and self._group_indices.get(name) in unfoldable
        }
        if tensors and not self._scaled_sensitivities:
            config = PrecisionConfig(runtime_scaled_groups=unfoldable)
            self._scaled_sensitivities = self._measure_sensitivities(config, tensors, self._trial_indices)
        for _ in range(100):
            divergence, cost = current.divergence, current.latency_cost
            by_benefit = {
                (divergence - option.divergence) / max(option.latency_cost - cost, cost / 500): option
                for option in map(self._evaluate_config, self._list_fallback_configs(current.config))
                if option.divergence < divergence * 0.995
            }
            if not by_benefit:
                return
            yield (current := by_benefit[max(by_benefit)])

    def list_int16_configs(self) -> list[PrecisionConfig]:
        """Return configurations in which the 1, 2, 3 and more most sensitive tensors have 16 bits.

        The graph's inputs and outputs keep their 8 bits, so that the file's interface does not change.
        """
        graph = self.executor.graph
        interface = {self._sources.get(name) for name in (*graph.inputs, *graph.outputs)}
        tensors = self.sensitivities.keys() - interface - self.planner.int8_only_tensors
        ranked = sorted(tensors, key=lambda name: (-self.sensitivities[name], name))
        return [PrecisionConfig(int16_tensors=frozenset(ranked[: index + 1])) for index in range(len(ranked))]

    def select_default_config(self) -> PrecisionConfig:
        """Return the best trade-off of divergence and latency among the candidates no slower than float."""
        tuning, is_low_bit = self.tuning, self.planner.settings.activation_bits < 8
        if not is_low_bit and sum(self.sensitivities.values()) >= tuning.fallback_threshold / 2:
            self._measure_remaining_samples()
        if is_low_bit or sum(self.sensitivities.values()) < tuning.fallback_threshold:
            return PrecisionConfig()
        float_latency = tuning.latency_model.estimate_float_latency(self.executor)
        candidates: list[PrecisionCandidate] = []
        for candidate in self:
            is_slow = candidates and candidate.latency > max(float_latency, candidates[0].latency)
            if is_slow or candidate.integer_fraction < tuning.min_integer_fraction:
                break
            candidates.append(candidate)
            if candidate.divergence < tuning.target_divergence:
                break
        candidates.sort(key=lambda entry: entry.divergence * entry.latency_cost**tuning.latency_exponent)
        return candidates[0].config if candidates else PrecisionConfig()
