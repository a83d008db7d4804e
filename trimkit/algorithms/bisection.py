"""Bisection for limits such as `max_drop`, where each trial is expensive."""

from collections.abc import Callable, Sequence


def find_first_passing[Candidate, Result](
    candidates: Sequence[Candidate], try_candidate: Callable[[Candidate], Result | None]
) -> Result | None:
    """Return the result of the first candidate that passes, or None if the last one fails too.

    `try_candidate` returns None for a failure. `candidates` run from the most preferred to the most likely
    to pass. The result always comes from a real trial, so it is valid even if passing is not monotonic.
    """
    low, high, best = 0, len(candidates), None
    while low < high:
        middle = (low + high) // 2
        if (result := try_candidate(candidates[middle])) is None:
            low = middle + 1
        else:
            high, best = middle, result
    return best
