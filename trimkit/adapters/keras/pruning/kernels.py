"""Access to a Keras model's prunable kernels, and magnitude masks from TFMOT."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from trimkit.adapters.keras.backend import keras, tf
from trimkit.adapters.keras.pruning.parametrizations import merge_weights
from trimkit.adapters.keras.traversal import iterate_named_layers
from trimkit.adapters.protocols.kernels import AffineLayerVariables
from trimkit.algorithms.pruning.magnitude import Kernel, PruningMasks

__all__ = ["compute_masks", "get_affine_layers", "get_kernels", "merge_weights", "set_kernels"]

DEPTHWISE_TYPES = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)
TRANSPOSED_TYPES = (keras.layers.Conv1DTranspose, keras.layers.Conv2DTranspose, keras.layers.Conv3DTranspose)


@dataclass(frozen=True)
class KernelVariable:
    """A kernel's variable, with conversions between its Keras layout and that of `Kernel.weight`."""

    variable: Any
    is_depthwise: bool

    def to_outputs_first(self, array: np.ndarray) -> np.ndarray:
        if self.is_depthwise:
            array = array.reshape(*array.shape[:-2], 1, -1)
        return np.ascontiguousarray(np.moveaxis(array, -1, 0))

    def to_keras_layout(self, weight: np.ndarray) -> np.ndarray:
        return np.moveaxis(weight, 0, -1).reshape(self.variable.shape)

    def read_weight(self) -> np.ndarray:
        return self.to_outputs_first(self.variable.numpy())


def find_kernel_variables(network: Any) -> dict[str, KernelVariable]:
    kernels: dict[int, tuple[str, KernelVariable]] = {}
    for path, layer in [*iterate_named_layers(network), (network.name, network)]:
        for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
            if variable.name.endswith("kernel") and variable.ndim >= 2:
                name = path if variable.name == "kernel" else f"{path}/{variable.name}"
                is_depthwise = isinstance(layer, DEPTHWISE_TYPES) or variable.name == "depthwise_kernel"
                kernels.setdefault(id(variable), (name, KernelVariable(variable, is_depthwise)))
    return dict(kernels.values())


def get_kernels(model: Any) -> dict[str, Kernel]:
    kernels = find_kernel_variables(model.network)
    return {name: Kernel(kernel.read_weight(), kernel.is_depthwise) for name, kernel in kernels.items()}


def set_kernels(model: Any, weights: Mapping[str, np.ndarray]) -> None:
    kernels = find_kernel_variables(model.network)
    for name, weight in weights.items():
        kernels[name].variable.assign(kernels[name].to_keras_layout(weight))


def get_affine_layers(model: Any) -> dict[str, AffineLayerVariables[Any]]:
    layers = {}
    for path, layer in [*iterate_named_layers(model.network), (model.network.name, model.network)]:
        variables = {x.name: x for x in (*layer._trainable_variables, *layer._non_trainable_variables)}
        key = next((key for key in ("kernel", "pointwise_kernel", "gamma") if key in variables), None)
        if key is None or isinstance(layer, DEPTHWISE_TYPES):
            continue
        weight, bias = variables[key], variables.get("bias", variables.get("beta"))
        channel_axis = weight.ndim - (2 if isinstance(layer, TRANSPOSED_TYPES) else 1)
        if weight.ndim and (bias is None or tuple(bias.shape) == (weight.shape[channel_axis],)):
            name = f"{path}/{key}" if key == "pointwise_kernel" else path
            layers[name] = AffineLayerVariables(weight, bias, channel_axis)
    return layers


def compute_masks(model: Any, zero_counts: Mapping[str, int]) -> PruningMasks:
    kernels = find_kernel_variables(model.network)
    masks = {}
    for name, count in zero_counts.items():
        variable = kernels[name].variable.value
        mask = _compute_tfmot_mask(variable, count / variable.shape.num_elements())
        masks[name] = kernels[name].to_outputs_first(mask)
    return masks


def _compute_tfmot_mask(kernel: tf.Variable, sparsity: float) -> np.ndarray:
    mask, threshold = tf.Variable(tf.ones_like(kernel)), tf.Variable(0, dtype=kernel.dtype)
    _import_tfmot_pruning()(
        training_step_fn=lambda: 0,
        pruning_vars=[(kernel, mask, threshold)],
        pruning_schedule=lambda step: (True, sparsity),
        block_size=(1, 1),
        block_pooling_type="AVG",
    ).conditional_mask_update()
    return mask.numpy() != 0


@cache
def _import_tfmot_pruning() -> Any:
    """Import TFMOT without letting it switch this process, and its children, to Keras 2."""
    previous_value = os.environ.get("TF_USE_LEGACY_KERAS", "0")
    from tensorflow_model_optimization.python.core.sparsity.keras.pruning_impl import Pruning

    os.environ["TF_USE_LEGACY_KERAS"] = previous_value
    return Pruning
