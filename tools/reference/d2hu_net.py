"""D2HU-Net, written the way the paper's equations read. Equation numbers are the paper's. Its 3D form is ours."""

import json
import math

import torch
from layers import BatchNorm, Conv, ConvBn, Doubling, Mlp, max_and_mean, plane_max
from torch import Tensor, nn
from torch.nn import functional as F


class DynamicConvBn(nn.Module):
    """Eq. 1, then batch norm and ReLU. Convolution is linear, so the kernels are mixed first."""

    per_sample_calls = False  # the same function as one grouped call; bench.py times both

    def __init__(self, cin: int, cout: int, experts: int, is_3d: bool) -> None:
        super().__init__()
        self.router = Mlp(cin, max(cin // 4, 8), experts)
        kernel = (3,) * (3 if is_3d else 2)
        bound = (math.prod(kernel) * cin) ** -0.5
        self.weight = nn.Parameter(torch.empty(experts, cout, cin, *kernel).uniform_(-bound, bound))
        self.bn = BatchNorm(cout)

    def forward(self, x: Tensor) -> Tensor:
        n, _, *sides = x.shape
        routing = self.router(x.mean(tuple(range(2, x.ndim)))).softmax(1)
        kernels = (routing @ self.weight.flatten(1)).view(n, *self.weight.shape[1:])
        if kernels.ndim == x.ndim:  # a planar kernel on a volume
            kernels = kernels[:, :, :, None]
        conv, padding = F.conv2d if x.ndim == 4 else F.conv3d, [side // 2 for side in kernels.shape[3:]]
        if self.per_sample_calls:
            y = torch.cat([conv(image, kernel, padding=padding) for image, kernel in zip(x.split(1), kernels)])
        else:
            y = conv(x.reshape(1, -1, *sides), kernels.flatten(0, 1), padding=padding, groups=n).view(n, -1, *sides)
        return F.relu(self.bn(y))


class Dml(nn.Module):
    """Dynamic multi-scale layered module, eq. 2-4. Inside, its width is rounded up to a multiple of 32."""

    def __init__(self, cin: int, cout: int, experts: int, is_3d: bool) -> None:
        super().__init__()
        inner = 32 * math.ceil(cout / 32)
        quarter = inner // 4
        self.first = DynamicConvBn(cin, inner, experts, is_3d)
        self.scales = nn.ModuleList(ConvBn(quarter, quarter, is_3d=is_3d) for _ in range(3))
        self.exchange = Conv(quarter, quarter, 1, bias=False)
        self.merge = Conv(inner, inner, 1, bias=False)
        self.second = DynamicConvBn(inner, cout, experts, is_3d)

    def forward(self, x: Tensor) -> Tensor:
        f1, f2, f3, f4 = self.first(x).chunk(4, 1)
        f2 = self.scales[0](f2)
        f3 = self.scales[1](f3 + f2)
        f4 = self.scales[2](f4 + f3)
        shared = self.exchange(f1 + f2 + f3 + f4)
        return self.second(self.merge(torch.cat([f + shared for f in (f1, f2, f3, f4)], 1)))


class FourViewAttention(nn.Module):
    """Eq. 5-12. Rotating, pooling and rotating back is pooling along that axis, so nothing rotates."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channel = Mlp(channels, channels // 2, channels)
        self.channel_height = ConvBn(2, 1, 7, relu=False)
        self.channel_width = ConvBn(2, 1, 7, relu=False)
        self.spatial = ConvBn(2, 1, 7, relu=False)
        self.view_logits = nn.Parameter(torch.zeros(4))

    def volume_scores(self, x: Tensor) -> list[Tensor]:
        """The views that have rows keep to each slice, and the others see all slices."""
        n, c, d, h, w = x.shape
        tall, slices = x.flatten(2, 3), x.transpose(1, 2).flatten(0, 1)
        return [
            (self.channel(plane_max(x)) + self.channel(x.mean((2, 3, 4)))).view(n, c, 1, 1, 1),
            self.channel_height(max_and_mean(slices, 3)).view(n, d, c, h, 1).transpose(1, 2),
            self.channel_width(max_and_mean(tall, 2)).view(n, c, 1, 1, w),
            self.spatial(max_and_mean(slices, 1)).view(n, 1, d, h, w),
        ]

    def picture_scores(self, x: Tensor) -> list[Tensor]:
        return [
            (self.channel(plane_max(x)) + self.channel(x.mean((2, 3))))[:, :, None, None],
            self.channel_height(max_and_mean(x, 3))[:, 0, :, :, None],
            self.channel_width(max_and_mean(x, 2))[:, 0, :, None, :],
            self.spatial(max_and_mean(x, 1)),
        ]

    def forward(self, x: Tensor) -> Tensor:
        gates = self.picture_scores(x) if x.ndim == 4 else self.volume_scores(x)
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
        axes = tuple(range(2, skip.ndim))
        weights = (
            self.select((skip + guide).mean(axes)).unflatten(1, (2, -1, *(1 for _ in axes))).softmax(1).to(skip.dtype)
        )
        return weights[:, 0] * skip + weights[:, 1] * guide


class Halving(ConvBn):
    """A step of the stem."""

    def __init__(self, cin: int, cout: int, is_3d: bool) -> None:
        super().__init__(cin, cout)
        self.conv = (nn.Conv3d if is_3d else Conv)(cin, cout, 4, stride=2, padding=1, bias=False)


def doubling(cin: int, cout: int, is_3d: bool) -> nn.Module:
    return (nn.ConvTranspose3d if is_3d else Doubling)(cin, cout, 4, stride=2, padding=1)


class Decoder(nn.Module):
    def __init__(self, up: nn.Module, block: nn.Module) -> None:
        super().__init__()
        self.up, self.block = up, block

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.block(torch.cat([skip, self.up(x)], 1))


class D2huNet(nn.Module):
    """Returns logits: the deep heads, finest (the prediction) first, then the shallow head.

    `dml`, `shallow` and `msaf` are the paper's ablations. With all three off it is a U-Net. With a `stride`
    of 2 or 4, the first level is that many times smaller than the image.

    With a `volume` it takes [N, C, D, H, W]. Nothing reaches across slices until the pixels have been halved
    `volume["planar"]` times, and the next `volume["halvings"]` halve the slices too.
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
        volume: dict[str, int] | None = None,
    ) -> None:
        super().__init__()
        widths = [min(width << level, max_width) for level in range(levels)]
        stem = [channels, *{1: [], 2: [width], 4: [width // 2, width]}[stride]]
        first = len(stem) - 1  # the halvings before the first level
        planar = volume["planar"] if volume else math.inf
        halves_depth = [0 <= scale - planar < (volume or {}).get("halvings", 0) for scale in range(first + levels)]
        self.halves_depth = halves_depth[first:]

        def block(level: int, cin: int) -> nn.Module:
            cout, is_3d = widths[level], first + level >= planar
            if dml:
                return Dml(cin, cout, experts, is_3d)
            return nn.Sequential(ConvBn(cin, cout, is_3d=is_3d), ConvBn(cout, cout, is_3d=is_3d))

        def decoder(i: int) -> Decoder:
            return Decoder(doubling(widths[i + 1], widths[i], self.halves_depth[i]), block(i, 2 * widths[i]))

        decoded = range(levels - 1)
        self.stem = nn.Sequential(*map(Halving, stem, stem[1:], halves_depth))
        self.encoders = nn.ModuleList(map(block, range(levels), [stem[-1], *widths]))
        self.deep = nn.ModuleList(map(decoder, decoded))
        self.heads = nn.ModuleList(Conv(widths[i], classes, 1) for i in decoded)
        if stride > 1:
            self.heads[0] = doubling(width, classes, halves_depth[first - 1])
        self.stride, self.has_shallow, self.has_msaf = stride, shallow, shallow and msaf
        if self.has_shallow:
            self.shallow = nn.ModuleList(map(decoder, range(max(levels - 3, 1))))
            self.shallow_head = Conv(width, classes, 1)
            self.guides = nn.ModuleList(Conv(width, widths[i], 1) for i in decoded)
        if self.has_msaf:
            self.fusions = nn.ModuleList(Msaf(widths[i]) for i in decoded)

    def pooled(self, x: Tensor, level: int, mean: bool = False) -> Tensor:
        """From the level above `level` to that one."""
        if x.ndim == 4:
            return F.avg_pool2d(x, 2) if mean else F.max_pool2d(x, 2)
        window = (2 if self.halves_depth[level - 1] else 1, 2, 2)
        return F.avg_pool3d(x, window) if mean else F.max_pool3d(x, window)

    def forward(self, x: Tensor) -> list[Tensor]:
        x, skips = self.stem(x), []
        for level, encoder in enumerate(self.encoders):  # E1..E5, then the bottleneck
            x = encoder(self.pooled(x, level) if level else x)
            skips.append(x)
        outputs = []
        if self.has_shallow:
            guide = skips[len(self.shallow)]
            for level in reversed(range(len(self.shallow))):
                guide = self.shallow[level](guide, skips[level])
            outputs.append(self.shallow_head(guide))
            for level in range(len(self.deep)):
                guide = self.pooled(guide, level, mean=True) if level else guide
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
