"""Ranks channels by the error that remains after linearly predicting them from the other channels."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from trimkit.algorithms.layer import LinearLayer

ChannelUses = dict[tuple[str, str], list[int]]
"""One channel's indices, by "outputs" or "inputs" and layer name."""


@dataclass(frozen=True)
class CovarianceSettings:
    """Regularization and cost limits of the input covariance estimates."""

    damping: float = 1e-3
    """Added to the diagonal, relative to the mean variance."""
    max_rows_per_batch: int = 8192
    max_patch_size: int = 1200
    max_float64_size: int = 1200
    """Larger covariance matrices are float32, which halves the time of their factorizations."""


DEFAULT_SETTINGS = CovarianceSettings()


@dataclass(frozen=True)
class PrunableLayer:
    """A convolution or dense layer in a model. Its geometry is channels-last."""

    layer: LinearLayer
    position_count: int
    """Output positions per sample."""
    has_bias: bool
    channel_scale: np.ndarray
    """The per-channel multiplier of a following BatchNorm, or ones."""


@dataclass(frozen=True)
class ChannelGroup:
    """Channels that several layers share, so that they must be removed from all of them.

    Each array has one row per channel, with that channel's indices in the layer: several after a flatten.
    """

    width: int
    outputs: dict[str, np.ndarray]
    """Layers that produce the channels, or pass them through as BatchNorm and depthwise layers do."""
    inputs: dict[str, np.ndarray]
    """Layers that combine them into other channels."""

    @property
    def has_heads(self) -> bool:
        """Whether each channel is a block of features in every layer, as an attention head is."""
        return all(indices.shape[1] > 1 for indices in (*self.outputs.values(), *self.inputs.values()))

    @classmethod
    def from_uses(cls, channels: Iterable[ChannelUses]) -> list[ChannelGroup]:
        """Group the channels that the same layers use in the same way."""
        by_pattern = defaultdict(list)
        for uses in channels:
            by_pattern[frozenset((use, len(indices)) for use, indices in uses.items())].append(uses)
        groups = []
        for members in by_pattern.values():
            sides: dict[str, dict[str, np.ndarray]] = {"outputs": {}, "inputs": {}}
            for side, name in members[0]:
                sides[side][name] = np.array([sorted(uses[side, name]) for uses in members])
            groups.append(cls(len(members), **sides))
        return groups


@dataclass(frozen=True)
class RemovedChannels:
    """The output and input indices to remove, by layer name."""

    outputs: dict[str, np.ndarray]
    inputs: dict[str, np.ndarray]

    @classmethod
    def from_groups(cls, groups: Sequence[ChannelGroup], removed: Sequence[np.ndarray]) -> RemovedChannels:
        result = cls({}, {})
        for group, channels in zip(groups, removed, strict=True):
            for by_layer, members in ((result.outputs, group.outputs), (result.inputs, group.inputs)):
                for name, indices in members.items() if len(channels) else ():
                    by_layer[name] = np.union1d(by_layer.get(name, np.empty(0, int)), indices[channels])
        return result

    def slice_kernel(self, name: str, weight: np.ndarray) -> np.ndarray:
        """Return an outputs-first kernel without the removed indices."""
        return np.delete(np.delete(weight, self.outputs.get(name, []), 0), self.inputs.get(name, []), -1)


