"""Batched random augmentation of training images, and of the targets that are aligned with them."""

import math
from collections.abc import Sequence

import numpy as np

from trimkit.core.preprocessing_spec import StepSpec, parse_step
from trimkit.data.preprocessing.steps import Shape, count_sizing_steps, infer_output_shape


def find_augmentation_index(steps: Sequence[StepSpec], shape: Shape) -> int | None:
    """Return the first step index at which samples are images of their final size, or None."""
    indices = range(count_sizing_steps(steps), len(steps) + 1)
    return next((index for index in indices if len(infer_output_shape(steps[:index], shape)) in (2, 3)), None)


class BatchAugmentation:
    """One random draw per step and sample, which applies alike to a batch's images and masks."""

    def __init__(self, steps: Sequence[StepSpec], sample_count: int, rng: np.random.Generator) -> None:
        self._draws: list[tuple[str, np.ndarray]] = []
        for name, settings in map(parse_step, steps):
            if name == "flip":
                self._draws.append((name, rng.random(sample_count) < 0.5))
            else:
                padding = settings["padding"]
                self._draws.append((name, rng.integers(0, 2 * padding + 1, (2, sample_count)) - padding))

    def transform_batch(self, batch: np.ndarray, scale: float = 1, fill_value: int = 0) -> np.ndarray:
        """`scale` is the resolution of `batch` relative to the images."""
        for name, draw in self._draws:
            if name == "flip":
                batch = _flip_images(batch, draw)
            else:
                batch = _shift_images(batch, np.rint(draw * scale).astype(int), fill_value)
        return batch


def find_relative_scale(target_shape: Shape, image_shape: Shape, min_size: int) -> float | None:
    """Return the resolution of a per-pixel target relative to its image, or None for another target."""
    if len(target_shape) not in (2, 3):
        return None
    scale = target_shape[0] / image_shape[0]
    is_proportional = math.isclose(target_shape[1], scale * image_shape[1], abs_tol=1.5)
    is_aligned = target_shape[:2] == image_shape[:2] or (
        is_proportional and min(target_shape[:2]) >= min_size
    )
    return scale if is_aligned else None


def _flip_images(images: np.ndarray, flip_mask: np.ndarray) -> np.ndarray:
    flipped = images.copy()
    flipped[flip_mask] = np.take(images[flip_mask], np.arange(images.shape[2])[::-1], axis=2)
    return flipped


def _shift_images(images: np.ndarray, offsets: np.ndarray, fill_value: int) -> np.ndarray:
    count, height, width, *channels = images.shape
    padding = int(np.abs(offsets).max())
    padded = np.full((count, height + 2 * padding, width + 2 * padding, *channels), fill_value, images.dtype)
    padded[:, padding : padding + height, padding : padding + width] = images
    windows = np.lib.stride_tricks.sliding_window_view(padded, (1, *images.shape[1:]))
    top, left = offsets + padding
    return windows[np.arange(count), top, left].reshape(images.shape)
