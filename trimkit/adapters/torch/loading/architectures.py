"""The built-in architectures as PyTorch modules."""

import torch
from torch import nn

from trimkit.adapters.architectures import (
    BATCH_NORM_DECAY,
    BATCH_NORM_EPSILON,
    INPUT_NAME,
    ArchitectureSpec,
    LayerSpec,
)
from trimkit.adapters.torch.fx.deserialize import attach_attribute


class BuiltinNetwork(nn.Module):
    def __init__(self, architecture: ArchitectureSpec) -> None:
        super().__init__()
        self.layer_specs = list(architecture.layers.values())
        for spec in self.layer_specs:
            attach_attribute(self, spec.name, _build_layer(spec, architecture))
        self.load_state_dict({name: torch.from_numpy(array) for name, array in architecture.weights.items()})
        self.last_consumers = {source: spec.name for spec in self.layer_specs for source in spec.inputs}

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        values = {INPUT_NAME: input}
        for spec in self.layer_specs:
            inputs = [
                values.pop(x) if self.last_consumers[x] == spec.name else values[x] for x in spec.inputs
            ]
            values[spec.name] = self.get_submodule(spec.name)(*inputs)
        return values[self.layer_specs[-1].name]


class Add(nn.Module):
    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return left + right


class Subsample(nn.Module):
    def __init__(self, stride: int, padding: int) -> None:
        super().__init__()
        self.stride, self.padding = stride, padding

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        subsampled = images[:, :, :: self.stride, :: self.stride]
        return nn.functional.pad(subsampled, (0, 0, 0, 0, self.padding, self.padding))


def _build_layer(spec: LayerSpec, architecture: ArchitectureSpec) -> nn.Module:
    in_size, out_size = architecture.get_shape(spec.inputs[0])[-1], spec.shape[-1]
    match spec.op:
        case "conv":
            bias = f"{spec.name}.bias" in architecture.weights
            return nn.Conv2d(in_size, out_size, spec.kernel_size, spec.stride, spec.padding, bias=bias)
        case "dense":
            return nn.Linear(in_size, out_size)
        case "batch_norm":
            return nn.BatchNorm2d(in_size, BATCH_NORM_EPSILON, 1 - BATCH_NORM_DECAY)
        case "relu":
            return nn.ReLU(inplace=True)
        case "add":
            return Add()
        case "max_pool":
            return nn.MaxPool2d(spec.stride)
        case "global_pool":
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case "flatten":
            return nn.Flatten()
        case "subsample":
            return Subsample(spec.stride, spec.padding)
