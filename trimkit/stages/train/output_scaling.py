"""Target standardization for any model, through the layers that produce its regression outputs.

The model always returns real units. The optimizer steps on those layers' variables divided by the targets'
standard deviation, which equals training on standardized targets and folding the scale into the layers.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from trimkit.adapters.protocols.kernels import AffineLayerVariables, Variable
from trimkit.adapters.protocols.provider import FloatModel
from trimkit.core import progress
from trimkit.core.signature import InputArrays, Signature
from trimkit.stages.job import Job
from trimkit.stages.train.batches import predict_channels_last
from trimkit.stages.train.objective import MAX_STANDARDIZED_COLUMNS, TrainingObjective, is_trainable_output

PROBE_TOLERANCE = 2e-3
BIAS_PROBE_FACTOR = 16
"""The bias shift relative to the largest output, which moves a final ReLU or softplus to its linear range."""
BIAS_ITERATIONS = 4
MAX_NEW_ERROR, MAX_TRAINED_ERROR = 1.0, 2.0
"""Above this squared error over the variance, a channel is not in the targets' units. A constant gives 1."""


def list_scaled_outputs(signature: Signature) -> list[int]:
    """Return the indices of the outputs whose columns may each be in different units."""
    return [
        index
        for index, spec in enumerate(signature.outputs)
        if is_trainable_output(spec)
        if spec.task == "regression"
        or (spec.task == "tensor" and math.prod(spec.shape) <= MAX_STANDARDIZED_COLUMNS)
    ]


def list_output_layer_names(job: Job, model: FloatModel) -> list[str]:
    """Return the layers whose output channels may each be in different units."""
    if not (indices := list_scaled_outputs(model.signature)):
        return []
    probe = OutputLayerProbe(model, indices, model.signature.create_example_inputs(2))
    return list(probe.find_output_layers(job.adapter.kernels.get_affine_layers(model)))


def standardize_outputs(
    job: Job,
    model: FloatModel,
    objective: TrainingObjective,
    indices: np.ndarray,
    is_new: bool,
    is_quantized: bool,
) -> dict[str, np.ndarray]:
    """Convert `model` to the targets' units if necessary, and return `TrainerSettings.channel_scales`.

    `indices` selects a batch of training samples.
    """
    outputs = [objective.outputs[x] for x in list_scaled_outputs(model.signature) if x in objective.outputs]
    if not outputs:
        return {}
    split, get_layers = objective.data.train, job.adapter.kernels.get_affine_layers
    batch, targets = model.signature.bind_inputs(split.load_batch(indices)), split.load_targets(indices)
    # Fake quantization clips the probe's perturbations, so a QAT model is probed through its float source.
    float_model = job.load_model() if is_quantized else model
    probe = OutputLayerProbe(float_model, [output.index for output in outputs], batch)
    layers, values = probe.find_output_layers(get_layers(float_model)), probe.predict_outputs()
    means, stds, expected = [], [], []
    for output, array in zip(outputs, values, strict=True):
        assert output.moments
        means.append(np.resize(output.moments[0], array[0].size))
        stds.append(np.resize(output.moments[1], array[0].size))
        expected.append(array if output.target_key is None else targets[output.target_key])
    mean, std, target_elements = np.concatenate(means), np.concatenate(stds), concatenate_elements(expected)
    if not is_quantized:
        max_error = MAX_NEW_ERROR if is_new else MAX_TRAINED_ERROR
        probe.rescale_layers(list(layers.values()), target_elements, std, max_error)
    if (
        not layers
        and np.square((concatenate_elements(values) - target_elements) / std).mean() > MAX_TRAINED_ERROR
    ):
        progress.add_note(
            "No layer produces the regression outputs linearly, so the model's own code must bring them to "
            "the range of the targets."
        )
    trained_layers = get_layers(model)
    return {
        name: layer.compute_scales(mean, std)
        for name, layer in layers.items()
        if name in trained_layers and trained_layers[name].width == layer.variables.width
    }


