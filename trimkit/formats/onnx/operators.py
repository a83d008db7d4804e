"""Accessors for ONNX operators. The bodies of If, Loop and Scan capture outer values by name."""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx


def get_operator_type(operator: onnx.NodeProto) -> str:
    return f"{operator.domain}.{operator.op_type}" if operator.domain else operator.op_type


def get_attribute(operator: onnx.NodeProto, name: str, default: object) -> Any:
    matches = (attribute for attribute in operator.attribute if attribute.name == name)
    return next(map(onnx.helper.get_attribute_value, matches), default)


def _list_bodies(operator: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in operator.attribute if attribute.HasField("g")]


def iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph` and every body that is nested in it."""
    yield graph
    for operator in graph.node:
        for body in _list_bodies(operator):
            yield from iterate_graphs(body)


def iterate_operands(
    operator: onnx.NodeProto, local_names: frozenset[str] = frozenset()
) -> Iterator[tuple[onnx.NodeProto, int]]:
    """Yield (consumer, input index) for each use of an outer value by `operator` or by its bodies."""
    for index, name in enumerate(operator.input):
        if name and name not in local_names:
            yield operator, index
    for body in _list_bodies(operator):
        body_names = local_names.union(
            (value.name for value in body.input),
            (tensor.name for tensor in body.initializer),
            *(inner.output for inner in body.node),
        )
        for inner in body.node:
            yield from iterate_operands(inner, body_names)


def list_operands(operator: onnx.NodeProto) -> list[str]:
    """Return the name of every outer value that `operator` or its bodies use."""
    return [consumer.input[index] for consumer, index in iterate_operands(operator)]


def rename_operands(operator: onnx.NodeProto, new_names: Mapping[str, str]) -> None:
    for consumer, index in iterate_operands(operator):
        consumer.input[index] = new_names.get(consumer.input[index], consumer.input[index])
