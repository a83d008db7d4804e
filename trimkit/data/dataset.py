"""Reads the directory that `prepare_dataset` writes."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from trimkit.core.data_index import DataIndex
from trimkit.core.errors import InputError, ShapeError
from trimkit.core.parallel import prefetch_map
from trimkit.core.preprocessing_spec import InputPreprocessing, StepSpec
from trimkit.core.signature import Signature, TargetSpec
from trimkit.data.preprocessing.augmentation import (
    BatchAugmentation,
    find_augmentation_index,
    find_relative_scale,
)
from trimkit.data.preprocessing.steps import (
    Shape,
    cast_to_model_input,
    compile_steps,
    count_sizing_steps,
    infer_output_shape,
)
from trimkit.data.storage import (
    RaggedArray,
    SampleArray,
    get_sample_shapes,
    open_samples,
    split_runs,
    stack_samples,
)
from trimkit.data.targets import IGNORED_INDEX

NamedInputs = dict[str, np.ndarray]
NamedTargets = dict[str, np.ndarray]
"""By the NAME of `y_NAME`, or by "" for the only target."""
SPLIT_NAMES = ("train", "validation", "test")
FILE_LIST_NAME = "files.json"
FILE_SHAPES_NAME = "file_shapes.npy"
_MIN_VALUE_MAP_SIZE = 8
"""A smaller matrix of values at another resolution than its image is not a map: boxes, for example."""
_Indices = Sequence[int] | np.ndarray


def iter_batch_indices(count: int, batch_size: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + batch_size, count)) for start in range(0, count, batch_size))


def iter_group_batches(groups: Sequence[np.ndarray], batch_size: int) -> Iterator[np.ndarray]:
    """Yield the indices in each of `groups`, in batches that never mix two groups."""
    return (group[rows] for group in groups for rows in iter_batch_indices(len(group), batch_size))


def iter_uniform_batch_indices(shapes: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    """Yield the row indices of `shapes` in order, in batches whose rows are equal."""
    return iter_group_batches(split_runs(np.arange(len(shapes)), shapes), batch_size)


@dataclass(eq=False)
class Split:
    """Raw samples on disk, which are preprocessed on load."""

    directory: Path
    sample_count: int
    inputs: dict[str, InputPreprocessing]
    augmentations: Sequence[StepSpec] = ()
    target_specs: dict[str, TargetSpec] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.sample_count

    @cached_property
    def labels(self) -> np.ndarray | None:
        """Indices into the class list, if the only target is one class per sample."""
        if [(spec.kind, spec.shape) for spec in self.target_specs.values()] != [("classes", ())]:
            return None
        return next(iter(self.load_targets(np.arange(len(self))).values()))

    @cached_property
    def weights(self) -> np.ndarray | None:
        """The float32 weight of each sample."""
        path = self.directory / "weights.npy"
        return np.load(path) if path.exists() else None

    @cached_property
    def source_indices(self) -> np.ndarray:
        """The index of each sample in its source partition."""
        return np.load(self.directory / "rows.npy")

    @cached_property
    def nbytes_per_sample(self) -> int:
        """The size of the largest sample's inputs after preprocessing."""
        if not self.sample_count:
            return 0
        sizes = sum(shapes.prod(axis=1) for shapes in self.input_shapes.values())
        return sum(array.nbytes for array in self.load_batch([int(np.argmax(sizes))]).values())

    @cached_property
    def input_shapes(self) -> dict[str, np.ndarray]:
        """Each sample's shape after preprocessing, as the rows of a matrix."""
        return {name: reader.infer_shapes(self.inputs[name].steps) for name, reader in self._readers.items()}

    @property
    def has_uniform_size(self) -> bool:
        return not self._varying_sizes.shape[1]

    def get_raw_shapes(self, input_name: str) -> np.ndarray:
        """Return each sample's shape before preprocessing, as the rows of a matrix."""
        return self._readers[input_name].raw_shapes

    def get_sample_name(self, index: int) -> str:
        if files := next(iter(self._readers.values())).files:
            return str((self.directory.parent / "root").resolve() / files[index])
        return f"sample {self.source_indices[index]}"

    def load_batch(
        self, indices: _Indices, augmentation_rng: np.random.Generator | None = None
    ) -> NamedInputs:
        """Return channels-last model inputs, which are augmented only if `augmentation_rng` is given."""
        rows = np.asarray(indices, np.intp)
        return self._load_inputs(rows, self._draw_augmentation(rows, augmentation_rng))

    def load_input(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Return one input of `load_batch`. Only that input must have equal sizes at `indices`."""
        return self._readers[name].load_batch(indices, None)

    def load_targets(self, indices: _Indices) -> NamedTargets:
        """Return channels-last int64 class indices, with -1 at ignored positions, or float32 values."""
        rows, targets = np.asarray(indices, np.intp), {}
        for key, spec in self.target_specs.items():
            batch = self._target_arrays[key][rows] if len(rows) else np.empty((0, *spec.shape))
            targets[key] = batch.astype(np.int64 if spec.kind == "classes" else np.float32, copy=False)
        return targets

    def load_labeled_batch(
        self, indices: _Indices, augmentation_rng: np.random.Generator | None = None
    ) -> tuple[NamedInputs, NamedTargets]:
        """Return inputs and targets. Augmentation moves each per-pixel target with its image."""
        rows = np.asarray(indices, np.intp)
        augmentation = self._draw_augmentation(rows, augmentation_rng)
        inputs, targets = self._load_inputs(rows, augmentation), self.load_targets(rows)
        if augmentation:
            shapes = (reader.get_image_shape(rows[0]) for reader in self._readers.values())
            image_shape = max(filter(None, shapes), key=math.prod)
            for key, batch in targets.items():
                has_classes = self.target_specs[key].kind == "classes"
                min_size, fill_value = (2, IGNORED_INDEX) if has_classes else (_MIN_VALUE_MAP_SIZE, 0)
                if scale := find_relative_scale(batch.shape[1:], image_shape, min_size):
                    targets[key] = augmentation.transform_batch(batch, scale, fill_value)
        return inputs, targets

    def group_by_size(self, indices: _Indices) -> list[np.ndarray]:
        """Partition `indices` into batches whose samples have equal sizes, in order of first occurrence."""
        rows = np.asarray(indices, np.intp)
        if not len(rows) or self.has_uniform_size:
            return [rows] if len(rows) else []
        groups: dict[bytes, list[int]] = {}
        for row in rows:
            groups.setdefault(self._varying_sizes[row].tobytes(), []).append(row)
        return [np.array(group, np.intp) for group in groups.values()]

    def iter_batch_indices(self, batch_size: int) -> Iterator[np.ndarray]:
        """Yield every index once, in order, in batches whose samples have equal sizes."""
        return iter_uniform_batch_indices(self._varying_sizes, batch_size)

    def iter_batches(self, batch_size: int) -> Iterator[NamedInputs]:
        """Yield the inputs of each batch of `iter_batch_indices`."""
        map_batches = prefetch_map if any(reader.files for reader in self._readers.values()) else map
        return map_batches(self.load_batch, self.iter_batch_indices(batch_size))

    def sample_indices(self, count: int, seed: int) -> np.ndarray:
        """Return the first `count` indices of the permutation for `seed`."""
        return np.random.default_rng(seed).permutation(len(self))[:count]

    def _draw_augmentation(
        self, rows: np.ndarray, rng: np.random.Generator | None
    ) -> BatchAugmentation | None:
        if not (rng and self.augmentations and len(rows)):
            return None
        return BatchAugmentation(self.augmentations, len(rows), rng)

    def _load_inputs(self, rows: np.ndarray, augmentation: BatchAugmentation | None) -> NamedInputs:
        return {name: reader.load_batch(rows, augmentation) for name, reader in self._readers.items()}

    @cached_property
    def _readers(self) -> dict[str, _InputReader]:
        return {name: _InputReader(self, name) for name in self.inputs}

    @cached_property
    def _target_arrays(self) -> dict[str, SampleArray]:
        return {
            key: open_samples(self.directory / f"y{index}") for index, key in enumerate(self.target_specs)
        }

    @cached_property
    def _varying_sizes(self) -> np.ndarray:
        """One row per sample, and one column per input or target axis whose size varies."""
        matrices = (*self.input_shapes.values(), *map(get_sample_shapes, self._target_arrays.values()))
        return np.hstack([shapes[:, (shapes != shapes[:1]).any(axis=0)] for shapes in matrices])


class _InputReader:
    """Loads one input of a split from an array or a list of image files."""

    def __init__(self, split: Split, name: str) -> None:
        self.spec = spec = split.inputs[name]
        self.files: list[str] = []
        self.array: SampleArray | None = None
        if (list_path := split.directory / FILE_LIST_NAME).exists():
            self.root, self.files = split.directory.parent / "root", json.loads(list_path.read_bytes())
            self.raw_shapes = np.load(split.directory / FILE_SHAPES_NAME)
        else:
            self.array = open_samples(split.directory / f"x{list(split.inputs).index(name)}")
            self.raw_shapes = get_sample_shapes(self.array)
        self.augmentation_index = find_augmentation_index(spec.steps, spec.shape)
        self.sizing_count = 0 if isinstance(self.array, np.ndarray) else count_sizing_steps(spec.steps)
        # A bound method would form a reference cycle, which keeps the file mapped.
        self.compile_range = lru_cache(8)(
            lambda start, stop, shape: compile_steps(spec.steps[start:stop], shape)
        )

    def _apply_steps(self, batch: np.ndarray, start: int, stop: int | None) -> np.ndarray:
        return self.compile_range(start, stop, batch.shape[1:])(batch)

    def infer_shapes(self, steps: Sequence[StepSpec]) -> np.ndarray:
        if not len(self.raw_shapes) or isinstance(self.array, np.ndarray):
            raw_shape = tuple(self.raw_shapes[0].tolist()) if len(self.raw_shapes) else self.spec.shape
            shape = np.array(infer_output_shape(steps, raw_shape))
            return np.broadcast_to(shape, (len(self.raw_shapes), len(shape)))
        shapes, shape_indices = np.unique(self.raw_shapes, axis=0, return_inverse=True)
        return np.array([infer_output_shape(steps, tuple(shape)) for shape in shapes.tolist()])[shape_indices]

    def get_image_shape(self, index: int) -> Shape | None:
        """Return the shape of the sample at `index` when it is augmented, or None if it is no image."""
        if self.augmentation_index is None:
            return None
        raw_shape = tuple(self.raw_shapes[index].tolist())
        return infer_output_shape(self.spec.steps[: self.augmentation_index], raw_shape)

    def load_batch(self, indices: np.ndarray, augmentation: BatchAugmentation | None) -> np.ndarray:
        if not len(indices):
            return np.empty((0, *infer_output_shape(self.spec.steps, self.spec.shape)), np.float32)
        batch, step_index = self._read_sized_batch(indices), self.sizing_count
        if augmentation and self.augmentation_index is not None:
            batch = augmentation.transform_batch(
                self._apply_steps(batch, step_index, self.augmentation_index)
            )
            step_index = self.augmentation_index
        return cast_to_model_input(self._apply_steps(batch, step_index, None))

    def _read_sized_batch(self, indices: np.ndarray) -> np.ndarray:
        """Read the samples, and apply the first `sizing_count` steps to each."""
        if self.array is None:
            from trimkit.data.images import decode_images  # Array data does not need Pillow.

            paths = [self.root / self.files[index] for index in indices]
            return stack_samples(
                decode_images(paths, self.spec.shape[-1], self.spec.steps[: self.sizing_count])
            )
        if isinstance(self.array, RaggedArray):
            batches = (self.array.read_sample(index)[np.newaxis] for index in indices)
            return stack_samples([self._apply_steps(batch, 0, self.sizing_count)[0] for batch in batches])
        return self.array.take(indices, axis=0)


class Dataset:
    """Three splits that share target specs and preprocessing. A split opens its files on first use."""

    def __init__(self, directory: Path, index: DataIndex) -> None:
        self.directory, self.classes, self.class_names = directory, index.classes, index.class_names
        self.preprocessing, self.test_digest = index.preprocessing, index.test_digest
        self.target_specs, self.has_augmentation = index.target_specs, bool(index.augment)
        self.train, self.validation, self.test = (
            Split(directory / name, index.sizes[name], self.preprocessing.inputs, steps, self.target_specs)
            for name, steps in zip(SPLIT_NAMES, (index.augment, (), ()), strict=True)
        )

    @classmethod
    def open(cls, directory: Path) -> Self:
        return cls(directory, DataIndex.read(directory))

    def require_sizes(self, signature: Signature) -> None:
        """Raise InputError if the samples differ in size on an axis that `signature` fixes."""
        if message := self.describe_size_mismatch(signature):
            raise InputError(message)

    def describe_size_mismatch(self, signature: Signature | None = None) -> str | None:
        """Name two samples that differ in size, unless `signature` accepts every size."""
        splits = [split for split in (self.train, self.validation, self.test) if len(split)]
        for name in self.preprocessing.inputs:
            # The smallest and the largest size on each axis stand for all others.
            examples = {
                tuple(shapes[index].tolist()): (split, index)
                for split, shapes in ((split, split.input_shapes[name]) for split in splits)
                for index in (*shapes.argmin(axis=0), *shapes.argmax(axis=0))
            }
            if len(examples) == 1 or (
                signature and all(_can_bind(signature, *item) for item in examples.values())
            ):
                continue
            first, second, *_ = (
                f"{split.get_sample_name(index)} ({split.directory.name}) is {list(shape)}"
                for shape, (split, index) in examples.items()
            )
            is_image = len(next(iter(examples))) == 3
            advice = (
                "Add `{resize: N}` and `{center_crop: N}` to `data.preprocess`" if is_image else "Pad them"
            )
            return (
                f"the {'images' if is_image else 'samples'} differ in size: {first}, and {second}. {advice}, "
                "or declare `model.dynamic_axes` if the model takes any size."
            )
        return None


def _can_bind(signature: Signature, split: Split, index: int) -> bool:
    try:
        signature.bind_inputs(split.load_batch([index]))
    except ShapeError:
        return False
    return True
