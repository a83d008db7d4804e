"""A framework's own post-training quantizer, for `quantizer: framework`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from trimkit.core.signature import InputArrays, Signature
from trimkit.core.targets import TargetName


@dataclass(frozen=True)
class QuantizerInputs:
    model_directory: Path
    """The saved float model."""
    float_path: Path
    """The same model as a file of `Framework.quantizer_format`."""
    signature: Signature
    """Of the float file. The quantized file must have the same one."""
    batches: Iterable[InputArrays]
    """The calibration samples, channels-last. They can be read once."""
    integer_io: bool
    target: TargetName


class FrameworkQuantizerAdapter(Protocol):
    def quantize_model(self, inputs: QuantizerInputs) -> bytes:
        """Return a static int8 file in which the framework chose every scale and rounded every weight."""
