"""Traces a network or a serving function, and runs it at several sizes to infer its signature."""

import itertools
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from trimkit.adapters.dynamic_axes import name_data_dependent_axis
from trimkit.adapters.keras.backend import tf
from trimkit.adapters.keras.loading.inputs import get_dynamic_shape, make_inputs_static
from trimkit.adapters.keras.loading.outputs import infer_output_spec
from trimkit.core import progress
from trimkit.core.errors import InputError, ShapeError, TrimkitError
from trimkit.core.signature import InputArrays, OutputSpec, Signature, TensorSpec

type NamedForward = Callable[[list[Any]], dict[str, Any]]
"""Maps channels-last input tensors to the output tensors by name, in signature order."""
type _Shapes = list[tuple[int, ...]]

LARGE_SIZE_STEP = 256
"""A multiple of the total stride of common networks."""
MAX_TIED_AXIS_COUNT = 3
"""Bounds the search for axes that must be resized together. Any larger set includes all remaining axes."""


def trace_function(
    forward: Callable[..., Any], inputs: tuple[TensorSpec, ...], batch_size: int | None = None
) -> Any:
    """Return `forward`, which takes a list of channels-last tensors, as a concrete function."""
    specs = [
        tf.TensorSpec((batch_size, *get_dynamic_shape(spec)), spec.dtype, f"input_{index}")
        for index, spec in enumerate(inputs)
    ]

    def trace(autograph: bool) -> Any:
        return tf.function(lambda *x: forward(list(x)), autograph=autograph).get_concrete_function(*specs)

    try:
        return trace(autograph=False)
    except tf.errors.OperatorNotAllowedInGraphError:  # Only Python control flow needs the slow AutoGraph.
        return trace(autograph=True)


def trace_named_outputs(
    forward: NamedForward, inputs: tuple[TensorSpec, ...], batch_size: int | None = None
) -> tuple[Any, list[str]]:
    """Return a concrete function that returns a list, and the names of that list's tensors."""
    names: list[str] = []

    def list_outputs(batch: list[Any]) -> list[Any]:
        outputs = forward(batch)
        names[:] = outputs
        return list(outputs.values())

    return trace_function(list_outputs, inputs, batch_size), names


def run_on_cpu(function: Any, batch: InputArrays) -> list[np.ndarray]:
    """Run a concrete `function` in full float32 precision: a GPU would multiply in TF32."""
    with tf.device("/CPU:0"):
        return [np.asarray(output) for output in function(*map(tf.constant, batch))]


def read_signature(
    forward: NamedForward,
    inputs: tuple[TensorSpec, ...],
    requested_axes: Collection[str] = (),
    batch_size: int | None = None,
) -> Signature:
    """Infer the outputs, and which dynamic axes are tied. `requested_axes` are from `model.dynamic_axes`."""
    signature = Signature(inputs=inputs)
    try:
        probe = _ShapeProbe(forward, signature, batch_size)
    except TrimkitError:
        raise
    except Exception as error:
        reason = extract_error_message(error)
        if not signature.dynamic_sizes:
            shapes = ", ".join(str(list(spec.shape)) for spec in inputs)
            raise ShapeError(
                f"the model fails on samples of {shapes}; wrong input shape? {reason}"
            ) from error
        static_signature = read_signature(forward, make_inputs_static(inputs), batch_size=batch_size)
        _report_fixed_axes(signature.dynamic_sizes, requested_axes, reason)
        return static_signature
    names = probe.group_axes(requested_axes)
    if fixed_sizes := {name: size for name, size in signature.dynamic_sizes.items() if name not in names}:
        _report_fixed_axes(fixed_sizes, requested_axes, probe.last_error)

    def rename_axes(spec: TensorSpec) -> TensorSpec:
        axes = {index: names[name] for index, name in spec.dynamic_axes.items() if name in names}
        return spec.model_copy(update={"dynamic_axes": axes})

    return Signature(inputs=tuple(map(rename_axes, inputs)), outputs=probe.infer_outputs(names))


def _report_fixed_axes(sizes: Mapping[str, int], requested_axes: Collection[str], reason: str) -> None:
    if names := [name for name in sizes if name in requested_axes]:
        raise InputError(f"`model.dynamic_axes` frees {names}, but the model fails at other sizes: {reason}")
    progress.add_note(f"The axes {dict(sizes)} are fixed, because the model fails at other sizes: {reason}")


