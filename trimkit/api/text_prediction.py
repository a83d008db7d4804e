"""Runs a file on text, and maps its per-token outputs back to characters."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain
from typing import Any, NamedTuple, Self, TextIO

import numpy as np

from trimkit.api.prediction import OutputDecoder, Prediction, SampleArrays, concatenate_batches
from trimkit.api.prediction_csv import write_predictions
from trimkit.core.errors import InputError
from trimkit.core.signature import OutputSpec, Signature
from trimkit.core.tokenizer_spec import ANSWER_OUTPUT_NAMES
from trimkit.data.text.tokenizer import TextSample, TextTokenizer, TokenSequence
from trimkit.formats.model_file import ModelFile
from trimkit.report.escaping import escape_csv_formula
from trimkit.tasks.embedding import compute_cosines
from trimkit.tasks.statistics import has_positions

MAX_BATCH_TOKEN_COUNT = 2048
MAX_ANSWER_TOKEN_COUNT = 30


class TokenLabel(NamedTuple):
    token: str
    """The characters from `start` to `end` of the text."""
    start: int
    end: int
    prediction: str
    probability: float
    text_index: int
    """1 for the second member of a pair, else 0."""


class Answer(NamedTuple):
    answer: str
    """The characters from `start` to `end` of the context."""
    start: int
    end: int
    probability: float


@dataclass(frozen=True, repr=False)
class TextPrediction(Prediction):
    """For a pair of embeddings, the outputs are those of the first member."""

    texts: list[TextSample]
    encodings: list[TokenSequence]
    """Each sample's tokens, which correspond to the rows of a per-token output."""
    similarities: np.ndarray | None
    """The cosine similarity of each pair, for an embedding model."""

    @classmethod
    def concatenate(cls, predictions: Sequence[Any]) -> Self:
        merged, similarities = Prediction.concatenate(predictions), [x.similarities for x in predictions]
        return cls(
            merged.names,
            merged.decoders,
            merged.output_arrays,
            [text for prediction in predictions for text in prediction.texts],
            [encoding for prediction in predictions for encoding in prediction.encodings],
            None if similarities[0] is None else np.concatenate(similarities),
        )

    @cached_property
    def tokens(self) -> list[list[TokenLabel]] | None:
        """The label of each token besides the special ones, for a token classifier."""
        for decoder, scores in zip(self.decoders, self.score_arrays, strict=True):
            if decoder.spec.task == "classification" and has_positions(decoder.spec) and not self.answers:
                samples = zip(self.texts, self.encodings, scores, strict=True)
                return [list(_label_tokens(decoder, *sample)) for sample in samples]
        return None

    @cached_property
    def answers(self) -> list[Answer] | None:
        """The most probable span of each context, for question answering."""
        if not has_answer_outputs(self.decoders):
            return None
        logits = (self.outputs[name] for name in ANSWER_OUTPUT_NAMES)
        return list(map(_find_answer, self.texts, self.encodings, *logits, strict=True))


def has_answer_outputs(decoders: Sequence[OutputDecoder]) -> bool:
    return {decoder.spec.name for decoder in decoders} >= set(ANSWER_OUTPUT_NAMES)


def _label_tokens(
    decoder: OutputDecoder, texts: TextSample, encoding: TokenSequence, scores: np.ndarray
) -> Iterator[TokenLabel]:
    (labels,) = decoder.decode_labels(scores[None]) or [[]]
    for text_index, (start, end), label, row in zip(
        encoding.text_indices, encoding.offsets, labels, scores, strict=False
    ):
        if text_index is not None:
            yield TokenLabel(texts[text_index][start:end], start, end, label, float(row.max()), text_index)


def _find_answer(texts: TextSample, encoding: TokenSequence, *logits: np.ndarray) -> Answer:
    """Maximize the product of the start and end probabilities, which are normalized over the context."""
    indices = [index for index, text_index in enumerate(encoding.text_indices) if text_index == 1]
    if not indices:
        return Answer("", 0, 0, 0.0)
    starts, ends = (np.exp(x - np.logaddexp.reduce(x)) for x in (np.ravel(x)[indices] for x in logits))
    probabilities = np.tril(np.triu(np.outer(starts, ends)), MAX_ANSWER_TOKEN_COUNT - 1)
    first, last = np.unravel_index(probabilities.argmax(), probabilities.shape)
    start, end = encoding.offsets[indices[first]][0], encoding.offsets[indices[last]][1]
    return Answer(texts[1][start:end], start, end, float(probabilities[first, last]))


