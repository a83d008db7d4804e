"""Compares one output of a quantized model with the float model's, without labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap

import numpy as np
from scipy.special import bdtrc, expit

from trimkit.algorithms.metrics.classification import to_probabilities
from trimkit.algorithms.metrics.selection import RowMatches
from trimkit.core.results import TaskName
from trimkit.core.signature import OutputKind, OutputSpec

MAX_NARROW_AXIS = 16
"""An axis up to this length may hold unrelated quantities, so each of its channels counts separately."""
MIN_CENTERING_ROWS = 8
LARGE_CLASS_COUNT = 100


@dataclass(frozen=True)
class FidelityLimits:
    """Limits on the error of a quantized output against the float output. The defaults apply to 8 bits."""

    min_sqnr_db: float = 21
    """Of an output that is not known to hold class scores."""
    min_channel_sqnr_db: float = 20
    """Of every channel of a narrow axis. On a wider axis, nine channels in ten must reach half of it."""
    min_score_sqnr_db: float = 15
    """Of class scores, and of the probabilities that they give."""
    max_disagreement: float = 0.03
    """Fraction of samples whose predicted class changes. It doubles above `LARGE_CLASS_COUNT`."""
    max_class_disagreement: float = 0.1
    """The same fraction among the samples that the float model assigns to any one class."""
    min_cosine: float = 0.99
    """The mean cosine similarity of embeddings, after subtracting the float model's mean embedding."""
    max_unmatched_fraction: float = 0.15
    """Of the rows of a selection, such as detections. Rows near a score threshold appear or vanish."""


LOW_BIT_LIMITS = FidelityLimits(6, 3, 3, 0.25, 0.6, 0.85, 0.5)


