"""Writes results.csv, with one row per artifact."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trimkit.core.results import Artifact
from trimkit.report.columns import COLUMNS
from trimkit.report.escaping import escape_csv_formula
from trimkit.report.primary_metric import get_primary_metric
from trimkit.report.report_data import ReportData
from trimkit.report.rows import format_setting, get_measurement

TEXT_FIELDS = ("model", "framework", "format", "precision", "path", "baseline")
CLASS_METRICS = ("auc", "recall", "average_precision", "iou")


def write_csv(report: ReportData, path: Path) -> None:
    params = list(dict.fromkeys(key for artifact in report.artifacts for key in artifact["params"]))
    details = list(map(_flatten_details, report.artifacts))
    detail_names = list(dict.fromkeys(name for values in details for name in values))
    header = [*TEXT_FIELDS, *(f"params.{key}" for key in params), *COLUMNS, "drop_low", "drop_high", "missed"]
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow([*header, "primary_metric", *detail_names])
        for artifact, values in zip(report.artifacts, details, strict=True):
            cells = [
                *(artifact.get(name) for name in TEXT_FIELDS),
                *(artifact["params"].get(key) for key in params),
                *(get_measurement(artifact, field) for field in COLUMNS),
                *(report.compute_drop_interval([artifact]) or (None, None)),
                "; ".join(artifact["missed"]),
                get_primary_metric(artifact),
                *(values.get(name) for name in detail_names),
            ]
            writer.writerow(map(_escape_cell, cells))


def _flatten_details(artifact: Artifact) -> dict[str, Any]:
    """Return the metrics by class as `METRIC.CLASS`, and those of several outputs under `outputs.NAME.`."""

    def flatten_classes(metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {
            f"{metric}.{name}": value
            for metric in CLASS_METRICS
            for name, value in (metrics.get(f"{metric}_by_class") or {}).items()
        }

    details, outputs = flatten_classes(artifact["metrics"]), artifact.get("outputs", {})
    for name, metrics in outputs.items() if len(outputs) > 1 else ():
        scalars = {field: value for field in COLUMNS if (value := metrics.get(field)) is not None}
        details |= {
            f"outputs.{name}.{key}": value for key, value in (scalars | flatten_classes(metrics)).items()
        }
    return details


def _escape_cell(value: Any) -> Any:
    return value if isinstance(value, int | float | None) else escape_csv_formula(format_setting(value))
