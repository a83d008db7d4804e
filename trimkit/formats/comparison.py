"""Compares the outputs of a converted or quantized model with those of its reference."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trimkit.algorithms.metrics.classification import compute_sqnr_db
from trimkit.algorithms.metrics.selection import match_rows
from trimkit.core.errors import StageError, summarize_error
from trimkit.core.signature import InputArrays, OutputSpec, Signature, squeeze_shape

type PredictOutputsFunction = Callable[[InputArrays], Sequence[np.ndarray]]

SIZE_MULTIPLES = (1, 8, 32, 64, 14)
"""Of the change to a dynamic axis. A strided network may accept only multiples of its total stride."""
MAX_TIE_FRACTION = 0.02
"""Of the indices or selected rows, which rounding may change where two scores are nearly equal."""


class RunnableModel(Protocol):
    signature: Signature

    def predict_outputs(self, batch: InputArrays) -> list[np.ndarray]: ...


@dataclass(frozen=True)
class Tolerance:
    """The allowed error per element is the sum of the first three terms."""

    absolute: float = 0
    relative: float = 0
    """A fraction of the expected element's magnitude."""
    peak_relative: float = 0
    """A fraction of the largest finite expected magnitude."""
    min_sqnr_db: float | None = None
    """Outputs with at least this SQNR pass, whatever their error per element."""
    equal_nan: bool = False


