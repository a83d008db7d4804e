"""Freezes a traced function: its variables and lookup tables become constants."""

from dataclasses import replace
from typing import Any

import numpy as np
from tensorflow.python.eager import context

from trimkit.adapters.keras.backend import tf
from trimkit.adapters.keras.export.frozen_graph import FrozenGraph
from trimkit.adapters.keras.export.rewrite_rules import apply_rules
from trimkit.core.errors import InputError

_VARIABLE_UPDATE_OPS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


def freeze_function(concrete: Any) -> FrozenGraph:
    """Return a graph whose only inputs are the arguments of the concrete function."""
    try:
        frozen = FrozenGraph.from_function(concrete)
    except ValueError:
        _check_variables_are_constant(concrete.graph.as_graph_def())
        raise
    tables = {x.name: handle for handle, x in concrete.graph.captures if x.name in frozen.inputs}
    if not tables:
        return frozen

    def inline_lookup(op: Any, _table: Any, queries: Any, default: Any) -> Any:
        table = op.inputs[0]
        while table.op.type == "Identity":
            table = table.op.inputs[0]
        if tf.string in (queries.dtype, default.dtype):
            raise InputError(
                f"the lookup table of '{op.name}' contains strings, which no format supports. Use a model "
                "with numeric inputs and outputs."
            )
        with context.eager_mode():
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=tables[table.name], Tkeys=queries.dtype, Tvalues=default.dtype
            )
        return _search_table(keys.numpy(), values.numpy(), queries, default)

    frozen = apply_rules(frozen, {"LookupTableFindV2": inline_lookup})
    inputs = [name for name in frozen.inputs if name not in tables]
    return replace(frozen, inputs=inputs).remove_unused_nodes()


def _search_table(keys: np.ndarray, values: np.ndarray, queries: Any, default: Any) -> Any:
    """Return each query's value, or `default`, by an unrolled binary search over the sorted keys."""
    order = np.argsort(keys)
    sorted_keys, sorted_values = tf.constant(keys[order]), tf.constant(values[order])
    indices = tf.zeros_like(queries, tf.int32)
    for bit in reversed(range((len(keys) - 1).bit_length())):
        candidates = tf.minimum(indices + 2**bit, len(keys) - 1)
        indices = tf.where(tf.gather(sorted_keys, candidates) > queries, indices, candidates)
    is_match = tf.equal(tf.gather(sorted_keys, indices), queries)
    return tf.where(is_match, tf.gather(sorted_values, indices), default)


def _check_variables_are_constant(graph_def: Any) -> None:
    nodes = [
        *graph_def.node,
        *(node for function in graph_def.library.function for node in function.node_def),
    ]
    if updates := [node.name for node in nodes if node.op in _VARIABLE_UPDATE_OPS]:
        raise InputError(
            f"the model is stateful: '{updates[0]}' updates a variable during inference, and exported files "
            "keep no state between calls. Rebuild the layer without state, such as with `stateful=False`."
        )
