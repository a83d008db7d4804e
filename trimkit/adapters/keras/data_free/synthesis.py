"""Synthesizes calibration samples by matching the running statistics of a model's BatchNorm layers."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trimkit.adapters.keras.backend import tf
from trimkit.adapters.keras.data_free.input_prior import (
    NormalizationInput,
    create_adam_step,
    fit_priors,
    trace_forward,
)
from trimkit.adapters.keras.model import FrozenGraphModel, KerasModel
from trimkit.algorithms.quantization.synthetic_samples import SyntheticSamples, find_class_output
from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.files import replace_atomically
from trimkit.core.signature import InputArrays


@dataclass(frozen=True)
class KerasSynthesisSettings:
    max_batch_size: int = 32
    max_batch_elements: int = 2**20
    """Reduces the batch size for large inputs, which bounds the memory of the backward pass."""
    default_batch_count: int = 8
    max_steps: int = 500
    """The number of optimizer steps per batch, unless the time limit is reached first."""
    learning_rate: float = 0.25
    max_pixel_stds: float = 3.0
    """Clips pixels, in standard deviations: real ones are bounded, and an outlier would set the range."""
    label_weight: float = 0.05
    smoothness_weight: float = 0.5


DEFAULT_SETTINGS = KerasSynthesisSettings()


def synthesize_samples(
    model: KerasModel | FrozenGraphModel,
    method: str,
    count: int | None,
    seconds: float,
    seed: int,
    scratch: Path,
    settings: KerasSynthesisSettings = DEFAULT_SETTINGS,
) -> SyntheticSamples:
    """Synthesize `count` samples in about `seconds`, reusing any batches already saved in `scratch`.

    `noise` fits only the noise scale and `zeroq` matches per-sample statistics. `auto` matches batch
    statistics, and assigns target classes round-robin.
    """
    deadline = time.monotonic() + seconds
    if integer_inputs := [spec.name for spec in model.signature.inputs if np.dtype(spec.dtype).kind != "f"]:
        raise InputError(
            f"`data_free` cannot synthesize the integer input '{integer_inputs[0]}'. Use `mode: dynamic`."
        )
    input_size = max(math.prod(spec.shape) for spec in model.signature.inputs)
    batch_size = min(settings.max_batch_size, max(4, settings.max_batch_elements // input_size))
    batch_size = min(count or batch_size, batch_size)
    count = count or settings.default_batch_count * batch_size
    synthesizer = _BatchSynthesizer(model, method, batch_size, seed, settings)
    batch_count, batches = math.ceil(count / batch_size), []
    for index in range(batch_count):
        path = scratch / f"synthetic-{method}-{seed}-{batch_size}-{index}.npz"
        if path.exists():
            with np.load(path) as arrays:
                elapsed, *batch = arrays.values()
            deadline -= float(elapsed)
        else:
            start = time.monotonic()
            batch_seconds = (deadline - start) / (batch_count - index)
            batch = synthesizer.synthesize_batch(index, batch_count, batch_seconds)
            with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, time.monotonic() - start, *batch)
        batches.append([*batch, *synthesizer.annotate_samples(*batch)])
        progress.report_progress(index + 1, batch_count, "synthesizing")
    *inputs, labels, shallow, deep = (np.concatenate(parts)[:count] for parts in zip(*batches, strict=True))
    return SyntheticSamples(inputs, labels, shallow, deep)


class _BatchSynthesizer:
    def __init__(
        self,
        model: KerasModel | FrozenGraphModel,
        method: str,
        batch_size: int,
        seed: int,
        settings: KerasSynthesisSettings,
    ) -> None:
        self._model, self._method, self._batch_size, self._seed = model, method, batch_size, seed
        self._settings = settings
        self._priors, has_statistics = fit_priors(model, np.random.default_rng(seed))
        if not has_statistics:
            progress.add_note(
                "The model has no BatchNorm, so its input scale is estimated and the synthetic samples are "
                "fitted at most to class labels. Real samples, or `mode: dynamic`, are more reliable."
            )
        self._samples = [tf.Variable(tf.zeros((batch_size, *spec.shape))) for spec in model.signature.inputs]
        self._labels = tf.Variable(tf.zeros(batch_size, tf.int32))
        self._step = create_adam_step(self._compute_loss, self._samples)
        self.annotate_samples = tf.function(self._annotate_samples, autograph=False)

    def synthesize_batch(self, index: int, batch_count: int, seconds: float) -> InputArrays:
        start, rng = time.monotonic(), np.random.default_rng([self._seed, index])
        for variable in self._step.state:
            variable.assign(tf.zeros_like(variable))
        for prior, samples in zip(self._priors, self._samples, strict=True):
            samples.assign(prior.mix_components(prior.sample_components(self._batch_size, rng)))
        class_index, outputs = find_class_output(self._model.signature), self._model.signature.outputs
        class_count = 1 if class_index is None else max(2, math.prod(outputs[class_index].shape))
        order = np.random.default_rng(self._seed).permutation(class_count)
        self._labels.assign(order[(index * self._batch_size + np.arange(self._batch_size)) % class_count])
        max_steps = self._settings.max_steps
        for step in range(0 if self._method == "noise" else max_steps):
            fraction = max(step / max_steps, (time.monotonic() - start) / max(seconds, 1e-9))
            if fraction >= 1:
                break
            self._step(tf.constant(self._settings.learning_rate * (1 + math.cos(math.pi * fraction)) / 2))
            if step % 20 == 0:
                progress.report_progress(index + fraction, batch_count, "synthesizing")
        return [x.numpy() for x in self._compute_inputs()]

    def _compute_inputs(self) -> list[Any]:
        max_abs = self._settings.max_pixel_stds
        return [
            prior.denormalize(tf.clip_by_value(x, -max_abs, max_abs) if x.shape.rank == 4 else x)
            for prior, x in zip(self._priors, self._samples, strict=True)
        ]

    def _compute_loss(self) -> Any:
        trace, is_zeroq = trace_forward(self._model, self._compute_inputs()), self._method == "zeroq"
        input_statistics = [
            NormalizationInput(tf.convert_to_tensor(x), np.zeros(1), np.ones(1)) for x in self._samples
        ]
        statistics = trace.statistics + input_statistics
        loss = sum(item.compute_moment_error(per_sample=is_zeroq) for item in statistics) / len(statistics)
        if is_zeroq and trace.statistics:
            return loss
        if not trace.statistics:
            variation = sum(_compute_total_variation(x) for x in self._samples if x.shape.rank == 4)
            loss += self._settings.smoothness_weight * variation
        if trace.logits is not None:
            cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits(self._labels, trace.logits)
            loss += self._settings.label_weight * tf.reduce_mean(cross_entropy)
        return loss

    def _annotate_samples(self, *batch: Any) -> list[Any]:
        """Return each sample's predicted class, and its pooled shallow and deep features."""
        trace = trace_forward(self._model, list(batch))
        features = (trace.features[min(1, len(trace.features) - 1)], trace.features[-1])
        pooled = [tf.reduce_mean(tf.cast(x, tf.float32), list(range(1, x.shape.rank - 1))) for x in features]
        labels = tf.zeros(len(batch[0]), tf.int64) if trace.logits is None else tf.argmax(trace.logits, 1)
        return [labels, *pooled]


def _compute_total_variation(images: Any) -> Any:
    return tf.reduce_mean(tf.image.total_variation(images)) / math.prod(images.shape[1:])
