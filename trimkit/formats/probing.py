"""Infers the signature of a file without a manifest, from its graph and by running it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from trimkit.core.errors import InputError, summarize_error
from trimkit.core.signature import DEFAULT_AXIS_NAMES, InputArrays, OutputSpec, Signature, TensorSpec
from trimkit.formats.comparison import find_other_sizes
from trimkit.formats.conventions import IoConventions, OutputConventions
from trimkit.formats.session import FileTensorSpec, RuntimeSession

EXAMPLE_SIZES = {
    1: (128, 64, 32, 16, 8, 256, 512, 1024, 4096, 16_000),
    2: (224, 256, 128, 64, 32, 320, 384, 512, 640),
    3: (32, 64, 16, 128),
}
"""The sizes to try without data, by the number of dynamic axes of an input."""
EXAMPLE_CHANNEL_COUNTS = (3, 1)
DATA_DEPENDENT_PROBE_COUNT = 3

type SampleShapes = Mapping[str, tuple[int, ...]]
type Shape = tuple[int, ...]


class SignatureProbe:
    def __init__(self, path: Path, session: RuntimeSession, conventions: IoConventions) -> None:
        self._path, self._session, self._conventions = path, session, conventions

    def infer_signature(self, sample_shapes: SampleShapes) -> Signature:
        """`sample_shapes` has the example sizes of the dynamic axes, by input name and channels-last."""
        _validate_batch_axes(self._path, self._session.inputs)
        errors = []
        for signature in self._list_input_candidates(sample_shapes):
            try:
                self._predict(signature, signature.create_example_inputs(1))
            except Exception as error:  # The runtimes' exceptions share no other base class.
                errors.append(error)
            else:
                return signature.model_copy(update={"outputs": self.infer_outputs(signature)})
        message = f"inference fails on {self._path}: {summarize_error(errors[0])}"
        if len(errors) > 1:
            message += ". No default size fits its dynamic axes: pass data or set `model.input_shape`."
        raise InputError(message) from errors[0]

    def _predict(self, signature: Signature, batch: InputArrays) -> list[np.ndarray]:
        return self._session.predict_outputs(signature.to_model_layout(batch))

    def _list_input_candidates(self, sample_shapes: SampleShapes) -> Iterator[Signature]:
        specs = [
            _create_input_spec(spec, self._conventions.channels_first[spec.name])
            for spec in self._session.inputs
        ]
        default_shape = next(iter(sample_shapes.values())) if len(sample_shapes) == 1 else ()
        candidates = [_list_shapes(spec, sample_shapes.get(spec.name, default_shape)) for spec in specs]
        for index in range(max(map(len, candidates))):
            shapes = (shapes[min(index, len(shapes) - 1)] for shapes in candidates)
            yield Signature(inputs=_set_example_shapes(specs, list(shapes)))

    def infer_outputs(self, signature: Signature) -> tuple[OutputSpec, ...]:
        """Describe the numeric outputs from their shapes at several batch sizes and input sizes."""
        session, sample = self._session, signature.create_example_inputs(1)

        def trace_shapes(signature: Signature, sample_count: int, seed: int = 0) -> list[Shape]:
            inputs = signature.to_model_layout(signature.create_example_inputs(sample_count, seed))
            return [array.shape for array in session.predict_batch(inputs)]

        batch_size = session.batch_size or 1
        is_data_dependent = any(x.has_data_dependent_size for x in self._conventions.outputs.values())
        seeds = range(DATA_DEPENDENT_PROBE_COUNT if is_data_dependent else 1)
        shapes = [trace_shapes(signature, batch_size, seed) for seed in seeds]
        other_sizes = find_other_sizes(signature, lambda batch: self._predict(signature, batch), sample)
        # A strided output of a small input may change only at twice the size.
        other_sizes += [{name: 2 * signature.dynamic_sizes[name] for name in sizes} for sizes in other_sizes]
        resized = []
        for sizes in other_sizes:
            with suppress(Exception):
                resized.append((sizes, trace_shapes(signature.resize_axes(sizes), batch_size)))
        larger_batch_shapes = None
        with suppress(Exception):  # A constant Reshape may fix a batch size that the file declares dynamic.
            larger_batch_shapes = None if session.batch_size else trace_shapes(signature, 3)
        return tuple(
            _OutputProbe(signature, spec, self._conventions.outputs[spec.name]).infer_spec(
                batch_size,
                [entry[index] for entry in shapes],
                larger_batch_shapes[index] if larger_batch_shapes else None,
                [(sizes, entry[index]) for sizes, entry in resized],
            )
            for index, spec in enumerate(session.outputs)
        )


class _OutputProbe:
    def __init__(self, signature: Signature, spec: FileTensorSpec, conventions: OutputConventions) -> None:
        self._signature, self._spec, self._conventions = signature, spec, conventions

    def infer_spec(
        self,
        batch_size: int,
        shapes: Sequence[Shape],
        shape_at_batch_3: Shape | None,
        resized: Sequence[tuple[dict[str, int], Shape]],
    ) -> OutputSpec:
        """`shapes` are for different inputs of equal size, and `resized` for other sizes of their axes."""
        spec, conventions = self._spec, self._conventions
        shape = tuple(max(*sizes, 1) for sizes in zip(*shapes, strict=False))
        data_axes = self._find_data_dependent_axes(shapes)
        is_batched = (
            not data_axes and shape[:1] == (batch_size,) and shape_at_batch_3 in (None, (3, *shape[1:]))
        )
        resized_axes = {
            axis
            for _, other in resized
            for axis, (size, other_size) in enumerate(zip(shape, other, strict=False))
            if size != other_size
        }
        is_batched = is_batched and 0 not in resized_axes
        dtype = "float32" if spec.quantization else spec.dtype
        output = OutputSpec(
            name=spec.name,
            shape=(shape[1:] or (1,)) if is_batched else shape,
            dtype=dtype,
            kind=conventions.kind if np.dtype(dtype).kind == "f" else "values",
            channels_first=is_batched and self._is_channels_first(shape),
            dynamic_axes={
                axis - is_batched: self._get_axis_name(axis, shape, [] if axis in data_axes else resized)
                for axis in sorted(data_axes | resized_axes)
            },
            is_batched=is_batched,
        )
        return output.model_copy(update={"is_selection": conventions.is_selection(output)})

    def _find_data_dependent_axes(self, shapes: Sequence[Shape]) -> set[int]:
        """Noise may give one size every time, such as 0 detections, so the declared shape counts too."""
        if not self._conventions.has_data_dependent_size:
            return set()
        axes = {axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1}
        declared_shape, names = self._spec.shape, self._spec.axis_names
        input_names = self._signature.dynamic_sizes
        for axis, size in enumerate(shapes[0]):
            is_free = axis >= len(declared_shape) or declared_shape[axis] is None
            if is_free and names.get(axis) not in input_names and (axis or size != 1):
                axes.add(axis)
        return axes

    def _is_channels_first(self, shape: Shape) -> bool:
        if (axis := self._conventions.channel_axis) is not None:
            return len(shape) >= 3 and axis % len(shape) == 1
        # After a reshape, as in a pixel shuffle, an image keeps the layout of the input.
        is_image = len(shape) >= 4 and shape[1] <= shape[-1]
        first_input = self._signature.inputs[0]
        return is_image and first_input.channels_first and len(first_input.shape) > 2

    def _get_axis_name(self, axis: int, shape: Shape, resized: Sequence[tuple[dict[str, int], Shape]]) -> str:
        """Use the name of an input axis only if the sizes are equal at every input size."""
        declared_name, input_sizes = self._spec.axis_names.get(axis), self._signature.dynamic_sizes
        equal_names = [
            name
            for name, size in input_sizes.items()
            if resized
            and size == shape[axis]
            and all(other[axis : axis + 1] == (sizes.get(name, size),) for sizes, other in resized)
        ]
        if equal_names:
            return declared_name if declared_name in equal_names else equal_names[0]
        return (
            declared_name
            if declared_name and declared_name not in input_sizes
            else f"{self._spec.name}_axis_{axis}"
        )


def _validate_batch_axes(path: Path, specs: Sequence[FileTensorSpec]) -> None:
    batch_names = {spec.axis_names[0] for spec in specs if 0 in spec.axis_names}
    first_sizes = {spec.shape[0] for spec in specs if spec.shape}
    for spec in specs:
        later_names = {name for axis, name in spec.axis_names.items() if axis}
        is_batch_later = bool(later_names & batch_names) or any("batch" in x.lower() for x in later_names)
        has_other_size = len(first_sizes) > 1 and spec.shape[:1] not in ((None,), (1,))
        if not spec.shape or has_other_size or (is_batch_later and not _is_named_batch(spec, later_names)):
            shape = [spec.axis_names.get(axis, size) for axis, size in enumerate(spec.shape)]
            raise InputError(
                f"the input '{spec.name}' of {path} has the shape {shape}, but every input must have the "
                "batch axis first, and only there. Export the model with the batch as axis 0 of this input."
            )


def _is_named_batch(spec: FileTensorSpec, later_names: set[str]) -> bool:
    """Whether axis 0 has a name of its own that says that it is the batch axis."""
    name = spec.axis_names.get(0, "")
    return "batch" in name.lower() and name not in later_names


def _create_input_spec(spec: FileTensorSpec, channels_first: bool) -> TensorSpec:
    """Return the spec with size 1 on each dynamic axis."""
    axes = list(range(1, len(spec.shape)))
    axes = [*axes[1:], axes[0]] if channels_first else axes
    names = DEFAULT_AXIS_NAMES.get(len(axes)) or [f"axis_{axis}" for axis in axes]
    return TensorSpec(
        name=spec.name,
        shape=tuple(spec.shape[axis] or 1 for axis in axes),
        dtype="float32" if spec.quantization else spec.dtype,
        channels_first=channels_first,
        dynamic_axes={
            index: spec.axis_names.get(axis, names[index])
            for index, axis in enumerate(axes)
            if spec.shape[axis] is None
        },
    )


def _list_shapes(spec: TensorSpec, sample_shape: Shape) -> list[Shape]:
    """Return the example shapes to try for an input."""

    def fill_shape(sizes: Sequence[int]) -> Shape:
        pairs = enumerate(zip(spec.shape, itertools.chain(sizes, itertools.repeat(1)), strict=False))
        return tuple(size if index in spec.dynamic_axes else fixed for index, (fixed, size) in pairs)

    if spec.channels_first and len(spec.shape) == len(sample_shape) == 2:
        # A sequence may be in the file's own layout.
        shapes = [sample_shape, sample_shape[::-1]]
        return [shape for shape in shapes if fill_shape(shape) == shape] or [fill_shape(sample_shape)]
    if sample_shape or not spec.dynamic_axes:
        return [fill_shape(sample_shape)]
    rank = len(spec.shape)
    has_dynamic_channels = rank >= 3 and rank - 1 in spec.dynamic_axes and len(spec.dynamic_axes) == rank
    sizes = EXAMPLE_SIZES[min(len(spec.dynamic_axes) - has_dynamic_channels, max(EXAMPLE_SIZES))]
    return [
        fill_shape([*[size] * (rank - 1), last_size])
        for size in sizes
        for last_size in (EXAMPLE_CHANNEL_COUNTS if has_dynamic_channels else [size])
    ]


def _set_example_shapes(specs: Sequence[TensorSpec], shapes: Sequence[Shape]) -> tuple[TensorSpec, ...]:
    """Apply `shapes`, and rename each axis whose size differs from that of an earlier axis of its name."""
    sizes: dict[str, int] = {}
    resized = []
    for spec, shape in zip(specs, shapes, strict=True):
        axes = {
            index: name if sizes.setdefault(name, shape[index]) == shape[index] else f"{spec.name}_{name}"
            for index, name in spec.dynamic_axes.items()
        }
        resized.append(spec.model_copy(update={"shape": shape, "dynamic_axes": axes}))
    return tuple(resized)
