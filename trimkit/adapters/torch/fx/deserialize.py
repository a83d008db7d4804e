"""Deserializes the graph of a `.pt2` archive to an FX module that calls only allowlisted operators."""

import operator
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn

from trimkit.adapters.torch.fx.allowlist import resolve_operator
from trimkit.adapters.torch.fx.archive import DTYPES, SerializedProgram
from trimkit.core.errors import InputError, summarize_error

_ASSERTION = re.compile(r"torch\.ops\.aten\.(_assert_|sym_constrain_range)")
_MODE_BLOCK = re.compile(r"torch\.ops\.higher_order\.wrap_with_(set_grad_enabled|autocast)")
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_INFERENCE_ARGUMENTS = {"train": False, "training": False, "dropout_p": 0.0}
_MEMORY_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d}
# FX inserts these names verbatim into the Python code that it generates.
_TENSOR_NAME = re.compile(r"[\w -]+(\.[\w -]+)*")


def build_module(program: SerializedProgram) -> fx.GraphModule:
    """Return the program in inference mode, with explicit values for all positional arguments."""
    try:
        return _GraphDeserializer(program).deserialize()
    except (LookupError, TypeError, ValueError, AttributeError, SyntaxError) as error:
        raise InputError(f"the graph of the .pt2 file is not valid: {summarize_error(error)}") from error


def attach_attribute(root: nn.Module, name: str, value: nn.Module | torch.Tensor) -> None:
    """Register a module, parameter or buffer under the dotted `name`, creating its parent modules."""
    *parents, leaf = name.split(".")
    for parent in parents:
        if parent not in root._modules:
            root.add_module(parent, nn.Module())
        root = root._modules[parent]
    if isinstance(value, nn.Module):
        root.add_module(leaf, value)
    elif isinstance(value, nn.Parameter):
        root.register_parameter(leaf, value)
    else:
        root.register_buffer(leaf, value)


def assemble_module(graph: fx.Graph, attributes: Mapping[str, nn.Module | torch.Tensor]) -> fx.GraphModule:
    """Return a module with `graph` and those of `attributes` that it uses."""
    remove_dead_nodes(graph)
    root = nn.Module()
    for name in sorted({node.target for node in graph.nodes if node.op in ("get_attr", "call_module")}):
        attach_attribute(root, name, attributes[name])
    return fx.GraphModule(root, graph).eval()


def remove_dead_nodes(graph: fx.Graph) -> None:
    graph.owning_module = None
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or is_in_place(node))


def get_state_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return a module's parameters and buffers by name."""
    return dict(module.state_dict(keep_vars=True))


def get_operator_name(node: fx.Node) -> str:
    """Return an operator's name without its namespace, overload or in-place suffix; "" for other nodes."""
    return node.target._opname.removesuffix("_") if isinstance(node.target, torch._ops.OpOverload) else ""


def is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def get_arguments(node: fx.Node) -> dict[str, Any]:
    """Return an operator's arguments by name."""
    names = [argument.name for argument in node.target._schema.arguments]
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def _get_value_name(argument: dict[str, Any]) -> str:
    (value,) = argument.values()
    return value.get("name") or value["as_name"]


