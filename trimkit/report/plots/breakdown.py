"""Dot plots of one metric, broken down by class or by output."""

from collections.abc import Mapping

from trimkit.core.results import Artifact
from trimkit.report.plots.canvas import MARKERS, Canvas, Plot, create_legend, get_target_index, truncate_text
from trimkit.report.report_data import OutputView, ReportData

MAX_ROW_COUNT = 24

type Series = list[tuple[Artifact, Mapping[str, float | None]]]
"""For each artifact, the metric's value by class or output name."""


def plot_class_iou(output: OutputView) -> Plot | None:
    series = [(item, output.get_metrics(item).get("iou_by_class") or {}) for item in output.report.plotted]
    if not (result := _draw_dots(output.report, series, "Intersection over union", "classes")):
        return None
    canvas, selection = result
    canvas.axes[0].set_xlim(0, 1)
    caption = f"Over every labeled position of the test split. Further right is better.{selection}"
    return canvas.render_plot("iou", "IoU by class", caption)


def plot_output_errors(report: ReportData) -> Plot | None:
    if len(report.outputs) < 2:
        return None
    series: Series = [
        (artifact, {output.name: output.get_metrics(artifact).get("sqnr_db") for output in report.outputs})
        for artifact in report.plotted
    ]
    if not (result := _draw_dots(report, series, "SQNR (dB)", "outputs")):
        return None
    canvas, selection = result
    caption = f"Against the float model. Every 10 dB to the right is a tenth of the squared error.{selection}"
    return canvas.render_plot("output_errors", "Error by output", caption)


def _draw_dots(report: ReportData, series: Series, x_label: str, plural: str) -> tuple[Canvas, str] | None:
    """Return the canvas, and a sentence for the caption if only the lowest rows fit."""
    defined = [(item, {name: x for name, x in values.items() if x is not None}) for item, values in series]
    if not (defined := [(artifact, values) for artifact, values in defined if values]):
        return None
    minimums: dict[str, float] = {}
    for _, values in defined:
        minimums |= {name: min(value, minimums.get(name, value)) for name, value in values.items()}
    lowest = sorted(minimums, key=minimums.__getitem__)[:MAX_ROW_COUNT]
    names = [name for name in minimums if name in lowest]
    labels = [truncate_text(name, 28) for name in names]
    legend = create_legend(report, [artifact for artifact, _ in defined])
    for line, (artifact, _) in zip(legend, defined, strict=True):
        line.set(marker=MARKERS[get_target_index(report, artifact)], linestyle="")
    row_height = min(0.2 + 0.03 * len(defined), 0.4)
    canvas = Canvas(
        1, height=0.3 + row_height * len(names), legend=legend, left=0.5 + 0.08 * max(map(len, labels))
    )
    (axes,) = canvas.axes
    for index, (line, (_, values)) in enumerate(zip(legend, defined, strict=True)):
        offset = 0.6 * ((index + 0.5) / len(defined) - 0.5)
        points = [(values[name], row + offset) for row, name in enumerate(names) if name in values]
        axes.plot(
            [x for x, _ in points],
            [y for _, y in points],
            linestyle="",
            marker=line.get_marker(),
            color=line.get_color(),
            clip_on=False,
        )
    axes.set_yticks(range(len(names)), labels)
    axes.set(xlabel=x_label, ylim=(len(names) - 0.4, -0.6))
    selection = f" Of the {len(minimums):,} {plural}, these {len(names)} are the lowest."
    return canvas, selection * (len(minimums) > len(names))
