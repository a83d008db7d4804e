"""The prune stage on models that go through `FilePruner`."""

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.in_process import get_artifacts_by_name, run_in_process
from support.random_graphs import BUILDERS, create_parameters
from support.stage_runner import DIGIT_IMAGES, StageRunner

import trimkit

PRUNE_STAGE = {"stage": "prune", "name": "pruned", "method": "channels"}


def create_file_recipe(format_name, directory, stages):
    """The model is an MLP whose 128 hidden units are linear functions of its 4 inputs."""
    rng, builder = np.random.default_rng(0), BUILDERS[format_name]((4,))
    hidden = builder.add_dense(builder.input, *create_parameters(rng, 128, 4))
    hidden = builder.add_elementwise("Tanh", builder.add_dense(hidden, *create_parameters(rng, 32, 128)))
    path = directory / f"model.{format_name}"
    path.write_bytes(builder.serialize([builder.add_dense(hidden, *create_parameters(rng, 3, 32))]))
    np.savez(directory / "data.npz", x=rng.standard_normal((600, 4), np.float32))
    data = {"source": "arrays", "path": str(directory / "data.npz")}
    return {"model": {"file": str(path)}, "data": data, "task": "classification", "stages": stages}


@pytest.mark.parametrize("format_name", ["onnx", "tflite"])
def test_a_file_is_pruned_without_labels_and_then_quantized(format_name, tmp_path):
    stages = [
        PRUNE_STAGE | {"macs": 0.3},
        {"stage": "quantize", "name": "int8"},
        PRUNE_STAGE | {"name": "small", "from": "source", "target_bytes": 8000},
        PRUNE_STAGE | {"name": "bounded", "from": "source", "max_drop": 2},
        {"stage": "export"},
        {"stage": "evaluate"},
    ]
    results = run_in_process(create_file_recipe(format_name, tmp_path, stages), tmp_path / "out")
    artifacts = {name.partition(".")[0]: x for name, x in get_artifacts_by_name(results).items()}
    assert 0.2 < artifacts["pruned"]["macs"] / artifacts["source"]["macs"] <= 0.3
    assert artifacts["int8"]["integer_share"] == 1
    assert 6000 < artifacts["small"]["bytes"] <= 8000
    assert artifacts["bounded"]["macs"] < 0.2 * artifacts["source"]["macs"]
    assert all(artifacts[name]["metrics"]["agreement"] > 0.93 for name in ("pruned", "int8", "bounded"))


@pytest.mark.parametrize(
    ("stage", "has_data", "message"),
    [
        (PRUNE_STAGE | {"epochs": 2}, True, "`epochs` needs the Keras or PyTorch model"),
        ({"stage": "prune"}, True, "or pruned with `method: channels`"),
        (PRUNE_STAGE | {"epochs": 0}, False, "needs a `data` section"),
        (PRUNE_STAGE | {"macs": 0.001}, True, "is infeasible"),
    ],
)
def test_an_impossible_pruning_of_a_file_is_rejected(stage, has_data, message, tmp_path):
    recipe = create_file_recipe("onnx", tmp_path, [stage])
    with pytest.raises(trimkit.InputError, match=message):
        run_in_process(recipe | ({} if has_data else {"data": None}), tmp_path / "out")


def build_vision_transformer():
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(
        8, 4, 1, 10, embed_dim=32, depth=2, num_heads=4, mlp_ratio=1, qkv_bias=False, proj_bias=False
    )


@run_in_framework_process("torch")
def test_a_timm_transformer_loses_heads_and_units_and_stays_trainable(tmp_path):
    runner = StageRunner("torch", tmp_path, DIGIT_IMAGES)
    dense = runner.train_source(epochs=6, factory=f"{__file__}:build_vision_transformer")
    options = {"method": "channels", "macs": 0.66, "epochs": 0, "exclude": ["blocks.1.attn"]}
    pruned = runner.run_stage("prune", dense, options)
    assert 0.55 < runner.count_macs(pruned) / runner.count_macs(dense) <= 0.66
    first, second = runner.load_model(pruned).network.blocks
    assert first.attn.num_heads < second.attn.num_heads == 4
    assert first.attn.qkv.weight.shape == (3 * 8 * first.attn.num_heads, 32)
    assert first.mlp.fc1.out_features + second.mlp.fc1.out_features < 64
    agreement = np.equal(*(runner.predict_split(x).argmax(axis=1) for x in (dense, pruned))).mean()
    assert agreement > 0.8
    trained = runner.run_stage("train", pruned, {"epochs": 2})
    assert runner.compute_accuracy(trained) > runner.compute_accuracy(dense) - 0.03
