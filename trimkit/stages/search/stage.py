"""Screens pruning levels on float files, quantizes the finalists, and exports the fastest passing file."""

import json
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from trimkit.core import progress
from trimkit.core.deadline import DeadlineExceeded, enforce_deadline
from trimkit.core.errors import StageError, summarize_error
from trimkit.core.targets import MICRO_TARGETS
from trimkit.data.dataset import Dataset
from trimkit.options.jobs import SearchJobOptions
from trimkit.stages import export
from trimkit.stages.job import Job
from trimkit.stages.model_files import find_model_path, open_file, open_graph
from trimkit.stages.quantize import stage as quantize
from trimkit.stages.scoring.validation import ValidationScorer
from trimkit.stages.search.accuracy_budget import AccuracyBudget
from trimkit.stages.search.candidates import Candidate, describe_candidates, select_fastest, time_candidates
from trimkit.stages.search.pruners import DistillingPruner, FileRefitPruner, Pruner, create_subjob
from trimkit.stages.search.screening import Screening
from trimkit.stages.search.time_budget import TimeBudget

MIN_TRAINING_COUNT = 20_000
"""With time for fewer training samples, distillation recovers less than it costs in trials."""
FIRST_RESERVED_COUNT, SECOND_RESERVED_COUNT, MAX_RESERVED_FRACTION = 2, 1.2, 0.3
"""The quantizations that each round of screening leaves time for, within this fraction of all the time."""
SLOW_QUANTIZATION_FRACTION = 0.45
"""If quantizing takes more of the time, it precedes pruning."""
BACKOFF_RATIO, MAX_FINALIST_COUNT = 1.15, 5
MAX_CLEAR_FRACTION = 0.7
"""A quantized file that keeps more of the computation may be slower than the unpruned one."""


def run(job: Job[SearchJobOptions]) -> None:
    with tempfile.TemporaryDirectory(dir=job.scratch_directory, ignore_cleanup_errors=True) as directory:
        search = _Search(replace(job, scratch_directory=Path(directory)))
        search.create_candidates()
        search.export_fastest()


