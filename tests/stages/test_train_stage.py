import os
from unittest import mock

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss
from support.framework_process import call_in_framework_process, run_in_framework_process
from support.stage_runner import (
    DIGIT_IMAGES,
    DIGIT_ROWS,
    StageRunner,
    both_frameworks,
    get_factory,
    read_history,
)

from trimkit.core import progress
from trimkit.core.errors import InputError, StageError
from trimkit.stages.train import checkpoints


@both_frameworks
@run_in_framework_process()
def test_default_options_train_on_digits_and_a_small_table(framework, tmp_path):
    for data, min_accuracy in (
        (DIGIT_ROWS, 0.96),
        ({"source": "builtin", "name": "wine", "preprocess": ["standardize"]}, 0.94),
    ):
        runner = StageRunner(framework, tmp_path, data)
        assert (
            runner.compute_accuracy(runner.run_stage("train", runner.create_source(), {}, trained=False))
            >= min_accuracy
        )
        assert runner.events[-1]["done"] == runner.events[-1]["total"]


def collect_losses(framework, root):
    runner = StageRunner(framework, root)
    source, teacher = runner.create_source(), runner.train_source(epochs=2)
    runs = [
        ({"optimizer": "adam", "l1": 1e-4, "weight_decay": 1e-3}, {}),
        ({"optimizer": "adamw", "weight_decay": 0.5, "schedule": {"step": {"every": 1, "factor": 0.5}}}, {}),
        ({"optimizer": "sgd", "learning_rate": 0.02, "weight_decay": 0.01}, {"teacher": teacher}),
    ]
    directories = [
        runner.run_stage("train", source, {"epochs": 2} | options, trained=False, inputs=inputs)
        for options, inputs in runs
    ]
    image_runner = StageRunner(framework, root, DIGIT_IMAGES | {"augment": [{"random_crop": {"padding": 1}}]})
    for architecture, options in (
        ("small_cnn", {"epochs": 2, "optimizer": "muon", "learning_rate": 0.003}),
        ("resnet20", {"epochs": 1, "optimizer": "sgd", "learning_rate": 1e-4}),
    ):
        directories.append(
            image_runner.run_stage(
                "train", image_runner.create_source(architecture=architecture), options, trained=False
            )
        )
    return [
        loss
        for directory in directories
        for key in ("loss", "validation_loss")
        for loss in read_history(directory, key)
    ]


def test_both_frameworks_produce_the_same_losses(tmp_path):
    keras, torch = (
        call_in_framework_process(name, collect_losses, name, tmp_path) for name in ("keras", "torch")
    )
    np.testing.assert_allclose(keras, torch, rtol=5e-3)


@run_in_framework_process("keras")
def test_pruning_leaves_the_process_on_keras_3(tmp_path):
    runner = StageRunner("keras", tmp_path)
    runner.run_stage("prune", runner.create_source(), {"epochs": 0}, trained=False)
    assert os.environ.get("TF_USE_LEGACY_KERAS") != "1"


@both_frameworks
@run_in_framework_process()
def test_an_interrupted_run_resumes_exactly(framework, tmp_path):
    runner = StageRunner(framework, tmp_path)
    source = runner.create_source(factory=get_factory(framework, "build_dropout_mlp"))
    scratch = runner.make_directory()
    options = {"epochs": 4, "sparsity": 0.6, "frequency": 10}
    uninterrupted = runner.run_stage("prune", source, options, trained=False)

    def raise_at_step_30(event):
        if event.get("done", 0) >= 30:
            raise KeyboardInterrupt

    progress.set_listener(raise_at_step_30)
    with (
        mock.patch.multiple(checkpoints, MIN_INTERVAL_SECONDS=0, MAX_TIME_FRACTION=1e9),
        pytest.raises(KeyboardInterrupt),
    ):
        runner.run_stage("prune", source, options, trained=False, scratch=scratch)
    events = []
    progress.set_listener(events.append)
    resumed = runner.run_stage("prune", source, options, trained=False, scratch=scratch)

    assert events[0]["done"] > 30
    assert read_history(resumed, "loss") == read_history(uninterrupted, "loss")
    np.testing.assert_array_equal(runner.predict_split(resumed), runner.predict_split(uninterrupted))


