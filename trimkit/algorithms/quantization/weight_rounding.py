"""Symmetric weight quantization: round-to-nearest and GPTQ. Both preserve zeros.

There is one scale per output channel. With `is_per_tensor`, these scales are all equal.
"""

import numpy as np

from trimkit.algorithms.linear_algebra import factor_cholesky
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.algorithms.quantization.plan import LayerWeights

GPTQ_BLOCK_SIZE = 64
MAX_INTEGER_BIAS = 2**30


def can_pair_channels(weight: np.ndarray, quant_max: int, bits: int) -> bool:
    """Return whether `quant_max` only prevents saturation, and so can bound sums of input channel pairs."""
    return bits == 8 and quant_max < 127 and weight.shape[-1] % 2 == 0


def _get_quant_min(quant_max: int, bits: int) -> int:
    """Low bit widths use the extra negative value. LiteRT's 8-bit kernels forbid it."""
    return -quant_max - (bits < 8)


def _compute_max_abs_scales(rows: np.ndarray, quant_max: int, is_paired: bool) -> np.ndarray:
    """Return the smallest scales that clip no weight.

    A kernel that adds adjacent products in 16 bits limits only each pair's sum, to `2 * quant_max`.
    Large weights are rare, so `is_paired` allows a much smaller scale.
    """
    max_abs = np.abs(rows).max(axis=-1)
    if not is_paired:
        return max_abs / quant_max
    return np.maximum(max_abs, np.abs(rows[..., ::2] + rows[..., 1::2]).max(axis=-1)) / (2 * quant_max - 1)


def _clamp_scales(scales: np.ndarray, bias: np.ndarray, qparams: QuantizationParameters | None) -> np.ndarray:
    """Raise the scales of near-zero channels, whose int32 bias would overflow with the input's `qparams`."""
    min_scales = np.abs(bias) / (qparams.scale * MAX_INTEGER_BIAS) if qparams else 0
    return np.maximum(np.maximum(scales, min_scales), 1e-12).astype(np.float32)


def _share_scale(scales: np.ndarray, is_per_tensor: bool) -> np.ndarray:
    return np.full_like(scales, scales.max()) if is_per_tensor else scales


def _quantize_rows(rows: np.ndarray, scales: np.ndarray, quant_max: int, bits: int) -> np.ndarray:
    return np.clip(np.rint(rows / scales[..., None]), _get_quant_min(quant_max, bits), quant_max)


def _compute_squared_errors(rows: np.ndarray, scales: np.ndarray, quant_max: int, bits: int) -> np.ndarray:
    return np.square(_quantize_rows(rows, scales, quant_max, bits) * scales[..., None] - rows)


def quantize_round_to_nearest(
    weight: np.ndarray,
    bias: np.ndarray,
    quant_max: int,
    bits: int = 8,
    input_qparams: QuantizationParameters | None = None,
    scales: np.ndarray | None = None,
    is_paired: bool = False,
    is_per_tensor: bool = False,
) -> LayerWeights:
    """`scales` defaults to the smallest scales that clip no weight."""
    rows = weight.reshape(len(weight), -1)
    scales = _compute_max_abs_scales(rows, quant_max, is_paired) if scales is None else scales
    scales = _share_scale(_clamp_scales(scales, bias, input_qparams), is_per_tensor)
    quantized = _quantize_rows(rows, scales, 2 * quant_max - 1 if is_paired else quant_max, bits)
    return LayerWeights(quantized.astype(np.int8).reshape(weight.shape), bias, scales, bits)