class _ShapeProbe:
    """Records a function's output shapes at several batch sizes and sizes of the dynamic axes."""

    def __init__(self, forward: NamedForward, signature: Signature, batch_size: int | None) -> None:
        self.forward, self.signature, self.last_error = forward, signature, ""
        self.function, self.output_names = trace_named_outputs(forward, signature.inputs, batch_size)
        self.shapes_by_batch_size = {1: self._compute_shapes({}, 1)}
        if batch_size is None:
            with suppress(tf.errors.OpError):  # The model may accept only one sample.
                self.shapes_by_batch_size[3] = self._compute_shapes({}, 3)
        if signature.dynamic_sizes:
            self._check_static_shapes()
        self.records = [(signature.dynamic_sizes, self.shapes_by_batch_size[1])]

    def _check_static_shapes(self) -> None:
        """A layer may take another code path for an unknown size."""
        pairs = zip(self._static_function.outputs, self.shapes_by_batch_size[1], strict=True)
        for name, (tensor, shape) in zip(self.output_names, pairs, strict=True):
            if not tensor.shape.is_compatible_with(shape):
                raise ValueError(f"the shape of '{name}' is {shape} with dynamic axes, else {tensor.shape}")

    def _compute_shapes(self, sizes: Mapping[str, int], batch_size: int) -> _Shapes:
        batch = self.signature.resize_axes(sizes).create_example_inputs(batch_size)
        return [output.shape for output in run_on_cpu(self.function, batch)]

    def _try_sizes(self, sizes: dict[str, int]) -> bool:
        try:
            self.records.append((self.signature.dynamic_sizes | sizes, self._compute_shapes(sizes, 1)))
        except tf.errors.OpError as error:
            self.last_error = extract_error_message(error)
            return False
        return True

    def _try_resizing(self, names: Collection[str]) -> bool:
        sizes = {name: self.signature.dynamic_sizes[name] for name in names}
        # An odd size reveals the outputs that equal an input's size only for multiples of the strides.
        candidates = [{n: s + 1 for n, s in sizes.items()}, {n: 2 * s for n, s in sizes.items()}]
        if sum(map(self._try_sizes, candidates)):
            return True
        # A size of 1 would be accepted through broadcasting.
        return min(sizes.values()) >= 4 and self._try_sizes({n: s // 2 for n, s in sizes.items()})

    def group_axes(self, requested_axes: Collection[str]) -> dict[str, str]:
        """Map each resizable axis to its final name, which axes that must have equal sizes share."""
        sizes = self.signature.dynamic_sizes
        remaining, names = sorted(sizes, key=lambda name: name not in requested_axes), dict[str, str]()
        for count in (*range(1, MAX_TIED_AXIS_COUNT + 1), None):
            for group in itertools.combinations(tuple(remaining), count or len(remaining)):
                if group and names.keys().isdisjoint(group) and self._try_resizing(group):
                    for name in group:
                        first_name = next(other for other in group if sizes[other] == sizes[name])
                        names[name] = name if name in requested_axes else first_name
                        remaining.remove(name)
        return names

    def infer_outputs(self, axis_names: Mapping[str, str]) -> tuple[OutputSpec, ...]:
        """`axis_names` is the result of `group_axes`."""
        specs = []
        for index, (name, tensor) in enumerate(zip(self.output_names, self.function.outputs, strict=True)):
            shapes = {batch_size: shapes[index] for batch_size, shapes in self.shapes_by_batch_size.items()}
            spec = infer_output_spec(name, tensor, shapes, self.signature.inputs[0].channels_first)
            dynamic_axes = {
                axis - spec.is_batched: axis_name
                for axis in range(spec.is_batched, len(shapes[1]))
                if (axis_name := self._name_output_axis(index, axis, axis_names))
            }
            specs.append(spec.model_copy(update={"dynamic_axes": dynamic_axes}))
        return tuple(specs)

    def _name_output_axis(self, output_index: int, axis: int, axis_names: Mapping[str, str]) -> str | None:
        """Return None for a static axis, and an input axis's name if their sizes were equal in every run."""

        def get_inferred_size(function: Any) -> int | None:
            shape = function.outputs[output_index].shape
            return None if shape.rank is None else shape[axis]

        if get_inferred_size(self.function) is not None:
            return None
        sizes = [shapes[output_index][axis] for _, shapes in self.records]
        for name, final_name in axis_names.items():
            if sizes == [input_sizes[name] for input_sizes, _ in self.records]:
                return final_name
        output_name = self.output_names[output_index]
        if get_inferred_size(self._static_function) is None:
            return name_data_dependent_axis(output_name, axis)
        # A small change of an input size may not change a strided size, such as `ceil(height / 32)`.
        if axis_names and (len(set(sizes)) > 1 or get_inferred_size(self._large_function) != sizes[0]):
            return f"{output_name}_axis_{axis}"
        return None

    @cached_property
    def _static_function(self) -> Any:
        return self._trace_static({})

    @cached_property
    def _large_function(self) -> Any:
        sizes = {name: size + LARGE_SIZE_STEP for name, size in self.signature.dynamic_sizes.items()}
        try:
            return self._trace_static(sizes)
        except ValueError, tf.errors.OpError:
            return self._static_function

    def _trace_static(self, sizes: Mapping[str, int]) -> Any:
        inputs = make_inputs_static(self.signature.resize_axes(sizes).inputs)
        return trace_named_outputs(self.forward, inputs, 1)[0]


def extract_error_message(error: Exception) -> str:
    """Return the root cause's line from an error that Keras or TensorFlow has wrapped."""
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [type(error).__name__]
    if lines[0].startswith("Graph execution error"):  # A stack trace precedes the cause.
        lines = [line for line in lines if not line.startswith("[[")][-1:]
    bold_lines = [line for line in lines if "\x1b[1m" in line]
    candidates = bold_lines or [line for line in lines if "Error: " in line] or lines[:1]
    return candidates[-1].replace("\x1b[1m", "").replace("\x1b[0m", "")[:400]
