"""Plots of the primary metric against size and against latency."""

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from trimkit.report.columns import COLUMNS
from trimkit.report.plots.canvas import (
    MARKERS,
    MUTED_COLOR,
    TEXT_COLOR,
    Canvas,
    Plot,
    get_line_style,
    get_target_index,
    set_log_scale,
)
from trimkit.report.primary_metric import format_metric_name, list_primary_metrics
from trimkit.report.report_data import ReportData
from trimkit.report.rows import ReportRow, deduplicate, get_target, get_variant, group_by

PERCENT_METRICS = ("accuracy", "agreement", "explained_variance")


def _select_quality_metric(rows: list[ReportRow]) -> str | None:
    """Return the first primary metric that most rows have, or else a similarity to the float model."""
    candidates = [*list_primary_metrics([row.first for row in rows]), "agreement", "sqnr_db"]
    counts = {field: sum(bool(row.get_values(field)) for row in rows) for field in candidates}
    field = max(counts, key=counts.__getitem__)
    return field if counts[field] > 1 else None


def _format_quality_name(metric: str) -> str:
    name = format_metric_name(metric)
    return name[0].upper() + name[1:]


def compute_pareto_front(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the non-dominated (cost, quality) points in ascending order of cost."""
    front: list[tuple[float, float]] = []
    for cost, quality in sorted(points, key=lambda get_point: (get_point[0], -get_point[1])):
        if not front or quality > front[-1][1]:
            front.append((cost, quality))
    return front


def plot_tradeoff(report: ReportData) -> Plot | None:
    rows = report.distinct_rows
    if (quality := _select_quality_metric(rows)) is None:
        return None
    rows = [row for row in rows if row.get_values(quality)]
    costs = [field for field in ("bytes", "latency_ms") if any(row.compute_mean(field) for row in rows)]
    canvas = Canvas(
        len(costs),
        height=2.8,
        left=0.95,
        gap=1.05,
        label_offset=0.72,
        legend=_create_marker_legend(report, rows),
    )
    for axes, cost in zip(canvas.axes, costs, strict=True):
        _draw_panel(axes, report, [row for row in rows if row.compute_mean(cost)], cost, quality)
    caption = "Up and to the left is better. The Pareto front joins the files that no other dominates."
    if any(len(row.artifacts) > 1 for row in rows):
        caption += " Points are means over seeds, and bars one standard deviation."
    if any(row.violations for row in rows):
        caption += " Hollow points miss a requirement."
    cost_names = " and ".join(COLUMNS[cost].title.lower() for cost in costs)
    return canvas.render_plot("tradeoff", f"{_format_quality_name(quality)} against {cost_names}", caption)


def _draw_panel(axes: Axes, report: ReportData, rows: list[ReportRow], cost: str, quality: str) -> None:
    unit, factor = (" (%)", 100) if quality in PERCENT_METRICS else (" (dB)" * (quality == "sqnr_db"), 1)

    def get_point(row: ReportRow) -> tuple[float, float]:
        return row.compute_mean(cost) or 0, factor * (row.compute_mean(quality) or 0)

    def get_point_style(row: ReportRow) -> tuple[str, str, bool]:
        color = get_line_style(report, row.first)["color"]
        return color, MARKERS[get_target_index(report, row.first)], bool(row.violations)

    front = compute_pareto_front([get_point(row) for row in rows])
    costs = [get_point(row)[0] for row in rows]
    low, high = min(costs) / 1.15, max(costs) * 1.15
    axes.step(*zip(*front, (high, front[-1][1]), strict=True), where="post", color=MUTED_COLOR, linewidth=1)
    for (color, marker, has_violations), group_rows in group_by(rows, get_point_style).items():
        stds = [factor * (row.compute_std(quality) or 0) for row in group_rows]
        axes.errorbar(
            *zip(*map(get_point, group_rows), strict=True),
            yerr=stds if any(stds) else None,
            fmt=marker,
            color=color,
            markerfacecolor="white" if has_violations else color,
            markersize=4 if color == MUTED_COLOR else 7.5,
            elinewidth=0.8,
            alpha=0.85,
            zorder=2 if color == MUTED_COLOR else 3,
        )
    set_log_scale(axes.xaxis, low, high, COLUMNS[cost].format_value)
    axes.margins(y=0.1)
    axes.set(xlabel=COLUMNS[cost].title, ylabel=_format_quality_name(quality) + unit)


def _create_marker_legend(report: ReportData, rows: list[ReportRow]) -> list[Line2D]:
    artifacts = [row.first for row in rows]
    entries = {}
    for artifact in deduplicate(artifacts, get_variant):
        color = get_line_style(report, artifact)["color"]
        label = "other models" if color == MUTED_COLOR else " · ".join(filter(None, get_variant(artifact)))
        entries[color] = Line2D([], [], color=color, linewidth=6, label=label)
    legend = list(entries.values())
    for artifact in deduplicate(artifacts, get_target):
        marker, label = (
            MARKERS[get_target_index(report, artifact)],
            " ".join(dict.fromkeys(get_target(artifact))),
        )
        legend.append(Line2D([], [], color=TEXT_COLOR, linestyle="", marker=marker, label=label))
    return [*legend, Line2D([], [], color=MUTED_COLOR, linewidth=1, label="Pareto front")]
