import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from trimkit.report.intervals import compute_drop_interval
from trimkit.report.plots.class_curves import SIGNAL_EFFICIENCIES, compute_roc_curve
from trimkit.report.plots.tradeoff import compute_pareto_front


@pytest.mark.parametrize(
    ("loss_rate", "gain_rate", "sample_count"), [(0.03, 0.02, 1000), (0.01, 0.0, 360), (0.2, 0.05, 100)]
)
def test_the_interval_covers_the_true_drop(loss_rate, gain_rate, sample_count):
    draws = np.random.default_rng(0).random((2000, sample_count))
    intervals = [compute_drop_interval([(draw < 1 - gain_rate, draw > loss_rate)]) for draw in draws]
    coverage = np.mean([low <= 100 * (loss_rate - gain_rate) <= high for low, high in intervals])
    assert 0.93 <= coverage <= 0.99


def test_paired_interval_detects_a_small_drop_and_widens_with_seeds():
    baseline = np.arange(10_000) >= 3000
    candidate = np.arange(10_000) >= 3020
    assert not compute_drop_interval([(baseline, candidate)]).contains_zero
    assert compute_drop_interval(
        [(baseline, candidate), (baseline, baseline), (candidate, baseline)]
    ).contains_zero
    interval = compute_drop_interval([(baseline, baseline)])
    assert interval.low < 0 < interval.high


@given(
    seed=st.integers(0, 999),
    sample_count=st.integers(2, 5000),
    level_count=st.sampled_from([1, 4, 256, 10**6]),
)
def test_subsampled_roc_curve_matches_the_exact_curve_with_ties(seed, sample_count, level_count):
    rng = np.random.default_rng(seed)
    is_positive = np.arange(sample_count) % 3 == 0
    scores = np.round((rng.standard_normal(sample_count) + 2 * is_positive) * level_count / 8)
    curve = compute_roc_curve(scores, is_positive)
    assert len(curve.tpr) < 300
    assert np.trapezoid(curve.tpr, curve.fpr) == pytest.approx(roc_auc_score(is_positive, scores), abs=0.005)
    fpr, tpr, _ = roc_curve(is_positive, scores, drop_intermediate=False)
    for efficiency in SIGNAL_EFFICIENCIES:
        index = np.searchsorted(tpr, efficiency)
        expected = np.interp(efficiency, tpr[index - 1 : index + 1], fpr[index - 1 : index + 1])
        assert curve.interpolate_fpr(efficiency) == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9))))
def test_pareto_front_contains_the_non_dominated_points(points):
    def is_dominated(point):
        return any(other != point and other[0] <= point[0] and other[1] >= point[1] for other in points)

    assert compute_pareto_front(points) == sorted({point for point in points if not is_dominated(point)})
