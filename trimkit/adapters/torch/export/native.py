"""Converts float PyTorch networks to `.pt2` files."""

from functools import partial

from torch import nn

from trimkit.adapters.dynamic_axes import fix_dynamic_axes
from trimkit.adapters.torch.export import conversion
from trimkit.adapters.torch.fx import archive
from trimkit.adapters.torch.inference import run_network
from trimkit.core.signature import Signature


def convert_to_pt2(network: nn.Module, signature: Signature) -> tuple[bytes, Signature]:
    """Return the file's content and its signature."""
    program = archive.capture_network(network, signature, names_outputs=True)
    cases = conversion.create_size_cases(network, signature)
    if cases and not conversion.matches_cases(cases, partial(run_network, program.module(), signature)):
        return convert_to_pt2(network, fix_dynamic_axes(signature, ".pt2", conversion.SPECIALIZED_REASON))
    return archive.serialize_program(program, signature), signature
