"""A task is plain data: a function name, JSON options and input tasks. Its result is one directory."""

from dataclasses import dataclass, field
from typing import Any

from trimkit.adapters import get_frameworks
from trimkit.options.stages import DeviceName


@dataclass(frozen=True, eq=False)
class Task:
    function: str
    """`module:name` within `trimkit.stages`."""
    label: str
    options: dict[str, Any] = field(default_factory=dict)
    """The JSON form of a model from `trimkit.options.jobs`."""
    inputs: dict[str, Task] = field(default_factory=dict)
    framework: str | None = None
    """The name of the adapter that it needs, if any."""
    files: tuple[str, ...] = ()
    """User files and directories in `options`. The cache key covers their content, not their paths."""
    extra_inputs: dict[str, str] = field(default_factory=dict)
    """Input directories that no task produces. Not part of the cache key."""
    original_factory: str | None = None
    """The recipe's `model.factory`. Not part of the cache key, because the inputs hold a copy of the code."""
    device: DeviceName = "cpu"
    """Part of the cache key. It is `auto` only if a GPU exists."""
    is_local: bool = False
    """Whether it must run on the machine that started the run."""
    is_exclusive: bool = False
    """Whether it measures time, and therefore runs last, on one thread, with no concurrent task."""
    is_isolated: bool = False
    """Whether it may import any framework, and therefore runs in a single-use process."""
    timeout_seconds: float | None = None
    """If set, it runs with no concurrent task, and gets its remaining time as the option of this name."""
    has_run_timeout: bool = False
    """Whether `timeout_seconds` bounds the whole run, and is divided among the tasks that have it."""

    @property
    def worker_framework(self) -> str | None:
        """The framework that its worker imports. None selects the file worker, which imports no framework."""
        return (
            self.framework if self.framework and get_frameworks()[self.framework].top_level_modules else None
        )
