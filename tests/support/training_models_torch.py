import torch
from torch import nn
from torch.nn.utils import prune


class BranchedCnn(nn.Module):
    """Has an addition, a concatenation, depthwise layers, a gate, and a flatten by `view`."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(1, 24, 3, padding=1, bias=False), nn.BatchNorm2d(24)
        self.block = nn.Sequential(
            nn.Conv2d(24, 32, 1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, padding="same", groups=32),
            nn.Conv2d(32, 24, 1),
        )
        self.left, self.right = nn.Conv2d(24, 16, 1, 2), nn.Conv2d(24, 16, 3, 2, 1)
        self.gate = nn.Conv2d(32, 32, 1)
        self.hidden, self.head = nn.Linear(512, 32), nn.Linear(32, 10)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        x = x + self.block(x)
        x = torch.cat([self.left(x), self.right(x)], 1).relu()
        x = x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()
        return self.head(self.hidden(x.view(x.size(0), -1)).relu()).softmax(1)


build_branched_cnn = BranchedCnn


class FixedWidthMlp(nn.Module):
    """The first layer's width is hard-coded in `forward`."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(64, 32), nn.Linear(32, 64), nn.Linear(64, 10)

    def forward(self, x):
        x = self.first(x).relu().reshape(-1, 4, 8).transpose(1, 2).reshape(-1, 32)
        return self.head(self.second(x).relu())


def build_dropout_mlp():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.Linear(32, 10))


def build_binary_classifier():
    return nn.Sequential(nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid())


class LstmClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 24, batch_first=True), nn.Linear(24, 10)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


build_lstm = LstmClassifier


def build_sequential_cnn():
    convolutions = [
        nn.Sequential(nn.Conv2d(*sizes, 3, 1, 1), nn.ReLU()) for sizes in ((1, 32), (32, 64), (64, 32))
    ]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * 64, 10))


class AffineParametrization(nn.Module):
    def forward(self, weight):
        return 2 * weight + 0.01


def build_parametrized(kind):
    """Return a CNN whose three layers compute their weights in the way that `kind` names."""
    parametrize_layer = {
        "weight_norm_hook": nn.utils.weight_norm,
        "spectral_norm_hook": nn.utils.spectral_norm,
        "prune_hook": lambda layer: prune.random_unstructured(layer, "weight", 0.1),
        "weight_norm": nn.utils.parametrizations.weight_norm,
        "spectral_norm": nn.utils.parametrizations.spectral_norm,
        "custom": lambda layer: nn.utils.parametrize.register_parametrization(
            layer, "weight", AffineParametrization()
        ),
    }[kind]
    first, second, head = map(
        parametrize_layer, (nn.Conv2d(1, 16, 3), nn.Conv2d(16, 16, 3), nn.Linear(256, 10))
    )
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), head)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU())
        self.bottleneck = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(12, 24, 3, padding=1), nn.ReLU())
        self.upsample = nn.ConvTranspose2d(24, 12, 3, 2, padding=1, output_padding=1)
        self.decoder, self.head = nn.Conv2d(24, 12, 3, padding=1), nn.Conv2d(12, 3, 1)

    def forward(self, x):
        skip = self.encoder(x)
        return self.head(self.decoder(torch.cat([self.upsample(self.bottleneck(skip)), skip], 1)).relu())


build_unet = UNet


class MultiHeadMlp(nn.Module):
    """Also returns the hidden layer that both heads read."""

    def __init__(self):
        super().__init__()
        self.stem, self.hidden = nn.Linear(6, 64), nn.Linear(64, 24)
        self.category, self.amounts = nn.Linear(24, 2), nn.Linear(24, 2)

    def forward(self, x):
        features = self.hidden(self.stem(x).relu()).relu()
        return {"amounts": self.amounts(features), "category": self.category(features), "features": features}


build_multi_head_mlp = MultiHeadMlp


class WideAndDeep(nn.Module):
    def __init__(self, deep):
        super().__init__()
        self.deep, self.wide = deep, nn.Linear(6, 2)

    def forward(self, x):
        return self.deep(x) + self.wide(x)


def build_regressor(head):
    layers = [nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2, bias=head != "no_bias")]
    if head == "sum":
        return WideAndDeep(nn.Sequential(*layers))
    return nn.Sequential(*layers, *{"relu": [nn.ReLU()], "batch_norm": [nn.BatchNorm1d(2)]}.get(head, []))


def build_tagger():
    return nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
