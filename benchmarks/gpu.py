"""Times the training of CIFAR ResNet-18 on a GPU, in trimkit and in plain PyTorch loops.

python benchmarks/gpu.py [trimkit] [tutorial] [workers] [tuned] [--epochs 5]

The images are generated, since throughput does not depend on their content. All runs use SGD, batches of 128,
random crops and flips. Throughput excludes the first epoch, and for trimkit it includes validation.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import parse_benchmarks, print_table, run_in_new_process

IMAGE_COUNT, BATCH_SIZE, WORKER_COUNT = 50_000, 128, 12
MEAN, STD = [0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]


def generate_images() -> tuple[np.ndarray, np.ndarray]:
    """Return noise images whose brightness encodes the class, so that the loss can decrease."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=IMAGE_COUNT)
    noise = rng.integers(128, size=(IMAGE_COUNT, 32, 32, 3), dtype=np.uint8)
    return noise + (12 * labels).astype(np.uint8)[:, None, None, None], labels


def train_with_plain_loop(epochs: int, worker_count: int, is_tuned: bool) -> tuple[float, float, float]:
    """Return the images per second, the seconds until the end of the first epoch, and the final loss."""
    import torch
    from PIL import Image
    from torch import nn
    from torchvision import models, transforms

    pixels, labels = generate_images()
    augmentations = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose([*augmentations, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])

    class ImageDataset(torch.utils.data.Dataset):
        def __len__(self):
            return len(labels)

        def __getitem__(self, index):
            return transform(Image.fromarray(pixels[index])), int(labels[index])

    times = [time.perf_counter()]
    torch.backends.cudnn.benchmark = is_tuned
    memory_format = torch.channels_last if is_tuned else torch.contiguous_format
    model = models.resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    model.to("cuda", memory_format=memory_format)
    optimizer = torch.optim.SGD(
        model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4, fused=is_tuned or None
    )
    workers = {"num_workers": worker_count, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(
        ImageDataset(), BATCH_SIZE, shuffle=True, pin_memory=True, **(workers if worker_count else {})
    )
    for _ in range(epochs):
        losses = []
        for images, targets in loader:
            images = images.to("cuda", non_blocking=True).contiguous(memory_format=memory_format)
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=is_tuned):
                loss = nn.functional.cross_entropy(model(images), targets.to("cuda", non_blocking=True))
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        mean_loss = torch.stack(losses).mean().item()
        times.append(time.perf_counter())
    return IMAGE_COUNT * (epochs - 1) / (times[-1] - times[1]), times[1] - times[0], mean_loss


def train_with_trimkit(epochs: int) -> tuple[float, float, float]:
    """Run the train stage in this process, where its progress events give the time of each step."""
    import json

    from trimkit.adapters.protocols.provider import ExampleData
    from trimkit.adapters.torch import provider
    from trimkit.core import progress
    from trimkit.data.dataset import Dataset
    from trimkit.data.prepare import prepare_dataset
    from trimkit.options.data import DataOptions
    from trimkit.options.jobs import TrainJobOptions
    from trimkit.options.model import ModelOptions
    from trimkit.stages.job import Job
    from trimkit.stages.train import stage
    from trimkit.tasks import resolve_tasks

    with TemporaryDirectory() as root:
        directories = {name: Path(root, name) for name in ("data", "model", "output", "scratch")}
        for directory in directories.values():
            directory.mkdir()
        pixels, labels = generate_images()
        np.savez(
            path := Path(root, "images.npz"),
            x_train=pixels,
            y_train=labels,
            x_test=pixels[:99],
            y_test=labels[:99],
        )
        preprocess = [{"scale": 1 / 255}, {"normalize": {"mean": MEAN, "std": STD}}]
        augment = [{"random_crop": {"padding": 4}}, "flip"]
        data = DataOptions(source="arrays", path=str(path), preprocess=preprocess, augment=augment)
        prepare_dataset(data, directories["data"])
        example = ExampleData(Dataset.open(directories["data"]).train.load_batch([0, 1]), 10)
        model = provider.create_model(ModelOptions(architecture="resnet18_cifar"), example, seed=0)
        model.signature = resolve_tasks(model.signature, model.predict_outputs, "classification")
        model.save(directories["model"])
        sgd = {"optimizer": "sgd", "learning_rate": 0.1, "momentum": 0.9, "weight_decay": 5e-4}
        options = TrainJobOptions(
            stage={"epochs": epochs, "batch_size": BATCH_SIZE, **sgd}, seed=0, is_trained=False
        )
        output, scratch = directories.pop("output"), directories.pop("scratch")
        job, times = Job("torch", options, directories, output, scratch), {0: time.perf_counter()}
        progress.set_listener(lambda event: times.setdefault(event.get("done", 0), time.perf_counter()))
        with job.use_device("cuda"):
            stage.run(job)
        loss = json.loads((output / "history.json").read_bytes())[-1]["loss"]
    last_step, first_epoch_step = max(times), max(times) // epochs
    seconds = times[last_step] - times[first_epoch_step]
    return (last_step - first_epoch_step) * BATCH_SIZE / seconds, times[first_epoch_step] - times[0], loss


def get_gpu_name() -> str:
    import torch

    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


BENCHMARKS = {
    "trimkit": ("trimkit", train_with_trimkit),
    "tutorial": (
        "float32, no loader workers",
        partial(train_with_plain_loop, worker_count=0, is_tuned=False),
    ),
    "workers": (
        f"float32, {WORKER_COUNT} loader workers",
        partial(train_with_plain_loop, worker_count=WORKER_COUNT, is_tuned=False),
    ),
    "tuned": (
        f"bfloat16, channels-last, fused SGD, {WORKER_COUNT} loader workers",
        partial(train_with_plain_loop, worker_count=WORKER_COUNT, is_tuned=True),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parse_benchmarks(parser, BENCHMARKS)
    if arguments.epochs < 2:
        parser.error("--epochs must be at least 2")
    print(run_in_new_process(get_gpu_name))
    rows = []
    for label, train in arguments.benchmarks.values():
        throughput, first_epoch_seconds, loss = run_in_new_process(train, arguments.epochs)
        rows.append((label, f"{throughput:,.0f}", f"{first_epoch_seconds:.1f}", f"{loss:.3f}"))
    print_table(("Loop", "Images per second", "First epoch with setup (s)", "Final loss"), rows)


if __name__ == "__main__":
    main()
