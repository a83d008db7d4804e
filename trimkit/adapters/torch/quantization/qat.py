"""Implements `QatAdapter`: a folded model with fake quantizers, which every gradient method trains."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from trimkit.adapters.torch import pt2
from trimkit.adapters.torch.fx import archive, deserialize, folding
from trimkit.adapters.torch.fx.nodes import FoldedModel
from trimkit.adapters.torch.inference import inference_mode
from trimkit.adapters.torch.model import TorchModel
from trimkit.adapters.torch.quantization.fake_quantize import ActivationQuantizer, WeightQuantizer
from trimkit.algorithms.layer_patterns import match_excluded_layers
from trimkit.algorithms.quantization.calibration.clipping import calibrate_activations
from trimkit.algorithms.quantization.learned_parameters import LearnedParameters, compute_fingerprint
from trimkit.algorithms.quantization.placement import place_quantizers
from trimkit.core.errors import InputError
from trimkit.core.signature import InputArrays
from trimkit.core.targets import MICRO_TARGETS, TargetName
from trimkit.formats.comparison import resize_inputs
from trimkit.options.quantize import QuantizeOptions


def prepare_qat(
    model: TorchModel,
    calibration: Iterable[InputArrays],
    options: QuantizeOptions,
    target: TargetName = "cpu",
) -> FakeQuantizedModel:
    return FakeQuantizedModel(model, calibration, options, target)


class FakeQuantizedModel(TorchModel):
    """`network` is `folded.module` with activation quantizers inserted. Both share their layers."""

    def __init__(
        self,
        model: TorchModel,
        batches: Iterable[InputArrays],
        options: QuantizeOptions,
        target: TargetName = "cpu",
    ) -> None:
        self.signature, self.options, self.target = model.signature, options, target
        with inference_mode(model.network):
            program = archive.capture_program(model.network, model.signature)
        self.folded = FoldedModel(program, model.signature)
        self.layers = self.folded.layers
        if not self.layers:
            raise InputError("the model has no convolution or dense layer to quantize")
        self.excluded = match_excluded_layers(self.layers, options.exclude)
        self.placement = place_quantizers(self.folded.nodes, self.excluded, options.activation_bits)
        self.probe_inputs: InputArrays = []
        self.activation_quantizers = self._calibrate_activations(batches)
        for name in self.layers.keys() - self.excluded:
            layer = self.layers[name]
            is_per_tensor = target in MICRO_TARGETS and layer.weight.ndim == 2
            layer.weight_quantizer = WeightQuantizer(
                layer.weight, options.weight_bits, layer.is_depthwise, is_per_tensor
            )
        self.network = self.insert_modules(self.activation_quantizers)

    def insert_modules(self, modules: Mapping[str, nn.Module]) -> fx.GraphModule:
        """Return the folded module with each of `modules` applied to the tensor that its key names."""
        module = self.folded.module
        graph, attributes = fx.Graph(), deserialize.get_state_tensors(module) | dict(module.named_modules())
        copies: dict[fx.Node, fx.Node] = {}
        for node in module.graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.name in modules:
                attributes[target := f"_quantizers.{node.name}_quantizer"] = modules[node.name]
                copies[node] = graph.call_module(target, (copies[node],))
        return deserialize.assemble_module(graph, attributes)

    def finalize(self) -> tuple[TorchModel, LearnedParameters]:
        """Return a float model with fake-quantized weights, and the learned activation qparams."""
        module = copy.deepcopy(self.folded.module).cpu()
        for layer in module.modules():
            if isinstance(layer, folding.AffineLayer):
                layer.weight.data = layer.weight_quantizer(layer.weight).detach().contiguous()
                layer.weight_quantizer = nn.Identity()
        originals = dict(zip(module.graph.nodes, self.folded.module.graph.nodes, strict=True))
        entries = []

        def record_qparams(node: fx.Node, value: Any) -> None:
            if (owner := self.placement.owners.get(originals[node].name)) and value.numel():
                qparams = self.activation_quantizers[owner].get_qparams()
                entries.append((compute_fingerprint(value.numpy()), qparams))

        folding.trace_values(module, self._to_tensors(self.probe_inputs), record_qparams)
        return pt2.capture_as_model(module, self.signature), LearnedParameters(self.probe_inputs, entries)

    def _to_tensors(self, batch: InputArrays) -> list[torch.Tensor]:
        return [torch.tensor(array) for array in self.signature.to_model_layout(batch)]

    def _calibrate_activations(self, batches: Iterable[InputArrays]) -> dict[str, ActivationQuantizer]:
        bits = self.placement.bits

        def trace_batch(batch: InputArrays, record: Callable[[str, np.ndarray], None]) -> None:
            def record_node(node: fx.Node, value: Any) -> None:
                if node.name in bits and value.numel():
                    record(node.name, value.numpy())

            folding.trace_values(self.folded.module, self._to_tensors(batch), record_node)

        qparams, _, probe = calibrate_activations(batches, trace_batch, bits)
        # A format that cannot keep an axis dynamic fixes it at the example size.
        self.probe_inputs = resize_inputs(self.signature, probe, self.signature.dynamic_sizes)
        return {name: ActivationQuantizer(qparams[name], self.target == "portable") for name in bits}
