"""The results table that is printed to the terminal."""

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trimkit.core.results import Artifact, Results
from trimkit.report.columns import (
    COLUMNS,
    IMBALANCE_FIELDS,
    ReportColumn,
    format_duration,
    format_size,
    select_columns,
)
from trimkit.report.eligibility import find_rejections
from trimkit.report.escaping import escape_unprintable
from trimkit.report.primary_metric import format_metric_name, get_primary_metric, list_primary_metrics
from trimkit.report.rows import (
    ReportRow,
    build_rows,
    format_branch,
    get_measurement,
    get_target,
    group_by,
    group_by_test_set,
    select_best_artifacts,
)

# In a narrow terminal, columns are dropped from the end of this list, and then the primary metric.
COLUMN_PRIORITY = [
    *("drop", "latency_ms", "mean_iou", *IMBALANCE_FIELDS, "rmse", "mae", "top5", "sparsity", "auc"),
    *("sqnr_db", "agreement", "cosine", "integer_share", "compressed_bytes"),
]
MAX_NAME_WIDTH = 24
COLUMN_GAP = 2
MAX_LISTED_REJECTION_COUNT = 5


def print_table(results: Results, console: Console) -> None:
    """Print one row per artifact, or the mean and standard deviation over seeds."""
    rows = build_rows(results["artifacts"])
    if not rows:
        return
    name_width = min(MAX_NAME_WIDTH, max(cell_len(text) for text in ["Model", *map(_format_name, rows)]))
    target_width = max(cell_len(_format_target(row)) for row in rows)
    max_width = console.width - name_width - target_width - COLUMN_GAP
    widths = _fit_columns(select_columns(rows, results["classes"]), rows, max_width)
    for title, branch_rows in group_by(rows, lambda row: format_branch(row.first)).items():
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, COLUMN_GAP - 1), pad_edge=False)
        table.add_column("Model", min_width=name_width, max_width=name_width, overflow="fold")
        table.add_column("File", min_width=target_width, no_wrap=True)
        for column, width in widths.items():
            table.add_column(column.title, justify="right", min_width=width, no_wrap=True)
        for row in branch_rows:
            values = [_format_cell(column, row) for column in widths]
            cells = [_format_name(row), _format_target(row), *values]
            table.add_row(*map(Text, cells), style="yellow" if row.violations else None)
        console.print()
        if title:
            console.print(Text(escape_unprintable(title), style="bold"))
        console.print(table)
    console.print()
    if (seed_count := max(len(row.artifacts) for row in rows)) > 1:
        console.print(Text(f"Mean ± standard deviation over {seed_count} seeds.", style="dim"))
    if (output_count := max(len(row.first.get("outputs", {})) for row in rows)) > 1:
        console.print(Text(f"Each figure is the worst of {output_count} outputs.", style="dim"))
    if any(row.violations for row in rows):
        console.print(Text("! does not meet the requirements.", style="yellow"))
    _print_recommendations(results["artifacts"], console)


def _format_name(row: ReportRow) -> str:
    return escape_unprintable(row.first["model"]) + (" !" if row.violations else "")


def _format_target(row: ReportRow) -> str:
    return escape_unprintable(" ".join(dict.fromkeys(get_target(row.first))))


def _format_cell(column: ReportColumn, row: ReportRow) -> str:
    return column.format_mean(row) + column.format_std(row) or "-"


def _fit_columns(
    columns: list[ReportColumn], rows: list[ReportRow], max_width: int
) -> dict[ReportColumn, int]:
    """Return the widths of the highest-priority columns that fit into `max_width`."""
    first_metric, *other_metrics = list_primary_metrics([row.first for row in rows]) or ["accuracy"]
    priority = ["bytes", first_metric, *COLUMN_PRIORITY[:2], *other_metrics, *COLUMN_PRIORITY[2:]]
    widths = {
        column: max(len(column.title), *(len(_format_cell(column, row)) for row in rows))
        for column in columns
        if column.field in priority
    }
    while len(widths) > 1 and sum(widths.values()) + COLUMN_GAP * len(widths) > max_width:
        del widths[max(widths, key=lambda column: priority.index(column.field))]
    return widths


def _print_recommendations(artifacts: list[Artifact], console: Console) -> None:
    test_sets = group_by_test_set(artifacts)
    if len(test_sets) > 1:
        console.print(Text("The test data differ between these files, so they are not ranked together."))
    elif len(artifacts) > 1:
        for title, artifact in select_best_artifacts(artifacts):
            details = [format_size(artifact["bytes"])]
            if artifact["latency_ms"] is not None:
                details.append(format_duration(artifact["latency_ms"]))
            metric = get_primary_metric(artifact)
            if metric and (value := get_measurement(artifact, metric)) is not None:
                name = "" if metric == "accuracy" else f"{format_metric_name(metric)} "
                details.append(name + COLUMNS[metric].format_value(value))
            text = f"{escape_unprintable(artifact['path'])} ({', '.join(details)})"
            console.print(Text.assemble((f"{title}: ", "bold"), text), soft_wrap=True)
    rejections = [item for test_set in test_sets for item in find_rejections(test_set).items()]
    for path, reason in rejections[:MAX_LISTED_REJECTION_COUNT]:
        text = escape_unprintable(f"Not recommended: {path} ({reason})")
        console.print(Text(text, style="yellow"), soft_wrap=True)
    if (remaining_count := len(rejections) - MAX_LISTED_REJECTION_COUNT) > 0:
        console.print(Text(f"Not recommended: {remaining_count} more.", style="yellow"))
