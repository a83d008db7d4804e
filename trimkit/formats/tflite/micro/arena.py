"""Static analysis of the tensor arena that TFLite Micro needs for a model."""

import math
from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from trimkit.formats.tflite.flatbuffer import (
    ALIGNMENT,
    LAYER_KINDS,
    TfliteFlatbuffer,
    get_dtype_name,
    get_shape,
)

# Upper bounds of the interpreter's own allocations, with 64-bit pointers.
_BASE_BYTES = 3072
_BYTES_PER_TENSOR = 112
"""Its evaluation record, and the memory planner's temporary records."""
_BYTES_PER_OPERATOR = 256
_BYTES_PER_CHANNEL = 16
"""The requantization multiplier and shift, and temporary copies of the zero points."""
_LOOKUP_TABLE_BYTES = 2112
_LOOKUP_TABLE_OPERATORS = ("SOFTMAX", "ELU", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM")
_ACCUMULATING_OPERATORS = ("TRANSPOSE_CONV", "MEAN", "SUM", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM")
"""Their scratch buffers hold up to four times the output's bytes."""


@dataclass(frozen=True)
class _Activation:
    index: int
    byte_count: int
    first_step: int
    last_step: int


def align_size(byte_count: float) -> int:
    return math.ceil(byte_count / ALIGNMENT) * ALIGNMENT


def compute_peak_activation_bytes(file: TfliteFlatbuffer) -> int:
    """Return the maximum total size of the live activations."""
    total_bytes = 0
    for subgraph_index, graph in enumerate(file.model.subgraphs):  # A caller is live while its body runs.
        live_bytes = np.zeros(len(graph.operators) + 2, np.int64)
        for activation in _list_activations(file, subgraph_index):
            live_bytes[activation.first_step : activation.last_step + 1] += activation.byte_count
        total_bytes += int(live_bytes.max())
    return total_bytes


def estimate_arena_bytes(file: TfliteFlatbuffer) -> int:
    """Return an upper bound of the arena for the reference kernels, without running the interpreter."""
    total_bytes, offline_offsets = _BASE_BYTES, _read_offline_offsets(file)
    for subgraph_index, graph in enumerate(file.model.subgraphs):
        activations = _list_activations(file, subgraph_index)
        offsets = {} if subgraph_index else offline_offsets
        # The order of equal sizes is not part of the planner's contract.
        total_bytes += max(_plan_activations(order, offsets) for order in (activations, activations[::-1]))
        total_bytes += _BYTES_PER_TENSOR * len(graph.tensors)
        total_bytes += sum(_estimate_persistent_bytes(file, graph, op) for op in graph.operators)
        accumulating = (op for op in graph.operators if file.get_operator_type(op) in _ACCUMULATING_OPERATORS)
        total_bytes += max((4 * _count_bytes(graph.tensors[op.outputs[0]]) for op in accumulating), default=0)
    return align_size(total_bytes)


def _estimate_persistent_bytes(
    file: TfliteFlatbuffer, graph: schema.SubGraphT, operator: schema.OperatorT
) -> int:
    operator_type, byte_count = file.get_operator_type(operator), _BYTES_PER_OPERATOR
    if operator_type == "BATCH_MATMUL":  # It keeps transposed copies of its operands.
        return 2 * byte_count + sum(_count_bytes(graph.tensors[index]) for index in operator.inputs)
    if operator_type in LAYER_KINDS:
        return byte_count + _BYTES_PER_CHANNEL * get_shape(graph.tensors[operator.outputs[0]])[-1]
    return byte_count + _LOOKUP_TABLE_BYTES * (operator_type in _LOOKUP_TABLE_OPERATORS)


def _count_bytes(tensor: schema.TensorT) -> int:
    dtype = get_dtype_name(tensor)
    item_bytes = np.dtype(dtype).itemsize if dtype in np.sctypeDict else 1
    return align_size(math.prod(get_shape(tensor)) * item_bytes)


def _list_activations(file: TfliteFlatbuffer, subgraph_index: int) -> list[_Activation]:
    """Return them in tensor order. Each is live from its first use to its last."""
    graph = file.model.subgraphs[subgraph_index]
    steps = [graph.inputs, *(op.inputs + op.outputs for op in graph.operators), graph.outputs]
    first_steps: dict[int, int] = {}
    last_steps: dict[int, int] = {}
    for step, indices in enumerate(steps):
        for index in () if indices is None else map(int, indices):
            first_steps.setdefault(index, step)
            last_steps[index] = step
    activations = []
    for index in sorted(first_steps.keys() - {-1}):  # -1 is an omitted optional input.
        tensor = graph.tensors[index]
        lifetime = (0, len(steps)) if tensor.isVariable else (first_steps[index], last_steps[index])
        if not file.is_constant(index, subgraph_index):
            activations.append(_Activation(index, _count_bytes(tensor), *lifetime))
    return activations


def _read_offline_offsets(file: TfliteFlatbuffer) -> dict[int, int]:
    """Return the arena offsets that a compiler such as Vela has assigned, by tensor index."""
    for entry in file.model.metadata or []:
        if entry.name == b"OfflineMemoryAllocation":
            # The offsets follow a version, a subgraph index and their count.
            offsets = np.frombuffer(file.model.buffers[entry.buffer].data, "<i4")[3:]
            return {index: offset for index, offset in enumerate(offsets.tolist()) if offset >= 0}
    return {}


def _plan_activations(activations: list[_Activation], offline_offsets: dict[int, int]) -> int:
    """Return the size of a greedy plan: in order of decreasing size, each takes the first gap that fits."""
    offsets = {item: offline_offsets[item.index] for item in activations if item.index in offline_offsets}
    for activation in sorted(activations, key=lambda item: -item.byte_count):
        if activation in offsets:
            continue
        occupied = sorted(
            (start, start + other.byte_count)
            for other, start in offsets.items()
            if other.first_step <= activation.last_step and activation.first_step <= other.last_step
        )
        offset = 0
        for start, end in occupied:
            if start - offset >= activation.byte_count:
                break
            offset = max(offset, end)
        offsets[activation] = offset
    return max((offset + item.byte_count for item, offset in offsets.items()), default=0)
