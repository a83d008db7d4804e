"""The layers of a native `.keras` file, for inspection."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from trimkit.adapters.keras import provider
from trimkit.adapters.keras.backend import keras
from trimkit.adapters.keras.hooks import LayerCall, intercept_calls
from trimkit.adapters.keras.model import unroll_recurrent_layers
from trimkit.adapters.keras.pruning import kernels
from trimkit.adapters.keras.traversal import get_variable_owners
from trimkit.core.results import LayerInfo
from trimkit.core.signature import Signature


def describe_layers(path: Path, signature: Signature) -> list[tuple[LayerInfo, np.ndarray]]:
    """Return the `LayerInfo` and the weights of each convolution, dense and recurrent kernel."""
    model = provider.load_native_model(path, signature)
    variables = kernels.find_kernel_variables(model.network)
    owners = get_variable_owners(model.network)
    position_counts: Counter[int] = Counter()

    def count_positions(call: LayerCall) -> Any:
        outputs = call.run()
        x, y = (keras.tree.flatten(tensors)[0] for tensors in ((call.args, call.kwargs), outputs))
        position_counts[id(call.layer)] += _count_positions(call.layer, x.shape, y.shape)
        return outputs

    layers = [owners[id(kernel.variable)] for kernel in variables.values()]
    with intercept_calls(layers, count_positions), unroll_recurrent_layers(model.network, math.inf):
        model.forward(signature.create_example_inputs(1))
    descriptions = []
    for name, kernel in variables.items():
        layer, weights = owners[id(kernel.variable)], kernel.read_weight()
        info = LayerInfo(
            name=name,
            kind="depthwise" if kernel.is_depthwise else _get_layer_kind(layer, weights),
            weights=weights.size,
            sparsity=float(np.mean(weights == 0)),
            macs=weights.size * position_counts[id(layer)],
            integer=False,
        )
        descriptions.append((info, weights))
    return descriptions


def _count_positions(layer: Any, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> int:
    """Return the number of multiplications per weight in one call."""
    if isinstance(layer, keras.layers.EinsumDense):  # Each axis occurs in two of the three tensors.
        return math.isqrt(math.prod(input_shape) * math.prod(output_shape) // math.prod(layer.kernel.shape))
    shape = input_shape if type(layer).__name__.endswith("Transpose") else output_shape
    return math.prod(shape) // shape[1 if getattr(layer, "data_format", "") == "channels_first" else -1]


def _get_layer_kind(layer: Any, weights: np.ndarray) -> str:
    if hasattr(layer, "recurrent_kernel"):
        return "recurrent"
    return "conv" if hasattr(layer, "kernel_size") and weights.ndim > 2 else "dense"
