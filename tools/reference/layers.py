"""Pieces that both networks use."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class BatchNorm(nn.BatchNorm2d):
    """Running statistics move by max(0.1, 1/step), so that the initial mean and variance do not linger."""

    constant_momentum = False  # bench.py sets it, so that the speed baseline pays for no extra kernels
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__(channels, eps)
        # The step count stays on the device, where a CUDA graph can advance it. `batch_norm` takes its momentum
        # as a number, so with a momentum of 1 it leaves the batch's own statistics here, to be blended in after.
        self.batch_mean = nn.Buffer(torch.zeros(channels), persistent=False)
        self.batch_var = nn.Buffer(torch.ones(channels), persistent=False)

    def _check_input_dim(self, input: Tensor) -> None:
        """It takes volumes too."""

    def forward(self, x: Tensor) -> Tensor:
        if self.constant_momentum or not self.training:
            return super().forward(x)
        y = F.batch_norm(x, self.batch_mean, self.batch_var, self.weight, self.bias, True, 1.0, self.eps)
        steps = self.num_batches_tracked.add_(1).to(self.running_mean.dtype)
        momentum = steps.reciprocal().clamp(min=0.1)
        self.running_mean.lerp_(self.batch_mean, momentum)
        self.running_var.lerp_(self.batch_var, momentum)
        return y


class Conv(nn.Conv2d):
    """A planar convolution, which takes a volume slice by slice."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            return super().forward(x)
        padding = (0, *map(int, self.padding))
        return F.conv3d(x, self.weight[:, :, None], self.bias, (1, *self.stride), padding, (1, *self.dilation))


class Doubling(nn.ConvTranspose2d):
    """The same for the transposed convolution that doubles the size."""

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        if x.ndim == 4:
            return super().forward(x, output_size)
        return F.conv_transpose3d(x, self.weight[:, :, None], self.bias, (1, 2, 2), (0, 1, 1))


class ConvBn(nn.Module):
    """A same-size convolution without bias, batch norm, then ReLU unless `relu` is off."""

    def __init__(
        self, cin: int, cout: int, size: int = 3, dilation: int = 1, relu: bool = True, is_3d: bool = False
    ) -> None:
        super().__init__()
        self.conv = (nn.Conv3d if is_3d else Conv)(
            cin, cout, size, padding=size // 2 * dilation, dilation=dilation, bias=False
        )
        self.bn = BatchNorm(cout)
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn(self.conv(x))
        return F.relu(x) if self.relu else x


class Mlp(nn.Module):
    def __init__(self, cin: int, hidden: int, cout: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(cin, hidden)
        self.fc2 = nn.Linear(hidden, cout)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.relu(self.fc1(x)))


def first_max(x: Tensor, dim: int) -> Tensor:
    """The maximum along `dim`. On a tie the first index takes the whole gradient, where `amax` would share it."""
    return x.max(dim).values


def plane_max(x: Tensor) -> Tensor:
    """Each channel's maximum. Ties go to the first pixel in reading order."""
    return first_max(x.flatten(2), 2)


def max_and_mean(x: Tensor, dim: int) -> Tensor:
    """Pools `dim` away, and leaves two channels over the axes that remain."""
    return torch.stack([first_max(x, dim), x.mean(dim)], 1)


def bce_dice(logits: Tensor, target: Tensor, bce_weight: float) -> Tensor:
    """One sigmoid per foreground class. Dice is taken over the batch, then averaged over classes."""
    logits = logits.to(target.dtype)
    p, axes = logits.sigmoid(), (0, *range(2, logits.ndim))
    dice = 2 * (p * target).sum(axes) / (p.sum(axes) + target.sum(axes) + 1e-5)
    return bce_weight * F.binary_cross_entropy_with_logits(logits, target) + 1 - dice.mean()


def supervised_loss(outputs: list[Tensor], target: Tensor, bce_weight: float) -> Tensor:
    """The sum over every head, each against the mask subsampled to its size (D2HU-Net eq. 15-18)."""

    def subsampled(logits: Tensor) -> Tensor:
        return target[(..., *(slice(None, None, a // b) for a, b in zip(target.shape[2:], logits.shape[2:])))]

    return torch.stack([bce_dice(logits, subsampled(logits), bce_weight) for logits in outputs]).sum()
