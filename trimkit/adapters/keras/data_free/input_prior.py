"""Estimates each input's mean and standard deviation from the statistics of normalization layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trimkit.adapters.keras.backend import keras, tf
from trimkit.adapters.keras.hooks import LayerCall, intercept_calls
from trimkit.adapters.keras.model import FrozenGraphModel, KerasModel
from trimkit.adapters.keras.traversal import list_leaf_layers
from trimkit.algorithms.metrics.logits import to_logits
from trimkit.algorithms.quantization.synthetic_samples import find_class_output
from trimkit.core.signature import TensorSpec


@dataclass(frozen=True)
class KerasPriorSettings:
    step_count: int = 200
    learning_rate: float = 0.1
    max_batch_size: int = 64
    max_batch_elements: int = 2**18
    typical_logit_std: float = 2.0
    """The standard deviation of the logits for noise at the scale of the data."""
    min_rescale_factor: float = 16.0
    """Without statistics, the noise is rescaled only if the logit std is this many times below typical."""


DEFAULT_SETTINGS = KerasPriorSettings()


@dataclass(frozen=True)
class NormalizationInput:
    """A normalization layer's channels-last input, with the mean and standard deviation that it stores."""

    tensor: Any
    mean: np.ndarray
    std: np.ndarray

    def compute_moment_error(self, per_sample: bool = False) -> Any:
        """Return the squared error of the mean and std relative to `self.std`, averaged over channels."""
        rank = self.tensor.shape.rank
        axes = list(range(1 if per_sample and rank > 2 else 0, rank - 1))
        mean, variance = tf.nn.moments(self.tensor, axes)
        # The lower bound keeps near-constant channels from dominating the error.
        error_scale = np.maximum(self.std, 0.1 * np.median(self.std)).astype(np.float32)
        std = tf.sqrt(variance + 1e-6 * error_scale**2)
        return tf.reduce_mean((tf.square(mean - self.mean) + tf.square(std - self.std)) / error_scale**2)


@dataclass(frozen=True)
class ForwardTrace:
    logits: Any
    """Of `find_class_output`, or None."""
    statistics: list[NormalizationInput]
    features: list[Any]
    """The input of each layer that has weights."""


def trace_forward(model: KerasModel | FrozenGraphModel, batch: list[Any]) -> ForwardTrace:
    statistics, features = [], []

    def record_input(call: LayerCall) -> Any:
        if tf.is_tensor(x := call.input):
            if moments := _get_stored_moments(call.layer):
                axis = int(np.ravel(call.layer.axis)[0])
                channels_last = x if axis == -1 else keras.ops.moveaxis(x, axis, -1)
                statistics.append(NormalizationInput(channels_last, *moments))
            elif call.layer.weights:
                features.append(x)
        return call.run()

    layers = list_leaf_layers(model.network) if isinstance(model, KerasModel) else []
    with intercept_calls(layers, record_input):
        outputs = model.forward(batch)
    logits = None
    if (index := find_class_output(model.signature)) is not None:
        spec = model.signature.outputs[index]
        scores, kind = outputs[index], spec.kind
        if kind == "probabilities" and hasattr(scores, "_keras_logits"):
            scores, kind = scores._keras_logits, "logits"
        logits = to_logits(tf.reshape(scores, (-1, math.prod(spec.shape))), kind, keras.ops)
    return ForwardTrace(logits, statistics, features or batch)


def _get_stored_moments(layer: Any) -> tuple[np.ndarray, np.ndarray] | None:
    with tf.init_scope():
        if isinstance(layer, keras.layers.BatchNormalization):
            mean, variance = np.ravel(layer.moving_mean), np.ravel(layer.moving_variance)
        elif isinstance(layer, keras.layers.Normalization) and len(layer.axis) == 1 and not layer.invert:
            mean, variance = np.ravel(layer.mean), np.ravel(layer.variance)
        else:
            return None
    return mean, np.sqrt(variance + 1e-12)


