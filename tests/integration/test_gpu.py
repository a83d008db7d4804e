"""PyTorch's gradient methods on a real GPU."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.digits import get_model_options, load_arrays
from support.framework_process import run_in_framework_process
from support.in_process import get_artifacts_by_name, run_in_process, use_in_process_executor

import trimkit
from trimkit.pipeline.gpus import list_gpu_ids

pytestmark = pytest.mark.skipif(not list_gpu_ids(), reason="no NVIDIA GPU is visible")

MODELS = Path(__file__).parents[1] / "support" / "gradient_models.py"
TRAIN = {"stage": "train", "name": "dense", "epochs": 12, "batch_size": 32, "learning_rate": 0.01}
LOW_BITS = {"weight_bits": 5, "activation_bits": 5, "minutes": 0.04, "calibration_samples": 128}
DATA_FREE_METHODS = ("auto", "zeroq", "gdfq", "clusterq", "noise")
COMPRESSION_STAGES = {
    "sparse": {"stage": "prune", "sparsity": 0.5, "epochs": 3},
    "narrow": {"stage": "prune", "method": "channels", "macs": 0.95, "epochs": 3},
    "qat": {"stage": "quantize", "mode": "qat", "epochs": 2},
    "reconstructed": {"stage": "quantize", **LOW_BITS},
    **{method: {"stage": "quantize", "data_free": method, **LOW_BITS} for method in DATA_FREE_METHODS},
}


def create_recipe(directory, model, stages, device="cuda"):
    np.savez(path := directory / "digits.npz", **load_arrays())
    data = {"source": "arrays", "path": str(path)}
    return {"frameworks": ["torch"], "device": device, "data": data, "model": model, "stages": stages}


def create_source(name, directory):
    import torch
    from support import gradient_models

    if name == "residual":
        return get_model_options()
    if not name.endswith(".pt2"):
        return {"factory": f"{MODELS}:{name}"}
    torch.manual_seed(0)
    network = getattr(gradient_models, name.removesuffix(".pt2"))().eval()
    torch.export.save(torch.export.export(network, (torch.zeros(3, 1, 8, 8),)), directory / name)
    return {"file": str(directory / name)}


@pytest.mark.parametrize(
    "source", ["residual", "Recurrent", "CreatesTensors", "Recurrent.pt2", "CreatesTensors.pt2"]
)
@run_in_framework_process("torch")
def test_every_gradient_method_runs_on_the_gpu(source, tmp_path):
    import torch

    stages = [options | {"name": name, "from": "dense"} for name, options in COMPRESSION_STAGES.items()]
    export = {"stage": "export", "from": ["dense", *COMPRESSION_STAGES]}
    recipe = create_recipe(
        tmp_path, create_source(source, tmp_path), [TRAIN, *stages, export, {"stage": "evaluate"}]
    )
    backward, loss_devices = torch.Tensor.backward, set()

    def record_device(loss):
        loss_devices.add(loss.device.type)
        backward(loss)

    # Channel pruning also differentiates on the CPU, to trace the graph, but never calls `backward`.
    with mock.patch.object(torch.Tensor, "backward", record_device):
        artifacts = get_artifacts_by_name(run_in_process(recipe, tmp_path / "out"))

    accuracies = {name: artifacts[f"{name}.onnx"]["metrics"]["accuracy"] for name in export["from"]}
    assert loss_devices == {"cuda"}
    assert min(accuracies.values()) > 0.88, accuracies
    assert artifacts["sparse.onnx"]["sparsity"] > 0.45


def train_host_dependent_model(directory, dependency, device="cuda", **options):
    """Return the run, and the trained network."""
    from trimkit.adapters.torch.training.trainer import TorchTrainer

    model = {"factory": f"{MODELS}:HostDependent", "arguments": {"dependency": dependency}}
    stages = [TRAIN | {"epochs": 2} | options, {"stage": "export", "from": "dense", "formats": ["native"]}]
    train_block, networks = TorchTrainer.train_block, []

    def record_network(trainer, block):
        networks.append(trainer.model.network)
        return train_block(trainer, block)

    recipe = create_recipe(directory, model, stages, device)
    with mock.patch.object(TorchTrainer, "train_block", record_network), use_in_process_executor():
        run = trimkit.run(recipe, directory / "out", force=True, quiet=True)
    return run, networks[0]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
@run_in_framework_process("torch")
def test_cuda_graph_training_equals_eager_training(optimizer, tmp_path):
    import torch

    from trimkit.adapters.torch.training import cuda_graph

    options = {"optimizer": optimizer, "learning_rate": 1e-3}
    with mock.patch.object(cuda_graph.CudaGraphStep, "_capture_graph"):
        eager = train_host_dependent_model(tmp_path, None, **options)[1]
    replayed = train_host_dependent_model(tmp_path, None, **options)[1]

    assert len(replayed.calls) == cuda_graph.WARMUP_STEP_COUNT + 1
    assert len(eager.calls) > 50
    images = torch.tensor(load_arrays()["x_test"]).movedim(-1, 1)
    torch.testing.assert_close(replayed(images), eager(images), atol=0.02, rtol=0)


@pytest.mark.parametrize("dependency", ["random", "counter", "value"])
@run_in_framework_process("torch")
def test_a_step_that_depends_on_the_host_is_not_replayed(dependency, tmp_path):
    assert len(train_host_dependent_model(tmp_path, dependency)[1].calls) > 50


@run_in_framework_process("torch")
def test_only_auto_falls_back_to_the_cpu(tmp_path):
    run, _ = train_host_dependent_model(tmp_path, "cpu_tensor", "auto", batch_size=1024)

    assert any("fails on the GPU" in note for note in run["notes"])
    with pytest.raises(trimkit.InputError, match="`device` is `cuda`, but the model fails on the GPU"):
        train_host_dependent_model(tmp_path, "cpu_tensor")


def test_parallel_workers_share_the_gpu(tmp_path):
    stages = [TRAIN, {"stage": "export", "from": "dense"}, {"stage": "evaluate"}]
    recipe = create_recipe(tmp_path, get_model_options(), stages)
    recipe["matrix"] = {"seed": [0, 1], "device": ["cpu", "cuda"]}

    run = trimkit.run(recipe, tmp_path / "out", jobs=2, quiet=True)

    metrics = [artifact["metrics"] for artifact in run.artifacts]
    assert min(entry["accuracy"] for entry in metrics) > 0.9
    assert len({(run.folder / artifact["path"]).read_bytes() for artifact in run.artifacts}) == 4
