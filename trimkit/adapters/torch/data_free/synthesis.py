"""Implements `LowBitSynthesisAdapter`: data-free sample synthesis."""

import timeit
from pathlib import Path

import numpy as np
import torch

from trimkit.adapters.torch.data_free import zeroq_genie
from trimkit.adapters.torch.data_free.gdfq import GeneratorTrainer
from trimkit.adapters.torch.data_free.settings import DEFAULT_SETTINGS, DataFreeSettings, GdfqSettings
from trimkit.adapters.torch.data_free.teacher import Teacher
from trimkit.adapters.torch.device import InputTensors
from trimkit.adapters.torch.model import TorchModel
from trimkit.adapters.torch.quantization.student import Student, get_initialization_sample_count
from trimkit.adapters.torch.training.time_budget import TimeBudget
from trimkit.algorithms.quantization.learned_parameters import LearnedParameters
from trimkit.algorithms.quantization.synthetic_samples import SyntheticSamples
from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.options.quantize import QuantizeOptions

SYNTHESIS_TIME_FRACTIONS = {"noise": 0.0, "zeroq": 0.5, "auto": 0.4}
ALTERNATING_METHODS = {"gdfq", "clusterq"}
_PASSES_PER_SAMPLE = {"auto": 120, "zeroq": 600}
"""The cost of optimizing one sample, in forward passes."""
_FINAL_PASSES_PER_SAMPLE = 3
"""The cost of generating and annotating one sample."""
_MIN_SAMPLES, _DEFAULT_SAMPLES, _MAX_SAMPLES, _MAX_ELEMENTS = 64, 256, 4096, 2**26


def synthesize_samples(
    model: TorchModel,
    method: str,
    count: int | None,
    seconds: float,
    seed: int,
    scratch: Path,
    settings: DataFreeSettings = DEFAULT_SETTINGS,
) -> SyntheticSamples:
    torch.manual_seed(seed)
    budget = TimeBudget(seconds, scratch / "synthesis.pt", "synthesizing")
    teacher = _create_teacher(model)
    plan = _plan_sample_count(teacher, method, count, budget.seconds)
    count, end_fraction = budget.state.setdefault("plan", plan)
    if method == "noise":
        samples = zeroq_genie.synthesize_noise(teacher, count)
    elif method in ALTERNATING_METHODS:
        trainer = _warm_up_generator(teacher, method, budget, end_fraction, settings.gdfq)
        trainer.train(budget, end_fraction)
        samples = trainer.generate_samples(count)
    else:
        synthesizer = {"zeroq": zeroq_genie.ZeroQSynthesizer, "auto": zeroq_genie.GenieSynthesizer}[method]
        samples = synthesizer(teacher, budget, settings.inversion).synthesize_samples(count, end_fraction)
    # Reconstruction may follow and be interrupted.
    budget.save_checkpoint()
    return _annotate_samples(teacher, samples)


def train_generator_and_student(
    model: TorchModel,
    options: QuantizeOptions,
    seconds: float,
    seed: int,
    scratch: Path,
    settings: DataFreeSettings = DEFAULT_SETTINGS,
) -> tuple[TorchModel, LearnedParameters, SyntheticSamples]:
    torch.manual_seed(seed)
    budget = TimeBudget(seconds, scratch / "gdfq.pt", "training generator and student")
    teacher, method = _create_teacher(model), str(options.data_free)
    plan = _plan_sample_count(teacher, method, options.calibration_samples, seconds)
    count, end_fraction = budget.state.setdefault("plan", plan)
    trainer = _warm_up_generator(teacher, method, budget, end_fraction, settings.gdfq)
    samples = trainer.generate_samples(get_initialization_sample_count(teacher.runner.input_size))
    student = Student(model, [[x.numpy() for x in samples]], options)
    budget.register_components(**student.components)
    trainer.train(budget, end_fraction - student.finalization_seconds / budget.seconds, student)
    return *student.finalize(), _annotate_samples(teacher, trainer.generate_samples(count))


def _warm_up_generator(
    teacher: Teacher, method: str, budget: TimeBudget, end_fraction: float, settings: GdfqSettings
) -> GeneratorTrainer:
    trainer = GeneratorTrainer(teacher, method == "clusterq", settings)
    budget.register_components(**trainer.components)
    trainer.warm_up(budget, end_fraction)
    return trainer


def _create_teacher(model: TorchModel) -> Teacher:
    if names := [spec.name for spec in model.signature.inputs if np.dtype(spec.dtype).kind != "f"]:
        raise InputError(f"`data_free` cannot synthesize integer input '{names[0]}'. Use `mode: dynamic`.")
    teacher = Teacher(model)
    if not teacher.has_statistics:
        progress.add_note(
            "The model has no BatchNorm, so its inputs are assumed to be standardized and the synthetic "
            "samples are fitted at most to its classes. Real samples, or `mode: dynamic`, are safer."
        )
    return teacher


def _plan_sample_count(teacher: Teacher, method: str, count: int | None, seconds: float) -> tuple[int, float]:
    """Return the sample count, and the budget fraction that leaves time to generate and annotate them."""
    runner = teacher.runner
    batch_size = runner.limit_batch_size(32)
    batch = runner.create_example_inputs(batch_size)

    def run_teacher() -> None:
        teacher(batch)
        runner.synchronize()

    batch_seconds = min(timeit.repeat(run_teacher, number=1, repeat=3))
    pass_count = seconds * batch_size / batch_seconds
    if count is None:
        count = (
            int(pass_count / _PASSES_PER_SAMPLE[method]) if method in _PASSES_PER_SAMPLE else _DEFAULT_SAMPLES
        )
        count = min(count, _MAX_SAMPLES, _MAX_ELEMENTS // runner.input_size)
        count = max(_MIN_SAMPLES, count // batch_size * batch_size)
    return count, max(0.5, 1 - _FINAL_PASSES_PER_SAMPLE * count / max(pass_count, 1))


@torch.no_grad()
def _annotate_samples(teacher: Teacher, samples: InputTensors) -> SyntheticSamples:
    runner, rows = teacher.runner, []
    for batch in zip(*(x.split(teacher.runner.limit_batch_size(64)) for x in samples), strict=True):
        output = teacher([x.to(runner.device) for x in batch], per_sample_from=0)
        row_count = len(batch[0])
        # A layer that runs on patches, time steps or selected boxes has no row per sample.
        features = [moments.mean for moments in output.moments if len(moments.mean) == row_count]
        features = features or [batch[0].reshape(row_count, -1, batch[0][0].shape[-1:].numel()).mean(1)]
        labels = output.logits.argmax(1) if teacher.class_count else torch.zeros(row_count, dtype=torch.int64)
        rows.append((labels, features[min(1, len(features) - 1)], features[-1]))
    annotations = (torch.cat(parts).cpu().numpy() for parts in zip(*rows, strict=True))
    return SyntheticSamples([x.cpu().contiguous().numpy() for x in samples], *annotations)
