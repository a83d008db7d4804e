"""One module per `data.source`, each with a function `read_source(request) -> SourceData`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trimkit.core.preprocessing_spec import PreprocessingSpec, StepSpec
from trimkit.core.results import TaskOption
from trimkit.data.text.tokenizer import TextTokenizer
from trimkit.options.data import DataOptions


@dataclass(frozen=True)
class SourceRequest:
    options: DataOptions
    scratch_directory: Path
    """An empty temporary directory inside the data directory."""
    stored_preprocessing: PreprocessingSpec
    """From the manifest of an existing model, or empty."""
    default_steps: Sequence[StepSpec]
    declared_classes: dict[str, list[str]]
    """By target, from `data.classes`, or else from the manifest of an existing model."""
    task: TaskOption
    is_externally_trained: bool
    tokenizer: TextTokenizer | None = None
    output_names: Sequence[str] = ()
    """The model's outputs, if they are known before it is loaded."""
