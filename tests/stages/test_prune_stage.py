from unittest import mock

import numpy as np
import pytest
from support.framework_process import call_in_framework_process, run_in_framework_process
from support.stage_runner import (
    DIGIT_IMAGES,
    DIGIT_ROWS,
    StageRunner,
    both_frameworks,
    get_factory,
    read_history,
)

from trimkit.algorithms.training.losses import (
    NUMPY_OPERATIONS,
    LossTerm,
    compute_teacher_targets,
    compute_term_loss,
)
from trimkit.core.errors import InputError, StageError

NO_DATA = {"data": None}


@both_frameworks
@run_in_framework_process()
def test_sparsity_reaches_the_target_and_persists_through_later_stages(framework, tmp_path):
    runner = StageRunner(framework, tmp_path)
    dense = runner.train_source(epochs=12)
    sparse = runner.run_stage("prune", dense, {"sparsity": 0.75, "epochs": 12}, inputs={"teacher": dense})
    assert list(runner.get_sparsities(sparse).values()) == [0.75] * 4
    assert runner.compute_accuracy(sparse) > runner.compute_accuracy(dense) - 0.03

    retrained = runner.run_stage("train", sparse, {"epochs": 1, "optimizer": "sgd", "weight_decay": 0.01})
    with np.load(sparse / "masks.npz") as masks:
        for name, weight in runner.get_kernels(retrained).items():
            np.testing.assert_array_equal(weight != 0, masks[name])
    narrow = runner.run_stage("prune", retrained, {"method": "channels", "epochs": 1})
    assert min(runner.get_sparsities(narrow).values()) > 0.6
    assert (narrow / "masks.npz").exists()


@run_in_framework_process("torch")
def test_best_epoch_and_early_stopping_ignore_epochs_below_the_target_sparsity(tmp_path):
    runner = StageRunner("torch", tmp_path)
    options = {"sparsity": 0.95, "ramp": "constant", "begin_step": 84, "epochs": 6, "early_stopping": 1}
    sparse = runner.run_stage("prune", runner.train_source(), options)
    assert np.argmin(read_history(sparse, "validation_loss")) < 4
    assert min(runner.get_sparsities(sparse).values()) >= 0.95


@run_in_framework_process("torch")
def test_a_schedule_that_never_starts_or_ends_is_rejected_before_training(tmp_path):
    runner = StageRunner("torch", tmp_path)
    for options, message in (({"begin_step": 2000}, "never start"), ({"frequency": 100}, "never reach")):
        with pytest.raises(InputError, match=message):
            runner.run_stage("prune", runner.create_source(), {"epochs": 2} | options)
    assert not runner.events


def compute_one_shot_zeros(framework, root):
    runner = StageRunner(framework, root)
    source = runner.create_source()
    choices = ({"scope": "layer"}, {"scope": "global", "exclude": ["fc2"]}, {"pattern": "2:4"})
    directories = [
        runner.run_stage("prune", source, {"epochs": 0} | options, inputs=NO_DATA) for options in choices
    ]
    return [
        {name: weight == 0 for name, weight in runner.get_kernels(directory).items()}
        for directory in directories
    ]


def test_both_frameworks_zero_the_same_weights(tmp_path):
    keras, torch = (
        call_in_framework_process(name, compute_one_shot_zeros, name, tmp_path) for name in ("keras", "torch")
    )
    np.testing.assert_equal(keras, torch)
    _, global_zeros, pattern = torch
    assert not global_zeros.pop("fc2").any()
    assert np.concatenate(list(global_zeros.values()), axis=None).mean() == pytest.approx(0.5, abs=1e-3)
    assert global_zeros["fc1"].mean() > global_zeros["classifier"].mean()
    assert all((zeros.reshape(-1, 4).sum(axis=1) == 2).all() for zeros in pattern.values())


@both_frameworks
@run_in_framework_process()
def test_recurrent_kernels_are_pruned(framework, tmp_path):
    runner = StageRunner(
        framework, tmp_path, DIGIT_ROWS | {"preprocess": [{"reshape": [8, 8]}, {"scale": 0.0625}]}
    )
    source = runner.create_source(factory=get_factory(framework, "build_lstm"))
    sparse = runner.run_stage("prune", source, {"epochs": 1, "ramp": "constant"})
    assert list(runner.get_sparsities(sparse).values()) == [0.5] * 3


