"""The quantize stage: creates the quantization plan for one float file."""

from dataclasses import replace

import numpy as np

from trimkit.algorithms.layer_patterns import get_layer_name, match_excluded_nodes
from trimkit.algorithms.quantization.graph import ModelGraph
from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.algorithms.quantization.learned_parameters import LearnedParameters
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.algorithms.quantization.planner import QuantizationPlanner, QuantizationSettings
from trimkit.algorithms.quantization.simulation import simulate_plan
from trimkit.algorithms.quantization.synthetic_samples import SyntheticSamples
from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.results import FloatWeights
from trimkit.core.signature import Signature
from trimkit.data.dataset import Dataset
from trimkit.formats.comparison import find_other_sizes, resize_inputs
from trimkit.formats.simulation_check import SimulatedOutputs
from trimkit.options.jobs import QuantizeJobOptions, TargetJobOptions, TrainJobOptions
from trimkit.options.quantize import QuantizeOptions
from trimkit.stages.job import Job
from trimkit.stages.model_files import open_file, open_graph, read_signature
from trimkit.stages.quantize.accuracy_check import AccuracyCheck
from trimkit.stages.quantize.calibration_data import select_calibration_samples
from trimkit.stages.quantize.fallback import PlanSearch
from trimkit.stages.samples import LazySamples, wrap_arrays
from trimkit.stages.scoring.validation import ValidationScorer

CHECK_SAMPLE_COUNT = 4
NOISE_VALUE_COUNT = 2**20
MAX_LISTED_NAMES = 6
SUMMARY_FILE_NAMES = ("sensitivity.json", "precision.json", "float_weights.json")
"""The outputs that results.json includes."""


def run(job: Job[QuantizeJobOptions], scorer: ValidationScorer | None = None) -> None:
    """`scorer` measures the drop for `max_drop`; by default, against the input `baseline`."""
    options = job.options.stage
    signature, graph = read_signature(job.inputs["float"]), open_graph(job, job.inputs["float"])
    samples = load_calibration_samples(job, options, signature, graph)
    planner = create_planner(job, graph, samples, signature, options)
    learned = None
    if "learned" in job.inputs:
        learned = LearnedParameters.load(job.inputs["learned"])
        learned = replace(learned, probe=signature.to_model_layout(learned.probe))
    check = AccuracyCheck(job, planner, signature, options, samples, scorer)
    result = PlanSearch(planner, check, options, learned).find_plan()
    result.plan.save(job.output_directory)
    job.write_json("sensitivity.json", result.sensitivity)
    job.write_json("precision.json", _describe_precision(result.plan, options))
    job.write_json("float_weights.json", float_weights := planner.list_float_weights(result.plan))
    _save_simulations(job, planner.executor, result.plan, signature, samples)
    _report_float_layers(graph, result.plan, float_weights)


def _save_simulations(
    job: Job, executor: GraphExecutor, plan: QuantizationPlan, signature: Signature, samples: LazySamples
) -> None:
    """Save the outputs that the export stage verifies the file against, at two sizes of each dynamic axis."""
    indices = max(samples.group_by_size(np.arange(len(samples))), key=len)[:CHECK_SAMPLE_COUNT]
    inputs, other_sizes = samples.take(indices), []
    if signature.dynamic_sizes:
        other_sizes = find_other_sizes(signature, open_file(job, job.inputs["float"]).predict_outputs, inputs)
    for index, sizes in enumerate([{}, *other_sizes]):
        resized = resize_inputs(signature, inputs, sizes)
        batches = [[x[chunk] for x in resized] for chunk in executor.split_group(np.arange(len(indices)))]
        graph_batches = list(map(signature.to_model_layout, batches))
        simulated, exact = (simulate_plan(executor, x, graph_batches) for x in (plan, QuantizationPlan()))
        SimulatedOutputs(batches, simulated, exact).save(job.output_directory / f"check{index}.npz")


def load_calibration_samples(
    job: Job[TrainJobOptions], options: QuantizeOptions, signature: Signature, graph: ModelGraph
) -> LazySamples:
    if "samples" in job.inputs:
        return wrap_arrays(SyntheticSamples.load(job.inputs["samples"]).inputs)
    if "data" not in job.inputs:
        sample_size = sum(array.size for array in signature.create_example_inputs(1))
        sample_count = int(np.clip(NOISE_VALUE_COUNT // sample_size, 8, 256))
        return wrap_arrays(signature.create_example_inputs(sample_count))
    data = Dataset.open(job.inputs["data"])
    return select_calibration_samples(data, signature, options.calibration_samples, job.options.seed, graph)


def create_planner(
    job: Job, graph: ModelGraph, samples: LazySamples, signature: Signature, options: QuantizeOptions
) -> QuantizationPlanner:
    if not graph.layers and not any(node.weight_count for node in graph.nodes):
        reasons = "".join(f" {entry['layer']}: {entry['reason']}." for entry in graph.unsupported_weights[:3])
        raise InputError(f"the model has no weights that can be quantized.{reasons}")
    settings = QuantizationSettings(
        signature.outputs,
        options.full_integer,
        options.weight_bits,
        options.activation_bits,
        match_excluded_nodes(graph, options.exclude),
        has_data="data" in job.inputs,
        target=job.options.target if isinstance(job.options, TargetJobOptions) else "cpu",
    )
    return QuantizationPlanner(
        GraphExecutor(graph, samples.to_model_layout(signature), signature.is_batched), settings
    )


def create_fast_plan(planner: QuantizationPlanner, options: QuantizeOptions) -> QuantizationPlan:
    """Return the plan of `effort: fast`."""
    if options.mode == "float16":
        return planner.plan_float16()
    if options.mode in ("static", "qat"):
        return planner.plan_min_max()
    return planner.plan_weight_only(is_dynamic=options.mode == "dynamic")


def _describe_precision(plan: QuantizationPlan, options: QuantizeOptions) -> str:
    """Return the `precision` of results.json, which differs from that of `options` after a fallback."""
    weight_bits = [weights.bits for weights in plan.weights.values() if weights.scales is not None]
    if plan.integer_nodes and weight_bits:
        is_low_bit = min(*weight_bits, *(qparams.bits for qparams in plan.qparams.values())) < 8
        return options.precision if is_low_bit else "w8a16" if plan.has_16_bit_activations else "int8"
    if weight_bits or "int8" in plan.constant_dtypes.values():
        return "dynamic" if plan.dynamic_nodes else "weights"
    return "float16" if plan.list_compressed_nodes() else "float32"


def _report_float_layers(
    graph: ModelGraph, plan: QuantizationPlan, float_weights: list[FloatWeights]
) -> None:
    float_layers = [get_layer_name(name) for name in graph.layers if name not in plan.integer_nodes]
    if float_layers and plan.integer_nodes:
        progress.add_note(
            f"{len(float_layers)} of {len(graph.layers)} layers compute in float: {_join_names(float_layers)}"
        )
    if plan.has_16_bit_activations and not graph.has_int16_kernels:
        progress.add_note("onnxruntime emulates 16-bit activations in float on a CPU; the file is for an NPU")
    for reason in dict.fromkeys(entry["reason"] for entry in float_weights):
        names = [get_layer_name(entry["layer"]) for entry in float_weights if entry["reason"] == reason]
        progress.add_note(f"the weights of {_join_names(names)} stay in float: {reason}")


def _join_names(names: list[str]) -> str:
    return ", ".join([*names[:MAX_LISTED_NAMES], "..."] if len(names) > MAX_LISTED_NAMES else names)
