"""A PyTorch model's prunable weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from trimkit.adapters.protocols.kernels import AffineLayerVariables
from trimkit.adapters.torch import pt2
from trimkit.adapters.torch.loading.parametrizations import merge_parametrizations
from trimkit.adapters.torch.model import TorchModel
from trimkit.adapters.torch.weights import get_kernel_parameters, to_array, to_tensor
from trimkit.algorithms.pruning.magnitude import Kernel, PruningMasks, compute_magnitude_mask


def merge_weights(model: TorchModel) -> TorchModel:
    network, source = merge_parametrizations(model.network), model.source
    if network is model.network:
        return model
    assert source is not None
    if "graph" in source.reference:
        return pt2.capture_as_model(network, model.signature)
    merged_source = replace(source, reference=source.reference | {"is_merged": True})
    return replace(model, network=network, source=merged_source)


def get_kernels(model: TorchModel) -> dict[str, Kernel]:
    # The first layer also has one input per group if the images are grayscale, but is not depthwise.
    return {
        name: Kernel(to_array(weight), is_depthwise=index > 0 and weight.ndim > 2 and weight.shape[1] == 1)
        for index, (name, weight) in enumerate(get_kernel_parameters(model.network).items())
    }


@torch.no_grad()
def set_kernels(model: TorchModel, weights: Mapping[str, np.ndarray]) -> None:
    parameters = get_kernel_parameters(model.network)
    for name, weight in weights.items():
        parameters[name].copy_(to_tensor(weight))


@dataclass(frozen=True)
class TorchVariable:
    parameter: torch.nn.Parameter

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.parameter.shape)

    def numpy(self) -> np.ndarray:
        return self.parameter.detach().cpu().numpy().copy()

    @torch.no_grad()
    def assign(self, value: np.ndarray) -> None:
        self.parameter.copy_(torch.tensor(value))


def get_affine_layers(model: TorchModel) -> dict[str, AffineLayerVariables[TorchVariable]]:
    layers = {}
    for name, module in model.network.named_modules():
        weight, bias = (module._parameters.get(key) for key in ("weight", "bias"))
        channel_axis = int(getattr(module, "transposed", False))
        if weight is None or not weight.ndim or isinstance(module, torch.nn.Embedding):
            continue
        if bias is None or bias.shape == (weight.shape[channel_axis],):
            bias_variable = None if bias is None else TorchVariable(bias)
            layers[name] = AffineLayerVariables(TorchVariable(weight), bias_variable, channel_axis)
    return layers


def compute_masks(model: TorchModel, zero_counts: Mapping[str, int]) -> PruningMasks:
    parameters = get_kernel_parameters(model.network)
    return {name: compute_magnitude_mask(to_array(parameters[name]), n) for name, n in zero_counts.items()}
