"""Converts Keras 2 models to Keras 3 layer by layer, and verifies their outputs."""

import inspect
import operator
from typing import Any

import numpy as np

from trimkit.adapters.keras.backend import keras, tf
from trimkit.formats.comparison import Tolerance, is_close

# The hard sigmoid's slope is 1/5 in Keras 2 and 1/6 in Keras 3, so its input is scaled by this factor.
_HARD_SIGMOID_SCALE = 1.2
_RENAMED_ARGUMENTS = {"LeakyReLU": {"alpha": "negative_slope"}, "ThresholdedReLU": {"theta": "threshold"}}
_OPERATORS = {
    "__operators__.add": operator.add,
    "math.add": operator.add,
    "math.subtract": operator.sub,
    "math.multiply": operator.mul,
    "math.truediv": operator.truediv,
    "math.divide": operator.truediv,
    "__operators__.getitem": operator.getitem,
    "math.reduce_mean": keras.ops.mean,
    "math.reduce_sum": keras.ops.sum,
    "math.reduce_max": keras.ops.max,
    "linalg.matmul": keras.ops.matmul,
    "clip_by_value": keras.ops.clip,
    "concat": keras.ops.concatenate,
}


def is_keras2_model(network: Any) -> bool:
    return any(base.__module__.startswith("tf_keras.") for base in type(network).__mro__)


def convert_model(old: Any) -> Any:
    """Return the Keras 3 equivalent of a functional or sequential model. Raises if there is none."""
    converted: dict[int, Any] = {}
    network = _get_converted(old, converted)
    for layer in old._flatten_layers():
        if not _is_model(layer) and id(layer) in converted and layer.weights:
            converted[id(layer)].set_weights(layer.get_weights())
    for layer in old._flatten_layers():
        if not _is_model(layer) and id(layer) in converted:
            _finalize_layer(converted[id(layer)])
    return network


def check_outputs_match(expected: Any, actual: Any) -> None:
    if not is_close(np.asarray(expected), np.asarray(actual), Tolerance(relative=1e-3, peak_relative=1e-4)):
        raise ValueError("the Keras 3 outputs differ from the Keras 2 outputs")


def _is_model(layer: Any) -> bool:
    return hasattr(layer, "fit")


def _get_converted(old: Any, converted: dict[int, Any]) -> Any:
    if id(old) not in converted:
        converted[id(old)] = (_convert_graph if _is_model(old) else _convert_layer)(old, converted)
    return converted[id(old)]


def _convert_graph(old: Any, converted: dict[int, Any]) -> Any:
    tensors = {
        id(tensor): keras.Input(tuple(tensor.shape[1:]), dtype=tensor.dtype.name, name=name)
        for tensor, name in zip(old.inputs, old.input_names, strict=True)
    }

    def convert_tensors(structure: Any) -> Any:
        return keras.tree.map_structure(lambda item: tensors.get(id(item), item), structure)

    for depth in sorted(old._nodes_by_depth, reverse=True):
        for node in old._nodes_by_depth[depth]:
            if not node.is_input:
                kwargs = {key: value for key, value in node.call_kwargs.items() if key != "name"}
                layer = _get_converted(node.layer, converted)
                outputs = keras.tree.flatten(
                    layer(*convert_tensors(node.call_args), **convert_tensors(kwargs))
                )
                tensors.update(zip(map(id, tf.nest.flatten(node.outputs)), outputs, strict=True))
    inputs, outputs = convert_tensors(old._nested_inputs), convert_tensors(old._nested_outputs)
    return keras.Model(inputs, outputs, name=old.name)


def _convert_layer(old: Any, converted: dict[int, Any]) -> Any:
    class_name = type(old).__name__
    if not type(old).__module__.startswith("tf_keras."):
        raise ValueError(f"{class_name} is a custom layer")
    if class_name.endswith("OpLambda"):
        return _convert_op_lambda(old.symbol)
    new_class = getattr(keras.layers, "ReLU" if class_name == "ThresholdedReLU" else class_name)
    new_names = _RENAMED_ARGUMENTS.get(class_name, {})
    config = {new_names.get(key, key): value for key, value in old.get_config().items()}
    parameters = {name for base in new_class.__mro__ for name in inspect.signature(base.__init__).parameters}
    parameters -= {"dtype", *(key for key in config if key.endswith("_initializer"))}
    config = {key: value for key, value in config.items() if key in parameters}
    if "Depthwise" in class_name or "Separable" in class_name or "Transpose" in class_name:
        config.pop("groups", None)
    if class_name == "BatchNormalization":
        (config["axis"],) = config["axis"]
    if class_name == "Activation" and config["activation"] == "hard_sigmoid":
        layers = [keras.layers.Rescaling(_HARD_SIGMOID_SCALE), new_class("hard_sigmoid")]
        return keras.Sequential(layers, name=old.name)
    if class_name == "Bidirectional":
        backward = _get_converted(old.backward_layer, converted)
        forward = _get_converted(old.forward_layer, converted)
        new = new_class(forward, old.merge_mode, backward_layer=backward, name=old.name)
        converted[id(old.forward_layer)] = new.forward_layer  # Bidirectional copies this layer.
        return new
    if class_name == "TimeDistributed":
        return new_class(_get_converted(old.layer, converted), name=old.name)
    return new_class.from_config(config)


def _convert_op_lambda(symbol: str) -> Any:
    function = _OPERATORS.get(symbol) or getattr(keras.ops, symbol.rpartition(".")[2])

    def call(*args: Any, **kwargs: Any) -> Any:
        options = {key: kwargs.pop(key) for key in ("axis", "keepdims") if key in kwargs}
        return function(*args, *kwargs.values(), **options)

    return call


def _finalize_layer(layer: Any) -> None:
    if isinstance(layer, keras.layers.Normalization):
        layer.finalize_state()
    if isinstance(layer, keras.layers.RNN):
        # The gate weights are concatenated. In both LSTM and GRU, the third block is the candidate state.
        has_gates = hasattr(layer, "recurrent_activation")
        gate_scales = [_get_input_scale(layer.recurrent_activation)] * 2 if has_gates else []
        output_gate_scales = [] if isinstance(layer, keras.layers.GRU) else gate_scales[:1]
        scales = [*gate_scales, _get_input_scale(layer.activation), *output_gate_scales]
    else:
        scales = [_get_input_scale(getattr(layer, "activation", None))]
    if _HARD_SIGMOID_SCALE in scales:
        for weight in layer.weights[isinstance(layer, _SEPARABLE_TYPES) :]:
            weight.assign(weight * np.repeat(np.array(scales, np.float32), weight.shape[-1] // len(scales)))


def _get_input_scale(activation: Any) -> float:
    return _HARD_SIGMOID_SCALE if activation is keras.activations.hard_sigmoid else 1.0


_SEPARABLE_TYPES = (keras.layers.SeparableConv1D, keras.layers.SeparableConv2D)
