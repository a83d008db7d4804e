"""Progress bars on a terminal, and a log line per slow task."""

import contextlib
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from trimkit.report.escaping import escape_unprintable

MIN_LOGGED_SECONDS = 0.5
HEARTBEAT_SECONDS = 15
"""The interval between progress log lines when the output is not a terminal."""


class TaskProgress:
    """The progress bar of one running task."""

    def __init__(self, display: ProgressDisplay, label: str) -> None:
        self._display, self.label = display, escape_unprintable(label)
        self.bar = display.bars.add_task(self.label, total=None, text="")
        self.start_time = self._last_log_time = time.monotonic()
        self.is_cached = False

    def update_progress(self, completed: float, total: float, text: str) -> None:
        self._display.bars.update(self.bar, completed=completed, total=total, text=escape_unprintable(text))
        if self._display.bars.disable and time.monotonic() - self._last_log_time > HEARTBEAT_SECONDS:
            self._last_log_time = time.monotonic()
            self._display.print_line(
                f"{self.label}: {completed / (total or 1):.0%}", escape_unprintable(text)
            )


class ProgressDisplay:
    def __init__(self, console: Console, total: int) -> None:
        self.console = console
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TimeElapsedColumn(),
            TextColumn("{task.fields[text]}", markup=False, style="dim"),
            console=console,
            transient=True,
            refresh_per_second=5,
            disable=not (console.is_terminal or console.is_jupyter) or console.quiet,
        )
        self._overall_bar = self.bars.add_task("all tasks", total=total, text="")
        self._run_count, self._cached_count, self._task_count = 0, 0, total
        self._lock = threading.Lock()

    def add_cached_tasks(self, count: int) -> None:
        self._cached_count += count
        self._update_overall_bar()

    @property
    def summary(self) -> str:
        return (
            f"{self._run_count} task{'s' * (self._run_count != 1)} run, {self._cached_count} from the cache"
        )

    @property
    def _counter_text(self) -> str:
        return f"{self._run_count + self._cached_count}/{self._task_count}"

    def _update_overall_bar(self) -> None:
        self.bars.update(
            self._overall_bar, completed=self._run_count + self._cached_count, text=self._counter_text
        )

    def print_line(self, text: str, detail: str) -> None:
        line = Text.assemble((f"[{self._counter_text}] ", "dim"), text, (f" {detail}", "dim"))
        self.console.print(line, soft_wrap=True)

    @contextlib.contextmanager
    def track_task(self, label: str) -> Iterator[TaskProgress]:
        task_progress = TaskProgress(self, label)
        try:
            yield task_progress
        finally:
            self.bars.remove_task(task_progress.bar)
        with self._lock:
            self._cached_count += task_progress.is_cached
            self._run_count += not task_progress.is_cached
            self._update_overall_bar()
            seconds, is_last = (
                time.monotonic() - task_progress.start_time,
                self._run_count + self._cached_count == self._task_count,
            )
            if not task_progress.is_cached and (seconds > MIN_LOGGED_SECONDS or is_last):
                self.print_line(task_progress.label, f"{seconds:.1f} s")
