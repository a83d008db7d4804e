"""Factories of PyTorch test models. Only framework processes import this module."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


def _randomize_batch_norms(network):
    """Randomize BatchNorm tensors, so that incorrect folding or training mode changes the output."""
    for layer in network.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.running_mean.normal_(0, 0.2)
            layer.running_var.uniform_(0.5, 2)
            layer.weight.data.uniform_(0.5, 1.5)
    return network


class Small(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        )
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.dropout = nn.Dropout(0.5)
        self.head = nn.Linear(width * 16, 4)
        _randomize_batch_norms(self)

    def forward(self, images):
        x = self.stem(images)
        x = functional.max_pool2d(functional.relu6(x + self.depthwise(x)), 2)
        return self.head(self.dropout(x.view(x.size(0), -1)))


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding="same", bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU6(),
            nn.Conv2d(8, 8, 3, 2, 1, groups=8),
            nn.Hardswish(),
            nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2),
            nn.SiLU(),
        )
        self.shared = nn.Conv2d(8, 8, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.last = nn.Sequential(
            nn.Conv2d(16, 8, 1),
            nn.Upsample(scale_factor=2),
            nn.PReLU(8),
            nn.MaxPool2d(3, 2, 1),
            nn.Upsample(scale_factor=2),
            nn.ZeroPad2d(1),
            nn.AvgPool2d(2),
            nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect"),
            nn.InstanceNorm2d(4),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.Dropout2d(),
            nn.AdaptiveMaxPool2d(2),
            nn.Flatten(),
            nn.Linear(16, 4),
            nn.Softmax(1),
        )
        _randomize_batch_norms(self)

    def forward(self, images):
        x = self.first(images)
        y = self.shared(torch.relu(self.shared(x)))
        return self.last(torch.cat([x * self.gate(x), y], 1))


class Activations(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8))
        names = (
            "ReLU ReLU6 LeakyReLU PReLU ELU SELU CELU GELU SiLU Mish Hardswish Hardsigmoid Hardtanh Sigmoid "
            "LogSigmoid Tanh Tanhshrink Softplus Softsign Softshrink Hardshrink RReLU"
        )
        self.activations = nn.ModuleList(getattr(nn, name)() for name in names.split())
        self.activations.extend([nn.GELU("tanh"), nn.Softmax(1), nn.LogSoftmax(1), nn.LayerNorm(8), nn.GLU()])
        _randomize_batch_norms(self)

    def forward(self, x):
        x = 3 * self.first(x)
        return torch.cat([activation(x) for activation in self.activations], 1)


class UncommonLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers_2d = nn.ModuleList(
            [
                *(nn.AdaptiveMaxPool2d(3), nn.AdaptiveAvgPool2d(3), nn.MaxPool2d(2, ceil_mode=True)),
                *(nn.LPPool2d(2, 2), nn.LocalResponseNorm(3), nn.PixelShuffle(2), nn.ChannelShuffle(2)),
                *(nn.ReplicationPad2d(1), nn.CircularPad2d(1), nn.RMSNorm(5), nn.Softmin(1)),
                *(nn.ConvTranspose2d(4, 2, 2, 2), nn.GroupNorm(2, 4)),
            ]
        )
        self.layers_3d = nn.Sequential(nn.Conv3d(1, 2, 2), nn.MaxPool3d(2, 1), nn.AvgPool3d(2))
        self.layers_1d = nn.Sequential(nn.ConvTranspose1d(4, 2, 2, 2), nn.AvgPool1d(2))
        self.rnn, self.bilinear = nn.RNN(5, 3, batch_first=True), nn.Bilinear(5, 5, 2)

    def forward(self, x):
        results = [layer(x) for layer in self.layers_2d]
        results += [self.layers_3d(x[:, None]), self.layers_1d(x.flatten(2)), self.rnn(x[:, 0, :2])[0]]
        results.append(self.bilinear(x[:, 0, 0], x[:, 0, 1]))
        return torch.cat([result.flatten(1) for result in results], 1)


class Sequences(nn.Module):
    """Has two named inputs, one of them integer, and a sigmoid output of shape (batch,)."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.convolution = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.MaxPool1d(2))
        self.lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head = nn.Linear(8 + 8 + 3, 1)
        _randomize_batch_norms(self)

    def forward(self, tokens, extras):
        x = self.convolution(self.embedding(tokens).transpose(1, 2)).transpose(1, 2)
        x = self.gru(self.lstm(x)[0])[0]
        features = torch.cat([x[:, -1], self.attention(x).mean(1), extras], 1)
        return torch.sigmoid(self.head(features)).squeeze(1)


class ClassToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 6))
        self.mix, self.head = nn.Linear(5, 5), nn.Linear(6, 3)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        return {"logits": self.head(self.mix(x.transpose(1, 2))[..., 0])}


def build_conv1d():
    return nn.Sequential(nn.Conv1d(4, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))


def build_grayscale():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(72, 2), nn.LogSoftmax(1))


def build_autoencoder():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 3, 1))


