"""Reads and writes `.pt2` archives.

`torch.export.load` unpickles objects, evaluates shape expressions and guards as Python, and loads compiled
libraries. This module reads only the JSON graph and the raw tensors, so it executes no code from a file.
"""

import io
import json
import math
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config

from trimkit.adapters.dynamic_axes import to_model_axes
from trimkit.adapters.torch.fx.instance_norm import restore_instance_norms
from trimkit.adapters.torch.outputs import OutputPath, structure_outputs
from trimkit.core.errors import InputError, StageError, summarize_error
from trimkit.core.files import DecompressionLimit
from trimkit.core.signature import Signature

TORCH_FILE_LIMIT = DecompressionLimit(max_ratio=20, min_bytes=0, extra_bytes=16 * 2**20)
_SIGNATURE_FILE = "trimkit_signature.json"
_RESAVE_ADVICE = "Save a float model with `torch.export.save`, or set `model.factory` and `model.weights`."

DTYPES = {
    **{1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64},
    **{6: torch.float16, 7: torch.float32, 8: torch.float64, 12: torch.bool, 13: torch.bfloat16},
}
"""Keyed by the `ScalarType` values of the archive's schema."""


@dataclass(frozen=True)
class SerializedProgram:
    graph: dict[str, Any]
    """The archive's graph: `nodes`, `input_specs`, `output_specs`, and each input's `tensor_values`."""
    tensors: dict[str, torch.Tensor]
    output_paths: Sequence[OutputPath] = ()
    """The position of each output tensor in the original module's result."""
    signature: Signature | None = None
    """Only trimkit's own files store one."""

    @property
    def inputs(self) -> dict[str, tuple[torch.dtype, list[int | None]]]:
        """The dtype and shape of each input; None denotes a dynamic axis."""
        return {
            name: (DTYPES[meta["dtype"]], [size.get("as_int") for size in meta["sizes"]])
            for name, meta in self.graph["tensor_values"].items()
        }

    def get_input_symbols(self, name: str) -> dict[int, str]:
        """Return the size expression of each dynamic axis of an input. They are compared, never evaluated."""
        sizes = enumerate(self.graph["tensor_values"][name]["sizes"])
        return {axis: size["as_expr"]["expr_str"] for axis, size in sizes if "as_expr" in size}

    def get_example_shape(self, name: str) -> list[int | None]:
        """Return the shape of an input at export; None for a size that the archive does not record."""
        sizes = self.graph["tensor_values"][name]["sizes"]
        return [
            (size["as_expr"].get("hint") or {} if "as_expr" in size else size).get("as_int") for size in sizes
        ]


