import numpy as np
import pytest
from PIL import ExifTags, Image

from trimkit.core.errors import InputError
from trimkit.core.signature import Signature
from trimkit.data.raw_inputs import read_raw_inputs

SIZING_STEPS = [{"resize": 8}, {"center_crop": 6}]


@pytest.fixture
def save_image(tmp_path):
    def save_image(name, image=None, **options):
        path = tmp_path / "images" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(list(name.encode())).integers(0, 256, (12, 16, 3), np.uint8)
        (image or Image.fromarray(noise)).save(path, **options)
        return path

    return save_image


def test_all_splits_share_one_class_list(save_image, load_dataset):
    for name in ("train/2/a.png", "train/2/b.png", "train/10/a.png", "train/1/a.png", "val/10/a.png"):
        path = save_image(name)
    (path.parent / "notes.txt").write_text("stray")
    (path.parent / "._a.png").write_text("stray")
    (path.parent.parent / ".ipynb_checkpoints").mkdir()
    data = load_dataset("images", path="images")
    assert (data.classes, data.test.labels.tolist()) == (["1", "2", "10"], [2])
    assert load_dataset("images", path="images", classes=["x", "10", "2", "1"]).test.labels.tolist() == [1]


def test_every_mode_decodes_to_oriented_rgb(save_image, load_dataset, read_inputs):
    save_image("a.png", Image.new("L", (4, 2), 100))
    save_image("b.tif", Image.new("CMYK", (4, 2), (155, 155, 155, 0)))
    save_image("c.png", Image.new("RGBA", (4, 2), (100, 100, 100, 9)))
    save_image("d.png", Image.new("I;16", (4, 2), 100 * 256))
    save_image("e.gif", Image.new("RGB", (4, 2), (100, 100, 100)))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name in ("f.JPG", "g.png", "h.tif"):
        save_image(name, Image.new("RGB", (2, 4), (100, 100, 100)), exif=exif)
    data = load_dataset("images", path="images", is_evaluation_only=True)
    assert data.classes is None
    np.testing.assert_array_equal(read_inputs(data.test), np.full((8, 2, 4, 3), 100))


def test_grayscale_keeps_one_channel_unless_the_model_expects_rgb(save_image, load_dataset, read_inputs):
    save_image("a.png", Image.new("L", (9, 9)))
    assert read_inputs(load_dataset("images", path="images", is_evaluation_only=True).test).shape == (
        1,
        9,
        9,
        1,
    )
    assert read_inputs(
        load_dataset("images", SIZING_STEPS, path="images", is_evaluation_only=True).test
    ).shape == (1, 6, 6, 3)


def test_files_and_splits_have_equal_preprocessing(
    save_image, load_dataset, read_inputs, preprocess_raw, tmp_path
):
    paths = [save_image(f"{label}/{index}.png") for label in "ab" for index in range(9)]
    paths.append(save_image("b/tall.png", Image.new("RGB", (10, 30), "red")))
    data = load_dataset("images", path="images", preprocess=[*SIZING_STEPS, "standardize"], augment=["flip"])
    expected = read_inputs(data.train)
    np.testing.assert_allclose(expected.mean(axis=(0, 1, 2)), 0, atol=1e-5)
    np.testing.assert_array_equal(
        np.concatenate([batch["input"] for batch in data.train.iter_batches(4)]), expected
    )
    for raw in (tmp_path / "images", paths, [Image.open(path) for path in paths]):
        np.testing.assert_array_equal(preprocess_raw(data, raw)[data.train.source_indices], expected)
    np.testing.assert_array_equal(
        preprocess_raw(data, np.asarray(Image.open(paths[-1]))), preprocess_raw(data, paths[-1])
    )
    assert next(read_raw_inputs(data.preprocessing, tmp_path / "images", 2))[0] == ["a/0.png", "a/1.png"]


def test_resize_sets_the_short_side(save_image, load_dataset, read_inputs):
    expected = Image.open(save_image("a.png")).resize((8, 6), Image.Resampling.BICUBIC)
    steps = [{"resize": {"size": 6, "interpolation": "bicubic"}}]
    np.testing.assert_array_equal(
        read_inputs(load_dataset("images", steps, path="images", is_evaluation_only=True).test)[0], expected
    )


def test_model_trained_on_scaled_arrays_rejects_image_files(save_image, load_npz, preprocess_raw):
    data = load_npz({"x": np.full((9, 12, 16, 3), 0.5)})
    with pytest.raises(InputError, match="0-255"):
        preprocess_raw(data, save_image("a.png"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("truncated", r"corrupt .*odd\.jpg"),
        ("empty", "class 'c' is empty"),
        ("size", r"differ in size.*odd\.png"),
        ("huge", r"odd\.png exceeds the limit"),
    ],
)
def test_invalid_directories_are_rejected(fault, message, save_image, load_dataset):
    for name in ("a/1.png", "a/2.png", "a/3.png", "b/1.png", "b/2.png"):
        root = save_image(name).parent.parent
    if fault == "truncated":
        path = save_image("b/odd.jpg")
        path.write_bytes(path.read_bytes()[:-40])
    elif fault == "empty":
        (root / "c").mkdir()
    else:
        save_image("b/odd.png", Image.new("1", (5, 5) if fault == "size" else (9000, 9000)))
    with pytest.raises(InputError, match=message):
        load_dataset("images", path="images").require_sizes(
            Signature(inputs=[{"name": "x", "shape": (12, 16, 3)}])
        )
