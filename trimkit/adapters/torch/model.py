"""A float PyTorch model: a network, its signature, and the source that rebuilds it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from trimkit.adapters.torch import outputs
from trimkit.adapters.torch.export.native import convert_to_pt2
from trimkit.adapters.torch.inference import inference_mode, to_input_tensors
from trimkit.adapters.torch.loading.parametrizations import merge_parametrizations
from trimkit.adapters.torch.loading.sources import NetworkSource
from trimkit.core.signature import InputArrays, Signature

WEIGHTS_FILE_NAME = "weights.safetensors"


@dataclass
class TorchModel:
    network: nn.Module
    """Takes one tensor per input, in the model layout. Pass its result to `outputs.list_outputs`."""
    signature: Signature
    source: NetworkSource | None = None
    """None if the model cannot be saved."""

    def predict(self, batch: InputArrays) -> np.ndarray:
        return self.predict_outputs(batch)[0]

    def predict_outputs(self, batch: InputArrays) -> list[np.ndarray]:
        with torch.no_grad(), inference_mode(self.network):
            result = self.network(*to_input_tensors(self.signature, batch))
        return list(map(outputs.to_numpy, outputs.list_outputs(result, self.signature)))

    def save(self, directory: Path) -> None:
        assert self.source is not None
        self.source.save(directory)
        tensors = {
            name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in self.network.state_dict().items()
        }
        save_file(tensors, directory / WEIGHTS_FILE_NAME)
        layers = self.network.named_modules()
        metadata = {
            "signature": self.signature.model_dump(),
            "sizes": {name: sizes for name, layer in layers if (sizes := _get_size_attributes(layer))},
            "unwrap_output": outputs.has_output_hook(self.network),
        }
        (directory / "model.json").write_text(json.dumps(metadata))

    @classmethod
    def load(cls, directory: Path) -> Self:
        metadata = json.loads((directory / "model.json").read_text())
        source, tensors = NetworkSource.load(directory), load_file(directory / WEIGHTS_FILE_NAME)
        network = source.build_network(directory, tensors).eval()
        if source.reference.get("is_merged"):
            network = merge_parametrizations(network)
        _restore_state(network, tensors, metadata["sizes"])
        signature = Signature(**metadata["signature"])
        if metadata["unwrap_output"]:
            outputs.attach_output_hook(network, signature)
        return cls(network, signature, source)

    def export(self, format_name: str, path: Path) -> Signature:
        network, signature = merge_parametrizations(self.network), self.signature
        # The converters are slow to import, and litert-torch is optional.
        with inference_mode(network):
            if format_name == "onnx":
                from trimkit.adapters.torch.export.onnx import convert_to_onnx

                content, signature = convert_to_onnx(network, signature)
            elif format_name == "tflite":
                from trimkit.adapters.torch.export.tflite import convert_to_tflite

                content, signature = convert_to_tflite(network, signature)
            else:
                content, signature = convert_to_pt2(network, signature)
        path.write_bytes(content)
        return signature


def _get_size_attributes(layer: nn.Module) -> dict[str, Any]:
    """Return the attributes that channel pruning may change, such as `out_channels` and `groups`."""
    return {
        name: value
        for name, value in vars(layer).items()
        if type(value) is int or (name == "normalized_shape" and isinstance(value, tuple))
    }


def _restore_state(network: nn.Module, tensors: Mapping[str, torch.Tensor], sizes: Mapping[str, Any]) -> None:
    """Load `tensors` and `sizes` into `network`, resizing the parameters that pruning changed."""
    for path, tensor in tensors.items():
        owner, _, name = path.rpartition(".")
        layer = network.get_submodule(owner)
        current = getattr(layer, name, None)
        if current is None and name == "bias":
            layer.bias = nn.Parameter(tensor)
        elif current is not None and not nn.parameter.is_lazy(current) and current.shape != tensor.shape:
            current.data = torch.empty_like(tensor)
    network.load_state_dict(tensors)
    for path, attributes in sizes.items():
        for name, value in attributes.items():
            setattr(network.get_submodule(path), name, tuple(value) if isinstance(value, list) else value)
