"""The data stage: prepares the data directory of a recipe."""

import json
from pathlib import Path

from trimkit.core.manifest import read_manifest
from trimkit.core.tokenizer_spec import TOKENIZER_FILE_NAME
from trimkit.data.text.tokenizer import TextTokenizer
from trimkit.options.jobs import (
    DataJobOptions,
    HubPreprocessingJobOptions,
    PretrainedStepsJobOptions,
    TokenizerJobOptions,
)
from trimkit.stages.job import Job


def write_pretrained_steps(job: Job[PretrainedStepsJobOptions]) -> None:
    from trimkit.data.preprocessing.steps import fix_image_size

    steps = job.adapter.framework_provider.get_preprocessing_steps(job.options.pretrained)
    job.write_json("steps.json", fix_image_size(steps) if job.options.is_size_fixed else steps)


def copy_tokenizer(job: Job[TokenizerJobOptions]) -> None:
    """Store the tokenizer that a model file's manifest names, as a hub lookup does."""
    tokenizer = TextTokenizer.from_manifest(read_manifest(Path(job.options.model_path)))
    assert tokenizer
    (job.output_directory / TOKENIZER_FILE_NAME).write_bytes(tokenizer.read_content())
    tokenizer.spec.write(job.output_directory)


def write_hub_preprocessing(job: Job[HubPreprocessingJobOptions]) -> None:
    options = job.options
    job.adapter.huggingface.write_preprocessing(
        options.pretrained, options.class_count, options.has_images, job.output_directory
    )


def run(job: Job[DataJobOptions]) -> None:
    from trimkit.data.prepare import prepare_dataset

    options, steps = job.options, job.options.default_steps
    if "steps" in job.inputs:
        steps = json.loads((job.inputs["steps"] / "steps.json").read_bytes())
    tokenizer = TextTokenizer.from_directory(job.inputs["tokenizer"]) if "tokenizer" in job.inputs else None
    if tokenizer and options.replaces_head:
        tokenizer.spec.label_names = tokenizer.spec.task = None
    manifest = read_manifest(Path(options.manifest_model_path)) if options.manifest_model_path else None
    output_names = []
    if options.output_model_path:
        from trimkit.formats.model_file import read_output_names

        output_names = read_output_names(Path(options.output_model_path))
    prepare_dataset(
        options.data,
        job.output_directory,
        steps,
        task=options.task,
        manifest=manifest,
        tokenizer=tokenizer,
        output_names=output_names,
        is_externally_trained=options.is_externally_trained,
    )
