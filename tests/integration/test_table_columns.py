import shutil

import numpy as np
import pandas as pd
import pytest
from support import framework_process
from support.in_process import compress_in_process, get_artifacts_by_name, run_in_process

import trimkit


def build_recipe(path, **data):
    stages = [{"stage": "train", "epochs": 8, "learning_rate": 0.01}, {"stage": "evaluate"}]
    data = {"source": "table", "path": str(path), **data}
    return {"frameworks": ["torch"], "data": data, "model": {"architecture": "mlp"}, "stages": stages}


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("columns"), np.random.default_rng(0)
    frame = pd.DataFrame({"mass": rng.normal(50, 9, 400), "width": rng.normal(size=400)})
    frame["site"] = rng.choice(["east", "north", "west"], 400)
    frame["kind"] = np.where((frame["mass"] > 50) | (frame["site"] == "west"), "large", "small")
    frame.to_csv(directory / "table.csv", index=False)
    framework_process.call_in_framework_process(
        "torch", run_in_process, build_recipe(directory / "table.csv", label="kind"), directory / "out"
    )
    return frame, directory / "out/torch/train.onnx"


def test_manifest_identifies_the_label_and_columns_in_any_order(trained_model, tmp_path):
    frame, model = trained_model
    frame.loc[frame["site"] != "east", ["kind", "site", "width", "mass"]].to_csv(
        tmp_path / "other.csv", index=False
    )
    artifacts = get_artifacts_by_name(compress_in_process(model, tmp_path / "other.csv", tmp_path / "out"))
    assert artifacts["quantized.onnx"]["metrics"]["accuracy"] > 0.9


def test_error_names_an_undeclared_label(trained_model, tmp_path):
    table_path = trained_model[1].parents[2] / "table.csv"
    with pytest.raises(trimkit.InputError, match=r"encoded in training: site, kind.*`--label`"):
        compress_in_process(shutil.copy(trained_model[1], tmp_path), table_path, tmp_path / "out")
    with pytest.raises(trimkit.InputError, match=r"features are mass, width, site, kind.*`--label`"):
        settings = {"data.categorical": ["site", "kind"]}
        compress_in_process(tmp_path / "train.onnx", table_path, tmp_path / "out", settings=settings)
    with pytest.raises(trimkit.InputError, match=r"name their column as `data\.label`"):
        run_in_process(build_recipe(table_path), tmp_path / "out")
