"""Reads the `label` columns of tables as class labels or as a matrix of numbers."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from trimkit.core.errors import InputError
from trimkit.core.results import TaskName, TaskOption
from trimkit.data.labels import Labels, are_continuous
from trimkit.data.tables.features import AMOUNT_PATTERN
from trimkit.data.tables.table import DataTable
from trimkit.data.targets import VALUE_TASKS, RawTarget, TargetArray, get_target_task

_MIN_AMOUNT_COUNT = 20
_MAX_STRAY_WORD_COUNT = 3
_FLAG_VALUES = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


def read_targets(
    tables: Mapping[str, DataTable],
    names: list[str],
    task: TaskOption,
    classes: Mapping[str, list[str]],
    output_names: Collection[str] = (),
) -> dict[str, dict[str, RawTarget]]:
    """Return the targets by partition, then by key. `classes` holds the declared classes by key."""
    targets: dict[str, dict[str, RawTarget]] = {split: {} for split in tables}
    groups = {name: [name] for name in names if name in output_names and len(output_names) > 1}
    groups |= _group_columns(tables["train"], [name for name in names if name not in groups], task)
    for key, columns in groups.items():
        for label_names in [classes[key]] if key in classes else classes.values():
            columns = order_label_columns(columns, label_names)
        target_task = get_target_task(task, key)
        has_classes = key in classes or (len(groups) == 1 and "" in classes)
        is_numeric = len(columns) > 1 or target_task in VALUE_TASKS
        is_numeric = is_numeric or (not has_classes and _is_continuous(tables, columns[0], target_task))
        for split, table in tables.items():
            own_names = table.resolve_columns(columns, "label")
            if is_numeric:
                matrix = np.stack([_read_numbers(table, name, target_task) for name in own_names], axis=1)
                targets[split][key] = TargetArray(matrix, table.origin, tuple(columns))
            else:
                targets[split][key] = _read_labels(table, own_names[0], has_classes)
    return targets


def order_label_columns(names: list[str], label_names: list[str]) -> list[str]:
    """Return `names` in the order of the model's labels, if there is one column for each label."""
    if sorted(names) == sorted(label_names):
        return list(label_names)
    order = [name.casefold() for name in label_names]
    if sorted(map(str.casefold, names)) != sorted(order):
        return names
    return sorted(names, key=lambda name: order.index(name.casefold()))


def _group_columns(table: DataTable, names: list[str], task: TaskOption) -> dict[str, list[str]]:
    """Return the columns of each target: all in one, unless each column belongs to an output of its own."""
    if len(names) < 2:
        return {"": names} if names else {}
    is_per_output = isinstance(task, dict) and len(task) > 1 and any(name in task for name in names)
    if not is_per_output and get_target_task(task, "") not in VALUE_TASKS:
        columns = [_parse_numbers(table, name) for name in names]
        is_per_output = any(numbers is None for numbers in columns) or (
            task == "classification"
            and any((numbers > 1).any() for numbers in columns if numbers is not None)
        )
    return {name: [name] for name in names} if is_per_output else {"": names}


def _is_continuous(tables: Mapping[str, DataTable], name: str, task: TaskName | None) -> bool:
    columns = [table.get_column(table.resolve_column(name, "label")) for table in tables.values()]
    numbers = np.concatenate([column.numbers for column in columns])
    numbers = numbers[~np.isnan(numbers)]
    if all(column.is_numeric for column in columns):
        return bool((numbers != np.rint(numbers)).any()) if task else are_continuous(numbers)
    if task:
        return False
    # Beside text labels, numbers are codes. Many amounts, as in "$5.20", or a stray word are invalid numbers.
    cells = {name for column in columns for name in column.factorize()[0]}
    amount_count = sum(bool(re.match(AMOUNT_PATTERN, cell)) for cell in cells)
    has_stray_words = len(cells) - amount_count <= _MAX_STRAY_WORD_COUNT and are_continuous(numbers)
    are_mostly_unique = 2 * amount_count > sum(map(len, tables.values()))
    return amount_count > _MIN_AMOUNT_COUNT and (has_stray_words or are_mostly_unique)


def _parse_numbers(table: DataTable, name: str) -> np.ndarray | None:
    """Return numbers, or flags as 0 and 1, with NaN for a missing value. Return None for other text."""
    column = table.get_column(name)
    if column.is_numeric:
        return column.numbers
    values, codes = column.factorize()
    if not all(value.casefold() in _FLAG_VALUES for value in values):
        return None
    return np.array([*(_FLAG_VALUES[value.casefold()] for value in values), np.nan])[codes]


def _read_numbers(table: DataTable, name: str, task: TaskName | None) -> np.ndarray:
    if (numbers := _parse_numbers(table, name)) is None:
        column = table.get_column(name)
        row = int(column.non_numeric_mask.argmax())
        hint = f"`task: {task}` needs numbers" if task else "For class labels, set `task: classification`"
        raise InputError(
            f"{table.origin}: data row {row + 1} has '{column.values[row]}' in the label column '{name}', "
            f"which is not a number. {hint}."
        )
    _require_labels(table, name, np.isnan(numbers))
    return numbers


def _read_labels(table: DataTable, name: str, has_classes: bool) -> Labels:
    column = table.get_column(name)
    # With a class list, a missing-value marker such as NA can be a class.
    names, codes = column.factorize(keeps_missing_markers=has_classes)
    _require_labels(table, name, codes < 0)
    verbatim = None
    if column.is_text:
        encoded = column.values.combine_chunks().dictionary_encode()
        verbatim = Labels(encoded.dictionary.to_pylist(), encoded.indices.to_numpy())
    return Labels(names, codes, verbatim)


def _require_labels(table: DataTable, name: str, missing_mask: np.ndarray) -> None:
    if missing_mask.any():
        raise InputError(
            f"{table.origin}: data row {missing_mask.argmax() + 1} has no label in '{name}'. Targets are "
            f"never imputed: remove or complete the rows that lack one ({missing_mask.sum()} in all)."
        )
