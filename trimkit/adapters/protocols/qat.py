"""Quantization-aware training (QAT), and the result contract of all gradient-based quantization methods.

A method returns an ordinary float model, and `LearnedParameters` for its activations. In that model BatchNorm
is folded, and each quantized layer's weights are exactly `scale * integer`, with one positive scale per
output channel and integers within `get_weight_quant_range`. Scales are recovered from the values, so every
converter preserves the result. Excluded layers keep float weights and get no quantization parameters.
"""

from collections.abc import Iterable
from typing import Protocol

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.quantization.learned_parameters import LearnedParameters
from trimkit.core.signature import InputArrays
from trimkit.core.targets import TargetName
from trimkit.options.quantize import QuantizeOptions


def get_weight_quant_range(bits: int, is_depthwise: bool, is_per_tensor: bool = False) -> tuple[int, int]:
    """Return (quant_min, quant_max). The reduced 8-bit range avoids saturation in x86 kernels."""
    if bits < 8:
        return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    return (-127, 127) if is_depthwise or is_per_tensor else (-63, 63)


class QatModel(FloatModel, Protocol):
    """A fake-quantized model that works with `TrainingAdapter` and `KernelAdapter`, and is never saved.

    Its kernels hold the unrounded weights, so pruning masks apply to them, and zeros stay zero.
    """

    def finalize(self) -> tuple[FloatModel, LearnedParameters]:
        """Return the float model with rounded weights, and the current activation quantization parameters."""


class QatAdapter[M: FloatModel = FloatModel](Protocol):
    def prepare_qat(
        self,
        model: M,
        calibration: Iterable[InputArrays],
        options: QuantizeOptions,
        target: TargetName = "cpu",
    ) -> QatModel:
        """Return a copy of `model` with quantizers whose ranges are initialized from `calibration`.

        `calibration` is iterated once. Only the two bit widths and `exclude` are read from `options`.
        A microcontroller `target` has one scale per dense layer, and `portable` has symmetric activations.
        """
