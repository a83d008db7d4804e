"""Verifies a quantized file against the simulation of its plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from trimkit.algorithms.metrics.selection import match_rows
from trimkit.core.errors import StageError
from trimkit.core.signature import InputArrays, OutputSpec, Signature
from trimkit.formats.comparison import PredictOutputsFunction, describe_batch

type Batches = Sequence[Sequence[np.ndarray]]
"""An array per input or output, for each batch."""


@dataclass(frozen=True)
class SimulatedOutputs:
    """The outputs of a plan's simulation, and of the float model, on batches of samples of one size."""

    inputs: Batches
    simulated: Batches
    exact: Batches

    def save(self, path: Path) -> None:
        arrays = {
            f"{field} {batch_index} {index}": array
            for field, batches in vars(self).items()
            for batch_index, batch in enumerate(batches)
            for index, array in enumerate(batch)
        }
        np.savez(path, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        fields: dict[str, dict[str, list[np.ndarray]]] = {}
        with np.load(path) as arrays:
            for key, array in arrays.items():
                field, batch_index, _ = key.split()
                fields.setdefault(field, {}).setdefault(batch_index, []).append(array)
        return cls(**{field: list(batches.values()) for field, batches in fields.items()})

    def verify(
        self,
        signature: Signature,
        predict: PredictOutputsFunction,
        predict_float: PredictOutputsFunction,
        relative_margins: Sequence[float],
        absolute_margins: Sequence[float],
    ) -> None:
        """Check the quantized file's `predict`, on one batch and per sample. Margins are per output."""
        inputs: InputArrays = [np.concatenate(arrays) for arrays in zip(*self.inputs, strict=True)]
        samples = [[array[[row]] for array in inputs] for row in range(len(inputs[0]))]
        for batches in (
            ([inputs], samples) if signature.is_batched else ([list(batch) for batch in self.inputs],)
        ):
            outputs = list(map(predict, batches))
            for index, spec in enumerate(signature.outputs):
                check = _OutputCheck(
                    spec, *([x[index] for x in side] for side in (self.simulated, self.exact))
                )
                actual, margins = (
                    [x[index] for x in outputs],
                    (relative_margins[index], absolute_margins[index]),
                )
                if check.find_error(actual, *margins):
                    # With batch statistics, the batch size changes the float model's outputs too.
                    float_outputs = [predict_float(batch)[index] for batch in batches]
                    if error := check.find_error(actual, *margins, float_outputs):
                        raise StageError(
                            f"at {describe_batch(signature, batches[0])}, the output '{spec.name}' of the "
                            f"quantized file differs from its simulation: {error}"
                        )


@dataclass(frozen=True)
class _OutputCheck:
    spec: OutputSpec
    simulated: list[np.ndarray]
    exact: list[np.ndarray]

    def find_error(
        self,
        batches: list[np.ndarray],
        relative_margin: float,
        absolute_margin: float,
        float_batches: list[np.ndarray] | None = None,
    ) -> str | None:
        if self.spec.is_selection:
            matches, baseline = (match_rows(self.spec, self.simulated, x) for x in (batches, self.exact))
            # A few rows can all change when their scores are near a threshold.
            max_count = (0.5 + baseline.unmatched_fraction) * matches.row_count + len(self.simulated)
            return "most rows are unmatched" if matches.unmatched_count > max_count else None
        simulated, exact, actual = map(_flatten_batches, (self.simulated, self.exact, batches))
        if actual.size != simulated.size:
            return f"it has {actual.size} values, but {simulated.size} are expected"
        if simulated.dtype.kind != "f":  # An index output changes when two scores are nearly tied.
            is_wrong = np.sum(actual != simulated) > 0.5 * actual.size + np.sum(simulated != exact)
            return "most indices are different" if is_wrong else None
        # A value that is rounded differently propagates through the later layers, so a correct file can
        # differ from the simulation by about as much as the simulation differs from the float model.
        margin = relative_margin * _compute_rms(exact[np.isfinite(exact)]) + absolute_margin + 1e-6
        tolerance = 3 * _compute_rms(_subtract(simulated, exact)) + margin
        error = _subtract(actual, simulated)
        if float_batches:
            error -= _subtract(_flatten_batches(float_batches), exact)
        if (rms_error := _compute_rms(error)) <= tolerance:
            return None
        return f"the RMS error is {rms_error:.3g}, above the tolerance of {tolerance:.3g}"


def _flatten_batches(batches: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([batch.ravel() for batch in batches])


def _subtract(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Equal infinities, as in masked logits, have a difference of 0."""
    return np.subtract(first, second, out=np.zeros(first.shape), where=first != second, dtype=np.float64)


def _compute_rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).sum() / max(values.size, 1))
