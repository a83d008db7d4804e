"""ZeroQ and Genie, which optimize one batch of samples at a time to match the BatchNorm statistics."""

import math
from collections.abc import Iterator

import torch
from torch.nn import functional

from trimkit.adapters.torch.data_free import generators, input_prior
from trimkit.adapters.torch.data_free.settings import InversionSettings
from trimkit.adapters.torch.data_free.teacher import Teacher
from trimkit.adapters.torch.device import InputTensors
from trimkit.adapters.torch.training.augmentation import shift_randomly
from trimkit.adapters.torch.training.optimization import (
    compute_cosine_decay,
    run_optimizer_step,
    scale_learning_rates,
)
from trimkit.adapters.torch.training.time_budget import TimeBudget


def synthesize_noise(teacher: Teacher, count: int) -> InputTensors:
    runner, scaler = teacher.runner, input_prior.InputScaler(teacher)
    return scaler([torch.randn(count, *spec.shape, device=runner.device) for spec in runner.signature.inputs])


class _BatchSynthesizer:
    def __init__(self, teacher: Teacher, budget: TimeBudget, settings: InversionSettings) -> None:
        self.teacher, self.runner, self.budget, self.settings = teacher, teacher.runner, budget, settings
        self.scaler = input_prior.InputScaler(teacher)
        self.batch_size = self.runner.limit_batch_size(settings.batch_size)
        self.shapes = [spec.shape for spec in self.runner.signature.inputs]
        budget.register_components(scaler=self.scaler)

    def synthesize_samples(self, count: int, end_fraction: float) -> InputTensors:
        """Divide the time until `end_fraction` of the budget evenly among the remaining batches."""
        budget, settings = self.budget, self.settings
        batches, batch_count = budget.state.setdefault("batches", []), math.ceil(count / self.batch_size)
        for index in range(len(batches), batch_count):
            end = budget.elapsed_fraction + (end_fraction - budget.elapsed_fraction) / (batch_count - index)
            budget.state.pop("batch", None)  # An interrupted batch restarts.
            steps = budget.iterate_phase("batch", end, settings.max_steps, settings.min_steps)
            batches.append(
                [x.detach().cpu() for x in self._optimize_batch(steps, self._select_labels(index))]
            )
        return [torch.cat(parts)[:count] for parts in zip(*batches, strict=True)]

    def _optimize_batch(self, steps: Iterator[float], labels: torch.Tensor) -> InputTensors:
        raise NotImplementedError

    def _select_labels(self, batch_index: int) -> torch.Tensor:
        """Cycle through the classes in a fixed random order, so that few samples cover diverse classes."""
        class_count = max(1, self.teacher.class_count)
        order = torch.randperm(class_count, generator=torch.Generator().manual_seed(0))
        indices = torch.arange(self.batch_size) + batch_index * self.batch_size
        return order[indices % class_count].to(self.runner.device)

    def _compute_batch_loss(self, standardized: InputTensors, labels: torch.Tensor) -> torch.Tensor:
        # Random shifts prevent checkerboard artifacts from strided layers.
        output = self.teacher([shift_randomly(x, 1) for x in self.scaler(standardized)])
        if self.teacher.has_statistics:
            loss = torch.stack([moments.compute_relative_error() for moments in output.moments]).mean()
        else:
            loss = input_prior.compute_total_variation_loss(standardized)
            loss = loss + input_prior.compute_standardization_loss(standardized)
        if self.teacher.class_count:
            weight = self.settings.label_weight if self.teacher.has_statistics else 1.0
            loss = loss + weight * functional.cross_entropy(output.logits, labels)
        return loss


