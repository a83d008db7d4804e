"""Builds a model's inference form: an FX graph with folded BatchNorm and constants and no in-place ops."""

import copy
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx, nn

from trimkit.adapters.dynamic_axes import has_dynamic_sizes
from trimkit.adapters.torch.fx import archive, deserialize, dynamic_shapes, modules
from trimkit.adapters.torch.fx.deserialize import get_arguments, get_operator_name, is_in_place
from trimkit.adapters.torch.outputs import list_tensors
from trimkit.core.signature import Signature

aten = torch.ops.aten
_IDENTITIES = ("dropout", "feature_dropout", "alpha_dropout", "clone", "contiguous", "detach", "alias")


class AffineLayer(nn.Module):
    """A convolution or dense layer. Gradient methods replace `weight_quantizer`."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, settings: dict[str, Any]) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)
        self.settings = settings
        """A convolution's stride, padding, dilation and groups; empty for a dense layer."""
        self.weight_quantizer: nn.Module = nn.Identity()

    @property
    def operator(self) -> Callable[..., torch.Tensor]:
        packet = (aten.linear, aten.conv1d, aten.conv2d, aten.conv3d)[self.weight.ndim - 2]
        return packet.padding if isinstance(self.settings.get("padding"), str) else packet.default

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.settings.get("groups", 1) == len(self.weight) and self.weight.shape[1] == 1

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.operator(values, self.weight_quantizer(self.weight), self.bias, *self.settings.values())


