import numpy as np
import pytest
from PIL import Image

from trimkit.core.errors import InputError
from trimkit.core.signature import Signature
from trimkit.data.raw_inputs import read_raw_inputs
from trimkit.data.sources.python import save_samples

SIZES = [(6, 8), (6, 8), (9, 5), (7, 8)] * 5
IMAGES = [
    np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8) for seed, size in enumerate(SIZES)
]
FIXED = Signature(inputs=[{"name": "x", "shape": (6, 8, 3)}])
DYNAMIC = Signature(inputs=[{"name": "x", "shape": (6, 8, 3), "dynamic_axes": {0: "height", 1: "width"}}])
FACTORY_SOURCE = f"""
import numpy as np
x = [np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8) for seed, size in enumerate({SIZES})]
y = [image[..., 0] // 86 for image in x]
"""


@pytest.fixture
def load_factory(load_dataset, tmp_path):
    def load_factory(expression, **options):
        name = f"sizes_{abs(hash((tmp_path, expression)))}.py"
        (tmp_path / name).write_text(f"{FACTORY_SOURCE}\ndef load(): return {expression}")
        return load_dataset("python", factory=f"{name}:load", **options)

    return load_factory


@pytest.fixture
def image_directory(tmp_path):
    (tmp_path / "photos").mkdir()
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(tmp_path / "photos" / f"{index:02}.png")
    return tmp_path / "photos"


def assert_all_images_present(data, has_masks):
    actual = []
    for split in (data.train, data.validation, data.test):
        for indices in split.group_by_size(np.arange(len(split))):
            inputs, targets = split.load_labeled_batch(indices)
            actual += [(image.shape, image.astype(np.uint8).tobytes()) for image in inputs["input"]]
            assert bool(targets) == has_masks
            for masks in targets.values():
                np.testing.assert_array_equal(masks, inputs["input"][..., 0] // 86)
    assert sorted(actual) == sorted((image.shape, image.tobytes()) for image in IMAGES)


@pytest.mark.parametrize(
    ("expression", "options", "has_masks"),
    [
        ("x", {}, False),
        ("iter(x)", {}, False),
        ("[image[None] for image in x]", {}, False),
        ("(np.float32(image) for image in x)", {}, False),
        ("x, y", {}, True),
        ("{'x': x, 'y': y}", {}, True),
        ("zip(x, y)", {}, True),
        ("((image[None], mask[None]) for image, mask in zip(x, y))", {}, True),
        ("((image, {'a': mask, 'b': mask}) for image, mask in zip(x, y))", {"batched": False}, True),
        (
            "((image.transpose(2, 0, 1), mask) for image, mask in zip(x, y))",
            {"layout": "channels_first"},
            True,
        ),
    ],
)
def test_factory_samples_keep_their_sizes(expression, options, has_masks, load_factory):
    assert_all_images_present(load_factory(expression, **options), has_masks)


def test_in_memory_samples_keep_their_sizes(load_dataset, tmp_path):
    save_samples((IMAGES, [image[..., 0] // 86 for image in IMAGES]), tmp_path / "data.npz")
    assert_all_images_present(load_dataset("arrays", path="data.npz"), has_masks=True)


def test_factory_dicts_hold_named_targets_and_weights(load_factory):
    expression = "[{'image': image, 'y_mean': image.mean(), 'w': image.max() / 2} for image in x]"
    data = load_factory(expression, weight="w")
    inputs, targets = data.test.load_labeled_batch([0])
    np.testing.assert_allclose(targets["mean"], [[inputs["image"].mean()]], rtol=1e-5)
    assert data.test.weights[0] == inputs["image"].max() / 2


def test_batches_keep_the_order_and_never_mix_sizes(image_directory, load_dataset):
    test = load_dataset("images", path="photos", is_evaluation_only=True).test
    batches = [batch["input"] for batch in test.iter_batches(8)]
    assert [len(batch) for batch in batches] == [2, 1, 1] * 5
    assert all(map(np.array_equal, (image for batch in batches for image in batch), IMAGES, strict=True))
    assert [group.tolist() for group in test.group_by_size([2, 0, 6, 5])] == [[2, 6], [0, 5]]
    assert test.nbytes_per_sample == 7 * 8 * 3 * 4
    with pytest.raises(ValueError, match="cannot mix"):
        test.load_batch([1, 2])


def test_only_dynamic_axes_may_differ(image_directory, load_dataset):
    data = load_dataset("images", path="photos")
    data.require_sizes(DYNAMIC)
    height_only = Signature(inputs=[{"name": "x", "shape": (6, 8, 3), "dynamic_axes": {0: "height"}}])
    for signature in (FIXED, height_only):
        with pytest.raises(InputError, match=r"images differ in size: .*\.png.*`model.dynamic_axes`"):
            data.require_sizes(signature)


def test_steps_apply_at_any_size(load_factory):
    data = load_factory("x", preprocess=["standardize", {"pad_to_multiple": 4}], split={"validation": 0})
    fitted = data.preprocessing.inputs["input"].steps[0]["standardize"]
    pixels = np.concatenate([IMAGES[index].reshape(-1, 3) for index in data.train.source_indices])
    np.testing.assert_allclose(fitted["std"], pixels.std(axis=0))
    samples = [
        sample
        for _, batch in read_raw_inputs(data.preprocessing, IMAGES, 8, DYNAMIC)
        for sample in batch["input"]
    ]
    expected = np.pad((IMAGES[2] - fitted["mean"]) / fitted["std"], [(0, 3), (0, 3), (0, 0)])
    np.testing.assert_allclose(samples[2], expected, atol=1e-5)
    for position, index in enumerate(data.test.source_indices):
        np.testing.assert_array_equal(data.test.load_batch([position])["input"][0], samples[index])


def test_raw_inputs_have_any_size_only_on_dynamic_axes(image_directory, load_npz):
    preprocessing = load_npz({"x": np.stack(IMAGES[:2] * 5)}).preprocessing
    for raw, expected in ((image_directory, IMAGES), (IMAGES, IMAGES), (IMAGES[2], IMAGES[2:3])):
        batches = read_raw_inputs(preprocessing, raw, 8, DYNAMIC)
        actual = [sample for _, batch in batches for sample in batch["input"]]
        assert all(map(np.array_equal, actual, expected, strict=True))
        with pytest.raises(InputError, match=r"differ in|wrong input shape"):
            list(read_raw_inputs(preprocessing, raw, 8, FIXED))
    with pytest.raises(InputError, match=r"only the sample axes \[0, 1\]"):
        list(read_raw_inputs(preprocessing, IMAGES[2][None, ..., :2], 8, DYNAMIC))
