"""`trimkit evaluate`: scores and times any ONNX or TFLite files."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np

from trimkit.api.data_argument import apply_task_arguments, build_data_document
from trimkit.api.notes import capture_notes
from trimkit.api.run import PathArgument, RecipeOverrides
from trimkit.core import user_code
from trimkit.core.errors import InputError
from trimkit.core.manifest import Manifest, read_manifest
from trimkit.core.results import FORMAT_VERSION, Results, TaskOption, create_artifact
from trimkit.core.signature import split_pairs
from trimkit.data.dataset import Dataset
from trimkit.data.output_indices import align_labels
from trimkit.data.prepare import prepare_dataset
from trimkit.formats.model_file import ModelFile, describe_file, open_model_file, read_output_names
from trimkit.formats.registry import detect_format
from trimkit.options.base import ColumnArgument
from trimkit.options.data import DataOptions, SplitOptions
from trimkit.options.stages import FileEvaluationOptions
from trimkit.pipeline.cache.store import hash_json
from trimkit.pipeline.environment import get_cpu_name, get_library_versions
from trimkit.pipeline.recipe.document import RecipeDocument
from trimkit.pipeline.recipe.schema import validate_section
from trimkit.stages.evaluate import measure_latencies
from trimkit.stages.scoring import evaluation as scoring
from trimkit.stages.scoring.custom_metric import CustomMetric, compute_custom_metric
from trimkit.stages.scoring.inference import SplitScorer
from trimkit.tasks import TaskEvidence, require_all_classes, resolve_tasks
from trimkit.tasks.statistics import matches_shape


def evaluate(
    files: PathArgument | Sequence[PathArgument],
    data: Any = None,
    *,
    label: ColumnArgument = None,
    text: ColumnArgument = None,
    task: TaskOption = None,
    metric: CustomMetric | None = None,
    settings: RecipeOverrides = (),
) -> Results:
    """Return results in the schema of results.json. Each later file is also compared with the first.

    `metric` is a function or `file.py:function`. With it, `data` is optional.
    """
    paths = [Path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    formats = [detect_format(path) for path in paths]
    # After an exception the files are still mapped, and a failed deletion must not hide that exception.
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch, user_code.prefer_original_source(None):
        document = (
            RecipeDocument.from_values({})
            if data is None
            else build_data_document(data, label, text, Path(scratch))
        )
        document = apply_task_arguments(document, task, None if callable(metric) else metric)
        document = document.with_settings(settings)
        options = validate_section(FileEvaluationOptions, document.values, document)
        metric = metric if callable(metric) else options.metric
        if not (options.data or metric):
            raise InputError("`evaluate` needs `--data` or `--metric`")
        subjects = _load_subjects(paths, options, Path(scratch))
        for subject in subjects:
            subject.run(metric)
        artifacts = [
            _build_artifact(subject, subjects[0], format_name)
            for subject, format_name in zip(subjects, formats, strict=True)
        ]
        timed_files = [ModelFile(item.file.path, item.file.signature, threads=1) for item in subjects]
        classes = next((subject.dataset.classes for subject in subjects if subject.dataset), None)
        del subjects, subject  # They map files in `scratch`, which Windows could then not delete.
    for artifact, latency in zip(artifacts, measure_latencies(timed_files), strict=True):
        artifact["latency_ms"] = latency
    results: Any = {"format_version": FORMAT_VERSION, "artifacts": artifacts, "cpu": get_cpu_name()}
    return results | {"classes": classes, "libraries": get_library_versions()}


@dataclass
class _Subject:
    """A file under evaluation, with the data as that file's manifest prepares it."""

    file: ModelFile
    manifest: Manifest | None
    notes: list[str]
    dataset: Dataset | None = None
    indices: np.ndarray | None = None
    """The scored samples of the test split, or None for all."""
    test_digest: str | None = None
    evaluation: scoring.Evaluation = field(default_factory=scoring.Evaluation)

    def run(self, metric: CustomMetric | None) -> None:
        signature, predict_outputs = self.file.signature, self.file.predict_outputs
        if self.dataset:
            scorer = SplitScorer(signature, self.dataset, self.dataset.test, self.indices)
            self.evaluation = scoring.evaluate_outputs(scorer, predict_outputs)
        if metric:
            self.evaluation.custom = compute_custom_metric(metric, signature, predict_outputs, "test")

    def find_difference(self, first: _Subject) -> str | None:
        """Return what prevents a comparison with `first`."""
        if not (self.dataset and first.dataset):
            return None
        outputs, first_outputs = self.file.signature.outputs, first.file.signature.outputs
        if self.test_digest != first.test_digest:
            return "test samples or targets"
        if len(outputs) != len(first_outputs):
            return "outputs"
        for spec, index in zip(
            outputs, scoring.find_output_order(first.evaluation, self.evaluation), strict=True
        ):
            other = first_outputs[index]
            if not matches_shape(
                spec if spec.dynamic_axes else other, spec.channels_last_shape, other.channels_last_shape
            ):
                return "output shapes"
            has_other_kind = (spec.kind == "logits") != (other.kind == "logits")
            if has_other_kind or (spec.task, spec.is_discrete) != (other.task, other.is_discrete):
                return "tasks or output kinds"
        class_lists = [self.dataset.classes or [], first.dataset.classes or []]
        has_index_labels = any(names == list(map(str, range(len(names)))) for names in class_lists)
        return None if has_index_labels or class_lists[0] == class_lists[1] else "classes"


