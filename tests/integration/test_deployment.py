"""The deployment outputs of a real run: the C array, and the report's snippets."""

import contextlib
import html
import re
import shutil
import subprocess

import numpy as np
import pytest
from support.framework_process import call_in_framework_process
from support.projects import Project

RECIPE = """\
name: tiny
frameworks: [keras]
data: {source: arrays, path: data.npz, preprocess: []}
model: {architecture: mlp, hidden: [8]}
stages:
  - {stage: train, name: dense, epochs: 3, learning_rate: 3e-2}
  - {stage: quantize, name: tiny-int8, full_integer: true, effort: fast}
  - {stage: export, formats: [tflite, native], c_array: true}
  - {stage: evaluate}
"""
MAIN = """\
#include <stdio.h>
#include "tiny-int8.h"
int main(void) { return !fwrite(tiny_int8_model, TINY_INT8_MODEL_BYTES, 1, stdout); }
"""


@pytest.fixture(scope="module")
def keras_run(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("keras"), RECIPE)
    return project, project.run("run")


def test_output_contains_no_framework_log_messages(keras_run):
    assert not re.search("tensorflow|absl|warning", keras_run[1], re.I)


def test_the_c_array_compiles_and_equals_the_file(keras_run, tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("gcc is not on PATH")
    directory = keras_run[0].directory / "runs/tiny/keras"
    (tmp_path / "main.c").write_text(MAIN)
    command = ["gcc", "-Wall", "-Werror", "-I", directory, "main.c", *directory.glob("*.c"), "-o", "main"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "main") == (directory / "tiny-int8.tflite").read_bytes()


def run_snippet(code, directory, sample):
    namespace = {"sample": sample}
    with contextlib.chdir(directory):
        exec(code.replace("np.zeros(", "sample + np.zeros(", 1), namespace)
    return namespace["y"]


@pytest.mark.parametrize(("run", "count"), [("first_run", 2), ("keras_run", 3)])
def test_each_snippet_gives_the_output_that_was_scored(request, run, count):
    project, _ = request.getfixturevalue(run)
    directory, files = project.directory / "runs/tiny", project.read_results()["artifacts"]
    snippets = re.findall("<code[^>]*>(import .*?)</code>", (directory / "report.html").read_text(), re.S)
    assert len(snippets) == len(files) == count
    for file, code in zip(files, map(html.unescape, snippets), strict=True):
        scores = np.load(directory / file["scores"])
        arguments = code, directory, np.load(project.directory / "data.npz")["x"][scores["rows"][0]]
        output = (
            call_in_framework_process("keras", run_snippet, *arguments)
            if file["format"] == "native"
            else run_snippet(*arguments)
        )
        np.testing.assert_allclose(output, scores["outputs"][:1], atol=1e-4)
