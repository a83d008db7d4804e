"""Tries pruning levels on float files, to find the most pruning within the accuracy budget."""

import time
from collections.abc import Callable

from trimkit.core import progress
from trimkit.stages.search.candidates import Candidate
from trimkit.stages.search.fractions import MAX_FRACTION, propose_fraction
from trimkit.stages.search.pruners import Pruner

TRIAL_TIME_FRACTIONS = (1 / 6, 1 / 4, 1 / 2, 1, 1, 1, 1)
"""Of the available time, the most that each trial may train for. The first ones only locate the limit."""
MAX_FINAL_RATIO = 1.2
"""A trial that is this close to a passing one gets all the available time."""
TARGET_USAGE = 0.8
"""The part of the accuracy budget that pruning aims for. The rest is for noise and for quantization."""
LAST_TRIAL_USAGE = 0.5
"""The aim of the last trial if none has passed."""


class Screening:
    def __init__(self, pruner: Pruner, source: Candidate, add_candidate: Callable[[Candidate], None]) -> None:
        """`add_candidate` sets the `usage` and `rejection` of each new file."""
        assert source.usage
        self._pruner, self._add_candidate = pruner, add_candidate
        self._usages = {1.0: source.usage.fraction}
        self._candidates: dict[tuple[int, ...], Candidate] = {}
        self._time_fractions = list(TRIAL_TIME_FRACTIONS)
        self._overhead_seconds = 0.0
        """The longest time that converting and validating took after a training deadline."""
        self.trial_seconds = 0.0
        """The duration of the shortest trial."""

    def list_passing_candidates(self) -> list[Candidate]:
        """Return the files within the accuracy budget, from the most pruned."""
        candidates = (candidate for candidate in self._candidates.values() if not candidate.rejection)
        return sorted(candidates, key=lambda candidate: candidate.kept_fraction)

    @property
    def is_complete(self) -> bool:
        return not self._time_fractions or propose_fraction(self._usages, TARGET_USAGE) is None

    def run_next_trial(self, available_seconds: float) -> None:
        must_pass = available_seconds < 2 * self.trial_seconds and not self.list_passing_candidates()
        fraction = propose_fraction(self._usages, LAST_TRIAL_USAGE if must_pass else TARGET_USAGE)
        time_fraction = 1 if must_pass else self._time_fractions[0]
        del self._time_fractions[0]
        assert fraction
        if any(usage <= 1 and x < MAX_FINAL_RATIO * fraction for x, usage in self._usages.items()):
            time_fraction = 1
        self.run_trial(fraction, max(time_fraction * available_seconds, self.trial_seconds))

    def run_trial(self, fraction: float, seconds: float) -> None:
        """`seconds` limits the training."""
        widths = self._pruner.select_widths(fraction)
        if widths not in self._candidates:
            start_time = time.monotonic()
            training_deadline = start_time + seconds - min(self._overhead_seconds, seconds / 2)
            with progress.collect_notes(f"keeping {fraction:.0%}: ") as notes:
                candidate = self._pruner.create_candidate(widths, training_deadline)
                self._add_candidate(candidate)
            candidate.notes, self._candidates[widths] = notes, candidate
            duration = time.monotonic() - start_time
            self._overhead_seconds = max(self._overhead_seconds, start_time + duration - training_deadline)
            self.trial_seconds = min(self.trial_seconds or duration, duration)
        candidate = self._candidates[widths]
        assert candidate.usage
        self._usages[min(max(fraction, candidate.kept_fraction), MAX_FRACTION)] = candidate.usage.fraction
