"""Decides which nodes run integer kernels, and therefore which tensors are quantized."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole
from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.algorithms.quantization.parameters import UNIT_RANGE_16_BITS, QuantizationParameters

_ELEMENTWISE_OPS = ("add", "sub", "mul", "div", "cast", "reshape")


@dataclass(frozen=True)
class PrecisionAssignment:
    """The default has every node in float."""

    integer_nodes: set[str] = field(default_factory=set)
    float_outputs: set[str] = field(default_factory=set)
    quantized_tensors: set[str] = field(default_factory=set)
    """Tensors that an integer node reads or writes."""

    def has_quantized_output(self, node: GraphNode) -> bool:
        return node.name in self.integer_nodes and node.name not in self.float_outputs


def assign_precisions(
    executor: GraphExecutor, float_nodes: Collection[str], full_integer: bool
) -> PrecisionAssignment:
    """Give integer kernels to all layers outside `float_nodes`, and to the operators that feed them."""
    float_nodes = set(float_nodes) if full_integer else {*float_nodes, *_find_input_normalization(executor)}
    integer_nodes, float_outputs, quantized, float_only = set[str](), set[str](), set[str](), set[str]()
    for node in reversed(executor.graph.nodes):
        consumers = {consumer.name for name in node.outputs for consumer in executor.consumers[name]}
        is_optional = node.role != OperatorRole.LAYER and not full_integer
        # Quantizing the input of a float-only operator, such as a transformer's LayerNorm, has no benefit.
        prefers_float = consumers & float_only or _is_better_in_float(node)
        if node.role == OperatorRole.FLOAT or (is_optional and prefers_float):
            float_only.add(node.name)
        elif node.name not in float_nodes and (consumers & integer_nodes or not is_optional):
            integer_nodes.add(node.name)
            quantized.update(node.inputs)
            if node.supports_float_output and not consumers & integer_nodes:
                float_outputs.add(node.name)
            else:
                quantized.update(node.outputs)
    return PrecisionAssignment(integer_nodes, float_outputs, quantized & executor.shapes.keys())


def _is_better_in_float(node: GraphNode) -> bool:
    """A float lookup keeps a scale per row of its int8 table, whereas the integer kernel has only one."""
    is_lookup = node.op == "embedding" and node.weight_count > 0
    return is_lookup or (node.op == "matmul" and node.supports_float_output)


def _find_input_normalization(executor: GraphExecutor) -> Iterator[str]:
    """Yield the nodes that normalize the inputs. Raw features differ too much in range to share a scale."""
    raw_tensors = set(executor.graph.inputs)
    for node in executor.graph.nodes:
        if node.op in _ELEMENTWISE_OPS and len(node.inputs) == 1 and node.inputs[0] in raw_tensors:
            raw_tensors.update(node.outputs)
            yield node.name


def apply_kernel_constraints(
    executor: GraphExecutor,
    assignment: PrecisionAssignment,
    qparams: Mapping[str, QuantizationParameters],
    is_symmetric: bool,
) -> dict[str, QuantizationParameters]:
    """Return `qparams` with the breakpoints, fixed outputs and shared scales that integer kernels require."""
    result = {name: entry.to_symmetric() if is_symmetric else entry for name, entry in qparams.items()}
    integer_nodes = [node for node in executor.graph.nodes if node.name in assignment.integer_nodes]
    for node in integer_nodes:
        if node.breakpoint_value and not is_symmetric and result[node.inputs[0]].bits != 16:
            source = find_source_tensor(executor, node.inputs[0])
            result[source] = result[source].align_to_breakpoint(node.breakpoint_value)
    for node in integer_nodes:
        if node.role == OperatorRole.DATA_MOVEMENT or node.fixed_qparams:
            required = node.fixed_qparams or result[node.inputs[0]]
            if node.fixed_qparams and result[node.outputs[0]].bits == 16:
                required = UNIT_RANGE_16_BITS
            required = required.to_symmetric() if is_symmetric else required
            result |= {name: required for name in node.outputs if name in executor.shapes}
    return result


def find_source_tensor(executor: GraphExecutor, tensor: str) -> str:
    """Follow `tensor` back through data movement operators."""
    while (producer := executor.producers.get(tensor)) and producer.role == OperatorRole.DATA_MOVEMENT:
        tensor = producer.inputs[0]
    return tensor


def find_value_consumers(executor: GraphExecutor, tensor: str) -> Iterator[GraphNode]:
    """Yield the nodes that read `tensor`, directly or through data movement operators."""
    for consumer in executor.consumers[tensor]:
        yield consumer
        for name in consumer.outputs if consumer.role == OperatorRole.DATA_MOVEMENT else ():
            yield from find_value_consumers(executor, name)


def split_blocks(executor: GraphExecutor) -> list[frozenset[str]]:
    """Split the nodes wherever the only live tensor has no activation function and feeds a layer."""
    blocks, members = [], set[str]()
    live = dict.fromkeys(executor.graph.inputs)
    for index, node in enumerate(executor.graph.nodes):
        members.add(node.name)
        live = executor.select_live(live | dict.fromkeys(node.outputs), index + 1)
        is_linear = (node.role == OperatorRole.LAYER and not node.clip) or node.op == "add"
        consumers = executor.consumers[node.outputs[0]] if is_linear and len(live) == 1 else ()
        if any(consumer.role == OperatorRole.LAYER for consumer in consumers):
            blocks.append(frozenset(members))
            members.clear()
    return blocks
