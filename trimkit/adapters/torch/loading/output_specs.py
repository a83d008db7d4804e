"""Describes a network's outputs, from their shapes at several batch sizes and input sizes."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import nn

from trimkit.adapters.dynamic_axes import name_data_dependent_axis
from trimkit.adapters.torch import outputs
from trimkit.adapters.torch.fx.archive import capture_network, create_example_tensors
from trimkit.adapters.torch.inference import list_probe_sizes, run_network
from trimkit.adapters.torch.loading.recorder import TensorInfo, record_operators
from trimkit.core.errors import InputError, StageError
from trimkit.core.signature import OutputKind, OutputSpec, Signature

type Shape = tuple[int, ...]
type SizeProbe = tuple[dict[str, int], Shape]
"""The sizes of the dynamic input axes by name, and an output's shape at those sizes."""

_DATA_DEPENDENT_PROBE_COUNT = 3


def describe_outputs(
    network: nn.Module, signature: Signature, paths: Sequence[outputs.OutputPath] | None = None
) -> Signature:
    """Return `signature` with its outputs, and make `network` return a `NetworkResult`.

    `paths` name the outputs of a graph, whose result no longer has its original structure.
    """
    recorder, result = record_operators(network, create_example_tensors(signature, 2))
    tensors = outputs.list_tensors(result)
    paths = paths or [path for path, _ in outputs.iterate_tensors(result)]
    names = outputs.derive_output_names(paths, [spec.name for spec in signature.inputs])
    shapes_at_batch_3 = _trace_shapes(network, signature, 3)
    probes = _probe_dynamic_axes(network, signature)
    data_axes: list[set[int]] = [set() for _ in tensors]
    if recorder.has_data_dependent_sizes:
        data_axes = _find_data_dependent_axes(network, signature)
    specs = []
    for index, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
        if tensor.is_complex():
            raise InputError(f"the model's output '{name}' is complex; return `torch.view_as_real` of it")
        shape, other_shape = tuple(tensor.shape), shapes_at_batch_3[index]
        resized = [(signature.dynamic_sizes, shape), *((sizes, shapes[index]) for sizes, shapes in probes)]
        axes = _name_dynamic_axes(name, resized, data_axes[index])
        is_batched = (
            not data_axes[index] and 0 not in axes and (shape[:1], other_shape) == ((2,), (3, *shape[1:]))
        )
        if not is_batched:
            shape = _trace_shapes(network, signature, 1)[index]
        info = recorder.get_info(tensor)
        spec = OutputSpec(
            name=name,
            shape=(shape[1:] or (1,)) if is_batched else tuple(max(size, 1) for size in shape),
            dtype=outputs.to_numpy(tensor).dtype.name,
            kind=_get_kind(tensor, info),
            channels_first=is_batched and _is_channels_first(tensor, info, signature),
            dynamic_axes={axis - is_batched: axis_name for axis, axis_name in axes.items()},
            is_batched=is_batched,
            is_selection=bool(data_axes[index]),
        )
        specs.append(spec)
    signature = signature.model_copy(update={"outputs": tuple(specs)})
    if outputs.needs_output_hook(result):
        outputs.attach_output_hook(network, signature)
    return signature


def _trace_shapes(network: nn.Module, signature: Signature, batch_size: int, seed: int = 0) -> list[Shape]:
    batch = signature.create_example_inputs(batch_size, seed)
    return [array.shape for array in run_network(network, signature, batch)]


def _probe_dynamic_axes(network: nn.Module, signature: Signature) -> list[tuple[dict[str, int], list[Shape]]]:
    probe_sizes = list_probe_sizes(network, signature)
    for name, size in signature.dynamic_sizes.items():
        if not any(name in sizes for sizes in probe_sizes):
            raise InputError(
                f"the axis '{name}' is declared dynamic, but the model fails at every size tried besides "
                f"{size}. Remove it from `model.dynamic_axes`, or give one name to axes that must be equal."
            )
    return [
        (signature.dynamic_sizes | sizes, _trace_shapes(network, signature.resize_axes(sizes), 2))
        for sizes in probe_sizes
    ]


def _find_data_dependent_axes(network: nn.Module, signature: Signature) -> list[set[int]]:
    """Noise may give the same size every time, such as 0 detections, so symbolic shapes count too."""
    runs = [_trace_shapes(network, signature, 2, seed) for seed in range(_DATA_DEPENDENT_PROBE_COUNT)]
    axes = [
        {axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1 or 0 in sizes}
        for shapes in zip(*runs, strict=True)
    ]
    with suppress(StageError):
        from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

        graph = capture_network(network, signature).graph
        for output_axes, node in zip(axes, graph.output_node().args[0][-len(axes) :], strict=True):
            sizes = enumerate(node.meta["val"].shape)
            output_axes.update(axis for axis, size in sizes if free_unbacked_symbols(size))
    return axes


def _name_dynamic_axes(output_name: str, probes: Sequence[SizeProbe], data_axes: set[int]) -> dict[int, str]:
    """An axis takes the name of an input axis if their sizes are equal in all `probes`."""
    names = {}
    for axis, sizes in enumerate(zip(*(shape for _, shape in probes), strict=False)):
        if axis in data_axes:
            names[axis] = name_data_dependent_axis(output_name, axis)
        elif len(set(sizes)) > 1:
            equal_names = (name for name in probes[0][0] if sizes == tuple(x[name] for x, _ in probes))
            names[axis] = next(equal_names, f"{output_name}_axis_{axis}")
    return names


def _get_kind(tensor: torch.Tensor, info: TensorInfo) -> OutputKind:
    if not tensor.is_floating_point():
        return "values"
    # An in-place operator on a view may have changed the values since.
    is_out_of_range = info.kind == "probabilities" and bool(((tensor < 0) | (tensor > 1 + 1e-5)).any())
    return "values" if is_out_of_range else info.kind


def _is_channels_first(tensor: torch.Tensor, info: TensorInfo, signature: Signature) -> bool:
    if info.channel_axis is not None:
        return tensor.ndim > 2 and info.channel_axis == 1
    # After a reshape, as in a pixel shuffle, an image keeps the layout of the input.
    first = signature.inputs[0]
    return first.channels_first and tensor.ndim == max(4, len(first.shape) + 1) and tensor.is_floating_point()
