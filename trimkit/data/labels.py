"""Labels, and the class list that all splits share."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from trimkit.core import progress
from trimkit.core.errors import InputError, summarize_error

NUMBER_PATTERN = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
_MAX_NUMERIC_CLASS_COUNT = 100
_MIN_ALPHABET_SIZE = 10


def _to_text(value: Any) -> str:
    return (value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)).strip()


def canonicalize_value(value: Any) -> str:
    """Return one string for equivalent values, such as 1, 1.0 and 01, or true and True."""
    text = _to_text(value)
    if re.fullmatch(r"[-+]?[0-9]{1,100}", text):
        return str(int(text))
    if re.fullmatch(r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?", text):
        return repr(float(text)).removesuffix(".0")
    return text.lower() if text.lower() in ("true", "false") else unicodedata.normalize("NFC", text)


def build_index_map(names: Sequence[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


@dataclass(frozen=True)
class Labels:
    names: list[str]
    codes: np.ndarray
    """The label of each sample, as an index into `names`."""
    verbatim: Labels | None = None
    """For text labels, the labels before `canonicalize_value`, which equates 250.1 and 250.10."""

    @classmethod
    def from_array(cls, values: np.ndarray) -> Self:
        """Parse a vector of class indices or class names."""
        names, codes = np.unique(values, return_inverse=True)
        verbatim = cls([_to_text(name) for name in names], codes) if values.dtype.kind in "SU" else None
        return cls([canonicalize_value(name) for name in names], codes, verbatim)

    def to_array(self) -> np.ndarray:
        return np.array(self.names)[self.codes]

    def get_class_indices(self, classes: list[str]) -> np.ndarray:
        """Return the label of each sample as an index into `classes`."""
        exact_map = build_index_map(classes)
        index_map = build_index_map(list(map(canonicalize_value, classes))) | exact_map
        if not any(re.fullmatch(NUMBER_PATTERN, name) for name in classes):  # Integer labels, named classes.
            index_map |= {str(index): index for index in range(len(classes))}
        folded_counts = Counter(folded_names := list(map(_fold_case, classes)))
        folded_map = {name: index for index, name in enumerate(folded_names) if folded_counts[name] == 1}
        name_indices = [
            index_map.get(name, index_map.get(canonicalize_value(name), folded_map.get(_fold_case(name), -1)))
            for name in self.names
        ]
        indices = np.array(name_indices, np.int64)[self.codes]
        if verbatim := self.verbatim:
            exact_indices = np.array([exact_map.get(name, -1) for name in verbatim.names])[verbatim.codes]
            indices = np.where(exact_indices >= 0, exact_indices, indices)
        if (indices < 0).any():
            raise InputError(
                f"the data contains the label '{self.names[self.codes[indices.argmin()]]}', which is not "
                f"among the {len(classes)} classes ({', '.join(classes[:8])}{', ...' * (len(classes) > 8)})"
            )
        return indices


def read_class_names(classes: Sequence[Any] | str) -> list[str]:
    """Return the names that `data.classes` gives as a list or a file path."""
    if isinstance(classes, str):
        try:
            classes = Path(classes).read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read the class list {classes}: {summarize_error(error)}") from error
    names = [text for name in classes if (text := str(name).strip())]
    if not names:
        raise InputError("`data.classes` lists no class")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        hint = "; quote numerically equal names, such as '1.10'" if re.fullmatch(NUMBER_PATTERN, name) else ""
        raise InputError(f"`data.classes` lists '{name}' more than once{hint}")
    return names


def infer_classes(partition_labels: Sequence[Labels]) -> list[str]:
    """Return the sorted classes of all partitions."""
    names = sorted({name for labels in partition_labels for name in labels.names})
    if not all(re.fullmatch(NUMBER_PATTERN, name) for name in names):
        return _merge_case_variants(_count_text_labels(partition_labels))
    return sorted(names, key=float)


def are_continuous(numbers: np.ndarray) -> bool:
    """Return whether `numbers`, one per sample, are regression targets rather than class labels."""
    values, counts = np.unique(numbers, return_counts=True)
    if (values != np.rint(values)).any():
        return True
    if len(values) <= _MAX_NUMERIC_CLASS_COUNT:
        return False
    # Unlike class indices, amounts leave gaps in their range, and many of them are rare.
    is_sparse = values[-1] - values[0] > 2 * len(values) and np.mean(counts <= 2) > 0.1
    return bool(is_sparse or len(values) > len(numbers) / 4)


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _count_text_labels(partition_labels: Sequence[Labels]) -> Counter[str]:
    """Count the samples per label. Among text labels, 250.10 is an identifier and is not canonicalized."""
    counts: Counter[str] = Counter()
    for labels in partition_labels:
        spellings = labels.verbatim or labels
        for spelling, count in zip(spellings.names, np.bincount(spellings.codes).tolist(), strict=True):
            name = canonicalize_value(spelling) if labels.verbatim else spelling
            counts[spelling if re.fullmatch(NUMBER_PATTERN, name) and "." in name else name] += count
    return counts


def _merge_case_variants(counts: Counter[str]) -> list[str]:
    """Return the sorted classes, with the most frequent spelling of labels that differ only in case."""
    variants: dict[str, list[str]] = {}
    for name in sorted(counts):
        variants.setdefault(_fold_case(name), []).append(name)
    is_alphabet = len(variants) >= _MIN_ALPHABET_SIZE and all(len(name) == 1 for name in counts)
    if is_alphabet or len(variants) == len(counts):
        return sorted(counts)
    example = next(names for names in variants.values() if len(names) > 1)
    progress.add_note(
        f"Labels that differ only in case are one class, such as {' and '.join(map(repr, example))}. "
        "To keep them distinct, list each in `data.classes`."
    )
    return [max(variants[key], key=counts.__getitem__) for key in sorted(variants)]
