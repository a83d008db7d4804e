"""A convolution or dense layer as a matrix product, independent of framework and file format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

OutputPositions = tuple[np.ndarray, ...]
"""One index array for each output axis except the channel axis."""


@dataclass(frozen=True)
class LayerGeometry:
    """How a layer reads its input. The spatial tuples are empty for a dense layer."""

    kernel: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    groups: int = 1
    channel_axis: int = -1

    def with_same_padding(self, sizes: Sequence[int], extra_first: bool = False) -> LayerGeometry:
        """Return this geometry with SAME padding for an input of spatial `sizes`."""
        axes = zip(sizes, self.kernel, self.strides, self.dilations, strict=True)
        totals = [
            max((-(-size // stride) - 1) * stride + dilation * (kernel - 1) + 1 - size, 0)
            for size, kernel, stride, dilation in axes
        ]
        padding = tuple((before := (total + extra_first) // 2, total - before) for total in totals)
        return replace(self, padding=padding)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the output shape without its channel axis."""
        sizes = tuple(np.delete(input_shape, self.channel_axis))
        if not self.kernel:
            return sizes
        axes = zip(sizes[1:], self.kernel, self.strides, self.dilations, self.padding, strict=True)
        spatial_sizes = (
            (size + sum(padding) - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, dilation, padding in axes
        )
        return (sizes[0], *spatial_sizes)

    def extract_patches(self, inputs: np.ndarray, positions: OutputPositions) -> np.ndarray:
        """Return the receptive fields of `positions`, as (groups, positions, columns).

        Columns run over kernel offsets, then channels: the order of `LinearLayer.weight`.
        """
        values = np.moveaxis(inputs, self.channel_axis, -1)
        if not self.kernel:
            return values[positions][None]
        if np.any(self.padding):
            values = np.pad(values, ((0, 0), *self.padding, (0, 0)))
        offsets = np.indices(self.kernel).reshape(len(self.kernel), -1)
        axes = zip(positions[1:], self.strides, offsets, self.dilations, strict=True)
        indices = [index[:, None] * stride + offset * dilation for index, stride, offset, dilation in axes]
        patches = values[(positions[0][:, None], *indices)]
        grouped = patches.reshape(*patches.shape[:2], self.groups, -1).transpose(2, 0, 1, 3)
        return grouped.reshape(self.groups, len(patches), -1)

    def gather_outputs(self, outputs: np.ndarray, positions: OutputPositions) -> np.ndarray:
        """Return the values of `outputs` at `positions`, as (groups, positions, outputs per group)."""
        values = np.moveaxis(outputs, self.channel_axis, -1)[positions]
        return values.reshape(len(values), self.groups, -1).transpose(1, 0, 2)


@dataclass(frozen=True)
class LinearLayer:
    weight: np.ndarray
    """(outputs, *kernel, inputs per group)."""
    bias: np.ndarray
    """Zeros if the layer has none."""
    geometry: LayerGeometry
    is_tied: bool = False
    """Whether a node that is not a layer, such as an embedding lookup, uses the same weight."""

    @property
    def matrix(self) -> np.ndarray:
        """The weight as (groups, outputs per group, columns)."""
        groups = self.geometry.groups
        return self.weight.reshape(groups, len(self.weight) // groups, -1)

    @property
    def input_channel_count(self) -> int:
        return self.weight.shape[-1] * self.geometry.groups

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.geometry.groups == len(self.weight) and self.weight.shape[-1] == 1

    def broadcast_input_channels(self, values: np.ndarray) -> np.ndarray:
        """Tile one value per input channel so that it broadcasts against `matrix`."""
        grouped = values.reshape(self.geometry.groups, 1, -1)
        return np.tile(grouped, self.matrix.shape[-1] // grouped.shape[-1])
