"""Estimates what the steps of a search cost, in multiples of the float file's inference time."""

import time
from collections.abc import Callable

import numpy as np

from trimkit.data.dataset import Dataset
from trimkit.formats.protocols import LoadedFile
from trimkit.stages.samples import LazySamples
from trimkit.stages.scoring.inference import SplitScorer

PROBE_SAMPLE_COUNT = 16
MIN_VALIDATION_COUNT, VALIDATION_TIME_FRACTION = 500, 0.03
REPORT_SECONDS, SECONDS_PER_BYTE, MAX_FINISHING_FRACTION = 20, 8e-8, 0.4
"""Starting the process and writing the report; and opening, compressing, hashing and copying files."""
QUANTIZATION_SECONDS, QUANTIZATION_PASS_COUNT, QUANTIZATION_SECONDS_PER_BYTE = 12, 15, 5e-8
MIN_QUANTIZATION_FRACTION = 0.05
"""Of all the time. Reserving too much costs little, and too little loses the quantized file."""
TRAINING_PASS_COUNT = 5
"""The teacher's forward pass, and the student's forward and backward passes in a framework."""


class TimeBudget:
    def __init__(self, seconds: float, file: LoadedFile, file_bytes: int, data: Dataset) -> None:
        start_time, self._file, self._file_bytes = time.monotonic(), file, file_bytes
        split = data.train
        scorer = SplitScorer(file.signature, data, split, split.sample_indices(PROBE_SAMPLE_COUNT, 0))
        self.sample_seconds = _measure_sample_seconds(
            lambda indices: scorer.predict_batch(file.predict_outputs, split.load_batch(indices)),
            scorer.batch_indices,
        )
        test_seconds = self.sample_seconds * len(data.test)
        finishing_seconds = REPORT_SECONDS + SECONDS_PER_BYTE * file_bytes + test_seconds
        self.total_seconds = seconds - min(finishing_seconds, MAX_FINISHING_FRACTION * seconds)
        self.deadline = start_time + self.total_seconds
        """It leaves time to evaluate the selected file and to write the report."""

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def max_validation_count(self) -> int:
        affordable_count = VALIDATION_TIME_FRACTION * self.total_seconds / self.sample_seconds
        return max(int(affordable_count), MIN_VALIDATION_COUNT)

    @property
    def max_training_count(self) -> float:
        """The samples that fine-tuning would process if it had all the time."""
        return self.total_seconds / (TRAINING_PASS_COUNT * self.sample_seconds)

    def estimate_quantization_seconds(self, calibration: LazySamples) -> float:
        groups = calibration.group_by_size(np.arange(min(len(calibration), PROBE_SAMPLE_COUNT)))
        if self._file.signature.requires_single_samples:
            groups = list(np.concatenate(groups)[:, None])
        sample_seconds = _measure_sample_seconds(
            lambda indices: self._file.predict_outputs(calibration.take(indices)), groups
        )
        seconds = (
            QUANTIZATION_SECONDS
            + QUANTIZATION_PASS_COUNT * len(calibration) * sample_seconds
            + QUANTIZATION_SECONDS_PER_BYTE * self._file_bytes
        )
        return max(seconds, MIN_QUANTIZATION_FRACTION * self.total_seconds)


def _measure_sample_seconds(predict: Callable[[np.ndarray], object], batches: list[np.ndarray]) -> float:
    """`predict` takes each of `batches`, which hold sample indices."""
    durations = []
    for _ in range(2):  # The first pass allocates the runtime's buffers.
        start_time = time.perf_counter()
        for indices in batches:
            predict(indices)
        durations.append(time.perf_counter() - start_time)
    return max(min(durations), 1e-9) / max(sum(map(len, batches)), 1)
