"""A sweep over two files named `model.py`, killed during training, with a NaN loss in one branch."""

import pytest
from support.projects import Project

EPOCHS, FATAL_STEP = 6, 4
RECIPE = f"""\
name: tiny
data: {{source: arrays, path: data.npz}}
model: {{factory: a/model.py:Net}}
stages:
  - {{stage: train, epochs: {EPOCHS}, batch_size: 1000, optimizer: sgd}}
matrix:
  model.factory: [a/model.py:Net, b/model.py:Net]
  stages.train.learning_rate: [0.01, 1e30]
"""
MODEL_SOURCE = """\
import os, signal, time
from pathlib import Path
import torch
from trimkit.stages.train.checkpoints import MIN_INTERVAL_SECONDS

class Net(torch.nn.Sequential):
    def __init__(self):
        width = int(Path(__file__).with_name("width.txt").read_text())
        super().__init__(torch.nn.Linear(16, width), torch.nn.Linear(width, 3))

    def forward(self, x):
        if self.training and len(x) > 100:
            record_step()
        return super().forward(x)

def record_step():
    with open("steps", "a") as log:
        print(os.getpid(), file=log)
    count = len(Path("steps").read_text().split())
    if count == FATAL_STEP - 1:
        time.sleep(MIN_INTERVAL_SECONDS)
    if count == FATAL_STEP:
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)
""".replace("FATAL_STEP", str(FATAL_STEP))


@pytest.fixture(scope="module")
def resumed_run(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("training"), RECIPE)
    for name, width in (("a", 8), ("b", 24)):
        (project.directory / name).mkdir()
        (project.directory / name / "model.py").write_text(MODEL_SOURCE)
        (project.directory / name / "width.txt").write_text(str(width))
    project.run("run", status=-9)
    (checkpoint,) = project.cache_directory.glob("attempts/*/scratch/checkpoint-*.npz")
    return project, project.run("run", status=1), checkpoint.parents[1].name


def test_training_resumes_from_its_checkpoint(resumed_run):
    project, _, key = resumed_run
    assert key in dict(project.list_entries("history.json"))
    assert [epoch["epoch"] for epoch in project.read_results()["artifacts"][0]["history"]] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]
    # Each NaN branch stops at its first validation.
    first, second, failed = EPOCHS - (FATAL_STEP - 1), EPOCHS, 2
    assert len((project.directory / "steps").read_text().split()) == FATAL_STEP + first + second + failed


def test_a_nan_loss_stops_only_its_own_branch(resumed_run):
    project, output, _ = resumed_run
    results = project.read_results()
    assert "the loss turned NaN" in output and "learning_rate=1e+30" in output
    assert len(results["failures"]) == 2
    assert [file["params"]["stages.train.learning_rate"] for file in results["artifacts"]] == [0.01, 0.01]
    assert "the loss turned NaN" in (project.directory / "runs/tiny/report.html").read_text()


def test_two_files_called_model_py_give_two_models(resumed_run):
    assert [file["macs"] for file in resumed_run[0].read_results()["artifacts"]] == [8 * 19, 24 * 19]
