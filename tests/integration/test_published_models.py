"""Third-party models and tables, in their published formats."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.framework_process import run_in_framework_process
from support.in_process import compress_in_process, get_artifacts_by_name, run_in_process

import trimkit

FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
RESCALE_STEPS = [{"scale": 1 / 255}]
IMAGENET_STEPS = [
    *RESCALE_STEPS,
    {"normalize": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}},
]
TEST_SAMPLE_COUNT = 1000
SAMPLING_ERROR = 0.025
"""More than two standard errors of an accuracy measured on `TEST_SAMPLE_COUNT` samples."""


def load_subset(assets, name):
    """Return the last 200 test samples as the training split, and the first ones as the test split."""
    if name == "fashion":
        with (
            gzip.open(FASHION_DIRECTORY / "t10k-images-idx3-ubyte.gz") as images,
            gzip.open(FASHION_DIRECTORY / "t10k-labels-idx1-ubyte.gz") as labels,
        ):
            x = np.frombuffer(images.read(), np.uint8, offset=16).reshape(-1, 28, 28)
            y = np.frombuffer(labels.read(), np.uint8, offset=8)
    else:
        with np.load(assets / f"data/{name}.npz") as arrays:
            x, y = arrays["x_test"], arrays["y_test"]
    return {"train": (x[-200:], y[-200:]), "test": (x[:TEST_SAMPLE_COUNT], y[:TEST_SAMPLE_COUNT])}


def assert_int8_quality(results, accuracy=None, min_integer_fraction=0.95):
    assert {artifact["model"] for artifact in results.artifacts} == {"source", "quantized"}
    for artifact in results.artifacts:
        metrics = artifact["metrics"]
        if artifact["model"] == "source":
            assert metrics["accuracy"] == (accuracy and pytest.approx(accuracy, abs=SAMPLING_ERROR))
        else:
            assert artifact["integer_share"] >= min_integer_fraction
            assert artifact["bytes"] < get_artifacts_by_name(results)[f"source.{artifact['format']}"]["bytes"]
            assert metrics["drop"] < 1 if accuracy else metrics["agreement"] >= 0.9


@pytest.mark.parametrize(
    ("name", "data", "steps", "accuracy"),
    [
        ("cifar10_resnet8.h5", "cifar10", [], 0.8719),
        ("mnist_lstm.h5", "mnist", RESCALE_STEPS, 0.974),
        pytest.param(
            *("fashion_cnn.keras", "fashion", RESCALE_STEPS, 0.90),
            marks=pytest.mark.skipif(
                not FASHION_DIRECTORY.is_dir(), reason="dataset-fashion-mnist is not installed"
            ),
        ),
    ],
)
@run_in_framework_process("keras")
def test_keras_models_keep_their_accuracy(name, data, steps, accuracy, assets, tmp_path):
    settings = {"data.preprocess": steps, "stages.quantized.effort": "fast"}
    results = compress_in_process(
        assets / "models" / name, load_subset(assets, data), tmp_path, format="onnx,tflite", settings=settings
    )
    assert_int8_quality(results, accuracy, min_integer_fraction=0.95)


@pytest.mark.parametrize("name", ["wake_words_mobilenet.h5", "keyword_spotting_savedmodel", "jets_mlp.h5"])
@run_in_framework_process("keras")
def test_keras_models_without_data_agree_with_their_float_files(name, assets, tmp_path):
    if name.startswith("wake"):
        paths = sorted(assets.glob("data/imagenet/train/*/*"))[:100]
        samples = np.stack([Image.open(path).convert("RGB").resize((96, 96)) for path in paths]) / 255
    else:
        samples = np.random.default_rng(0).standard_normal((200, 16) if "jets" in name else (200, 49, 10, 1))
    settings = {"stages.quantized.effort": "fast"}
    path = assets / "models" / name
    assert_int8_quality(compress_in_process(path, samples, tmp_path, format="onnx,tflite", settings=settings))


@pytest.mark.parametrize(("framework", "formats"), [("torch", "onnx,tflite"), ("keras", "tflite")])
@run_in_framework_process()
def test_the_resnet20_checkpoint_keeps_its_accuracy(framework, formats, assets, tmp_path):
    weights = assets / "models/cifar10_resnet20.th"
    settings = {"model.architecture": "resnet20", "frameworks": framework}
    settings |= {"data.preprocess": IMAGENET_STEPS, "stages.quantized.effort": "fast"}
    data = load_subset(assets, "cifar10")
    assert_int8_quality(
        compress_in_process(weights, data, tmp_path, format=formats, settings=settings), 0.9173
    )


def test_third_party_files_are_scored_and_compressed(assets, tmp_path):
    tflite_path, onnx_path = assets / "models/cifar10_resnet8_int8.tflite", assets / "models/mnist_cnn.onnx"
    (tflite,) = trimkit.evaluate(tflite_path, assets / "data/cifar10.npz")["artifacts"]
    (onnx,) = trimkit.evaluate(onnx_path, digits := load_subset(assets, "mnist"))["artifacts"]

    assert (tflite["metrics"]["accuracy"], tflite["integer_share"]) == (pytest.approx(0.8697, abs=0.002), 1)
    assert onnx["metrics"]["accuracy"] > 0.97
    assert_int8_quality(compress_in_process(onnx_path, digits, tmp_path), onnx["metrics"]["accuracy"])


@pytest.mark.parametrize(
    ("name", "keys", "min_auc"),
    [
        ("magic04.data", {"label": 10}, 0.88),
        ("letter-recognition.data", {"label": 0}, 0.97),
        ("winequality-red.csv", {"label": "quality"}, 0.7),
        ("bank-additional.csv", {"label": "y"}, 0.85),
        ("breast-cancer-wisconsin.data", {"label": 10, "drop": [0]}, 0.97),
        ("credit-g.arff", {"label": "class"}, 0.7),
        ("penguins.csv", {"label": "species"}, 0.97),
    ],
)
@run_in_framework_process("torch")
def test_raw_table_predictions_match_evaluation(name, keys, min_auc, assets, tmp_path):
    table = assets / "data/tables" / name
    recipe = {
        "frameworks": "torch",
        "data": {"source": "table", "path": str(table), **keys},
        "model": {"architecture": "mlp"},
        "stages": [
            {"stage": "train", "epochs": 3, "batch_size": 128, "learning_rate": 0.01},
            {"stage": "quantize", "effort": "fast"},
            {"stage": "evaluate"},
        ],
    }

    for artifact in run_in_process(recipe, tmp_path).artifacts:
        scores = np.load(tmp_path / artifact["scores"])
        prediction = trimkit.load(tmp_path / artifact["path"]).predict(table)
        np.testing.assert_allclose(prediction.scores[scores["rows"]], scores["probabilities"], atol=1e-5)
        assert artifact["metrics"]["auc"] >= min_auc
