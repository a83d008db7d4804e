"""Recomputes from stored scores the metrics that version 0.2.0 lacked or defined differently."""

from collections.abc import Mapping, Sequence

import numpy as np

from trimkit.core.results import Metrics
from trimkit.core.signature import OutputSpec, TargetSpec
from trimkit.tasks import get_task


def measure_degradation(
    reference: Mapping[str, np.ndarray], candidate: Mapping[str, np.ndarray], classes: Sequence[str] | None
) -> Metrics:
    """Compare the contents of two scores.npz files of the same test split."""
    accumulator = get_task(OutputSpec(shape=reference["outputs"].shape[1:])).create_accumulator(None)
    accumulator.update(candidate["outputs"], reference=reference["outputs"])
    metrics: Metrics = {"sqnr_db": accumulator.compute().get("sqnr_db")}
    if "probabilities" in reference and "probabilities" in candidate:
        spec = OutputSpec(
            shape=reference["probabilities"].shape[1:], kind="probabilities", task="classification"
        )
        target = TargetSpec(kind="classes", shape=(), names=tuple(classes or ()))
        accumulator = get_task(spec).create_accumulator(target, is_detailed=False)
        accumulator.update(
            candidate["probabilities"], reference.get("labels"), reference=reference["probabilities"]
        )
        metrics["lost_classes"] = accumulator.compute().get("lost_classes")
    return metrics
