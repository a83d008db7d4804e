"""The adapter's float models: a Keras 3 network, or a frozen graph that supports only export."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from trimkit.adapters.keras.backend import keras, tf
from trimkit.adapters.keras.export.freezing import freeze_function
from trimkit.adapters.keras.export.frozen_graph import FrozenGraph
from trimkit.adapters.keras.hooks import LayerCall, intercept_calls, override_attribute
from trimkit.adapters.keras.loading import files, validation
from trimkit.adapters.keras.loading.factories import KerasFactory
from trimkit.adapters.keras.loading.inputs import create_symbolic_input, free_input_axes, get_declared_inputs
from trimkit.adapters.keras.loading.outputs import flatten_outputs
from trimkit.adapters.keras.loading.signature import run_on_cpu, trace_function
from trimkit.adapters.keras.traversal import list_layers
from trimkit.core.errors import InputError, StageError
from trimkit.core.signature import InputArrays, Signature, TensorSpec

SIGNATURE_FILE = "keras-signature.json"
NETWORK_FILE, WEIGHTS_FILE = "model.keras", "model.weights.h5"
WIDTHS_FILE, GRAPH_FILE = "model.json", "graph.pb"


class _ExportableModel:
    signature: Signature

    def forward(self, batch: list[Any], training: bool = False) -> list[Any]:
        """Map channels-last inputs to outputs in the model's layout, both in signature order.

        A batched output of shape (batch,) becomes (batch, 1), as its `OutputSpec` declares.
        """
        return [
            tensor[:, None] if spec.is_batched and tensor.shape.rank == 1 else tensor
            for spec, tensor in zip(self.signature.outputs, self._call(batch, training), strict=True)
        ]

    def _call(self, batch: list[Any], training: bool) -> list[Any]:
        raise NotImplementedError

    def freeze(
        self, inputs: tuple[TensorSpec, ...], batch_size: int | None, max_unroll_steps: float
    ) -> FrozenGraph:
        """Return a channels-last graph for `inputs`, which may have fewer dynamic axes than the signature."""

        def forward(tensors: list[Any]) -> list[Any]:
            return [
                keras.ops.moveaxis(tensor, 1, -1) if spec.channels_first else tensor
                for spec, tensor in zip(self.signature.outputs, self._call(tensors, False), strict=True)
            ]

        with self._use_standard_operations(max_unroll_steps):
            return freeze_function(trace_function(forward, inputs, batch_size))

    def _use_standard_operations(self, max_unroll_steps: float) -> AbstractContextManager[None]:
        return nullcontext()

    def predict(self, batch: InputArrays) -> np.ndarray:
        return self.predict_outputs(batch)[0]

    def predict_outputs(self, batch: InputArrays) -> list[np.ndarray]:
        return run_on_cpu(self._traced_forward, batch)

    @cached_property
    def _traced_forward(self) -> Any:
        with self._use_standard_operations(0):
            return trace_function(self.forward, self.signature.inputs)

    def export(self, format_name: str, path: Path) -> Signature:
        if format_name == "native":
            self._export_native(path)
            return self.signature
        from trimkit.adapters.keras.export import float_file

        return float_file.export_float_file(self, format_name, path)

    def _export_native(self, path: Path) -> None:
        raise StageError("a TensorFlow graph has no `native` Keras file: export it to `tflite` or `onnx`")


@dataclass
class KerasModel(_ExportableModel):
    network: Any
    signature: Signature
    factory: KerasFactory | None = None
    """The code that built `network`. Required to reload a network with custom classes."""

    def _call(self, batch: list[Any], training: bool) -> list[Any]:
        return list(call_network(self.network, self.signature.inputs, batch, training).values())

    def with_network(self, network: Any) -> Self:
        """Return a copy of this model with `network`, which must have the same signature."""
        return replace(self, network=network)

    def _use_standard_operations(self, max_unroll_steps: float) -> AbstractContextManager[None]:
        return unroll_recurrent_layers(self.network, max_unroll_steps)

    def save(self, directory: Path) -> None:
        (directory / SIGNATURE_FILE).write_text(self.signature.model_dump_json(), encoding="utf-8")
        if self.factory is None or is_portable(self.network):
            self.network.save(directory / NETWORK_FILE)
            return
        self.factory.save(directory)
        self.network.save_weights(directory / WEIGHTS_FILE)
        if get_declared_inputs(self.network) and type(self.network).__module__.startswith("keras."):
            (directory / WIDTHS_FILE).write_text(json.dumps(_get_layer_widths(self.network)))

    def _export_native(self, path: Path) -> None:
        network = self.network if is_portable(self.network) else to_functional(self.network, self.signature)
        if network is None:
            network = self.network
            get_code_directory(path).mkdir(exist_ok=True)
            self.save(get_code_directory(path))
        network.save(path)


@dataclass
class FrozenGraphModel(_ExportableModel):
    graph: FrozenGraph
    signature: Signature

    @property
    def network(self) -> Any:
        raise InputError(
            "this model is a TensorFlow graph with no Keras 3 layers: it can be quantized and exported, but "
            "not trained or pruned. Those require a `.keras` file, or `model.factory` with `model.weights`."
        )

    def _call(self, batch: list[Any], training: bool) -> list[Any]:
        specs = self.signature.outputs
        if not self.graph.has_fixed_batch or batch[0].shape[0] == 1 or not self.signature.is_batched:
            return self.graph(batch)
        return tf.map_fn(
            lambda sample: [output[0] for output in self.graph([x[None] for x in sample])],
            batch,
            fn_output_signature=[tf.as_dtype(spec.dtype) for spec in specs],
        )

    def freeze(
        self, inputs: tuple[TensorSpec, ...], batch_size: int | None, max_unroll_steps: float
    ) -> FrozenGraph:
        return super().freeze(inputs, 1 if self.graph.has_fixed_batch else batch_size, max_unroll_steps)

    def save(self, directory: Path) -> None:
        (directory / SIGNATURE_FILE).write_text(self.signature.model_dump_json(), encoding="utf-8")
        self.graph.save(directory / GRAPH_FILE)


def load_model(directory: Path) -> KerasModel | FrozenGraphModel:
    signature = Signature.model_validate_json((directory / SIGNATURE_FILE).read_bytes())
    if (directory / GRAPH_FILE).exists():
        return FrozenGraphModel(FrozenGraph.load(directory / GRAPH_FILE, len(signature.inputs)), signature)
    factory = KerasFactory.load(directory)
    if factory is None:
        return KerasModel(keras.saving.load_model(directory / NETWORK_FILE, compile=False), signature)
    model = KerasModel(
        free_input_axes(disable_mixed_precision(factory()), signature.inputs), signature, factory
    )
    if (directory / WIDTHS_FILE).exists():
        widths = json.loads((directory / WIDTHS_FILE).read_text())
        if widths != _get_layer_widths(model.network):
            model.network = _resize_layers(model.network, widths)
    build_weights(model.network, signature.inputs)
    files.load_weights(model.network, directory / WEIGHTS_FILE)
    return model


def get_code_directory(native_file: Path) -> Path:
    """Return the directory that stores the custom classes of `native_file`."""
    return native_file.with_suffix(".source")


def call_network(
    network: Any, inputs: tuple[TensorSpec, ...], batch: list[Any], training: bool = False
) -> dict[str, Any]:
    """Return the outputs by name, in signature order."""
    tensors = [
        keras.ops.moveaxis(tensor, -1, 1) if spec.channels_first else tf.convert_to_tensor(tensor)
        for spec, tensor in zip(inputs, batch, strict=True)
    ]
    wrappers = [layer for layer in list_layers(network) if type(layer) is keras.layers.TimeDistributed]
    with intercept_calls(wrappers, _run_time_distributed):
        result = network(pack_inputs(network, inputs, tensors), training=training)
    return flatten_outputs(
        result, getattr(network, "output_names", None) or (), (spec.name for spec in inputs)
    )


def _run_time_distributed(call: LayerCall) -> Any:
    """Merge a dynamic time axis into the batch axis. Keras would take the batch size as the step count."""
    if call.input is None or call.input.shape[1] is not None:
        return call.run()

    def merge_steps(tensor: Any) -> Any:
        return tf.reshape(tensor, (-1, *keras.ops.shape(tensor)[2:]))

    layer, kwargs = call.layer.layer, {}
    if layer._call_has_training_arg:
        kwargs["training"] = call.kwargs.get("training")
    if layer._call_has_mask_arg and call.kwargs.get("mask") is not None:
        kwargs["mask"] = merge_steps(call.kwargs["mask"])
    outputs = layer.call(merge_steps(call.input), **kwargs)
    return tf.reshape(outputs, (*keras.ops.shape(call.input)[:2], *keras.ops.shape(outputs)[1:]))


def pack_inputs(network: Any, inputs: tuple[TensorSpec, ...], tensors: list[Any]) -> Any:
    """Pack `tensors` into the network's input structure. A subclassed model takes several as a dict."""
    if get_declared_inputs(network) and type(network).__name__ != "Sequential":
        return tf.nest.pack_sequence_as(network.input, tensors)
    return (
        tensors[0] if len(tensors) == 1 else {spec.name: x for spec, x in zip(inputs, tensors, strict=True)}
    )


