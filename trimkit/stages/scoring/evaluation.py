"""Scores a file on the test split against its targets, its float parent and its baseline."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.results import REFERENCE_METRICS
from trimkit.stages.scoring.custom_metric import PredictOutputs
from trimkit.stages.scoring.inference import OutputArrays, SplitScorer
from trimkit.stages.scoring.score_arrays import ScoreArrays, ScoreRecorder, get_complete_outputs
from trimkit.tasks.intermediate import is_intermediate_output
from trimkit.tasks.statistics import has_positions
from trimkit.tasks.summary import select_worst_metrics

type MetricValues = dict[str, Any]


@dataclass
class Evaluation:
    """What one file measured on its own. Without data, it has only `custom`."""

    scorer: SplitScorer | None = None
    predict_outputs: PredictOutputs | None = None
    output_metrics: list[MetricValues] = field(default_factory=list)
    arrays: ScoreArrays = field(default_factory=dict)
    custom: float | None = None

    @property
    def has_all_targets(self) -> bool:
        return self.scorer is not None and None not in self.scorer.target_keys

    def get_outputs(self, indices: np.ndarray, start: int) -> OutputArrays:
        """Return the outputs of the batch at offset `start`. Large ones were not kept, and are recomputed."""
        assert self.scorer and self.predict_outputs
        if outputs := get_complete_outputs(self.arrays, len(self.output_metrics)):
            return [output[start : start + len(indices)] for output in outputs]
        return self.scorer.predict_batch(self.predict_outputs, self.scorer.split.load_batch(indices))


def evaluate_outputs(scorer: SplitScorer, predict_outputs: PredictOutputs) -> Evaluation:
    """Run the file on every sample, and score each output against its targets."""
    if not scorer.sample_count:
        raise InputError("the data has no test samples; see `data.split.test`")
    accumulators, recorder, done_count = (
        scorer.create_accumulators(is_detailed=True),
        ScoreRecorder(scorer),
        0,
    )
    has_targets = any(key is not None for key in scorer.target_keys)
    for indices, batch in scorer.iter_batches():
        progress.report_progress(done_count, scorer.sample_count)
        outputs, targets = scorer.predict_batch(predict_outputs, batch), scorer.load_targets(indices)
        for accumulator, output, target in zip(accumulators, outputs, targets, strict=True):
            if target is not None:
                accumulator.update(output, target, scorer.load_weights(indices))
        recorder.add_batch(outputs, targets)
        done_count += len(indices)
        if not (has_targets or recorder.is_recording):
            break
    metrics = [accumulator.compute() for accumulator in accumulators]
    return Evaluation(scorer, predict_outputs, metrics, recorder.get_arrays())


def summarize_evaluation(
    candidate: Evaluation,
    baseline: Evaluation | None,
    reference: Evaluation | None,
    is_baseline: bool = False,
) -> dict[str, Any]:
    """Return an artifact's `metrics`, `outputs` and `primary_metric`.

    `drop` and `lost_classes` refer to `baseline`, and `REFERENCE_METRICS` to `reference`.
    """
    outputs: dict[str, MetricValues] = {}
    primary_metric = None
    if scorer := candidate.scorer:
        references = [other for other in (baseline, None if reference is baseline else reference) if other]
        comparisons = _compare_outputs(candidate, references)
        for index, spec in enumerate(scorer.signature.outputs):
            name = scorer.primary_metrics[index]
            metrics: MetricValues = {
                "task": spec.task,
                "primary_metric": name,
                **candidate.output_metrics[index],
            }
            if reference:
                metrics |= {
                    key: value for key, value in comparisons[-1][index].items() if key in REFERENCE_METRICS
                }
            if comparisons and "lost_classes" in comparisons[0][index]:
                metrics["lost_classes"] = comparisons[0][index]["lost_classes"]
            if is_intermediate_output(spec, scorer.signature):
                metrics["is_intermediate"] = True
            elif baseline and name in REFERENCE_METRICS:
                metrics["drop"] = _compute_drop(1, comparisons[0][index].get(name))
            elif baseline:
                metrics["drop"] = _compute_drop(
                    _get_output_metrics(baseline, candidate)[index].get(name), metrics.get(name)
                )
            elif is_baseline:
                metrics["drop"] = (
                    0.0 if name in REFERENCE_METRICS else _compute_drop(*[metrics.get(name)] * 2)
                )
            outputs[spec.name] = metrics
        primary_metric = min(scorer.primary_metrics, key=REFERENCE_METRICS.__contains__)
    metrics = select_worst_metrics(outputs.values())
    if candidate.custom is not None:
        baseline_value = baseline.custom if baseline else candidate.custom if is_baseline else None
        metrics |= {"custom": candidate.custom, "drop": _compute_drop(baseline_value, candidate.custom)}
        primary_metric = "custom"
    return {"metrics": metrics, "outputs": outputs, "primary_metric": primary_metric}


def _compute_drop(baseline_value: float | None, value: float | None) -> float | None:
    return None if baseline_value is None or value is None else 100 * (baseline_value - value)


def find_output_order(reference: Evaluation, candidate: Evaluation) -> list[int]:
    """Return the index in `reference` of each of `candidate`'s outputs: by name, or else by position."""
    assert reference.scorer and candidate.scorer
    expected, actual = (
        [spec.name for spec in scorer.signature.outputs] for scorer in (reference.scorer, candidate.scorer)
    )
    return list(map(expected.index, actual) if set(expected) == set(actual) else range(len(actual)))


