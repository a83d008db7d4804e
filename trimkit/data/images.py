"""Lists and decodes image files."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from trimkit.core.errors import InputError, summarize_error
from trimkit.core.parallel import get_core_count
from trimkit.core.preprocessing_spec import StepSpec
from trimkit.data.preprocessing.steps import MAX_PIXELS, compile_steps

ImageSource = Path | Image.Image
# Pillow detects the format from the content, and passes some other formats to external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
IMAGE_SUFFIXES = {f".{name.lower()}" for name in _FORMATS} | {".jpg", ".jfif", ".tif", ".pgm"}
MIN_FULL_RANGE_MAXIMUM = 2**14
"""16-bit files whose values are all below this have at most 14 significant bits, as from a 12-bit sensor."""
_ARRAY_ADVICE = "Supply the pixels as arrays (`.npz`), scaled as the model expects, or save them with 8 bits."

# `MAX_PIXELS` is lower than Pillow's limit, and gives a better message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class ImageInfo(NamedTuple):
    height: int
    width: int
    is_gray: bool
    maximum_16_bit: int | None
    """The largest value of an image with 16 bits per channel."""


def escape_file_name(name: str) -> str:
    """Return `name` with backslash escapes for bytes that are not valid UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir")


def list_image_files(directory: Path) -> list[Path]:
    """Return the image files in `directory`, recursively and in a deterministic order."""
    image_files, visited = [], set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(filter(is_visible, subdirectories))
        files = (Path(parent, name) for name in sorted(filter(is_visible, names)))
        image_files += [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    return image_files


def get_channel_count(shape: Sequence[int]) -> int:
    """Return the number of channels to decode for raw samples of `shape`."""
    return 3 if list(shape[2:]) == [3] else 1


def map_in_threads[T](function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    with ThreadPoolExecutor(min(16, get_core_count())) as pool:
        return list(pool.map(function, items))


def inspect_image(path: Path) -> ImageInfo:
    """Verify that `path` decodes, and return its properties after EXIF orientation."""
    with _open_image(path) as image:
        maximum = read_16_bit_maximum(image)
        width, height = image.size
        if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) and image.format != "TIFF":
            width, height = height, width
        is_gray = Image.getmodebase(image.mode) == "L" and image.mode != "P"
        image.draft(None, (1, 1))  # A JPEG is still read completely, but decodes much faster.
        image.load()
    return ImageInfo(height, width, is_gray, maximum)


def read_16_bit_maximum(source: ImageSource) -> int | None:
    """Return the largest value of a 16-bit image, or None for any other. Only 16-bit images are decoded."""
    with _open_image(source) as image:
        # Pillow keeps only the high byte of 16-bit color, so the depth shows only in the decoder's arguments.
        decoder_arguments = str(getattr(image, "tile", ""))
        if image.mode.startswith("RGB") and re.search(r";16[BLN]|, 65535\)\)", decoder_arguments):
            high_byte = int(np.asarray(image)[..., :3].max())
            return (high_byte << 8) | 0xFF if high_byte else 0
        if not image.mode.startswith(("I", "F")):
            return None
        pixels = _read_high_depth_pixels(image)
        return None if pixels.dtype == np.uint8 else int(pixels.max())


def require_full_range(maxima: Iterable[tuple[ImageSource, int | None]]) -> None:
    """Reject 16-bit images, given as (source, maximum) pairs, if none of them uses the 16-bit range."""
    brightest_source, largest = None, 0
    for source, maximum in maxima:
        if maximum and maximum > largest:
            brightest_source, largest = source, maximum
        if largest >= MIN_FULL_RANGE_MAXIMUM:
            return
    if largest:
        raise InputError(
            f"the 16-bit images contain only {largest.bit_length()}-bit values (at most {largest}, in "
            f"{brightest_source}), so mapping 0-65535 to 0-255 would leave 0-{largest >> 8}. {_ARRAY_ADVICE}"
        )


def decode_images(
    sources: Sequence[ImageSource], channel_count: int, steps: Sequence[StepSpec]
) -> list[np.ndarray]:
    """Return the EXIF-oriented images, with `steps` applied to each."""

    def decode_image(source: ImageSource) -> np.ndarray:
        with _open_image(source) as image:
            pixels = _decode_pixels(image, channel_count)
        return compile_steps(steps, pixels.shape)(pixels[np.newaxis])[0]

    return map_in_threads(decode_image, sources)


def decode_mask(path: Path) -> np.ndarray:
    """Return the class indices that a grayscale or palette image stores."""
    with _open_image(path) as image:
        if image.format == "JPEG":
            raise InputError(
                f"the mask {path} is a JPEG file, whose compression alters labels; save it as PNG"
            )
        mask = np.asarray(ImageOps.exif_transpose(image))
    if mask.ndim == 3:
        if mask.shape[2] > 2 and (mask[..., :3] != mask[..., :1]).any():
            raise InputError(
                f"the mask {path} is color-coded; save class indices as a grayscale or palette PNG"
            )
        mask = mask[..., 0]
    return mask.astype(np.int32)


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image]:
    if not isinstance(source, Path):
        yield source
        return
    size_message = f"{source.resolve()} exceeds the limit of {MAX_PIXELS:,} pixels per image"
    try:
        with Image.open(source, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(size_message)
            yield image
    except Image.DecompressionBombError as error:
        raise InputError(size_message) from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(
            f"corrupt or unreadable image {source.resolve()}: {summarize_error(error)}"
        ) from error


def _read_high_depth_pixels(image: Image.Image) -> np.ndarray:
    """Return an integer image as uint16 and a float image as uint8. Reject values that the cast changes."""
    pixels = np.asarray(image)
    with np.errstate(invalid="ignore"):
        converted = pixels.astype(np.uint8 if image.mode == "F" else np.uint16)
    if not np.array_equal(converted, pixels):
        raise InputError(
            f"{getattr(image, 'filename', '') or 'an image'} has 32-bit or signed pixels ({pixels.dtype}, "
            f"{pixels.min():g} to {pixels.max():g}), which have no defined mapping to 0-255. {_ARRAY_ADVICE}"
        )
    return converted


def _decode_pixels(image: Image.Image, channel_count: int) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # `Image.convert` would clip 16-bit values.
        pixels = _read_high_depth_pixels(image)
        image = Image.fromarray(pixels if pixels.dtype == np.uint8 else (pixels >> 8).astype(np.uint8))
    return np.atleast_3d(np.asarray(image.convert("L" if channel_count == 1 else "RGB")))