class _MomentAccumulator:
    def __init__(self, consumer: PrunableLayer, size: int, settings: CovarianceSettings) -> None:
        self.consumer, self.settings = consumer, settings
        self.dtype = np.dtype(np.float64 if size <= settings.max_float64_size else np.float32)
        self._row_count, self._total_weight = 0, 0.0
        self._origin, self._sum = np.zeros((2, size), self.dtype)
        self._products = np.zeros((size, size), self.dtype)

    def add_rows(self, rows: np.ndarray, weights: np.ndarray | None = None) -> None:
        if not self._row_count:
            # Sums about a point near the mean keep their precision in float32.
            self._origin = rows.mean(axis=0, dtype=self.dtype)
        scales = np.sqrt(np.ones(len(rows)) if weights is None else weights, dtype=self.dtype)
        scaled = (rows - self._origin) * scales[:, None]
        self._row_count += len(rows)
        self._total_weight += float(scales @ scales)
        self._sum += scales @ scaled
        self._products += scaled.T @ scaled

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean that a bias can absorb, and the damped second moments about it."""
        size = len(self._sum)
        if not self._row_count:
            return np.zeros(size, self.dtype), np.eye(size, dtype=self.dtype)
        offset = self._sum / self._total_weight
        mean, moments = self._origin + offset, self._products / self._total_weight
        moments -= np.outer(offset, offset)
        if not self.consumer.has_bias:
            moments += np.outer(mean, mean)
        damping = (self.settings.damping + size / self._row_count / 10) * np.trace(moments) / size
        moments.flat[:: size + 1] += max(damping, 0) + 1e-12
        return mean * self.consumer.has_bias, moments

    def _eliminate_columns(self, matrix: np.ndarray, removed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `matrix` with its `removed` columns predicted from the rest, and each row's bias shift."""
        mean, moments = self.compute_moments()
        kept = np.setdiff1d(np.arange(len(mean)), removed)
        kept_rows, updated = moments[kept], np.zeros_like(matrix)
        products = kept_rows.take(removed, 1) @ matrix.take(removed, 1).T
        factor = scipy.linalg.cho_factor(kept_rows.take(kept, 1).T, overwrite_a=True, check_finite=False)
        updated[:, kept] = matrix.take(kept, 1) + scipy.linalg.cho_solve(factor, products).T
        return updated, (matrix - updated) @ mean


