"""Trains the reference on a folder of images/, masks/ and split.csv, and prints its test Dice.

    python fit.py d2hu --data kvasir-seg --size 256 --batch 16 --epochs 50 --graph

The paper's recipe is Adam at a constant 3e-4 with L2 decay 1e-4. `--muon` is Muon at 1e-3 with 5% warm-up
and cosine decay. Both use random rotation, horizontal flip and enlargement. Of every fifth epoch, the one
with the best validation Dice is kept. Dice is the mean over images, each at its original size.
"""

import argparse
import copy
import csv
import json
import math
from pathlib import Path

import numpy as np
import torch
from bench import add_model_options, build, make_step
from muon import Muon
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F


def read(path: Path, mode: str, size: int | None) -> Tensor:
    image = Image.open(path).convert(mode)
    pixels = np.array(image.resize((size, size), Image.Resampling.BILINEAR) if size else image)
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def augment(image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    turn, zoom, flip = torch.rand(3, len(image), device=image.device)
    angle, scale, sign = 2 * math.pi * turn, 1 / (1 + 0.25 * zoom), torch.where(flip < 0.5, -1.0, 1.0)
    cos, sin, zero = scale * angle.cos(), scale * angle.sin(), torch.zeros_like(angle)
    affine = torch.stack([sign * cos, -sin, zero, sign * sin, cos, zero], 1).view(-1, 2, 3)
    grid = F.affine_grid(affine, list(image.shape), align_corners=False)
    return F.grid_sample(image, grid, align_corners=False), F.grid_sample(mask, grid, "nearest", align_corners=False)


@torch.no_grad()
def mean_dice(args: argparse.Namespace, net: nn.Module, images: Tensor, masks: list[Tensor]) -> float:
    net.eval()
    with torch.autocast(args.device, torch.bfloat16, enabled=not args.fp32):
        logits = torch.cat([net(batch)[0] for batch in images.split(args.batch)]).float()
    net.train()
    found = [F.interpolate(one[None], mask.shape[1:], mode="bilinear")[0] > 0 for one, mask in zip(logits, masks)]
    return torch.stack([2 * (f & m).sum() / (f.sum() + m.sum()) for f, m in zip(found, masks)]).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--muon", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    net = build(args)
    layout = torch.channels_last if args.channels_last else torch.contiguous_format
    rows = list(csv.DictReader((args.data / "split.csv").read_text().splitlines()))

    def load(split: str, folder: str, mode: str, size: int | None) -> list[Tensor]:
        return [read(args.data / row[folder], mode, size).to(args.device) for row in rows if row["split"] == split]

    images = {split: torch.stack(load(split, "image", "RGB", args.size)).float() for split in ("train", "val", "test")}
    std, mean = torch.std_mean(images["train"], (0, 2, 3), keepdim=True)
    images = {split: ((x - mean) / std).contiguous(memory_format=layout) for split, x in images.items()}
    targets = (torch.stack(load("train", "mask", "L", args.size)) >= 128).float()
    masks = {split: [mask >= 128 for mask in load(split, "mask", "L", None)] for split in ("val", "test")}

    image, mask = images["train"][: args.batch].clone(), targets[: args.batch].clone()
    rate, steps = torch.tensor(0.0, device=args.device), len(targets) // args.batch
    adam = torch.optim.Adam(net.parameters(), 3e-4, weight_decay=1e-4, fused=True, capturable=args.device == "cuda")
    step, curve = make_step(args, net, image, mask, Muon(net, rate) if args.muon else adam), {}
    best: tuple[float, dict[str, Tensor]] = (-1.0, {})
    for epoch in range(1, args.epochs + 1):
        for index, batch in enumerate(torch.randperm(len(targets))[: steps * args.batch].split(args.batch), 1):
            done = (epoch - 1 + index / steps) / args.epochs
            rate.fill_(1e-3 * min(1, done / 0.05) * (1 + math.cos(math.pi * done)) / 2)
            for buffer, value in zip((image, mask), augment(images["train"][batch], targets[batch])):
                buffer.copy_(value)
            step()
        if epoch % 5 == 0 or epoch == args.epochs:
            curve[epoch] = round(mean_dice(args, net, images["val"], masks["val"]), 4)
            if curve[epoch] > best[0]:
                best = curve[epoch], copy.deepcopy(net.state_dict())
            print(f"epoch {epoch}: validation Dice {curve[epoch]}", flush=True)
    net.load_state_dict(best[1])
    test = round(mean_dice(args, net, images["test"], masks["test"]), 4)
    print(
        json.dumps(
            {name: value for name, value in vars(args).items() if value} | {"val": curve, "test": test}, default=str
        )
    )


if __name__ == "__main__":
    main()
