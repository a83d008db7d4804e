"""Options of the quantize stage."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from trimkit.options.training import TrainOptions

DEFAULT_SEARCH_MINUTES = 10


class QuantizeOptions(TrainOptions):
    mode: Literal["static", "dynamic", "weights", "float16", "qat"] = Field(
        "static", description="The quantization mode. Only `qat` takes the training keys."
    )
    calibration_samples: PositiveInt | None = Field(
        None,
        description="Training samples to calibrate on; unset, 256 to 2,048, or fewer for a large text model.",
    )
    effort: Literal["fast", "best"] = Field("best", description="`fast` is plain min/max.")
    quantizer: Literal["trimkit", "framework"] = Field(
        "trimkit", description="`framework` uses the TFLite converter's quantizer, or PT2E's observers."
    )
    full_integer: bool = Field(False, description="Forbid float fallback; on for a microcontroller `target`.")
    max_drop: NonNegativeFloat | None = Field(
        None,
        description="Return the fastest file that loses at most this many points of the primary metric.",
    )
    prune: bool = Field(False, description="With `max_drop`, search pruning and precision together.")
    weight_bits: int = Field(8, ge=2, le=8, description="Below 8 needs ONNX.")
    activation_bits: Literal[2, 3, 4, 5, 6, 7, 8, 16] = Field(8, description="Below 8 needs ONNX.")
    data_free: Literal["auto", "zeroq", "gdfq", "clusterq", "noise"] | None = Field(
        None, description="Calibrate on synthetic samples, and read no data."
    )
    minutes: PositiveFloat | None = Field(
        None, description="Time limit for `prune` (10 if unset), synthesis and low-bit reconstruction."
    )
    exclude: list[str] = Field([], description="Patterns of layer names to leave in float.")

    def _list_trimkit_keys(self) -> list[str]:
        """Return the keys whose values only trimkit's own quantizer implements."""
        names = ("mode", "effort", "max_drop", "weight_bits", "activation_bits", "exclude")
        return [name for name in names if getattr(self, name) != QuantizeOptions.model_fields[name].default]

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        is_static = self.mode in ("static", "qat")
        training_keys = sorted(self.model_fields_set & set(TrainOptions.model_fields))
        trimkit_keys = self._list_trimkit_keys() if self.quantizer == "framework" else []
        conflicts = {
            "`quantizer: framework` is plain static int8 quantization, so it cannot take "
            f"`{'`, `'.join(trimkit_keys)}`": trimkit_keys,
            f"`{', '.join(training_keys)}` needs `mode: qat`": training_keys and self.mode != "qat",
            "`full_integer` needs `mode: static` or `qat`": self.full_integer and not is_static,
            "`full_integer` leaves nothing in float, so it cannot take `exclude`": self.full_integer
            and self.exclude,
            "`activation_bits` needs `mode: static` or `qat`": self.activation_bits != 8 and not is_static,
            "`weight_bits` needs `mode: static`, `qat` or `weights`": self.weight_bits < 8
            and self.mode in ("dynamic", "float16"),
            "`data_free` needs `mode: static`": self.data_free and self.mode != "static",
            "`max_drop` reads the validation split, which `data_free` may not": self.data_free
            and self.max_drop is not None,
            "`prune` needs `max_drop`": self.prune and self.max_drop is None,
            "`prune` needs post-training quantization by trimkit, at 8 bits or more": self.prune
            and not self.supports_pruning,
        }
        for message, has_conflict in conflicts.items():
            if has_conflict:
                raise ValueError(message)
        return self

    @property
    def supports_pruning(self) -> bool:
        """Whether quantizing needs only the float file, and not its framework's model."""
        return self.mode != "qat" and self.quantizer == "trimkit" and not self.is_low_bit

    @property
    def is_low_bit(self) -> bool:
        return min(self.weight_bits, self.activation_bits) < 8

    @property
    def precision(self) -> str:
        if self.mode not in ("static", "qat"):
            return self.mode
        is_int8 = self.weight_bits == self.activation_bits == 8
        return "int8" if is_int8 else f"w{self.weight_bits}a{self.activation_bits}"
