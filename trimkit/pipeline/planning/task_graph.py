"""A run's tasks and planned files. Equal tasks are deduplicated, so a sweep runs common stages once."""

import json
from dataclasses import dataclass, field

from trimkit.adapters import Framework
from trimkit.pipeline.planning.task import Task
from trimkit.pipeline.recipe.lineage import Lineage, RecipeModel


@dataclass(frozen=True)
class PlannedArtifact:
    """One model file to write, and the tasks that produce and measure it."""

    lineage: Lineage
    model: RecipeModel
    framework: Framework
    format: str
    tasks: dict[str, Task]
    """By role. Always `export`; optionally `model`, `data`, `plan`, `samples`, `vela`, `micro`, `outputs`,
    `score`, `latency` and `baseline` (the baseline model's outputs). `hub_files` and `hub_float`
    make the directory of `formats: [huggingface]`. A `search` task also has the roles `model`, `plan` and
    `export`."""

    @property
    def path(self) -> str:
        parts = (
            self.lineage.recipe.subdirectory,
            self.framework.name,
            self.model.name + self.framework.formats[self.format],
        )
        return "/".join(filter(None, parts))


@dataclass
class TaskGraph:
    artifacts: list[PlannedArtifact] = field(default_factory=list)
    lineages: list[Lineage] = field(default_factory=list)
    _tasks: dict[str, Task] = field(default_factory=dict)

    @property
    def tasks(self) -> list[Task]:
        """In topological order."""
        return list(self._tasks.values())

    @property
    def uses_gpu(self) -> bool:
        return any(task.device != "cpu" for task in self.tasks)

    def add_task(self, task: Task) -> Task:
        inputs = {name: id(source) for name, source in task.inputs.items()}
        identity = json.dumps(
            [task.function, task.framework, task.device, task.options, inputs], sort_keys=True
        )
        return self._tasks.setdefault(identity, task)
