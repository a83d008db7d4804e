import itertools

import numpy as np
import pytest
from support.report_fixtures import create_manifest

from trimkit.data.dataset import Dataset
from trimkit.data.prepare import prepare_dataset
from trimkit.data.raw_inputs import read_raw_inputs
from trimkit.options.data import DataOptions


@pytest.fixture
def load_dataset(tmp_path):
    """Prepare and open a `data` section whose paths are relative to `tmp_path`."""
    count = itertools.count()

    def load_dataset(
        source, default_steps=(), is_evaluation_only=False, training_data=None, task=None, **options
    ):
        data_options = DataOptions.model_validate(
            {"source": source, **options}, context={"directory": tmp_path}
        )
        directory = tmp_path / f".prepared{next(count)}"
        manifest = training_data and create_manifest(
            preprocessing=training_data.preprocessing, classes=training_data.classes
        )
        prepare_dataset(
            data_options,
            directory,
            default_steps,
            task=task,
            is_evaluation_only=is_evaluation_only,
            manifest=manifest,
        )
        return Dataset.open(directory)

    return load_dataset


@pytest.fixture
def load_table(tmp_path, load_dataset):
    def load_table(text, name="table.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_dataset("table", path=name, **options)

    return load_table


@pytest.fixture
def load_npz(tmp_path, load_dataset):
    def load_npz(arrays, **options):
        np.savez(tmp_path / "data.npz", **arrays)
        return load_dataset("arrays", path="data.npz", **options)

    return load_npz


@pytest.fixture
def read_inputs():
    return lambda split, name="input": split.load_batch(np.arange(len(split)))[name]


@pytest.fixture
def preprocess_raw():
    def preprocess_raw(data, raw, name="input"):
        return np.concatenate([batch[name] for _, batch in read_raw_inputs(data.preprocessing, raw, 7)])

    return preprocess_raw