class _GraphDeserializer:
    def __init__(self, program: SerializedProgram) -> None:
        self.program = program
        self.graph = fx.Graph()
        self.values: dict[str, fx.Node] = {}
        self.tensors: dict[str, torch.Tensor] = {}

    def deserialize(self) -> fx.GraphModule:
        serialized_graph = self.program.graph
        for name in self.program.inputs:
            if not name.isidentifier():
                raise ValueError(f"invalid input name {name!r}")
            self.values[name] = self.graph.placeholder(name)
        self._add_constants(serialized_graph["input_specs"])
        self._add_nodes(serialized_graph["nodes"])
        outputs = [
            spec["user_output"]["arg"] for spec in serialized_graph["output_specs"] if "user_output" in spec
        ]
        tensors = [self._deserialize_argument(output) for output in outputs if "as_tensor" in output]
        self.graph.output(tensors[0] if len(tensors) == 1 else tuple(tensors))
        return assemble_module(self.graph, self.tensors)

    def _add_constants(self, specs: list[dict[str, Any]]) -> None:
        parameters: dict[int, nn.Parameter] = {}
        for kind, spec in (item for entry in specs for item in entry.items()):
            if kind not in ("parameter", "buffer", "tensor_constant"):
                continue
            name = spec[f"{kind}_name"]
            if not _TENSOR_NAME.fullmatch(name):
                raise ValueError(f"invalid tensor name {name!r}")
            # A saved model omits unused tensors.
            if (tensor := self.program.tensors.get(name)) is not None:
                if kind == "parameter" and tensor.is_floating_point():
                    tensor = parameters.setdefault(id(tensor), nn.Parameter(tensor))
                self.tensors[name] = tensor
            self.values[spec["arg"]["name"]] = self.graph.create_node("get_attr", name)

    def _add_nodes(self, serialized_nodes: list[dict[str, Any]]) -> None:
        for serialized_node in serialized_nodes:
            if _MODE_BLOCK.fullmatch(serialized_node["target"]):
                self._inline_block(serialized_node)
            elif not _ASSERTION.match(serialized_node["target"]):
                self._add_call(serialized_node)

    def _inline_block(self, serialized_node: dict[str, Any]) -> None:
        """Add the body of a grad-mode or autocast block. Its inputs are settings, a graph and operands."""
        inputs = [entry["arg"] for entry in serialized_node["inputs"]]
        index = ["as_graph" in argument for argument in inputs].index(True)
        body, outer_values = inputs[index]["as_graph"]["graph"], self.values
        operands = map(self._deserialize_argument, inputs[index + 1 :])
        self.values = outer_values | dict(zip(map(_get_value_name, body["inputs"]), operands, strict=True))
        self._add_nodes(body["nodes"])
        for output, result in zip(serialized_node["outputs"], body["outputs"], strict=False):
            if "as_none" not in output:
                outer_values[_get_value_name(output)] = self._deserialize_argument(result)
        self.values = outer_values

    def _add_call(self, serialized_node: dict[str, Any]) -> None:
        function, outputs = resolve_operator(serialized_node["target"]), serialized_node["outputs"]
        arguments = {
            entry["name"]: self._deserialize_argument(entry["arg"]) for entry in serialized_node["inputs"]
        }
        args, kwargs, is_multi_output = list(arguments.values()), {}, False
        if isinstance(function, torch._ops.OpOverload):
            schema = function._schema
            if schema.is_mutable and str(args[0].target).endswith("num_batches_tracked"):
                return
            arguments |= _INFERENCE_ARGUMENTS
            if function is torch.ops.aten.reshape.default:
                arguments.setdefault("shape", arguments.get("size"))
            elif function is torch.ops.aten.batch_norm.default:
                # Without running statistics, inference normalizes with the statistics of the batch.
                arguments |= {"training": arguments.get("running_mean") is None, "cudnn_enabled": False}
                # The functional kernel also returns the running statistics, which inference leaves unchanged.
                for output, name in zip(outputs[3:], ("running_mean", "running_var"), strict=False):
                    self.values[_get_value_name(output)] = arguments[name]
                outputs = outputs[:1]
            args = [arguments.get(a.name, a.default_value) for a in schema.arguments if not a.kwarg_only]
            kwargs = {
                a.name: arguments[a.name] for a in schema.arguments if a.kwarg_only and a.name in arguments
            }
            is_multi_output = len(schema.returns) > 1
        node = self.graph.call_function(function, tuple(args), kwargs)
        self._bind_outputs(node, outputs, is_multi_output)

    def _bind_outputs(self, node: fx.Node, outputs: list[dict[str, Any]], is_multi_output: bool) -> None:
        for index, output in enumerate(outputs):
            ((kind, value),) = output.items()
            source = self.graph.call_function(operator.getitem, (node, index)) if is_multi_output else node
            if kind == "as_tensors":
                self._bind_outputs(source, [{"as_tensor": item} for item in value], is_multi_output=True)
            elif kind != "as_none":
                self.values[_get_value_name(output)] = source

    def _deserialize_argument(self, argument: dict[str, Any]) -> Any:
        ((kind, value),) = argument.items()
        match kind:
            case "as_none":
                return None
            case "as_tensor" | "as_name":
                return self.values[value["name"] if kind == "as_tensor" else value]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self._deserialize_argument(value)
            case "as_int" | "as_float" | "as_bool" | "as_string":
                return {"as_int": int, "as_float": float, "as_bool": bool, "as_string": str}[kind](value)
            case "as_scalar_type":
                # Casts to half precision come from autocast, and the model computes in float32.
                return torch.float32 if DTYPES[value] in _HALF_DTYPES else DTYPES[value]
            case "as_memory_format":
                return _MEMORY_FORMATS.get(value, torch.preserve_format)
            case "as_layout":
                return torch.strided
            case "as_device":
                return self.graph.call_function(getattr, (next(iter(self.values.values())), "device"))
            case _ if kind.endswith("s"):
                return [self._deserialize_argument({kind[:-1]: item}) for item in value]
        raise ValueError(f"unsupported argument {kind!r}")
