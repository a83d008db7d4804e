"""Reads tables of text, and selects their text columns."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import TableSchema
from trimkit.data.tables.dialect import Dialect
from trimkit.data.tables.files import get_table_suffix, read_table
from trimkit.data.tables.table import DataTable
from trimkit.data.text.tokenizer import TextSample

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq", ".arff")
type ColumnSelectors = Sequence[str | int]


def read_text_table(
    path: Path, dialect: Dialect, schema: TableSchema | None, selectors: ColumnSelectors
) -> DataTable:
    """Read a table, or one text per line if `path` has no table suffix and `selectors` is empty."""
    suffix = get_table_suffix(path)
    is_table = suffix in TABLE_SUFFIXES or selectors or dialect.delimiter
    delimiter = dialect.delimiter or ("\t" if suffix in (".tsv", ".tab") else None)
    dialect = replace(dialect, delimiter=delimiter, content="text" if is_table else "lines")
    return read_table(path, dialect, schema, [name for name in selectors if isinstance(name, str)])


def select_text_columns(
    table: DataTable, selectors: ColumnSelectors, schema: TableSchema | None, excluded: Collection[str] = ()
) -> list[str]:
    """Return the columns of `selectors`, else the text columns of `schema`, else the only text column."""
    names = list(table.columns)
    if len(selectors) > 2:
        raise InputError(f"`text` takes one column, or two for pairs, but got {list(selectors)}")
    if selectors:
        return [table.resolve_column(selector, "text") for selector in selectors]
    stored_names = schema.feature_names if schema else []
    if schema and table.has_header and schema.header:
        if {name.casefold() for name in names} & {name.casefold() for name in stored_names}:
            return [table.resolve_column(name, "text") for name in stored_names]
    elif schema and len(names) == len(schema.columns):
        return [names[schema.columns.index(name)] for name in stored_names]
    candidates = [name for name in names if name not in (*excluded, *table.find_index_columns())]
    if len(candidates) > 1:
        candidates = [name for name in candidates if _has_words(table, name)]
    if len(candidates) == 1 or (len(candidates) == len(stored_names) == 2 and not table.has_header):
        return candidates
    raise InputError(
        f"{table.origin} has the columns {', '.join(names[:30])}. "
        "Name the text column with `--text` or `data.text`, or two columns for pairs."
    )


def _has_words(table: DataTable, name: str) -> bool:
    return not pa.types.is_nested(table.columns[name].type) and not table.get_column(name).is_numeric


def read_text_samples(table: DataTable, names: Sequence[str]) -> list[TextSample]:
    """Return the cells verbatim, so that "NA" is text. A missing cell is the empty string."""
    columns = []
    for name in names:
        try:
            columns.append(table.columns[name].cast(pa.large_string()).fill_null("").to_pylist())
        except pa.ArrowException as error:
            dtype = table.columns[name].type
            raise InputError(f"{table.origin}: column '{name}' is {dtype}, not text") from error
    return list(zip(*columns, strict=True))
