"""The built-in networks, each defined once as a layer graph that every framework builds identically."""

import math
from dataclasses import dataclass, field
from itertools import product
from typing import Literal

import numpy as np

from trimkit.core.errors import InputError, ShapeError
from trimkit.options.model import ModelOptions

INPUT_NAME = "input"
BATCH_NORM_EPSILON = 1e-5
BATCH_NORM_DECAY = 0.9
"""The fraction of the running statistics kept per step: Keras's `momentum`, one minus PyTorch's."""

Shape = tuple[int, ...]
LayerType = Literal[
    "conv", "batch_norm", "dense", "relu", "add", "max_pool", "global_pool", "flatten", "subsample"
]


@dataclass(frozen=True)
class LayerSpec:
    """One layer. `conv` pads `padding` zeros on all four sides, also when strided. `max_pool` has a window
    of `stride`. `global_pool` averages over rows and columns, and drops those axes. `subsample` takes every
    `stride`-th row and column, and adds `padding` channels of zeros on both sides."""

    name: str
    op: LayerType
    inputs: tuple[str, ...]
    shape: Shape
    """The output shape per sample, channels-last."""
    kernel_size: int = 1
    stride: int = 1
    padding: int = 0


@dataclass
class ArchitectureSpec:
    """A network whose last layer outputs logits or regression values."""

    input_shape: Shape
    layers: dict[str, LayerSpec] = field(default_factory=dict)
    """By name, in execution order."""
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    """Named and laid out as in a PyTorch checkpoint, so a checkpoint's arrays can replace them."""

    @property
    def output_width(self) -> int:
        return list(self.layers.values())[-1].shape[0]

    def get_shape(self, name: str) -> Shape:
        return self.input_shape if name == INPUT_NAME else self.layers[name].shape

    def get_channels_last_weights(self, layer: LayerSpec) -> list[np.ndarray]:
        """Return a layer's weights in Keras's order and layout, for a `flatten` that runs channels-last."""
        keys = (f"{layer.name}.{key}" for key in ("weight", "bias", "running_mean", "running_var"))
        arrays = [self.weights[key] for key in keys if key in self.weights]
        if layer.op == "conv":
            arrays[0] = arrays[0].transpose(2, 3, 1, 0)
        elif layer.op == "dense":
            source = self.layers.get(layer.inputs[0])
            if (
                source
                and source.op == "flatten"
                and len(image_shape := self.get_shape(source.inputs[0])) == 3
            ):
                arrays[0] = arrays[0].reshape(layer.shape[0], image_shape[-1], -1).transpose(0, 2, 1)
            arrays[0] = arrays[0].reshape(layer.shape[0], -1).T
        return arrays


def build_architecture(
    options: ModelOptions, sample_shape: Shape | None, output_width: int | None, seed: int
) -> ArchitectureSpec:
    """Return `options.architecture` for the channels-last `sample_shape`, with its initial weights."""
    name = options.architecture
    shape = tuple(options.input_shape or sample_shape or _DEFAULT_INPUT_SHAPES.get(name, ()))
    output_width = options.num_classes or output_width or (10 if name in _DEFAULT_INPUT_SHAPES else None)
    if not shape or not output_width:
        raise InputError(
            f"`{name}` has one output, so it needs labeled data with one target, or `model.input_shape` and "
            "`model.num_classes`"
        )
    if name != "mlp":
        shape = (*shape, 1) if len(shape) == 2 else shape
        if len(shape) != 3 or min(shape[:2]) < 4:
            raise ShapeError(
                f"wrong input shape: `{name}` takes images of at least 4x4 (channels last), but the data has "
                f"{list(shape)}.",
                "Check `data.preprocess` (reshape) and `data.layout`.",
            )
    builder = _ArchitectureBuilder(ArchitectureSpec(shape), options.initializer, np.random.default_rng(seed))
    if name == "mlp":
        _build_mlp(builder, (64, 32, 32) if options.hidden is None else tuple(options.hidden), output_width)
    elif name == "small_cnn":
        _build_small_cnn(builder, output_width)
    elif name == "resnet20":
        _build_resnet(builder, (16, 32, 64), 3, output_width, has_projections=False)
    else:
        _build_resnet(builder, (64, 128, 256, 512), 2, output_width, has_projections=True)
    return builder.spec


_DEFAULT_INPUT_SHAPES: dict[str | None, Shape] = {
    "small_cnn": (28, 28, 1),
    "resnet18_cifar": (32, 32, 3),
    "resnet20": (32, 32, 3),
}


