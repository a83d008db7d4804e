"""The evaluate stage: runs a saved file on the test split, scores it, and times it."""

import json
from collections.abc import Sequence
from functools import cache

import numpy as np

from trimkit.core import progress
from trimkit.data.dataset import Dataset
from trimkit.formats.protocols import LoadedFile
from trimkit.formats.timing import measure_latencies_ms
from trimkit.options.jobs import CacheKeyJobOptions, MetricJobOptions, ScoreJobOptions
from trimkit.stages.job import Job
from trimkit.stages.model_files import open_file, read_signature
from trimkit.stages.scoring.custom_metric import compute_custom_metric
from trimkit.stages.scoring.evaluation import (
    Evaluation,
    evaluate_outputs,
    list_warnings,
    summarize_evaluation,
)
from trimkit.stages.scoring.inference import SplitScorer


def measure_latencies(files: Sequence[LoadedFile]) -> list[float]:
    calls = [file.create_timed_call(file.signature.create_example_inputs(1)) for file in files]
    return measure_latencies_ms(calls, seconds=0.3)


def run(job: Job) -> None:
    dataset, file = Dataset.open(job.inputs["data"]), open_file(job, job.inputs["export"])
    evaluation = evaluate_outputs(SplitScorer(file.signature, dataset, dataset.test), file.predict_outputs)
    np.savez(job.output_directory / "scores.npz", allow_pickle=False, **evaluation.arrays)
    job.write_json("metrics.json", evaluation.output_metrics)


def run_custom_metric(job: Job[MetricJobOptions]) -> None:
    assert job.options.metric
    file = open_file(job, job.inputs["export"])
    job.write_json(
        "custom.json", compute_custom_metric(job.options.metric, file.signature, file.predict_outputs, "test")
    )


def _load_evaluation(job: Job[ScoreJobOptions], role: str, dataset: Dataset | None) -> Evaluation | None:
    """Read the inputs `ROLE_export`, `ROLE_outputs` (from `run`) and `ROLE_custom`."""
    if not (export := job.inputs.get(f"{role}_export")):
        return None
    evaluation, get_file = Evaluation(), cache(lambda: open_file(job, export))
    if dataset:
        directory = job.inputs[f"{role}_outputs"]
        with np.load(directory / "scores.npz") as archive:
            arrays = {name: archive[name] for name in archive.files if name.startswith(("outputs", "rows"))}
        evaluation = Evaluation(
            SplitScorer(read_signature(export), dataset, dataset.test),
            lambda batch: get_file().predict_outputs(batch),
            json.loads((directory / "metrics.json").read_bytes()),
            arrays,
        )
    if custom_directory := job.inputs.get(f"{role}_custom"):
        evaluation.custom = json.loads((custom_directory / "custom.json").read_bytes())
    return evaluation


def score_outputs(job: Job[ScoreJobOptions]) -> None:
    dataset = Dataset.open(job.inputs["data"]) if "data" in job.inputs else None
    candidate, baseline = (_load_evaluation(job, role, dataset) for role in ("own", "baseline"))
    assert candidate
    # Without targets, output similarity is the only measure of quality, so it must cover every stage.
    is_against_baseline = baseline is not None and not (
        candidate.has_all_targets and "parent_export" in job.inputs
    )
    reference = baseline if is_against_baseline else _load_evaluation(job, "parent", dataset)
    job.write_json(
        "summary.json", summarize_evaluation(candidate, baseline, reference, job.options.is_baseline)
    )
    job.write_json("reference.json", "baseline" if is_against_baseline else "parent")
    for warning in () if reference else list_warnings(candidate):
        progress.add_note(warning)


def measure_latency(job: Job[CacheKeyJobOptions]) -> None:
    job.write_json("latency.json", measure_latencies([open_file(job, job.inputs["export"], threads=1)])[0])
