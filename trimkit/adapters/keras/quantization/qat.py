"""Implements `trimkit.adapters.protocols.qat`: quantization-aware training.

BatchNorm statistics are frozen but not folded. Folding at export only rescales each channel of a quantized
kernel, which preserves its integer values up to their sign.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from trimkit.adapters.keras.backend import keras, tf
from trimkit.adapters.keras.hooks import LayerCall, intercept_calls
from trimkit.adapters.keras.loading.signature import trace_function
from trimkit.adapters.keras.model import KerasModel, load_model
from trimkit.adapters.keras.pruning.kernels import KernelVariable, find_kernel_variables
from trimkit.adapters.keras.quantization import placement
from trimkit.adapters.keras.quantization.fake_quantize import (
    KerasActivationQuantizer,
    KerasKernelQuantizer,
    KerasPerTensorQuantizer,
)
from trimkit.adapters.keras.traversal import get_variable_owners, list_layers, list_leaf_layers
from trimkit.adapters.protocols.qat import get_weight_quant_range
from trimkit.algorithms.layer_patterns import match_excluded_layers
from trimkit.algorithms.quantization.calibration.clipping import calibrate_activations
from trimkit.algorithms.quantization.learned_parameters import LearnedParameters, compute_fingerprint
from trimkit.core.signature import InputArrays
from trimkit.core.targets import MICRO_TARGETS, TargetName
from trimkit.formats.comparison import resize_inputs
from trimkit.options.quantize import QuantizeOptions


def prepare_qat(
    model: KerasModel,
    calibration: Iterable[InputArrays],
    options: QuantizeOptions,
    target: TargetName = "cpu",
) -> KerasQatModel:
    return KerasQatModel(model, calibration, options, target)


class KerasQatModel(KerasModel):
    def __init__(
        self,
        source: KerasModel,
        calibration: Iterable[InputArrays],
        options: QuantizeOptions,
        target: TargetName,
    ) -> None:
        excluded = match_excluded_layers(find_kernel_variables(source.network), options.exclude)
        super().__init__(_copy_model(source).network, source.signature, source.factory)
        self._source, self._leaf_layers = source, list_leaf_layers(self.network)
        kernels, self._owners = find_kernel_variables(self.network), get_variable_owners(self.network)
        calls = placement.record_calls(KerasModel(self.network, self.signature))
        weighted_ids = self._find_leaf_ids(kernels.values())
        excluded_ids = self._find_leaf_ids(kernels[name] for name in excluded)
        bits = options.activation_bits
        self._placement = placement.place_call_quantizers(calls, weighted_ids, excluded_ids, bits)
        norms = placement.find_folded_norms(calls)
        self._kernel_quantizers = [
            _create_kernel_quantizer(
                kernel, self._owners[id(kernel.variable)], options.weight_bits, norms, target
            )
            for name, kernel in kernels.items()
            if name not in excluded
        ]
        self._compute_activations = trace_function(self._collect_activations, self.signature.inputs)
        qparams, ranges, probe = calibrate_activations(calibration, self._trace_batch, self._placement.bits)
        # A format that cannot keep an axis dynamic fixes it at the example size.
        self._probe = resize_inputs(self.signature, probe, self.signature.dynamic_sizes)
        if is_symmetric := target == "portable":
            qparams = {name: entry.to_symmetric() for name, entry in qparams.items()}
        self._activation_quantizers = {
            name: KerasActivationQuantizer(
                qparams[name], learns_zero_point=ranges[name][0] < 0 and not is_symmetric
            )
            for name in qparams
        }
        quantizers: list[Any] = [*self._activation_quantizers.values(), *self._kernel_quantizers]
        self._quantizer_variables = [v for q in quantizers for v in q.variables if v.trainable]
        # The trainer discovers variables through the network.
        self.network._trainable_variables.extend(self._quantizer_variables)

    def forward(self, batch: list[Any], training: bool = False) -> Any:
        return self._run_network(batch, training, lambda name, x: self._activation_quantizers[name](x))

    def finalize(self) -> tuple[KerasModel, LearnedParameters]:
        model, quantizer_ids = _copy_model(self._source), set(map(id, self._quantizer_variables))
        quantized = {id(quantizer.kernel): quantizer() for quantizer in self._kernel_quantizers}
        weights = [weight for weight in self.network.weights if id(weight) not in quantizer_ids]
        model.network.set_weights([np.asarray(quantized.get(id(weight), weight)) for weight in weights])
        qparams = []

        def record_qparams(name: str, values: np.ndarray) -> None:
            qparams.append((compute_fingerprint(values), self._activation_quantizers[name].get_qparams()))

        self._trace_batch(self._probe, record_qparams)
        return model, LearnedParameters(self._probe, qparams)

    def _find_leaf_ids(self, kernels: Iterable[KernelVariable]) -> set[int]:
        """Return the IDs of the leaf layers that contain any of `kernels`."""
        owner_ids = {id(self._owners[id(kernel.variable)]) for kernel in kernels}
        return {id(leaf) for leaf in self._leaf_layers if owner_ids & set(map(id, list_layers(leaf)))}

    def _run_network(self, batch: list[Any], training: bool, transform: Callable[[str, Any], Any]) -> Any:
        """Run with quantized kernels, and apply `transform(name, tensor)` to each placed activation."""

        def run_layer(call: LayerCall) -> Any:
            if name := self._placement.inputs.get(call.key):
                call.args[0] = transform(name, call.input)
            if isinstance(call.layer, keras.layers.BatchNormalization):
                call.kwargs["training"] = False
            name = self._placement.outputs.get(call.key)
            return transform(name, call.run()) if name else call.run()

        with self._use_quantized_kernels(), intercept_calls(self._leaf_layers, run_layer):
            return super().forward(batch, training)

    def _collect_activations(self, batch: list[Any]) -> list[Any]:
        activations = {}

        def record_activation(name: str, tensor: Any) -> Any:
            activations[name] = tensor
            return tensor

        self._run_network(batch, False, record_activation)
        return [activations[name] for name in self._placement.bits]

    def _trace_batch(self, batch: InputArrays, record: Callable[[str, np.ndarray], None]) -> None:
        """Pass each placed activation to `record`, with quantized kernels and unquantized activations."""
        tensors = self._compute_activations(*map(tf.constant, batch))
        for name, tensor in zip(self._placement.bits, tensors, strict=True):
            record(name, tensor.numpy())

    @contextmanager
    def _use_quantized_kernels(self) -> Iterator[None]:
        """Temporarily replace each kernel variable in its layer with the fake-quantized tensor."""
        with ExitStack() as stack:
            for quantizer in self._kernel_quantizers:
                attributes = vars(self._owners[id(quantizer.kernel)])
                for name in [name for name, value in attributes.items() if value is quantizer.kernel]:
                    stack.callback(attributes.update, {name: quantizer.kernel})
                    attributes[name] = quantizer()
            yield


def _copy_model(model: KerasModel) -> KerasModel:
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory))
        return model.with_network(load_model(Path(directory)).network)


def _create_kernel_quantizer(
    kernel: KernelVariable, layer: Any, bits: int, folded_norms: dict[int, Any], target: TargetName
) -> KerasKernelQuantizer:
    rank = kernel.variable.ndim
    axes = [rank - 1]
    if kernel.is_depthwise:
        axes = [rank - 2, rank - 1]
    elif type(layer).__name__.endswith("Transpose"):
        axes = [rank - 2]
    elif isinstance(layer, keras.layers.EinsumDense):
        terms, result = layer.equation.split("->")
        axes = [axis for axis, letter in enumerate(terms.split(",")[1]) if letter in result]
    is_per_tensor = target in MICRO_TARGETS and (rank == 2 or isinstance(layer, keras.layers.EinsumDense))
    quant_min, quant_max = get_weight_quant_range(bits, kernel.is_depthwise, is_per_tensor)
    if id(layer) not in folded_norms:
        # Folding a negative factor would turn `quant_min` into `quant_max + 1`.
        quant_min = -quant_max
    # A separable convolution's BatchNorm is folded into its pointwise kernel.
    norm = None if kernel.variable.name == "depthwise_kernel" else folded_norms.get(id(layer))
    gamma = getattr(norm, "gamma", None) if quant_min != -quant_max else None
    if is_per_tensor and bits == 8:
        return KerasPerTensorQuantizer(kernel.variable, axes, (quant_min, quant_max), norm)
    return KerasKernelQuantizer(kernel.variable, axes, (quant_min, quant_max), bits < 8, gamma)
