"""The argument of every task function."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, get_args, get_type_hints

from trimkit.adapters import Framework, get_frameworks
from trimkit.adapters.protocols.provider import FloatModel
from trimkit.options.base import Options
from trimkit.options.stages import DeviceName


@dataclass(frozen=True)
class Job[JobOptions: Options = Options]:
    """A task's options, read-only input directories and output directory."""

    framework: str | None
    options: JobOptions
    inputs: dict[str, Path]
    output_directory: Path
    scratch_directory: Path
    """For checkpoints: survives a crash, and is removed when the task completes."""

    @property
    def adapter(self) -> Framework:
        assert self.framework is not None
        return get_frameworks()[self.framework]

    def write_json(self, name: str, value: Any) -> None:
        (self.output_directory / name).write_text(json.dumps(value), encoding="utf-8")

    def use_device(self, name: DeviceName) -> AbstractContextManager[None]:
        """Return the context in which the task function must run."""
        return nullcontext() if name == "cpu" else self.adapter.device.use_device(name)

    def load_model(self, name: str = "model") -> FloatModel:
        """Load a fresh copy of an input model."""
        return self.adapter.provider.load_model(self.inputs[name])


def import_task_function(reference: str) -> tuple[Callable[[Job[Any]], None], type[Options]]:
    """Return the function `module:name` of this package, and the options type in its `job` annotation."""
    module, _, name = reference.partition(":")
    function = getattr(import_module(f"trimkit.stages.{module}"), name)
    (options_type,) = get_args(get_type_hints(function)["job"]) or (Options,)
    return function, options_type