class ZeroQSynthesizer(_BatchSynthesizer):
    """Optimizes the sample values directly, so that each sample matches the running statistics."""

    def _optimize_batch(self, steps: Iterator[float], labels: torch.Tensor) -> InputTensors:
        max_abs, patience = self.settings.zeroq_initial_max_abs, self.settings.zeroq_plateau_steps
        samples = [torch.empty(self.batch_size, *shape, device=self.runner.device) for shape in self.shapes]
        samples = [x.uniform_(-max_abs, max_abs).requires_grad_() for x in samples]
        optimizer = torch.optim.Adam(samples, self.settings.zeroq_learning_rate, fused=True)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience, min_lr=1e-4)
        for _ in steps:
            if self.teacher.has_statistics:
                loss = self._compute_per_sample_loss(samples)
            else:
                loss = self._compute_batch_loss(samples, labels)
            run_optimizer_step(optimizer, loss)
            scheduler.step(loss.item())
        return self.scaler(samples)

    def _compute_per_sample_loss(self, standardized: InputTensors) -> torch.Tensor:
        output = self.teacher(self.scaler(standardized), per_sample_from=0)
        # A BatchNorm on vectors has no per-sample variance, so it uses the batch moments.
        layers = (m if m.variance.any() else m.pool_samples() for m in output.moments)
        loss = sum(m.compute_squared_errors().sum(-1).mean() for m in layers)
        return loss + input_prior.compute_standardization_loss(standardized, per_sample=True)


class GenieSynthesizer(_BatchSynthesizer):
    """Optimizes a generator together with each batch's latents.

    Unlike in Genie, the generator is reused, so later batches need only a few steps. Large images also get a
    learned per-pixel residual: generated images lack fine texture, which makes many ranges too narrow.
    """

    def __init__(self, teacher: Teacher, budget: TimeBudget, settings: InversionSettings) -> None:
        super().__init__(teacher, budget, settings)
        self.generator = self.runner.move_to_device(generators.build_light_generator(self.runner.signature))
        options = {"device": self.runner.device, "requires_grad": True}
        self.latents = torch.zeros(self.batch_size, self.generator.latent_size, **options)
        self.residuals = {
            index: torch.zeros(self.batch_size, *shape, **options)
            for index, shape in enumerate(self.shapes)
            if generators.is_large_image(shape)
        }
        self.scaler.requires_grad_(teacher.has_statistics)
        groups = [
            {"params": [*self.generator.parameters(), *self.scaler.parameters()]},
            {"params": [self.latents], "lr": settings.latent_learning_rate},
            {"params": list(self.residuals.values()), "lr": settings.residual_learning_rate, "eps": 1e-12},
        ]
        self.optimizer = torch.optim.Adam(groups, settings.generator_learning_rate, (0.8, 0.99), fused=True)
        budget.register_components(generator=self.generator, optimizer=self.optimizer)

    def synthesize_samples(self, count: int, end_fraction: float) -> InputTensors:
        warmup_end = self.settings.warmup_fraction * end_fraction
        steps = self.budget.iterate_phase("warmup", warmup_end, self.settings.max_steps)
        self._optimize_batch(steps, self._select_labels(0))
        return super().synthesize_samples(count, end_fraction)

    def _optimize_batch(self, steps: Iterator[float], labels: torch.Tensor) -> InputTensors:
        self.latents.data.normal_()
        for residual in self.residuals.values():
            noise = input_prior.generate_pink_noise(self.batch_size, residual.shape[1:])
            residual.data.copy_(self.settings.residual_initial_std * noise)
        for tensor in (self.latents, *self.residuals.values()):
            self.optimizer.state.pop(tensor, None)
        for progress_fraction in steps:
            scale_learning_rates(self.optimizer, 0.1 + 0.9 * compute_cosine_decay(progress_fraction))
            run_optimizer_step(self.optimizer, self._compute_batch_loss(self._generate_batch(labels), labels))
        with torch.no_grad():
            return self.scaler(self._generate_batch(labels))

    def _generate_batch(self, labels: torch.Tensor) -> InputTensors:
        with self.runner.autocast():
            return [x + self.residuals.get(i, 0) for i, x in enumerate(self.generator(self.latents, labels))]
