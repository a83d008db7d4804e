"""The quantization plan: everything that a writer needs to turn a float graph into an integer file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from trimkit.algorithms.quantization.parameters import QuantizationParameters

_NODE_SET_FIELDS = ("integer_nodes", "float_outputs", "dynamic_nodes")
_SCALE_FIELDS_BY_JSON_KEY = {"input_gains": "input_scales", "output_gains": "output_scales"}


@dataclass(frozen=True)
class LayerWeights:
    """A layer's stored parameters, in the layout of `LinearLayer`."""

    values: np.ndarray
    """int8 with `scales`; float32 or float16 without."""
    bias: np.ndarray
    """Always float, because its quantized value depends on the input's scale."""
    scales: np.ndarray | None = None
    """One per output channel."""
    bits: int = 8

    def dequantize(self) -> np.ndarray:
        if self.scales is None:
            return self.values.astype(np.float32, copy=False)
        return self.values * self.scales.reshape(-1, *[1] * (self.values.ndim - 1))

    def quantize_bias(
        self, input_qparams: QuantizationParameters, dtype: type[np.integer] = np.int32
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the integer bias and its scales."""
        assert self.scales is not None
        scales = (self.scales * np.float32(input_qparams.scale)).astype(np.float32)
        quantized = np.rint(self.bias.astype(np.float64) / scales)
        quant_max = np.iinfo(dtype).max
        return np.clip(quantized, -quant_max, quant_max).astype(dtype), scales


@dataclass
class QuantizationPlan:
    integer_nodes: set[str] = field(default_factory=set)
    """Nodes that quantize their float inputs and outputs with `qparams`. All others compute in float."""
    float_outputs: set[str] = field(default_factory=set)
    """Integer nodes whose outputs are not quantized."""
    qparams: dict[str, QuantizationParameters] = field(default_factory=dict)
    """By tensor name."""
    weights: dict[str, LayerWeights] = field(default_factory=dict)
    """By node name. A layer that is not listed keeps the float graph's parameters."""
    dynamic_nodes: set[str] = field(default_factory=set)
    """Layers with integer weights that compute their input's quantization parameters at run time."""
    input_scales: dict[str, np.ndarray] = field(default_factory=dict)
    """Per-channel factors that a float node or a 16-bit hard-swish applies to its input."""
    output_scales: dict[str, np.ndarray] = field(default_factory=dict)
    """Per-channel factors that such a node applies to its output, to equalize it."""
    constant_dtypes: dict[str, str] = field(default_factory=dict)
    """`int8` or `float16` by node name: how a node with a `weight_count` stores those weights."""
    is_portable: bool = False
    """Whether the file must have the form that `target: portable` describes."""

    @property
    def has_16_bit_activations(self) -> bool:
        return any(qparams.bits == 16 for qparams in self.qparams.values())

    def list_compressed_nodes(self) -> set[str]:
        """Return the nodes that store their weights below float32."""
        layers = (name for name, weights in self.weights.items() if weights.values.dtype != np.float32)
        return {*layers, *self.constant_dtypes}

    def select_nodes(self, names: set[str]) -> QuantizationPlan:
        """Return a plan with float activations that compresses only the weights of `names`."""
        return QuantizationPlan(
            weights={name: weights for name, weights in self.weights.items() if name in names},
            constant_dtypes={name: dtype for name, dtype in self.constant_dtypes.items() if name in names},
            is_portable=self.is_portable,
        )

    def save(self, directory: Path) -> None:
        arrays = {
            f"{index}.{attribute}": array
            for index, weights in enumerate(self.weights.values())
            for attribute in ("values", "bias", "scales")
            if (array := getattr(weights, attribute)) is not None
        }
        np.savez(directory / "plan.npz", allow_pickle=False, **arrays)
        document: dict[str, Any] = {name: sorted(getattr(self, name)) for name in _NODE_SET_FIELDS}
        for key, attribute in _SCALE_FIELDS_BY_JSON_KEY.items():
            document[key] = {name: scales.tolist() for name, scales in getattr(self, attribute).items()}
        bits = {name: weights.bits for name, weights in self.weights.items()}
        document |= {"grids": self.qparams, "weight_bits": bits, "constant_dtypes": self.constant_dtypes}
        document["is_portable"] = self.is_portable
        (directory / "plan.json").write_text(json.dumps(document))

    @classmethod
    def load(cls, directory: Path) -> Self:
        document = json.loads((directory / "plan.json").read_text())
        fields: dict[str, Any] = {name: set(document[name]) for name in _NODE_SET_FIELDS}
        for key, attribute in _SCALE_FIELDS_BY_JSON_KEY.items():
            fields[attribute] = {name: np.array(scales, np.float32) for name, scales in document[key].items()}
        qparams = {name: QuantizationParameters(*values) for name, values in document["grids"].items()}
        fields |= {name: document[name] for name in ("constant_dtypes", "is_portable")}
        plan = cls(qparams=qparams, **fields)
        with np.load(directory / "plan.npz") as arrays:
            for index, (name, bits) in enumerate(document["weight_bits"].items()):
                values, bias = arrays[f"{index}.values"], arrays[f"{index}.bias"]
                plan.weights[name] = LayerWeights(values, bias, arrays.get(f"{index}.scales"), bits)
        return plan
