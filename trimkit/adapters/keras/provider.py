"""Implements `trimkit.adapters.protocols.provider`."""

import json
import math
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trimkit.adapters.architectures import build_architecture
from trimkit.adapters.checkpoint_bridge import load_checkpoint_weights, uses_torch_checkpoint
from trimkit.adapters.dynamic_axes import DynamicAxes, apply_dynamic_axes
from trimkit.adapters.keras.backend import keras, tf
from trimkit.adapters.keras.export.freezing import freeze_function
from trimkit.adapters.keras.export.frozen_graph import FrozenGraph
from trimkit.adapters.keras.loading import architectures, files, keras2, pretrained
from trimkit.adapters.keras.loading.factories import KerasFactory
from trimkit.adapters.keras.loading.inputs import (
    free_input_axes,
    get_declared_inputs,
    get_dynamic_shape,
    infer_input_specs,
)
from trimkit.adapters.keras.loading.outputs import flatten_outputs, sort_output_names
from trimkit.adapters.keras.loading.signature import (
    extract_error_message,
    read_signature,
    trace_named_outputs,
)
from trimkit.adapters.keras.model import (
    FrozenGraphModel,
    KerasModel,
    build_weights,
    call_network,
    disable_mixed_precision,
    get_code_directory,
    is_portable,
    load_model,
    to_functional,
    unroll_recurrent_layers,
)
from trimkit.adapters.keras.traversal import list_layers
from trimkit.adapters.protocols.provider import ExampleData
from trimkit.core import progress
from trimkit.core.errors import InputError, ShapeError, TrimkitError
from trimkit.core.signature import Signature, TensorSpec
from trimkit.options.model import ModelOptions

__all__ = [
    "create_model",
    "get_preprocessing_steps",
    "load_model",
    "load_native_model",
    "save_in_memory_model",
    "set_thread_count",
]

OUTPUT_NAMES_FILE = "assets.extra/output_names.json"
"""In the SavedModel of an in-memory model: the order of the outputs, which a serving signature sorts."""

get_preprocessing_steps = pretrained.get_preprocessing_steps


def set_thread_count(count: int) -> None:
    with suppress(RuntimeError):  # The thread counts are fixed once TensorFlow is initialized.
        tf.config.threading.set_intra_op_parallelism_threads(count)
        tf.config.threading.set_inter_op_parallelism_threads(min(count, 2))


def create_model(options: ModelOptions, data: ExampleData, seed: int) -> KerasModel | FrozenGraphModel:
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    factory = KerasFactory(options.factory, options.arguments) if options.factory else None
    source = factory() if factory else _load_source(options, data, seed)
    model: KerasModel | FrozenGraphModel
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        model = _wrap_serving_function(source, data, options)
    else:
        _check_stateless(source)
        inputs = _build_with_inputs(source, data, options.input_shape)
        if options.weights and not uses_torch_checkpoint(options):
            files.load_weights(source, Path(options.weights))
        if nan_names := [weight.name for weight in source.weights if np.isnan(weight.numpy()).any()]:
            raise InputError(f"{len(nan_names)} model weights contain NaN, including '{nan_names[0]}'")
        if options.pretrained:
            pretrained.convert_to_rgb(options.pretrained, source)
        model = _wrap_network(source, inputs, data, options, factory)
    if data.inputs:
        model.signature.bind_inputs(data.inputs)
    return model


def load_native_model(path: Path, signature: Signature) -> KerasModel:
    if not get_code_directory(path).is_dir():
        network = files.open_model(path)
        if (names := list(get_declared_inputs(network))) != [spec.name for spec in signature.inputs]:
            raise InputError(f"the inputs of {path}, {names}, do not match its manifest")
        return KerasModel(network, signature)
    model = load_model(get_code_directory(path))
    files.load_weights(model.network, path)
    return KerasModel(model.network, signature)


def save_in_memory_model(network: Any, data: ExampleData, directory: Path) -> ModelOptions:
    return ModelOptions.model_validate({"file": str(_save_network(network, data, directory))})


