"""What the pipeline needs to know about a text model, besides its `tokenizers` file."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from trimkit.core.results import TaskOption

TOKENIZER_FILE_NAME = "tokenizer.json"
"""A `tokenizers` file that truncates to the model's maximum length, and does not pad."""
ANSWER_OUTPUT_NAMES = ("start_logits", "end_logits")
"""The outputs of a model for extractive question answering."""
NO_TOKENIZER_MESSAGE = (
    "the input is text, but the model has no tokenizer. Text needs an `hf:` text model, or a file that "
    "trimkit made from one, with its manifest. For another model, pass token IDs in an .npz."
)
SENTENCE_MODULES_PREFIX = "sentence_modules."
"""Starts the names of the layers that follow the encoder in a sentence-transformers model."""
_SPEC_FILE_NAME = "text_model.json"


def list_placeholder_labels(count: int) -> list[str]:
    """Return the names that transformers gives to the outputs of an unnamed head."""
    return [f"LABEL_{index}" for index in range(count)]


class TokenizerSpec(BaseModel, defer_build=True):
    input_names: list[Literal["input_ids", "attention_mask", "token_type_ids"]]
    """The model's inputs."""
    pad_id: int = 0
    pair_encoding: Literal["joint", "separate"] = "joint"
    """Whether a pair is one sequence, or two sequences whose embeddings are compared."""
    prompt: str = Field("", exclude_if=lambda prompt: not prompt)
    """Prepended to the first text of each sequence, before it is tokenized."""


class TextModelSpec(TokenizerSpec):
    """Stored beside `TOKENIZER_FILE_NAME` by the task that looks up a model's preprocessing."""

    task: TaskOption = None
    """From the model's configuration. It determines how labels are read if the recipe has no `task`."""
    label_names: list[str] | None = None
    """In output order. None if the configuration has only placeholders, such as LABEL_0."""

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """Return None if the model has no tokenizer."""
        path = directory / _SPEC_FILE_NAME
        return cls.model_validate_json(path.read_bytes()) if path.exists() else None

    def write(self, directory: Path) -> None:
        (directory / _SPEC_FILE_NAME).write_text(self.model_dump_json(), "utf-8")
