"""Implements `ModelGraph` for a TFLite file."""

import copy
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.quantization.graph import (
    CompiledModel,
    GraphNode,
    SubgraphRunner,
    Tensors,
    list_external_inputs,
)
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.core.signature import Signature
from trimkit.formats.session import get_fixed_batch_size, match_output_order
from trimkit.formats.tflite.builder import serialize_model
from trimkit.formats.tflite.flatbuffer import has_variable_tensors
from trimkit.formats.tflite.kernels import list_int8_only_targets
from trimkit.formats.tflite.metadata import append_associated_files, select_metadata
from trimkit.formats.tflite.reader import TfliteReader, to_tensor_index, to_tensor_name
from trimkit.formats.tflite.session import ResizingInterpreter, open_session
from trimkit.formats.tflite.writer import TfliteWriter


class TfliteGraph:
    weight_quant_max = 127
    supports_channel_scales = True
    has_int16_kernels = True

    def __init__(self, content: bytes, signature: Signature) -> None:
        self._reader = TfliteReader(content)
        file = self._reader.file
        self.nodes, self.layers = _list_nodes(self._reader), self._reader.layers
        self._content = content
        inputs, outputs = file.list_inputs(), file.list_outputs()
        self._input_names = [spec.name for spec in signature.inputs] if len(inputs) > 1 else list(inputs)
        self.inputs = [to_tensor_name(inputs[name]) for name in self._input_names]
        self._output_order, output_indices = match_output_order(signature, list(outputs)), [*outputs.values()]
        self.outputs = [to_tensor_name(output_indices[index]) for index in self._output_order]
        self.unsupported_weights = self._reader.inventory.unsupported_weights
        is_stateful, input_tensors = has_variable_tensors(content), [file.tensors[i] for i in inputs.values()]
        shapes = (
            x.shape if is_stateful or x.shapeSignature is None else x.shapeSignature for x in input_tensors
        )
        self.batch_size = get_fixed_batch_size(max(int(shape[0]), 0) for shape in shapes)

    @property
    def reader(self) -> TfliteReader:
        return self._reader

    def replace_reader(self, reader: TfliteReader) -> Self:
        """Return a graph with the same inputs and outputs, and the nodes and layers of `reader`."""
        graph = copy.copy(self)
        graph._reader, graph.nodes, graph.layers = reader, _list_nodes(reader), reader.layers
        return graph

    def compile_subgraph(
        self,
        nodes: Sequence[GraphNode],
        outputs: Sequence[str],
        layers: Mapping[str, LinearLayer],
        plan: QuantizationPlan | None = None,
    ) -> SubgraphRunner:
        writer = TfliteWriter(self._reader, plan or QuantizationPlan(), layers)
        input_names, output_names, graph = list_external_inputs(nodes), list(outputs), writer.builder.graph
        input_indices = graph.inputs = [writer.declare_tensor(name) for name in input_names]
        for node in nodes:
            writer.add_node(node)
        output_indices = graph.outputs = [writer.convert_tensor(name, None) for name in output_names]
        content = serialize_model(writer.builder.model)
        thread_state = threading.local()  # An interpreter is not thread-safe.

        def run(tensors: Mapping[str, np.ndarray]) -> Tensors:
            if not hasattr(thread_state, "interpreter"):
                thread_state.interpreter = ResizingInterpreter(content, threads=1)
            thread_state.interpreter.reset_state()
            arrays = [tensors[name] for name in input_names]
            results = thread_state.interpreter.invoke(input_indices, arrays, output_indices)
            return dict(zip(output_names, results, strict=True))

        return run

    def serialize(self, plan: QuantizationPlan, integer_io: bool = False) -> bytes:
        writer, file = TfliteWriter(self._reader, plan, self.layers), self._reader.file
        graph, qparams = writer.builder.graph, plan.qparams if integer_io else {}
        names = {index: to_tensor_name(index) for index in (*file.graph.inputs, *file.graph.outputs)}
        new_indices = {i: writer.declare_tensor(names[i], qparams.get(names[i])) for i in file.graph.inputs}
        for node in self.nodes:
            writer.add_node(node)
        new_indices |= {i: writer.convert_tensor(names[i], qparams.get(names[i])) for i in file.graph.outputs}
        graph.inputs = [new_indices[index] for index in file.graph.inputs]
        graph.outputs = [new_indices[index] for index in file.graph.outputs]
        for index, new_index in new_indices.items():
            graph.tensors[new_index].name = file.tensors[index].name
        signatures = copy.deepcopy(file.model.signatureDefs or [])
        for signature in signatures:
            for entry in (*signature.inputs, *signature.outputs) if signature.subgraphIndex == 0 else ():
                entry.tensorIndex = new_indices[entry.tensorIndex]
        writer.builder.model.signatureDefs = signatures or None
        writer.builder.copy_metadata(select_metadata(file.model))
        return append_associated_files(serialize_model(writer.builder.model), self._content)

    def compile(self, plan: QuantizationPlan, threads: int | None = None) -> CompiledModel:
        session = open_session(self.serialize(plan), threads)
        input_order = [self._input_names.index(spec.name) for spec in session.inputs]
        return session.reorder_arguments(input_order, self._output_order)


def _list_nodes(reader: TfliteReader) -> list[GraphNode]:
    """Return the reader's nodes, with their `int8_only_targets`."""
    nodes = []
    for node in reader.nodes:
        operator_type = reader.file.get_operator_type(reader.operators[node.name])
        if node.fixed_qparams and not any(reader.is_float(to_tensor_index(name)) for name in node.inputs):
            operator_type = "EMBEDDING_LOOKUP"  # Its table would take twice the bytes in int16.
        nodes.append(replace(node, int8_only_targets=list_int8_only_targets(operator_type)))
    return nodes
