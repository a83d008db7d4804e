"""Data-free sample synthesis. Each function runs for about `seconds`, and resumes from `scratch`."""

from pathlib import Path
from typing import Protocol

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.quantization.learned_parameters import LearnedParameters
from trimkit.algorithms.quantization.synthetic_samples import SyntheticSamples
from trimkit.options.quantize import QuantizeOptions


class SynthesisAdapter[M: FloatModel = FloatModel](Protocol):
    def synthesize_samples(
        self, model: M, method: str, count: int | None, seconds: float, seed: int, scratch: Path
    ) -> SyntheticSamples:
        """Synthesize samples with one of `Framework.data_free_methods`, without modifying `model`.

        If `count` is None, it is derived from `seconds`.
        """


class LowBitSynthesisAdapter[M: FloatModel = FloatModel](SynthesisAdapter[M], Protocol):
    """Required of an adapter that also implements `ReconstructionAdapter`."""

    SYNTHESIS_TIME_FRACTIONS: dict[str, float]
    """By method, the fraction of the time for synthesis. Reconstruction gets the rest."""
    ALTERNATING_METHODS: set[str]
    """The methods for which `train_generator_and_student` replaces synthesis and reconstruction."""

    def train_generator_and_student(
        self, model: M, options: QuantizeOptions, seconds: float, seed: int, scratch: Path
    ) -> tuple[FloatModel, LearnedParameters, SyntheticSamples]:
        """Alternate generator and student steps. Return the result of `reconstruct_model`, plus samples."""
