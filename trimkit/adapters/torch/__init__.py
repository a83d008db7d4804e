"""The PyTorch adapter."""

from trimkit.adapters import Framework

FRAMEWORK = Framework(
    name="torch",
    package=__name__,
    formats={"onnx": ".onnx", "tflite": ".tflite", "native": ".pt2"},
    model_suffixes=(".pt2",),
    weight_suffixes=(".pt", ".pth", ".th", ".bin", ".ckpt", ".safetensors"),
    hubs=("timm", "torchvision", "hf"),
    top_level_modules=("torch", "torchvision", "timm"),
    libraries=(
        "torch",
        "torchao",
        "onnxscript",
        "litert-torch",
        "torch-pruning",
        "timm",
        "torchvision",
        "transformers",
        "tokenizers",
    ),
    data_free_methods=("auto", "zeroq", "gdfq", "clusterq", "noise"),
    can_quantize_native=True,
    quantizer_format="native",
    extras={
        "tflite": ("litert_torch", "torch-tflite"),
        "hf": ("transformers", "text"),
        "timm": ("timm", "vision"),
        "torchvision": ("torchvision", "vision"),
    },
    # Their dependency xdsl, which conversion never imports, pins typing-extensions too low for pydantic.
    no_deps_packages={"torch-tflite": "litert-torch==0.10.0 litert-converter==0.5.0"},
)
