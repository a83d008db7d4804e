import numpy as np
import pytest
from support.stage_runner import DIGIT_ROWS, both_frameworks

import trimkit
from trimkit.formats.model_file import ModelFile

TARGET_BYTES = 16_000
STAGES = [
    {"stage": "train", "name": "dense", "epochs": 10},
    {"stage": "prune", "name": "narrow", "method": "channels", "macs": 0.5, "epochs": 3},
    {"stage": "quantize", "name": "narrow-int8"},
    {"stage": "prune", "name": "sparse", "from": "dense", "pattern": "2:4", "epochs": 3},
    {"stage": "quantize", "name": "sparse-int8"},
    {"stage": "export", "from": ["dense", "narrow", "narrow-int8", "sparse", "sparse-int8"]},
    {"stage": "evaluate"},
]


def run_recipe(framework, stages, output_directory):
    recipe = {"data": DIGIT_ROWS, "model": {"architecture": "mlp", "hidden": [256, 128]}, "stages": stages}
    results = trimkit.run(recipe | {"frameworks": [framework]}, output_directory, quiet=True)
    return {artifact["model"]: artifact for artifact in results.artifacts}


@both_frameworks
def test_pruning_and_quantization_size_reductions_compound(framework, tmp_path):
    artifacts = run_recipe(framework, STAGES, tmp_path)
    dense, narrow, narrow_int8 = (artifacts[name] for name in ("dense", "narrow", "narrow-int8"))
    assert 0.45 < narrow["macs"] / dense["macs"] <= 0.5
    assert narrow["bytes"] < 0.53 * dense["bytes"]
    assert narrow_int8["bytes"] < 0.36 * narrow["bytes"]
    assert narrow_int8["integer_share"] == 1
    assert all(artifact["metrics"]["accuracy"] > 0.94 for artifact in artifacts.values())

    sparse = artifacts["sparse-int8"]
    assert any("make no file faster" in note for note in artifacts["sparse"]["notes"])
    for layer_info, weights in ModelFile(tmp_path / sparse["path"]).inspect_model().layers:
        assert layer_info["integer"]
        # A file may hold a dense layer's matrix transposed.
        max_counts = [
            np.count_nonzero(matrix.reshape(-1, 4), axis=1).max() for matrix in (weights, weights.T)
        ]
        assert min(max_counts) == 2


def test_target_bytes_selects_the_minimum_pruning_that_fits(tmp_path):
    prune = {"stage": "prune", "target_bytes": TARGET_BYTES, "epochs": 0}
    stages = [STAGES[0], prune | {"method": "channels"}, {"stage": "quantize", "name": "int8"}]
    stages += [prune | {"name": "sparse", "from": "dense", "target_bytes": 100_000}]
    stages += [prune | {"name": "infeasible", "from": "dense", "target_bytes": 500}]
    with pytest.raises(trimkit.StageError, match="no pruning fits `target_bytes: 500`") as failure:
        run_recipe("keras", stages, tmp_path)
    sizes = {artifact["model"]: artifact["bytes"] for artifact in failure.value.run.artifacts}
    assert 0.85 * TARGET_BYTES < sizes["int8"] <= TARGET_BYTES
    assert 92_000 < sizes["sparse"] <= 100_000
