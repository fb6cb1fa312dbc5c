"""EfficientNet as an encoder, cut inside the first block of stage 6. Parameter names follow timm."""

import math

from layers import BatchNorm
from torch import Tensor, nn
from torch.nn import functional as F

# Kernel size, stride, channels and repeats of B0's first five stages; then (width, depth) of B0..B7.
STAGES = [(3, 1, 16, 1), (3, 2, 24, 2), (5, 2, 40, 2), (3, 2, 80, 3), (5, 1, 112, 3)]
SCALES = [(1.0, 1.0), (1.0, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2.0, 3.1)]


def round_channels(channels: float) -> int:
    rounded = int(channels + 4) // 8 * 8
    return rounded + 8 if rounded < 0.9 * channels else rounded


def conv(cin: int, cout: int, size: int = 1, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(cin, cout, size, stride, size // 2, groups=groups, bias=False)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.conv_reduce = nn.Conv2d(channels, hidden, 1)
        self.conv_expand = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv_expand(F.silu(self.conv_reduce(x.mean((2, 3), keepdim=True)))).sigmoid()


class Separable(nn.Module):
    def __init__(self, cin: int, cout: int, size: int, stride: int) -> None:
        super().__init__()
        self.conv_dw, self.bn1 = conv(cin, cin, size, stride, cin), BatchNorm(cin)
        self.se = SqueezeExcite(cin, cin // 4)
        self.conv_pw, self.bn2 = conv(cin, cout), BatchNorm(cout)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = self.bn2(self.conv_pw(self.se(F.silu(self.bn1(self.conv_dw(x))))))
        return (x + y if x.shape == y.shape else y), x


class Expansion(nn.Module):
    def __init__(self, cin: int) -> None:
        super().__init__()
        self.conv_pw, self.bn1 = conv(cin, 6 * cin), BatchNorm(6 * cin)

    def expand(self, x: Tensor) -> Tensor:
        return F.silu(self.bn1(self.conv_pw(x)))


class InvertedResidual(Expansion):
    def __init__(self, cin: int, cout: int, size: int, stride: int) -> None:
        super().__init__(cin)
        wide = 6 * cin
        self.conv_dw, self.bn2 = conv(wide, wide, size, stride, wide), BatchNorm(wide)
        self.se = SqueezeExcite(wide, cin // 4)
        self.conv_pwl, self.bn3 = conv(wide, cout), BatchNorm(cout)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        expanded = self.expand(x)
        y = self.bn3(self.conv_pwl(self.se(F.silu(self.bn2(self.conv_dw(expanded))))))
        return (x + y if x.shape == y.shape else y), expanded


class EfficientNet(nn.Module):
    """Returns the expansions that open stages 2, 3, 4 and 6: at 1/2, 1/4, 1/8 and 1/16 of the input."""

    def __init__(self, channels: int, variant: int) -> None:
        super().__init__()
        width, depth = SCALES[variant]
        cin = round_channels(32 * width)
        self.conv_stem, self.bn1 = conv(channels, cin, 3, 2), BatchNorm(cin)
        self.blocks, self.widths = nn.ModuleList(), []
        for index, (size, stride, base, repeats) in enumerate(STAGES):
            cout, block = round_channels(base * width), InvertedResidual if index else Separable
            rest = [block(cout, cout, size, 1) for _ in range(math.ceil(repeats * depth) - 1)]
            self.blocks.append(nn.ModuleList([block(cin, cout, size, stride), *rest]))
            self.widths += [6 * cin] if stride == 2 else []
            cin = cout
        self.blocks.append(nn.ModuleList([Expansion(cin)]))
        self.widths.append(6 * cin)

    def forward(self, x: Tensor) -> list[Tensor]:
        x, taps = F.silu(self.bn1(self.conv_stem(x))), []
        for stage in self.blocks[:-1]:
            for block in stage:
                x, expanded = block(x)
                taps += [expanded] if block.conv_dw.stride[0] == 2 else []
        return [*taps, self.blocks[-1][0].expand(x)]
