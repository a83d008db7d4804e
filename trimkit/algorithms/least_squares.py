"""Least-squares refitting of one layer, for both quantization and pruning."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trimkit.algorithms.layer import LinearLayer, OutputPositions
from trimkit.algorithms.linear_algebra import solve_cholesky, solve_masked
from trimkit.core.parallel import parallel_map


@dataclass(frozen=True)
class LeastSquaresTuning:
    damping: float = 0.01
    """Added to the Hessian's diagonal, as a fraction of its mean."""
    rows_per_column: int = 32
    """Output positions to sample for each weight column, but at least `min_row_count` in total."""
    min_row_count: int = 16_000
    max_gram_size: int = 6144**2
    """A layer whose input covariance has more entries gets only a bias correction, to bound the memory."""


DEFAULT_TUNING = LeastSquaresTuning()
BATCH_ROW_COUNT = 6000


class LeastSquaresSolver:
    """Accumulates a layer's inputs and output errors, and solves for the weights that minimize the errors.

    Errors within one image are correlated, so even many rows can overfit. The rows are therefore summed in
    two halves from different samples, and the update is shrunk according to their disagreement.
    """

    def __init__(
        self, layer: LinearLayer, sample_count: int, tuning: LeastSquaresTuning = DEFAULT_TUNING
    ) -> None:
        group_count, output_count, column_count = layer.matrix.shape
        self.layer, self._damping = layer, tuning.damping
        self.row_count = self._accumulated_row_count = 0
        target_row_count = max(tuning.rows_per_column * column_count, tuning.min_row_count)
        self._rows_per_sample = math.ceil(target_row_count / sample_count)
        self._rng = np.random.default_rng(0)
        self._origin: np.ndarray | None = None
        self._input_sums = np.zeros((2, group_count, column_count))
        self._error_sums = np.zeros((2, group_count, output_count))
        self.has_covariance = group_count * column_count**2 <= tuning.max_gram_size
        """Whether `hessian` and `solve` are available. `compute_bias` always is."""
        column_count *= self.has_covariance
        self._gram = np.zeros((group_count, column_count, column_count), np.float32)
        self._cross_products = np.zeros((2, group_count, output_count, column_count), np.float32)
        self._pending: list[tuple[np.ndarray | None, ...]] = []

    def sample_positions(self, inputs: np.ndarray, sample_count: int) -> OutputPositions:
        """Return random output positions for `inputs`, which holds `sample_count` samples."""
        shape = self.layer.geometry.compute_output_shape(inputs.shape)
        count = math.prod(shape)
        indices = self._rng.choice(count, min(count, self._rows_per_sample * sample_count), replace=False)
        return np.unravel_index(np.sort(indices), shape)

    def add_errors(
        self, patches: np.ndarray, errors: np.ndarray | None, input_errors: np.ndarray | None = None
    ) -> None:
        """`errors` is the target output minus the current one, as (groups, positions, outputs).

        `input_errors`, shaped as `patches`, adds the error that the layer makes from them.
        """
        if self._origin is None:
            # Sums about a point near the mean keep their precision in float32.
            self._origin = patches.mean(axis=1, keepdims=True)
        self._pending.append((patches - self._origin, errors, input_errors))
        self.row_count += patches.shape[1]
        if not self.has_covariance or self.row_count >= self._accumulated_row_count + BATCH_ROW_COUNT:
            self._accumulate()

    def add_outputs(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        """Add a batch of inputs and target outputs, both in the layer's layout."""
        geometry = self.layer.geometry
        positions = self.sample_positions(inputs, len(inputs))
        patches = geometry.extract_patches(inputs, positions)
        bias = self.layer.bias.reshape(geometry.groups, 1, -1)
        targets = geometry.gather_outputs(targets, positions) - bias
        self.add_errors(patches, targets - patches @ self.layer.matrix.mT)

    def _accumulate(self) -> None:
        if self._pending:
            operands = (
                [None, None] if parts[0] is None else np.array_split(np.concatenate(parts, axis=1), 2, 1)
                for parts in zip(*self._pending, strict=True)
            )
            halves = list(zip(range(2), *operands, strict=True))
            self._pending, self._accumulated_row_count = [], self.row_count
            for gram in parallel_map(lambda half: self._add_half(*half), halves):
                self._gram += gram

    def _add_half(
        self, half: int, patches: np.ndarray, errors: np.ndarray | None, input_errors: np.ndarray | None
    ) -> np.ndarray:
        matrix, row_count = self.layer.matrix, patches.shape[1]
        _, output_count, column_count = matrix.shape
        # The cross product is matrix @ input_errors.mT @ patches, in the order with fewer operations.
        is_right_first = column_count * (row_count + output_count) < 2 * row_count * output_count
        self._input_sums[half] += patches.sum(axis=1)
        if input_errors is not None and errors is None and (is_right_first or not self.has_covariance):
            self._error_sums[half] += np.matvec(matrix, input_errors.sum(axis=1))
            if self.has_covariance:
                self._cross_products[half] += matrix @ (input_errors.mT @ patches)
        else:
            if input_errors is not None:
                errors = input_errors @ matrix.mT + (0 if errors is None else errors)
            assert errors is not None
            self._error_sums[half] += errors.sum(axis=1)
            if self.has_covariance:
                self._cross_products[half] += errors.mT @ patches
        return patches.mT @ patches if self.has_covariance else self._gram

    @property
    def _mean_offset(self) -> np.ndarray:
        """The mean input, relative to `_origin`."""
        return self._input_sums.sum(axis=0) / self.row_count

    @cached_property
    def hessian(self) -> np.ndarray:
        """The input covariance, damped more if there are few rows. Add no rows after this or `solve`."""
        return self._compute_hessian(is_centered=True)

    def _compute_hessian(self, is_centered: bool) -> np.ndarray:
        self._accumulate()
        assert self._origin is not None
        mean = self._mean_offset.astype(np.float32)
        hessian = self._gram / self.row_count - mean[:, :, None] * mean[:, None, :]
        if not is_centered:
            mean = mean + self._origin[:, 0]
            hessian += mean[:, :, None] * mean[:, None, :]
        diagonal = np.einsum("gii->gi", hessian)
        np.maximum(diagonal, 0, out=diagonal)
        damping = self._damping + diagonal.shape[1] / self.row_count
        diagonal += damping * diagonal.mean(axis=1, keepdims=True) + 1e-12
        return hessian

    def solve(self, mask: np.ndarray | None = None, is_centered: bool = True) -> LinearLayer:
        """Return the refitted layer. Weights outside `mask` stay fixed, as does the bias if not centered."""
        hessian, layer = self.hessian if is_centered else self._compute_hessian(is_centered), self.layer
        assert self._origin is not None
        mean_input = self._mean_offset if is_centered else -self._origin[:, 0]
        halves = self._cross_products - (self._error_sums[..., None] * mean_input[:, None]).astype(np.float32)
        if is_centered:
            mean_error = self._error_sums.sum(axis=0) / self.row_count
            offsets = self._input_sums - self._input_sums.mean(axis=0)
            halves -= (mean_error[..., None] * offsets[:, :, None, :]).astype(np.float32)
        # The sum of the halves gives the update. Their difference gives the update that noise alone would.
        targets = np.concatenate([halves[0] + halves[1], halves[0] - halves[1]], axis=1)
        targets /= np.float32(self.row_count)
        if mask is not None:
            updates = solve_masked(hessian, targets, np.tile(mask.reshape(halves[0].shape), (1, 2, 1)))
        elif len(hessian) == 1:
            updates = solve_cholesky(hessian[0], targets[0])[None]
        else:
            updates = np.linalg.solve(hessian, targets.mT).mT
        reduction, noise_reduction = np.split((updates * targets).sum(axis=-1, keepdims=True), 2, axis=1)
        update = np.split(updates, 2, axis=1)[0] * _compute_shrinkage(reduction, noise_reduction)
        weight = layer.weight + update.reshape(layer.weight.shape).astype(np.float32)
        return replace(layer, weight=weight, bias=self.compute_bias(weight) if is_centered else layer.bias)

    def compute_bias(self, weight: np.ndarray) -> np.ndarray:
        """Return the bias that cancels the mean output error of `weight`."""
        self._accumulate()
        assert self._origin is not None
        mean_input = self._mean_offset + self._origin[:, 0]
        update = weight.reshape(self.layer.matrix.shape) - self.layer.matrix
        first, second = self._error_sums / self.row_count
        shrinkage = _compute_shrinkage(np.square(first + second).sum(), np.square(first - second).sum())
        correction = (first + second) * shrinkage - np.einsum("goc,gc->go", update, mean_input)
        return (self.layer.bias + correction.ravel()).astype(np.float32)


def _compute_shrinkage(reduction: np.ndarray, noise_reduction: np.ndarray) -> np.ndarray:
    """Return the fraction of an update to apply, given its error reduction and that of fitting noise."""
    return np.clip(1 - noise_reduction / np.maximum(reduction, 1e-30), 0, 1)
