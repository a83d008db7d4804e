"""A 3 by 2 sweep in PyTorch: serially, with --jobs, and on Ray."""

import csv
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.projects import Project, get_sizes_and_accuracies, wait_for_exit, wait_until

SWEEP = """\
name: tiny
frameworks: [torch]
data: {source: builtin, name: digits}
model: {architecture: mlp, hidden: [32]}
stages:
  - {stage: train, name: dense, epochs: 4, learning_rate: 1e-2}
  - {stage: prune, name: sparse, epochs: 2}
  - {stage: quantize, name: small, effort: fast}
  - {stage: export, from: [small]}
  - {stage: evaluate}
matrix:
  stages.sparse.sparsity: [0.3, 0.6, 0.9]
  stages.small.mode: [static, dynamic]
"""


@pytest.fixture(scope="module")
def serial_project(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("sweep"), SWEEP)
    project.run("run")
    return project


def test_the_dense_model_is_trained_once(serial_project):
    files = serial_project.read_results()["artifacts"]
    assert [tuple(file["params"].values()) for file in files] == [
        (sparsity, mode) for sparsity in (0.3, 0.6, 0.9) for mode in ("static", "dynamic")
    ]
    assert files[0]["path"] == "sparse.sparsity=0.3,small.mode=static/torch/small.onnx"
    for file in files:
        assert file["sparsity"] == pytest.approx(file["params"]["stages.sparse.sparsity"], abs=0.02)
    assert files[0]["metrics"]["accuracy"] > 0.9
    assert (
        len(serial_project.list_entries("history.json")) - len(serial_project.list_entries("masks.npz")) == 1
    )
    assert len(serial_project.list_entries("masks.npz")) == 3


def test_a_drop_has_its_interval_though_the_baseline_is_not_exported(serial_project):
    with (serial_project.directory / "runs/tiny/results.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 6
    assert all(float(row["drop_low"]) < float(row["drop"]) < float(row["drop_high"]) for row in rows)


def test_editing_quantize_starts_no_framework(serial_project):
    training_entries = serial_project.list_entries("history.json")
    edits = "--set", "stages.small.mode=weights", "--set", "stages.evaluate=null"
    serial_project.run("run", "--out", "edited", *edits)
    assert [file["precision"] for file in serial_project.read_results("edited")["artifacts"]] == 3 * [
        "weights"
    ]
    assert serial_project.list_entries("history.json") == training_entries
    assert [log.name for log in serial_project.directory.glob("edited/logs/*")] == ["files.log"]


def test_the_saved_sweep_runs_from_the_cache(serial_project):
    assert "0 tasks run" in serial_project.run("run", "runs/tiny/recipe.yaml", "--out", "again")


def test_two_jobs_give_the_same_files(serial_project, tmp_path):
    project = Project.create(tmp_path, SWEEP)
    project.run("run", "--jobs", 2)
    assert get_sizes_and_accuracies(project.read_results()) == get_sizes_and_accuracies(
        serial_project.read_results()
    )
    assert len(project.list_entries("history.json")) == 4


@pytest.fixture
def loopback_environment(tmp_path):
    """Environment variables that keep Ray on this machine."""
    pytest.importorskip("ray")
    # Without this file, a head node asks the clouds' metadata services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with tempfile.TemporaryDirectory() as short_directory:
        yield {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short_directory,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
        }


def test_ray_gives_the_same_files_though_a_node_is_killed(serial_project, tmp_path, loopback_environment):
    project, observed_tasks = Project.create(tmp_path, SWEEP), {"node1": set(), "node2": set()}
    project.environment = loopback_environment

    def has_second_node_started_second_task():
        for node, tasks in observed_tasks.items():
            tasks.update((tmp_path / node).glob("trimkit-*/*/output"))
        assert run.poll() is None, run.stdout.read()
        return observed_tasks["node1"] and len(observed_tasks["node2"]) > 1

    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("ray_nodes.py")],
        cwd=tmp_path,
        env=os.environ | loopback_environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as nodes:
        address = next(line.split()[1] for line in nodes.stdout if line.startswith("address"))
        assert address.startswith("127.0.0.1:")
        run = project.start("run", "--ray", address)
        try:
            wait_until(has_second_node_started_second_task)
            before = project.list_entries()
            print("kill", file=nodes.stdin, flush=True)
            wait_for_exit(run)
        finally:
            run.kill()
    assert before < project.list_entries() and len(project.list_entries("history.json")) == 4
    assert get_sizes_and_accuracies(project.read_results()) == get_sizes_and_accuracies(
        serial_project.read_results()
    )
    # A node that shuts down cleanly removes its directory.
    assert [len(list(tmp_path.glob(f"{node}/trimkit-*"))) for node in observed_tasks] == [0, 1]


def test_a_wrong_ray_address_is_refused(new_project, loopback_environment):
    new_project.environment = loopback_environment
    with socket.socket() as unconnected_socket:
        unconnected_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unconnected_socket.getsockname()[1]}"
        assert f"cannot reach a Ray cluster at {address}" in new_project.run(
            "run", "--ray", address, status=2
        )
