"""Reads CSV, TSV, Parquet and ARFF files."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import InputPreprocessing, PreprocessingSpec, TableFeature, TableSchema
from trimkit.data.labels import canonicalize_value
from trimkit.data.samples import DEFAULT_INPUT_NAME, Partition, SampleCollection, SourceData, validate_weights
from trimkit.data.sources import SourceRequest
from trimkit.data.storage import iter_chunks, write_samples
from trimkit.data.tables.dialect import Dialect
from trimkit.data.tables.features import FeatureEncoder, align_columns, fit_features, read_numeric_column
from trimkit.data.tables.files import read_table
from trimkit.data.tables.row_index import drop_row_index
from trimkit.data.tables.table import DataTable
from trimkit.data.tables.target_columns import read_targets
from trimkit.options.data import DataOptions


def list_selectors(options: DataOptions) -> list[str | int]:
    """Return every column name and index in `options`."""
    labels = options.label if isinstance(options.label, list) else [options.label]
    lists = (options.text, options.drop, options.categorical)
    selectors = [*labels, options.weight, options.split.group, *chain.from_iterable(filter(None, lists))]
    return [selector for selector in selectors if selector is not None]


def build_dialect(request: SourceRequest) -> Dialect:
    # Classes such as 250.1 and 250.10 differ only as text.
    infers_types = all(
        len(set(map(canonicalize_value, classes))) == len(classes)
        for classes in request.declared_classes.values()
    )
    options = request.options
    return Dialect(options.header, options.delimiter, options.decimal, options.encoding, infers_types)


def read_source(request: SourceRequest) -> SourceData:
    options, schema, dialect = request.options, request.stored_preprocessing.table, build_dialect(request)
    names = [name for name in list_selectors(options) if isinstance(name, str)]
    tables = {"train": read_table(Path(str(options.path)), dialect, schema, names)}
    if schema:
        tables["train"] = drop_row_index(tables["train"], schema, request.declared_classes.get(""))
    if options.test_path:
        schema = schema or tables["train"].get_schema()
        tables["test"] = read_table(Path(options.test_path), dialect, schema, names)
    return build_table_source(tables, request)


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that are not model inputs."""

    labels: list[str]
    weight: str | None
    group: str | None
    dropped: list[str]

    @property
    def excluded(self) -> set[str]:
        return set(filter(None, (*self.labels, self.weight, self.group, *self.dropped)))

    def complete_schema(self, schema: TableSchema, features: list[TableFeature]) -> TableSchema:
        label = self.labels[0] if len(self.labels) == 1 else self.labels or None
        return schema.model_copy(update={"label": label, "weight": self.weight, "features": features})


def resolve_column_roles(table: DataTable, options: DataOptions, schema: TableSchema | None) -> ColumnRoles:
    """The label and weight columns of `schema` apply where `options` has none."""
    labels = table.resolve_columns(options.label, "label")
    weight = None if options.weight is None else table.resolve_column(options.weight, "weight")
    if schema and not labels and table.columns.keys() >= set(schema.label_names):
        labels = schema.label_names
    if schema and weight is None and schema.weight in table.columns:
        weight = schema.weight
    group = None if options.split.group is None else table.resolve_column(options.split.group, "split.group")
    return ColumnRoles(labels, weight, group, table.resolve_columns(options.drop, "drop"))


def build_table_source(tables: dict[str, DataTable], request: SourceRequest) -> SourceData:
    options, schema = request.options, request.stored_preprocessing.table
    train = align_columns(tables["train"], schema) if schema else tables["train"]
    roles = resolve_column_roles(train, options, schema)
    excluded, categorical = roles.excluded, set(train.resolve_columns(options.categorical, "categorical"))
    if not schema:
        for name in train.find_index_columns():
            if name not in excluded | categorical:
                progress.add_note(f"Column '{name}' of {train.origin} is a row index, not a feature.")
                excluded.add(name)
        features = [TableFeature(name=name) for name in train.columns if name not in excluded]
        schema = roles.complete_schema(train.get_schema(), features)
    if not schema.features:
        raise InputError(f"{train.origin} has no feature column; its columns are {list(train.columns)}")

    tables = {
        split: train if split == "train" else align_columns(table, schema) for split, table in tables.items()
    }
    create_samples = partial(
        _TableSamples,
        schema=schema,
        categorical=categorical,
        is_externally_trained=request.is_externally_trained,
    )
    return SourceData(build_partitions(tables, roles, request, create_samples))


def build_partitions(
    tables: dict[str, DataTable],
    roles: ColumnRoles,
    request: SourceRequest,
    create_samples: Callable[[DataTable], SampleCollection],
) -> dict[str, Partition]:
    targets = read_targets(tables, roles.labels, request.task, request.declared_classes, request.output_names)
    partitions = {}
    for split, table in tables.items():
        groups = table.get_column(roles.group).factorize()[1] if roles.group and split == "train" else None
        weights = None
        if roles.weight and roles.weight in table.columns:
            weights = validate_weights(read_numeric_column(table, roles.weight), table.origin)
        partitions[split] = Partition(create_samples(table), targets[split], groups, weights)
    return partitions


@dataclass
class _TableSamples:
    table: DataTable
    schema: TableSchema
    """Its features are not necessarily fitted."""
    categorical: set[str]
    is_externally_trained: bool
    encoder: FeatureEncoder | None = None

    def __len__(self) -> int:
        return len(self.table)

    def describe_inputs(self, rows: np.ndarray, stored: PreprocessingSpec) -> PreprocessingSpec:
        if not (schema := stored.table):
            names = self.schema.feature_names
            features = fit_features(self.table, names, self.categorical, rows, self.is_externally_trained)
            schema = self.schema.model_copy(update={"features": features})
        spec = InputPreprocessing(shape=(sum(feature.width for feature in schema.features),), dtype="float32")
        return PreprocessingSpec(table=schema, inputs={DEFAULT_INPUT_NAME: spec})

    def write_split(self, rows: np.ndarray, directory: Path, preprocessing: PreprocessingSpec) -> None:
        assert preprocessing.table
        self.encoder = encoder = self.encoder or FeatureEncoder(self.table, preprocessing.table.features)
        batches = map(encoder.encode_rows, iter_chunks(rows, 4 * encoder.width))
        write_samples(directory / "x0", batches)

    def compute_digest(self, rows: np.ndarray) -> bytes:
        digest = hashlib.sha256()
        for column in map(self.table.get_column, self.schema.feature_names):
            if column.is_numeric:
                digest.update(column.numbers[rows].tobytes())
            else:
                names, codes = column.factorize()
                digest.update(json.dumps(names).encode() + codes[rows].tobytes())
        return digest.digest()
