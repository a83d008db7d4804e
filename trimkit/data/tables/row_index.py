"""Detects a leading row index in a table file whose columns are matched by position."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import TableSchema
from trimkit.data.labels import canonicalize_value
from trimkit.data.tables.features import find_column_names
from trimkit.data.tables.table import DataTable, TableColumn

_MIN_DISTANCE_MARGIN = 0.9
"""Nearly the distance of one feature that is off by an order of magnitude."""
_MIN_SHORT_TABLE_DISTANCE_MARGIN = 1.5
_MAX_MATCHING_DISTANCE = 0.1
_MAX_MEDIAN_RATIO = 20
_MIN_EVIDENT_ROW_COUNT = 3


def drop_row_index(table: DataTable, schema: TableSchema, classes: Sequence[str] | None) -> DataTable:
    """Return `table` without its first column if that is a row index, as `to_csv(header=False)` writes.

    An index and the features are as many columns as the features and a label. Such a table is compared with
    the training table under both readings, and is refused if neither fits clearly better.
    """
    if table.has_header and schema.header:
        return table
    first_name, *other_names = table.columns
    indexed_names = find_column_names(schema, len(other_names))
    index = table.get_column(first_name)
    is_unique = pa.types.is_integer(index.values.type) and len(np.unique(index.numbers)) == len(table)
    is_declared = first_name in table.declared_index_columns
    if not indexed_names or not (is_declared or (is_unique and index.numbers.min() >= 0)):
        return table
    plain_names = find_column_names(schema, len(table.columns))
    if plain_names and not is_declared:
        columns = list(map(table.get_column, table.columns))
        plain = dict(zip(plain_names, columns, strict=True))
        indexed = dict(zip(indexed_names, columns[1:], strict=True))
        if not _prefers_index(plain, indexed, schema, classes, table.origin):
            return table
    progress.add_note(f"The first column of {table.origin} is a row index, not a feature.")
    return replace(table, columns={name: table.columns[name] for name in other_names})


def _prefers_index(
    plain: dict[str, TableColumn],
    indexed: dict[str, TableColumn],
    schema: TableSchema,
    classes: Sequence[str] | None,
    origin: str,
) -> bool:
    """`plain` and `indexed` map the training table's column names to columns, without and with an index."""
    if all(plain[name] is indexed[name] for name in schema.feature_names):
        return False
    plain_conflicts, indexed_conflicts = (
        _count_conflicts(item, schema, classes) for item in (plain, indexed)
    )
    if plain_conflicts != indexed_conflicts:
        return indexed_conflicts < plain_conflicts
    first_name, first_column = next(iter(plain.items()))
    feature = next((feature for feature in schema.features if feature.name == first_name), None)
    if feature is None and first_name not in schema.label_names:
        return False  # The training table had an ID column there too.
    is_long = len(first_column.numbers) >= _MIN_EVIDENT_ROW_COUNT
    # The median of integers is a multiple of 0.5.
    if is_long and feature and isinstance(feature.fill, float) and feature.fill % 0.5:
        return True
    is_range = is_long and np.array_equal(first_column.numbers, np.arange(len(first_column.numbers)))
    plain_distance, indexed_distance = (_compute_distance(item, schema) for item in (plain, indexed))
    if is_long and plain_distance <= min(_MAX_MATCHING_DISTANCE, indexed_distance):
        return False
    margin = _MIN_DISTANCE_MARGIN if is_long else _MIN_SHORT_TABLE_DISTANCE_MARGIN
    if abs(plain_distance - indexed_distance) > max(margin, min(plain_distance, indexed_distance)):
        return indexed_distance < plain_distance
    fill = feature.fill if feature and isinstance(feature.fill, float) else np.inf
    if is_range or np.median(first_column.numbers) > _MAX_MEDIAN_RATIO * (abs(fill) + 1):
        return True
    raise InputError(
        f"{origin} has no header, and its first column may be '{first_name}' or a row index. "
        f"Add a header, or supply only the {len(schema.features)} feature columns."
    )


def _count_conflicts(
    columns: dict[str, TableColumn], schema: TableSchema, classes: Sequence[str] | None
) -> int:
    """Count the columns whose values the training table's column of that name could not have."""
    categories = {feature.name: feature.categories for feature in schema.features}
    count = 0
    for name, allowed_values in categories.items():
        if allowed_values:
            count += _compute_known_fraction(columns[name], allowed_values) < 0.5
        else:
            count += not columns[name].is_numeric and columns[name].booleans is None
    if classes and isinstance(schema.label, str) and schema.label in columns:
        class_values = [*classes, *map(str, range(len(classes)))]
        count += _compute_known_fraction(columns[schema.label], class_values) < 1
    return count


def _compute_known_fraction(column: TableColumn, known_values: Sequence[str]) -> float:
    values, codes = column.factorize()
    known = {canonicalize_value(value).casefold() for value in known_values}
    return float(np.array([*(value.casefold() in known for value in values), True])[codes].mean())


def _compute_distance(columns: dict[str, TableColumn], schema: TableSchema) -> float:
    """Sum each numeric feature's relative distance, from 0 to 1, between its median and that of training."""
    distance = 0.0
    for feature in (feature for feature in schema.features if not feature.categories):
        numbers = columns[feature.name].numbers
        if len(numbers := numbers[np.isfinite(numbers)]):
            actual, expected = float(np.median(numbers)), float(feature.fill)
            distance += abs(actual - expected) / (abs(actual) + abs(expected) or 1)
    return distance
