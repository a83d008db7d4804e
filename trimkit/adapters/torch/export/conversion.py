"""Verification and error reporting that the converters share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from trimkit.adapters.torch.inference import list_probe_sizes, run_network
from trimkit.core.errors import StageError, summarize_error
from trimkit.core.signature import InputArrays, Signature
from trimkit.formats.comparison import PredictOutputsFunction, Tolerance, is_close

ROUNDING_TOLERANCE = Tolerance(absolute=1e-6, peak_relative=1e-3, equal_nan=True)
MAX_INDEX_MISMATCH_FRACTION = 0.01
"""An index or a flag changes when rounding reorders two nearly tied scores."""
SPECIALIZED_REASON = "the model's Python code converts a size to a constant, or branches on it"


@dataclass(frozen=True)
class ReferenceCase:
    inputs: InputArrays
    outputs: list[np.ndarray]
    """The network's outputs, with the shapes that it gives them."""


def create_batch_cases(network: nn.Module, signature: Signature) -> list[ReferenceCase]:
    """Return cases at batch sizes 1 and 3. Converters trace at neither."""
    batches = (signature.create_example_inputs(batch_size, seed=1) for batch_size in (1, 3))
    return [ReferenceCase(batch, run_network(network, signature, batch)) for batch in batches]


def create_size_cases(network: nn.Module, signature: Signature, batch_size: int = 2) -> list[ReferenceCase]:
    """Return cases at other sizes of the dynamic axes; none if there are no such axes."""
    signatures = map(signature.resize_axes, list_probe_sizes(network, signature))
    batches = (resized.create_example_inputs(batch_size, seed=1) for resized in signatures)
    return [ReferenceCase(batch, run_network(network, signature, batch)) for batch in batches]


def matches_cases(cases: Sequence[ReferenceCase], run_file: PredictOutputsFunction) -> bool:
    """Whether `run_file` returns every output of every case, without an error."""
    for case in cases:
        try:
            outputs = run_file(case.inputs)
        except Exception:  # Each runtime has its own exception types for a wrong shape.
            return False
        if not all(map(_matches_output, case.outputs, outputs, strict=True)):
            return False
    return True


def _matches_output(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.dtype.kind == "f" or expected.shape != actual.shape:
        return is_close(expected, actual, ROUNDING_TOLERANCE)
    return bool(np.count_nonzero(expected != actual) <= MAX_INDEX_MISMATCH_FRACTION * expected.size)


def create_conversion_error(format_name: str, error: BaseException) -> StageError:
    """Return an error that names the unsupported operator, if the root cause of `error` mentions one."""
    while error.__cause__:
        error = error.__cause__
    cause = summarize_error(error)
    if operator := re.search(r"\b(aten|prims|stablehlo|tf)(\.|::)\w+", str(error)):
        cause = f"it has no conversion for `{operator[0]}` ({cause})"
    return StageError(f"cannot convert the model to {format_name}: {cause}")
