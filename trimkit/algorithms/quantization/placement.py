"""Selects the tensors that QAT and low-bit reconstruction fake-quantize, and their bit widths."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole


@dataclass(frozen=True)
class QuantizerPlacement:
    owners: dict[str, str]
    """Maps each quantized tensor to the tensor whose quantizer it uses: itself, or its source before data
    movement."""
    bits: dict[str, int]
    """The bit width of each owner."""


def place_quantizers(
    nodes: Sequence[GraphNode],
    excluded: Collection[str],
    bits: int,
    inner_nodes: Collection[str] | None = None,
) -> QuantizerPlacement:
    """Quantize the tensors from the first layer outside `excluded` to the input of each head's last layer.

    The inputs of inner layers get `bits`. All other tensors, such as the inputs of the first and last layers
    and the branches of an addition, get 8, or `bits` if that is more.
    Tensors after a last layer are left to calibration.
    `inner_nodes` are those on which a later layer depends. They are required if `nodes` omits some edges.
    """
    layers = [node for node in nodes if node.role == OperatorRole.LAYER]
    if not layers:
        return QuantizerPlacement({}, {})
    inner_nodes = _find_inner_nodes(nodes) if inner_nodes is None else inner_nodes
    integer_layers = [node for node in layers if node.name not in excluded]
    owners: dict[str, str] = {}
    for node in nodes[: nodes.index(layers[-1]) + 1]:
        is_inner = node.name in inner_nodes
        if node.role == OperatorRole.DATA_MOVEMENT and node.inputs[0] in owners:
            owners |= dict.fromkeys(node.outputs, owners[node.inputs[0]])
        elif node in integer_layers or (node.role == OperatorRole.COMPUTE and owners and is_inner):
            tensors = (*node.inputs, *node.outputs) if is_inner else node.inputs
            owners |= {name: name for name in tensors if name not in owners}
    outer_layers = [layers[0], *(node for node in layers if node.name not in inner_nodes)]
    boundaries = {owners.get(name) for node in outer_layers for name in node.inputs[:1]}
    low_bit = {owners[name] for node in integer_layers for name in node.inputs[:1]} - boundaries
    return QuantizerPlacement(
        owners, {name: bits if name in low_bit else max(bits, 8) for name in owners.values()}
    )


def _find_inner_nodes(nodes: Sequence[GraphNode]) -> set[str]:
    names: set[str] = set()
    upstream_tensors: set[str] = set()
    for node in reversed(nodes):
        if not upstream_tensors.isdisjoint(node.outputs):
            names.add(node.name)
        if node.name in names or node.role == OperatorRole.LAYER:
            upstream_tensors.update(node.inputs)
    return names


def place_low_bit_quantizers(
    nodes: Sequence[GraphNode], excluded: Collection[str], bits: int
) -> QuantizerPlacement:
    """Also give `bits` to each ReLU output that no excluded layer reads, and omit the 8-bit quantizers."""
    placement = place_quantizers(nodes, excluded, bits)
    excluded_inputs = {placement.owners.get(node.inputs[0]) for node in nodes if node.name in excluded}
    relu_outputs = {node.outputs[0] for node in nodes if node.clip} - excluded_inputs
    widths = {name: bits if name in relu_outputs else width for name, width in placement.bits.items()}
    widths = {name: width for name, width in widths.items() if width < 8}
    owners = {name: owner for name, owner in placement.owners.items() if owner in widths}
    return QuantizerPlacement(owners, widths)
