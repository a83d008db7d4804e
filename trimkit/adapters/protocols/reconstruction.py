"""Gradient-based low-bit quantization from unlabeled samples. The result follows the contract in `qat`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.quantization.learned_parameters import LearnedParameters
from trimkit.core.signature import InputArrays
from trimkit.options.quantize import QuantizeOptions


class ReconstructionAdapter[M: FloatModel = FloatModel](Protocol):
    def reconstruct_model(
        self,
        model: M,
        size_groups: Sequence[InputArrays],
        options: QuantizeOptions,
        seconds: float,
        seed: int,
        scratch: Path,
    ) -> tuple[FloatModel, LearnedParameters]:
        """Fit a low-bit copy to `model` in about `seconds`, resuming from `scratch`.

        Each of `size_groups` is a batch of all the samples that have one size.
        Every layer's weights have `weight_bits`, and zeros stay zero. ReLU outputs and inner layers' inputs
        have `activation_bits`, with parameters shared by all consumers. 8-bit tensors are calibrated later.
        """
