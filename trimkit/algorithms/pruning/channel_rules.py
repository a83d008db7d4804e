"""How operators move channels, and the interface through which a file format removes channels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.quantization.graph import GraphNode, ModelGraph

Shapes = Mapping[str, tuple[int, ...]]
"""The traced shape of each computed tensor."""


@dataclass(frozen=True)
class Elementwise:
    """Combines its inputs and constants with NumPy broadcasting."""


@dataclass(frozen=True)
class ShapeQuery:
    """Reads no values."""


@dataclass(frozen=True)
class Reshape:
    """Keeps the order of the elements."""


@dataclass(frozen=True)
class Transpose:
    permutation: Sequence[int]


@dataclass(frozen=True)
class Mixing:
    """Combines the positions along `axes`, as softmax and pooling do. It may drop all of these axes."""

    axes: Sequence[int]


@dataclass(frozen=True)
class Indexing:
    """Selects positions. It may drop axes of size 1."""

    ranges: Sequence[Mapping[int, slice]]
    """For each output, the contiguous range on each axis that has a constant one."""
    mixed_axes: Sequence[int] = ()
    """The axes with any other selection."""


@dataclass(frozen=True)
class Padding:
    """Pads with a constant."""

    amounts: Sequence[Sequence[int]]
    """Before and after, for each axis."""


@dataclass(frozen=True)
class Concatenation:
    operands: Sequence[str]
    axis: int


@dataclass(frozen=True)
class MatrixProduct:
    """Of two computed tensors."""

    operands: Sequence[str]
    is_transposed: tuple[bool, bool] = (False, False)


type ChannelRule = (
    Elementwise
    | ShapeQuery
    | Reshape
    | Transpose
    | Mixing
    | Indexing
    | Padding
    | Concatenation
    | MatrixProduct
)
"""A rule without operands applies to the node's first input."""


class ChannelMask(NamedTuple):
    """The positions that a tensor keeps along one axis."""

    axis: int
    """Negative, so that it also applies to an operand that is broadcast."""
    is_kept: np.ndarray

    @property
    def kept_count(self) -> int:
        return int(self.is_kept.sum())

    def map_index(self, index: int) -> int:
        """Return the new value of an index or a slice bound."""
        return int(self.is_kept[:index].sum())

    def map_padding(self, amounts: np.ndarray) -> np.ndarray:
        """Return the (before, after) `amounts` of each axis that produce the masked tensor."""
        mapped, (before, after) = amounts.copy(), amounts[self.axis]
        mapped[self.axis] = self.map_index(before), self.is_kept[len(self.is_kept) - after :].sum()
        return mapped

    def slice_operand(self, values: np.ndarray) -> np.ndarray:
        """Return a constant operand of an elementwise operator without the removed positions."""
        is_broadcast = values.ndim < -self.axis or values.shape[self.axis] == 1
        return values if is_broadcast else values.compress(self.is_kept, self.axis)


@dataclass(frozen=True)
class GraphEdit:
    nodes: Sequence[GraphNode]
    """The nodes that remain."""
    layers: dict[str, LinearLayer]
    """The layers that remain, at their new sizes."""
    masks: Mapping[str, ChannelMask]
    """By name, for each tensor that loses channels."""
    branch_constants: Mapping[str, np.ndarray]
    """By the name of a residual addition, the vector that replaces its removed input."""


class GraphSlicer[Graph: ModelGraph = ModelGraph](Protocol):
    def get_channel_rule(self, graph: Graph, node: GraphNode, shapes: Shapes) -> ChannelRule | None:
        """Return the rule of a node other than a layer, or None if its inputs must keep their channels."""

    def apply_edit(self, graph: Graph, edit: GraphEdit) -> Graph:
        """Return an edited copy of `graph`."""
