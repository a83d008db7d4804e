"""Access to a trainable model's prunable weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.pruning.magnitude import Kernel, PruningMasks


class Variable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def numpy(self) -> np.ndarray:
        """Return a copy of the value."""

    def assign(self, value: np.ndarray, /) -> object: ...


@dataclass(frozen=True)
class AffineLayerVariables[V: Variable = Variable]:
    """The variables of a layer whose output channels each have their own weights and bias."""

    weight: V
    bias: V | None
    channel_axis: int
    """The axis of `weight` that indexes the output channels."""

    @property
    def width(self) -> int:
        return self.weight.shape[self.channel_axis]

    def broadcast_channels(self, values: np.ndarray) -> list[tuple[V, np.ndarray]]:
        """Return each variable with the per-channel `values`, reshaped to broadcast against it."""
        trailing_axes = (1,) * (len(self.weight.shape) - 1 - self.channel_axis)
        values = values.astype(np.float32)
        pairs = [(self.weight, values.reshape(-1, *trailing_axes))]
        return pairs if self.bias is None else [*pairs, (self.bias, values)]


class KernelAdapter[M: FloatModel = FloatModel](Protocol):
    def merge_weights(self, model: M) -> M:
        """Return an equivalent model whose layers store the kernels that they apply. May modify `model`.

        This removes weight normalization, spectral normalization, low-rank adapters and the like.
        """

    def get_kernels(self, model: M) -> dict[str, Kernel]:
        """Return copies of the convolution, dense, attention and recurrent kernels, by layer name."""

    def set_kernels(self, model: M, weights: Mapping[str, np.ndarray]) -> None:
        """Replace the kernels named in `weights`, which uses the layout of `get_kernels`."""

    def get_affine_layers(self, model: M) -> Mapping[str, AffineLayerVariables[Any]]:
        """Return the convolution, dense and normalization layers. Their names match `get_kernels`."""

    def compute_masks(self, model: M, zero_counts: Mapping[str, int]) -> PruningMasks:
        """Return masks that zero the `zero_counts[name]` smallest-magnitude weights of each kernel."""
