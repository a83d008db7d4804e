"""Identifies the outputs that are intermediate values of another output, and have no `drop` of their own."""

from trimkit.core.signature import OutputSpec, Signature
from trimkit.tasks.statistics import has_positions


def is_intermediate_output(spec: OutputSpec, signature: Signature) -> bool:
    """A sentence encoder returns its token states only so that other libraries can pool them."""
    has_embedding = any(other.task == "embedding" and not has_positions(other) for other in signature.outputs)
    return has_embedding and spec.name == "last_hidden_state" and spec.task == "tensor"
