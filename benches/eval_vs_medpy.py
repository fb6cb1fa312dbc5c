"""Times `d2hu eval` against MedPy on one synthetic 512x512x150 volume with 8 classes, and compares their values.

    python benches/eval_vs_medpy.py target/release/d2hu

Both sides are timed in processor seconds, so threads do not count for d2hu. d2hu reads both files and gives
every metric. MedPy is timed on ASSD alone, since it repeats its distance transforms for each metric. The other values
are compared for the first class.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
from medpy.metric import binary
from numpy.typing import NDArray

SHAPE, SPACING, CLASSES = (512, 512, 150), (0.75, 0.75, 2.5), 8


def organs(seed: int, strays: int) -> NDArray[np.uint8]:
    """Eight ellipsoids, moved a little by `seed`, and stray voxels all over the volume so that cropping is no help."""
    random, labels = np.random.default_rng(seed), np.zeros(SHAPE, np.uint8)
    grid = np.ogrid[: SHAPE[0], : SHAPE[1], : SHAPE[2]]
    for index in range(CLASSES):
        centre = np.array([150 + 210 * (index % 2), 150 + 210 * (index // 2 % 2), 40 + 70 * (index // 4)])
        radii = np.array([100, 85, 32]) * (1 - 0.09 * index) + random.uniform(-2, 2, 3)
        moved = centre + random.uniform(-3, 3, 3)
        labels[sum(((axis - at) / radius) ** 2 for axis, at, radius in zip(grid, moved, radii)) < 1] = index + 1
    labels.flat[random.integers(labels.size, size=strays)] = random.integers(1, CLASSES + 1, strays)
    return labels


def main() -> None:
    predicted, truth = organs(1, strays=2000), organs(2, strays=0)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("predicted.nii.gz", "truth.nii.gz")]
        for labels, file in zip((predicted, truth), files):
            nibabel.save(nibabel.Nifti1Image(labels, np.diag([*SPACING, 1.0])), file)
        rows = json.loads(subprocess.check_output([sys.argv[1], "eval", *files, "--json"]))["cases"]
    ours = os.times().children_user + os.times().children_system

    pairs = [(predicted == row["class"], truth == row["class"]) for row in rows]
    started = time.process_time()
    theirs = [binary.assd(*pair, voxelspacing=SPACING) for pair in pairs]
    medpy = time.process_time() - started
    print(f"{len(rows)} classes: d2hu {ours:.2f} s, MedPy {medpy:.0f} s, ratio {medpy / ours:.0f}")

    others = {"dice": binary.dc(*pairs[0]), "iou": binary.jc(*pairs[0]), "ravd": binary.ravd(*pairs[0])}
    others |= {"mssd": binary.hd(*pairs[0], SPACING), "hd95": binary.hd95(*pairs[0], SPACING)}
    differences = [row["assd"] - value for row, value in zip(rows, theirs)]
    differences += [rows[0][name] - value for name, value in others.items()]
    print(f"largest difference {max(map(abs, differences)):.1e}")


if __name__ == "__main__":
    main()
