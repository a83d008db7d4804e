"""The framework-independent training loop. Adapters only run the optimizer steps."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.adapters.protocols.training import (
    InferenceFunction,
    StepBlock,
    StepCost,
    Trainer,
    TrainerSettings,
)
from trimkit.algorithms.pruning.magnitude import Kernel, PruningMasks, get_nonzero_masks
from trimkit.algorithms.training import muon
from trimkit.algorithms.training.losses import LossTerm
from trimkit.algorithms.training.schedules import (
    LearningRateSchedule,
    TrainingDuration,
    TrainingPurpose,
    apply_transformer_defaults,
    build_sparsity_schedule,
    count_epochs_since_best,
)
from trimkit.core import progress
from trimkit.core.errors import InputError, StageError
from trimkit.core.results import EpochRecord
from trimkit.data.dataset import Dataset
from trimkit.options.jobs import TrainJobOptions
from trimkit.options.quantize import QuantizeOptions
from trimkit.options.training import PruneOptions, TrainOptions
from trimkit.stages.job import Job
from trimkit.stages.train.batches import BlockLoader, SampleBlock, select_example_indices
from trimkit.stages.train.checkpoints import CheckpointFile, TrainingState
from trimkit.stages.train.distillation import DistillationTeacher, check_teacher
from trimkit.stages.train.objective import TrainingObjective
from trimkit.stages.train.output_scaling import standardize_outputs
from trimkit.stages.train.timed_schedule import TimedSchedule
from trimkit.stages.train.validation import ValidationResult, validate_model

MASKS_FILE, HISTORY_FILE = "masks.npz", "history.json"
TINY_STEP_MACS, LARGE_STEP_MACS, BLOCK_MACS, GPU_BLOCK_MACS = 2e7, 2e8, 3e10, 3e13
"""Multiply-accumulates of the forward pass."""

MaskFunction = Callable[[float], PruningMasks]
"""Computes masks from the model's current weights, for a fraction of the final sparsity."""


def train_model(
    model: FloatModel,
    job: Job[TrainJobOptions],
    options: TrainOptions,
    purpose: TrainingPurpose = "adjust",
    *,
    compute_masks: MaskFunction | None = None,
    is_sparse: bool = False,
    deadline: float | None = None,
) -> list[EpochRecord]:
    """Train `model` in place with the job's data, seed and optional teacher.

    Zero weights stay zero if `is_sparse` is set or the job's input model has masks.
    The schedule is compressed to end at `deadline`, a value of `time.monotonic`.
    """
    if options.epochs == 0:
        return []
    if width := model.signature.transformer_width:
        options = apply_transformer_defaults(options, width)
    data, signature = load_training_data(job, model), model.signature
    objective = TrainingObjective(signature, data, has_teacher="teacher" in job.inputs)
    teacher_model = job.load_model("teacher") if "teacher" in job.inputs else None
    example_indices = select_example_indices(data.train, signature)
    example_batch = signature.bind_inputs(data.train.load_batch(example_indices))
    if teacher_model:
        check_teacher(teacher_model.signature, signature)
    size_groups = data.train.group_by_size(np.arange(len(data.train)))
    objective.check_dynamic_shapes(model, size_groups)
    objective.fit_statistics(options.class_weight, teacher_model)
    is_quantized = isinstance(options, QuantizeOptions)
    channel_scales = standardize_outputs(
        job, model, objective, example_indices, purpose == "new", is_quantized
    )
    kernels = job.adapter.kernels.get_kernels(model)
    sample_macs = _estimate_sample_macs(model, kernels)
    is_cheap = sample_macs * options.batch_size < LARGE_STEP_MACS
    duration = TrainingDuration.from_options(options, list(map(len, size_groups)), is_cheap)
    step_macs = sample_macs * duration.batch_size
    has_masks = is_sparse or is_pruned(job)
    is_channel_recovery = purpose == "recover" and not has_masks and not compute_masks
    # Muon sizes a step by the whole kernel, whose rows may be in different units in an output layer.
    hidden_kernels = {name: kernel for name, kernel in kernels.items() if name not in channel_scales}
    settings = replace(
        _build_trainer_settings(
            options, objective.terms, hidden_kernels, step_macs, duration.step_count, is_channel_recovery
        ),
        channel_scales=channel_scales,
        has_variable_sizes=len(size_groups) > 1,
    )
    sparsity_schedule = {}
    if compute_masks and isinstance(options, PruneOptions):
        sparsity_schedule = build_sparsity_schedule(options, duration)
    weight_count = sum(kernel.weight.size for kernel in kernels.values())
    schedule = LearningRateSchedule(options, duration, purpose, weight_count)
    checkpoints = CheckpointFile(job.scratch_directory / f"checkpoint-{_hash_run(options, kernels)}.npz")
    state = TrainingState(masks=get_nonzero_masks(kernels) if has_masks else {})
    with job.adapter.training.open_trainer(model, settings) as trainer:
        teacher = (
            DistillationTeacher(trainer, teacher_model, data, objective.outputs.keys())
            if teacher_model
            else None
        )
        if teacher and purpose == "recover" and settings.step_cost != "tiny" and len(size_groups) == 1:
            teacher.match_features(model, example_batch, duration.step_count)
        loop = _TrainingLoop(
            model, trainer, teacher, objective, options, schedule, compute_masks, sparsity_schedule, state
        )
        loop.initialize(checkpoints, can_keep_initial=purpose == "recover" and not sparsity_schedule)
        max_steps = int((GPU_BLOCK_MACS if trainer.uses_gpu else BLOCK_MACS) / step_macs)
        loader = BlockLoader(
            data.train, signature, size_groups, duration, job.options.seed, max_steps, sparsity_schedule
        )
        timed_schedule = None if deadline is None else TimedSchedule(duration.step_count, deadline)
        return loop.run_epochs(loader, checkpoints, timed_schedule)


