"""Trains on images as the PyTorch tutorials do: a DataLoader, per-sample transforms, float32.

Arguments: `mnist` or `cifar`, data, epochs. Prints the test accuracy.
"""

import json
import sys

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import models, transforms

job, data, epochs = sys.argv[1], np.load(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(0)


class ImageDataset(Dataset):
    def __init__(self, split, steps):
        self.pixels, self.labels = data[f"x_{split}"], data[f"y_{split}"].ravel()
        self.transform = transforms.Compose(steps)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), int(self.labels[index])


if job == "mnist":
    model = nn.Sequential(nn.Conv2d(1, 12, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2028, 10))
    optimizer, batch_size, augmentations = torch.optim.Adam(model.parameters()), 32, []
    normalize = transforms.Normalize(0.1307, 0.3081)
else:
    model = models.resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    optimizer, batch_size = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4), 128
    augmentations = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    normalize = transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))

loader = DataLoader(
    ImageDataset("train", [*augmentations, transforms.ToTensor(), normalize]), batch_size, shuffle=True
)
for _ in range(epochs):
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

model.eval()
test = ImageDataset("test", [transforms.ToTensor(), normalize])
with torch.no_grad():
    correct = sum((model(images).argmax(1) == labels).sum() for images, labels in DataLoader(test, 100))
print(json.dumps([int(correct) / len(test)]))
