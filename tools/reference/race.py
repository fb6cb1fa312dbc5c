"""Times d2hu and the PyTorch reference in one run, and prints a table of their ratios.

    python race.py ../../target/release/d2hu                  the papers' sizes on a GPU
    python race.py ../../target/release/d2hu --compile        against PyTorch's best, which compiles for minutes
    python race.py ../../target/release/d2hu --device cpu     a small and a full size, with onnxruntime if installed

PyTorch's figure is the best of the layouts and convolution routes that apply.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Work(NamedTuple):
    model: str
    batch: int
    size: int
    infer: bool = False
    network: tuple[str, ...] = ()

    def flags(self) -> list[str]:
        return ["--batch", str(self.batch), "--size", str(self.size), *self.network, *["--infer"] * self.infer]


NARROW, B0 = ("--max-width", "32"), ("--backbone", "b0")
ON_GPU = [
    Work("d2hu", 16, 512),
    Work("double-unet-plus", 4, 256),
    Work("unet", 16, 512),
    Work("d2hu", 16, 512, True),
    Work("d2hu", 1, 512, True),
    Work("double-unet-plus", 1, 256, True),
]
ON_CPU = [
    Work("d2hu", 8, 64, False, NARROW),
    Work("double-unet-plus", 8, 64, False, B0),
    Work("d2hu", 1, 512),
    Work("double-unet-plus", 4, 256),
    Work("d2hu", 8, 64, True, NARROW),
    Work("double-unet-plus", 8, 64, True, B0),
    Work("d2hu", 1, 512, True),
    Work("double-unet-plus", 1, 256, True),
]


def milliseconds(command: list[str]) -> float:
    return float(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)["ms"])


def pytorch(work: Work, flags: list[str], variants: list[list[str]]) -> float:
    bench = [sys.executable, str(Path(__file__).with_name("bench.py")), work.model, *work.flags(), *flags]
    return min(
        milliseconds(bench + variant) for variant in variants if work.model == "d2hu" or "--per-sample" not in variant
    )


def onnxruntime(d2hu: str, work: Work, repeats: int) -> float:
    """Inference on d2hu's own export of a network that is barely trained."""
    import numpy as np
    import onnxruntime as ort

    with tempfile.TemporaryDirectory() as folder:
        run, file = f"{folder}/run", f"{folder}/model.onnx"
        train = ["train", "--demo", "--out", run, "--model", work.model, "--size", str(work.size), "--device", "cpu"]
        network = work.network or (("--max-width", "512") if work.model == "d2hu" else ("--backbone", "b7"))
        for command in ([*train, *network, "--batch", "1", "--time-limit", "1s"], ["export", run, "--onnx", file]):
            subprocess.run([d2hu, *command], check=True, capture_output=True)
        session = ort.InferenceSession(file, providers=["CPUExecutionProvider"])
    (image,) = session.get_inputs()
    feed, seconds = {image.name: np.random.default_rng(0).random((work.batch, *image.shape[1:]), np.float32)}, []
    for _ in range(1 + repeats):
        before = time.perf_counter()
        session.run(None, feed)
        seconds.append(time.perf_counter() - before)
    return 1e3 * statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("d2hu", help="the binary")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--rows", type=int, nargs="+", help="only these rows of the table, from 0")
    args = parser.parse_args()
    gpu, flags = args.device == "cuda", ["--device", args.device, "--repeats", str(args.repeats)]
    last = [["--channels-last"], ["--channels-last", "--per-sample"]]
    rivals = ["PyTorch"] if gpu else ["PyTorch fp32", "PyTorch bf16", "onnxruntime"]
    print("| Work | d2hu |", " | ".join(rivals), "|\n" + "|---" * (2 + len(rivals)) + "|")
    for row, work in enumerate(ON_GPU if gpu else ON_CPU):
        if args.rows and row not in args.rows:
            continue
        ours = milliseconds([args.d2hu, "bench", "--json", "--model", work.model, *work.flags(), *flags])
        theirs: list[float | None]
        if gpu:
            theirs = [pytorch(work, [*flags, "--graph", *["--compile"] * args.compile], last)]
        else:
            exported = work.infer and importlib.util.find_spec("onnxruntime")
            theirs = [pytorch(work, [*flags, "--fp32"], [[], *last]), pytorch(work, flags, last)]
            theirs.append(onnxruntime(args.d2hu, work, args.repeats) if exported else None)
        name = " ".join([work.model, *work.network, "inference," if work.infer else "step,"])
        cells = [f"{ms:.4g} ms ({ms / ours:.2f}×)" if ms else "" for ms in theirs]
        print(f"| {name} {work.batch}×{work.size}² | {ours:.4g} ms |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
