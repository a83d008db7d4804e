"""Parses delimited files whose cells are free text, in which quotes, spaces and delimiters are content."""

import csv
import io
import re
from collections.abc import Collection
from itertools import dropwhile

import pyarrow as pa

from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import TableSchema
from trimkit.data.labels import NUMBER_PATTERN
from trimkit.data.tables.dialect import DETECTION_ROW_COUNT, Dialect, detect_decimal_mark
from trimkit.data.tables.table import DataTable

_DELIMITERS = "\t,;|"
_SINGLE_COLUMN_DELIMITER = "\0"
_COLUMN_NAME_PATTERN = re.compile(r"[A-Za-z0-9_.-]*")
_CellRows = list[list[str]]


def parse_lines(text: str, origin: str, dialect: Dialect) -> DataTable:
    """Return a table with one column, and one row per line."""
    lines = re.split(r"\r\n?|\n", text.rstrip("\r\n")) if text.strip() else []
    lines = [line for line in lines if dialect.keeps_missing_rows or line.strip()]
    return DataTable(origin, {"0": pa.chunked_array([lines], pa.string())}, has_header=False)


def is_free_text(text: str) -> bool:
    """Return whether the lines of `text` are sentences, and not rows of a table with any delimiter."""
    lines = [line for line in text.splitlines()[:DETECTION_ROW_COUNT] if line.strip()]
    words = [word for line in lines for word in line.split()]
    return (
        len({len(line.split()) for line in lines}) > 2
        and 2 * sum(map(str.isalpha, words)) > len(words)
        and not any(10 * sum(mark in line for line in lines) > 9 * len(lines) for mark in _DELIMITERS)
    )


def parse_text_table(
    text: str, origin: str, dialect: Dialect, schema: TableSchema | None, names: Collection[str]
) -> DataTable:
    """Return string columns. `schema` describes the training table, and `names` are expected column names."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter = dialect.delimiter or _detect_delimiter(text)
    rows = list(dropwhile(_is_blank, _split_rows(text.rstrip("\r\n"), delimiter)))
    if not rows:
        raise InputError(f"{origin} contains no rows")
    width = len(rows[0])
    for row in rows:
        if len(row) != width and not _is_blank(row):
            raise InputError(
                f"{origin}: the first row has {width} cells, but this one has {len(row)}: "
                f"{delimiter.join(row)[:200]}. Quote text that contains the delimiter {delimiter!r}."
            )
    # With several columns, an empty line is no sample. A line with only delimiters is.
    rows = [
        (row + [""] * width)[:width]
        for row in rows
        if not _is_blank(row) or (dialect.keeps_missing_rows and (width == 1 or len(row) == width))
    ]
    has_header = _has_header(rows, schema, names) if dialect.header is None else dialect.header
    header = [name.strip() for name in rows.pop(0)] if has_header else [""] * width
    columns: dict[str, pa.ChunkedArray] = {}
    for index, name in enumerate(header):
        name = f"{name}.{index}" if name in columns else name or str(index)
        columns[name] = pa.chunked_array([[row[index] for row in rows]], pa.string())
    cells = (pair for row in rows[:DETECTION_ROW_COUNT] for pair in zip(header, row, strict=True))
    decimal = dialect.decimal or (detect_decimal_mark(cells, ";", None, origin) if delimiter == ";" else ".")
    index_columns = ("0",) if has_header and not header[0] else ()
    return DataTable(origin, columns, has_header, decimal, declared_index_columns=index_columns)


def _is_blank(row: list[str]) -> bool:
    return not "".join(row).strip()


def _list_widths(rows: _CellRows) -> list[int]:
    return [len(row) for row in rows if not _is_blank(row)]


def _split_rows(text: str, delimiter: str) -> _CellRows:
    """Only quotes that are valid CSV quoting in the whole file are syntax, since many TSV files have none."""

    def read_rows(**options: object) -> _CellRows:
        return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, **options))  # type: ignore[arg-type]

    literal_rows = read_rows(quoting=csv.QUOTE_NONE)
    if '"' not in text:
        return literal_rows
    try:
        rows = read_rows(strict=True)
        # Leading spaces are content, unless the file has a space between the delimiter and an opening quote.
        if delimiter not in " \t" and _has_padded_quotes(rows):
            rows = read_rows(strict=True, skipinitialspace=True)
    except csv.Error:
        return literal_rows
    literal_widths = set(_list_widths(literal_rows))
    # Unbalanced quotes in two rows would merge all rows between them, but in CSV that is a multi-line cell.
    is_merged = len(literal_widths) == 1 and literal_widths != {1} and len(rows) < len(literal_rows)
    return literal_rows if is_merged and delimiter not in ",;" else rows


def _has_padded_quotes(rows: _CellRows) -> bool:
    """Return whether `rows` were split from lines such as `1, "a, b"`, and not from standard CSV."""
    rows = [row for row in rows if not _is_blank(row)]
    has_padded_first_row = bool(rows) and len(rows[0]) > 1 and all(x.startswith(" ") for x in rows[0][1:])
    return has_padded_first_row or len(set(_list_widths(rows))) > 1


def _detect_delimiter(text: str) -> str:
    """Prefer a delimiter that gives all rows one width."""
    fallback = None
    for delimiter in filter(text.__contains__, _DELIMITERS):
        widths = _list_widths(_split_rows(text, delimiter))
        if widths and widths[0] > 1:
            if len(set(widths)) == 1:
                return delimiter
            fallback = fallback or delimiter
    # A tab in a few rows is content. In most rows, it indicates a table whose first row is malformed.
    return fallback or ("\t" if 2 * text.count("\t") > text.count("\n") else _SINGLE_COLUMN_DELIMITER)


def _has_header(rows: _CellRows, schema: TableSchema | None, names: Collection[str]) -> bool:
    first_row = [cell.strip() for cell in rows[0]]
    if any(not name.isdecimal() for name in names):
        return True
    stored_names = {name.casefold() for name in schema.feature_names} if schema and schema.header else set()
    if stored_names & {cell.casefold() for cell in first_row}:
        return True
    columns = [[row[index].strip() for row in rows[1:DETECTION_ROW_COUNT]] for index in range(len(first_row))]
    is_number = re.compile(NUMBER_PATTERN.replace(r"\.", "[.,]")).fullmatch
    if any(
        is_number(name) or (name and name in cells) for name, cells in zip(first_row, columns, strict=True)
    ):
        return False
    has_numeric_column = any(
        name and 2 * sum(bool(is_number(cell)) for cell in cells) > len(cells)
        for name, cells in zip(first_row, columns, strict=True)
    )
    return has_numeric_column or (len(rows) > 1 and all(map(_COLUMN_NAME_PATTERN.fullmatch, first_row)))
