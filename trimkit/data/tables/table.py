"""An in-memory table whose columns can be read as numbers or as categories."""

import difflib
import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import TableSchema
from trimkit.data.labels import NUMBER_PATTERN, build_index_map, canonicalize_value

MISSING_MARKERS = ["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "null", "NULL", "<NA>", "\\N"]
# Missing values in a numeric column, but valid categories in a text column.
_AMBIGUOUS_MARKERS = ["-", "--", "\u2013", "\u2014", ".", "None", "none", "na", "n.a.", "missing"]
NUMERIC_MISSING_MARKERS = MISSING_MARKERS + _AMBIGUOUS_MARKERS
_PANDAS_INDEX_PATTERN = re.compile(r"Unnamed: 0([._]\w+)*|__index_level_\d+__")


def get_number_patterns(decimal: str) -> tuple[str, str]:
    """Return the patterns of a plain number and of one with thousands separators, such as 1,234.5."""
    mark, separator = re.escape(decimal), "[" + ("," if decimal == "." else ".") + "' \u00a0\u202f\u2019]"
    grouped_pattern = rf"[-+]?[1-9][0-9]{{0,2}}({separator}[0-9]{{3}})+({mark}[0-9]*)?"
    return NUMBER_PATTERN.replace(r"\.", mark), grouped_pattern


def matches_pattern(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name.casefold(), pattern.casefold())


class TableColumn:
    def __init__(self, values: pa.ChunkedArray, decimal: str) -> None:
        self.is_declared_categorical = pa.types.is_dictionary(values.type)
        if self.is_declared_categorical:
            values = values.cast(values.type.value_type)
        self.is_text = not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type))
        self.values = pc.utf8_trim(values.cast(pa.string()), ' \t\r\n\u00a0"') if self.is_text else values
        is_string = pa.types.is_string(values.type) or pa.types.is_large_string(values.type)
        self.decimal = decimal if is_string else "."

    @cached_property
    def numbers(self) -> np.ndarray:
        """The cells as float64, with NaN for a cell that is not a number."""
        values = self.values
        if self.is_text:
            plain_pattern, grouped_pattern = get_number_patterns(self.decimal)
            values = pc.replace_substring(values, "\u2212", "-")
            digits = pc.replace_substring_regex(values, f"[^-+0-9{self.decimal}]", "")
            values = pc.if_else(pc.match_substring_regex(values, f"^{grouped_pattern}$"), digits, values)
            valid_mask = pc.match_substring_regex(values, f"^({plain_pattern}|(?i:[-+]?inf(inity)?))$")
            values = pc.replace_substring(pc.if_else(valid_mask, values, None), ",", ".")
        return values.cast(pa.float64(), safe=False).to_numpy()

    @cached_property
    def non_numeric_mask(self) -> np.ndarray:
        """True for each cell that is neither a number nor a missing value."""
        if not self.is_text:
            return np.zeros(len(self.values), bool)
        missing_mask = pc.is_in(self.values.fill_null(""), pa.array(NUMERIC_MISSING_MARKERS)).to_numpy()
        return np.isnan(self.numbers) & ~missing_mask

    @property
    def is_numeric(self) -> bool:
        return not self.non_numeric_mask.any()

    @cached_property
    def booleans(self) -> np.ndarray | None:
        """A boolean column as 1 and 0, with NaN for a missing value. None for other columns."""
        names, codes = self.factorize() if self.is_text else ([], None)
        if not names or not set(names) <= {"true", "false"}:
            return None
        return np.array([*(name == "true" for name in names), np.nan])[codes]

    def factorize(self, keeps_missing_markers: bool = False) -> tuple[list[str], np.ndarray]:
        """Return the sorted distinct values, and each cell's index into them (-1 for a missing value)."""
        encoded = self.values.combine_chunks().dictionary_encode()
        dictionary = [canonicalize_value(value) for value in encoded.dictionary.to_pylist()]
        names = sorted(set(dictionary) - ({""} if keeps_missing_markers else set(MISSING_MARKERS)))
        index_map = build_index_map(names)
        codes = np.array([*(index_map.get(name, -1) for name in dictionary), -1])
        return names, codes[encoded.indices.fill_null(-1).to_numpy()]


@dataclass(frozen=True)
class DataTable:
    origin: str
    columns: dict[str, pa.ChunkedArray]
    has_header: bool = True
    """Without a header, the name of a column is its index."""
    decimal: str = "."
    encoding: str | None = None
    declared_index_columns: tuple[str, ...] = ()
    """Leading columns with no name in the header, or the index of a DataFrame stored as Parquet."""
    units: list[str] | None = None
    _column_cache: dict[str, TableColumn] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def get_column(self, name: str) -> TableColumn:
        if name not in self._column_cache:
            try:
                self._column_cache[name] = TableColumn(self.columns[name], self.decimal)
            except pa.ArrowException as error:
                dtype = self.columns[name].type
                raise InputError(f"{self.origin}: column '{name}' is {dtype}, not numbers or text") from error
        return self._column_cache[name]

    def find_index_columns(self) -> list[str]:
        """Return the row index columns that `to_csv`, `read_csv` and `reset_index` create."""
        return [
            name
            for name in self.columns
            if name in self.declared_index_columns
            or _PANDAS_INDEX_PATTERN.fullmatch(name)
            or (name in ("index", "level_0") and self._has_unique_integers(name))
        ]

    def _has_unique_integers(self, name: str) -> bool:
        numbers = self.get_column(name).numbers
        return bool(np.array_equal(numbers, np.rint(numbers)) and len(np.unique(numbers)) == len(numbers))

    def resolve_column(self, column: str | int, recipe_key: str) -> str:
        """Return the name of `column`, which `recipe_key` gives as a name or an index."""
        names = list(self.columns)
        if isinstance(column, int) and -len(names) <= column < len(names):
            return names[column]
        if str(column) in names:
            return str(column)
        if len(matches := [name for name in names if name.casefold() == str(column).casefold()]) == 1:
            return matches[0]
        if isinstance(column, int) or not self.has_header:
            hint = f"its {len(names)} columns have the indices 0 to {len(names) - 1}"
        elif matches := difflib.get_close_matches(column, names, n=1):
            hint = f"did you mean '{matches[0]}'?"
        else:
            hint = f"its columns are {', '.join(names[:30])}"
        raise InputError(f"`{recipe_key}`: {self.origin} has no column '{column}'; {hint}")

    def resolve_columns(
        self, selectors: str | int | Sequence[str | int] | None, recipe_key: str
    ) -> list[str]:
        """Like `resolve_column`, for any number of `selectors`, which may be patterns such as `Class*`."""
        names: list[str] = []
        for selector in [selectors] if isinstance(selectors, str | int) else selectors or ():
            is_pattern = isinstance(selector, str) and "*" in selector and selector not in self.columns
            matches = [name for name in self.columns if is_pattern and matches_pattern(name, str(selector))]
            names += matches or [self.resolve_column(selector, recipe_key)]
        return list(dict.fromkeys(names))

    def get_schema(self) -> TableSchema:
        """Return the schema without a label or features."""
        return TableSchema(
            columns=list(self.columns),
            header=self.has_header,
            decimal=self.decimal,
            encoding=self.encoding,
            units=self.units,
        )
