"""Reads image directories with one subdirectory per class, or with masks. Only the file list is stored."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain
from pathlib import Path

import numpy as np

from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.files import link_directory
from trimkit.core.preprocessing_spec import InputPreprocessing, PreprocessingSpec
from trimkit.data import images
from trimkit.data.dataset import FILE_LIST_NAME, FILE_SHAPES_NAME
from trimkit.data.labels import Labels
from trimkit.data.preprocessing.steps import count_sizing_steps, infer_output_shape
from trimkit.data.samples import DEFAULT_INPUT_NAME, SPLIT_ALIASES, Partition, SourceData
from trimkit.data.sources import SourceRequest
from trimkit.data.storage import RaggedArray
from trimkit.data.targets import TargetArray

_FILES_PER_PROGRESS_UPDATE = 256
_BIT_DEPTH_SAMPLE_COUNT = 64
_MASK_DIRECTORY_NAMES = ("masks", "mask")


def read_source(request: SourceRequest) -> SourceData:
    root = Path(str(request.options.path)).resolve()
    if not root.is_dir():
        raise InputError(f"`source: images` needs a directory, but {root} is a file")
    root, mask_root = (root, Path(masks)) if (masks := request.options.masks) else _find_masks(root)
    directories = _list_subdirectories(root)
    by_split = {split: path for path in directories if (split := SPLIT_ALIASES.get(path.name.lower()))}
    # Among other directories, a single `train` or `test` directory without subdirectories is a class.
    has_class_directories = any(map(_list_subdirectories, by_split.values()))
    if len(by_split) < min(2, len(directories) or 1) and not has_class_directories:
        by_split = {"train": root}
    link_directory(request.scratch_directory.parent / "root", root)
    channel_count = _resolve_channel_count(request)
    partitions = {}
    for split, path in by_split.items():
        path, mask_directory = (path, mask_root / path.relative_to(root)) if mask_root else _find_masks(path)
        if mask_directory:
            samples = _ImageSamples(root, _list_required_images(path), channel_count)
            partitions[split] = Partition(samples, {"": _read_masks(samples, path, mask_directory)})
        else:
            partitions[split] = _build_partition(root, path, channel_count)
    return SourceData(partitions)


def _find_masks(directory: Path) -> tuple[Path, Path | None]:
    """Return the image directory and the mask directory, if `directory` has `images` and `masks`."""
    paths = {path.name.lower(): path for path in _list_subdirectories(directory)}
    if "images" in paths and (name := next((name for name in _MASK_DIRECTORY_NAMES if name in paths), None)):
        return paths["images"], paths[name]
    return directory, None


def _read_masks(samples: _ImageSamples, image_directory: Path, mask_directory: Path) -> TargetArray:
    paths_by_stem = {
        path.relative_to(mask_directory).with_suffix(""): path
        for path in images.list_image_files(mask_directory)
    }
    paths = []
    for file in samples.files:
        stem = file.relative_to(image_directory).with_suffix("")
        if not (path := paths_by_stem.get(stem) or paths_by_stem.get(Path(f"{stem}_mask"))):
            raise InputError(f"{file} has no mask: expected an image such as {mask_directory / stem}.png")
        paths.append(path)
    shapes = np.array([info[:2] for info in samples.image_infos])

    def read_mask(row: int) -> np.ndarray:
        if (mask := images.decode_mask(paths[row])).shape != tuple(shapes[row]):
            raise InputError(
                f"the mask {paths[row]} is {list(mask.shape)}, but its image is {shapes[row].tolist()}"
            )
        return mask

    return TargetArray(RaggedArray(read_mask, shapes, np.dtype(np.int32)), str(mask_directory))


def _list_required_images(directory: Path) -> list[Path]:
    if not (files := images.list_image_files(directory)):
        raise InputError(f"{directory} contains no images")
    return files


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if images.is_visible(path.name) and path.is_dir())


def _build_partition(root: Path, directory: Path, channel_count: int | None) -> Partition:
    files_by_class = {path.name: images.list_image_files(path) for path in _list_subdirectories(directory)}
    files = list(chain(*files_by_class.values()))
    if not files:
        return Partition(_ImageSamples(root, _list_required_images(directory), channel_count))
    for name, class_files in files_by_class.items():
        if (escaped_name := images.escape_file_name(name)) != name:
            raise InputError(
                f"the name of the class directory '{escaped_name}' in {directory} is not valid UTF-8. "
                "Rename the directory in that encoding."
            )
        if not class_files:
            raise InputError(f"the class '{name}' is empty: {directory / name} contains no images")
    codes = np.repeat(np.arange(len(files_by_class)), list(map(len, files_by_class.values())))
    return Partition(_ImageSamples(root, files, channel_count), {"": Labels(list(files_by_class), codes)})


def _resolve_channel_count(request: SourceRequest) -> int | None:
    """Return the channel count that the recipe or the model implies, if any."""
    options = request.options
    if options.color:
        return 1 if options.color == "grey" else 3
    for spec in request.stored_preprocessing.inputs.values():
        return images.get_channel_count(spec.shape)
    if options.preprocess is None:  # Only pretrained models have default sizing steps, and they all take RGB.
        return 3 if count_sizing_steps(request.default_steps) else None
    return 3 if any(step.normalize and len(step.normalize.mean) == 3 for step in options.preprocess) else None


@dataclass
class _ImageSamples:
    root: Path
    files: Sequence[Path]
    channel_count: int | None

    def __len__(self) -> int:
        return len(self.files)

    @cached_property
    def image_infos(self) -> list[images.ImageInfo]:
        infos: list[images.ImageInfo] = []
        for files in batched(self.files, _FILES_PER_PROGRESS_UPDATE, strict=False):
            infos += images.map_in_threads(images.inspect_image, files)
            progress.report_progress(len(infos), len(self), "checking images")
        return infos

    def describe_inputs(self, rows: np.ndarray, stored: PreprocessingSpec) -> PreprocessingSpec:
        channel_count = self.channel_count or (1 if all(info.is_gray for info in self.image_infos) else 3)
        files = [self.files[row] for row in rows[:_BIT_DEPTH_SAMPLE_COUNT]]
        infos = images.map_in_threads(images.inspect_image, files)
        # The first file defines the shape. With sizing steps or dynamic axes, other files may differ.
        spec = InputPreprocessing(shape=(*infos[0][:2], channel_count), dtype="uint8", takes_image_files=True)
        is_full_range = any((info.maximum_16_bit or 0) >= images.MIN_FULL_RANGE_MAXIMUM for info in infos)
        if is_full_range or any(stored_spec.bit_depth == 16 for stored_spec in stored.inputs.values()):
            spec.bit_depth = 16  # Dark 16-bit images are then accepted as full-range too.
        return PreprocessingSpec(inputs={DEFAULT_INPUT_NAME: spec})

    def write_split(self, rows: np.ndarray, directory: Path, preprocessing: PreprocessingSpec) -> None:
        spec = preprocessing.inputs[DEFAULT_INPUT_NAME]
        if spec.bit_depth != 16:
            maxima = (info.maximum_16_bit for info in self.image_infos)
            images.require_full_range(zip(self.files, maxima, strict=True))
        shapes = [(*self.image_infos[row][:2], spec.shape[-1]) for row in rows]
        for shape, row in dict(zip(shapes, rows, strict=True)).items():
            try:
                infer_output_shape(spec.steps, shape)
            except InputError as error:
                raise InputError(f"{self.files[row]}: {error}") from error
        np.save(directory / FILE_SHAPES_NAME, np.array(shapes, np.int64).reshape(-1, 3))
        names = [self.files[row].relative_to(self.root).as_posix() for row in rows]
        (directory / FILE_LIST_NAME).write_text(json.dumps(names))

    def compute_digest(self, rows: np.ndarray) -> bytes:
        digest = hashlib.sha256()
        for row in rows:
            digest.update(self.files[row].read_bytes())
        return digest.digest()
