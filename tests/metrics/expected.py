"""Writes expected.json: every metric from its definition, with SciPy, on the label maps that main.rs also makes."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

CLASSES = 3
TOLERANCE = 1.7
LATTICES = [([1, 47, 61], [1.0, 1.0, 1.0]), ([1, 40, 33], [1.0, 0.31, 0.87]), ([13, 29, 24], [3.3, 0.72, 0.9])]


def labels(shape: list[int], shift: int) -> NDArray[np.int64]:
    """Bands around a centre that `shift` moves, cut by the border, with stray voxels. Integers only."""
    z, y, x = np.indices(shape)
    bands = (4 * (z - 5) ** 2 + (y - 15 - shift) ** 2 + (x - 11 - 2 * shift) ** 2) // (90 + 7 * shift)
    stray = (31 * z + 17 * y + 7 * x * x + shift) % 97 == 0
    return np.where(stray, x % CLASSES + 1, np.where(bands <= CLASSES, bands, 0)).squeeze()


def metrics(predicted: NDArray[np.bool_], truth: NDArray[np.bool_], spacing: list[float]) -> dict[str, float]:
    ours, theirs = (mask & ~ndimage.binary_erosion(mask) for mask in (predicted, truth))
    distances = np.concatenate(
        [ndimage.distance_transform_edt(~b, spacing[-b.ndim :])[a] for a, b in ((ours, theirs), (theirs, ours))]
    )
    both, ravd = (predicted & truth).sum(), predicted.sum() / truth.sum() - 1
    return {
        "dice": 2 * both / (predicted.sum() + truth.sum()),
        "iou": both / (predicted | truth).sum(),
        "ravd": ravd,
        "abs_ravd": abs(ravd),
        "assd": distances.mean(),
        "mssd": distances.max(),
        "hd95": float(np.percentile(distances, 95)),
        "surface_dice": (distances <= TOLERANCE).mean(),
        "precision": both / predicted.sum(),
        "recall": both / truth.sum(),
    }


def main() -> None:
    cases = []
    for shape, spacing in LATTICES:
        predicted, truth = labels(shape, 2), labels(shape, 0)
        classes = [metrics(predicted == index, truth == index, spacing) for index in range(1, CLASSES + 1)]
        cases.append({"shape": shape, "spacing": spacing, "tolerance": TOLERANCE, "classes": classes})
    Path(__file__).with_name("expected.json").write_text(json.dumps(cases, indent=1) + "\n")


if __name__ == "__main__":
    main()
