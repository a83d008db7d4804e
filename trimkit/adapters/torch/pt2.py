"""Converts a `.pt2` file to a `TorchModel` with `nn` layers and a dynamic batch size."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from trimkit.adapters.dynamic_axes import DynamicAxes, apply_dynamic_axes, to_model_axes
from trimkit.adapters.torch.fx import archive, deserialize, dynamic_shapes, folding, modules
from trimkit.adapters.torch.inference import list_probe_sizes
from trimkit.adapters.torch.loading.output_specs import describe_outputs
from trimkit.adapters.torch.loading.recorder import record_operators
from trimkit.adapters.torch.loading.signature import SHAPE_ADVICE, infer_inputs, list_input_candidates
from trimkit.adapters.torch.loading.sources import NetworkSource
from trimkit.adapters.torch.model import TorchModel
from trimkit.adapters.torch.outputs import list_tensors
from trimkit.core.errors import InputError, ShapeError, summarize_error
from trimkit.core.signature import DEFAULT_AXIS_NAMES, Signature, TensorSpec

_SIZE_OPERATORS = ("upsample", "pool", "slice", "narrow", "div")
"""Parts of the names of operators that run without an error on a size that no longer fits their input."""
_STORED_OUTPUT_FIELDS = ("kind", "channels_first", "task", "is_task_declared", "label_names")


def load_pt2_model(
    path: Path, sample: Mapping[str, np.ndarray] | None, dynamic_axes: DynamicAxes, is_transposed: bool
) -> TorchModel:
    program = archive.read_program(path)
    if any("quantized_decomposed" in node["target"] for node in program.graph["nodes"]):
        raise InputError(f"{path} is already quantized; set `model.file` to the float model")
    if any(x.is_floating_point() and x.dtype != torch.float32 for x in program.tensors.values()):
        raise InputError(f"{path} is not in float32; export it from `model.float()`")
    module = deserialize.build_module(program)
    batch_size = next((shape[0] for _, shape in program.inputs.values() if shape), None) or 2
    inputs = infer_inputs(module, _list_compatible_specs(module, program, sample), batch_size, is_transposed)
    declared_inputs = _declare_dynamic_axes(program, inputs)
    signature = Signature(inputs=apply_dynamic_axes(declared_inputs, dynamic_axes))
    model = _convert_to_model(program, module, signature, batch_size)
    for declared, spec in zip(declared_inputs, signature.inputs, strict=True):
        for index in spec.dynamic_axes.keys() - declared.dynamic_axes.keys():
            _validate_freed_axis(model, spec.dynamic_axes[index])
    if program.signature and len(program.signature.outputs) == len(model.signature.outputs):
        outputs = tuple(
            spec.model_copy(update={field: getattr(stored_spec, field) for field in _STORED_OUTPUT_FIELDS})
            for spec, stored_spec in zip(model.signature.outputs, program.signature.outputs, strict=True)
        )
        model.signature = model.signature.model_copy(update={"outputs": outputs})
    return model


def _declare_dynamic_axes(
    program: archive.SerializedProgram, inputs: Sequence[TensorSpec]
) -> tuple[TensorSpec, ...]:
    """Mark the axes that `program` declares dynamic. Those with one size expression get one name."""
    stored_inputs = program.signature.inputs if program.signature else ()
    stored_axes = dict(zip(program.inputs, map(to_model_axes, stored_inputs), strict=False))
    names: dict[str, str] = {}
    axes: dict[str, dict[int, str]] = {}
    for program_name, spec in zip(program.inputs, inputs, strict=True):
        rank, axes[spec.name] = len(spec.shape), {}
        for axis, symbol in program.get_input_symbols(program_name).items():
            if axis and symbol not in names:
                index = (axis - 1 - spec.channels_first) % rank
                name = DEFAULT_AXIS_NAMES[rank][index] if rank in DEFAULT_AXIS_NAMES else f"axis_{axis}"
                name = f"{spec.name}_{name}" if name in names.values() else name
                names[symbol] = stored_axes.get(program_name, {}).get(axis, name)
            if axis:
                axes[spec.name][axis] = names[symbol]
    return apply_dynamic_axes(inputs, axes)


def _validate_freed_axis(model: TorchModel, axis_name: str) -> None:
    """Reject an axis that was static at export if an operator holds a size that depends on it."""
    module, signature = model.network, model.signature
    sizes = next(sizes for sizes in list_probe_sizes(module, signature) if axis_name in sizes)
    shapes: dict[fx.Node, list[torch.Size]] = {}

    def record_shape(node: fx.Node, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            shapes.setdefault(node, []).append(value.shape)

    for resized in (signature, signature.resize_axes(sizes)):
        folding.trace_values(module, archive.create_example_tensors(resized, 2), record_shape)
    varying_sizes = {
        size for pair in shapes.values() for size, other in zip(*pair, strict=False) if size != other
    }
    for node in module.graph.nodes:
        name = deserialize.get_operator_name(node)
        if not any(part in name for part in _SIZE_OPERATORS):
            continue
        arguments = deserialize.get_arguments(node)
        literals = [arguments.get(key) for key in ("output_size", "kernel_size", "end", "length", "other")]
        constants = {x for x in torch.utils._pytree.tree_leaves(literals) if isinstance(x, int | float)}
        if ("upsample" in name and constants) or any(size > 3 for size in constants & varying_sizes):
            raise InputError(
                f"`model.dynamic_axes` cannot free '{axis_name}': the operator `{name}` of the .pt2 file "
                "holds its size as a constant. Export it with `dynamic_shapes`, or set `model.factory`."
            )


def _convert_to_model(
    program: archive.SerializedProgram, module: fx.GraphModule, signature: Signature, batch_size: int
) -> TorchModel:
    """Return the model for `module`, which was built from `program` and runs at `batch_size`."""
    inputs = archive.create_example_tensors(signature, 2 * batch_size)
    if any(map(_uses_batch_statistics, module.graph.nodes)):
        # Samples influence each other, but duplicating a batch leaves its statistics unchanged.
        inputs = tuple(torch.cat([tensor[:batch_size]] * 2) for tensor in inputs)
    is_batch_dynamic = all(0 in program.get_input_symbols(name) for name in program.inputs)
    try:
        (recorder, first), (_, second) = (
            record_operators(module, [tensor.chunk(2)[half].clone() for tensor in inputs]) for half in (0, 1)
        )
        keeps_sizes = bool(signature.dynamic_sizes) or recorder.has_data_dependent_sizes
        is_unchanged = keeps_sizes and is_batch_dynamic
        shapes = {} if is_unchanged else dynamic_shapes.infer_dynamic_shapes(module, inputs, keeps_sizes)
        dynamic_shapes.apply_dynamic_shapes(module, shapes)
        _verify_batch_size(module, inputs, list_tensors(first), list_tensors(second))
        network = modules.restore_modules(module)
        signature = describe_outputs(network, signature, program.output_paths)
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"the .pt2 file only takes batches of {batch_size} ({summarize_error(error)}). Export it with "
            "a dynamic batch size (`dynamic_shapes`), or set `model.factory` and `model.weights`."
        ) from error
    return TorchModel(network, signature, NetworkSource({"graph": program.graph, "shapes": shapes}))


@torch.no_grad()
def _verify_batch_size(
    module: fx.GraphModule,
    inputs: Sequence[torch.Tensor],
    first_outputs: Sequence[torch.Tensor],
    second_outputs: Sequence[torch.Tensor],
) -> None:
    """Raise ValueError unless `module` reproduces the original outputs for both halves of `inputs`."""
    batch_size = len(inputs[0]) // 2
    whole_outputs = list_tensors(module(*(tensor.clone() for tensor in inputs)))
    half_outputs = list_tensors(module(*(tensor[:batch_size].clone() for tensor in inputs)))
    for whole, half, first, second in zip(
        whole_outputs, half_outputs, first_outputs, second_outputs, strict=True
    ):
        is_batched = first.shape == second.shape and (first.shape[:1], whole.shape[:1]) == (
            (batch_size,),
            (2 * batch_size,),
        )
        expected, actual = (torch.cat([first, second]), whole) if is_batched else (first, half)
        if not dynamic_shapes.is_close(actual, expected):
            raise ValueError("its outputs depend on the batch size")


def capture_as_model(network: nn.Module, signature: Signature) -> TorchModel:
    """Return the model that a `.pt2` file of `network` would load as, with `signature` unchanged."""
    program = archive.to_serialized_program(archive.capture_network(network, signature, names_outputs=True))
    model = _convert_to_model(program, deserialize.build_module(program), signature, 2)
    return TorchModel(model.network, signature, model.source)


def _uses_batch_statistics(node: fx.Node) -> bool:
    return deserialize.get_operator_name(node) == "batch_norm" and deserialize.get_arguments(node)["training"]


def _list_compatible_specs(
    module: fx.GraphModule, program: archive.SerializedProgram, sample: Mapping[str, np.ndarray] | None
) -> list[list[TensorSpec]]:
    candidates = list_input_candidates(module, sample) if sample else [[] for _ in program.inputs]
    compatible_candidates = []
    for (name, (dtype, (_, *sizes))), specs in zip(program.inputs.items(), candidates, strict=True):
        specs = specs if sample else _list_declared_specs(name, program.get_example_shape(name)[1:])
        update = {"dtype": str(dtype).removeprefix("torch.")}
        compatible_specs = [spec.model_copy(update=update) for spec in specs if _matches_sizes(spec, sizes)]
        if not compatible_specs:
            raise ShapeError(
                f"wrong input shape: the model's input '{name}' takes samples of {sizes} (model layout), "
                f"but the data has {list(specs[0].shape)} (channels last).",
                SHAPE_ADVICE,
            )
        compatible_candidates.append(list({repr(spec): spec for spec in compatible_specs}.values()))
    return compatible_candidates


def _list_declared_specs(name: str, sizes: list[int | None]) -> list[TensorSpec]:
    shape = tuple(size for size in sizes if size is not None)
    if len(shape) < len(sizes):
        raise InputError(f"the model's input '{name}' has a dynamic axis; set `data` or `model.input_shape`")
    transposed = TensorSpec(name=name, shape=(*shape[1:], *shape[:1]), channels_first=True)
    return [*([transposed] if len(shape) > 1 else []), TensorSpec(name=name, shape=shape)]


def _matches_sizes(spec: TensorSpec, sizes: list[int | None]) -> bool:
    shape = (spec.shape[-1], *spec.shape[:-1]) if spec.channels_first else spec.shape
    return len(shape) == len(sizes) and all(size in (None, n) for size, n in zip(sizes, shape, strict=True))
