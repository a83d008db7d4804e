"""Combines the metrics of a model's outputs."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from trimkit.core.results import LOWER_IS_BETTER_METRICS, Metrics


def select_worst_metrics(outputs: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the worst value of each metric among the `outputs` that have it, or else None."""
    outputs = list(outputs)
    return {
        name: _select_worst(name, [output.get(name) for output in outputs])
        for name in Metrics.__annotations__
    }


def _select_worst(name: str, values: list[Any]) -> Any:
    values = [value for value in values if value is not None]
    if not values:
        return None
    if isinstance(values[0], list):
        return list(dict.fromkeys(item for value in values for item in value))
    if isinstance(values[0], dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _select_worst(name, [value.get(key) for value in values]) for key in keys}
    if any(map(math.isnan, values)):
        return math.nan
    return max(values) if name in LOWER_IS_BETTER_METRICS else min(values)
