"""Converts outputs to class probabilities, and computes metrics on them.

scikit-learn is imported on first use: it takes longer to import than most commands take to run.
"""

import numpy as np

from trimkit.algorithms.metrics.logits import expand_binary_scores
from trimkit.core.parallel import parallel_map
from trimkit.core.signature import OutputKind

MIN_PROBABILITY = 1e-7
TOP_K_CHUNK_SIZE = 4096


def to_probabilities(outputs: np.ndarray, kind: OutputKind) -> np.ndarray:
    """Return float64 probabilities of shape (samples, classes)."""
    values = expand_binary_scores(outputs.reshape(len(outputs), -1).astype(np.float64), kind, np)
    if kind == "probabilities":
        return values
    exponentials = np.exp(values - values.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def predict_classes(outputs: np.ndarray, kind: OutputKind) -> np.ndarray:
    return to_probabilities(outputs, kind).argmax(axis=1)


def compute_accuracy(outputs: np.ndarray, kind: OutputKind, labels: np.ndarray) -> float:
    return float(np.mean(predict_classes(outputs, kind) == labels))


def compute_top_k_accuracy(
    scores: np.ndarray, labels: np.ndarray, k: int, weights: np.ndarray | None = None
) -> float:
    """Of classes with equal scores, the one with the higher index ranks first."""
    from sklearn.metrics import top_k_accuracy_score

    sample_weights = np.ones(len(labels)) if weights is None else weights

    def count_correct(start: int) -> float:
        chunk = slice(start, start + TOP_K_CHUNK_SIZE)
        options = {"labels": np.arange(scores.shape[1]), "sample_weight": sample_weights[chunk]}
        return top_k_accuracy_score(labels[chunk], scores[chunk], k=k, normalize=False, **options)

    correct_counts = parallel_map(count_correct, range(0, len(labels), TOP_K_CHUNK_SIZE))
    return float(sum(correct_counts) / sample_weights.sum())


def _prepare_ranking(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None
) -> dict[str, np.ndarray | None]:
    """Return the arguments of a scikit-learn ranking metric. NaN ranks above every other score."""
    scores = np.nan_to_num(scores, nan=np.finfo(scores.dtype).max)
    if weights is None:
        # `np.sort` is vectorized, and leaves scikit-learn's much slower stable sort two runs to merge.
        positives, negatives = (np.sort(scores[mask])[::-1] for mask in (is_positive, ~is_positive))
        scores, is_positive = np.concatenate([positives, negatives]), np.arange(len(scores)) < len(positives)
    return {"y_true": is_positive, "y_score": scores, "sample_weight": weights}


def compute_roc_points(
    scores: np.ndarray,
    is_positive: np.ndarray,
    drop_intermediate: bool = True,
    weights: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the false and the true positive rates."""
    from sklearn.metrics import roc_curve

    return roc_curve(**_prepare_ranking(scores, is_positive, weights), drop_intermediate=drop_intermediate)[
        :2
    ]


def compute_auc(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None = None
) -> float | None:
    """Return the area under the ROC curve, or None without both positive and negative samples."""
    from sklearn.metrics import auc

    if not 0 < is_positive.sum() < len(scores):
        return None
    return auc(*compute_roc_points(scores, is_positive, weights=weights))


def compute_average_precision(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None = None
) -> float | None:
    """Return the area under the precision-recall curve, or None without positive samples."""
    from sklearn.metrics import average_precision_score

    if not is_positive.any():
        return None
    return float(average_precision_score(**_prepare_ranking(scores, is_positive, weights)))


def compute_kl_divergence(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the mean divergence in nats. An int8 softmax emits exact zeros, hence `MIN_PROBABILITY`."""
    expected, actual = (np.maximum(values, MIN_PROBABILITY) for values in (expected, actual))
    expected, actual = (values / values.sum(axis=1, keepdims=True) for values in (expected, actual))
    return compute_kl_from_logs(np.log(expected), np.log(actual))


def compute_kl_from_logs(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the mean KL divergence of log-probabilities with shape (samples, classes)."""
    return float(np.mean(np.sum(np.exp(expected) * (expected - actual), axis=1)))


def compute_sqnr_db(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the signal-to-quantization-noise ratio, at most 150 dB, the limit of float32 precision."""
    signal = float(np.square(expected, dtype=np.float64).sum())
    return to_sqnr_db(signal, float(np.square(expected - actual, dtype=np.float64).sum()))


def to_sqnr_db(signal: float, noise: float) -> float:
    """Convert the energies of `signal` and `noise` to a ratio in decibels."""
    signal += 1e-30
    return float(10 * (np.log10(signal) - np.log10(max(noise, signal * 1e-15))))
