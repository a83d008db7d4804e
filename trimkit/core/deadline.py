"""A process-wide deadline, which long computations check between their steps."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

_deadlines = [math.inf]


class DeadlineExceeded(BaseException):
    """Not an `Exception`, so that handlers of a failed computation do not catch it."""


@contextmanager
def enforce_deadline(deadline: float) -> Iterator[None]:
    """Stop the block at the first `check_deadline` after `deadline`, a value of `time.monotonic`."""
    _deadlines.append(min(deadline, _deadlines[-1]))
    try:
        yield
    except DeadlineExceeded:
        if time.monotonic() >= _deadlines[-2]:
            raise
    finally:
        _deadlines.pop()


def check_deadline() -> None:
    if time.monotonic() >= _deadlines[-1]:
        raise DeadlineExceeded
