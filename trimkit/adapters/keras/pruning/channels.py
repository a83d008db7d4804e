"""Channel pruning: traces channel dependencies through the graph, then rebuilds the model without some."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from trimkit.adapters.keras.backend import keras
from trimkit.adapters.keras.loading.inputs import get_declared_inputs
from trimkit.adapters.keras.model import to_functional
from trimkit.adapters.keras.pruning.kernels import (
    DEPTHWISE_TYPES,
    TRANSPOSED_TYPES,
    KernelVariable,
    find_kernel_variables,
)
from trimkit.adapters.keras.pruning.layer_view import SEPARABLE_TYPES, list_kernel_names
from trimkit.adapters.keras.traversal import iterate_named_layers
from trimkit.algorithms.pruning.channel_ranking import ChannelGroup, ChannelUses, RemovedChannels
from trimkit.algorithms.pruning.transposed_convolution import transpose_kernel
from trimkit.core.errors import InputError

FIXED_CHANNEL_ID = 0
"""The ID of all channels that cannot be removed, such as the model's inputs and outputs."""


def find_channel_groups(model: Any) -> list[ChannelGroup]:
    network, tracer = _get_functional_network(model), _ChannelDependencyTracer()
    input_ids = [_create_fixed_ids(tensor) for tensor in network.inputs]
    tracer.mark_fixed(tracer.trace_network(network, "", input_ids))
    return tracer.compute_groups()


def remove_channels(model: Any, removed: RemovedChannels) -> Any:
    network = _get_functional_network(model)
    return model.with_network(_NetworkRebuilder(network, removed).rebuild_network(network))


