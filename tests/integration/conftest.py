import shutil

import pytest
from support.projects import Project


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    """A project after its first run, and that run's output. Tests that modify it use `cached_project`."""
    project = Project.create(tmp_path_factory.mktemp("first"))
    return project, project.run("run")


@pytest.fixture
def cached_project(first_run, tmp_path):
    """A copy of the `first_run` project and its cache, without the output directory."""
    shutil.copytree(first_run[0].directory, tmp_path / "copy", ignore=shutil.ignore_patterns("runs"))
    return Project(tmp_path / "copy")


@pytest.fixture
def new_project(tmp_path):
    return Project.create(tmp_path)
