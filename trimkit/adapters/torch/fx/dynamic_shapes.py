"""Makes the batch size of an exported graph dynamic, where shape arguments contain it as a constant."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from trimkit.adapters.torch.fx.deserialize import get_operator_name

DynamicShapes = dict[str, list[int | str | None]]
"""A new shape argument by node name; None denotes the batch size, and `_KEEP` the node's own entry."""

_KEEP = "keep"
RESHAPE_OPERATORS = ("view", "reshape")
_SHAPE_ARGUMENT_INDEX = dict.fromkeys((*RESHAPE_OPERATORS, "expand", "new_zeros", "new_ones"), 1)
_SHAPE_ARGUMENT_INDEX |= {"zeros": 0, "ones": 0}
RECURRENT_OPERATORS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def infer_dynamic_shapes(
    module: fx.GraphModule, inputs: Sequence[torch.Tensor], keeps_sizes: bool = False
) -> DynamicShapes:
    """Find the batch axis of each shape argument. `module` must run on half the batch of `inputs`.

    With `keeps_sizes`, the other entries of a shape argument stay as they are, since they may be dynamic.
    """
    batch_size = len(inputs[0]) // 2
    finder = _BatchAxisFinder(module, batch_size, keeps_sizes)
    with torch.no_grad():
        finder.run(*(tensor[:batch_size].clone() for tensor in inputs))
        finder.run(*(tensor.clone() for tensor in inputs))
    return finder.shapes


def apply_dynamic_shapes(module: fx.GraphModule, shapes: DynamicShapes) -> None:
    graph = module.graph
    first_input = next(iter(graph.nodes))
    for node in list(graph.nodes):
        if get_operator_name(node) in RESHAPE_OPERATORS and isinstance(node.args[1], list):
            node.target = torch.ops.aten.reshape.default
        if node.name not in shapes:
            continue
        index = _SHAPE_ARGUMENT_INDEX[get_operator_name(node)]
        shape: list[Any] = [
            node.args[index][axis] if size == _KEEP else size and int(size)
            for axis, size in enumerate(shapes[node.name])
        ]
        if shapes[node.name] == [None, -1]:
            # Unlike a reshape, this remains valid after channel pruning.
            node.target, node.args = torch.ops.aten.flatten.using_ints, (node.args[0], 1, -1)
            continue
        if None in shape:
            with graph.inserting_before(node):
                shape[shape.index(None)] = graph.call_function(torch.ops.aten.sym_size.int, (first_input, 0))
        node.update_arg(index, shape)
    module.recompile()


class _BatchAxisFinder(fx.Interpreter):
    """Records results on the first run. On the second, at twice the batch size, finds the doubled axes."""

    def __init__(self, module: fx.GraphModule, batch_size: int, keeps_sizes: bool) -> None:
        super().__init__(module)
        self.batch_size, self.keeps_sizes = batch_size, keeps_sizes
        self.first_results: dict[fx.Node, torch.Tensor] = {}
        self.shapes: DynamicShapes = {}

    def run_node(self, node: fx.Node) -> Any:
        index = _SHAPE_ARGUMENT_INDEX.get(get_operator_name(node))
        if index is None or not isinstance(node.args[index], list):
            return super().run_node(node)
        if node not in self.first_results:
            self.first_results[node] = (result := super().run_node(node)).clone()
            return result
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if get_operator_name(node) in RESHAPE_OPERATORS:
            return self._run_reshape(node, args[0], args[1])
        shape = list(args[index])
        axis = int(any(get_operator_name(user) in RECURRENT_OPERATORS for user in node.users))
        entries, first = node.args[index], self.first_results[node]
        holds_batch_size = entries[axis : axis + 1] == [self.batch_size]
        if holds_batch_size and not self._is_batch_symbolic(entries, shape, first):
            self.shapes[node.name] = [None if i == axis else _KEEP for i in range(len(shape))]
            shape[axis] *= 2
        return node.target(*args[:index], shape, *args[index + 1 :], **kwargs)

    @staticmethod
    def _is_batch_symbolic(entries: list[Any], sizes: list[int], first: torch.Tensor) -> bool:
        """Whether a computed entry of a shape argument changed with the batch size."""
        triples = zip(entries, sizes, first.shape, strict=True)
        return any(isinstance(entry, fx.Node) and size != first_size for entry, size, first_size in triples)

    def _run_reshape(self, node: fx.Node, source: torch.Tensor, target: list[int]) -> torch.Tensor:
        first, entries = self.first_results[node], node.args[1]
        is_symbolic = self._is_batch_symbolic(entries, target, first)
        if source.numel() != 2 * first.numel() or not first.numel():
            return source.reshape(target)
        shapes = [[*first.shape[:axis], -1, *first.shape[axis + 1 :]] for axis in range(first.ndim)]
        if is_symbolic:
            axis = next(i for i, size in enumerate(source.reshape(target).shape) if size != first.shape[i])
        else:
            # The batch axis is the one whose first half equals the first run's result, or else axis 0.
            axes = sorted(range(first.ndim - 1), key=lambda axis: first.shape[axis] != self.batch_size)
            halves = ((axis, source.reshape(shapes[axis]).chunk(2, axis)[0]) for axis in axes)
            axis = next((axis for axis, half in halves if is_close(half, first)), 0)
        is_flatten = axis == 0 and source.ndim > 1 and shapes[0][1:] == [math.prod(source.shape[1:])]
        if not self.keeps_sizes:
            self.shapes[node.name] = [None, -1] if is_flatten else [*shapes[axis]]
        elif not is_symbolic and entries[axis] != -1:
            if -1 in target and target[axis] != self.batch_size:
                raise ValueError(f"`{node.name}` merges the batch axis with another one")
            size = None if -1 in target else -1
            self.shapes[node.name] = [size if i == axis else _KEEP for i in range(first.ndim)]
        return source.reshape(shapes[axis])


def is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether the tensors are equal within 1e-3 of the largest magnitude in `expected`."""
    if actual.shape != expected.shape:
        return False
    if not expected.numel():
        return True
    expected = expected.float()
    tolerance = 1e-3 * float(expected.nan_to_num(0, 0, 0).abs().max()) + 1e-6
    return bool(torch.allclose(actual.float(), expected, rtol=0, atol=tolerance, equal_nan=True))
