"""Builds an `ArchitectureSpec` as a functional Keras model."""

from typing import Any

from trimkit.adapters.architectures import (
    BATCH_NORM_DECAY,
    BATCH_NORM_EPSILON,
    INPUT_NAME,
    ArchitectureSpec,
    LayerSpec,
)
from trimkit.adapters.keras.backend import keras


def build_network(architecture: ArchitectureSpec, name: str) -> Any:
    tensors = {INPUT_NAME: keras.Input(architecture.input_shape, name=INPUT_NAME)}
    for spec in architecture.layers.values():
        tensors[spec.name] = _apply_layer(spec, architecture, *(tensors[source] for source in spec.inputs))
    network = keras.Model(tensors[INPUT_NAME], tensors[spec.name], name=name)
    for layer in network.layers:
        if layer.weights:
            layer.set_weights(architecture.get_channels_last_weights(architecture.layers[layer.name]))
    return network


def _apply_layer(spec: LayerSpec, architecture: ArchitectureSpec, x: Any, *others: Any) -> Any:
    layers, name, width = keras.layers, spec.name, spec.shape[-1]
    image_kwargs = {"name": name, "data_format": "channels_last"}
    match spec.op:
        case "conv":
            return _apply_conv(spec, x, use_bias=f"{name}.bias" in architecture.weights)
        case "batch_norm":
            return layers.BatchNormalization(-1, BATCH_NORM_DECAY, BATCH_NORM_EPSILON, name=name)(x)
        case "dense":
            return layers.Dense(width, name=name)(x)
        case "relu":
            return layers.ReLU(name=name)(x)
        case "add":
            return layers.Add(name=name)([x, *others])
        case "max_pool":
            return layers.MaxPooling2D(spec.stride, **image_kwargs)(x)
        case "global_pool":
            return layers.GlobalAveragePooling2D(**image_kwargs)(x)
        case "flatten":
            return layers.Flatten(**image_kwargs)(x)
        case "subsample":
            x = layers.MaxPooling2D(1, spec.stride, **image_kwargs)(x)
            return keras.ops.pad(x, [[0, 0], [0, 0], [0, 0], [spec.padding, spec.padding]])


def _apply_conv(spec: LayerSpec, x: Any, use_bias: bool) -> Any:
    padding = "same" if spec.padding and spec.stride == 1 else "valid"
    if spec.padding and spec.stride > 1:  # "same" would pad only one side.
        x = keras.layers.ZeroPadding2D(spec.padding, "channels_last", name=f"{spec.name}.pad")(x)
    arguments = spec.shape[-1], spec.kernel_size, spec.stride, padding, "channels_last"
    return keras.layers.Conv2D(*arguments, use_bias=use_bias, name=spec.name)(x)