@dataclass(frozen=True)
class OutputComparison:
    """The float and the quantized values of one output, with samples or positions on axis 0."""

    expected: np.ndarray
    actual: np.ndarray
    kind: OutputKind = "values"
    is_centered: bool = True
    """Whether the signal is measured about its mean. On random inputs the mean is most of the signal."""
    min_margin: float = 0
    """Samples whose two best float probabilities are closer than this do not count as disagreements."""
    task: TaskName = "tensor"
    rows_per_sample: float = 1
    """The pixels or tokens of one sample are correlated, so they count as fewer independent trials."""

    @property
    def is_discrete(self) -> bool:
        return self.expected.dtype.kind != "f"

    def find_violations(self, limits: FidelityLimits, may_hold_logits: bool = False) -> Iterator[str]:
        """Describe each violation. `may_hold_logits` also applies the class limits to short vectors."""
        if not self.expected.size:
            return
        if not self.is_discrete:
            yield from self._find_value_violations(limits)
        if self.task == "embedding":
            yield from self._find_cosine_violations(limits)
        is_short_vector = self.expected.ndim <= 2 and self.expected[:1].size <= LARGE_CLASS_COUNT
        may_hold_logits &= is_short_vector and self.task == "tensor" and self.rows_per_sample == 1
        if self.is_discrete or self.kind != "values" or may_hold_logits:
            yield from self._find_class_violations(limits)

    def _find_cosine_violations(self, limits: FidelityLimits) -> Iterator[str]:
        expected, actual = (x.reshape(len(x), -1).astype(np.float64) for x in (self.expected, self.actual))
        if self.is_centered and len(expected) >= MIN_CENTERING_ROWS:
            expected, actual = (x - expected.mean(axis=0) for x in (expected, actual))
        norms = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
        cosines = np.divide(np.vecdot(expected, actual), norms, out=np.ones(len(norms)), where=norms != 0)
        if not cosines.mean() >= limits.min_cosine:
            yield f"its mean cosine similarity is {cosines.mean():.3f}, below {limits.min_cosine:g}"

    def _find_value_violations(self, limits: FidelityLimits) -> Iterator[str]:
        pairs = [(self.expected, self.actual)]
        if self.kind == "logits" and np.isfinite(pairs[0]).all():
            pairs.append((self._to_probabilities(self.expected), self._to_probabilities(self.actual)))
        holds_values = self.kind == "values" and self.task != "embedding"
        min_sqnr_db = limits.min_sqnr_db if holds_values else limits.min_score_sqnr_db
        for expected, actual in pairs:
            signal = compute_signal_power(expected, self.is_centered)
            noise = compute_squared_errors(expected, actual).mean(axis=0, dtype=np.float64)
            if (sqnr_db := _to_decibels(signal.sum(), noise.sum())) < min_sqnr_db:
                yield f"its SQNR is {sqnr_db:.1f} dB, below {min_sqnr_db:g} dB"
            elif holds_values:
                yield from _find_channel_violations(signal, noise, limits.min_channel_sqnr_db)

    @cached_property
    def _has_independent_labels(self) -> bool:
        """Without a task, probabilities that do not sum to 1 are independent too."""
        if self.task != "tensor" or self.kind != "probabilities" or self.expected[0].size == 1:
            return self.task == "multi_label"
        return not np.allclose(self.expected.reshape(len(self.expected), -1).sum(axis=1), 1, atol=0.02)

    def _to_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        outputs = np.nan_to_num(outputs).reshape(len(outputs), -1)
        if self._has_independent_labels:
            return outputs if self.kind == "probabilities" else expit(outputs)
        return to_probabilities(outputs, "logits" if self.kind == "values" else self.kind)

    def _count_changes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return whether each prediction changes, and each class with its predictions and lost ones."""
        if self.is_discrete:
            classes, indices = np.unique(self.expected.ravel(), return_inverse=True)
            is_changed = (self.expected != self.actual).ravel()
            return is_changed, classes, np.bincount(indices), np.bincount(indices, is_changed)
        scores, actual_scores = map(self._to_probabilities, (self.expected, self.actual))
        classes = np.arange(scores.shape[1])
        if self._has_independent_labels:
            is_counted = np.abs(2 * scores - 1) >= self.min_margin
            is_changed, is_positive = (scores > 0.5) != (actual_scores > 0.5), is_counted & (scores > 0.5)
            return is_changed[is_counted], classes, is_positive.sum(0), (is_positive & is_changed).sum(0)
        is_counted = np.diff(np.partition(scores, -2, axis=1)[:, -2:])[:, 0] >= self.min_margin
        expected, actual = (x.argmax(axis=1)[is_counted] for x in (scores, actual_scores))
        counts, changed_counts = (np.bincount(expected, x, len(classes)) for x in (None, expected != actual))
        return expected != actual, classes, counts, changed_counts

    def _find_class_violations(self, limits: FidelityLimits) -> Iterator[str]:
        is_changed, classes, counts, changed_counts = self._count_changes()
        max_fraction = limits.max_disagreement * (2 if len(classes) > LARGE_CLASS_COUNT else 1)
        weight = self.rows_per_sample**-0.5
        if _compute_p_values(is_changed.sum() * weight, len(is_changed) * weight, max_fraction) < 0.05:
            yield f"it changes {is_changed.mean():.1%} of the predictions, above {max_fraction:.0%}"
        p_values = _compute_p_values(changed_counts * weight, counts * weight, limits.max_class_disagreement)
        if p_values[worst := p_values.argmin()] * np.count_nonzero(counts) < 0.02 and changed_counts[worst]:
            yield (
                f"it changes {changed_counts[worst]:.0f} of the {counts[worst]} predictions of class "
                f"{classes[worst]}, above {limits.max_class_disagreement:.0%}"
            )


def find_selection_violations(matches: RowMatches, limits: FidelityLimits) -> Iterator[str]:
    max_fraction = limits.max_unmatched_fraction
    if _compute_p_values(matches.unmatched_count / 2, matches.row_count / 2, max_fraction) < 0.05:
        yield f"{matches.unmatched_fraction:.1%} of its rows are unmatched, above {max_fraction:.0%}"
    if (sqnr_db := _to_decibels(1, matches.mean_squared_error)) < limits.min_sqnr_db:
        yield f"the SQNR of its matched rows is {sqnr_db:.1f} dB, below {limits.min_sqnr_db:g} dB"


def stack_output(
    spec: OutputSpec, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the batches of an output, which have the model's layout.

    Class scores, embeddings and outputs of a dynamic size get one row per position, and other outputs one
    per sample.
    """
    has_vectors = not spec.is_discrete and (spec.kind != "values" or spec.task == "embedding")

    def to_rows(batch: np.ndarray) -> np.ndarray:
        batch = batch if spec.is_batched else batch[None]
        if not (has_vectors or spec.dynamic_axes):
            return batch
        return spec.to_channels_last(batch).reshape(-1, spec.column_count)

    return stack_batches(list(map(to_rows, expected)), list(map(to_rows, actual)))


