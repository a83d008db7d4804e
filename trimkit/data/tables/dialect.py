"""Parses delimited text, and detects its delimiter, decimal mark, header and first data row."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import TableSchema
from trimkit.data.tables.table import MISSING_MARKERS, NUMERIC_MISSING_MARKERS, DataTable, get_number_patterns

DETECTION_ROW_COUNT = 300
_LINE_PATTERN = re.compile(rb"[^\r\n]*(\r\n|\r|\n)|[^\r\n]+")
_NUMERIC_PATTERN = re.compile(r"[-+\u2212]?[.,]?[0-9][0-9.,' \u00a0\u202f]*([eE][-+]?[0-9]+)?")
_PLACEHOLDERS = {*map(str.casefold, NUMERIC_MISSING_MARKERS), "unknown", "nil"}
_CellRows = list[list[str]]


@dataclass(frozen=True)
class Dialect:
    """The text format that the recipe declares. Fields that are None are detected."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    infers_types: bool = True
    """If false, every cell is read as text."""
    keeps_missing_rows: bool = False
    """Whether a row with only missing values is a sample, as in `predict`, or is skipped as padding."""
    content: Literal["values", "text", "lines"] = "values"
    """Cells are numbers and categories, or may be free text, or each line is one text."""


def parse_delimited_text(
    text: bytes, origin: str, dialect: Dialect, schema: TableSchema | None, names: Collection[str]
) -> DataTable:
    """Parse UTF-8 `text`. `schema` describes the training table, and `names` are expected column names."""
    lines = [match[0].decode() for match in islice(_LINE_PATTERN.finditer(text), DETECTION_ROW_COUNT)]
    delimiter = dialect.delimiter or _detect_delimiter(lines, schema)
    if delimiter == " ":
        text = re.sub(rb'("[^"\r\n]*")|[ \t]+', lambda match: match[1] or b"\t", text)
        text = re.sub(rb"(?m)^\t|\t(?=\r?$)", b"", text)
        return parse_delimited_text(text, origin, replace(dialect, delimiter="\t"), schema, names)
    rows, line_indices = _split_rows(lines, delimiter)
    if not rows:
        raise InputError(f"{origin} contains no rows")
    start = _find_first_row(rows)
    rows[start], has_header = _read_first_row(rows[start:], dialect.header, schema, names, origin)
    width, keeps_missing_rows = len(rows[start]), dialect.keeps_missing_rows
    while keeps_missing_rows and not has_header and start and len(rows[start - 1]) == width:
        start -= 1  # A full-width row with few values is a sample, not a title.
    rows, line_indices = rows[start:], [*line_indices[start:], len(lines)]
    stored_units = schema.units if schema else None
    has_units = has_header and (rows[1:2] == [stored_units] or _has_units(rows, keeps_missing_rows))
    header, units = rows[0] if has_header else [""] * width, rows[1] if has_units else None
    if units:
        progress.add_note(f"Skipped the row below the header of {origin} as units: {', '.join(units)[:200]}")
    data_rows, start_line = rows[has_header + has_units :], line_indices[has_header + has_units]
    while keeps_missing_rows and start_line and not lines[start_line - 1].strip(f' "\r\n{delimiter}'):
        start_line -= 1
    if not data_rows and not "".join(lines[start_line:]).strip("\r\n"):
        raise InputError(f"{origin} contains a header and no rows")
    cells = (pair for row in data_rows for pair in zip(header, row, strict=False))
    decimal = dialect.decimal or detect_decimal_mark(cells, delimiter, schema, origin)
    offset = len("".join(lines[:start_line]).encode())
    dialect = replace(dialect, delimiter=delimiter, decimal=decimal)
    columns = _read_columns(text, offset, data_rows, width, origin, dialect)

    column_indices = _select_columns(columns, header, has_header, schema)
    named_columns: dict[str, pa.ChunkedArray] = {}
    for position, index in enumerate(column_indices):
        name = header[index] or str(position)
        named_columns[f"{name}.{position}" if name in named_columns else name] = columns[index]
    unnamed_count = len(list(takewhile(lambda index: not header[index], column_indices))) if has_header else 0
    index_columns = tuple(named_columns)[:unnamed_count]
    return DataTable(origin, named_columns, has_header, decimal, dialect.encoding, index_columns, units)


def _read_first_row(
    rows: _CellRows, has_header: bool | None, schema: TableSchema | None, names: Collection[str], origin: str
) -> tuple[list[str], bool]:
    """Return the first row, and whether it is a header. If `has_header` is None, that is detected."""
    header = None if has_header is False else _complete_header(rows)
    if header and (has_header or _has_header([header, *rows[1:]], schema, names, origin)):
        return header, True
    return rows[0], _has_header(rows, schema, names, origin) if has_header is None else has_header


