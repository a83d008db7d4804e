"""Converts what a network's `forward` returns to the outputs of its signature."""

import copy
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.utils._pytree import tree_leaves

from trimkit.core.signature import OutputSpec, Signature

type NetworkResult = torch.Tensor | tuple[torch.Tensor, ...]
"""What `TorchModel.network` returns: its only output, or a flat tuple of its outputs in signature order."""
type OutputPath = tuple[str, ...]
"""The keys, field names and indices that lead to a tensor in a nested result."""


def list_outputs(result: NetworkResult, signature: Signature) -> list[torch.Tensor]:
    """Return one tensor per entry of `signature.outputs`, in the model's layout, dtype and autograd graph.

    `result` comes from `TorchModel.network`, or from a graph that was captured from it. A batched output of
    shape (batch,) becomes (batch, 1), as its `OutputSpec` declares. An unbatched output is unchanged.
    """
    tensors = list_tensors(result)
    return [_restore_rank(spec, tensor) for spec, tensor in zip(signature.outputs, tensors, strict=True)]


def _restore_rank(spec: OutputSpec, tensor: torch.Tensor) -> torch.Tensor:
    """`squeeze()` also removes the batch axis of a single sample."""
    if not spec.is_batched or tensor.ndim > len(spec.shape):
        return tensor
    return tensor[None] if spec.dynamic_axes else tensor.reshape(-1, *spec.shape)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so it becomes float32."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def list_tensors(value: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in iterate_tensors(value)]


def iterate_tensors(value: Any, path: OutputPath = ()) -> Iterator[tuple[OutputPath, torch.Tensor]]:
    """Yield each tensor in nested tuples, lists, mappings and dataclasses, with its path."""
    if isinstance(value, torch.Tensor):
        yield path, value
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, tuple | list):
        # The results of `torch.max` and `torch.topk` list their fields only in `__match_args__`.
        items = zip(getattr(value, "__match_args__", range(len(value))), value, strict=True)
    for key, item in items:
        yield from iterate_tensors(item, (*path, str(key)))


def derive_output_names(paths: Sequence[OutputPath], input_names: Collection[str]) -> list[str]:
    """Return identifiers that differ from each other and from `input_names`. An only output is "output"."""
    names: list[str] = []
    for path in paths if len(paths) > 1 else [()]:
        name = re.sub(r"\W", "_", "_".join(path)) or "output"
        name = f"output_{name}" if name[0].isdigit() else name
        while name in names or name in input_names:
            name += "_output"
        names.append(name)
    return names


@dataclasses.dataclass(frozen=True)
class _OutputHook:
    """Makes a network return a `NetworkResult`."""

    is_column: bool
    """Whether the only output is one value per sample, which files hold with the shape (batch, 1)."""

    def __call__(self, _: nn.Module, inputs: Sequence[torch.Tensor], result: Any) -> NetworkResult:
        tensors = list_tensors(result)
        if len(tensors) > 1:
            return tuple(tensors)
        return tensors[0].reshape(-1, 1) if self.is_column and tensors[0].ndim < 2 else tensors[0]


@contextmanager
def structure_outputs(network: nn.Module, names: Sequence[str]) -> Iterator[nn.Module]:
    """Yield `network` such that it returns a dict if `names` are not positional, else a `NetworkResult`."""
    is_positional = len(names) < 2 or list(names) == [f"output_{index}" for index in range(len(names))]

    def convert_result(module: nn.Module, inputs: Any, result: Any) -> Any:
        if is_positional:
            return _OutputHook(is_column=False)(module, inputs, result)
        return dict(zip(names, list_tensors(result), strict=True))

    if isinstance(network, fx.GraphModule) and not is_positional:
        # `torch.export` interprets a graph, and so skips its hooks.
        output_node = (graph := copy.deepcopy(network.graph)).output_node()
        output_node.args = (dict(zip(names, tree_leaves(output_node.args[0]), strict=True)),)
        yield fx.GraphModule(network, graph)
    else:
        with network.register_forward_hook(convert_result):
            yield network


def needs_output_hook(result: Any) -> bool:
    return not isinstance(result, torch.Tensor) or result.ndim < 2


def has_output_hook(network: nn.Module) -> bool:
    return any(isinstance(hook, _OutputHook) for hook in network._forward_hooks.values())


def attach_output_hook(network: nn.Module, signature: Signature) -> None:
    first = signature.outputs[0]
    network.register_forward_hook(_OutputHook(is_column=first.is_batched and first.shape == (1,)))
