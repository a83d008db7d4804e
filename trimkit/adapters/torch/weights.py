"""Finds a network's kernels, and converts them to and from channels-last arrays."""

import numpy as np
import torch
from torch import nn


def get_kernel_parameters(network: nn.Module) -> dict[str, nn.Parameter]:
    parameters = {}
    for path, parameter in network.named_parameters():
        owner, _, name = path.rpartition(".")
        module = network.get_submodule(owner)
        is_excluded = isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm)
        if "weight" in name and parameter.ndim >= 2 and not is_excluded:
            parameters[path.removesuffix(".weight")] = parameter
    return parameters


def to_array(weight: torch.Tensor) -> np.ndarray:
    return weight.detach().movedim(1, -1).cpu().numpy().copy()


def to_tensor(weight: np.ndarray) -> torch.Tensor:
    return torch.tensor(weight).movedim(-1, 1)
