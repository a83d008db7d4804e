"""QAT, reconstruction and synthesis for several outputs, other tasks, and samples of several sizes."""

from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.digits import limit_torch_steps
from support.framework_process import run_in_framework_process
from support.in_process import get_artifacts_by_name, run_in_process

import trimkit

SUPPORT = Path(__file__).parents[1] / "support"
TASKS = {"classes": "classification", "ink": "regression", "mask": "classification"}
PRIMARY_METRICS = {"classes": "accuracy", "ink": "r2", "mask": "accuracy"}
UNTIMED = {"minutes": 1e6, "calibration_samples": 96}


def compress_multi_head_model(directory, framework, model, stages):
    """Train `model` and apply each quantize stage to it. Return each file's primary metrics by output."""
    recipe = {
        "data": {"source": "python", "factory": f"{SUPPORT / 'digits.py'}:iterate_multi_task_samples"},
        "frameworks": [framework],
        "model": model,
        "task": TASKS,
        "device": "cpu",
        "stages": [
            {"stage": "train", "name": "dense", "epochs": 10, "batch_size": 32, "learning_rate": 0.02},
            *({"stage": "quantize", "name": name, "from": "dense", **x} for name, x in stages.items()),
            {"stage": "export", "from": ["dense", *stages], "formats": ["onnx"]},
            {"stage": "evaluate"},
        ],
    }
    recipe["data"]["batched"] = False
    artifacts = get_artifacts_by_name(run_in_process(recipe, directory / "out"))
    metrics = {}
    for name in ("dense", *stages):
        artifact = artifacts[f"{name}.onnx"]
        assert name == "dense" or artifact["integer_share"] > 0.95
        outputs = artifact["outputs"]
        metrics[name] = np.array([outputs[output][metric] for output, metric in PRIMARY_METRICS.items()])
    assert (metrics["dense"] > 0.75).all(), metrics
    return metrics


@run_in_framework_process("torch")
def test_torch_methods_preserve_every_output_at_every_size(tmp_path):
    model = {"factory": f"{SUPPORT / 'gradient_models.py'}:MultiHead"}
    model["dynamic_axes"] = {"images": {2: "height", 3: "width"}}
    stages = {
        "qat": {"mode": "qat", "epochs": 2, "weight_bits": 5},
        "reconstructed": {"weight_bits": 5, "activation_bits": 6, **UNTIMED},
        "auto": {"data_free": "auto", "effort": "fast", **UNTIMED},
        "gdfq": {"data_free": "gdfq", "weight_bits": 6, **UNTIMED},
    }

    with limit_torch_steps():
        metrics = compress_multi_head_model(tmp_path, "torch", model, stages)

    assert all((metrics[name] > metrics["dense"] - 0.05).all() for name in stages), metrics


@run_in_framework_process("keras")
def test_keras_methods_preserve_every_output_at_every_size(tmp_path):
    from trimkit.adapters.keras.data_free import synthesis

    model = {"factory": f"{SUPPORT / 'digits.py'}:build_keras_multi_head"}
    stages = {"qat": {"mode": "qat", "epochs": 2}, "auto": {"data_free": "auto", "effort": "fast", **UNTIMED}}
    settings = synthesis.KerasSynthesisSettings(max_steps=20)

    with mock.patch.object(
        synthesis, "synthesize_samples", partial(synthesis.synthesize_samples, settings=settings)
    ):
        metrics = compress_multi_head_model(tmp_path, "keras", model, stages)

    assert all((metrics[name] > metrics["dense"] - 0.05).all() for name in stages), metrics


@pytest.mark.parametrize(("method", "task"), [("gdfq", None), ("clusterq", "regression")])
@run_in_framework_process("torch")
def test_class_conditional_methods_reject_other_tasks(method, task, tmp_path):
    model = {"factory": f"{SUPPORT / 'gradient_models.py'}:Denoiser", "input_shape": [8, 8, 1]}
    stages = [{"stage": "quantize", "data_free": method}, {"stage": "export", "from": "quantize"}]

    with pytest.raises(trimkit.InputError, match=rf"{method}.* needs .*`task.*`data_free: auto`"):
        run_in_process({"model": model, "task": task, "stages": stages}, tmp_path)