@both_frameworks
@run_in_framework_process()
def test_a_branched_model_is_pruned_and_refitted(framework, tmp_path):
    runner = StageRunner(framework, tmp_path, DIGIT_IMAGES)
    dense = runner.train_source(epochs=4, factory=get_factory(framework, "build_branched_cnn"))
    term = LossTerm(0, "cross_entropy", "probabilities", 10, has_teacher=True)
    dense_kernels, reference = (
        runner.get_kernels(dense),
        compute_teacher_targets(term, runner.predict_split(dense)),
    )

    for options in ({"sparsity": 0.7}, {"method": "channels", "macs": 0.2}):
        refitted, data_free = (
            runner.run_stage("prune", dense, options | {"epochs": 0}, inputs=inputs)
            for inputs in ({}, NO_DATA)
        )
        errors = [
            compute_term_loss(term, runner.predict_split(directory), [reference], NUMPY_OPERATIONS)
            for directory in (refitted, data_free)
        ]
        assert errors[0] < errors[1] / 4
        assert runner.compute_accuracy(refitted) > runner.compute_accuracy(dense) - 0.05

    assert 0.15 < runner.count_macs(refitted) / runner.count_macs(dense) <= 0.2
    assert all(
        len(weight) % 8 == 0 for name, weight in runner.get_kernels(refitted).items() if name != "head"
    )
    smallest = runner.run_stage(
        "prune", dense, {"method": "channels", "macs": 0.03, "epochs": 1}, inputs={"teacher": dense}
    )
    kernels = runner.get_kernels(smallest)
    assert [name for name, weight in kernels.items() if len(weight) == len(dense_kernels[name])] == ["head"]


@both_frameworks
@run_in_framework_process()
def test_fine_tuning_with_distillation_recovers_a_cnns_accuracy(framework, tmp_path):
    runner = StageRunner(framework, tmp_path, DIGIT_IMAGES)
    dense = runner.train_source(epochs=3, factory=get_factory(framework, "build_sequential_cnn"))
    options = {"method": "channels", "macs": 0.4, "epochs": 10, "batch_size": 256, "keep": "last"}
    trainer = getattr(runner.adapter.training, f"{framework.title()}Trainer")
    with mock.patch.object(trainer, "train_block", autospec=True, side_effect=trainer.train_block) as spy:
        recovered = runner.run_stage("prune", dense, options, inputs={"teacher": dense})
    assert spy.call_args.args[0].settings.optimizer == "muon"
    assert [call.args[1].target_features is None for call in spy.call_args_list] == [False] * 7 + [True] * 3
    assert [term.has_teacher for term in spy.call_args.args[0].settings.loss_terms] == [False, True]
    assert runner.compute_accuracy(recovered) > runner.compute_accuracy(dense) - 0.02


@both_frameworks
@run_in_framework_process()
def test_hard_coded_and_excluded_widths_are_preserved(framework, tmp_path):
    runner = StageRunner(framework, tmp_path)
    source = runner.create_source(factory=get_factory(framework, "FixedWidthMlp"))
    options = {"method": "channels", "epochs": 0}
    narrow = runner.get_kernels(runner.run_stage("prune", source, options | {"macs": 0.6}))
    assert {name: len(weight) for name, weight in narrow.items()} == {"first": 32, "second": 16, "head": 10}
    with pytest.raises(InputError, match="is infeasible"):
        runner.run_stage("prune", source, options | {"macs": 0.3})
    with pytest.raises(InputError, match="no channels"):
        runner.run_stage("prune", source, options | {"exclude": ["sec*"]})


@run_in_framework_process("torch")
def test_a_larger_max_drop_prunes_more_and_is_respected(tmp_path):
    runner = StageRunner("torch", tmp_path)
    dense = runner.train_source(epochs=20)
    inputs, baseline_accuracy = {"baseline": dense}, runner.compute_accuracy(dense, "validation")
    for method in ("magnitude", "channels"):
        weight_counts = []
        for drop in (1, 15):
            directory = runner.run_stage(
                "prune", dense, {"method": method, "max_drop": drop, "epochs": 0}, inputs=inputs
            )
            assert runner.compute_accuracy(directory, "validation") >= baseline_accuracy - drop / 100
            weight_counts.append(sum(map(np.count_nonzero, runner.get_kernels(directory).values())))
        assert weight_counts[0] > weight_counts[1]
    with pytest.raises(StageError, match="no pruning stays within"):
        runner.run_stage("prune", runner.create_source(), {"max_drop": 1, "epochs": 0}, inputs=inputs)
