"""A cast to a model's input type never changes a value silently."""

import numpy as np
import pytest

from trimkit.core.errors import InputError
from trimkit.core.signature import Signature, TensorSpec
from trimkit.formats.session import FileTensorSpec


def bind_values(values, dtype):
    spec = TensorSpec(name="ids", shape=(len(values),), dtype=dtype)
    signature = Signature(inputs=(spec,))
    return signature.bind_inputs({"ids": values[None]})[0][0]


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        (np.int64([0, 2**31]), "int32", "2147483648, which is out of its range"),
        (np.int32([-1, 5]), "uint8", "-1, which is out of its range"),
        (np.uint64([2**63]), "int64", "out of its range"),
        (np.float32([4095]), "uint8", "out of its range"),
        (np.float32([70_000]), "float16", "out of its range"),
        (np.int64([2]), "bool", "out of its range"),
        (np.float32([20_000_001]), "int64", "may have been rounded"),
        (np.float32([0.25, 1]), "uint8", "the fraction 0.25"),
        (np.float32([7.5]), "int32", "the fraction 7.5"),
    ],
)
def test_lossy_casts_are_rejected(values, dtype, message):
    with pytest.raises(InputError, match=f"'ids' is {dtype}.*{message}"):
        bind_values(values, dtype)
    with pytest.raises(InputError, match=message):
        FileTensorSpec("ids", (None,), dtype).encode(values)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (np.int64([-(2**31), 2**31 - 1]), "int32", [-(2**31), 2**31 - 1]),
        (np.float32([0, 127.6, 255]), "uint8", [0, 128, 255]),
        (np.float32([0, 1]), "bool", [False, True]),
    ],
)
def test_values_in_range_are_cast(values, dtype, expected):
    actual = bind_values(values, dtype)
    assert (actual.dtype, actual.tolist()) == (dtype, expected)
