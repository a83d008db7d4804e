"""Training and pruning of regression, multi-label, per-position and multi-output models."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, jaccard_score, r2_score, recall_score
from support.framework_process import call_in_framework_process, run_in_framework_process
from support.stage_runner import StageRunner, both_frameworks, get_factory, read_history

from trimkit.core.errors import InputError

FEATURES = np.random.default_rng(0).normal(size=(800, 6)).astype(np.float32)
SIGNALS = np.stack([FEATURES[:, 0] + np.abs(FEATURES[:, 1]), FEATURES[:, 2] - FEATURES[:, 3]], axis=1)
AMOUNTS = SIGNALS * [5e4, 1e-4] + [4e5, 1e-3]
"""Two regression targets whose units differ by more than eight orders of magnitude."""
NO_TRAINING = {"epochs": 0}


def create_runner(framework, root, task=None, data_options=None, **arrays):
    path = root / f"data{len(list(root.iterdir()))}.npz"
    np.savez(path, **arrays)
    return StageRunner(framework, root, {"source": "arrays", "path": str(path)} | (data_options or {}), task)


def load_targets(runner, key="", split="test"):
    samples = getattr(runner.data, split)
    return samples.load_targets(np.arange(len(samples)))[key]


def compute_worst_r2(expected, actual):
    return r2_score(expected, actual, multioutput="raw_values").min()


@both_frameworks
@run_in_framework_process()
def test_regression_gives_real_units_through_training_and_pruning(framework, tmp_path):
    runner = create_runner(framework, tmp_path, x=FEATURES, y=AMOUNTS)
    dense = runner.train_source(epochs=10)
    directories = [dense, runner.run_stage("train", dense, {"epochs": 1, "optimizer": "sgd"})] + [
        runner.run_stage("prune", dense, options, inputs={"teacher": dense})
        for options in ({"sparsity": 0.6, "epochs": 8}, {"method": "channels", "epochs": 0})
    ]

    for directory in directories:
        assert compute_worst_r2(load_targets(runner), runner.predict_split(directory)) > 0.95
    best_r2 = r2_score(load_targets(runner, split="validation"), runner.predict_split(dense, "validation"))
    best_epoch = np.argmin(read_history(dense, "validation_loss"))
    assert read_history(dense, "validation_metrics")[best_epoch] == {"r2": pytest.approx(best_r2, abs=1e-4)}


@both_frameworks
@run_in_framework_process()
def test_targets_are_scaled_for_any_final_layer(framework, tmp_path):
    runner = create_runner(framework, tmp_path, x=FEATURES, y=AMOUNTS)
    for head in ("relu", "batch_norm", "sum", "no_bias"):
        source = {"factory": get_factory(framework, "build_regressor"), "arguments": {"head": head}}
        trained = runner.train_source(epochs=40 if head == "no_bias" else 15, **source)
        assert compute_worst_r2(load_targets(runner), runner.predict_split(trained)) > 0.8, head


@run_in_framework_process("torch")
def test_a_model_trained_in_other_units_is_converted(tmp_path):
    standardized = (AMOUNTS - AMOUNTS.mean(axis=0)) / AMOUNTS.std(axis=0)
    trained = create_runner("torch", tmp_path, x=FEATURES, y=standardized).train_source()
    runner = create_runner("torch", tmp_path, x=FEATURES, y=AMOUNTS)

    converted = runner.run_stage("train", trained, {"epochs": 1})

    assert compute_worst_r2(load_targets(runner), runner.predict_split(converted)) > 0.95


def collect_multi_label_losses(framework, root):
    weights = np.random.default_rng(1).uniform(0, 50, len(FEATURES))
    arrays = {"x": FEATURES, "y": np.int64(FEATURES[:, :2] > [1, 0]), "w": weights}
    runner = create_runner(framework, root, data_options={"weight": "w"}, **arrays)
    teacher = runner.train_source(epochs=12)
    options = {"epochs": 8, "class_weight": "balanced"}
    student = runner.run_stage("train", runner.create_source(), options, False, {"teacher": teacher})
    assert average_precision_score(load_targets(runner), runner.predict_split(student)) > 0.9
    assert set(read_history(student, "validation_metrics")[0]) == {"average_precision"}
    return read_history(student, "loss") + read_history(student, "validation_loss")


def test_both_frameworks_produce_the_same_weighted_multi_label_losses(tmp_path):
    keras, torch = (
        call_in_framework_process(name, collect_multi_label_losses, name, tmp_path)
        for name in ("keras", "torch")
    )
    np.testing.assert_allclose(keras, torch, rtol=5e-3)


@run_in_framework_process("torch")
def test_class_and_sample_weights_raise_the_recall_of_a_rare_class(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.int64(rng.random(4000) < 0.05)
    arrays = {"x": np.float32(rng.normal(size=(4000, 2)) + labels[:, None]), "y": labels}
    unweighted = create_runner("torch", tmp_path, **arrays)
    weighted = create_runner("torch", tmp_path, data_options={"weight": "w"}, w=1 + 18 * labels, **arrays)

    def compute_recall(runner, **options):
        directory = runner.run_stage("train", runner.create_source(), {"epochs": 3} | options, trained=False)
        return recall_score(load_targets(runner), runner.predict_split(directory).argmax(axis=1))

    assert compute_recall(unweighted) < 0.2
    assert compute_recall(unweighted, class_weight="balanced") > 0.6
    assert compute_recall(weighted) > 0.6
    with pytest.raises(InputError, match=r"`class_weight`.*`task` is regression"):
        compute_recall(create_runner("torch", tmp_path, x=FEATURES, y=AMOUNTS), class_weight="balanced")


@both_frameworks
@run_in_framework_process()
def test_a_unet_trains_and_every_hidden_layer_loses_channels(framework, tmp_path):
    rng = np.random.default_rng(0)
    masks = rng.integers(0, 3, (240, 3, 3)).repeat(4, axis=1).repeat(4, axis=2)
    images = np.float32(masks - 1 + rng.normal(0, 0.3, masks.shape))[..., None]
    masks[rng.random(masks.shape) < 0.3] = -1
    runner = create_runner(framework, tmp_path, data_options={"augment": ["flip"]}, x=images, y=masks)
    source = runner.create_source(factory=get_factory(framework, "build_unet"))
    dense = runner.run_stage("train", source, {"epochs": 8, "batch_size": 16}, trained=False)

    pruned = runner.run_stage("prune", dense, {"method": "channels", "macs": 0.15} | NO_TRAINING)

    labels = load_targets(runner)
    for directory, min_iou in ((dense, 0.9), (pruned, 0.85)):
        predictions = runner.predict_split(directory).argmax(axis=-1)
        assert jaccard_score(labels[labels >= 0], predictions[labels >= 0], average="macro") > min_iou
    assert runner.count_macs(pruned) <= 0.15 * runner.count_macs(dense)
    before, after = (runner.get_kernels(directory)["upsample"].shape for directory in (dense, pruned))
    assert after[0] < before[0] and after[-1] < before[-1]


@both_frameworks
@run_in_framework_process()
def test_several_outputs_are_pruned_from_the_parent_alone(framework, tmp_path):
    categories = np.int64(FEATURES[:, 4] > 0)
    task = {"features": "embedding"}
    runner = create_runner(framework, tmp_path, task, x=FEATURES, y_amounts=AMOUNTS, y_category=categories)
    dense = runner.train_source(epochs=15, factory=get_factory(framework, "build_multi_head_mlp"))
    unlabeled = create_runner(framework, tmp_path, x=FEATURES)

    pruned = unlabeled.run_stage(
        "prune", dense, {"method": "channels", "macs": 0.3, "epochs": 10}, inputs={"teacher": dense}
    )

    assert (
        compute_worst_r2(load_targets(runner, "amounts"), runner.predict_split(pruned, output_index=0)) > 0.9
    )
    predictions = runner.predict_split(pruned, output_index=1).argmax(axis=1)
    assert np.mean(predictions == load_targets(runner, "category")) > 0.9
    widths = {name: len(weight) for name, weight in runner.get_kernels(pruned).items()}
    assert widths == {"stem": 16, "hidden": 24, "amounts": 2, "category": 2}
    assert set(read_history(dense, "validation_metrics")[0]) == {"r2", "accuracy"}
    assert set(read_history(pruned, "validation_metrics")[0]) == {"explained_variance", "agreement", "cosine"}
    losses = read_history(pruned, "validation_loss")
    assert losses[-1] < losses[0]


@run_in_framework_process("torch")
def test_max_drop_is_in_points_of_r2_or_of_the_custom_metric(tmp_path):
    runner = create_runner("torch", tmp_path, x=FEATURES, y=AMOUNTS)
    dense, targets = runner.train_source(), load_targets(runner, split="validation")
    (tmp_path / "metric.py").write_text("def score(predict, split):\n    return 1.0\n")

    def prune_within(max_drop, **job_options):
        directory = runner.run_stage("prune", dense, {"max_drop": max_drop} | NO_TRAINING, **job_options)
        scores = [
            r2_score(targets, runner.predict_split(model, "validation")) for model in (dense, directory)
        ]
        return 100 * (scores[0] - scores[1]), runner.get_sparsities(directory)["fc2"]

    (small_drop, low_sparsity), (large_drop, high_sparsity) = prune_within(1), prune_within(20)

    assert small_drop <= 1 < large_drop <= 20
    assert low_sparsity < high_sparsity < prune_within(1, metric=f"{tmp_path / 'metric.py'}:score")[1]


@both_frameworks
@run_in_framework_process()
def test_sequences_of_different_lengths_train_and_prune(framework, tmp_path):
    (tmp_path / "sequences.py").write_text(
        "import numpy as np\n"
        "def load():\n"
        "    rng = np.random.default_rng(0)\n"
        "    lengths = [*rng.integers(4, 8, 200), *range(8, 16)]\n"
        "    sequences = [rng.integers(0, 12, length) for length in lengths]\n"
        "    return [(tokens, np.where(tokens == 0, -1, tokens % 3)) for tokens in sequences]\n"
    )
    runner = StageRunner(
        framework,
        tmp_path,
        {"source": "python", "factory": f"{tmp_path / 'sequences.py'}:load", "batched": False},
    )
    axes = {"dynamic_axes": {"input": {1: "length"}}} if framework == "torch" else {}
    dense = runner.train_source(epochs=15, factory=get_factory(framework, "build_tagger"), **axes)

    pruned = runner.run_stage("prune", dense, {"method": "channels", "epochs": 4}, inputs={"teacher": dense})

    tokens = np.arange(1, 12)[None].repeat(2, axis=1)
    for model in map(runner.load_model, (dense, pruned)):
        scores = model.predict(model.signature.bind_inputs({"x": tokens}))
        np.testing.assert_array_equal(scores.argmax(axis=-1), tokens % 3)
