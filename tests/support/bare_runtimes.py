"""Runs files without trimkit: directly on the runtime, with default options."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter

_INFERENCE_SCRIPT = """
import sys, numpy, onnxruntime
for path in sys.argv[1:]:
    session = onnxruntime.InferenceSession(path)
    feeds = {session.get_inputs()[0].name: numpy.load(path + ".in.npy")}
    numpy.save(path + ".out.npy", session.run(None, feeds)[0])
"""


def read_manifest(path):
    return json.loads(path.with_name(path.name + ".json").read_text())


def encode_input(path, samples):
    """Transpose and quantize channels-last samples as the file's manifest specifies."""
    (spec,) = read_manifest(path)["inputs"]
    samples = np.moveaxis(samples, -1, 1) if spec["layout"] == "channels_first" else samples
    if qparams := spec["quantization"]:
        limits = np.iinfo(spec["dtype"])
        samples = np.rint(samples / np.float32(qparams["scale"])) + qparams["zero_point"]
        samples = samples.clip(limits.min, limits.max)
    return np.ascontiguousarray(samples, spec["dtype"]).reshape(-1, *spec["shape"][1:])


def run_model(content, batch):
    if content[4:8] != b"TFL3":
        session = onnxruntime.InferenceSession(content)
        return session.run(None, {session.get_inputs()[0].name: batch})[0]
    interpreter = Interpreter(model_content=content)
    input_index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(input_index, batch.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(input_index, batch)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def predict_file(path, samples):
    return run_model(path.read_bytes(), encode_input(path, samples))


def list_onnx_kernels(path, directory):
    """Return the operators that a default session runs after its graph optimizations."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(directory / "optimized.onnx"), 3
    onnxruntime.InferenceSession(path, options)
    return [node.op_type for node in onnx.load(directory / "optimized.onnx").graph.node]


def run_on_haswell(batches, directory):
    """Run `batches`, keyed by ONNX file path, on an emulated CPU whose int8 kernels can saturate."""
    if not shutil.which("qemu-x86_64") or "x86_64" not in str(sys.implementation):
        pytest.skip("needs qemu-user on x86")
    paths = [str(shutil.copy(path, directory / f"{index}.onnx")) for index, path in enumerate(batches)]
    for path, batch in zip(paths, batches.values(), strict=True):
        np.save(path + ".in.npy", batch)
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", _INFERENCE_SCRIPT, *paths]
    subprocess.run(command, check=True, capture_output=True)
    return [np.load(path + ".out.npy") for path in paths]