def is_close(expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> bool:
    if expected.shape != actual.shape:
        return False
    if tolerance.min_sqnr_db is not None:
        is_counted = np.isfinite(expected) | (expected != actual)  # Masked logits are equal infinities.
        if compute_sqnr_db(expected[is_counted], actual[is_counted]) >= tolerance.min_sqnr_db:
            return True
    peak = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    absolute = tolerance.absolute + tolerance.peak_relative * peak
    return np.allclose(actual, expected, tolerance.relative, absolute, tolerance.equal_nan)


def verify_equivalence(
    reference: RunnableModel, file: RunnableModel, inputs: InputArrays, tolerance: Tolerance, message: str
) -> None:
    """Compare every output on the batches of `list_check_batches`. A StageError starts with `message`."""
    specs, file_specs = reference.signature.outputs, file.signature.outputs
    if len(specs) != len(file_specs):
        raise StageError(f"{message}: it has {len(file_specs)} outputs, but {len(specs)} are expected")
    signature = reference.signature.model_copy(update={"inputs": file.signature.inputs})
    for batch in list_check_batches(signature, reference.predict_outputs, inputs):
        prefix, expected_outputs = (
            f"{message} at {describe_batch(signature, batch)}",
            reference.predict_outputs(batch),
        )
        try:
            outputs = file.predict_outputs(batch)
        except Exception as error:  # The runtimes' exceptions share no other base class.
            raise StageError(f"{prefix}: inference fails: {summarize_error(error)}") from error
        for spec, file_spec, expected, actual in zip(
            specs, file_specs, expected_outputs, outputs, strict=True
        ):
            pair = spec.to_channels_last(expected), file_spec.to_channels_last(actual)
            if difference := _find_difference(file_spec, *pair, tolerance):
                raise StageError(f"{prefix}: its output '{spec.name}' {difference}")


def _find_difference(
    spec: OutputSpec, expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> str | None:
    if spec.is_selection:
        matches = match_rows(spec, [expected], [actual])
        if matches.unmatched_fraction <= MAX_TIE_FRACTION and matches.mean_squared_error < 1e-4:
            return None
        return f"has other rows, of which {matches.unmatched_fraction:.0%} are unmatched"
    if squeeze_shape(actual.shape) != squeeze_shape(expected.shape):
        return f"has the shape {actual.shape}, but {expected.shape} is expected"
    actual = actual.reshape(expected.shape)
    if expected.dtype.kind != "f":
        changed_count = np.count_nonzero(expected != actual)
        is_equal = changed_count <= MAX_TIE_FRACTION * expected.size
        return None if is_equal else f"differs in {changed_count} of {expected.size} values"
    if is_close(expected, actual, tolerance):
        return None
    return f"has an SQNR of {compute_sqnr_db(expected, actual):.0f} dB"


def resize_inputs(signature: Signature, inputs: InputArrays, sizes: Mapping[str, int]) -> InputArrays:
    """Crop or tile channels-last `inputs` to `sizes`, by axis name, which keeps their values realistic."""
    resized = []
    for spec, array in zip(signature.inputs, inputs, strict=True):
        for index, name in (spec.dynamic_axes | spec.fixed_axes).items():
            if name in sizes:
                array = array.take(np.arange(sizes[name]), axis=index + 1, mode="wrap")
        resized.append(array)
    return resized


def find_other_sizes(
    signature: Signature, predict_outputs: PredictOutputsFunction, inputs: InputArrays
) -> list[dict[str, int]]:
    """Return sizes that the model accepts, which together change every dynamic axis of `inputs`.

    An axis is in no result if the model accepts none of the sizes tried for it.
    """
    current = {
        name: array.shape[index + 1]
        for spec, array in zip(signature.inputs, inputs, strict=True)
        for index, name in spec.dynamic_axes.items()
    }
    if not current:
        return []

    def is_accepted(sizes: dict[str, int]) -> bool:
        try:
            outputs = predict_outputs(resize_inputs(signature, [array[:1] for array in inputs], sizes))
        except MemoryError:
            raise
        except Exception:  # Each framework and runtime has its own exceptions for a wrong shape.
            return False
        # A constant Reshape can turn a larger sample into several rows without an error.
        pairs = zip(signature.outputs, outputs, strict=False)
        return all(array.shape[:1] == (1,) for spec, array in pairs if spec.is_batched)

    results: list[dict[str, int]] = []
    equal_axes = [[name for name in current if current[name] == size] for size in current.values()]
    for names in dict.fromkeys(map(tuple, (current, *equal_axes, *([name] for name in current)))):
        if not set(names) <= {name for sizes in results for name in sizes}:
            candidates = _list_size_candidates({name: current[name] for name in names})
            results += itertools.islice(filter(is_accepted, candidates), 1)
    return results


def _list_size_candidates(current: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Odd sizes come first, since they expose wrong padding, and unequal ones, which expose swapped axes."""

    def change_size(size: int, fraction: float, multiple: int) -> int:
        step = math.ceil(abs(fraction) * size / multiple) * multiple
        return (size + step if fraction > 0 else size - step) | (multiple == 1)

    for fractions in ((0.5, 0.25, 0.75), (0.5,), (-0.25,)):
        for multiple in SIZE_MULTIPLES:
            pairs = zip(current.items(), itertools.cycle(fractions), strict=False)
            sizes = {name: change_size(size, fraction, multiple) for (name, size), fraction in pairs}
            if all(0 < sizes[name] != size for name, size in current.items()):
                yield sizes
    yield {name: 2 * size for name, size in current.items()}


def list_check_batches(
    signature: Signature, predict_outputs: PredictOutputsFunction, inputs: InputArrays
) -> list[InputArrays]:
    """Return `inputs` at two batch sizes, and at a second size of every dynamic axis that has one."""
    other_sizes = find_other_sizes(signature, predict_outputs, inputs)
    batches = [inputs, *(resize_inputs(signature, [x[:2] for x in inputs], sizes) for sizes in other_sizes)]
    if not signature.is_batched:
        return [[x[[row]] for x in batch] for batch in batches for row in range(len(batch[0]))]
    return [*batches, [array[-1:] for array in inputs]]


def describe_batch(signature: Signature, batch: InputArrays) -> str:
    sizes = {
        name: f"{name} {array.shape[index + 1]}"
        for spec, array in zip(signature.inputs, batch, strict=True)
        for index, name in spec.dynamic_axes.items()
    }
    return ", ".join([f"batch size {len(batch[0])}", *sizes.values()])