def is_pruned(job: Job) -> bool:
    return (job.inputs["model"] / MASKS_FILE).exists()


def save_trained_model(
    model: FloatModel, job: Job, history: list[EpochRecord], is_sparse: bool = False
) -> None:
    """Write a stage's float model, with its history and any masks."""
    model.save(job.output_directory)
    job.write_json(HISTORY_FILE, history)
    if is_sparse or is_pruned(job):
        masks = get_nonzero_masks(job.adapter.kernels.get_kernels(model))
        np.savez_compressed(job.output_directory / MASKS_FILE, allow_pickle=False, **masks)


def load_training_data(job: Job, model: FloatModel) -> Dataset:
    """Return the job's data, or raise InputError if it gives `model` nothing to train on."""
    data = Dataset.open(job.inputs["data"]) if "data" in job.inputs else None
    if data is None or not len(data.train):
        raise InputError(
            "training requires training samples, but the recipe's `data` has none. "
            "`prune` works without them at `epochs: 0`."
        )
    if TrainingObjective(model.signature, data, has_teacher="teacher" in job.inputs).terms:
        return data
    outputs = ", ".join(
        f"'{spec.name}' ({spec.task}, {list(spec.shape)})" for spec in model.signature.outputs
    )
    if "teacher" in job.inputs:
        cause = f"training requires a batched float output from before any NMS or TopK, but has {outputs}."
    elif data.target_specs:
        targets = ", ".join(
            f"{len(x.names or ())} classes" if x.kind == "classes" else f"values of shape {list(x.shape)}"
            for x in data.target_specs.values()
        )
        cause = (
            f"the data's targets ({targets}) fit none of the outputs: {outputs}. Check `data.label` and "
            "`model.num_classes`, and set `task` to `classification`, `multi_label` or `regression`."
        )
    else:
        cause = "training requires labeled training samples or a `teacher`, but the recipe has neither."
    raise InputError(f"{cause} `prune` needs no training at `epochs: 0`.")


def _build_trainer_settings(
    options: TrainOptions,
    loss_terms: tuple[LossTerm, ...],
    kernels: Mapping[str, Kernel],
    step_macs: float,
    steps: int,
    is_channel_recovery: bool,
) -> TrainerSettings:
    step_cost: StepCost = "medium" if step_macs < LARGE_STEP_MACS else "large"
    if step_macs < TINY_STEP_MACS:
        step_cost = "tiny"
    prefers_muon = is_channel_recovery and step_cost != "tiny" and muon.count_macs(kernels) < step_macs
    optimizer = options.optimizer or ("muon" if prefers_muon and not options.learning_rate else "adam")
    weight_decay = options.weight_decay
    if weight_decay is None:
        weight_decay = 0.01 if optimizer == "adamw" else 0.0
    muon_scales = muon.compute_step_scales(kernels) if optimizer == "muon" else {}
    return TrainerSettings(
        loss_terms, optimizer, options.momentum, weight_decay, options.l1, step_cost, steps, muon_scales
    )


def _estimate_sample_macs(model: FloatModel, kernels: Mapping[str, Kernel]) -> float:
    """Estimate the order of magnitude of the multiply-accumulates per sample, without tracing."""
    positions = max(math.prod(spec.shape[:-1]) for spec in model.signature.inputs)
    weights = [kernel.weight for kernel in kernels.values()]
    return max(1, sum(weight.size * (max(1, positions / 8) if weight.ndim > 2 else 1) for weight in weights))


def _hash_run(options: TrainOptions, kernels: Mapping[str, Kernel]) -> str:
    """Return a key that distinguishes the runs within one job, such as the trials of a search."""
    digest = hashlib.sha256(options.model_dump_json().encode())
    for kernel in kernels.values():
        digest.update(kernel.weight.data)
    return digest.hexdigest()


