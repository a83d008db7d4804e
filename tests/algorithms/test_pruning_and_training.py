import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from trimkit.algorithms.bisection import find_first_passing
from trimkit.algorithms.layer import LayerGeometry, LinearLayer
from trimkit.algorithms.layer_patterns import match_excluded_layers
from trimkit.algorithms.pruning.channel_allocation import WidthCost, allocate_widths
from trimkit.algorithms.pruning.channel_ranking import (
    ChannelCovariance,
    ChannelGroup,
    PatchCovariance,
    PrunableLayer,
    rank_channels,
)
from trimkit.algorithms.pruning.magnitude import (
    Kernel,
    allocate_zero_counts,
    compute_magnitude_mask,
    compute_n_m_mask,
)
from trimkit.algorithms.training.muon import orthogonalize
from trimkit.algorithms.training.schedules import (
    LearningRateSchedule,
    TrainingDuration,
    build_sparsity_schedule,
)
from trimkit.core.errors import InputError
from trimkit.options.training import PruneOptions, TrainOptions

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"macs": 0.5}, "needs `method: channels`"),
        ({"method": "channels", "sparsity": 0.5}, "needs `method: magnitude`"),
        ({"sparsity": 0.5, "max_drop": 0}, "only one"),
        ({"pattern": "2:4", "sparsity": 0.8}, "only one"),
        ({"pattern": "4:4"}, "from 1 to M - 1"),
        ({"pattern": "2:4", "scope": "global"}, "neither"),
        ({"schedule": {}}, "exactly one"),
    ],
)
def test_incompatible_prune_options_are_rejected(options, message):
    with pytest.raises(ValidationError, match=message):
        PruneOptions.model_validate(options)


@given(st.integers(1, 30), st.integers(1, 300), st.integers(0, 500), st.none() | st.integers(1, 200))
def test_sparsity_schedule_ends_within_the_run_or_is_rejected(epochs, steps_per_epoch, begin, frequency):
    duration = TrainingDuration(epochs, 1, steps_per_epoch)
    options = PruneOptions(begin_step=begin, frequency=frequency)
    if begin >= duration.step_count or (frequency or 0) >= duration.step_count - begin > 1:
        with pytest.raises(InputError, match="never"):
            build_sparsity_schedule(options, duration)
        return
    steps, fractions = zip(*build_sparsity_schedule(options, duration).items(), strict=True)
    assert begin <= steps[0] <= steps[-1] < duration.step_count
    assert list(fractions) == sorted(fractions)
    assert fractions[-1] == 1


def test_fine_tuning_replaces_a_non_decaying_schedule_with_cosine():
    options = TrainOptions.model_validate({"learning_rate": 0.1, "schedule": {"step": {"every": 30}}})
    steps = np.array([0, 290, 300, 600])
    np.testing.assert_allclose(
        LearningRateSchedule(options, TrainingDuration(90, 1, 10), "new", 1).compute_rates(steps, []),
        [0.1, 0.1, 0.01, 0.001],
        1e-6,
    )
    first, early, last = LearningRateSchedule(
        options, TrainingDuration(10, 1, 10), "recover", 1
    ).compute_rates(np.array([0, 5, 99]), [])
    assert last < 0.001 < first < early


@given(st.floats(0.05, 0.95), st.sampled_from(["layer", "global"]))
def test_sparsity_is_reached_and_skips_depthwise_kernels(sparsity, scope):
    kernels = {
        "small values": Kernel(RNG.normal(0, 0.001, (40, 30))),
        "large values": Kernel(RNG.normal(0, 10, (30, 3, 3, 10))),
        "depthwise": Kernel(RNG.normal(size=(4, 3, 3, 1)), is_depthwise=True),
    }
    counts = allocate_zero_counts(kernels, sparsity, scope)
    assert "depthwise" not in counts
    assert 0 <= sum(counts.values()) - sparsity * 3936 + 1e-6 < 3
    for name, count in counts.items():
        magnitudes = np.abs(kernels[name].weight)
        mask = compute_magnitude_mask(magnitudes, count)
        assert (~mask).sum() == count
        assert magnitudes[mask].min() >= magnitudes[~mask].max(initial=0)


def test_n_m_mask_pads_the_last_group():
    assert compute_n_m_mask(np.array([[1, -4, 3, 2, 5, 7, 6]]), 2, 4).astype(int).tolist() == [
        [0, 1, 1, 0, 0, 1, 1]
    ]


def test_exclusions_match_whole_name_components():
    names = ["conv1", "layer1.0.conv1", "layer10.0.conv2", "block/dense"]
    assert match_excluded_layers(names, ["layer1", "dense"]) == {"layer1.0.conv1", "block/dense"}
    assert match_excluded_layers(names, ["conv1"]) == {"conv1"}
    assert match_excluded_layers(names, ["*.conv?"]) == set(names[1:3])
    with pytest.raises(InputError, match="The layers are: conv1"):
        match_excluded_layers(names, ["conv"])