class _Search:
    def __init__(self, job: Job[SearchJobOptions]) -> None:
        self._job, self._options, self._data = job, job.options, Dataset.open(job.inputs["data"])
        self._source, baseline = Candidate(job.inputs["float"]), open_file(job, job.inputs["baseline"])
        self._signature, self._candidates = baseline.signature, [self._source]
        baseline_bytes = find_model_path(job.inputs["baseline"]).stat().st_size
        self._time = TimeBudget(job.options.timeout_seconds, baseline, baseline_bytes, self._data)
        stage, graph = job.options.stage, open_graph(job, job.inputs["float"])
        samples = quantize.load_calibration_samples(job, stage, self._signature, graph)
        self._quantization_seconds = self._time.estimate_quantization_seconds(samples)
        """Of the unpruned model. The first quantization replaces this estimate."""
        self._allows_float = not (stage.full_integer or job.options.export.integer_io)
        self._baseline = baseline
        self._accuracy: AccuracyBudget | None = None
        self._quantized: dict[Candidate, Candidate | None] = {}
        """By float candidate. None if quantizing it failed."""
        self._is_prunable, self._is_time_limited = True, False

    def create_candidates(self) -> None:
        with self._limit_time(reserved_seconds=0):
            self._search_within_deadline()
        if self._is_time_limited:
            progress.add_note("The search reached its time limit. More `minutes` may find a faster file.")
        if not self._list_eligible():
            self._quantize_candidate(self._source)

    @contextmanager
    def _limit_time(self, reserved_seconds: float) -> Iterator[None]:
        with enforce_deadline(self._time.deadline - reserved_seconds):
            try:
                yield
            except DeadlineExceeded:
                self._is_time_limited = True
                raise

    def _search_within_deadline(self) -> None:
        if obstacle := self._create_accuracy_budget():
            progress.add_note(f"Nothing is pruned: {obstacle}.")
            self._is_prunable = False
        if self._quantization_seconds > SLOW_QUANTIZATION_FRACTION * self._time.total_seconds:
            self._quantize_candidate(self._source)  # There may be time for nothing else.
        finalist = None
        if self._is_prunable and (screening := self._screen_pruners()):
            finalist = self._quantize_finalists(screening)
            if finalist and finalist is screening.list_passing_candidates()[0]:
                with _record_error([]):
                    self._run_trials(screening, SECOND_RESERVED_COUNT)
                finalist = self._quantize_finalists(screening, finalist.kept_fraction) or finalist
        quantized = self._quantized[finalist] if finalist else None
        has_fallback = quantized is not None and quantized.precision != self._options.stage.precision
        if not quantized or has_fallback or quantized.kept_fraction > MAX_CLEAR_FRACTION:
            self._quantize_candidate(self._source)

    def _create_accuracy_budget(self) -> str | None:
        """Return the reason if the validation split cannot admit any pruning."""
        options, data, max_drop = self._options, self._data, self._options.stage.max_drop or 0
        if not (len(data.validation) or options.metric):
            return "the validation split is empty"
        max_count = self._time.max_validation_count
        scorer = ValidationScorer(
            self._signature, data, self._baseline.predict_outputs, options.metric, max_count, True
        )
        self._accuracy = accuracy = AccuracyBudget(scorer, max_drop, options.is_externally_trained)
        if self._job.inputs["baseline"] == self._source.directory:
            self._source.usage = accuracy.baseline_usage
        else:
            self._score_candidate(self._source)
        if not max_drop:
            return "`max_drop` is 0"
        if accuracy.baseline_usage.fraction >= 1:
            return (
                f"{min(len(data.validation), max_count)} validation samples are too few to measure a drop of "
                f"{max_drop:g} points. Raise `max_drop`, or `data.split.validation`"
            )
        return self._source.rejection and f"the input model already fails, since {self._source.rejection}"

    def _score_candidate(self, candidate: Candidate) -> None:
        if self._accuracy:
            file = open_file(self._job, candidate.directory)
            candidate.usage = self._accuracy.measure_usage(file.predict_outputs)
            candidate.rejection = candidate.usage.violation

    def _list_pruner_types(self) -> list[Callable[[Job[SearchJobOptions]], Pruner]]:
        min_count = max(MIN_TRAINING_COUNT, 2 * len(self._data.validation))
        has_time = self._options.has_gpu or self._time.max_training_count >= min_count
        can_distill = self._job.adapter.can_train and not self._signature.transformer_width and has_time
        return [DistillingPruner, FileRefitPruner] if can_distill else [FileRefitPruner]

    def _add_pruned_candidate(self, candidate: Candidate) -> None:
        self._score_candidate(candidate)
        self._candidates.append(candidate)

    def _screen_pruners(self) -> Screening | None:
        """Return the trials of the first pruner that makes a float file within the accuracy budget."""
        errors: list[str] = []
        for pruner_type in self._list_pruner_types():
            screening = None
            with _record_error(errors):
                with self._limit_time(self._get_reserved_seconds(1, FIRST_RESERVED_COUNT)):
                    progress.report_progress(0, 1, "analyzing the model")
                    screening = Screening(pruner_type(self._job), self._source, self._add_pruned_candidate)
                if screening:
                    self._run_trials(screening, FIRST_RESERVED_COUNT)
            if screening and screening.list_passing_candidates():
                return screening
        if errors and not (self._is_time_limited or any(x.method for x in self._candidates)):
            progress.add_note(f"The model cannot be pruned, so it is only quantized: {errors[-1]}")
            self._is_prunable = False
        return None

    def _get_reserved_seconds(self, kept_fraction: float, quantization_count: float) -> float:
        seconds = self._quantization_seconds * _get_relative_cost(kept_fraction)
        return max(
            min(quantization_count * seconds, MAX_RESERVED_FRACTION * self._time.total_seconds), seconds
        )

    def _run_trials(self, screening: Screening, quantization_count: float) -> None:
        """Leave time for `quantization_count` quantizations, or for one if a trial overruns."""
        while not screening.is_complete:
            fraction = min((x.kept_fraction for x in screening.list_passing_candidates()), default=1)
            seconds = self._time.remaining_seconds - self._get_reserved_seconds(fraction, quantization_count)
            if seconds <= screening.trial_seconds:
                self._is_time_limited = True
                return
            with self._limit_time(self._get_reserved_seconds(fraction, 1)):
                screening.run_next_trial(seconds)

    def _quantize_finalists(self, screening: Screening, max_fraction: float = 1) -> Candidate | None:
        """Return the most pruned float file whose quantized file passes too, or is no faster."""
        for _ in range(MAX_FINALIST_COUNT):
            floats = (x for x in screening.list_passing_candidates() if x.kept_fraction < max_fraction)
            if not (pending := [x for x in floats if x not in self._quantized]):
                return None
            finalist = pending[0]
            if quantized := self._quantize_candidate(finalist):
                time_candidates(self._job, [finalist, quantized])
                is_float_faster = self._allows_float and finalist.latency_ms <= quantized.latency_ms
                if is_float_faster or not quantized.rejection:
                    return finalist
            fraction = BACKOFF_RATIO * finalist.kept_fraction
            next_fraction = pending[1].kept_fraction if pending[1:] else max_fraction
            seconds = self._time.remaining_seconds - self._get_reserved_seconds(
                fraction, SECOND_RESERVED_COUNT
            )
            if next_fraction > BACKOFF_RATIO * fraction and seconds > screening.trial_seconds:
                with _record_error([]):
                    screening.run_trial(fraction, screening.trial_seconds)
        return None

    def _quantize_candidate(self, parent: Candidate) -> Candidate | None:
        """Return None if no plan passes, unless that leaves no file to select."""
        if parent not in self._quantized:
            try:
                self._quantized[parent] = self._create_quantized_file(parent)
            except StageError:
                if parent is self._source and not any(x.method for x in self._list_eligible()):
                    raise
                traceback.print_exc()
                self._quantized[parent] = None
        return self._quantized[parent]

    def _create_quantized_file(self, parent: Candidate) -> Candidate:
        job, start_time = self._job, time.monotonic()
        inputs = {"float": parent.directory, "parent": parent.directory, "baseline": job.inputs["baseline"]}
        has_time = self._time.remaining_seconds > self._get_reserved_seconds(parent.kept_fraction, 1)
        stage = job.options.stage if has_time else job.options.stage.model_copy(update={"effort": "fast"})
        plan_job = create_subjob(job, job.options.model_copy(update={"stage": stage}), **inputs)
        export_job = create_subjob(job, job.options.export, **inputs, plan=plan_job.output_directory)
        with progress.collect_notes(f"quantizing at {parent.kept_fraction:.0%}: ") as notes:
            quantize.run(plan_job, self._accuracy.scorer if self._accuracy else None)
            export.run(export_job)
        candidate = replace(
            parent,
            directory=export_job.output_directory,
            plan_directory=plan_job.output_directory,
            precision=json.loads((plan_job.output_directory / "precision.json").read_bytes()),
            notes=[*parent.notes, *notes],
            usage=None,
            rejection="the time limit prevented its validation" if parent.method else None,
        )
        self._candidates.append(candidate)
        self._score_candidate(candidate)
        if not parent.method:  # The quantize stage's fidelity limits replace the margin.
            candidate.rejection = None
        if has_time:
            duration = time.monotonic() - start_time
            self._quantization_seconds = duration / _get_relative_cost(parent.kept_fraction)
        return candidate

    def _list_eligible(self) -> list[Candidate]:
        is_unscored = self._source.usage is None and self._source.directory != self._job.inputs["baseline"]
        return [
            candidate
            for candidate in self._candidates
            if not candidate.rejection
            and (candidate.plan_directory or self._allows_float)
            and not (candidate is self._source and is_unscored)
        ]

    def export_fastest(self) -> None:
        job, eligible = self._job, self._list_eligible()
        progress.report_progress(0, 1, "timing the candidates")
        time_candidates(job, self._candidates)
        if not self._is_prunable:
            eligible = [candidate for candidate in eligible if candidate.plan_directory] or eligible
        selected = select_fastest(eligible, job.options.target not in MICRO_TARGETS)
        if selected.plan_directory:
            shutil.copytree(selected.directory, job.output_directory, dirs_exist_ok=True)
            for name in quantize.SUMMARY_FILE_NAMES:
                shutil.copy(selected.plan_directory / name, job.output_directory)
        else:
            export_job = create_subjob(job, job.options.export, float=selected.directory)
            export.run(replace(export_job, output_directory=job.output_directory))
        job.write_json("history.json", selected.history)
        job.write_json("candidates.json", describe_candidates(self._candidates, selected))
        for note in [*selected.notes, _describe_selection(selected, len(self._candidates))]:
            progress.add_note(note)


def _get_relative_cost(kept_fraction: float) -> float:
    """Return the time to quantize a pruned model, as a fraction of that for the unpruned one."""
    return 0.3 + 0.7 * kept_fraction


@contextmanager
def _record_error(errors: list[str]) -> Iterator[None]:
    """Tracing and converting an unusual model can raise any exception, and quantization may still work."""
    try:
        yield
    except OSError, MemoryError:
        raise
    except Exception as error:
        traceback.print_exc()
        errors.append(summarize_error(error))


def _describe_selection(selected: Candidate, candidate_count: int) -> str:
    pruning = f"keeps {selected.kept_fraction:.0%} of the computation" if selected.method else "is not pruned"
    drop = f" Its validation drop is {selected.usage.drop:z.2f} points." if selected.usage else ""
    return f"Of {candidate_count} candidates, the selected one ({selected.precision}) {pruning}.{drop}"