class _NetworkRebuilder:
    def __init__(self, root: Any, removed: RemovedChannels) -> None:
        self._removed = removed
        self._paths = {id(layer): path for path, layer in iterate_named_layers(root)}
        self._kernels = {
            id(kernel.variable): (name, kernel) for name, kernel in find_kernel_variables(root).items()
        }
        self._new_layers: dict[int, Any] = {}

    def rebuild_network(self, old: Any, new_inputs: Any = None) -> Any:
        """Copy the model `old`. A nested model takes its input widths from `new_inputs`."""
        inputs = [
            keras.Input(
                batch_shape=(*original.shape[:-1], new.shape[-1]), dtype=original.dtype, name=original.name
            )
            for original, new in zip(
                old.inputs, keras.tree.flatten(old.inputs if new_inputs is None else new_inputs), strict=True
            )
        ]
        if isinstance(old, keras.Sequential):
            tensor = inputs[0]
            for layer in old.layers:
                tensor = self._call_layer(layer, tensor)
            layers = [self._new_layers[id(layer)] for layer in old.layers]
            return keras.Sequential([*inputs, *layers], name=old.name)
        structure = keras.tree.pack_sequence_as(old.input, inputs)
        outputs = old._run_through_graph(structure, call_fn=self._call_layer)
        return keras.Model(structure, outputs, name=old.name)

    def _call_layer(self, old: Any, *args: Any, **kwargs: Any) -> Any:
        if id(old) in self._new_layers:
            return self._new_layers[id(old)](*args, **kwargs)
        if isinstance(old, keras.Model) and get_declared_inputs(old):
            self._new_layers[id(old)] = self.rebuild_network(old, args[0])
        elif not isinstance(old, keras.Layer) or isinstance(old, keras.layers.Lambda):
            self._new_layers[id(old)] = old
        else:
            return self._call_pruned_copy(old, *args, **kwargs)
        return self._new_layers[id(old)](*args, **kwargs)

    def _call_pruned_copy(self, old: Any, *args: Any, **kwargs: Any) -> Any:
        path, config = self._paths[id(old)], old.get_config()
        indices = self._removed.outputs.get((list_kernel_names(path, old) or [path])[-1], np.empty(0, int))
        for key in {"filters", "units"} & config.keys():
            config[key] -= len(indices)
        is_static_reshape = isinstance(old, keras.layers.Reshape) and -1 not in old.target_shape
        if is_static_reshape and None not in args[0].shape[1:]:
            *leading, _ = old.target_shape
            config["target_shape"] = (*leading, math.prod(args[0].shape[1:]) // math.prod(leading))
        new = self._new_layers[id(old)] = type(old).from_config(config)
        outputs = new(*args, **kwargs)
        for source, target in zip(old.weights, new.weights, strict=True):
            if id(source) in self._kernels:
                name, kernel = self._kernels[id(source)]
                convert = transpose_kernel if isinstance(old, TRANSPOSED_TYPES) else np.asarray
                weight = convert(self._removed.slice_kernel(name, convert(kernel.read_weight())))
                target.assign(KernelVariable(target, kernel.is_depthwise).to_keras_layout(weight))
            else:
                is_unchanged = source.shape == target.shape
                target.assign(source if is_unchanged else np.delete(source.numpy(), indices, -1))
        if isinstance(new, keras.layers.Normalization):
            new.finalize_state()
        return outputs


def _get_functional_network(model: Any) -> Any:
    is_functional = bool(get_declared_inputs(model.network))
    network = model.network if is_functional else to_functional(model.network, model.signature)
    if network is None:
        raise InputError(
            "`method: channels` needs the model's graph, and this subclassed model's `call` cannot be traced "
            "into standard layers. Build it with the functional API, or use `method: magnitude`."
        )
    return network


def _create_fixed_ids(tensor: Any) -> np.ndarray:
    return np.full((tensor.shape[-1] if tensor.shape else None) or 1, FIXED_CHANNEL_ID)


class _ChannelDependencyTracer:
    """Assigns an ID to each output channel, and links the IDs that an elementwise operation combines."""

    def __init__(self) -> None:
        self._id_count = 1
        self._linked_ids = [np.zeros((2, 1), int)]
        self._uses: dict[tuple[str, str], np.ndarray] = {}

    def trace_network(self, network: Any, prefix: str, inputs: list[np.ndarray]) -> list[np.ndarray]:
        graph = network._functional if isinstance(network, keras.Sequential) else network
        ids = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for _, nodes in sorted(graph._nodes_by_depth.items(), reverse=True):
            for node in nodes:
                if not node.is_input:
                    input_ids = [ids[id(tensor)] for tensor in node.input_tensors]
                    output_ids = self._trace_node(node, prefix + node.operation.name, input_ids)
                    ids.update(zip(map(id, node.outputs), output_ids, strict=True))
        return [ids[id(tensor)] for tensor in graph.outputs]

    def _trace_node(self, node: Any, path: str, inputs: list[np.ndarray]) -> list[np.ndarray]:
        layer = node.operation
        if isinstance(layer, keras.Model) and len(get_declared_inputs(layer)) == len(inputs):
            return self.trace_network(layer, f"{path}/", inputs)
        if len(node.outputs) == 1 and (ids := self._trace_layer(layer, path, node, inputs)) is not None:
            return [ids]
        self.mark_fixed(inputs)
        return [_create_fixed_ids(tensor) for tensor in node.outputs]

    def _trace_layer(self, layer: Any, path: str, node: Any, inputs: list[np.ndarray]) -> np.ndarray | None:
        """Return the channel IDs of the layer's output, or None if they cannot be traced."""
        input_shape, output_shape = node.input_tensors[0].shape, node.outputs[0].shape
        if len(output_shape) < 2 or output_shape[-1] is None or input_shape[-1:] == (None,):
            return None
        if names := list_kernel_names(path, layer):
            return self._trace_kernels(layer, names, inputs[0], output_shape[-1])
        if isinstance(layer, keras.layers.BatchNormalization | keras.layers.PReLU):
            return self._record_use("outputs", path, inputs[0])
        if getattr(layer, "weights", None):
            return None
        if isinstance(layer, keras.layers.Flatten | keras.layers.Reshape) and len(output_shape) == 2:
            return None if None in input_shape[1:] else np.tile(inputs[0], math.prod(input_shape[1:-1]))
        if type(layer).__name__ == "Concatenate" and layer.axis in (-1, len(output_shape) - 1):
            return np.concatenate(inputs)
        full_width = [ids for ids in inputs if len(ids) == output_shape[-1]]
        if not full_width or any(len(ids) not in (1, output_shape[-1]) for ids in inputs):
            return None
        self._linked_ids += [np.stack([full_width[0], ids]) for ids in full_width[1:]]
        return full_width[0]

    def _trace_kernels(self, layer: Any, names: list[str], ids: np.ndarray, width: int) -> np.ndarray | None:
        if getattr(layer, "groups", 1) > 1 or getattr(layer, "depth_multiplier", 1) > 1:
            return None
        if type(layer) in DEPTHWISE_TYPES + SEPARABLE_TYPES:
            self._record_use("outputs", names[0], ids)
        if type(layer) in DEPTHWISE_TYPES:
            return ids
        self._record_use("inputs", names[-1], ids)
        self._id_count += width
        return self._record_use("outputs", names[-1], np.arange(self._id_count - width, self._id_count))

    def _record_use(self, direction: str, name: str, ids: np.ndarray) -> np.ndarray:
        self._linked_ids.append(np.stack([self._uses.setdefault((direction, name), ids), ids]))
        return ids

    def mark_fixed(self, tensors: list[np.ndarray]) -> None:
        self._linked_ids += [np.stack([ids, np.full_like(ids, FIXED_CHANNEL_ID)]) for ids in tensors]

    def compute_groups(self) -> list[ChannelGroup]:
        edges = np.hstack(self._linked_ids)
        adjacency = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(self._id_count, self._id_count))
        labels = connected_components(adjacency, directed=False)[1]
        channels: dict[int, ChannelUses] = defaultdict(lambda: defaultdict(list))
        for use, ids in self._uses.items():
            for index, label in enumerate(labels[ids].tolist()):
                channels[label][use].append(index)
        channels.pop(labels[FIXED_CHANNEL_ID], None)
        return ChannelGroup.from_uses(channels.values())
