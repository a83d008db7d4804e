"""Implements `ReconstructionAdapter`: fits all blocks of a low-bit student to the float model jointly."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimkit.adapters.torch.device import InputTensors
from trimkit.adapters.torch.model import TorchModel
from trimkit.adapters.torch.quantization.student import Student, get_initialization_sample_count
from trimkit.adapters.torch.training.augmentation import shift_randomly
from trimkit.adapters.torch.training.losses import compute_kl_divergence
from trimkit.adapters.torch.training.time_budget import TimeBudget
from trimkit.algorithms.metrics.logits import to_logits
from trimkit.algorithms.quantization.learned_parameters import LearnedParameters
from trimkit.core.signature import InputArrays
from trimkit.options.quantize import QuantizeOptions

MAX_STEPS = 20_000


@dataclass(frozen=True)
class ReconstructionSettings:
    batch_size: int = 16
    temperature: float = 4.0
    """The softmax temperature of the distillation loss."""
    block_loss_weight: float = 0.3
    """The weight of the blocks' mean relative error, where the output loss has weight 1."""
    splice_probability: float = 0.5
    """The probability of replacing a strip of each image in a batch with that of another image."""


DEFAULT_SETTINGS = ReconstructionSettings()


def reconstruct_model(
    model: TorchModel,
    size_groups: Sequence[InputArrays],
    options: QuantizeOptions,
    seconds: float,
    seed: int,
    scratch: Path,
) -> tuple[TorchModel, LearnedParameters]:
    torch.manual_seed(seed)
    budget = TimeBudget(seconds, scratch / "reconstruction.pt", "reconstructing")
    student = Student(model, _select_initialization_samples(size_groups), options)
    budget.register_components(**student.components)
    _train_student(student, size_groups, budget, DEFAULT_SETTINGS)
    return student.finalize()


def _get_input_size(samples: InputArrays) -> int:
    return max(array[0].size for array in samples)


def _select_initialization_samples(size_groups: Sequence[InputArrays]) -> list[InputArrays]:
    counts = [len(group[0]) for group in size_groups]
    mean_size = np.average(list(map(_get_input_size, size_groups)), weights=counts)
    ranks = torch.randperm(sum(counts)).numpy()
    masks = np.split(ranks < get_initialization_sample_count(int(mean_size)), np.cumsum(counts)[:-1])
    return [[x[mask] for x in group] for group, mask in zip(size_groups, masks, strict=True) if mask.any()]


def _train_student(
    student: Student, size_groups: Sequence[InputArrays], budget: TimeBudget, settings: ReconstructionSettings
) -> None:
    runner = student.runner
    tensor_groups = list(map(runner.to_tensors, size_groups))
    counts = torch.tensor([len(group[0]) for group in size_groups], dtype=torch.float32)
    end_fraction = 1 - student.finalization_seconds / budget.seconds
    for progress_fraction in budget.iterate_phase("reconstruction", end_fraction, MAX_STEPS):
        group_index = int(torch.multinomial(counts, 1))
        tensors, input_size = tensor_groups[group_index], _get_input_size(size_groups[group_index])
        # A flip gives two distinct rows per image.
        batch_size = runner.limit_batch_size(min(settings.batch_size, 2 * len(tensors[0])), input_size)
        index_pairs = torch.randint(len(tensors[0]), (2, batch_size))
        batch = [_augment_batch(x, index_pairs, settings.splice_probability) for x in tensors]
        loss = compute_reconstruction_loss(student, batch, runner(student.network, batch), settings)
        student.train_step(loss, progress_fraction)


def _augment_batch(samples: Tensor, index_pairs: Tensor, splice_probability: float) -> Tensor:
    """Splice, flip and shift images. The float model provides the targets, so they need not stay natural."""
    batch = samples[index_pairs[0]]
    if batch.ndim != 4 or not batch.is_floating_point():
        return batch
    if torch.rand(()) < splice_probability:
        axis = int(torch.randint(1, 3, ()))
        length = int(torch.randint(batch.shape[axis], ()))
        batch.narrow(axis, 0, length).copy_(samples[index_pairs[1]].narrow(axis, 0, length))
    batch[::2] = batch[::2].flip(2)
    return shift_randomly(batch, max(1, min(batch.shape[1:3]) // 10))


def compute_reconstruction_loss(
    student: Student,
    batch: InputTensors,
    outputs: list[Tensor],
    settings: ReconstructionSettings = DEFAULT_SETTINGS,
) -> Tensor:
    """Return the error against the float model. `outputs` is from the student's last call, on `batch`."""
    with torch.no_grad():
        targets = student.runner(student.float_network, batch)
    pairs = [*student.get_block_outputs(), *zip(outputs, targets, strict=True)]
    errors = [_RelativeSquaredError.apply(*pair) for pair in pairs if _is_comparable(*pair)]
    losses = []
    for spec, variance, *pair in zip(
        student.signature.outputs, student.output_variances, outputs, targets, strict=True
    ):
        if not _is_comparable(*pair):
            continue
        if spec.task == "classification":
            logits, target_logits = (to_logits(x.reshape(-1, x.shape[-1]), spec.kind, torch) for x in pair)
            losses.append(compute_kl_divergence(logits, target_logits, settings.temperature))
        else:
            losses.append(((pair[0] - pair[1]).square() / variance).mean())
    return settings.block_loss_weight * sum(errors) / max(len(errors), 1) + sum(losses) / max(len(losses), 1)


def _is_comparable(values: Tensor, targets: Tensor) -> bool:
    """False for indices, and for a data-dependent selection that is empty or differs in size."""
    return values.is_floating_point() and values.shape == targets.shape and values.numel() > 0


class _RelativeSquaredError(torch.autograd.Function):
    """Squared error over the targets' energy. Unlike `mse_loss`, its gradient keeps the memory format."""

    @staticmethod
    def forward(context: Any, values: Tensor, targets: Tensor) -> Tensor:
        error, energy = values - targets, targets.square().sum().float() + 1e-12
        context.save_for_backward(error, energy)
        return error.square().sum() / energy

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        error, energy = context.saved_tensors
        return error * (2 * grad / energy).to(error.dtype), None
