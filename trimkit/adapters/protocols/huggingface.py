"""What the pipeline needs of a Hugging Face model, besides `ModelProvider`."""

from pathlib import Path
from typing import Protocol

from trimkit.core.results import TaskName


class HuggingFaceAdapter(Protocol):
    def write_preprocessing(
        self, reference: str, class_count: int | None, has_images: bool, directory: Path
    ) -> None:
        """Write steps.json, and a text model's tokenizer with its `TextModelSpec`."""

    def write_hub_files(
        self, model_directory: Path, task: TaskName, label_names: list[str] | None, directory: Path
    ) -> None:
        """Write a saved model's configuration, tokenizer and modules, which accompany its ONNX files."""
