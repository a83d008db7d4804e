"""`trimkit predict` and `trimkit.load`: runs a file on raw rows, arrays, images or text."""

import json
import os
import sys
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from trimkit.api.notes import capture_notes
from trimkit.api.prediction import OutputDecoder, Prediction, select_by_output
from trimkit.api.prediction_csv import write_predictions
from trimkit.api.text_prediction import (
    TextPrediction,
    has_answer_outputs,
    predict_texts,
    write_text_predictions,
)
from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.manifest import Manifest, read_manifest
from trimkit.core.preprocessing_spec import InputPreprocessing, PreprocessingSpec
from trimkit.core.results import TaskOption
from trimkit.core.signature import Signature
from trimkit.core.tokenizer_spec import NO_TOKENIZER_MESSAGE
from trimkit.data.preprocessing.steps import is_token_dtype
from trimkit.data.raw_inputs import NamedBatches, read_raw_inputs
from trimkit.data.text.tokenizer import TextTokenizer
from trimkit.formats.model_file import ModelFile, open_model_file
from trimkit.options.base import ColumnArgument, parse_columns
from trimkit.report.escaping import escape_unprintable
from trimkit.stages.samples import choose_batch_size
from trimkit.tasks import resolve_tasks

MAX_DYNAMIC_BATCH_SIZE = 8
"""On dynamic axes, samples may be far larger than the signature's example sizes."""


def open_with_tasks(path: Path, manifest: Manifest | None, task: TaskOption = None) -> ModelFile:
    """Open a file whose tasks are `task`, or else those of `manifest`, or else inferred from its outputs."""
    file = open_model_file(path, manifest)
    if task or not manifest:
        file.restore_output_kinds()
        file.signature = resolve_tasks(file.signature, file.predict_outputs, task)
    return file


class Predictor:
    """An ONNX or TFLite file with its manifest. Without one, inputs are not preprocessed."""

    def __init__(self, path: Path, task: TaskOption = None) -> None:
        manifest = read_manifest(path)
        self.manifest = json.loads(json.dumps(manifest.model_dump(exclude_unset=True))) if manifest else {}
        """The manifest's JSON content, or an empty dict."""
        self._file = open_with_tasks(path, manifest, task)
        signature = self._file.signature
        self._tokenizer = TextTokenizer.from_manifest(manifest)
        preprocessing = manifest.preprocessing if manifest else None
        self._text_schema = preprocessing.text if preprocessing else None
        preprocessing = None if self._text_schema else preprocessing  # Token IDs need no preprocessing.
        self._preprocessings = (
            [preprocessing] if preprocessing else _list_identity_preprocessings(signature, manifest)
        )
        self._sequence_names = [] if preprocessing else _list_file_layout_sequences(signature, manifest)
        if self._sequence_names:
            self._preprocessings.reverse()
        self._decoders = [
            OutputDecoder(spec, manifest.outputs[index].label_names if manifest else None)
            for index, spec in enumerate(signature.outputs)
        ]
        self.classes = select_by_output(self._decoders, [decoder.classes for decoder in self._decoders])

    def _read_inputs(self, raw: Any) -> NamedBatches:
        """Use the first preprocessing that accepts `raw`."""
        signature, classes, errors = self._file.signature, self.manifest.get("classes"), []
        for preprocessing in self._preprocessings:
            try:
                batches = read_raw_inputs(
                    preprocessing, raw, _choose_batch_size(signature), signature, classes
                )
                first_batches = list(islice(batches, 1))
            except InputError as error:
                errors.append(error)
                continue
            for _, batch in first_batches:
                for name in self._sequence_names:
                    if batch[name].shape[1] == batch[name].shape[2] > 1:
                        progress.add_note(
                            f"The samples of '{name}' are square, so they are read in the file's own layout, "
                            "(channels, length)."
                        )
            return chain(first_batches, batches)
        raise errors[0]

    def _predict_texts(self, raw: Any, text: ColumnArgument) -> Iterator[TextPrediction] | None:
        """Return None if `raw` is not text."""
        if not self._tokenizer:
            takes_token_ids = is_token_dtype(np.dtype(self._file.signature.inputs[0].dtype))
            has_table_schema = any(preprocessing.table for preprocessing in self._preprocessings)
            if text is not None or (takes_token_ids and not has_table_schema and _holds_strings(raw)):
                raise InputError(NO_TOKENIZER_MESSAGE)
            return None
        from trimkit.data.text.raw_text import INPUT_ORIGIN, read_raw_text  # It imports pyarrow.

        schema = self._text_schema
        expects_pairs = has_answer_outputs(self._decoders) or bool(schema and len(schema.features) == 2)
        if (samples := read_raw_text(raw, parse_columns(text), schema, expects_pairs)) is None:
            return None
        return predict_texts(
            self._file, self._decoders, self._tokenizer, samples, INPUT_ORIGIN, expects_pairs
        )

    def batches(self, raw: Any, text: ColumnArgument = None) -> Iterator[Prediction]:
        """Yield one prediction per batch, in constant memory."""
        yield from self._predict_texts(raw, text) or self._predict_arrays(raw)

    def _predict_arrays(self, raw: Any) -> Iterator[Prediction]:
        signature = self._file.signature
        for names, batch in self._read_inputs(raw):
            outputs = zip(
                signature.outputs, self._file.predict_outputs(signature.bind_inputs(batch)), strict=True
            )
            yield Prediction(
                names, self._decoders, [array if spec.is_batched else array[None] for spec, array in outputs]
            )

    def predict(self, raw: Any, text: ColumnArgument = None) -> Prediction:
        """`raw` is a path, a DataFrame, rows as dicts, arrays or PIL images, before any preprocessing.

        A text model also takes a string, a tuple of two, or a list of strings or of pairs, and returns a
        `TextPrediction`. `text` names a table's text columns, if they differ from the manifest's.
        """
        with capture_notes(warnings.warn):
            predictions = list(self.batches(raw, text))
        if not predictions:
            raise InputError("the input has no samples")
        return type(predictions[0]).concatenate(predictions)

    @capture_notes(lambda note: print(f"note: {escape_unprintable(note)}", file=sys.stderr))
    def write_csv(self, raw: Any, stream: TextIO, text: ColumnArgument = None) -> None:
        if predictions := self._predict_texts(raw, text):
            return write_text_predictions(predictions, stream)
        write_predictions(self._decoders, self._predict_arrays(raw), stream)


