"""The metric by which an artifact is judged. Standard library only."""

from collections.abc import Mapping
from typing import Any

from trimkit.core.results import REFERENCE_METRICS, Artifact

MIN_IMBALANCE_RATIO = 3
"""Of the most frequent class to the rarest, from which accuracy alone is misleading."""
_METRIC_NAMES = {"auc": "AUC", "custom": "custom metric", "f1": "F1", "mean_iou": "mean IoU", "r2": "R²"}
_METRIC_NAMES |= {"spearman": "Spearman correlation", "cosine": "cosine similarity", "sqnr_db": "SQNR"}


def format_metric_name(metric: str) -> str:
    """Return the name of `metric` for use in a sentence."""
    return _METRIC_NAMES.get(metric, metric.replace("_", " "))


def get_primary_metric(artifact: Artifact) -> str | None:
    """Return None for a file that was not scored."""
    return artifact.get("primary_metric") or (
        None if artifact["metrics"].get("accuracy") is None else "accuracy"
    )


def get_quality(artifact: Artifact) -> float | None:
    """Return the primary metric, unless it only measures the similarity to another model."""
    metric = get_primary_metric(artifact)
    value: Any = None if metric is None or metric in REFERENCE_METRICS else artifact["metrics"].get(metric)
    return value


def list_primary_metrics(artifacts: list[Artifact]) -> list[str]:
    """Return the primary metrics of `artifacts`, then those of the outputs that no custom metric covers."""
    metrics = [get_primary_metric(artifact) for artifact in artifacts]
    for artifact in artifacts:
        if get_primary_metric(artifact) != "custom":
            metrics += [output["primary_metric"] for output in artifact.get("outputs", {}).values()]
    return list(dict.fromkeys(filter(None, metrics)))


def is_unbalanced(metrics: Mapping[str, Any]) -> bool:
    """Return whether the test split of a classification output has a rare class."""
    frequencies = list(filter(None, (metrics.get("frequency_by_class") or {}).values()))
    return bool(frequencies) and max(frequencies) >= MIN_IMBALANCE_RATIO * min(frequencies) - 1e-9


def has_unbalanced_output(artifact: Artifact) -> bool:
    return any(map(is_unbalanced, artifact.get("outputs", {}).values()))