class ChannelCovariance(_MomentAccumulator):
    """The covariance of a group's channels at one consumer's input. Without data, it is the identity."""

    def __init__(
        self,
        consumer: PrunableLayer,
        indices: np.ndarray,
        settings: CovarianceSettings = DEFAULT_SETTINGS,
        is_blockwise: bool = False,
    ) -> None:
        """A row of `indices` holds a channel at several positions, or a head's features if `is_blockwise`."""
        self.indices, self.block_size = indices, indices.shape[1] if is_blockwise else 1
        self._columns = indices.reshape(-1, 1).T if is_blockwise else indices.T
        super().__init__(consumer, self._columns.shape[1], settings)

    def _select_columns(self, values: np.ndarray) -> np.ndarray:
        return values.take(self._columns, -1).reshape(-1, self._columns.shape[1])

    def add_batch(
        self, inputs: np.ndarray, rng: np.random.Generator, weights: np.ndarray | None = None
    ) -> None:
        """`weights` has one value for each entry on the first axis of `inputs`."""
        rows = inputs.reshape(-1, inputs.shape[-1])
        weights = np.repeat(np.ones(len(inputs)) if weights is None else weights, len(rows) // len(inputs))
        max_rows = math.ceil(self.settings.max_rows_per_batch / len(self._columns))
        if len(rows) > max_rows:
            selected = rng.choice(len(rows), max_rows, replace=False)
            rows, weights = rows[selected], weights[selected]
        self.add_rows(self._select_columns(rows), np.repeat(weights, len(self._columns)))

    def compute_weight_rows(self) -> np.ndarray:
        weight, channel_scale = self.consumer.layer.weight, self.consumer.channel_scale
        scaled = weight.reshape(len(weight), -1, weight.shape[-1]) * channel_scale[:, None, None]
        return self._select_columns(scaled).astype(self.dtype)

    def eliminate_channels(self, layer: LinearLayer, removed: np.ndarray) -> LinearLayer:
        """Zero the weights of the `removed` channels, and compensate by linear prediction from the rest."""
        matrix = self._select_columns(layer.weight)
        updated, shifts = self._eliminate_columns(matrix, _expand_blocks(removed, self.block_size))
        weight = layer.weight.copy()
        weight[..., self._columns] = updated.reshape(*weight.shape[:-1], *self._columns.shape)
        bias = layer.bias + shifts.reshape(len(weight), -1).sum(axis=1)
        return replace(layer, weight=weight, bias=bias.astype(np.float32))


class PatchCovariance(_MomentAccumulator):
    """The covariance of a convolution's input patches, so that spatial neighbors also predict a channel."""

    def __init__(self, consumer: PrunableLayer, settings: CovarianceSettings = DEFAULT_SETTINGS) -> None:
        super().__init__(consumer, consumer.layer.matrix.shape[-1], settings)

    @staticmethod
    def supports_layer(consumer: PrunableLayer, settings: CovarianceSettings = DEFAULT_SETTINGS) -> bool:
        return consumer.layer.weight.shape[-1] < consumer.layer.matrix.shape[-1] <= settings.max_patch_size

    def add_batch(self, inputs: np.ndarray, rng: np.random.Generator) -> None:
        geometry = self.consumer.layer.geometry
        shape = geometry.compute_output_shape(inputs.shape)
        count = math.prod(shape)
        flat_indices = rng.choice(count, min(count, self.settings.max_rows_per_batch // 4), replace=False)
        (patches,) = geometry.extract_patches(inputs, np.unravel_index(flat_indices, shape))
        self.add_rows(patches)

    def eliminate_channels(self, channels: np.ndarray) -> LinearLayer:
        layer = self.consumer.layer
        (matrix,) = layer.matrix
        is_removed = np.isin(np.arange(matrix.shape[1]) % layer.weight.shape[-1], channels)
        updated, shifts = self._eliminate_columns(matrix, np.flatnonzero(is_removed))
        bias = (layer.bias + shifts).astype(np.float32)
        return replace(layer, weight=updated.reshape(layer.weight.shape), bias=bias)


@dataclass(frozen=True)
class ChannelRanking:
    order: np.ndarray
    """Channel indices, least important first."""
    errors: np.ndarray
    """Entry n is the consumers' relative squared error after removing the first n channels."""

    def scale_errors(self, counts: Sequence[int], losses: Sequence[float]) -> np.ndarray:
        """Return `errors` as output errors, given the `losses` of removing ascending `counts` of channels."""
        ratios = np.maximum(losses, 1e-9) / np.maximum(self.errors[list(counts)], 1e-9)
        scales = np.exp(np.interp(np.arange(len(self.errors)), counts, np.log(ratios)))
        return np.maximum.accumulate(self.errors * scales)


def rank_channels(covariances: Mapping[str, ChannelCovariance]) -> ChannelRanking:
    """Repeatedly remove the lowest-error channels and compensate with the rest (Optimal Brain Surgeon)."""
    states = list(map(_SurgeonState, covariances.values()))
    width = len(next(iter(covariances.values())).indices)
    chunk_size = max(1, min(width * width // 16384, width // 16))
    remaining, order, errors = np.arange(width), [], [0.0]
    while len(remaining):
        costs = np.sum([state.compute_costs() for state in states], axis=0)
        removed, kept = np.split(np.argsort(costs, kind="stable"), [chunk_size])
        order += remaining[removed].tolist()
        errors += (errors[-1] + np.cumsum(np.maximum(costs[removed], 0))).tolist()
        remaining = remaining[kept]
        for state in states:
            state.remove_channels(removed, kept)
    return ChannelRanking(np.array(order), np.array(errors))


def _expand_blocks(channels: np.ndarray, block_size: int) -> np.ndarray:
    return (channels[:, None] * block_size + np.arange(block_size)).ravel()


class _SurgeonState:
    """One consumer's inverse Hessian and compensated weights, with one row per remaining feature."""

    def __init__(self, covariance: ChannelCovariance) -> None:
        moments, rows = covariance.compute_moments()[1], covariance.compute_weight_rows()
        if len(rows) > rows.shape[1]:
            rows = np.linalg.qr(rows, "r")  # The errors depend only on the Gram matrix of the rows.
        self._weights = np.ascontiguousarray(rows.T) / math.sqrt(max(np.vdot(rows @ moments, rows), 1e-30))
        self._inverse = np.ascontiguousarray(scipy.linalg.inv(moments, check_finite=False, assume_a="pos"))
        self._block_size = covariance.block_size

    def compute_costs(self) -> np.ndarray:
        if (size := self._block_size) == 1:
            return np.vecdot(self._weights, self._weights) / np.diag(self._inverse)
        count = len(self._weights) // size
        blocks = np.einsum("aiaj->aij", self._inverse.reshape(count, size, count, size))
        weights = self._weights.reshape(count, size, -1)
        return (np.linalg.solve(blocks, weights) * weights).sum(axis=(1, 2))

    def remove_channels(self, removed: np.ndarray, kept: np.ndarray) -> None:
        """Apply the Schur complement."""
        removed, kept = (_expand_blocks(channels, self._block_size) for channels in (removed, kept))
        kept_rows = self._inverse[kept]
        cross = kept_rows.take(removed, 1)
        transfer = cross @ np.linalg.inv(self._inverse[np.ix_(removed, removed)])
        self._inverse = kept_rows.take(kept, 1)
        self._inverse -= transfer @ cross.T
        self._weights = self._weights[kept] - transfer @ self._weights[removed]
