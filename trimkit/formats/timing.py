"""Measures inference latency."""

import statistics
import time
from collections.abc import Callable, Sequence


def measure_latencies_ms(calls: Sequence[Callable[[], object]], seconds: float = 0.5) -> list[float]:
    """Return each call's median latency. Calls alternate in rounds, so clock drift affects them equally."""
    round_count, max_calls_per_round = 5, 2000
    durations: list[list[float]] = [[] for _ in calls]
    for _ in range(round_count):
        for call, call_durations in zip(calls, durations, strict=True):
            call()  # Warm-up: the other calls have evicted this one's data from the CPU caches.
            deadline = time.perf_counter() + seconds / round_count
            for index in range(max_calls_per_round):
                start = time.perf_counter()
                call()
                end = time.perf_counter()
                call_durations.append(end - start)
                if end > deadline and index:
                    break
    return [statistics.median(call_durations) * 1000 for call_durations in durations]
