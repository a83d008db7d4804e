import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trimkit.data.splits import split_indices

counts = st.lists(st.integers(1, 80), min_size=2, max_size=8)
fractions = st.floats(0.05, 0.5)
seeds = st.integers(0, 1000)


@given(counts, fractions, seeds)
def test_a_split_is_a_stratified_partition(counts, fraction, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    remaining, held_out = split_indices(
        np.arange(len(labels)), fraction, labels, None, np.random.default_rng(seed)
    )
    assert sorted([*remaining, *held_out]) == list(range(len(labels)))
    assert abs(len(held_out) - fraction * len(labels)) <= 1
    if len(remaining) >= len(counts):
        assert set(labels[remaining]) == set(labels)
    assert (
        np.abs(np.bincount(labels[held_out], minlength=len(counts)) - fraction * np.array(counts)).max() < 4
    )


@given(counts, fractions, seeds)
def test_a_group_stays_in_one_split(counts, fraction, seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    remaining, held_out = split_indices(np.arange(len(groups)), fraction, groups % 2, groups, rng)
    assert len(remaining) and len(held_out)
    assert not set(groups[remaining]) & set(groups[held_out])


def test_a_sorted_table_is_shuffled_and_standardized_on_its_training_split(load_table, read_inputs):
    text = "x,y\n" + "".join(f"{row**2},{'ab'[row >= 150]}\n" for row in range(200))
    data = load_table(text, label="y", preprocess=["standardize"], split={"validation": 0.25})
    assert [np.bincount(split.labels).tolist() for split in (data.train, data.validation, data.test)] == [
        [90, 30],
        [30, 10],
        [30, 10],
    ]
    assert (np.diff(data.train.labels) < 0).any()
    (step,) = data.preprocessing.inputs["input"].steps
    np.testing.assert_allclose(step["standardize"]["mean"], np.mean(data.train.source_indices**2))
    np.testing.assert_allclose(read_inputs(data.train).std(), 1, rtol=1e-5)


def test_group_column_defines_the_splits_and_is_not_a_feature(load_table, read_inputs):
    text = "subject,x,y\n" + "".join(f"p{row % 10},{row % 10},{row % 3}\n" for row in range(90))
    data = load_table(text, label="y", split={"group": "subject"})
    subjects = [set(read_inputs(split).ravel()) for split in (data.train, data.validation, data.test)]
    assert [len(group) for group in subjects] == [7, 1, 2]
    assert len(set.union(*subjects)) == 10


def test_training_and_validation_do_not_read_the_test_files(load_npz, read_inputs, tmp_path):
    data = load_npz({"x": np.arange(50.0)})
    for path in tmp_path.glob(".prepared0/test/*"):
        path.unlink()
    assert len(set(read_inputs(data.train).ravel()) | set(read_inputs(data.validation).ravel())) == 40


def test_digest_depends_only_on_the_test_samples(load_npz):
    x, y = np.arange(100.0).reshape(50, 2), np.arange(50) % 2
    digest = load_npz({"x": x, "y": y}).test_digest
    assert (
        digest
        == load_npz({"x": x, "y": y}, preprocess=["standardize"], split={"validation": 0.5}).test_digest
    )
    assert digest != load_npz({"x": x, "y": y}, split={"seed": 1}).test_digest
    assert digest != load_npz({"x": x + 1, "y": y}).test_digest
