"""Converts a recipe's `data` section into a directory that `Dataset` opens."""

import hashlib
import importlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from trimkit.core import progress
from trimkit.core.data_index import DataIndex
from trimkit.core.errors import InputError
from trimkit.core.manifest import Manifest
from trimkit.core.preprocessing_spec import InputPreprocessing, PreprocessingSpec, StepSpec
from trimkit.core.results import TaskOption
from trimkit.core.signature import TargetSpec
from trimkit.data.dataset import FILE_LIST_NAME, SPLIT_NAMES, NamedInputs, Split
from trimkit.data.labels import read_class_names
from trimkit.data.preprocessing.augmentation import find_augmentation_index
from trimkit.data.preprocessing.fitting import assign_steps, fit_steps
from trimkit.data.preprocessing.steps import count_sizing_steps, resize_target
from trimkit.data.samples import Partition, SourceData
from trimkit.data.sources import SourceRequest
from trimkit.data.splits import split_indices
from trimkit.data.storage import get_sample_shapes, iter_array_chunks, iter_chunks, split_runs, write_samples
from trimkit.data.targets import EncodedTarget, encode_target, get_target_task
from trimkit.data.text.tokenizer import TextTokenizer
from trimkit.options.data import DataOptions, SplitOptions

_MAX_FITTING_IMAGE_COUNT = 2000
_RowSelection = tuple[str, np.ndarray]
"""A partition name, and row indices into that partition."""


def prepare_dataset(
    options: DataOptions,
    directory: Path,
    default_steps: Sequence[StepSpec] = (),
    *,
    task: TaskOption = None,
    is_evaluation_only: bool = False,
    manifest: Manifest | None = None,
    is_externally_trained: bool = False,
    tokenizer: TextTokenizer | None = None,
    output_names: Sequence[str] = (),
) -> None:
    """Read, validate, split and store the data, and fit its preprocessing on the training split.

    `default_steps` apply when the recipe has no `preprocess`. With `is_evaluation_only` there is only a test
    split: the source's test partition, or else all samples. The preprocessing, classes and task of `manifest`
    apply where the recipe gives none. `is_externally_trained` means that the model's weights were not fitted
    to this encoding of the data, so the encoding must not be inferred. With a `tokenizer`, or that of
    `manifest`, a table holds text. A label column that is in `output_names` is that output's target.
    """
    stored = (manifest and manifest.preprocessing) or PreprocessingSpec()
    tokenizer = TextTokenizer.from_manifest(manifest) or tokenizer
    task = task or (manifest.task if manifest else tokenizer.spec.task if tokenizer else None)
    declared_classes = _read_declared_classes(options, manifest, tokenizer)
    module_name = "text" if options.source == "table" and (tokenizer or options.text) else options.source
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory, ignore_cleanup_errors=True) as scratch:
        source: SourceData = importlib.import_module(f"trimkit.data.sources.{module_name}").read_source(
            SourceRequest(
                options,
                Path(scratch),
                stored,
                default_steps,
                declared_classes,
                task,
                is_externally_trained,
                tokenizer,
                output_names or [output.name for output in (manifest.outputs if manifest else ())],
            )
        )
        partitions = _assign_split_names(source.partitions)
        declared_classes = {"": source.classes} | declared_classes if source.classes else declared_classes
        targets, inferred_class_keys = _encode_targets(
            partitions, source.target_task or task, declared_classes, options
        )
        if is_evaluation_only:
            splits, fitting_rows = _select_evaluation_rows(partitions), _get_all_indices(partitions["train"])
        else:
            splits = _split_rows(partitions, _compute_strata(targets), options.split)
            fitting_rows = splits["train"][1]
        preprocessing = partitions["train"].samples.describe_inputs(fitting_rows, stored)
        assign_steps(
            options,
            preprocessing.inputs,
            default_steps,
            {} if stored.text or preprocessing.text else stored.inputs,
        )
        specs = preprocessing.inputs.values()
        if options.augment and all(find_augmentation_index(spec.steps, spec.shape) is None for spec in specs):
            raise InputError("`data.augment` needs images, with 2 or 3 axes per sample; add a `reshape` step")

        target_specs: dict[str, TargetSpec] = {}
        for split_name, selection in splits.items():
            split = Split(directory / split_name, len(selection[1]), preprocessing.inputs)
            _write_inputs(split, partitions[selection[0]], selection[1], preprocessing)
            target_specs = _write_targets(split, targets, selection, target_specs)
        if "" in target_specs and not manifest and (schema := preprocessing.table or preprocessing.text):
            columns = tuple(name for name in schema.label_names if name not in target_specs)
            target_specs[""] = target_specs[""].model_copy(update={"column_names": columns})
        if any("standardize" in spec.steps for spec in specs):
            if is_externally_trained:
                progress.add_note(
                    "`standardize` is fitted on this data, not on the model's training data. "
                    "Use `normalize` with the mean and std that the model was trained with."
                )
            fitting_directory = Path(scratch) if is_evaluation_only else directory / "train"
            if is_evaluation_only:
                partitions["train"].samples.write_split(fitting_rows, fitting_directory, preprocessing)
            _fit_preprocessing(preprocessing, fitting_directory, len(fitting_rows))

        test_partition_name = splits["test"][0]
        classes = next((list(target.names or ()) for target in targets.values() if target.labels), None)
        classes = classes if len(targets) == 1 else None
        index = DataIndex(
            classes=classes,
            class_names=classes or (declared_classes.get("") if options.classes else None),
            target_specs=target_specs,
            inferred_class_keys=inferred_class_keys,
            declared_layout=options.layout,
            preprocessing=preprocessing,
            augment=[augmentation.model_dump(mode="json") for augmentation in options.augment],
            split=options.split.model_dump(mode="json"),
            sizes={split: len(rows) for split, (_, rows) in splits.items()},
            test_digest=_compute_digest(partitions[test_partition_name], targets, splits["test"]),
        )
        del source, partitions  # They may map files in `scratch`, which Windows could then not delete.
    index.write(directory)


