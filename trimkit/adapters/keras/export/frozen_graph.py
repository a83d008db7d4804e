"""A TensorFlow graph whose variables are constants: the input of both converters."""

import copy
import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from tensorflow.python.eager import context
from tensorflow.python.framework import convert_to_constants
from tensorflow.python.grappler import tf_optimizer

from trimkit.adapters.keras.backend import tf
from trimkit.core.signature import InputArrays

_import_counter = itertools.count()


@dataclass(frozen=True)
class FrozenGraph:
    graph_def: Any
    """A GraphDef."""
    inputs: list[str]
    outputs: list[str]
    """Tensor names."""

    @classmethod
    def from_function(cls, concrete: Any) -> Self:
        function, graph_def = convert_to_constants.convert_variables_to_constants_v2_as_graph(
            concrete, lower_control_flow=False, aggressive_inlining=True
        )
        frozen = cls(graph_def, [x.name for x in function.inputs], [x.name for x in function.outputs])
        # Keras wraps grouped and channels-first convolutions in XLA functions, which are not inlined.
        for proto in (*graph_def.node, *graph_def.library.function):
            for attribute in {"_XlaMustCompile", "_noinline"} & set(proto.attr):
                del proto.attr[attribute]
        frozen = frozen._run_grappler("function", "debug_stripper", "dependency")
        # A control dependency on an input is redundant, and would prevent replacing that input.
        control_inputs = {f"^{tensor.op.name}" for tensor in function.inputs}
        for node in frozen.graph_def.node:
            node.input[:] = [name for name in node.input if name not in control_inputs]
        return frozen

    @property
    def has_fixed_batch(self) -> bool:
        """Whether the batch size is fixed at 1."""
        placeholder = next(node for node in self.graph_def.node if f"{node.name}:0" == self.inputs[0])
        return placeholder.attr["shape"].shape.dim[0].size == 1

    def __call__(self, batch: list[Any]) -> list[Any]:
        """Import the graph into the function that is being traced."""
        feeds = dict(zip(self.inputs, batch, strict=True))
        return tf.import_graph_def(_register_functions(self.graph_def), feeds, self.outputs, name="")

    def import_graph(self) -> Any:
        """Return a `tf.Graph` with inferred shapes."""
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(_register_functions(self.graph_def), name="")
        return graph

    def list_output_shapes(self) -> list[Any]:
        """Return the `tf.TensorShape` that shape inference gives for each output."""
        graph = self.import_graph()
        return [graph.get_tensor_by_name(name).shape for name in self.outputs]

    def to_function(self) -> Any:
        """Return a concrete function from the inputs to the outputs."""
        wrapped = tf.compat.v1.wrap_function(
            lambda: tf.import_graph_def(_register_functions(self.graph_def), name=""), []
        )
        return wrapped.prune(self.inputs, self.outputs)

    def evaluate_tensors(self, tensors: list[str], batch: InputArrays | None = None) -> list[np.ndarray]:
        """Evaluate `tensors` once, without graph optimizations, which benefit only repeated runs."""
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
        with tf.compat.v1.Session(graph=self.import_graph(), config=config) as session:
            return session.run(tensors, dict(zip(self.inputs, batch or (), strict=False)))

    def remove_unused_nodes(self) -> Self:
        """Return the graph without identities and without nodes that no output depends on."""
        return self._run_grappler("dependency")

    def _run_grappler(self, *passes: str) -> Self:
        config = tf.compat.v1.ConfigProto()
        config.graph_options.rewrite_options.optimizers.extend(passes)
        config.graph_options.rewrite_options.min_graph_nodes = -1
        return replace(self, graph_def=tf_optimizer.OptimizeGraph(config, self._to_meta_graph()))

    def save(self, path: Path) -> None:
        path.write_bytes(self._to_meta_graph().SerializeToString())

    @classmethod
    def load(cls, path: Path, input_count: int) -> Self:
        meta_graph = tf.compat.v1.MetaGraphDef.FromString(path.read_bytes())
        names = meta_graph.collection_def["train_op"].node_list.value
        return cls(meta_graph.graph_def, names[:input_count], names[input_count:])

    def _to_meta_graph(self) -> Any:
        meta_graph = tf.compat.v1.MetaGraphDef(graph_def=self.graph_def)
        # Grappler keeps the nodes of this collection.
        meta_graph.collection_def["train_op"].node_list.value.extend([*self.inputs, *self.outputs])
        return meta_graph


def _register_functions(graph_def: Any) -> Any:
    """Register loop bodies, which importing omits. They get unique names, as none can be redefined."""
    if not graph_def.library.function:
        return graph_def
    graph_def, suffix = copy.deepcopy(graph_def), next(_import_counter)
    library = graph_def.library
    names = {function.signature.name: f"{function.signature.name}_{suffix}" for function in library.function}
    for function in library.function:
        function.signature.name = names[function.signature.name]
    for node in (*graph_def.node, *(node for function in library.function for node in function.node_def)):
        for value in node.attr.values():
            for callee in (value.func, *value.list.func):
                if callee.name in names:
                    callee.name = names[callee.name]
    context.ensure_initialized()
    for function in library.function:
        context.context().add_function_def(function)
    return graph_def
