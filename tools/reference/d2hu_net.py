"""D2HU-Net, written the way the paper's equations read. Equation numbers are the paper's."""

import json
import math
from collections.abc import Callable
from functools import partial

import torch
from layers import BatchNorm, ConvBn, Mlp, max_and_mean, plane_max
from torch import Tensor, nn
from torch.nn import functional as F


class DynamicConvBn(nn.Module):
    """Eq. 1, then batch norm and ReLU. Convolution is linear, so the kernels are mixed first."""

    per_sample_calls = False  # the same function as one grouped call; bench.py times both

    def __init__(self, cin: int, cout: int, experts: int) -> None:
        super().__init__()
        self.router = Mlp(cin, max(cin // 4, 8), experts)
        bound = (9 * cin) ** -0.5
        self.weight = nn.Parameter(torch.empty(experts, cout, cin, 3, 3).uniform_(-bound, bound))
        self.bn = BatchNorm(cout)

    def forward(self, x: Tensor) -> Tensor:
        n, cin, h, w = x.shape
        routing = self.router(x.mean((2, 3))).softmax(1)
        kernels = (routing @ self.weight.flatten(1)).view(n, -1, cin, 3, 3)
        if self.per_sample_calls:
            y = torch.cat([F.conv2d(image, kernel, padding=1) for image, kernel in zip(x.split(1), kernels)])
        else:
            y = F.conv2d(x.reshape(1, -1, h, w), kernels.flatten(0, 1), padding=1, groups=n).view(n, -1, h, w)
        return F.relu(self.bn(y))


class Dml(nn.Module):
    """Dynamic multi-scale layered module, eq. 2-4. Inside, its width is rounded up to a multiple of 32."""

    def __init__(self, cin: int, cout: int, experts: int) -> None:
        super().__init__()
        inner = 32 * math.ceil(cout / 32)
        quarter = inner // 4
        self.first = DynamicConvBn(cin, inner, experts)
        self.scales = nn.ModuleList(ConvBn(quarter, quarter) for _ in range(3))
        self.exchange = nn.Conv2d(quarter, quarter, 1, bias=False)
        self.merge = nn.Conv2d(inner, inner, 1, bias=False)
        self.second = DynamicConvBn(inner, cout, experts)

    def forward(self, x: Tensor) -> Tensor:
        f1, f2, f3, f4 = self.first(x).chunk(4, 1)
        f2 = self.scales[0](f2)
        f3 = self.scales[1](f3 + f2)
        f4 = self.scales[2](f4 + f3)
        shared = self.exchange(f1 + f2 + f3 + f4)
        return self.second(self.merge(torch.cat([f + shared for f in (f1, f2, f3, f4)], 1)))


def plain_block(cin: int, cout: int) -> nn.Module:
    return nn.Sequential(ConvBn(cin, cout), ConvBn(cout, cout))


class FourViewAttention(nn.Module):
    """Eq. 5-12. Rotating, pooling and rotating back is pooling along that axis, so nothing rotates."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channel = Mlp(channels, channels // 2, channels)
        self.channel_height = ConvBn(2, 1, 7, relu=False)
        self.channel_width = ConvBn(2, 1, 7, relu=False)
        self.spatial = ConvBn(2, 1, 7, relu=False)
        self.view_logits = nn.Parameter(torch.zeros(4))

    def forward(self, x: Tensor) -> Tensor:
        gates = [
            (self.channel(plane_max(x)) + self.channel(x.mean((2, 3))))[:, :, None, None],
            self.channel_height(max_and_mean(x, 3))[:, 0, :, :, None],
            self.channel_width(max_and_mean(x, 2))[:, 0, :, None, :],
            self.spatial(max_and_mean(x, 1)),
        ]
        c, ch, cw, hw = (weight * gate.sigmoid() for weight, gate in zip(self.view_logits.softmax(0), gates))
        return x * (c + ch + cw + hw)


class Msaf(nn.Module):
    """Multi-layer spatial attention fusion: attend to each input, then select between them per channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.skip = FourViewAttention(channels)
        self.guide = FourViewAttention(channels)
        self.select = Mlp(channels, channels // 2, 2 * channels)

    def forward(self, skip: Tensor, guide: Tensor) -> Tensor:
        skip, guide = self.skip(skip), self.guide(guide)
        weights = self.select((skip + guide).mean((2, 3))).unflatten(1, (2, -1, 1, 1)).softmax(1).to(skip.dtype)
        return weights[:, 0] * skip + weights[:, 1] * guide


class Halving(ConvBn):
    """A step of the stem."""

    def __init__(self, cin: int, cout: int) -> None:
        super().__init__(cin, cout)
        self.conv = nn.Conv2d(cin, cout, 4, stride=2, padding=1, bias=False)


class Decoder(nn.Module):
    def __init__(self, cin: int, cout: int, block: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(cin, cout, 4, stride=2, padding=1)
        self.block = block(2 * cout, cout)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.block(torch.cat([skip, self.up(x)], 1))


class D2huNet(nn.Module):
    """Returns logits: the deep heads, finest (the prediction) first, then the shallow head.

    `dml`, `shallow` and `msaf` are the paper's ablations. With all three off it is a U-Net. With a `stride`
    of 2 or 4, the first level is that many times smaller than the image.
    """

    bce_weight = 0.5

    def __init__(
        self,
        channels: int = 3,
        classes: int = 1,
        width: int = 32,
        max_width: int = 512,
        dml: bool = True,
        shallow: bool = True,
        msaf: bool = True,
        levels: int = 6,
        stride: int = 1,
        experts: int = 8,
    ) -> None:
        super().__init__()
        widths = [min(width << level, max_width) for level in range(levels)]
        stem = [channels, *{1: [], 2: [width], 4: [width // 2, width]}[stride]]
        block = partial(Dml, experts=experts) if dml else plain_block
        decoded = range(levels - 1)
        self.stem = nn.Sequential(*(Halving(cin, cout) for cin, cout in zip(stem, stem[1:])))
        self.encoders = nn.ModuleList(block(cin, cout) for cin, cout in zip([stem[-1], *widths], widths))
        self.deep = nn.ModuleList(Decoder(widths[i + 1], widths[i], block) for i in decoded)
        self.heads = nn.ModuleList(nn.Conv2d(widths[i], classes, 1) for i in decoded)
        if stride > 1:
            self.heads[0] = nn.ConvTranspose2d(width, classes, 4, stride=2, padding=1)
        self.stride, self.has_shallow, self.has_msaf = stride, shallow, shallow and msaf
        if self.has_shallow:
            self.shallow = nn.ModuleList(Decoder(widths[i + 1], widths[i], block) for i in range(max(levels - 3, 1)))
            self.shallow_head = nn.Conv2d(width, classes, 1)
            self.guides = nn.ModuleList(nn.Conv2d(width, widths[i], 1) for i in decoded)
        if self.has_msaf:
            self.fusions = nn.ModuleList(Msaf(widths[i]) for i in decoded)

    def forward(self, x: Tensor) -> list[Tensor]:
        x, skips = self.stem(x), []
        for level, encoder in enumerate(self.encoders):  # E1..E5, then the bottleneck
            x = encoder(F.max_pool2d(x, 2) if level else x)
            skips.append(x)
        outputs = []
        if self.has_shallow:
            guide = skips[len(self.shallow)]
            for level in reversed(range(len(self.shallow))):
                guide = self.shallow[level](guide, skips[level])
            outputs.append(self.shallow_head(guide))
            for level in range(len(self.deep)):
                guide = F.avg_pool2d(guide, 2) if level else guide
                hint = self.guides[level](guide)
                skips[level] = self.fusions[level](skips[level], hint) if self.has_msaf else skips[level] + hint
        for level in reversed(range(len(self.deep))):
            x = self.deep[level](x, skips[level])
            outputs.append(self.heads[level](x))
        if self.stride == 4:
            outputs[-1] = F.interpolate(outputs[-1], scale_factor=2, mode="bilinear")
        return outputs[::-1]


def load(path: str) -> D2huNet:
    """The network in one of d2hu's checkpoints."""
    from safetensors import safe_open
    from safetensors.torch import load_file

    network = json.loads(safe_open(path, "pt").metadata()["d2hu"])["header"]["network"]
    settings = {key: value for key, value in network["architecture"].items() if key != "name"}
    net = D2huNet(network["channels"], network["classes"], **settings)
    net.load_state_dict(load_file(path))
    return net
