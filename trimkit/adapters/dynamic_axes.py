"""Marks the axes of a signature as dynamic, or as fixed in a file that cannot keep them dynamic."""

from collections.abc import Mapping, Sequence

from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.signature import OutputSpec, Signature, TensorSpec

type DynamicAxes = Mapping[str, Mapping[int, str]]
"""Axis names by input name and by index into a batch in the model's layout, as in `model.dynamic_axes`."""


def apply_dynamic_axes(inputs: Sequence[TensorSpec], dynamic_axes: DynamicAxes) -> tuple[TensorSpec, ...]:
    """Return `inputs` with `dynamic_axes` added. Renaming a dynamic axis renames it in every input."""
    names = [spec.name for spec in inputs]
    if unknown_names := sorted(dynamic_axes.keys() - set(names)):
        raise InputError(
            f"`model.dynamic_axes` names '{unknown_names[0]}', but the model's inputs are {names}"
        )
    requested = [_to_sample_axes(spec, dynamic_axes.get(spec.name, {})) for spec in inputs]
    used_names = {name for axes in requested for name in axes.values()}
    new_names = {name: f"{name}_declared" for name in used_names} | {
        spec.dynamic_axes[index]: name
        for spec, axes in zip(inputs, requested, strict=True)
        for index, name in axes.items()
        if index in spec.dynamic_axes
    }
    specs, sizes = [], dict[str, int]()
    for spec, requested_axes in zip(inputs, requested, strict=True):
        axes = {
            index: new_names.get(name, name) for index, name in spec.dynamic_axes.items()
        } | requested_axes
        for index, name in axes.items():
            if sizes.setdefault(name, spec.shape[index]) != spec.shape[index]:
                raise InputError(
                    f"the dynamic axes named '{name}' have the sizes {sizes[name]} and {spec.shape[index]}, "
                    "but axes with one name must have one size. Check `model.dynamic_axes` and the data."
                )
        fixed_axes = {index: name for index, name in spec.fixed_axes.items() if index not in axes}
        specs.append(
            spec.model_copy(update={"dynamic_axes": dict(sorted(axes.items())), "fixed_axes": fixed_axes})
        )
    return tuple(specs)


def _to_sample_axes(spec: TensorSpec, axes: Mapping[int, str]) -> dict[int, str]:
    rank = len(spec.shape)
    if (axis := max(axes, default=0)) > rank:
        raise InputError(
            f"`model.dynamic_axes` frees axis {axis} of '{spec.name}', whose last axis is {rank}"
        )
    return {(axis - 1 - spec.channels_first) % rank: name for axis, name in axes.items()}


def to_model_axes(spec: TensorSpec) -> dict[int, str]:
    """Return the names of the dynamic axes by index into a batch in the model's layout."""
    rank = len(spec.shape)
    return {(index + spec.channels_first) % rank + 1: name for index, name in spec.dynamic_axes.items()}


def has_dynamic_sizes(signature: Signature) -> bool:
    """Whether any size besides the batch size varies, with the inputs' sizes or with their values."""
    return bool(signature.dynamic_sizes) or any(spec.dynamic_axes for spec in signature.outputs)


def name_data_dependent_axis(output_name: str, axis: int) -> str:
    return f"{output_name}_count_{axis}"


def is_data_dependent_axis(spec: OutputSpec, index: int) -> bool:
    return spec.dynamic_axes.get(index, "").startswith(f"{spec.name}_count_")


def fix_dynamic_axes(signature: Signature, format_label: str, reason: str) -> Signature:
    """Return `signature` with its dynamic input axes fixed at their example sizes, and add a note."""
    progress.add_note(
        f"the axes {list(signature.dynamic_sizes)} cannot be dynamic in {format_label}: {reason}"
    )
    inputs = tuple(
        spec.model_copy(update={"dynamic_axes": {}, "fixed_axes": spec.fixed_axes | spec.dynamic_axes})
        for spec in signature.inputs
    )
    outputs = []
    for spec in signature.outputs:
        axes = {
            index: name for index, name in spec.dynamic_axes.items() if is_data_dependent_axis(spec, index)
        }
        outputs.append(spec.model_copy(update={"dynamic_axes": axes}))
    return signature.model_copy(update={"inputs": inputs, "outputs": tuple(outputs)})
