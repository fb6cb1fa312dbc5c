"""DoubleU-NetPlus: two U-Nets in a row, the second seeing the image times the first one's mask."""

import torch
from efficientnet import EfficientNet
from layers import ConvBn, Mlp, first_max, max_and_mean, plane_max
from torch import Tensor, nn
from torch.nn import functional as F

WIDTHS = [32, 64, 128, 256]
BRIDGE = 64


def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=False).to(x.dtype)


class SeGate(Mlp):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels // 8, channels)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mean((2, 3))).sigmoid()[:, :, None, None]


class Tam(nn.Module):
    """Triple attention module: the mean of squeeze-excitation, channel and spatial attention."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.se = SeGate(channels)
        self.channel = Mlp(2 * channels, channels // 8, channels)
        self.spatial = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def gates(self, x: Tensor) -> list[Tensor]:
        channel = self.channel(torch.cat([plane_max(x), x.mean((2, 3))], 1))
        return [self.se(x), channel.sigmoid()[:, :, None, None], self.spatial(max_and_mean(x, 1)).sigmoid()]

    def forward(self, x: Tensor) -> Tensor:
        se, channel, spatial = self.gates(x)
        return x * ((se + channel + spatial) / 3)


class AgResidual(nn.Module):
    """Attention-guided residual block: two 3x3 convolutions beside a 1x1 shortcut, joined, then TAM."""

    def __init__(self, cin: int, cout: int) -> None:
        super().__init__()
        half = cout // 2
        self.first, self.second = ConvBn(cin, half), ConvBn(half, half)
        self.shortcut = ConvBn(cin, half, 1)
        self.tam = Tam(cout)

    def forward(self, x: Tensor) -> Tensor:
        return self.tam(torch.cat([self.second(self.first(x)), self.shortcut(x)], 1))


class Mkrc(nn.Module):
    """Multi-kernel residual convolution."""

    def __init__(self, cin: int, cout: int) -> None:
        super().__init__()
        half = cout // 2
        self.branches = nn.ModuleList(ConvBn(cin, half, size) for size in (1, 3, 5, 7))
        self.merge = ConvBn(4 * half, half, 1)
        self.shortcut = ConvBn(cin, half, 1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.merge(torch.cat([branch(x) for branch in self.branches], 1)), self.shortcut(x)], 1)


class SeAspp(nn.Module):
    """Atrous spatial pyramid with dilations 1, 1, 2, 6, 10, 13, 16; the first branch is 1x1."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        dilated = [ConvBn(channels, channels, 3, rate) for rate in (1, 2, 6, 10, 13, 16)]
        self.branches = nn.ModuleList([ConvBn(channels, channels, 1), *dilated])
        self.gates = nn.ModuleList(SeGate(channels) for _ in self.branches)
        self.merge = ConvBn(7 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        views = [branch(x) for branch in self.branches]
        return self.merge(torch.cat([view * gate(view) for view, gate in zip(views, self.gates)], 1))


class Tag(nn.Module):
    """Triple attention gate: the coarser gating signal decides how much of each skip pixel passes."""

    def __init__(self, skip_channels: int, channels: int) -> None:
        super().__init__()
        self.skip = nn.Conv2d(skip_channels, channels, 2, stride=2, bias=False)
        self.signal = nn.Conv2d(channels, channels, 1)
        self.tam = Tam(channels)
        self.score = nn.Conv2d(3 * channels, 1, 1)
        self.out = ConvBn(skip_channels, channels, 1, relu=False)

    def forward(self, skip: Tensor, signal: Tensor) -> Tensor:
        joined = F.relu(self.skip(skip) + self.signal(signal))
        attended = torch.cat([joined * gate for gate in self.tam.gates(joined)], 1)
        return self.out(skip * upsample(self.score(attended).sigmoid()))


class Decoder(nn.Module):
    def __init__(self, cin: int, skip_channels: list[int], cout: int) -> None:
        super().__init__()
        self.signal = ConvBn(cin, cout, 1)
        self.tags = nn.ModuleList(Tag(channels, cout) for channels in skip_channels)
        self.block = AgResidual(cin + cout * len(skip_channels), cout)

    def forward(self, x: Tensor, skips: list[Tensor]) -> Tensor:
        signal = self.signal(x)
        return self.block(torch.cat([upsample(x), *(tag(skip, signal) for tag, skip in zip(self.tags, skips))], 1))


class Expansive(nn.Module):
    """One network's bridge, decoders and head. Skips are listed finest level first."""

    def __init__(self, cin: int, skip_channels: list[list[int]], classes: int) -> None:
        super().__init__()
        self.mkrc, self.aspp, self.tam = Mkrc(cin, BRIDGE), SeAspp(BRIDGE), Tam(BRIDGE)
        self.decoders = nn.ModuleList(map(Decoder, [*WIDTHS[1 : len(skip_channels)], BRIDGE], skip_channels, WIDTHS))
        self.head = nn.Conv2d(WIDTHS[0], classes, 1)

    def forward(self, x: Tensor, skips: list[list[Tensor]]) -> Tensor:
        x = self.tam(self.aspp(self.mkrc(x)))
        for level in reversed(range(len(skips))):
            x = self.decoders[level](x, skips[level])
        return self.head(x)


class DoubleUnetPlus(nn.Module):
    """Returns logits: the second network's (the prediction), then the first one's.

    With a `stride` of 2 or 4, all but the backbone work on maps that are that many times smaller.
    """

    bce_weight = 1.0

    def __init__(self, channels: int = 3, classes: int = 1, backbone: int = 7, stride: int = 1) -> None:
        super().__init__()
        self.backbone = EfficientNet(channels, backbone)
        self.dropped = stride.bit_length() - 1
        *skips, bottom = [channels, *self.backbone.widths][self.dropped :]
        widths = WIDTHS[: len(skips)]
        self.first = Expansive(bottom, [[skip] for skip in skips], classes)
        self.encoders = nn.ModuleList(map(AgResidual, [channels, *widths], widths))
        self.second = Expansive(widths[-1], [list(pair) for pair in zip(skips, WIDTHS)], classes)

    def forward(self, image: Tensor) -> list[Tensor]:
        features: list[Tensor] = self.backbone(image)
        *skips, bottom = [image, *features][self.dropped :]
        first = self.first(bottom, [[skip] for skip in skips])
        x, pairs = F.avg_pool2d(image, 1 << self.dropped) * first_max(first.sigmoid(), 1)[:, None], []
        for skip, encoder in zip(skips, self.encoders):
            x = encoder(x)
            pairs.append([skip, x])
            x = F.max_pool2d(x, 2)
        heads = [self.second(x, pairs), first]
        for _ in range(self.dropped):
            heads = [upsample(logits) for logits in heads]
        return heads
