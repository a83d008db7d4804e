"""The validation drop against the latency of a search's candidates."""

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from trimkit.core.results import SearchCandidate
from trimkit.report.columns import format_duration
from trimkit.report.plots.canvas import (
    COLORS,
    MUTED_COLOR,
    TEXT_COLOR,
    Canvas,
    Plot,
    set_log_scale,
    wrap_title,
)
from trimkit.report.report_data import ReportData

MAX_PANEL_COUNT = 3
LINEAR_DROP_RANGE = 2
"""In points. The axis is logarithmic beyond it, so that a collapsed candidate does not hide the others."""


def plot_candidates(report: ReportData) -> Plot | None:
    searches = {
        artifact["path"]: scored
        for artifact in report.artifacts
        if len(scored := [item for item in artifact.get("candidates", []) if item["drop"] is not None]) > 1
    }
    if not (searches := dict(list(searches.items())[:MAX_PANEL_COUNT])):
        return None
    precisions = dict.fromkeys(item["precision"] for candidates in searches.values() for item in candidates)
    colors = dict(zip(precisions, COLORS, strict=False))
    legend = [Line2D([], [], color=color, marker="o", linestyle="", label=x) for x, color in colors.items()]
    legend.append(Line2D([], [], color=TEXT_COLOR, marker="*", markersize=11, linestyle="", label="selected"))
    legend.append(Line2D([], [], color=MUTED_COLOR, linewidth=1, label="Pareto front"))
    canvas = Canvas(len(searches), height=2.8, legend=legend)
    for axes, (path, candidates) in zip(canvas.axes, searches.items(), strict=True):
        _draw_panel(axes, candidates, colors)
        axes.set(title=wrap_title(path, 40), xlabel="Latency", ylabel="Validation drop (points)")
    caption = (
        "Down and to the left is better. Labels give the kept fraction of the computation, and bars the "
        "margin for noise. Hollow points were rejected."
    )
    return canvas.render_plot("search", "Validation drop against latency", caption)


def _draw_panel(axes: Axes, candidates: list[SearchCandidate], colors: dict[str, str]) -> None:
    low, high = candidates[0]["latency_ms"] / 1.15, candidates[-1]["latency_ms"] * 1.15
    front = [(item["latency_ms"], item["drop"]) for item in candidates if item["is_pareto_optimal"]]
    axes.step(*zip(*front, (high, front[-1][1]), strict=True), where="post", color=MUTED_COLOR, linewidth=1)
    for item in candidates:
        color, point = colors[item["precision"]], (item["latency_ms"], item["drop"] or 0)
        axes.vlines(*point, item["drop_with_margin"] or point[1], color=color, linewidth=0.8)
        axes.plot(
            *point,
            marker="*" if item["is_selected"] else "o",
            markersize=14 if item["is_selected"] else 7,
            color=color,
            markerfacecolor="white" if item["rejection"] else color,
        )
        label = f"{item['kept_fraction']:.0%}"
        axes.annotate(label, point, (7, 4), textcoords="offset points", fontsize=8)
    set_log_scale(axes.xaxis, low, high, format_duration)
    if max(item["drop"] or 0 for item in candidates) > 5 * LINEAR_DROP_RANGE:
        axes.set_yscale("symlog", linthresh=LINEAR_DROP_RANGE)
        axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(y=0.1)
