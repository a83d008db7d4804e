"""The schema of results.json."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

FORMAT_VERSION = 2

TaskName = Literal["classification", "multi_label", "regression", "embedding", "tensor"]
TaskOption = TaskName | dict[str, TaskName] | None
"""The recipe key `task`."""


class Metrics(TypedDict, total=False):
    """Measured on the test split. A value is None where it is undefined, such as without labels."""

    accuracy: float | None
    top5: float | None
    auc: float | None
    auc_by_class: dict[str, float | None] | None
    balanced_accuracy: float | None
    f1: float | None
    recall_by_class: dict[str, float | None] | None
    average_precision: float | None
    average_precision_by_class: dict[str, float | None] | None
    mean_iou: float | None
    iou_by_class: dict[str, float | None] | None
    frequency_by_class: dict[str, float | None] | None
    """The weighted fraction of the test split's labels."""
    r2: float | None
    mae: float | None
    rmse: float | None
    spearman: float | None
    custom: float | None
    """The result of the recipe's `metric` function."""
    drop: float | None
    """In points (hundredths) of the primary metric, against the baseline."""
    lost_classes: list[str] | None
    """The classes whose recall is below half of the baseline's, or of the float parent's if there is none."""
    agreement: float | None
    kl: float | None
    cosine: float | None
    explained_variance: float | None
    sqnr_db: float | None
    """About each output element's mean over the samples."""


class OutputMetrics(Metrics):
    """The metrics that are defined for one output."""

    task: TaskName
    primary_metric: str
    is_intermediate: NotRequired[bool]
    """True for the token states of a sentence encoder, which no limit on the drop applies to."""


SCALAR_METRICS = tuple(name for name, hint in Metrics.__annotations__.items() if hint == float | None)
LOWER_IS_BETTER_METRICS = ("drop", "kl", "mae", "rmse")
REFERENCE_METRICS = ("agreement", "kl", "cosine", "explained_variance", "sqnr_db")
"""Measured against `float_parent`, so a model that has none lacks them."""


def get_score_key(array_name: str, output_index: int) -> str:
    """Return the key of an array in scores.npz. Those of the first output have no suffix."""
    return f"{array_name}_{output_index}" if output_index else array_name


class LayerInfo(TypedDict):
    name: str
    kind: str
    weights: int
    sparsity: float
    macs: int
    integer: bool


class SensitivityRecord(TypedDict):
    layer: str
    sqnr_db: float
    harm_share: float
    left_float: bool


class FloatWeights(TypedDict):
    """Weights that a quantized file stores at the source's precision."""

    layer: str
    weights: int
    reason: str


class Histogram(TypedDict):
    edges: list[float]
    counts: list[int]


class EpochRecord(TypedDict):
    epoch: int
    loss: float
    validation_loss: float | None
    validation_accuracy: float | None
    validation_metrics: NotRequired[dict[str, float]]
    """The primary metric of each task, by name. Absent in format version 1."""
    learning_rate: float


class SearchCandidate(TypedDict):
    """A file that the search of `prune: true` measured. Its figures are from the validation split."""

    method: Literal["distillation", "refit"] | None
    """How it was pruned, or None if it was not."""
    kept_fraction: float
    """Of the unpruned model's computation."""
    precision: str
    bytes: int
    latency_ms: float
    drop: float | None
    drop_with_margin: float | None
    """`drop` plus the margin for the split's noise."""
    agreement: float | None
    rejection: str | None
    """Why it could not be selected, whatever its latency."""
    is_pareto_optimal: bool
    """Whether no other candidate has both a lower latency and a lower drop."""
    is_selected: bool


