"""Writes expected.json: every metric by SciPy, scikit-learn and scikit-image, on maps that main.rs also makes."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.morphology import skeletonize
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score

CLASSES = 3
TOLERANCE = 1.7
LATTICES = [([1, 47, 61], [1.0, 1.0, 1.0]), ([1, 40, 33], [1.0, 0.31, 0.87]), ([13, 29, 24], [3.3, 0.72, 0.9])]


def labels(shape: list[int], shift: int) -> NDArray[np.int64]:
    """Bands around a centre that `shift` moves, cut by the border, with stray voxels. Integers only."""
    z, y, x = np.indices(shape)
    bands = (4 * (z - 5) ** 2 + (y - 15 - shift) ** 2 + (x - 11 - 2 * shift) ** 2) // (90 + 7 * shift)
    stray = (31 * z + 17 * y + 7 * x * x + shift) % 97 == 0
    return np.where(stray, x % CLASSES + 1, np.where(bands <= CLASSES, bands, 0)).squeeze()


def probabilities(predicted: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Higher where predicted, with noise and with many ties."""
    return 20000 * predicted.ravel() + np.arange(predicted.size) ** 2 % 41 * 1000


def objects(own: NDArray[np.bool_], other: NDArray[np.bool_]) -> tuple[int, int, int]:
    """How many there are, how many of them `other` overlaps, and the size of the largest."""
    numbered, count = ndimage.label(own)
    return count, len(np.unique(numbered[own & other])), int(np.bincount(numbered[own]).max())


def metrics(predicted: NDArray[np.bool_], truth: NDArray[np.bool_], spacing: list[float]) -> dict[str, float]:
    ours, theirs = (mask & ~ndimage.binary_erosion(mask) for mask in (predicted, truth))
    distances = np.concatenate(
        [ndimage.distance_transform_edt(~b, spacing[-b.ndim :])[a] for a, b in ((ours, theirs), (theirs, ours))]
    )
    both, ravd = (predicted & truth).sum(), predicted.sum() / truth.sum() - 1
    precision, sensitivity = (
        b[skeletonize(a, method="lee")].mean() for a, b in ((predicted, truth), (truth, predicted))
    )
    (lesions, detected, _), (found, right, largest) = objects(truth, predicted), objects(predicted, truth)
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
        "specificity": recall_score(truth.ravel(), predicted.ravel(), pos_label=False),
        "accuracy": accuracy_score(truth.ravel(), predicted.ravel()),
        "auc": roc_auc_score(truth.ravel(), probabilities(predicted)),
        "cl_dice": 2 * precision * sensitivity / (precision + sensitivity),
        "lesions/truth": lesions,
        "lesions/detected": detected,
        "lesions/predicted": found,
        "lesions/false_positives": found - right,
        "true_volume": truth.sum() * np.prod(spacing),
        "objects": found,
        "largest_voxels": largest,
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
