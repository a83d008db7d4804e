"""Writes report.html, its plots and results.csv."""

import base64
import functools
import importlib
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from trimkit.core.results import SCALAR_METRICS, ModelNode, Results
from trimkit.report import columns, recommendation
from trimkit.report.plots import breakdown, class_curves, models, sections, synthetic
from trimkit.report.plots.canvas import Canvas, Plot, use_report_style
from trimkit.report.plots.search import plot_candidates
from trimkit.report.plots.tradeoff import plot_tradeoff
from trimkit.report.primary_metric import format_metric_name
from trimkit.report.report_data import ReportData
from trimkit.report.rows import format_branch, group_by
from trimkit.report.snippets import generate_snippet
from trimkit.report.spreadsheet import write_csv

PLOT_NAMES = [
    *("tradeoff", "search", "output_errors", *sections.SECTION_PLOT_NAMES, "training"),
    *("weights", "sensitivity", "outputs", "synthetic", "tsne"),
]
REPORT_FILE_NAMES = ["report.html", "results.csv", *(f"{name}.png" for name in PLOT_NAMES)]


def preload_resources() -> None:
    """Compile the template, and load scikit-learn, the fonts and the PNG writer, before `write_report`."""
    importlib.import_module("sklearn.metrics")
    _load_template()
    with use_report_style():
        Canvas(1, height=0.5).render_plot("", "", "")


def write_report(results: Results, run_directory: Path, output_directory: Path) -> None:
    """Write the report into the empty `output_directory`. `results` has paths relative to `run_directory`."""
    report = ReportData(results, run_directory)
    with use_report_style():
        output_sections = sections.build_output_sections(report)
        optional_plots = [
            plot_tradeoff(report),
            plot_candidates(report),
            breakdown.plot_output_errors(report),
            *(plot for section in output_sections for plot in section.plots),
            models.plot_training(report),
            models.plot_weights(report),
            models.plot_sensitivity(report),
            models.plot_outputs(report),
            synthetic.plot_images(report),
            synthetic.plot_features(report),
        ]
    plots = {plot.name: plot for plot in optional_plots if plot}
    page = _load_template().render(
        report=report,
        results=results,
        recommendations=recommendation.build_recommendations(report),
        requirements=recommendation.format_requirements(report),
        columns=columns.select_columns(report.rows, results["classes"]),
        plots=plots,
        sections=output_sections,
        graph=_group_by_parent(results["graph"]),
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, plot in plots.items():
        (output_directory / f"{name}.png").write_bytes(plot.png)
    write_csv(report, output_directory / "results.csv")
    (output_directory / "report.html").write_text(page, encoding="utf-8", errors="backslashreplace")


@functools.cache
def _load_template() -> Template:
    loader = PackageLoader("trimkit.report")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    filters = [columns.format_size, columns.format_duration, columns.format_count, columns.format_significant]
    environment.filters.update({function.__name__: function for function in filters})
    environment.globals.update(
        format_branch=format_branch,
        generate_snippet=generate_snippet,
        to_data_url=_to_data_url,
        format_metric_name=format_metric_name,
        efficiencies=class_curves.SIGNAL_EFFICIENCIES,
        output_fields=set(SCALAR_METRICS) - {"custom", "kl", "top5"},
        all_columns=columns.COLUMNS,
    )
    return environment.get_template("report.html")


def _to_data_url(plot: Plot) -> str:
    return f"data:image/png;base64,{base64.b64encode(plot.png).decode()}"


def _group_by_parent(graph: list[ModelNode]) -> dict[str | None, list[ModelNode]]:
    """Return the stage graph as a tree by parent. A parent that is not listed becomes a root."""
    nodes = {node["name"]: node for node in graph}
    for node in graph:
        if node["parent"] is not None:
            nodes.setdefault(node["parent"], {"name": node["parent"], "stage": "", "parent": None})
    return group_by(nodes.values(), lambda node: node["parent"])
