"""Every recipe in configs/ runs, shortened, with synthetic data instead of its download."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.in_process import get_artifacts_by_name, run_in_process

import trimkit

CONFIGS = Path(__file__).parents[2] / "configs"
RELOAD_SCRIPT = """
import sys, numpy, torch, torch.ao.quantization.fx._decomposed
model = torch.export.load(sys.argv[1]).module()
numpy.save(sys.argv[3], model(torch.from_numpy(numpy.load(sys.argv[2]))).detach().numpy())
assert "trimkit" not in sys.modules
"""
RESNEXT_SOURCE = """
import torch
from timm.models.resnet import Bottleneck, ResNet

def small():
    sizes = {"cardinality": 8, "base_width": 8, "channels": (32, 64, 128, 256)}
    network = ResNet(Bottleneck, (1, 1, 1, 1), num_classes=3, zero_init_last=False, **sizes).eval()
    # The head detects the photos' colors. With a random one, int8 would be at the fidelity limit.
    colors = (0.24 + 0.39 * torch.eye(3))[..., None, None].expand(3, 3, 32, 32)
    features = network.forward_head(network.forward_features(colors), pre_logits=True).detach()
    network.fc.weight.data = features - features.mean(0)
    return network
"""


def test_every_recipe_has_a_test():
    tested_recipes = {
        "quickstart",
        "mnist",
        "jet_tagging",
        "housing",
        "yeast",
        "cifar10_resnet18",
        "imagenet_resnet50",
        "imagenet_resnext101",
    }
    # These run with the tests of their features.
    tested_recipes |= {"data_free_resnet20", "compare_quantizers"}
    assert {path.stem for path in CONFIGS.glob("*.yaml")} == tested_recipes


def write_synthetic_data(directory, shape, class_count, sample_count):
    """Return the settings that replace the download by images whose brightness encodes the class."""
    labels = np.arange(sample_count) % class_count
    noise = np.random.default_rng(0).integers(0, 40, (sample_count, *shape))
    np.savez(directory / "data.npz", x=(noise.T + labels * (200 // class_count)).T.astype(np.uint8), y=labels)
    return {"data.source": "arrays", "data.name": None, "data.path": str(directory / "data.npz")}


@run_in_framework_process("torch")
def test_quickstart(tmp_path):
    files = get_artifacts_by_name(
        run_in_process(CONFIGS / "quickstart.yaml", tmp_path, {"frameworks": ["torch"]})
    )
    assert files["sparse-int8.onnx"]["sparsity"] >= 0.75
    assert files["sparse-int8.onnx"]["metrics"]["accuracy"] >= 0.95


@pytest.mark.parametrize("framework", ["keras", "torch"])
@run_in_framework_process()
def test_mnist(framework, tmp_path):
    settings = write_synthetic_data(tmp_path, (28, 28), 2, 200) | {"frameworks": [framework]}

    dense, dynamic, static = run_in_process(CONFIGS / "mnist.yaml", tmp_path / "out", settings).artifacts

    assert max(dynamic["bytes"], static["bytes"]) < dense["bytes"] / 2
    assert 0 < dynamic["integer_share"] < static["integer_share"] == 1


@run_in_framework_process("keras")
def test_jet_tagging(tmp_path):
    settings = write_synthetic_data(tmp_path, (16,), 5, 500) | {
        "frameworks": ["keras"],
        "stages.dense.epochs": 4,
    }
    settings |= {"stages.dense.batch_size": 32, "stages.dense.learning_rate": 0.01}
    settings |= {"stages.sparse.begin_step": 10, "stages.sparse.frequency": 5}

    files = get_artifacts_by_name(run_in_process(CONFIGS / "jet_tagging.yaml", tmp_path / "out", settings))

    assert len(files) == 6
    for name, artifact in files.items():
        assert (artifact["sparsity"] >= 0.75, artifact["integer_share"]) == ("sparse" in name, "-" in name)


def run_table_recipe(name, framework, columns, directory, overrides=()):
    """Run a recipe on a CSV file of `columns`, and return each model's metrics."""
    rows = np.column_stack(list(columns.values()))
    np.savetxt(directory / "table.csv", rows, "%g", ",", header=",".join(columns), comments="")
    settings = {
        "frameworks": [framework],
        "data.path": str(directory / "table.csv"),
        "stages.dense.epochs": 20,
    }
    artifacts = run_in_process(
        CONFIGS / f"{name}.yaml", directory / "out", settings | dict(overrides)
    ).artifacts
    assert [artifact["model"] for artifact in artifacts] == ["dense", "pruned", "dense-int8", "pruned-int8"]
    return [artifact["metrics"] for artifact in artifacts]