def _complete_header(rows: _CellRows) -> list[str] | None:
    """If the first row lacks the cell above a row index or a trailing delimiter, return it with that cell."""
    header, *data_rows = rows
    if not data_rows or _find_modal_width(data_rows)[0] != len(header) + 1:
        return None
    if not any(_get_cells(data_rows, len(header))):
        return [*header, ""]
    row_names = _get_cells(data_rows, 0)
    # An unquoted decimal comma also adds a cell, but rarely to a table whose first column is an index.
    is_index = all(name.isdecimal() or _is_text(name) for name in row_names)
    return ["", *header] if is_index and len(set(row_names)) == len(row_names) else None


def _select_columns(
    columns: list[Any], header: list[str], has_header: bool, schema: TableSchema | None
) -> list[int]:
    """Return the column indices, except blank columns from a trailing delimiter or spreadsheet margin."""
    is_blank = [
        not name and pc.all(_get_blank_mask(column)).as_py()
        for name, column in zip(header, columns, strict=True)
    ]
    schema_widths = (
        (len(schema.columns), len(schema.columns) - max(len(schema.label_names), 1), len(schema.features))
        if schema
        else ()
    )
    if not has_header and (len(columns) in schema_widths or all(is_blank)):
        return list(range(len(columns)))
    return [
        index
        for index in range(len(columns))
        if not (is_blank[index] and (has_header or all(is_blank[index:]) or all(is_blank[:index])))
    ]


