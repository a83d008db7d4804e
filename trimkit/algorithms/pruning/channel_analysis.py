"""The statistics and rankings of a model's channel groups, for framework models and files alike."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.pruning.channel_ranking import (
    DEFAULT_SETTINGS,
    ChannelCovariance,
    ChannelGroup,
    ChannelRanking,
    CovarianceSettings,
    PatchCovariance,
    PrunableLayer,
    rank_channels,
)
from trimkit.core.errors import InputError
from trimkit.core.parallel import parallel_map

NO_CHANNELS_MESSAGE = (
    "the model has no channels that can be removed: each is a model output, matches `exclude`, "
    "or feeds a layer that requires a fixed width."
)


class NoPrunableChannelsError(InputError):
    def __init__(self, message: str = NO_CHANNELS_MESSAGE) -> None:
        super().__init__(message)


class ChannelAnalysis:
    def __init__(
        self,
        layers: Mapping[str, PrunableLayer],
        groups: Sequence[ChannelGroup],
        settings: CovarianceSettings = DEFAULT_SETTINGS,
    ) -> None:
        self.consumers = {name: layers[name] for group in groups for name in group.inputs}
        self._channel_covariances = [
            {
                name: ChannelCovariance(layers[name], indices, settings, is_blockwise=group.has_heads)
                for name, indices in group.inputs.items()
            }
            for group in groups
        ]
        self._patch_covariances = {
            name: PatchCovariance(layer, settings)
            for name, layer in self.consumers.items()
            if PatchCovariance.supports_layer(layer, settings)
        }

    def add_inputs(self, name: str, inputs: np.ndarray, rng: np.random.Generator) -> None:
        """Add a channels-last batch of a consumer's inputs."""
        for covariance in self._list_covariances(name):
            covariance.add_batch(inputs, rng)
        if name in self._patch_covariances:
            self._patch_covariances[name].add_batch(inputs, rng)

    def add_patches(
        self, name: str, patches: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Add rows of a consumer's receptive fields, each with a weight."""
        for covariance in self._list_covariances(name):
            channel_count = covariance.consumer.layer.weight.shape[-1]
            covariance.add_batch(patches.reshape(len(patches), -1, channel_count), rng, weights)
        if name in self._patch_covariances:
            self._patch_covariances[name].add_rows(patches, weights)

    def _list_covariances(self, name: str) -> list[ChannelCovariance]:
        return [covariances[name] for covariances in self._channel_covariances if name in covariances]

    @cached_property
    def rankings(self) -> list[ChannelRanking]:
        """By group. Add no inputs after reading this."""
        return list(parallel_map(rank_channels, self._channel_covariances))

    def select_removed_channels(self, widths: Sequence[int]) -> list[np.ndarray]:
        pairs = zip(self.rankings, widths, strict=True)
        return [ranking.order[: len(ranking.order) - width] for ranking, width in pairs]

    def build_probe_layers(self, group: int, count: int) -> dict[str, LinearLayer]:
        """Return the consumers of `group` with `count` channels eliminated, approximating a refit."""
        channels = self.rankings[group].order[:count]
        return {
            name: self._patch_covariances[name].eliminate_channels(covariance.indices[channels])
            if name in self._patch_covariances
            else covariance.eliminate_channels(covariance.consumer.layer, channels)
            for name, covariance in self._channel_covariances[group].items()
        }

    def eliminate_channels(
        self, removed: Sequence[np.ndarray], is_sparse: bool = False
    ) -> dict[str, LinearLayer]:
        """Return the compensated consumers. `removed` holds the channel indices of each group."""
        layers: dict[str, LinearLayer] = {}
        for covariances, channels in zip(self._channel_covariances, removed, strict=True):
            for name, covariance in covariances.items() if len(channels) else ():
                layer = covariance.eliminate_channels(layers.get(name, covariance.consumer.layer), channels)
                if is_sparse:
                    layer.weight[covariance.consumer.layer.weight == 0] = 0
                layers[name] = layer
        return layers


def filter_valid_groups[Group](groups: list[Group], is_valid: Callable[[list[Group]], bool]) -> list[Group]:
    """Return the `groups` that pass `is_valid`, by bisection."""
    if not groups or is_valid(groups):
        return groups
    if not (half := len(groups) // 2):
        return []
    return filter_valid_groups(groups[:half], is_valid) + filter_valid_groups(groups[half:], is_valid)


def select_trial_channels(groups: Sequence[ChannelGroup]) -> list[np.ndarray]:
    """Return a few random channels of each group, with which to verify that it can be pruned."""
    rng = np.random.default_rng(0)
    return [rng.permutation(group.width)[: max(1, group.width // 8)] for group in groups]
