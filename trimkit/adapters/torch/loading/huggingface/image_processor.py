"""Expresses a model's image processor as `data.preprocess` steps."""

from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoImageProcessor

from trimkit.adapters.torch.loading.huggingface.repository import Repository
from trimkit.core.errors import InputError, summarize_error
from trimkit.data.preprocessing.steps import compile_steps

_PROBE_SHAPE = (360, 480, 3)
_MAX_RELATIVE_ERROR = 0.05
"""Of the mean absolute difference from the processor's pixels, relative to their standard deviation."""
_MIN_UNCROPPED_SIDE = 384
"""From this size, ConvNeXT's processor ignores `crop_pct` and the aspect ratio."""
_LEVIT_CROP_FRACTION = 0.875


def derive_image_steps(repository: Repository) -> list[Any]:
    """Return the steps, or raise InputError unless they reproduce the processor on a probe image."""
    image = np.random.default_rng(0).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    probe = Image.fromarray(image).resize(_PROBE_SHAPE[1::-1], Image.Resampling.BICUBIC)
    try:
        processor = AutoImageProcessor.from_pretrained(
            repository.directory, backend="pil", trust_remote_code=False, local_files_only=True
        )
        expected = np.moveaxis(np.asarray(processor(probe)["pixel_values"][0]), 0, -1)
        steps = [*_derive_sizing_steps(processor), *_derive_value_steps(processor)]
    except Exception as error:  # Each processor class has its own errors.
        raise InputError(
            f"cannot load the image processor of {repository.reference} ({summarize_error(error)}). "
            "Set `data.preprocess`."
        ) from error
    actual = compile_steps(steps, _PROBE_SHAPE)(np.asarray(probe)[None])[0]
    if actual.shape != expected.shape or abs(actual - expected).mean() > _MAX_RELATIVE_ERROR * expected.std():
        raise InputError(
            f"{type(processor).__name__} of {repository.reference} has no equivalent in trimkit's default "
            "steps. Set `data.preprocess`."
        )
    return steps


def _derive_sizing_steps(processor: Any) -> list[Any]:
    crop = None
    if getattr(processor, "do_center_crop", False):
        crop = [processor.crop_size["height"], processor.crop_size["width"]]
    steps: list[Any] = []
    if processor.do_resize:
        size = processor.size.get("shortest_edge") or [processor.size["height"], processor.size["width"]]
        is_levit = type(processor).__name__.startswith("Levit")
        fraction = _LEVIT_CROP_FRACTION if is_levit else getattr(processor, "crop_pct", None)
        if isinstance(size, int) and fraction:
            if not crop and size >= _MIN_UNCROPPED_SIDE:
                size = [size, size]
            else:
                size, crop = int(size / fraction), crop or [size, size]
        steps.append({"resize": {"size": size, "interpolation": _get_filter_name(processor.resample)}})
    return [*steps, {"center_crop": {"size": crop, "rounding": "floor"}}] if crop else steps


def _get_filter_name(resample: int) -> str:
    name = Image.Resampling(resample).name.lower()
    return name if name in ("nearest", "bicubic", "lanczos") else "bilinear"


def _derive_value_steps(processor: Any) -> list[Any]:
    steps: list[Any] = [{"scale": processor.rescale_factor}] if processor.do_rescale else []
    if getattr(processor, "do_normalize", False):
        mean, std = (np.ravel(x).tolist() for x in (processor.image_mean, processor.image_std))
        if getattr(processor, "rescale_offset", False):  # EfficientNet subtracts 1 after scaling.
            mean = np.add(mean, 1).tolist()
        if getattr(processor, "include_top", False):  # EfficientNet divides by `image_std` twice.
            std = np.square(std).tolist()
        steps.append({"normalize": {"mean": mean, "std": std}})
    return [*steps, "bgr"] if getattr(processor, "do_flip_channel_order", False) else steps
