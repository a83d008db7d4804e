"""Compresses a training schedule, so that it ends at a deadline whatever the machine's speed."""

import time

import numpy as np


class TimedSchedule:
    """Maps optimizer steps to positions in a schedule of `step_count` steps, skipping some if necessary."""

    def __init__(self, step_count: int, deadline: float) -> None:
        """`deadline` is a value of `time.monotonic`."""
        self._step_count, self._deadline = step_count, deadline
        self._position, self._block_count = 0.0, 0
        self._start_time, self._timed_step_count = 0.0, 0
        self.remaining_step_count = 0.0
        """The optimizer steps that are expected to follow. It is 0 until the second block."""

    def advance_steps(self, count: int) -> np.ndarray:
        """Return the positions of the next block's `count` steps."""
        now, stride = time.monotonic(), 1.0
        if self._block_count:
            steps_per_second = self._timed_step_count / max(now - self._start_time, 1e-9)
            remaining_positions = self._step_count - self._position
            affordable_count = max(steps_per_second * (self._deadline - now), count)
            self.remaining_step_count = min(affordable_count, remaining_positions)
            stride = remaining_positions / self.remaining_step_count
        if self._block_count < 2:  # The first block includes compilation, so the measurement restarts.
            self._start_time, self._timed_step_count = now, 0
        self._block_count += 1
        self._timed_step_count += count
        positions = self._position + stride * np.arange(count)
        self._position += stride * count
        return positions.astype(np.int64)

    @property
    def is_finished(self) -> bool:
        return self._position > self._step_count - 0.5