def predict_texts(
    file: ModelFile,
    decoders: Sequence[OutputDecoder],
    tokenizer: TextTokenizer,
    samples: list[TextSample],
    origin: str,
    expects_pairs: bool,
) -> Iterator[TextPrediction]:
    """Yield predictions in the order of `samples`."""
    embedding_index, start = _find_embedding_output(file.signature), 0
    is_separate = embedding_index is not None or tokenizer.spec.pair_encoding == "separate"
    if expects_pairs and not is_separate and samples and len(samples[0]) == 1:
        if has_answer_outputs(decoders):
            raise InputError(
                "question answering takes pairs of a question and a context, but got single texts"
            )
        raise InputError(
            "the model was compressed on pairs of texts, but got single texts. "
            "Give two text columns, a tuple of two strings, or a list of pairs."
        )
    for chunk in tokenizer.encode_samples(samples, origin, is_separate):
        members, stop = list(zip(*chunk, strict=True)), start + len(chunk)
        outputs, *others = (_predict_encodings(file, encodings) for encodings in members)
        similarities = None
        if others:
            if embedding_index is None:
                raise InputError("pairs need an output with one embedding per text, but the model has none")
            vectors = (np.reshape(x[embedding_index], (len(chunk), -1)) for x in (outputs, others[0]))
            similarities = compute_cosines(*vectors)
        names = list(map(str, range(start, stop)))
        yield TextPrediction(names, decoders, outputs, samples[start:stop], list(members[0]), similarities)
        start = stop


def _find_embedding_output(signature: Signature) -> int | None:
    specs = enumerate(signature.outputs)
    return next(
        (index for index, spec in specs if spec.task == "embedding" and not has_positions(spec)), None
    )


def _predict_encodings(file: ModelFile, encodings: Sequence[TokenSequence]) -> list[SampleArrays]:
    """Batch by equal length, which needs no padding."""
    signature, groups, sample_outputs = file.signature, dict[int, list[int]](), {}
    for index, encoding in enumerate(encodings):
        groups.setdefault(len(encoding.offsets), []).append(index)
    for length, group in groups.items():
        for indices in batched(group, max(MAX_BATCH_TOKEN_COUNT // length, 1), strict=False):
            batch = {
                spec.name: np.array([encodings[x].inputs[spec.name] for x in indices])
                for spec in signature.inputs
            }
            outputs = file.predict_outputs(signature.bind_inputs(batch))
            for row, index in enumerate(indices):
                # Only a file of a fixed length has padding.
                token_count = encodings[index].token_count
                sample_outputs[index] = [
                    array[row : row + 1, :token_count]
                    if _is_per_token(spec, length)
                    else array[row : row + 1]
                    for spec, array in zip(signature.outputs, outputs, strict=True)
                ]
    ordered = (sample_outputs[index] for index in range(len(encodings)))
    return list(map(concatenate_batches, zip(*ordered, strict=True)))


def _is_per_token(spec: OutputSpec, length: int) -> bool:
    return spec.shape[:1] == (length,) and (len(spec.shape) > 1 or spec.name in ANSWER_OUTPUT_NAMES)


def write_text_predictions(predictions: Iterator[TextPrediction], stream: TextIO) -> None:
    """Write CSV with one row per token for a token classifier, and otherwise one row per sample."""
    if (first := next(predictions, None)) is None:
        return
    predictions = chain([first], predictions)
    if not (header := _list_record_fields(first)):
        # A sentence embedding is printed without the embeddings of its tokens.
        indices = [index for index, x in enumerate(first.decoders) if not has_positions(x.spec)]
        indices = indices or list(range(len(first.decoders)))
        decoders = [first.decoders[index] for index in indices]
        samples = (
            Prediction([name], decoders, [x.output_arrays[index][row][None] for index in indices])
            for x in predictions
            for row, name in enumerate(x.names)
        )
        return write_predictions(decoders, samples, stream)
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(["sample", *header])
    for prediction in predictions:
        for name, records in zip(prediction.names, _list_records(prediction), strict=True):
            writer.writerows([name, *map(_format_cell, record[: len(header)])] for record in records)


def _list_record_fields(prediction: TextPrediction) -> Sequence[str]:
    if prediction.similarities is not None:
        return ["similarity"]
    if prediction.answers:
        return Answer._fields
    if prediction.tokens:
        return TokenLabel._fields if len(prediction.texts[0]) == 2 else TokenLabel._fields[:-1]
    return []


def _list_records(prediction: TextPrediction) -> Iterable[Sequence[tuple[Any, ...]]]:
    if prediction.similarities is not None:
        return ([(similarity,)] for similarity in prediction.similarities.tolist())
    return prediction.tokens or [[answer] for answer in prediction.answers or ()]


def _format_cell(value: str | int | float) -> str:
    return escape_csv_formula(value) if isinstance(value, str) else f"{value:.9g}"
