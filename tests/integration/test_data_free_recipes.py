"""Recipes with `data_free` or low bit widths, from the model to a runnable file."""

import itertools
import math
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support.digits import INPUT_SHAPE, get_model_options, limit_torch_steps, load_arrays, train_classifier
from support.framework_process import run_in_framework_process
from support.in_process import use_in_process_executor

import trimkit

FOUR_BITS = {"weight_bits": 4, "activation_bits": 4}
CONFIG = Path(__file__).parents[2] / "configs" / "data_free_resnet20.yaml"


def create_recipe(directory, data=False, has_batch_norm=True, **options):
    import torch

    torch.save(train_classifier(has_batch_norm).network.state_dict(), weights := directory / "weights.pt")
    stage = {"stage": "quantize", "name": "small", "minutes": 1e6, "calibration_samples": 96, **options}
    stages = [stage, {"stage": "export", "from": "small"}]
    recipe = {"model": get_model_options(has_batch_norm) | {"weights": str(weights)}, "stages": stages}
    if data:
        np.savez(directory / "digits.npz", **load_arrays())
        recipe["data"] = {"source": "arrays", "path": str(directory / "digits.npz")}
    return recipe


def run_recipe(recipe, directory, **keywords):
    """Return the path and the results.json entry of the recipe's only artifact."""
    with limit_torch_steps(), use_in_process_executor():
        run = trimkit.run(recipe, directory / "out", quiet=True, **keywords)
    (artifact,) = run.artifacts
    return run.folder / artifact["path"], artifact


def compute_agreement(path, has_batch_norm=True):
    """Return the top-1 agreement with the float model on real digits, using onnxruntime directly."""
    import onnxruntime

    images, session = load_arrays()["x_test"], onnxruntime.InferenceSession(path)
    (outputs,) = session.run(None, {session.get_inputs()[0].name: np.moveaxis(images, -1, 1)})
    return np.mean(outputs.argmax(1) == train_classifier(has_batch_norm).predict([images]).argmax(1))


def read_kernels_and_quant_maxima(path):
    """Return a file's kernels, and the quant_max of each tensor that has fewer than 8 bits."""
    import onnx

    graph = onnx.load(path).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    quant_maxima = [constants[node.input[2]] for node in graph.node if node.op_type == "Clip"]
    kernels = [tensor for tensor in constants.values() if len(tensor.dims) > 1]
    return kernels, [int(onnx.numpy_helper.to_array(quant_max)) for quant_max in quant_maxima]


@pytest.mark.parametrize("method", ["auto", "zeroq", "gdfq"])
@run_in_framework_process("torch")
def test_data_free_quantization_writes_a_packed_four_bit_file(method, tmp_path):
    """The exclusion and resume tests cover `noise` and `clusterq`."""
    import onnx

    path, artifact = run_recipe(create_recipe(tmp_path, data_free=method, **FOUR_BITS), tmp_path)

    kernels, quant_maxima = read_kernels_and_quant_maxima(path)
    assert [kernel.data_type for kernel in kernels] == [onnx.TensorProto.INT4] * 6
    assert all(len(kernel.raw_data) == math.prod(kernel.dims) / 2 for kernel in kernels)
    assert quant_maxima == [15] * 5
    assert (artifact["precision"], artifact["integer_share"]) == ("w4a4", 1)
    assert compute_agreement(path) > 0.85
    with np.load(tmp_path / "out" / artifact["synthetic"]) as samples:
        assert [samples[part].shape for part in ("images", "deep")] == [(96, *INPUT_SHAPE), (96, 16)]
        np.testing.assert_array_equal(
            samples["labels"], train_classifier().predict([samples["images"]]).argmax(1)
        )
        assert method != "auto" or len(set(samples["labels"])) >= 8


@run_in_framework_process("torch")
def test_only_evaluation_reads_the_data(tmp_path):
    from trimkit.data.dataset import Dataset

    recipe = create_recipe(tmp_path, data_free="auto") | {"task": "classification"}
    data_free_bytes = run_recipe(recipe, tmp_path)[0].read_bytes()
    recipe = create_recipe(tmp_path, data=True, data_free="auto")
    with mock.patch.object(Dataset, "open", side_effect=AssertionError("a stage read the data")):
        path, _ = run_recipe(recipe, tmp_path, force=True)
    recipe["stages"].append({"stage": "evaluate"})
    _, artifact = run_recipe(recipe, tmp_path)

    assert path.read_bytes() == data_free_bytes
    assert artifact["metrics"]["agreement"] == pytest.approx(compute_agreement(path))
    assert artifact["metrics"]["drop"] < 1


