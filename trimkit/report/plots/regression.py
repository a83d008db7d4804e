"""Plots of predicted against true values: regression targets, and the similarity scores of pairs."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from trimkit.core.results import Artifact
from trimkit.report.plots.canvas import (
    MUTED_COLOR,
    Canvas,
    Plot,
    create_legend,
    get_line_style,
    truncate_text,
)
from trimkit.report.report_data import OutputView
from trimkit.tasks.embedding import compute_cosines

MAX_ARTIFACTS = 3
MAX_TARGETS = 4
MAX_POINTS = 2000
HISTOGRAM_BIN_COUNT = 40


def _read_predictions(output: OutputView) -> list[tuple[Artifact, np.ndarray, np.ndarray]]:
    """Return the outputs and the targets of the artifacts to plot."""
    arrays = (
        (item, output.read_arrays(item, "outputs", "targets"))
        for item in output.report.plotted_by_priority[:MAX_ARTIFACTS]
    )
    return [(artifact, pair[0], pair[1]) for artifact, pair in arrays if pair and pair[0].size]


def _sample_rows(values: np.ndarray) -> np.ndarray:
    """Return up to `MAX_POINTS` rows, which are the same for arrays of equal length."""
    return values[np.random.default_rng(0).choice(len(values), min(len(values), MAX_POINTS), replace=False)]


def _draw_points(axes: Axes, x: np.ndarray, y: np.ndarray, color: str, layer_index: int) -> None:
    """Each layer has smaller markers, so that nearly equal files do not hide one another."""
    size = (7 if len(x) < 300 else 4.5) * 0.65**layer_index
    axes.plot(x, y, "o", markersize=size, markeredgewidth=0, alpha=0.6, color=color)


def plot_regression(output: OutputView) -> Plot | None:
    if not (predictions := _read_predictions(output)):
        return None
    target_count = output.count_columns(predictions[0][1])

    def sample_targets(values: np.ndarray) -> np.ndarray:
        return _sample_rows(values.reshape(-1, target_count)).astype(float)

    samples = [(item, sample_targets(outputs), sample_targets(true)) for item, outputs, true in predictions]
    _, predicted, true = samples[0]
    relative_errors = np.square(predicted - true).mean(axis=0) / np.maximum(true.var(axis=0), 1e-30)
    columns = sorted(np.argsort(-relative_errors, kind="stable")[:MAX_TARGETS].tolist())
    legend = create_legend(output.report, [artifact for artifact, *_ in samples])
    for line, (artifact, *_) in zip(legend, samples, strict=True):
        if (r2 := output.get_metrics(artifact).get("r2")) is not None:
            line.set_label(f"{line.get_label()} (R² {r2:.4f})")
    canvas = Canvas(
        3 * len(columns),
        height=2.6 if len(columns) < 3 else 2,
        column_count=3,
        legend=legend,
        left=0.95,
        gap=1.0,
        row_gap=0.45,
        label_offset=0.72,
    )
    for row, column in enumerate(columns):
        name = (
            output.label_names[column]
            if len(output.label_names) == target_count
            else f"Target {column}" * (target_count > 1)
        )
        series = [(get_line_style(output.report, item), x[:, column], y[:, column]) for item, x, y in samples]
        _draw_target(canvas.axes[3 * row : 3 * row + 3], truncate_text(name, 40), series)
    caption = f"Up to {MAX_POINTS:,} values of the test split, in the targets' units."
    caption += " A residual is the true minus the predicted value."
    if target_count > len(columns):
        caption += f" Of the {target_count:,} targets, these {len(columns)} have the lowest R²."
    return canvas.render_plot("regression", "Predicted against true, and residuals", caption)


def _format_tick(value: float, _: int) -> str:
    return EngFormatter(sep="").format_eng(value) if abs(value) >= 1e4 else f"{value:z.6g}"


def _draw_target(
    panels: list[Axes], name: str, series: list[tuple[dict[str, str], np.ndarray, np.ndarray]]
) -> None:
    """`series` holds the line style, the predictions and the targets of each artifact."""
    scatter_axes, residual_axes, histogram_axes = panels
    residuals = np.concatenate([true - predicted for _, predicted, true in series])
    edges = np.histogram_bin_edges(residuals[np.isfinite(residuals)], HISTOGRAM_BIN_COUNT)
    for layer_index, (style, predicted, true) in enumerate(series):
        _draw_points(scatter_axes, true, predicted, style["color"], layer_index)
        _draw_points(residual_axes, predicted, true - predicted, style["color"], layer_index)
        histogram_axes.stairs(np.histogram(true - predicted, edges)[0], edges, linewidth=1.4, **style)
    scatter_axes.plot(limits := [true.min(), true.max()], limits, color=MUTED_COLOR, linewidth=0.8)
    residual_axes.axhline(0, color=MUTED_COLOR, linewidth=0.8)
    scatter_axes.set(title=name, xlabel="True", ylabel="Predicted")
    residual_axes.set(xlabel="Predicted", ylabel="Residual")
    histogram_axes.set(xlabel="Residual", ylabel="Count")
    for axes in panels:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(_format_tick)


def plot_similarities(output: OutputView) -> Plot | None:
    if not (predictions := _read_predictions(output)):
        return None
    legend = create_legend(output.report, [artifact for artifact, *_ in predictions])
    canvas = Canvas(1, height=2.8, legend=legend)
    (axes,) = canvas.axes
    for layer_index, (artifact, pairs, scores) in enumerate(predictions):
        pairs, color = _sample_rows(pairs), get_line_style(output.report, artifact)["color"]
        cosines = compute_cosines(pairs[:, 0], pairs[:, 1])
        _draw_points(axes, _sample_rows(scores).ravel(), cosines.ravel(), color, layer_index)
    axes.set(xlabel="True similarity score", ylabel="Cosine similarity")
    return canvas.render_plot(
        "similarity",
        "Cosine similarity against the true score",
        f"Up to {MAX_POINTS:,} pairs of the test split.",
    )
