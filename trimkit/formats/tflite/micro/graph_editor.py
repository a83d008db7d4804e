"""Structural edits of the main subgraph of a TFLite model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from trimkit.formats.tflite.flatbuffer import TfliteFlatbuffer, get_builtin_code, get_shape
from trimkit.formats.tflite.weights import list_bodies


class GraphEditor:
    def __init__(self, file: TfliteFlatbuffer) -> None:
        self.file = file

    def get_shape(self, index: int) -> tuple[int, ...]:
        return get_shape(self.file.tensors[index])

    def list_operators(self, *operator_types: str) -> list[schema.OperatorT]:
        return [op for op in self.file.operators if self.file.get_operator_type(op) in operator_types]

    def find_producer(self, index: int, operator_type: str) -> schema.OperatorT | None:
        return next((op for op in self.list_operators(operator_type) if index in op.outputs), None)

    def map_consumers(self) -> dict[int, list[schema.OperatorT]]:
        consumers = defaultdict(list)
        for operator in self.file.operators:
            for index in set(operator.inputs):
                consumers[index].append(operator)
        return consumers

    def add_constant(self, values: np.ndarray) -> int:
        dtype, buffer = getattr(schema.TensorType, values.dtype.name.upper()), self.file.add_buffer(values)
        return self.file.add_tensor(schema.TensorT(list(values.shape), dtype, buffer, b"", hasRank=True))

    def add_activation(self, template_index: int, shape: Sequence[int]) -> int:
        """Add a tensor with the name and dtype of the one at `template_index`."""
        template = self.file.tensors[template_index]
        return self.file.add_tensor(schema.TensorT(list(shape), template.type, 0, template.name))

    def insert_operator(
        self,
        successor: schema.OperatorT,
        operator_type: str,
        inputs: Sequence[int],
        output: int,
        options: Any = None,
    ) -> int:
        """Insert an operator before `successor`, and return `output`."""
        code = getattr(schema.BuiltinOperator, operator_type)
        codes = list(map(get_builtin_code, self.file.model.operatorCodes))
        code_index = codes.index(code) if code in codes else self.file.add_operator_code(code)
        operator = schema.OperatorT(code_index, list(inputs), [output])
        if options is not None:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
            operator.builtinOptions = options
        self.file.operators.insert(self.file.operators.index(successor), operator)
        return output

    def replace_operator(
        self, operator: schema.OperatorT, operator_type: str, inputs: Sequence[int], options: Any = None
    ) -> None:
        self.insert_operator(operator, operator_type, inputs, operator.outputs[0], options)
        self.file.operators.remove(operator)

    def remove_dead_operators(self) -> None:
        """An operator without outputs, or with a subgraph, may have side effects and is kept."""
        live_indices = set(map(int, self.file.graph.outputs))
        for operator in self.file.operators[::-1]:
            if not operator.outputs or list_bodies(operator) or live_indices.intersection(operator.outputs):
                live_indices.update(operator.inputs)
            else:
                self.file.operators.remove(operator)

    def remove_unused_operator_codes(self) -> None:
        """Some LiteRT builds resolve every operator code, and so need a kernel even for an unused one."""
        model = self.file.model
        operators = [operator for graph in model.subgraphs for operator in graph.operators]
        used_indices = sorted({operator.opcodeIndex for operator in operators})
        for operator in operators:
            operator.opcodeIndex = used_indices.index(operator.opcodeIndex)
        model.operatorCodes = [model.operatorCodes[index] for index in used_indices]

    def remove_unused_tensors(self) -> None:
        """TFLite Micro keeps a record of every tensor in its arena."""
        file, graph = self.file, self.file.graph
        references = [(graph, "inputs"), (graph, "outputs")]
        references += [(op, field) for op in file.operators for field in ("inputs", "outputs")]
        references += [(op, "intermediates") for op in file.operators if op.intermediates is not None]
        used_indices = sorted({int(i) for item, field in references for i in getattr(item, field)} - {-1})
        new_indices = {index: new_index for new_index, index in enumerate(used_indices)} | {-1: -1}
        for item, field in references:
            setattr(item, field, [new_indices[index] for index in getattr(item, field)])
        for signature in file.model.signatureDefs or []:
            for entry in () if signature.subgraphIndex else (*signature.inputs, *signature.outputs):
                entry.tensorIndex = new_indices[entry.tensorIndex]
        file.tensors[:] = [file.tensors[index] for index in used_indices]
