import tracemalloc

import numpy as np
import pytest
from PIL import Image

from trimkit.core.errors import InputError
from trimkit.core.signature import Signature
from trimkit.data.output_indices import align_labels

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(60, 3))
IMAGES = RNG.integers(1, 256, (60, 8, 12, 3), np.uint8)
MASKS = IMAGES[..., 0] // 86
FLAGS = (FEATURES > 0).astype(int)
CLASSES = np.arange(60) % 3
TOKEN_LABELS = np.where(np.arange(5) < 4, RNG.integers(0, 3, (60, 5)), -100)
VOID_MASKS = np.where(np.arange(12) == 0, 255, MASKS)
TABLE = "a,b,Flag1,Flag2,price,kind,w\n" + "".join(
    f"{index % 7},{index % 5},{index % 2},{'yes' if index % 3 else 'no'},"
    f"{index * 3},{'xy'[index % 2]},{index}\n"
    for index in range(60)
)


def read_targets(split, key=""):
    return split.load_targets(np.arange(len(split)))[key]


@pytest.mark.parametrize(
    ("targets", "task", "kind", "expected"),
    [
        (FEATURES[:, 0], None, "values", FEATURES[:, :1]),
        (FEATURES, None, "values", FEATURES),
        (CLASSES, None, "classes", CLASSES),
        (CLASSES, "regression", "values", CLASSES[:, None]),
        (FLAGS, None, "values", FLAGS),
        (FLAGS, "classification", "classes", FLAGS),
        (np.eye(3)[CLASSES], None, "classes", CLASSES),
        (np.eye(3)[CLASSES] * 0.7 + 0.1, "classification", "classes", CLASSES),
        (np.eye(3)[CLASSES], "multi_label", "values", np.eye(3)[CLASSES]),
        (TOKEN_LABELS, None, "classes", np.maximum(TOKEN_LABELS, -1)),
        (
            np.array(["B", "I", "O", ""])[np.maximum(TOKEN_LABELS, -1)],
            None,
            "classes",
            np.maximum(TOKEN_LABELS, -1),
        ),
        (TOKEN_LABELS, "regression", "values", TOKEN_LABELS),
        (MASKS[..., None], None, "classes", MASKS),
        (np.eye(3)[MASKS], None, "classes", MASKS),
        (VOID_MASKS, None, "classes", np.where(VOID_MASKS == 255, -1, VOID_MASKS.astype(int))),
        ((MASKS > 0) * 255, None, "classes", MASKS > 0),
        (IMAGES, None, "values", IMAGES),
        (IMAGES[..., 0], None, "values", IMAGES[..., 0]),
    ],
)
def test_array_targets_are_encoded_for_the_task(targets, task, kind, expected, load_npz):
    data = load_npz({"x": IMAGES, "y": targets}, task=task)
    spec = data.target_specs[""]
    assert (spec.kind, spec.shape) == (kind, expected.shape[1:])
    assert spec.is_binary == (kind == "values" and np.isin(expected, (0, 1)).all())
    for split in (data.train, data.validation, data.test):
        actual = read_targets(split)
        assert actual.dtype == (np.int64 if kind == "classes" else np.float32)
        np.testing.assert_allclose(actual, expected[split.source_indices], rtol=1e-6)


@pytest.mark.parametrize(
    ("targets", "expected"),
    [(MASKS, MASKS), (MASKS[:, None], MASKS), (np.moveaxis(IMAGES, -1, 1) / 2, IMAGES / 2)],
)
def test_channels_first_targets_become_channels_last(targets, expected, load_npz):
    data = load_npz({"x": np.moveaxis(IMAGES, -1, 1), "y": targets}, layout="channels_first")
    np.testing.assert_array_equal(read_targets(data.test), expected[data.test.source_indices])


