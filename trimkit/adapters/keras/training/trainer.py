"""Optimizer steps for a Keras model. A block of steps runs in one TensorFlow function."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from trimkit.adapters.keras.backend import keras, tf
from trimkit.adapters.keras.hooks import LayerCall, intercept_calls, override_attribute
from trimkit.adapters.keras.loading.inputs import get_dynamic_shape
from trimkit.adapters.keras.pruning.kernels import find_kernel_variables, get_affine_layers
from trimkit.adapters.keras.training.losses import compute_loss, to_channels_last
from trimkit.adapters.keras.traversal import list_layers
from trimkit.adapters.protocols.training import (
    BETA1,
    BETA2,
    EPSILON,
    InferenceFunction,
    StepBlock,
    TrainerSettings,
)
from trimkit.algorithms.pruning.magnitude import PruningMasks
from trimkit.algorithms.training.losses import TermTargets, add_feature_loss
from trimkit.algorithms.training.muon import orthogonalize
from trimkit.core.errors import InputError
from trimkit.core.signature import InputArrays, TensorSpec


@contextmanager
def open_trainer(model: Any, settings: TrainerSettings) -> Iterator[KerasTrainer]:
    # With Keras's default momentum, BatchNorm statistics lag far behind the weights in a short run.
    max_momentum = max(0.9, 1 - 50 / settings.step_count)
    norms = [x for x in list_layers(model.network) if isinstance(x, keras.layers.BatchNormalization)]
    with override_attribute([x for x in norms if x.momentum > max_momentum], "momentum", max_momentum):
        yield KerasTrainer(model, settings)


class KerasTrainer:
    def __init__(self, model: Any, settings: TrainerSettings) -> None:
        self.model, self.settings = model, settings
        self.uses_gpu = bool(tf.config.list_logical_devices("GPU"))
        self.weights = [variable.value for variable in model.network.trainable_variables]
        if not self.weights:
            raise InputError("the model has no trainable weights")
        moment_count = 1 if settings.optimizer == "sgd" else 2
        self.moments = [[tf.Variable(tf.zeros_like(x)) for _ in range(moment_count)] for x in self.weights]
        self.variables = [variable.value for variable in model.network.variables]
        self.seeds = [v.value for v in model.network.variables if v.name == "seed_generator_state"]
        self.kernels = find_kernel_variables(model.network)
        self.muon_scales = {
            id(self.kernels[name].variable.value): scale for name, scale in settings.muon_scales.items()
        }
        layers = get_affine_layers(model)
        self.scaled_variables = [
            pair
            for name, scales in settings.channel_scales.items()
            for pair in layers[name].broadcast_channels(scales)
        ]
        self.masks: dict[str, tf.Variable] = {}
        self._reset_step_function()

    def _reset_step_function(self) -> None:
        # XLA is not used: its CPU kernels are slower than oneDNN's, and compilation takes seconds.
        def run_steps(first_step: tf.Tensor, rates: tf.Tensor, *arrays: Any) -> tf.Tensor:
            def run_step(index: tf.Tensor, loss_sum: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                batch = tf.nest.map_structure(lambda array: array[index], arrays)
                step_number = tf.cast(first_step + index + 1, tf.float32)
                return index + 1, loss_sum + self._train_step(step_number, rates[index], *batch)

            step_count = tf.size(rates)
            return tf.while_loop(
                lambda index, _: index < step_count, run_step, (0, 0.0), parallel_iterations=1
            )[1]

        self._run_steps = tf.function(run_steps, autograph=False)

    def train_block(self, block: StepBlock) -> float:
        for index, seed in enumerate(self.seeds):
            seed.assign(tf.cast([(block.seed + index) % 2**31, 0], seed.dtype))
        features = [] if block.target_features is None else [block.target_features]
        arrays = (block.learning_rates, block.inputs, block.targets, features)
        specs = list(tf.nest.map_structure(_get_dynamic_length_spec, arrays))
        if self.settings.has_variable_sizes:
            specs[1] = [_get_input_spec(spec, leading_axis_count=2) for spec in self.model.signature.inputs]
            specs[2] = tf.nest.map_structure(partial(_get_dynamic_length_spec, axis_count=2), block.targets)
        traced = self._run_steps.get_concrete_function(tf.TensorSpec((), tf.int32), *specs)
        loss_sum = traced(tf.constant(block.first_step), *tf.nest.map_structure(tf.constant, arrays))
        return float(loss_sum) / len(block.learning_rates)

    def _train_step(
        self, step: Any, rate: Any, inputs: list[Any], targets: list[TermTargets], features: list[Any]
    ) -> tf.Tensor:
        with tf.GradientTape() as tape:
            outputs, feature_maps = _forward_with_features(self.model, inputs, training=True)
            loss = compute_loss(self.settings.loss_terms, self.model.signature, outputs, targets)
            if features:
                loss = add_feature_loss(loss, feature_maps[0], features[0], keras.ops)
            regularized = sum(self._compute_regularization_losses(), loss)
        gradients = tape.gradient(regularized, self.weights)
        scales = {id(variable.value): scale for variable, scale in self.scaled_variables}
        for weight, gradient, moments in zip(self.weights, gradients, self.moments, strict=True):
            if gradient is not None and (scale := scales.get(id(weight))) is not None:
                weight.assign(weight / scale)
                self._update_weight(weight, gradient * scale, moments, step, rate)
                weight.assign(weight * scale)
            elif gradient is not None:
                self._update_weight(weight, tf.convert_to_tensor(gradient), moments, step, rate)
        for name, mask in self.masks.items():
            kernel = self.kernels[name].variable.value
            kernel.assign(tf.where(mask, kernel, tf.zeros((), kernel.dtype)))
        return loss

    def _compute_regularization_losses(self) -> list[tf.Tensor]:
        with ExitStack() as stack:
            for variable, scale in self.scaled_variables:
                if variable.regularizer:
                    regularizer = partial(_regularize_scaled_weight, variable.regularizer, scale)
                    stack.enter_context(override_attribute([variable], "_regularizer", regularizer))
            return self.model.network.losses

    def _update_weight(self, weight: Any, gradient: Any, moments: list[Any], step: Any, rate: Any) -> None:
        """Use TensorFlow's fused kernels: Keras's optimizers are slower, and differ from PyTorch's."""
        settings = self.settings
        if weight.shape.rank >= 2:
            if settings.l1:
                gradient += settings.l1 * tf.sign(weight)
            if settings.weight_decay and settings.optimizer == "adamw":
                weight.assign(weight * (1 - rate * settings.weight_decay))
            elif settings.weight_decay:
                gradient += settings.weight_decay * weight
        if muon_scale := self.muon_scales.get(id(weight)):
            momentum = BETA1 * moments[0] + gradient
            moments[0].assign(momentum)
            nesterov = tf.reshape(gradient + BETA1 * momentum, (-1, weight.shape[-1]))
            update = orthogonalize(nesterov, tf.norm(nesterov), tf.transpose)
            weight.assign_sub(rate * muon_scale * tf.reshape(update, weight.shape))
            return
        arguments = {"var": weight.handle, "grad": gradient, "lr": rate}
        if settings.optimizer == "sgd":
            tf.raw_ops.ResourceApplyMomentum(accum=moments[0].handle, momentum=settings.momentum, **arguments)
            return
        tf.raw_ops.ResourceApplyAdam(
            m=moments[0].handle,
            v=moments[1].handle,
            beta1=BETA1,
            beta2=BETA2,
            beta1_power=BETA1**step,
            beta2_power=BETA2**step,
            epsilon=EPSILON * tf.sqrt(1 - BETA2**step),
            **arguments,
        )

    def create_inference_function(self, model: Any) -> InferenceFunction:
        def forward(*inputs: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
            outputs, feature_maps = _forward_with_features(model, list(inputs), training=False)
            return list(map(to_channels_last, outputs, model.signature.outputs, strict=True)), feature_maps

        specs = [_get_input_spec(spec, leading_axis_count=1) for spec in model.signature.inputs]
        traced = tf.function(forward, autograph=False).get_concrete_function(*specs)

        def infer(batch: InputArrays) -> tuple[list[np.ndarray], np.ndarray | None]:
            outputs, feature_maps = traced(*map(tf.constant, batch))
            return [output.numpy() for output in outputs], feature_maps[0].numpy() if feature_maps else None

        return infer

    def set_masks(self, masks: PruningMasks) -> None:
        if masks.keys() - self.masks.keys():
            self._reset_step_function()
        for name, mask in masks.items():
            kernel = self.kernels[name]
            keras_mask = kernel.to_keras_layout(mask)
            if name not in self.masks:
                self.masks[name] = tf.Variable(keras_mask)
            self.masks[name].assign(keras_mask)
            kernel.variable.assign(np.where(keras_mask, kernel.variable.numpy(), 0))

    def get_state(self, include_optimizer: bool) -> list[np.ndarray]:
        variables = self.variables + (tf.nest.flatten(self.moments) if include_optimizer else [])
        return [np.array(variable.numpy()) for variable in variables]

    def set_state(self, state: list[np.ndarray]) -> None:
        for variable, array in zip(self.variables + tf.nest.flatten(self.moments), state, strict=False):
            variable.assign(array)


def _regularize_scaled_weight(regularizer: Any, scale: np.ndarray, weight: Any) -> tf.Tensor:
    return regularizer(weight / scale)


def _get_dynamic_length_spec(array: np.ndarray, axis_count: int = 1) -> tf.TensorSpec:
    """Return the spec of `array` with its first `axis_count` axes dynamic."""
    return tf.TensorSpec((None,) * axis_count + array.shape[axis_count:], array.dtype)


def _get_input_spec(spec: TensorSpec, leading_axis_count: int) -> tf.TensorSpec:
    return tf.TensorSpec((*(None,) * leading_axis_count, *get_dynamic_shape(spec)), spec.dtype)


def _forward_with_features(
    model: Any, inputs: list[Any], training: bool
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Return the outputs, and a list with the last feature map if there is one."""
    feature_maps: list[tf.Tensor] = []
    graph = tf.compat.v1.get_default_graph()

    def run_layer(call: LayerCall) -> Any:
        if type(call.layer) is keras.layers.BatchNormalization:
            call.function = partial(_run_fused_batch_norm, call.layer, call.function)
        output = call.run()
        # A tensor inside a loop or conditional is not accessible from the outer graph.
        if getattr(output, "graph", None) is graph and output.shape.rank == 4 and output.shape[1:3] != (1, 1):
            feature_maps[:] = [output]
        return output

    with intercept_calls(list_layers(model.network)[1:], run_layer):
        return model.forward(inputs, training), feature_maps


def _run_fused_batch_norm(
    norm: Any, call: Any, inputs: Any, training: bool | None = None, mask: Any = None
) -> tf.Tensor:
    """Run BatchNorm on images as one fused kernel instead of Keras's dozen operations."""
    is_fusable = norm.scale and norm.center and mask is None and not getattr(norm, "renorm", False)
    if not is_fusable or inputs.shape.rank != 4 or norm.axis not in (-1, 3):
        return call(inputs, training=training, mask=mask)
    is_training, statistics = bool(training and norm.trainable), (norm.moving_mean, norm.moving_variance)
    outputs, *updated = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=norm.gamma.value,
        offset=norm.beta.value,
        mean=statistics[0].value,
        variance=statistics[1].value,
        epsilon=norm.epsilon,
        exponential_avg_factor=1 - norm.momentum if is_training else 1.0,
        is_training=is_training,
    )
    for variable, value in zip(statistics if is_training else (), updated, strict=False):
        variable.assign(value)
    return outputs
