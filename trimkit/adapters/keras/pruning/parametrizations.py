"""Replaces LoRA adapters and spectral normalization with plain kernels, so that they can be pruned."""

from typing import Any

from trimkit.adapters.keras.backend import keras
from trimkit.adapters.keras.loading.inputs import get_declared_inputs
from trimkit.adapters.keras.model import KerasModel, is_portable
from trimkit.adapters.keras.traversal import list_layers


def merge_weights(model: KerasModel) -> KerasModel:
    network = model.network
    for layer in list_layers(network):
        if getattr(layer, "lora_enabled", False) and hasattr(layer, "lora_kernel_a"):
            _merge_lora(layer)
    is_normalized = any(isinstance(x, keras.layers.SpectralNormalization) for x in list_layers(network))
    # A model with custom classes is rebuilt by its factory, wrappers included. Its sparsity is preserved
    # because the wrapper only rescales the kernel.
    if is_normalized and get_declared_inputs(network) and is_portable(network):
        network = keras.models.clone_model(network, clone_function=_unwrap_layer, recursive=True)
        return model.with_network(network)
    return model


def _merge_lora(layer: Any) -> None:
    layer._kernel.assign(layer.kernel)
    layer._kernel.trainable = layer.trainable
    for name in ("lora_kernel_a", "lora_kernel_b"):
        layer._untrack_variable(getattr(layer, name))
        del vars(layer)[name]
    layer.lora_enabled, layer.lora_rank = False, None


def _unwrap_layer(layer: Any) -> Any:
    """The wrapper normalizes the kernel in place during training, so inference needs only the inner layer."""
    if not isinstance(layer, keras.layers.SpectralNormalization):
        return layer
    layer.layer.name = layer.name
    return layer.layer
