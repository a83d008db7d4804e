"""Implements `ModelProvider`: creates, saves and loads float PyTorch models."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trimkit.adapters.architectures import INPUT_NAME, build_architecture
from trimkit.adapters.dynamic_axes import apply_dynamic_axes
from trimkit.adapters.protocols.provider import ExampleData
from trimkit.adapters.torch import pt2
from trimkit.adapters.torch.export.conversion import SPECIALIZED_REASON
from trimkit.adapters.torch.fx import archive, deserialize
from trimkit.adapters.torch.inference import inference_mode
from trimkit.adapters.torch.loading import architectures, checkpoints, hubs, sources, vision
from trimkit.adapters.torch.loading.output_specs import describe_outputs
from trimkit.adapters.torch.loading.parametrizations import copy_network, merge_parametrizations
from trimkit.adapters.torch.loading.recorder import record_operators
from trimkit.adapters.torch.loading.signature import infer_inputs, list_input_candidates
from trimkit.adapters.torch.loading.sources import NetworkSource
from trimkit.adapters.torch.model import TorchModel
from trimkit.core.errors import InputError
from trimkit.core.signature import Signature, TensorSpec
from trimkit.options.model import ModelOptions

SampleArrays = Mapping[str, np.ndarray]

get_preprocessing_steps = hubs.get_preprocessing_steps


def create_model(options: ModelOptions, data: ExampleData, seed: int) -> TorchModel:
    torch.manual_seed(seed)
    if options.architecture:
        return _create_architecture(options, data, seed)
    if options.is_huggingface:
        from trimkit.adapters.torch import huggingface

        return huggingface.create_model(options, data)
    sample = data.inputs
    if options.input_shape and not sample:
        sample = _create_zero_sample(options.input_shape)
    if options.file:
        return pt2.load_pt2_model(Path(options.file), sample, options.dynamic_axes, data.is_transposed)
    if options.pretrained:
        _validate_head(options, options.pretrained)
        network = hubs.build_pretrained(options.pretrained, options.num_classes, download=not options.weights)
        source = NetworkSource({"pretrained": options.pretrained, "num_classes": options.num_classes})
        sample = sample or _create_zero_sample(hubs.get_input_shape(options.pretrained))
    else:
        assert options.factory
        network = sources.call_factory(options.factory, options.arguments)
        source = NetworkSource.from_factory(options)
    data = replace(data, inputs=sample, dynamic_axes=options.dynamic_axes)
    network, detector_input = _adapt_network(network, data)
    if detector_input:
        source = replace(source, reference=source.reference | {"detector_input": detector_input})
    if options.weights:
        ignored_modules = [vision.AUXILIARY_HEAD] if vision.is_segmenter(network) else []
        checkpoints.load_weights(network, Path(options.weights), ignored_modules)
    signature = _infer_signature(network, data)
    if options.pretrained:
        signature = hubs.name_classes(options.pretrained, signature)
    if record_operators(network, archive.create_example_tensors(signature, 2))[0].uses_autocast:
        # Deserializing the captured graph removes the autocast blocks, so that the model computes in float32.
        return pt2.capture_as_model(merge_parametrizations(network), signature)
    return TorchModel(network, signature, source)


def load_model(directory: Path) -> TorchModel:
    return TorchModel.load(directory)


def load_native_model(path: Path, signature: Signature) -> TorchModel:
    return TorchModel(deserialize.build_module(archive.read_program(path)), signature)


def save_in_memory_model(network: Any, data: ExampleData, directory: Path) -> ModelOptions:
    path = directory / "model.pt2"
    if isinstance(network, torch.export.ExportedProgram):
        torch.export.save(network, path)
    else:
        with torch.random.fork_rng(devices=[]):
            adapted, _ = _adapt_network(sources.unwrap_network(copy_network(network)), data)
            merged = merge_parametrizations(adapted)
            signature = TorchModel(merged, _infer_signature(merged, data)).export("native", path)
        if names := [name for spec in signature.inputs for name in spec.fixed_axes.values()]:
            raise InputError(f"`model.dynamic_axes` cannot free {names}: {SPECIALIZED_REASON}")
    return ModelOptions.model_validate({"file": str(path)})


def set_thread_count(count: int) -> None:
    torch.set_num_threads(count)


def _validate_head(options: ModelOptions, reference: str) -> None:
    """Verify planning's assumption, made from the checkpoint's name, that the head is pretrained."""
    if not options.num_classes or options.weights or options.replaces_head:
        return
    if (class_count := hubs.get_class_count(reference)) != options.num_classes:
        raise InputError(
            f"{reference} has {class_count} classes, so `num_classes: {options.num_classes}` would give it a "
            "random head. Remove `num_classes`, or give the checkpoint's full name with its tag and add a "
            "`train` stage."
        )


def _create_architecture(options: ModelOptions, data: ExampleData, seed: int) -> TorchModel:
    if data.inputs and len(data.inputs) > 1:
        raise InputError(f"`{options.architecture}` takes one input, but the data holds {list(data.inputs)}")
    shape = next(iter(data.inputs.values())).shape[1:] if data.inputs else None
    spec = build_architecture(options, shape, data.output_width, seed)
    network = architectures.BuiltinNetwork(spec).eval()
    if options.weights:
        checkpoints.load_weights(network, Path(options.weights))
    input_spec = TensorSpec(
        name=INPUT_NAME, shape=spec.input_shape, channels_first=len(spec.input_shape) == 3
    )
    reference = options.model_dump(include={"architecture", "hidden"})
    reference |= {"input_shape": list(spec.input_shape), "num_classes": spec.output_width}
    signature = describe_outputs(
        network, Signature(inputs=apply_dynamic_axes([input_spec], options.dynamic_axes))
    )
    return TorchModel(network, signature, NetworkSource(reference))


def _create_zero_sample(shape: Any) -> SampleArrays:
    return {INPUT_NAME: np.zeros((1, *shape), np.float32)}


def _get_sample(data: ExampleData) -> SampleArrays:
    if not data.inputs:
        raise InputError("a PyTorch model declares no input shape; set `data` or `model.input_shape`")
    return data.inputs


def _adapt_network(network: nn.Module, data: ExampleData) -> tuple[nn.Module, vision.DetectorInput | None]:
    detector_input = None
    if vision.is_detector(network):
        if data.dynamic_axes:
            raise InputError(
                "`model.dynamic_axes` does not apply to a torchvision detector, whose anchors are computed "
                "for one image size. Choose that size with the `resize` step of `data.preprocess`."
            )
        detector_input = vision.describe_detector_input(network, _get_sample(data))
    return vision.adapt_network(network, detector_input), detector_input


def _infer_signature(network: nn.Module, data: ExampleData) -> Signature:
    with inference_mode(network):
        candidates = list_input_candidates(network, _get_sample(data))
        inputs = vision.free_image_size(network, infer_inputs(network, candidates, 2, data.is_transposed))
        signature = describe_outputs(network, Signature(inputs=apply_dynamic_axes(inputs, data.dynamic_axes)))
    return vision.declare_tasks(network, signature)
