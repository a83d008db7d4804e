"""Runs delivered files on the bare TFLite Micro and LiteRT interpreters."""

import re

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def read_header_macros(model_path):
    """Return the header's object-like macros by name, without the model's prefix."""
    header, prefix = model_path.with_suffix(".h").read_text(), model_path.stem.upper()
    return dict(re.findall(rf"^#define {prefix}_(\w+) (.+)$", header, re.M))


def create_micro_interpreter(model_path, arena_bytes):
    runtime = pytest.importorskip("tflite_micro").runtime
    return runtime.Interpreter.from_bytes(model_path.read_bytes(), arena_size=arena_bytes)


def run_on_both_runtimes(model_path, samples, arena_bytes):
    """Return the first output's stored values on TFLite Micro, and on LiteRT's reference kernels."""
    micro = create_micro_interpreter(model_path, arena_bytes)
    litert = Interpreter(str(model_path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    litert.allocate_tensors()
    (details,), output_index = litert.get_input_details(), litert.get_output_details()[0]["index"]
    if (qparams := details["quantization"])[0]:
        limits = np.iinfo(details["dtype"])
        samples = np.clip(np.rint(samples / np.float32(qparams[0])) + qparams[1], limits.min, limits.max)
    outputs = []
    for batch in samples.astype(details["dtype"])[:, None]:
        micro.set_input(batch, 0)
        micro.invoke()
        litert.set_tensor(details["index"], batch)
        litert.invoke()
        outputs.append((micro.get_output(0)[0].copy(), litert.get_tensor(output_index)[0]))
    return np.array(outputs, np.float64).swapaxes(0, 1)
