"""Progress and note events, which a worker process forwards to the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trimkit.core.deadline import check_deadline

EventListener = Callable[[dict[str, Any]], None]
_listeners: list[EventListener] = []


def set_listener(listener: EventListener) -> None:
    """Replace this process's event listener."""
    _listeners[:] = [listener]


@contextmanager
def collect_notes(text_prefix: str = "") -> Iterator[list[str]]:
    """Yield a list that receives the notes in place of the listener, and prefix each progress text."""
    notes, previous = list[str](), _listeners.copy()

    def handle_event(event: dict[str, Any]) -> None:
        if event["event"] == "note":
            notes.append(event["text"])
        else:
            for listener in previous:
                listener(event | {"text": text_prefix + event["text"]})

    set_listener(handle_event)
    try:
        yield notes
    finally:
        _listeners[:] = previous


def report_progress(completed: float, total: float, text: str = "") -> None:
    """Update the running task's progress bar."""
    check_deadline()
    for listener in _listeners:
        listener({"event": "progress", "done": float(completed), "total": float(total), "text": text})


def add_note(text: str) -> None:
    """Attach a user-facing note to the running task's cache entry."""
    for listener in _listeners:
        listener({"event": "note", "text": text})