def build_weights(network: Any, inputs: tuple[TensorSpec, ...]) -> None:
    """Call a subclassed model once so that it creates its weights."""
    if not get_declared_inputs(network):
        call_network(network, inputs, [np.zeros((1, *spec.shape), spec.dtype) for spec in inputs])


def disable_mixed_precision(network: Any) -> Any:
    """Set mixed dtype policies to float32, the precision of the exported files."""
    for layer in list_layers(network):
        if layer.dtype_policy.name.startswith("mixed"):
            layer.dtype_policy = "float32"
    return network


@contextmanager
def unroll_recurrent_layers(network: Any, max_steps: float) -> Iterator[None]:
    """Unroll the recurrent layers with a static length of at most `max_steps`, and disable cuDNN kernels."""

    def run_layer(call: LayerCall) -> Any:
        step_count = keras.tree.flatten(call.args or call.kwargs["sequences"])[0].shape[1]
        is_unrolled = step_count is not None and (call.layer.unroll or step_count <= max_steps)
        with override_attribute([call.layer], "unroll", is_unrolled):
            return call.run()

    layers = [layer for layer in list_layers(network) if hasattr(layer, "unroll")]
    with ExitStack() as stack:
        for name in ("use_cudnn", "_could_use_gpu_kernel"):  # Keras 3, Keras 2
            stack.enter_context(override_attribute([x for x in layers if hasattr(x, name)], name, False))
        stack.enter_context(intercept_calls(layers, run_layer))
        yield


