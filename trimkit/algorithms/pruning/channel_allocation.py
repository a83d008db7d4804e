"""Chooses the width of each channel group that minimizes the output error within a cost budget.

`errors[group][n]` is the output error caused by removing n channels from a group.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.pruning.channel_ranking import ChannelGroup, PrunableLayer


@dataclass(frozen=True)
class AllocationSettings:
    multiple: int = 8
    """SIMD kernels process blocks of channels, so 21 channels are no faster than 24."""
    conv_multiple: int = 16
    """Both runtimes use wider blocks in convolutions where possible, so 24 channels are no faster than 32."""
    min_budget_utilization: float = 0.9
    """If `conv_multiple` uses less than this fraction of the budget, `multiple` replaces it."""

    def list_widths(self, width: int, block_size: int, allow_narrow: bool) -> np.ndarray:
        """Return a group's allowed widths in descending order. `allow_narrow` extends them down to 1."""
        if width < 2 * self.multiple:
            return np.arange(width, 0 if allow_narrow else min(width, 4) - 1, -1)
        narrow = [4, 2, 1] if allow_narrow else []
        return np.unique([width, *range(block_size, width, block_size), self.multiple, *narrow])[::-1]


DEFAULT_SETTINGS = AllocationSettings()


class CostTerm(NamedTuple):
    """A cost that is proportional to the kept outputs and to the kept inputs."""

    cost: float
    output_fractions: Sequence[float]
    """For each group, the fraction of the outputs that one of its channels makes up."""
    input_fractions: Sequence[float]

    @classmethod
    def from_layer(cls, cost: float, name: str, layer: LinearLayer, groups: Sequence[ChannelGroup]) -> Self:
        output_count, input_count = layer.weight.shape[0], layer.weight.shape[-1]
        return cls(
            cost,
            [group.outputs[name].shape[1] / output_count if name in group.outputs else 0 for group in groups],
            [group.inputs[name].shape[1] / input_count if name in group.inputs else 0 for group in groups],
        )


class WidthCost:
    """Maps group widths to the remaining fraction of the multiply-accumulates, or of the weights."""

    def __init__(
        self, layers: Mapping[str, PrunableLayer], groups: Sequence[ChannelGroup], count_weights: bool = False
    ) -> None:
        positions = {name: 1 if count_weights else entry.position_count for name, entry in layers.items()}
        self.is_spatial = [any(positions.get(name, 1) > 1 for name in group.outputs) for group in groups]
        terms = [
            CostTerm.from_layer(entry.layer.weight.size * positions[name], name, entry.layer, groups)
            for name, entry in layers.items()
        ]
        self._set_terms(terms, groups)

    def _set_terms(self, terms: Sequence[CostTerm], groups: Sequence[ChannelGroup]) -> None:
        self.full_widths = np.array([group.width for group in groups])
        costs, self._outputs, self._inputs = map(np.array, zip(*terms, strict=True))
        self._fractions = costs / costs.sum()

    def list_widths(
        self, group: int, conv_multiple: int, allow_narrow: bool, settings: AllocationSettings
    ) -> np.ndarray:
        """Return the allowed widths of `group` in descending order."""
        multiple = conv_multiple if self.is_spatial[group] else settings.multiple
        return settings.list_widths(int(self.full_widths[group]), multiple, allow_narrow)

    def __call__(self, widths: np.ndarray) -> float:
        outputs, inputs = self._compute_kept_fractions(widths)
        return float(self._fractions @ (outputs * inputs))

    def compute_marginal_costs(self, widths: np.ndarray) -> np.ndarray:
        outputs, inputs = self._compute_kept_fractions(widths)
        return (self._fractions * inputs) @ self._outputs + (self._fractions * outputs) @ self._inputs

    def _compute_kept_fractions(self, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        removed_counts = self.full_widths - widths
        return 1 - self._outputs @ removed_counts, 1 - self._inputs @ removed_counts

    @property
    def minimum(self) -> float:
        return self(np.ones_like(self.full_widths))


def allocate_widths(
    cost: WidthCost,
    errors: Sequence[np.ndarray],
    budget: float,
    weight_cost: WidthCost | None = None,
    settings: AllocationSettings = DEFAULT_SETTINGS,
) -> np.ndarray:
    """Return widths whose `cost` is at most `budget`, or the narrowest widths if none is.

    If `weight_cost` is given, minimize the total error divided by the remaining weight fraction, because
    fine-tuning recovers more accuracy with more weights.
    """

    def compute_objective(widths: np.ndarray) -> float:
        total = sum(curve[count] for curve, count in zip(errors, cost.full_widths - widths, strict=True))
        return total / weight_cost(widths) if weight_cost else total

    for conv_multiple in (settings.conv_multiple, settings.multiple):
        widths = _allocate_greedily(cost, errors, budget, conv_multiple, settings)
        if weight_cost:
            slopes = compute_objective(widths) * weight_cost.compute_marginal_costs(cost.full_widths)
            for factor in (1, 2, 4):
                penalized = [e + factor * s * np.arange(len(e)) for e, s in zip(errors, slopes, strict=True)]
                candidate = _allocate_greedily(cost, penalized, budget, conv_multiple, settings)
                widths = min(widths, candidate, key=compute_objective)
        if cost(widths) >= settings.min_budget_utilization * budget:
            break
    return widths


def _allocate_greedily(
    cost: WidthCost, errors: Sequence[np.ndarray], budget: float, multiple: int, settings: AllocationSettings
) -> np.ndarray:
    widths = cost.full_widths.copy()
    for allow_narrow in (False, True):
        choices = [cost.list_widths(group, multiple, allow_narrow, settings) for group in range(len(widths))]
        while cost(widths) > budget:
            error_per_saving = [
                _compute_marginal_error(cost, errors[group], widths, group, choices[group], saving)
                for group, saving in enumerate(cost.compute_marginal_costs(widths))
            ]
            group = int(np.argmin(error_per_saving))
            if np.isinf(error_per_saving[group]):
                break
            widths[group] = choices[group][choices[group] < widths[group]][0]
        if cost(widths) <= budget:
            break
    return _restore_channels(cost, errors, choices, widths, budget)


def _compute_marginal_error(
    cost: WidthCost, curve: np.ndarray, widths: np.ndarray, group: int, allowed: np.ndarray, saving: float
) -> float:
    """Return the minimum added error per saved cost over the narrower widths. `saving` is per channel."""
    full, width = cost.full_widths[group], widths[group]
    narrower = allowed[allowed < width]
    if not (len(narrower) and saving > 0):
        return np.inf
    savings = saving * (width - narrower)
    if not narrower[-1]:  # An empty group also saves the fixed costs of its block.
        savings[-1] = cost(widths) - cost(np.where(np.arange(len(widths)) == group, 0, widths))
    return float(np.min((curve[full - narrower] - curve[full - width]) / savings))


def _restore_channels(
    cost: WidthCost,
    errors: Sequence[np.ndarray],
    choices: list[np.ndarray],
    widths: np.ndarray,
    budget: float,
) -> np.ndarray:
    """Spend the unused budget on the groups whose error decreases most."""
    while True:
        best, best_reduction = None, -np.inf
        for group in np.flatnonzero(widths < cost.full_widths).tolist():
            wider, full = widths.copy(), cost.full_widths[group]
            wider[group] = choices[group][choices[group] > widths[group]][-1]
            reduction = errors[group][full - widths[group]] - errors[group][full - wider[group]]
            if reduction > best_reduction and cost(wider) <= budget:
                best, best_reduction = wider, reduction
        if best is None:
            return widths
        widths = best
