"""Writes the report of an output directory."""

import json

from trimkit.options.jobs import CacheKeyJobOptions
from trimkit.report.page import preload_resources, write_report
from trimkit.stages.job import Job

__all__ = ["preload_resources", "run"]


def run(job: Job[CacheKeyJobOptions]) -> None:
    directory = job.inputs["results"]
    write_report(json.loads((directory / "results.json").read_bytes()), directory, job.output_directory)
