"""Runs a recipe document and writes its output directory."""

import functools
import uuid
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from rich.console import Console
from rich.text import Text

from trimkit.core.errors import InputError, RequirementError, StageError, TrimkitError, summarize_error
from trimkit.core.results import FORMAT_VERSION, Results, Run
from trimkit.options.jobs import CacheKeyJobOptions
from trimkit.pipeline.cache.store import RECORD_FILE_NAME, Cache, hash_json
from trimkit.pipeline.environment import get_cpu_name, get_library_versions
from trimkit.pipeline.execution.local import LocalExecutor, TaskExecutor, get_log_stem
from trimkit.pipeline.execution.scheduler import Scheduler
from trimkit.pipeline.output import artifacts
from trimkit.pipeline.output.directory import OutputDirectory
from trimkit.pipeline.output.progress_display import ProgressDisplay
from trimkit.pipeline.planning.file_tasks import plan_tasks
from trimkit.pipeline.planning.task import Task
from trimkit.pipeline.planning.task_graph import TaskGraph
from trimkit.pipeline.recipe.document import RecipeDocument, format_yaml
from trimkit.pipeline.recipe.schema import (
    Recipe,
    dump_options,
    dump_resolved_recipe,
    expand_matrix,
    parse_recipe,
)
from trimkit.report.escaping import escape_unprintable
from trimkit.report.rows import group_by
from trimkit.report.table import print_table


def _create_executor_factory(
    jobs: int, ray: str | None, uses_gpu: bool, create_logs: Callable[[], Path]
) -> Callable[[], TaskExecutor]:
    if jobs < 1:
        raise InputError("--jobs must be at least 1")
    if ray is None:
        return lambda: LocalExecutor(jobs, create_logs())
    ray_module = _import_ray_module()
    return lambda: ray_module.RayExecutor(ray, jobs, create_logs(), uses_gpu)


def _import_ray_module() -> ModuleType:
    if find_spec("ray") is None:
        raise InputError('--ray needs the `ray` extra. In trimkit\'s directory, run: pip install ".[ray]"')
    return import_module("trimkit.pipeline.execution.ray")


def _plan_run(recipes: list[Recipe], ray: str | None) -> TaskGraph:
    if ray is None:
        return plan_tasks(recipes)
    # Connecting takes seconds, so only a run that could use a GPU asks the cluster for one.
    graph = plan_tasks(recipes, lambda: True)
    return plan_tasks(recipes, lambda: _import_ray_module().count_gpus(ray)) if graph.uses_gpu else graph


def run_recipe(
    document: RecipeDocument,
    out: Path | None,
    force: bool = False,
    jobs: int = 1,
    ray: str | None = None,
    quiet: bool = False,
) -> Run:
    recipe = parse_recipe(document)
    combinations, name = expand_matrix(recipe), recipe.name
    graph = _plan_run(combinations, ray)
    input_paths = {Path(location) for task in graph.tasks for location in task.files}
    recipe_paths = filter(Path.is_file, [Path(document.origin)])
    output = OutputDirectory(out or Path("runs", name), {*input_paths, *recipe_paths})
    file_names = [path for planned in graph.artifacts for path in (planned.path, f"{planned.path}.json")]
    # Do not overwrite the recipe if it is the output directory's own recipe.yaml.
    is_own_output = Path(document.origin).resolve() == (output.path / "recipe.yaml").resolve()
    recipe_name = "recipe.resolved.yaml" if is_own_output else "recipe.yaml"
    recipe_yaml = format_yaml(dump_resolved_recipe(recipe, combinations))
    output.check_no_conflicts([*file_names, recipe_name, "results.json", "results.csv", "report.html"])

    cache, display = Cache(), ProgressDisplay(Console(stderr=True, quiet=quiet), len(graph.tasks) + 1)
    # Reentrant, because `_write_outputs` starts the executor for the report if every other task was cached.
    get_output_lock = functools.cache(lambda: cache.create_lock(hash_json(str(output.path.resolve()))))

    def create_logs() -> Path:
        with get_output_lock():
            output.load_index()
            frameworks = {task.worker_framework for task in graph.tasks if task not in scheduler.completed}
            return output.create_logs(set(map(get_log_stem, {None, *frameworks})))

    scheduler = Scheduler(
        cache, _create_executor_factory(jobs, ray, graph.uses_gpu, create_logs), display, force
    )
    try:
        with cache.create_lock(f"run-{uuid.uuid4().hex}"), display.bars:
            scheduler.run_tasks(graph.tasks, preload_modules=["trimkit.stages.report"])
            results = None
            if any(planned.tasks["export"] in scheduler.completed for planned in graph.artifacts):
                with get_output_lock():
                    output.load_index()
                    output.add_inputs(_list_files_read(scheduler))
                    output.write_files({recipe_name: recipe_yaml.encode()})
                    results = _write_outputs(name, graph, scheduler, output)
    except OSError as error:
        location = error.filename or f"the cache {cache.root}"
        raise StageError(
            f"cannot use {location}: {error.strerror or summarize_error(error)}. "
            "Finished stages are kept; fix the cause and run again."
        ) from error
    finally:
        scheduler.close()

    run = results and Run(results, output.path)
    if results and not quiet:
        _print_results(results, display, output)
    if run_error := _create_run_error(scheduler, results):
        run_error.run = run
        raise run_error
    assert run
    return run


