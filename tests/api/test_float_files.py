"""Float ONNX and TFLite files as models, and the errors of `compress` for invalid input."""

import pickle
import re
import shutil

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.in_process import compress_in_process, get_artifacts_by_name, run_in_process

import trimkit

RNG = np.random.default_rng(0)
WEIGHT = RNG.standard_normal((6, 3)).astype(np.float32)
SAMPLES = RNG.standard_normal((103, 6)).astype(np.float32)
LABELS = (SAMPLES @ WEIGHT).argmax(axis=1)


def write_linear_model(path, batch_size="batch", weight=WEIGHT, **options):
    """Write a third-party file, with an old opset and no manifest."""
    value_infos = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch_size, *shape])
        for name, shape in (("x", weight.shape[:1]), ("y", weight.shape[1:]))
    ]
    node, initializer = helper.make_node("MatMul", ["x", "w"], ["y"]), numpy_helper.from_array(weight, "w")
    graph = helper.make_graph([node], "linear", value_infos[:1], value_infos[1:], [initializer])
    onnx.save(
        helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 11)]), path, **options
    )
    return path


@pytest.mark.parametrize("name", ["dense.onnx", "dense.tflite"])
def test_exported_float_file_keeps_its_preprocessing_classes_and_test_split(
    name, completed_run, photos, tmp_path
):
    results = compress_in_process(completed_run.folder / "keras" / name, photos, tmp_path)

    quantized = results.artifacts[-1]
    assert quantized["format"] == get_artifacts_by_name(completed_run)[name]["format"]
    assert quantized["test_digest"] == get_artifacts_by_name(completed_run)[name]["test_digest"]
    assert (quantized["integer_share"], quantized["metrics"]["accuracy"]) == (1, 1)
    assert trimkit.load(tmp_path / quantized["path"]).predict(photos / "blue/00.png").labels == ["blue"]


def test_fixed_batch_file_scores_each_sample_once_and_external_data_is_inlined(tmp_path):
    path = write_linear_model(
        tmp_path / "model.onnx", 4, save_as_external_data=True, size_threshold=0, location="weights.bin"
    )
    assert trimkit.inspect(path)["layers"][0]["weights"] == WEIGHT.size

    results = compress_in_process(
        path, {"train": (SAMPLES, LABELS), "test": (SAMPLES[:10], LABELS[:10])}, tmp_path / "out"
    )

    (tmp_path / "weights.bin").unlink()
    source, quantized = results.artifacts
    outputs = np.load(results.folder / source["scores"])["outputs"]
    np.testing.assert_allclose(outputs, SAMPLES[:10] @ WEIGHT, atol=1e-5)
    assert quantized["integer_share"] == 1
    for artifact in results.artifacts:
        standalone_path = shutil.copy(results.folder / artifact["path"], tmp_path / "standalone.onnx")
        np.testing.assert_allclose(
            trimkit.load(standalone_path).predict(SAMPLES[:10]).outputs, outputs, atol=0.15
        )


def test_quantized_file_is_independent_of_the_test_split(tmp_path):
    path, contents = write_linear_model(tmp_path / "model.onnx"), set()
    for name, test in {"original": (SAMPLES, LABELS), "perturbed": (SAMPLES * 50, LABELS[::-1])}.items():
        results = compress_in_process(
            path, {"train": (SAMPLES, LABELS), "test": test}, tmp_path / name, max_drop=10
        )
        contents.add((results.folder / results.artifacts[-1]["path"]).read_bytes())
    assert len(contents) == 1


def test_regression_model_is_compared_with_its_float_file(tmp_path):
    path = write_linear_model(tmp_path / "model.onnx", weight=WEIGHT[:, :1])

    results = compress_in_process(path, (SAMPLES, SAMPLES @ WEIGHT[:, 0]), tmp_path / "out")

    metrics = results.artifacts[-1]["metrics"]
    assert metrics["sqnr_db"] > 30 and metrics["accuracy"] is None
    prediction = trimkit.load(results.folder / "onnx/quantized.onnx").predict(SAMPLES)
    assert prediction.labels is None
    np.testing.assert_allclose(prediction.scores, SAMPLES @ WEIGHT[:, :1], atol=0.15)


