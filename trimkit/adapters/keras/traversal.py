"""Lists the nested layers of a Keras model."""

from collections.abc import Iterator
from typing import Any

from trimkit.adapters.keras.backend import keras

# Their inner layers may run inside a loop, whose tensors are not accessible from the outer graph.
_LOOP_LAYER_TYPES = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)


def list_layers(network: Any) -> list[Any]:
    """Return `network` and all its nested layers, without duplicates. Also accepts Keras 2 models."""
    return list(network._flatten_layers())


def list_leaf_layers(network: Any) -> list[Any]:
    """Return the innermost layers, without duplicates. A layer that contains a loop counts as a leaf."""
    leaves: dict[int, Any] = {}
    for layer in network._flatten_layers(include_self=False, recursive=False):
        inner_leaves = [] if isinstance(layer, _LOOP_LAYER_TYPES) else list_leaf_layers(layer)
        leaves |= {id(leaf): leaf for leaf in inner_leaves or [layer]}
    return list(leaves.values())


def iterate_named_layers(parent: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every nested layer with its slash-separated path."""
    for layer in parent._flatten_layers(include_self=False, recursive=False):
        yield prefix + layer.name, layer
        yield from iterate_named_layers(layer, f"{prefix}{layer.name}/")


def get_variable_owners(network: Any) -> dict[int, Any]:
    """Return the layer that owns each variable, by the variable's `id`."""
    return {
        id(variable): layer
        for layer in list_layers(network)
        for variable in (*layer._trainable_variables, *layer._non_trainable_variables)
    }
