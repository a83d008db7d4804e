"""Checks a plan against the float model on the real runtime, on held-out samples outside the test split."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from trimkit.algorithms.metrics import fidelity
from trimkit.algorithms.metrics.fidelity import FidelityLimits, OutputComparison
from trimkit.algorithms.metrics.selection import match_rows
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.algorithms.quantization.plan_evaluator import BatchOutputs, compile_plan, run_plan
from trimkit.algorithms.quantization.planner import QuantizationPlanner
from trimkit.core.errors import RuntimeRejectionError
from trimkit.core.signature import InputArrays, Signature
from trimkit.data.dataset import Dataset
from trimkit.formats.session import predict_in_fixed_batches
from trimkit.options.jobs import QuantizeJobOptions
from trimkit.options.quantize import QuantizeOptions
from trimkit.stages.job import Job
from trimkit.stages.model_files import open_file
from trimkit.stages.quantize.calibration_data import (
    HELD_OUT_BUDGET,
    limit_sample_count,
    select_held_out_samples,
)
from trimkit.stages.samples import LazySamples
from trimkit.stages.scoring.validation import MetricDrop, ValidationScorer

MAX_QAT_DROP, MAX_LOW_BIT_QAT_DROP = 5, 25
"""Points of the primary metric that training may lose against the float parent without `max_drop`."""
MAX_OUTPUT_VALUES = 2**25
"""Bounds the memory for the held-out samples' outputs."""
SYNTHETIC_MIN_MARGIN = 0.2
"""Synthetic samples lie near class boundaries far more often than real ones."""


