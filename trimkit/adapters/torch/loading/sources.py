"""Describes how to construct a network, so that it can be saved and rebuilt without pickle."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from trimkit.adapters.architectures import build_architecture
from trimkit.adapters.torch.fx import deserialize, dynamic_shapes, modules
from trimkit.adapters.torch.fx.archive import SerializedProgram
from trimkit.adapters.torch.loading import architectures, hubs, vision
from trimkit.adapters.torch.loading.parametrizations import copy_network
from trimkit.core import user_code
from trimkit.core.errors import InputError, summarize_error
from trimkit.options.model import ModelOptions

_CODE_DIRECTORY, _HUB_DIRECTORY = "code", "huggingface"


@dataclass(frozen=True)
class NetworkSource:
    reference: dict[str, Any]
    """The keys of `ModelOptions` that build the network, or a `graph` with its `shapes`.

    A `detector_input` holds the arguments of `vision.adapt_network`.
    `hub_inputs` names the inputs of the model that `hub_files` describes.
    With `is_merged`, the stored tensors are those of the network after `merge_parametrizations`.
    """
    code: dict[str, bytes] = field(default_factory=dict)
    """The content of a factory's source files, by relative path."""
    hub_files: dict[str, bytes] = field(default_factory=dict)
    """The configuration and tokenizer files of a Hugging Face model, so that it rebuilds offline."""

    @classmethod
    def from_factory(cls, options: ModelOptions) -> Self:
        assert options.factory
        location, _, name = options.factory.rpartition(":")
        relative_reference = f"{Path(location).name}:{name}"
        code = {key: path.read_bytes() for key, path in user_code.find_source_files(options.factory).items()}
        return cls({"factory": relative_reference, "arguments": options.arguments}, code)

    def save(self, directory: Path) -> None:
        (directory / "source.json").write_text(json.dumps(self.reference))
        write_files(directory / _CODE_DIRECTORY, self.code)
        write_files(directory / _HUB_DIRECTORY, self.hub_files)

    @classmethod
    def load(cls, directory: Path) -> Self:
        reference = json.loads((directory / "source.json").read_text())
        code = _read_files(directory / _CODE_DIRECTORY, "*.py")
        return cls(reference, code, _read_files(directory / _HUB_DIRECTORY, "*"))

    def build_network(self, directory: Path, tensors: Mapping[str, torch.Tensor]) -> nn.Module:
        """Construct the network of a saved model. The caller loads `tensors` into it."""
        reference = self.reference
        if "graph" in reference:
            module = deserialize.build_module(SerializedProgram(reference["graph"], dict(tensors)))
            dynamic_shapes.apply_dynamic_shapes(module, reference["shapes"])
            return modules.restore_modules(module)
        if "hub_inputs" in reference:
            from trimkit.adapters.torch.loading.huggingface import configuration, network

            model_configuration = configuration.ModelConfiguration(self.hub_files)
            return network.build_uninitialized_network(model_configuration, reference["hub_inputs"])
        if "architecture" in reference:
            return architectures.BuiltinNetwork(build_architecture(ModelOptions(**reference), None, None, 0))
        return vision.adapt_network(self._build_original(directory), reference.get("detector_input"))

    def _build_original(self, directory: Path) -> nn.Module:
        reference = self.reference
        if "pretrained" in reference:
            return hubs.build_pretrained(reference["pretrained"], reference["num_classes"], download=False)
        factory, root = reference["factory"], directory / _CODE_DIRECTORY
        if factory.rpartition(":")[0].endswith(".py"):
            factory = str(root / factory)
        elif self.code and str(root) not in sys.path:
            sys.path.insert(0, str(root))
        return call_factory(factory, reference["arguments"])


def write_files(root: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def _read_files(root: Path, pattern: str) -> dict[str, bytes]:
    paths = filter(Path.is_file, root.rglob(pattern))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def call_factory(reference: str, arguments: dict[str, Any]) -> nn.Module:
    factory = user_code.import_object(reference)
    try:
        network = copy_network(factory) if isinstance(factory, nn.Module) else factory(**arguments)
    except Exception as error:
        raise InputError(f"{reference} failed: {type(error).__name__}: {summarize_error(error)}") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{reference} returned a {type(network).__name__}, not a `torch.nn.Module`")
    return unwrap_network(network)


def unwrap_network(network: nn.Module) -> nn.Module:
    """Return the network without its wrappers, on the CPU, in float32 and inference mode."""
    network = getattr(network, "_orig_mod", network)
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_network(network.module)
    return network.cpu().float().eval()