class SliceAssignment(nn.Module):
    """Writes into a slice, and multiplies by a bare parameter."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), nn.Parameter(torch.randn(6, 3))

    def forward(self, x):
        x = self.first(x)
        x[:, :2] *= 3
        return x.relu_() @ self.last


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Eigenvalues(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x.reshape(-1, 2, 2))


class FixedView(nn.Module):
    """Flattens to a constant width, so that a larger sample becomes several rows."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        return self.head(x.view(-1, 64))


class Maps(NamedTuple):
    mask: torch.Tensor
    cells: torch.Tensor


@dataclass
class Heads:
    maps: Maps
    scores: dict
    x: torch.Tensor
    unused: None = None


class NestedOutputs(nn.Module):
    """Outputs of several layouts, kinds and dtypes. One is named like the input, and two are equal."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.Linear(4, 2)
        self.register_buffer("anchors", torch.arange(5.0))

    def forward(self, x):
        features = self.stem(x)
        logits = self.head(features.relu().mean((2, 3)))
        scores = {
            "positive": logits.softmax(1)[:, 1],
            "label": logits.argmax(1),
            "logits": [logits, logits],
            "rows": features.permute(0, 2, 3, 1).reshape(-1, 4),
            "anchors": self.anchors,
        }
        return Heads(Maps(features.sigmoid(), features.permute(0, 2, 3, 1)), scores, features.flatten(2))


class Thresholded(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(6, 4)

    def forward(self, x):
        scores = self.dense(x)
        return scores, scores[scores[:, 0] > 5].reshape(-1, 2, 2)


class SpatialAttention(nn.Module):
    """Reshapes with computed heights and widths, and has a stride of 2."""

    def __init__(self):
        super().__init__()
        self.stem, self.mixer = nn.Conv2d(3, 4, 3, 2, 1), nn.Linear(4, 4)

    def forward(self, x):
        features = self.stem(x)
        batch_size, channels, height, width = features.shape
        tokens = self.mixer(features.view(batch_size, channels, height * width).transpose(1, 2))
        features = tokens.transpose(1, 2).reshape(batch_size, channels, height, width)
        return functional.interpolate(features, x.shape[2:], mode="bilinear"), tokens


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(20, 8), nn.Embedding(40, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def forward(self, input_ids, attention_mask):
        states = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        is_padding = torch.cat([attention_mask[:, :1] < 0, attention_mask[:, 1:] == 0], 1)
        states = self.encoder(states, src_key_padding_mask=is_padding)
        return {"states": states, "pooled": states[:, 0]}


class ParityBranch(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 1)

    def forward(self, x):
        return super().forward(x.flip(2) if x.shape[2] % 2 else x)


def build_strided_convolutions():
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 2, 3, 2, 1))


def build_detector(family):
    """Return a torchvision detector whose backbone is one convolution."""
    from torchvision.models import detection

    backbone = nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = [32] if family == "SSD" else 32
    if family == "SSD":
        return detection.ssd.SSD(backbone, detection.anchor_utils.DefaultBoxGenerator([[2]]), (32, 32), 3)
    anchors = detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    prefix = "rpn_" if family == "FasterRCNN" else ""
    threshold = {"box_score_thresh" if prefix else "score_thresh": 0}
    settings = {f"{prefix}anchor_generator": anchors, "min_size": 30, "max_size": 60, **threshold}
    return getattr(detection, family)(backbone, 3, **settings)


def build_segmenter():
    from torchvision.models import _utils, segmentation

    layers = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, 2, 1))
    backbone = _utils.IntermediateLayerGetter(layers, {"0": "aux", "1": "out"})
    return segmentation.FCN(backbone, nn.Conv2d(4, 3, 1), nn.Conv2d(4, 3, 1))


def build_instance_norms():
    norms = [
        nn.InstanceNorm2d(4),
        nn.InstanceNorm2d(4, affine=True),
        nn.InstanceNorm2d(4, track_running_stats=True),
    ]
    nn.init.uniform_(norms[1].weight, 0.5, 2)
    nn.init.uniform_(norms[2].running_var, 0.5, 2)
    blocks = [nn.Sequential(nn.Conv2d(4, 4, 1), norm, nn.Tanh()) for norm in norms]
    return nn.Sequential(nn.Conv2d(3, 4, 3), *blocks, nn.Flatten(), nn.Linear(64, 3))


def build_batch_statistics():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, track_running_stats=False), nn.ReLU(), nn.Flatten(2)),
        *(nn.BatchNorm1d(4, affine=False, track_running_stats=False), nn.Flatten(), nn.Linear(64, 3)),
    )


class ModeBlocks(nn.Module):
    """Has an autocast block with two results inside a `no_grad` block, and a second autocast block."""

    def __init__(self, use_autocast=True):
        super().__init__()
        self.use_autocast = use_autocast
        self.backbone, self.head = nn.Conv2d(3, 4, 3), nn.Linear(64, 3)

    def forward(self, x):
        with torch.no_grad():
            with torch.autocast("cpu", enabled=self.use_autocast):
                features = self.backbone(x)
                gate = features.tanh()
            features = features.float() * gate.float()
        with torch.autocast("cpu", enabled=self.use_autocast):
            return self.head(features.flatten(1))