def _split_rows(lines: list[str], delimiter: str) -> tuple[_CellRows, list[int]]:
    """Return the non-empty rows, and the index of the first line of each."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, line_indices, line_index = [], [], 0
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            rows.append(cells[:-1] if delimiter == " " and not cells[-1] else cells)
            line_indices.append(line_index)
        line_index = reader.line_num
    return rows, line_indices


def _find_modal_width(rows: _CellRows) -> tuple[int, int]:
    """Return the most frequent row width and its count. Ties go to later rows, since titles come first."""
    return Counter(len(row) for row in reversed(rows)).most_common(1)[0] if rows else (0, 0)


def _detect_delimiter(lines: list[str], schema: TableSchema | None) -> str:
    """Maximize the number of rows of equal width. A comma loses a tie, since it may be a decimal mark."""
    is_single_column = schema and 1 in (len(schema.features), len(schema.columns))
    scores: dict[str, int] = {}
    for delimiter in "\t;|," if is_single_column else "\t;|, ":
        width, count = _find_modal_width(_split_rows(lines, delimiter)[0])
        if width > 1 and not (delimiter == " " and scores):
            scores[delimiter] = count
    return max(scores, key=scores.__getitem__, default=",")


def _is_text(cell: str) -> bool:
    return cell not in NUMERIC_MISSING_MARKERS and not _NUMERIC_PATTERN.fullmatch(cell)


def _find_first_row(rows: _CellRows) -> int:
    """Return the index of the first row that is neither a comment nor a title: mostly empty, text first."""
    width = _find_modal_width(rows)[0]
    for index, row in enumerate(rows[:-1]):
        values = [cell for cell in row if cell]
        is_sparse = not row[-1] and len(values) <= max(1, min(2, width // 2))
        is_comment = row[0].startswith("#") and len(row) != width
        is_title = _is_text(values[0]) and (is_sparse or len(row) <= max(1, width // 2) < width)
        if not (is_comment or is_title):
            return index
    return len(rows) - 1


def _get_cells(rows: _CellRows, column_index: int) -> list[str]:
    return [row[column_index] for row in rows if column_index < len(row)]


def _find_numeric_columns(rows: _CellRows, width: int) -> list[int]:
    columns = (list(filter(None, _get_cells(rows, index))) for index in range(width))
    return [index for index, cells in enumerate(columns) if 2 * sum(map(_is_text, cells)) < len(cells)]


def _has_header(rows: _CellRows, schema: TableSchema | None, names: Collection[str], origin: str) -> bool:
    first_row, *other_rows = rows
    schema_names = schema.columns if schema and schema.header else []
    expected = {name.casefold() for name in (*names, *schema_names) if _is_text(name)}
    if first_row == schema_names or any(cell.casefold() in expected for cell in first_row):
        return True
    numeric_indices = _find_numeric_columns(other_rows, len(first_row))
    text_count = sum(_is_text(first_row[index]) for index in numeric_indices)
    # Leading index columns have no name, and the default names of pandas are 0, 1, 2, ...
    named_count = sum(any(first_row[: index + 1]) for index in numeric_indices)
    values = [cell for cell in first_row[:-1] if cell]
    if 2 * text_count > named_count or (len(values) > 3 and values == list(map(str, range(len(values))))):
        return True
    if schema or not other_rows:
        return False
    text_indices = set(range(len(first_row))) - set(numeric_indices)
    columns = [(first_row[index], set(_get_cells(other_rows, index))) for index in text_indices]
    # The number of distinct values of each text column whose first cell occurs in no other row.
    cardinalities = [len(cells) for name, cells in columns if _is_text(name) and name not in cells]
    if not numeric_indices:
        return len(cardinalities) == len(first_row)
    is_categorical = any(20 * cardinality < len(other_rows) for cardinality in cardinalities)
    if text_count or (len(cardinalities) == len(columns) and is_categorical):
        raise InputError(
            f"{origin}: cannot determine whether the first row is a header: {', '.join(first_row)[:200]}. "
            "Correct it, or set `data.header`."
        )
    return False


def _has_units(rows: _CellRows, keeps_missing_rows: bool) -> bool:
    """Return whether the row below the header has text or a dash in every numeric column."""
    indices = _find_numeric_columns(rows[2:], len(rows[1])) if len(rows) > 2 else []
    cells = [rows[1][index] for index in indices]
    if len(cells) < 2 or any(map(_NUMERIC_PATTERN.fullmatch, cells)):
        return False
    if any(cell.casefold() not in _PLACEHOLDERS for cell in cells):
        return True
    return not keeps_missing_rows and bool(set(cells) - set(MISSING_MARKERS))


def detect_decimal_mark(
    named_cells: Iterable[tuple[str, str]], delimiter: str | None, schema: TableSchema | None, origin: str
) -> str:
    """Return the mark that parses more of the (column name, cell) pairs. A tie goes to `schema.decimal`."""
    unused = set()
    if schema and schema.features:
        unused = set(schema.columns) - {*schema.feature_names, *schema.label_names, schema.weight}
    cells = {cell for name, cell in named_cells if name not in unused and _NUMERIC_PATTERN.fullmatch(cell)}
    point_cells, comma_cells = (
        set(filter(re.compile("|".join(get_number_patterns(mark))).fullmatch, cells)) for mark in ".,"
    )
    if point_cells != comma_cells:
        return "," if len(comma_cells) > len(point_cells) else "."
    if schema:
        return schema.decimal
    ambiguous = sorted(cell for cell in comma_cells if "," in cell)
    if delimiter == ";":  # Semicolons suggest a locale in which 1,500 is a fraction and 35.000 an integer.
        if ambiguous:
            return ","
        ambiguous = sorted(cell for cell in point_cells if cell.endswith(".000"))
    if ambiguous:
        raise InputError(
            f"{origin}: the separator in '{ambiguous[0]}' may mark decimals or thousands. Set `data.decimal`."
        )
    return "."


def _read_columns(
    text: bytes, offset: int, rows: _CellRows, width: int, origin: str, dialect: Dialect
) -> list[Any]:
    """Parse `text` from the byte `offset` with Arrow. `rows` are its first data rows."""
    invalid_rows, delimiter = [], str(dialect.delimiter)

    def handle_invalid_row(row: Any) -> str:
        if not row.text.strip(f" \t\x1a{delimiter}") or row.text.startswith("#"):
            return "skip"
        invalid_rows.append(row)
        return "error"

    if any(delimiter in cell for row in rows for cell in row):  # Arrow ignores a quote after a space.
        text, offset = text[offset:].replace(f'{delimiter} "'.encode(), f'{delimiter}"'.encode()), 0
    # In a table of one column, an empty line before the last value is a missing value.
    keeps_empty_lines = dialect.keeps_missing_rows and width == 1
    text = text.rstrip(b"\r\n") if keeps_empty_lines else text
    body = pa.py_buffer(text if text.endswith(b"\n") else text + b"\n").slice(offset)
    names = list(map(str, range(width)))
    # Arrow would convert text to dates and booleans.
    text_columns = {str(index) for row in rows for index, cell in enumerate(row) if _is_text(cell)}
    column_types = dict.fromkeys(text_columns if dialect.infers_types else names, pa.string())
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, block_size=2**22),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=b'"' in text,
                ignore_empty_lines=not keeps_empty_lines,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=column_types, null_values=MISSING_MARKERS, decimal_point=dialect.decimal
            ),
        )
    except pa.ArrowInvalid as error:
        if not invalid_rows:
            raise
        count, line = invalid_rows[0].actual_columns, invalid_rows[0].text[:200]
        raise InputError(
            f"{origin}: the first row has {width} cells, but this one has {count}: {line}"
        ) from error
    return (table if dialect.keeps_missing_rows else _drop_blank_rows(table)).columns


def _drop_blank_rows(table: pa.Table) -> pa.Table:
    blank_mask = _get_blank_mask(table.column(0))
    for column in table.columns[1:]:
        if pc.any(blank_mask).as_py():
            blank_mask = pc.and_(blank_mask, _get_blank_mask(column))
    return table.filter(pc.invert(blank_mask)) if pc.any(blank_mask).as_py() else table


def _get_blank_mask(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.match_substring_regex(column, r"^\s*$") if column.type == pa.string() else column.is_null()
