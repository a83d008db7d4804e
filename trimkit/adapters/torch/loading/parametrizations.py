"""Replaces weights that each forward pass computes from other tensors by plain parameters.

Weight normalization, spectral normalization and pruning masks store something other than the kernel that
the layer applies, so pruning the stored tensors would not prune the kernel.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm, SpectralNormLoadStateDictPreHook
from torch.nn.utils.weight_norm import WeightNorm

from trimkit.adapters.torch.fx import deserialize, folding, modules
from trimkit.adapters.torch.fx.deserialize import get_operator_name
from trimkit.adapters.torch.fx.dynamic_shapes import RECURRENT_OPERATORS, RESHAPE_OPERATORS

_HOOK_TYPES = (WeightNorm, SpectralNorm, prune.BasePruningMethod)
_LAYER_OPERATORS = (*modules.CONVOLUTIONS, *(f"conv_transpose{rank}d" for rank in (1, 2, 3)), "linear")
_TRANSPOSES = ("t", "permute", "transpose")
# The empty name denotes `getitem`.
_VIEWS = (
    *(*RESHAPE_OPERATORS, *_TRANSPOSES, "slice", "select", "split", "split_with_sizes", "chunk", "expand"),
    *("squeeze", "unsqueeze", "flatten", "clone", "contiguous", "detach", "to", "_to_copy", ""),
)


def copy_network(network: nn.Module) -> nn.Module:
    """Deep-copy `network`, including the non-leaf weights that hooks cache and `deepcopy` rejects."""
    attributes = (value for module in network.modules() for value in vars(module).values())
    tensors = (item for value in attributes for item in (value if isinstance(value, list) else [value]))
    memo = {id(t): t.detach().clone() for t in tensors if isinstance(t, torch.Tensor) and not t.is_leaf}
    return copy.deepcopy(network, memo)


def merge_parametrizations(network: nn.Module) -> nn.Module:
    """Return an equivalent copy with plain weights, or `network` itself if its weights are all plain."""
    if isinstance(network, fx.GraphModule) and any(_find_computed_weights(network.graph)):
        return _merge_graph(network)
    if not any(parametrize.is_parametrized(module) or _list_hooks(module) for module in network.modules()):
        return network
    merged = copy_network(network).eval()
    for module in list(merged.modules()):
        if parametrize.is_parametrized(module):
            _remove_parametrizations(module)
        for hook in reversed(_list_hooks(module)):
            _remove_hook(module, hook)
    return merged


def _list_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _HOOK_TYPES)]


def _remove_parametrizations(module: nn.Module) -> None:
    # PyTorch's own function edits the generated class, which the copy shares with the original.
    parameters = {
        name: nn.Parameter(
            getattr(module, name).detach().clone(), any(p.requires_grad for p in originals.parameters())
        )
        for name, originals in module.parametrizations.items()
    }
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, parameter in parameters.items():
        setattr(module, name, parameter)


def _remove_hook(module: nn.Module, hook: Any) -> None:
    if isinstance(hook, WeightNorm):
        nn.utils.remove_weight_norm(module, hook.name)
    elif isinstance(hook, prune.BasePruningMethod):
        prune.remove(module, hook._tensor_name)
    else:
        nn.utils.remove_spectral_norm(module, hook.name)
        # PyTorch leaves this hook behind, and it would require the removed tensors in a state dict.
        for key, wrapper in list(module._load_state_dict_pre_hooks.items()):
            if isinstance(wrapper.hook, SpectralNormLoadStateDictPreHook):
                del module._load_state_dict_pre_hooks[key]


def _find_computed_weights(graph: fx.Graph) -> Iterator[fx.Node]:
    """Yield the layer weights that are functions of stored tensors, excluding views of one."""
    origins = folding.find_constant_origins(graph)
    for node in graph.nodes:
        weights = []
        if get_operator_name(node) in _LAYER_OPERATORS:
            weights = [node.args[1]]
        elif get_operator_name(node) in RECURRENT_OPERATORS:
            weights = deserialize.get_arguments(node)["params"]
        elif get_operator_name(node) in ("mm", "matmul") and get_operator_name(node.args[1]) in _TRANSPOSES:
            weights = [node.args[1].args[0]]
        for weight in weights:
            source = weight
            while _is_view(source):
                source = source.all_input_nodes[0]
            if source.op != "get_attr" and "weight" in origins.get(weight, ""):
                yield weight


def _is_view(node: fx.Node) -> bool:
    return node.op == "call_function" and get_operator_name(node) in _VIEWS and bool(node.all_input_nodes)


def _merge_graph(network: fx.GraphModule) -> fx.GraphModule:
    graph = copy.deepcopy(network.graph)
    origins = folding.find_constant_origins(graph)
    interpreter = fx.Interpreter(network, graph=graph)
    # `getattr` nodes read the device of an input.
    interpreter.env = {node: torch.device("cpu") for node in graph.nodes if node.target is getattr}
    with torch.no_grad():
        for node in origins:
            interpreter.env[node] = interpreter.run_node(node)
    weights = {node: interpreter.env[node].detach().clone() for node in _find_computed_weights(graph)}
    for node in weights:
        node.op, node.target, node.args, node.kwargs = "get_attr", "", (), {}
    deserialize.remove_dead_nodes(graph)
    all_attributes = dict(network.named_modules()) | deserialize.get_state_tensors(network)
    used_nodes = (node for node in graph.nodes if node.op in ("get_attr", "call_module") and node.target)
    attributes = {node.target: all_attributes[node.target] for node in used_nodes}
    for node, weight in weights.items():
        name = f"{folding.get_layer_name(origins[node])}.weight"
        # A layer that is called twice computes its weight twice, and keeps one parameter.
        if name in attributes and not torch.equal(attributes[name], weight):
            name = f"{name}_{node.name}"
        node.target, attributes[name] = name, attributes.get(name, nn.Parameter(weight.contiguous()))
    merged = deserialize.assemble_module(graph, attributes)
    merged._forward_hooks.update(network._forward_hooks)
    return merged
