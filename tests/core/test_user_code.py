"""Imports of user modules: name collisions and edits."""

import shutil
import sys

import pytest
from support.projects import write_files

from trimkit.core import user_code


@pytest.fixture(autouse=True)
def clean_imports():
    with user_code.prefer_original_source(None):
        yield
        user_code.unload_modules()


@pytest.mark.parametrize(("file", "location"), [("model.py", "model.py"), ("nets/small.py", "nets.small")])
def test_modules_with_the_same_name_do_not_collide(tmp_path, file, location):
    for name in "ab":
        write_files(tmp_path / name, {file: "from helper import WIDTH", "helper.py": f"WIDTH = '{name}'"})
    assert [user_code.import_object(f"{tmp_path / name / location}:WIDTH") for name in "aba"] == list("aba")


def test_a_file_may_be_named_like_a_library(tmp_path):
    write_files(tmp_path, {"shutil.py": "WIDTH = 3"})
    assert user_code.import_object(f"{tmp_path}/shutil.py:WIDTH") == 3 and sys.modules["shutil"] is shutil


def test_original_is_imported_instead_of_its_copy_until_it_is_edited(tmp_path):
    for name in ("original", "copy"):
        write_files(tmp_path / name, {"model.py": "LOCATION = __file__"})
    with user_code.prefer_original_source(f"{tmp_path}/original/model.py:LOCATION"):
        assert (
            user_code.import_object(f"{tmp_path}/copy/model.py:LOCATION") == f"{tmp_path}/original/model.py"
        )
        write_files(tmp_path, {"original/model.py": "LOCATION = 'edited'"})
        assert user_code.import_object(f"{tmp_path}/copy/model.py:LOCATION") == f"{tmp_path}/copy/model.py"


def test_metric_in_the_same_file_as_the_factory_keeps_its_name(tmp_path):
    path = tmp_path / "project.py"
    path.write_text("def build():\n    return 'model'\n\ndef score():\n    return 'metric'\n")
    with user_code.prefer_original_source(f"{path}:build"):
        assert user_code.import_object(f"{path}:score")() == "metric"
    user_code.unload_modules()
