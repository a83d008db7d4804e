"""Infers the input specs of a network or a serving function, and frees the axes of `model.dynamic_axes`."""

from typing import Any

from trimkit.adapters.keras.backend import keras, tf
from trimkit.adapters.protocols.provider import ExampleData
from trimkit.core.errors import InputError, ShapeError
from trimkit.core.signature import TensorSpec
from trimkit.formats.names import reserve_unique_name

_SPATIAL_AXIS_NAMES = {
    1: ("length",),
    2: ("length",),
    3: ("height", "width"),
    4: ("depth", "height", "width"),
}
"""By the rank of a channels-last sample."""


def get_declared_inputs(network: Any) -> dict[str, Any]:
    """Return the input tensors by name. A subclassed model declares none."""
    tensors = getattr(network, "inputs", None) or []
    if tensors and isinstance(structure := getattr(network, "input", None), dict):
        return dict(zip(sorted(structure), tensors, strict=True))
    return {tensor.name: tensor for tensor in tensors}


def infer_input_specs(
    declared: dict[str, Any], data: ExampleData, shape: list[int] | None
) -> tuple[TensorSpec, ...]:
    """Return the specs of the `declared` input tensors, with example sizes taken from `shape` or `data`."""
    examples = dict(data.inputs or {})
    if not declared:
        if not examples and not shape:
            raise InputError("the model does not declare its input: set `data` or `model.input_shape`")
        return tuple(
            TensorSpec(name=name, shape=tuple(shape or array.shape[1:]), dtype=_get_input_dtype(array))
            for name, array in examples.items()
        ) or (TensorSpec(name="input", shape=tuple(shape or ())),)
    specs, axis_names = [], set[str]()
    for name, tensor in declared.items():
        sizes, is_channels_first = list(tensor.shape[1:]), _is_channels_first(tensor)
        if is_channels_first:
            sizes = sizes[1:] + sizes[:1]
        array = next(iter(examples.values())) if len(examples) == 1 == len(declared) else examples.get(name)
        dynamic_axes = {
            index: reserve_unique_name(_get_axis_name(index, len(sizes)), axis_names, "_", first_number=1)
            for index, size in enumerate(sizes)
            if size is None
        }
        if dynamic_axes:
            sizes = _fill_dynamic_sizes(
                name, sizes, list(shape or (() if array is None else array.shape[1:]))
            )
        dtype = tf.as_dtype(tensor.dtype)
        if dtype == tf.string:
            raise InputError(f"the model's input '{name}' has dtype string, but must be numeric")
        specs.append(
            TensorSpec(
                name=name,
                shape=tuple(sizes),
                dtype="float32" if dtype.is_floating else dtype.name,
                channels_first=is_channels_first,
                dynamic_axes=dynamic_axes,
            )
        )
    return tuple(specs)


def _get_axis_name(index: int, rank: int) -> str:
    names = _SPATIAL_AXIS_NAMES.get(rank, ())
    return names[index] if index < len(names) else "size"


def _fill_dynamic_sizes(name: str, sizes: list[int | None], data_shape: list[int]) -> list[int]:
    data_shape += [1] * (len(data_shape) == len(sizes) - 1 and sizes[-1] == 1)
    if len(data_shape) != len(sizes):
        raise ShapeError(
            f"wrong input shape: the model's input '{name}' takes samples of {sizes}, and needs data "
            f"or a `model.input_shape` with {len(sizes)} axes for its dynamic sizes; got {data_shape}"
        )
    return [size or data_size for size, data_size in zip(sizes, data_shape, strict=True)]


def _get_input_dtype(array: Any) -> str:
    return "int32" if array.dtype.kind == "i" else "float32"


def _is_channels_first(tensor: Any) -> bool:
    if not isinstance(tensor, keras.KerasTensor) or len(tensor.shape) < 3:
        return False
    consumers = [node.operation for node in tensor._keras_history.operation._outbound_nodes]
    return any(getattr(consumer, "data_format", None) == "channels_first" for consumer in consumers)


def get_dynamic_shape(spec: TensorSpec) -> tuple[int | None, ...]:
    """Return the channels-last shape of one sample, with None on each dynamic axis."""
    return tuple(None if index in spec.dynamic_axes else size for index, size in enumerate(spec.shape))


def make_inputs_static(inputs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
    return tuple(spec.model_copy(update={"dynamic_axes": {}}) for spec in inputs)


def create_symbolic_input(spec: TensorSpec) -> Any:
    shape = get_dynamic_shape(spec)
    shape = (shape[-1], *shape[:-1]) if spec.channels_first else shape
    return keras.Input(shape, dtype=spec.dtype, name=spec.name)


def free_input_axes(network: Any, inputs: tuple[TensorSpec, ...]) -> Any:
    """Return a model with the layers of `network` whose inputs declare the dynamic axes of `inputs`."""
    declared = get_declared_inputs(network).values()
    if not declared or all(
        tensor.shape[1:].count(None) >= len(spec.dynamic_axes)
        for tensor, spec in zip(declared, inputs, strict=True)
    ):
        return network
    tensors = [create_symbolic_input(spec) for spec in inputs]
    return _rebuild_model(network, [tensor.shape for tensor in tensors], {})


def _rebuild_model(model: Any, shapes: list[tuple[int | None, ...]], rebuilt: dict[int, Any]) -> Any:
    """Connect the layers of `model` to inputs of `shapes`. `rebuilt` holds the nested models by `id`."""

    def get_layer(layer: Any, arguments: Any) -> Any:
        if not (isinstance(layer, keras.Model) and get_declared_inputs(layer)):
            return layer
        if id(layer) not in rebuilt:
            shapes = [tensor.shape for tensor in keras.tree.flatten(arguments)]
            rebuilt[id(layer)] = _rebuild_model(layer, shapes, rebuilt)
        return rebuilt[id(layer)]

    def call_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return get_layer(layer, args[:1])(*args, **kwargs)

    tensors = [
        keras.Input(batch_shape=shape, dtype=tensor.dtype, name=tensor.name)
        for tensor, shape in zip(model.inputs, shapes, strict=True)
    ]
    if isinstance(model, keras.Sequential):
        layers, x = [], tensors[0]
        for layer in model.layers:
            layers.append(get_layer(layer, x))
            x = layers[-1](x)
        return keras.Sequential([tensors[0], *layers], name=model.name)
    structure = keras.tree.pack_sequence_as(model.input, tensors)
    return keras.models.clone_model(model, structure, lambda layer: layer, call_layer)
