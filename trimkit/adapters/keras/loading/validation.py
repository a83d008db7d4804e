"""Rejects model files that would execute code, access other files or exhaust memory when loaded."""

import inspect
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import h5py
from tensorflow.python.framework import op_def_registry

from trimkit.adapters.keras.backend import keras, tf
from trimkit.core.errors import InputError
from trimkit.core.files import DECOMPRESSION_LIMIT

_FACTORY_HINT = (
    "Provide the code as a factory: `model: {factory: file.py:function, weights: FILE}`, where the function "
    "returns the model and FILE is this file or a `.weights.h5`."
)
_CODE_CLASSES = {"Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"}
_MODELING_MODULE = re.compile(
    r"(tf_)?keras(\.src)?(\.legacy)?(\.(layers|models|engine|ops|activations|initializers|regularizers"
    r"|constraints|metrics|losses|optimizers|dtype_policies|mixed_precision|quantizers|random)(\.\w+)*)?"
)
_EXTRA_ALLOWED_CLASSES = {
    *("Model", "Functional", "Sequential", "Policy", "DTypePolicy", "FloatDTypePolicy", "TensorShape"),
    *("TypeSpec", "L1L2", "AlphaDropout", "ThresholdedReLU", "LocallyConnected1D", "LocallyConnected2D"),
    *("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer", "RandomHeight", "RandomWidth", "SeedGenerator"),
    *("AddLoss", "AddMetric", "CuDNNGRU", "CuDNNLSTM", "MeanRelativeError", "MeanTensor", "RadialConstraint"),
    *("__keras_tensor__", "__tensor__", "__numpy__", "__bytes__", "__ellipsis__", "__slice__", "__tuple__"),
}
_REFLECTION_CLASSES = {"ClassMethod", "InstanceMethod", "InstanceProperty"}
"""Keras 2 layers that access whichever attribute their config names."""
_PURE_SYMBOL = re.compile(
    r"(compat\.v1\.)?((__operators__|math|nn|linalg|signal|image)\.\w+|reshape|concat|transpose|squeeze|cast"
    r"|expand_dims|pad|split|stack|unstack|tile|shape|gather|clip_by_value|identity|where|slice|strided_slice"
    r"|one_hot|zeros|ones|zeros_like|ones_like|fill|range|repeat|reverse|roll|broadcast_to|einsum|tensordot"
    r"|convert_to_tensor|stop_gradient|norm)"
)
_ALLOWED_STATEFUL_OP = re.compile(
    r"Var(HandleOp|IsInitializedOp|iable|iableV2)|(Read|Assign|AssignAdd|AssignSub)VariableOp|ResourceGather.*"
    r"|StatefulPartitionedCall|If|While|Case|Assert|Random.*|TruncatedNormal|Rng.*|TensorArray.*|CheckNumerics"
    r"|DisableCopyOnRead|(Mutable)?HashTable.*|LookupTable.*|CudnnRNN.*"
)
_EXTERNAL_ACCESS_OP = re.compile(
    r".*(PyFunc|File|Dataset|Reader|Debug|Xla(Call|Custom)).*|ImmutableConst|Abort"
)
_PATH_ARGUMENT = re.compile(r"file|path|directory|(^|_)dir$|descriptor_source")


class CustomObjectError(InputError):
    """The file names a class or function that is not part of Keras."""


def check_container(path: Path) -> None:
    """Validate the storage of a `.keras` archive or an HDF5 file."""
    if h5py.is_hdf5(path):
        return _check_hdf5(path, path)
    with zipfile.ZipFile(path) as archive:
        DECOMPRESSION_LIMIT.check_archive(path, archive)
        for name in archive.namelist():
            if name.endswith(".h5"):
                with archive.open(name) as member:
                    _check_hdf5(path, member)
            elif name.endswith(".npz"):
                raise InputError(f"the weights in {path} ({name}) may contain pickles. Save the model again.")


def _check_hdf5(path: Path, source: Any) -> None:
    sizes = []
    with h5py.File(source, "r") as file:
        links: list[tuple[str, Any]] = []
        file.visititems_links(lambda name, link: links.append((name, link)))
        for name, link in links:
            item = file[name] if isinstance(link, h5py.HardLink) else None
            if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
                raise InputError(f"{path} has an external link at '{name}'. Save it as a single file.")
            if isinstance(item, h5py.Dataset) and item.shape:
                sizes.append(item.nbytes)
    DECOMPRESSION_LIMIT.check_size(path, sum(sizes))


def check_config(path: Path | str, config: Any, allow_custom_objects: bool = False) -> None:
    """Recursively validate the JSON config of a Keras 2 or Keras 3 model.

    `allow_custom_objects` permits user classes and functions, for a config that is never deserialized.
    """
    custom_names = []
    for entry in _iterate_entries(config):
        class_name, entry_config = str(entry["class_name"]), entry.get("config")
        layer_config = entry_config if isinstance(entry_config, dict) else {}
        label = f"{class_name} layer '{layer_config.get('name', entry.get('name', ''))}'"
        if class_name in _CODE_CLASSES:
            raise InputError(f"{path} has a {label}, and loading it would run code. {_FACTORY_HINT}")
        if isinstance(layer_config.get("vocabulary"), str):
            raise InputError(f"{path} has a {label}, which reads another file. {_FACTORY_HINT}")
        if class_name.endswith("OpLambda") and not _PURE_SYMBOL.fullmatch(str(layer_config.get("function"))):
            raise InputError(
                f"{path} calls tf.{layer_config.get('function')}, which is not allowed. {_FACTORY_HINT}"
            )
        if class_name == "TensorFlowOpLayer":
            _check_ops(path, [layer_config["node_def"]["op"]])
        if class_name in _REFLECTION_CLASSES or not (allow_custom_objects or _is_builtin(entry)):
            custom_names.append(str(entry_config) if class_name == "function" else class_name)
    if custom_names:
        names = ", ".join(dict.fromkeys(custom_names))
        raise CustomObjectError(f"{path} requires custom classes or functions: {names}. {_FACTORY_HINT}")


