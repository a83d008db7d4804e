"""The low-bit student model that block reconstruction and the generator methods train."""

import copy
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from trimkit.adapters.torch.device import DeviceRunner
from trimkit.adapters.torch.fx.folding import AffineLayer, trace_values
from trimkit.adapters.torch.model import TorchModel
from trimkit.adapters.torch.outputs import list_outputs
from trimkit.adapters.torch.quantization import fake_quantize
from trimkit.adapters.torch.quantization.fake_quantize import ActivationQuantizer, LearnedRounding
from trimkit.adapters.torch.quantization.graph import TorchGraph
from trimkit.adapters.torch.quantization.qat import FakeQuantizedModel
from trimkit.adapters.torch.training.optimization import (
    compute_cosine_decay,
    run_optimizer_step,
    scale_learning_rates,
)
from trimkit.adapters.torch.weights import to_array, to_tensor
from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.least_squares import LeastSquaresSolver
from trimkit.algorithms.quantization.calibration.clipping import ClippingSearch
from trimkit.algorithms.quantization.graph import OperatorRole
from trimkit.algorithms.quantization.placement import place_low_bit_quantizers
from trimkit.algorithms.quantization.weight_rounding import quantize_gptq
from trimkit.core.errors import InputError
from trimkit.core.signature import InputArrays, OutputSpec
from trimkit.formats.comparison import resize_inputs
from trimkit.options.quantize import QuantizeOptions

_CLIPPING_SEARCH = ClippingSearch(tuple(torch.logspace(0, -5, 31, base=2).tolist()), error_power=2)
_MAX_SAMPLED_VALUES = 2**16


@dataclass(frozen=True)
class StudentSettings:
    weight_lr: float = 5e-3
    """Adam's learning rate for the weights, in quantization steps."""
    weight_scale_lr: float = 1e-3
    """Relative to each channel's scale."""
    bias_lr: float = 1e-3
    """Relative to the RMS of the layer's output."""
    activation_scale_lr: float = 3e-3
    """Relative to each activation's scale."""
    weight_freeze_fraction: float = 0.85
    """After this fraction of the training, the weights are frozen and only scales and biases adapt."""
    max_initial_rounding_offset: float = 0.3
    """How many quantization steps a weight starts toward its float value, so borderline ones flip first."""


