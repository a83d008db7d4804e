"""Captures the notes of code that runs in the calling process, where no worker forwards them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trimkit.core import progress


@contextmanager
def capture_notes(callback: Callable[[str], None]) -> Iterator[None]:
    progress.set_listener(lambda event: callback(event["text"]) if event["event"] == "note" else None)
    try:
        yield
    finally:
        progress.set_listener(lambda event: None)