def stack_batches(
    expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate one output's batches. Where its size depends on the data, flatten and pad with zeros."""
    pairs = [
        (np.atleast_1d(first), np.atleast_1d(second)) for first, second in zip(expected, actual, strict=True)
    ]
    if any(
        first.shape != second.shape or first.shape[1:] != pairs[0][0].shape[1:] for first, second in pairs
    ):
        pairs = list(starmap(_pad_to_equal_size, pairs))
    return np.concatenate([first for first, _ in pairs]), np.concatenate([second for _, second in pairs])


def compute_signal_power(values: np.ndarray, is_centered: bool = True) -> np.ndarray:
    """Return each element's variance over axis 0, or its mean square if that is zero or not `is_centered`."""
    finite = np.nan_to_num(values, posinf=0, neginf=0).astype(np.promote_types(values.dtype, np.float32))
    if is_centered:
        axis = 0 if len(values) >= MIN_CENTERING_ROWS else None
        mean = finite.mean(axis=axis, dtype=np.float64).astype(finite.dtype)
        if (variance := np.square(finite - mean).mean(axis=0, dtype=np.float64)).any():
            return variance
    return np.square(finite).mean(axis=0, dtype=np.float64)


def average_by_channel(values: np.ndarray, axis: int) -> np.ndarray:
    return values.mean(axis=tuple(other for other in range(values.ndim) if other != axis), keepdims=True)


def compute_squared_errors(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Equal infinities and NaNs have no error. Any other non-finite difference is an infinite one."""
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.square(np.subtract(expected, actual, dtype=np.promote_types(expected.dtype, np.float32)))
    errors[np.isnan(errors)] = np.inf
    errors[(expected == actual) | (np.isnan(expected) & np.isnan(actual))] = 0
    return errors


def _find_channel_violations(signal: np.ndarray, noise: np.ndarray, min_sqnr_db: float) -> Iterator[str]:
    for axis, length in enumerate(signal.shape):
        channel_signal, channel_noise = (average_by_channel(power, axis).ravel() for power in (signal, noise))
        sqnr_db = np.where(channel_signal > 0, _to_decibels(channel_signal, channel_noise), np.inf)
        rank, threshold_db = (
            (0, min_sqnr_db) if length <= MAX_NARROW_AXIS else (length // 10, min_sqnr_db / 2)
        )
        if sqnr_db[channel := np.argsort(sqnr_db)[rank]] < threshold_db:
            yield (
                f"index {channel} of its axis {axis + 1} has an SQNR of {sqnr_db[channel]:.1f} dB, "
                f"below {threshold_db:g} dB"
            )


def _to_decibels(signal: np.ndarray | float, noise: np.ndarray | float) -> np.ndarray:
    return np.where(noise > 0, 10 * (np.log10(signal + 1e-60) - np.log10(noise + 1e-60)), np.inf)


def _compute_p_values(
    counts: np.ndarray | float, trial_counts: np.ndarray | float, rate: float
) -> np.ndarray:
    """Return the binomial probability of at least `counts` events, so that chance alone is no violation."""
    return bdtrc(np.floor(counts) - 1, np.ceil(trial_counts).astype(np.int64), min(rate, 1))


def _pad_to_equal_size(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = max(first.size, second.size)
    return np.pad(first.ravel(), (0, size - first.size)), np.pad(second.ravel(), (0, size - second.size))