@run_in_framework_process("torch")
def test_a_corrupt_checkpoint_restarts_the_run(tmp_path):
    runner = StageRunner("torch", tmp_path)
    source, scratch = runner.create_source(), runner.make_directory()
    with mock.patch.object(checkpoints, "MIN_INTERVAL_SECONDS", 0):
        first = runner.run_stage("train", source, {"epochs": 2}, scratch=scratch)
    (checkpoint,) = scratch.iterdir()
    checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
    assert read_history(
        runner.run_stage("train", source, {"epochs": 2}, scratch=scratch), "loss"
    ) == read_history(first, "loss")
    assert read_history(runner.run_stage("train", source, {"epochs": 2}, seed=1), "loss") != read_history(
        first, "loss"
    )


@run_in_framework_process("torch")
def test_plateau_schedule_early_stopping_and_best_epoch(tmp_path):
    runner = StageRunner("torch", tmp_path)
    options = {
        "epochs": 200,
        "learning_rate": 0.02,
        "early_stopping": 5,
        "schedule": {"plateau": {"patience": 2}},
    }
    for keep in ("best", "last"):
        directory = runner.run_stage("train", runner.create_source(), options | {"keep": keep}, trained=False)
        losses, rates = read_history(directory, "validation_loss"), read_history(directory, "learning_rate")
        assert np.argmin(losses) == len(losses) - 6
        assert rates[-1] == pytest.approx(rates[-5] / 4)
        probabilities = softmax(np.float64(runner.predict_split(directory, "validation")), axis=1)
        kept_loss = log_loss(runner.data.validation.labels, probabilities)
        assert kept_loss == pytest.approx(min(losses) if keep == "best" else losses[-1], rel=1e-4)


@both_frameworks
@run_in_framework_process()
def test_a_nan_loss_error_names_learning_rate(framework, tmp_path):
    runner = StageRunner(framework, tmp_path)
    with pytest.raises(StageError, match=r"NaN.*epoch 1.*learning_rate"):
        runner.run_stage(
            "train", runner.create_source(), {"optimizer": "sgd", "learning_rate": 1e30}, trained=False
        )


@both_frameworks
@run_in_framework_process()
def test_one_sigmoid_output_trains_without_a_validation_split(framework, tmp_path):
    data = {
        "source": "builtin",
        "name": "breast_cancer",
        "preprocess": ["standardize"],
        "split": {"validation": 0},
    }
    runner = StageRunner(framework, tmp_path, data)
    directory = runner.train_source(epochs=20, factory=get_factory(framework, "build_binary_classifier"))
    assert runner.compute_accuracy(directory) > 0.92
    assert set(read_history(directory, "validation_loss")) == {None}


@run_in_framework_process("torch")
def test_distillation_works_with_augmented_images(tmp_path):
    runner = StageRunner("torch", tmp_path, DIGIT_IMAGES | {"augment": [{"random_crop": {"padding": 1}}]})
    teacher = runner.train_source(architecture="small_cnn")
    distilled, baseline = (
        runner.run_stage(
            "train", runner.create_source(), {"epochs": 8}, trained=False, inputs={"teacher": directory}
        )
        for directory in (teacher, None)
    )

    def compute_teacher_error(directory):
        return np.std(runner.predict_split(directory) - runner.predict_split(teacher), axis=1).mean()

    assert compute_teacher_error(distilled) < 0.7 * compute_teacher_error(baseline)


@run_in_framework_process("torch")
def test_incompatible_or_unlabeled_data_is_rejected(tmp_path):
    runner = StageRunner("torch", tmp_path)
    with pytest.raises(InputError, match="10 classes"):
        runner.run_stage("train", runner.create_source(architecture="mlp", num_classes=3), {})
    np.savez(tmp_path / "unlabeled.npz", x=np.random.default_rng(0).random((50, 64), np.float32))
    unlabeled = StageRunner("torch", tmp_path, {"source": "arrays", "path": str(tmp_path / "unlabeled.npz")})
    with pytest.raises(InputError, match="labeled"):
        unlabeled.run_stage("train", runner.create_source(), {})
    assert (
        min(
            runner.get_sparsities(
                unlabeled.run_stage("prune", runner.create_source(), {"epochs": 0})
            ).values()
        )
        >= 0.5
    )
