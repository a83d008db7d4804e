"""The files of a search, their interleaved timing, and the selection of the fastest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trimkit.core.results import EpochRecord, SearchCandidate
from trimkit.stages.evaluate import measure_latencies
from trimkit.stages.job import Job
from trimkit.stages.model_files import find_model_path, open_file
from trimkit.stages.search.accuracy_budget import BudgetUsage

LATENCY_TOLERANCE = 1.03
"""Among files whose latencies are this close, the smallest is selected."""


@dataclass(eq=False)
class Candidate:
    directory: Path
    """Holds the file and its signature."""
    method: Literal["distillation", "refit"] | None = None
    kept_fraction: float = 1
    history: list[EpochRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    precision: str = "float32"
    plan_directory: Path | None = None
    """The output of the quantize stage, if the file is quantized."""
    usage: BudgetUsage | None = None
    rejection: str | None = None
    latency_ms: float = math.inf

    @property
    def byte_count(self) -> int:
        return find_model_path(self.directory).stat().st_size


def time_candidates(job: Job, candidates: Sequence[Candidate]) -> None:
    files = [open_file(job, candidate.directory, threads=1) for candidate in candidates]
    for candidate, latency_ms in zip(candidates, measure_latencies(files), strict=True):
        candidate.latency_ms = latency_ms


def select_fastest(candidates: Sequence[Candidate], is_host_target: bool) -> Candidate:
    """On a microcontroller, the amount of computation predicts the latency better than this machine does."""
    costs = {x: x.latency_ms if is_host_target else x.kept_fraction for x in candidates}
    max_cost = LATENCY_TOLERANCE * min(costs.values())
    return min((x for x in candidates if costs[x] <= max_cost), key=lambda x: x.byte_count)


def describe_candidates(candidates: Sequence[Candidate], selected: Candidate) -> list[SearchCandidate]:
    records, min_drop = [], math.inf
    for candidate in sorted(candidates, key=lambda candidate: candidate.latency_ms):
        usage = candidate.usage
        drop = usage.drop if usage else math.inf
        records.append(
            SearchCandidate(
                method=candidate.method,
                kept_fraction=candidate.kept_fraction,
                precision=candidate.precision,
                bytes=candidate.byte_count,
                latency_ms=candidate.latency_ms,
                drop=usage.drop if usage else None,
                drop_with_margin=usage.drop_with_margin if usage else None,
                agreement=usage.agreement if usage else None,
                rejection=candidate.rejection,
                is_pareto_optimal=drop < min_drop,
                is_selected=candidate is selected,
            )
        )
        min_drop = min(min_drop, drop)
    return records
