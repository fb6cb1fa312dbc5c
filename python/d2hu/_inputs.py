"""Turns Python's values into what the library takes: flags, and the bytes or files of scans."""

import io
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

StrPath: TypeAlias = str | os.PathLike[str]
# A path, an array, or an image of SimpleITK or nibabel. Neither of those need be installed.
ScanLike: TypeAlias = Any

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0])


def flags(options: Mapping[str, object], booleans: frozenset[str] | set[str] = frozenset()) -> list[str]:
    """`time_limit="10m"` becomes `--time-limit=10m`."""
    found = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            found += [f"{flag}={str(value).lower()}"] if name in booleans else [flag] * value
        elif isinstance(value, list | tuple | np.ndarray):
            found += [f"{flag}={','.join(map(str, value))}"]
        elif value is not None:
            found += [f"{flag}={value}"]
    return found


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_simpleitk(value: object) -> bool:
    return "SimpleITK" in sys.modules and isinstance(value, sys.modules["SimpleITK"].Image)


def is_nibabel(value: object) -> bool:
    return "nibabel" in sys.modules and isinstance(value, sys.modules["nibabel"].spatialimages.SpatialImage)


def npy_and_affine(scan: ScanLike) -> tuple[bytes, list[list[float]] | None]:
    """The voxels as a `.npy` file of slices, rows, columns and channels, and their place in the patient."""
    array, affine = _voxels(scan)
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(array), allow_pickle=False)
    return file.getvalue(), None if affine is None else affine[:3].tolist()


def _voxels(scan: ScanLike) -> tuple[NDArray[Any], NDArray[Any] | None]:
    if is_nibabel(scan):
        array = np.asanyarray(scan.dataobj)
        return array.reshape(*(*array.shape, 1)[:3], -1).transpose(2, 1, 0, 3), scan.affine
    if is_simpleitk(scan):
        count = scan.GetDimension()
        if count > 3:
            raise ValueError("give the channels of a SimpleITK image as its components, and not as a fourth axis")
        array = sys.modules["SimpleITK"].GetArrayViewFromImage(scan)
        array = array.reshape(-1, scan.GetHeight(), scan.GetWidth(), scan.GetNumberOfComponentsPerPixel())
        affine = np.eye(3, 4)
        affine[:count, :count] = np.reshape(scan.GetDirection(), (count, count)) * scan.GetSpacing()
        affine[:count, 3] = scan.GetOrigin()
        # SimpleITK gives a picture that has no spacing one of 1.
        return array, None if scan.GetSpacing() == (1, 1) else LPS_TO_RAS @ affine
    array = np.asarray(scan)
    is_rgba = array.ndim == 3 and array.shape[2] == 4
    return array[None] if is_rgba else array, None


def as_files(masks: object, folder: Path) -> str:
    """The path of `masks`. Those that are in memory are saved in `folder`: one, a sequence, or a mapping by name."""
    if isinstance(masks, str | os.PathLike):
        return os.fspath(masks)
    folder.mkdir()
    if isinstance(masks, list | tuple):
        masks = {f"{index:0{len(str(len(masks)))}}": mask for index, mask in enumerate(masks)}
    if not isinstance(masks, Mapping):
        return _save(masks, folder / "mask")
    for name, mask in masks.items():
        if not (folder / str(name)).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{name!r} cannot name a case; use a name such as the file's own, without its folders")
        _save(mask, folder / str(name))
    return str(folder)


def _save(mask: ScanLike, stem: Path) -> str:
    stem.parent.mkdir(parents=True, exist_ok=True)
    if is_path(mask):
        raise ValueError("give the folder of these files, or their arrays")
    if is_nibabel(mask):
        sys.modules["nibabel"].save(mask, path := f"{stem}.nii")
    elif is_simpleitk(mask) and mask.GetSpacing() != (1, 1):
        sys.modules["SimpleITK"].WriteImage(mask, path := f"{stem}.nii")
    else:
        np.save(path := f"{stem}.npy", _voxels(mask)[0], allow_pickle=False)
    return path
