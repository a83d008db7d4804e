"""Groups artifacts that differ only in their seed, and selects the best. Standard library only."""

import json
import statistics
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from trimkit.core.results import Artifact
from trimkit.report.eligibility import find_rejections
from trimkit.report.primary_metric import get_primary_metric, get_quality

TIED_COST_RATIO = 1.05
TIED_QUALITY_GAP = 0.02


def group_by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def deduplicate[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[T]:
    """Return the first item for each key."""
    return [group[0] for group in group_by(items, key).values()]


def format_setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_branch(artifact: Artifact, *, include_seed: bool = False) -> str:
    """Format the artifact's sweep parameters. A key is shortened to its last part if that is unique."""
    params = {key: value for key, value in artifact["params"].items() if include_seed or key != "seed"}
    suffixes = [key.rpartition(".")[2] for key in artifact["params"]]
    return ", ".join(
        f"{suffix if suffixes.count(suffix := key.rpartition('.')[2]) == 1 else key}={format_setting(value)}"
        for key, value in params.items()
    )


def get_variant(artifact: Artifact) -> tuple[str, str]:
    """Return the key of a model in one sweep branch, regardless of framework, format and seed."""
    return artifact["model"], format_branch(artifact)


def get_target(artifact: Artifact) -> tuple[str, str]:
    return artifact["framework"], artifact["format"]


def get_baseline_scores_path(path: str, baseline: str) -> str:
    """Return the path of the baseline's test outputs, in the format of the artifact at `path`."""
    artifact_path = PurePosixPath(path)
    return (artifact_path.parent / f"{baseline}{artifact_path.suffix}.scores.npz").as_posix()


def get_measurement(artifact: Artifact, field: str) -> float | None:
    """Return a numeric field of the artifact or of its metrics."""
    value: Any = artifact.get(field, artifact["metrics"].get(field))
    return value


@dataclass(frozen=True)
class ReportRow:
    """Artifacts that differ only in their seed."""

    artifacts: list[Artifact]

    @property
    def first(self) -> Artifact:
        return self.artifacts[0]

    @property
    def violations(self) -> list[str]:
        return list(dict.fromkeys(text for artifact in self.artifacts for text in artifact["missed"]))

    def get_values(self, field: str) -> list[float]:
        values = (get_measurement(artifact, field) for artifact in self.artifacts)
        return [value for value in values if value is not None]

    def compute_mean(self, field: str) -> float | None:
        values = self.get_values(field)
        return statistics.fmean(values) if values else None

    def compute_std(self, field: str) -> float | None:
        """Return the sample standard deviation over seeds."""
        values = self.get_values(field)
        if len(values) < 2:
            return None
        mean = statistics.fmean(values)
        return (sum((value - mean) ** 2 for value in values) / (len(values) - 1)) ** 0.5


def build_rows(artifacts: Iterable[Artifact]) -> list[ReportRow]:
    groups = group_by(artifacts, lambda artifact: (get_variant(artifact), get_target(artifact)))
    return [ReportRow(group) for group in groups.values()]


def group_by_test_set(artifacts: Iterable[Artifact]) -> list[list[Artifact]]:
    """Split into the groups within which artifacts may be ranked."""
    return list(group_by(artifacts, lambda artifact: artifact["test_digest"]).values())


def _select_cheapest(artifacts: list[Artifact], cost: str, tie_breaker: str) -> Artifact:
    """Minimize the field `cost`. Among near ties, skip artifacts whose primary metric is clearly lower.

    A stricter comparison would select on the test split.
    """

    def get_value(artifact: Artifact, field: str) -> float:
        return get_measurement(artifact, field) or 0

    ranked = sorted(artifacts, key=lambda item: (get_value(item, cost), get_value(item, tie_breaker)))
    max_cost = get_value(ranked[0], cost) * TIED_COST_RATIO
    # Qualities are comparable only under the same metric.
    tied = [
        item
        for item in ranked
        if get_value(item, cost) <= max_cost and get_primary_metric(item) == get_primary_metric(ranked[0])
    ]
    best_quality = max(get_quality(item) or 0 for item in tied)
    return next(item for item in tied if (get_quality(item) or 0) >= best_quality - TIED_QUALITY_GAP)


def select_best_artifacts(artifacts: list[Artifact]) -> list[tuple[str, Artifact]]:
    """Return the smallest and the fastest artifact that meet the requirements and the quality limits."""
    rejections = find_rejections(artifacts)
    eligible = [item for item in artifacts if not item["missed"] and item["path"] not in rejections]
    if not eligible:
        return []
    smallest = _select_cheapest(eligible, "bytes", "latency_ms")
    timed = [artifact for artifact in eligible if artifact["latency_ms"] is not None]
    if not timed:
        return [("Smallest", smallest)]
    fastest = _select_cheapest(timed, "latency_ms", "bytes")
    if fastest is smallest:
        return [("Smallest and fastest", smallest)]
    return [("Smallest", smallest), ("Fastest", fastest)]
