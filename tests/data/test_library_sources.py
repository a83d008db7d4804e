import gzip
import hashlib
import json
import os
import pickle
from unittest import mock
from urllib.error import URLError

import numpy as np
import pytest
from support.framework_process import run_in_framework_process

from trimkit.core.errors import InputError
from trimkit.data.dataset import Dataset
from trimkit.data.prepare import prepare_dataset
from trimkit.options.data import DataOptions


def prepare_and_open(directory, **options):
    prepare_dataset(DataOptions(**options), directory)
    return Dataset.open(directory)


def load_from_factory(directory, body, **options):
    """Each factory gets its own module name, since Python imports a name only once."""
    path = directory / f"factory_{directory.name}.py"
    path.write_text(
        f"import numpy as np\nx = np.arange(480.0).reshape(20, 3, 4, 2)\ny = np.arange(20) % 2\n{body}"
    )
    return prepare_and_open(directory / "out", source="python", factory=f"{path}:make", **options)


@pytest.mark.parametrize(
    ("expression", "test_count"),
    [
        ("x, y", 4),
        ("(x, y), (x[:3], y[:3])", 3),
        ("{'train': (x, y), 'val': (x[:2], y[:2]), 'test': (x[:5], y[:5])}", 5),
        ("{'x_train': x, 'y_train': y, 'x_test': x[:6], 'y_test': y[:6]}", 6),
        ("((x[start : start + 3], y[start : start + 3]) for start in range(0, 20, 3))", 4),
        ("list(zip(x, y))", 4),
        ("list(x), list(y)", 4),
    ],
)
def test_supported_factory_results(expression, test_count, tmp_path):
    data = load_from_factory(tmp_path, f"def make(): return {expression}")
    batch = data.test.load_batch(np.arange(test_count))["input"]
    assert (len(data.test), batch.shape[1:]) == (test_count, (3, 4, 2))
    np.testing.assert_array_equal(batch[:, 0, 0, 0] / 24 % 2, data.test.labels)


def test_error_names_the_failing_factory(tmp_path):
    with pytest.raises(InputError, match="make failed: KeyError"):
        load_from_factory(tmp_path, "def make(key): return {}[key]", arguments={"key": 1})


@run_in_framework_process("torch")
def test_data_loader_images_are_channels_first(tmp_path):
    body = """
import torch
from torch.utils.data import DataLoader, TensorDataset
samples = TensorDataset(torch.tensor(x), torch.tensor(y))
def make(): return {"train": samples, "test": DataLoader(samples, batch_size=8)}
"""
    data = load_from_factory(tmp_path, body)
    expected = np.moveaxis(np.arange(480).reshape(20, 3, 4, 2), 1, -1)
    np.testing.assert_array_equal(data.test.load_batch(np.arange(20))["input"], expected)
    np.testing.assert_array_equal(
        data.train.load_batch([0])["input"], expected[data.train.source_indices[:1]]
    )


@run_in_framework_process("torch")
def test_a_data_loader_with_several_targets(tmp_path):
    body = """
import torch
samples = [(torch.tensor(image), (label, image[0] % 3, image[:1] / 7)) for image, label in zip(x, y)]
def make(): return torch.utils.data.DataLoader(samples, batch_size=3)
"""
    test = load_from_factory(tmp_path, body).test
    inputs, targets = test.load_labeled_batch(np.arange(len(test)))
    labels, masks, maps = targets.values()
    np.testing.assert_array_equal(labels, inputs["input"][:, 0, 0, 0] / 24 % 2)
    np.testing.assert_array_equal(masks, inputs["input"][..., 0] % 3)
    np.testing.assert_allclose(maps, inputs["input"][..., :1] / 7, rtol=1e-6)


@run_in_framework_process("keras")
def test_a_tf_dataset_with_named_inputs(tmp_path):
    body = """
import tensorflow as tf
samples = tf.data.Dataset.from_tensor_slices(({"image": x, "ids": y[:, None]}, y))
def make(is_infinite=False): return samples.repeat() if is_infinite else (samples, samples.batch(8))
"""
    batch = load_from_factory(tmp_path, body).test.load_batch([3])
    assert (batch["image"].shape, batch["ids"].dtype, batch["ids"].item()) == ((1, 3, 4, 2), np.int64, 1)
    with pytest.raises(InputError, match="is infinite"):
        load_from_factory(tmp_path, body, arguments={"is_infinite": True})


