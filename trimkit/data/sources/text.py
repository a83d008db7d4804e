"""Reads `source: table` for a model with a tokenizer."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import PreprocessingSpec, TableFeature, TableSchema
from trimkit.core.results import has_embedding_task
from trimkit.core.tokenizer_spec import NO_TOKENIZER_MESSAGE
from trimkit.data.samples import ArraySamples, SourceData
from trimkit.data.sources import SourceRequest
from trimkit.data.sources.table import build_dialect, build_partitions, list_selectors, resolve_column_roles
from trimkit.data.storage import SampleArray, wrap_flat_values
from trimkit.data.tables.table import DataTable
from trimkit.data.tables.target_columns import order_label_columns
from trimkit.data.text.columns import read_text_samples, read_text_table, select_text_columns
from trimkit.data.text.tokenizer import TextTokenizer


def read_source(request: SourceRequest) -> SourceData:
    options, stored_schema = request.options, request.stored_preprocessing.text
    if not (tokenizer := request.tokenizer):
        raise InputError(NO_TOKENIZER_MESSAGE)
    for key in (key for key in ("preprocess", "augment", "categorical") if getattr(options, key)):
        raise InputError(f"`data.{key}` does not apply to text, which the model's tokenizer encodes")
    dialect, selectors = build_dialect(request), list_selectors(options)
    train = read_text_table(Path(str(options.path)), dialect, stored_schema, selectors)
    has_stored_names = stored_schema and (train.has_header or list(train.columns) == stored_schema.columns)
    roles = resolve_column_roles(train, options, stored_schema if has_stored_names else None)
    names = select_text_columns(train, options.text or (), stored_schema, roles.excluded)
    for name in set(names) & set(roles.labels):
        raise InputError(f"column '{name}' of {train.origin} is both `text` and `label`")
    features = [TableFeature(name=name, fill="") for name in names]
    schema = roles.complete_schema(train.get_schema(), features)
    tables = {"train": train}
    if options.test_path:
        tables["test"] = read_text_table(Path(options.test_path), dialect, schema, selectors)

    is_embedding = tokenizer.spec.pair_encoding == "separate" or has_embedding_task(request.task)
    is_separate = is_embedding and len(names) == 2
    if is_separate:  # Integer similarity scores are not classes.
        request = replace(request, task="regression")
    roles = replace(roles, labels=order_label_columns(roles.labels, request.declared_classes.get("", [])))
    partitions = build_partitions(
        tables, roles, request, lambda table: _TextSamples(table, schema, tokenizer, is_separate)
    )
    return SourceData(partitions, target_task=request.task)


class _TextSamples(ArraySamples):
    """Each sample keeps its own length. A separately encoded pair has the inputs NAME_a and NAME_b."""

    def __init__(
        self, table: DataTable, schema: TableSchema, tokenizer: TextTokenizer, is_separate: bool
    ) -> None:
        self.schema = schema
        self.texts = read_text_samples(table, select_text_columns(table, (), schema))
        inputs = {
            name + suffix: (index, name)
            for index, suffix in enumerate(("_a", "_b") if is_separate else ("",))
            for name in tokenizer.spec.input_names
        }
        sequences: dict[str, list[np.ndarray]] = {name: [] for name in inputs}
        for chunk in tokenizer.encode_samples(self.texts, table.origin, is_separate):
            for key, (index, name) in inputs.items():
                sequences[key] += (np.array(sample[index].inputs[name], np.int64) for sample in chunk)
        arrays: dict[str, SampleArray] = {
            name: wrap_flat_values(np.concatenate(rows), np.array([row.shape for row in rows]))
            for name, rows in sequences.items()
        }
        super().__init__(arrays, table.origin, channels_first_rank=None)

    def describe_inputs(self, rows: np.ndarray, stored: PreprocessingSpec) -> PreprocessingSpec:
        inputs = super().describe_inputs(rows, stored).inputs
        for spec in inputs.values():
            spec.takes_image_files = False
        return PreprocessingSpec(text=self.schema, inputs=inputs)

    def compute_digest(self, rows: np.ndarray) -> bytes:
        return hashlib.sha256(json.dumps([self.texts[row] for row in rows]).encode()).digest()
