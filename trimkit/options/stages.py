"""Options of the export and evaluate stages, and the top level of a recipe."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from trimkit.core.results import SCALAR_METRICS, TaskOption
from trimkit.core.targets import TargetName
from trimkit.options.base import CodeReference, Options
from trimkit.options.data import DataOptions
from trimkit.options.model import ModelOptions
from trimkit.options.quantize import QuantizeOptions
from trimkit.options.training import PruneOptions, TrainOptions
from trimkit.options.vela import VelaOptions

_STRING_TO_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
DeviceName = Literal["auto", "cpu", "cuda"]
NameList = Annotated[list[str], Field(min_length=1), _STRING_TO_LIST]
FormatList = Annotated[
    list[Literal["onnx", "tflite", "native", "huggingface"]], Field(min_length=1), _STRING_TO_LIST
]


class ExportOptions(Options):
    formats: FormatList | None = Field(None, description="Unset, `tflite` for Keras and `onnx` for PyTorch.")
    io: Literal["float", "integer"] | None = Field(
        None, description="The I/O type of int8 files; unset, `integer` only for TFLite with `full_integer`."
    )
    c_array: bool = Field(
        False, description="Also write full-integer TFLite files as C; on for a microcontroller `target`."
    )


class Requirements(Options):
    min_accuracy: float | None = Field(None, ge=0, le=1, description="On the test split, as a fraction.")
    min_auc: float | None = Field(None, ge=0, le=1, description="Macro AUC, as a fraction.")
    max_drop: NonNegativeFloat | None = Field(
        None, description="Points of the primary metric, against the baseline."
    )
    min_metrics: dict[str, float] = Field(
        {}, description="The minimum of any metric, by its name or as `OUTPUT.name`."
    )
    max_bytes: PositiveInt | None = Field(None, description="File size on disk.")
    max_latency_ms: PositiveFloat | None = Field(None, description="Median at batch 1, on one thread.")
    models: NameList | None = Field(
        None, description="The models that must comply; unset, the graph's leaves."
    )

    @field_validator("min_metrics")
    @classmethod
    def _validate_metric_names(cls, minimums: dict[str, float]) -> dict[str, float]:
        for name in minimums:
            if name.rpartition(".")[2] not in SCALAR_METRICS:
                raise ValueError(f"'{name}' is not a metric; choose from {', '.join(SCALAR_METRICS)}")
        return minimums


class EvaluateOptions(Options):
    require: Requirements | None = Field(None, description="Limits; a violation gives exit status 3.")


STAGE_OPTIONS: dict[str, type[Options]] = {
    "train": TrainOptions,
    "prune": PruneOptions,
    "quantize": QuantizeOptions,
    "export": ExportOptions,
    "evaluate": EvaluateOptions,
}


class StageHeader(Options):
    stage: Literal["train", "prune", "quantize", "export", "evaluate"] = Field(description="The stage type.")
    name: str | None = Field(None, description="The output model's name; unset, the stage type.")
    source: NameList | None = Field(
        None, alias="from", description="The model to start from; for `export`, the models to write."
    )


class FileEvaluationOptions(Options):
    """The recipe keys that `trimkit evaluate` takes."""

    data: DataOptions | None = None
    task: TaskOption = None
    metric: CodeReference | None = None


class RecipeOptions(Options):
    name: str | None = Field(None, description="Names the output directory; unset, the recipe file's name.")
    seed: NonNegativeInt = Field(0, lt=2**32, description="For initial weights, batch order and calibration.")
    frameworks: NameList | None = Field(None, description="`keras`, `torch` or both; unset, the model's own.")
    data: DataOptions | None = Field(None, description="The data set.")
    model: ModelOptions = Field(description="The model that the stages start from, named `source`.")
    task: TaskOption = Field(
        None, description="What the output means, or a mapping by output name; unset, inferred if evident."
    )
    metric: CodeReference | None = Field(
        None, description="`file.py:function`, called as `function(predict, split)`: the primary metric."
    )
    target: TargetName = Field("cpu", description="The runtime that the files are for.")
    vela: VelaOptions | None = Field(None, description="The NPU and its memories, for `target: ethos_u`.")
    device: DeviceName = Field(
        "auto", description="Where training, QAT, reconstruction and synthesis run; `auto` prefers a GPU."
    )
    stages: list[dict[str, Any]] = Field(min_length=1, max_length=200, description="The stages, in order.")
    matrix: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(
        {}, description="Lists of values by `--set` key; every combination is run."
    )