def _is_builtin(entry: dict[str, Any]) -> bool:
    """Whether every name under which Keras may look up `entry` is an allowed class or function."""
    is_function, module = entry["class_name"] == "function", entry.get("module")
    allowed_names = _list_function_names() if is_function else _list_class_names()
    names = [str(entry.get("config") if is_function else entry["class_name"])]
    # Keras falls back on `registered_name`. A name with ">" can only match the user's own registry.
    registered_name = str(entry.get("registered_name") or "function")
    if registered_name != "function" and ">" not in registered_name:
        names.append(registered_name)
    is_keras_module = (
        not module or (is_function and module == "builtins") or _MODELING_MODULE.fullmatch(module)
    )
    return bool(is_keras_module) and allowed_names.issuperset(names)


@cache
def _list_function_names() -> frozenset[str]:
    modules = (keras.activations, keras.metrics, keras.losses, keras.ops)
    names = {name for module in modules for name, _ in inspect.getmembers(module, inspect.isfunction)}
    return frozenset(names - {"get", "serialize", "deserialize"})


@cache
def _list_class_names() -> frozenset[str]:
    modules = [keras.layers, keras.initializers, keras.regularizers, keras.constraints, keras.metrics]
    modules += [keras.losses, keras.optimizers, keras.optimizers.schedules]
    modules += [keras.dtype_policies, keras.quantizers]
    names = {name for module in modules for name, _ in inspect.getmembers(module, inspect.isclass)}
    # The classes behind `keras.ops` are private. They derive directly from `Operation` or from each other.
    pending = [keras.Operation]
    while pending:
        subclasses = [subclass for subclass in pending.pop().__subclasses__() if subclass is not keras.Layer]
        names |= {
            subclass.__name__ for subclass in subclasses if _MODELING_MODULE.fullmatch(subclass.__module__)
        }
        pending += subclasses
    return frozenset(names | _EXTRA_ALLOWED_CLASSES)


def _iterate_entries(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        if "class_name" in value:
            yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_entries(item)


def check_metadata(path: Path, metadata: Iterable[str]) -> None:
    """Validate the Keras 2 layer metadata of a SavedModel."""
    configs = [json.loads(text) for text in metadata]
    # Loading with `compile=False` skips a model's own `training_config`, so a custom loss needs no class.
    check_config(path, [config.pop("training_config", None) for config in configs], allow_custom_objects=True)
    check_config(path, configs)


def check_graph(path: Path, meta_graph: Any) -> None:
    """Validate every operation that is reachable when a SavedModel is loaded or called."""
    functions = {function.signature.name: function for function in meta_graph.graph_def.library.function}
    pending_nodes = list(_iterate_loader_nodes(meta_graph))
    pending_functions = [*meta_graph.object_graph_def.concrete_functions]
    visited, ops = set(), set()
    while pending_nodes or pending_functions:
        if not pending_functions:
            node = pending_nodes.pop()
            callees = (callee for value in node.attr.values() for callee in (value.func, *value.list.func))
            pending_functions = [node.op, *(callee.name for callee in callees if callee.name)]
        elif (name := pending_functions.pop()) not in visited:
            visited.add(name)
            pending_nodes.extend(functions[name].node_def if name in functions else ())
            # A function attribute may name an operation, and a function may have an operation's name.
            if name not in functions or op_def_registry.get(name):
                ops.add(name)
    _check_ops(path, ops)


def _iterate_loader_nodes(meta_graph: Any) -> Iterator[Any]:
    """Yield the nodes that a TensorFlow 1 loader may run, except reads of the model's own checkpoint."""
    signatures = meta_graph.signature_def.values()
    roots = [output.name for signature in signatures for output in signature.outputs.values()]
    roots += [name for names in meta_graph.collection_def.values() for name in names.node_list.value]
    yield from _find_ancestors(meta_graph.graph_def, roots)
    if not meta_graph.HasField("object_graph_def"):
        saver = meta_graph.saver_def
        checkpoint_input = saver.filename_tensor_name.removesuffix(":0")
        for node in _find_ancestors(meta_graph.graph_def, [saver.restore_op_name]):
            if node.op != "RestoreV2" or node.input[0].removesuffix(":0") != checkpoint_input:
                yield node


def _find_ancestors(graph_def: Any, names: list[str]) -> Iterator[Any]:
    nodes, pending = {node.name: node for node in graph_def.node}, list(names)
    while pending:
        if node := nodes.pop(pending.pop().lstrip("^").partition(":")[0], None):
            yield node
            pending.extend(node.input)


def _check_ops(path: Path | str, ops: Iterable[str]) -> None:
    def is_allowed(op: str) -> bool:
        op_def = op_def_registry.get(op)
        if op_def is None or _EXTERNAL_ACCESS_OP.fullmatch(op):
            return False
        arguments = [argument.name for argument in op_def.input_arg if argument.type == tf.string]
        attributes = [attribute.name for attribute in op_def.attr if "string" in attribute.type]
        if any(map(_PATH_ARGUMENT.search, arguments + attributes)):
            return False
        return not op_def.is_stateful or bool(_ALLOWED_STATEFUL_OP.fullmatch(op))

    if rejected := sorted(op for op in ops if not is_allowed(op)):
        raise InputError(
            f"{path} uses {', '.join(rejected)}, which could run code or access files. Export the model "
            "without it, or pass its code as `model.factory` and its weights as `model.weights`."
        )
