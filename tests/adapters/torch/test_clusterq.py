"""Each term of GDFQ and ClusterQ has its intended effect."""

import copy
from dataclasses import replace

from support.digits import load_arrays, train_classifier
from support.framework_process import run_in_framework_process

from trimkit.adapters.torch.data_free.settings import GdfqSettings
from trimkit.options.quantize import QuantizeOptions


def create_trainer(uses_centroids=True, **settings):
    """Return a `GeneratorTrainer` with initialized centroids."""
    import torch

    from trimkit.adapters.torch.data_free.gdfq import GeneratorTrainer
    from trimkit.adapters.torch.data_free.teacher import Teacher

    teacher = Teacher(train_classifier())
    torch.manual_seed(0)
    trainer = GeneratorTrainer(teacher, uses_centroids, GdfqSettings(**settings))
    if uses_centroids:
        trainer.centroids.update([compute_statistics(trainer, torch.tensor(load_arrays()["x_train"]))])
    return trainer


def compute_statistics(trainer, images):
    """Return the images' deep statistics and soft labels."""
    from trimkit.adapters.torch.data_free import clusterq

    result = trainer.teacher([images], per_sample_from=0)
    return clusterq.compute_deep_statistics(result.moments), result.logits.detach().softmax(1)


def compute_loss_terms(trainer, result, latents, labels, soft_labels):
    from torch.nn import functional

    from trimkit.adapters.torch.data_free import clusterq

    statistics = clusterq.compute_deep_statistics(result.moments)
    return [
        functional.cross_entropy(result.logits, labels),
        clusterq.compute_batch_norm_loss(result.moments),
        trainer.centroids.compute_alignment_loss(statistics, soft_labels),
        trainer.centroids.compute_diversity_loss(statistics, soft_labels, latents),
    ]


