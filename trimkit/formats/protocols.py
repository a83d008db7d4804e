"""The interfaces of a file format. `registry` maps a format's name to the modules that implement them."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from trimkit.algorithms.quantization.graph import ModelGraph
from trimkit.core.signature import InputArrays, Signature
from trimkit.formats.conventions import IoConventions
from trimkit.formats.model_info import ModelInfo
from trimkit.formats.session import AxisNames, RuntimeSession


class Runtime(Protocol):
    def open_session(self, source: Path | bytes, threads: int | None = None) -> RuntimeSession: ...


class Inspector(Protocol):
    """Uses no graph reader, so that it is an independent check of the written files."""

    def inspect_model(self, path: Path, sample: InputArrays) -> ModelInfo:
        """Read the layers, with the shapes that they have for `sample`, a batch of size 1."""

    def infer_conventions(self, path: Path) -> IoConventions: ...


class GraphFormat(Protocol):
    def inline_external_data(self, path: Path) -> bytes:
        """Return the file's content, including any weights that it stores in other files."""

    def declare_dynamic_axes(self, content: bytes, inputs: AxisNames, outputs: AxisNames) -> bytes:
        """Return `content` with these axes of its inputs and outputs declared as dynamic."""

    def normalize_graph(self, path: Path, signature: Signature) -> None:
        """Rewrite a converter's float file, in place, into the form that `open_graph` expects."""

    def open_graph(self, path: Path, signature: Signature) -> ModelGraph: ...

    def encode_sparse_weights(self, content: bytes) -> bytes:
        """Return `content` with sparse weight tensors, if the format has them and they are smaller."""


class LoadedFile(Protocol):
    """A model file, loaded on its runtime or in its framework. It takes channels-last inputs."""

    signature: Signature

    def predict(self, batch: InputArrays) -> np.ndarray:
        """Return the first of `predict_outputs`."""

    def predict_outputs(self, batch: InputArrays) -> list[np.ndarray]:
        """Return the signature's outputs in the file's layout, for a batch of any size."""

    def create_timed_call(self, sample: InputArrays) -> Callable[[], object]: ...

    def inspect_model(self) -> ModelInfo: ...
