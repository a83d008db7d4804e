"""Accumulates the operators and initializers of an ONNX graph, and deduplicates them."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trimkit.algorithms.quantization.parameters import QuantizationParameters


class OnnxBuilder:
    """Each method returns the name of the value that it adds. New names start with `name_prefix`."""

    def __init__(self, name_prefix: str) -> None:
        self.operators: list[onnx.NodeProto] = []
        self.initializers: dict[str, TensorProto] = {}
        self._name_prefix = name_prefix
        self._value_names: dict[tuple[Any, ...], str] = {}

    def add_constant(self, values: Any, dtype: Any = None) -> str:
        array = np.asarray(values, dtype, order="C")
        key = (array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self._value_names:
            name = self._value_names[key] = f"{self._name_prefix}k{len(self._value_names)}"
            self.initializers[name] = numpy_helper.from_array(array, name)
        return self._value_names[key]

    def add_operator(
        self, op_type: str, inputs: Sequence[str], output: str = "", name: str = "", **attributes: Any
    ) -> str:
        """Append an operator. Without `output`, an equal earlier operator is reused."""
        key = (op_type, *inputs, repr(attributes))
        if not output and key in self._value_names:
            return self._value_names[key]
        output = self._value_names[key] = output or f"{self._name_prefix}{len(self.operators)}"
        self.operators.append(helper.make_node(op_type, inputs, [output], name or None, **attributes))
        return output

    def get_zero_point(self, qparams: QuantizationParameters) -> np.integer:
        """Return the stored zero point, whose dtype is that of the quantized tensor."""
        return np.uint8(qparams.zero_point)

    def _add_qparams(self, qparams: QuantizationParameters) -> list[str]:
        return [self.add_constant(qparams.scale, np.float32), self.add_constant(self.get_zero_point(qparams))]

    def quantize(self, values: str, qparams: QuantizationParameters) -> str:
        quantized = self.add_operator("QuantizeLinear", [values, *self._add_qparams(qparams)])
        # onnxruntime has no kernels for UINT4 activations, so low-bit values are stored as uint8.
        return quantized if qparams.bits >= 8 else self.clip_quantized(quantized, 0, qparams.quant_max)

    def clip_quantized(self, quantized: str, *bounds: int) -> str:
        return self.add_operator("Clip", [quantized, *(self.add_constant(x, np.uint8) for x in bounds)])

    def dequantize(self, quantized: str, qparams: QuantizationParameters) -> str:
        return self.add_operator("DequantizeLinear", [quantized, *self._add_qparams(qparams)])

    def dequantize_per_channel(self, quantized: str, axis: int, *qparams: str) -> str:
        return self.add_operator("DequantizeLinear", [quantized, *qparams], axis=axis)

    def cast_to_float(self, values: str, scales: np.ndarray | None = None) -> str:
        """Dequantize with Cast and Mul. Unlike DequantizeLinear, they are constant-folded at load time."""
        values = self.add_operator("Cast", [values], to=TensorProto.FLOAT)
        return values if scales is None else self.add_operator("Mul", [values, self.add_constant(scales)])

    def add_weights(self, values: np.ndarray, bits: int) -> str:
        if bits > 4:
            return self.add_constant(values)
        packed = self.add_constant(values, helper.tensor_dtype_to_np_dtype(TensorProto.INT4))
        return self.add_operator("Cast", [packed], to=TensorProto.INT8)

    def reshape_channels(self, channels_last: str, channel_count: int, doc_string: str | None = None) -> str:
        """Reshape the last two axes of a channels-last image, and transpose it to channels-first."""
        shape = self.add_constant([0, 0, -1, channel_count], np.int64)
        reshaped = self.add_operator("Reshape", [channels_last, shape])
        return self.add_operator("Transpose", [reshaped], perm=(0, 3, 1, 2), doc_string=doc_string)

    def repack_pixels(self, images: str, channel_count: int) -> str:
        """onnxruntime stores integer images channels-last, so it eliminates both transposes."""
        channels_last = self.add_operator("Transpose", [images], perm=(0, 2, 3, 1))
        return self.reshape_channels(channels_last, channel_count)
