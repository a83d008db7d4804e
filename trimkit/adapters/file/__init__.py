"""Float ONNX and TFLite files as models: they can be pruned, quantized and exported, but not trained."""

from trimkit.adapters import Framework

ONNX = Framework(name="onnx", package=__name__, formats={"onnx": ".onnx"}, model_suffixes=(".onnx",))
TFLITE = Framework(
    name="tflite", package=__name__, formats={"tflite": ".tflite"}, model_suffixes=(".tflite",)
)
