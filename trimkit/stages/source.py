"""Builds or loads the model that a recipe starts from."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from trimkit.adapters.protocols.provider import ExampleData
from trimkit.core import progress
from trimkit.core.data_index import DataIndex
from trimkit.core.errors import ShapeError
from trimkit.core.manifest import read_manifest
from trimkit.core.results import has_embedding_task
from trimkit.core.signature import split_pairs
from trimkit.data.dataset import Dataset
from trimkit.data.preprocessing.steps import infer_output_shape
from trimkit.formats.model_file import ModelFile
from trimkit.options.jobs import SourceJobOptions
from trimkit.stages.job import Job
from trimkit.stages.samples import read_training_batch
from trimkit.tasks import TaskEvidence, require_all_classes, resolve_tasks


def get_example_data(data: Dataset | None) -> ExampleData:
    if not data:
        return ExampleData(None, None)
    is_transposed = any(spec.layout == "channels_first" for spec in data.preprocessing.inputs.values())
    return ExampleData(read_training_batch(data, 4), _get_output_width(data), is_transposed)


def _get_output_width(data: Dataset) -> int | None:
    if len(data.target_specs) != 1:
        return None
    (target,) = data.target_specs.values()
    return len(target.names or ()) if target.kind == "classes" else math.prod(target.shape)


@contextmanager
def _explain_shape_errors(data: Dataset | None) -> Iterator[None]:
    """Add varying sizes to a `ShapeError`, or a table's features, which may include a label or ID column."""
    try:
        yield
    except ShapeError as error:
        if data and (mismatch := data.describe_size_mismatch()):
            raise ShapeError(error.cause, f"Also, {mismatch}") from error
        if not (data and (schema := data.preprocessing.table)):
            raise
        names = ", ".join(schema.feature_names[:40])
        raise ShapeError(
            error.cause,
            f"The table's features are {names}; categorical ones are one-hot encoded. "
            "Name the label with `--label` or `data.label`, and exclude other columns with `data.drop`.",
        ) from error


def _match_input_layouts(file: ModelFile, source_path: Path, index: DataIndex) -> None:
    if any(len(spec.shape) == 2 for spec in file.signature.inputs):
        inputs = index.preprocessing.inputs
        shapes = {name: infer_output_shape(spec.steps, spec.shape) for name, spec in inputs.items()}
        file.match_input_layouts(
            shapes, index.declared_layout, read_manifest(source_path, verify_checksum=False)
        )


def run(job: Job[SourceJobOptions]) -> None:
    """The input `targets` is data that may determine the task, but whose samples must not be used."""
    data = Dataset.open(job.inputs["data"]) if "data" in job.inputs else None
    options, example_data = job.options.model, get_example_data(data)
    may_have_pairs = has_embedding_task(job.options.task) or (data and data.preprocessing.text)
    if example_data.inputs and may_have_pairs and (pair := split_pairs(example_data.inputs)):
        example_data = replace(example_data, inputs=pair[0])
    with _explain_shape_errors(data):
        model = job.adapter.provider.create_model(options, example_data, job.options.seed)
        if isinstance(model, ModelFile) and (
            directory := job.inputs.get("data") or job.inputs.get("targets")
        ):
            _match_input_layouts(model, Path(str(options.file)), DataIndex.read(directory))
        example_inputs = model.signature.bind_inputs(example_data.inputs) if example_data.inputs else None
    labeled_data = DataIndex.read(job.inputs["targets"]) if "targets" in job.inputs else data
    evidence = TaskEvidence(
        target_specs=labeled_data.target_specs if labeled_data else {},
        class_names=labeled_data.class_names if labeled_data else None,
        example_inputs=example_inputs,
        is_untrained=bool(options.architecture) or not job.options.is_trained,
        is_known_classifier=bool(options.pretrained or options.architecture),
    )
    model.signature = resolve_tasks(model.signature, model.predict_outputs, job.options.task, evidence)
    if data:
        data.require_sizes(model.signature)
    if not job.options.is_trained:  # The labels stage checks a trained model.
        require_all_classes(model.signature, evidence.target_specs, evidence.class_names)
    if not data and options.factory and not options.weights:
        progress.add_note("With no `model.weights`, the weights are random unless the factory loads its own.")
    if options.pretrained and not options.is_huggingface:
        steps = tuple(job.adapter.framework_provider.get_preprocessing_steps(options.pretrained))
        model.signature = model.signature.model_copy(update={"steps": steps})
    model.save(job.output_directory)
