"""Reading model files in a framework's `native` format."""

from pathlib import Path
from typing import Protocol

import numpy as np

from trimkit.algorithms.quantization.graph import ModelGraph
from trimkit.core.results import LayerInfo
from trimkit.core.signature import Signature


class NativeInspectionAdapter(Protocol):
    def describe_layers(self, path: Path, signature: Signature) -> list[tuple[LayerInfo, np.ndarray]]:
        """Return the metadata and the dequantized weights of each layer that has a kernel."""


class NativeGraphAdapter(Protocol):
    def open_graph(self, path: Path, signature: Signature) -> ModelGraph: ...
