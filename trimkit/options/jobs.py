"""The options of each task function. Planning builds them, and the function reads them from `Job.options`."""

from trimkit.core.results import TaskOption
from trimkit.core.targets import TargetName
from trimkit.options.base import Options
from trimkit.options.data import DataOptions
from trimkit.options.model import ModelOptions
from trimkit.options.quantize import QuantizeOptions
from trimkit.options.training import PruneOptions, TrainOptions
from trimkit.options.vela import VelaOptions


class TargetJobOptions(Options):
    target: TargetName = "cpu"
    """The runtime that the task's file is for."""


class PretrainedStepsJobOptions(Options):
    pretrained: str
    is_size_fixed: bool = False
    """Whether an export format needs all images to have one size."""


class TokenizerJobOptions(Options):
    model_path: str


class HubPreprocessingJobOptions(PretrainedStepsJobOptions):
    class_count: int | None
    has_images: bool


class DataJobOptions(Options):
    data: DataOptions
    task: TaskOption = None
    default_steps: list[str]
    is_externally_trained: bool
    replaces_head: bool = False
    """Whether the classes come from the data alone, and not from a text model's label names."""
    output_model_path: str | None = None
    """A file without a manifest, whose output names the label columns may have."""
    manifest_model_path: str | None
    """A model file whose manifest fixes the columns, classes and fitted values."""
    install_time: int | None
    """Of the installed package that holds the factory. Only for the cache key."""


class SourceJobOptions(Options):
    model: ModelOptions
    seed: int
    is_trained: bool
    install_time: int | None
    task: TaskOption = None


class LabelsJobOptions(Options):
    should_check_predictions: bool
    is_fine_tuned: bool


class TrainJobOptions(Options):
    stage: TrainOptions
    seed: int
    is_trained: bool = True
    """Whether the input model has trained weights."""


class FinalExport(Options):
    """How a pruned model is quantized and exported, for `target_bytes`."""

    formats: list[str]
    quantize: QuantizeOptions | None


class MetricJobOptions(Options):
    metric: str | None = None
    """The recipe's `metric`. The prune and quantize stages get it only if they have a `max_drop`."""
    metric_install_time: int | None = None
    """Of the installed package that holds `metric`. Only for the cache key."""


class PruneJobOptions(TrainJobOptions, MetricJobOptions):
    stage: PruneOptions
    final_export: FinalExport | None = None


class QuantizeJobOptions(TrainJobOptions, MetricJobOptions, TargetJobOptions):
    stage: QuantizeOptions
    integer_io: bool = False
    """Whether the exported file has integer inputs and outputs."""


class ConvertJobOptions(TargetJobOptions):
    format: str
    for_full_integer: bool = False
    """Whether the recipe writes a full-integer TFLite file, which cannot contain a loop."""


class ExportJobOptions(TargetJobOptions):
    format: str
    integer_io: bool
    full_integer: bool


class SearchJobOptions(QuantizeJobOptions):
    convert: ConvertJobOptions
    export: ExportJobOptions
    is_externally_trained: bool
    """Whether the baseline may have been trained on the validation split."""
    has_gpu: bool = False
    timeout_seconds: float = 0
    """Set by the scheduler when the task starts, so it is not part of the cache key."""


class CArrayJobOptions(Options):
    model_name: str


class VelaJobOptions(Options):
    vela: VelaOptions


class ScoreJobOptions(Options):
    is_baseline: bool


class CacheKeyJobOptions(Options):
    key: str
    """Identifies what affects the result besides the input tasks, such as the CPU."""
