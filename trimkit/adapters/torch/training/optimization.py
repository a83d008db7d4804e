"""Helpers for `torch.optim` optimizers."""

import math

import torch


def scale_learning_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Set each parameter group's learning rate to `factor` times its initial value."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor


def compute_cosine_decay(progress_fraction: float) -> float:
    return (1 + math.cos(math.pi * progress_fraction)) / 2


def run_optimizer_step(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
