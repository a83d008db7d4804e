"""Channel pruning: find removable channels, measure their sensitivity, remove them and refit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.layer_patterns import match_excluded_layers
from trimkit.algorithms.pruning.channel_allocation import WidthCost, allocate_widths
from trimkit.algorithms.pruning.channel_analysis import (
    NO_CHANNELS_MESSAGE,
    ChannelAnalysis,
    NoPrunableChannelsError,
    filter_valid_groups,
    select_trial_channels,
)
from trimkit.algorithms.pruning.channel_ranking import ChannelGroup, RemovedChannels
from trimkit.algorithms.pruning.magnitude import compute_row_scales
from trimkit.algorithms.training.losses import NUMPY_OPERATIONS, compute_total_loss
from trimkit.core import progress
from trimkit.data.dataset import Dataset
from trimkit.options.jobs import PruneJobOptions
from trimkit.options.training import PruneOptions
from trimkit.stages.job import Job
from trimkit.stages.prune.refit import load_prunable_model, refit_layers, sample_batches
from trimkit.stages.train.batches import predict_channels_last
from trimkit.stages.train.loop import is_pruned
from trimkit.stages.train.objective import TrainingObjective
from trimkit.stages.train.output_scaling import list_output_layer_names

PROBE_FRACTIONS = (0.25, 0.5, 0.75)


class ChannelPruner:
    """Analyzes a model once, and then creates pruned copies of any size."""

    def __init__(self, job: Job[PruneJobOptions], options: PruneOptions) -> None:
        self.job, self.model = job, load_prunable_model(job)
        self.view = job.adapter.layer_view.create_layer_view(self.model)
        layers = self.view.layers
        for name in layers.keys() & list_output_layer_names(job, self.model):
            # Each regression target counts equally in the ranking, whatever its unit.
            layers[name] = replace(
                layers[name], channel_scale=compute_row_scales(layers[name].layer.weight).ravel()
            )
        self.batches = sample_batches(job, self.model, layers)
        self.groups = self._find_removable_groups(options.exclude)
        self.cost = WidthCost(layers, self.groups, count_weights=options.target_bytes is not None)
        fine_tunes = options.epochs != 0 and options.target_bytes is None
        self.weight_cost = WidthCost(layers, self.groups, count_weights=True) if fine_tunes else None
        self.analysis = ChannelAnalysis(layers, self.groups)
        self._accumulate_covariances()
        self.sensitivities = self._measure_sensitivities()

    def select_widths(self, fraction: float) -> tuple[int, ...]:
        return tuple(allocate_widths(self.cost, self.sensitivities, fraction, self.weight_cost).tolist())

    def prune_to_widths(self, widths: Sequence[int], should_refit: bool = True) -> FloatModel:
        channels = self.analysis.select_removed_channels(widths)
        removed = RemovedChannels.from_groups(self.groups, channels)
        with self._override_weights(self.analysis.eliminate_channels(channels, is_pruned(self.job))):
            model = self.job.adapter.channels.remove_channels(self.model, removed)
        if should_refit:
            view = self.job.adapter.layer_view.create_layer_view(model)
            refit_layers(view, self.view, self.batches, removed, is_pruned(self.job))
        return model

    def _find_removable_groups(self, exclude: list[str]) -> list[ChannelGroup]:
        kernels = self.job.adapter.kernels.get_kernels(self.model).keys()
        excluded = match_excluded_layers(kernels, exclude) | (kernels - self.view.layers.keys())
        candidates = [
            group
            for group in self.job.adapter.channels.find_channel_groups(self.model)
            if group.width > 1
            and group.inputs
            and group.inputs.keys() <= self.view.layers.keys()
            and not excluded & group.outputs.keys()
        ]
        groups = filter_valid_groups(candidates, self._is_removal_exact)
        if not groups:
            raise NoPrunableChannelsError(f"{NO_CHANNELS_MESSAGE} Use `method: magnitude`.")
        return groups

    def _is_removal_exact(self, groups: list[ChannelGroup]) -> bool:
        """Return whether removing a channel equals zeroing its consumers' weights.

        This fails for a hard-coded width, a model output, and channels that are shuffled or share a norm.
        """
        channels = select_trial_channels(groups)
        removed, signature = RemovedChannels.from_groups(groups, channels), self.model.signature
        batch = [x[:2] for x in self.batches[0]] if self.batches else signature.create_example_inputs(2)
        zeroed = {}
        for name, indices in removed.inputs.items():
            layer = self.view.layers[name].layer
            zeroed[name] = LinearLayer(layer.weight.copy(), layer.bias, layer.geometry)
            zeroed[name].weight[..., indices] = 0
        with self._override_weights(zeroed):
            expected = self.model.predict_outputs(batch)
        try:
            actual = self.job.adapter.channels.remove_channels(self.model, removed).predict_outputs(batch)
        except Exception:  # User code can raise any exception on an unexpected width.
            return False
        return all(map(_is_output_close, expected, actual, strict=True))

    def _accumulate_covariances(self) -> None:
        rng = np.random.default_rng(self.job.options.seed)
        for index, batch in enumerate(self.batches):
            progress.report_progress(index, len(self.batches), "ranking channels")
            inputs = self.view.record_inputs(self.analysis.consumers, batch)
            for name in self.analysis.consumers:
                self.analysis.add_inputs(name, inputs[name], rng)

    def _measure_sensitivities(self) -> list[np.ndarray]:
        """Scale each group's layer errors to output errors, by measuring a few trial removals."""
        signature = self.model.signature
        data = Dataset.open(self.job.inputs["data"]) if self.batches else None
        objective = data and TrainingObjective(signature, data, has_teacher=True, uses_targets=False)
        if not (objective and objective.terms):
            return [ranking.errors for ranking in self.analysis.rankings]
        objective.fit_statistics(None, self.model)
        has_many_groups = len(self.groups) > 16
        batches = self.batches[: max(1, len(self.batches) // (4 if has_many_groups else 2))]

        references = (dict(enumerate(predict_channels_last(self.model, batch))) for batch in batches)
        targets = [objective.encode_batch(objective.terms, {}, outputs, None) for outputs in references]

        def measure_loss() -> float:
            losses = [
                compute_total_loss(
                    objective.terms, predict_channels_last(self.model, batch), expected, NUMPY_OPERATIONS
                )
                for batch, expected in zip(batches, targets, strict=True)
            ]
            return float(np.average(losses, weights=[len(batch[0]) for batch in batches]))

        sensitivities = []
        for index, ranking in enumerate(self.analysis.rankings):
            progress.report_progress(index, len(self.groups), "measuring sensitivity")
            width = len(ranking.order)
            fractions = (0.5,) if has_many_groups else PROBE_FRACTIONS
            counts = sorted({max(1, int(fraction * width)) for fraction in fractions})
            losses = []
            for count in counts:
                with self._override_weights(self.analysis.build_probe_layers(index, count)):
                    losses.append(measure_loss())
            sensitivities.append(ranking.scale_errors(counts, losses))
        return sensitivities

    @contextmanager
    def _override_weights(self, layers: Mapping[str, LinearLayer]) -> Iterator[None]:
        for name, layer in layers.items():
            self.view.set_weights(name, layer)
        yield
        for name in layers:
            self.view.set_weights(name, self.view.layers[name].layer)


def _is_output_close(expected: np.ndarray, actual: np.ndarray) -> bool:
    magnitude = np.abs(expected[np.isfinite(expected)], dtype=np.float64).max(initial=0)
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=0, atol=2e-4 * magnitude)
