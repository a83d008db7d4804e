"""Decides on the validation split whether a file is within `max_drop` of the baseline."""

import math
from dataclasses import dataclass

from trimkit.stages.scoring.custom_metric import PredictOutputs
from trimkit.stages.scoring.validation import MetricScore, ValidationScorer

CONFIDENCE = 0.84
"""A margin of one standard error."""


@dataclass(frozen=True)
class BudgetUsage:
    drop: float
    drop_with_margin: float
    agreement: float | None
    fraction: float
    """Of the limit that the file comes closest to. It is above 1 if there is a `violation`."""
    violation: str | None


class AccuracyBudget:
    def __init__(self, scorer: ValidationScorer, max_drop: float, is_externally_trained: bool) -> None:
        """`scorer` must compare classes."""
        self.scorer, self._max_drop, self._limits_disagreement = scorer, max_drop, is_externally_trained
        self.baseline_usage = self._compute_usage(scorer.baseline_scores)
        """Above 0 where the split is too small to prove that two equal predictors are equally accurate."""

    def measure_usage(self, predict_outputs: PredictOutputs) -> BudgetUsage:
        return self._compute_usage(self.scorer.measure_scores(predict_outputs))

    def _compute_usage(self, scores: list[MetricScore]) -> BudgetUsage:
        drop = self.scorer.compute_drop(scores, CONFIDENCE)
        points = drop.points_with_margin
        usages = {
            f"its drop with the margin is {points:.2f} points": (
                points / self._max_drop if self._max_drop else math.inf
            )
        }
        for baseline, score in zip(self.scorer.baseline_scores, scores, strict=True):
            if score.lost_classes:
                usages[f"it loses over half the recall of class {', '.join(score.lost_classes[:5])}"] = 2
            if score.agreement is not None and self._limits_disagreement and self._max_drop:
                limit = self._compute_max_disagreement(baseline.value)
                message = f"{1 - score.agreement:.1%} of its predictions differ, and the limit is {limit:.1%}"
                usages[message] = (1 - score.agreement) / limit
        message, fraction = max(usages.items(), key=lambda item: item[1])
        agreement = min((score.agreement for score in scores if score.agreement is not None), default=None)
        return BudgetUsage(drop.points, points, agreement, fraction, message if fraction > 1 else None)

    def _compute_max_disagreement(self, baseline_accuracy: float) -> float:
        """Return the fraction of changed predictions that is consistent with `max_drop` on unseen data.

        Noise on the scores of a calibrated classifier with the error rate e changes a fraction d of its
        predictions and costs about d^2 / 2e of accuracy. The limit allows twice that noise power.
        """
        max_drop = self._max_drop / 100
        return max_drop + 2 * math.sqrt(max_drop * max(1 - baseline_accuracy, 0))
