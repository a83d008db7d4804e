"""Merges several runs into one table and one report."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from trimkit.core.errors import InputError
from trimkit.core.results import FORMAT_VERSION, Artifact, ModelNode, Results, migrate_results
from trimkit.report.columns import format_duration
from trimkit.report.report_data import ReportData


def compare_runs(run_directories: list[Path], output_directory: Path) -> Results:
    """Return the merged results, with paths relative to `output_directory`."""
    directories = list(dict.fromkeys(directory.resolve() for directory in run_directories))
    if not directories:
        raise InputError("compare requires at least one run directory")
    labels = _derive_run_labels(directories)
    runs = {label: (path, _read_results(path)) for label, path in zip(labels, directories, strict=True)}
    _validate_test_data({label: results for label, (_, results) in runs.items()})
    output_directory = output_directory.resolve()
    _validate_output_directory(output_directory, directories)
    return _merge_results(runs, output_directory)


def _read_results(directory: Path) -> Results:
    path = directory / "results.json"
    try:
        results = migrate_results(json.loads(path.read_bytes()))
    except OSError as error:
        raise InputError(f"{directory} is not a run directory: results.json: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: its `artifacts` cannot be migrated from version 1") from error
    if isinstance(results, dict) and (version := results.get("format_version")) != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {version!r}, and this trimkit reads {FORMAT_VERSION}")
    try:
        TypeAdapter(Results).validate_python(results, strict=True)
    except ValidationError as error:
        location = ".".join(map(str, ("results", *error.errors()[0]["loc"])))
        raise InputError(f"{path} is damaged: {location} is missing or has the wrong type") from error
    return results


def _derive_run_labels(directories: list[Path]) -> list[str]:
    """Return the shortest path suffixes that identify the runs uniquely."""
    depth = 1
    while len({directory.parts[-depth:] for directory in directories}) < len(directories):
        depth += 1
    return [Path(*directory.parts[-depth:]).as_posix() for directory in directories]


def _validate_test_data(runs: dict[str, Results]) -> None:
    digests = {
        label: {artifact["test_digest"] for artifact in run["artifacts"]} for label, run in runs.items()
    }
    digests = {label: run_digests for label, run_digests in digests.items() if run_digests}
    reference = next(iter(digests), "")
    for label, run_digests in digests.items():
        if run_digests != digests[reference] or runs[label]["classes"] != runs[reference]["classes"]:
            raise InputError(
                f"the test data of '{reference}' and '{label}' differ, so their files cannot be ranked. "
                "Run both with the same `data` section."
            )


def _validate_output_directory(output_directory: Path, directories: list[Path]) -> None:
    """Only an earlier comparison may be overwritten."""
    path = output_directory / "results.json"
    try:
        is_occupied = path.exists() and "compared" not in json.loads(path.read_bytes())
    except ValueError, TypeError:
        is_occupied = True
    if is_occupied or output_directory in directories or output_directory.is_file():
        raise InputError(f"the comparison would overwrite {output_directory}: choose another `--out`")


def _merge_results(runs: dict[str, tuple[Path, Results]], output_directory: Path) -> Results:
    all_results = [results for _, results in runs.values()]
    timed_runs = (run for run in all_results if any(artifact["latency_ms"] for artifact in run["artifacts"]))
    cpu = next(timed_runs, all_results[0])["cpu"]
    has_same_requirements = all(run["require"] == all_results[0]["require"] for run in all_results)
    merged: Results = {
        "format_version": FORMAT_VERSION,
        "artifacts": [],
        "name": " vs ".join(runs),
        "classes": next((run["classes"] for run in all_results if run["classes"]), None),
        "graph": [],
        "require": all_results[0]["require"] if has_same_requirements else {},
        "cpu": cpu,
        "libraries": {},
        "failures": [],
        "missed": [f"{label}: {text}" for label, (_, run) in runs.items() for text in run["missed"]],
        "notes": [f"{label}: {note}" for label, (_, run) in runs.items() for note in run.get("notes", [])],
        "compared": list(runs),
    }
    for label, (directory, run) in runs.items():
        merged["artifacts"] += _import_artifacts(ReportData(run, directory), label, output_directory, cpu)
        merged["graph"] += [_prefix_node(label, node) for node in run["graph"]]
        merged["failures"] += [
            {**failure, "task": f"{label}: {failure['task']}"} for failure in run["failures"]
        ]
        if not has_same_requirements:
            merged["require"] |= {
                f"in {label}, {key}": value for key, value in run["require"].items() if value is not None
            }
    for name in dict.fromkeys(name for run in all_results for name in run["libraries"]):
        versions = (run["libraries"][name] for run in all_results if name in run["libraries"])
        merged["libraries"][name] = ", ".join(dict.fromkeys(versions))
    return merged


def _import_artifacts(report: ReportData, label: str, output_directory: Path, cpu: str) -> Iterator[Artifact]:
    """Yield a run's artifacts with paths relative to `output_directory`, and latencies only from `cpu`."""

    def rebase_path(path: str) -> str:
        return Path(os.path.relpath(report.directory / path, output_directory)).as_posix()

    for source in report.artifacts:
        artifact, params = source.copy(), dict(source["params"])
        if "require" not in source:  # Version 0.2.0 did not record the fields that decide a recommendation.
            artifact["require"] = report.results["require"]
            artifact["metrics"] = {**source["metrics"], **report.measure_degradation(source)}
        artifact["params"] = {"run": f"{label}/{params.pop('run')}" if "run" in params else label, **params}
        artifact["path"] = rebase_path(source["path"])
        artifact["scores"] = source["scores"] and rebase_path(source["scores"])
        artifact["synthetic"] = source["synthetic"] and rebase_path(source["synthetic"])
        if (run_cpu := report.results["cpu"]) != cpu and (latency := source["latency_ms"]):
            note = f"Its latency of {format_duration(latency)} is from another CPU ({run_cpu}): not ranked."
            artifact.update({"latency_ms": None, "notes": [*source["notes"], note]})
        yield artifact


def _prefix_node(label: str, node: ModelNode) -> ModelNode:
    parent = node["parent"] and f"{label}: {node['parent']}"
    return {"name": f"{label}: {node['name']}", "stage": node["stage"], "parent": parent}
