"""Writes the digests of PyTorch's results that tests/engine/parity.rs compares the engine with.

    python digests.py ../../tests/engine/digests [CASE...]

Both sides generate the same weights and batches from their names, so only results are stored. An array's digest is
its dot product with a generated vector, which any wrong value moves, and its length as a vector, for the tolerance.
"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from augmentation import Augmentation, augment
from d2hu_net import D2huNet
from double_unet_plus import DoubleUnetPlus
from layers import BatchNorm, supervised_loss
from muon import Muon
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, update_bn

STEPS = 3
# Past the second step that is averaged in, and not on one.
AVERAGED_STEPS = 82
Shape = tuple[int, ...]
Results = Iterator[tuple[str, Tensor]]


def generate(name: str, shape: Shape) -> Tensor:
    """Values from -1 to 1: SplitMix64, seeded with the FNV-1a hash of the name."""
    seed = 0xCBF29CE484222325
    for byte in name.encode():
        seed = (seed ^ byte) * 0x100000001B3 % 2**64
    z = np.uint64(seed) + np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((z ^ z >> np.uint64(31)) >> np.uint64(11)) / 2.0**52 - 1).view(shape)


def first_value(name: str, shape: Shape) -> Tensor:
    if len(shape) == 1:
        return 0.3 * generate(name, shape) + name.endswith("weight")
    return generate(name, shape) / math.sqrt(math.prod(shape[-3:] if len(shape) > 2 else shape[1:]))


def labels_for(name: str, shape: Shape, classes: int) -> Tensor:
    return ((generate(name, (shape[0], 1, *shape[2:])) + 1) / 2 * (classes + 1)).floor()


def train_and_infer(net: D2huNet | DoubleUnetPlus, shape: Shape, classes: int, muon: bool = False) -> Results:
    for name, parameter in net.double().named_parameters():
        parameter.data = first_value(name, parameter.shape)
    adam = torch.optim.Adam(net.parameters(), 3e-4, weight_decay=1e-4)
    optimizer = Muon(net, torch.tensor(3e-4, dtype=torch.float64)) if muon else adam
    for step in range(STEPS):
        target = labels_for(f"labels {step}", shape, classes) == torch.arange(1, classes + 1).view(
            -1, *[1] * len(shape[2:])
        )
        heads = net(generate(f"images {step}", shape))
        loss = supervised_loss(heads, target.double(), net.bce_weight)
        optimizer.zero_grad()
        loss.backward()
        yield f"loss/{step}", loss
        if step == 0:
            yield from ((f"head/{index}", head) for index, head in enumerate(heads))
            yield from ((f"gradient/{name}", p.grad) for name, p in net.named_parameters() if p.grad is not None)
        optimizer.step()
    yield from ((f"trained/{name}", value) for name, value in net.state_dict().items() if value.is_floating_point())
    yield from ((f"inference/{index}", head) for index, head in enumerate(net.eval()(generate("images", shape))))


def averaged(net: D2huNet, shape: Shape) -> Results:
    """The average of a run's weights, with the statistics of three further batches."""
    for name, parameter in net.double().named_parameters():
        parameter.data = first_value(name, parameter.shape)
    optimizer = torch.optim.Adam(net.parameters(), 3e-5)
    step = 0
    average = AveragedModel(net, avg_fn=lambda old, new, _: old.lerp(new, min(1, 64 / step)))
    for step in range(1, AVERAGED_STEPS + 1):
        optimizer.zero_grad()
        heads = net(generate(f"images {step}", shape))
        supervised_loss(heads, labels_for(f"labels {step}", shape, 1), net.bce_weight).backward()
        optimizer.step()
        if step <= 64 or step % 8 == 0:
            average.update_parameters(net)
    for module in average.modules():
        if isinstance(module, BatchNorm):
            module.constant_momentum = True
    update_bn([generate(f"calibration {index}", shape) for index in range(3)], average)
    yield from ((name, value) for name, value in average.module.state_dict().items() if value.is_floating_point())
    yield "inference", average.eval()(generate("images", shape))[0]


