"""PyTorch models for the tests of QAT, reconstruction, synthesis and the GPU. Images are 8 x 8 digits."""

import random

import torch
from torch import nn


def build_block(input_channels, output_channels):
    convolution = nn.Conv2d(input_channels, output_channels, 3, padding=1)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())


class MultiHead(nn.Module):
    """Takes any image size. Its regression is far from 0, and `label` has no gradient."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(build_block(1, 16), build_block(16, 16))
        self.classes, self.ink, self.mask = nn.Linear(16, 10), nn.Linear(16, 1), nn.Conv2d(16, 2, 1)

    def forward(self, images):
        features = self.trunk(images)
        ink, logits = self.ink(features.mean((2, 3))), self.classes(features.amax((2, 3)))
        return {"ink": ink, "classes": logits, "mask": self.mask(features), "label": logits.argmax(1)}


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Sequential(build_block(1, 8), build_block(8, 8)), nn.Conv2d(8, 1, 1)

    def forward(self, images):
        return images - self.head(self.trunk(images))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Sequential(build_block(1, 16), build_block(16, 4)), nn.Linear(48, 10)
        self.lstm = nn.LSTM(32, 48, num_layers=2, batch_first=True, dropout=0.1)

    def forward(self, images):
        rows = self.stem(images).transpose(1, 2).flatten(2)
        return self.head(self.lstm(rows)[0].mean(1))


class CreatesTensors(nn.Module):
    """Names no device for its tensors, and has a tensor attribute that is not a buffer."""

    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Sequential(build_block(1, 8), build_block(8, 8)), nn.Linear(512, 10)
        self.offset = torch.full((1, 1, 8, 8), 0.1)

    def forward(self, images):
        images = images + self.offset + torch.arange(8) / 80
        if self.training:
            images = images + 0.01 * torch.randn(images.shape)
        return self.head(self.trunk(images).flatten(1))


class HostDependent(nn.Module):
    """Depends on the host's state in the way that `dependency` names."""

    def __init__(self, dependency):
        super().__init__()
        self.trunk, self.head = build_block(1, 8), nn.Linear(512, 10)
        self.dependency, self.step, self.calls = dependency, 0, []

    def forward(self, images):
        if self.training:
            self.calls.append(None)
            if self.dependency == "random":
                images = images * random.uniform(0.9, 1.1)
            elif self.dependency == "counter":
                self.step += 1
            elif self.dependency == "value" and images.mean() > 10:
                images = images / 10
        if self.dependency == "cpu_tensor":
            images = images + torch.zeros(8, device="cpu")
        return self.head(self.trunk(images).flatten(1))