def is_portable(network: Any) -> bool:
    """Return whether the saved `network` loads without user code."""
    if not all(type(layer).__module__.startswith("keras.") for layer in list_layers(network)):
        return False
    try:
        validation.check_config("", keras.saving.serialize_keras_object(network) | {"compile_config": None})
    except InputError, TypeError, NotImplementedError:
        return False
    return True


def to_functional(network: Any, signature: Signature) -> Any:
    """Return a portable functional model that shares a subclassed model's layers, or None if impossible."""
    inputs = {spec.name: create_symbolic_input(spec) for spec in signature.inputs}
    structure = inputs if len(inputs) > 1 else next(iter(inputs.values()))
    try:
        functional = keras.Model(structure, network.call(structure), name=network.name)
    except Exception:  # The user's `call` may use operations that symbolic tensors do not support.
        return None
    has_all_weights = set(map(id, functional.weights)) == set(map(id, network.weights))
    return functional if has_all_weights and is_portable(functional) else None


def _get_layer_widths(network: Any) -> dict[str, dict[str, Any]]:
    """Return the layer settings that channel pruning changes and that the factory cannot reproduce."""
    keys = ("filters", "units", "groups", "target_shape")
    widths = {
        layer.name: {key: getattr(layer, key) for key in keys if hasattr(layer, key)}
        for layer in list_layers(network)
    }
    return json.loads(json.dumps(widths, default=str))


def _resize_layers(network: Any, widths: dict[str, dict[str, Any]]) -> Any:
    def clone_layer(layer: Any) -> Any:
        if isinstance(layer, keras.layers.Lambda):
            return layer
        config = layer.get_config()
        overrides = {key: value for key, value in widths.get(layer.name, {}).items() if key in config}
        return type(layer).from_config(config | overrides)

    return keras.models.clone_model(network, clone_function=clone_layer, recursive=True)
