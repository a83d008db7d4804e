"""OpenVINO's runtime, without its converter tools."""

import sys

# `import openvino` also imports the converter, which sends a telemetry event. It tolerates an ImportError.
sys.modules["openvino.tools.ovc"] = None

import openvino  # noqa: E402


def compile_model(path, input_shape):
    """Compile a model with one input for the CPU. Float layers run in float32, also where bfloat16 exists."""
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(input_shape))
    return core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})


def list_kernel_precisions(compiled_model, layer_type):
    """Return the dtype in which each kernel of `layer_type`, such as `Convolution`, reads its input."""
    kernels = (operator.get_rt_info() for operator in compiled_model.get_runtime_model().get_ordered_ops())
    return [
        info["runtimePrecision"].astype(str)
        for info in kernels
        if info["layerType"].astype(str) == layer_type
    ]
