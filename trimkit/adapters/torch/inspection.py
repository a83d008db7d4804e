"""Reads the layers of a float or quantized `.pt2` file."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx

from trimkit.adapters.torch.fx import archive, deserialize, folding, modules
from trimkit.adapters.torch.fx.dynamic_shapes import RECURRENT_OPERATORS
from trimkit.core.results import LayerInfo
from trimkit.core.signature import Signature
from trimkit.formats.model_info import create_layer_info

_MATMUL_OPERATORS = ("linear", "matmul", "mm", "bmm")


def describe_layers(path: Path, signature: Signature) -> list[tuple[LayerInfo, np.ndarray]]:
    """Return each layer's `LayerInfo` and dequantized weights.

    No layer counts as integer: PyTorch runs a quantized program by dequantizing and computing in float.
    """
    module = deserialize.build_module(archive.read_program(path))
    modules.restore_linear_operators(module.graph)
    origins, layers = folding.find_constant_origins(module.graph), []
    shapes: dict[fx.Node, torch.Size] = {}
    constants: dict[fx.Node, torch.Tensor] = {}

    def record_layer(node: fx.Node, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            shapes[node] = value.shape
        if node in origins:
            constants[node] = value
        elif description := _describe_operator(node, shapes):
            kind, kernels, macs = description
            constant_kernels = [kernel for kernel in kernels if kernel in origins]
            arrays = [constants[kernel].detach().numpy() for kernel in constant_kernels]
            weights = arrays[0] if len(arrays) == 1 else np.concatenate([np.empty(0, "f4"), *arrays], None)
            name = folding.get_layer_name(origins[constant_kernels[0]]) if constant_kernels else node.name
            kind = "matmul" if kind == "dense" and not constant_kernels else kind
            layers.append((create_layer_info(name, kind, weights, macs // 2, is_integer=False), weights))

    folding.trace_values(module, archive.create_example_tensors(signature, 2), record_layer)
    return layers


def _describe_operator(
    node: fx.Node, shapes: dict[fx.Node, torch.Size]
) -> tuple[str, list[fx.Node], int] | None:
    """Return an operator's kind, the arguments that may be its weights, and its multiply-accumulates."""
    name = deserialize.get_operator_name(node)
    if name in _MATMUL_OPERATORS:
        return "dense", [node.args[1]], shapes[node].numel() * shapes[node.args[0]][-1]
    if name.startswith("conv_transpose") or name in modules.CONVOLUTIONS:
        is_transposed = "transpose" in name or deserialize.get_arguments(node).get("transposed")
        macs = shapes[node.args[0] if is_transposed else node].numel() * math.prod(shapes[node.args[1]][1:])
        return "conv_transpose" if is_transposed else "conv", [node.args[1]], macs
    if name in RECURRENT_OPERATORS:
        kernels = [weight for weight in deserialize.get_arguments(node)["params"] if len(shapes[weight]) == 2]
        step_count = math.prod(shapes[node.args[0]][:-1])
        return "recurrent", kernels, step_count * sum(shapes[kernel].numel() for kernel in kernels)
    if name == "scaled_dot_product_attention":
        query, key = shapes[node.args[0]], shapes[node.args[1]]
        return "matmul", [], (query.numel() + shapes[node].numel()) * key[-2]
    return None
