"""Shared plot style and layout. Text layout dominates render time, so margins are fixed and ticks few."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from matplotlib import rc_context, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator
from PIL import Image

from trimkit.core.results import Artifact
from trimkit.report.escaping import escape_unprintable
from trimkit.report.report_data import ReportData
from trimkit.report.rows import get_target, get_variant, group_by

FIGURE_WIDTH = 11.0
TITLE_HEIGHT = 0.45
DPI = 120
TEXT_COLOR, MUTED_COLOR = "#1f2933", "#9aa5b1"
COLORS = [
    *("#2563eb", "#ea7a0c", "#0f9d6b", "#d6336c", "#7c3aed"),
    *("#0aa5c4", "#8d5a3b", "#a3a300", "#e879d9", "#52606d"),
]
LINE_STYLES = ["-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (9, 3))]
MARKERS = "os^Dv<"
RC_PARAMS = {
    "text.parse_math": False,  # A `$` in a class name is a dollar sign.
    "font.size": 9.5,
    "text.color": TEXT_COLOR,
    "axes.titlesize": 10,
    "axes.titley": 1.0,
    "axes.titlelocation": "left",
    "axes.edgecolor": MUTED_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ecf0",
    "xtick.bottom": False,
    "ytick.left": False,
    "lines.linewidth": 1.4,
}


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    png: bytes


@contextmanager
def use_report_style() -> Iterator[None]:
    """Draw in the report's style, whatever the user's matplotlib settings are."""
    defaults = {key: rcParamsDefault[key] for key in rcParamsDefault if not key.startswith("backend")}
    with rc_context(defaults | RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def truncate_text(text: str, max_length: int) -> str:
    """Elide the middle of `text`, because names usually differ at their ends."""
    text = escape_unprintable(text)
    head_length = (max_length - 1) // 2
    return text if len(text) <= max_length else f"{text[:head_length]}…{text[head_length + 1 - max_length :]}"


def wrap_title(text: str, max_length: int) -> str:
    """Wrap a panel's title to at most two lines of `max_length` characters."""
    first, *rest = textwrap.wrap(escape_unprintable(text), max_length, break_on_hyphens=False) or [""]
    return "\n".join([first, truncate_text(" ".join(rest), max_length)]).strip()


def get_line_style(report: ReportData, artifact: Artifact) -> dict[str, Any]:
    """Return the color of the artifact's model and the line style of its framework and format."""
    variants = list(group_by(report.plotted, get_variant))
    color = (
        COLORS[variants.index(get_variant(artifact))] if get_variant(artifact) in variants else MUTED_COLOR
    )
    return {"color": color, "linestyle": LINE_STYLES[get_target_index(report, artifact)]}


def get_target_index(report: ReportData, artifact: Artifact) -> int:
    return report.targets.index(get_target(artifact)) % len(LINE_STYLES)


def create_legend(report: ReportData, artifacts: list[Artifact]) -> list[Line2D]:
    return [
        Line2D([], [], label=report.format_label(artifact), **get_line_style(report, artifact))
        for artifact in artifacts
    ]


def set_log_scale(axis: Axis, low: float, high: float, format_tick: Any = "{:g}".format) -> None:
    """Set a log scale from `low` to `high`, with at most six round ticks."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log", f"{axis.axis_name}lim": (low, high)})
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7)):
        ticks = [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
        if len(ticks) >= 3:
            axis.set_major_locator(FixedLocator(ticks[::-1][:: math.ceil(len(ticks) / 6)][::-1]))
            break
    else:
        axis.set_major_locator(MaxNLocator(4))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: re.sub(r"\.0+\b", "", format_tick(value))))


class Canvas:
    """A grid of panels above a legend. Lengths are in inches."""

    def __init__(
        self,
        panel_count: int,
        *,
        height: float,
        column_count: int | None = None,
        legend: list[Line2D] | None = None,
        left: float = 0.8,
        gap: float = 0.9,
        row_gap: float = 0,
        label_offset: float = 0.56,
        bottom: float = 0.55,
        max_width: float = FIGURE_WIDTH,
    ) -> None:
        self.column_count = column_count = column_count or panel_count
        row_count = math.ceil(panel_count / column_count)
        legend = legend or []
        labels = [truncate_text(line.get_label(), 72) for line in legend]
        legend_columns = max(1, int(FIGURE_WIDTH / (0.75 + 0.073 * max(map(len, labels), default=0))))
        footer = bottom + 0.1 * bool(legend) + 0.215 * math.ceil(len(legend) / legend_columns)
        figure_height = row_count * (height + TITLE_HEIGHT + row_gap) - row_gap + footer
        width = min(max_width, (FIGURE_WIDTH - left - 0.25 - gap * (column_count - 1)) / column_count)
        self.figure = Figure((FIGURE_WIDTH, figure_height), DPI)
        self.axes: list[Axes] = []
        for row, column in (divmod(panel, column_count) for panel in range(panel_count)):
            x = left + column * (width + gap)
            y = figure_height - (row + 1) * (height + TITLE_HEIGHT) - row * row_gap
            bounds = (x / FIGURE_WIDTH, y / figure_height, width / FIGURE_WIDTH, height / figure_height)
            axes = self.figure.add_axes(bounds)
            axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
            # Without explicit coordinates, matplotlib measures every tick label a second time.
            axes.xaxis.set_label_coords(0.5, -0.3 / height)
            axes.yaxis.set_label_coords(-label_offset / width, 0.5)
            self.axes.append(axes)
        if legend:
            self.figure.legend(
                legend, labels, loc="lower center", ncols=legend_columns, frameon=False, handlelength=2.8
            )

    def render_plot(self, name: str, title: str, caption: str) -> Plot:
        renderer = FigureCanvasAgg(self.figure)
        renderer.draw()
        pixels = Image.frombuffer("RGBA", renderer.get_width_height(), renderer.buffer_rgba()).convert("RGB")
        png = io.BytesIO()
        pixels.save(png, "png", compress_level=2)
        return Plot(name, title, caption, png.getvalue())
