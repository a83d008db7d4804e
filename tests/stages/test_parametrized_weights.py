"""Pruning acts on the kernel that a layer applies, however the layer stores it."""

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.stage_runner import DIGIT_IMAGES, StageRunner, get_factory

from trimkit.adapters.protocols.provider import ExampleData

TORCH_KINDS = (
    "weight_norm_hook",
    "spectral_norm_hook",
    "prune_hook",
    "weight_norm",
    "spectral_norm",
    "custom",
)


def assert_prunable(runner, source, layer_names):
    """Assert that merging keeps the outputs, and that both methods prune every layer of `layer_names`."""
    merged_directory = runner.make_directory()
    runner.adapter.kernels.merge_weights(runner.load_model(source)).save(merged_directory)
    expected = runner.predict_split(source)
    np.testing.assert_allclose(
        runner.predict_split(merged_directory), expected, atol=1e-4 * np.abs(expected).max()
    )

    sparse = runner.run_stage("prune", source, {"sparsity": 0.5, "epochs": 1})
    narrow = runner.run_stage("prune", source, {"method": "channels", "macs": 0.6, "epochs": 0})

    assert runner.get_sparsities(sparse) == dict.fromkeys(layer_names, 0.5)
    assert runner.count_macs(narrow) <= 0.6 * runner.count_macs(merged_directory)
    assert np.linalg.norm(runner.predict_split(narrow) - expected) < 0.5 * np.linalg.norm(expected)
    return sparse


@pytest.mark.parametrize("kind", TORCH_KINDS)
@run_in_framework_process("torch")
def test_parametrized_modules_are_pruned(kind, tmp_path):
    runner = StageRunner("torch", tmp_path, DIGIT_IMAGES)
    source = runner.train_source(
        epochs=1, factory=get_factory("torch", "build_parametrized"), arguments={"kind": kind}
    )

    assert_prunable(runner, source, ["0", "2", "5"])


@pytest.mark.parametrize(("kind", "decompose"), [("weight_norm", True), ("spectral_norm", False)])
@run_in_framework_process("torch")
def test_parametrized_programs_are_pruned(kind, decompose, tmp_path):
    import torch

    runner = StageRunner("torch", tmp_path, DIGIT_IMAGES)
    model = runner.load_model(
        runner.create_source(factory=get_factory("torch", "build_parametrized"), arguments={"kind": kind})
    )
    program = torch.export.export(model.network, (torch.zeros(2, 1, 8, 8),))
    torch.export.save(program.run_decompositions() if decompose else program, tmp_path / "model.pt2")

    assert_prunable(runner, runner.create_source(file=str(tmp_path / "model.pt2")), ["0", "2", "5"])


@pytest.mark.parametrize("kind", ["weight_norm_hook", "weight_norm"])
@run_in_framework_process("torch")
def test_an_in_memory_model_keeps_its_parametrizations(kind, tmp_path):
    import torch

    from trimkit.adapters.torch import provider
    from trimkit.adapters.torch.pruning import kernels
    from trimkit.core import user_code

    network = user_code.import_object(get_factory("torch", "build_parametrized"))(kind)
    names, data = list(network.state_dict()), ExampleData({"x": np.zeros((2, 8, 8, 1), np.float32)}, 10)

    model = provider.create_model(provider.save_in_memory_model(network, data, tmp_path), data, seed=0)

    assert list(network.state_dict()) == names
    assert list(kernels.get_kernels(model)) == ["0", "2", "5"]
    images = torch.randn(3, 1, 8, 8)
    torch.testing.assert_close(model.network(images), network(images))


@pytest.mark.parametrize("kind", ["lora", "spectral_normalization"])
@run_in_framework_process("keras")
def test_parametrized_keras_layers_are_pruned_and_fine_tuned(kind, tmp_path):
    runner = StageRunner("keras", tmp_path, DIGIT_IMAGES)
    source = runner.create_source(
        factory=get_factory("keras", "build_parametrized"), arguments={"kind": kind}
    )

    sparse = assert_prunable(runner, source, ["first", "second", "head"])

    before, after = runner.get_kernels(source)["first"], runner.get_kernels(sparse)["first"]
    assert not np.allclose(after[after != 0], before[after != 0])
