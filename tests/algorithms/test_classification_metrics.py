import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, top_k_accuracy_score

from trimkit.algorithms.metrics.classification import TOP_K_CHUNK_SIZE, compute_auc, compute_top_k_accuracy


@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 16, 10**6]))
def test_auc_and_top_5_match_scikit_learn_with_ties(seed, level_count):
    scores = np.random.default_rng(seed).integers(0, level_count, (90, 9)) / level_count
    labels = np.arange(90) % 9
    assert compute_auc(scores[:, 0], labels == 0) == pytest.approx(roc_auc_score(labels == 0, scores[:, 0]))
    assert compute_top_k_accuracy(scores, labels, 5) == top_k_accuracy_score(labels, scores, k=5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sample_count", [30, TOP_K_CHUNK_SIZE + 1])
def test_top_k_accepts_chunks_that_lack_classes(sample_count):
    labels = np.arange(sample_count) % 40
    scores = np.tile(np.arange(40.0)[::-1], (sample_count, 1))
    assert compute_top_k_accuracy(scores, labels, 5) == np.mean(labels < 5)


def test_class_without_samples_has_no_auc():
    assert compute_auc(np.arange(4.0), np.zeros(4, bool)) is None


def test_nan_ranks_above_every_score():
    assert compute_auc(np.array([np.nan, 0.9, 0.1]), np.array([True, False, False])) == 1
