"""Times the reference in PyTorch, one configuration a call, and prints one JSON line.

    python bench.py d2hu --compile --graph --channels-last --per-sample

A training step is forward, loss, backward and Adam on a batch already on the device.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
from d2hu_net import D2huNet, DynamicConvBn
from double_unet_plus import DoubleUnetPlus
from layers import BatchNorm, supervised_loss
from muon import Muon
from torch import Tensor, nn
from torch.optim import Optimizer

PAPER_BATCH_AND_SIDE = {"d2hu": (16, 512), "unet": (16, 512), "double-unet-plus": (4, 256)}


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", choices=PAPER_BATCH_AND_SIDE)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--max-width", type=int, default=512)
    parser.add_argument("--backbone", default="b7")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--size", type=int)
    for name, default in (("--levels", 6), ("--stride", 1), ("--experts", 8)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--depth", type=int, help="time the 3D network, on patches of this many slices")
    parser.add_argument("--device", default="cuda")
    for switch in ("--fp32", "--channels-last", "--per-sample", "--compile", "--graph"):
        parser.add_argument(switch, action="store_true")


def build(args: argparse.Namespace, classes: int = 1) -> nn.Module:
    batch, side = PAPER_BATCH_AND_SIDE[args.model]
    args.batch, args.size = args.batch or batch, args.size or side
    torch.backends.cudnn.benchmark = True
    DynamicConvBn.per_sample_calls = args.per_sample
    full = args.model == "d2hu"
    if args.model == "double-unet-plus":
        net: nn.Module = DoubleUnetPlus(3, classes, int(args.backbone[1:]))
    else:
        volume = None
        if args.depth:
            halvings = min(max(args.depth // 3, 1).bit_length(), args.stride.bit_length() + args.levels - 1) - 1
            volume = {"planar": 0, "halvings": halvings}
        shape = (args.levels, args.stride, args.experts, volume)
        net = D2huNet(3, classes, args.width, args.max_width, full, full, True, *shape)
    for module in net.to(args.device).modules():
        if args.channels_last and isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.to(memory_format=torch.channels_last)
        if args.channels_last and isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            module.to(memory_format=torch.channels_last_3d)
    return net


def as_graph(step: Callable[[], None]) -> Callable[[], None]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def make_step(
    args: argparse.Namespace, net: nn.Module, image: Tensor, mask: Tensor, optimizer: Optimizer | Muon | None
) -> Callable[[], None]:
    """A training step over the buffers `image` and `mask`, or inference where `optimizer` is None."""

    def forward() -> Tensor:
        with torch.autocast(args.device, torch.bfloat16, enabled=not args.fp32, cache_enabled=False):
            outputs = net(image)
        return supervised_loss(outputs, mask, net.bce_weight) if optimizer else outputs[0].sigmoid()

    run = torch.compile(forward, fullgraph=True) if args.compile else forward

    def step() -> None:
        with torch.set_grad_enabled(optimizer is not None):
            result = run()
        if optimizer:
            optimizer.zero_grad()
            result.backward()
            optimizer.step()

    return as_graph(step) if args.graph else step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--infer", action="store_true")
    parser.add_argument("--repeats", type=int, default=15)
    args, started = parser.parse_args(), time.perf_counter()
    gpu = args.device == "cuda"
    BatchNorm.constant_momentum = True
    net = build(args).train(not args.infer)
    sides = [args.depth] * bool(args.depth) + [args.size] * 2
    last = torch.channels_last_3d if args.depth else torch.channels_last
    layout = last if args.channels_last else torch.contiguous_format
    image = torch.randn(args.batch, 3, *sides, device=args.device).contiguous(memory_format=layout)
    mask = (image[:, :1] > 0.5).float().contiguous()
    adam = (
        None if args.infer else torch.optim.Adam(net.parameters(), 3e-4, weight_decay=1e-4, fused=True, capturable=gpu)
    )
    step, seconds = make_step(args, net, image, mask, adam), []
    for index in range(3 + args.repeats):
        before = time.perf_counter()
        step()
        if gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - before)
        if index == 0:
            first_step = time.perf_counter() - started
        if index == 1 and gpu and not args.graph:
            torch.cuda.reset_peak_memory_stats()  # leaves out cuDNN's trial workspaces
    report = {name: value for name, value in vars(args).items() if value}
    report |= {"ms": round(1e3 * statistics.median(seconds[3:]), 2), "first_step_s": round(first_step, 1)}
    if gpu:
        report["peak_gib"] = round(torch.cuda.max_memory_allocated() / 2**30, 2)
    print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
