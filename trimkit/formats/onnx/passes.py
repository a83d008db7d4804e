"""onnx-ir passes that normalize a float model before the reader groups its operators."""

import numpy as np
import onnx
import onnx_ir as ir

from trimkit.formats.onnx.operators import iterate_graphs
from trimkit.formats.onnx.tracing import TracedType

_OTHER_FLOAT_DTYPES = (ir.DataType.FLOAT16, ir.DataType.DOUBLE)


def apply_passes(model: onnx.ModelProto, *passes: ir.passes.PassBase) -> onnx.ModelProto:
    """Return the result of `passes`. onnx-ir has no map type, so they see ZipMap outputs untyped."""
    map_types = {}
    for value in (*model.graph.output, *model.graph.value_info):
        if value.type.sequence_type.elem_type.HasField("map_type"):
            map_types[value.name] = value.type.SerializeToString()
            value.ClearField("type")
    result = ir.to_proto(ir.passes.Sequential(*passes)(ir.from_proto(model)).model)
    for value in result.graph.output:
        if value.name in map_types:
            value.type.ParseFromString(map_types[value.name])
    return result


def _cast_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    limit = np.finfo(np.float32).max
    values = tensor.numpy().astype(np.float64)
    # A float64 mask constant must stay finite.
    values = np.where(np.isfinite(values), values.clip(-limit, limit), values)
    return ir.tensor(values.astype(np.float32), name=tensor.name)


def create_unique_name(graph: ir.Graph, name: str) -> str:
    existing_names = {
        value.name for node in graph.all_nodes() for value in (*node.inputs, *node.outputs) if value
    }
    while name in existing_names:
        name += "_"
    return name


class Float32ConversionPass(ir.passes.InPlacePass):
    """Convert float16 and float64 values to float32. Casts preserve the dtypes of the inputs and outputs."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        inputs = {value: value.dtype for value in graph.inputs if value.dtype in _OTHER_FLOAT_DTYPES}
        outputs = {index: value.dtype for index, value in enumerate(graph.outputs)}
        for subgraph in model.graphs():
            for value in (*subgraph.inputs, *subgraph.initializers.values()):
                self._convert_value(value)
            for node in subgraph:
                self._convert_node(node)
        for value, dtype in inputs.items():
            value.dtype, consumers = dtype, list(value.uses())
            cast = ir.node("Cast", [value], {"to": int(ir.DataType.FLOAT)})
            cast.outputs[0].name = create_unique_name(graph, f"{value.name}/float32")
            for consumer, index in consumers:
                consumer.replace_input_with(index, cast.outputs[0])
            graph.insert_before(graph[0], cast)
        for index, output_dtype in outputs.items():
            value = graph.outputs[index]
            if output_dtype is not None and output_dtype != value.dtype:
                name, value.name = value.name, create_unique_name(graph, f"{value.name}/float32")
                output = ir.Value(
                    name=name,
                    shape=value.shape,
                    type=ir.TensorType(output_dtype),
                    doc_string=value.doc_string,
                    metadata_props=value.metadata_props,
                )
                graph.append(ir.node("Cast", [value], {"to": int(output_dtype)}, outputs=[output]))
                graph.outputs[index] = output
        return ir.passes.PassResult(model, modified=True)

    def _convert_node(self, node: ir.Node) -> None:
        for name, attribute in list(node.attributes.items()):
            if name in ("to", "dtype", "output_datatype") and attribute.value in _OTHER_FLOAT_DTYPES:
                node.attributes[name] = ir.AttrInt64(name, int(ir.DataType.FLOAT))
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in _OTHER_FLOAT_DTYPES:
                node.attributes[name] = ir.AttrTensor(name, _cast_tensor(attribute.value))
        for value in node.outputs:
            self._convert_value(value)

    def _convert_value(self, value: ir.Value) -> None:
        if value.dtype in _OTHER_FLOAT_DTYPES:
            value.dtype = ir.DataType.FLOAT
            if value.const_value is not None:
                value.const_value = _cast_tensor(value.const_value)


def has_other_float_weights(model: onnx.ModelProto) -> bool:
    """Return whether an initializer of rank 2 or more is float16 or float64."""
    tensors = (tensor for graph in iterate_graphs(model.graph) for tensor in graph.initializer)
    return any(tensor.data_type in _OTHER_FLOAT_DTYPES and len(tensor.dims) >= 2 for tensor in tensors)


class GemmAddendSplitPass(ir.passes.InPlacePass):
    """Move a Gemm's input C into an Add unless it is a bias vector, so that the Gemm is a dense layer.

    onnxruntime fuses MatMul and a residual Add into such a Gemm.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        gemms = [node for node in model.graph if self._has_addend(node)]
        for gemm in gemms:
            self._split(model.graph, gemm)
        return ir.passes.PassResult(model, modified=bool(gemms))

    def _has_addend(self, node: ir.Node) -> bool:
        if (node.domain, node.op_type) != ("", "Gemm") or len(node.inputs) < 3 or node.inputs[2] is None:
            return False
        constant = node.inputs[2].const_value
        return constant is None or (len(constant.shape) == 2 and constant.shape[0] != 1)

    def _split(self, graph: ir.Graph, gemm: ir.Node) -> None:
        addend, output = gemm.inputs[2], gemm.outputs[0]
        assert addend is not None
        new_nodes = []

        def create_value(suffix: str) -> ir.Value:
            return ir.Value(name=create_unique_name(graph, f"{output.name}/{suffix}"))

        if (beta := gemm.attributes.get_float("beta", 1.0)) != 1:
            factor = create_value("beta")
            factor.const_value = ir.tensor(np.array(beta, np.float32), name=factor.name)
            graph.register_initializer(factor)
            new_nodes.append(ir.node("Mul", [addend, factor], outputs=[create_value("addend")]))
            addend = new_nodes[-1].outputs[0]
        product = create_value("matmul")
        attributes = {name: value for name, value in gemm.attributes.items() if name != "beta"}
        new_nodes.append(ir.node("Gemm", gemm.inputs[:2], attributes, outputs=[product], name=gemm.name))
        new_nodes.append(ir.node("Add", [product, addend]))
        ir.convenience.replace_nodes_and_values(
            graph, gemm, [gemm], new_nodes, [output], new_nodes[-1].outputs
        )


