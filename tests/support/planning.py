"""Plans and writes quantized files through the planner, without a pipeline."""

import numpy as np
from support.random_graphs import compute_centered_sqnr_db

from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.algorithms.quantization.mixed_precision.search import PrecisionConfig
from trimkit.algorithms.quantization.plan_evaluator import PlanEvaluator
from trimkit.algorithms.quantization.planner import QuantizationPlanner, QuantizationSettings
from trimkit.algorithms.quantization.ptq import PostTrainingQuantizer
from trimkit.formats.model_file import ModelFile
from trimkit.formats.registry import detect_format, get_graph_format
from trimkit.stages.samples import wrap_arrays


def create_planner(path, samples, **settings):
    """`samples` have the file's own layout."""
    signature, graph_format = ModelFile(path).signature, get_graph_format(detect_format(path))
    graph_format.normalize_graph(path, signature)
    executor = GraphExecutor(graph_format.open_graph(path, signature), wrap_arrays([samples]))
    return QuantizationPlanner(executor, QuantizationSettings(signature.outputs, **settings))


def fit_best_plan(planner):
    """Return the all-integer plan of `effort: best`."""
    return PostTrainingQuantizer(planner, PlanEvaluator(planner)).fit_plan(PrecisionConfig()).plan


def measure_sqnr_db(planner, plan, samples):
    """Return the lowest SQNR of the outputs of `plan` on its runtime."""
    graph, batches = (
        planner.graph,
        np.split(samples, len(samples) // (planner.graph.batch_size or len(samples))),
    )
    expected = [planner.executor.compute_outputs({graph.inputs[0]: batch}) for batch in batches]
    predict = graph.compile(plan)
    actual = [predict([batch]) for batch in batches]
    outputs = (map(np.concatenate, zip(*side, strict=True)) for side in (expected, actual))
    return min(map(compute_centered_sqnr_db, *outputs, strict=True))
