"""The Python half of python.rs. It runs in a folder with data/, run/ and masks/, and takes the name of a check."""

import csv
import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def images() -> NDArray[np.float32]:
    pictures = [np.array(Image.open(path), np.float32) for path in sorted(Path("data/images").iterdir())]
    return np.stack(pictures).transpose(0, 3, 1, 2)


def assert_ours(found: NDArray[np.float32], tolerance: float) -> None:
    folders = sorted(Path("masks/probabilities").iterdir())
    ours = np.stack([[np.array(Image.open(path)) / 65535 for path in sorted(f.iterdir())] for f in folders], 1)
    difference = np.abs(found - ours).max()
    print(f"largest difference {difference:.1e}")
    assert found.shape == ours.shape and difference < tolerance, difference
    assert np.ptp(ours) > 0.1, "a model with a constant output shows nothing"


def check_onnx(cuts: list[int]) -> None:
    import onnx
    import onnxruntime

    onnx.checker.check_model("model.onnx", full_check=True)
    session = onnxruntime.InferenceSession("model.onnx")
    batches = [session.run(["probabilities"], {"images": batch})[0] for batch in np.split(images(), cuts)]
    assert_ours(np.concatenate(batches), 1e-3)


def check_script() -> None:
    """The manual's script gives the masks of `predict`, for every scan in new/."""
    import SimpleITK as sitk

    manual = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    code = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    assert sum(map(bool, code.splitlines())) <= 40, "the script must stay within 40 lines of code"
    for scan in sorted(Path("new").iterdir()):
        sys.argv = ["segment.py", "model.onnx", str(scan), scan.name]
        exec(code, {})
        found, ours = (sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in (scan.name, f"found/{scan.name}"))
        differing, foreground = (found != ours).sum(), (ours > 0).sum()
        print(f"{scan.name}: {differing} voxels differ, of {foreground} in the mask")
        assert 100 * differing < foreground < ours.size / 2


def check_pytorch() -> None:
    import torch
    from safetensors import safe_open

    manual = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
    code = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[0]
    assert len(code.strip().splitlines()) <= 5
    names: dict[str, Any] = {}
    exec(code, names)
    header = json.loads(safe_open("run/best.safetensors", "pt").metadata()["d2hu"])["header"]
    rules = header["preprocessing"]["normalization"]
    mean, std = (torch.tensor([rule[key] for rule in rules])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        assert_ours(names["net"]((torch.from_numpy(images()) - mean) / std)[0].sigmoid().numpy(), 1e-4)


def check_tensorboard() -> None:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("run").Reload()
    history = list(csv.DictReader(Path("run/history.csv").read_text().splitlines()))
    for tag, column in {"train/loss": "loss", "train/rate": "rate", "val/dice": "val_dice"}.items():
        expected = [(int(row["step"]), float(np.float32(row[column]))) for row in history]
        assert len(expected) == 4 and [(event.step, event.value) for event in events.Scalars(tag)] == expected, tag


if __name__ == "__main__":
    {
        "onnx": lambda: check_onnx([1, 4]),
        "onnx-each": lambda: check_onnx(list(range(1, 12))),
        "script": check_script,
        "pytorch": check_pytorch,
        "tensorboard": check_tensorboard,
    }[sys.argv[1]]()
