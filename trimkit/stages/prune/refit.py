"""Refitting a pruned model's layers to its parent's, by least squares and with no labels."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trimkit.adapters.protocols.channels import LayerView
from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.least_squares import LeastSquaresSolver
from trimkit.algorithms.pruning.channel_ranking import PrunableLayer, RemovedChannels
from trimkit.core import progress
from trimkit.core.signature import InputArrays
from trimkit.data.dataset import Dataset, iter_group_batches
from trimkit.options.jobs import PruneJobOptions
from trimkit.stages.job import Job
from trimkit.stages.train.batches import count_sample_bytes


@dataclass(frozen=True)
class SampleLimits:
    """Bounds the samples for channel ranking and refitting. MACs are those of one forward pass."""

    total_macs: float = 2e10
    batch_macs: float = 3e9
    total_bytes: int = 128 << 20


DEFAULT_LIMITS = SampleLimits()


def load_prunable_model(job: Job) -> FloatModel:
    """Return a fresh copy of the job's model, with each reparametrized weight merged into a plain kernel."""
    return job.adapter.kernels.merge_weights(job.load_model())


def sample_batches(
    job: Job[PruneJobOptions],
    model: FloatModel,
    layers: Mapping[str, PrunableLayer],
    limits: SampleLimits = DEFAULT_LIMITS,
) -> list[InputArrays]:
    """Return training batches within `limits`, or [] if there is no data or the model is untrained."""
    if "data" not in job.inputs or not job.options.is_trained or not layers:
        return []
    train = Dataset.open(job.inputs["data"]).train
    macs = sum(entry.layer.weight.size * entry.position_count for entry in layers.values())
    max_count = min(limits.total_macs / macs, limits.total_bytes / count_sample_bytes(train, model.signature))
    indices = train.sample_indices(int(np.clip(max_count, 64, 4096)), job.options.seed)
    batch_size = int(np.clip(limits.batch_macs / macs, 8, 512))
    chunks = iter_group_batches(train.group_by_size(indices), batch_size)
    return [model.signature.bind_inputs(train.load_batch(chunk)) for chunk in chunks]


def refit_layers(
    pruned: LayerView,
    parent: LayerView,
    batches: list[InputArrays],
    removed: RemovedChannels,
    is_sparse: bool,
) -> None:
    """In execution order, fit each layer of `pruned` to map its current inputs to the outputs of `parent`.

    Each layer thus also compensates for upstream errors. If `is_sparse`, zero weights stay zero.
    """
    has_changed = False
    for index, (name, entry) in enumerate(pruned.layers.items() if batches else ()):
        progress.report_progress(index, len(pruned.layers), "refitting")
        source, layer = parent.layers[name].layer, entry.layer
        has_changed = has_changed or not np.array_equal(
            removed.slice_kernel(name, source.weight), layer.weight
        )
        solver = LeastSquaresSolver(layer, sum(len(batch[0]) for batch in batches))
        if not (has_changed and solver.has_covariance):
            continue
        for batch in batches:
            inputs, parent_inputs = (view.record_inputs([name], batch)[name] for view in (pruned, parent))
            positions = solver.sample_positions(inputs, len(inputs))
            targets = source.geometry.extract_patches(parent_inputs, positions) @ source.matrix.mT
            targets = targets.transpose(1, 0, 2).reshape(targets.shape[1], -1) + source.bias
            targets = np.delete(targets, removed.outputs.get(name, []), 1) - layer.bias
            targets = targets.reshape(len(targets), layer.geometry.groups, -1).transpose(1, 0, 2)
            patches = layer.geometry.extract_patches(inputs, positions)
            solver.add_errors(patches, targets - patches @ layer.matrix.mT)
        mask = layer.weight != 0 if is_sparse and not layer.weight.all() else None
        pruned.set_weights(name, solver.solve(mask, is_centered=entry.has_bias))