@pytest.mark.parametrize(("weight_bits", "activation_bits"), [(2, 8), (8, 2)])
@run_in_framework_process("torch")
def test_real_samples_reconstruct_better_than_plain_rounding(weight_bits, activation_bits, tmp_path):
    import onnx

    from trimkit.stages.quantize.accuracy_check import AccuracyCheck

    def compute_low_bit_agreement(effort):
        options = {"weight_bits": weight_bits, "activation_bits": activation_bits, "calibration_samples": 256}
        path, artifact = run_recipe(create_recipe(tmp_path, data=True, effort=effort, **options), tmp_path)
        kernels, quant_maxima = read_kernels_and_quant_maxima(path)
        values = (onnx.numpy_helper.to_array(kernel).astype(int) for kernel in kernels)
        assert (artifact["precision"], artifact["integer_share"]) == (f"w{weight_bits}a{activation_bits}", 1)
        assert all(len(np.unique(kernel_values)) <= 2**weight_bits for kernel_values in values)
        assert effort == "fast" or quant_maxima == [2**activation_bits - 1] * 5 * (activation_bits < 8)
        return compute_agreement(path)

    # The fidelity check would replace plain rounding by a more accurate plan.
    with mock.patch.object(AccuracyCheck, "find_violations", return_value=[]):
        rounding_agreement = compute_low_bit_agreement("fast")

    assert compute_low_bit_agreement("best") > max(rounding_agreement, 0.8)


@run_in_framework_process("torch")
def test_zeros_and_excluded_layers_are_preserved(tmp_path):
    import onnx
    import torch

    recipe = create_recipe(tmp_path, data_free="noise", exclude=["head"], **FOUR_BITS)
    weights = torch.load(tmp_path / "weights.pt")
    weights["stem.0.weight"][:, :, 0] = 0
    torch.save(weights, tmp_path / "weights.pt")

    kernels = {
        tuple(x.dims): onnx.numpy_helper.to_array(x)
        for x in read_kernels_and_quant_maxima(run_recipe(recipe, tmp_path)[0])[0]
    }

    # A narrow convolution's kernel is stored channels-last.
    assert not kernels[8, 3, 3, 1].astype(int)[:, 0].any()
    np.testing.assert_array_equal(kernels[10, 16], weights["head.weight"])


@pytest.mark.parametrize("method", ["auto", "clusterq"])
@run_in_framework_process("torch")
def test_a_model_without_batch_norm_is_quantized_with_a_warning(method, tmp_path):
    path, artifact = run_recipe(
        create_recipe(tmp_path, has_batch_norm=False, data_free=method, effort="fast"), tmp_path
    )

    assert any("no BatchNorm" in note for note in artifact["notes"])
    assert compute_agreement(path, has_batch_norm=False) > 0.95


@pytest.mark.parametrize(("method", "steps"), [("auto", 30), ("clusterq", 24)])
@run_in_framework_process("torch")
def test_an_interrupted_run_resumes(method, steps, tmp_path):
    from trimkit.adapters.torch.data_free import zeroq_genie
    from trimkit.adapters.torch.quantization.student import Student
    from trimkit.adapters.torch.training import time_budget

    recipe = create_recipe(tmp_path, data_free=method, weight_bits=6, activation_bits=5)
    train_step, state_sizes = Student.train_step, []

    def fail_once(student, loss, progress_fraction):
        state_sizes.append(len(student.optimizer.state))
        if len(state_sizes) == 11:
            raise trimkit.StageError("simulated crash")
        train_step(student, loss, progress_fraction)

    with mock.patch.object(Student, "train_step", fail_once):
        with (
            mock.patch.multiple(time_budget, SAVE_INTERVAL_SECONDS=0, MAX_SAVE_TIME_FRACTION=math.inf),
            pytest.raises(trimkit.StageError),
        ):
            run_recipe(recipe, tmp_path)
        with mock.patch.object(
            zeroq_genie, "run_optimizer_step", side_effect=AssertionError("synthesis ran again")
        ):
            path, _ = run_recipe(recipe, tmp_path)

    assert len(state_sizes) == steps + 1
    assert state_sizes[11] == state_sizes[10] > 0
    assert compute_agreement(path) > 0.85


@pytest.mark.parametrize("method", ["auto", "zeroq", "clusterq"])
@run_in_framework_process("torch")
def test_synthesis_respects_the_time_budget_and_reports_progress(method, tmp_path):
    from trimkit.adapters.torch.data_free import synthesis
    from trimkit.adapters.torch.training import time_budget
    from trimkit.core import progress

    events, ticks, model = [], itertools.count(), train_classifier()
    progress.set_listener(events.append)
    with mock.patch.object(time_budget, "time", SimpleNamespace(monotonic=lambda: next(ticks) / 10)):
        samples = synthesis.synthesize_samples(model, method, 40, 9, 0, tmp_path)

    fractions = [event["done"] / event["total"] for event in events]
    assert len(samples.labels) == 40
    assert next(ticks) / 10 == pytest.approx(9, abs=1.5)
    assert fractions == sorted(fractions) and fractions[0] < 0.2 and fractions[-1] > 0.8


