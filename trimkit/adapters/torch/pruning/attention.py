"""Implements `AttentionAdapter`: resizes the dense layers and the head counts of a transformer."""

import copy
from collections.abc import Mapping

import torch
from torch import nn

from trimkit.adapters.protocols.channels import HeadCounts
from trimkit.adapters.torch.model import TorchModel
from trimkit.adapters.torch.weights import get_kernel_parameters
from trimkit.algorithms.layer import LinearLayer

_HEAD_COUNT_ATTRIBUTES = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_ATTENTION_WIDTH_ATTRIBUTES = ("attn_dim", "all_head_size", "inner_dim")


def is_transformer(model: TorchModel) -> bool:
    network = model.network
    has_attention = model.signature.transformer_width or any(
        hasattr(module, name) and not isinstance(module, nn.MultiheadAttention)
        for module in network.modules()
        for name in _HEAD_COUNT_ATTRIBUTES
    )
    dense_count = sum(module.weight.numel() for module in network.modules() if type(module) is nn.Linear)
    return bool(has_attention) and 2 * dense_count > sum(
        x.numel() for x in get_kernel_parameters(network).values()
    )


def replace_layers(
    model: TorchModel, layers: Mapping[str, LinearLayer], head_counts: Mapping[str, HeadCounts]
) -> TorchModel:
    pruned = copy.copy(model)
    pruned.network = network = copy.deepcopy(model.network)
    for name, layer in layers.items():
        module = network.get_submodule(name)
        module.weight = nn.Parameter(torch.tensor(layer.weight), module.weight.requires_grad)
        if module.bias is not None or layer.bias.any():
            module.bias = nn.Parameter(torch.tensor(layer.bias), module.weight.requires_grad)
        module.out_features, module.in_features = layer.weight.shape
    for owner, (original, kept) in {x.rpartition(".")[0]: y for x, y in head_counts.items()}.items():
        module = network.get_submodule(owner)
        for attribute in (*_HEAD_COUNT_ATTRIBUTES, *_ATTENTION_WIDTH_ATTRIBUTES):
            if type(value := vars(module).get(attribute)) is int:
                setattr(module, attribute, value * kept // original)
    return pruned
