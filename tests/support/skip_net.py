import torch
from torch import nn


class SkipNet(nn.Module):
    """Residuals with and without a ReLU, a depthwise layer, and a skip tensor that outlives its addition."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.MaxPool2d(2))
        self.linear_branch = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU6(), nn.Conv2d(16, 16, 1)
        )
        self.relu_branch = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 1))
        self.merge, self.head = nn.Conv2d(32, 16, 1), nn.Linear(256, 10)

    def forward(self, images):
        skip = self.stem(images)
        x = skip + self.linear_branch(skip)
        x = (x + self.relu_branch(x)).relu()
        return self.head(self.merge(torch.cat([x, skip], 1)).relu().flatten(1))
