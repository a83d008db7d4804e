"""An ONNX or TFLite file on its runtime, with the channels-last interface of a model."""

import gzip
import hashlib
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trimkit.core.manifest import Manifest, ManifestInput, ManifestOutput, MicroRequirements
from trimkit.core.parallel import parallel_map
from trimkit.core.signature import InputArrays, OutputSpec, Signature
from trimkit.formats.conventions import IoConventions
from trimkit.formats.model_info import ModelInfo, compute_weight_histogram, summarize_layers
from trimkit.formats.probing import SignatureProbe
from trimkit.formats.protocols import LoadedFile
from trimkit.formats.registry import detect_format, get_inspector, get_runtime
from trimkit.formats.sequence_layout import match_sequence_layout
from trimkit.formats.session import FileTensorSpec, RuntimeSession, match_input_order, match_output_order

GZIP_BLOCK_BYTES = 2**23


class ModelFile:
    def __init__(
        self,
        path: Path,
        signature: Signature | None = None,
        threads: int | None = None,
        sample_shapes: Mapping[str, tuple[int, ...]] | None = None,
        micro: MicroRequirements | None = None,
    ) -> None:
        """Without `signature`, one is inferred from the graph, with `sample_shapes` for the dynamic axes.

        With `micro`, a quantized file predicts on TFLite Micro, if that is installed.
        """
        self.path = path
        self.format = detect_format(path)
        self.session = get_runtime(self.format).open_session(path, threads)
        if micro:
            from trimkit.formats.tflite.micro import interpreter

            if interpreter.should_predict_on_micro(content := path.read_bytes()):
                self.session = interpreter.MicroSession(content, micro, threads)
        self.signature = signature or self._create_probe().infer_signature(sample_shapes or {})
        self._input_order = match_input_order(self.signature, [spec.name for spec in self.session.inputs])

    def probe_outputs(self) -> tuple[OutputSpec, ...]:
        """Infer every output of the file, for the inputs of `signature`."""
        inputs = tuple(self.signature.inputs[index] for index in self._input_order)
        return self._create_probe().infer_outputs(Signature(inputs=inputs))

    @cached_property
    def _conventions(self) -> IoConventions:
        return get_inspector(self.format).infer_conventions(self.path)

    def _create_probe(self) -> SignatureProbe:
        return SignatureProbe(self.path, self.session, self._conventions)

    def match_input_layouts(
        self,
        sample_shapes: Mapping[str, tuple[int, ...]],
        declared_layout: str | None,
        manifest: Manifest | None,
    ) -> None:
        """Adapt the inputs of 1-D convolutions to the data. `declared_layout` is `data.layout`."""
        stored = manifest.preprocessing.inputs if manifest and manifest.preprocessing else {}
        inputs = list(self.signature.inputs)
        for file_spec, index in zip(self.session.inputs, self._input_order, strict=True):
            spec = inputs[index]
            if len(spec.shape) != 2 or not self._conventions.channels_first[file_spec.name]:
                continue
            # The name of a single input need not be the data's.
            shape = sample_shapes.get(spec.name) or next(iter(sample_shapes.values()))
            preprocessing = stored.get(spec.name) or next(iter(stored.values()), None)
            stored_layout = (preprocessing.layout or "channels_last") if preprocessing else None
            inputs[index] = match_sequence_layout(spec, shape, declared_layout, stored_layout)
        self.signature = self.signature.model_copy(update={"inputs": tuple(inputs)})

    def restore_output_kinds(self) -> None:
        """Read the kinds from the graph, since a manifest has `values` unless the task has classes."""
        outputs = tuple(
            spec.model_copy(update={"kind": self._conventions.outputs[file_spec.name].kind})
            if spec.kind == "values" and not spec.is_discrete
            else spec
            for spec, file_spec in zip(self.signature.outputs, self.file_outputs, strict=True)
        )
        self.signature = self.signature.model_copy(update={"outputs": outputs})

    @property
    def file_outputs(self) -> list[FileTensorSpec]:
        """The signature's outputs as the file declares them."""
        return [self.session.outputs[index] for index in self._get_output_order()]

    def _get_output_order(self) -> list[int]:
        return match_output_order(self.signature, [spec.name for spec in self.session.outputs])

    def _to_session_inputs(self, batch: InputArrays) -> InputArrays:
        arrays = self.signature.to_model_layout(batch)
        return [arrays[index] for index in self._input_order]

    def predict(self, batch: InputArrays) -> np.ndarray:
        return self.predict_outputs(batch)[0]

    def predict_outputs(self, batch: InputArrays) -> list[np.ndarray]:
        """An output without a batch axis belongs to the whole `batch`: pass one sample at a time."""
        outputs = self.session.predict_outputs(self._to_session_inputs(batch))
        return [outputs[index] for index in self._get_output_order()]

    def create_timed_call(self, sample: InputArrays) -> Callable[[], object]:
        return self.session.create_timed_call(self._to_session_inputs(sample))

    def inspect_model(self) -> ModelInfo:
        sample = self._to_session_inputs(self.signature.create_example_inputs(1))
        return get_inspector(self.format).inspect_model(self.path, sample)


