"""The Keras adapter."""

from trimkit.adapters import Framework

FRAMEWORK = Framework(
    name="keras",
    package=__name__,
    formats={"tflite": ".tflite", "onnx": ".onnx", "native": ".keras"},
    model_suffixes=(".keras", ".h5", ".hdf5", "/"),
    weight_suffixes=(".h5", ".hdf5", ".keras"),
    hubs=("keras",),
    top_level_modules=("keras", "tensorflow", "tf_keras"),
    libraries=("keras", "tensorflow", "tf_keras", "tf2onnx", "tensorflow-model-optimization"),
    quantizer_format="tflite",
    uses_any_visible_gpu=True,
    data_free_methods=("auto", "zeroq", "noise"),
)