def fold_program(program: archive.SerializedProgram, signature: Signature) -> fx.GraphModule:
    """Return the inference form. Each layer with constant weights becomes an `AffineLayer` of its name."""
    inputs = archive.create_example_tensors(signature, 2)
    module = _functionalize(deserialize.build_module(program), signature)
    modules.restore_linear_operators(module.graph)
    shapes = {}
    if not has_dynamic_sizes(signature):
        shapes = dynamic_shapes.infer_dynamic_shapes(module, archive.create_example_tensors(signature, 4))
    dynamic_shapes.apply_dynamic_shapes(module, shapes)
    for node in list(module.graph.nodes):
        if get_operator_name(node) in _IDENTITIES:
            node.replace_all_uses_with(node.args[0])
    tensors, origins = deserialize.get_state_tensors(module), find_constant_origins(module.graph)
    ranks: dict[fx.Node, int] = {}
    constants: dict[fx.Node, torch.Tensor] = {}

    def record_value(node: fx.Node, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            ranks[node] = value.ndim
            if node in origins and node.op != "get_attr":
                constants[node] = value

    trace_values(module, inputs, record_value)
    for node, value in constants.items():
        node.op, node.target, node.args, node.kwargs = "get_attr", f"{origins[node]}_{node.name}", (), {}
        tensors[node.target] = value.contiguous()
    layers = _extract_layers(module.graph, tensors, ranks)
    _separate_outputs(module.graph)
    return deserialize.assemble_module(module.graph, tensors | layers)


def _separate_outputs(graph: fx.Graph) -> None:
    """Copy each output that is an input, a constant or an earlier output, so that an operator produces it."""
    output_node, sources = graph.output_node(), []
    for source in torch.utils._pytree.tree_leaves(output_node.args[0]):
        with graph.inserting_before(output_node):
            needs_copy = source in sources or not source.op.startswith("call")
            sources.append(graph.call_function(aten.clone.default, (source,)) if needs_copy else source)
    output_node.args = (sources[0] if len(sources) == 1 else tuple(sources),)


def trace_values(
    module: fx.GraphModule, inputs: Sequence[torch.Tensor], callback: Callable[[fx.Node, Any], None]
) -> None:
    """Run `module` without gradients, and call `callback` with each node and its value."""

    class Tracer(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            callback(node, result := super().run_node(node))
            return result

    with torch.no_grad():
        Tracer(module).run(*inputs)


def find_constant_origins(graph: fx.Graph) -> dict[fx.Node, str]:
    """Return the nodes that do not depend on the input, each with the name of its first stored tensor."""
    origins = {}
    for node in graph.nodes:
        sources = [source for source in node.all_input_nodes if source.target is not getattr]
        if node.op == "get_attr":
            origins[node] = node.target
        elif node.op == "call_function" and node.target is not getattr and origins.keys() >= set(sources):
            origins[node] = origins[sources[0]] if sources else "constant"
    return origins


def get_layer_name(weight_name: str) -> str:
    return re.sub(r"(\.parametrizations)?[._]weight([._].*)?$", "", weight_name)


def _functionalize(module: fx.GraphModule, signature: Signature) -> fx.GraphModule:
    """Replace in-place operators by out-of-place ones. If the output changes, use PyTorch's slow pass."""
    if not any(is_in_place(node) for node in module.graph.nodes):
        return module
    functional = fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in filter(is_in_place, functional.graph.nodes):
        packet = getattr(aten, get_operator_name(node), None)
        node.target = getattr(packet, node.target._overloadname, node.target)
    functional.recompile()
    with torch.no_grad():
        results = [network(*archive.create_example_tensors(signature, 2)) for network in (functional, module)]
    is_unchanged = all(map(dynamic_shapes.is_close, *map(list_tensors, results), strict=True))
    if is_unchanged and not any(is_in_place(node) for node in functional.graph.nodes):
        return functional
    exported = archive.capture_network(module, signature).run_decompositions({})
    return deserialize.build_module(archive.to_serialized_program(exported))


def _extract_layers(
    graph: fx.Graph, tensors: dict[str, torch.Tensor], ranks: dict[fx.Node, int]
) -> dict[str, AffineLayer]:
    layer_calls: dict[Any, tuple[str, AffineLayer, list[fx.Node]]] = {}
    for node in list(graph.nodes):
        arguments = _get_layer_arguments(node, tensors)
        if arguments is None:
            continue
        weight_name, weight, bias, settings = arguments
        norm = _find_next_batch_norm(node) if settings or ranks[node] == 2 else None
        if norm:
            weight, bias = _fuse_batch_norm(weight, bias, get_arguments(norm), tensors)
            norm.replace_all_uses_with(node)
        # Calls of a shared layer stay one layer, unless each has its own BatchNorm.
        key = node if norm else (node.target, str(node.args[1:]))
        layer = AffineLayer(weight, bias, settings)
        layer_calls.setdefault(key, (get_layer_name(weight_name), layer, []))[2].append(node)
    for _, _, nodes in layer_calls.values():
        for node in nodes:
            modules.convert_to_module_call(node, "")
    deserialize.remove_dead_nodes(graph)
    constant_names = {node.target for node in graph.nodes if node.op == "get_attr"}
    owners = {name.rpartition(".")[0] for name in constant_names if name.endswith((".weight", ".bias"))}
    layers: dict[str, AffineLayer] = {}
    for layer_name, layer, nodes in layer_calls.values():
        layers[name := _make_unique_name(layer_name, constant_names | owners | layers.keys())] = layer
        for node in nodes:
            node.target = name
    return layers


def _make_unique_name(name: str, used_names: Collection[str]) -> str:
    candidates = (name, *(f"{name}_{index}" for index in range(2, len(used_names) + 2)))
    return next(candidate for candidate in candidates if candidate not in used_names)


def _get_layer_arguments(
    node: fx.Node, tensors: dict[str, torch.Tensor]
) -> tuple[str, torch.Tensor, torch.Tensor, dict[str, Any]] | None:
    kind = get_operator_name(node)
    if kind not in (*modules.CONVOLUTIONS, "linear", "matmul", "mm"):
        return None
    arguments = get_arguments(node)
    weight_node, bias_node = node.args[1], arguments.get("bias")
    if any(x and x.op != "get_attr" for x in (weight_node, bias_node)) or arguments.get("transposed"):
        return None
    weight = tensors[weight_node.target].detach()
    if kind not in modules.CONVOLUTIONS and weight.ndim != 2:
        return None
    weight = weight.T.contiguous() if kind in ("matmul", "mm") else weight
    bias = tensors[bias_node.target].detach() if bias_node else torch.zeros(len(weight))
    settings = {key: arguments[key] for key in modules.CONVOLUTION_SETTINGS if key in arguments}
    return weight_node.target, weight, bias, settings


def _find_next_batch_norm(node: fx.Node) -> fx.Node | None:
    consumers = [user for user in node.users if user.users or user.op == "output"]
    if len(consumers) != 1 or get_operator_name(consumers[0]) != "batch_norm":
        return None
    source, *constants = consumers[0].all_input_nodes
    is_constant = get_arguments(consumers[0])["running_var"] and all(x.op == "get_attr" for x in constants)
    return consumers[0] if is_constant and source is node else None


def _fuse_batch_norm(
    weight: torch.Tensor, bias: torch.Tensor, norm: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    names = ("running_mean", "running_var", "weight", "bias")
    mean, var, gamma, beta = (tensors[norm[name].target].detach() if norm[name] else None for name in names)
    fused = nn.utils.fuse_conv_bn_weights(weight, bias, mean, var, norm["eps"], gamma, beta)
    return fused[0].detach(), fused[1].detach()
