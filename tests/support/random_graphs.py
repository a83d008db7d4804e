"""Builds small seeded random graphs as float ONNX or TFLite files, without a training framework."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
import onnxruntime
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from onnx import TensorProto, helper, numpy_helper


@dataclass(frozen=True)
class SymbolicTensor:
    reference: str | int
    shape: tuple[int, ...]
    """Of one sample, channels last."""


class OnnxTestGraph:
    """Keeps images channels last between operators."""

    def __init__(self, input_shape):
        self.nodes, self.initializers, self.input = [], {}, SymbolicTensor("x", input_shape)

    def add_node(self, operator, inputs, shape, **attributes):
        names = [
            value.reference if isinstance(value, SymbolicTensor) else self._add_constant(value)
            for value in inputs
        ]
        output = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return SymbolicTensor(output, shape)

    def _add_constant(self, values):
        if values is None:
            return ""
        default = numpy_helper.from_array(values, f"constant{len(self.initializers)}")
        return self.initializers.setdefault((values.shape, values.tobytes()), default).name

    def _add_spatial(self, operator, source, constants, shape, **attributes):
        source = self.add_node("Transpose", [source], (), perm=[0, 3, 1, 2])
        result = self.add_node(operator, [source, *constants], (), **attributes)
        return self.add_node("Transpose", [result], shape, perm=[0, 2, 3, 1])

    def add_dense(self, source, kernel, bias):
        shape = (*source.shape[:-1], len(kernel))
        return self.add_node("Add", [self.add_node("MatMul", [source, kernel.T.copy()], shape), bias], shape)

    def add_convolution(self, source, kernel, bias):
        constants, shape = [np.moveaxis(kernel, -1, 1).copy(), bias], (*source.shape[:-1], len(kernel))
        return self._add_spatial("Conv", source, constants, shape, pads=[kernel.shape[1] // 2] * 4)

    def add_elementwise(self, operator, source, *others):
        return self.add_node(operator, [source, *others], source.shape)

    def add_concatenation(self, first, second):
        shape = (*first.shape[:-1], first.shape[-1] + second.shape[-1])
        return self.add_node("Concat", [first, second], shape, axis=-1)

    def add_resize(self, source, side, mode):
        constants, shape = [None, np.float32([1, 1, 2, 2])], (side, side, source.shape[-1])
        return self._add_spatial("Resize", source, constants, shape, mode=mode)

    def add_mean(self, source):
        axes = list(range(1, len(source.shape)))
        return self.add_node("ReduceMean", [source], source.shape[-1:], axes=axes, keepdims=0)

    def add_softmax(self, source):
        return self.add_node("Softmax", [source], source.shape, axis=-1)

    def serialize(self, outputs):
        def create_value_info(tensor):
            return helper.make_tensor_value_info(tensor.reference, TensorProto.FLOAT, ["n", *tensor.shape])

        graph = helper.make_graph(
            self.nodes,
            "graph",
            [create_value_info(self.input)],
            list(map(create_value_info, outputs)),
            self.initializers.values(),
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return model.SerializeToString()


class TfliteTestGraph:
    def __init__(self, input_shape):
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(
            version=3, buffers=[schema.BufferT()], subgraphs=[self.graph], operatorCodes=[]
        )
        self.input = self._add_tensor(input_shape)

    def _add_tensor(self, shape):
        name = f"tensor{len(self.graph.tensors)}"
        self.graph.tensors.append(schema.TensorT(name=name, shape=[1, *shape], shapeSignature=[-1, *shape]))
        return SymbolicTensor(len(self.graph.tensors) - 1, shape)

    def _add_constant(self, values):
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        dtype = getattr(schema.TensorType, values.dtype.name.upper())
        buffer = len(self.model.buffers) - 1
        self.graph.tensors.append(schema.TensorT(list(values.shape), dtype, buffer, f"constant{buffer}"))
        return len(self.graph.tensors) - 1

    def add_node(self, operator, inputs, shape, options=None):
        indices = [
            value.reference if isinstance(value, SymbolicTensor) else self._add_constant(value)
            for value in inputs
        ]
        code, output = getattr(schema.BuiltinOperator, operator), self._add_tensor(shape)
        self.model.operatorCodes.append(schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=code))
        node = schema.OperatorT(len(self.graph.operators), indices, [output.reference])
        if options:
            node.builtinOptions = options
            node.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self.graph.operators.append(node)
        return output

    def add_dense(self, source, kernel, bias):
        shape, options = (*source.shape[:-1], len(kernel)), schema.FullyConnectedOptionsT(keepNumDims=True)
        return self.add_node("FULLY_CONNECTED", [source, kernel, bias], shape, options)

    def add_convolution(self, source, kernel, bias):
        shape, options = (*source.shape[:-1], len(kernel)), schema.Conv2DOptionsT(strideW=1, strideH=1)
        return self.add_node("CONV_2D", [source, kernel, bias], shape, options)

    def add_elementwise(self, operator, source, *others):
        options = getattr(schema, f"{operator}OptionsT")() if others else None
        name = "LOGISTIC" if operator == "Sigmoid" else operator.upper()
        return self.add_node(name, [source, *others], source.shape, options)

    def add_concatenation(self, first, second):
        shape = (*first.shape[:-1], first.shape[-1] + second.shape[-1])
        return self.add_node("CONCATENATION", [first, second], shape, schema.ConcatenationOptionsT(axis=-1))

    def add_resize(self, source, side, mode):
        name, options = {
            "linear": ("RESIZE_BILINEAR", schema.ResizeBilinearOptionsT()),
            "nearest": ("RESIZE_NEAREST_NEIGHBOR", schema.ResizeNearestNeighborOptionsT()),
        }[mode]
        return self.add_node(name, [source, np.int32([side, side])], (side, side, source.shape[-1]), options)

    def add_mean(self, source):
        axes = np.arange(1, len(source.shape), dtype=np.int32)
        return self.add_node("MEAN", [source, axes], source.shape[-1:], schema.ReducerOptionsT())

    def add_softmax(self, source):
        return self.add_node("SOFTMAX", [source], source.shape, schema.SoftmaxOptionsT(beta=1))

    def serialize(self, outputs):
        self.graph.inputs, self.graph.outputs = (
            [self.input.reference],
            [tensor.reference for tensor in outputs],
        )
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


BUILDERS = {"onnx": OnnxTestGraph, "tflite": TfliteTestGraph}


def create_parameters(rng, output_count, *input_shape):
    kernel = rng.normal(size=(output_count, *input_shape)) * np.sqrt(2 / np.prod(input_shape))
    return np.float32(kernel), np.float32(rng.normal(size=output_count) / 10)


def add_masked_softmax(builder, scores, mask_source, constant=-1e9):
    """Add `constant` to the `scores` where `mask_source` is positive, and apply a softmax."""
    mask = builder.add_elementwise(
        "Mul", builder.add_elementwise("Relu", mask_source), np.float32([constant])
    )
    return builder.add_softmax(builder.add_elementwise("Add", scores, mask))


def build_random_graph(format_name, seed, sample_count):
    """Return a file's content and samples for it."""
    rng = np.random.default_rng(seed)
    is_image, width = rng.random() < 0.5, 8
    builder = BUILDERS[format_name](shape := (4, 4, width) if is_image else (width,))
    scales = 10 ** rng.uniform(-2, 4, width) if rng.random() < 0.4 else np.ones(width)
    offsets = scales * rng.choice([0, 30], width, p=[0.9, 0.1])
    samples = np.float32(rng.normal(size=(sample_count, *shape)) * scales + offsets)

    kernel, bias = create_parameters(rng, 16, *[1, 1][: 2 * is_image], width)
    kernel = np.float32(kernel / scales)
    hidden = _add_layer(builder, builder.input, kernel, np.float32(bias - (kernel @ offsets).ravel()))
    hidden, outputs = _add_activation(builder, rng, hidden), []
    for kind in rng.choice(["residual", "branches", "shared", "mask", "resize", "gate", "uneven"], 3):
        hidden = _add_block(builder, rng, kind, hidden, outputs)
        if rng.random() < 0.3:
            outputs.append(hidden)
    features = builder.add_mean(hidden) if is_image else hidden
    head = builder.add_dense(features, *create_parameters(rng, 4, features.shape[-1]))
    return builder.serialize([head, *dict.fromkeys(outputs)]), samples


