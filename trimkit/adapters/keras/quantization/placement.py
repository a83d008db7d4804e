"""Applies the shared quantizer placement rule to the layer calls of a Keras model."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from trimkit.adapters.keras.backend import keras, tf
from trimkit.adapters.keras.hooks import CallKey, LayerCall, intercept_calls
from trimkit.adapters.keras.loading.signature import trace_function
from trimkit.adapters.keras.model import KerasModel
from trimkit.adapters.keras.pruning.layer_view import list_kernel_names
from trimkit.adapters.keras.traversal import list_leaf_layers
from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole
from trimkit.algorithms.quantization.placement import place_quantizers

_DATA_MOVEMENT_NAMES = ["Flatten", "Reshape", "Permute", "Identity", "Dropout", "MaxPooling"]
_DATA_MOVEMENT_NAMES += ["ZeroPadding", "Cropping"]
_BatchNorm = keras.layers.BatchNormalization
_RELU_FUSING_TYPES = (_BatchNorm, keras.layers.Add, keras.layers.Subtract, keras.layers.Multiply)


@dataclass
class CallQuantizers:
    """The tensor name of each quantized call argument and result."""

    inputs: dict[CallKey, str] = field(default_factory=dict)
    """Only for tensors that are not already quantized by the call that produces them."""
    outputs: dict[CallKey, str] = field(default_factory=dict)
    bits: dict[str, int] = field(default_factory=dict)
    """By tensor name."""


@dataclass
class RecordedCall:
    key: CallKey
    layer: Any
    input: Any
    output: Any
    consumer_count: int
    """The number of the call's operations that consume `input`."""


def record_calls(model: KerasModel) -> list[RecordedCall]:
    """Trace `model`, and return the calls of its leaf layers in execution order."""
    calls: list[RecordedCall] = []

    def record_call(call: LayerCall) -> Any:
        previous_count = len(_list_consumers(call.input))
        output = call.run()
        consumer_count = len(_list_consumers(call.input)) - previous_count
        calls.append(RecordedCall(call.key, call.layer, call.input, output, consumer_count))
        return output

    def forward(batch: list[Any]) -> Any:
        calls.clear()
        with intercept_calls(list_leaf_layers(model.network), record_call):
            return model.forward(batch)

    trace_function(forward, model.signature.inputs)
    return calls


def place_call_quantizers(
    calls: list[RecordedCall], weighted_ids: set[int], excluded_ids: set[int], bits: int
) -> CallQuantizers:
    """`weighted_ids` identifies the layers that have kernels, and `excluded_ids` those that stay in float."""
    nodes = _build_nodes(calls, weighted_ids, excluded_ids)
    excluded = {node.name for call, node in zip(calls, nodes, strict=True) if id(call.layer) in excluded_ids}
    upstream_ids = _find_upstream_ids([call.input for call in calls if id(call.layer) in weighted_ids])
    inner_nodes = {
        node.name
        for call, node in zip(calls, nodes, strict=True)
        if not upstream_ids.isdisjoint(map(id, tf.nest.flatten(call.output)))
    }
    placement, quantizers = place_quantizers(nodes, excluded, bits, inner_nodes), CallQuantizers()
    for call, node in zip(calls, nodes, strict=True):
        if node.name in excluded or node.role in (OperatorRole.DATA_MOVEMENT, OperatorRole.FLOAT):
            continue
        for name in node.inputs:
            if placement.owners[name] not in quantizers.outputs.values():
                quantizers.inputs[call.key] = name
                quantizers.bits[name] = placement.bits[placement.owners[name]]
        # The outputs of calls before the first layer are quantized only where a layer consumes them.
        for name in placement.bits.keys() & node.outputs if quantizers.bits else ():
            quantizers.outputs[call.key], quantizers.bits[name] = name, placement.bits[name]
    return quantizers


def _find_upstream_ids(values: list[Any]) -> set[int]:
    """Return the IDs of the tensors in `values`, and of all tensors that they are computed from."""
    tensor_ids: set[int] = set()
    pending = list(filter(tf.is_symbolic_tensor, tf.nest.flatten(values)))
    while pending:
        if id(tensor := pending.pop()) not in tensor_ids:
            tensor_ids.add(id(tensor))
            pending.extend(tensor.op.inputs)
    return tensor_ids


