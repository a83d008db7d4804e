"""Evaluates loss terms on the outputs of a Keras model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trimkit.adapters.keras.backend import keras, tf
from trimkit.algorithms.training.losses import LossOperations, LossTerm, TermTargets, compute_total_loss
from trimkit.core.signature import OutputSpec, Signature


def _compute_cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return -tf.reduce_sum(tf.one_hot(labels, logits.shape[1]) * tf.nn.log_softmax(logits), 1)


KERAS_OPERATIONS = LossOperations(keras.ops, tf.nn.log_softmax, tf.nn.softplus, _compute_cross_entropy)


def compute_loss(
    terms: Sequence[LossTerm], signature: Signature, outputs: list[Any], targets: list[TermTargets]
) -> tf.Tensor:
    """Use the logits from before a final softmax or sigmoid where Keras kept them."""
    logits = {
        term.output_index: outputs[term.output_index]._keras_logits
        for term in terms
        if term.uses_logits
        and term.kind == "probabilities"
        and hasattr(outputs[term.output_index], "_keras_logits")
    }
    terms = [replace(term, kind="logits") if term.output_index in logits else term for term in terms]
    tensors = [
        to_channels_last(logits.get(index, outputs[index]), spec)
        for index, spec in enumerate(signature.outputs)
    ]
    return compute_total_loss(terms, tensors, targets, KERAS_OPERATIONS)


def to_channels_last(output: tf.Tensor, spec: OutputSpec) -> tf.Tensor:
    return tf.cast(keras.ops.moveaxis(output, 1, -1) if spec.channels_first else output, tf.float32)