class ConstantOutputPass(ir.passes.InPlacePass):
    """Put an Identity before each graph output that is an initializer, so that an operator produces it."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        constants = {index: value for index, value in enumerate(graph.outputs) if value.is_initializer()}
        for index, value in constants.items():
            output = ir.Value(name=value.name, shape=value.shape, type=value.type)
            value.name = create_unique_name(graph, f"{value.name}/constant")
            graph.append(ir.node("Identity", [value], outputs=[output]))
            graph.outputs[index] = output
        return ir.passes.PassResult(model, modified=bool(constants))


class SpatialMeanToPoolingPass(ir.passes.InPlacePass):
    """Replace a float32 ReduceMean over all spatial axes by GlobalAveragePool, which has an integer kernel.

    The pass adds the types of the tensors that it creates to `tensor_types`.
    """

    def __init__(self, tensor_types: dict[str, TracedType]) -> None:
        self._tensor_types = tensor_types

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        means = [node for node in model.graph if self._is_spatial_mean(node)]
        for mean in means:
            nodes = [ir.node("GlobalAveragePool", mean.inputs[:1], name=mean.name)]
            if not mean.attributes.get_int("keepdims", 1):
                pooled, (dtype, shape) = nodes[0].outputs[0], self._get_type(mean.inputs[0])
                pooled.name = f"{mean.outputs[0].name}/pooled"
                self._tensor_types[pooled.name] = TracedType(dtype, (*shape[:2], *[1] * (len(shape) - 2)))
                nodes.append(ir.node("Flatten", [pooled], name=f"{mean.name}/flatten"))
            ir.convenience.replace_nodes_and_values(
                model.graph, mean, [mean], nodes, mean.outputs, nodes[-1].outputs
            )
        return ir.passes.PassResult(model, modified=bool(means))

    def _get_type(self, value: ir.Value | None) -> TracedType:
        """An opaque value has the dtype `object`."""
        return self._tensor_types.get((value and value.name) or "", TracedType(np.dtype(object), ()))

    def _is_spatial_mean(self, node: ir.Node) -> bool:
        if (node.domain, node.op_type) != ("", "ReduceMean"):
            return False
        axes, (dtype, shape) = node.inputs[-1], self._get_type(node.inputs[0])
        if axes is None or axes.const_value is None or len(shape) < 3:
            return False
        is_spatial = sorted(axes.const_value.numpy() % len(shape)) == list(range(2, len(shape)))
        return is_spatial and dtype == self._get_type(node.outputs[0]).dtype == np.float32
