"""The engine's augmentation of one sample. src/backend/augmentation.rs explains the fields."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

GAMMA_RANGE = 3


class Augmentation(NamedTuple):
    affine: Tensor
    bend: Tensor = torch.zeros(2, 4, 4, dtype=torch.float64)
    blur: float = 0
    gamma: float = 1
    gain: Tensor = torch.ones(8)
    shift: Tensor = torch.zeros(8)
    noise: float = 0
    seed: int = 0
    depth: Tensor = torch.tensor([0, 0, 0, 0, 1, 0])


def bernstein(t: Tensor) -> Tensor:
    return torch.stack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])


def hashed_noise(seed: int, like: Tensor) -> Tensor:
    """The sum of four uniform bytes, standardized."""
    x = (seed * 0x9E3779B9 + torch.arange(like.numel())) % 2**32
    for _ in range(2):
        x = (x ^ x >> 16) * 0x045D9F3B % 2**32
    total = torch.stack([(x ^ x >> 16) >> bits & 255 for bits in (0, 8, 16, 24)]).sum(0).to(like.dtype)
    return (total.view_as(like) - 4 * 127.5) / (4 * (256**2 - 1) / 12) ** 0.5


def augment(image: Tensor, labels: Tensor, how: Augmentation) -> tuple[Tensor, Tensor]:
    channels, *sides = image.shape
    axes, (height, width) = len(sides), sides[-2:]
    half, affine = image.new_tensor([*(side / 2 for side in reversed(sides)), 1]), how.affine
    if axes == 3:
        affine = torch.cat([torch.cat([affine[:, :2], how.depth[:2, None], affine[:, 2:]], 1), how.depth[None, 2:]])
    grid = F.affine_grid((affine * half / half[:axes, None])[None], [1, *image.shape], align_corners=False)
    down, across = (bernstein((torch.arange(side, dtype=image.dtype) + 0.5) / side) for side in (height, width))
    grid[..., :2] += torch.einsum("aij,iy,jx->yxa", how.bend, down, across) / half[:2]

    offsets = [image.new_tensor([x, y, 0][:axes]) * how.blur / half[:axes] for x in (-1, 1) for y in (-1, 1)]
    out = torch.cat([F.grid_sample(image[None], grid + offset, align_corners=False) for offset in offsets]).mean(0)
    bent = ((out / GAMMA_RANGE + 1) / 2) ** how.gamma * 2 * GAMMA_RANGE - GAMMA_RANGE
    lanes = torch.arange(channels).view(-1, *[1] * axes) % 8
    out = bent.where(out.abs() < GAMMA_RANGE, out) * how.gain[lanes] + how.shift[lanes]
    out = out + how.noise * hashed_noise(how.seed, out)
    return out, F.grid_sample(labels[None], grid, "nearest", align_corners=False)[0]
