"""Decompositions of ATen operators that the ONNX or TFLite converter does not support."""

from collections.abc import Sequence
from typing import Any

import torch

aten = torch.ops.aten


def _decompose_adaptive_max_pool(values: torch.Tensor, sizes: Sequence[int]) -> tuple[torch.Tensor, None]:
    for axis, count in enumerate(sizes, values.ndim - len(sizes)):
        length = values.shape[axis]
        bounds = [(index * length // count, -(-(index + 1) * length // count)) for index in range(count)]
        windows = [values.narrow(axis, start, end - start) for start, end in bounds]
        values = torch.cat([window.amax(axis, keepdim=True) for window in windows], axis)
    return values, None


def _decompose_rrelu(
    values: torch.Tensor, noise: torch.Tensor, lower: float = 1 / 8, upper: float = 1 / 3, *_: Any, **__: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.nn.functional.leaky_relu(values, (lower + upper) / 2), noise


def _decompose_bilinear(
    left: torch.Tensor, right: torch.Tensor, weight: torch.Tensor, bias: Any = None
) -> torch.Tensor:
    products = (left.unsqueeze(-1) * right.unsqueeze(-2)).flatten(-2)
    return torch.nn.functional.linear(products, weight.flatten(1), bias)


def _decompose_slice_scatter(
    values: torch.Tensor,
    update: torch.Tensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> torch.Tensor:
    """Decompose assignment to a slice, as in circular padding."""
    if step != 1 or not all(isinstance(x, int | None) for x in (start, end, values.shape[dim])):
        return NotImplemented
    start, end, _ = slice(start, end).indices(values.shape[dim])
    pieces = (values.narrow(dim, 0, start), update, values.narrow(dim, end, values.shape[dim] - end))
    return torch.cat([piece for piece in pieces if piece.shape[dim]], dim)


DECOMPOSITIONS = {
    aten.bilinear.default: _decompose_bilinear,
    aten.slice_scatter.default: _decompose_slice_scatter,
    aten.adaptive_max_pool2d.default: _decompose_adaptive_max_pool,
    aten.adaptive_max_pool3d.default: _decompose_adaptive_max_pool,
    aten.rrelu_with_noise_functional.default: _decompose_rrelu,
}
