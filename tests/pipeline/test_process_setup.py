"""Signal handling at startup, and the environment of worker processes."""

import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from trimkit.pipeline.execution.local import WorkerProcess

SIGNAL_DURING_IMPORT = """\
import pkgutil, signal, sys

entry_point, signal_number = sys.argv[1:]
sys.addaudithook(
    lambda event, arguments: event == "import" and arguments[0] == "typer"
    and signal.raise_signal(int(signal_number))
)
pkgutil.resolve_name(entry_point)()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_while_importing_the_cli_prints_no_traceback(signal_number):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    command = [sys.executable, "-c", SIGNAL_DURING_IMPORT, project["scripts"]["trimkit"], str(signal_number)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (128 + signal_number, "")


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch uses GNU OpenMP only on Linux")
@pytest.mark.parametrize(("user_environment", "expected"), [({}, 2000), ({"GOMP_SPINCOUNT": "77"}, 77)])
def test_openmp_in_a_worker_spins_briefly(tmp_path, monkeypatch, user_environment, expected):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    for name, value in (user_environment | {"OMP_DISPLAY_ENV": "verbose"}).items():
        monkeypatch.setenv(name, value)
    # Loading PyTorch's OpenMP library prints its settings, and is much faster than importing PyTorch.
    (tmp_path / "load_openmp.py").write_text(
        "import ctypes, importlib.util, pathlib\n"
        "ctypes.CDLL(pathlib.Path(importlib.util.find_spec('torch').origin).parent / 'lib/libgomp.so.1')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    worker = WorkerProcess(None, 2, tmp_path / "worker.log")
    try:
        worker.preload_modules(["load_openmp"])
        worker.wait_until_idle()
    finally:
        worker.stop()
    assert f"GOMP_SPINCOUNT = '{expected}'" in worker.log_path.read_text()
