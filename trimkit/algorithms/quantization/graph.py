"""The format-independent view of a float model that the quantization algorithms operate on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import numpy as np

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.core.results import FloatWeights
from trimkit.core.targets import TargetName

Tensors = dict[str, np.ndarray]
SubgraphRunner = Callable[[Mapping[str, np.ndarray]], Tensors]
CompiledModel = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


class OperatorRole(Enum):
    """How an operator is quantized."""

    LAYER = auto()
    """A convolution or dense layer with constant weights."""
    DATA_MOVEMENT = auto()
    """Moves or selects values, so its output has the quantization parameters of its first input."""
    COMPUTE = auto()
    """Has an integer kernel, with independent output quantization parameters."""
    FLOAT = auto()
    """Has no integer kernel."""


@dataclass(frozen=True)
class GraphNode:
    """One operator, with BatchNorm and any following ReLU or ReLU6 folded in."""

    name: str
    """Unique, and as close to the source model's layer name as the file allows."""
    op: str
    """Lower case. The algorithms recognize add, mul, matmul, relu, pool, mean, pad, reshape, sigmoid,
    hard_sigmoid, hard_swish, gelu and softmax. `pool`, `mean` and `pad` preserve the channel axis."""
    role: OperatorRole
    inputs: tuple[str, ...]
    """Computed tensors only; constants stay inside the node."""
    outputs: tuple[str, ...]
    clip: tuple[float, float] | None = None
    """The bounds of the folded activation, or of a `relu` node."""
    fixed_qparams: QuantizationParameters | None = None
    """Output parameters that the integer kernel requires."""
    supports_float_output: bool = False
    """Whether the integer kernel can write its output in float."""
    breakpoint_value: float | None = None
    """A value that the integer kernel's input must represent exactly, with either sign."""
    can_fold_scales: bool = False
    """Whether output channel scales can be folded into this float operator's constants."""
    weight_count: int = 0
    """Float weights of a node other than a LAYER, such as an embedding table, that a plan can compress."""
    has_slow_integer_kernel: bool = False
    """Whether, for `target: cpu`, the float kernel is faster even with conversions on both sides."""
    int8_only_targets: tuple[TargetName, ...] = ()
    """The targets on which the integer kernel cannot take 16-bit tensors."""


class ModelGraph(Protocol):
    nodes: list[GraphNode]
    """In execution order."""
    layers: dict[str, LinearLayer]
    """By node name, for each node whose role is LAYER."""
    inputs: list[str]
    """Tensor names, in the order of the signature's inputs."""
    outputs: list[str]
    """Tensor names, in the order of the signature's outputs."""
    unsupported_weights: list[FloatWeights]
    """The weight tensors that no plan can compress."""
    weight_quant_max: int
    """Half the largest sum of two adjacent 8-bit weights that cannot saturate, outside depthwise layers."""
    supports_channel_scales: bool
    """Whether `serialize` can apply a plan's `input_scales` and `output_scales`."""
    has_int16_kernels: bool
    """Whether the runtime computes 16-bit activations in integers, and does not just emulate them."""
    batch_size: int | None
    """The fixed batch size, or None if it is dynamic."""

    def compile_subgraph(
        self,
        nodes: Sequence[GraphNode],
        outputs: Sequence[str],
        layers: Mapping[str, LinearLayer],
        plan: QuantizationPlan | None = None,
    ) -> SubgraphRunner:
        """Compile `nodes` in float, with the weights in `layers`. The runner selects its inputs by name.

        `plan` may have only `weights` and `constant_dtypes`, which then apply to `nodes`.
        """

    def serialize(self, plan: QuantizationPlan, integer_io: bool = False) -> bytes:
        """Return the file's content with `plan` applied."""

    def compile(self, plan: QuantizationPlan, threads: int | None = None) -> CompiledModel:
        """Load the serialized file on its runtime. The result maps one batch of inputs to all `outputs`."""


def list_external_inputs(nodes: Sequence[GraphNode]) -> list[str]:
    """Return the tensors that `nodes` consume but do not produce."""
    produced = {name for node in nodes for name in node.outputs}
    return list(dict.fromkeys(name for node in nodes for name in node.inputs if name not in produced))
