"""Selects the plots that suit each output's task."""

from typing import NamedTuple

from trimkit.report.plots import breakdown, classes, regression
from trimkit.report.plots.canvas import Plot
from trimkit.report.plots.class_curves import CurveOverlay, compute_class_curves
from trimkit.report.primary_metric import is_unbalanced
from trimkit.report.report_data import OutputView, ReportData

MAX_SECTION_COUNT = 4
_PLOT_NAMES = ("iou", "precision_recall", "roc", "roc_log", "confusion", "regression", "similarity")


class OutputSection(NamedTuple):
    output: OutputView
    plots: list[Plot]
    curves: dict[int, CurveOverlay]
    """The ROC curves, by class index."""


def _add_suffix(plot_name: str, section_index: int) -> str:
    return f"{plot_name}_{section_index + 1}" if section_index else plot_name


SECTION_PLOT_NAMES = [_add_suffix(name, index) for index in range(MAX_SECTION_COUNT) for name in _PLOT_NAMES]


def build_output_sections(report: ReportData) -> list[OutputSection]:
    """Return a section for each of the first `MAX_SECTION_COUNT` outputs that have targets."""
    sections: list[OutputSection] = []
    for output in report.outputs:
        curves = compute_class_curves(output)
        plots = [
            plot._replace(name=_add_suffix(plot.name, len(sections)))
            for plot in _plot_output(output, curves)
            if plot
        ]
        if plots:
            sections.append(OutputSection(output, plots, curves))
        if len(sections) == MAX_SECTION_COUNT:
            break
    return sections


def _plot_output(output: OutputView, curves: dict[int, CurveOverlay]) -> list[Plot | None]:
    match output.task:
        case "regression":
            return [regression.plot_regression(output)]
        case "embedding":
            return [regression.plot_similarities(output)]
        case "multi_label":
            return [classes.plot_precision_recall(output), *classes.plot_roc_curves(output, curves)]
        case "classification":
            has_rare_class = any(is_unbalanced(output.get_metrics(item)) for item in output.report.plotted)
            return [
                breakdown.plot_class_iou(output),
                classes.plot_precision_recall(output) if has_rare_class else None,
                *classes.plot_roc_curves(output, curves),
                classes.plot_confusion_matrices(output),
            ]
    return []
