"""Conversions of classifier outputs with shape (samples, scores), for any array library.

`xp` is the array namespace: `numpy`, `torch` or `keras.ops`.
"""

from typing import Any

from trimkit.core.signature import OutputKind

PROBABILITY_FLOOR = 1e-30


def expand_binary_scores(scores: Any, kind: OutputKind, xp: Any) -> Any:
    """Return one column per class. A single column is the score of the second of two classes."""
    if scores.shape[1] != 1:
        return scores
    return xp.concatenate([1 - scores if kind == "probabilities" else xp.zeros_like(scores), scores], 1)


def to_logits(scores: Any, kind: OutputKind, xp: Any) -> Any:
    scores = expand_binary_scores(scores, kind, xp)
    return xp.log(scores + PROBABILITY_FLOOR) if kind == "probabilities" else scores