class InputPrior:
    """Noise with a per-channel mean and standard deviation. For images, it mixes several resolutions."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec, channels = spec, (spec.shape or (1,))[-1]
        sizes = spec.shape[:-1] if len(spec.shape) in (2, 3) else (1,)
        self._block_sizes = [2**level for level in range(max(sizes).bit_length())]
        self._mean, self._log_std = tf.Variable(tf.zeros(channels)), tf.Variable(tf.zeros(channels))
        self._mixture_logits = tf.Variable(tf.zeros((len(self._block_sizes), 2)))
        self.variables = [self._mean, self._log_std, self._mixture_logits]

    def sample_components(self, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        """Sample unit noise at each block size, both independent per channel and shared across channels."""
        shape = (batch_size, *self.spec.shape)
        components = np.empty((len(self._block_sizes), 2, *shape), np.float32)
        for level, block_size in enumerate(self._block_sizes):
            sizes = [-(-size // block_size) for size in shape[1:-1]]
            for is_shared in (0, 1):
                noise = rng.standard_normal((batch_size, *sizes, shape[-1]), np.float32)
                for axis, size in enumerate(shape[1:-1], 1):
                    noise = noise.take(np.arange(size) // block_size, axis)
                components[level, is_shared] = noise[..., :1] if is_shared and sizes else noise
        return components if len(shape) > 2 else components[:, [0, 0]] / np.float32(np.sqrt(2))

    def mix_components(self, components: Any) -> Any:
        """Mix `components` into noise with mean 0 and standard deviation 1."""
        fractions = tf.nn.softmax(tf.reshape(self._mixture_logits, [-1]))
        return tf.tensordot(tf.sqrt(tf.reshape(fractions, self._mixture_logits.shape)), components, 2)

    def denormalize(self, standardized: Any) -> Any:
        return tf.exp(self._log_std) * (self._mean + standardized)

    def set_moments(self, mean: Any, std: Any) -> None:
        self._mean.assign(np.broadcast_to(mean / std, self._mean.shape))
        self._log_std.assign(np.broadcast_to(np.log(std), self._mean.shape))


def fit_priors(
    model: KerasModel | FrozenGraphModel,
    rng: np.random.Generator,
    settings: KerasPriorSettings = DEFAULT_SETTINGS,
) -> tuple[list[InputPrior], bool]:
    """Return a prior for each input, and whether the model stores any statistics to fit them to."""
    priors = [InputPrior(spec) for spec in model.signature.inputs]
    input_size = max(int(np.prod(spec.shape)) for spec in model.signature.inputs)
    batch_size = int(np.clip(settings.max_batch_elements // input_size, 4, settings.max_batch_size))
    components = [tf.constant(prior.sample_components(batch_size, rng)) for prior in priors]

    def generate_noise() -> list[Any]:
        return [
            prior.denormalize(prior.mix_components(x)) for prior, x in zip(priors, components, strict=True)
        ]

    batch = generate_noise()
    trace = trace_forward(model, batch)
    if not trace.statistics:
        # Only logits have a typical scale.
        if trace.logits is not None and any(
            spec.task == "classification" for spec in model.signature.outputs
        ):
            _rescale_to_logits(priors, trace.logits, settings)
        return priors, False
    first = trace.statistics[0]
    observed_std = np.asarray(first.tensor).reshape(-1, len(first.mean)).std(axis=0)
    variables = []
    for prior, x in zip(priors, batch, strict=True):
        if direct := [item for item in trace.statistics if item.tensor is x]:
            prior.set_moments(direct[0].mean, direct[0].std)
        else:
            prior.set_moments(0.0, np.median(first.std) / (np.median(observed_std) + 1e-12))
            variables += prior.variables
    if variables:
        # For a single input the first layer's statistics suffice, so the later layers never run.
        depth = 1 if len(priors) == 1 else None

        def compute_loss() -> Any:
            statistics = trace_forward(model, generate_noise()).statistics[:depth]
            return sum(item.compute_moment_error() for item in statistics)

        step = create_adam_step(compute_loss, variables)
        for index in range(settings.step_count):
            step(tf.constant(settings.learning_rate * (1 - index / settings.step_count)))
    return priors, True


def _rescale_to_logits(priors: list[InputPrior], logits: Any, settings: KerasPriorSettings) -> None:
    """A low logit std under unit noise indicates unnormalized inputs, so increase the input scale."""
    logit_std = np.std(logits - tf.reduce_mean(logits, 1, keepdims=True), axis=0).mean()
    if 0 < logit_std < settings.typical_logit_std / settings.min_rescale_factor:
        for prior in priors:
            prior.set_moments(0.0, settings.typical_logit_std / logit_std)


def create_adam_step(compute_loss: Callable[[], Any], variables: list[Any]) -> Any:
    """Return a function that runs one Adam step at a learning rate. Its `state` lists Adam's variables."""
    optimizer = keras.optimizers.Adam(beta_2=0.99, epsilon=1e-12)
    optimizer.build(variables)

    @tf.function(autograph=False)
    def run_step(rate: Any) -> None:
        optimizer.learning_rate.assign(rate)
        optimizer.apply(tf.gradients(compute_loss(), variables, unconnected_gradients="zero"), variables)

    run_step.state = optimizer.variables
    return run_step
