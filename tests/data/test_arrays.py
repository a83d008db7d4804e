import gzip
import struct

import numpy as np
import pytest

from trimkit.core.errors import InputError
from trimkit.core.signature import Signature

PIXELS = np.random.default_rng(0).integers(1, 256, (40, 6, 5, 3), np.uint8)
LABELS = np.arange(40) % 4


def test_values_are_unchanged_without_steps(load_npz, read_inputs):
    data = load_npz(
        {"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS[:3], "y_test": np.eye(4)[[3, 1, 1]]}
    )
    assert read_inputs(data.test).dtype == np.float32
    np.testing.assert_array_equal(read_inputs(data.test), PIXELS[:3])
    np.testing.assert_array_equal(data.train.labels, LABELS[data.train.source_indices])
    assert data.test.labels.tolist() == [3, 1, 1]
    assert data.test.nbytes_per_sample == 6 * 5 * 3 * 4
    assert [len(batch["input"]) for batch in data.train.iter_batches(16)] == [16, 16, 4]


def test_steps_run_in_order_and_replace_the_default(load_npz, read_inputs, preprocess_raw):
    normalize = {"normalize": {"mean": [1, 2, 3], "std": 2}}
    steps = [{"center_crop": [4, 3]}, "bgr", {"scale": 0.5}, normalize, {"reshape": [36]}]
    data = load_npz({"x": PIXELS}, default_steps=["standardize"], preprocess=steps, is_evaluation_only=True)
    expected = ((PIXELS[:, 1:5, 1:4, ::-1] * 0.5 - [1, 2, 3]) / 2).reshape(40, 36)
    np.testing.assert_array_equal(read_inputs(data.test), expected)
    np.testing.assert_array_equal(preprocess_raw(data, PIXELS), expected)
    np.testing.assert_array_equal(preprocess_raw(data, PIXELS[0]), expected[:1])


def test_standardize_is_per_channel_but_per_tensor_for_flat_pixels(load_npz, load_dataset, read_inputs):
    images = read_inputs(load_npz({"x": PIXELS * [1.0, 10, 0]}, default_steps=["standardize"]).train)
    np.testing.assert_allclose(images.std(axis=(0, 1, 2), dtype=float), [1, 1, 0], atol=1e-5)
    assert np.abs(read_inputs(load_dataset("builtin", ["standardize"], name="digits").test)).max() < 2


def test_the_layout_is_declared_and_recorded(load_npz, read_inputs, preprocess_raw):
    channels_first = np.moveaxis(PIXELS, -1, 1)
    assert read_inputs(load_npz({"x": channels_first}).test).shape[1:] == (3, 6, 5)
    data = load_npz({"x": channels_first}, layout="channels_first")
    np.testing.assert_array_equal(read_inputs(data.test), PIXELS[data.test.source_indices])
    np.testing.assert_array_equal(preprocess_raw(data, channels_first), PIXELS)
    np.testing.assert_array_equal(
        read_inputs(load_npz({"x": channels_first}, is_evaluation_only=True, training_data=data).test), PIXELS
    )
    with pytest.raises(InputError, match="wrong input shape"):
        preprocess_raw(data, PIXELS)


def test_named_inputs_keep_token_ids(load_npz, preprocess_raw, tmp_path):
    arrays = {"x_tokens": np.arange(120).reshape(40, 3), "x_size": np.arange(40.0), "x_image": PIXELS}
    data = load_npz(arrays, preprocess=["standardize"], preprocess_by_input={"image": [{"scale": 2}]})
    batch = data.train.load_batch(np.arange(len(data.train)))
    assert (batch["tokens"].dtype, batch["image"].max()) == (np.int64, 510)
    assert abs(batch["size"].mean()) < 1e-5
    for name in batch:
        np.testing.assert_array_equal(
            preprocess_raw(data, tmp_path / "data.npz", name)[data.train.source_indices], batch[name]
        )


def test_classes_name_integer_labels(load_npz, tmp_path):
    (tmp_path / "names.txt").write_text("d\nc\nb\na\ne\n\n")
    data = load_npz({"x": PIXELS, "y": LABELS}, classes="names.txt", is_evaluation_only=True)
    assert (data.classes, data.test.labels.tolist()) == (list("dcbae"), LABELS.tolist())
    assert (
        load_npz({"x": PIXELS, "y": LABELS}, classes=[3, 2, 1, 0], is_evaluation_only=True).test.labels[0]
        == 3
    )
    with pytest.raises(InputError, match="label '2'"):
        load_npz({"x": PIXELS, "y": LABELS}, classes=["a", "b"])
    assert load_npz({"x": PIXELS, "y": LABELS / 3}).classes is None


def test_augmentation_is_seeded_for_training_only_and_pads_with_black(load_npz):
    augmentations = [{"random_crop": {"padding": 1}}, "flip"]
    data = load_npz({"x": PIXELS}, augment=augmentations, preprocess=[{"normalize": {"mean": 7, "std": 1}}])
    first, second = (data.train.load_batch([0] * 300, np.random.default_rng(1))["input"] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    padded = np.pad(PIXELS[data.train.source_indices[0]], [(1, 1), (1, 1), (0, 0)]).astype(np.float32) - 7
    crops = [padded[top : top + 6, left : left + 5] for top in range(3) for left in range(3)]
    assert {image.tobytes() for image in first} == {
        crop[:, ::stride].tobytes() for crop in crops for stride in (1, -1)
    }
    test_batch = data.test.load_batch([0], np.random.default_rng(1))["input"]
    np.testing.assert_array_equal(test_batch, data.test.load_batch([0])["input"])


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": np.where(np.arange(40) == 17, np.nan, 1)}, {}, r"sample 17 .* NaN"),
        ({"x": np.where(np.arange(40) == 5, 1e300, 1)}, {}, r"sample 5 .* infinity"),
        ({"x": PIXELS, "y": LABELS[:3]}, {}, "40 samples, but labels"),
        ({"images": PIXELS}, {}, "needs `x` and `y`"),
        ({"x": np.array([{}, {}])}, {}, "pickled"),
        ({"x_train": PIXELS, "x_test": PIXELS[:, 2]}, {}, "another partition"),
        ({"x_train": PIXELS, "x_test": PIXELS[:, :2]}, {}, r"differ in size.*\(test\) is \[2, 5, 3\]"),
        ({"x": PIXELS}, {"preprocess": [{"reshape": [7]}]}, "`reshape` does not fit"),
        ({"x": PIXELS}, {"preprocess": [{"resize": 100_000}]}, "exceeds the limit"),
        ({"x": LABELS}, {"augment": ["flip"]}, "needs images"),
    ],
)
def test_invalid_arrays_are_rejected(arrays, options, message, load_npz):
    with pytest.raises(InputError, match=message):
        load_npz(arrays, **options).require_sizes(Signature(inputs=[{"name": "x", "shape": (6, 5, 3)}]))


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes(), compresslevel=1))


def test_idx_directory(load_dataset, read_inputs, tmp_path):
    for prefix, count in (("train", 40), ("t10k", 5)):
        write_idx(tmp_path / f"{prefix}-images-idx3-ubyte.gz", PIXELS[:count, ..., 0])
        write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte.gz", LABELS[:count])
    data = load_dataset("arrays", path=".")
    np.testing.assert_array_equal(read_inputs(data.test), PIXELS[:5, ..., 0])
    assert data.test.labels.tolist() == [0, 1, 2, 3, 0]


def test_archives_above_the_decompression_limit_are_rejected(load_dataset, tmp_path):
    zeros = np.zeros((257, 2**20), np.uint8)
    np.savez_compressed(tmp_path / "zeros.npz", x=zeros)
    write_idx(tmp_path / "train-images-idx2-ubyte.gz", zeros)
    for path in ("zeros.npz", "."):
        with pytest.raises(InputError, match="exceeds the limit"):
            load_dataset("arrays", path=path)