def _list_files_read(scheduler: Scheduler) -> list[Path]:
    """Return the files that the user's factories opened, which may be outputs of an earlier run."""
    records = (entry.read_json(RECORD_FILE_NAME) for entry in scheduler.completed.values())
    return [path for record in records for path in map(Path, record["reads"]) if path.is_file()]


def _collect_notes(graph: TaskGraph, scheduler: Scheduler) -> list[str]:
    """Return each distinct note with the label of its first task, in an order independent of the cache."""
    labels: dict[str, str] = {}
    for task in filter(scheduler.completed.__contains__, graph.tasks):
        for note in scheduler.completed[task].notes:
            labels.setdefault(note, task.label)
    return [f"{label}: {note}" for note, label in labels.items()]


def _write_outputs(name: str, graph: TaskGraph, scheduler: Scheduler, output: OutputDirectory) -> Results:
    completed, first_lineage = scheduler.completed, graph.lineages[0]
    results = Results(
        format_version=FORMAT_VERSION,
        artifacts=[],
        name=name,
        classes=None,
        graph=[
            {"name": model.name, "stage": model.kind, "parent": model.parent.name if model.parent else None}
            for model in first_lineage.models.values()
        ],
        require=first_lineage.require,
        cpu=get_cpu_name(),
        libraries={},
        failures=[{"task": task.label, "message": str(error)} for task, error in scheduler.failed.items()],
        missed=[],
        notes=_collect_notes(graph, scheduler),
    )
    contents: dict[str, bytes | Path] = {}
    for planned in graph.artifacts:
        if planned.tasks["export"] not in completed:
            continue
        artifact, artifact_contents = artifacts.build_artifact(planned, completed)
        contents |= artifact_contents
        results["artifacts"].append(artifact)
        results["libraries"] |= get_library_versions(planned.framework.name)
        if results["classes"] is None and (data := planned.tasks.get("data")) in completed:
            results["classes"] = completed[data].read_json("data.json")["classes"]
        for require, constrained_models in planned.lineage.requirements:
            results["missed"] += [
                f"{planned.path}: {violation}"
                for violation in artifacts.list_violations(artifact, require)
                if planned.model in constrained_models
            ]
    output.write_files(contents | {"results.json": artifacts.encode_json(results)})

    digests = [completed[task].digest for task in graph.tasks if task in completed]
    options = dump_options(CacheKeyJobOptions(key=hash_json([results, digests])))
    extra_inputs = {"results": str(output.path.resolve())}
    report = Task("report:run", "write the report", options, extra_inputs=extra_inputs, is_local=True)
    scheduler.run_tasks([report])
    if report in completed:
        paths = completed[report].directory.iterdir()
        output.write_files({path.name: path for path in paths if path.name != RECORD_FILE_NAME})
    if not scheduler.failed:
        output.remove_stale_files()
    return results


def _print_results(results: Results, display: ProgressDisplay, output: OutputDirectory) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    print_table(results, console)
    for note in [*results["notes"], *output.format_backup_notes()]:
        display.console.print(Text(escape_unprintable(f"note: {note}")), soft_wrap=True)
    summary = f"{display.summary}. Files and report.html are in {output.path}"
    console.print(escape_unprintable(summary), soft_wrap=True)


def _create_run_error(scheduler: Scheduler, results: Results | None) -> TrimkitError | None:
    if scheduler.failed:
        tasks_by_message = group_by(scheduler.failed, lambda task: str(scheduler.failed[task]))
        lines = [
            f"{first.label}{f' and {len(others)} more' * bool(others)}: {message}"
            for message, (first, *others) in tasks_by_message.items()
        ]
        is_input_error = all(isinstance(error, InputError) for error in scheduler.failed.values())
        return (InputError if is_input_error else StageError)("\n".join(lines))
    if results and results["missed"]:
        return RequirementError(
            "\n".join(f"requirement missed: {violation}" for violation in results["missed"])
        )
    return None