def augmented(shape: Shape) -> Results:
    """Images and labels through every kind of augmentation. The first sample has only an affine warp."""
    images, labels = generate("images", shape), labels_for("labels", shape, 1)
    for n, values in enumerate(generate("warps", (shape[0], 64)).float().double()):
        affine, bend, (blur, gamma), gain, shift, (noise, _), depth = values.split([6, 32, 2, 8, 8, 2, 6])
        plain = Augmentation(affine.view(2, 3) * torch.tensor([1, 1, 4]), depth=depth)
        full = Augmentation(
            plain.affine, bend.view(2, 4, 4), float(blur), abs(float(gamma)), gain, shift, float(noise), 1000 * n, depth
        )
        images[n], labels[n] = augment(images[n], labels[n], full if n else plain)
    yield "images", images
    yield "loss", supervised_loss([generate("logits", labels.shape)], labels, 1.0)


def shapes(net: nn.Module) -> Results:
    """One digest of every name and shape, for a network that is too large to train in a test."""
    lines = sorted(f"{name} {list(value.shape)}" for name, value in net.state_dict().items() if value.ndim)
    yield "names", generate("\n".join(lines), (1,))


def in_3d(
    channels: int, classes: int, levels: int, stride: int, planar: int, halvings: int, whole: bool = True
) -> D2huNet:
    volume = {"planar": planar, "halvings": halvings}
    return D2huNet(channels, classes, 16, 32, whole, whole, whole, levels, stride, 2, volume)


def main() -> None:
    small = (2, 3, 64, 64)
    cases = {
        "d2hu": train_and_infer(D2huNet(3, 2, 32, 64), (3, 3, 64, 96), 2),
        "stride-2": train_and_infer(D2huNet(1, 2, 16, 48, levels=3, stride=2, experts=2), (6, 1, 96, 120), 2),
        "stride-4": train_and_infer(D2huNet(3, 1, 24, 32, levels=4, stride=4, experts=3), small, 1),
        "without-msaf": train_and_infer(D2huNet(1, 1, 32, 32, msaf=False), (2, 1, 64, 64), 1),
        "without-shallow": train_and_infer(D2huNet(3, 1, 32, 32, shallow=False), small, 1),
        "without-dml": train_and_infer(D2huNet(3, 1, 32, 32, dml=False), small, 1),
        "without-dml-msaf": train_and_infer(D2huNet(3, 1, 32, 32, dml=False, msaf=False), small, 1),
        "unet": train_and_infer(D2huNet(3, 9, 32, 64, dml=False, shallow=False), small, 9),
        "isotropic": train_and_infer(in_3d(1, 2, 3, 1, 0, 2), (2, 1, 16, 24, 24), 2),
        "anisotropic": train_and_infer(in_3d(2, 1, 4, 2, 2, 1), (3, 2, 6, 32, 48), 1, muon=True),
        "unet-3d": train_and_infer(in_3d(1, 3, 3, 2, 0, 3, whole=False), (2, 1, 16, 16, 24), 3),
        "double-unet-plus": train_and_infer(DoubleUnetPlus(3, 2, backbone=0), (2, 3, 64, 96), 2),
        "strided-double-unet-plus": train_and_infer(DoubleUnetPlus(3, 2, backbone=0, stride=4), (2, 3, 64, 96), 2),
        "muon-d2hu": train_and_infer(D2huNet(3, 1, 32, 32, shallow=False), small, 1, muon=True),
        "muon-double-unet-plus": train_and_infer(DoubleUnetPlus(backbone=0), small, 1, muon=True),
        "averaged": averaged(D2huNet(3, 1, 32, 32, dml=False, shallow=False), small),
        "warp": augmented((4, 11, 20, 28)),
        "warp-3d": augmented((4, 3, 7, 10, 12)),
        "names": (
            (f"b{variant}", value) for variant in range(8) for _, value in shapes(DoubleUnetPlus(backbone=variant))
        ),
    }
    for case in sys.argv[2:] or cases:
        with (Path(sys.argv[1]) / f"{case}.txt").open("w") as file:
            for name, value in cases[case]:
                product = (value * generate(name, value.shape)).sum().item()
                print(name, f"{product:.12e} {value.norm().item():.1e}", file=file)


if __name__ == "__main__":
    main()
