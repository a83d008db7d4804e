"""Measures the output divergence that quantizing one tensor alone causes, with forward passes only."""

import numpy as np

from trimkit.algorithms.metrics.divergence import OutputDivergence
from trimkit.algorithms.quantization.activation_plan import ActivationPlan
from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.core.parallel import parallel_map

BUDGET_NANOSECONDS = 12e9


def choose_sample_count(trial_count: int, sample_nanoseconds: float) -> int:
    """Return how many samples fit in `BUDGET_NANOSECONDS`. A trial runs half the model on average."""
    return int(np.clip(2 * BUDGET_NANOSECONDS / (max(trial_count, 1) * sample_nanoseconds), 8, 256))


def measure_sensitivities(
    executor: GraphExecutor,
    indices: np.ndarray,
    plan: ActivationPlan,
    names: set[str],
    metric: OutputDivergence,
) -> dict[str, float]:
    """Return the mean divergence on the samples at `indices` for each tensor in `names`."""
    graph = executor.graph

    def measure_chunk(chunk: np.ndarray) -> dict[str, float]:
        tensors = executor.read_inputs(chunk)
        expected, totals = executor.compute_outputs(tensors), {}
        for index, produced in enumerate([graph.inputs, *(node.outputs for node in graph.nodes)]):
            if index:
                tensors = executor.run_node(executor.select_live(tensors, index - 1), index - 1)
            for name in names.intersection(produced):
                quantized = plan.qparams[name].fake_quantize(tensors[name], plan.channel_scales.get(name))
                actual = executor.compute_outputs(tensors | {name: quantized}, index)
                totals[name] = metric.compute(expected, actual) * len(chunk)
        return totals

    chunks = executor.split_chunks(indices)
    results, sample_count = list(parallel_map(measure_chunk, chunks)), sum(map(len, chunks))
    return {name: max(sum(totals[name] for totals in results), 0) / sample_count for name in sorted(names)}