@dataclass(frozen=True)
class OutputLayer:
    """A layer whose channels reach the outputs unmixed, such as through a reshape, a sum or a ReLU."""

    variables: AffineLayerVariables[Any]
    channels: np.ndarray
    """For each element of `OutputLayerProbe.predict_elements`, the channel that it depends on, or -1."""
    derivatives: np.ndarray
    """For each element, its derivative by that channel's bias. It is 1 if the layer has no bias."""

    def average_by_channel(self, values: np.ndarray, default: float) -> np.ndarray:
        """Average one value per element. A channel that reaches no element gets `default`."""
        is_reached, width = self.channels >= 0, self.variables.width
        counts = np.bincount(self.channels[is_reached], minlength=width)
        sums = np.bincount(self.channels[is_reached], values[is_reached], width)
        return np.where(counts > 0, sums / np.maximum(counts, 1), default)

    def compute_scales(self, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """Return each channel's scale for targets with these moments. Dividing by a power of 2 is exact."""
        magnitudes = np.hypot(mean, std) if self.variables.bias is None else std
        return 2 ** np.rint(self.average_by_channel(np.log2(magnitudes / np.abs(self.derivatives)), 0))


@dataclass(frozen=True)
class OutputLayerProbe:
    """Finds and rescales output layers by observing `model` on one `batch`, so it needs no graph."""

    model: FloatModel
    output_indices: Sequence[int]
    batch: InputArrays

    def predict_outputs(self, sample_count: int | None = None) -> list[np.ndarray]:
        """Return the selected outputs, channels-last."""
        outputs = predict_channels_last(self.model, [array[:sample_count] for array in self.batch])
        return [outputs[index] for index in self.output_indices]

    def predict_elements(self, sample_count: int | None = None) -> np.ndarray:
        return concatenate_elements(self.predict_outputs(sample_count))

    def find_output_layers(self, layers: Mapping[str, AffineLayerVariables[Any]]) -> dict[str, OutputLayer]:
        initial = self.predict_elements(2)
        step = BIAS_PROBE_FACTOR * max(float(np.abs(initial).max()), 1)
        candidates = {
            name: layer
            for name, variables in layers.items()
            if variables.width <= 2 * initial.shape[1] and (layer := self._probe_layer(variables, step))
        }
        if len(candidates) == 1:
            return candidates
        output_layers = {}
        for name, layer in candidates.items():
            # Of candidates in series, such as a dense layer and its BatchNorm, only the last one remains.
            weights = [other.variables.weight for other in candidates.values() if other is not layer]
            with _override_variables([(weight, 0 * weight.numpy()) for weight in weights]):
                if self._probe_layer(layer.variables, step):
                    output_layers[name] = layer
        return output_layers

    def _probe_layer(self, variables: AffineLayerVariables[Any], step: float) -> OutputLayer | None:
        """Perturb each channel by a different amount, and check that each element follows one channel."""
        width = variables.width

        def predict_perturbed(amounts: np.ndarray) -> np.ndarray:
            variable, amounts = variables.broadcast_channels(1 + amounts)[-1]
            values = variable.numpy()
            perturbed = values * amounts if variables.bias is None else values + np.float32(step) * amounts
            with _override_variables([(variable, perturbed)]):
                return self.predict_elements(2)

        with np.errstate(all="ignore"):
            origin = predict_perturbed(np.zeros(width))
            response = predict_perturbed(np.ones(width)) - origin
            magnitudes = np.abs(response).mean(axis=0)
            threshold = PROBE_TOLERANCE * (magnitudes.max() if variables.bias is None else step)
            if not (is_reached := magnitudes > threshold).any():
                return None
            indexed_response = predict_perturbed(np.arange(width)) - origin
            indices = (indexed_response * response).sum(axis=0) / np.square(response).sum(axis=0)
            channels = np.where(is_reached, np.rint(np.nan_to_num(indices)).clip(0, width - 1), -1).astype(
                int
            )
            if not (np.abs(indices - channels) < 0.1)[is_reached].all():
                return None
            amounts = np.random.default_rng(0).uniform(2, 3, width)
            errors = np.abs(predict_perturbed(amounts) - origin - response * amounts[channels])
            if not (errors <= PROBE_TOLERANCE * magnitudes)[:, is_reached].all():
                return None
        derivatives = np.where(is_reached & (variables.bias is not None), response.mean(axis=0) / step, 1)
        return OutputLayer(variables, channels, derivatives)

    def rescale_layers(
        self, layers: Sequence[OutputLayer], targets: np.ndarray, std: np.ndarray, max_error: float
    ) -> None:
        """Convert to the units of `targets` each channel whose error over the variance exceeds `max_error`.

        That covers random weights, and weights that were trained on targets in other units.
        """
        outputs = self.predict_elements()
        errors = np.square((outputs - targets) / std).mean(axis=0)
        selections = [layer.average_by_channel(errors, 0) > max_error for layer in layers]
        for layer, is_selected in zip(layers, selections, strict=True):
            relative_power = layer.average_by_channel(np.square(outputs / std).mean(axis=0), 1)
            max_factors = layer.average_by_channel(std / np.abs(layer.derivatives), 1)
            factors = 1 / np.maximum(np.sqrt(relative_power), 1 / max_factors)
            for variable, values in layer.variables.broadcast_channels(np.where(is_selected, factors, 1)):
                variable.assign(variable.numpy() * values)
        for layer, is_selected in zip(layers, selections, strict=True):
            if (bias := layer.variables.bias) is None or not is_selected.any():
                continue
            for _ in range(BIAS_ITERATIONS):
                residuals = (targets - self.predict_elements()).mean(axis=0) / layer.derivatives
                bias.assign(bias.numpy() + np.float32(is_selected * layer.average_by_channel(residuals, 0)))


def concatenate_elements(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return the batches of several outputs as one float64 matrix with a row per sample."""
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1, dtype=np.float64)


@contextmanager
def _override_variables(values: Sequence[tuple[Variable, np.ndarray]]) -> Iterator[None]:
    originals = [(variable, variable.numpy()) for variable, _ in values]
    for variable, value in values:
        variable.assign(value)
    try:
        yield
    finally:
        for variable, value in originals:
            variable.assign(value)