def _save_network(network: Any, data: ExampleData, directory: Path) -> Path:
    if not keras2.is_keras2_model(network) and is_portable(network) and network.built:
        network.save(directory / "model.keras")
        return directory / "model.keras"
    if not network.built:
        raise InputError("the model has no weights yet: train or call it first")
    inputs = infer_input_specs(get_declared_inputs(network), data, None)
    signature = Signature(inputs=inputs)
    is_keras2 = keras2.is_keras2_model(network)
    converted = _try_convert_keras2(network, inputs) if is_keras2 else to_functional(network, signature)
    if converted is not None:
        converted.save(directory / "model.keras")
        return directory / "model.keras"
    if keras.backend.backend() != "tensorflow":
        raise InputError(
            f"cannot transfer a model with custom layers from Keras's {keras.backend.backend()} backend. "
            "Pass its code as `model.factory` and its weights as `model.weights`."
        )
    _write_saved_model(network, inputs, data.dynamic_axes, directory / "model")
    return directory / "model"


def _write_saved_model(network: Any, inputs: tuple[TensorSpec, ...], axes: DynamicAxes, path: Path) -> None:
    (graph, signature), module = _freeze_network(network, inputs, axes), tf.Module()
    names = [spec.name for spec in signature.outputs]
    specs = {
        spec.name: tf.TensorSpec((None, *get_dynamic_shape(spec)), spec.dtype, spec.name)
        for spec in signature.inputs
    }

    def serve_batch(**batch: Any) -> dict[str, Any]:
        return dict(zip(names, graph([batch[name] for name in specs]), strict=True))

    module.serve = tf.function(serve_batch, autograph=False)
    tf.saved_model.save(module, str(path), module.serve.get_concrete_function(**specs))
    (path / OUTPUT_NAMES_FILE).parent.mkdir(exist_ok=True)
    (path / OUTPUT_NAMES_FILE).write_text(json.dumps(names))


def _load_source(options: ModelOptions, data: ExampleData, seed: int) -> Any:
    if options.file:
        return files.open_model(Path(options.file))
    if len(data.inputs or ()) > 1:
        raise InputError(f"this model takes one input, but the data has {list(data.inputs or ())}")
    shape = next(iter(data.inputs.values())).shape[1:] if data.inputs else None
    if options.architecture:
        spec = build_architecture(options, shape, data.output_width, seed)
        spec = load_checkpoint_weights(spec, options) if uses_torch_checkpoint(options) else spec
        return architectures.build_network(spec, options.architecture)
    shape = tuple(options.input_shape) if options.input_shape else shape
    return pretrained.build_network(
        str(options.pretrained), options.num_classes, shape, download=not options.weights
    )


def _check_stateless(network: Any) -> None:
    for layer in list_layers(network):
        if hasattr(layer, "return_sequences") and getattr(layer, "stateful", False):
            raise InputError(
                f"the layer '{layer.name}' has `stateful=True`, but samples are independent here and "
                "exported files keep no state between calls. Build the model with `stateful=False` in a "
                "`model.factory`, load its weights as `model.weights`, and use whole sequences as samples."
            )


def _build_with_inputs(network: Any, data: ExampleData, shape: list[int] | None) -> tuple[TensorSpec, ...]:
    inputs = infer_input_specs(get_declared_inputs(network), data, shape)
    try:
        build_weights(network, inputs)
    except TrimkitError:
        raise
    except Exception as error:
        shapes = {spec.name: list(spec.shape) for spec in inputs}
        raise ShapeError(
            f"the model fails on samples of {shapes}; wrong input shape? {extract_error_message(error)}"
        ) from error
    return inputs


def _list_requested_axes(axes: DynamicAxes) -> list[str]:
    return [name for names in axes.values() for name in names.values()]


