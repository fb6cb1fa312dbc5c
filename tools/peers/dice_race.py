"""Gives d2hu and its peers the same minutes on one split of a dataset, and prints a table of their test Dice.

    python tools/peers/dice_race.py DATA --minutes 5

DATA has images/ and masks/ with pictures of one class, or images/ and labels/ with NIfTI volumes. The runs go one after
another, so leave the machine idle. d2hu's minutes are its whole command, and the peers' are their training alone.
The peers need the packages that their scripts name.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
PRETRAINED = ["--model", "double-unet-plus", "--encoder-weights", "timm/efficientnet_b0.ra_in1k"]
# Each entrant's title, and its flags for d2hu or its script and flags.
OURS: dict[str, dict[str, list[str]]] = {
    "pictures": {"d2hu": [], "d2hu, DoubleU-NetPlus from ImageNet weights": PRETRAINED},
    "volumes": {"d2hu": []},
}
PEERS = {
    "pictures": {
        "segmentation-models-pytorch's U-Net": ["pretrained_unet.py", "--scratch"],
        "The same from ImageNet weights": ["pretrained_unet.py"],
    },
    "volumes": {"MONAI's 3D SegResNet": ["segresnet.py"]},
}


def run(*command: object) -> tuple[str, float]:
    """Returns what the command printed, and its seconds."""
    started = time.monotonic()
    printed = subprocess.run([str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True).stdout
    return printed, time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--d2hu", default="d2hu", help="the binary")
    parser.add_argument("--out", type=Path, help="a new folder that keeps the runs and masks")
    args = parser.parse_args()
    kind = "volumes" if (args.data / "labels").is_dir() else "pictures"
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        out = args.out or Path(temporary)
        limit = ["--time-limit", f"{round(60 * args.minutes)}s", "--device", "cpu"]
        for index, (title, flags) in enumerate(OURS[kind].items()):
            _, seconds = run(args.d2hu, "train", args.data, "--out", out / f"d2hu-{index}", *limit, *flags)
            rows.append((title, json.loads((out / f"d2hu-{index}/test.json").read_text()), seconds))
        for index, (title, (script, *flags)) in enumerate(PEERS[kind].items()):
            masks, split = out / f"peer-{index}", out / "d2hu-0/split.csv"
            peer = [sys.executable, HERE / script, args.data, split, "--minutes", args.minutes, "--out", masks]
            _, seconds = run(*peer, *flags)
            scores, _ = run(args.d2hu, "eval", masks, args.data, "--subset", "--json")
            rows.append((title, json.loads(scores), seconds))
    print("| Who | Test Dice | The whole command |\n|---|---|---|")
    for title, evaluation, seconds in rows:
        print(f"| {title} | {evaluation['mean']['dice']:.3f} | {seconds:.0f} s |")


if __name__ == "__main__":
    main()