def _holds_strings(raw: Any) -> bool:
    """A single word may be a file name, so it does not count."""
    if isinstance(raw, list | tuple) and raw:
        return isinstance(raw[0], str) or _holds_strings(raw[0])
    return isinstance(raw, str) and len(raw.split()) > 1 and not os.path.exists(raw)  # noqa: PTH110


def _list_file_layout_sequences(signature: Signature, manifest: Manifest | None) -> list[str]:
    """Return the inputs of an ONNX source's 1-D convolutions, for which the file's layout is tried first."""
    specs = [spec for spec in signature.inputs if spec.channels_first]
    if (manifest and manifest.framework != "onnx") or any(len(spec.shape) != 2 for spec in specs):
        return []
    return [spec.name for spec in specs]


def _list_identity_preprocessings(signature: Signature, manifest: Manifest | None) -> list[PreprocessingSpec]:
    """Return the specs of channels-last arrays, and then of arrays in the file's own layout."""
    # A manifest that was written without data does not specify how pixels are scaled.
    inputs = {
        spec.name: InputPreprocessing(shape=spec.shape, takes_image_files=manifest is None)
        for spec in signature.inputs
    }
    channels_first_inputs = {
        spec.name: inputs[spec.name].model_copy(update={"layout": "channels_first"})
        for spec in signature.inputs
        if spec.channels_first
    }
    candidates = [inputs, inputs | channels_first_inputs] if channels_first_inputs else [inputs]
    return [PreprocessingSpec(inputs=candidate) for candidate in candidates]


def _choose_batch_size(signature: Signature) -> int:
    if signature.requires_single_samples:
        return 1
    input_bytes = sum(array.nbytes for array in signature.create_example_inputs(1))
    batch_size = choose_batch_size(max(input_bytes, signature.output_bytes))
    return min(batch_size, MAX_DYNAMIC_BATCH_SIZE) if signature.dynamic_sizes else batch_size


def load(path: str | os.PathLike[str], task: TaskOption = None) -> Predictor:
    """Open an ONNX or TFLite file for `predict`. `task` is the recipe key, for a file with no manifest."""
    return Predictor(Path(path), task)
