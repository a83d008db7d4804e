"""`predict`, `evaluate`, `inspect` and `load`, on files that a run has written."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from support.in_process import get_artifacts_by_name

import trimkit

FILE_NAMES = ["dense.onnx", "dense.tflite", "int8.onnx", "int8.tflite"]
FRAMEWORK_IMPORT = re.compile(r"\| +(tensorflow|keras|tf_keras|torch)$", re.MULTILINE)


@pytest.mark.parametrize("name", FILE_NAMES)
def test_predict_on_raw_images_matches_stored_outputs(name, completed_run, photos):
    artifact = get_artifacts_by_name(completed_run)[name]
    scores = np.load(completed_run.folder / artifact["scores"])
    model = trimkit.load(completed_run.folder / artifact["path"])

    prediction = model.predict(photos)

    assert artifact["metrics"]["accuracy"] == 1
    assert prediction.labels == [name.partition("/")[0] for name in prediction.names]
    np.testing.assert_allclose(prediction.outputs[scores["rows"]], scores["outputs"], atol=1e-4)
    image = Image.open(photos / prediction.names[0])
    for raw in (image, np.asarray(image), photos / prediction.names[0]):
        np.testing.assert_allclose(model.predict(raw).outputs, prediction.outputs[:1], atol=1e-4)


def test_integer_inputs_are_rounded_and_clipped(completed_run):
    model = trimkit.load(completed_run.folder / "keras/int8.tflite")
    out_of_range = np.zeros((12, 14, 3), np.float32) + np.float32([9000, -9000, -9000])
    assert model.manifest["inputs"][0]["dtype"] == "int8"
    assert model.predict(out_of_range).labels == ["red"]


def test_evaluate_reproduces_the_run_and_excludes_training_samples(completed_run, photos):
    results = trimkit.evaluate([completed_run.folder / "keras" / name for name in FILE_NAMES[1::2]], photos)

    for name, artifact in get_artifacts_by_name(results).items():
        original = get_artifacts_by_name(completed_run)[name]
        assert (artifact["test_samples"], artifact["test_digest"]) == (12, original["test_digest"])
        assert artifact["metrics"]["sqnr_db"] == pytest.approx(original["metrics"]["sqnr_db"])
        assert artifact["integer_share"] == original["integer_share"] == name.startswith("int8")


def test_accuracy_near_chance_adds_a_note_with_likely_causes(completed_run, photos):
    settings = {"data.preprocess": [{"resize": [8, 8]}, {"normalize": {"mean": [-900, 900, 900], "std": 1}}]}
    (artifact,) = trimkit.evaluate(completed_run.folder / "keras/dense.onnx", photos, settings=settings)[
        "artifacts"
    ]
    assert re.search("near chance.*wrong range.*class order", artifact["notes"][0])


def test_the_commands_import_no_framework(completed_run, photos, run_command):
    files = [completed_run.folder / "keras" / name for name in FILE_NAMES[2:]]
    commands = [
        ("predict", files[1], photos / "red/00.png"),
        ("inspect", files[0], "--json"),
        ("evaluate", *files, "--data", photos, "--json"),
    ]

    predicted, inspected, evaluated = (
        run_command(*arguments, flags=["-X", "importtime"]) for arguments in commands
    )

    for process in (predicted, inspected, evaluated):
        assert process.returncode == 0 and "| trimkit.formats.registry" in re.sub(
            r"\| +", "| ", process.stderr
        )
        assert not FRAMEWORK_IMPORT.search(process.stderr)
    assert not re.search(r"\| +(sklearn|pandas)$", predicted.stderr + inspected.stderr, re.MULTILINE)
    assert not re.search(r"\| +onnx$", predicted.stderr, re.MULTILINE)
    (row,) = csv.DictReader(predicted.stdout.splitlines())
    assert list(row) == ["sample", "prediction", "red", "green", "blue"]
    assert (row["sample"], row["prediction"]) == ("00.png", "red")
    layers = json.loads(inspected.stdout)["layers"]
    assert [(layer["kind"], layer["integer"]) for layer in layers] == [("conv", True), ("dense", True)]
    artifacts = json.loads(evaluated.stdout)["artifacts"]
    assert [artifact["metrics"]["accuracy"] for artifact in artifacts] == [1, 1]


def test_checksum_mismatch_is_rejected(completed_run, tmp_path):
    shutil.copy(completed_run.folder / "keras/dense.onnx", tmp_path / "int8.onnx")
    shutil.copy(completed_run.folder / "keras/int8.onnx.json", tmp_path)
    with pytest.raises(trimkit.InputError, match="SHA-256"):
        trimkit.load(tmp_path / "int8.onnx")


def test_a_native_keras_file_is_scored_and_timed_in_its_framework(completed_run):
    files = get_artifacts_by_name(completed_run)
    assert "int8.keras" not in files
    assert files["dense.keras"]["metrics"]["accuracy"] == 1 and files["dense.keras"]["latency_ms"] > 0
    assert files["dense.keras"]["macs"] == files["dense.onnx"]["macs"] == files["int8.tflite"]["macs"]