def _fit_preprocessing(preprocessing: PreprocessingSpec, split_directory: Path, sample_count: int) -> None:
    has_files = (split_directory / FILE_LIST_NAME).exists()

    def iter_batches(inputs: dict[str, InputPreprocessing]) -> Iterator[NamedInputs]:
        split = Split(split_directory, sample_count, inputs)
        rows = split.sample_indices(_MAX_FITTING_IMAGE_COUNT, 0) if has_files else np.arange(sample_count)
        chunks = (
            chunk
            for group in split.group_by_size(rows)
            for chunk in iter_chunks(group, split.nbytes_per_sample)
        )
        return map(split.load_batch, chunks)

    fit_steps(preprocessing, iter_batches, has_files)


def _assign_split_names(partitions: dict[str, Partition]) -> dict[str, Partition]:
    """Rename a single partition to `train`, and two partitions to `train` and `test`."""
    if len(partitions) > 2:
        return partitions
    ordered = (partitions[name] for name in SPLIT_NAMES if name in partitions)
    return dict(zip(("train", "test"), ordered, strict=False))


def _read_declared_classes(
    options: DataOptions, manifest: Manifest | None, tokenizer: TextTokenizer | None
) -> dict[str, list[str]]:
    """Return class lists by target. The key "" is for the only target that has classes."""
    if isinstance(options.classes, dict):
        return {key: read_class_names(names) for key, names in options.classes.items()}
    if options.classes is not None:
        return {"": read_class_names(options.classes)}
    if not manifest:
        return {"": tokenizer.spec.label_names} if tokenizer and tokenizer.spec.label_names else {}
    stored_names = {output.name: output.label_names for output in manifest.outputs}
    stored_names[""] = manifest.classes or (manifest.output.label_names if len(stored_names) == 1 else None)
    return {key: names for key, names in stored_names.items() if names}


def _encode_targets(
    partitions: dict[str, Partition], task: TaskOption, classes: dict[str, list[str]], options: DataOptions
) -> tuple[dict[str, EncodedTarget], list[str]]:
    """Return the targets by key, and the keys of those whose classes were inferred."""
    keys = list(dict.fromkeys(key for partition in partitions.values() for key in partition.targets))
    for name, partition in partitions.items():
        for key in (key for key in keys if key not in partition.targets):
            labels = f"labels '{key}'" if key else "labels"
            raise InputError(f"the data's {name} partition has no {labels}, but another partition has")
    if isinstance(options.classes, dict) and (unknown_keys := classes.keys() - {"", *keys}):
        raise InputError(f"`data.classes` names {sorted(unknown_keys)}, but the data's targets are {keys}")

    def encode(key: str) -> EncodedTarget:
        raw_targets = {name: partition.targets[key] for name, partition in partitions.items()}
        return encode_target(raw_targets, get_target_task(task, key), classes.get(key))

    if len(keys) == 1 and "" in classes:
        classes = {keys[0]: classes[""]}
    targets = {key: encode(key) for key in keys}
    class_keys = [key for key, target in targets.items() if target.kind == "classes"]
    if len(keys) > 1 and "" in classes and options.classes:
        if len(class_keys) != 1:
            raise InputError(f"the data has the targets {keys}, so give `data.classes` as {{TARGET: [...]}}")
        classes = {class_keys[0]: classes[""]}
        targets[class_keys[0]] = encode(class_keys[0])
    return targets, [key for key in class_keys if key not in classes]


