from torch import nn


class ResidualNet(nn.Module):
    """Five convolutions: the minimum for which ClusterQ treats one layer as shallow."""

    def __init__(self, has_batch_norm):
        super().__init__()

        def build_block(inputs, outputs, stride=1):
            norm = nn.BatchNorm2d(outputs) if has_batch_norm else nn.Identity()
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), norm)

        self.stem, self.downsample, self.last = (
            build_block(1, 8),
            build_block(8, 16, 2),
            build_block(16, 16, 2),
        )
        self.branch = nn.Sequential(build_block(16, 16), nn.ReLU(), build_block(16, 16))
        self.head = nn.Linear(16, 10)

    def forward(self, images):
        x = self.downsample(self.stem(images).relu()).relu()
        x = (x + self.branch(x)).relu()
        return self.head(self.last(x).relu().mean((2, 3)))
