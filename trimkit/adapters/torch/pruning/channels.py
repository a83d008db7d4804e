"""Removing channels from a PyTorch model, with Torch-Pruning's dependency graph and layer pruners."""

import copy
from collections import defaultdict
from typing import Any

import torch
import torch_pruning
from torch import nn
from torch_pruning.ops import OPTYPE, module2type
from torch_pruning.pruner.function import PrunerBox

from trimkit.adapters.torch.model import TorchModel
from trimkit.algorithms.pruning.channel_ranking import ChannelGroup, ChannelUses, RemovedChannels
from trimkit.core.errors import InputError, summarize_error

MIXING_TYPES = (OPTYPE.CONV, OPTYPE.LINEAR)
PER_CHANNEL_TYPES = (OPTYPE.DEPTHWISE_CONV, OPTYPE.BN, OPTYPE.PRELU)


def find_channel_groups(model: TorchModel) -> list[ChannelGroup]:
    # The graph is read from autograd, which does not record frozen layers.
    network = copy.deepcopy(model.network).requires_grad_()
    arrays = model.signature.to_model_layout(model.signature.create_example_inputs(2))
    example = [torch.tensor(array) for array in arrays]
    try:
        with torch.enable_grad():
            graph = torch_pruning.DependencyGraph().build_dependency(network, example, verbose=False)
        dependency_groups = list(graph.get_all_groups())
    except Exception as error:
        raise InputError(
            f"the model's channels cannot be traced ({summarize_error(error)}). Use `method: magnitude`."
        ) from error
    names = {module: name for name, module in network.named_modules()}
    uses = (_list_channel_uses(graph, dependencies, names) for dependencies in reversed(dependency_groups))
    return [group for channels in uses for group in ChannelGroup.from_uses(channels)]


def _list_channel_uses(graph: Any, dependencies: Any, names: dict[nn.Module, str]) -> list[ChannelUses]:
    """Return each channel's indices per layer, or [] if a layer does not allow removing arbitrary ones."""
    channels: dict[int, ChannelUses] = defaultdict(lambda: defaultdict(list))
    for item in dependencies:
        module, kind = item.dep.target.module, item.dep.target.type
        if kind in (OPTYPE.PARAMETER, OPTYPE.OUTPUT):
            return []
        if module not in names or (kind == OPTYPE.PRELU and module.num_parameters == 1):
            continue
        if kind not in MIXING_TYPES + PER_CHANNEL_TYPES or (kind == OPTYPE.CONV and module.groups > 1):
            return []
        side = "outputs" if graph.is_out_channel_pruning_fn(item.dep.handler) else "inputs"
        for channel, index in zip(item.root_idxs, item.idxs, strict=True):
            channels[channel][side, names[module]].append(index)
    return [channels[channel] for channel in sorted(channels)]


def remove_channels(model: TorchModel, removed: RemovedChannels) -> TorchModel:
    pruned = copy.copy(model)
    pruned.network = network = copy.deepcopy(model.network)
    for name in removed.outputs.keys() | removed.inputs.keys():
        module = network.get_submodule(name)
        pruner = PrunerBox[module2type(module)]
        if name in removed.outputs:
            pruner.prune_out_channels(module, removed.outputs[name].tolist())
        if name in removed.inputs:
            pruner.prune_in_channels(module, removed.inputs[name].tolist())
    for name, parameter in model.network.named_parameters():
        network.get_parameter(name).requires_grad_(parameter.requires_grad)
    return pruned
