"""The report's first section: the recommended artifacts, compared with their baselines."""

import math
from dataclasses import dataclass
from itertools import starmap

from trimkit.core.results import Artifact
from trimkit.report.columns import IMBALANCE_FIELDS, format_duration, format_size
from trimkit.report.intervals import ConfidenceInterval
from trimkit.report.primary_metric import (
    format_metric_name,
    get_primary_metric,
    get_quality,
    has_unbalanced_output,
    list_primary_metrics,
)
from trimkit.report.report_data import ReportData
from trimkit.report.rows import ReportRow, format_setting, group_by_test_set, select_best_artifacts

FORMATTERS = {
    "min_accuracy": "accuracy at least {:.2%}".format,
    "min_auc": "AUC at least {:g}".format,
    "min_metrics": lambda minimums: "; ".join(
        f"{format_metric_name(name)} at least {value:g}" for name, value in minimums.items()
    ),
    "max_bytes": lambda value: f"size at most {format_size(value)}",
    "max_latency_ms": lambda value: f"latency at most {format_duration(value)}",
}


@dataclass(frozen=True)
class Recommendation:
    title: str
    artifact: Artifact
    row: ReportRow
    baseline: Artifact | None
    drop_interval: ConfidenceInterval | None

    @property
    def metric(self) -> str:
        return get_primary_metric(self.artifact) or "accuracy"

    @property
    def has_labels(self) -> bool:
        return get_quality(self.artifact) is not None

    @property
    def drop_metric_name(self) -> str:
        """The name of the metric of `drop`, which with several outputs is that of the worst one."""
        outputs = self.artifact.get("outputs", {})
        if self.metric == "custom" or len(outputs) < 2:
            return format_metric_name(self.metric)
        name = max(
            outputs, key=lambda name: -math.inf if (drop := outputs[name].get("drop")) is None else drop
        )
        return f"{format_metric_name(outputs[name]['primary_metric'])} on its worst output, {name},"

    @property
    def quality_fields(self) -> list[str]:
        """The metrics that the recommendation shows beside the size and the latency."""
        imbalance_fields = IMBALANCE_FIELDS if has_unbalanced_output(self.artifact) else ()
        fields = [*list_primary_metrics([self.artifact]), "mean_iou", *imbalance_fields]
        metrics = self.artifact["metrics"]
        measured = [field for field in dict.fromkeys(fields) if metrics.get(field) is not None]
        return measured or [field for field in ("agreement", "sqnr_db") if metrics.get(field) is not None][:1]

    @property
    def size_comparison(self) -> str:
        baseline_bytes = self.baseline["bytes"] if self.baseline else None
        return _format_ratio(baseline_bytes, self.artifact["bytes"], "smaller", "larger")

    @property
    def latency_comparison(self) -> str:
        baseline_ms = self.baseline["latency_ms"] if self.baseline else None
        return _format_ratio(baseline_ms, self.artifact["latency_ms"], "faster", "slower")


def _format_ratio(baseline: float | None, value: float | None, better: str, worse: str) -> str:
    if not baseline or not value:
        return ""
    factor = max(baseline / value, value / baseline)
    return "about the same" if factor < 1.05 else f"{factor:.1f}x {better if value < baseline else worse}"


def build_recommendations(report: ReportData) -> list[list[Recommendation]]:
    """Return the recommendations for each test set. A list is empty if no artifact is eligible."""

    def build_recommendation(title: str, artifact: Artifact) -> Recommendation:
        row = next(row for row in report.rows if artifact in row.artifacts)
        baseline = report.find_related(artifact, artifact["baseline"])
        return Recommendation(title, artifact, row, baseline, report.compute_drop_interval([artifact]))

    test_sets = group_by_test_set(report.artifacts)
    return [list(starmap(build_recommendation, select_best_artifacts(group))) for group in test_sets]


def format_requirements(report: ReportData) -> list[str]:
    metrics = list_primary_metrics(report.artifacts)
    prefix = f"{format_metric_name(metrics[0])} " if len(metrics) == 1 else ""
    formatters = FORMATTERS | {"max_drop": lambda value: f"{prefix}drop at most {value:g} pt"}
    return [
        formatters[key](value) if key in formatters else f"{key} {format_setting(value)}"
        for key, value in report.results["require"].items()
        if value not in (None, {}) and key != "models"
    ]
