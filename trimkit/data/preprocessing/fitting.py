"""Assigns preprocessing steps to each input, and fits the values of `standardize`."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from pydantic import TypeAdapter

from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import InputPreprocessing, PreprocessingSpec, StepSpec, parse_step
from trimkit.data.preprocessing.steps import (
    count_sizing_steps,
    infer_output_shape,
    is_token_dtype,
)
from trimkit.options.data import DataOptions, PreprocessingSteps

_BatchLoader = Callable[[dict[str, InputPreprocessing]], Iterable[dict[str, np.ndarray]]]


def assign_steps(
    options: DataOptions,
    inputs: dict[str, InputPreprocessing],
    default_steps: Sequence[StepSpec],
    stored_inputs: dict[str, InputPreprocessing],
) -> None:
    """Set the steps of each input from `options`, else from `stored_inputs`, else to `default_steps`."""
    steps_by_input = options.preprocess_by_input or {}
    for name in steps_by_input.keys() - inputs.keys():
        raise InputError(f"`data.preprocess_by_input` names '{name}', but the inputs are {list(inputs)}")
    if len(stored_inputs) == 1 == len(inputs):
        stored_inputs = dict(zip(inputs, stored_inputs.values(), strict=True))
    elif stored_inputs and stored_inputs.keys() != inputs.keys():
        raise InputError(f"the model's inputs are {list(stored_inputs)}, but the data has {list(inputs)}")
    adapter = TypeAdapter(PreprocessingSteps)
    for name, spec in inputs.items():
        recipe_steps = steps_by_input.get(name, options.preprocess)
        steps = list(default_steps) if recipe_steps is None else recipe_steps
        spec.steps = adapter.dump_python(adapter.validate_python(steps), mode="json")
        if name not in steps_by_input and len(inputs) > 1 and is_token_dtype(np.dtype(spec.dtype)):
            spec.steps = []
        stored = stored_inputs.get(name)
        if stored and (recipe_steps is None or spec.steps == _strip_fitted_values(stored.steps)):
            spec.steps = stored.steps
        infer_output_shape(spec.steps, spec.shape)


def fit_steps(preprocessing: PreprocessingSpec, iter_batches: _BatchLoader, has_image_files: bool) -> None:
    """Replace each unfitted `standardize` with the mean and std of the samples from `iter_batches`."""
    features = preprocessing.table.features if preprocessing.table else []
    one_hot_mask = np.array([bool(feature.categories) for feature in features for _ in range(feature.width)])
    raw_inputs = {name: spec.model_copy(update={"steps": []}) for name, spec in preprocessing.inputs.items()}
    for name, spec in preprocessing.inputs.items():
        while "standardize" in spec.steps:
            steps = spec.steps[: spec.steps.index("standardize")]
            if has_image_files and len(steps) < count_sizing_steps(spec.steps):
                raise InputError("`standardize` must come after `resize` and `center_crop`")
            # Standardized separately, a mostly black pixel or a rare category gets a range too wide for int8.
            is_per_tensor = spec.dtype == "uint8" and len(infer_output_shape(steps, spec.shape)) < 3
            batches = iter_batches(raw_inputs | {name: spec.model_copy(update={"steps": steps})})
            mean, std = _compute_mean_std((batch[name] for batch in batches), is_per_tensor)
            if len(one_hot_mask) == len(mean):
                mean[one_hot_mask], std[one_hot_mask] = 0, 1
            spec.steps[len(steps)] = {"standardize": {"mean": mean.tolist(), "std": std.tolist()}}


def _compute_mean_std(batches: Iterable[np.ndarray], is_per_tensor: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and std per index of the last axis, or per tensor, in a single pass."""
    count, mean, sum_of_squares = 0, np.zeros(1), np.zeros(1)
    for batch in batches:
        width = 1 if is_per_tensor or batch.ndim == 1 else batch.shape[-1]
        values = np.ascontiguousarray(batch.reshape(-1, width).T, np.float64)
        size, delta = values.shape[1], values.mean(axis=1) - mean
        sum_of_squares = sum_of_squares + values.var(axis=1) * size + delta**2 * count * size / (count + size)
        count += size
        mean = mean + delta * size / count
    std = np.sqrt(sum_of_squares / count)
    return mean, np.where(std > 1e-7 * np.abs(mean), std, 1.0)  # A constant feature is only centered.


def _strip_fitted_values(steps: list[StepSpec]) -> list[StepSpec]:
    return ["standardize" if parse_step(step)[0] == "standardize" else step for step in steps]
