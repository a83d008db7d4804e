"""Shape inference and execution of preprocessing steps, which are in recipe notation with fitted values."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import StepSpec, parse_step

MAX_PIXELS = 80_000_000
Shape = tuple[int, ...]
BatchTransform = Callable[[np.ndarray], np.ndarray]
SIZING_STEPS = ("resize", "center_crop", "pad_to_multiple")


def count_sizing_steps(steps: Sequence[StepSpec]) -> int:
    """Return the number of leading steps that must run before images of different sizes can be batched."""
    names = [parse_step(step)[0] for step in steps]
    return max((index + 1 for index, name in enumerate(names) if name in SIZING_STEPS), default=0)


def fix_image_size(steps: Sequence[StepSpec]) -> list[StepSpec]:
    """Return `steps`, with a square in place of a last sizing step that resizes only the short side."""
    fixed_steps = list(steps)
    if count := count_sizing_steps(steps):
        name, settings = parse_step(steps[count - 1])
        if name == "resize" and isinstance(settings, dict) and not settings.get("fit"):
            fixed_steps[count - 1] = {name: settings | {"size": list(_get_size_pair(settings))}}
    return fixed_steps


def is_token_dtype(dtype: np.dtype) -> bool:
    """Return whether `dtype` may hold token IDs, which stay integers. uint8 pixels are cast to float."""
    return dtype.kind in "iu" and dtype != np.uint8


def cast_to_model_input(batch: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(batch, None if is_token_dtype(batch.dtype) else np.float32)


def infer_output_shape(steps: Sequence[StepSpec], shape: Shape) -> Shape:
    """Return the sample shape after `steps`. Raise `InputError` for a step that does not fit its input."""
    for name, settings in map(parse_step, steps):
        prefix = f"`{name}` does not fit samples of shape {list(shape)} (channels last)"
        if name in SIZING_STEPS:
            shape = (*_infer_image_size(name, settings, shape, prefix), *shape[2:])
        elif name == "reshape":
            if math.prod(settings) != math.prod(shape):
                raise InputError(f"{prefix}: {settings} has a different number of elements")
            shape = tuple(settings)
        elif name in ("normalize", "standardize") and settings:
            for count in {len(settings["mean"]), len(settings["std"])} - {1, *shape[-1:]}:
                raise InputError(f"{prefix}: it has values for {count} channels or features")
    return shape


def _infer_image_size(name: str, settings: Any, shape: Shape, error_prefix: str) -> tuple[int, int]:
    if len(shape) not in (2, 3):
        raise InputError(f"{error_prefix}: it needs images")
    if name == "pad_to_multiple":
        name, settings = "resize", [size + -size % settings for size in shape[:2]]
    size = _compute_resized_size(shape, settings) if name == "resize" else _get_size_pair(settings)
    if name == "center_crop" and isinstance(settings, dict) and "fill" in settings:
        if len(settings["fill"]) not in (1, *shape[2:]):
            raise InputError(f"{error_prefix}: `fill` has {len(settings['fill'])} values")
    elif name == "center_crop" and (size[0] > shape[0] or size[1] > shape[1]):
        raise InputError(f"{error_prefix}: they are smaller than {list(size)}; `resize` them first")
    if math.prod(size) > MAX_PIXELS:
        raise InputError(f"{error_prefix}: {list(size)} exceeds the limit of {MAX_PIXELS:,} pixels")
    return size


def compile_steps(steps: Sequence[StepSpec], shape: Shape) -> BatchTransform:
    """Return a function that applies `steps` to a batch of samples of `shape`."""
    transforms = []
    for step in steps:
        output_shape = infer_output_shape([step], shape)
        transforms.append(_create_transform(*parse_step(step), shape, output_shape))
        shape = output_shape

    def apply_steps(batch: np.ndarray) -> np.ndarray:
        for transform in transforms:
            batch = transform(batch)
        return batch

    return apply_steps


def resize_target(batch: np.ndarray, steps: Sequence[StepSpec], input_shape: Shape) -> np.ndarray:
    """Apply the sizing steps among an input's `steps` to a target that has that input's height and width.

    Integers are class indices: they are never interpolated, and are padded with -1.
    """
    indices = [index for index, step in enumerate(steps) if parse_step(step)[0] in SIZING_STEPS]
    if not indices or batch.ndim not in (3, 4):
        return batch
    if batch.shape[1:3] != infer_output_shape(steps[: indices[0]], input_shape)[:2]:
        return batch
    has_classes = batch.dtype.kind == "i"
    overrides = {"fill": [0]} | ({"interpolation": "nearest"} if has_classes else {})
    target_steps: list[StepSpec] = []
    for name, settings in (parse_step(steps[index]) for index in indices):
        if name == "resize" or isinstance(settings, dict):
            settings = (settings if isinstance(settings, dict) else {"size": settings}) | overrides
        target_steps.append({name: settings})
    resized = compile_steps(target_steps, batch.shape[1:])(batch.astype(np.float32) + has_classes)
    return (resized - has_classes).astype(batch.dtype)


def _create_transform(name: str, settings: Any, input_shape: Shape, output_shape: Shape) -> BatchTransform:
    if name == "scale":
        return lambda batch: np.multiply(batch, np.float32(settings), dtype=np.float32)
    if name in ("normalize", "standardize"):
        # Expand to the sample shape: NumPy broadcasts several times slower along an axis of length 3.
        mean = np.broadcast_to(np.float32(settings["mean"]), input_shape or 1).copy()
        std = np.broadcast_to(np.float32(settings["std"]), input_shape or 1).copy()

        def normalize_batch(batch: np.ndarray) -> np.ndarray:
            centered = np.subtract(batch, mean, dtype=np.float32)
            return np.divide(centered, std, out=centered)

        return normalize_batch
    if name == "resize":
        method = settings.get("interpolation", "bilinear") if isinstance(settings, dict) else "bilinear"
        return lambda batch: np.stack([_resize_image(image, output_shape, method) for image in batch])
    if name == "center_crop":
        options = settings if isinstance(settings, dict) else {}
        round_offset: Callable[[float], int] = math.floor if options.get("rounding") == "floor" else round
        top, left = (max(round_offset((input_shape[axis] - output_shape[axis]) / 2), 0) for axis in (0, 1))
        rows, columns = slice(top, top + output_shape[0]), slice(left, left + output_shape[1])
        fill = options.get("fill", [0])
        return lambda batch: _pad_images(batch[:, rows, columns], output_shape, fill)
    if name == "pad_to_multiple":
        padding = [(0, 0), *((0, size - input_shape[axis]) for axis, size in enumerate(output_shape))]
        return lambda batch: np.pad(batch, padding)
    if name == "reshape":
        return lambda batch: batch.reshape(len(batch), *output_shape)
    if name == "bgr":
        return lambda batch: batch[..., ::-1]
    raise InputError(f"unknown preprocessing step '{name}'")


def _pad_images(batch: np.ndarray, shape: Shape, fill: list[int]) -> np.ndarray:
    """Center each image in an array of `shape` whose other pixels are `fill`."""
    if batch.shape[1:] == shape:
        return batch
    height, width = batch.shape[1:3]
    top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
    padded = np.full((len(batch), *shape), fill, batch.dtype)
    padded[:, top : top + height, left : left + width] = batch
    return padded


def _get_size_pair(settings: Any) -> tuple[int, int]:
    size = settings["size"] if isinstance(settings, dict) else settings
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _compute_resized_size(shape: Shape, settings: Any) -> tuple[int, int]:
    size = settings["size"] if isinstance(settings, dict) else settings
    if isinstance(settings, dict) and (fit := settings.get("fit")):
        height, width = _get_size_pair(size)
        ratio = (min if fit == "cover" else max)(shape[0] / height, shape[1] / width)
        return max(round(shape[0] / ratio), 1), max(round(shape[1] / ratio), 1)
    if isinstance(size, list):
        return _get_size_pair(size)
    short_side = min(shape[:2])
    return size * shape[0] // short_side, size * shape[1] // short_side


def _resize_image(image: np.ndarray, shape: Shape, method: str) -> np.ndarray:
    from PIL import Image

    size, resampling = (shape[1], shape[0]), Image.Resampling[method.upper()]
    if image.dtype != np.uint8:
        image = image.astype(np.float32)
    elif image.shape[2:] == (3,):
        return np.asarray(Image.fromarray(image).resize(size, resampling))
    planes = map(Image.fromarray, np.moveaxis(np.atleast_3d(image), -1, 0))
    return np.stack([np.asarray(plane.resize(size, resampling)) for plane in planes], axis=-1).reshape(shape)