def _wrap_network(
    network: Any,
    inputs: tuple[TensorSpec, ...],
    data: ExampleData,
    options: ModelOptions,
    factory: KerasFactory | None,
) -> KerasModel | FrozenGraphModel:
    requested_axes = _list_requested_axes(options.dynamic_axes)
    if keras2.is_keras2_model(network):
        converted = _try_convert_keras2(network, inputs)
        if converted is None:
            return FrozenGraphModel(*_freeze_network(network, inputs, options.dynamic_axes))
        network, factory = converted, None
        inputs = infer_input_specs(get_declared_inputs(network), data, options.input_shape)
    inputs = apply_dynamic_axes(inputs, options.dynamic_axes)
    try:
        network = free_input_axes(disable_mixed_precision(network), inputs)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"`model.dynamic_axes` frees {requested_axes}, but a layer requires fixed sizes: "
            f"{extract_error_message(error)}"
        ) from error
    return KerasModel(network, _read_network_signature(network, inputs, requested_axes), factory)


def _read_network_signature(
    network: Any, inputs: tuple[TensorSpec, ...], requested_axes: Collection[str]
) -> Signature:
    with unroll_recurrent_layers(network, 0):
        return read_signature(partial(call_network, network, inputs), inputs, requested_axes)


def _try_convert_keras2(keras2_network: Any, inputs: tuple[TensorSpec, ...]) -> Any:
    """Return the equivalent Keras 3 model, or None if conversion fails or changes the outputs."""
    batch = Signature(inputs=inputs).create_example_inputs(4)
    try:
        network = keras2.convert_model(keras2_network)
        expected, actual = (call_network(x, inputs, batch).values() for x in (keras2_network, network))
        for expected_output, actual_output in zip(expected, actual, strict=True):
            keras2.check_outputs_match(expected_output, actual_output)
    except TrimkitError:
        raise
    except Exception as error:
        progress.add_note(
            f"This Keras 2 model can be exported, but not trained: {extract_error_message(error)}"
        )
        return None
    return network


def _freeze_network(
    network: Any, inputs: tuple[TensorSpec, ...], axes: DynamicAxes
) -> tuple[FrozenGraph, Signature]:
    inputs = apply_dynamic_axes(inputs, axes)
    signature = _read_network_signature(network, inputs, _list_requested_axes(axes))
    with unroll_recurrent_layers(network, math.inf):
        function, _ = trace_named_outputs(partial(call_network, network, inputs), signature.inputs)
    return freeze_function(function), signature


def _wrap_serving_function(function: Any, data: ExampleData, options: ModelOptions) -> FrozenGraphModel:
    declared_inputs = dict(sorted(function.structured_input_signature[1].items()))
    declared_specs = infer_input_specs(declared_inputs, data, options.input_shape)
    inputs = apply_dynamic_axes(declared_specs, options.dynamic_axes)
    for declared, spec in zip(declared_specs, inputs, strict=True):
        if fixed := sorted(spec.dynamic_axes.keys() - declared.dynamic_axes.keys()):
            raise InputError(
                f"`model.dynamic_axes` frees axis {fixed[0] + 1} of '{spec.name}', but the SavedModel "
                f"fixes its size at {spec.shape[fixed[0]]}. Export the model with `None` on that axis."
            )
    batch_size = next((spec.shape[0] for spec in declared_inputs.values() if spec.shape[0]), None)
    if batch_size not in (None, 1):
        raise InputError(f"the SavedModel's batch size is fixed at {batch_size}. Export it with `None`.")
    keys = _list_output_keys(function, Path(str(options.file)))

    def call_function(batch: list[Any]) -> dict[str, Any]:
        pairs = zip(declared_inputs.items(), batch, strict=True)
        outputs = function(**{name: tf.cast(x, spec.dtype) for (name, spec), x in pairs})
        return flatten_outputs([outputs[key] for key in keys], keys, declared_inputs)

    concrete, names = trace_named_outputs(call_function, inputs, batch_size)
    graph = freeze_function(concrete)

    def call_graph(batch: list[Any]) -> dict[str, Any]:
        return dict(zip(names, graph(batch), strict=True))

    return FrozenGraphModel(
        graph, read_signature(call_graph, inputs, _list_requested_axes(options.dynamic_axes), batch_size)
    )


def _list_output_keys(function: Any, directory: Path) -> list[str]:
    keys = sort_output_names(function.structured_outputs)
    with suppress(OSError, ValueError, TypeError):
        stored_keys = json.loads((directory / OUTPUT_NAMES_FILE).read_text())
        return sorted(keys, key=list(stored_keys).index)
    return keys
