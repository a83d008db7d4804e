"""Creating, saving, running and exporting float models."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trimkit.adapters.dynamic_axes import DynamicAxes
from trimkit.core.signature import InputArrays, Signature
from trimkit.options.model import ModelOptions


@dataclass(frozen=True)
class ExampleData:
    """The dataset properties that model construction needs."""

    inputs: Mapping[str, np.ndarray] | None
    """A few preprocessed training samples by input name, channels-last; None without data."""
    output_width: int | None
    """The number of classes, labels or regression targets; None unless the data has exactly one target."""
    is_transposed: bool = False
    """Whether the samples were stored channels-first."""
    dynamic_axes: DynamicAxes = field(default_factory=dict)
    """`model.dynamic_axes`, for `save_in_memory_model`, which gets no `ModelOptions`."""


class FloatModel(Protocol):
    signature: Signature

    def predict(self, batch: InputArrays) -> np.ndarray:
        """Return the first of `predict_outputs`."""

    def predict_outputs(self, batch: InputArrays) -> list[np.ndarray]:
        """Run in inference mode, in float32, and return the signature's outputs in the model's layout."""

    def save(self, directory: Path) -> None:
        """Write everything that `load_model` needs, portably and without pickle."""

    def export(self, format_name: str, path: Path) -> Signature:
        """Write one float file, with a dynamic batch axis if possible, and return that file's signature.

        The file's inputs use the names in `signature`; in TFLite, these are the SignatureDef's names.
        """


class ModelProvider(Protocol):
    """Required of every adapter."""

    def create_model(self, options: ModelOptions, data: ExampleData, seed: int) -> FloatModel:
        """Build or load the model that `options` specifies."""

    def load_model(self, directory: Path) -> FloatModel:
        """Return a new instance of a saved model."""

    def set_thread_count(self, count: int) -> None:
        """Limit this process's threads. Called once, before any other function."""


class FrameworkProvider(ModelProvider, Protocol):
    """The provider of a training framework, which also has native files, model objects and hubs."""

    def load_native_model(self, path: Path, signature: Signature) -> FloatModel:
        """Open a file of the `native` format for evaluation and timing."""

    def save_in_memory_model(self, network: Any, data: ExampleData, directory: Path) -> ModelOptions:
        """Save `network` without modifying it, and return the options that `create_model` loads it with."""

    def get_preprocessing_steps(self, name: str) -> list[Any]:
        """Return the `data.preprocess` steps that a pretrained model expects, in recipe notation."""
