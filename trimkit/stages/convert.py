"""The convert stage: exports a float model, and verifies the file against the model."""

from pathlib import Path

import numpy as np

from trimkit.adapters import get_frameworks
from trimkit.adapters.dynamic_axes import fix_dynamic_axes
from trimkit.adapters.protocols.provider import FloatModel
from trimkit.core import progress
from trimkit.core.errors import StageError
from trimkit.core.signature import InputArrays, Signature
from trimkit.core.targets import MICRO_TARGETS
from trimkit.data.dataset import Dataset
from trimkit.formats.comparison import Tolerance, resize_inputs, verify_equivalence
from trimkit.formats.model_file import ModelFile
from trimkit.formats.model_info import summarize_layers
from trimkit.formats.registry import RUNTIME_FORMATS, get_graph_format, get_inspector
from trimkit.formats.session import match_input_order
from trimkit.formats.tflite.flatbuffer import has_loops
from trimkit.formats.tflite.micro.lowering import lower_for_micro
from trimkit.options.jobs import ConvertJobOptions
from trimkit.stages.job import Job
from trimkit.stages.model_files import SIGNATURE_FILE, find_model_path, open_file
from trimkit.stages.samples import read_training_batch

CONVERSION_TOLERANCE = Tolerance(absolute=1e-5, relative=1e-5, min_sqnr_db=50)


def write_float_file(job: Job, model: FloatModel, format_name: str, directory: Path) -> None:
    assert job.framework
    path = directory / f"model{get_frameworks()[job.framework].formats[format_name]}"
    signature = _record_fixed_axes(model.signature, model.export(format_name, path))
    if format_name in RUNTIME_FORMATS:
        get_graph_format(format_name).normalize_graph(path, signature)
        if model.signature.requires_unit_batch:
            signature = _lower_for_micro(path, signature)
        signature = _record_selections(signature, ModelFile(path, signature))
    (directory / SIGNATURE_FILE).write_text(signature.model_dump_json(), encoding="utf-8")


def _lower_for_micro(path: Path, signature: Signature) -> Signature:
    """Rewrite the file in place, and return `signature` with the dtypes that its inputs then have."""
    path.write_bytes(lower_for_micro(path.read_bytes()))
    file_specs, inputs = ModelFile(path, signature).session.inputs, list(signature.inputs)
    for spec, index in zip(
        file_specs, match_input_order(signature, [x.name for x in file_specs]), strict=True
    ):
        if spec.dtype != inputs[index].dtype:
            progress.add_note(f"the input '{spec.name}' holds indices, and is {spec.dtype} for TFLite Micro")
            inputs[index] = inputs[index].model_copy(update={"dtype": spec.dtype})
    return signature.model_copy(update={"inputs": tuple(inputs)})


def _record_fixed_axes(model_signature: Signature, signature: Signature) -> Signature:
    """Return a file's `signature` with the model's dynamic axes that it lacks as `fixed_axes`."""
    inputs = []
    for model_spec, spec in zip(model_signature.inputs, signature.inputs, strict=True):
        axes = {
            index: name for index, name in model_spec.dynamic_axes.items() if index not in spec.dynamic_axes
        }
        inputs.append(spec.model_copy(update={"fixed_axes": spec.fixed_axes | axes}))
    return signature.model_copy(update={"inputs": tuple(inputs)})


def _record_selections(signature: Signature, file: ModelFile) -> Signature:
    conventions = get_inspector(file.format).infer_conventions(file.path).outputs
    outputs = tuple(
        spec.model_copy(update={"is_selection": conventions[file_spec.name].is_selection(spec)})
        for spec, file_spec in zip(signature.outputs, file.file_outputs, strict=True)
    )
    return signature.model_copy(update={"outputs": outputs})


def _write_file_for_target(job: Job[ConvertJobOptions], model: FloatModel) -> None:
    """Fix the dynamic axes of `model` where the target requires it, so that recurrent layers are unrolled."""
    options, directory = job.options, job.output_directory
    if options.target in MICRO_TARGETS:
        model.signature = model.signature.model_copy(update={"requires_unit_batch": True})
        if model.signature.dynamic_sizes:
            model.signature = fix_dynamic_axes(model.signature, "TFLite Micro", "it cannot resize a tensor")
    write_float_file(job, model, options.format, directory)
    is_loop_forbidden = options.for_full_integer and model.signature.dynamic_sizes
    if is_loop_forbidden and has_loops(find_model_path(directory).read_bytes()):
        model.signature = fix_dynamic_axes(model.signature, "TFLite", "`full_integer` excludes a loop")
        write_float_file(job, model, options.format, directory)


def run(job: Job[ConvertJobOptions]) -> None:
    model, format_name = job.load_model(), job.options.format
    data = Dataset.open(job.inputs["data"]) if "data" in job.inputs else None
    _write_file_for_target(job, model)
    signature = model.signature
    file = open_file(job, job.output_directory)
    samples = read_training_batch(data, 5) if data else None
    if samples is None:  # An input may be an integer in the file and a float in the model.
        pairs = zip(signature.inputs, file.signature.create_example_inputs(5), strict=True)
        inputs = [array.astype(spec.dtype) for spec, array in pairs]
    else:
        inputs = signature.bind_inputs(samples)
    fixed_sizes = {
        name: x.shape[index] for x in file.signature.inputs for index, name in x.fixed_axes.items()
    }
    if fixed_sizes:
        sizes = ", ".join(f"'{name}' at {size}" for name, size in fixed_sizes.items())
        progress.add_note(f"the {format_name} file cannot keep every dynamic axis free, and fixes {sizes}")
        inputs = resize_inputs(signature, inputs, fixed_sizes)
    _require_finite_outputs(model, inputs)
    verify_equivalence(model, file, inputs, CONVERSION_TOLERANCE, "the converted file differs from the model")
    if (job.inputs["model"] / "masks.npz").exists():
        _verify_sparsity(job, model, summarize_layers(file.inspect_model())["sparsity"])


def _require_finite_outputs(model: FloatModel, inputs: InputArrays) -> None:
    """An output after the first may hold negative infinity, as masked attention scores do."""
    specs = model.signature.outputs
    batch = inputs if model.signature.is_batched else [array[:1] for array in inputs]
    for index, (spec, array) in enumerate(zip(specs, model.predict_outputs(batch), strict=True)):
        if array.dtype.kind == "f" and not (array < np.inf if index else np.isfinite(array)).all():
            raise StageError(f"the model's outputs contain NaN or infinity, in '{spec.name}'")


def _verify_sparsity(job: Job, model: FloatModel, actual: float) -> None:
    kernels = job.adapter.kernels.get_kernels(model)
    weights = [kernel.weight for kernel in kernels.values()]
    expected = 1 - sum(map(np.count_nonzero, weights)) / sum(weight.size for weight in weights)
    # The file counts an unrolled recurrent layer once per step, which shifts the mean slightly.
    if actual < expected - 0.05:
        raise StageError(f"the model's sparsity is {expected:.0%}, but the converted file's is {actual:.0%}")
