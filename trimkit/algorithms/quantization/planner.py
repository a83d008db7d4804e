"""Creates min/max, learned, weight-only and float16 plans. `ptq` builds its optimized plans on these."""

from collections.abc import Container, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from trimkit.algorithms.quantization import weight_rounding
from trimkit.algorithms.quantization.activation_plan import ActivationPlan
from trimkit.algorithms.quantization.assignment import (
    PrecisionAssignment,
    apply_kernel_constraints,
    assign_precisions,
    find_source_tensor,
)
from trimkit.algorithms.quantization.calibration import attention_masks, input_columns, statistics
from trimkit.algorithms.quantization.calibration.range_search import (
    ACTIVATIONS,
    compute_16_bit_qparams,
    compute_qparams,
)
from trimkit.algorithms.quantization.graph import OperatorRole
from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.algorithms.quantization.layerwise import LayerwiseReconstruction
from trimkit.algorithms.quantization.learned_parameters import LearnedParameters, compute_fingerprint
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.algorithms.quantization.plan import LayerWeights, QuantizationPlan
from trimkit.core.results import FloatWeights, SensitivityRecord
from trimkit.core.signature import OutputSpec
from trimkit.core.targets import MICRO_TARGETS, TargetName
from trimkit.core.tokenizer_spec import SENTENCE_MODULES_PREFIX


@dataclass(frozen=True)
class QuantizationSettings:
    outputs: tuple[OutputSpec, ...]
    full_integer: bool = False
    weight_bits: int = 8
    activation_bits: int = 8
    excluded_nodes: frozenset[str] = frozenset()
    has_data: bool = True
    """Whether the samples are real. Synthetic ones do not show the scale of the input columns."""
    target: TargetName = "cpu"


@dataclass(frozen=True)
class QuantizationResult:
    plan: QuantizationPlan
    sensitivity: list[SensitivityRecord] = field(default_factory=list)