def create_dense_layer(outputs, inputs):
    weight = RNG.normal(size=(outputs, inputs)).astype(np.float32)
    return PrunableLayer(
        LinearLayer(weight, np.zeros(outputs, np.float32), LayerGeometry()), 1, True, np.ones(outputs)
    )


def test_a_large_but_redundant_channel_ranks_first_and_is_compensated():
    consumer, inputs = create_dense_layer(5, 6), RNG.normal(size=(4000, 6))
    inputs[:, 4] = 3 * inputs[:, 1] + 7
    covariance = ChannelCovariance(consumer, np.arange(6)[:, None])
    covariance.add_batch(inputs, RNG)
    ranking = rank_channels({"layer": covariance})
    assert ranking.order[0] in (1, 4)
    assert ranking.errors[-1] == pytest.approx(1)
    layer = covariance.eliminate_channels(consumer.layer, ranking.order[:1])
    assert not layer.weight[:, ranking.order[0]].any()
    np.testing.assert_allclose(
        inputs @ layer.weight.T + layer.bias, inputs @ consumer.layer.weight.T, atol=0.05
    )


@given(st.floats(0.1, 0.95), st.integers(64, 100))
def test_allocation_meets_the_budget_in_multiples_of_8_and_favors_sensitive_groups(budget, width):
    layers = {
        "a": create_dense_layer(width, 50),
        "b": create_dense_layer(width, width),
        "c": create_dense_layer(50, width),
    }
    indices = np.arange(width)[:, None]
    groups = [
        ChannelGroup(width, {"a": indices}, {"b": indices}),
        ChannelGroup(width, {"b": indices}, {"c": indices}),
    ]
    curve = np.arange(width + 1.0) ** 2
    sensitive, robust = allocate_widths(WidthCost(layers, groups), [100 * curve, curve], budget)
    assert 50 * sensitive + sensitive * robust + 50 * robust <= budget * (100 * width + width**2) + 1e-6
    assert sensitive >= robust
    assert {sensitive % 8, robust % 8} <= {0, width % 8}


def create_conv_layer(outputs, inputs, positions):
    weight = RNG.normal(size=(outputs, 3, inputs)).astype(np.float32)
    layer = LinearLayer(weight, np.zeros(outputs, np.float32), LayerGeometry((3,), (1,), (1,), ((0, 0),)))
    return PrunableLayer(layer, positions, True, np.ones(outputs))


def test_convolution_widths_are_multiples_of_16_and_weight_cost_preserves_weights():
    layers = {"early": create_conv_layer(64, 4, 160), "late": create_conv_layer(64, 64, 10)}
    groups = [ChannelGroup(64, {name: np.arange(64)[:, None]}, {}) for name in layers]
    cost, curve = WidthCost(layers, groups), np.arange(65.0) ** 2
    assert allocate_widths(cost, [curve, curve], 0.69).tolist() in ([48, 32], [32, 48])
    errors = [1.1 * curve, curve]
    assert allocate_widths(cost, errors, 0.63).tolist() == [48, 32]
    assert allocate_widths(cost, errors, 0.63, WidthCost(layers, groups, count_weights=True)).tolist() == [
        32,
        48,
    ]


def test_patch_covariance_predicts_a_channel_from_neighboring_positions():
    consumer, inputs = create_conv_layer(4, 2, 48), RNG.normal(size=(200, 50, 2)).astype(np.float32)
    inputs[:, 1:, 1] = inputs[:, :-1, 0]
    consumer.layer.weight[:, 0, 1] = 0
    covariance = PatchCovariance(consumer)
    covariance.add_batch(inputs, RNG)
    (before,), (after,) = consumer.layer.weight[:1], covariance.eliminate_channels(np.array([1])).weight[:1]
    assert not after[:, 1].any()
    np.testing.assert_allclose(after[:, 0], before[:, 0] + np.roll(before[:, 1], -1), atol=0.02)


def test_orthogonalize_brings_singular_values_near_one():
    matrix = RNG.normal(size=(40, 8)) * np.geomspace(1, 30, 8)
    singular_values = np.linalg.svdvals(orthogonalize(matrix, np.linalg.norm(matrix), np.transpose))
    assert 0.6 < singular_values.min() < singular_values.max() < 1.3


@given(st.integers(0, 40), st.integers(0, 45))
def test_bisection_finds_the_first_passing_index_in_logarithmic_trials(count, first):
    tried = []
    actual = find_first_passing(
        range(count), lambda index: tried.append(index) or (index if index >= first else None)
    )
    assert actual == (first if first < count else None)
    assert len(tried) <= count.bit_length()
