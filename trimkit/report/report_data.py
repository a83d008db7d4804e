"""A run's results together with the files that they reference."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from trimkit.core.errors import InputError, summarize_error
from trimkit.core.manifest import Manifest, ManifestOutput, read_manifest
from trimkit.core.results import Artifact, Metrics, Results, TaskName, get_score_key
from trimkit.report import rows
from trimkit.report.degradation import measure_degradation
from trimkit.report.eligibility import find_rejections
from trimkit.report.intervals import ConfidenceInterval, compute_drop_interval
from trimkit.report.primary_metric import get_primary_metric, get_quality
from trimkit.report.rows import ReportRow, format_branch, get_target, get_variant, group_by

MAX_PLOTTED_ARTIFACTS = 16
MAX_PLOTTED_MODELS = 10


def _get_model_key(artifact: Artifact, model: str | None) -> tuple[str | None, str, str]:
    return model, artifact["framework"], format_branch(artifact, include_seed=True)


def _is_drop_per_sample(artifact: Artifact) -> bool:
    """Return whether `drop` is a mean over independent samples, which the interval assumes."""
    is_accuracy = get_primary_metric(artifact) == "accuracy" and get_quality(artifact) is not None
    return (
        is_accuracy and len(artifact.get("outputs", {})) < 2 and artifact["metrics"].get("mean_iou") is None
    )


class ReportData:
    def __init__(self, results: Results, directory: Path) -> None:
        self.results = results
        self.directory = directory
        self.artifacts = results["artifacts"]
        self.rows = rows.build_rows(self.artifacts)
        self.targets = list(group_by(self.artifacts, get_target))
        self._artifacts_by_model = group_by(self.artifacts, lambda item: _get_model_key(item, item["model"]))
        self._correct_masks: dict[str | None, np.ndarray | None] = {}

    def find_related(self, artifact: Artifact, model: str | None) -> Artifact | None:
        """Return another model's artifact of the same branch and framework, preferring the same format."""
        if model == artifact["model"]:
            return None
        related = self._artifacts_by_model.get(_get_model_key(artifact, model), [])
        return min(related, key=lambda other: other["format"] != artifact["format"], default=None)

    @cached_property
    def manifests(self) -> dict[str, Manifest | None]:
        paths = (artifact["path"] for artifact in self.artifacts)
        return {path: read_manifest(self.directory / path, verify_checksum=False) for path in paths}

    @cached_property
    def outputs(self) -> list[OutputView]:
        """The outputs of the first scored artifact. Results that list none describe one classifier."""
        if not (artifact := next((item for item in self.comparable if item.get("outputs")), None)):
            return [OutputView(self, 0, "output", "classification", None)]
        manifest = self.manifests[artifact["path"]]
        tensors = dict(enumerate(manifest.outputs if manifest else ()))
        return [
            OutputView(self, index, name, metrics["task"], tensors.get(index))
            for index, (name, metrics) in enumerate(artifact["outputs"].items())
        ]

    def get_class_name(self, index: int) -> str:
        return self.outputs[0].get_class_name(index)

    def read_arrays(self, path: str | None, *names: str) -> list[np.ndarray] | None:
        """Read arrays from an .npz, or return None if any is missing. They are too large to cache."""
        if path is None or not (self.directory / path).is_file():
            return None
        try:
            with np.load(self.directory / path) as archive:
                return [archive[name] for name in names] if set(names) <= set(archive.files) else None
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{self.directory / path} is damaged: {summarize_error(error)}") from error

    def _get_correct_mask(self, path: str | None) -> np.ndarray | None:
        """Return whether each test sample is classified correctly, or None if samples are weighted."""
        if path not in self._correct_masks:
            is_weighted = self.read_arrays(path, "weights") is not None
            scores = None if is_weighted else self.read_arrays(path, "probabilities", "labels")
            self._correct_masks[path] = scores[0].argmax(axis=1) == scores[1] if scores else None
        return self._correct_masks[path]

    def _find_baseline_scores(self, artifact: Artifact) -> str | None:
        if baseline := self.find_related(artifact, artifact["baseline"]):
            return baseline["scores"]
        if not (name := artifact["baseline"]) or name == artifact["model"]:
            return None
        return rows.get_baseline_scores_path(artifact["path"], name)

    def measure_degradation(self, artifact: Artifact) -> Metrics:
        """Compute from the stored scores the metrics that version 0.2.0 did not record."""
        names = ("outputs", "probabilities", "labels")
        reference, candidate = (
            {name: arrays[0] for name in names if (arrays := self.read_arrays(path, name))}
            for path in (self._find_baseline_scores(artifact), artifact["scores"])
        )
        if "outputs" not in reference or "outputs" not in candidate:
            return {}
        return measure_degradation(reference, candidate, self.results["classes"])

    @cached_property
    def rejections(self) -> dict[str, str]:
        """By path, why an artifact that meets the requirements is not recommended."""
        test_sets = rows.group_by_test_set(self.artifacts)
        return {path: reason for group in test_sets for path, reason in find_rejections(group).items()}

    def compute_drop_interval(self, artifacts: list[Artifact]) -> ConfidenceInterval | None:
        """Return the interval of the accuracy drop of `artifacts`, which differ only in their seed."""
        if len(rows.group_by_test_set(artifacts)) > 1 or not all(map(_is_drop_per_sample, artifacts)):
            return None
        mask_pairs = []
        for artifact in artifacts:
            baseline_mask = self._get_correct_mask(self._find_baseline_scores(artifact))
            mask = self._get_correct_mask(artifact["scores"])
            if baseline_mask is None or mask is None:
                return None
            mask_pairs.append((baseline_mask, mask))
        return compute_drop_interval(mask_pairs)

    @cached_property
    def comparable(self) -> list[Artifact]:
        """The artifacts of the most common test set."""
        return max(rows.group_by_test_set(self.artifacts), key=len, default=[])

    @cached_property
    def highlighted(self) -> list[Artifact]:
        """The recommended artifacts and their baselines."""
        best = [artifact for _, artifact in rows.select_best_artifacts(self.comparable)]
        baselines = [self.find_related(artifact, artifact["baseline"]) for artifact in best]
        return rows.deduplicate(filter(None, [*baselines[:1], *best, *baselines]), lambda item: item["path"])

    @cached_property
    def plotted(self) -> list[Artifact]:
        """The artifacts that plots overlay: `highlighted`, then each model, then its other formats."""
        others = [row.first for row in self.distinct_rows if not self._is_highlighted(row)]
        groups = group_by(others, lambda artifact: (get_variant(artifact), artifact["framework"])).values()
        candidates = [*self.highlighted, *filter(None, chain.from_iterable(zip_longest(*groups)))]
        variants = list(group_by(candidates, get_variant))[:MAX_PLOTTED_MODELS]
        paths = [item["path"] for item in candidates if get_variant(item) in variants][:MAX_PLOTTED_ARTIFACTS]
        return [artifact for artifact in self.artifacts if artifact["path"] in paths]

    @cached_property
    def plotted_by_priority(self) -> list[Artifact]:
        """`plotted` with `highlighted` first, for figures that have one panel per artifact."""
        return sorted(self.plotted, key=lambda artifact: [*self.highlighted, artifact].index(artifact))

    @cached_property
    def distinct_rows(self) -> list[ReportRow]:
        """The comparable rows, where a model that several branches share counts once."""
        fields = ("model", "framework", "format", "bytes", "metrics")

        def get_content_key(row: ReportRow) -> str:
            return str([[artifact.get(field) for field in fields] for artifact in row.artifacts])

        groups = group_by(rows.build_rows(self.comparable), get_content_key)
        return [max(duplicates, key=self._is_highlighted) for duplicates in groups.values()]

    def _is_highlighted(self, row: ReportRow) -> bool:
        return any(artifact in self.highlighted for artifact in row.artifacts)

    def format_label(self, artifact: Artifact) -> str:
        """Return a plot label with only the fields that distinguish `artifact` from the others."""
        framework_count = len(dict(self.targets))
        framework = artifact["framework"] if framework_count > 1 else ""
        format_name = artifact["format"] if len(self.targets) > framework_count else ""
        return " · ".join(filter(None, [artifact["model"], framework, format_name, format_branch(artifact)]))


