"""The `device` key, and the assignment of GPUs to workers. The GPUs are simulated."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.projects import Project

from trimkit.pipeline import gpus
from trimkit.pipeline.cache.store import Cache, CacheEntry
from trimkit.pipeline.execution import local
from trimkit.pipeline.planning.file_tasks import plan_tasks
from trimkit.pipeline.planning.task import Task
from trimkit.pipeline.recipe.document import RecipeDocument
from trimkit.pipeline.recipe.schema import parse_recipe

RECIPE = {
    "frameworks": ["torch"],
    "data": {"source": "builtin", "name": "digits"},
    "model": {"architecture": "mlp"},
    "stages": [{"stage": "train"}, {"stage": "export"}],
}


def simulate_gpus(monkeypatch, count, visible=None):
    monkeypatch.setattr(gpus, "count_installed_gpus", lambda: count)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)


@pytest.mark.parametrize(
    ("count", "visible", "expected"),
    [
        (0, "0", []),
        (2, None, ["0", "1"]),
        (2, "", []),
        (4, "3, 1", ["3", "1"]),
        (4, "2,-1,0", ["2"]),
        (2, "GPU-8932f937,5", ["GPU-8932f937"]),
    ],
)
def test_visible_gpus_follow_the_cuda_rules(monkeypatch, count, visible, expected):
    simulate_gpus(monkeypatch, count, visible)
    assert gpus.list_gpu_ids() == expected


def test_the_resolved_device_is_in_the_key_of_gradient_tasks_only(monkeypatch, tmp_path):
    def compute_keys(device, gpu_count):
        simulate_gpus(monkeypatch, gpu_count)
        cache, entries = Cache(), {}
        for task in plan_tasks([parse_recipe(RecipeDocument.from_values(RECIPE | {"device": device}))]).tasks:
            key = cache.compute_key(task, {name: entries[source] for name, source in task.inputs.items()})
            entries[task] = CacheEntry(tmp_path, key, [])
        return {task.function: entry.digest for task, entry in entries.items()}

    cpu, auto, cuda = (compute_keys(device, gpu_count=1) for device in ("cpu", "auto", "cuda"))

    assert compute_keys("auto", gpu_count=0) == cpu
    assert cpu["source:run"] == auto["source:run"] == cuda["source:run"]
    assert len({keys["train.stage:run"] for keys in (cpu, auto, cuda)}) == 3


def test_cuda_without_a_gpu_is_rejected_before_any_work(tmp_path):
    project = Project.create(tmp_path)
    project.environment["CUDA_VISIBLE_DEVICES"] = gpus.NO_GPU

    output = project.run("compress", "net.onnx", "--data", "data.npz", "--device", "cuda", status=2)

    assert "--device" in output and "needs an NVIDIA GPU" in output
    assert not project.list_entries()


@pytest.fixture
def run_concurrently(monkeypatch, tmp_path):
    """A function that runs tasks at once on two GPUs, and returns each worker's `CUDA_VISIBLE_DEVICES`."""
    simulate_gpus(monkeypatch, 4, "1,3")
    start_process = local.subprocess.Popen

    def start_idle_process(command, **keywords):
        process = start_process([command[0], "-c", "input()"], **keywords)
        process.visible_gpus = keywords["env"]["CUDA_VISIBLE_DEVICES"]
        return process

    def run_tasks(*tasks):
        barrier = threading.Barrier(len(tasks), timeout=60)

        def report_gpus(worker, request, listener):
            barrier.wait()
            return worker.process.visible_gpus

        monkeypatch.setattr(local.WorkerProcess, "run_task", report_gpus)
        with ThreadPoolExecutor(len(tasks)) as pool:
            return list(pool.map(lambda task: executor.run(task, {}, tmp_path, tmp_path, print), tasks))

    monkeypatch.setattr(local.subprocess, "Popen", start_idle_process)
    executor = local.LocalExecutor(4, tmp_path)
    yield run_tasks
    executor.close()


def test_concurrent_tasks_are_spread_over_the_gpus(run_concurrently):
    tasks = [Task("train.stage:run", "", framework=name, device="auto") for name in ("torch", "keras") * 2]

    assert sorted(run_concurrently(*tasks)) == ["1", "1", "3", "3"]
    assert sorted(run_concurrently(*tasks[:2])) == ["1", "3"]


def test_tensorflow_sees_no_gpu_in_a_cpu_task(run_concurrently):
    assert run_concurrently(Task("train.stage:run", "", framework="keras", device="cuda")) == ["1"]
    assert run_concurrently(Task("convert:run", "", framework="keras")) == [gpus.NO_GPU]