def _build_nodes(
    calls: list[RecordedCall], weighted_ids: set[int], excluded_ids: set[int]
) -> list[GraphNode]:
    """Return one node per call, which lists only the tensors that may be quantized at that call."""
    nodes = []
    names: dict[int, str] = {}  # By tensor ID.
    is_excluded: dict[int, bool] = {}  # By the ID of a tensor that is fused into its consumer.
    for index, call in enumerate(calls):
        source = names.setdefault(id(call.input), f"input_{index}")
        is_movement = any(name in type(call.layer).__name__ for name in _DATA_MOVEMENT_NAMES)
        output = source if is_movement and call.output is call.input else f"output_{index}"
        names[id(call.output)] = output
        is_float = id(call.layer) in excluded_ids or is_excluded.get(id(call.input), False)
        inputs, outputs = [], [output] if _is_float_tensor(call.output) else []
        if id(call.layer) in weighted_ids:
            role, inputs = OperatorRole.LAYER, [source] if _is_float_tensor(call.input) else []
        elif is_movement:
            role, inputs = OperatorRole.DATA_MOVEMENT, [source]
        else:
            role = OperatorRole.FLOAT if is_float else OperatorRole.COMPUTE
        if _find_fused_consumer(call, calls, role == OperatorRole.LAYER):
            is_excluded[id(call.output)], outputs = is_float, []
        nodes.append(GraphNode(str(index), type(call.layer).__name__.lower(), role, (*inputs,), (*outputs,)))
    return nodes


def find_folded_norms(calls: list[RecordedCall]) -> dict[int, Any]:
    """Return the BatchNorm layer, or None, that export folds into each convolution or dense layer, by ID.

    A layer is omitted if export may fold any other factor into its kernel.
    """
    norms, call_counts = {}, Counter(id(call.layer) for call in calls)
    for call in calls:
        if call_counts[id(call.layer)] == 1 and list_kernel_names("", call.layer):
            consumer = _find_fused_consumer(call, calls, is_weighted=True)
            if consumer and isinstance(consumer.layer, _BatchNorm):
                is_channels_last = consumer.layer.axis in (-1, call.output.shape.rank - 1)
                if is_channels_last and not _is_multiplied(consumer.output):
                    norms[id(call.layer)] = consumer.layer
            elif not _is_linear(call.layer) or not _is_multiplied(call.output):
                norms[id(call.layer)] = None
    return norms


def _is_multiplied(tensor: Any) -> bool:
    """Return whether the chain of single consumers of `tensor` may multiply it by a constant."""
    while len(consumers := _list_consumers(tensor)) == 1:
        if consumers[0].type not in ("Identity", "Squeeze", "Reshape", "Add", "AddV2", "BiasAdd"):
            return consumers[0].type in ("Mul", "Sub", "RealDiv", "Neg", "FusedBatchNormV3")
        tensor = consumers[0].outputs[0]
    return False


def _find_fused_consumer(
    call: RecordedCall, calls: list[RecordedCall], is_weighted: bool
) -> RecordedCall | None:
    """Return the only consumer of the output of `call`, if it is a BatchNorm or ReLU that converters fuse."""
    consumers = [other for other in calls if other.input is call.output]
    if len(consumers) != 1 or not _is_float_tensor(call.output):
        return None
    consumer, is_linear = consumers[0], is_weighted and _is_linear(call.layer)
    if len(_list_consumers(call.output)) > consumer.consumer_count:
        return None
    if isinstance(consumer.layer, _BatchNorm):
        return consumer if is_linear else None
    can_fuse_relu = is_linear or isinstance(call.layer, _RELU_FUSING_TYPES)
    return consumer if can_fuse_relu and _is_relu(consumer.layer) else None


def _list_consumers(value: Any) -> list[Any]:
    return value.consumers() if tf.is_symbolic_tensor(value) else []


def _is_linear(layer: Any) -> bool:
    return getattr(layer, "activation", None) in (None, keras.activations.linear)


def _is_relu(layer: Any) -> bool:
    if isinstance(layer, keras.layers.ReLU):
        return not layer.negative_slope and not layer.threshold and layer.max_value in (None, 6)
    relus = (keras.activations.relu, keras.activations.relu6)
    return isinstance(layer, keras.layers.Activation) and layer.activation in relus


def _is_float_tensor(value: Any) -> bool:
    return tf.is_tensor(value) and value.dtype == tf.float32
