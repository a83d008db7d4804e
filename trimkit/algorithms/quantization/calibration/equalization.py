"""Cross-layer equalization: scales channels to a common range, so that one per-tensor scale fits them all.

A group is a set of tensors joined by operators that commute with per-channel scaling: ReLU, residual
addition, pooling and gating. Adjacent layers fold the scales into their weights. Any other adjacent operator
must run in float and apply them at run time, which costs latency.
"""

import hashlib
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from functools import partial

from scipy.cluster.hierarchy import DisjointSet

from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole
from trimkit.algorithms.quantization.graph_executor import GraphExecutor

_SPATIAL_OPS = ("pool", "mean", "pad")


@dataclass(frozen=True)
class EqualizationGroup:
    axes: dict[str, int]
    """The channel axis of each tensor in the group."""
    consumer_layers: list[GraphNode]
    scaled_producers: list[GraphNode]
    """Operators, other than layers, that must multiply their output."""
    scaled_consumers: list[GraphNode]
    """Operators, other than layers, that must divide their input."""
    gated_nodes: list[GraphNode]
    """Self-gated activations inside the group. Only their gates divide the scales out."""
    is_patch_embedding: bool
    """Whether the group is just the output of a patch convolution, whose kernel cannot write floats."""

    @property
    def scaled_nodes(self) -> list[GraphNode]:
        return self.scaled_producers + self.scaled_consumers

    @property
    def is_foldable(self) -> bool:
        """The scales of a `channel_scale` node or a patch embedding count as free beside their layers."""
        producers = (node.can_fold_scales or node.op == "channel_scale" for node in self.scaled_producers)
        return (self.is_patch_embedding or not self.scaled_consumers) and all(producers)


def find_shared_layers(executor: GraphExecutor) -> set[str]:
    """Return the layers with tied weights, such as the steps of an unrolled LSTM."""
    layers = executor.graph.layers
    digests = {name: hashlib.sha256(layer.weight.tobytes()).digest() for name, layer in layers.items()}
    counts = Counter(digests.values())
    return {name for name, digest in digests.items() if counts[digest] > 1 or layers[name].is_tied}


def find_groups(
    executor: GraphExecutor, fixed_layers: set[str], gated_ops: Container[str] = ()
) -> list[EqualizationGroup]:
    """Return the groups that can be equalized without changing the weights of `fixed_layers`.

    Groups extend across the self-gated activations in `gated_ops`.
    """
    components = DisjointSet(executor.shapes)
    for node in executor.graph.nodes:
        for name in _get_equivariant_inputs(executor, gated_ops, node):
            components.merge(name, node.outputs[0])
    order = {name: index for index, name in enumerate(executor.shapes)}
    subsets = (sorted(tensors, key=order.__getitem__) for tensors in components.subsets())
    return [
        group for tensors in subsets if (group := _create_group(executor, tensors, fixed_layers, gated_ops))
    ]


def _is_vector(shape: tuple[int, ...]) -> bool:
    return sum(size > 1 for size in shape[1:]) <= 1


def _get_equivariant_inputs(
    executor: GraphExecutor, gated_ops: Container[str], node: GraphNode
) -> tuple[str, ...]:
    """Return the inputs whose channel scales propagate unchanged to `node`'s output."""
    shapes = [executor.shapes.get(name) for name in (*node.inputs[:1], *node.outputs)]
    if len(shapes) != 2 or shapes[0] is None or shapes[1] is None:
        return ()
    if node.op in ("relu", "leaky_relu", *_SPATIAL_OPS) or node.op in gated_ops:
        return node.inputs[:1]
    if node.op == "reshape":
        are_vectors = _is_vector(shapes[0]) and _is_vector(shapes[1])
        return node.inputs[:1] if shapes[0][-1] == shapes[1][-1] > 1 or are_vectors else ()
    if node.op == "add" and len(node.inputs) == 2:
        return node.inputs
    if node.op == "mul" and len(node.inputs) == 2:
        signals = tuple(name for name in node.inputs if not _is_gate(executor, name))
        return signals if len(signals) == 1 else ()
    return ()


