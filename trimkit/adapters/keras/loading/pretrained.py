"""The networks of `keras.applications`."""

import inspect
from typing import Any

from trimkit.adapters.keras.backend import keras
from trimkit.core import progress
from trimkit.core.errors import InputError, summarize_error
from trimkit.options.model import IMAGENET_CLASS_COUNT

_INPUT_SIZES = {
    **dict.fromkeys(("Xception", "InceptionV3", "InceptionResNetV2"), 299),
    **{f"EfficientNetB{i}": size for i, size in enumerate((224, 240, 260, 300, 380, 456, 528, 600))},
    **{f"EfficientNetV2B{i}": size for i, size in enumerate((224, 240, 260, 300))},
    **{"EfficientNetV2S": 384, "EfficientNetV2M": 480, "EfficientNetV2L": 480, "NASNetLarge": 331},
}
_SELF_NORMALIZING_MODELS = ("EfficientNet", "MobileNetV3", "ConvNeXt")
_BGR_MODELS = ("VGG16", "VGG19", "ResNet50", "ResNet101", "ResNet152")
_BGR_MEAN = [103.939, 116.779, 123.68]


def get_preprocessing_steps(reference: str) -> list[Any]:
    name = _get_constructor(reference).__name__
    size = _INPUT_SIZES.get(name, 224)
    steps: list[Any] = [{"resize": round(size / 0.875)}, {"center_crop": size}]
    if name in _BGR_MODELS:
        steps.append({"normalize": {"mean": _BGR_MEAN[::-1], "std": [1.0] * 3}})
    elif name.startswith("DenseNet"):
        steps.append({"normalize": {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}})
    elif not name.startswith(_SELF_NORMALIZING_MODELS):
        steps.append({"normalize": {"mean": [127.5] * 3, "std": [127.5] * 3}})
    return steps


def build_network(
    reference: str, class_count: int | None, shape: tuple[int, ...] | None, download: bool
) -> Any:
    """Build the network, with ImageNet weights if `download`. A different `class_count` gets a new head."""
    constructor = _get_constructor(reference)
    size = _INPUT_SIZES.get(constructor.__name__, 224)
    shape, class_count = shape or (size, size, 3), class_count or IMAGENET_CLASS_COUNT

    def construct_network(**kwargs: Any) -> Any:
        try:
            return constructor(input_shape=shape, **kwargs)
        except ValueError as error:
            raise InputError(f"wrong input shape for {reference}: {summarize_error(error)}") from error
        except Exception as error:  # Keras reports a failed download as a bare Exception
            raise InputError(
                f"cannot download the weights of {reference}: {summarize_error(error)}. When offline, put "
                "the file in ~/.keras/models, or pass a checkpoint as `model.weights`."
            ) from error

    if download and class_count == IMAGENET_CLASS_COUNT:
        return construct_network(weights="imagenet")
    network = construct_network(weights=None, classes=class_count)
    if download:
        backbone = construct_network(weights="imagenet", include_top=False)
        for source, target in zip(*map(_list_weighted_layers, (backbone, network)), strict=False):
            target.set_weights(source.get_weights())
    return network


def convert_to_rgb(reference: str, network: Any) -> None:
    """Reverse the input channels of the first kernel if the network was trained on BGR images."""
    if _get_constructor(reference).__name__ in _BGR_MODELS:
        kernel = _list_weighted_layers(network)[0].kernel
        kernel.assign(kernel.numpy()[:, :, ::-1])
        progress.add_note(f"{reference} was trained on BGR. Its first kernel was reversed to take RGB.")


def _list_weighted_layers(network: Any) -> list[Any]:
    return [layer for layer in network.layers if layer.weights]


def _get_constructor(reference: str) -> Any:
    name = reference.rpartition(":")[2]
    constructors = dict(inspect.getmembers(keras.applications, inspect.isfunction))
    if name not in constructors:
        raise InputError(f"keras.applications has no '{name}'. Available: {', '.join(constructors)}.")
    return constructors[name]