class Artifact(TypedDict):
    """One model file. Paths are relative to the output directory; the manifest is `path` plus `.json`."""

    model: str
    framework: str
    format: str
    precision: str
    """`float32`, `int8`, `dynamic`, `weights`, `float16`, or bit widths such as `w4a4`."""
    path: str
    params: dict[str, Any]
    bytes: int
    compressed_bytes: int
    sparsity: float
    macs: int
    integer_share: float
    layers: list[LayerInfo]
    weight_histogram: Histogram | None
    float_operators: NotRequired[list[str]]
    micro: NotRequired[dict[str, Any]]
    """The manifest's `micro`, for a file that was exported for TFLite Micro."""
    latency_ms: float | None
    metrics: Metrics
    """With several outputs, the worst value of each metric."""
    outputs: NotRequired[dict[str, OutputMetrics]]
    """By output name, in the signature's order. Empty if the file was not scored."""
    primary_metric: NotRequired[str | None]
    """`custom`, or else that of the first output with targets, or else that of the first output."""
    baseline: str | None
    """The model that `drop` is measured against."""
    float_parent: str | None
    """The model that `agreement`, `kl` and `sqnr_db` are measured against: without labels, the baseline."""
    is_pruned: NotRequired[bool]
    require: NotRequired[dict[str, Any]]
    """The requirements of this file's own run and sweep branch."""
    test_digest: str | None
    """Identifies the test samples: files are comparable only where it is equal."""
    scores: str | None
    """An .npz of the test split, with `rows` (indices into the data source) and any sample `weights`.

    Each output has these arrays, named by `get_score_key`. All are channels-last.
    - `outputs`: of every sample, but of a large output only of the first samples. Axis 0 is the sample, also
      for an output with no batch axis. For scored pairs, axis 1 is the member of the pair.
    - `targets` (regression, embedding): the true values or similarity scores, aligned with `outputs`.
    - `probabilities` (classification, multi_label): (rows, classes), absent for an output of class indices.
    - `labels` (classification, multi_label): class indices of shape (rows,), or 0/1 of shape (rows, classes).
    A row is a sample. For a per-position output it is one of a bounded, uniform sample of the labeled
    positions, which is the same for every file but does not support a confidence interval.
    """
    synthetic: str | None
    """An .npz of data-free samples: `images` (channels-last), `labels`, `shallow` and `deep` features."""
    sensitivity: list[SensitivityRecord]
    float_weights: NotRequired[list[FloatWeights]]
    history: list[EpochRecord]
    candidates: NotRequired[list[SearchCandidate]]
    """Of the search that selected this file, from the fastest to the slowest."""
    notes: list[str]
    missed: list[str]
    """The recipe's requirements that this file does not meet, even if they do not apply to it."""


def create_artifact(model_info: Mapping[str, Any], notes: Iterable[str], **fields: Any) -> Artifact:
    """Return the `Artifact` keys of `model_info` and `fields` in stored order, with unique `notes`."""
    defaults: dict[str, Any] = {"params": {}, "latency_ms": None, "missed": [], "primary_metric": None}
    # `outputs` of `model_info` describes the tensors, and belongs to the manifest.
    values = {**defaults, **model_info, "outputs": {}, **fields, "notes": list(dict.fromkeys(notes))}
    values["metrics"] = values.get("metrics") or dict.fromkeys(Metrics.__annotations__)
    artifact = {key: values[key] for key in Artifact.__annotations__ if key in values}
    # JSON has neither NaN nor infinity, and NaN would pass every limit.
    return cast(Artifact, json.loads(json.dumps(artifact), parse_constant=lambda _: None))


class ModelNode(TypedDict):
    name: str
    stage: str
    parent: str | None


class FailureRecord(TypedDict):
    task: str
    message: str


class Results(TypedDict):
    format_version: int
    artifacts: list[Artifact]
    name: str
    classes: list[str] | None
    graph: list[ModelNode]
    require: dict[str, Any]
    cpu: str
    libraries: dict[str, str]
    failures: list[FailureRecord]
    missed: list[str]
    """The missed requirements that made the run exit with status 3."""
    notes: NotRequired[list[str]]
    """The notes of every task, each prefixed with the task's label."""
    compared: NotRequired[list[str]]
    """In the output of `trimkit compare`, the names of the merged runs."""


def migrate_results(content: Any) -> Any:
    """Return the content of a results.json in the current format. Other versions are returned unchanged."""
    if not isinstance(content, dict) or content.get("format_version") != 1:
        return content
    return content | {"format_version": 2, "artifacts": list(map(_migrate_artifact, content["artifacts"]))}


def _migrate_artifact(artifact: dict[str, Any]) -> dict[str, Any]:
    """Version 1 scored one output, as a classifier or else by its SQNR alone."""
    metrics = dict(artifact["metrics"])
    if (centered_sqnr_db := metrics.pop("centered_sqnr_db", None)) is not None:
        metrics["sqnr_db"] = centered_sqnr_db
    primary_metric = next((name for name in ("accuracy", "agreement") if metrics.get(name) is not None), None)
    output = metrics | {
        "task": "classification" if primary_metric else "tensor",
        "primary_metric": primary_metric or "explained_variance",
    }
    is_scored = primary_metric is not None or metrics.get("sqnr_db") is not None
    return artifact | {
        "metrics": dict.fromkeys(Metrics.__annotations__) | metrics,
        "outputs": {"output": output} if is_scored else {},
        "primary_metric": output["primary_metric"] if is_scored else None,
    }


class Run(dict[str, Any]):
    """The content of results.json, and the directory that contains it."""

    def __init__(self, results: Results, directory: Path) -> None:
        super().__init__(results)
        self.folder = directory

    @property
    def artifacts(self) -> list[Artifact]:
        return self["artifacts"]


def has_embedding_task(task: TaskOption) -> bool:
    return "embedding" in (task.values() if isinstance(task, dict) else [task])
