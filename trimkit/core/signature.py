"""A model's input and output specification, and the conversion of a data batch to it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from trimkit.core.errors import InputError, ShapeError
from trimkit.core.results import TaskName

InputArrays = list[np.ndarray]
"""One batch: an array per model input, in the signature's order, images channels-last."""

OutputKind = Literal["logits", "probabilities", "values"]
DEFAULT_AXIS_NAMES = {1: ["length"], 2: ["length", "channels"], 3: ["height", "width", "channels"]}
"""For the unnamed dynamic axes of a file's input, by the rank of a channels-last sample."""


class TensorSpec(BaseModel, frozen=True):
    name: str
    shape: tuple[int, ...]
    """The shape of one sample, channels-last, with an example size on each dynamic axis."""
    dtype: str = "float32"
    channels_first: bool = False
    """Whether the model or file expects the channel axis at index 1."""
    dynamic_axes: dict[int, str] = {}
    """Names by index into `shape`. Axes with equal names have equal sizes, across all inputs."""
    fixed_axes: dict[int, str] = {}
    """Like `dynamic_axes`, for the axes that are dynamic in the model but that a file's format had to fix."""

    def to_model_layout(self, batch: np.ndarray) -> np.ndarray:
        """Convert a channels-last `batch` to the model's layout."""
        transposed = np.moveaxis(batch, -1, 1) if self.channels_first else batch
        # Unlike ascontiguousarray, this resets the stride of a size-1 channel axis, which PyTorch inspects.
        return transposed.ravel().reshape(transposed.shape)


class OutputSpec(BaseModel, frozen=True):
    name: str = "output"
    shape: tuple[int, ...]
    """Per sample, in the model's layout, at the inputs' example sizes."""
    dtype: str = "float32"
    kind: OutputKind = "values"
    channels_first: bool = False
    """Whether the channel or class axis is at index 1 of a batch, and not last."""
    dynamic_axes: dict[int, str] = {}
    """Names by index into `shape`, of the axes whose size depends on the inputs' sizes or values."""
    is_batched: bool = True
    """If not, `shape` is the whole tensor's for a batch of one sample, and samples run one at a time."""
    is_selection: bool = False
    """Whether it holds rows that depend on the data in number or in order, as after NMS or TopK."""
    task: TaskName = "tensor"
    is_task_declared: bool = False
    """Whether the model's class determines `task`, so that a detector's softmax stays `tensor`."""
    label_names: tuple[str, ...] | None = None
    """The class names that the model's hub provides, in output order."""
    owns_unnamed_target: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether an unnamed target belongs to this output, although it also fits another."""

    @property
    def is_discrete(self) -> bool:
        """Whether it holds indices, counts or flags, such as the result of an ArgMax."""
        return "float" not in self.dtype

    @property
    def channels_last_shape(self) -> tuple[int, ...]:
        return (*self.shape[1:], self.shape[0]) if self.channels_first else self.shape

    @property
    def column_count(self) -> int:
        """The size of the channel axis, or 1 if it is dynamic or the output is a scalar."""
        spec = self.as_channels_last()
        return spec.shape[-1] if spec.shape and len(spec.shape) - 1 not in spec.dynamic_axes else 1

    def to_channels_last(self, batch: np.ndarray) -> np.ndarray:
        """Convert a `batch` of this output to the layout in which outputs are compared and scored."""
        return np.moveaxis(batch, 1, -1) if self.channels_first else batch

    def as_channels_last(self) -> OutputSpec:
        if not self.channels_first:
            return self
        axes = {(index - 1) % len(self.shape): name for index, name in self.dynamic_axes.items()}
        changes = {"shape": self.channels_last_shape, "channels_first": False, "dynamic_axes": axes}
        return self.model_copy(update=changes)


class TargetSpec(BaseModel, frozen=True):
    """What the data holds as the truth for one output."""

    kind: Literal["classes", "values"]
    """Class indices per sample or position, or floats such as regression targets and 0/1 labels."""
    shape: tuple[int, ...]
    """Per sample, channels-last. It is `()` for one class per sample."""
    names: tuple[str, ...] | None = None
    """The class names, or the names of the value columns."""
    is_binary: bool = False
    """Whether the kind is `values` and each value is 0 or 1."""
    column_names: tuple[str, ...] = Field(default=(), exclude_if=lambda names: not names)
    """The table columns of an unnamed target, which may have the names of outputs."""

    @property
    def is_similarity_score(self) -> bool:
        """Whether it is one value per sample, as the target of a pair of embeddings must be."""
        return self.kind == "values" and math.prod(self.shape) == 1


class Signature(BaseModel, frozen=True):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[OutputSpec, ...] = ()
    """Empty only while the model is being probed."""
    steps: tuple[Any, ...] = ()
    """The image preprocessing of a pretrained model, in recipe notation."""
    transformer_width: int | None = Field(default=None, exclude_if=lambda width: width is None)
    """The hidden size of a pretrained transformer, which determines its fine-tuning defaults."""
    requires_unit_batch: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether a TFLite file must be converted at a static batch size of 1."""

    @property
    def dynamic_sizes(self) -> dict[str, int]:
        """The example size of each dynamic input axis, by name."""
        return {name: spec.shape[index] for spec in self.inputs for index, name in spec.dynamic_axes.items()}

    @property
    def is_batched(self) -> bool:
        """Whether every output has a batch axis."""
        return all(spec.is_batched for spec in self.outputs)

    @property
    def output_bytes(self) -> int:
        """The size of one sample's outputs in float32, at the example sizes."""
        return sum(4 * math.prod(spec.shape) for spec in self.outputs)

    @property
    def requires_single_samples(self) -> bool:
        """Whether some output has no batch axis, or a size that can only depend on the input's values."""
        is_data_dependent = any(spec.dynamic_axes for spec in self.outputs) and not self.dynamic_sizes
        return is_data_dependent or not self.is_batched

    def resize_axes(self, sizes: Mapping[str, int]) -> Signature:
        """Return this signature with other example `sizes` for the inputs. Output shapes are not updated."""

        def resize_input(spec: TensorSpec) -> TensorSpec:
            shape = (
                sizes.get(spec.dynamic_axes.get(index, ""), size) for index, size in enumerate(spec.shape)
            )
            return spec.model_copy(update={"shape": tuple(shape)})

        return self.model_copy(update={"inputs": tuple(map(resize_input, self.inputs))})

    def as_channels_last(self) -> Signature:
        """Return the signature of this model with channels-last inputs and outputs."""
        inputs = tuple(spec.model_copy(update={"channels_first": False}) for spec in self.inputs)
        outputs = tuple(spec.as_channels_last() for spec in self.outputs)
        return self.model_copy(update={"inputs": inputs, "outputs": outputs})

    def split_pairs(self, batch: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]] | None:
        """Return both members of each pair, if `batch` holds pairs for an embedding model."""
        is_embedding = any(spec.task == "embedding" for spec in self.outputs)
        return split_pairs(batch) if is_embedding and len(batch) == 2 * len(self.inputs) else None

    def bind_inputs(self, batch: Mapping[str, np.ndarray]) -> InputArrays:
        """Order, reshape and cast the arrays of `batch` to match the inputs. Of pairs, bind the first."""
        if pair := self.split_pairs(batch):
            batch = pair[0]
        if len(batch) == 1 == len(self.inputs):
            return [_conform_input(next(iter(batch.values())), self.inputs[0])]
        names = [spec.name for spec in self.inputs]
        if set(names) != set(batch):
            raise InputError(f"the model's inputs are {names}, but the data has {list(batch)}")
        return [_conform_input(batch[spec.name], spec) for spec in self.inputs]

    def to_model_layout(self, batch: Sequence[np.ndarray]) -> InputArrays:
        return [spec.to_model_layout(array) for spec, array in zip(self.inputs, batch, strict=True)]

    def create_example_inputs(self, batch_size: int, seed: int = 0) -> InputArrays:
        """Return random samples, for tracing and verification without data."""
        rng = np.random.default_rng(seed)
        return [
            rng.standard_normal((batch_size, *spec.shape)).astype(spec.dtype)
            if np.dtype(spec.dtype).kind == "f"
            else rng.integers(0, 2, (batch_size, *spec.shape)).astype(spec.dtype)
            for spec in self.inputs
        ]


