"""Default quality limits that an artifact must meet to be recommended. Standard library only."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trimkit.core.results import REFERENCE_METRICS, Artifact
from trimkit.report.primary_metric import format_metric_name, get_primary_metric, get_quality

MAX_LISTED_CLASS_COUNT = 5
MAX_LISTED_DEFECT_COUNT = 3
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class QualityLimits:
    max_drop: float = 5
    """In points of the primary metric. Without labels, it bounds the loss of agreement or cosine."""
    min_centered_sqnr_db: float = 13
    """An error power of 5% of the output's variance, which is 5 points of explained variance."""


DEFAULT_LIMITS = QualityLimits()


def find_rejections(artifacts: Sequence[Artifact], limits: QualityLimits = DEFAULT_LIMITS) -> dict[str, str]:
    """Return by path why an artifact that meets the requirements is not recommended, within one test set."""
    measured_metric = next(
        (get_primary_metric(item) for item in artifacts if get_quality(item) is not None), None
    )
    rejections, scored = {}, []
    for artifact in (artifact for artifact in artifacts if not artifact["missed"]):
        metric = get_primary_metric(artifact) or measured_metric
        if defects := list(_list_defects(artifact, metric, limits)):
            rejections[artifact["path"]] = _join_limited(defects, "; ", MAX_LISTED_DEFECT_COUNT)
        elif metric and (quality := get_quality(artifact)) is not None:
            scored.append((artifact, metric, quality))
    # Artifacts of different runs or sweep branches have different baselines, or none.
    best_qualities = {metric: quality for _, metric, quality in sorted(scored, key=lambda entry: entry[2])}
    for artifact, metric, quality in scored:
        quality_drop = 100 * (best_qualities[metric] - quality)
        if quality_drop > limits.max_drop + _TOLERANCE and not _has_quality_requirement(artifact, metric):
            best = "most accurate" if metric == "accuracy" else "best"
            rejections[artifact["path"]] = (
                f"{quality_drop:.1f} {format_metric_name(metric)} points below the {best} file"
            )
    return rejections


def _join_limited(items: Sequence[str], separator: str, max_count: int) -> str:
    return separator.join(items[:max_count]) + f" and {len(items) - max_count} more" * (
        len(items) > max_count
    )


def _has_quality_requirement(artifact: Artifact, metric: str) -> bool:
    """Return whether the recipe has its own limit on `metric` for `artifact`, which replaces the default."""
    require = artifact.get("require", {})
    is_drop_limited = require.get("max_drop") is not None and artifact["metrics"].get("drop") is not None
    minimums = {"accuracy": require.get("min_accuracy"), **(require.get("min_metrics") or {})}
    return is_drop_limited or minimums.get(metric) is not None


def _list_defects(artifact: Artifact, metric: str | None, limits: QualityLimits) -> Iterator[str]:
    metrics, reference = artifact["metrics"], artifact.get("baseline") or artifact.get("float_parent")
    is_evaluated = artifact.get("float_parent") and artifact["test_digest"] and artifact["latency_ms"]
    is_compared = metrics.get("sqnr_db") is not None
    # The user's metric covers the whole model, so no output is judged by itself.
    outputs: Mapping[str, Any] = {} if metric == "custom" else artifact.get("outputs", {})
    if len(outputs) < 2:
        outputs = {"": {**metrics, "primary_metric": metric or "agreement", "task": _get_only_task(artifact)}}
    for name, output in outputs.items():
        if not (
            output.get("is_intermediate") or _has_quality_requirement(artifact, output["primary_metric"])
        ):
            defects = _list_output_defects(output, reference, limits)
            yield from (f"{defect} on output '{name}'" if name else defect for defect in defects)
    is_labeled = metric is not None and metric not in REFERENCE_METRICS
    if metric and is_labeled and get_quality(artifact) is None:
        yield f"its {format_metric_name(metric)} could not be measured"
    elif not (is_labeled or is_compared) and (artifact.get("is_pruned") or is_evaluated):
        # Quantization checks its own result, so it needs scores only if the recipe evaluates on data.
        yield "its outputs were not compared with an uncompressed model's"
    if lost_classes := metrics.get("lost_classes"):
        names = _join_limited(lost_classes, ", ", MAX_LISTED_CLASS_COUNT)
        yield f"less than half the recall of {reference} on class {names}"


def _get_only_task(artifact: Artifact) -> str | None:
    return next((output["task"] for output in artifact.get("outputs", {}).values()), None)


def _list_output_defects(
    output: Mapping[str, Any], reference: str | None, limits: QualityLimits
) -> list[str]:
    metric, drop = output["primary_metric"], output.get("drop") or 0
    defects = list(_list_similarity_defects(output, reference, limits)) if metric in REFERENCE_METRICS else []
    if not defects and drop > limits.max_drop + _TOLERANCE:
        return [f"{drop:.1f} {format_metric_name(metric)} points below {reference}"]
    return defects


def _list_similarity_defects(
    output: Mapping[str, Any], reference: str | None, limits: QualityLimits
) -> Iterator[str]:
    metric = output["primary_metric"]
    similarity = None if metric == "explained_variance" else output.get(metric)
    if similarity is not None and similarity < 1 - limits.max_drop / 100 - _TOLERANCE:
        yield f"{similarity:.1%} {format_metric_name(metric)} with {reference}"
    # The scale of an embedding and the distance between two class indices have no meaning.
    has_indices = (
        metric == "agreement" and output["task"] not in (None, "multi_label") and output.get("kl") is None
    )
    sqnr_db = output.get("sqnr_db")
    if (
        metric != "cosine"
        and not has_indices
        and sqnr_db is not None
        and not sqnr_db >= limits.min_centered_sqnr_db
    ):
        yield f"a centered SQNR of {sqnr_db:.1f} dB against {reference}"
