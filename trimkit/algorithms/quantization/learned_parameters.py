"""Transfers activation quantization parameters that a gradient method learned to an exported graph.

Converters rename, fuse and transpose tensors but preserve their values, so a tensor is identified by a
fingerprint: permutation-invariant statistics of its float values on one probe sample.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.core.signature import InputArrays

FINGERPRINT_TOLERANCE = 2e-3
"""Relative to the tensor's root mean square."""


def compute_fingerprint(values: np.ndarray) -> list[float]:
    flat = values.astype(np.float64).ravel()
    return [flat.size, flat.mean(), np.abs(flat).mean(), np.sqrt(np.square(flat).mean()), flat.max()]


@dataclass(frozen=True)
class LearnedParameters:
    probe: InputArrays
    """A batch of one sample."""
    qparams: list[tuple[list[float], QuantizationParameters]]
    """Each with its tensor's fingerprint on `probe`, computed in the saved model with float activations."""

    def match_tensors(self, fingerprints: Mapping[str, list[float]]) -> dict[str, QuantizationParameters]:
        """Return the learned parameters of each tensor in `fingerprints` that has a match."""
        if not self.qparams:
            return {}
        references = np.array([fingerprint for fingerprint, _ in self.qparams])
        matched = {}
        for name, fingerprint in fingerprints.items():
            distances = np.abs(references[:, 1:] - fingerprint[1:]).max(axis=1) / (fingerprint[3] + 1e-12)
            distances[references[:, 0] != fingerprint[0]] = np.inf
            if distances.min() < FINGERPRINT_TOLERANCE:
                matched[name] = self.qparams[int(distances.argmin())][1]
        return matched

    def save(self, directory: Path) -> None:
        np.savez(directory / "probe.npz", *self.probe)
        (directory / "grids.json").write_text(json.dumps(self.qparams))

    @classmethod
    def load(cls, directory: Path) -> Self:
        with np.load(directory / "probe.npz") as arrays:
            probe = list(arrays.values())
        entries = json.loads((directory / "grids.json").read_text())
        return cls(probe, [(fingerprint, QuantizationParameters(*values)) for fingerprint, values in entries])
