"""Solvers for positive definite systems. SciPy is imported on use, since round-to-nearest needs none."""

import numpy as np

from trimkit.core.parallel import parallel_map

BLOCK_SIZE = 192


def factor_cholesky(matrices: np.ndarray) -> np.ndarray:
    """Return the lower factors, and overwrite `matrices`.

    NumPy is fast on many small matrices, but computes in float64, which is slow for one large one.
    """
    from scipy.linalg import cholesky

    if len(matrices) > 1:
        return np.linalg.cholesky(matrices)
    return cholesky(matrices[0].T, overwrite_a=True, check_finite=False).T[None]


def solve_cholesky(hessian: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return `targets` @ inverse(`hessian`). SciPy's solver would hold the GIL, and so use one core."""
    from scipy.linalg.lapack import dtrtri

    (lower,) = factor_cholesky(hessian[None].copy())
    blocks = [slice(start, start + BLOCK_SIZE) for start in range(0, len(lower), BLOCK_SIZE)]
    inverses = [dtrtri(lower[x, x], lower=True)[0].astype(lower.dtype) for x in blocks]

    def solve_rows(rows: np.ndarray) -> np.ndarray:
        rows = rows.copy()
        for block, inverse in zip(blocks, inverses, strict=True):
            known = slice(block.start)
            rows[:, block] = (rows[:, block] - rows[:, known] @ lower[block, known].T) @ inverse.T
        for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
            known = slice(block.stop, None)
            rows[:, block] = (rows[:, block] - rows[:, known] @ lower[known, block]) @ inverse
        return rows

    return np.concatenate(list(parallel_map(solve_rows, np.array_split(targets, 2))))


def solve_masked(hessian: np.ndarray, targets: np.ndarray, mask: np.ndarray, steps: int = 40) -> np.ndarray:
    """Run conjugate gradients on all rows at once, each within `mask`. A solve per row is much slower."""
    preconditioner = 1 / np.einsum("gii->gi", hessian)[:, None, :]
    solution, residual = np.zeros_like(targets), targets * mask
    direction = residual * preconditioner
    norm = (residual * direction).sum(axis=-1, keepdims=True)
    for _ in range(steps):
        product = (direction @ hessian) * mask
        step_size = norm / np.maximum((direction * product).sum(axis=-1, keepdims=True), 1e-30)
        solution += step_size * direction
        residual -= step_size * product
        preconditioned = residual * preconditioner
        previous_norm, norm = norm, (residual * preconditioned).sum(axis=-1, keepdims=True)
        direction = preconditioned + norm / np.maximum(previous_norm, 1e-30) * direction
    return solution
