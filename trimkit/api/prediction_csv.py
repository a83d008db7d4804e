"""Writes predictions as CSV, with one row per sample and in constant memory."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from tempfile import TemporaryFile
from typing import TextIO

import numpy as np

from trimkit.api.prediction import OutputDecoder, Prediction
from trimkit.report.escaping import escape_csv_formula
from trimkit.tasks.statistics import has_positions

type Row = Sequence[Sequence[str]]
"""The cells of one sample: its name, then one group per output."""


def write_predictions(
    decoders: Sequence[OutputDecoder], predictions: Iterable[Prediction], stream: TextIO
) -> None:
    rows: Iterator[Row] = chain.from_iterable(map(_format_rows, predictions))
    if (first_row := next(rows, None)) is None:
        return
    rows, widths = chain([first_row], rows), list(map(len, first_row))
    if not any(decoder.spec.dynamic_axes for decoder in decoders):
        return _write_rows(decoders, rows, widths, stream)
    # The header must cover the largest sample, which is known only after the last one.
    with TemporaryFile("w+") as spool:
        for row in rows:
            widths = [max(width, len(cells)) for width, cells in zip(widths, row, strict=True)]
            print(json.dumps(row), file=spool)
        spool.seek(0)
        _write_rows(decoders, map(json.loads, spool), widths, stream)


def _write_rows(
    decoders: Sequence[OutputDecoder], rows: Iterable[Row], widths: list[int], stream: TextIO
) -> None:
    header = ["sample"]
    for decoder, width in zip(decoders, widths[1:], strict=True):
        prefix = f"{decoder.spec.name}." if len(decoders) > 1 else ""
        header += [prefix + name for name in _list_column_names(decoder, width, "" if prefix else "output_")]
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(escape_csv_formula, header))
    for row in rows:
        groups = ([*cells, *[""] * (width - len(cells))] for cells, width in zip(row, widths, strict=True))
        writer.writerow(chain.from_iterable(groups))


def _list_column_names(decoder: OutputDecoder, width: int, value_prefix: str) -> list[str]:
    spec = decoder.spec
    if spec.task == "classification" and not has_positions(spec):
        return ["prediction", *([] if spec.is_discrete else decoder.classes or [])]
    names = decoder.classes or decoder.label_names
    if names and len(names) == width and not has_positions(spec):
        return names
    leading_names = ["shape"] if spec.dynamic_axes else []
    prefix = "prediction_" if spec.task == "classification" else value_prefix
    return [*leading_names, *(f"{prefix}{index}" for index in range(width - len(leading_names)))]


def _format_rows(prediction: Prediction) -> Iterator[Row]:
    names = ([escape_csv_formula(name)] for name in prediction.names)
    groups = map(_format_cells, prediction.decoders, map(np.asarray, prediction.score_arrays), strict=True)
    return zip(names, *groups, strict=True)


def _format_cells(decoder: OutputDecoder, scores: np.ndarray) -> Iterator[list[str]]:
    """Yield the cells of one output for each sample of a batch."""
    spec, label_cells = decoder.spec, np.empty((len(scores), 0), object)
    shape, values = scores.shape[1:], scores.reshape(len(scores), -1)
    if spec.task == "classification":
        labels = np.array(decoder.decode_labels(scores), object)
        shape, label_cells = labels.shape[1:], labels.reshape(len(scores), -1)
        if spec.is_discrete or has_positions(spec):
            values = values[:, :0]
    shape_cells = ["x".join(map(str, shape))] if spec.dynamic_axes else []
    # 9 and 17 significant digits identify every float32 and float64 value.
    number_format = "%d" if values.dtype.kind != "f" else "%.17g" if values.itemsize > 4 else "%.9g"
    row_format = " ".join([number_format] * values.shape[1])
    for names, row in zip(label_cells.tolist(), values, strict=True):
        yield [*shape_cells, *map(escape_csv_formula, names), *(row_format % tuple(row.tolist())).split()]
