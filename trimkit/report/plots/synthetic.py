"""Plots of the synthetic samples of data-free quantization, and of their features' t-SNE embedding."""

import math

import numpy as np
from matplotlib.lines import Line2D
from threadpoolctl import threadpool_limits

from trimkit.core.results import Artifact
from trimkit.report.plots.canvas import COLORS, FIGURE_WIDTH, Canvas, Plot, truncate_text, wrap_title
from trimkit.report.report_data import ReportData
from trimkit.report.rows import deduplicate, get_variant

MAX_MODELS = 4
MAX_GRID_ROWS = 6
MAX_TSNE_SAMPLES = 300
FEATURE_DEPTHS = ("shallow", "deep")


def _select_artifacts(report: ReportData) -> list[Artifact]:
    return deduplicate((item for item in report.plotted if item["synthetic"]), get_variant)[:MAX_MODELS]


def _select_frequent_classes(labels: np.ndarray) -> list[int]:
    classes, counts = np.unique(labels, return_counts=True)
    return sorted(classes[np.argsort(-counts, kind="stable")][: len(COLORS)].tolist())


def plot_images(report: ReportData) -> Plot | None:
    grids = [
        (artifact, *_tile_images(*arrays))
        for artifact in _select_artifacts(report)
        if (arrays := report.read_arrays(artifact["synthetic"], "images", "labels")) and arrays[0].ndim == 4
    ]
    if not grids:
        return None
    width = min(6.5, FIGURE_WIDTH / len(grids) - 0.5)
    height = float(np.clip(max(width * len(pixels) / pixels.shape[1] for _, pixels, _ in grids), 1, 4.5))
    canvas = Canvas(len(grids), height=height, left=0.7, gap=0.25, bottom=0.85, max_width=width)
    for axes, (artifact, pixels, classes) in zip(canvas.axes, grids, strict=True):
        axes.imshow(pixels, interpolation="nearest")
        centers = (np.arange(len(classes)) + 0.5) * pixels.shape[1] / len(classes)
        names = [truncate_text(report.get_class_name(index), 12) for index in classes]
        axes.set_xticks(centers, names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set(title=wrap_title(report.format_label(artifact), 40), yticks=[], frame_on=False)
        axes.grid(False)
    caption = "Made from the model alone. A column is a class, and each image has its contrast stretched."
    return canvas.render_plot("synthetic", "Synthetic images", caption)


def _tile_images(images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, list[int]]:
    classes = _select_frequent_classes(labels)
    row_count = min(MAX_GRID_ROWS, int(np.bincount(labels).max()))
    stride = math.ceil(max(images.shape[1:3]) / 96)
    images = images[:, ::stride, ::stride, : 3 if images.shape[3] >= 3 else 1]
    height, width = images.shape[1:3]
    tiles = np.ones((row_count, height + 2, len(classes), width + 2, 3))
    for column, label in enumerate(classes):
        for row, image in enumerate(images[labels == label][:row_count]):
            low, high = np.percentile(image, [1, 99])
            tiles[row, 1:-1, column, 1:-1] = np.clip((image - low) / ((high - low) or 1), 0, 1)
    return tiles.reshape(row_count * (height + 2), -1, 3), classes


def plot_features(report: ReportData) -> Plot | None:
    loaded = [
        (artifact, arrays)
        for artifact in _select_artifacts(report)
        if (arrays := report.read_arrays(artifact["synthetic"], "labels", *FEATURE_DEPTHS))
        and len(arrays[0]) >= 4
    ]
    if not loaded:
        return None
    classes = _select_frequent_classes(np.concatenate([labels for _, (labels, *_) in loaded]))
    legend = [
        Line2D([], [], color=color, linestyle="", marker="o", label=report.get_class_name(index))
        for index, color in zip(classes, COLORS, strict=False)
    ]
    column_count = max(2, len(loaded))
    canvas = Canvas(
        2 * len(loaded), height=2.6, column_count=column_count, legend=legend, left=0.3, gap=0.3, bottom=0.1
    )
    for column, (artifact, (labels, *features)) in enumerate(loaded):
        shuffled = np.random.default_rng(0).permutation(len(labels))
        indices = shuffled[np.isin(labels[shuffled], classes)][:MAX_TSNE_SAMPLES]
        colors = [COLORS[classes.index(label)] for label in labels[indices]]
        panels = canvas.axes[column :: len(loaded)]
        for axes, depth, values in zip(panels, FEATURE_DEPTHS, features, strict=True):
            axes.scatter(*_compute_tsne(values[indices]).T, s=12, c=colors, linewidths=0)
            title = wrap_title(f"{report.format_label(artifact)}: {depth} features", 44)
            axes.set(title=title, xticks=[], yticks=[])
    caption = "t-SNE of the synthetic samples. As with real data, only deep features should cluster by class."
    return canvas.render_plot("tsne", "Features by class", caption)


def _compute_tsne(values: np.ndarray) -> np.ndarray:
    if len(values) < 4:
        return np.zeros((len(values), 2))
    from sklearn.manifold import TSNE

    embedding = TSNE(perplexity=min(30, (len(values) - 1) / 3), max_iter=400, init="random", random_state=0)
    # With so few points, synchronization costs more than threads save.
    with threadpool_limits(1):
        return embedding.fit_transform(values.reshape(len(values), -1))
