"""Converts a frozen graph to ONNX."""

from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from tf2onnx import optimizer, tfonnx
from tf2onnx.onnx_opset import nn

from trimkit.adapters.keras.export.folding import BIAS_SUFFIX
from trimkit.adapters.keras.export.frozen_graph import FrozenGraph
from trimkit.adapters.keras.export.shapes import measure_transposed_crops
from trimkit.core.errors import StageError
from trimkit.core.signature import OutputSpec, Signature, TensorSpec

OPSET = 18


def convert_graph(frozen: FrozenGraph, signature: Signature) -> bytes:
    model = _run_tf2onnx(frozen, signature)
    graph = model.graph
    if unsupported := {f"{n.op_type} (in {n.name})" for n in graph if not onnx.defs.has(n.op_type, n.domain)}:
        names = ", ".join(sorted(unsupported))
        raise StageError(f"ONNX has no operator for {names}. Replace the layer, or try `tflite`.")
    _declare_shapes(graph, signature, 1 if frozen.has_fixed_batch else "batch", frozen.list_output_shapes())
    _capture_loop_constants(graph)
    _make_padding_explicit(graph)
    _simplify_by_shape(model)
    _fuse_hard_sigmoid(graph)
    _fuse_hard_swish(graph)
    for domain in graph.opset_imports.keys() - {"", *(node.domain for node in graph)}:
        del graph.opset_imports[domain]
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]  # It would only repeat the shapes of the initializers.
    return proto.SerializeToString()


def _declare_shapes(
    graph: ir.Graph, signature: Signature, batch_size: int | str, output_shapes: list[Any]
) -> None:
    def list_sizes(spec: TensorSpec | OutputSpec) -> list[int | str]:
        return [spec.dynamic_axes.get(index, size) for index, size in enumerate(spec.shape)]

    for value, input_spec in zip(graph.inputs, signature.inputs, strict=True):
        value.shape = ir.Shape([batch_size, *list_sizes(input_spec)])
    for value, spec, shape in zip(graph.outputs, signature.outputs, output_shapes, strict=True):
        sizes = [batch_size, *list_sizes(spec)] if spec.is_batched else list_sizes(spec)
        value.shape = ir.Shape(sizes[: shape.rank])  # The signature declares (batch,) as (batch, 1).


def _run_tf2onnx(frozen: FrozenGraph, signature: Signature) -> ir.Model:
    names = [spec.name for spec in signature.inputs] + [spec.name for spec in signature.outputs]
    crops = measure_transposed_crops(frozen, signature)
    handlers: dict[str, Any] = {
        "Conv2DBackpropInput": (partial(_convert_transposed_convolution, crops), []),
        # tf2onnx's own handler compares integers as float32, which merges large lookup keys.
        "Greater": (lambda _, node, *__: node, []),
    }
    with frozen.import_graph().as_default() as tf_graph:
        converted = tfonnx.process_tf_graph(
            tf_graph,
            continue_on_error=True,
            opset=OPSET,
            custom_op_handlers=handlers,
            input_names=frozen.inputs,
            output_names=frozen.outputs,
            tensors_to_rename=dict(zip(frozen.inputs + frozen.outputs, names, strict=True)),
        )
    # Some convolutions lose their layer's name, which can be recovered from the name of the bias.
    node_names = {
        node.name: f"{node.input[2].rpartition('/')[0]}/{node.name}"
        for node in converted.get_nodes()
        if node.name.startswith("Conv__") and len(node.input) == 3
    }
    model = ir.serde.deserialize_model(optimizer.optimize_graph(converted, catch_errors=True).make_model(""))
    for node in model.graph:
        node.name = node_names.get(node.name, node.name)
    return model


