"""Access to the inputs and weights of a Keras model's convolution and dense layers, at any depth."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from trimkit.adapters.keras.backend import keras
from trimkit.adapters.keras.hooks import LayerCall, intercept_calls
from trimkit.adapters.keras.pruning.kernels import DEPTHWISE_TYPES, TRANSPOSED_TYPES, find_kernel_variables
from trimkit.adapters.keras.traversal import iterate_named_layers
from trimkit.algorithms.layer import LayerGeometry, LinearLayer
from trimkit.algorithms.pruning.channel_ranking import PrunableLayer
from trimkit.algorithms.pruning.transposed_convolution import (
    compute_transposed_geometry,
    insert_zeros,
    transpose_kernel,
)
from trimkit.core.signature import InputArrays

MIXING_TYPES = (keras.layers.Dense, keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
SEPARABLE_TYPES = (keras.layers.SeparableConv1D, keras.layers.SeparableConv2D)


class _StopForward(BaseException):
    """Ends a forward pass early. Keras would wrap a subclass of `Exception`."""


def list_kernel_names(path: str, layer: Any) -> list[str]:
    """Return the layer's kernel names in execution order. An unsupported layer has none."""
    if getattr(layer, "data_format", "channels_last") != "channels_last":
        return []
    if type(layer) in SEPARABLE_TYPES:
        return [f"{path}/depthwise_kernel", f"{path}/pointwise_kernel"]
    return [path] if type(layer) in MIXING_TYPES + DEPTHWISE_TYPES + TRANSPOSED_TYPES else []


class KerasLayerView:
    def __init__(self, model: Any) -> None:
        self.model, self.kernels = model, find_kernel_variables(model.network)
        layers = dict(iterate_named_layers(model.network))
        self._owners = {
            name: layer for path, layer in layers.items() for name in list_kernel_names(path, layer)
        }
        calls: list[tuple[str, Any, Any]] = []
        norms = {path: x for path, x in layers.items() if isinstance(x, keras.layers.BatchNormalization)}
        with _observe_calls(self._owners | norms, lambda *call: calls.append(call)):
            model.forward(model.signature.create_example_inputs(1))
        counts = Counter(name for name, _, _ in calls)
        scales = {id(x): _compute_channel_scale(norms[name]) for name, x, _ in calls if name in norms}
        self.layers = {
            name: self._describe_layer(name, inputs.shape, outputs.shape, scales.get(id(outputs)))
            for name, inputs, outputs in calls
            if name in self.kernels and counts[name] == 1
        }

    def _describe_layer(
        self, name: str, shape: tuple[int, ...], output_shape: tuple[int, ...], scale: np.ndarray | None
    ) -> PrunableLayer:
        weight, bias = self.kernels[name].read_weight(), self._get_bias(name)
        if isinstance(owner := self._owners[name], TRANSPOSED_TYPES):
            geometry = _get_transposed_geometry(owner, shape, output_shape)
            weight, position_count = transpose_kernel(weight), math.prod(shape[:-1])
        else:
            geometry = _get_geometry(name, owner, shape, weight)
            position_count = math.prod(geometry.compute_output_shape(tuple(shape)))
        zeros = np.zeros(len(weight), np.float32)
        return PrunableLayer(
            layer=LinearLayer(weight, zeros if bias is None else bias.numpy(), geometry),
            position_count=position_count,
            has_bias=bias is not None,
            channel_scale=scale if scale is not None and scale.shape == zeros.shape else zeros + 1,
        )

    def _get_bias(self, name: str) -> Any:
        return None if name.endswith("/depthwise_kernel") else self._owners[name].bias

    def record_inputs(self, names: Collection[str], batch: InputArrays) -> dict[str, np.ndarray]:
        recorded = {}

        def record(name: str, inputs: Any, outputs: Any) -> None:
            recorded[name] = np.asarray(inputs)
            if isinstance(owner := self._owners[name], TRANSPOSED_TYPES):
                recorded[name] = insert_zeros(recorded[name], owner.strides)
            if len(recorded) == len(names):
                raise _StopForward

        with _observe_calls({name: self._owners[name] for name in names}, record), suppress(_StopForward):
            self.model.forward(batch)
        return recorded

    def set_weights(self, name: str, layer: LinearLayer) -> None:
        is_transposed = isinstance(self._owners[name], TRANSPOSED_TYPES)
        weight = transpose_kernel(layer.weight) if is_transposed else layer.weight
        self.kernels[name].variable.assign(self.kernels[name].to_keras_layout(weight))
        if (bias := self._get_bias(name)) is not None:
            bias.assign(layer.bias)


create_layer_view = KerasLayerView


def _observe_calls(layers: Mapping[str, Any], observer: Callable[[str, Any, Any], None]) -> Any:
    """Return a context that calls `observer(name, input, output)` after each call of the named `layers`."""

    def run_layer(call: LayerCall) -> Any:
        layer, output, x = call.layer, call.run(), (*call.args, *call.kwargs.values())[0]
        for name in (name for name in layers if layers[name] is layer):
            if name.endswith("/pointwise_kernel"):
                arguments = layer.depthwise_kernel, layer.strides, layer.padding
                depthwise_output = keras.ops.depthwise_conv(x, *arguments, dilation_rate=layer.dilation_rate)
                observer(name, depthwise_output, output)
            else:
                observer(name, x, output)
        return output

    return intercept_calls(layers.values(), run_layer)


def _compute_channel_scale(norm: Any) -> np.ndarray:
    return (norm.gamma.numpy() if norm.scale else 1) / np.sqrt(norm.moving_variance.numpy() + norm.epsilon)


def _get_transposed_geometry(
    layer: Any, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
) -> LayerGeometry:
    growths = np.subtract(output_shape[1:-1], np.multiply(input_shape[1:-1], layer.strides))
    spans = np.multiply(layer.dilation_rate, np.subtract(layer.kernel_size, 1)) + 1
    crops = np.maximum(spans - layer.strides - growths, 0) // 2 * (layer.padding == "same")
    return compute_transposed_geometry(
        layer.kernel_size, layer.dilation_rate, crops.tolist(), growths.tolist()
    )


def _get_geometry(name: str, layer: Any, shape: tuple[int, ...], weight: np.ndarray) -> LayerGeometry:
    kernel = weight.shape[1:-1]
    if not kernel:
        return LayerGeometry()
    strides = (1,) * len(kernel) if name.endswith("/pointwise_kernel") else tuple(layer.strides)
    dilations = tuple(layer.dilation_rate)
    padding = []
    for size, window, stride, dilation in zip(shape[1:-1], kernel, strides, dilations, strict=True):
        span = dilation * (window - 1)
        total = max((math.ceil(size / stride) - 1) * stride + span + 1 - size, 0)
        sides = {"valid": (0, 0), "same": (total // 2, total - total // 2), "causal": (span, 0)}
        padding.append(sides[layer.padding])
    return LayerGeometry(kernel, strides, dilations, tuple(padding), groups=shape[-1] // weight.shape[-1])
