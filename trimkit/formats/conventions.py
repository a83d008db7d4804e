"""Infers input layouts and the meaning of outputs from a graph's structure, for any file format."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trimkit.core.signature import OutputKind, OutputSpec

_VALUE_PRESERVING_OPERATORS = {
    *("Identity", "Cast", "QuantizeLinear", "DequantizeLinear", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Transpose", "Expand", "Tile", "Slice", "Split", "Gather", "GatherElements", "GatherND"),
}
_AXIS_CHANGING_OPERATORS = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather", "GatherND", "Shape", "Size", "NonZero"),
    *("MatMul", "Gemm", "Einsum", "NonMaxSuppression", "LSTM", "GRU", "RNN", "If", "Loop", "Scan"),
}
_DATA_DEPENDENT_OPERATORS = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
_SCATTER_OPERATORS = {"ScatterND", "ScatterElements"}
_MIXING_OPERATORS = ("Conv", "MatMul", "Gemm", "Einsum", "Scatter", "OneHot", "ReduceSum", "ReduceMean")
"""Prefixes of the operators whose output no longer holds the rows that an earlier operator selected."""


@dataclass(frozen=True)
class Operator:
    type: str
    """The name of the equivalent ONNX operator, or else the format's own name."""
    inputs: Sequence[str]
    outputs: Sequence[str]
    channel_axis: int | None = None
    """Of the output of a convolution or a softmax."""
    permutation: Sequence[int] | None = None
    """Of a Transpose."""
    changes_axes: bool = False
    """Whether it removes or inserts an axis, although its type does not imply that."""


@dataclass(frozen=True)
class OutputConventions:
    kind: OutputKind
    channel_axis: int | None
    """None if the graph has no evidence for it."""
    has_data_dependent_size: bool
    selector: str | None
    """The type of the operator, such as NonMaxSuppression or TopK, that selects the output's rows."""

    def is_selection(self, spec: OutputSpec) -> bool:
        """The top 1 of TopK is an ordinary index or score."""
        if self.has_data_dependent_size and spec.dynamic_axes and not spec.is_batched:
            return True
        return bool(self.selector) and (self.selector != "TopK" or math.prod(spec.shape) > 1)


@dataclass(frozen=True)
class IoConventions:
    """What a graph implies about its inputs and outputs, by name, for files without a manifest."""

    channels_first: dict[str, bool]
    outputs: dict[str, OutputConventions]


