"""Reads a table from a file of any supported format, or from memory."""

import csv
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trimkit.core.errors import InputError, summarize_error
from trimkit.core.preprocessing_spec import TableSchema
from trimkit.core.tokenizer_spec import NO_TOKENIZER_MESSAGE
from trimkit.data.archives import read_bytes
from trimkit.data.tables.dialect import (
    DETECTION_ROW_COUNT,
    Dialect,
    detect_decimal_mark,
    parse_delimited_text,
)
from trimkit.data.tables.table import DataTable
from trimkit.data.tables.text_dialect import is_free_text, parse_lines, parse_text_table

UNSUPPORTED_TABLE_SUFFIXES = (
    *(".xlsx", ".xls", ".ods", ".json", ".jsonl", ".ndjson"),
    *(".arrow", ".feather", ".pkl", ".zip"),
)
_ARFF_ATTRIBUTE_PATTERN = re.compile(r"""(?im)^[ \t]*@attribute\s+(?:'([^']*)'|"([^"]*)"|([^\s{]+))\s*(\S)""")


def get_table_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(
    path: Path, dialect: Dialect, schema: TableSchema | None, names: Collection[str] = ()
) -> DataTable:
    """Read `path`. The training table's `schema` and the expected column `names` guide dialect detection."""
    suffix = get_table_suffix(path)
    if suffix in UNSUPPORTED_TABLE_SUFFIXES or path.is_dir():
        raise InputError(f"cannot read {path} as a table; save it as CSV, TSV, Parquet or ARFF")
    encoding = dialect.encoding or (schema.encoding if schema else None)
    try:
        if suffix in (".parquet", ".pq"):
            return _require_rows(_read_parquet(path, schema))
        text = read_bytes(path)
        if encoding or not text.isascii():  # ASCII is valid UTF-8, and copying a large table is slow.
            text = text.decode(encoding or "utf-8").removeprefix("\ufeff").encode()
        if suffix == ".arff":
            table = _parse_arff(text.decode(), str(path))
        elif dialect.content == "lines":
            table = parse_lines(text.decode(), str(path), dialect)
        elif dialect.content == "text":
            table = parse_text_table(text.decode(), str(path), dialect, schema, names)
        elif suffix == ".txt" and is_free_text(text[: 2**16].decode(errors="ignore")):
            raise InputError(f"{path}: {NO_TOKENIZER_MESSAGE}")
        else:
            table = parse_delimited_text(text, str(path), dialect, schema, names)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Convert it, or set `data.encoding`, such as cp1252."
        ) from error
    except (pa.ArrowException, csv.Error, LookupError, OSError) as error:
        raise InputError(f"cannot read {path}: {summarize_error(error)}") from error
    return _require_rows(replace(table, encoding=encoding))


def build_table(rows: Any, origin: str, schema: TableSchema | None = None) -> DataTable:
    """Convert a DataFrame, a dict of cells or of columns, a list of dicts, or rows of cells."""
    has_header = True
    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        keys = dict.fromkeys(key for row in rows for key in row)
        columns = {key: [row.get(key) for row in rows] for key in keys}
    elif hasattr(rows, "items"):
        columns = {key: cells if np.ndim(cells) else [cells] for key, cells in rows.items()}
        if len(columns) < len(rows.keys()):
            raise InputError(f"{origin} has several columns of the same name")
        has_header = list(columns) != list(range(len(columns)))
    else:
        matrix = np.atleast_2d(rows if isinstance(rows, np.ndarray) else np.array(rows, object))
        if matrix.ndim != 2:
            raise InputError(f"{origin} has shape {list(matrix.shape)}, but the model takes rows of a table")
        columns, has_header = dict(enumerate(matrix.T)), False
    if len({len(cells) for cells in columns.values()}) > 1:
        raise InputError(f"the columns of {origin} differ in length")
    columns = {str(key).strip(): cells for key, cells in columns.items()}
    decimal = _detect_string_decimal_mark(columns, schema, origin)
    arrow_columns = {name: _to_arrow(cells, decimal) for name, cells in columns.items()}
    return _require_rows(DataTable(origin, arrow_columns, has_header, decimal))


def _detect_string_decimal_mark(columns: Mapping[str, Any], schema: TableSchema | None, origin: str) -> str:
    """Return the decimal mark of numbers that a typed table stores as strings."""
    if not schema or schema.decimal != ",":
        return "."
    cells = (
        (name, cell.strip())
        for name, column in columns.items()
        for cell in islice(column, DETECTION_ROW_COUNT)
        if isinstance(cell, str)
    )
    return detect_decimal_mark(cells, None, schema, origin)


def _to_arrow(cells: Any, decimal: str = ".") -> pa.ChunkedArray:
    try:
        array = pa.array(cells, from_pandas=True)
    except pa.ArrowException, OverflowError:  # Numbers mixed with strings, such as "?".
        cells = (str(cell).replace(".", decimal) if isinstance(cell, Real) else cell for cell in cells)
        array = pa.array([None if cell is None else str(cell) for cell in cells])
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def _require_rows(table: DataTable) -> DataTable:
    if not len(table):
        raise InputError(f"{table.origin} contains no rows")
    return table


def _read_parquet(path: Path, schema: TableSchema | None) -> DataTable:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(path).read()
    columns = {name: table[name] for name in table.column_names if not name.startswith("__index_level_")}
    pandas_index = (table.schema.pandas_metadata or {}).get("index_columns", ())
    index_columns = tuple(name for name in columns if name in pandas_index)
    decimal = _detect_string_decimal_mark(table[:DETECTION_ROW_COUNT].to_pydict(), schema, str(path))
    return DataTable(str(path), columns, decimal=decimal, declared_index_columns=index_columns)


def _parse_arff(text: str, origin: str) -> DataTable:
    header, *body = re.split(r"(?im)^[ \t]*@data\b", text, maxsplit=1)
    is_nominal = {"".join(name): kind == "{" for *name, kind in _ARFF_ATTRIBUTE_PATTERN.findall(header)}
    if not body or not is_nominal:
        raise InputError(f"{origin} is not an ARFF file: it needs @attribute lines and @data")
    lines = [line for line in map(str.strip, body[0].splitlines()) if line and not line.startswith("%")]
    if any(line.startswith("{") for line in lines):
        raise InputError(f"{origin} is a sparse ARFF file; save it dense, or as CSV")
    quote = "'" if re.search(r"(?m)(^|,)[ \t]*'", "\n".join(lines)) else '"'
    rows = list(csv.reader(lines, quotechar=quote, escapechar="\\", skipinitialspace=True))
    for number, row in enumerate(rows, 1):
        if len(row) != len(is_nominal):
            raise InputError(f"{origin}: data row {number} has {len(row)} cells, expected {len(is_nominal)}")
    columns = {}
    for index, name in enumerate(is_nominal):
        cells = _to_arrow([row[index] for row in rows])
        columns[name] = cells.dictionary_encode() if is_nominal[name] else cells
    return DataTable(origin, columns)
