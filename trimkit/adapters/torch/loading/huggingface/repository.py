"""Finds or downloads the files of an `hf:` model, and reads them without executing any."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from trimkit.adapters.torch.loading.checkpoints import read_state_dict
from trimkit.core.errors import InputError, summarize_error

type ModelFiles = dict[str, bytes]
"""The content of a model's configuration and tokenizer files, by relative POSIX path."""

CONFIG_FILE, MODULES_FILE, WEIGHTS_FILE = "config.json", "modules.json", "model.safetensors"
_PICKLED_WEIGHTS_FILE = "pytorch_model.bin"
_ENCODER_PATTERNS = (
    *(CONFIG_FILE, "preprocessor_config.json", "processor_config.json", "sentence_*_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "*.model"),
)
_ROOT_PATTERNS = (MODULES_FILE, "config_sentence_transformers.json")
_MODULE_DIRECTORIES = "[0-9]*_*/"
"""sentence-transformers names a module's directory after its index and type, as in `1_Pooling`."""


def parse_json(files: ModelFiles, name: str, default: Any = None) -> Any:
    try:
        return json.loads(files[name]) if name in files else default
    except ValueError as error:
        raise InputError(f"the model's {name} is not valid JSON: {summarize_error(error)}") from error


def encode_json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


@dataclass(frozen=True)
class Repository:
    reference: str
    directory: Path
    """A saved directory, or a snapshot in the Hugging Face cache, whose weights may not be downloaded yet."""

    @classmethod
    def open(cls, reference: str) -> Self:
        location = Path(reference.partition(":")[2])
        if location.is_absolute():
            return cls(reference, location)
        return cls(reference, _download_files(reference, [*_ENCODER_PATTERNS, *_ROOT_PATTERNS]))

    @cached_property
    def _modules(self) -> list[dict[str, Any]]:
        modules = parse_json(_read_files(self.directory, [MODULES_FILE]), MODULES_FILE, [])
        for module in modules if isinstance(modules, list) else [None]:
            if not isinstance(module, dict) or not all(
                isinstance(module.get(key), str) for key in ("path", "type")
            ):
                raise InputError(f"each entry in {MODULES_FILE} of {self.reference} needs a path and a type")
            if Path(module["path"]).name != module["path"] or module["path"] == "..":
                raise InputError(
                    f"{MODULES_FILE} of {self.reference} names '{module['path']}', which is not one of its "
                    "subdirectories"
                )
        return modules

    @property
    def encoder_subdirectory(self) -> str:
        """Early sentence-transformers versions saved the encoder in a subdirectory."""
        return self._modules[0]["path"] if self._modules else ""

    def read_files(self) -> ModelFiles:
        """Return every file but the weights, with the encoder's files at the top level."""
        patterns = [*_ROOT_PATTERNS, *(f"{module['path']}/{CONFIG_FILE}" for module in self._modules[1:])]
        files = _read_files(self.directory, [pattern.lstrip("/") for pattern in patterns])
        files |= _read_files(self.directory / self.encoder_subdirectory, _ENCODER_PATTERNS)
        if self.encoder_subdirectory:
            files[MODULES_FILE] = encode_json([self._modules[0] | {"path": ""}, *self._modules[1:]])
        return files

    def read_weights(self, subdirectory: str) -> dict[str, torch.Tensor]:
        """Return the tensors of one file or of its shards. A pickle is read only without safetensors."""
        directory = self.directory / subdirectory
        for name in (WEIGHTS_FILE, _PICKLED_WEIGHTS_FILE):
            path, index_name = directory / name, f"{name}.index.json"
            if not (path.is_file() or Path(self.reference.partition(":")[2]).is_absolute()):
                patterns = [name, index_name, f"{path.stem}-*-of-*{path.suffix}"]
                _download_files(self.reference, patterns, self.directory.name)
            if path.is_file():
                return read_state_dict(path)
            if index := parse_json(_read_files(directory, [index_name]), index_name):
                shards = sorted({Path(shard).name for shard in index["weight_map"].values()})
                return {key: x for shard in shards for key, x in read_state_dict(directory / shard).items()}
        location = "/".join(filter(None, (self.reference, subdirectory)))
        raise InputError(f"{location} has neither {WEIGHTS_FILE} nor {_PICKLED_WEIGHTS_FILE}")


def _read_files(directory: Path, patterns: Iterable[str]) -> ModelFiles:
    paths = (path for pattern in patterns for path in sorted(directory.glob(pattern)) if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def _download_files(reference: str, patterns: list[str], commit: str | None = None) -> Path:
    """Return the snapshot's directory. Without a network, the hub's client uses its cache."""
    from huggingface_hub import snapshot_download

    name, _, revision = reference.partition(":")[2].partition("@")
    try:
        snapshot = snapshot_download(
            name,
            revision=commit or revision or None,
            allow_patterns=[prefix + pattern for pattern in patterns for prefix in ("", _MODULE_DIRECTORIES)],
            ignore_patterns=["onnx/*", "openvino/*"],
        )
    except Exception as error:  # The client raises its own errors, and those of its HTTP library.
        raise InputError(
            f"{reference} is not a directory, and cannot be downloaded ({summarize_error(error)}). Check the "
            "name, run `hf auth login` for a private model, or give a saved directory as `hf:PATH`."
        ) from error
    return Path(snapshot)
