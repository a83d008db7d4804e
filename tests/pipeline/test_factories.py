"""Planning and caching of tasks that run a user's factory."""

import shutil

import numpy as np
from rich.console import Console
from support.projects import write_files, write_model_and_data

from trimkit.pipeline.cache.store import Cache
from trimkit.pipeline.execution.local import LocalExecutor
from trimkit.pipeline.execution.scheduler import Scheduler
from trimkit.pipeline.output.progress_display import ProgressDisplay
from trimkit.pipeline.planning.file_tasks import plan_tasks
from trimkit.pipeline.recipe.document import RecipeDocument, format_yaml
from trimkit.pipeline.recipe.schema import dump_resolved_recipe, parse_recipe

LOADER = """\
from pathlib import Path
import numpy as np
from helper import ROW_COUNT

def load():
    parts = [np.load(path) for path in sorted(Path(__file__).parent.glob("*.npz"))]
    return {key: np.concatenate([part[key][:ROW_COUNT] for part in parts]) for key in "xy"}
"""


def test_saved_recipe_finds_a_package_next_to_the_original_recipe(tmp_path):
    text = "model: {factory: 'nets.small:build'}\nstages: [{stage: export}]"
    write_files(tmp_path, {"r.yaml": text, "nets/small.py": "import torch"})
    recipe = parse_recipe(RecipeDocument.from_file(tmp_path / "r.yaml"))
    write_files(tmp_path, {"runs/recipe.yaml": format_yaml(dump_resolved_recipe(recipe, [recipe]))})
    source = plan_tasks([parse_recipe(RecipeDocument.from_file(tmp_path / "runs/recipe.yaml"))]).tasks[0]
    assert (source.framework, source.files) == ("torch", (str(tmp_path / "nets/small.py"),))


def run_data_task(directory):
    """Run only the data task. Return its sample count, and whether it was cached."""
    values = {
        "data": {"source": "python", "factory": f"{directory}/loader.py:load"},
        "model": {"file": str(directory / "net.onnx")},
        "stages": [{"stage": "export"}],
    }
    task, display = (
        plan_tasks([parse_recipe(RecipeDocument.from_values(values))]).tasks[0],
        ProgressDisplay(Console(quiet=True), 1),
    )
    scheduler = Scheduler(Cache(), lambda: LocalExecutor(1, directory.parent / "logs"), display, force=False)
    try:
        scheduler.run_tasks([task])
    finally:
        scheduler.close()
    assert not scheduler.failed
    return sum(
        scheduler.completed[task].read_json("data.json")["sizes"].values()
    ), "1 from" in display.summary


def test_changed_factory_imports_and_reads_invalidate_the_entry(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    write_files(first, {"loader.py": LOADER, "helper.py": "ROW_COUNT = 100"})
    write_model_and_data(first)
    assert run_data_task(first) == (100, False)
    write_files(first, {"notes.txt": "not read"})
    assert run_data_task(first) == (100, True)
    write_files(first, {"helper.py": "ROW_COUNT = 200"})
    assert run_data_task(first) == (200, False)

    subset = {key: array[:60] for key, array in np.load(first / "data.npz").items()}
    shutil.copytree(first, second)
    np.savez(second / "data.npz", **subset)
    assert [run_data_task(second), run_data_task(first)] == [(60, False), (200, True)]
    np.savez(first / "more.npz", **subset)
    assert run_data_task(first) == (260, False)
    np.savez(first / "data.npz", **subset)
    assert run_data_task(first) == (120, False)
