"""The two ways to make a pruned float file: distillation in the framework, and a refit of the file."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trimkit.algorithms.pruning.graph_cost import CostUnit
from trimkit.core import progress
from trimkit.core.targets import MICRO_TARGETS
from trimkit.data.dataset import Dataset
from trimkit.options.jobs import PruneJobOptions, SearchJobOptions
from trimkit.options.training import PruneOptions
from trimkit.stages import convert
from trimkit.stages.job import Job
from trimkit.stages.model_files import SIGNATURE_FILE, find_model_path, read_signature
from trimkit.stages.prune.channels import ChannelPruner
from trimkit.stages.prune.file_pruner import FilePruner
from trimkit.stages.prune.file_samples import select_pruning_samples
from trimkit.stages.search.candidates import Candidate
from trimkit.stages.train.loop import load_training_data, save_trained_model, train_model

FULL_EFFORT_SECONDS, MIN_EFFORT = 450, 0.1
"""With less time, `FilePruner` reads proportionally fewer samples."""


class Pruner(Protocol):
    def select_widths(self, fraction: float) -> tuple[int, ...]:
        """Return the channel counts that keep at most `fraction` of the computation, or else the least."""

    def create_candidate(self, widths: tuple[int, ...], deadline: float) -> Candidate:
        """Write a float file. Any training ends at `deadline`."""


def create_subjob(job: Job, options: Any, **inputs: Path) -> Job[Any]:
    """Return the job of another stage with the same data, and new directories under the scratch directory."""
    output, scratch = (Path(tempfile.mkdtemp(dir=job.scratch_directory)) for _ in range(2))
    inputs["data"] = job.inputs["data"]
    return replace(job, options=options, inputs=inputs, output_directory=output, scratch_directory=scratch)


class DistillingPruner:
    def __init__(self, job: Job[SearchJobOptions]) -> None:
        stage = PruneOptions.model_validate({"method": "channels"})
        options = PruneJobOptions(stage=stage, seed=job.options.seed)
        self._job = create_subjob(job, options, model=job.inputs["model"], teacher=job.inputs["teacher"])
        self._stage, self._convert_options = stage, job.options.convert
        load_training_data(self._job, self._job.load_model())
        self._pruner = ChannelPruner(self._job, stage)

    def select_widths(self, fraction: float) -> tuple[int, ...]:
        return self._pruner.select_widths(fraction)

    def create_candidate(self, widths: tuple[int, ...], deadline: float) -> Candidate:
        job = create_subjob(self._job, self._job.options, **self._job.inputs)
        model = self._pruner.prune_to_widths(widths)
        history = train_model(model, job, self._stage, "recover", deadline=deadline)
        save_trained_model(model, job, history)
        convert.run(conversion := create_subjob(job, self._convert_options, model=job.output_directory))
        kept_fraction = self._pruner.cost(np.array(widths))
        return Candidate(conversion.output_directory, "distillation", kept_fraction, history)


class FileRefitPruner:
    def __init__(self, job: Job[SearchJobOptions]) -> None:
        self._job, self._path = job, find_model_path(job.inputs["float"])
        signature, seed = read_signature(job.inputs["float"]), job.options.seed
        samples = select_pruning_samples(Dataset.open(job.inputs["data"]), signature, seed)
        unit: CostUnit = "macs" if job.options.target in MICRO_TARGETS else "latency"
        effort = float(np.clip(job.options.timeout_seconds / FULL_EFFORT_SECONDS, MIN_EFFORT, 1))
        self._pruner = FilePruner(self._path, signature, samples, unit, effort=effort, seed=seed)

    def select_widths(self, fraction: float) -> tuple[int, ...]:
        return self._pruner.select_widths(fraction)

    def create_candidate(self, widths: tuple[int, ...], deadline: float) -> Candidate:
        directory = Path(tempfile.mkdtemp(dir=self._job.scratch_directory))
        self._path.with_name(SIGNATURE_FILE).copy_into(directory)
        file = self._pruner.write_widths(widths, directory / self._path.name)
        progress.add_note(f"Pruning keeps {file.description}.")
        return Candidate(directory, "refit", file.cost_fraction)