def _get_output_metrics(reference: Evaluation, candidate: Evaluation) -> list[MetricValues]:
    return [reference.output_metrics[index] for index in find_output_order(reference, candidate)]


def _compare_outputs(candidate: Evaluation, references: list[Evaluation]) -> list[list[MetricValues]]:
    """Return each output's metrics against each of `references`, in one pass over the samples."""
    scorer, start = candidate.scorer, 0
    assert scorer
    accumulators = [scorer.create_accumulators(is_detailed=False) for _ in references]
    for indices in scorer.batch_indices if references else ():
        progress.report_progress(start, scorer.sample_count)
        outputs, targets = candidate.get_outputs(indices, start), scorer.load_targets(indices)
        for reference, reference_accumulators in zip(references, accumulators, strict=True):
            expected = reference.get_outputs(indices, start)
            for index, reference_index in enumerate(find_output_order(reference, candidate)):
                labels = targets[index] if scorer.signature.outputs[index].task == "classification" else None
                reference_accumulators[index].update(
                    outputs[index], labels, reference=expected[reference_index]
                )
        start += len(indices)
    return [[accumulator.compute() for accumulator in group] for group in accumulators]


def list_warnings(evaluation: Evaluation) -> list[str]:
    """Describe the outputs whose scores indicate a mistake in the data or the model."""
    if not (scorer := evaluation.scorer):
        return []
    warnings = []
    for index, spec in enumerate(scorer.signature.outputs):
        name, key = scorer.primary_metrics[index], scorer.target_keys[index]
        if key is None or (value := evaluation.output_metrics[index].get(name)) is None:
            continue
        prefix = f"for output '{spec.name}', " * (len(scorer.target_keys) > 1)
        if not math.isfinite(value):
            warnings.append(
                f"{prefix}the outputs on the test split contain NaN or infinity, so {name} was not measured."
            )
        elif name == "r2" and value <= 0:
            warnings.append(
                f"{prefix}an r2 of {value:.3g} is no better than the mean. Likely causes: inputs or "
                "targets in other units than the model's (see `data.preprocess`), or too little training."
            )
        elif name == "accuracy" and not has_positions(spec):
            chance = 1 / max(len(scorer.data.target_specs[key].names or ()), 1)
            standard_error = math.sqrt(chance * (1 - chance) / scorer.sample_count)
            if value <= chance + max(0.1 * (1 - chance), 2 * standard_error):
                warnings.append(
                    f"{prefix}an accuracy of {value:.1%} is near chance. Likely causes: inputs in the wrong "
                    "range (see `data.preprocess`; pixels start as 0 to 255), another class order "
                    "(`data.classes`), or too little training."
                )
    return warnings