def _convert_transposed_convolution(crops: dict[str, list[int]], graph: Any, node: Any, *_: Any) -> None:
    """Express the `crops` as attributes. For dynamic sizes, tf2onnx would slice and pad the output."""
    _shape, kernel, x, *bias = node.input
    layer_name = node.name.removesuffix(BIAS_SUFFIX)  # A node with a fused bias has the name of the BiasAdd.
    if layer_name not in crops:
        nn.ConvTranspose.version_1(graph, node)
        return
    totals = np.maximum(crops[layer_name], 0)
    node.type = "ConvTranspose"
    nn.conv_kernel_shape(graph, node, 1)
    for name in ("strides", "dilations"):
        nn.conv_dims_attr(node, name)
    node.set_attr("pads", [*(totals // 2).tolist(), *(totals - totals // 2).tolist()])
    node.set_attr("output_padding", (totals - crops[layer_name]).tolist())
    graph.replace_inputs(node, [x, kernel, *bias])
    nn.conv_convert_inputs(graph, node, with_kernel=True, quantization_axis=1)


def _capture_loop_constants(graph: ir.Graph) -> None:
    """Make loop bodies read weights from the outer graph. As loop-carried values they cannot be quantized."""
    for loop in [node for node in graph if node.op_type == "Loop"]:
        body = loop.attributes["body"].as_graph()
        inputs, outputs = list(loop.inputs), list(loop.outputs)
        # The first two inputs are the trip count and the condition. The body also returns the condition.
        for index in reversed(range(2, len(inputs))):
            value, output = inputs[index], outputs[index - 2]
            is_unused = not (output.uses() or output.is_graph_output())
            if (
                value
                and value.is_initializer()
                and is_unused
                and body.outputs[index - 1] is body.inputs[index]
            ):
                body.outputs.pop(index - 1)
                body.inputs.pop(index).replace_all_uses_with(value)
                del inputs[index], outputs[index - 2]
        new_loop = ir.node("Loop", inputs, {"body": body}, num_outputs=len(outputs), name=loop.name)
        ir.convenience.replace_nodes_and_values(graph, loop, [loop], [new_loop], outputs, new_loop.outputs)


def _make_padding_explicit(graph: ir.Graph) -> None:
    """Replace `auto_pad` where the padding does not depend on the size: it excludes dilations."""
    for node in graph:
        attributes = node.attributes
        if node.op_type == "ConvTranspose" or attributes.get_string("auto_pad") != "SAME_UPPER":
            continue
        kernel = np.array(attributes.get_ints("kernel_shape", ()))
        strides, dilations = (np.array(attributes.get_ints(name, (1,))) for name in ("strides", "dilations"))
        if ((strides == 1) | (kernel == 1)).all():
            totals = (kernel - 1) * dilations
            del attributes["auto_pad"]
            attributes.add(ir.AttrInt64s("pads", [*(totals // 2).tolist(), *(totals - totals // 2).tolist()]))


def _simplify_by_shape(model: ir.Model) -> None:
    """Replace pooling over a whole image with global pooling, and no-op reshapes with identities."""
    inferred = ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(ir.to_proto(model)))
    for node, inferred_node in zip(list(model.graph), inferred.graph, strict=True):
        if node.op_type not in ("Reshape", "AveragePool"):
            continue
        shape = _get_sample_shape(inferred_node.inputs[0])
        if node.op_type == "Reshape":
            if shape and shape == _get_sample_shape(inferred_node.outputs[0]):
                _replace_node(node, "Identity", node.inputs[0])
        elif list(node.attributes.get_ints("kernel_shape", ())) == shape[1:] and not any(
            node.attributes.get_ints("pads", ())
        ):
            _replace_node(node, "GlobalAveragePool", node.inputs[0])


def _get_sample_shape(value: Any) -> list[int]:
    """Return the shape without the batch axis. It is empty for a graph output, or if any size is unknown."""
    sizes = [] if value.shape is None or value.is_graph_output() else list(value.shape[1:])
    return sizes if all(isinstance(size, int) for size in sizes) else []


def _fuse_hard_sigmoid(graph: ir.Graph) -> None:
    """Replace `clip(x + 3, 0, 6) / 6` with HardSigmoid."""
    for node in list(graph):
        if (
            _matches_operator(node, "Mul", 1 / 6)
            and (clip := _match_producer(node.inputs[0], "Clip", 0, 6))
            and (add := _match_producer(clip.inputs[0], "Add", 3))
        ):
            _replace_node(node, "HardSigmoid", add.inputs[0], alpha=1 / 6, beta=0.5)
            graph.remove([clip, add], safe=True)


def _fuse_hard_swish(graph: ir.Graph) -> None:
    """Replace `x * HardSigmoid(x)` with HardSwish."""
    for node in [node for node in graph if node.op_type == "Mul"]:
        for x, gate in (node.inputs, node.inputs[::-1]):
            if (sigmoid := _match_producer(gate, "HardSigmoid")) and sigmoid.inputs[0] is x:
                _replace_node(node, "HardSwish", x)
                graph.remove(sigmoid, safe=True)
                break


def _matches_operator(node: Any, op_type: str, *scalars: float) -> bool:
    """Return whether `node` is an `op_type` whose inputs after the first are the constants `scalars`."""
    if node is None or node.op_type != op_type or len(node.inputs) != 1 + len(scalars):
        return False
    tensors = [None if value is None else value.const_value for value in node.inputs[1:]]
    actual = [np.nan if tensor is None or tensor.size != 1 else tensor.numpy().item() for tensor in tensors]
    return bool(np.allclose(actual, scalars))


def _match_producer(value: Any, op_type: str, *scalars: float) -> ir.Node | None:
    """Return the producer of `value` if it matches and `value` has no other consumer."""
    is_exclusive = len(value.uses()) == 1 and not value.is_graph_output()
    producer = value.producer()
    return producer if is_exclusive and _matches_operator(producer, op_type, *scalars) else None


def _replace_node(node: Any, op_type: str, source: ir.Value | None, **attributes: float) -> None:
    new_node = ir.node(op_type, [source], attributes, name=node.name)
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], [new_node], node.outputs, new_node.outputs
    )
