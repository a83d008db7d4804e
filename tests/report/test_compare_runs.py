import json
from pathlib import Path

import numpy as np
import pytest
from support.report_fixtures import create_run, save_results

from trimkit.api.compare import write_comparison
from trimkit.core.errors import InputError


@pytest.fixture
def runs(tmp_path):
    directories = [tmp_path / "monday/jets", tmp_path / "tuesday/jets"]
    return {directory: create_run(directory) for directory in directories}


def test_merged_paths_are_relative_to_the_output_directory(runs, tmp_path):
    _, second = runs
    runs[second].update(cpu="Another CPU", require={"max_drop": 1.0})
    save_results(runs[second], second)
    output_directory = tmp_path / "deep/out"
    merged = write_comparison(list(runs), output_directory)
    artifacts = merged["artifacts"]
    assert [artifact["params"]["run"] for artifact in artifacts] == 6 * ["monday/jets"] + 6 * ["tuesday/jets"]
    assert all(
        (output_directory / artifact["scores"]).exists()
        and (output_directory / f"{artifact['path']}.json").exists()
        for artifact in artifacts
    )
    assert json.loads((output_directory / "results.json").read_text())["artifacts"] == artifacts
    assert "../../monday/jets/keras/sparse-int8.tflite" in (output_directory / "report.html").read_text()
    assert (
        artifacts[0]["latency_ms"]
        and artifacts[6]["latency_ms"] is None
        and "Another CPU" in artifacts[6]["notes"][0]
    )
    # An earlier comparison may be replaced.
    assert len(write_comparison([second], output_directory)["artifacts"]) == 6


def test_runs_with_different_test_data_are_rejected(runs, tmp_path):
    create_run(tmp_path / "other", digest="different")
    with pytest.raises(InputError, match=r"test data of 'monday/jets' and '.*other' differ"):
        write_comparison([*runs, tmp_path / "other"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_run_is_never_overwritten(runs):
    first, second = runs
    original_content = (first / "results.json").read_bytes()
    for directories in ([first, second], [second]):
        with pytest.raises(InputError, match="would overwrite"):
            write_comparison(directories, first)
    assert (first / "results.json").read_bytes() == original_content


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:100], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 7'), "format_version 7"),
        (lambda text: text.replace('"bytes": 7000', '"bytes": "few"'), r"artifacts\.2\.bytes"),
        (lambda text: text.replace('"metrics"', '"other"'), r"artifacts\.0\.metrics is missing"),
    ],
)
def test_invalid_results_raise_an_input_error(runs, tmp_path, corrupt, message):
    path = next(iter(runs)) / "results.json"
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(InputError, match=message):
        write_comparison(list(runs), tmp_path / "out")


def test_directory_without_results_raises_an_input_error(tmp_path):
    with pytest.raises(InputError, match="not a run directory"):
        write_comparison([tmp_path], tmp_path / "out")


@pytest.fixture
def plot_names(monkeypatch):
    """Replace the slow report with one that contains the plots in the returned list."""
    names = ["roc.png"]

    def write_plots(results, directory, report_directory):
        for name in names:
            (report_directory / name).write_text("plot")

    monkeypatch.setattr("trimkit.api.compare.write_report", write_plots)
    return names


def test_only_files_of_an_earlier_comparison_are_replaced_or_removed(runs, tmp_path, plot_names):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "weights.png").write_text("user content")
    write_comparison(list(runs), output_directory)
    plot_names[:] = ["tradeoff.png"]
    write_comparison(list(runs), output_directory)
    assert {path.name for path in output_directory.glob("*.png")} == {"weights.png", "tradeoff.png"}
    plot_names[:] = ["weights.png"]
    with pytest.raises(InputError, match=r"weights\.png was not written by trimkit"):
        write_comparison(list(runs), output_directory)
    assert (output_directory / "weights.png").read_text() == "user content"


def test_comparison_without_a_file_index_is_backed_up_and_replaced(runs, tmp_path, plot_names):
    (tmp_path / "results.json").write_text('{"compared": []}')
    for name in ("roc.png", "tsne.png"):
        (tmp_path / name).write_text("unknown origin")
    write_comparison(list(runs), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.glob("*.png*")} == {
        "roc.png": "plot",
        "roc.png.edited": "unknown origin",
        "tsne.png": "unknown origin",
    }


def test_results_written_by_version_0_2_are_migrated(tmp_path):
    directory = Path(__file__).parent / "version_1"
    stored = json.loads((directory / "results.json").read_text())
    assert stored["format_version"] == 1
    merged = write_comparison([directory], tmp_path)
    assert merged["format_version"] == 2
    for original, artifact in zip(stored["artifacts"], merged["artifacts"], strict=True):
        assert artifact["primary_metric"] == "accuracy"
        assert artifact["outputs"]["output"]["task"] == "classification"
        assert all(
            artifact["metrics"][key] == original["metrics"][key] for key in ("accuracy", "auc", "drop")
        )
    expected, actual = (
        np.load(directory / artifact["scores"])["outputs"] for artifact in stored["artifacts"]
    )
    sqnr_db = 10 * np.log10(expected.var(axis=0).mean() / np.mean((expected - actual) ** 2))
    assert merged["artifacts"][1]["metrics"]["sqnr_db"] == pytest.approx(sqnr_db, abs=1e-3)
    assert sqnr_db < stored["artifacts"][1]["metrics"]["sqnr_db"] - 3
