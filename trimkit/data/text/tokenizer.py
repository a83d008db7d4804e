"""Converts text to model inputs with the `tokenizers` library."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self

from trimkit.core import progress
from trimkit.core.errors import InputError, summarize_error
from trimkit.core.manifest import Manifest
from trimkit.core.tokenizer_spec import TOKENIZER_FILE_NAME, TextModelSpec

type TextSample = tuple[str, ...]
"""One text, or a pair."""

_CHUNK_SIZE = 1024


class TokenSequence(NamedTuple):
    inputs: dict[str, list[int]]
    """By model input name."""
    offsets: list[tuple[int, int]]
    """Each token's start and end, in characters of its own text."""
    text_indices: list[int | None]
    """The member of the pair that each token belongs to, or None for a special or prompt token."""
    is_truncated: bool

    @property
    def token_count(self) -> int:
        """Without padding."""
        return sum(self.inputs["attention_mask"])


@dataclass(frozen=True)
class TextTokenizer:
    """The file at `path` is read on first use, so that arrays of token IDs do not need it."""

    path: Path
    spec: TextModelSpec
    sha256: str | None = None
    fixed_length: int | None = None
    """The length to pad and truncate to, for a model file without a dynamic axis."""

    @classmethod
    def from_directory(cls, directory: Path) -> Self | None:
        spec = TextModelSpec.read(directory)
        return cls(directory / TOKENIZER_FILE_NAME, spec) if spec else None

    @classmethod
    def from_manifest(cls, manifest: Manifest | None) -> Self | None:
        if not (manifest and (entry := manifest.tokenizer)):
            return None
        spec = TextModelSpec(**dict(entry), task=manifest.task, label_names=manifest.classes)
        first_input = manifest.inputs[0]
        return cls(entry.path, spec, entry.sha256, None if first_input.dynamic_axes else first_input.shape[1])

    def read_content(self) -> bytes:
        if not self.path.is_file():
            raise InputError(f"the tokenizer {self.path} is missing; copy it together with the model file")
        content = self.path.read_bytes()
        if self.sha256 and self.sha256 != hashlib.sha256(content).hexdigest():
            raise InputError(f"{self.path} is truncated or changed: its SHA-256 is not the manifest's")
        return content

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            from tokenizers import Tokenizer
        except ModuleNotFoundError as error:
            raise InputError(
                "text needs the `tokenizers` package, which the `text` extra installs"
            ) from error
        tokenizer = Tokenizer.from_buffer(self.read_content())
        if self.fixed_length:
            tokenizer.enable_truncation(**(tokenizer.truncation or {}) | {"max_length": self.fixed_length})
            tokenizer.enable_padding(pad_id=self.spec.pad_id, length=self.fixed_length)
        return tokenizer

    def encode_samples(
        self, samples: Iterable[TextSample], origin: str, is_separate: bool
    ) -> Iterator[list[tuple[TokenSequence, ...]]]:
        """Yield chunks with one sequence per sample, or one per text if `is_separate`.

        After the last chunk, notes report the counts of truncated samples and of samples with empty text.
        """
        sample_count = truncated_count = empty_count = 0
        for chunk in batched(samples, _CHUNK_SIZE, strict=False):
            sequences = [
                tuple(self._encode_sequence(texts, origin) for texts in (zip(x) if is_separate else [x]))
                for x in chunk
            ]
            for index, members in enumerate(sequences, sample_count):
                if not all(sequence.token_count for sequence in members):
                    raise InputError(f"{origin}: sample {index} (counting from 0) has no tokens")
                truncated_count += any(sequence.is_truncated for sequence in members)
            empty_count += sum(not all(map(str.strip, sample)) for sample in chunk)
            sample_count += len(chunk)
            yield sequences
        if truncated_count:
            progress.add_note(
                f"{truncated_count:,} of {sample_count:,} samples of {origin} were truncated to the model's "
                f"maximum length, {self._tokenizer.truncation['max_length']} tokens."
            )
        if empty_count:
            progress.add_note(
                f"{empty_count:,} of {sample_count:,} samples of {origin} have a missing or blank text, "
                "which is encoded as the empty string."
            )

    def _encode_sequence(self, texts: TextSample, origin: str) -> TokenSequence:
        """Drop each `Encoding` at once, since its overflow windows grow with the product of two lengths."""
        tokenizer, prompt = self._tokenizer, self.spec.prompt
        try:
            encoding = tokenizer.encode(prompt + texts[0], *texts[1:])
        except Exception as error:  # The library has no exception type of its own.
            raise InputError(
                f"cannot tokenize {texts[0]!r:.80} of {origin}: {summarize_error(error)}"
            ) from error
        inputs = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
        }
        offsets, text_indices = encoding.offsets, encoding.sequence_ids
        for index, (start, end) in enumerate(offsets if prompt else ()):
            if text_indices[index] == 0:
                offsets[index] = (max(start - len(prompt), 0), max(end - len(prompt), 0))
                text_indices[index] = 0 if end > len(prompt) else None
        return TokenSequence(inputs, offsets, text_indices, bool(encoding.overflowing))
