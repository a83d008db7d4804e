"""The results of inspecting a model file, and their summary statistics."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trimkit.core.results import Histogram, LayerInfo


@dataclass(frozen=True)
class ModelInfo:
    layers: list[tuple[LayerInfo, np.ndarray]]
    """Each layer with its dequantized weights, which are empty for a product of two activations."""
    float_operators: list[str]


def create_layer_info(name: str, kind: str, weights: np.ndarray, macs: int, is_integer: bool) -> LayerInfo:
    sparsity = float(1 - np.count_nonzero(weights) / weights.size) if weights.size else 0.0
    return LayerInfo(
        name=name, kind=kind, weights=weights.size, sparsity=sparsity, macs=int(macs), integer=is_integer
    )


def summarize_layers(model_info: ModelInfo) -> dict[str, Any]:
    """Return the per-model totals of results.json."""
    layers = [layer for layer, _ in model_info.layers]
    weight_count = sum(layer["weights"] for layer in layers)
    macs = sum(layer["macs"] for layer in layers)
    return {
        "sparsity": sum(layer["sparsity"] * layer["weights"] for layer in layers) / max(weight_count, 1),
        "macs": macs,
        "integer_share": sum(layer["macs"] for layer in layers if layer["integer"]) / max(macs, 1),
        "layers": layers,
        "float_operators": model_info.float_operators,
    }


def compute_weight_histogram(arrays: Iterable[np.ndarray], bin_count: int = 101) -> Histogram | None:
    arrays = [array for array in arrays if array.size]
    if not arrays:
        return None
    max_abs = max(float(np.abs(array).max()) for array in arrays) or 1.0
    if not math.isfinite(max_abs):
        return None
    counts = np.sum([np.histogram(array, bin_count, (-max_abs, max_abs))[0] for array in arrays], axis=0)
    edges = np.linspace(-max_abs, max_abs, bin_count + 1).round(6)
    return Histogram(edges=edges.tolist(), counts=counts.tolist())
