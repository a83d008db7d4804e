"""The commands and `trimkit.run`, on a recipe that needs no framework."""

import io
import re
import shutil
import sys

import pytest
from rich.console import Console
from support.projects import Project, get_sizes_and_accuracies

from trimkit.api.templates import list_templates
from trimkit.pipeline.cache.store import Cache
from trimkit.pipeline.output import progress_display

HEAVY_MODULES = "numpy", "torch", "tensorflow", "keras", "onnxruntime", "matplotlib", "sklearn"
IMPORT_TRACING_COMMAND = [sys.executable, "-X", "importtime", "-P", "-m", "trimkit"]
SCRIPT = f"""\
import sys
import trimkit

print("started")
try:
    trimkit.run("recipe.yaml", settings={{"stages.evaluate.require.max_bytes": 10}}, quiet=True)
except trimkit.RequirementError as error:
    print(error.exit_status, error.run.folder, [file["model"] for file in error.run.artifacts])
print([name for name in {HEAVY_MODULES} if name in sys.modules])
"""


def find_heavy_imports(output):
    imported = set(re.findall(r"^import time:.*\| +(\w+)$", output, re.M))
    assert "typer" in imported
    return imported.intersection(HEAVY_MODULES)


def test_first_run_writes_outputs_and_counts_tasks(first_run):
    project, output = first_run
    results, directory = project.read_results(), project.directory / "runs/tiny"
    assert list(get_sizes_and_accuracies(results)) == ["onnx/source.onnx", "onnx/small.onnx"]
    assert all(file["latency_ms"] > 0 and file["metrics"]["accuracy"] > 0.5 for file in results["artifacts"])
    assert all(
        (directory / name).is_file() for name in ("report.html", "results.csv", "onnx/small.onnx.json")
    )
    count = len(project.list_entries())
    assert (
        f"{count} tasks run, 0 from the cache" in output and f"[{count}/{count}] write the report" in output
    )
    assert set(re.findall(r"^\[\d+/(\d+)\]", output, re.M)) == {str(count)}
    assert not re.search(r"^\[.* 0\.[0-4] s\n(?=\[)", output, re.M)


def test_second_run_is_cached_and_imports_no_heavy_module(first_run):
    project, _ = first_run
    before, results = project.list_entries(), project.read_results()
    output = project.run("run", command=IMPORT_TRACING_COMMAND)
    assert f"0 tasks run, {len(before)} from the cache" in output and not find_heavy_imports(output)
    assert project.list_entries() == before and project.read_results() == results


def test_saved_recipe_is_cached_when_run_from_another_directory(first_run, tmp_path):
    project, _ = first_run
    other_project = Project(tmp_path, {"TRIMKIT_CACHE": str(project.cache_directory)})
    assert "0 tasks run" in other_project.run("run", project.directory / "runs/tiny/recipe.yaml")
    assert other_project.read_results() == project.read_results()


def test_force_reruns_every_task(cached_project):
    before = cached_project.list_entries("facts.json")
    assert ", 0 from the cache" in cached_project.run("run", "--force", "--set", "stages.evaluate=null")
    assert len(after := cached_project.list_entries("facts.json")) == len(before) and not after & before


def test_without_a_terminal_a_long_task_still_shows_progress(monkeypatch):
    monkeypatch.setattr(progress_display, "HEARTBEAT_SECONDS", -1)
    display = progress_display.ProgressDisplay(Console(file=io.StringIO(), force_terminal=False), 2)
    with display.track_task("train [bold]\x1b") as task_progress:
        task_progress.update_progress(1, 4, "epoch 2/4")
    assert display.console.file.getvalue().startswith("[0/2] train [bold]\\x1b: 25% epoch 2/4\n")


def test_invalid_recipe_exits_with_2_before_heavy_imports(new_project):
    output = new_project.run(
        "run", "--set", "stages.small.efort=fast", status=2, command=IMPORT_TRACING_COMMAND
    )
    assert "did you mean 'effort'?" in output and not find_heavy_imports(output)
    assert not new_project.cache_directory.exists() and not (new_project.directory / "runs").exists()


def test_violated_requirement_exits_with_3_and_applies_to_leaf_models(cached_project):
    output = cached_project.run("run", "--set", "stages.evaluate.require.min_accuracy=1", status=3)
    assert "requirement missed: onnx/small.onnx: min_accuracy is 1" in output
    assert (
        len(cached_project.read_results()["missed"]) == 1
        and (cached_project.directory / "runs/tiny/report.html").exists()
    )
    assert "1 task run" in output  # The report


def test_a_script_needs_no_main_guard_and_imports_no_framework(cached_project):
    (cached_project.directory / "script.py").write_text(SCRIPT)
    output = cached_project.run("script.py", command=[sys.executable])
    assert output.splitlines() == ["started", "3 runs/tiny ['source', 'small']", "[]"]


def test_check_shows_the_graph_and_what_is_cached(cached_project):
    output = cached_project.run("check", "--set", "stages.small.effort=best", command=IMPORT_TRACING_COMMAND)
    assert "source  onnx cached" in output and "small (quantize)  onnx to do" in output
    assert not find_heavy_imports(output)


def test_init_writes_a_valid_recipe_and_overwrites_nothing(tmp_path):
    project = Project(tmp_path)
    project.run("init")
    assert "quickstart: valid; nothing is cached" in project.run("check")
    (tmp_path / "quickstart.yaml").write_text("user content")
    assert "already exists" in project.run("init", status=2)
    assert (tmp_path / "quickstart.yaml").read_text() == "user content"
    assert "did you mean 'mnist'?" in project.run("init", "minst", status=2)
    assert {"quickstart", "jet_tagging", "mnist"} <= list_templates().keys()


def test_cache_clean_keeps_user_files_and_refuses_during_a_run(cached_project, monkeypatch):
    count = len(cached_project.list_entries())
    assert f"{count} entries" in cached_project.run("cache", "--clean", "--older-than", "1")
    monkeypatch.setenv("TRIMKIT_CACHE", str(cached_project.cache_directory))
    with Cache().create_lock(f"run-{'0' * 32}"):
        assert "a run is using the cache" in cached_project.run("cache", "--clean", status=1)
    assert len(cached_project.list_entries()) == count
    (cached_project.cache_directory / "attempts/user.txt").touch()
    assert "0 entries" in cached_project.run("cache", "--clean")
    assert (cached_project.cache_directory / "attempts/user.txt").exists()


@pytest.mark.parametrize("same_data", [True, False])
def test_compare_reads_real_runs(first_run, new_project, same_data):
    for name in "ab":
        shutil.copytree(first_run[0].directory / "runs/tiny", new_project.directory / name)
    if same_data:
        new_project.run("compare", "a", "b")
        assert [
            file["params"]["run"] for file in new_project.read_results("runs/compare")["artifacts"]
        ] == list("aabb")
    else:
        path, digest = (
            new_project.directory / "b/results.json",
            new_project.read_results("b")["artifacts"][0]["test_digest"],
        )
        path.write_text(path.read_text().replace(digest, digest[::-1]))
        assert "test data of 'a' and 'b' differ" in new_project.run("compare", "a", "b", status=2)
