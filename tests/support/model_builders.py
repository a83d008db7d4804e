"""Builds small ONNX and TFLite files, quantizes them in-process, and runs them on the bare runtimes."""

import flatbuffers
import numpy as np
import onnx
import onnxruntime
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from support import in_process

MODES = ["static", "dynamic", "weights", "float16"]


def create_array(*shape, scale=1.0, dtype=np.float32):
    """Return normal values. The seed is `shape`, so equal arguments give equal arrays."""
    return (np.random.default_rng(shape).standard_normal(shape) * scale).astype(dtype)


def build_onnx(graph_text, opsets='"": 18', **initializers):
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> {graph_text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in initializers.items())
    return model


class TfliteModelBuilder:
    """Adds tensors and operators to the most recently added subgraph."""

    def __init__(self):
        self.model = schema.ModelT(version=3, buffers=[schema.BufferT()], subgraphs=[], operatorCodes=[])
        self.add_subgraph()

    def add_subgraph(self):
        self.graph = schema.SubGraphT(tensors=[], operators=[], inputs=[], outputs=[])
        self.model.subgraphs.append(self.graph)

    def add_buffer(self, content):
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(content, np.uint8)))
        return len(self.model.buffers) - 1

    def add_tensor(self, shape, dtype="float32", **fields):
        name, tensor_type = f"tensor{len(self.graph.tensors)}", getattr(schema.TensorType, dtype.upper())
        self.graph.tensors.append(schema.TensorT(name=name, shape=list(shape), type=tensor_type, **fields))
        return len(self.graph.tensors) - 1

    def add_input(self, shape, dtype="float32", **fields):
        self.graph.inputs.append(self.add_tensor(shape, dtype, **fields))
        return self.graph.inputs[-1]

    def add_operator(self, operator_type, inputs, shape=None, options=None, dtype="float32"):
        """Return the output's index, which also becomes the subgraph's output. Arrays become constants."""
        code = getattr(schema.BuiltinOperator, operator_type)
        self.model.operatorCodes.append(
            schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=min(code, 127))
        )
        operands = [
            self.add_tensor(value.shape, value.dtype.name, buffer=self.add_buffer(value.tobytes()))
            if isinstance(value, np.ndarray)
            else value
            for value in inputs
        ]
        outputs = [] if shape is None else [self.add_tensor(shape, dtype)]
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, operands, outputs)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
            operator.builtinOptions = options
        self.graph.operators.append(operator)
        if outputs and dtype != "resource":
            self.graph.outputs = outputs
        return outputs[0] if outputs else None

    def add_dense(self, source, weight, shape):
        options = schema.FullyConnectedOptionsT(keepNumDims=True)
        return self.add_operator("FULLY_CONNECTED", [source, weight, -1], shape, options)

    def save(self, directory):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        (directory / "model.tflite").write_bytes(builder.Output())
        return directory / "model.tflite"


def save_onnx(model, directory):
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"


def quantize_file(path, samples, **options):
    """Return the quantized file's path. `samples` have the file's own layout."""
    np.savez(path.with_name("data.npz"), x=samples)
    data = {"source": "arrays", "path": str(path.with_name("data.npz"))}
    if path.suffix == ".onnx" and samples.ndim == 4:
        data["layout"] = "channels_first"
    stages = [{"stage": "quantize", "name": "quantized", **options}, {"stage": "export"}]
    results = in_process.run_in_process(
        {"data": data, "model": {"file": str(path)}, "stages": stages}, path.with_name("out")
    )
    return results.folder / in_process.get_artifacts_by_name(results)[f"quantized{path.suffix}"]["path"]


def run_file(path, samples):
    """Return every output. A TFLite file gets a new interpreter, and so its initial state, per sample."""
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        return session.run(None, {session.get_inputs()[0].name: samples})
    outputs = []
    for sample in samples:
        interpreter = Interpreter(model_content=path.read_bytes())
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample[None])
        interpreter.invoke()
        outputs.append(
            [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]
        )
    return [np.concatenate(arrays) for arrays in zip(*outputs, strict=True)]


def assert_close(expected, actual, max_relative_error=0.06):
    expected, actual = np.asarray(expected), np.asarray(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    expected = expected.astype(np.float64)
    assert np.linalg.norm(actual - expected) <= max_relative_error * np.linalg.norm(expected)


def assert_same_outputs(source_path, quantized_path, samples):
    for expected, actual in zip(
        run_file(source_path, samples), run_file(quantized_path, samples), strict=True
    ):
        assert_close(expected, actual)


def check_quantization(path, samples, max_size_ratio, mode="static"):
    """Quantize `path`, check its outputs and size, and return the quantized file's path."""
    quantized_path = quantize_file(path, samples[8:], mode=mode)
    assert_same_outputs(path, quantized_path, samples[:8])
    max_size_ratio += 0.25 * (mode == "float16")
    assert quantized_path.stat().st_size < max_size_ratio * path.stat().st_size
    return quantized_path
