"""Runs a recipe's tasks in the calling process, because starting a worker takes longer than most tasks.

A recipe that needs a framework must need only one, and must run through `framework_process`.
"""

import contextlib
from unittest import mock

import trimkit
from trimkit.core import progress
from trimkit.pipeline import runner
from trimkit.stages.job import Job, import_task_function


class _InProcessExecutor:
    slot_count = 1

    def run(self, task, inputs, output, scratch, listener):
        if task.function != "report:run":  # Plots are slow, and are tested separately.
            progress.set_listener(listener)
            directories = {role: entry.directory for role, entry in inputs.items()}
            function, options_type = import_task_function(task.function)
            options = options_type.model_validate(task.options)
            job = Job(task.framework, options, directories, output, scratch)
            with job.use_device(task.device):
                function(job)
        return []

    def _do_nothing(self, *arguments):
        pass

    prepare = release = close = _do_nothing


@contextlib.contextmanager
def use_in_process_executor():
    with mock.patch.object(runner, "_create_executor_factory", lambda *_, **__: _InProcessExecutor):
        try:
            yield
        finally:
            progress.set_listener(lambda event: None)


def run_in_process(recipe, out, settings=()):
    with use_in_process_executor():
        return trimkit.run(recipe, out, settings, quiet=True)


def compress_in_process(model, data, out, **keywords):
    with use_in_process_executor():
        return trimkit.compress(model, data, out=out, quiet=True, **keywords)


def get_artifacts_by_name(results):
    """Return a run's artifacts by file name."""
    return {artifact["path"].rpartition("/")[2]: artifact for artifact in results["artifacts"]}
