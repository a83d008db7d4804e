"""Access to the inputs and weights of a PyTorch model's convolution and dense layers."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from trimkit.adapters.torch.model import TorchModel
from trimkit.adapters.torch.weights import get_kernel_parameters, to_array, to_tensor
from trimkit.algorithms.layer import LayerGeometry, LinearLayer
from trimkit.algorithms.pruning.channel_ranking import PrunableLayer
from trimkit.algorithms.pruning.transposed_convolution import (
    compute_transposed_geometry,
    insert_zeros,
    transpose_kernel,
)
from trimkit.core.signature import InputArrays

WEIGHTED_LAYER_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_TYPES = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
BatchNorm = nn.modules.batchnorm._BatchNorm


class StopForward(BaseException):
    """Ends a forward pass early. As a `BaseException`, it passes `except Exception` in user code."""


class TorchLayerView:
    def __init__(self, model: TorchModel) -> None:
        self.model = model
        modules = dict(model.network.named_modules())
        parameters = get_kernel_parameters(model.network)
        self._modules = {n: m for n, m in modules.items() if n in parameters and _is_standard_layer(m)}
        norms = {n: m for n, m in modules.items() if isinstance(m, BatchNorm) and m.running_var is not None}
        calls: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        example = model.signature.create_example_inputs(2)
        self._run_with_hooks(self._modules | norms, lambda *call: calls.append(call), example)
        counts = Counter(name for name, _, _ in calls)
        scales = {id(x): _compute_channel_scale(norms[name]) for name, x, _ in calls if name in norms}
        self.layers = {
            name: _describe_layer(self._modules[name], inputs.shape, outputs.shape, scales.get(id(outputs)))
            for name, inputs, outputs in calls
            if name in self._modules and counts[name] == 1
        }

    def record_inputs(self, names: Collection[str], batch: InputArrays) -> dict[str, np.ndarray]:
        recorded: dict[str, np.ndarray] = {}

        def record_input(name: str, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
            module = self._modules[name]
            values = (inputs if isinstance(module, nn.Linear) else inputs.movedim(1, -1)).numpy()
            if isinstance(module, TRANSPOSED_TYPES):
                values = insert_zeros(values, module.stride)
            if len(recorded) + 1 == len(names):
                recorded[name] = values
                raise StopForward
            recorded[name] = values.copy()  # Later layers may modify it in place.

        with suppress(StopForward):
            self._run_with_hooks({name: self._modules[name] for name in names}, record_input, batch)
        return recorded

    @torch.no_grad()
    def set_weights(self, name: str, layer: LinearLayer) -> None:
        module = self._modules[name]
        is_transposed = isinstance(module, TRANSPOSED_TYPES)
        module.weight.copy_(to_tensor(transpose_kernel(layer.weight) if is_transposed else layer.weight))
        if module.bias is not None:
            module.bias.copy_(torch.tensor(layer.bias))

    @torch.no_grad()
    def _run_with_hooks(
        self, modules: Mapping[str, nn.Module], callback: Callable[..., None], batch: InputArrays
    ) -> None:
        def call_callback(name: str, module: nn.Module, inputs: tuple[Any, ...], outputs: Any) -> None:
            if inputs:
                callback(name, inputs[0], outputs)

        with ExitStack() as hooks:
            for name, module in modules.items():
                hooks.enter_context(module.register_forward_hook(partial(call_callback, name)))
            self.model.network(*map(torch.tensor, self.model.signature.to_model_layout(batch)))


create_layer_view = TorchLayerView


def _is_standard_layer(module: nn.Module) -> bool:
    """A subclass with its own `forward` may pad or rescale in ways that its attributes do not show."""
    types = WEIGHTED_LAYER_TYPES + (TRANSPOSED_TYPES if getattr(module, "groups", 1) == 1 else ())
    has_standard_forward = any(type(module).forward is kind.forward for kind in types)
    return has_standard_forward and getattr(module, "padding_mode", "zeros") == "zeros"


def _describe_layer(
    module: nn.Module, input_shape: torch.Size, output_shape: torch.Size, scale: np.ndarray | None
) -> PrunableLayer:
    weight = to_array(module.weight)
    if isinstance(module, TRANSPOSED_TYPES):
        growths = np.subtract(output_shape[2:], np.multiply(input_shape[2:], module.stride)).tolist()
        geometry = compute_transposed_geometry(module.kernel_size, module.dilation, module.padding, growths)
        weight, position_count = transpose_kernel(weight), math.prod(input_shape[2:])
    else:
        geometry, position_count = _get_geometry(module), math.prod(output_shape) // (2 * len(weight))
    zeros = np.zeros(len(weight), np.float32)
    bias = zeros if module.bias is None else module.bias.detach().numpy().copy()
    return PrunableLayer(
        layer=LinearLayer(weight, bias, geometry),
        position_count=position_count,
        has_bias=module.bias is not None,
        channel_scale=scale if scale is not None and scale.shape == zeros.shape else zeros + 1,
    )


def _compute_channel_scale(norm: nn.Module) -> np.ndarray:
    gamma = 1 if norm.weight is None else norm.weight.detach()
    return (gamma * (norm.running_var + norm.eps).rsqrt()).numpy()


def _get_geometry(module: nn.Module) -> LayerGeometry:
    if isinstance(module, nn.Linear):
        return LayerGeometry()
    sides = module._reversed_padding_repeated_twice
    padding = tuple(zip(sides[::2], sides[1::2], strict=True))[::-1]
    return LayerGeometry(module.kernel_size, module.stride, module.dilation, padding, module.groups)