@dataclass
class _TrainingLoop:
    model: FloatModel
    trainer: Trainer
    teacher: DistillationTeacher | None
    objective: TrainingObjective
    options: TrainOptions
    schedule: LearningRateSchedule
    compute_masks: MaskFunction | None
    sparsity_schedule: dict[int, float]
    state: TrainingState

    def initialize(self, checkpoints: CheckpointFile, can_keep_initial: bool) -> None:
        if checkpoint := checkpoints.load():
            self.state, variables = checkpoint
            self.trainer.set_state(variables)
        self.trainer.set_masks(self.state.masks)
        if can_keep_initial and not checkpoint and (validation := self._validate()):
            self._keep_if_best(validation.loss)

    def run_epochs(
        self, loader: BlockLoader, checkpoints: CheckpointFile, timed_schedule: TimedSchedule | None
    ) -> list[EpochRecord]:
        state, duration = self.state, self.schedule.duration
        epoch_position = state.step - state.step % duration.steps_per_epoch
        for loaded_block in loader.iterate_from(state.step):
            block = self._reschedule_block(loaded_block, timed_schedule) if timed_schedule else loaded_block
            if state.step % duration.steps_per_epoch == 0:
                epoch_position = int(block.steps[0])
            self._train_block(block)
            is_finished = timed_schedule is not None and timed_schedule.is_finished
            if is_finished or state.step % duration.steps_per_epoch == 0:
                self._end_epoch(epoch_position)
                if is_finished or self._should_stop_early():
                    break
            checkpoints.save_if_due(state, partial(self.trainer.get_state, include_optimizer=True))
            progress.report_progress(block.steps[-1] + 1, duration.step_count, self._format_status())
        if state.best_weights:
            self.trainer.set_state(state.best_weights)
        return state.history

    def _reschedule_block(self, block: SampleBlock, timed_schedule: TimedSchedule) -> SampleBlock:
        """Return `block` with its positions in the schedule as `steps`."""
        positions = timed_schedule.advance_steps(len(block.steps))
        if self.teacher:
            has_several_epochs = timed_schedule.remaining_step_count > self.schedule.duration.steps_per_epoch
            self.teacher.caches_training_outputs = has_several_epochs or self.teacher.has_training_cache
        return replace(block, steps=positions)

    def _should_stop_early(self) -> bool:
        patience, losses = self.options.early_stopping, self.state.losses
        return bool(patience and losses and count_epochs_since_best(losses)[-1] >= patience)

    def _train_block(self, block: SampleBlock) -> None:
        state, step_count = self.state, len(block.steps)
        if self.compute_masks and state.step in self.sparsity_schedule:
            masks = self.compute_masks(self.sparsity_schedule[state.step])
            state.masks |= {name: mask & state.masks.get(name, True) for name, mask in masks.items()}
            self.trainer.set_masks(state.masks)

        def split_steps(array: np.ndarray) -> np.ndarray:
            return array.reshape(step_count, -1, *array.shape[1:])

        objective = self.objective
        teacher_outputs, features = self.teacher.predict_block(block) if self.teacher else ({}, None)
        step_block = StepBlock(
            first_step=state.step,
            learning_rates=self.schedule.compute_rates(block.steps, state.losses),
            inputs=[split_steps(array) for array in block.inputs],
            targets=objective.encode_steps(
                objective.terms, block.targets, teacher_outputs, block.weights, step_count
            ),
            target_features=None if features is None else split_steps(features),
            seed=block.seed,
        )
        loss = self.trainer.train_block(step_block)
        self._require_finite(loss)
        state.step += step_count
        state.loss_sum += loss * step_count

    @cached_property
    def _infer(self) -> InferenceFunction:
        return self.trainer.create_inference_function(self.model)

    def _validate(self) -> ValidationResult | None:
        return validate_model(self._infer, self.objective, self.teacher)

    def _end_epoch(self, position: int) -> None:
        """`position` is that of the epoch's first step in the schedule. A timed run may end it early."""
        state, steps_per_epoch = self.state, self.schedule.duration.steps_per_epoch
        validation = self._validate()
        rates = self.schedule.compute_base_rates(np.array([position]), state.losses)
        epoch = EpochRecord(
            epoch=math.ceil(state.step / steps_per_epoch),
            loss=state.loss_sum / (state.step % steps_per_epoch or steps_per_epoch),
            validation_loss=validation.loss if validation else None,
            validation_accuracy=validation.metrics.get("accuracy") if validation else None,
            validation_metrics=validation.metrics if validation else {},
            learning_rate=float(rates[0]),
        )
        loss = validation.loss if validation else epoch["loss"]
        self._require_finite(loss)
        state.history.append(epoch)
        state.loss_sum = 0.0
        if state.step > max(self.sparsity_schedule, default=0):
            state.losses.append(loss)
            if validation:
                self._keep_if_best(loss)

    def _keep_if_best(self, loss: float) -> None:
        if self.options.keep == "best" and loss < self.state.best_loss:
            self.state.best_loss = loss
            self.state.best_weights = self.trainer.get_state(include_optimizer=False)

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise StageError(
                f"the loss turned NaN or infinite in epoch {len(self.state.history) + 1}. Lower "
                f"`learning_rate` (now {self.schedule.peak:g}), or scale the inputs with `data.preprocess`."
            )

    def _format_status(self) -> str:
        history, epochs = self.state.history, self.schedule.duration.epochs
        text = f"epoch {min(len(history) + 1, epochs)}/{epochs}"
        for name, value in history[-1].get("validation_metrics", {}).items() if history else ():
            text += f", validation {value:.1%}" if name == "accuracy" else f", validation {name} {value:.3f}"
        return text