@dataclass(frozen=True)
class OutputView:
    """One output across a report's artifacts, whose frameworks may give it different names."""

    report: ReportData
    index: int
    name: str
    task: TaskName
    tensor: ManifestOutput | None

    def _find_index(self, artifact: Artifact) -> int | None:
        """Return the index of this output in `artifact`: by name, or else by position."""
        if not (outputs := artifact.get("outputs")):
            return None if self.index else 0
        names = list(outputs)
        index = names.index(self.name) if self.name in outputs else self.index
        return index if index < len(names) and outputs[names[index]]["task"] == self.task else None

    def get_metrics(self, artifact: Artifact) -> Mapping[str, Any]:
        index, outputs = self._find_index(artifact), list(artifact.get("outputs", {}).values())
        if index is None:
            return {}
        return outputs[index] if outputs else artifact["metrics"]

    def read_arrays(self, artifact: Artifact, *names: str) -> list[np.ndarray] | None:
        if (index := self._find_index(artifact)) is None:
            return None
        return self.report.read_arrays(artifact["scores"], *(get_score_key(name, index) for name in names))

    def read_class_scores(
        self, artifact: Artifact
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None] | None:
        """Return the probabilities, the labels and any weights of the rows that the metrics count."""
        arrays = self.read_arrays(artifact, "probabilities", "labels")
        if not (arrays and arrays[1].size):
            return None
        probabilities, labels = arrays
        is_counted = (labels.reshape(len(labels), -1) >= 0).all(axis=1)
        stored_weights = self.report.read_arrays(artifact["scores"], "weights")
        # The rows of a per-position output are not samples, and have no weights.
        weights = stored_weights[0] if stored_weights and len(stored_weights[0]) == len(labels) else None
        if weights is not None:
            is_counted &= weights > 0
        rows = slice(None) if is_counted.all() else is_counted
        return (
            (probabilities[rows], labels[rows], None if weights is None else weights[rows])
            if is_counted.any()
            else None
        )

    @cached_property
    def label_names(self) -> list[str]:
        """The names of the classes, labels or regression targets, if they are known."""
        named_values = (self.get_metrics(item).get("auc_by_class") for item in self.report.comparable)
        run_classes = self.report.results["classes"] if len(self.report.outputs) == 1 else None
        return list(
            next(filter(None, named_values), None)
            or (self.tensor and self.tensor.label_names)
            or run_classes
            or ()
        )

    def get_class_name(self, index: int) -> str:
        return self.label_names[index] if index < len(self.label_names) else str(index)

    def get_class_metric(self, artifact: Artifact, metric: str, index: int) -> float | None:
        return (self.get_metrics(artifact).get(f"{metric}_by_class") or {}).get(self.get_class_name(index))

    def count_columns(self, outputs: np.ndarray) -> int:
        """Return the size of the channel axis of the channels-last `outputs`, or 1 if it is dynamic."""
        channel_axis = 1 if self.tensor and self.tensor.is_channels_first else outputs.ndim - 1
        return (
            1
            if outputs.ndim < 2 or (self.tensor and channel_axis in self.tensor.dynamic_axes)
            else outputs.shape[-1]
        )
