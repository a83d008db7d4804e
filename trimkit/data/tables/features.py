"""Imputation and one-hot encoding. Fitting uses scikit-learn; encoding needs only NumPy."""

import re
import unicodedata
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import TableFeature, TableSchema
from trimkit.data.labels import NUMBER_PATTERN, build_index_map
from trimkit.data.tables.table import DataTable

MAX_CATEGORIES = 100
AMOUNT_PATTERN = r"^[-+(]?[$€£¥]? ?-?[0-9][0-9.,' ]*(%|[$€£¥]|\))?$"


def fit_features(
    table: DataTable, names: list[str], categorical: set[str], rows: np.ndarray, is_externally_trained: bool
) -> list[TableFeature]:
    """Fit the fill value and any categories of each column in `names` on `rows`."""
    rows = np.sort(rows)
    text_columns = [
        name
        for name in names
        if name not in categorical
        and not (is_externally_trained and table.get_column(name).booleans is not None)
        and (table.get_column(name).is_declared_categorical or _is_text_feature(table, name))
    ]
    if is_externally_trained and text_columns:
        raise InputError(
            f"{table.origin} has text or categorical columns, and the model does not record how they were "
            f"encoded in training: {', '.join(text_columns)}. Supply the table encoded as numbers, in the "
            "model's column order. Name a label with `--label` or `data.label`, and other columns that are "
            "not inputs in `data.drop`. Listing a column in `data.categorical` one-hot encodes it at its own "
            "position, with sorted categories; note that pandas.get_dummies moves such columns to the end."
        )
    one_hot = [name for name in names if name in categorical or name in text_columns]
    features = [(_fit_categorical if name in one_hot else _fit_numeric)(table, name, rows) for name in names]
    for feature in features:
        _note_similar_categories(feature)
    imputed = [
        name for name in names if name not in one_hot and np.isnan(read_numeric_column(table, name)).any()
    ]
    for action, columns in (("One-hot encoded", one_hot), ("Missing values filled with the median", imputed)):
        if columns:
            progress.add_note(f"{action}: {', '.join(columns[:20])}{', ...' * (len(columns) > 20)}.")
    return features


def _note_similar_categories(feature: TableFeature) -> None:
    spellings: dict[str, str] = {}
    for name in feature.categories or ():
        first = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name:
            progress.add_note(f"Column '{feature.name}': '{first}' and '{name}' are different categories.")
            return


def find_column_names(schema: TableSchema, column_count: int) -> list[str] | None:
    """Return the names of `column_count` unnamed columns: the training table's, or the ones that matter."""
    features, labels = schema.feature_names, schema.label_names
    without_labels = [name for name in schema.columns if name not in labels]
    features_and_labels = [name for name in schema.columns if name in labels or name in features]
    layouts = (schema.columns, features, without_labels, features_and_labels)
    return next((layout for layout in layouts if layout and len(layout) == column_count), None)


def align_columns(table: DataTable, schema: TableSchema) -> DataTable:
    """Rename the columns of `table` as in `schema`, and check that it has every feature."""
    features, columns = schema.feature_names, schema.columns
    if table.has_header and schema.header:
        # Names that differ only in case still match.
        spellings = {name.casefold(): name for name in columns if name not in table.columns}
        names = [name if name in columns else spellings.pop(name.casefold(), name) for name in table.columns]
        if missing := [name for name in features if name not in names]:
            raise InputError(f"{table.origin} lacks columns that the model needs: {', '.join(missing[:20])}")
    elif not (names := find_column_names(schema, len(table.columns)) or []):
        raise InputError(
            f"{table.origin} has {len(table.columns)} columns, but the model takes {len(features)} "
            f"features, from a table of {len(columns)} columns"
        )
    return replace(table, columns=dict(zip(names, table.columns.values(), strict=True)))