def _build_artifact(subject: _Subject, first: _Subject, format_name: str) -> Any:
    path, notes, reference = subject.file.path, list(subject.notes), None
    if subject is not first and (difference := subject.find_difference(first)):
        notes.append(f"It is not compared with {first.file.path.name}, because their {difference} differ.")
    elif subject is not first:
        reference = first.evaluation
    model_info = describe_file(subject.file, path.read_bytes())
    artifact = create_artifact(
        model_info,
        notes=[*notes, *scoring.list_warnings(subject.evaluation)],
        model=path.stem,
        framework=(subject.manifest and subject.manifest.framework) or format_name,
        format=format_name,
        path=str(path),
        **scoring.summarize_evaluation(subject.evaluation, reference, reference),
        baseline=first.file.path.stem if reference else None,
        float_parent=first.file.path.stem if reference else None,
        test_digest=subject.test_digest,
    )
    scorer = subject.evaluation.scorer
    return {**artifact, **model_info, **artifact, "test_samples": scorer.sample_count if scorer else 0}


def _load_subjects(paths: list[Path], options: FileEvaluationOptions, scratch: Path) -> list[_Subject]:
    manifests = [read_manifest(path) for path in paths]
    if options.data is None:
        return [
            _Subject(open_model_file(path, manifest), manifest, [])
            for path, manifest in zip(paths, manifests, strict=True)
        ]
    loader = _TestDataLoader(options.data, scratch)
    # A file without a manifest is usually the source of those that have one.
    stored_task = next(
        (manifest.task for manifest in manifests if manifest and manifest.task != "tensor"), None
    )
    loader.default_manifest = next(
        (manifest for manifest in manifests if manifest and manifest.tokenizer), None
    )
    subjects = [
        _load_subject(path, manifest, loader, options.task, None if manifest else stored_task)
        for path, manifest in zip(paths, manifests, strict=True)
    ]
    test_splits = [
        split for manifest in manifests if (split := loader.find_original_split(manifest, options.task))
    ]
    if not test_splits:
        return subjects
    indices = reduce(np.intersect1d, (np.sort(split.test.source_indices) for split in test_splits))
    if not len(indices):
        raise InputError(
            "every sample was used to make one of the files; give other data, or set `data.split`"
        )
    digests = sorted({split.test_digest for split in test_splits})
    for subject in subjects:
        subject.indices, subject.test_digest = (
            indices,
            digests[0] if len(digests) == 1 else hash_json(digests),
        )
    return subjects


