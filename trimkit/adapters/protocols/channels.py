"""Layer access and channel removal for structured pruning."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.pruning.channel_ranking import ChannelGroup, PrunableLayer, RemovedChannels
from trimkit.core.signature import InputArrays


class LayerView(Protocol):
    layers: dict[str, PrunableLayer]
    """The convolution and dense layers that run once, in execution order, with their initial weights.

    The names match those of `KernelAdapter`.
    """

    def record_inputs(self, names: Collection[str], batch: InputArrays) -> dict[str, np.ndarray]:
        """Run the model up to the last layer in `names`, and return those layers' inputs, channels-last."""

    def set_weights(self, name: str, layer: LinearLayer) -> None:
        """Replace a layer's weight, and its bias if it has one."""


class LayerViewAdapter[M: FloatModel = FloatModel](Protocol):
    def create_layer_view(self, model: M) -> LayerView: ...


class ChannelAdapter[M: FloatModel = FloatModel](Protocol):
    def find_channel_groups(self, model: M) -> list[ChannelGroup]:
        """Return candidate groups of removable channels. The caller verifies each group."""

    def remove_channels(self, model: M, removed: RemovedChannels) -> M:
        """Return a copy of `model` without the `removed` channels."""


class HeadCounts(NamedTuple):
    original: int
    kept: int


class AttentionAdapter[M: FloatModel = FloatModel](Protocol):
    def is_transformer(self, model: M) -> bool:
        """Return whether `model` has attention, and most of its weights in dense layers."""

    def replace_layers(
        self, model: M, layers: Mapping[str, LinearLayer], head_counts: Mapping[str, HeadCounts]
    ) -> M:
        """Return a copy of `model` with dense `layers` of any shape. `head_counts` is by projection layer."""