@dataclass
class _ArchitectureBuilder:
    """Each method appends a layer and returns its name."""

    spec: ArchitectureSpec
    initializer: str | None
    rng: np.random.Generator

    def add_layer(
        self, name: str, op: LayerType, *inputs: str, shape: Shape | None = None, **sizes: int
    ) -> str:
        self.spec.layers[name] = LayerSpec(name, op, inputs, shape or self.spec.get_shape(inputs[0]), **sizes)
        return name

    def add_flatten(self, x: str) -> str:
        shape = self.spec.get_shape(x)
        return x if len(shape) == 1 else self.add_layer("flatten", "flatten", x, shape=(math.prod(shape),))

    def add_dense(self, name: str, x: str, width: int) -> str:
        self._initialize_weights(name, (width, *self.spec.get_shape(x)), "glorot_uniform", has_bias=True)
        return self.add_layer(name, "dense", x, shape=(width,))

    def add_conv(
        self, name: str, x: str, width: int, kernel_size: int, stride: int, padding: int, has_bias: bool
    ) -> str:
        *sizes, channels = self.spec.get_shape(x)
        self._initialize_weights(name, (width, channels, kernel_size, kernel_size), "he_normal", has_bias)
        shape = (*((size + 2 * padding - kernel_size) // stride + 1 for size in sizes), width)
        self.spec.layers[name] = LayerSpec(name, "conv", (x,), shape, kernel_size, stride, padding)
        return name

    def add_conv_norm(self, conv: str, norm: str, x: str, width: int, kernel_size: int, stride: int) -> str:
        x = self.add_conv(conv, x, width, kernel_size, stride, kernel_size // 2, has_bias=False)
        for key, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            self.spec.weights[f"{norm}.{key}"] = np.full(width, value, np.float32)
        return self.add_layer(norm, "batch_norm", x)

    def _initialize_weights(self, name: str, shape: Shape, default_initializer: str, has_bias: bool) -> None:
        family, distribution = (self.initializer or default_initializer).split("_")
        fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
        variance = {"he": 2 / fan_in, "lecun": 1 / fan_in, "glorot": 2 / (fan_in + fan_out)}[family]
        if distribution == "normal":
            samples = self.rng.standard_normal(shape, np.float32)
        else:
            samples = (2 * self.rng.random(shape, np.float32) - 1) * math.sqrt(3)
        self.spec.weights[f"{name}.weight"] = samples * math.sqrt(variance)
        if has_bias:
            self.spec.weights[f"{name}.bias"] = np.zeros(shape[0], np.float32)


def _build_mlp(builder: _ArchitectureBuilder, hidden: tuple[int, ...], output_width: int) -> None:
    x = builder.add_flatten(INPUT_NAME)
    for index, width in enumerate(hidden, 1):
        x = builder.add_layer(f"relu{index}", "relu", builder.add_dense(f"fc{index}", x, width))
    builder.add_dense("classifier", x, output_width)


def _build_small_cnn(builder: _ArchitectureBuilder, output_width: int) -> None:
    x = builder.add_conv("conv", INPUT_NAME, 12, kernel_size=3, stride=1, padding=0, has_bias=True)
    x = builder.add_layer("relu", "relu", x)
    rows, columns, channels = builder.spec.get_shape(x)
    x = builder.add_layer("pool", "max_pool", x, shape=(rows // 2, columns // 2, channels), stride=2)
    builder.add_dense("fc", builder.add_flatten(x), output_width)


def _build_resnet(
    builder: _ArchitectureBuilder, widths: Shape, depth: int, output_width: int, has_projections: bool
) -> None:
    x = builder.add_layer("relu", "relu", builder.add_conv_norm("conv1", "bn1", INPUT_NAME, widths[0], 3, 1))
    for (stage, width), index in product(enumerate(widths, 1), range(depth)):
        block, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
        y = builder.add_conv_norm(f"{block}.conv1", f"{block}.bn1", x, width, 3, stride)
        y = builder.add_layer(f"{block}.relu1", "relu", y)
        y = builder.add_conv_norm(f"{block}.conv2", f"{block}.bn2", y, width, 3, 1)
        if stride > 1 and has_projections:
            x = builder.add_conv_norm(f"{block}.shortcut.0", f"{block}.shortcut.1", x, width, 1, stride)
        elif stride > 1:
            shape, padding = builder.spec.get_shape(y), width // 4
            x = builder.add_layer(f"{block}.shortcut", "subsample", x, shape=shape, stride=2, padding=padding)
        x = builder.add_layer(f"{block}.relu2", "relu", builder.add_layer(f"{block}.add", "add", y, x))
    builder.add_dense("linear", builder.add_layer("pool", "global_pool", x, shape=widths[-1:]), output_width)
