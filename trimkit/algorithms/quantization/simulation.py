"""Simulates a plan in float. Export verifies the written file against the result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from trimkit.algorithms.quantization.activation_plan import ActivationPlan
from trimkit.algorithms.quantization.assignment import PrecisionAssignment
from trimkit.algorithms.quantization.graph import SubgraphRunner, Tensors
from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.core.signature import InputArrays


def _run_and_scale(runner: SubgraphRunner, scales: np.ndarray, inputs: Mapping[str, np.ndarray]) -> Tensors:
    return {name: values * scales for name, values in runner(inputs).items()}


def simulate_plan(
    executor: GraphExecutor, plan: QuantizationPlan, batches: Sequence[InputArrays]
) -> list[list[np.ndarray]]:
    """Return all outputs for each of `batches`, which have the graph's layout and batch size."""
    graph = executor.graph
    assignment = PrecisionAssignment(plan.integer_nodes, plan.float_outputs, set(plan.qparams))
    activation_plan = ActivationPlan(assignment, plan.qparams)
    chunks = [dict(zip(graph.inputs, batch, strict=True)) for batch in batches]
    for index, node in enumerate(graph.nodes):
        runner = executor.get_runner(index, index + 1)
        if weights := plan.weights.get(node.name):
            layer = replace(graph.layers[node.name], weight=weights.dequantize(), bias=weights.bias)
            runner = graph.compile_subgraph([node], node.outputs, {node.name: layer})
        elif node.name in plan.constant_dtypes:
            weight_plan = QuantizationPlan(weights=plan.weights, constant_dtypes=plan.constant_dtypes)
            runner = graph.compile_subgraph([node], node.outputs, {}, weight_plan)
        if node.name in plan.output_scales:
            runner = partial(_run_and_scale, runner, plan.output_scales[node.name])
        for chunk_index, tensors in enumerate(chunks):
            inputs = activation_plan.quantize_inputs(node, tensors, executor.producers)
            if node.name in plan.input_scales:
                inputs = {name: values * plan.input_scales[node.name] for name, values in inputs.items()}
            outputs = activation_plan.simulate_node(node, runner, inputs)
            chunks[chunk_index] = executor.select_live(tensors | outputs, index + 1)
    return [[tensors[name] for name in graph.outputs] for tensors in chunks]
