"""Distillation constants, and the matching of a student's feature channels to its teacher's."""

import numpy as np

TEMPERATURE = 4.0
DISTILLATION_WEIGHT = 0.9
OUTPUT_WEIGHT, FEATURE_WEIGHT = 0.3, 30.0
"""Loss weights during feature distillation. Features carry more information per sample than the class."""
MIN_FEATURE_CORRELATION = 0.3


def match_feature_channels(student: np.ndarray, teacher: np.ndarray) -> np.ndarray | None:
    """Return the teacher channel for each student channel, or None if the feature maps do not correlate."""
    from scipy.optimize import linear_sum_assignment

    if student.shape[:-1] != teacher.shape[:-1] or student.shape[-1] > teacher.shape[-1]:
        return None
    flattened = (values.reshape(-1, values.shape[-1]) for values in (student, teacher))
    left, right = ((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-12) for values in flattened)
    correlations = np.nan_to_num(left.T @ right / len(left))
    rows, columns = linear_sum_assignment(correlations, maximize=True)
    return columns if correlations[rows, columns].mean() >= MIN_FEATURE_CORRELATION else None
