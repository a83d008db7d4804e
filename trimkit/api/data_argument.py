"""Converts `--data`, or the `data` argument in Python, and the options that describe it to recipe keys."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimkit.core.errors import InputError
from trimkit.options.base import ColumnArgument, parse_columns
from trimkit.options.data import DataOptions, infer_data_section
from trimkit.pipeline.recipe.document import RecipeDocument
from trimkit.pipeline.recipe.schema import dump_options, validate_section


def parse_data_options(document: RecipeDocument) -> DataOptions:
    return validate_section(DataOptions, document.values.get("data"), document, ("data",))


def build_data_document(
    data: Any, label: ColumnArgument, text: ColumnArgument, scratch: Path
) -> RecipeDocument:
    """Return a document that contains only `data`. In-memory samples are written to `scratch` first."""
    if isinstance(data, Mapping) and isinstance(data.get("source"), str):
        document = RecipeDocument.from_values({"data": data}, "data")
    elif not isinstance(data, str | os.PathLike):
        return build_data_document(_save_in_memory_data(data, scratch), label, text, scratch)
    elif Path(data).suffix.lower() in (".yaml", ".yml"):
        document = RecipeDocument.from_file(Path(data))
        if "source" in document.values:
            raise InputError(f"{data} must have its keys under `data:`")
        document = replace(document, values={"data": document.values.get("data")})
        # Validation makes the paths absolute, so that they are valid from any directory.
        section = dump_options(parse_data_options(document))
        document = replace(document, values={"data": section}, base_directory=Path.cwd())
    else:
        document = RecipeDocument.from_values({"data": infer_data_section(Path(data).expanduser())}, "--data")
    for key, argument in (("label", label), ("text", text)):
        if argument is not None:
            columns = parse_columns(argument)
            document = document.with_value(
                f"data.{key}", columns[0] if len(columns) == 1 else columns, f"--{key}"
            )
    return document


def apply_task_arguments(document: RecipeDocument, task: Any, metric: Any) -> RecipeDocument:
    """Set the recipe keys `task` and `metric`, so that errors name the command's options."""
    if callable(metric):
        raise InputError("`metric` must be a string `file.py:function`, which worker processes can import")
    for key, value in (("task", task), ("metric", metric)):
        if value is not None:
            plain_value = RecipeDocument.from_values({key: value}, f"--{key}").values[key]
            document = document.with_value(key, plain_value, f"--{key}")
    return document


def _save_in_memory_data(data: Any, directory: Path) -> dict[str, Any]:
    if hasattr(data, "to_pandas") and hasattr(data, "column_names"):  # A `datasets.Dataset` or Arrow table.
        data = data.to_pandas()
    if section := _save_texts(data, directory):
        return section
    if hasattr(data, "to_parquet"):
        return _save_table(data, directory)
    from trimkit.data.sources.python import save_samples

    layout = save_samples(data, directory / "data.npz")
    return infer_data_section(directory / "data.npz") | ({"layout": layout} if layout else {})


def _save_table(columns: Any, directory: Path) -> dict[str, Any]:
    """Save a DataFrame or a dict of columns, in which a column may mix numbers and strings."""
    import pyarrow as pa
    from pyarrow.parquet import write_table

    from trimkit.data.tables.files import build_table

    write_table(pa.table(build_table(columns, "`data`").columns), directory / "data.parquet")
    return infer_data_section(directory / "data.parquet")


def _save_texts(data: Any, directory: Path) -> dict[str, Any] | None:
    """Save `texts` or `(texts, labels)` as a table. Return None if `data` is neither."""
    import numpy as np

    from trimkit.data.text.raw_text import read_text_sequence

    has_labels = isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], str)
    texts = data[0] if has_labels else data
    if getattr(getattr(texts, "dtype", None), "kind", None) in ("O", "U", "T"):  # An array or a Series.
        texts = texts.tolist()
    if not (samples := read_text_sequence(texts, "`data`")):
        return None
    names = ["text", "text_pair"][: len(samples[0])]
    columns: dict[str, Any] = dict(zip(names, zip(*samples, strict=True), strict=True))
    section: dict[str, Any] = {"text": names if len(names) == 2 else names[0]}
    if has_labels:
        labels = np.asarray(data[1], object)
        if labels.ndim != 1 or len(labels) != len(samples):
            raise InputError(
                f"`data` has {len(samples)} texts, but its labels have shape {list(labels.shape)}. "
                "For several labels per text, use a DataFrame with `label`."
            )
        columns["label"], section["label"] = labels.tolist(), "label"
    return _save_table(columns, directory) | section