class QuantizationPlanner:
    def __init__(self, executor: GraphExecutor, settings: QuantizationSettings) -> None:
        self.executor, self.graph, self.settings = executor, executor.graph, settings
        self.sample_indices = np.arange(len(executor.samples))
        self.quant_max = 2 ** (settings.weight_bits - 1) - 1
        self.unnormalized_layers = input_columns.find_unnormalized_layers(executor, settings.has_data)
        sentence_layers = {name for name in self.graph.layers if name.startswith(SENTENCE_MODULES_PREFIX)}
        float_layers = set() if settings.full_integer else self.unnormalized_layers | sentence_layers
        self.excluded_nodes = settings.excluded_nodes | float_layers
        """Nodes whose arithmetic and weights stay in float."""
        self.weight_quant_max = {
            name: min(127 if layer.is_depthwise else self.graph.weight_quant_max, self.quant_max)
            for name, layer in self.graph.layers.items()
            if name not in self.excluded_nodes
        }
        self.dense_layers = {
            name for name in self.weight_quant_max if not self.graph.layers[name].geometry.kernel
        }
        self.per_tensor_layers = self.dense_layers if settings.target in MICRO_TARGETS else set()
        """Older TFLite Micro builds silently apply a dense layer's first scale to all its channels."""
        self.is_portable = settings.target == "portable"
        self._int8_only_nodes = [
            node for node in self.graph.nodes if settings.target in node.int8_only_targets
        ]

    @cached_property
    def ranges(self) -> dict[str, statistics.ValueRange]:
        """Each float tensor's minimum and maximum. A caller that has observed them may assign this."""
        return statistics.compute_ranges(self.executor)

    @cached_property
    def _masked_tensors(self) -> set[str]:
        return attention_masks.find_masked_tensors(self.executor, self.ranges)

    @cached_property
    def _mask_ranges(self) -> dict[str, statistics.ValueRange]:
        """Replaces the calibrated ranges of attention masks that `full_integer` forces to integers."""
        masked = self._masked_tensors if self.settings.full_integer else ()
        return attention_masks.clip_mask_ranges(self.executor, masked, self.ranges)

    @cached_property
    def int8_only_tensors(self) -> set[str]:
        """The source tensors next to a node that can take neither 16 bits nor, by `full_integer`, float."""
        nodes = self._int8_only_nodes if self.settings.full_integer else ()
        tensors = (name for node in nodes for name in (*node.inputs, *node.outputs))
        return {find_source_tensor(self.executor, name) for name in tensors}

    def constrain_qparams(
        self, assignment: PrecisionAssignment, qparams: dict[str, QuantizationParameters]
    ) -> dict[str, QuantizationParameters]:
        """Return calibrated `qparams` with the ranges that masks, kernels and the target require."""
        masks = {
            name: QuantizationParameters.from_range(*bounds, max(qparams[name].bits, 8))
            for name, bounds in self._mask_ranges.items()
        }
        return apply_kernel_constraints(self.executor, assignment, qparams | masks, self.is_portable)

    def assign_precisions(self, float_nodes: frozenset[str] = frozenset()) -> PrecisionAssignment:
        if self.settings.activation_bits == 16 and not self.settings.full_integer:
            float_nodes |= {node.name for node in self._int8_only_nodes}
        if self.settings.target == "cpu" and not self.settings.full_integer:
            float_nodes |= {node.name for node in self.graph.nodes if node.has_slow_integer_kernel}
        if not self.settings.full_integer:
            masked = self._masked_tensors
            operators = (node for node in self.graph.nodes if node.role != OperatorRole.LAYER)
            float_nodes |= {node.name for node in operators if masked & {*node.inputs, *node.outputs}}
        return assign_precisions(self.executor, self.excluded_nodes | float_nodes, self.settings.full_integer)

    def count_weights(self) -> dict[str, int]:
        """Return the number of compressible weights of each node that has any."""
        counts = {name: layer.weight.size for name, layer in self.graph.layers.items()}
        return counts | {node.name: node.weight_count for node in self.graph.nodes if node.weight_count}

    def list_float_weights(self, plan: QuantizationPlan) -> list[FloatWeights]:
        """Return every weight tensor that `plan` does not compress, with the reason."""
        compressed = plan.list_compressed_nodes() | plan.integer_nodes

        def get_reason(name: str) -> str:
            if name in self.settings.excluded_nodes:
                return "`exclude` matches the layer"
            if name.startswith(SENTENCE_MODULES_PREFIX):
                return "sentence-transformers runs the modules after the encoder in float"
            if name in self.unnormalized_layers:
                return "the layer reads raw input columns that differ too much in scale"
            if name in plan.weights:
                return "the layer computes in float for accuracy, and is too small to save space"
            return "rounding them misses the fidelity limits"

        # An integer kernel quantizes its constant operands itself.
        unsupported = self.graph.unsupported_weights
        return [entry for entry in unsupported if entry["layer"] not in plan.integer_nodes] + [
            FloatWeights(layer=name, weights=count, reason=get_reason(name))
            for name, count in self.count_weights().items()
            if name not in compressed
        ]

    def get_activation_bits(self, tensor: str, int16_tensors: Container[str] = ()) -> int:
        """Fewer than 8 bits apply only to outputs of activation functions; sums and graph I/O keep 8."""
        source = find_source_tensor(self.executor, tensor)
        if self.settings.activation_bits == 16 or source in int16_tensors:
            return 8 if source in self.int8_only_tensors else 16
        producer = self.executor.producers.get(tensor)
        is_activation = producer and (producer.clip or producer.op in ACTIVATIONS)
        return self.settings.activation_bits if is_activation and tensor not in self.graph.outputs else 8

    def compute_min_max(self, tensor: str, bits: int) -> QuantizationParameters:
        if bits == 16:
            return compute_16_bit_qparams(self.executor, tensor, *self.ranges[tensor])
        return compute_qparams(*self.ranges[tensor], bits)

    def plan_min_max(self) -> QuantizationPlan:
        qparams = {name: self.compute_min_max(name, self.get_activation_bits(name)) for name in self.ranges}
        return self._plan_round_to_nearest(qparams, {}, frozenset())

    def plan_learned(
        self,
        learned: LearnedParameters,
        float_nodes: frozenset[str] = frozenset(),
        int16_tensors: Container[str] = (),
    ) -> QuantizationPlan:
        """Use the parameters that a gradient method learned, and min/max for other or 16-bit tensors."""
        executor, bits = self.executor, self.settings.weight_bits
        tensors = executor.trace_inputs(dict(zip(self.graph.inputs, learned.probe, strict=True)))
        matched = learned.match_tensors(
            {name: compute_fingerprint(x) for name, x in tensors if name in executor.shapes and x.size}
        )
        widths = {name: max(self.get_activation_bits(name, int16_tensors), 8) for name in self.ranges}
        qparams = {name: self.compute_min_max(name, width) for name, width in widths.items()}
        qparams |= {name: entry for name, entry in matched.items() if max(entry.bits, widths[name]) == 8}
        weight_scales = {
            name: weight_rounding.recover_scales(
                self.graph.layers[name].weight, quant_max, bits, name in self.per_tensor_layers
            )
            for name, quant_max in self.weight_quant_max.items()
        }
        return self._plan_round_to_nearest(qparams, weight_scales, float_nodes)

    def _plan_round_to_nearest(
        self,
        qparams: dict[str, QuantizationParameters],
        weight_scales: Mapping[str, np.ndarray],
        float_nodes: frozenset[str],
    ) -> QuantizationPlan:
        assignment, weights = self.assign_precisions(float_nodes), {}
        qparams = self.constrain_qparams(assignment, qparams)
        for node in self.graph.nodes:
            if (quant_max := self.weight_quant_max.get(node.name)) is not None:
                input_qparams, scales = qparams[node.inputs[0]], weight_scales.get(node.name)
                weights[node.name] = self._round_weights(node.name, quant_max, input_qparams, scales)
        return self.compress_constants(ActivationPlan(assignment, qparams).create_plan(weights))

    def compress_constants(self, plan: QuantizationPlan, dtype: str = "int8") -> QuantizationPlan:
        """Return `plan` with the weights outside layers, such as embedding tables, stored as `dtype`.

        A portable file stores them as float16, because TensorRT can neither gather nor cast int8 constants.
        """
        dtype = "float16" if self.is_portable else dtype
        names = (node.name for node in self.graph.nodes if node.weight_count)
        dtypes = {name: dtype for name in names if name not in self.settings.excluded_nodes}
        return replace(plan, constant_dtypes=dtypes, is_portable=self.is_portable)

    def _round_weights(
        self,
        name: str,
        quant_max: int,
        input_qparams: QuantizationParameters | None = None,
        scales: np.ndarray | None = None,
    ) -> LayerWeights:
        layer, bits = self.graph.layers[name], self.settings.weight_bits
        is_paired = scales is None and weight_rounding.can_pair_channels(layer.weight, quant_max, bits)
        return weight_rounding.quantize_round_to_nearest(
            layer.weight,
            layer.bias,
            quant_max,
            bits,
            input_qparams,
            scales,
            is_paired,
            name in self.per_tensor_layers,
        )

    def plan_float16(self) -> QuantizationPlan:
        weights = {
            name: LayerWeights(layer.weight.astype(np.float16), layer.bias)
            for name, layer in self.graph.layers.items()
            if name in self.weight_quant_max and np.abs(layer.weight).max() <= np.finfo(np.float16).max
        }
        return self.compress_constants(QuantizationPlan(weights=weights), "float16")

    def plan_weight_only(self, is_dynamic: bool, fit_indices: np.ndarray | None = None) -> QuantizationPlan:
        """Quantize the weights, by GPTQ if `fit_indices` is given. `is_dynamic` adds dynamic dense layers."""
        # A dynamic convolution is slower than a float one, especially a depthwise one.
        plan = QuantizationPlan(dynamic_nodes=self.dense_layers if is_dynamic else set())
        quant_max = self.select_quant_max(plan.dynamic_nodes)
        if fit_indices is None:
            plan.weights = {name: self._round_weights(name, quant_max[name]) for name in quant_max}
        else:
            reconstruction = self.create_reconstruction(ActivationPlan(PrecisionAssignment(), {}), quant_max)
            plan.weights = reconstruction.fit_weights(fit_indices)
        return self.compress_constants(plan)

    def create_reconstruction(
        self, plan: ActivationPlan, quant_max: Mapping[str, int]
    ) -> LayerwiseReconstruction:
        bits = self.settings.weight_bits
        return LayerwiseReconstruction(self.executor, plan, quant_max, bits, self.per_tensor_layers)

    def select_quant_max(self, integer_nodes: Set[str]) -> dict[str, int]:
        """Return each layer's largest quantized weight. Only integer kernels can saturate."""
        limits = self.weight_quant_max
        return {name: limits[name] if name in integer_nodes else self.quant_max for name in limits}
