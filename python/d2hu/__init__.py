"""Trains and runs networks for medical image segmentation.

Keyword arguments are the flags of the `d2hu` command: `time_limit="10m"` is `--time-limit 10m`. Wrong ones raise
`ValueError`, and a job that fails raises `Error`.
"""

import json
import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d2hu import _inputs, _native
from d2hu._inputs import ScanLike, StrPath
from d2hu._native import Error

__all__ = ["Error", "Model", "Result", "Run", "evaluate", "load", "train"]
__version__ = _native.VERSION


class Result:
    """One scan's prediction. Its arrays have the axes of the input's array, or for a file slices, rows and columns."""

    def __init__(self, prediction: _native.Prediction, values: NDArray[Any], scan: ScanLike) -> None:
        self._prediction, self._values = prediction, values
        self._is_reversed = _inputs.is_nibabel(scan)
        shape = prediction.shape()
        is_image = self._is_reversed or _inputs.is_simpleitk(scan)
        given = (
            tuple(scan.shape[:3][::-1] if self._is_reversed else scan.GetSize()[::-1]) if is_image else np.shape(scan)
        )
        self._shape = shape if shape[0] > 1 or list(given[:3]) == shape and len(given) > 2 else shape[1:]

    def _shaped(self, flat: NDArray[Any]) -> NDArray[Any]:
        array = flat.reshape(self._shape)
        return array.T if self._is_reversed else array

    @cached_property
    def mask(self) -> NDArray[Any]:
        """The label values of the training masks. If those were colours, a last axis holds red, green and blue."""
        return self._values[self._shaped(self._prediction.classes())]

    @cached_property
    def probabilities(self) -> NDArray[np.float32]:
        """A map from 0 to 1 for each of `Model.classes`, along the first axis."""
        flat = self._prediction.probabilities()
        if flat.size == 0:
            raise ValueError("this was predicted with probabilities=False")
        return np.stack([self._shaped(own) for own in flat.reshape(len(self._values) - 1, -1)])

    @cached_property
    def measurements(self) -> list[dict[str, Any]]:
        """The rows of `measurements.csv`, one for each class."""
        return json.loads(self._prediction.measurements())

    def save(self, path: StrPath) -> None:
        """Writes the mask as `.png`, or as `.nii` or `.nii.gz` that lies on the scan."""
        self._prediction.save(path)


class Model:
    """A trained network or an ensemble, from `load`. Threads may share it, and take turns."""

    def __init__(self, model: _native.Model) -> None:
        self._model = model
        classes = json.loads(model.classes())
        self.classes: dict[int | str, str] = {own["value"]: own["name"] for own in classes["foreground"]}
        values = [classes["background"], *self.classes]
        if any(isinstance(value, str) for value in values):
            values = [list(bytes.fromhex(value[1:])) if isinstance(value, str) else [value] * 3 for value in values]
        table = np.array(values)
        self._values = table.astype(np.result_type(*map(np.min_scalar_type, (table.min(), table.max()))))

    def predict(
        self,
        scan: ScanLike,
        *,
        spacing: Sequence[float] | None = None,
        orientation: str | None = None,
        unchecked: bool = False,
        probabilities: bool = True,
    ) -> Result:
        """Predicts a file, a DICOM series' folder, an array, or an image of SimpleITK or nibabel.

        An array is `[rows, columns]` or `[slices, rows, columns]`, with any channels last. `spacing` and `orientation`
        start with the columns. `probabilities=False` saves their memory.
        """
        flags = _inputs.flags({"spacing": spacing, "orientation": orientation, "unchecked": unchecked})
        given = scan if _inputs.is_path(scan) else _inputs.npy_and_affine(scan)
        return Result(self._model.predict(given, flags, probabilities), self._values, scan)


def load(
    run: "StrPath | Run",
    *others: "StrPath | Run",
    device: str = "auto",
    mirror: bool | None = None,
    threshold: float | None = None,
    min_size: int | None = None,
    largest_component: bool | None = None,
    batch: int | None = None,
) -> Model:
    """Loads a run folder or a checkpoint, or several as an ensemble. What is left `None` is as the run was tested."""
    options = {"device": device, "threshold": threshold, "min_size": min_size, "batch": batch}
    switches = {"mirror": mirror, "no_mirror": mirror is False}
    switches |= {"largest_component": largest_component, "all_components": largest_component is False}
    flags = _inputs.flags(options | switches) + [f"--ensemble={os.fspath(other)}" for other in others]
    return Model(_native.Model(run, flags))


@dataclass(frozen=True)
class Run:
    """A finished run. It stands for its folder wherever a path is taken."""

    path: Path
    val_dice: float | None
    test: dict[str, Any] | None = field(repr=False)
    """The contents of `test.json`, unless there were no test cases."""

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    data: StrPath | None = None,
    out: StrPath | None = None,
    *,
    resume: bool = False,
    progress: bool = True,
    **options: object,
) -> Run:
    """Trains and tests, as `d2hu train` does. Ctrl-C saves the run, and then raises `KeyboardInterrupt`.

    Progress goes to the logger `d2hu`. With `progress`, it is shown on standard error.
    """
    flags = _inputs.flags(options, booleans={"average", "mirror", "postprocess", "test_mirror"})
    flags += [] if data is None else ["--", os.fspath(data)]
    logger, handler = logging.getLogger("d2hu"), logging.StreamHandler(sys.stderr)
    level, propagate = logger.level, logger.propagate
    if progress:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        path, val_dice = _native.train(flags, out, resume)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
    scores = path / "test.json"
    return Run(path, val_dice, json.loads(scores.read_text()) if scores.exists() else None)


def evaluate(
    found: object, truth: object, *, spacing: Sequence[float] | None = None, **options: object
) -> dict[str, Any]:
    """Scores masks, and returns what `d2hu eval --json` prints.

    Each side is a path, one array or image, a list of them, or a dict of them by name. `spacing` starts with the
    columns, which are an array's last axis.
    """
    with tempfile.TemporaryDirectory() as folder:
        paths = [_inputs.as_files(masks, Path(folder, name)) for name, masks in (("found", found), ("truth", truth))]
        return json.loads(_native.evaluate([*_inputs.flags({"spacing": spacing, **options}), "--", *paths]))