def _is_gate(executor: GraphExecutor, tensor: str) -> bool:
    producer = executor.producers.get(tensor)
    if producer and producer.op == "reshape":
        return _is_gate(executor, producer.inputs[0])
    return producer is not None and producer.op in ("sigmoid", "hard_sigmoid")


def _create_group(
    executor: GraphExecutor, tensors: list[str], fixed_layers: set[str], gated_ops: Container[str]
) -> EqualizationGroup | None:
    graph, get_inputs = executor.graph, partial(_get_equivariant_inputs, executor, gated_ops)
    for name in tensors:
        if name not in executor.producers or not executor.consumers[name] or name in graph.outputs:
            return None
    producers = [node for name in tensors if not get_inputs(node := executor.producers[name])]
    consumers = [
        node for name in tensors for node in executor.consumers[name] if name not in get_inputs(node)
    ]
    consumer_layers = [node for node in consumers if node.role == OperatorRole.LAYER]
    layer_tensors = [(node.name, node.outputs[0]) for node in producers if node.role == OperatorRole.LAYER]
    layer_tensors += [(node.name, node.inputs[0]) for node in consumer_layers]
    scaled_producers = [node for node in producers if node.role != OperatorRole.LAYER]
    scaled_consumers = [node for node in consumers if node.role != OperatorRole.LAYER]
    is_patch_embedding = len(tensors) == 1 and not consumer_layers and _is_patch_layer(executor, producers[0])
    scaled_nodes = [] if is_patch_embedding else scaled_producers + scaled_consumers
    if (
        not layer_tensors
        or any(layer in fixed_layers for layer, _ in layer_tensors)
        or any(node.role == OperatorRole.DATA_MOVEMENT or len(node.outputs) > 1 for node in scaled_nodes)
        or any(len(node.inputs) > 1 for node in scaled_consumers)
        or not (axes := _find_channel_axes(executor, tensors, layer_tensors))
    ):
        return None
    channel_count = executor.shapes[tensors[0]][axes[tensors[0]]]
    if any(graph.layers[node.name].input_channel_count != channel_count for node in consumer_layers):
        return None
    gated_nodes = [node for name in tensors if (node := executor.producers[name]).op in gated_ops]
    return EqualizationGroup(
        axes, consumer_layers, scaled_producers, scaled_consumers, gated_nodes, is_patch_embedding
    )


def _is_patch_layer(executor: GraphExecutor, node: GraphNode) -> bool:
    layer = executor.graph.layers.get(node.name)
    return layer is not None and 1 < max(layer.geometry.kernel, default=1) == min(layer.geometry.strides)


def _find_channel_axes(
    executor: GraphExecutor, tensors: list[str], layer_tensors: list[tuple[str, str]]
) -> dict[str, int] | None:
    """Return the channel axis of each of `tensors`, or None if they have no consistent one.

    `layer_tensors` pairs the name of each adjacent layer with the tensor that it reads or writes.
    """
    layers, shapes = executor.graph.layers, executor.shapes
    first_layer, first_tensor = layer_tensors[0]
    channel_count = shapes[first_tensor][layers[first_layer].geometry.channel_axis]
    spatial_layers = [layer for layer, name in layer_tensors if not _is_vector(shapes[name])]
    axis, *other_axes = {layers[layer].geometry.channel_axis for layer in spatial_layers or [first_layer]}
    convolution_axes = {layer.geometry.channel_axis for layer in layers.values() if layer.geometry.kernel}
    has_spatial_op = any(executor.producers[name].op in _SPATIAL_OPS for name in tensors)
    if other_axes or channel_count == 1 or (has_spatial_op and axis not in convolution_axes):
        return None
    axes = {}
    for name in tensors:
        shape = shapes[name]
        is_channel_vector = _is_vector(shape) and channel_count in shape[1:]
        axes[name] = shape.index(channel_count, 1) if is_channel_vector else axis
        is_reshaped = executor.producers[name].op == "reshape" and not is_channel_vector and axis != -1
        is_supported_axis = len(shape) >= 2 and axes[name] in (1, -1, len(shape) - 1)
        if is_reshaped or not is_supported_axis or shape[axes[name]] != channel_count:
            return None
    return axes
