"""PyTorch's implementations of the loss operations."""

from functools import partial

import torch
from torch.nn import functional

from trimkit.algorithms.training.losses import LossOperations

TORCH_OPERATIONS = LossOperations(
    torch,
    partial(torch.log_softmax, dim=1),
    functional.softplus,
    partial(functional.cross_entropy, reduction="none"),
)


def compute_kl_divergence(logits: torch.Tensor, targets: torch.Tensor, temperature: float) -> torch.Tensor:
    actual, expected = ((x / temperature).log_softmax(1) for x in (logits, targets))
    return functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