def test_unlabeled_data_reports_agreement_and_accepts_class_names(tmp_path):
    settings = {"data.classes": ["a", "b", "c"]}

    results = compress_in_process(
        write_linear_model(tmp_path / "model.onnx"), SAMPLES, tmp_path / "out", settings=settings
    )

    metrics = results.artifacts[-1]["metrics"]
    assert metrics["accuracy"] is None and metrics["agreement"] > 0.9 and 0 < metrics["kl"] < 0.01
    labels = trimkit.load(results.folder / "onnx/source.onnx").predict(SAMPLES).labels
    assert labels == ["abc"[label] for label in LABELS]


@pytest.mark.parametrize(
    ("name", "stage", "message"),
    [
        ("dense.onnx", {"stage": "prune"}, "can only be quantized"),
        ("dense.tflite", {"stage": "export", "formats": ["onnx"]}, "exports to tflite"),
        ("int8.onnx", {"stage": "quantize"}, "already quantized"),
        ("int8.tflite", {"stage": "quantize"}, "already quantized"),
    ],
)
def test_unsupported_stage_is_rejected(name, stage, message, completed_run, photos, tmp_path):
    data = {"source": "images", "path": str(photos), "preprocess": [{"resize": [8, 8]}]}
    recipe = {"data": data, "model": {"file": str(completed_run.folder / "keras" / name)}, "stages": [stage]}
    with pytest.raises(trimkit.InputError, match=message):
        run_in_process(recipe, tmp_path)


def test_compress_reports_missing_arguments(tmp_path):
    with pytest.raises(trimkit.InputError, match=r"weights only.*model\.factory"):
        trimkit.compress("net.weights.h5", SAMPLES, out=tmp_path)
    with pytest.raises(trimkit.InputError, match=r"--data.*data_free"):
        trimkit.compress(write_linear_model(tmp_path / "model.onnx"), out=tmp_path)


def test_in_memory_dataframe_and_unseen_category(tmp_path):
    frame = pd.DataFrame({"size": SAMPLES[:, 0], "color": np.where(LABELS, "red", "blue"), "kind": LABELS})
    weight = np.float32([WEIGHT[0], [5, 0, 0], [0, 5, 5]])

    path = write_linear_model(tmp_path / "model.onnx", weight=weight)
    compress_in_process(path, frame, tmp_path / "out", label="kind", settings={"data.categorical": "color"})

    with pytest.warns(UserWarning, match="'color'.*'green'"):
        prediction = trimkit.load(tmp_path / "out/onnx/source.onnx").predict({"size": 2, "color": "green"})
    np.testing.assert_allclose(prediction.outputs, 2 * WEIGHT[:1], atol=1e-5)


class _UnsafePickle:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", r"wrong input shape.*\[8, 8, 3\].*\[9, 9, 3\]"),
        ("classes", r"wrong class count.*\[3\].*2 classes"),
        ("image", r"corrupt.*07\.png"),
        ("empty", "class 'grey' is empty"),
        ("truncated", r"model\.onnx.*truncated"),
        ("pickle", r"model\.pt.*(pickle|code)"),
    ],
)
def test_invalid_input_prints_one_error_and_exits_with_status_2(
    fault, message, completed_run, photos, run_command, tmp_path
):
    model = shutil.copyfile(completed_run.folder / "keras/dense.onnx", tmp_path / "model.onnx")
    data, size = shutil.copytree(photos, tmp_path / "photos"), 9 if fault == "shape" else 8
    settings = ["--set", f"data.preprocess=[{{resize: [{size}, {size}]}}]"]
    match fault:
        case "classes":
            shutil.rmtree(data / "blue")
        case "empty":
            (data / "grey").mkdir()
        case "image" | "truncated":
            path = model if fault == "truncated" else data / "red/07.png"
            path.write_bytes(path.read_bytes()[:300])
        case "pickle":
            model = tmp_path / "model.pt"
            model.write_bytes(pickle.dumps(_UnsafePickle(), protocol=2))
            settings += ["--set", "model.architecture=small_cnn"]

    process = run_command("compress", model, "--data", data, *settings)

    errors = [line for line in process.stderr.splitlines() if not line.startswith("[")]
    assert process.returncode == 2 and len(errors) == 1, process.stderr
    assert re.match(f"error: .*{message}", errors[0])
    assert not (tmp_path / "ran").exists()
