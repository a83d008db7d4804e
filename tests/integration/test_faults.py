"""Signals, crashes, corruption and a full disk lose no completed task, and give a clear message."""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from support.projects import (
    COMMAND,
    get_sizes_and_accuracies,
    wait_for_exit,
    wait_until,
    write_model_and_data,
)

pytestmark = pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux")

BLOCKING_FACTORY = """\
import os, time
from pathlib import Path
import numpy as np

def load():
    if not Path("open").exists() and not (child := os.fork()):
        time.sleep(600)  # Like a loader's worker
        os._exit(0)
    if not Path("open").exists():
        Path("pids.new").write_text(f"{os.getpid()} {child}")
        Path("pids.new").rename("pids")
        time.sleep(600)
    return dict(np.load("data.npz"))
"""
KILL_ON_WRITE_HOOK = """\
import fnmatch, os, signal, sys

def kill_on_write(event, arguments):
    if event == "open" and arguments[2] & os.O_WRONLY | arguments[2] & os.O_RDWR:
        if fnmatch.fnmatch(str(arguments[0]), os.environ.get("KILL_PATTERN", "-")):
            del os.environ["KILL_PATTERN"]
            with open(arguments[0], "w") as file:
                file.write("partial")
            if "trimkit.pipeline.execution.worker_main" in sys.orig_argv:
                os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_on_write)
"""


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def start_blocked_run(project):
    """Start a run whose data factory hangs. Return it and its descendants' PIDs, that worker's first."""
    (project.directory / "blocking.py").write_text(BLOCKING_FACTORY)
    process = project.start("run", "--set", "data={source: python, factory: blocking.py:load}")
    wait_until(lambda: (project.directory / "pids").exists() or process.poll() is not None)
    pids = (project.directory / "pids").read_text().split()
    for children in Path(f"/proc/{process.pid}/task").glob("*/children"):
        pids += children.read_text().split()
    return process, list(map(int, pids))


@pytest.mark.parametrize(
    ("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_leaves_no_orphan(new_project, signal_number, status):
    process, pids = start_blocked_run(new_project)
    os.killpg(process.pid, signal_number)
    output = wait_for_exit(process, status)
    assert signal_number == signal.SIGKILL or "stopped. Finished stages are kept" in output
    wait_until(lambda: not any(map(is_alive, pids)))
    assert not new_project.list_entries()


def test_a_killed_worker_is_a_stage_error(new_project):
    process, pids = start_blocked_run(new_project)
    os.kill(pids[0], signal.SIGKILL)
    assert "prepare data: its worker was killed by SIGKILL" in wait_for_exit(process, 1)
    wait_until(lambda: not any(map(is_alive, pids)))


def test_sigkill_in_every_stage_keeps_entries_and_leaves_no_partial_file(new_project, first_run):
    (new_project.directory / "hook").mkdir()
    (new_project.directory / "hook/sitecustomize.py").write_text(KILL_ON_WRITE_HOOK)
    search_path = os.pathsep.join(
        filter(None, [str(new_project.directory / "hook"), os.environ.get("PYTHONPATH")])
    )
    previous_entries = set()
    files = (
        "data.json",
        "signature.json",
        "facts.json",
        "scores.npz",
        "check0.npz",
        "latency.json",
        "report.html",
    )
    for pattern in (*(f"*/output-*/{name}" for name in files), "runs/tiny/*.partial"):
        new_project.environment = {"PYTHONPATH": search_path, "KILL_PATTERN": pattern}
        new_project.run("run", status=-9)
        assert previous_entries <= new_project.list_entries()
        previous_entries = new_project.list_entries()
    new_project.environment = {}
    assert "1 task run" in new_project.run("run")
    assert previous_entries <= new_project.list_entries() and get_sizes_and_accuracies(
        new_project.read_results()
    ) == get_sizes_and_accuracies(first_run[0].read_results())
    files = [*new_project.cache_directory.glob("entries/*/*"), *new_project.directory.glob("runs/**/[!.]*")]
    assert not [path for path in files if path.is_file() and path.read_bytes() == b"partial"]


def test_corrupted_entries_are_recomputed(cached_project, first_run):
    def find_entry_file(name):
        return sorted(cached_project.cache_directory.glob(f"entries/*/{name}"))[0]

    find_entry_file("facts.json").with_name("model.onnx").write_bytes(b"")
    find_entry_file("scores.npz").unlink()
    find_entry_file("summary.json").with_name("entry.json").write_text("{")
    page = find_entry_file("report.html")
    page.write_bytes(bytes(page.stat().st_size))
    assert "4 tasks run" in cached_project.run("run")
    assert cached_project.read_results() == first_run[0].read_results()
    assert "Which file to ship" in (cached_project.directory / "runs/tiny/report.html").read_text()


def test_full_disk_is_reported_and_the_run_resumes_once_space_is_freed(new_project):
    namespace_command = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mkdir -p cache && mount -t tmpfs -o size=4m none cache"
    if subprocess.run(
        f"{shlex.join(namespace_command)} '{mount}'", shell=True, cwd=new_project.directory
    ).returncode:
        pytest.skip("cannot mount a small disk")
    run = shlex.join([*COMMAND, "run", "--set", "stages.evaluate=null"])
    script = (
        f"{mount}; head -c 4170000 /dev/zero > cache/filler; {run}; echo status $?; rm cache/filler; {run}"
    )
    output = new_project.run(script, command=namespace_command)
    assert re.search(r"error: .*(is full|No space left).*Finished stages are kept.*\nstatus 1", output)
    assert len(new_project.read_results()["artifacts"]) == 2


def test_two_runs_on_one_cache_share_the_work(new_project):
    processes = [new_project.start("run", "--set", "stages.evaluate=null", "--out", out) for out in "ab"]
    counts = [int(re.search(r"(\d+) tasks? run", wait_for_exit(process))[1]) for process in processes]
    assert sum(counts) == len(new_project.list_entries())
    assert new_project.read_results("a") == new_project.read_results("b")


def test_user_files_in_the_output_directory_are_kept(cached_project):
    out = cached_project.directory / "runs/tiny"
    (out / "onnx").mkdir(parents=True)
    for name in ("results.json", "onnx/user.onnx"):
        (out / name).write_text("user")
    assert "results.json was not written by trimkit" in cached_project.run("run", status=2)
    assert (out / "results.json").read_text() == "user"
    (out / "results.json").unlink()
    cached_project.run("run")
    cached_project.run("run", "--set", "stages.small.name=renamed")
    assert sorted(path.stem for path in out.glob("onnx/*.onnx")) == ["renamed", "source", "user"]


def test_edited_output_file_is_backed_up_before_it_is_replaced(cached_project):
    out = cached_project.directory / "runs/tiny"
    cached_project.run("run")
    for edit in ("first", "second"):
        for name in ("recipe.yaml", "results.csv"):
            (out / name).write_text(edit)
        assert "is kept as" in cached_project.run("run")
    backups = {path.name: path.read_text() for path in out.rglob("*.edited*")}
    assert backups == {
        f"{name}.edited{index}": edit
        for name in ("recipe.yaml", "results.csv")
        for index, edit in (("", "first"), (1, "second"))
    }


def test_changed_files_are_never_served_from_the_cache(cached_project, first_run):
    write_model_and_data(cached_project.directory, seed=1)
    assert ", 0 from the cache" in cached_project.run("run")
    assert (
        cached_project.read_results()["artifacts"][0]["test_digest"]
        != first_run[0].read_results()["artifacts"][0]["test_digest"]
    )