@run_in_framework_process("torch")
def test_housing(tmp_path):
    income, age = np.random.default_rng(0).uniform(1, 10, (2, 600))
    columns = {"income": income, "age": age, "median_house_value": 4e4 * income + 300 * age**2}
    qat_settings = {"stages.dense-int8.mode": "qat", "stages.dense-int8.epochs": 2}

    for metrics in run_table_recipe("housing", "torch", columns, tmp_path, qat_settings):
        assert metrics["r2"] > 0.98
        assert 100 < metrics["mae"] < 10_000


@run_in_framework_process("keras")
def test_yeast(tmp_path):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(4, 400))
    labels = rng.normal(size=(14, 4)) @ features > 0
    columns = {f"Att{index}": column for index, column in enumerate(features, 1)}
    columns |= {f"Class{index}": column for index, column in enumerate(labels, 1)}

    for metrics in run_table_recipe("yeast", "keras", columns, tmp_path):
        assert metrics["average_precision"] > 0.95


@run_in_framework_process("torch")
def test_cifar10_resnet18(tmp_path):
    settings = write_synthetic_data(tmp_path, (8, 8, 3), 2, 80) | {"frameworks": ["torch"]}
    settings |= {"stages.dense.epochs": 3, "stages.dense.batch_size": 8, "stages.dense.learning_rate": 0.001}
    settings |= {"stages.pruned.epochs": 1, "stages.pruned.learning_rate": 0.001}
    settings |= {"stages.pruned-int8.effort": "fast", "stages.export.from": ["dense", "pruned-int8"]}

    dense, small = run_in_process(CONFIGS / "cifar10_resnet18.yaml", tmp_path / "out", settings).artifacts

    assert small["macs"] <= 0.52 * dense["macs"] and small["integer_share"] == 1


@pytest.fixture
def unlabeled_photos(photos, tmp_path):
    """The networks below have random weights, so with labeled data they would be rejected as constant."""
    (directory := tmp_path / "unlabeled").mkdir()
    for path in photos.glob("*/*.png"):
        shutil.copy(path, directory / f"{path.parent.name}-{path.name}")
    return directory


def get_imagenet_settings(photos):
    steps = [{"resize": 36}, {"center_crop": 32}, {"scale": 1 / 255}]
    return {"data.path": str(photos), "data.preprocess": steps, "stages.int8.effort": "fast"}


@run_in_framework_process("torch")
def test_imagenet_resnet50_uses_hub_preprocessing(photos, unlabeled_photos, tmp_path):
    import timm
    import torch

    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "weights.pth")
    model = {"pretrained": "timm:test_resnet", "weights": str(tmp_path / "weights.pth"), "num_classes": 3}
    settings = get_imagenet_settings(unlabeled_photos) | {
        "model": model,
        "data.preprocess": None,
        "stages.export.formats": ["onnx"],
    }

    with_data = run_in_process(CONFIGS / "imagenet_resnet50.yaml", tmp_path / "with", settings)
    without_data = run_in_process({"model": model, "stages": [{"stage": "export"}]}, tmp_path / "without")

    assert get_artifacts_by_name(with_data)["int8.onnx"]["integer_share"] == 1
    first, second = (trimkit.load(run.folder / "torch/source.onnx") for run in (with_data, without_data))
    assert {"center_crop": 160} in second.manifest["preprocessing"]["inputs"]["x"]["steps"]
    np.testing.assert_array_equal(first.predict(photos / "red").scores, second.predict(photos / "red").scores)


@run_in_framework_process("torch")
def test_imagenet_resnext101_reloads_without_trimkit(unlabeled_photos, tmp_path):
    from trimkit.core.preprocessing_spec import PreprocessingSpec
    from trimkit.data.raw_inputs import read_raw_inputs

    (tmp_path / "resnext.py").write_text(RESNEXT_SOURCE)
    settings = get_imagenet_settings(unlabeled_photos) | {
        "model": {"factory": f"{tmp_path}/resnext.py:small"},
        "frameworks": "torch",
    }

    results = run_in_process(CONFIGS / "imagenet_resnext101.yaml", tmp_path / "out", settings)

    files = get_artifacts_by_name(results)
    program = files["int8.pt2"]
    assert files["int8.onnx"]["integer_share"] == 1
    assert program["bytes"] < files["source.pt2"]["bytes"] / 3
    assert program["metrics"]["sqnr_db"] > 20 and program["latency_ms"] > 0
    scores = np.load(results.folder / program["scores"])
    preprocessing = trimkit.load(results.folder / "torch/int8.onnx").manifest["preprocessing"]
    ((_, batch),) = read_raw_inputs(PreprocessingSpec(**preprocessing), unlabeled_photos, 60)
    np.save(tmp_path / "x.npy", batch["input"][scores["rows"]].transpose(0, 3, 1, 2).copy())
    arguments = [results.folder / program["path"], "x.npy", "y.npy"]
    subprocess.run([sys.executable, "-c", RELOAD_SCRIPT, *arguments], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), scores["outputs"], atol=1e-4)
