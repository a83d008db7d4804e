"""GDFQ and ClusterQ: a conditional generator, trained alternately with the quantized student."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional

from trimkit.adapters.torch.data_free import clusterq, generators, input_prior
from trimkit.adapters.torch.data_free.settings import GdfqSettings
from trimkit.adapters.torch.data_free.teacher import Teacher, TeacherOutput
from trimkit.adapters.torch.device import InputTensors
from trimkit.adapters.torch.quantization.reconstruction import compute_reconstruction_loss
from trimkit.adapters.torch.quantization.student import Student
from trimkit.adapters.torch.training.losses import compute_kl_divergence
from trimkit.adapters.torch.training.optimization import (
    compute_cosine_decay,
    run_optimizer_step,
    scale_learning_rates,
)
from trimkit.adapters.torch.training.time_budget import TimeBudget
from trimkit.core.errors import InputError


@dataclass(frozen=True)
class GeneratedBatch:
    latents: torch.Tensor
    labels: torch.Tensor
    standardized: InputTensors
    inputs: InputTensors
    teacher_output: TeacherOutput

    @property
    def logits(self) -> torch.Tensor:
        return self.teacher_output.logits

    @property
    def soft_labels(self) -> torch.Tensor:
        return self.logits.detach().softmax(1)

    @property
    def deep_statistics(self) -> list[torch.Tensor]:
        return clusterq.compute_deep_statistics(self.teacher_output.moments)


class GeneratorTrainer:
    """Trains the generator with GDFQ's loss, plus ClusterQ's if `uses_centroids`."""

    def __init__(self, teacher: Teacher, uses_centroids: bool, settings: GdfqSettings) -> None:
        runner = self.runner = teacher.runner
        if not teacher.class_count:
            outputs = ", ".join(f"'{x.name}' ({x.task}, {list(x.shape)})" for x in runner.signature.outputs)
            raise InputError(
                f"`data_free: {'clusterq' if uses_centroids else 'gdfq'}` needs an output with one class per "
                f"sample (`task: classification`), but the outputs are {outputs}. Use `data_free: auto`."
            )
        self.teacher, self.settings, self.scaler = teacher, settings, input_prior.InputScaler(teacher)
        self.batch_size = runner.limit_batch_size(settings.batch_size)
        generator = generators.build_conditional_generator(runner.signature, teacher.class_count)
        self.generator = runner.move_to_device(generator)
        self.optimizer = torch.optim.Adam(
            generator.parameters(), settings.learning_rate, settings.betas, fused=True
        )
        self.uses_centroids = uses_centroids and teacher.layer_count > 0
        self.components = {"scaler": self.scaler, "generator": generator, "optimizer": self.optimizer}
        if self.uses_centroids:
            with torch.no_grad():
                widths = [layer.shape[1] for layer in self.generate_batch().deep_statistics]
            centroids = clusterq.ClassCentroids(teacher.class_count, widths, generator.latent_size, settings)
            self.centroids = self.components["centroids"] = centroids.to(runner.device)

    def _run_generator(self) -> tuple[torch.Tensor, torch.Tensor, InputTensors]:
        latents = torch.randn(self.batch_size, self.generator.latent_size).to(self.scaler.means[0])
        labels = torch.randint(self.teacher.class_count, (self.batch_size,)).to(latents.device)
        with self.runner.autocast():
            return latents, labels, self.generator(latents, labels)

    def generate_batch(self) -> GeneratedBatch:
        latents, labels, standardized = self._run_generator()
        inputs = self.scaler(standardized)
        first_deep_index = clusterq.get_first_deep_index(self.teacher.layer_count)
        output = self.teacher(inputs, first_deep_index if self.uses_centroids else math.inf)
        return GeneratedBatch(latents, labels, standardized, inputs, output)

    @torch.no_grad()
    def generate_samples(self, count: int) -> InputTensors:
        batches = [self.scaler(self._run_generator()[2]) for _ in range(0, count, self.batch_size)]
        return [torch.cat(parts)[:count].cpu() for parts in zip(*batches, strict=True)]

    def compute_loss(self, batch: GeneratedBatch) -> torch.Tensor:
        loss = functional.cross_entropy(batch.logits, batch.labels)
        if self.teacher.has_statistics:
            batch_norm_loss = clusterq.compute_batch_norm_loss(batch.teacher_output.moments)
            loss = loss + self.settings.batch_norm_weight * batch_norm_loss
        else:
            loss = loss + input_prior.compute_total_variation_loss(batch.standardized)
        if self.uses_centroids and self.centroids.is_initialized.any():
            statistics = batch.deep_statistics
            alignment = self.centroids.compute_alignment_loss(statistics, batch.soft_labels)
            loss = loss + self.settings.alignment_weight * alignment
            diversity = self.centroids.compute_diversity_loss(statistics, batch.soft_labels, batch.latents)
            loss = loss + self.settings.diversity_weight * diversity
        return loss

    def train_step(self) -> GeneratedBatch:
        batch = self.generate_batch()
        run_optimizer_step(self.optimizer, self.compute_loss(batch))
        return batch

    def warm_up(self, budget: TimeBudget, end_fraction: float) -> None:
        fraction = self.settings.warmup_fraction
        for _ in budget.iterate_phase(
            "warmup", fraction * end_fraction, int(fraction * self.settings.max_steps)
        ):
            self.train_step()

    def train(self, budget: TimeBudget, end_fraction: float, student: Student | None = None) -> None:
        settings = self.settings
        for fraction in budget.iterate_phase("training", end_fraction, settings.max_steps):
            if self.uses_centroids and budget.state.get("epoch") != (
                epoch := int(fraction * settings.epochs)
            ):
                self.centroids.update(self._iterate_centroid_batches(budget))
                budget.state["epoch"] = epoch
            scale_learning_rates(self.optimizer, compute_cosine_decay(fraction))
            batch = self.train_step()
            if student:
                student.train_step(self.compute_student_loss(student, batch), fraction)

    def _iterate_centroid_batches(self, budget: TimeBudget) -> Iterator[tuple[InputTensors, torch.Tensor]]:
        end_fraction = budget.elapsed_fraction + self.settings.centroid_time_fraction / self.settings.epochs
        sample_count = self.settings.centroid_samples_per_class * self.teacher.class_count
        for _ in range(0, sample_count, self.batch_size):
            batch = self.generate_batch()
            yield batch.deep_statistics, batch.soft_labels
            if budget.elapsed_fraction > end_fraction:
                return

    def compute_student_loss(self, student: Student, batch: GeneratedBatch) -> torch.Tensor:
        """GDFQ's loss for the class output, plus the reconstruction loss if the model has other outputs."""
        inputs, temperature = [x.detach() for x in batch.inputs], self.settings.temperature
        outputs = student.runner(student.network, inputs)
        logits = self.teacher.to_logits(outputs)
        divergence = compute_kl_divergence(logits, batch.logits.detach().to(logits.device), temperature)
        loss = functional.cross_entropy(logits, batch.labels.to(logits.device))
        loss = loss + temperature**2 / logits.shape[1] * divergence
        if len(outputs) > 1:
            loss = loss + compute_reconstruction_loss(student, inputs, outputs)
        return loss