def recover_scales(weight: np.ndarray, quant_max: int, bits: int, is_per_tensor: bool = False) -> np.ndarray:
    """Return the scales of a fake-quantized `weight`, by trying each integer as a row's largest magnitude."""
    if is_per_tensor:
        return recover_scales(weight.reshape(1, -1), quant_max, bits).repeat(len(weight))
    rows = weight.reshape(len(weight), -1)
    max_abs = np.maximum(np.abs(rows).max(axis=1), 1e-12)
    scales, unresolved = max_abs / quant_max, np.arange(len(rows))
    for magnitude in range(-_get_quant_min(quant_max, bits), 0, -1):
        candidates = max_abs[unresolved] / magnitude
        errors = _compute_squared_errors(rows[unresolved], candidates, quant_max, bits)
        is_exact = errors.max(axis=1) < np.square(candidates * 1e-3)
        scales[unresolved[is_exact]] = candidates[is_exact]
        if not len(unresolved := unresolved[~is_exact]):
            break
    return scales


def quantize_gptq(
    matrix: np.ndarray,
    bias: np.ndarray,
    hessian: np.ndarray,
    nonzero: np.ndarray,
    quant_max: int,
    bits: int = 8,
    input_qparams: QuantizationParameters | None = None,
    is_paired: bool = False,
    is_per_tensor: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the quantized values and scales of `matrix`, whose shape is (groups, outputs, columns).

    Each column compensates for the errors e of the earlier ones. With `hessian` = R Rᵀ and R upper
    triangular, the output error is |e R|², whose j-th term depends only on the first j columns, so no
    inverse is needed.
    """
    diagonal = np.einsum("gii->gi", hessian)
    scales = _share_scale(_compute_max_abs_scales(matrix, quant_max, is_paired), is_per_tensor)
    quant_max = 2 * quant_max - 1 if is_paired else quant_max
    if not is_paired:
        scales = _search_clipped_scales(matrix, scales, diagonal, quant_max, bits, is_per_tensor)
    scales = _share_scale(_clamp_scales(scales, bias.reshape(scales.shape), input_qparams), is_per_tensor)
    order = np.argsort(-diagonal.sum(axis=0), kind="stable")
    factor = factor_cholesky(hessian.take(order[::-1], 1).take(order[::-1], 2))[:, ::-1, ::-1]
    feedback = np.ascontiguousarray((factor / np.einsum("gii->gi", factor)[:, None, :]).mT)

    targets = np.ascontiguousarray((matrix / scales[..., None]).mT[:, order])
    mask = np.ascontiguousarray(nonzero.mT[:, order])
    errors, quantized = np.empty_like(targets), np.zeros_like(targets)
    inverse_order, quant_min = np.argsort(order), _get_quant_min(quant_max, bits)
    for start in range(0, len(order), GPTQ_BLOCK_SIZE):
        stop = min(start + GPTQ_BLOCK_SIZE, len(order))
        block_targets = targets[:, start:stop] + feedback[:, start:stop, :start] @ errors[:, :start]
        for column in range(start, stop):
            correction = feedback[:, column, None, start:column] @ errors[:, start:column]
            values = np.rint(block_targets[:, column - start] + correction[:, 0]).clip(quant_min, quant_max)
            if is_paired and (pair := inverse_order[order[column] ^ 1]) < column:
                values = values.clip(-quant_max - 1 - quantized[:, pair], quant_max + 1 - quantized[:, pair])
            quantized[:, column] = values * mask[:, column]
            errors[:, column] = targets[:, column] - quantized[:, column]
    return quantized.astype(np.int8)[:, inverse_order].mT, scales.ravel()


def _search_clipped_scales(
    matrix: np.ndarray,
    max_scales: np.ndarray,
    hessian_diagonal: np.ndarray,
    quant_max: int,
    bits: int,
    is_per_tensor: bool,
) -> np.ndarray:
    """Return the fraction of each of `max_scales` that minimizes the Hessian-weighted squared error."""
    max_scales = np.maximum(max_scales, 1e-12)
    ratios = np.array([1, 0.93, 0.85, 0.75] if bits == 8 else np.linspace(1, 0.3, 15), np.float32)
    errors = (_compute_squared_errors(matrix, max_scales * ratio, quant_max, bits) for ratio in ratios)
    costs = [(error @ hessian_diagonal[..., None])[..., 0] for error in errors]
    return max_scales * ratios[np.argmin(np.sum(costs, axis=(1, 2)) if is_per_tensor else costs, axis=0)]