class OperatorGraph:
    def __init__(self, operators: Sequence[Operator], ones: set[str]) -> None:
        """`operators` are in execution order. `ones` names the scalar constants that equal 1."""
        self._producers = {name: operator for operator in operators for name in operator.outputs}
        self._ones = ones
        self._channel_axes: dict[str, int] = {}
        self._data_dependent: set[str] = set()
        self._selectors: dict[str, str] = {}
        for operator in operators:
            if (axis := self._propagate_channel_axis(operator)) is not None:
                self._channel_axes |= dict.fromkeys(operator.outputs, axis)
            sized_inputs = operator.inputs[: 1 if operator.type in _SCATTER_OPERATORS else None]
            if operator.type in _DATA_DEPENDENT_OPERATORS or self._data_dependent.intersection(sized_inputs):
                self._data_dependent.update(operator.outputs)
            if selector := self._propagate_selector(operator):
                self._selectors |= dict.fromkeys(operator.outputs, selector)

    def describe_outputs(self, tensors: Mapping[str, str]) -> dict[str, OutputConventions]:
        """`tensors` maps each output's name to its tensor's."""
        return {
            name: OutputConventions(
                self._infer_kind(tensor),
                self._channel_axes.get(tensor),
                tensor in self._data_dependent,
                self._selectors.get(tensor),
            )
            for name, tensor in tensors.items()
        }

    def _propagate_selector(self, operator: Operator) -> str | None:
        if operator.type.startswith(_MIXING_OPERATORS):
            return None
        selectors = {operator.type, *map(self._selectors.get, operator.inputs)}
        return next((x for x in (*sorted(_DATA_DEPENDENT_OPERATORS), "TopK") if x in selectors), None)

    def _propagate_channel_axis(self, operator: Operator) -> int | None:
        if operator.channel_axis is not None:
            return operator.channel_axis
        if operator.changes_axes or operator.type in _AXIS_CHANGING_OPERATORS:
            return None
        axis = next((self._channel_axes[x] for x in operator.inputs if x in self._channel_axes), None)
        if operator.type != "Transpose" or axis is None:
            return axis
        permutation = operator.permutation
        return list(permutation).index(axis % len(permutation)) if permutation else None

    def _find_source(self, tensor: str) -> str:
        """Return the tensor that `tensor` is a rearrangement or a selection of."""
        while (operator := self._producers.get(tensor)) and operator.type in _VALUE_PRESERVING_OPERATORS:
            tensor = operator.inputs[0]
        return tensor

    def _match_operands(self, tensor: str, operator_type: str) -> list[str]:
        """Return the sources of the operands of the `operator_type` that computes `tensor`, if one does."""
        operator = self._producers.get(self._find_source(tensor))
        is_match = operator is not None and operator.type == operator_type
        return list(map(self._find_source, operator.inputs)) if operator and is_match else []

    def _infer_kind(self, tensor: str) -> OutputKind:
        if self._is_probability(tensor):
            return "probabilities"
        return "logits" if self._is_log_probability(tensor) else "values"

    def _is_log_probability(self, tensor: str) -> bool:
        if self._match_operands(tensor, "LogSoftmax"):
            return True
        if operands := self._match_operands(tensor, "Log"):
            return bool(self._match_operands(operands[0], "Softmax"))
        if not (operands := self._match_operands(tensor, "Sub")):
            return False
        logits, normalizer = operands
        summed = self._match_operands(normalizer, "ReduceLogSumExp") or [normalizer]
        if summed == [normalizer]:
            for operator_type in ("Log", "ReduceSum", "Exp"):
                summed = summed and self._match_operands(summed[0], operator_type)
        return summed[:1] == [logits]

    def _is_probability(self, tensor: str) -> bool:
        if self._match_operands(tensor, "Softmax") or self._match_operands(tensor, "Sigmoid"):
            return True
        if operands := self._match_operands(tensor, "Concat"):
            return all(map(self._is_probability, operands))
        if operands := self._match_operands(tensor, "Sub"):
            return operands[0] in self._ones and self._is_probability(operands[1])
        if operands := self._match_operands(tensor, "Exp"):
            return self._is_log_probability(operands[0])
        return any(self._is_normalization(*fraction) for fraction in self._list_fractions(tensor))

    def _list_fractions(self, tensor: str) -> list[tuple[str | None, str]]:
        """Return each reading of `tensor` as a numerator, which is None for 1, and a denominator."""
        if operands := self._match_operands(tensor, "Div"):
            return [(None if operands[0] in self._ones else operands[0], operands[1])]
        if operands := self._match_operands(tensor, "Reciprocal"):
            return [(None, operands[0])]
        factors = self._match_operands(tensor, "Mul")
        return [
            (factor, denominator)
            for factor, other in zip(factors, reversed(factors), strict=True)
            if not self._match_operands(other, "Mul")
            for numerator, denominator in self._list_fractions(other)
            if numerator is None
        ]

    def _is_normalization(self, numerator: str | None, denominator: str) -> bool:
        """Whether the fraction is exp(x) / sum(exp(x)), or 1 / (1 + exp(x))."""
        if numerator is not None:
            is_summed = self._match_operands(denominator, "ReduceSum")[:1] == [numerator]
            return is_summed and bool(self._match_operands(numerator, "Exp"))
        terms = set(self._match_operands(denominator, "Add"))
        return bool(terms & self._ones) and any(self._match_operands(term, "Exp") for term in terms)
