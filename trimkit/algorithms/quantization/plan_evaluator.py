"""Scores plans on the real runtime."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from trimkit.algorithms.metrics.divergence import OutputDivergence
from trimkit.algorithms.quantization.graph import CompiledModel, ModelGraph
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.algorithms.quantization.planner import QuantizationPlanner
from trimkit.core.errors import RuntimeRejectionError, summarize_error
from trimkit.core.parallel import parallel_map
from trimkit.core.signature import InputArrays

BatchOutputs = list[list[np.ndarray]]
"""All of a model's outputs, for each batch."""


def compile_plan(graph: ModelGraph, plan: QuantizationPlan, integer_io: bool = False) -> CompiledModel:
    """With `integer_io`, inputs and outputs are rounded even where the adjacent node is float or int16."""
    predict = graph.compile(plan)
    if not integer_io:
        return predict

    def fake_quantize(names: Sequence[str], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [
            plan.qparams[name].fake_quantize(array).astype(array.dtype) if name in plan.qparams else array
            for name, array in zip(names, arrays, strict=True)
        ]

    return lambda batch: fake_quantize(graph.outputs, predict(fake_quantize(graph.inputs, batch)))


def run_plan(
    graph: ModelGraph, plan: QuantizationPlan, batches: Iterable[InputArrays], integer_io: bool = False
) -> BatchOutputs:
    try:
        predict = compile_plan(graph, plan, integer_io)
        return [predict(batch) for batch in batches]
    except MemoryError, OSError:
        raise
    except Exception as error:  # The runtimes' exceptions share no other base class.
        raise RuntimeRejectionError(f"the runtime rejects it: {summarize_error(error)}") from error


class PlanEvaluator:
    """Holds out the first quarter of the calibration samples from weight fitting, to score plans on."""

    def __init__(self, planner: QuantizationPlanner) -> None:
        self._executor = executor = planner.executor
        held_out_count = len(planner.sample_indices) // 4
        self.fit_indices = planner.sample_indices[held_out_count:]
        self._chunks = executor.split_chunks(planner.sample_indices[: held_out_count or None])
        self._reference = list(
            parallel_map(lambda chunk: executor.compute_outputs(executor.read_inputs(chunk)), self._chunks)
        )
        self.divergence = OutputDivergence(self._reference, planner.settings.outputs)

    def compute_divergence(self, plan: QuantizationPlan, max_chunk_count: int | None = None) -> float:
        """Return the mean divergence from the float model; infinity if the runtime rejects `plan`."""
        chunks = self._chunks[:max_chunk_count]
        batches = (list(self._executor.read_inputs(chunk).values()) for chunk in chunks)
        try:
            outputs = run_plan(self._executor.graph, plan, batches)
        except RuntimeRejectionError:
            return math.inf
        divergences = list(map(self.divergence.compute, self._reference[: len(chunks)], outputs, strict=True))
        return float(np.average(divergences, weights=[len(chunk) for chunk in chunks]))
