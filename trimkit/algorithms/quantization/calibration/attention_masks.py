"""Finds attention masks, whose large constants must not set a quantization range."""

from collections.abc import Collection, Mapping

from trimkit.algorithms.quantization.assignment import find_source_tensor
from trimkit.algorithms.quantization.calibration import statistics
from trimkit.algorithms.quantization.calibration.statistics import ValueRange
from trimkit.algorithms.quantization.graph import OperatorRole
from trimkit.algorithms.quantization.graph_executor import GraphExecutor

MIN_MASK_MAGNITUDE = 900
"""Masks add constants from -1e3 to -inf. Real softmax inputs are far smaller."""
SOFTMAX_MARGIN = 12
"""A score this far below all others has negligible weight in a softmax."""
_MASKED_OPS = ("softmax", "log_softmax", "logsoftmax", "reduce_max", "reducemax", "reduce_min", "pool")


def find_masked_tensors(executor: GraphExecutor, ranges: Mapping[str, ValueRange]) -> set[str]:
    """Return the tensors that carry a mask constant into a softmax or a maximum."""
    masked, producers = set[str](), executor.producers
    for node in reversed(executor.graph.nodes):
        consumes_mask = node.op in _MASKED_OPS or masked.intersection(node.outputs)
        if node.role == OperatorRole.LAYER or not consumes_mask:
            continue
        for name in ranges.keys() & node.inputs:
            if max(-ranges[name][0], ranges[name][1]) >= MIN_MASK_MAGNITUDE:
                masked.add(name)
            elif "softmax" in node.op and (adder := producers.get(find_source_tensor(executor, name))):
                # Calibration samples without padding leave the additive mask all zero.
                zeros = {operand for operand in adder.inputs if ranges.get(operand) == (0, 0)}
                if zeros and adder.op in ("add", "sub"):
                    masked |= {name, *adder.outputs, *zeros}
    return masked


def clip_mask_ranges(
    executor: GraphExecutor, masked: Collection[str], ranges: Mapping[str, ValueRange]
) -> dict[str, ValueRange]:
    """Return ranges in which mask constants saturate just beyond the real values, for full-integer files."""
    if not masked:
        return {}
    unmasked = statistics.compute_ranges(executor, max_magnitude=MIN_MASK_MAGNITUDE)
    widest_span = max(unmasked[name][1] - unmasked[name][0] for name in masked)
    clipped = {}
    for name in masked:
        low, high = unmasked[name]
        # An additive mask must push the largest score below the smallest.
        margin = SOFTMAX_MARGIN + (widest_span if low == high else 0)
        is_positive = ranges[name][1] >= MIN_MASK_MAGNITUDE
        clipped[name] = (low, high + margin) if is_positive else (low - margin, high)
    return clipped
