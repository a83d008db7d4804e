"""The export stage: applies any quantization plan to a float file, then verifies and measures the result."""

import shutil
from functools import cache
from pathlib import Path
from typing import Any

from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.core.errors import StageError
from trimkit.core.manifest import (
    COMPILED_FILE_NAME,
    EXPORT_INFO_FILE_NAME,
    HUB_FILES_DIRECTORY,
    MICRO_FILE_NAME,
    build_manifest,
    read_micro_requirements,
)
from trimkit.core.signature import Signature
from trimkit.core.targets import MICRO_TARGETS
from trimkit.data.preprocessing.steps import fix_image_size, infer_output_shape
from trimkit.formats.comparison import Tolerance, verify_equivalence
from trimkit.formats.model_file import ModelFile, describe_file
from trimkit.formats.protocols import LoadedFile
from trimkit.formats.registry import RUNTIME_FORMATS, get_graph_format
from trimkit.formats.simulation_check import SimulatedOutputs
from trimkit.formats.tflite.finalization import finalize_flatbuffer
from trimkit.formats.tflite.flatbuffer import has_quantized_tensors
from trimkit.formats.tflite.micro.c_array import write_c_array
from trimkit.formats.tflite.micro.interpreter import MicroSession
from trimkit.options.jobs import CArrayJobOptions, ExportJobOptions
from trimkit.stages.convert import CONVERSION_TOLERANCE
from trimkit.stages.job import Job
from trimkit.stages.micro import measure_requirements
from trimkit.stages.model_files import SIGNATURE_FILE, find_model_path, open_file, open_graph

SPARSE_ENCODING_TOLERANCE = Tolerance(absolute=1e-5, relative=1e-4)
INTEGER_KERNEL_TOLERANCE = Tolerance(peak_relative=0.05, min_sqnr_db=20)
"""Between two runtimes, whose different rounding accumulates over the layers."""


def encode_sparse_weights(content: bytes, format_name: str) -> bytes:
    if format_name not in RUNTIME_FORMATS:
        return content
    return get_graph_format(format_name).encode_sparse_weights(content)


def run(job: Job[ExportJobOptions]) -> None:
    float_directory, format_name = job.inputs["float"], job.options.format
    float_path = find_model_path(float_directory)
    plan = QuantizationPlan.load(job.inputs["plan"]) if "plan" in job.inputs else None
    if plan:
        dense_content = open_graph(job, float_directory).serialize(plan, job.options.integer_io)
    else:
        dense_content = float_path.read_bytes()
    is_for_micro = job.options.target in MICRO_TARGETS  # TFLite Micro has no sparse tensors.
    content = dense_content if is_for_micro else encode_sparse_weights(dense_content, format_name)
    if format_name == "tflite":
        content = finalize_flatbuffer(content)
    (job.output_directory / float_path.name).write_bytes(content)
    shutil.copy(float_directory / SIGNATURE_FILE, job.output_directory)
    for code_directory in filter(Path.is_dir, float_directory.glob("model.*")):
        shutil.copytree(code_directory, job.output_directory / code_directory.name)

    file = open_file(job, job.output_directory)
    if plan:
        _verify_against_simulation(job, file, plan)
    elif content != dense_content:
        inputs, message = file.signature.create_example_inputs(3), "encoding the weights changed the file"
        verify_equivalence(open_file(job, float_directory), file, inputs, SPARSE_ENCODING_TOLERANCE, message)
    file_info = describe_file(file, content)
    # onnxruntime emulates 16-bit activations in float, so its kernels say nothing about such a file.
    is_emulated = format_name == "onnx" and plan is not None and plan.has_16_bit_activations
    if job.options.full_integer and format_name in RUNTIME_FORMATS and not is_emulated:
        _verify_full_integer(file_info, format_name)
    if is_for_micro:
        _verify_on_micro(job, file.signature, plan)
    file_info["preprocessing"] = _describe_pretrained_preprocessing(file.signature)
    job.write_json(EXPORT_INFO_FILE_NAME, file_info)


def _verify_on_micro(job: Job[ExportJobOptions], signature: Signature, plan: QuantizationPlan | None) -> None:
    """Store the file's requirements, and compare its outputs on TFLite Micro in exactly that arena."""
    path = find_model_path(job.output_directory)
    requirements = measure_requirements(path, job.options.target)
    job.write_json(MICRO_FILE_NAME, requirements.model_dump())
    if not requirements.is_arena_measured:
        return
    file = ModelFile(path, signature)
    file.session = MicroSession(content := path.read_bytes(), requirements)
    try:
        if plan:
            _verify_against_simulation(job, file, plan)
        else:
            inputs, message = signature.create_example_inputs(3), "the file differs from LiteRT"
            tolerance = INTEGER_KERNEL_TOLERANCE if has_quantized_tensors(content) else CONVERSION_TOLERANCE
            verify_equivalence(ModelFile(path, signature), file, inputs, tolerance, message)
    except StageError as error:
        raise StageError(f"on TFLite Micro, {error}") from error


def _describe_pretrained_preprocessing(signature: Signature) -> dict[str, Any] | None:
    """Return a pretrained model's preprocessing, for the manifest of a run without data."""
    spec = signature.inputs[0]
    if not signature.steps or infer_output_shape(signature.steps, spec.shape) != spec.shape:
        return None
    steps = fix_image_size(signature.steps) if spec.fixed_axes else signature.steps
    return {"inputs": {spec.name: {"shape": spec.shape, "dtype": "uint8", "steps": steps}}}


def _verify_against_simulation(job: Job, file: LoadedFile, plan: QuantizationPlan) -> None:
    specs = file.signature.outputs
    # The simulation does not include dynamic quantization.
    relative_margins = [0.1 if plan.dynamic_nodes or spec.kind == "probabilities" else 0.03 for spec in specs]
    output_scales = [0.0] * len(specs)
    if isinstance(file, ModelFile):
        output_scales = [spec.quantization[0] if spec.quantization else 0 for spec in file.file_outputs]
    open_float_file = cache(lambda: open_file(job, job.inputs["float"]))
    for path in sorted(job.inputs["plan"].glob("check*.npz")):
        SimulatedOutputs.load(path).verify(
            file.signature,
            file.predict_outputs,
            lambda batch: open_float_file().predict_outputs(batch),
            relative_margins,
            output_scales,
        )


def _verify_full_integer(file_info: dict[str, Any], format_name: str) -> None:
    float_names = [layer["name"] for layer in file_info["layers"] if not layer["integer"]]
    # onnxruntime always has float kernels. A TFLite target may have none.
    float_names += file_info["float_operators"] if format_name == "tflite" else []
    if float_names:
        raise StageError(
            f"`full_integer` cannot be met: {format_name} has no integer kernel for "
            f"{', '.join(float_names[:8])}. Without `full_integer`, they run in float."
        )


def export_hub_files(job: Job) -> None:
    output = build_manifest(job.inputs["export"], job.inputs.get("data")).output
    job.adapter.huggingface.write_hub_files(
        job.inputs["model"], output.task, output.label_names, job.output_directory / HUB_FILES_DIRECTORY
    )


def export_c_array(job: Job[CArrayJobOptions]) -> None:
    export_directory, vela_directory = job.inputs["export"], job.inputs.get("vela")
    micro = read_micro_requirements(vela_directory or export_directory)
    write_c_array(
        find_model_path(export_directory),
        build_manifest(export_directory, job.inputs.get("data"), micro=micro),
        job.output_directory,
        job.options.model_name,
        vela_directory and vela_directory / COMPILED_FILE_NAME,
    )