def get_initialization_sample_count(input_size: int) -> int:
    """Return the number of samples that initialize a student. All their activations are held in memory."""
    return min(2048, max(16, 2**19 // input_size))


class ActivationRecorder(nn.Module):
    """An identity that keeps its last input."""

    def forward(self, values: Tensor) -> Tensor:
        self.values = values
        return values


class Student(FakeQuantizedModel):
    settings = StudentSettings()
    output_variances: list[Tensor]
    """They make the errors of outputs in different units comparable."""

    def __init__(
        self, model: TorchModel, calibration: Sequence[InputArrays], options: QuantizeOptions
    ) -> None:
        """`calibration` holds one batch per sample size."""
        start_time = time.monotonic()
        super().__init__(model, calibration, options)
        self.finalization_seconds = (time.monotonic() - start_time) / 2
        """The estimated duration of `finalize`, which traces the model again."""
        self.folded.module.requires_grad_(False)
        roundings: dict[str, LearnedRounding] = {}
        for name, layer in self.layers.items():
            if isinstance(layer.weight_quantizer, fake_quantize.WeightQuantizer):
                roundings[name] = LearnedRounding(layer.weight, layer.weight_quantizer)
            layer.weight_quantizer = nn.Identity()
        if not roundings:
            raise InputError("`exclude` leaves no layer to quantize")
        recorders = {name: ActivationRecorder() for name in self._find_block_outputs()}
        self.float_network = copy.deepcopy(self.insert_modules(recorders))
        output_rms = self._initialize_weights(calibration, roundings)
        modules = dict(self.activation_quantizers)
        for name, recorder in recorders.items():
            modules[name] = nn.Sequential(recorder, modules.get(name, nn.Identity()))
        self.network = self.insert_modules(modules)
        self.runner = DeviceRunner(model.signature, self.float_network)
        self.runner.move_to_device(self.network)
        self.output_variances = [variance.to(self.runner.device) for variance in self.output_variances]
        self.optimizer = self._create_optimizer(list(roundings.values()), output_rms)
        self.components = {"student": self.network, "student_optimizer": self.optimizer}

    def train_step(self, loss: Tensor, progress_fraction: float) -> None:
        scale_learning_rates(self.optimizer, compute_cosine_decay(progress_fraction))
        if progress_fraction > self.settings.weight_freeze_fraction:
            self.optimizer.param_groups[0]["lr"] = 0.0
        run_optimizer_step(self.optimizer, loss)

    def get_block_outputs(self) -> list[tuple[Tensor, Tensor]]:
        """Return each block's last output in `network` and in `float_network`."""
        outputs = (
            [module.values for module in network.modules() if isinstance(module, ActivationRecorder)]
            for network in (self.network, self.float_network)
        )
        return list(zip(*outputs, strict=True))

    def _create_optimizer(self, roundings: list[LearnedRounding], output_rms: dict[nn.Module, float]) -> Any:
        settings, quantizers = self.settings, self.activation_quantizers.values()
        groups = [
            {"params": [rounding.latent_weight for rounding in roundings], "lr": settings.weight_lr},
            {"params": [rounding.log_scale_ratios for rounding in roundings], "lr": settings.weight_scale_lr},
            {"params": [q.log_scale_ratio for q in quantizers], "lr": settings.activation_scale_lr},
        ]
        for layer, rms in output_rms.items():
            groups.append({"params": [layer.bias.requires_grad_()], "lr": settings.bias_lr * rms})
        return torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)

    def _calibrate_activations(self, batches: Iterable[InputArrays]) -> dict[str, ActivationQuantizer]:
        """Weight the clipping error by the squared gradient: early layers are sensitive to small values."""
        batches, signature = list(batches), self.signature
        self.placement = place_low_bit_quantizers(
            self.folded.nodes, self.excluded, self.options.activation_bits
        )
        self.probe_inputs = resize_inputs(signature, [x[:1] for x in batches[0]], signature.dynamic_sizes)
        with torch.no_grad():
            outputs = [list_outputs(self.folded.module(*self._to_tensors(x)), signature) for x in batches]
        self.output_variances = [
            _compute_variance(spec, [x[index] for x in outputs])
            for index, spec in enumerate(signature.outputs)
        ]
        recorders = {name: ActivationRecorder() for name in self.placement.bits}
        network, sample_count = self.insert_modules(recorders), sum(len(batch[0]) for batch in batches)
        samples, extremes = defaultdict[str, list[Tensor]](list), defaultdict[str, list[float]](list)
        for batch in batches if recorders else ():
            grads = self._compute_activation_grads(network, list(recorders.values()), batch)
            value_count = max(1, _MAX_SAMPLED_VALUES * len(batch[0]) // sample_count)
            for (name, recorder), grad in zip(recorders.items(), grads, strict=True):
                if (tensor := recorder.values.detach()).numel():
                    indices = torch.randint(tensor.numel(), (value_count,))
                    samples[name].append(torch.stack([tensor.take(indices), grad.take(indices).square()]))
                    extremes[name] += tensor.min().item(), tensor.max().item()
        quantizers: dict[str, ActivationQuantizer] = {}
        for name, bits in self.placement.bits.items():
            values, importance = torch.cat(samples[name] or [torch.zeros(2, 1)], 1).numpy()
            value_range = min(extremes[name], default=0), max(extremes[name], default=0)
            weights = importance if importance.any() else None
            qparams = _CLIPPING_SEARCH.search_qparams(values, *value_range, bits, weights)
            quantizers[name] = fake_quantize.LowBitActivationQuantizer(qparams, self.target == "portable")
        return quantizers

    def _compute_activation_grads(
        self, network: nn.Module, recorders: list[ActivationRecorder], batch: InputArrays
    ) -> Sequence[Tensor]:
        """Differentiate a random projection of the standardized outputs, so that every output contributes."""
        # A clone is no leaf, so in-place operators may modify it.
        inputs = [x.requires_grad_(x.is_floating_point()).clone() for x in self._to_tensors(batch)]
        outputs = zip(list_outputs(network(*inputs), self.signature), self.output_variances, strict=True)
        terms = [
            (x * torch.randn_like(x)).sum() / variance.mean().sqrt()
            for x, variance in outputs
            if x.requires_grad
        ]
        activations = [recorder.values for recorder in recorders]
        if not terms:
            return list(map(torch.zeros_like, activations))
        return torch.autograd.grad(sum(terms), activations, materialize_grads=True)

    def _find_block_outputs(self) -> list[str]:
        """Return the computed tensors that all later ones depend on, such as residual blocks' outputs."""
        nodes = self.folded.nodes
        last_uses = {name: index for index, node in enumerate(nodes) for name in node.inputs}
        block_outputs: list[str] = []
        live_tensors = set(self.folded.inputs)
        for index, node in enumerate(nodes):
            live_tensors = {x for x in (*live_tensors, *node.outputs) if last_uses.get(x, -1) > index}
            if len(live_tensors) == 1 and node.role != OperatorRole.DATA_MOVEMENT:
                block_outputs += live_tensors & self.folded.float_tensors
        return block_outputs

    @torch.no_grad()
    def _initialize_weights(
        self, calibration: Sequence[InputArrays], roundings: dict[str, LearnedRounding]
    ) -> dict[nn.Module, float]:
        """Refit and round each layer to compensate for upstream error. Return each layer's output RMS."""
        targets: dict[nn.Module, list[Tensor]] = defaultdict(list)

        def record_target(node: fx.Node, value: Any) -> None:
            if node.op == "call_module":
                targets[self.folded.module.get_submodule(node.target)].append(value)

        def fit_layer(layer: nn.Module, inputs: list[Tensor]) -> None:
            # A layer with several calls, or with a data-dependent input size, keeps round-to-nearest weights.
            if layer in originals and call_counts[layer] == 1 and _have_equal_rows(inputs, targets[layer]):
                self._fit_layer(layer, originals[layer], inputs, targets[layer])

        for batch in calibration:
            trace_values(self.folded.module, self._to_tensors(batch), record_target)
        float_layers = TorchGraph(self.folded).layers
        originals = {self.layers[name]: float_layers[name] for name in roundings}
        for name, rounding in roundings.items():
            self.layers[name].weight_quantizer = rounding
        call_counts = Counter(self.layers.values())
        _run_in_lockstep(self.network, list(map(self._to_tensors, calibration)), fit_layer)
        return {
            layer: float(torch.cat([x.flatten() for x in targets[layer]]).square().mean().sqrt().nan_to_num())
            for layer in originals
        }

    def _fit_layer(
        self, layer: AffineLayer, original: LinearLayer, inputs: list[Tensor], targets: list[Tensor]
    ) -> None:
        rounding, mask = layer.weight_quantizer, original.matrix != 0
        solver = LeastSquaresSolver(original, sum(map(len, inputs)))
        for batch_inputs, batch_targets in zip(inputs, targets, strict=True):
            solver.add_outputs(batch_inputs.numpy(), batch_targets.numpy())
        fitted = solver.solve(mask=None if mask.all() else mask)
        hessian, bits = solver.hessian, self.options.weight_bits
        values, scales = quantize_gptq(fitted.matrix, fitted.bias, hessian, mask, rounding.quant_max, bits)
        rounding.initial_scales.copy_(torch.from_numpy(scales).view_as(rounding.initial_scales))
        quantized = to_tensor(values.reshape(original.weight.shape)).float()
        offsets = to_tensor(fitted.weight) / rounding.initial_scales - quantized
        max_offset = self.settings.max_initial_rounding_offset
        rounding.latent_weight.copy_(quantized + offsets.clamp(-max_offset, max_offset))
        layer.bias.copy_(torch.from_numpy(solver.compute_bias(to_array(rounding(layer.weight)))))


def _have_equal_rows(inputs: list[Tensor], targets: list[Tensor]) -> bool:
    return all(0 < len(x) == len(y) for x, y in zip(inputs, targets, strict=True))


def _compute_variance(spec: OutputSpec, batches: Sequence[Tensor]) -> Tensor:
    """Return the variance of each channel of a regression, and of all elements of any other output."""
    if spec.task == "regression" and spec.is_batched and spec.shape and not spec.dynamic_axes:
        values = torch.cat([(x.movedim(1, -1) if spec.channels_first else x).flatten(0, -2) for x in batches])
    else:
        values = torch.cat([x.flatten() for x in batches]).float()
    variance = values.var(0, correction=0) if len(values) else torch.zeros(())
    return torch.where(variance > 0, variance, 1)


def _run_in_lockstep(
    network: fx.GraphModule, batches: list[list[Tensor]], callback: Callable[[nn.Module, list[Tensor]], None]
) -> None:
    """Run each node on all `batches` before the next. Before a module runs, `callback` gets its inputs."""
    interpreter, placeholders = fx.Interpreter(network), network.graph.find_nodes(op="placeholder")
    environments = [dict(zip(placeholders, batch, strict=True)) for batch in batches]
    for node in network.graph.nodes:
        if node.op == "call_module":
            callback(network.get_submodule(node.target), [values[node.args[0]] for values in environments])
        for values in environments if node.op != "placeholder" else ():
            interpreter.env = values
            values[node] = interpreter.run_node(node)
            for source in interpreter.user_to_last_uses.get(node, ()):
                del values[source]
