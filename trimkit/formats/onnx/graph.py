"""Implements `ModelGraph` for an ONNX file."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import onnx
from onnx import helper

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.quantization.graph import (
    CompiledModel,
    GraphNode,
    SubgraphRunner,
    Tensors,
    list_external_inputs,
)
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.core.signature import Signature
from trimkit.core.version import __version__
from trimkit.formats.onnx.operators import rename_operands
from trimkit.formats.onnx.reader import OnnxReader
from trimkit.formats.onnx.rewrites.attention import fold_attention_constants
from trimkit.formats.onnx.session import QUANTIZATION_KEY, TARGET_KEY, create_inference_session, open_session
from trimkit.formats.onnx.symmetric_writer import SymmetricWriter, lower_opset
from trimkit.formats.onnx.writer import OnnxWriter
from trimkit.formats.session import get_fixed_batch_size, match_output_order


class OnnxGraph:
    weight_quant_max = 64
    """Without VNNI, x86 sums pairs of uint8 by int8 products in int16, where 2 * 255 * 64 still fits.

    Portable files keep the limit, because OpenVINO's kernels saturate on those processors too.
    """
    supports_channel_scales = True
    has_int16_kernels = False

    def __init__(self, model: onnx.ModelProto, signature: Signature) -> None:
        # Copies do not keep `model` alive.
        self._value_infos = {v.name: copy.deepcopy(v) for v in (*model.graph.input, *model.graph.output)}
        self._file_inputs = [value.name for value in model.graph.input]
        self._file_outputs = [value.name for value in model.graph.output]
        self._header = _copy_header(model)
        names = [spec.name for spec in signature.inputs]
        self.inputs = names if len(names) > 1 else self._file_inputs
        first_axes = (value.type.tensor_type.shape.dim[0] for value in model.graph.input)
        self.batch_size = get_fixed_batch_size(max(axis.dim_value, 0) for axis in first_axes)
        example_inputs = signature.to_model_layout(signature.create_example_inputs(self.batch_size or 1))
        self._reader = OnnxReader(model, dict(zip(self.inputs, example_inputs, strict=True)))
        self.nodes, self.layers = self._reader.nodes, self._reader.layers
        types = self._reader.tensor_types
        self._tensor_outputs = [name for name in self._file_outputs if name in types]
        numeric_outputs = [name for name in self._tensor_outputs if types[name].dtype.kind != "O"]
        self._output_order = match_output_order(signature, numeric_outputs)
        self.outputs = [numeric_outputs[index] for index in self._output_order]
        self.unsupported_weights = self._reader.inventory.unsupported_weights

    @property
    def reader(self) -> OnnxReader:
        return self._reader

    def replace_reader(self, reader: OnnxReader) -> Self:
        """Return a graph with the same inputs and outputs, and the nodes and layers of `reader`."""
        graph = copy.copy(self)
        graph._reader, graph.nodes, graph.layers = reader, reader.nodes, reader.layers
        return graph

    def _build_model(
        self, writer: OnnxWriter, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        model = onnx.ModelProto.FromString(self._header)
        model.graph.input.extend(inputs)
        model.graph.output.extend(outputs)
        model.graph.node.extend(writer.operators)
        model.graph.initializer.extend(writer.initializers.values())
        return model

    def compile_subgraph(
        self,
        nodes: Sequence[GraphNode],
        outputs: Sequence[str],
        layers: Mapping[str, LinearLayer],
        plan: QuantizationPlan | None = None,
    ) -> SubgraphRunner:
        writer = OnnxWriter(self._reader, plan or QuantizationPlan(), layers)
        for node in nodes:
            writer.add_node(node)
        input_names, output_names = list_external_inputs(nodes), list(outputs)

        def create_value_info(name: str) -> onnx.ValueInfoProto:
            dtype, shape = self._reader.tensor_types[name]
            # Shape inference rejects a Resize whose `sizes` or `scales` vector has an unknown length.
            dimensions = shape if name in self._reader.fixed_length_vectors else [None] * len(shape)
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), dimensions)

        value_infos = (list(map(create_value_info, names)) for names in (input_names, output_names))
        content = self._build_model(writer, *value_infos).SerializeToString()
        session = create_inference_session(content, threads=1, is_transient=True)

        def run(tensors: Mapping[str, np.ndarray]) -> Tensors:
            feeds = {name: tensors[name] for name in input_names}
            return dict(zip(output_names, session.run(output_names, feeds), strict=True))

        return run

    def serialize(self, plan: QuantizationPlan, integer_io: bool = False) -> bytes:
        plan = fold_attention_constants(self._reader, plan, self._file_outputs)
        writer_type = SymmetricWriter if plan.is_portable or plan.has_16_bit_activations else OnnxWriter
        writer, value_infos = writer_type(self._reader, plan, self.layers), copy.deepcopy(self._value_infos)
        qparams = plan.qparams if integer_io else {}
        io_qparams = {}
        for name in filter(qparams.__contains__, value_infos):
            zero_point = writer.get_zero_point(qparams[name])
            io_qparams[name] = qparams[name].scale, int(zero_point)
            value_infos[name].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(zero_point.dtype)
            if name in self.inputs:
                writer.set_quantized(name, name)
        for node in self.nodes:
            writer.add_node(node)
        for name in self._tensor_outputs:
            result = writer.to_quantized(name) if name in io_qparams else writer.to_float(name)
            _swap_names(writer.operators, name, result)
        inputs = [value_infos[name] for name in self._file_inputs]
        model = self._build_model(writer, inputs, [value_infos[name] for name in self._file_outputs])
        if io_qparams:
            model.metadata_props.add(key=QUANTIZATION_KEY, value=json.dumps(io_qparams))
        if plan.is_portable:
            model.metadata_props.add(key=TARGET_KEY, value="portable")
            lower_opset(model)
        return model.SerializeToString()

    def compile(self, plan: QuantizationPlan, threads: int | None = None) -> CompiledModel:
        session = open_session(self.serialize(plan), threads)
        input_order = [self.inputs.index(spec.name) for spec in session.inputs]
        return session.reorder_arguments(input_order, self._output_order)


def _copy_header(model: onnx.ModelProto) -> bytes:
    """Serialize the versions and the metadata of `model`, without its operators and values."""
    header = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        producer_name="trimkit",
        producer_version=__version__,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        metadata_props=model.metadata_props,
        graph=onnx.GraphProto(
            name=model.graph.name or "model",
            doc_string=model.graph.doc_string,
            metadata_props=model.graph.metadata_props,
        ),
    )
    return header.SerializeToString()


def _swap_names(operators: Sequence[onnx.NodeProto], first: str, second: str) -> None:
    swapped = {first: second, second: first}
    for operator in operators:
        rename_operands(operator, swapped)
        operator.output[:] = [swapped.get(name, name) for name in operator.output]
