"""Aligns the labels with a trained source model's outputs, and rejects a model that does not fit them."""

import json
from functools import partial

import numpy as np

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.metrics.label_checks import LabeledPredictions
from trimkit.core.errors import InputError
from trimkit.data.dataset import Dataset
from trimkit.data.output_indices import align_labels
from trimkit.options.jobs import LabelsJobOptions
from trimkit.stages.job import Job
from trimkit.stages.scoring.inference import SplitScorer
from trimkit.tasks import get_task, match_targets, require_all_classes
from trimkit.tasks.statistics import has_positions

SAMPLE_COUNT = 2048
LARGE_SAMPLE_BYTES = 10_000
SCREENING_SAMPLE_COUNT = 128
"""Large samples and text are slow, so `SAMPLE_COUNT` are evaluated only if these indicate a mismatch."""
SCREENING_Z_SCORE = 1


def run(job: Job[LabelsJobOptions]) -> None:
    model = job.load_model()
    data = align_labels(job.inputs["data"], job.output_directory, model.signature)
    for spec in model.signature.outputs if len(model.signature.outputs) == 1 else ():
        # A data-free recipe resolves the task without this data.
        target = next(iter(data.target_specs.values()), None)
        if target and target.kind == "classes" and not has_positions(spec):
            get_task(spec).validate(target)
    require_all_classes(model.signature, data.target_specs, data.class_names)
    if not (job.options.should_check_predictions and len(data.train)):
        return
    for index, key in enumerate(match_targets(model.signature, data.target_specs)):
        spec = model.signature.outputs[index]
        if (
            key is not None
            and spec.task == "classification"
            and not (has_positions(spec) or spec.is_discrete)
        ):
            _check_predictions(model, index, data, key, job.options.is_fine_tuned)


def _check_predictions(
    model: FloatModel, output_index: int, data: Dataset, key: str, is_fine_tuned: bool
) -> None:
    classes = data.target_specs[key].names or ()
    predict_sample = partial(_predict_stratified_sample, model, output_index, data, key)
    if data.train.nbytes_per_sample > LARGE_SAMPLE_BYTES or data.preprocessing.text:
        screening = predict_sample(SCREENING_SAMPLE_COUNT)
        order = screening.find_output_order(SCREENING_Z_SCORE)
        if order is None and not screening.is_no_better_than_constant():
            return
    predictions = predict_sample(SAMPLE_COUNT)
    prefix = f"for output '{model.signature.outputs[output_index].name}', " * (
        len(model.signature.outputs) > 1
    )
    if not np.isfinite(predictions.probabilities).all():
        return  # The convert stage reports non-finite outputs.
    if (order := predictions.find_output_order()) is not None:
        ordered_classes = json.dumps([classes[index] for index in order], ensure_ascii=False)
        raise InputError(
            f"{prefix}the class order of the data does not match the model's outputs: the float model's "
            f"accuracy is {predictions.accuracy:.1%}, and its errors are a permutation of the classes. "
            f"Set `data.classes` to the order that its predictions indicate: {ordered_classes}"
        )
    if not is_fine_tuned and predictions.is_no_better_than_constant():
        frequencies = predictions.class_frequencies
        raise InputError(
            f"{prefix}the float model is no better than a constant: its accuracy is "
            f"{predictions.accuracy:.1%} and its AUC {predictions.mean_auc:.2f}, "
            "while always predicting the majority class "
            f"'{classes[frequencies.argmax()]}' gives {frequencies.max():.1%}. Check that its weights "
            "are loaded, and that the data matches its training: the column order, `data.classes` "
            "and the input range (`data.preprocess`: `scale`, or `normalize` with the training mean and std; "
            "pixels start as 0 to 255). If the model is not a classifier, set `task`."
        )


def _predict_stratified_sample(
    model: FloatModel, output_index: int, data: Dataset, key: str, sample_count: int
) -> LabeledPredictions:
    """Run `model` on up to `sample_count` training samples, with equally many per class where possible."""
    split = data.train
    labels = split.labels
    if labels is None:  # Other targets may be large.
        labels = np.concatenate(
            [split.load_targets(rows)[key].ravel() for rows in split.iter_batch_indices(64)]
        )
    shuffled = split.sample_indices(len(split), seed=0)
    shuffled = shuffled[labels[shuffled] >= 0]
    class_counts = np.bincount(labels[shuffled], minlength=len(data.target_specs[key].names or ()))
    ranks = np.empty(len(shuffled), int)
    class_starts = np.repeat(class_counts.cumsum() - class_counts, class_counts)
    ranks[np.argsort(labels[shuffled], kind="stable")] = np.arange(len(shuffled)) - class_starts
    scorer = SplitScorer(
        model.signature, data, split, shuffled[np.argsort(ranks, kind="stable")[:sample_count]]
    )
    outputs = [
        scorer.predict_batch(model.predict_outputs, batch)[output_index] for _, batch in scorer.iter_batches()
    ]
    probabilities = get_task(model.signature.outputs[output_index]).decode_outputs(np.concatenate(outputs))
    return LabeledPredictions(
        probabilities.reshape(len(probabilities), -1),
        labels[np.concatenate(scorer.batch_indices)],
        class_counts / len(shuffled),
    )
