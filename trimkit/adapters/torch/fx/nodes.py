"""Groups the operators of a folded FX graph into the `GraphNode`s of the quantization algorithms."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from trimkit.adapters.torch.fx import archive, folding
from trimkit.adapters.torch.fx.deserialize import get_operator_name
from trimkit.adapters.torch.fx.dynamic_shapes import RECURRENT_OPERATORS, RESHAPE_OPERATORS
from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole
from trimkit.core.signature import Signature
from trimkit.formats.names import reserve_unique_name
from trimkit.formats.weight_inventory import WeightInventory

_DATA_MOVEMENT_TYPES = {
    **dict.fromkeys((*RESHAPE_OPERATORS, "flatten", "unflatten", "squeeze", "unsqueeze"), "reshape"),
    **dict.fromkeys(("permute", "transpose", "movedim", "t"), "transpose"),
    **dict.fromkeys(("slice", "select", "narrow"), "slice"),
    **dict.fromkeys(("split", "split_with_sizes", "chunk", "unbind"), "split"),
    **dict.fromkeys(("max_pool1d", "max_pool2d", "max_pool3d"), "pool"),
}
_COMPUTE_TYPES = {
    **{name: name for name in ("add", "mul", "matmul")},
    **{"bmm": "matmul", "cat": "concat"},
    **dict.fromkeys(("avg_pool1d", "avg_pool2d", "avg_pool3d"), "pool"),
    **dict.fromkeys(("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"), "mean"),
}
_FLOAT_TYPES = {"hardswish": "hard_swish", "hardsigmoid": "hard_sigmoid", "mean": "reduce", "pad": "padding"}
_WEIGHTED_OPERATORS = {
    *("embedding", "embedding_bag", "index", "index_select"),
    *("linear", "matmul", "mm", "bmm", "einsum", "bilinear"),
    *("convolution", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *RECURRENT_OPERATORS,
    *(f"{name}_cell" for name in RECURRENT_OPERATORS),
}
"""Operators whose constant operands of rank 2 or more are weights."""


class FoldedModel:
    """A float model in inference form. Tensors are named after the FX nodes that produce them."""

    def __init__(self, program: archive.SerializedProgram, signature: Signature) -> None:
        self.module, self.signature = folding.fold_program(program, signature), signature
        self.shapes: dict[str, tuple[int, ...]] = {}
        """The shape of each computed tensor at batch size 2."""
        self.float_tensors: set[str] = set()
        self._multi_output_nodes: set[fx.Node] = set()
        folding.trace_values(self.module, archive.create_example_tensors(signature, 2), self._record_value)
        graph = self.module.graph
        self.inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        self.outputs = [node.name for node in graph.output_node().all_input_nodes]
        self.nodes: list[GraphNode] = []
        self.fx_nodes: dict[str, list[fx.Node]] = {}
        """Each node's main operator, followed by its fused activation, if any."""
        self.layers: dict[str, folding.AffineLayer] = {}
        """By node name, so a layer appears once per call."""
        self.inventory = WeightInventory()
        self._used_names: set[str] = set()
        fused_names: set[str] = set()
        for fx_node in graph.nodes:
            has_tensor_output = fx_node.name in self.shapes or fx_node in self._multi_output_nodes
            if fx_node.op.startswith("call") and has_tensor_output and fx_node.name not in fused_names:
                fused_names.update(self._add_node(fx_node).outputs)

    def _record_value(self, fx_node: fx.Node, value: Any) -> None:
        if isinstance(value, torch.Tensor) and fx_node.op != "get_attr":
            self.shapes[fx_node.name] = tuple(value.shape)
            if value.dtype == torch.float32:
                self.float_tensors.add(fx_node.name)
        elif isinstance(value, tuple | list) and any(isinstance(item, torch.Tensor) for item in value):
            self._multi_output_nodes.add(fx_node)

    def _iterate_inputs(self, fx_node: fx.Node) -> Iterator[str]:
        """Yield the tensors that an operator reads, including those of which it reads only the size."""
        for source in fx_node.all_input_nodes:
            yield from [source.name] if source.name in self.shapes else self._iterate_inputs(source)

    def _add_node(self, fx_node: fx.Node) -> GraphNode:
        op, role = self._classify_operator(fx_node)
        name = fx_node.target if role == OperatorRole.LAYER else fx_node.name
        name = reserve_unique_name(name, self._used_names)
        if role == OperatorRole.LAYER:
            self.layers[name] = self.module.get_submodule(fx_node.target)
        self.fx_nodes[name], outputs = [fx_node], [fx_node]
        clip = _get_clip_range(fx_node) if op == "relu" else None
        can_fuse = role != OperatorRole.DATA_MOVEMENT and fx_node.name in self.float_tensors
        if fx_node in self._multi_output_nodes:
            outputs = [user for user in fx_node.users if user.target is operator.getitem]
        elif can_fuse and len(fx_node.users) == 1 and (clip := _get_clip_range(*fx_node.users)):
            outputs = list(fx_node.users)
            self.fx_nodes[name] += outputs
        for constant in list_constants(fx_node):
            tensor, kind = operator.attrgetter(constant.target)(self.module), get_operator_name(fx_node)
            if tensor.dtype in (torch.float16, torch.float32, torch.float64):
                is_weight = kind in _WEIGHTED_OPERATORS
                self.inventory.add(name, constant.target, tensor.detach().numpy(), kind, is_weight)
        inputs = tuple(dict.fromkeys(self._iterate_inputs(fx_node)))
        node = GraphNode(
            *(name, op, role, inputs, tuple(output.name for output in outputs), clip),
            supports_float_output=op in ("dense", "matmul"),
            weight_count=self.inventory.count_weights(name),
        )
        self.nodes.append(node)
        return node

    def _classify_operator(self, fx_node: fx.Node) -> tuple[str, OperatorRole]:
        if fx_node.op == "call_module":
            is_convolution = bool(self.module.get_submodule(fx_node.target).settings)
            return "conv" if is_convolution else "dense", OperatorRole.LAYER
        kind, sources, args = get_operator_name(fx_node), fx_node.all_input_nodes, fx_node.args
        # The tensor that a dynamic size is read from is an input of the node, but not an operand.
        reads_sizes = any(source.name not in self.shapes and source.op != "get_attr" for source in sources)
        if sources and sources[0].name in self.float_tensors and not reads_sizes:
            rank = len(self.shapes[sources[0].name])
            if _get_clip_range(fx_node):
                return "relu", OperatorRole.DATA_MOVEMENT
            if kind in _DATA_MOVEMENT_TYPES:
                return _DATA_MOVEMENT_TYPES[kind], OperatorRole.DATA_MOVEMENT
            if kind == "pad" and args[2] == "constant" and not args[3]:
                return "pad_channels" if any(args[1][2 * rank - 4 :]) else "pad", OperatorRole.DATA_MOVEMENT
            if kind == "mean" and len(args) > 1 and min(axis % rank for axis in args[1] or [0]) > 1:
                return "mean", OperatorRole.COMPUTE
            # A constant operand would be quantized per tensor, which is too coarse.
            has_scalar = kind in ("add", "mul") and not isinstance(args[1], fx.Node)
            has_constant = has_scalar or any(source.name not in self.float_tensors for source in sources)
            if kind in _COMPUTE_TYPES and not has_constant:
                return _COMPUTE_TYPES[kind], OperatorRole.COMPUTE
        return _FLOAT_TYPES.get(kind, kind), OperatorRole.FLOAT


def list_constants(fx_node: fx.Node) -> list[fx.Node]:
    return [source for source in fx_node.all_input_nodes if source.op == "get_attr"]


def _get_clip_range(fx_node: fx.Node) -> tuple[float, float] | None:
    kind = get_operator_name(fx_node)
    if kind in ("relu", "relu6"):
        return 0.0, 6.0 if kind == "relu6" else math.inf
    if kind not in ("hardtanh", "clamp") or len(fx_node.all_input_nodes) > 1:
        return None
    _, minimum, maximum = fx_node.args
    minimum, maximum = (
        -math.inf if minimum is None else float(minimum),
        math.inf if maximum is None else float(maximum),
    )
    return (minimum, maximum) if minimum <= 0 <= maximum else None
