"""Differentiable augmentation of image batches."""

import torch


def shift_randomly(x: torch.Tensor, max_shift: int) -> torch.Tensor:
    """Translate a batch of images by up to `max_shift` pixels per axis, with reflection padding."""
    if x.ndim != 4 or min(x.shape[1:3]) <= 4 * max_shift:
        return x
    for axis in (1, 2):
        last = x.shape[axis] - 1
        shift = int(torch.randint(-max_shift, max_shift + 1, ()))
        indices = (torch.arange(last + 1, device=x.device) + shift).abs()
        x = x.index_select(axis, last - (last - indices).abs())
    return x
