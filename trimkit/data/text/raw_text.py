"""Converts the input of `predict` to text samples."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import TableSchema
from trimkit.data.tables.dialect import Dialect
from trimkit.data.tables.files import UNSUPPORTED_TABLE_SUFFIXES, build_table, get_table_suffix
from trimkit.data.text import columns
from trimkit.data.text.tokenizer import TextSample

INPUT_ORIGIN = "the input"
_ARRAY_SUFFIXES = (".npy", ".npz")
_DATA_SUFFIXES = (*columns.TABLE_SUFFIXES, *UNSUPPORTED_TABLE_SUFFIXES, *_ARRAY_SUFFIXES, ".txt")


def is_file_name(raw: str) -> bool:
    """A string names a file if it has a data file's suffix, and either exists or is a single word."""
    has_suffix = get_table_suffix(Path(raw)) in _DATA_SUFFIXES
    return has_suffix and (len(raw.split()) == 1 or os.path.isfile(raw))  # noqa: PTH113


def read_raw_text(
    raw: Any, selectors: columns.ColumnSelectors, schema: TableSchema | None, expects_pairs: bool
) -> list[TextSample] | None:
    """Return the samples of `raw`, or None if it holds token IDs.

    With `expects_pairs`, a tab on every line of a text file separates the members of a pair.
    """
    if isinstance(raw, os.PathLike) or (isinstance(raw, str) and is_file_name(raw)):
        return _read_file(Path(raw), selectors, schema, expects_pairs)
    is_pair = isinstance(raw, tuple) and len(raw) == 2 and all(isinstance(text, str) for text in raw)
    if isinstance(raw, str) or is_pair:
        return [raw if is_pair else (raw,)]
    raw = list(raw) if isinstance(raw, Iterator) else raw
    first_row = raw[0] if isinstance(raw, list | tuple) and raw else raw
    if isinstance(first_row, Mapping) or hasattr(raw, "columns"):
        if "input_ids" in first_row and not selectors:
            return None
        table = build_table(raw, INPUT_ORIGIN)
        return columns.read_text_samples(table, columns.select_text_columns(table, selectors, schema))
    return read_text_sequence(raw.tolist() if hasattr(raw, "tolist") else raw, INPUT_ORIGIN)


def _read_file(
    path: Path, selectors: columns.ColumnSelectors, schema: TableSchema | None, expects_pairs: bool
) -> list[TextSample] | None:
    if not path.exists():
        raise InputError(f"no such file or directory: {path}")
    if path.suffix.lower() in _ARRAY_SUFFIXES:
        return None
    table = columns.read_text_table(path, Dialect(keeps_missing_rows=True), schema, selectors)
    samples = columns.read_text_samples(table, columns.select_text_columns(table, selectors, schema))
    if expects_pairs and all(len(sample) == 1 == sample[0].count("\t") for sample in samples):
        return [tuple(line.split("\t")) for (line,) in samples]
    return samples


def read_text_sequence(items: Any, origin: str) -> list[TextSample] | None:
    """Return the samples of a list of strings or of pairs, or None for anything else."""
    if not isinstance(items, list | tuple):
        return None
    if items and not any(map(_holds_text, items)):
        return None
    rows = [tuple(item) if isinstance(item, list | tuple | np.ndarray) else (item,) for item in items]
    for index, row in enumerate(rows):
        is_valid = all(isinstance(cell, str) or _is_missing(cell) for cell in row)
        if not is_valid or len(row) not in (1, 2) or len(row) != len(rows[0]):
            raise InputError(
                f"{origin} must hold only strings or only pairs of strings, "
                f"but sample {index} (counting from 0) is {items[index]!r:.200}"
            )
    return [tuple(cell if isinstance(cell, str) else "" for cell in row) for row in rows]


def _holds_text(item: Any) -> bool:
    """Only the first cell counts, since a sample of arrays may have a class name as its second."""
    is_row = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)
    return isinstance(item[0] if is_row and len(item) else item, str | None)


def _is_missing(cell: Any) -> bool:
    """pandas stores a missing string as None, NaN or `pandas.NA`."""
    return cell is None or str(cell) in ("nan", "<NA>")