def fill_keras_cache(directory):
    images, labels = np.full((20, 28, 28), 7, np.uint8), np.arange(20, dtype=np.uint8) % 10
    (directory / "fashion-mnist").mkdir(parents=True)
    np.savez(directory / "mnist.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    for prefix in ("train", "t10k"):
        for name, header_bytes, array in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
            path = directory / "fashion-mnist" / f"{prefix}-{name}-ubyte.gz"
            path.write_bytes(gzip.compress(bytes(header_bytes) + array.tobytes()))


@run_in_framework_process("keras")
def test_keras_datasets_use_the_cache_or_report_a_download_failure(tmp_path):
    from keras.src.utils import file_utils

    with (
        mock.patch.dict(os.environ, KERAS_HOME=str(tmp_path)),
        mock.patch("keras.src.backend.config._KERAS_DIR", str(tmp_path)),
        mock.patch.object(file_utils, "urlretrieve", side_effect=URLError("offline")),
        mock.patch.object(file_utils, "validate_file", return_value=True),
    ):
        with pytest.raises(InputError, match="cannot download cifar10; is this machine offline"):
            prepare_and_open(tmp_path / "offline", source="builtin", name="cifar10")
        fill_keras_cache(tmp_path / "datasets")
        for name, last_class in (("mnist", "9"), ("fashion_mnist", "Ankle boot")):
            data = prepare_and_open(tmp_path / name, source="builtin", name=name)
            assert (data.classes[-1], data.test.load_batch([0])["input"].sum()) == (last_class, 7 * 28 * 28)

        # The loader broadcasts a one-image batch to its 10,000 rows.
        batches = tmp_path / "datasets" / "cifar-10-batches-py-target" / "cifar-10-batches-py"
        batches.mkdir(parents=True)
        (tmp_path / "datasets" / "cifar-10-batches-py-target_archive").touch()
        planes = np.repeat(np.uint8([[1, 2, 3]]), 1024, axis=1)
        for name in ("test_batch", *(f"data_batch_{index}" for index in range(1, 6))):
            (batches / name).write_bytes(pickle.dumps({b"data": planes, b"labels": [3]}, protocol=4))
        with mock.patch.object(file_utils, "extract_archive", return_value=True):
            options = DataOptions(source="builtin", name="cifar10")
            prepare_dataset(options, tmp_path / "cifar", is_evaluation_only=True)
        data = Dataset.open(tmp_path / "cifar")
        assert data.classes[data.test.labels[0]] == "cat"
        assert data.test.load_batch([0])["input"][0, 31, 31].tolist() == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:A network error")
def test_openml_uses_the_cache_or_reports_a_download_failure(
    load_dataset, read_inputs, tmp_path, monkeypatch
):
    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path))
    monkeypatch.setattr("sklearn.datasets._openml.urlopen", mock.Mock(side_effect=URLError("offline")))
    with pytest.raises(InputError, match="is this machine offline"):
        load_dataset("openml", id=5)

    arff = "@relation r\n@attribute a numeric\n@attribute class {g,q}\n@data\n1.5,q\n2,g\n"
    description = {
        **{"id": "5", "name": "r", "version": "1", "status": "active", "format": "ARFF", "description": ""},
        "url": "https://openml.invalid/data/v1/download/5/r.arff",
        "file_id": "5",
        "md5_checksum": hashlib.md5(arff.encode()).hexdigest(),
    }
    flags = {"is_ignore": "false", "is_row_identifier": "false", "number_of_missing_values": "0"}
    features = [
        {"index": "0", "name": "a", "data_type": "numeric", "is_target": "false", **flags},
        {"index": "1", "name": "class", "data_type": "nominal", "is_target": "true", **flags},
    ]
    for name, content in {
        "api/v1/json/data/5": json.dumps({"data_set_description": description}),
        "api/v1/json/data/features/5": json.dumps({"data_features": {"feature": features}}),
        "api/v1/json/data/qualities/5": json.dumps({"data_qualities": {"quality": []}}),
        "data/v1/download/5/r.arff": arff,
    }.items():
        path = tmp_path / "openml" / "openml.org" / f"{name}.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content.encode()))
    data = load_dataset("openml", id=5, is_evaluation_only=True)
    assert (read_inputs(data.test).tolist(), data.classes, data.test.labels.tolist()) == (
        [[1.5], [2]],
        ["g", "q"],
        [1, 0],
    )


def list_test_samples(directory, body, **options):
    data = load_from_factory(directory, body, **options)
    samples = data.test.load_batch(np.arange(len(data.test)))["input"][:, 0, 0, 0] / 24
    np.testing.assert_array_equal(samples % 2, data.test.labels)
    return samples.tolist()


@run_in_framework_process("torch")
def test_a_shuffled_data_loader_has_the_split_of_a_sequential_one(tmp_path):
    body = """
import torch
from torch.utils.data import *
samples = TensorDataset(torch.tensor(x), torch.tensor(y))
KEYWORDS = [
    dict(batch_size=8),
    dict(batch_size=8, shuffle=True, drop_last=True, num_workers=2),
    dict(batch_size=None, shuffle=True),
    dict(batch_size=8, sampler=SubsetRandomSampler(torch.randperm(20))),
    dict(batch_size=8, sampler=WeightedRandomSampler(y + 1.0, 50)),
    dict(batch_sampler=BatchSampler(RandomSampler(samples), 3, True)),
]
def make(index): return DataLoader(samples, **KEYWORDS[index])
"""
    splits = []
    for index in range(6):
        (directory := tmp_path / f"loader{index}").mkdir()
        splits.append(list_test_samples(directory, body, arguments={"index": index}))
    assert splits == [splits[0]] * 6


def test_a_shuffled_stream_has_a_deterministic_split(tmp_path):
    body = """
def make(seed):
    return ((x[rows], y[rows]) for rows in np.random.default_rng(seed).permutation(20).reshape(5, 4))
"""
    splits = []
    for seed in range(2):
        (directory := tmp_path / f"stream{seed}").mkdir()
        splits.append(list_test_samples(directory, body, arguments={"seed": seed}))
    assert splits[0] == splits[1]
