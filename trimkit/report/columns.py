"""The columns of the terminal and HTML tables, and their number formats. Standard library only."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trimkit.report.primary_metric import has_unbalanced_output, list_primary_metrics
from trimkit.report.rows import ReportRow


def format_significant(value: float) -> str:
    """Format `value` with at least three significant digits."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def _format_with_unit(value: float, units: tuple[str, ...]) -> str:
    power = next((power for power in range(len(units)) if value < 999.5 * 1000**power), len(units) - 1)
    return f"{format_significant(value / 1000**power)} {units[power]}".strip()


def format_size(size: float) -> str:
    return f"{size:.0f} B" if size < 999.5 else _format_with_unit(size / 1000, ("kB", "MB", "GB"))


def format_duration(milliseconds: float) -> str:
    return _format_with_unit(milliseconds * 1000, ("µs", "ms", "s"))


def format_count(count: float) -> str:
    return f"{count:.0f}" if count < 999.5 else _format_with_unit(count / 1000, ("k", "M", "G"))


def _format_error(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:.4g}"


@dataclass(frozen=True)
class ReportColumn:
    field: str
    title: str
    description: str
    format_value: Callable[[float], str]
    has_std: bool = True

    def format_mean(self, row: ReportRow) -> str:
        value = row.compute_mean(self.field)
        return "" if value is None else self.format_value(value)

    def format_std(self, row: ReportRow) -> str:
        value = row.compute_std(self.field)
        return "" if value is None or not self.has_std else "±" + self.format_value(value).rstrip("%")


COLUMNS = {
    column.field: column
    for column in (
        ReportColumn("bytes", "Size", "On disk", format_size, has_std=False),
        ReportColumn("compressed_bytes", "Gzipped", "Size after gzip", format_size, has_std=False),
        ReportColumn("latency_ms", "Latency", "Median at batch 1 on one thread", format_duration, False),
        ReportColumn("accuracy", "Accuracy", "Top-1 on the test split", "{:.2%}".format),
        ReportColumn(
            "drop", "Drop", "Points of the primary metric lost against the baseline", "{:z.2f}".format
        ),
        ReportColumn("custom", "Custom", "The result of the `metric` function", "{:.4f}".format),
        ReportColumn("mean_iou", "mIoU", "Mean intersection over union of the classes", "{:.4f}".format),
        ReportColumn(
            "balanced_accuracy", "Recall", "Mean over the classes: the balanced accuracy", "{:.1%}".format
        ),
        ReportColumn("f1", "F1", "Macro average", "{:.3f}".format),
        ReportColumn("average_precision", "AP", "Average precision, macro average", "{:.4f}".format),
        ReportColumn("r2", "R²", "Coefficient of determination, mean over the targets", "{:z.4f}".format),
        ReportColumn("mae", "MAE", "Mean absolute error, in the targets' units", _format_error),
        ReportColumn("rmse", "RMSE", "Root mean squared error, in the targets' units", _format_error),
        ReportColumn(
            "spearman", "Spearman", "Rank correlation of the cosines with the pairs' scores", "{:z.4f}".format
        ),
        ReportColumn("top5", "Top-5", "The true class is among the five best", "{:.2%}".format),
        ReportColumn("auc", "AUC", "Macro average, each class against the rest", "{:.4f}".format),
        ReportColumn("agreement", "Agrees", "Same class or labels as the float parent", "{:.2%}".format),
        ReportColumn("kl", "KL", "Divergence from the float parent, in nats", "{:.2g}".format),
        ReportColumn("cosine", "Cosine", "Mean cosine similarity to the float parent", "{:z.4f}".format),
        ReportColumn(
            "explained_variance",
            "Explained",
            "Explained variance of the float parent's output",
            "{:z.2%}".format,
        ),
        ReportColumn("sqnr_db", "SQNR dB", "Output SQNR against the float parent", "{:.1f}".format),
        ReportColumn("sparsity", "Zeros", "Fraction of zero weights", "{:.0%}".format, has_std=False),
        ReportColumn("macs", "MACs", "Multiply-accumulates per sample", format_count, has_std=False),
        ReportColumn("integer_share", "Integer", "Fraction of integer MACs", "{:.0%}".format, False),
    )
}
COST_FIELDS = ("bytes", "compressed_bytes", "latency_ms")
IMBALANCE_FIELDS = ("balanced_accuracy", "f1", "average_precision")


def select_columns(rows: list[ReportRow], classes: list[str] | None) -> list[ReportColumn]:
    """Return the informative columns that some row has, with the primary metrics before `drop`."""
    artifacts = [artifact for row in rows for artifact in row.artifacts]
    class_counts = [
        len(classes or ()),
        *(len(item["metrics"].get("auc_by_class") or ()) for item in artifacts),
    ]
    # With few classes, the top-5 accuracy of almost any model is near 100%.
    excluded_fields = {"top5"} if 0 < max(class_counts) <= 10 else set()
    primary_metrics = list_primary_metrics(artifacts)
    if not any(map(has_unbalanced_output, artifacts)):  # They then repeat the accuracy.
        excluded_fields.update(
            IMBALANCE_FIELDS[:1] if "average_precision" in primary_metrics else IMBALANCE_FIELDS
        )
    excluded_fields -= {
        name for item in artifacts for name in item.get("require", {}).get("min_metrics") or ()
    }
    return [
        COLUMNS[field]
        for field in dict.fromkeys([*COST_FIELDS, *primary_metrics, "drop", *COLUMNS])
        if field not in excluded_fields and any(row.get_values(field) for row in rows)
    ]