def optimize_images(images, compute_loss, steps):
    import torch

    images = images.clone().requires_grad_()
    optimizer = torch.optim.Adam([images], 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        compute_loss(images).backward()
        optimizer.step()
    return images.detach()


@run_in_framework_process("torch")
def test_each_loss_has_correct_gradients_that_reach_the_generator():
    import torch

    trainer = create_trainer()
    batch = trainer.generate_batch()
    for loss in compute_loss_terms(
        trainer, batch.teacher_output, batch.latents, batch.labels, batch.soft_labels
    ):
        gradients = torch.autograd.grad(loss, list(trainer.generator.parameters()), retain_graph=True)
        assert all(gradient.isfinite().all() for gradient in gradients)
        assert gradients[0].any()

    trainer.teacher.network.double(), trainer.centroids.double()
    images, latents, soft_labels = (
        x[:6].detach().double() for x in (batch.inputs[0], batch.latents, batch.soft_labels)
    )

    def compute_losses(x):
        return tuple(
            compute_loss_terms(
                trainer, trainer.teacher([x], per_sample_from=1), latents, batch.labels[:6], soft_labels
            )
        )

    assert torch.autograd.gradcheck(
        compute_losses, images.requires_grad_(), atol=1e-8, rtol=1e-4, fast_mode=True
    )


@run_in_framework_process("torch")
def test_initial_centroids_differ_from_each_other_and_from_the_running_statistics(tmp_path):
    import torch

    from trimkit.adapters.torch.data_free import clusterq, gdfq
    from trimkit.adapters.torch.data_free.teacher import Teacher
    from trimkit.adapters.torch.training.time_budget import TimeBudget

    teacher, budget = Teacher(train_classifier()), TimeBudget(1e9, tmp_path / "state.pt", "")
    torch.manual_seed(0)
    trainer = gdfq.GeneratorTrainer(teacher, True, GdfqSettings(max_steps=120))
    trainer.warm_up(budget, 1)
    assert not trainer.centroids.is_initialized.any()
    trainer.settings = GdfqSettings(max_steps=1)
    trainer.train(budget, 1)

    moments = trainer.generate_batch().teacher_output.moments
    running = [replace(m, mean=m.target_mean[None], variance=m.target_std[None] ** 2) for m in moments]
    points = torch.cat([trainer.centroids.values, torch.cat(clusterq.compute_deep_statistics(running), 1)])
    assert trainer.centroids.is_initialized.all()
    assert torch.pdist(points).min() > 0.5


@run_in_framework_process("torch")
def test_centroids_converge_geometrically_and_absent_classes_are_unchanged():
    import torch

    centroids = create_trainer().centroids
    before, target = centroids.values.clone(), torch.randn(2, centroids.values.shape[1])
    soft_labels = torch.tensor([[1.0, 0, 0], [0, 0.7, 0.3]]) @ torch.eye(3, 10)

    for _ in range(5):
        centroids.update([([target], soft_labels)])

    decay = (1 - centroids.settings.centroid_update_rate) ** 5
    torch.testing.assert_close(centroids.values[:2] - target, (before[:2] - target) * decay)
    assert torch.equal(centroids.values[2:], before[2:])


@run_in_framework_process("torch")
def test_alignment_distinguishes_centroids_and_ignores_shallow_layers():
    import torch

    from trimkit.adapters.torch.data_free import clusterq

    trainer, images = create_trainer(), torch.tensor(load_arrays()["x_test"], requires_grad=True)
    result = trainer.teacher([images], per_sample_from=0)
    statistics, soft_labels = clusterq.compute_deep_statistics(result.moments), result.logits.softmax(1)
    aligned = trainer.centroids.compute_alignment_loss(statistics, soft_labels)
    gradients = torch.autograd.grad(aligned, [m.mean for m in result.moments], allow_unused=True)
    trainer.centroids.values[[0, 1]] = trainer.centroids.values[[1, 0]]

    assert trainer.centroids.compute_alignment_loss(statistics, soft_labels) > 5 * aligned
    assert [gradient is not None for gradient in gradients] == [False, True, True, True, True]
    assert clusterq.get_first_deep_index(19) == 8


@run_in_framework_process("torch")
def test_alignment_loss_moves_samples_toward_their_centroids():
    import torch

    trainer = create_trainer()
    noise, labels = torch.randn(30, 8, 8, 1), torch.arange(30) % 10

    def compute_loss(images):
        return trainer.centroids.compute_alignment_loss(
            compute_statistics(trainer, images)[0], torch.eye(10)[labels]
        )

    def compute_accuracy(images):
        distances = torch.cdist(
            torch.cat(compute_statistics(trainer, images)[0], 1), trainer.centroids.values
        )
        return (distances.argmin(1) == labels).float().mean()

    optimized = optimize_images(noise, compute_loss, 40)

    assert compute_loss(optimized) < 0.3 * compute_loss(noise)
    assert compute_accuracy(optimized) > compute_accuracy(noise) + 0.4


@run_in_framework_process("torch")
def test_diversity_loss_increases_the_variance_of_a_collapsed_class():
    import torch

    trainer = create_trainer()
    collapsed = torch.tensor(load_arrays()["x_test"][:1]) + 0.01 * torch.randn(16, 8, 8, 1)
    soft_labels, latents = (
        compute_statistics(trainer, collapsed)[1],
        torch.randn(16, trainer.generator.latent_size),
    )

    def compute_variance(diversity_std):
        trainer.centroids.settings = GdfqSettings(diversity_std=diversity_std)
        optimized = optimize_images(
            collapsed,
            lambda x: trainer.centroids.compute_diversity_loss(
                compute_statistics(trainer, x)[0], soft_labels, latents
            ),
            30,
        )
        return torch.cat(compute_statistics(trainer, optimized)[0], 1).var(0).mean()

    assert compute_variance(0.2) > 3 * compute_variance(0.0)


@run_in_framework_process("torch")
def test_clusterq_with_zero_weights_equals_gdfq():
    import torch

    def compute_gradient(uses_centroids, alignment_weight=0, diversity_weight=0):
        trainer = create_trainer(
            uses_centroids, alignment_weight=alignment_weight, diversity_weight=diversity_weight
        )
        torch.manual_seed(1)
        loss = trainer.compute_loss(trainer.generate_batch())
        return torch.autograd.grad(loss, next(trainer.generator.parameters()))[0]

    gdfq_gradient = compute_gradient(False)

    assert (compute_gradient(True) - gdfq_gradient).norm() < 1e-3 * gdfq_gradient.norm()
    for weights in ((0.9, 0), (0, 0.1)):
        assert (compute_gradient(True, *weights) - gdfq_gradient).norm() > 3e-3 * gdfq_gradient.norm()


@run_in_framework_process("torch")
def test_a_student_step_changes_only_the_student():
    import torch

    from trimkit.adapters.torch.quantization.student import Student

    trainer, options = create_trainer(), QuantizeOptions(weight_bits=4, activation_bits=4)
    student = Student(train_classifier(), [[x.numpy() for x in trainer.generate_samples(64)]], options)
    frozen = (train_classifier().network, trainer.teacher.network, student.float_network)

    def clone_tensors(*networks):
        return [
            x.detach().clone() for network in networks for x in (*network.parameters(), *network.buffers())
        ]

    def is_unchanged(before, *networks):
        return all(map(torch.equal, before, clone_tensors(*networks), strict=True))

    float_models, buffers = clone_tensors(*frozen), copy.deepcopy(list(student.network.buffers()))
    batch = trainer.train_step()
    trainer.optimizer.zero_grad()
    generator, student_tensors = clone_tensors(trainer.generator), clone_tensors(student.network)
    student.train_step(trainer.compute_student_loss(student, batch), 0.0)

    assert not is_unchanged(student_tensors, student.network)
    assert is_unchanged(float_models, *frozen)
    assert is_unchanged(generator, trainer.generator)
    assert all(weight.grad is None for weight in trainer.generator.parameters())
    # The student's BatchNorm is folded, so it has no running statistics to drift.
    assert all(map(torch.equal, buffers, student.network.buffers(), strict=True))
