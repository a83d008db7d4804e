"""Muon: orthogonalized momentum updates (Jordan et al., 2024)."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trimkit.algorithms.pruning.magnitude import Kernel

RELATIVE_STEP_SIZE = 4.5
"""The RMS of an update relative to the kernel's RMS, per unit of learning rate."""
MIN_KERNEL_STD = 1e-3
"""Keeps the updates of a zero-initialized kernel nonzero."""
ITERATIONS, COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)


def compute_step_scales(kernels: Mapping[str, Kernel]) -> dict[str, float]:
    """Return the multiplier of each kernel's orthogonalized update. Depthwise kernels use Adam instead."""
    scales = {}
    for name, kernel in kernels.items():
        if not kernel.is_depthwise:
            std = max(float(np.std(kernel.weight)), MIN_KERNEL_STD)
            scales[name] = RELATIVE_STEP_SIZE * std * math.sqrt(max(_get_matrix_shape(kernel)))
    return scales


def count_macs(kernels: Mapping[str, Kernel]) -> int:
    """Return the multiply-accumulates that Muon adds to a step."""
    return 2 * ITERATIONS * sum(min(_get_matrix_shape(k)) * k.weight.size for k in kernels.values())


def _get_matrix_shape(kernel: Kernel) -> tuple[int, int]:
    return len(kernel.weight), kernel.weight[0].size


def orthogonalize(matrix: Any, norm: Any, transpose: Callable[[Any], Any]) -> Any:
    """Bring the singular values of any framework's matrix near one, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return transpose(orthogonalize(transpose(matrix), norm, transpose))
    linear, cubic, quintic = COEFFICIENTS
    matrix = matrix / (norm + 1e-12)
    for _ in range(ITERATIONS):
        gram = matrix @ transpose(matrix)
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix
