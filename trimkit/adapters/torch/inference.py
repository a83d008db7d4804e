"""Runs a network as its exported files must run: in eval mode, and without fused kernels."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch
from torch import nn

from trimkit.adapters.torch.outputs import list_tensors, to_numpy
from trimkit.core.signature import InputArrays, Signature
from trimkit.formats.comparison import find_other_sizes

MAX_NETWORK_STRIDE = 32


@contextmanager
def inference_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in eval mode, and restore its mode on exit.

    This also disables the fused transformer kernels. No converter supports them, and they return zeros at
    padded positions, unlike the operators that they replace.
    """
    was_training, was_fused = network.training, torch.backends.mha.get_fastpath_enabled()
    if was_training:
        network.eval()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
        if was_training:
            network.train()


def to_input_tensors(signature: Signature, batch: InputArrays) -> tuple[torch.Tensor, ...]:
    """Return copies in the model's layout, so that in-place operators do not modify `batch`."""
    return tuple(map(torch.tensor, signature.to_model_layout(batch)))


@torch.no_grad()
def run_network(network: nn.Module, signature: Signature, batch: InputArrays) -> list[np.ndarray]:
    """Return the outputs for a channels-last `batch`, with the shapes that `network` gives them."""
    return [to_numpy(tensor) for tensor in list_tensors(network(*to_input_tensors(signature, batch)))]


def list_probe_sizes(network: nn.Module, signature: Signature) -> list[dict[str, int]]:
    """Return other sizes of the dynamic axes that `network` accepts, each by axis name.

    They include sizes at which every strided layer gets an even length, and an odd one, since a converter
    may have fixed a padding or a Python branch that depends on the parity.
    """
    if not signature.dynamic_sizes:
        return []
    predict_outputs = partial(run_network, network, signature)
    inputs_only = Signature(inputs=signature.inputs)
    probes = find_other_sizes(inputs_only, predict_outputs, signature.create_example_inputs(1))
    for offset in (0, 1):
        sizes = {
            name: (size // MAX_NETWORK_STRIDE + 1) * MAX_NETWORK_STRIDE + offset
            for name, size in signature.dynamic_sizes.items()
        }
        with suppress(Exception):  # User code reports a wrong size with any exception type.
            predict_outputs(signature.resize_axes(sizes).create_example_inputs(1))
            probes.append(sizes)
    return probes