class FeatureEncoder:
    """Encodes table rows as float32 vectors, with one value per numeric feature and per category."""

    def __init__(self, table: DataTable, features: list[TableFeature]) -> None:
        widths = [feature.width for feature in features]
        self.width = sum(widths)
        offsets = np.cumsum([0, *widths[:-1]])
        numeric_indices = [index for index, feature in enumerate(features) if not feature.categories]
        self.numeric_offsets = offsets[numeric_indices]
        numeric_columns = np.empty((len(numeric_indices), len(table)), np.float32)
        for values, index in zip(numeric_columns, numeric_indices, strict=True):
            values[:] = read_numeric_column(table, features[index].name)
            values[np.isnan(values)] = features[index].fill
        self.numeric_values = np.ascontiguousarray(numeric_columns.T)
        self.category_codes = {
            offset: _encode_categories(table, feature)
            for offset, feature in zip(offsets, features, strict=True)
            if feature.categories
        }

    def encode_rows(self, rows: np.ndarray) -> np.ndarray:
        numeric_values = self.numeric_values.take(rows, axis=0)
        if not self.category_codes:
            return numeric_values
        batch = np.zeros((len(rows), self.width), np.float32)
        batch[:, self.numeric_offsets] = numeric_values
        for offset, codes in self.category_codes.items():
            valid_indices = np.flatnonzero(codes[rows] >= 0)
            batch[valid_indices, offset + codes[rows[valid_indices]]] = 1
        return batch


def _is_text_feature(table: DataTable, name: str) -> bool:
    """Distinguish text from numbers with invalid cells, which `read_numeric_column` reports."""
    column = table.get_column(name)
    if column.is_numeric:
        return False
    numbers = column.numbers[~np.isnan(column.numbers)]
    value_count = len(numbers) + column.non_numeric_mask.sum()
    amount_count = pc.sum(pc.match_substring_regex(column.values, AMOUNT_PATTERN)).as_py()
    is_mostly_numeric = max(amount_count, len(numbers)) >= 0.9 * value_count
    if is_mostly_numeric or (2 * len(numbers) > value_count and len(np.unique(numbers)) > 10):
        return False
    distinct_count = pc.count_distinct(column.values).as_py()
    if distinct_count > max(20, value_count / 2):
        raise InputError(
            f"{table.origin}: column '{name}' has {distinct_count} distinct strings in {value_count} rows, "
            f"such as '{column.values[column.non_numeric_mask.argmax()]}'. Names, IDs and dates are not "
            "useful categories: list it in `data.drop`, or else in `data.categorical`."
        )
    return True


def read_numeric_column(table: DataTable, name: str) -> np.ndarray:
    column = table.get_column(name)
    if not column.is_numeric and column.booleans is not None:
        return column.booleans
    invalid_mask = column.non_numeric_mask | (np.abs(column.numbers) > np.finfo(np.float32).max)
    if invalid_mask.any():
        row = int(invalid_mask.argmax())
        raise InputError(
            f"{table.origin}: data row {row + 1} has '{column.values[row]}' in column '{name}', which "
            "is not a finite number. Correct it, or list the column in `data.drop` or `data.categorical`."
        )
    return column.numbers


def _fit_numeric(table: DataTable, name: str, rows: np.ndarray) -> TableFeature:
    values = read_numeric_column(table, name)[rows]
    values = values[~np.isnan(values)]
    return TableFeature(name=name, fill=float(np.median(values)) if len(values) else 0.0)


def _fit_categorical(table: DataTable, name: str, rows: np.ndarray) -> TableFeature:
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import OneHotEncoder

    values, codes = table.get_column(name).factorize()
    if (codes[rows] < 0).all():
        return TableFeature(name=name, fill="", categories=[""])
    imputer = SimpleImputer(missing_values=-1, strategy="most_frequent")
    encoder = OneHotEncoder(max_categories=MAX_CATEGORIES + 1).fit(imputer.fit_transform(codes[rows, None]))
    rare_codes = encoder.infrequent_categories_[0]
    frequent_codes = np.setdiff1d(encoder.categories_[0], [] if rare_codes is None else rare_codes)
    categories = [values[int(code)] for code in frequent_codes]
    if all(re.fullmatch(NUMBER_PATTERN, category) for category in categories):
        categories.sort(key=float)  # As pandas and scikit-learn do.
    return TableFeature(name=name, fill=values[int(imputer.statistics_[0])], categories=categories)


def _encode_categories(table: DataTable, feature: TableFeature) -> np.ndarray:
    """Return the index of each row's value in `feature.categories`, or -1 for an unknown value."""
    values, codes = table.get_column(feature.name).factorize()
    categories = feature.categories or []
    folded_map = build_index_map([category.casefold() for category in categories])
    index_map = {value: folded_map[value.casefold()] for value in values if value.casefold() in folded_map}
    index_map |= build_index_map(categories)
    if unknown := [value for value in values if value not in index_map]:
        progress.add_note(
            f"Column '{feature.name}': {len(unknown)} value(s) that were rare or absent in training, such as "
            f"'{unknown[0]}', are encoded as all zeros."
        )
    return np.array([index_map.get(value, -1) for value in (*values, str(feature.fill))], np.int32)[codes]