class AccuracyCheck:
    def __init__(
        self,
        job: Job[QuantizeJobOptions],
        planner: QuantizationPlanner,
        signature: Signature,
        options: QuantizeOptions,
        calibration: LazySamples,
        scorer: ValidationScorer | None = None,
    ) -> None:
        """`scorer` replaces the one for the job's `baseline`, so that several jobs score it only once."""
        self._job, self._executor, self._signature, self._options = job, planner.executor, signature, options
        data = Dataset.open(job.inputs["data"]) if "data" in job.inputs else None
        self._data, self._is_noise = data, data is None and options.data_free in (None, "noise")
        output_size = sum(self._executor.sizes.get(name, 0) for name in self._executor.graph.outputs)
        max_count = int(MAX_OUTPUT_VALUES // max(output_size, 1))
        if data:
            max_count = limit_sample_count(max_count, HELD_OUT_BUDGET, data, signature, self._executor.graph)
        self._samples = select_held_out_samples(data, signature, calibration, job.options.seed, max_count)
        self._chunks = self._executor.split_chunks(np.arange(len(self._samples)), self._samples)
        self._max_drop = options.max_drop
        if (
            self._max_drop is None
            and options.mode == "qat"
            and data
            and data.target_specs
            and data.validation
        ):
            self._max_drop = MAX_LOW_BIT_QAT_DROP if options.is_low_bit else MAX_QAT_DROP
        self._scorer = None if self._max_drop is None else scorer or self._create_scorer()

    def _create_scorer(self) -> ValidationScorer:
        data, baseline = self._data, open_file(self._job, self._job.inputs["baseline"])
        if data and not data.target_specs and not data.validation:
            data = copy.copy(data)  # Without targets, any sample can be compared with the baseline.
            data.validation = data.train
        return ValidationScorer(self._signature, data, baseline.predict_outputs, self._job.options.metric)

    @property
    def can_resolve_max_drop(self) -> bool:
        """Whether there are enough samples to prove `max_drop` for a plan that changes no prediction."""
        scorer = self._scorer if self._options.max_drop is not None else None
        return scorer is not None and self._is_proven(scorer.compute_drop(scorer.baseline_scores))

    def _is_proven(self, drop: MetricDrop) -> bool:
        return self._options.max_drop is not None and drop.points_with_margin <= self._options.max_drop

    def find_violations(self, plan: QuantizationPlan, requires_proof: bool = False) -> list[str]:
        """Describe each limit that `plan` violates. `requires_proof` tests the drop's upper bound."""
        batches = map(self._signature.to_model_layout, self._read_batches())
        try:
            outputs = run_plan(self._executor.graph, plan, batches, self._job.options.integer_io)
        except RuntimeRejectionError as error:
            return [str(error)]
        is_proven, specs = False, self._signature.outputs
        if self._scorer and self._max_drop is not None:
            drop = self._scorer.measure_drop(self._compile_plan(plan))
            is_proven = self._is_proven(drop)
            if not drop.points <= self._max_drop + 1e-9 or (requires_proof and not is_proven):
                limit_name = (
                    "the limit without `max_drop`" if self._options.max_drop is None else "`max_drop`"
                )
                output = f" of '{drop.output_name}'" if drop.output_name and len(specs) > 1 else ""
                return [
                    f"the validation metric{output} ({drop.metric}) drops by {drop.points:.1f} points, "
                    f"and {limit_name} is {self._max_drop:g}"
                ]
        limits = self._get_limits(is_proven)
        return [
            f"for the output '{spec.name}', {violation}" if len(specs) > 1 else violation
            for index, spec in enumerate(specs)
            for violation in self._find_output_violations(index, [batch[index] for batch in outputs], limits)
        ]

    def _compile_plan(self, plan: QuantizationPlan) -> Callable[[InputArrays], list[np.ndarray]]:
        graph, to_model_layout = self._executor.graph, self._signature.to_model_layout
        predict = compile_plan(graph, plan, self._job.options.integer_io)
        return lambda batch: predict_in_fixed_batches(predict, to_model_layout(batch), graph.batch_size)

    def _get_limits(self, is_proven: bool) -> FidelityLimits:
        """A proven `max_drop` replaces the overall limits, but not those per class or channel."""
        limits = fidelity.LOW_BIT_LIMITS if self._options.is_low_bit else FidelityLimits()
        if not is_proven or not (max_drop := self._options.max_drop):
            return limits
        channel_sqnr_db = -10 * math.log10(2 * max_drop / 100) if max_drop < 50 else -math.inf
        return replace(
            limits,
            min_sqnr_db=-math.inf,
            min_score_sqnr_db=-math.inf,
            min_channel_sqnr_db=min(limits.min_channel_sqnr_db, channel_sqnr_db),
            max_disagreement=1,
            max_class_disagreement=limits.max_class_disagreement + max_drop / 100,
            min_cosine=-1,
            max_unmatched_fraction=2 * limits.max_unmatched_fraction,
        )

    def _read_batches(self) -> Iterator[InputArrays]:
        return map(self._samples.take, self._chunks)

    @cached_property
    def _reference_outputs(self) -> BatchOutputs:
        # Training changes the float model, so QAT is compared with its own result.
        directory = self._job.inputs["float" if self._options.mode == "qat" else "parent"]
        return list(map(open_file(self._job, directory).predict_outputs, self._read_batches()))

    def _find_output_violations(
        self, index: int, batches: list[np.ndarray], limits: FidelityLimits
    ) -> Iterator[str]:
        spec, reference = self._signature.outputs[index], [x[index] for x in self._reference_outputs]
        if spec.is_selection:
            return fidelity.find_selection_violations(match_rows(spec, reference, batches), limits)
        expected, actual = fidelity.stack_output(spec, reference, batches)
        row_count = expected.size if spec.is_discrete else len(expected)
        comparison = OutputComparison(
            expected,
            actual,
            spec.kind,
            is_centered=not self._is_noise,
            min_margin=SYNTHETIC_MIN_MARGIN * (self._data is None),
            task=spec.task,
            rows_per_sample=max(row_count / sum(map(len, self._chunks)), 1),
        )
        return comparison.find_violations(limits, may_hold_logits=not self._options.full_integer)
