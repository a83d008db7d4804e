"""ROC and precision-recall overlays, and confusion matrices."""

import math

import numpy as np
from matplotlib.axes import Axes

from trimkit.report.columns import COLUMNS
from trimkit.report.plots.canvas import (
    MUTED_COLOR,
    TEXT_COLOR,
    Canvas,
    Plot,
    create_legend,
    get_line_style,
    set_log_scale,
    truncate_text,
    wrap_title,
)
from trimkit.report.plots.class_curves import CurveOverlay, compute_class_curves
from trimkit.report.primary_metric import format_metric_name
from trimkit.report.report_data import OutputView

TEXT_BOX_STYLE = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
MAX_MATRICES = 3
MAX_MATRIX_CLASSES = 12


def _create_class_canvas(
    output: OutputView, curves: dict[int, CurveOverlay], metric: str
) -> tuple[Canvas, str]:
    """Return an empty unit square per class, annotated with `metric`, and the caption."""
    artifacts, title = [artifact for artifact, _ in next(iter(curves.values()))], COLUMNS[metric].title
    legend = create_legend(output.report, artifacts)
    for line, artifact in zip(legend, artifacts, strict=True):
        if (value := output.get_metrics(artifact).get(metric)) is not None:
            line.set_label(f"{line.get_label()} ({title} {value:.4f})")
    column_count = math.ceil(len(curves) / math.ceil(len(curves) / 5))
    height = 1.9 if len(curves) > 5 else 2.3 if column_count > 3 else 3.0
    canvas = Canvas(len(curves), height=height, column_count=column_count, legend=legend, gap=0.25)
    noun, plural = ("label", "labels") if output.task == "multi_label" else ("class", "classes")
    for panel, (axes, class_index) in enumerate(zip(canvas.axes, curves, strict=True)):
        name = output.get_class_name(class_index)
        name = truncate_text(f"{noun.title()} {name}" if name.isdecimal() else name, 110 // column_count)
        axes.set(title=name, xlim=(-0.02, 1), ylim=(0, 1.02), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
        axes.tick_params(labelleft=panel % column_count == 0, labelbottom=panel + column_count >= len(curves))
        text = _format_range(
            title, [output.get_class_metric(item, metric, class_index) for item in artifacts]
        )
        axes.text(0.97, 0.04, text, ha="right", fontsize=8.5, bbox=TEXT_BOX_STYLE, transform=axes.transAxes)
    caption = "Each label by itself." if output.task == "multi_label" else "Each class against the rest."
    caption += " Equal curves hide one another."
    if (class_count := len(output.label_names)) > len(curves):
        caption += f" Of the {class_count:,} {plural}, these {len(curves)} have the lowest "
        caption += f"{format_metric_name(metric)}."
    return canvas, caption


def plot_precision_recall(output: OutputView) -> Plot | None:
    if not (curves := compute_class_curves(output, "average_precision")):
        return None
    canvas, caption = _create_class_canvas(output, curves, "average_precision")
    for axes, overlay in zip(canvas.axes, curves.values(), strict=True):
        axes.axhline(overlay[0][1].prevalence, color=MUTED_COLOR, linewidth=0.8)
        for artifact, curve in overlay:
            style = get_line_style(output.report, artifact)
            axes.step(curve.tpr, curve.compute_precision(), where="pre", **style)
        axes.set_xlim(0, 1.02)
        axes.texts[0].set(position=(0.03, 0.04), ha="left")
    _set_axis_labels(canvas, "Recall", "Precision")
    caption += " The gray line is the precision of a random guess."
    return canvas.render_plot("precision_recall", "Precision against recall", caption)


def plot_roc_curves(output: OutputView, curves: dict[int, CurveOverlay]) -> list[Plot]:
    """Return the linear plot, and for a classifier the logarithmic one. One figure is faster than two."""
    if not curves:
        return []
    canvas, caption = _create_class_canvas(output, curves, "auc")
    for axes, overlay in zip(canvas.axes, curves.values(), strict=True):
        for artifact, curve in overlay:
            axes.plot(curve.fpr, curve.tpr, **get_line_style(output.report, artifact))
    _set_axis_labels(canvas, "False positive rate", "True positive rate")
    plot = canvas.render_plot("roc", "ROC curves", caption)
    return [plot] if output.task == "multi_label" else [plot, _plot_log_roc(canvas, list(curves.values()))]


def _plot_log_roc(canvas: Canvas, overlays: list[CurveOverlay]) -> Plot:
    """Redraw the linear ROC curves of `canvas` with the FPR on a logarithmic y axis."""
    curves = [curve for overlay in overlays for _, curve in overlay]
    min_fpr = max(1e-4, 0.5 / max(curve.negative_count for curve in curves))
    # A good classifier's FPR stays below `min_fpr` up to a high TPR, so crop that empty range.
    min_tpr = min(curve.tpr[np.searchsorted(curve.fpr, min_fpr)] for curve in curves)
    left = max(edge for edge in (0, 0.5, 0.8, 0.9) if edge <= min_tpr)
    for axes, overlay in zip(canvas.axes, overlays, strict=True):
        axes.set(xticks=[left, round((left + 1) / 2, 2), 1], xlim=(left, 1 + 0.03 * (1 - left)))
        for line, (_, curve) in zip(axes.lines, overlay, strict=True):
            line.set_data(curve.tpr, curve.fpr)
        axes.texts[0].set(position=(0.03, 0.96), ha="left", va="top")
        set_log_scale(axes.yaxis, min_fpr, 1)
    _set_axis_labels(canvas, "Signal efficiency", "Background efficiency")
    caption = "The same curves with the background on a log axis. Lower is better."
    return canvas.render_plot("roc_log", "Signal against background efficiency", caption)


def _format_range(title: str, optional_values: list[float | None]) -> str:
    values = [value for value in optional_values if value is not None]
    limits = dict.fromkeys(f"{select(values):.3f}" for select in (min, max) if values)
    return f"{title} {' to '.join(limits)}" if limits else ""


def _set_axis_labels(canvas: Canvas, x_label: str, y_label: str) -> None:
    for axes in canvas.axes[-canvas.column_count :]:
        axes.set_xlabel(x_label)
    for axes in canvas.axes[:: canvas.column_count]:
        axes.set_ylabel(y_label)


def plot_confusion_matrices(output: OutputView) -> Plot | None:
    report, predictions = output.report, []
    for artifact in report.plotted_by_priority[:MAX_MATRICES]:
        if scores := output.read_class_scores(artifact):
            probabilities, labels, weights = scores
            predictions.append((artifact, probabilities.argmax(axis=1)))
    if not predictions:
        return None
    from sklearn.metrics import confusion_matrix

    class_count = probabilities.shape[1]
    classes = _select_most_confused(labels, predictions[0][1], class_count)
    names = [truncate_text(output.get_class_name(index), 16) for index in classes]
    # All other classes share one last index, which is drawn as a column but not as a row.
    matrix_indices = np.full(class_count, len(classes))
    matrix_indices[classes] = range(len(classes))
    name_length = max(map(len, names))
    left, bottom = 0.55 + 0.08 * name_length, 0.55 + 0.055 * name_length * (name_length > 2)
    rotation = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if name_length > 2 else {}
    canvas = Canvas(len(predictions), height=2.9, left=left, gap=0.25, bottom=bottom, max_width=3.6)
    for axes, (artifact, predicted) in zip(canvas.axes, predictions, strict=True):
        rows, columns = matrix_indices[labels], matrix_indices[predicted]
        matrix = confusion_matrix(
            rows, columns, labels=np.unique(matrix_indices), sample_weight=weights, normalize="true"
        )
        _draw_matrix(axes, matrix[: len(classes)])
        axes.set_xticks(np.arange(len(matrix)) + 0.5, [*names, "other"][: len(matrix)], **rotation)
        axes.set(title=wrap_title(report.format_label(artifact), 40), yticks=[])
    canvas.axes[0].set_yticks(np.arange(len(names)) + 0.5, names)
    caption = "Each row is a true class, and shows the percentage of its samples per predicted class."
    if class_count > len(classes):
        caption += f" Of the {class_count:,} classes, these {len(classes)} are the most often confused."
    return canvas.render_plot("confusion", "Confusion matrices", caption)


def _select_most_confused(labels: np.ndarray, predicted: np.ndarray, class_count: int) -> list[int]:
    if class_count <= MAX_MATRIX_CLASSES:
        return list(range(class_count))
    errors = np.column_stack([labels, predicted])[labels != predicted]
    pairs, counts = np.unique(errors, axis=0, return_counts=True)
    ranked_classes = pairs[np.argsort(-counts, kind="stable")].ravel().tolist()
    return list(dict.fromkeys([*ranked_classes, *range(class_count)]))[:MAX_MATRIX_CLASSES]


def _draw_matrix(axes: Axes, fractions: np.ndarray) -> None:
    axes.grid(False)
    axes.spines[:].set_visible(False)
    # The square root keeps small off-diagonal values visible.
    axes.pcolormesh(np.sqrt(fractions), cmap="Blues", vmin=0, vmax=1)
    axes.invert_yaxis()
    for row, column in np.argwhere(fractions >= 0.005):
        color = "white" if fractions[row, column] > 0.35 else TEXT_COLOR
        text = f"{100 * fractions[row, column]:.0f}"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=color, fontsize=8)