def read_program(path: Path) -> SerializedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            TORCH_FILE_LIMIT.check_archive(path, archive)
            return _parse_archive(path, archive)
    except (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is truncated or not a valid .pt2 file: {summarize_error(error)}") from error


def _parse_archive(path: Path, archive: zipfile.ZipFile) -> SerializedProgram:
    entries = {name.partition("/")[2]: name for name in archive.namelist()}
    if "data/weights/model_weights_config.json" not in entries:
        raise InputError(
            f"{path} is not a `torch.export` archive of PyTorch 2.9 or later, and may hold pickles, "
            f"which are unsafe to load. {_RESAVE_ADVICE}"
        )
    payloads = {}
    for kind in ("weights", "constants"):
        config = json.loads(archive.read(entries[f"data/{kind}/model_{kind}_config.json"]))["config"]
        for name, payload in config.items():
            if payload["use_pickle"]:
                raise InputError(f"{path} pickles '{name}', which is unsafe to load. {_RESAVE_ADVICE}")
            payloads[name] = {**payload, "path_name": entries[f"data/{kind}/{payload['path_name']}"]}
    element_counts = (math.prod(_parse_sizes(p["tensor_meta"]["sizes"])) for p in payloads.values())
    TORCH_FILE_LIMIT.check_size(path, 4 * sum(element_counts))

    graph_module = json.loads(archive.read(entries["models/model.json"]))["graph_module"]
    graph, specs = graph_module["graph"], graph_module["signature"]
    user_inputs = [spec["user_input"]["arg"] for spec in specs["input_specs"] if "user_input" in spec]
    names = [argument["as_tensor"]["name"] for argument in user_inputs if "as_tensor" in argument]
    nodes = [{key: node[key] for key in ("target", "inputs", "outputs")} for node in graph["nodes"]]
    reduced_graph = {
        "nodes": restore_instance_norms(nodes, graph["tensor_values"]),
        "tensor_values": {name: graph["tensor_values"][name] for name in names},
        **specs,
    }
    signature_entry = entries.get(f"extra/{_SIGNATURE_FILE}")
    signature = Signature.model_validate_json(archive.read(signature_entry)) if signature_entry else None
    tensors = _read_tensors(archive, payloads)
    return SerializedProgram(reduced_graph, tensors, _parse_output_paths(graph_module), signature)


def _parse_output_paths(graph_module: dict[str, Any]) -> list[OutputPath]:
    field_names = graph_module.get("treespec_namedtuple_fields") or {}

    def iterate_paths(tree: dict[str, Any], path: OutputPath) -> Iterator[OutputPath]:
        children, context = tree["children_spec"], tree["context"]
        if tree["type"] is None:
            yield path
            return
        keys = None
        if isinstance(context, str) and context in field_names:
            keys = field_names[context]["field_names"]
        elif isinstance(context, str) and context.startswith("["):
            keys = json.loads(context)
            # A dataclass lists the fields that have a value, and then those that are None.
            keys = keys[0] if keys and isinstance(keys[0], list) else keys
        if not keys or len(keys) != len(children):
            keys = range(len(children))
        for key, child in zip(keys, children, strict=True):
            yield from iterate_paths(child, (*path, str(key)))

    _, root = json.loads(graph_module["module_call_graph"][0]["signature"]["out_spec"])
    specs = graph_module["signature"]["output_specs"]
    arguments = [spec["user_output"]["arg"] for spec in specs if "user_output" in spec]
    pairs = zip(iterate_paths(root, ()), arguments, strict=True)
    return [path for path, argument in pairs if "as_tensor" in argument]


def _read_tensors(archive: zipfile.ZipFile, payloads: dict[str, Any]) -> dict[str, torch.Tensor]:
    entries = {payload["path_name"] for payload in payloads.values()}
    contents = {entry: bytearray(archive.read(entry)) for entry in entries}
    unique_tensors: dict[str, torch.Tensor] = {}
    tensors = {}
    for name, payload in payloads.items():
        meta, content = payload["tensor_meta"], contents[payload["path_name"]]
        dtype = DTYPES[meta["dtype"]]
        flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        sizes, strides = _parse_sizes(meta["sizes"]), _parse_sizes(meta["strides"])
        view = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        # Tied weights have equal payloads, and remain one tensor.
        tensors[name] = unique_tensors.setdefault(json.dumps(payload), view.contiguous())
    return tensors


def _parse_sizes(sizes: list[dict[str, int]]) -> list[int]:
    return [abs(size["as_int"]) for size in sizes]


def create_example_tensors(signature: Signature, batch_size: int) -> tuple[torch.Tensor, ...]:
    """Return a random batch in the model's layout."""
    return tuple(
        map(torch.from_numpy, signature.to_model_layout(signature.create_example_inputs(batch_size)))
    )


def capture_network(
    network: nn.Module, signature: Signature, names_outputs: bool = False
) -> torch.export.ExportedProgram:
    """Export `network` in its current mode, with a dynamic batch size and axes unless its code fixes them.

    With `names_outputs`, the program returns several outputs in a dict, unless their names are positional.
    """
    inputs = create_example_tensors(signature, 2)
    shapes = torch.export.ShapesCollection()
    for spec, tensor in zip(signature.inputs, inputs, strict=True):
        shapes[tensor] = dict.fromkeys((0, *to_model_axes(spec)), torch.export.Dim.AUTO)
    names = [spec.name for spec in signature.outputs] if names_outputs else []
    try:
        # Size-oblivious tracing does not specialize on a length of 1, which a strided network reaches.
        with (
            torch.no_grad(),
            structure_outputs(network, names) as module,
            shape_config.patch(backed_size_oblivious=bool(signature.dynamic_sizes)),
        ):
            program = torch.export.export(module, inputs, dynamic_shapes=shapes)
    except Exception as error:
        cause = summarize_error(error)
        if "data-dependent" in cause:
            cause = "its Python code branches on the values of a tensor; use `torch.where` instead"
        raise StageError(f"torch.export cannot capture the model: {cause}") from error
    program.example_inputs = None
    # Stack traces contain local paths.
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)
    return program


def to_serialized_program(exported: torch.export.ExportedProgram) -> SerializedProgram:
    """Return a copy of `exported`, as if it had been saved to a file and read back."""
    with tempfile.TemporaryDirectory() as directory:
        torch.export.save(exported, path := Path(directory) / "model.pt2")
        return read_program(path)


def capture_program(network: nn.Module, signature: Signature) -> SerializedProgram:
    return to_serialized_program(capture_network(network, signature))


def serialize_network(network: nn.Module, signature: Signature) -> bytes:
    """Return the content of a `.pt2` file."""
    return serialize_program(capture_network(network, signature, names_outputs=True), signature)


def serialize_program(program: torch.export.ExportedProgram, signature: Signature) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={_SIGNATURE_FILE: signature.model_dump_json()})
    return buffer.getvalue()