def test_named_targets_have_their_own_task_and_classes(load_npz):
    arrays = {"x": FEATURES, "y_count": CLASSES, "y_kind": CLASSES, "w": np.arange(60) + 1}
    data = load_npz(arrays, task={"count": "regression"}, classes=["p", "q", "r"], weight="w")
    count, kind = data.target_specs.values()
    assert (count.kind, count.shape, kind.names) == ("values", (1,), ("p", "q", "r"))
    np.testing.assert_array_equal(read_targets(data.test, "kind"), CLASSES[data.test.source_indices])
    np.testing.assert_array_equal(data.test.weights, data.test.source_indices + 1)
    assert data.test.labels is None


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"y": np.where(np.arange(60)[:, None] == 7, np.nan, FEATURES)}, {}, "sample 7 is NaN"),
        ({"y": FEATURES[:, 0]}, {"task": "classification"}, "`task: classification` needs class labels"),
        ({"y": CLASSES}, {"task": "multi_label"}, "`task: multi_label` needs 0 or 1"),
        ({"y": np.array(["p", "q"] * 30)}, {"task": "regression"}, "`task: regression` needs numbers"),
        ({"y": MASKS}, {"classes": ["p", "q"]}, "label '2'"),
        ({"y": FLAGS}, {"classes": ["p", "q"]}, "3 labels per sample"),
        ({"y_a": CLASSES, "y_b": CLASSES}, {"classes": ["p", "q", "r"]}, "TARGET"),
        ({"y": CLASSES}, {"weight": "w"}, "no array 'w'"),
        ({"y": CLASSES, "w": FEATURES[:, 0]}, {"weight": "w"}, "not negative"),
        ({"y": CLASSES, "w": np.zeros(60)}, {"weight": "w"}, "has the weight 0"),
    ],
)
def test_invalid_targets_are_rejected(arrays, options, message, load_npz):
    with pytest.raises(InputError, match=message):
        load_npz({"x": FEATURES, **arrays}, **options)


def test_table_columns_are_targets_and_weights(load_table):
    data = load_table(TABLE, label="flag*", weight="w", drop=["price", "kind"])
    rows = data.test.source_indices
    assert (data.target_specs[""].names, data.target_specs[""].is_binary) == (("Flag1", "Flag2"), True)
    np.testing.assert_array_equal(read_targets(data.test), np.stack([rows % 2, rows % 3 > 0], axis=1))
    np.testing.assert_array_equal(data.test.weights, rows)
    assert data.preprocessing.table.feature_names == ["a", "b"]

    data = load_table(TABLE, label=[4, "kind"], task={"price": "regression", "kind": "classification"})
    rows = data.test.source_indices
    np.testing.assert_array_equal(read_targets(data.test, "price"), 3 * rows[:, None])
    np.testing.assert_array_equal(read_targets(data.test, "kind"), rows % 2)


@pytest.mark.parametrize(
    ("cell", "task", "message"),
    [
        ("", "regression", "row 4 has no label"),
        ("abc", "regression", "row 4 has 'abc'"),
        ("abc", None, "row 4 has 'abc'"),
    ],
)
def test_invalid_regression_cell_is_rejected(cell, task, message, load_table):
    with pytest.raises(InputError, match=message):
        load_table(TABLE.replace(",9,y", f",{cell},y"), label="price", task=task)


@pytest.mark.parametrize(
    "cells",
    [[f"${index}.50" for index in range(60)], ["#DIV/0!", *(f"{index % 25}.5" for index in range(59))]],
)
def test_invalid_amounts_are_not_classes(cells, load_table):
    text = "a,price\n" + "".join(f"1,{cell}\n" for cell in cells)
    with pytest.raises(InputError, match=r"row 1 has .* not a number"):
        load_table(text, label="price")
    assert set(load_table(text, label="price", task="classification").classes) == set(cells)


def test_splits_are_stratified_by_rare_label_and_by_value(load_npz):
    labels = np.stack([np.arange(60) % 2, np.arange(60) < 5], axis=1)
    for seed in range(4):
        data = load_npz({"x": FEATURES, "y": labels}, split={"seed": seed})
        assert read_targets(data.test)[:, 1].sum() == 1
        data = load_npz({"x": np.ones(100), "y": np.arange(100) + 0.5}, split={"seed": seed})
        assert np.histogram(read_targets(data.test), 10, (0, 100))[0].tolist() == [2] * 10


def test_published_tables_load(assets, load_dataset):
    housing = load_dataset("table", path=str(assets / "data/tables/housing.csv"), label="median_house_value")
    assert (housing.target_specs[""].kind, read_targets(housing.train).max()) == ("values", 500_001)
    yeast = load_dataset("table", path=str(assets / "data/tables/yeast.arff"), label="Class*")
    assert (yeast.target_specs[""].shape, yeast.preprocessing.inputs["input"].shape) == ((14,), (103,))


def test_inferred_classes_extend_to_the_outputs(load_npz, tmp_path):
    data = load_npz({"x": IMAGES, "y_mask": MASKS, "y_kind": 2 * CLASSES})
    outputs = [
        {"name": "mask", "shape": (8, 12, 4), "task": "classification", "kind": "logits"},
        {"name": "kind", "shape": (6,), "task": "classification", "kind": "logits"},
    ]
    signature = Signature(inputs=[{"name": "x", "shape": (8, 12, 3)}], outputs=outputs)
    aligned = align_labels(data.directory, tmp_path / "aligned", signature)
    assert [len(spec.names) for spec in aligned.target_specs.values()] == [4, 6]
    np.testing.assert_array_equal(read_targets(aligned.test, "kind"), 2 * read_targets(data.test, "kind"))


