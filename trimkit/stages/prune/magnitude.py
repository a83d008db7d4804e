"""Magnitude pruning: one-shot with a refit, or gradual during training."""

from functools import partial

from trimkit.adapters.protocols.kernels import KernelAdapter
from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.layer_patterns import match_excluded_layers
from trimkit.algorithms.pruning.channel_ranking import RemovedChannels
from trimkit.algorithms.pruning.magnitude import (
    Kernel,
    PruningMasks,
    allocate_zero_counts,
    compute_magnitude_mask,
    compute_n_m_mask,
    compute_row_scales,
)
from trimkit.algorithms.training.schedules import TrainingPurpose
from trimkit.core.errors import InputError
from trimkit.core.results import EpochRecord
from trimkit.options.jobs import PruneJobOptions
from trimkit.options.training import DEFAULT_PRUNING_FRACTION, PruneOptions
from trimkit.stages.job import Job
from trimkit.stages.prune.refit import load_prunable_model, refit_layers, sample_batches
from trimkit.stages.train.loop import train_model
from trimkit.stages.train.output_scaling import list_output_layer_names


def prune_by_magnitude(
    job: Job[PruneJobOptions], options: PruneOptions, fine_tune: bool = True
) -> tuple[FloatModel, list[EpochRecord]]:
    """Return the job's model at the options' sparsity, and the history of its training."""
    model, adapter, is_trained = load_prunable_model(job), job.adapter.kernels, job.options.is_trained
    compute_masks = partial(_compute_masks, model, adapter, options, list_output_layer_names(job, model))
    should_train = fine_tune and options.epochs != 0
    is_one_shot = options.begin_step == 0 and (options.pattern or options.ramp == "constant")
    if should_train and not (is_one_shot and is_trained):
        purpose: TrainingPurpose = "recover" if is_trained else "new"
        return model, train_model(model, job, options, purpose, compute_masks=compute_masks)
    kernels, masks = adapter.get_kernels(model), compute_masks(1.0)
    adapter.set_kernels(model, {name: kernels[name].weight * mask + 0.0 for name, mask in masks.items()})
    if fine_tune and is_trained and "data" in job.inputs:
        pruned, parent = map(job.adapter.layer_view.create_layer_view, (model, load_prunable_model(job)))
        for name in match_excluded_layers(kernels, options.exclude) & pruned.layers.keys():
            del pruned.layers[name]
        batches = sample_batches(job, model, parent.layers)
        refit_layers(pruned, parent, batches, RemovedChannels({}, {}), is_sparse=True)
    return model, train_model(model, job, options, "recover", is_sparse=True) if should_train else []


def _compute_masks(
    model: FloatModel,
    adapter: KernelAdapter,
    options: PruneOptions,
    output_layers: list[str],
    fraction: float,
) -> PruningMasks:
    kernels = adapter.get_kernels(model)
    for name in match_excluded_layers(kernels, options.exclude):
        del kernels[name]
    if not kernels:
        raise InputError("the model has no convolution or dense layer left to prune")
    if options.pattern:
        n, m = options.n_m_pattern
        return {name: compute_n_m_mask(kernel.weight, n, m) for name, kernel in kernels.items()}
    # Otherwise a regression target with small values would lose all its weights to one with large values.
    normalized = {
        name: Kernel(kernels[name].weight * compute_row_scales(kernels[name].weight))
        for name in kernels.keys() & output_layers
    }
    kernels |= normalized
    zero_counts = allocate_zero_counts(kernels, options.sparsity or DEFAULT_PRUNING_FRACTION, options.scope)
    zero_counts = {name: round(fraction * count) for name, count in zero_counts.items()}
    return adapter.compute_masks(model, zero_counts) | {
        name: compute_magnitude_mask(kernel.weight, zero_counts[name]) for name, kernel in normalized.items()
    }
