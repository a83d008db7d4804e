"""The prune stage: a fixed amount, the maximum within `max_drop`, or the minimum for `target_bytes`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.bisection import find_first_passing
from trimkit.algorithms.pruning.channel_allocation import DEFAULT_SETTINGS
from trimkit.algorithms.pruning.channel_analysis import NoPrunableChannelsError
from trimkit.algorithms.pruning.graph_cost import CostUnit
from trimkit.algorithms.training.schedules import TrainingPurpose
from trimkit.core import progress
from trimkit.core.errors import InputError, StageError
from trimkit.core.results import EpochRecord
from trimkit.data.dataset import Dataset
from trimkit.options.jobs import PruneJobOptions
from trimkit.options.training import DEFAULT_PRUNING_FRACTION, PruneOptions
from trimkit.stages.job import Job
from trimkit.stages.prune.channels import ChannelPruner
from trimkit.stages.prune.file_samples import MIN_SAMPLE_COUNT
from trimkit.stages.prune.magnitude import prune_by_magnitude
from trimkit.stages.prune.model_pruners import FileModelPruner, TransformerPruner
from trimkit.stages.prune.refit import load_prunable_model
from trimkit.stages.train.loop import is_pruned, load_training_data, save_trained_model, train_model

PruningResult = tuple[FloatModel, list[EpochRecord]]

DROP_SEARCH_FRACTIONS = (0.02, 0.05, 0.08, 0.12, 0.16, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
"""The kept fractions that the `max_drop` search tries. There are few, because each trial trains."""
SIZE_SEARCH_FRACTIONS = tuple(np.geomspace(0.98, 0.005, 127).round(4).tolist())
UNIT_NAMES = {"weights": "weights", "macs": "multiply-accumulates", "latency": "estimated latency"}


class PruningMethod(Protocol):
    def list_amounts(self, fractions: Sequence[float]) -> list[Any]:
        """Return the distinct pruning amounts that keep `fractions` of the model."""

    def prune_model(self, amount: Any, fine_tune: bool = True) -> PruningResult:
        """Prune a fresh copy. If `fine_tune` is False, only its size must be correct."""

    def describe_amount(self, amount: Any) -> str: ...


def run(job: Job[PruneJobOptions]) -> None:
    options = job.options.stage
    is_sparse = options.method == "magnitude"
    if options.epochs != 0 and job.adapter.can_train:
        load_training_data(job, job.load_model())
    method: PruningMethod = _MagnitudeMethod(job, options) if is_sparse else _ChannelMethod(job, options)
    if options.max_drop is not None:
        model, history = _search_max_drop(job, method, options.max_drop)
    elif options.target_bytes is not None:
        model, history = _search_target_bytes(job, method, options.target_bytes)
    elif isinstance(method, _ChannelMethod):
        model, history = method.prune_model(method.select_widths(options.macs or DEFAULT_PRUNING_FRACTION))
    else:
        model, history = prune_by_magnitude(job, options)
    if is_sparse:
        progress.add_note(
            "Zeros shrink a compressed download and a float TFLite file, but make no file faster. "
            "`method: channels` makes every file smaller and faster."
        )
    save_trained_model(model, job, history, is_sparse)


def _search_max_drop(job: Job[PruneJobOptions], method: PruningMethod, max_drop: float) -> PruningResult:
    from trimkit.stages.scoring.validation import MetricDrop, ValidationScorer

    baseline = job.load_model("baseline" if "baseline" in job.inputs else "model")
    data = Dataset.open(job.inputs["data"]) if "data" in job.inputs else None
    scorer = ValidationScorer(baseline.signature, data, baseline.predict_outputs, job.options.metric)
    drops: dict[Any, MetricDrop] = {}

    def try_amount(amount: Any) -> tuple[PruningResult, Any] | None:
        pruned = method.prune_model(amount)
        drops[amount] = scorer.measure_drop(pruned[0].predict_outputs)
        return (pruned, amount) if drops[amount].points <= max_drop + 1e-9 else None

    def describe_drop(amount: Any) -> str:
        drop = drops[amount]
        output = (
            f" in output '{drop.output_name}'"
            if drop.output_name and len(baseline.signature.outputs) > 1
            else ""
        )
        return f"{drop.points:.2f} points of {drop.metric if drop.output_name else '`metric`'}{output}"

    amounts = method.list_amounts(DROP_SEARCH_FRACTIONS)
    result = find_first_passing(amounts, try_amount)
    if result is None:
        raise StageError(
            f"no pruning stays within `max_drop: {max_drop:g}`: even {method.describe_amount(amounts[-1])} "
            f"loses {describe_drop(amounts[-1])} on the validation split. Raise `max_drop` or `epochs`."
        )
    pruned, amount = result
    description = method.describe_amount(amount)
    progress.add_note(f"`max_drop` allows {description}: a validation drop of {describe_drop(amount)}.")
    return pruned


def _search_target_bytes(
    job: Job[PruneJobOptions], method: PruningMethod, target_bytes: int
) -> PruningResult:
    from trimkit.stages.prune.size_estimate import estimate_exported_bytes

    model = job.load_model()
    if (size := estimate_exported_bytes(model, job)) <= target_bytes:
        progress.add_note(f"Nothing is pruned: at {size:,} bytes the file already fits `target_bytes`.")
        return model, []
    amounts, sizes = method.list_amounts(SIZE_SEARCH_FRACTIONS), [size]

    def is_within_target(model: FloatModel) -> bool:
        sizes.append(estimate_exported_bytes(model, job))
        return sizes[-1] <= target_bytes

    def try_index(index: int) -> int | None:
        return index if is_within_target(method.prune_model(amounts[index], fine_tune=False)[0]) else None

    first_index = find_first_passing(range(len(amounts)), try_index)
    # Training moves the zeros, and with them the size of sparse storage, so the result is measured again.
    for amount in amounts[first_index:] if first_index is not None else ():
        pruned = method.prune_model(amount)
        if is_within_target(pruned[0]):
            description = method.describe_amount(amount)
            progress.add_note(f"`target_bytes` needs {description}, for at most {sizes[-1]:,} bytes.")
            return pruned
    hint = "Raise it"
    if isinstance(method, _MagnitudeMethod):
        hint = "Zeros shrink only float TFLite files: use `method: channels`"
    raise StageError(
        f"no pruning fits `target_bytes: {target_bytes}`: the smallest file has about {min(sizes):,} bytes. "
        f"{hint}."
    )


class _MagnitudeMethod:
    def __init__(self, job: Job[PruneJobOptions], options: PruneOptions) -> None:
        self.job, self.options = job, options

    def list_amounts(self, fractions: Sequence[float]) -> list[float]:
        return [round(1 - fraction, 4) for fraction in fractions]

    def prune_model(self, amount: float, fine_tune: bool = True) -> PruningResult:
        return prune_by_magnitude(self.job, self.options.model_copy(update={"sparsity": amount}), fine_tune)

    def describe_amount(self, amount: float) -> str:
        return f"a sparsity of {amount:.1%}"


class _ChannelMethod:
    def __init__(self, job: Job[PruneJobOptions], options: PruneOptions) -> None:
        self.job, self.options = job, options
        self.unit: CostUnit = "weights" if options.target_bytes else "macs"
        self.pruner = self._create_pruner()

    def _create_pruner(self) -> ChannelPruner | FileModelPruner | TransformerPruner:
        job, adapter = self.job, self.job.adapter
        file_unit: CostUnit = self.unit if self.options.max_drop is None else "latency"
        if not adapter.can_train:
            self.unit = file_unit
            return FileModelPruner(job, job.load_model(), file_unit)
        data = Dataset.open(job.inputs["data"]) if "data" in job.inputs else None
        can_refit = data and len(data.train) >= MIN_SAMPLE_COUNT and job.options.is_trained
        if can_refit and adapter.can_prune_attention and not is_pruned(job):
            model = load_prunable_model(job)
            # The exporter may have rescaled every candidate layer, so that none maps back to the model.
            with suppress(NoPrunableChannelsError):
                if adapter.attention.is_transformer(model):
                    pruner, self.unit = TransformerPruner(job, model, file_unit), file_unit
                    return pruner
        return ChannelPruner(job, self.options)

    def select_widths(self, macs: float) -> tuple[int, ...]:
        if macs < (minimum := self.pruner.cost.minimum):
            raise InputError(
                f"`macs: {macs:g}` is infeasible: the minimum is {minimum:.2g}, "
                "because the other layers cannot be pruned or match `exclude`."
            )
        widths = self.pruner.select_widths(macs)
        if self.pruner.cost(np.array(widths)) < DEFAULT_SETTINGS.min_budget_utilization * macs:
            description = self.describe_amount(widths)
            progress.add_note(f"Channels are removed in blocks, so `macs: {macs:g}` means {description}.")
        return widths

    def list_amounts(self, fractions: Sequence[float]) -> list[tuple[int, ...]]:
        # No pruning reduces the fixed part of the latency, which dominates in a small model.
        fixed = self.pruner.cost.minimum if self.unit == "latency" else 0
        return list(dict.fromkeys(self.pruner.select_widths(fixed + (1 - fixed) * x) for x in fractions))

    def prune_model(self, amount: tuple[int, ...], fine_tune: bool = True) -> PruningResult:
        model = self.pruner.prune_to_widths(amount, fine_tune)
        purpose: TrainingPurpose = "recover" if self.job.options.is_trained else "new"
        should_train = fine_tune and self.job.adapter.can_train
        return model, train_model(model, self.job, self.options, purpose) if should_train else []

    def describe_amount(self, amount: tuple[int, ...]) -> str:
        return f"keeping {self.pruner.cost(np.array(amount)):.1%} of the {UNIT_NAMES[self.unit]}"
