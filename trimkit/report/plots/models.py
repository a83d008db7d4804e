"""Plots of training history, weights, layer sensitivity and quantization error."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from trimkit.core.results import Artifact
from trimkit.report.columns import format_count
from trimkit.report.plots.canvas import (
    MUTED_COLOR,
    Canvas,
    Plot,
    create_legend,
    get_line_style,
    set_log_scale,
    truncate_text,
    wrap_title,
)
from trimkit.report.primary_metric import format_metric_name
from trimkit.report.report_data import OutputView, ReportData
from trimkit.report.rows import deduplicate, get_variant

MAX_TRAINING_PANELS = 4
MAX_SENSITIVITY_BARS = 10
MAX_SCATTER_PANELS = 3
MAX_SCATTER_POINTS = 3000


def _list_epoch_values(epoch: Mapping[str, Any]) -> dict[str, float]:
    """Return the measured values of an `EpochRecord`, by the title of their panel."""
    values = {"Training loss": epoch["loss"], "Validation loss": epoch["validation_loss"]}
    if (accuracy := epoch.get("validation_accuracy")) is not None:
        values["Validation accuracy (%)"] = 100 * accuracy
    for name, value in epoch.get("validation_metrics", {}).items():
        if name != "accuracy":
            values[f"Validation {format_metric_name(name)}"] = value
    return {title: value for title, value in values.items() if value is not None}


def plot_training(report: ReportData) -> Plot | None:
    # A model's formats, and the models quantized from it, repeat one history.
    trained = [artifact for artifact in report.plotted if artifact["history"]]
    artifacts = deduplicate(trained, lambda artifact: str(artifact["history"]))
    histories = [list(map(_list_epoch_values, artifact["history"])) for artifact in artifacts]
    titles = list(dict.fromkeys(title for history in histories for title in history[0]))[:MAX_TRAINING_PANELS]
    if not titles:
        return None
    canvas = Canvas(len(titles), height=2.4, legend=create_legend(report, artifacts), gap=0.7)
    for axes, title in zip(canvas.axes, titles, strict=True):
        for artifact, history in zip(artifacts, histories, strict=True):
            epochs = [epoch["epoch"] for epoch in artifact["history"]]
            values = np.array([epoch.get(title) for epoch in history], dtype=float)
            marker = "o" if len(epochs) < 4 else ""
            axes.plot(epochs, values, marker=marker, **get_line_style(report, artifact))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axes.set(title=wrap_title(title, 100 // len(titles)), xlabel="Epoch")
    return canvas.render_plot("training", "Training", "After each epoch. Training never sees the test split.")


def plot_weights(report: ReportData) -> Plot | None:
    histograms = [(item, histogram) for item in report.plotted if (histogram := item["weight_histogram"])]
    if not histograms:
        return None
    artifacts = [artifact for artifact, _ in histograms]
    canvas = Canvas(2, height=2.7, legend=create_legend(report, artifacts))
    histogram_axes, sparsity_axes = canvas.axes
    # Overlaid histograms are hard to distinguish, so draw only one per model.
    for artifact, histogram in deduplicate(histograms, lambda pair: get_variant(pair[0])):
        counts = [*histogram["counts"], histogram["counts"][-1]]
        histogram_axes.step(histogram["edges"], counts, where="post", **get_line_style(report, artifact))
    for artifact in artifacts:
        percentages = [100 * layer["sparsity"] for layer in artifact["layers"]]
        style = get_line_style(report, artifact)
        sparsity_axes.plot(range(1, len(percentages) + 1), percentages, marker=".", clip_on=False, **style)
    max_count = max(max(histogram["counts"]) for _, histogram in histograms)
    set_log_scale(histogram_axes.yaxis, 0.7, 2 * max(max_count, 1), format_count)
    histogram_axes.set(title="Weights", xlabel="Value", ylabel="Count")
    sparsity_axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    sparsity_axes.set(title="Sparsity by layer", ylim=(0, 100))
    sparsity_axes.set(xlabel="Layer, from the input", ylabel="Zeros (%)")
    caption = "Read from the files. Pruned weights make a spike at zero."
    return canvas.render_plot("weights", "Weights and sparsity", caption)


def plot_sensitivity(report: ReportData) -> Plot | None:
    measured = [artifact for artifact in report.plotted_by_priority if artifact["sensitivity"]]
    artifacts = deduplicate(measured, lambda artifact: (get_variant(artifact), artifact["framework"]))[:2]
    if not artifacts:
        return None
    bar_count = min(MAX_SENSITIVITY_BARS, max(len(artifact["sensitivity"]) for artifact in artifacts))
    names = [layer["layer"] for artifact in artifacts for layer in artifact["sensitivity"]]
    name_length = max(len(truncate_text(name, 28)) for name in names)
    margin = 0.5 + 0.075 * name_length
    canvas = Canvas(len(artifacts), height=0.3 + 0.24 * bar_count, left=margin, gap=margin)
    for axes, artifact in zip(canvas.axes, artifacts, strict=True):
        layers = sorted(artifact["sensitivity"], key=lambda layer: -layer["harm_share"])[:bar_count]
        color = get_line_style(report, artifact)["color"]
        colors = [MUTED_COLOR if layer["left_float"] else color for layer in layers]
        axes.barh(range(len(layers)), [100 * layer["harm_share"] for layer in layers], 0.7, color=colors)
        axes.set_yticks(range(len(layers)), [truncate_text(layer["layer"], 28) for layer in layers])
        axes.yaxis.grid(False)
        axes.set(title=wrap_title(report.format_label(artifact), 40), ylim=(bar_count - 0.4, -0.6))
        axes.set_xlabel("Fraction of the total sensitivity (%)")
    caption = "The layers whose quantization changes the output most. Gray ones stayed in float."
    return canvas.render_plot("sensitivity", "Sensitivity", caption)


def plot_outputs(report: ReportData) -> Plot | None:
    artifacts = report.plotted_by_priority

    def get_lowest_sqnr(output: OutputView) -> float:
        values = (output.get_metrics(artifact).get("sqnr_db") for artifact in artifacts)
        return min((value for value in values if value is not None), default=np.inf)

    output = min(report.outputs, key=get_lowest_sqnr)
    pairs = [(item, *values) for item in artifacts if (values := _sample_output_pairs(output, item))]
    if not pairs:
        return None
    legend = create_legend(report, [artifact for artifact, *_ in pairs])
    canvas = Canvas(min(len(pairs), MAX_SCATTER_PANELS) + 1, height=2.4, legend=legend, gap=0.8)
    *scatter_axes, error_axes = canvas.axes
    for axes, (artifact, expected, actual) in zip(scatter_axes, pairs, strict=False):
        color = get_line_style(report, artifact)["color"]
        axes.plot(expected, actual, ".", markersize=2, alpha=0.5, color=color)
        axes.plot(limits := [expected.min(), expected.max()], limits, color=MUTED_COLOR, linewidth=0.8)
        title = wrap_title(report.format_label(artifact), 100 // len(canvas.axes))
        axes.set(title=title, xlabel="Float output")
        axes.set_ylabel(truncate_text(f"{artifact['precision']} output", 24))
    max_error = max(float(np.abs(actual - expected).max()) for _, expected, actual in pairs) or 1
    for artifact, expected, actual in pairs:
        counts, edges = np.histogram(actual - expected, 51, (-max_error, max_error))
        error_axes.step((edges[1:] + edges[:-1]) / 2, counts, where="mid", **get_line_style(report, artifact))
    set_log_scale(error_axes.yaxis, 0.7, MAX_SCATTER_POINTS, format_count)
    error_axes.xaxis.set_major_locator(MaxNLocator(3, symmetric=True, steps=[1, 2, 5, 10]))
    error_axes.set(title="Difference", xlabel="Quantized minus float", ylabel="Count")
    caption = f"Up to {MAX_SCATTER_POINTS:,} output values of the test split. The diagonal is zero error."
    if len(report.outputs) > 1:
        caption += f" The output is {output.name}, which has the lowest SQNR."
    return canvas.render_plot("outputs", "Float against quantized outputs", caption)


def _sample_output_pairs(output: OutputView, artifact: Artifact) -> tuple[np.ndarray, np.ndarray] | None:
    """Return output values of the float parent and of `artifact`, at the same random indices."""
    parent = output.report.find_related(artifact, artifact["float_parent"])
    if parent is None or artifact["precision"] == "float32":
        return None
    expected, actual = (output.read_arrays(item, "outputs") for item in (parent, artifact))
    if not expected or not actual or expected[0].shape != actual[0].shape:
        return None
    size = expected[0].size
    indices = np.random.default_rng(0).choice(size, min(size, MAX_SCATTER_POINTS), replace=False)
    values = np.array([expected[0].flat[indices], actual[0].flat[indices]], dtype=float)
    values = values[:, np.isfinite(values).all(axis=0)]
    return (values[0], values[1]) if values.size else None
