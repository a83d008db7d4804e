"""Finds layers that read raw input columns of very different scale, as after a folded normalization."""

import numpy as np

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.quantization.calibration.range_search import compute_qparams
from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole
from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.algorithms.quantization.parameters import QuantizationParameters

MAX_RELATIVE_NOISE = 10**-2.5
"""Of a layer's output variance, caused by one 8-bit scale for all of its input columns."""
MAX_SAMPLED_VALUES = 2**21
MAX_COLUMN_RATIO, MAX_TABLE_WIDTH = 8, 256
"""Without data, in a layer this narrow, raw features show as a weight column this far below the average, or
as a bias this far above the weights, which cancels the features' means."""


def find_unnormalized_layers(executor: GraphExecutor, has_data: bool) -> set[str]:
    nodes, layers = _list_input_layers(executor), executor.graph.layers
    if not has_data:
        return {node.name for node in nodes if _has_folded_normalization(layers[node.name])}
    inputs = _sample_tensors(executor, {node.inputs[0] for node in nodes})
    return {node.name for node in nodes if _is_noisy(layers[node.name], inputs[node.inputs[0]])}


def has_raw_input_columns(executor: GraphExecutor) -> bool:
    """Return whether a float input has a varying column that spans under 2 steps of its int8 scale."""
    names = {name for name in executor.graph.inputs if len(executor.shapes.get(name, ())) == 2}
    for batches in _sample_tensors(executor, names).values():
        values = np.concatenate([batch for batch in batches if batch.shape[1] == batches[0].shape[1]])
        scale = QuantizationParameters.from_range(values.min(), values.max()).scale
        spans = np.ptp(values, axis=0)
        if ((spans > 0) & (spans < 2 * scale)).any():
            return True
    return False


def _list_input_layers(executor: GraphExecutor) -> list[GraphNode]:
    """Return the layers whose input holds graph input columns that no layer has mixed yet."""
    raw_tensors, nodes = executor.shapes.keys() & executor.graph.inputs, []
    for node in executor.graph.nodes:
        is_raw = raw_tensors.intersection(node.inputs) or (
            node.op == "cast" and set(node.inputs) <= set(executor.graph.inputs)
        )
        moves_data = node.role == OperatorRole.DATA_MOVEMENT or "concat" in node.op
        if is_raw and node.role == OperatorRole.LAYER:
            nodes.append(node)
        elif is_raw and (len(node.inputs) == 1 or moves_data):
            raw_tensors.update(node.outputs)
    return nodes


def _sample_tensors(executor: GraphExecutor, names: set[str]) -> dict[str, list[np.ndarray]]:
    if not names:
        return {}
    sample_count = int(max(MAX_SAMPLED_VALUES // max(executor.sizes[name] for name in names), 8))
    batches: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for chunk in executor.split_chunks(np.arange(min(sample_count, len(executor.samples)))):
        remaining = set(names)
        for name, values in executor.trace_chunk(chunk):
            if name in remaining:
                batches[name].append(values)
                remaining.remove(name)
            if not remaining:
                break
    return batches


def _is_noisy(layer: LinearLayer, batches: list[np.ndarray]) -> bool:
    axis, count = layer.geometry.channel_axis, layer.input_channel_count
    columns = np.concatenate([np.moveaxis(batch, axis, -1).reshape(-1, count) for batch in batches])
    qparams = compute_qparams(columns.min(), columns.max(), 8, columns[:256])
    errors = (qparams.fake_quantize(columns) - columns).astype(np.float64)
    variances = columns.var(axis=0, dtype=np.float64)
    noise, signal = (
        (np.square(layer.matrix) * layer.broadcast_input_channels(power)).sum()
        for power in (np.square(errors).mean(axis=0) * (variances > 0), variances)
    )
    return noise > MAX_RELATIVE_NOISE * signal


def _has_folded_normalization(layer: LinearLayer) -> bool:
    column_count = layer.weight.shape[-1]
    powers = np.square(layer.weight.reshape(-1, column_count), dtype=np.float64).mean(axis=0)
    is_uneven = (powers > 0) & (powers * MAX_COLUMN_RATIO**2 < powers.mean())
    has_offset = np.linalg.norm(layer.bias) > MAX_COLUMN_RATIO * np.linalg.norm(layer.weight)
    is_raw = (len(layer.weight) > 3 and is_uneven.any()) or (has_offset and not layer.geometry.kernel)
    return column_count <= MAX_TABLE_WIDTH and bool(is_raw)
