"""The limits that a pruned file must meet on the validation split."""

import numpy as np
import pytest

from trimkit.core.signature import OutputSpec, Signature, TensorSpec
from trimkit.data.dataset import Dataset
from trimkit.data.prepare import prepare_dataset
from trimkit.options.data import DataOptions
from trimkit.stages.scoring.validation import ValidationScorer
from trimkit.stages.search.accuracy_budget import AccuracyBudget

INDICES = np.arange(2000)
LABELS = np.where(INDICES < 8, 2, INDICES % 2)
"""Class 2 is rare."""
BASELINE_ERRORS = range(1900, 2000)


def create_predictor(error_indices):
    """The only input of a sample is its index."""
    classes = np.where(np.isin(INDICES, error_indices), (LABELS + 1) % 2, LABELS)
    return lambda batch: [np.eye(3, dtype=np.float32)[classes[batch[0][:, 0].astype(int)]]]


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    directory, inputs = tmp_path_factory.mktemp("budget"), INDICES[:, None].astype(np.float32)
    splits = ("train", "val", "test")
    np.savez(
        directory / "data.npz", **{f"x_{x}": inputs for x in splits}, **{f"y_{x}": LABELS for x in splits}
    )
    prepare_dataset(DataOptions(source="arrays", path=str(directory / "data.npz")), directory / "data")
    signature = Signature(
        inputs=(TensorSpec(name="x", shape=(1,)),),
        outputs=(OutputSpec(shape=(3,), kind="probabilities", task="classification"),),
    )
    data = Dataset.open(directory / "data")
    return ValidationScorer(signature, data, create_predictor(BASELINE_ERRORS), compares_classes=True)


@pytest.mark.parametrize(
    ("error_indices", "is_externally_trained", "expected_drop", "expected_violation"),
    [
        (range(1890, 2000), True, 0.5, None),
        (range(1882, 2000), True, 0.9, "with the margin is 1.17"),
        ([*range(8), *BASELINE_ERRORS], True, 0.4, "recall of class 2"),
        (range(100, 200), True, 0, "10.0% of its predictions differ, and the limit is 5.5%"),
        (range(100, 200), False, 0, None),
    ],
)
def test_limits_at_one_point(error_indices, is_externally_trained, expected_drop, expected_violation, scorer):
    usage = AccuracyBudget(scorer, 1, is_externally_trained).measure_usage(create_predictor(error_indices))

    assert usage.drop == pytest.approx(expected_drop)
    assert (usage.fraction > 1) == bool(usage.violation) == bool(expected_violation)
    assert not expected_violation or expected_violation in usage.violation
