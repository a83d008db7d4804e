"""A transposed convolution as an ordinary one, with a flipped kernel, on an input with inserted zeros."""

from collections.abc import Sequence

import numpy as np

from trimkit.algorithms.layer import LayerGeometry


def transpose_kernel(weight: np.ndarray) -> np.ndarray:
    """Convert between (inputs, *kernel, outputs) and the equivalent convolution's weight, in either way."""
    return np.flip(weight.swapaxes(0, -1), tuple(range(1, weight.ndim - 1))).copy()


def insert_zeros(inputs: np.ndarray, strides: Sequence[int]) -> np.ndarray:
    """Return the channels-last `inputs` with `stride - 1` zeros after each position of each spatial axis."""
    sizes = np.multiply(inputs.shape[1:-1], strides)
    dilated = np.zeros((len(inputs), *sizes, inputs.shape[-1]), inputs.dtype)
    dilated[:, *(slice(None, None, stride) for stride in strides)] = inputs
    return dilated


def compute_transposed_geometry(
    kernel: Sequence[int], dilations: Sequence[int], crops: Sequence[int], growths: Sequence[int]
) -> LayerGeometry:
    """Return the geometry of the equivalent convolution on the result of `insert_zeros`.

    Per spatial axis, `crops` counts the leading output positions that the layer drops, and `growths` is its
    output size minus its input size times its stride.
    """
    padding = tuple(
        (max(dilation * (size - 1) - crop, 0), max(growth + crop, 0))
        for size, dilation, crop, growth in zip(kernel, dilations, crops, growths, strict=True)
    )
    return LayerGeometry(tuple(kernel), (1,) * len(kernel), tuple(dilations), padding)
