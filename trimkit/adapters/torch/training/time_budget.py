"""A time budget for optimization loops, with progress reports and checkpoints."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from trimkit.core import progress
from trimkit.core.files import replace_atomically

SAVE_INTERVAL_SECONDS, MAX_SAVE_TIME_FRACTION, REPORT_INTERVAL_SECONDS = 10.0, 0.02, 0.5


class TimeBudget:
    """The clock starts at construction, plus the time already spent if `path` holds a checkpoint."""

    def __init__(self, seconds: float, path: Path, description: str) -> None:
        self.seconds, self._path, self._description = max(seconds, 1e-9), path, description
        self.state: dict[str, Any] = {}
        """Tensors and plain values that are saved with the components."""
        self._components: dict[str, Any] = {}
        self._saved_components: dict[str, Any] = {}
        self._start_time = self._next_report_time = time.monotonic()
        self._next_save_time = self._start_time + SAVE_INTERVAL_SECONDS
        if path.exists():
            checkpoint = torch.load(path, "cpu", weights_only=True)
            self.state, self._saved_components = checkpoint["state"], checkpoint["components"]
            self._start_time -= checkpoint["seconds"]
            torch.set_rng_state(checkpoint["rng"])

    def register_components(self, **components: Any) -> None:
        """Restore these modules and optimizers if the checkpoint has them, and include them in later ones."""
        self._components |= components
        for name in components.keys() & self._saved_components.keys():
            components[name].load_state_dict(self._saved_components.pop(name))

    @property
    def elapsed_fraction(self) -> float:
        return (time.monotonic() - self._start_time) / self.seconds

    def iterate_phase(
        self, name: str, end_fraction: float, max_steps: int, min_steps: int = 0
    ) -> Iterator[float]:
        """Before each step, yield the phase's progress: the larger of its time and step fractions.

        The phase ends at `end_fraction` of the budget. A finished phase yields nothing.
        """
        phase = self.state.setdefault(name, {"start": self.elapsed_fraction, "steps": 0, "is_done": False})
        while not phase["is_done"]:
            if phase["steps"] >= (max_steps if self.elapsed_fraction < end_fraction else min_steps):
                break
            time_fraction = (self.elapsed_fraction - phase["start"]) / max(
                end_fraction - phase["start"], 1e-9
            )
            yield min(1.0, max(time_fraction, phase["steps"] / max_steps))
            phase["steps"] += 1
            self._save_and_report_if_due()
        phase["is_done"] = True

    def save_checkpoint(self) -> None:
        save_time = time.monotonic()
        components = self._saved_components | {name: x.state_dict() for name, x in self._components.items()}
        state = {"state": self.state, "seconds": save_time - self._start_time, "rng": torch.get_rng_state()}
        with replace_atomically(self._path) as temporary_path, temporary_path.open("wb") as file:
            torch.save({"components": components, **state}, file)
        now = time.monotonic()
        self._next_save_time = now + max(SAVE_INTERVAL_SECONDS, (now - save_time) / MAX_SAVE_TIME_FRACTION)

    def _save_and_report_if_due(self) -> None:
        now = time.monotonic()
        if now >= self._next_save_time:
            self.save_checkpoint()
        if now >= self._next_report_time:
            self._next_report_time = now + REPORT_INTERVAL_SECONDS
            elapsed_seconds = min(now - self._start_time, self.seconds)
            progress.report_progress(elapsed_seconds, self.seconds, self._description)
