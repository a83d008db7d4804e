"""No command overwrites or deletes a file that trimkit did not write."""

import errno
import functools
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import in_process
from support.projects import Project, write_model_and_data

from trimkit.api.templates import write_template
from trimkit.core import progress
from trimkit.core.errors import InputError, StageError
from trimkit.pipeline.cache.store import Cache
from trimkit.pipeline.execution import local
from trimkit.pipeline.output.directory import INDEX_FILE_NAME, OutputDirectory
from trimkit.stages import data as data_stage

USER_CONTENT = b"user content"
RECIPE = {
    "data": {"source": "arrays", "path": "data.npz"},
    "model": {"file": "net.onnx"},
    "stages": [{"stage": "export"}, {"stage": "evaluate"}],
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRIMKIT_CACHE", str(tmp_path / "cache"))
    write_model_and_data(tmp_path)
    Path("out").mkdir()


def write_outputs(files, inputs=()):
    output = OutputDirectory(Path("out"), inputs)
    output.write_files(files)
    output.remove_stale_files()


@pytest.mark.parametrize("name", ["model.h", "model.h/model.c"])
@pytest.mark.parametrize("link_target", ["missing", "../data.npz"])
def test_symbolic_link_at_an_output_path_is_refused(name, link_target):
    Path("out/model.h").symlink_to(link_target)
    with pytest.raises(InputError, match=r"model\.h was not written by trimkit"):
        write_outputs({name: b"new"})
    assert Path("out/model.h").readlink() == Path(link_target) and not Path("out/missing").exists()


def test_stale_cleanup_does_not_follow_a_link_to_a_moved_output():
    write_outputs({"model.onnx": b"old"})
    Path("out/model.onnx").rename("out/release.onnx")
    Path("out/model.onnx").symlink_to("release.onnx")
    write_outputs({})
    assert Path("out/model.onnx").read_bytes() == Path("out/release.onnx").read_bytes() == b"old"


@pytest.mark.parametrize(("files", "expected_name"), [({}, "a"), ({"a": b"new"}, "a.edited")])
def test_edit_that_preserves_size_and_modification_time_is_kept(files, expected_name):
    write_outputs({"a": bytes(len(USER_CONTENT))})
    file_stat = Path("out/a").stat()
    Path("out/a").write_bytes(USER_CONTENT)
    os.utime("out/a", ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    write_outputs(files)
    assert Path("out", expected_name).read_bytes() == USER_CONTENT


def test_user_file_at_the_path_of_an_interrupted_write_is_kept():
    with pytest.raises(StageError):
        write_outputs({"a": Path("missing")})
    Path("out/a").write_bytes(USER_CONTENT)
    write_outputs({"a": b"new"})
    assert Path("out/a.edited").read_bytes() == USER_CONTENT


def test_index_without_digests_still_identifies_outputs():
    write_outputs({"replaced": b"old", "stale": b"old"})
    file_index = json.loads(Path("out", INDEX_FILE_NAME).read_bytes())
    Path("out", INDEX_FILE_NAME).write_text(
        json.dumps({name: entry[:2] for name, entry in file_index.items()})
    )
    write_outputs({"replaced": b"new"})
    assert {path.name for path in Path("out").iterdir()} == {INDEX_FILE_NAME, "replaced"}


def test_earlier_output_that_is_an_input_is_kept_with_its_sidecar_files():
    write_outputs(
        dict.fromkeys(["model.keras", "model.keras.json", "model.source/net.py", "results.csv"], b"old")
    )
    inputs = [Path("out/model.keras"), Path("out/results.csv")]
    with pytest.raises(InputError, match=r"overwrite its own input, .*results\.csv"):
        write_outputs({"results.csv": b"new"}, inputs)
    write_outputs({}, inputs)
    assert len(list(Path("out").glob("[!.]*"))) == 4


def test_output_directory_inside_the_data_directory_is_refused():
    Path("images").mkdir()
    with pytest.raises(InputError, match=r"write into its own input, .*images"):
        in_process.run_in_process(RECIPE | {"data": {"source": "images", "path": "images"}}, "images/out")
    assert not any(Path("images").iterdir())


def test_output_directory_may_contain_the_model_and_the_data():
    contents = {name: Path(name).read_bytes() for name in ("net.onnx", "data.npz")}
    for _ in range(2):
        in_process.run_in_process(RECIPE, ".")
    assert {name: Path(name).read_bytes() for name in contents} == contents


def test_earlier_output_that_a_factory_reads_is_not_removed(tmp_path):
    write_outputs({"samples.npz": Path("data.npz")})
    Path("loader.py").write_text("import numpy\ndef load():\n    return dict(numpy.load('out/samples.npz'))")
    settings = ["data={source: python, factory: loader.py:load}", "stages=[{stage: export}]"]
    Path("out/logs").mkdir()
    Path("out/logs/files.log").write_bytes(USER_CONTENT)
    Project.create(tmp_path).run("run", "--out", "out", *(f"--set={setting}" for setting in settings))
    assert np.load("out/samples.npz")["x"].shape == (300, 16)
    assert Path("out/logs/files.log").read_bytes() == USER_CONTENT and Path("out/logs1/files.log").exists()


def test_log_directory_is_reused_and_avoids_user_files():
    for _ in range(2):
        assert OutputDirectory(Path("out")).create_logs(["files"]) == Path("out/logs")
        write_outputs({})
    Path("out/logs/torch.log").write_bytes(USER_CONTENT)
    assert OutputDirectory(Path("out")).create_logs(["files", "torch"]) == Path("out/logs1")


def test_init_does_not_write_through_a_dangling_link():
    Path("mnist.yaml").symlink_to("elsewhere.yaml")
    with pytest.raises(InputError, match="already exists"):
        write_template("mnist")
    assert not Path("elsewhere.yaml").exists()


def test_cache_cleanup_keeps_user_files_with_hexadecimal_names():
    path = Path("cache/digests", "a" * 40)
    path.parent.mkdir(parents=True)
    path.write_bytes(USER_CONTENT)
    assert Cache().remove_old_entries() and path.exists()


def test_full_output_disk_is_named_when_copying_from_the_cache(monkeypatch):
    def fail_copy(source, destination):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(source), None, str(destination))

    monkeypatch.setattr(shutil, "copy2", fail_copy)
    with pytest.raises(StageError, match="output directory out: No space left") as error:
        in_process.run_in_process(RECIPE, "out")
    assert "cache" not in str(error.value)


def test_full_output_disk_is_named_when_a_worker_cannot_write_its_log(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=(path != Path("out")) * 1e9))
    message = str(local._create_disk_full_error(Path("cache"), Path("out/logs")))
    assert "the output directory out is full" in message and "cache" not in message.lower()


def test_task_notes_are_in_results_json_on_cold_and_cached_runs(monkeypatch):
    run_data_stage = data_stage.run
    note = "skipped " + os.fsdecode(b"caf\xe9.png")
    run_with_note = functools.wraps(run_data_stage)(
        lambda job: (run_data_stage(job), progress.add_note(note))
    )
    monkeypatch.setattr(data_stage, "run", run_with_note)
    for output_directory in ("cold", "cached"):
        in_process.run_in_process(RECIPE, output_directory)
        assert (
            f"prepare data: {note}"
            in json.loads(Path(output_directory, "results.json").read_bytes())["notes"]
        )
        monkeypatch.delattr(data_stage, "run", raising=False)
