"""Chooses the next fraction of the computation to keep, from the results of the earlier trials."""

import math
from collections.abc import Mapping

FIRST_FRACTION, MIN_FRACTION, MAX_FRACTION = 0.5, 0.01, 0.93
MIN_RATIO = 1.08
"""Closer fractions differ by less than the noise of the latency and of the drop."""
MAX_RATIO = 2.5
MIN_BRACKET_POSITION = 0.2


def propose_fraction(usages: Mapping[float, float], target_usage: float) -> float | None:
    """Return the fraction that is expected to have `target_usage`, or None if no trial is worthwhile.

    `usages` maps each tried fraction, and 1, to the part of the accuracy budget that it used. Above 1, it
    failed. The usage is assumed to grow with the square of the fraction's logarithm.
    """
    if len(usages) == 1:
        return FIRST_FRACTION

    def compute_error(usage: float) -> float:
        return math.sqrt(max(usage - usages[1], 0))

    passed = min(fraction for fraction, usage in usages.items() if usage <= 1)
    failed = max((fraction for fraction in usages if fraction < passed), default=None)
    passed_error = compute_error(usages[passed])
    target_error = compute_error(usages[1] + target_usage * (1 - usages[1]))
    if failed is None:
        exponent = target_error / max(passed_error, target_error / 4)
        fraction = max(min(passed**exponent, passed / MIN_RATIO**2), passed / MAX_RATIO, MIN_FRACTION)
        return fraction if fraction < passed else None
    if passed / failed < MIN_RATIO**2 if passed < 1 else failed >= MAX_FRACTION:
        return None
    position = (target_error - passed_error) / (compute_error(usages[failed]) - passed_error)
    position = min(max(position, MIN_BRACKET_POSITION), 1 - MIN_BRACKET_POSITION)
    return min(passed * (failed / passed) ** position, MAX_FRACTION)
