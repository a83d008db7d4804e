"""Periodic checkpoints of a training run."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from trimkit.algorithms.pruning.magnitude import PruningMasks
from trimkit.core.files import replace_atomically
from trimkit.core.results import EpochRecord

MIN_INTERVAL_SECONDS = 2.0
MAX_TIME_FRACTION = 0.02
"""The maximum fraction of the run time spent saving."""


@dataclass
class TrainingState:
    """The state of the training loop, excluding the model and optimizer variables."""

    step: int = 0
    loss_sum: float = 0.0
    """Summed over the steps of the current epoch."""
    history: list[EpochRecord] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    """One per epoch that ended at the target sparsity. Drives early stopping and the plateau schedule."""
    best_loss: float = math.inf
    best_weights: list[np.ndarray] = field(default_factory=list)
    masks: PruningMasks = field(default_factory=dict)


class CheckpointFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._next_save_time = time.monotonic() + MIN_INTERVAL_SECONDS

    def save_if_due(self, state: TrainingState, get_variables: Callable[[], list[np.ndarray]]) -> None:
        start_time = time.monotonic()
        if start_time < self._next_save_time:
            return
        fields = {key: value for key, value in vars(state).items() if key not in ("best_weights", "masks")}
        arrays = {"state": np.array(json.dumps(fields))}
        for group, items in (
            ("variables", enumerate(get_variables())),
            ("best", enumerate(state.best_weights)),
            ("masks", state.masks.items()),
        ):
            arrays |= {f"{group}:{key}": array for key, array in items}
        with replace_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        now = time.monotonic()
        self._next_save_time = now + max(MIN_INTERVAL_SECONDS, (now - start_time) / MAX_TIME_FRACTION)

    def load(self) -> tuple[TrainingState, list[np.ndarray]] | None:
        """Return the saved state and trainer variables, or None if the file is missing or corrupt."""
        groups: dict[str, dict[str, np.ndarray]] = {"state": {}, "variables": {}, "best": {}, "masks": {}}
        try:
            with np.load(self.path) as archive:
                for name, array in archive.items():
                    group, _, key = name.partition(":")
                    groups[group][key] = array
        except OSError, EOFError, ValueError, BadZipFile:
            return None
        fields = json.loads(groups["state"][""].item())
        state = TrainingState(**fields, best_weights=list(groups["best"].values()), masks=groups["masks"])
        return state, list(groups["variables"].values())
