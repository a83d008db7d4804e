"""Replaces the operators of an exported graph by `nn` layers, so that it can be trained and pruned."""

from typing import Any

import torch
from torch import fx, nn

from trimkit.adapters.torch.fx.deserialize import (
    assemble_module,
    get_arguments,
    get_operator_name,
    get_state_tensors,
)

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution")
CONVOLUTION_SETTINGS: tuple[str, ...] = ("stride", "padding", "dilation", "groups")
_TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var")


class AnyRankBatchNorm(nn.modules.batchnorm._BatchNorm):
    """Accepts any input rank, since the graph does not record it."""

    def _check_input_dim(self, _: torch.Tensor) -> None:
        pass


def restore_linear_operators(graph: fx.Graph) -> None:
    """Rewrite `addmm` with a transposed weight as `linear`."""
    for node in list(graph.nodes):
        if get_operator_name(node) == "addmm" and not node.kwargs:
            bias, source, weight = node.args
            if get_operator_name(weight) in ("t", "permute") and weight.args[1:] in ((), ([1, 0],)):
                node.target, node.args = torch.ops.aten.linear.default, (source, weight.args[0], bias)


def restore_modules(module: fx.GraphModule) -> fx.GraphModule:
    graph, tensors = module.graph, get_state_tensors(module)
    restore_linear_operators(graph)
    layers: dict[str, nn.Module] = {}
    for node in graph.nodes:
        if get_operator_name(node) == "dropout":
            name, layer = f"_{node.name}", nn.Dropout(node.args[1])
        elif named_layer := _build_layer(node, tensors):
            name, layer = named_layer
        else:
            continue
        # One layer may be called several times, but only with the same settings.
        if repr(layers.setdefault(name, layer)) == repr(layer):
            convert_to_module_call(node, name)
    return assemble_module(graph, {**tensors, **layers})


def convert_to_module_call(node: fx.Node, name: str) -> None:
    source = node.args[1 if get_operator_name(node) == "embedding" else 0]
    node.op, node.target, node.args, node.kwargs = "call_module", name, (source,), {}


def _build_layer(node: fx.Node, tensors: dict[str, torch.Tensor]) -> tuple[str, nn.Module] | None:
    if get_operator_name(node) not in (*CONVOLUTIONS, "linear", "batch_norm", "layer_norm", "embedding"):
        return None
    arguments = get_arguments(node)
    sources = {key: arguments[key] for key in _TENSOR_NAMES if arguments.get(key) is not None}
    if not sources or arguments.get("transposed") or any(x.op != "get_attr" for x in sources.values()):
        return None
    name = next(iter(sources.values())).target.rpartition(".")[0]
    if any(source.target != f"{name}.{key}" for key, source in sources.items()):
        return None
    state = {key: tensors[source.target] for key, source in sources.items()}
    if any(isinstance(state[key], nn.Parameter) == key.startswith("running") for key in state):
        return None
    layer = _create_empty_layer(get_operator_name(node), arguments, next(iter(state.values())).shape)
    for key in _TENSOR_NAMES:
        if hasattr(layer, key):
            setattr(layer, key, state.get(key))
    if get_operator_name(node) == "batch_norm":
        layer.num_batches_tracked = torch.tensor(0)
    return name, layer


def _create_empty_layer(kind: str, arguments: dict[str, Any], shape: torch.Size) -> nn.Module:
    """Return the layer for an operator's arguments and its weight's shape, without allocating its weight."""
    if kind == "linear":
        return nn.Linear(shape[1], shape[0], device="meta")
    if kind == "embedding":
        padding = arguments["padding_idx"] if arguments["padding_idx"] >= 0 else None
        return nn.Embedding(*shape, padding, _weight=torch.empty(shape, device="meta"))
    if kind == "batch_norm":
        return AnyRankBatchNorm(shape[0], arguments["eps"], arguments["momentum"] or 0.1)
    if kind == "layer_norm":
        return nn.LayerNorm(shape, arguments["eps"])
    settings = {key: arguments[key] for key in CONVOLUTION_SETTINGS}
    # After channel pruning, the graph's group count is out of date for a depthwise layer.
    if shape[0] % settings["groups"]:
        settings["groups"] = shape[0]
    for key in ("stride", "padding", "dilation"):
        if isinstance(settings[key], list) and len(settings[key]) == 1:
            settings[key] = settings[key][0]
    convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(shape) - 3]
    return convolution(shape[1] * settings["groups"], shape[0], tuple(shape[2:]), **settings, device="meta")
