"""Images with more than 8 bits per channel, and file names that are not UTF-8."""

import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import PreprocessingSpec
from trimkit.data.raw_inputs import read_raw_inputs

RAMP = np.linspace(0, 1, 16).reshape(4, 4)


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    if pixels.ndim == 2:
        Image.fromarray(pixels).save(path)
        return path
    # Pillow does not write 16-bit color.
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(scanlines),
        b"IEND",
    ]
    encoded = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))
    return path


@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("a.tif", np.uint16(1023 * RAMP), r"only 10-bit values.*a\.tif"),
        ("a.png", np.uint16(16383 * RAMP), "only 14-bit values"),
        ("a.png", np.uint16(4095 * np.dstack([RAMP] * 3)), "only 12-bit values"),
        ("a.tif", np.float32(300 * RAMP), r"a\.tif has 32-bit.*float32"),
        ("a.tif", np.int32(100_000 * RAMP), "int32, 0 to 100000"),
    ],
)
def test_lossy_conversions_are_rejected(name, pixels, message, load_dataset, preprocess_raw, tmp_path):
    path = save_image(tmp_path / "16bit" / name, pixels)
    with pytest.raises(InputError, match=message):
        load_dataset("images", path="16bit", is_evaluation_only=True)
    save_image(tmp_path / "8bit/a.png", np.uint8(255 * RAMP))
    with pytest.raises(InputError, match=message):
        preprocess_raw(load_dataset("images", path="8bit", is_evaluation_only=True), path)


@pytest.mark.parametrize(
    ("suffix", "ramp"), [(".png", RAMP), (".pgm", RAMP), (".png", np.dstack([RAMP] * 3))]
)
def test_a_dark_image_in_a_full_range_set_keeps_the_scale(
    suffix, ramp, load_dataset, read_inputs, preprocess_raw, tmp_path
):
    pixels = np.uint16([2000 * ramp, 65535 * ramp])
    dark_path, _ = (
        save_image(tmp_path / f"16bit/{index}{suffix}", image) for index, image in enumerate(pixels)
    )
    data = load_dataset("images", path="16bit", is_evaluation_only=True)
    expected = (pixels >> 8).reshape(2, 4, 4, -1)
    np.testing.assert_array_equal(read_inputs(data.test), expected)
    np.testing.assert_array_equal(preprocess_raw(data, dark_path), expected[:1])


def test_names_that_are_not_utf8(load_dataset, tmp_path):
    save_image(tmp_path / "images" / os.fsdecode("猫".encode("shift_jis")) / "a.png", np.uint8(255 * RAMP))
    with pytest.raises(InputError, match=r"directory '\\x94L'.*not valid UTF-8"):
        load_dataset("images", path="images")
    preprocessing = PreprocessingSpec(inputs={"input": {"shape": [4, 4, 3]}})
    assert next(read_raw_inputs(preprocessing, tmp_path / "images", 8))[0] == [r"\x94L/a.png"]
