"""ResNet-20 pruned by Torch-Pruning's magnitude pruner and fine-tuned plainly, at the best settings tried.

Arguments: checkpoint, data, fraction of multiply-accumulates to keep, epochs, ONNX file to write.
"""

import copy
import sys
from itertools import product

import numpy as np
import torch
import torch_pruning as tp
from torch import nn
from torch.nn import functional

BATCH_SIZE, VALIDATION_COUNT, RATES = 64, 1500, (0.01, 0.03, 0.1)
IMPORTANCES = {
    "L1": tp.importance.GroupMagnitudeImportance(p=1),
    "L2": tp.importance.GroupMagnitudeImportance(p=2),
    "BatchNorm scale": tp.importance.BNScaleImportance(),
}
EXAMPLE = torch.zeros(2, 3, 32, 32)


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.padding = (width - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, width, 3, width // inputs, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.padding:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return (x + y).relu()


class ResNet20(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Block(inputs, width), Block(width, width), Block(width, width))
            for inputs, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu())))
        return self.linear(x.mean((2, 3)))


def count_macs(model):
    """Count convolutions and dense layers only, as trimkit does."""
    counts = []
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(lambda m, _, y: counts.append(m.weight.numel() * y[0, 0].numel()))
    model(EXAMPLE)
    return sum(counts)


def prune_model(parent, macs_fraction, importance, is_global):
    """Return the smallest model that is no smaller than `macs_fraction` of `parent`."""
    low, high, best, min_macs = 0.0, 1.0, parent, macs_fraction * count_macs(parent)
    for _ in range(8):
        model, ratio = copy.deepcopy(parent), (low + high) / 2
        # The padded shortcuts fix the width of the residual path.
        fixed = [model.conv1, model.linear, *(m.conv2 for m in model.modules() if isinstance(m, Block))]
        tp.pruner.MagnitudePruner(
            model, EXAMPLE, importance, is_global, pruning_ratio=ratio, ignored_layers=fixed
        ).step()
        low, high, best = (ratio, high, model) if count_macs(model) >= min_macs else (low, ratio, best)
    return best


def forward(model, pixels):
    images = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    with torch.autocast("cpu", torch.bfloat16, torch.cpu._is_avx512_bf16_supported()):
        return model(images.permute(0, 3, 1, 2)).float()


def fine_tune(model, pixels, labels, rate, steps):
    model = copy.deepcopy(model).to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(steps, 1))
    rng, padded = np.random.default_rng(0), functional.pad(pixels, (0, 0, 4, 4, 4, 4))
    order = np.concatenate(
        [rng.permutation(len(labels)) for _ in range(steps * BATCH_SIZE // len(labels) + 1)]
    )
    for rows in order[: steps * BATCH_SIZE].reshape(steps, BATCH_SIZE):
        corners = zip(rows, *rng.integers(0, 9, (2, BATCH_SIZE)), strict=True)
        batch = torch.stack([padded[row, top : top + 32, left : left + 32] for row, top, left in corners])
        flipped = rng.random(BATCH_SIZE) < 0.5
        batch[flipped] = batch[flipped].flip(2)
        optimizer.zero_grad()
        functional.cross_entropy(forward(model, batch), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def main(checkpoint, data, macs_fraction, epochs, path):
    parent = ResNet20().eval()
    weights = torch.load(checkpoint, "cpu", weights_only=True)["state_dict"]
    parent.load_state_dict({name.removeprefix("module."): value for name, value in weights.items()})
    with np.load(data) as arrays:
        pixels, labels = torch.tensor(arrays["x_train"]), torch.tensor(arrays["y_train"]).long().ravel()
    steps = int(epochs) * len(labels) // BATCH_SIZE

    def run_trial(title, model, rate, step_count):
        model = fine_tune(model, pixels[VALIDATION_COUNT:], labels[VALIDATION_COUNT:], rate, step_count)
        with torch.no_grad():
            outputs = torch.cat([forward(model, batch) for batch in pixels[:VALIDATION_COUNT].split(100)])
        loss = functional.cross_entropy(outputs, labels[:VALIDATION_COUNT]).item()
        print(f"- {title}, rate {rate}, {step_count} steps: loss {loss:.3f} on held-out images", flush=True)
        return loss

    models = {
        f"{name}, {scope}": prune_model(parent, float(macs_fraction), importance, scope == "global")
        for (name, importance), scope in product(IMPORTANCES.items(), ("layer", "global"))
    }
    title = min(models, key=lambda title: run_trial(title, models[title], RATES[0], steps // 50))
    rate = min(RATES, key=lambda rate: run_trial(title, models[title], rate, steps // 16))
    print(f"- Chosen: {title}, rate {rate}", flush=True)
    model = fine_tune(models[title], pixels, labels, rate, steps).to(memory_format=torch.contiguous_format)
    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(model, (EXAMPLE,), path, dynamic_shapes=shapes, external_data=False, verbose=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