def open_model_file(
    path: Path,
    manifest: Manifest | None,
    sample_shapes: Mapping[str, tuple[int, ...]] | None = None,
    threads: int | None = None,
) -> ModelFile:
    """Open a file with the signature in `manifest`, which is None for a third-party file."""
    signature, micro = (manifest.get_signature(), manifest.micro) if manifest else (None, None)
    return ModelFile(path, signature, threads, sample_shapes, micro)


def read_output_names(path: Path) -> list[str]:
    return [spec.name for spec in get_runtime(detect_format(path)).open_session(path, 1).outputs]


def describe_file(file: LoadedFile, content: bytes) -> dict[str, Any]:
    """Return every property of a file that can be measured without data."""
    model_info = file.inspect_model()
    blocks = (content[start : start + GZIP_BLOCK_BYTES] for start in range(0, len(content), GZIP_BLOCK_BYTES))
    return {
        "bytes": len(content),
        "compressed_bytes": sum(parallel_map(lambda block: len(gzip.compress(block, 6)), blocks)),
        "sha256": hashlib.sha256(content).hexdigest(),
        **_describe_io(file.signature, file.session if isinstance(file, ModelFile) else None),
        **summarize_layers(model_info),
        "weight_histogram": compute_weight_histogram(weights for _, weights in model_info.layers),
    }


def _describe_io(signature: Signature, session: RuntimeSession | None) -> dict[str, Any]:
    """Return the manifest's entries for the inputs and the outputs. A native file has no `session`."""
    batch_size = session.batch_size if session else None

    def get_file_fields(file_specs: list[FileTensorSpec], name: str, index: int) -> dict[str, Any]:
        if not file_specs:
            return {}
        spec = next((spec for spec in file_specs if spec.name == name), file_specs[index])
        qparams = spec.quantization and {"scale": spec.quantization[0], "zero_point": spec.quantization[1]}
        return {"name": spec.name, "dtype": spec.dtype, "quantization": qparams}

    file_inputs, file_outputs = (session.inputs, session.outputs) if session else ([], [])
    inputs = [
        ManifestInput.from_spec(spec, batch_size, **get_file_fields(file_inputs, spec.name, index))
        for index, spec in enumerate(signature.inputs)
    ]
    outputs = [
        ManifestOutput.from_spec(spec, batch_size, **get_file_fields(file_outputs, spec.name, index))
        for index, spec in enumerate(signature.outputs)
    ]
    return {
        "inputs": [tensor.model_dump(mode="json") for tensor in inputs],
        "output": outputs[0].model_dump(mode="json"),
        "outputs": [tensor.model_dump(mode="json") for tensor in outputs],
        "batch_size": batch_size,
    }