def _add_layer(builder, source, kernel, bias):
    return (builder.add_convolution if len(source.shape) == 3 else builder.add_dense)(source, kernel, bias)


def _add_activation(builder, rng, source):
    return builder.add_elementwise(rng.choice(["Relu", "Relu", "Tanh"]).item(), source)


def _add_block(builder, rng, kind, hidden, outputs):
    """Return the block's result. It may append an intermediate tensor to `outputs`."""
    width, kernel_size = hidden.shape[-1], (3, 3) if len(hidden.shape) == 3 else ()

    def add_random_layer(source, output_count=16):
        return _add_layer(
            builder, source, *create_parameters(rng, output_count, *kernel_size, source.shape[-1])
        )

    if kind == "residual":
        return builder.add_elementwise("Add", add_random_layer(hidden, width), hidden)
    if kind == "branches":
        branches = (_add_activation(builder, rng, add_random_layer(hidden, 8)) for _ in range(2))
        return builder.add_concatenation(*branches)
    if kind == "shared":
        parameters = create_parameters(rng, width, *kernel_size, width)
        hidden = _add_activation(builder, rng, _add_layer(builder, hidden, *parameters))
        return _add_layer(builder, hidden, *parameters)
    if kind == "mask":
        return add_random_layer(
            add_masked_softmax(builder, add_random_layer(hidden), add_random_layer(hidden))
        )
    if kind == "resize" and kernel_size and hidden.shape[0] == 4:
        return builder.add_resize(hidden, 8, rng.choice(["linear", "nearest"]).item())
    if kind == "gate":
        gate = builder.add_elementwise("Sigmoid", add_random_layer(hidden, width))
        return builder.add_elementwise("Mul", hidden, gate)
    channel_scales = np.float32(10 ** rng.uniform(-1, 1.5, 16))
    kernel, bias = create_parameters(rng, 16, *kernel_size, width)
    hidden = builder.add_elementwise("Relu", _add_layer(builder, hidden, (kernel.T * channel_scales).T, bias))
    if rng.random() < 0.5:
        outputs.append(hidden)
    kernel, bias = create_parameters(rng, 16, *kernel_size, 16)
    return _add_layer(builder, hidden, kernel / channel_scales, bias)


def run_outputs(content, samples):
    """Return every output on the bare runtime, as real values."""
    if content[4:8] != b"TFL3":
        session = onnxruntime.InferenceSession(content)
        return session.run(None, {session.get_inputs()[0].name: samples})
    interpreter = Interpreter(model_content=content)
    interpreter.resize_tensor_input(index := interpreter.get_input_details()[0]["index"], samples.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(index, samples)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def compute_centered_sqnr_db(expected, actual, axis=None):
    signal, noise = np.square(expected - expected.mean(axis=0)), np.square(expected - actual)
    return 10 * np.log10(signal.sum(axis, np.float64) / (noise.sum(axis, np.float64) + 1e-30))