def split_pairs(batch: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]] | None:
    """Split inputs named `NAME_a` and `NAME_b` (or `a` and `b`) into two batches with inputs `NAME`."""
    first, second = (
        {name[:-2] or "x": array for name, array in batch.items() if name.rpartition("_")[2] == suffix}
        for suffix in "ab"
    )
    return [first, second] if first.keys() == second.keys() and len(batch) == 2 * len(first) else None


def squeeze_shape(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _conform_input(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    shape = array.shape[1:]
    if spec.dynamic_axes:
        # Grayscale images and univariate sequences may lack their channel axis.
        sizes = (*shape, 1) if len(shape) == len(spec.shape) - 1 else shape
        if len(sizes) == len(spec.shape):
            resized = (
                sizes[index] if index in spec.dynamic_axes else size for index, size in enumerate(spec.shape)
            )
            spec = spec.model_copy(update={"shape": tuple(resized)})
    # Any reshape besides flattening and adding or removing size-1 axes could permute the values.
    if squeeze_shape(shape) != squeeze_shape(spec.shape) and spec.shape != (math.prod(shape),):
        raise ShapeError(
            f"wrong input shape: the model's input '{spec.name}' takes samples of {list(spec.shape)} "
            f"(channels last), but the data has {list(shape)}.",
            "Check `data.preprocess` (resize, center_crop, reshape) and `data.layout`.",
        )
    return cast_input(array.reshape(len(array), *spec.shape), spec.dtype, spec.name)


def cast_input(array: np.ndarray, dtype: str, input_name: str) -> np.ndarray:
    """Cast `array` to the `dtype` of a model input, and reject values that the cast would corrupt."""
    target = np.dtype(dtype)
    if np.can_cast(array.dtype, target) or not array.size:
        return array.astype(target, copy=False)
    prefix = f"the model's input '{input_name}' is {target}, but the data has"
    minimum, maximum = array.min().item(), array.max().item()
    if target.kind == "f":
        lower, upper = float(np.finfo(target).min), float(np.finfo(target).max)
    else:
        lower, upper = (0, 1) if target.kind == "b" else (np.iinfo(target).min, np.iinfo(target).max)
    if minimum < lower or maximum > upper:
        outlier = minimum if minimum < lower else maximum
        raise InputError(f"{prefix} {outlier}, which is out of its range, {lower} to {upper}")
    if array.dtype.kind == "f" and target.kind != "f":
        if (magnitude := max(-minimum, maximum)) >= 2 ** (np.finfo(array.dtype).nmant + 1):
            raise InputError(
                f"{prefix} {array.dtype} values of magnitude {magnitude:.0f}, which may have been "
                "rounded. Supply an integer array, with no preprocessing step."
            )
        rounded = np.rint(array)
        # Resized pixels are rounded; pixels that were scaled to 0-1 would lose their content.
        is_pixels = target == np.uint8 and maximum > 1
        if not is_pixels and (fractions := array[np.abs(array - rounded) > 1e-3]).size:
            raise InputError(f"{prefix} the fraction {fractions[0]:g}. Check `data.preprocess`.")
        array = rounded
    return array.astype(target)
