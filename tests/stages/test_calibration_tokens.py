"""Calibration reads token sequences without their padding, and bounds their count by the model's work."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.in_process import compress_in_process
from support.text_files import INPUT_NAMES, build_tokenizer, create_reviews, write_encoder

import trimkit
from trimkit.core.signature import Signature, TensorSpec
from trimkit.data.dataset import Dataset
from trimkit.data.prepare import prepare_dataset
from trimkit.options.data import DataOptions
from trimkit.stages.quantize.calibration_data import select_calibration_samples


def prepare_arrays(directory, **arrays):
    np.savez(directory / "data.npz", **{f"x_{name}": array for name, array in arrays.items()})
    prepare_dataset(DataOptions(source="arrays", path=str(directory / "data.npz")), directory / "data")
    return Dataset.open(directory / "data")


def create_padded_arrays(count):
    tokenizer = build_tokenizer()
    tokenizer.enable_padding(length=12)
    token_ids = np.array([encoding.ids for encoding in tokenizer.encode_batch(create_reviews(count)[0])])
    return {"input_ids": token_ids, "attention_mask": np.int64(token_ids > 0)}


def create_signature(is_dynamic):
    axes = ({0: f"{name}_length"} if is_dynamic else {} for name in INPUT_NAMES)
    return Signature(
        inputs=[
            TensorSpec(name=name, shape=(12,), dtype="int64", dynamic_axes=dynamic_axes)
            for name, dynamic_axes in zip(INPUT_NAMES, axes, strict=True)
        ]
    )


@pytest.mark.parametrize(("is_dynamic", "expected_lengths"), [(True, set(range(3, 11))), (False, {12})])
def test_padding_is_removed_only_from_a_dynamic_axis(tmp_path, is_dynamic, expected_lengths):
    data = prepare_arrays(tmp_path, **create_padded_arrays(200))

    samples = select_calibration_samples(data, create_signature(is_dynamic), None, 0)

    batches = list(map(samples.take, samples.group_by_size(np.arange(len(samples)))))
    assert {token_ids.shape[1] for token_ids, _ in batches} == expected_lengths
    assert all(token_ids.all() and mask.all() for token_ids, mask in batches) == is_dynamic
    assert sum(mask.sum() for _, mask in batches) == data.train.load_batch(range(144))["attention_mask"].sum()


def test_file_calibrated_without_padding_still_masks_padding(tmp_path):
    arrays, source = create_padded_arrays(300), write_encoder(tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **{f"x_{name}": array for name, array in arrays.items()})

    run = compress_in_process(source, tmp_path / "data.npz", tmp_path / "run")

    assert run.artifacts[-1]["precision"] == "int8"
    expected, actual = (
        trimkit.load(x).predict(arrays).outputs for x in (source, run.folder / run.artifacts[-1]["path"])
    )
    np.testing.assert_allclose(actual, expected, atol=0.15)


def create_graph(weight_count):
    return SimpleNamespace(layers={"dense": SimpleNamespace(weight=np.broadcast_to(0, weight_count))})


def test_default_count_is_bounded_by_work_for_token_sequences_only(tmp_path):
    data, signature = prepare_arrays(tmp_path, **create_padded_arrays(3000)), create_signature(True)

    def count_samples(weight_count, count=None):
        return len(select_calibration_samples(data, signature, count, 0, create_graph(weight_count)))

    mean_length = 6.5
    assert count_samples(43_000_000) * mean_length == pytest.approx(4500, rel=0.1)
    assert count_samples(21_500_000) * mean_length == pytest.approx(9000, rel=0.1)
    assert (count_samples(1000), count_samples(43_000_000, count=1500)) == (2048, 1500)
    (tmp_path / "rows").mkdir()
    data = prepare_arrays(tmp_path / "rows", rows=np.ones((3000, 12), np.float32))
    signature = Signature(inputs=[TensorSpec(name="rows", shape=(12,))])
    assert count_samples(43_000_000) == 2048