@pytest.mark.parametrize(
    ("label_names", "labels", "expected"),
    [
        (("0", "1", "10", "2"), ["0", "1", "2", "10"], [0, 1, 3, 2]),
        (("Zebra", "crane", "crane", "Ant"), ["ant", "zebra"], [3, 0]),
        (("1", "2", "3", "4"), ["0", "3"], [0, 3]),
        (None, ["LABEL_2", "LABEL_10"], [2, 10]),
    ],
)
def test_labels_map_onto_the_label_names_of_a_hub(load_npz, tmp_path, label_names, labels, expected):
    data = load_npz({"x": np.tile(np.float32(expected), 10)[:, None], "y": np.tile(labels, 10)})
    output = {"name": "logits", "shape": (4 if label_names else 11,), "label_names": label_names}
    outputs = [output | {"task": "classification", "kind": "logits"}]
    signature = Signature(inputs=[{"name": "x", "shape": (1,)}], outputs=outputs)

    split = align_labels(data.directory, tmp_path / "aligned", signature).train

    (expected_indices,) = split.load_batch(np.arange(len(split))).values()
    np.testing.assert_array_equal(split.labels, expected_indices.ravel())


def test_masks_follow_sizing_steps_and_augmentation(load_npz):
    steps = [
        {"resize": {"size": [16, 24], "interpolation": "nearest"}},
        {"center_crop": 14},
        {"pad_to_multiple": 8},
    ]
    data = load_npz(
        {"x": IMAGES, "y": MASKS}, preprocess=steps, augment=["flip", {"random_crop": {"padding": 2}}]
    )
    inputs, targets = data.train.load_labeled_batch(np.arange(20), np.random.default_rng(0))
    red = inputs["input"][..., 0]
    assert red.shape == (20, 16, 16)
    np.testing.assert_array_equal(targets[""], np.where(red > 0, red // 86, -1))
    assert not np.array_equal(targets[""], read_targets(data.train)[:20])


def test_augmentation_scales_to_an_upsampled_target_and_skips_vectors(load_npz):
    def upsample_images(images):
        return images.repeat(2, axis=1).repeat(2, axis=2)

    arrays = {"x": IMAGES, "y_image": upsample_images(IMAGES), "y_vector": FEATURES}
    data = load_npz(arrays, augment=["flip", {"random_crop": {"padding": 2}}])
    inputs, targets = data.train.load_labeled_batch(np.arange(20), np.random.default_rng(0))
    np.testing.assert_array_equal(targets["image"], upsample_images(inputs["input"]))
    np.testing.assert_array_equal(targets["vector"], read_targets(data.train, "vector")[:20])


@pytest.mark.parametrize(
    ("image_directory", "mask_directory", "options"),
    [
        ("set/images", "set/masks", {}),
        ("set/train/images", "set/train/masks", {}),
        ("set", "gt", {"masks": "gt"}),
    ],
)
def test_mask_files_pair_with_images(image_directory, mask_directory, options, load_dataset, tmp_path):
    for directory, arrays, suffix in ((image_directory, IMAGES, "bmp"), (mask_directory, MASKS, "png")):
        (tmp_path / directory).mkdir(parents=True)
        for index in range(10):
            Image.fromarray(arrays[index, : 6 + index % 2]).save(tmp_path / directory / f"{index}.{suffix}")
    data = load_dataset("images", path="set", **options)
    assert data.target_specs[""].names == ("0", "1", "2")
    for indices in data.train.iter_batch_indices(4):
        inputs, targets = data.train.load_labeled_batch(indices)
        np.testing.assert_array_equal(targets[""], inputs["input"][..., 0] // 86)

    Image.fromarray(MASKS[3]).save(tmp_path / mask_directory / "3.png")
    with pytest.raises(InputError, match=r"3\.png is \[8, 12\], but its image is \[7, 12\]"):
        load_dataset("images", path="set", **options)
    (tmp_path / mask_directory / "3.png").unlink()
    with pytest.raises(InputError, match=r"3\.bmp has no mask"):
        load_dataset("images", path="set", **options)


def test_large_targets_are_not_held_in_memory(load_dataset, tmp_path):
    masks = np.broadcast_to(np.arange(256, dtype=np.int64) % 5, (128, 256, 256))
    np.savez(tmp_path / "data.npz", x=np.arange(128.0), y=masks)
    tracemalloc.start()
    try:
        data = load_dataset("arrays", path="data.npz")
        np.testing.assert_array_equal(data.test.load_targets([0])[""], masks[:1])
        assert tracemalloc.get_traced_memory()[1] < masks.nbytes / 2
    finally:
        tracemalloc.stop()