def _load_subject(
    path: Path, manifest: Manifest | None, loader: _TestDataLoader, task: TaskOption, stored_task: TaskOption
) -> _Subject:
    output_names = read_output_names(path) if not manifest and loader.options.label is not None else []
    dataset, data_notes = loader.load_dataset(manifest, task or stored_task, output_names)
    notes, batch = list(data_notes), dataset.test.load_batch([0])
    batch |= (split_pairs(batch) or [{}])[0] if len(batch) > 1 else {}
    shapes = {name: array.shape[1:] for name, array in batch.items()}
    file = open_model_file(path, manifest, shapes)
    file.match_input_layouts(shapes, loader.options.layout, manifest)
    if isinstance(stored_task, Mapping):
        stored_task = {
            spec.name: stored_task[spec.name] for spec in file.signature.outputs if spec.name in stored_task
        }
    file.restore_output_kinds()
    evidence = TaskEvidence(dataset.target_specs, dataset.class_names)
    with capture_notes(notes.append):
        file.signature = resolve_tasks(file.signature, file.predict_outputs, task or stored_task, evidence)
    dataset.require_sizes(file.signature)
    dataset = align_labels(dataset.directory, Path(mkdtemp(dir=loader.scratch)), file.signature)
    require_all_classes(file.signature, dataset.target_specs)
    return _Subject(file, manifest, notes, dataset, test_digest=dataset.test_digest)


@dataclass
class _TestDataLoader:
    """Prepares the test data once for each distinct preprocessing, class list, task and split."""

    options: DataOptions
    scratch: Path
    default_manifest: Manifest | None = None
    """Provides the tokenizer and the label names for files without a manifest."""
    _cache: dict[str, tuple[Dataset, list[str]]] = field(default_factory=dict)

    def load_dataset(
        self, manifest: Manifest | None, task: TaskOption, output_names: Sequence[str] = ()
    ) -> tuple[Dataset, list[str]]:
        """Return the data with the split in `options`, or else with its test partition or all its samples."""
        dataset, notes = self._prepare_dataset(
            self.options, manifest or self.default_manifest, task, output_names
        )
        if not len(dataset.test):
            raise InputError("the data has no samples to score")
        return dataset, notes

    def find_original_split(self, manifest: Manifest | None, task: TaskOption) -> Dataset | None:
        """Return the data as it was split for the file with `manifest`, if the file was made from it."""
        if "split" in self.options.model_fields_set or not (manifest and manifest.data):
            return None
        if len(self.load_dataset(manifest, task)[0].test) != manifest.data.samples:
            return None
        options = self.options.model_copy(update={"split": SplitOptions.model_validate(manifest.data.split)})
        dataset, _ = self._prepare_dataset(options, manifest, None)
        return dataset if dataset.test_digest == manifest.data.test_digest else None

    def _prepare_dataset(
        self,
        options: DataOptions,
        manifest: Manifest | None,
        task: TaskOption,
        output_names: Sequence[str] = (),
    ) -> tuple[Dataset, list[str]]:
        is_unsplit = "split" not in options.model_fields_set
        stored_preprocessing = manifest and (
            manifest.preprocessing,
            manifest.tokenizer and (manifest.tokenizer.sha256, manifest.tokenizer.prompt, manifest.inputs),
            manifest.classes,
            manifest.task,
            [output.label_names for output in manifest.outputs],
        )
        if (
            key := repr([stored_preprocessing, task, is_unsplit, options.split, output_names])
        ) not in self._cache:
            directory, notes = Path(mkdtemp(dir=self.scratch)), list[str]()
            with capture_notes(notes.append):
                prepare_dataset(
                    options,
                    directory,
                    task=task,
                    is_evaluation_only=is_unsplit,
                    manifest=manifest,
                    output_names=output_names,
                    is_externally_trained=True,
                )
            self._cache[key] = Dataset.open(directory), notes
        return self._cache[key]