def _compute_strata(targets: dict[str, EncodedTarget]) -> np.ndarray | None:
    """Stratify by the first target that allows it. Classes take precedence."""
    ordered = sorted(targets.values(), key=lambda target: not target.labels)
    return next(
        (strata for target in ordered if (strata := target.compute_strata("train")) is not None), None
    )


def _write_inputs(
    split: Split, partition: Partition, rows: np.ndarray, preprocessing: PreprocessingSpec
) -> None:
    split.directory.mkdir()
    partition.samples.write_split(rows, split.directory, preprocessing)
    np.save(split.directory / "rows.npy", rows)
    if partition.weights is not None:
        if len(rows) and not partition.weights[rows].any():
            raise InputError(
                f"`data.weight`: every sample of the {split.directory.name} split has the weight 0"
            )
        np.save(split.directory / "weights.npy", partition.weights[rows])


def _write_targets(
    split: Split, targets: dict[str, EncodedTarget], selection: _RowSelection, specs: dict[str, TargetSpec]
) -> dict[str, TargetSpec]:
    """Store the targets at their images' final size, and return `specs`, completed from this split."""
    partition_name, rows = selection
    image_name = next((name for name, spec in split.inputs.items() if count_sizing_steps(spec.steps)), None)

    def iter_batches(target: EncodedTarget) -> Iterator[np.ndarray]:
        if not (image_name and len(rows)):
            yield from target.iter_batches(partition_name, rows)
            return
        steps, shapes = split.inputs[image_name].steps, split.get_raw_shapes(image_name)
        for run in split_runs(np.arange(len(rows)), shapes):
            for batch in target.iter_batches(partition_name, rows[run]):
                yield resize_target(batch, steps, tuple(shapes[run[0]].tolist()))

    specs = dict(specs)
    for index, (key, target) in enumerate(targets.items()):
        shapes = get_sample_shapes(write_samples(split.directory / f"y{index}", iter_batches(target)))
        if len(rows):
            # This sample also gives the model its example sizes.
            shape = tuple(shapes[split.sample_indices(1, seed=0)[0]].tolist())
            expected = specs.setdefault(key, target.get_spec(shape)).shape
            if len(shape) != len(expected):
                raise InputError(
                    f"the targets of the {split.directory.name} split have shape {list(shape)}, "
                    f"but those of another split have {list(expected)}"
                )
    return specs


def _get_all_indices(partition: Partition) -> np.ndarray:
    return np.arange(len(partition.samples))


def _select_evaluation_rows(partitions: dict[str, Partition]) -> dict[str, _RowSelection]:
    name = "test" if "test" in partitions else "train"
    rows = _get_all_indices(partitions[name])
    return {"train": (name, rows[:0]), "validation": (name, rows[:0]), "test": (name, rows)}


def _split_rows(
    partitions: dict[str, Partition], strata: np.ndarray | None, options: SplitOptions
) -> dict[str, _RowSelection]:
    rng = np.random.default_rng(options.seed)
    train_rows, groups = _get_all_indices(partitions["train"]), partitions["train"].groups
    splits = {}
    for name, fraction in (("test", options.test), ("validation", options.validation)):
        if name in partitions:
            splits[name] = (name, _get_all_indices(partitions[name]))
            continue
        train_rows, held_out_rows = split_indices(train_rows, fraction, strata, groups, rng)
        if fraction and not len(held_out_rows):
            unit = "samples" if groups is None else "groups"
            if name == "test":
                raise InputError(f"the data has too few {unit} for a test split")
            progress.add_note(f"The data has too few {unit} for a validation split.")
        splits[name] = ("train", held_out_rows)
    return {"train": ("train", train_rows), **splits}


def _compute_digest(partition: Partition, targets: dict[str, EncodedTarget], selection: _RowSelection) -> str:
    partition_name, rows = selection
    digest = hashlib.sha256(partition.samples.compute_digest(rows))
    for target in (targets[key] for key in sorted(targets)):
        if target.labels:  # Class indices would depend on the order of the class list.
            labels = target.labels[partition_name]
            digest.update(json.dumps(labels.names).encode() + labels.codes[rows].astype(np.int64).tobytes())
        else:
            for _, batch in iter_array_chunks(target.arrays[partition_name], rows):
                digest.update(batch.tobytes())
    return digest.hexdigest()