@run_in_framework_process("torch")
def test_zeroq_samples_are_not_constant_when_the_budget_is_zero(tmp_path):
    from trimkit.adapters.torch.data_free import synthesis

    (images,) = synthesis.synthesize_samples(train_classifier(), "zeroq", None, 0, 0, tmp_path).inputs

    assert len(images) == 64
    assert images.std() > 0.5 * load_arrays()["x_test"].std()


@run_in_framework_process("torch")
def test_integer_inputs_are_rejected(tmp_path):
    from support.torch_helpers import create_zoo_model

    from trimkit.adapters.torch.data_free import synthesis

    with pytest.raises(trimkit.InputError, match="integer input 'tokens'"):
        synthesis.synthesize_samples(create_zoo_model("Sequences"), "auto", 8, 1, 0, tmp_path)


@pytest.mark.parametrize(
    ("framework", "options", "formats", "message"),
    [
        ("torch", FOUR_BITS, ["onnx", "tflite"], "tflite cannot hold"),
        ("keras", {"activation_bits": 4}, ["tflite"], "tflite cannot hold"),
        ("keras", {"data_free": "gdfq"}, ["tflite"], "gdfq is not available for keras"),
        ("keras", {"data_free": "clusterq"}, ["tflite"], "clusterq is not available for keras"),
    ],
)
def test_unsupported_recipes_are_rejected_before_any_task_runs(
    framework, options, formats, message, tmp_path
):
    from trimkit.pipeline.execution.scheduler import Scheduler

    model = {"architecture": "resnet20", "input_shape": [32, 32, 3], "num_classes": 10}
    stages = [{"stage": "quantize", "data_free": "auto", **options}, {"stage": "export", "formats": formats}]

    with (
        mock.patch.object(Scheduler, "run_tasks") as run_tasks,
        pytest.raises(trimkit.InputError, match=message),
    ):
        trimkit.run({"frameworks": [framework], "model": model, "stages": stages}, tmp_path, quiet=True)

    run_tasks.assert_not_called()


@run_in_framework_process("keras")
def test_keras_quantizes_to_int8_without_data(tmp_path):
    from trimkit.adapters.keras.backend import keras
    from trimkit.adapters.keras.data_free import synthesis

    keras.utils.set_random_seed(0)
    data, layers = load_arrays(), keras.layers
    features = [layers.Conv2D(8, 3), layers.BatchNormalization(momentum=0.8), layers.ReLU(), layers.Flatten()]
    network = keras.Sequential([keras.Input(INPUT_SHAPE), *features, layers.Dense(10, "softmax")])
    network.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    network.fit(100 * data["x_train"], data["y_train"], verbose=0)
    network.save(tmp_path / "model.keras")
    stages = [
        {"stage": "quantize", "data_free": "zeroq", "minutes": 1e6},
        {"stage": "export", "from": "quantize"},
    ]
    synthesize = partial(
        synthesis.synthesize_samples, settings=synthesis.KerasSynthesisSettings(max_steps=20)
    )
    with mock.patch.object(synthesis, "synthesize_samples", synthesize), use_in_process_executor():
        run = trimkit.run(
            {"model": {"file": str(tmp_path / "model.keras")}, "stages": stages}, tmp_path / "out", quiet=True
        )

    (artifact,), images = run.artifacts, 100 * data["x_test"]
    outputs = trimkit.load(run.folder / artifact["path"]).predict(images).outputs
    assert (artifact["format"], artifact["integer_share"]) == ("tflite", 1)
    assert np.mean(outputs.argmax(1) == np.argmax(network(images), 1)) > 0.97


@run_in_framework_process("torch")
def test_reference_recipe_preserves_resnet20_predictions(assets, tmp_path):
    with np.load(assets / "data/cifar10.npz") as data:
        np.savez(tmp_path / "few.npz", **{name: data[name][:500] for name in data})
    settings = {
        "data.source": "arrays",
        "data.name": None,
        "data.path": str(tmp_path / "few.npz"),
        "model.weights": str(assets / "models/cifar10_resnet20.th"),
        **{f"stages.{name}": None for name in ("clusterq", "gdfq", "zeroq")},
        "stages.auto.calibration_samples": 64,
        "stages.auto.minutes": 1e6,
        "stages.export.from": "auto",
    }

    path, artifact = run_recipe(CONFIG, tmp_path, settings=settings)

    assert read_kernels_and_quant_maxima(path)[1] == [15] * 19
    assert artifact["bytes"] < 160_000
    assert artifact["metrics"]["agreement"] > 0.88
