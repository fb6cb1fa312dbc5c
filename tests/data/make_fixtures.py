"""Writes tests/data/fixtures with each format's own library, so that the readers are tested against other writers.

    pip install pillow tifffile imagecodecs nibabel pynrrd SimpleITK h5py
    pip install pydicom pyjpegls pylibjpeg pylibjpeg-openjpeg python-gdcm
    python tests/data/make_fixtures.py

Every file holds gain * pattern + offset. expected.csv gives each one's shape, gain, offset and tolerance, and whether
it lies at AFFINE.
"""

import csv
import io
import shutil
from pathlib import Path

import gdcm
import h5py
import imagecodecs
import nibabel
import nrrd
import numpy as np
import pydicom
import SimpleITK
import tifffile
from PIL import Image
from pydicom import uid

FOLDER = Path(__file__).with_name("fixtures")
AFFINE = np.array([[0.4, -0.45, 0, 10], [0.3, 0.6, 0, -20], [0, 0, 2, 30], [0, 0, 0, 1]])
SPACING = np.array([0.5, 0.75, 2])
LPS = np.diag([-1, -1, 1, 1]) @ AFFINE
ROWS: list[list[object]] = []


def pattern(
    name: str,
    dtype: str = "u1",
    size: tuple[int, int, int] = (6, 5, 1),
    channels: int = 1,
    scale: tuple[float, float] = (1, 0),
    tolerance: float = 0,
    placed: bool = False,
) -> tuple[Path, np.ndarray]:
    """Notes what a file must decode to, and returns its path and that array: [z][y][x][channel], squeezed."""
    ROWS.append([name, *size, channels, *scale, tolerance, str(placed).lower()])
    z, y, x, channel = np.indices((*size[::-1], channels))
    return FOLDER / name, (scale[0] * (x + 3 * y + 20 * z + 40 * channel) + scale[1]).squeeze().astype(dtype)


def with_alpha(values: np.ndarray) -> np.ndarray:
    return np.dstack([values, np.full(values.shape[:2], 255, "u1")])


def pictures() -> None:
    for name in ["grey.png", "grey.bmp", "grey.gif", "grey.tif"]:
        path, values = pattern(name)
        Image.fromarray(values).save(path)
    for name in ["rgb.png", "rgb.bmp", "rgb.tif"]:
        path, values = pattern(name, channels=3)
        Image.fromarray(values).save(path)
    for name, channels in [("grey-alpha.png", 1), ("rgba.png", 3), ("grey-alpha.tif", 1), ("rgba.tif", 3)]:
        path, values = pattern(name, channels=channels)
        Image.fromarray(with_alpha(values)).save(path)
    for name in ["palette.png", "palette.tif"]:
        path, values = pattern(name, channels=3)
        Image.fromarray(values).quantize().save(path)
    for name, options in [("16-bit.png", {}), ("16-bit-lzw.tif", {"compression": "tiff_lzw"})]:
        path, values = pattern(name, "u2", scale=(3000, 7))
        Image.fromarray(values).save(path, **options)
    for name, channels, progressive in [("grey.jpg", 1, False), ("rgb.jpg", 3, False), ("progressive.jpg", 3, True)]:
        path, values = pattern(name, size=(20, 18, 1), channels=channels, tolerance=3)
        Image.fromarray(values).save(path, quality=98, progressive=progressive, optimize=True)
    path, values = pattern("jpeg.tif", size=(16, 16, 1), channels=3, tolerance=3)
    Image.fromarray(values).convert("YCbCr").save(path, compression="jpeg", quality=98)
    # Each is stored so that the turn which its EXIF orientation asks for brings the pattern back.
    turn = Image.Transpose
    undo = [turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE, turn.ROTATE_90]
    for orientation, method in enumerate([*undo, turn.TRANSVERSE, turn.ROTATE_270], 2):
        path, values = pattern(f"exif-{orientation}.jpg", tolerance=1)
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(values).transpose(method).save(path, quality=100, exif=exif, optimize=True)

    tifffile.imwrite(*pattern("float.tif", "f4", scale=(0.125, -1.5)))
    tifffile.imwrite(*pattern("signed-big-endian.tif", "i2", scale=(100, -1024)), byteorder=">", bigtiff=True)
    tifffile.imwrite(
        *pattern("stack.tif", "u2", (6, 5, 4), scale=(500, 0)), photometric="minisblack", compression="zlib"
    )
    path, values = pattern("planar.tif", channels=3)
    tifffile.imwrite(path, values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    path, values = pattern("imagej.tif", size=(6, 5, 3), channels=2)
    tifffile.imwrite(path, values.transpose(0, 3, 1, 2), imagej=True, metadata={"axes": "ZCYX"})

    # Masks, which the tests check by name.
    stripes = np.indices((5, 6))[1]
    for ending in ["png", "tif", "bmp"]:
        Image.fromarray(stripes >= 3).save(FOLDER / f"mask-1-bit.{ending}")
    indexed = Image.fromarray((stripes // 2).astype("u1"))
    indexed.putpalette([0, 0, 0, 250, 0, 0, 0, 0, 9])
    indexed.save(FOLDER / "mask-palette.png", bits=2)
    indexed.save(FOLDER / "mask-palette.tif")


def volume(name: str, dtype: str = "i2", channels: int = 1) -> tuple[Path, np.ndarray]:
    return pattern(name, dtype, (6, 5, 4), channels, (1, 0) if dtype == "u1" else (20, -1000), placed=True)


def nifti() -> None:
    def save(path: Path, image: nibabel.Nifti1Image, slope: tuple[float, float] | None = None) -> None:
        image.to_filename(path)
        if slope:
            data = path.read_bytes()
            path.write_bytes(data[:112] + np.array(slope, "<f4").tobytes() + data[120:])

    for name, dtype, slope in [("slope-0.nii", "i2", (0, 5)), ("slope-nan.nii", "f8", (np.nan, np.nan))]:
        path, values = volume(name, dtype)
        save(path, nibabel.Nifti1Image(values.T, AFFINE), slope)
    path, values = volume("scaled.nii")
    save(path, nibabel.Nifti1Image(((values.T + 1000) // 20).astype("u1"), AFFINE), (20, -1000))
    path, values = volume("qform-extension.nii.gz", "f4")
    image = nibabel.Nifti1Image(values.T, None)
    image.set_qform(AFFINE, 1)
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a header extension"))
    save(path, image)
    path, values = volume("big-endian.nii")
    save(path, nibabel.Nifti1Image(values.T, AFFINE, nibabel.Nifti1Header(endianness=">")))
    path, values = volume("channels.nii.gz", channels=2)
    save(path, nibabel.Nifti1Image(values.transpose(2, 1, 0, 3), AFFINE))
    # The same voxels in another order, with a left-handed qform alone.
    turned = nibabel.load(FOLDER / "slope-0.nii").as_reoriented(np.array([[2, -1], [0, 1], [1, 1]]))
    image = nibabel.Nifti1Image(np.asarray(turned.dataobj), None)
    image.set_qform(turned.affine, 1)
    save(FOLDER / "reoriented.nii.gz", image)


def itk() -> None:
    files = [("raw.nrrd", 1), ("gzip.nrrd", 1), ("detached.nhdr", 1), ("vector.nrrd", 2)]
    for name, channels in [*files, ("raw.mha", 1), ("gzip.mha", 1), ("split.mhd", 1), ("vector.mha", 2)]:
        path, values = volume(name, channels=channels)
        image = SimpleITK.GetImageFromArray(values, isVector=channels > 1)
        image.SetSpacing(SPACING.tolist())
        image.SetOrigin(LPS[:3, 3].tolist())
        image.SetDirection((LPS[:3, :3] / SPACING).ravel().tolist())
        SimpleITK.WriteImage(image, path, useCompression="gzip" in name)
    path, values = volume("ras-big-endian.nrrd", ">f4")
    place = {"space": "right-anterior-superior", "space directions": AFFINE[:3, :3].T, "space origin": AFFINE[:3, 3]}
    nrrd.write(str(path), values.T, place)


def arrays() -> None:
    path, values = pattern("slice.npz", "f4", scale=(0.03125, 0))
    np.savez(path, image=values, label=(values > 0.25).astype("f4"))
    path, values = pattern("fortran.npz", ">i8", (6, 5, 4))
    np.savez_compressed(path, np.asfortranarray(values))
    np.save(*pattern("rgb.npy", channels=3))
    path, values = pattern("volume.npy.h5", "f4", (6, 5, 4), scale=(0.0078125, 0))
    with h5py.File(path, "w") as file:
        file.create_dataset("image", data=values, chunks=(2, 3, 6), compression="gzip", track_times=False)
        file.create_dataset("label", data=values > 0.25, track_times=False)


def instance(values: np.ndarray, colours: str = "MONOCHROME2", bits: int = 16, **attributes: object) -> pydicom.Dataset:
    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID, file.SeriesInstanceUID = uid.CTImageStorage, "1.2.3.4", "1.2.3"
    file.set_pixel_data(values, colours, bits, generate_instance_uid=False)
    file.update(attributes)
    return file


def item(**attributes: object) -> list[pydicom.Dataset]:
    one = pydicom.Dataset()
    one.update(attributes)
    return [one]


def dicom() -> None:
    def save(path: Path, file: pydicom.Dataset) -> None:
        file.save_as(path, enforce_file_format=True)

    def position(z: int) -> list[float]:
        return [float(part) for part in (LPS @ [0, 0, z, 1])[:3]]

    directions = (LPS[:3, :2] / SPACING[:2]).T.ravel().round(6).tolist()
    path, values = volume("series")
    path.mkdir()
    for name, z in [("IM1", 2), ("IM2", 0), ("IM3", 3), ("IM4", 1)]:
        file = instance(((values[z] + 1024) // 2).astype("u2"), Modality="CT", RescaleSlope=2, RescaleIntercept=-1024)
        file.ImagePositionPatient, file.ImageOrientationPatient, file.PixelSpacing = (
            position(z),
            directions,
            [0.75, 0.5],
        )
        save(path / name, file)
    path, values = volume("enhanced.dcm")
    file = instance(values[::-1].copy())
    plane, measures = item(ImageOrientationPatient=directions), item(PixelSpacing=[0.75, 0.5])
    file.SharedFunctionalGroupsSequence = item(PlaneOrientationSequence=plane, PixelMeasuresSequence=measures)
    frames = [item(PlanePositionSequence=item(ImagePositionPatient=position(z)))[0] for z in [3, 2, 1, 0]]
    file.PerFrameFunctionalGroupsSequence = frames
    save(path, file)

    path, values = pattern("monochrome1.dcm", "u2", scale=(200, 0))
    save(path, instance(4095 - values, "MONOCHROME1", 12))
    path, values = pattern("planar.dcm", channels=3)
    save(path, instance(values, "RGB", 8, PlanarConfiguration=1, PixelData=values.transpose(2, 0, 1).tobytes()))
    for name, syntax in [("implicit", uid.ImplicitVRLittleEndian), ("deflated", uid.DeflatedExplicitVRLittleEndian)]:
        path, values = pattern(f"{name}.dcm", "i2", scale=(20, -100))
        file = instance(values)
        file.file_meta.TransferSyntaxUID = syntax
        save(path, file)
    path, values = pattern("big-endian.dcm", "i2", scale=(20, -100))
    file = instance(values, PixelData=values.astype(">i2").tobytes())
    file.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    save(path, file)
    for name, syntax in [
        ("rle", uid.RLELossless),
        ("jpeg-ls", uid.JPEGLSLossless),
        ("jpeg-2000", uid.JPEG2000Lossless),
    ]:
        path, values = pattern(f"{name}.dcm", "i2", (33, 32, 1), scale=(20, -1000))
        file = instance(values)
        file.compress(syntax, generate_instance_uid=False)
        save(path, file)
    path, values = pattern("rle-rgb-frames.dcm", size=(6, 5, 2), channels=3)
    file = instance(values, "RGB", 8)
    file.compress(uid.RLELossless, generate_instance_uid=False)
    save(path, file)
    path, values = pattern("jpeg.dcm", size=(16, 16, 1), channels=3, tolerance=3)
    Image.fromarray(values).save(stream := io.BytesIO(), "JPEG", quality=98, optimize=True)
    file = instance(values, "YBR_FULL", 8, PixelData=pydicom.encaps.encapsulate([stream.getvalue()], 2))
    file.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    save(path, file)

    path, values = pattern("jpeg-lossless.dcm", "i2", scale=(20, -100))
    save(path, instance(values, RescaleSlope=1, RescaleIntercept=0))
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()


def tiff_layouts() -> None:
    path, values = pattern("planar-tiles.tif", size=(20, 18, 1), channels=3)
    tifffile.imwrite(path, values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate", tile=(16, 16))
    codecs: list[tuple[str, str, dict[str, object]]] = [
        ("lzw-tiles.tif", "u2", {"compression": "lzw", "predictor": True, "tile": (16, 16), "byteorder": ">"}),
        ("float-predictor.tif", "f4", {"compression": "zlib", "predictor": True, "tile": (16, 16)}),
        ("zstd.tif", "u2", {"compression": "zstd", "rowsperstrip": 7}),
        ("packbits.tif", "u2", {"compression": "packbits"}),
        ("12-bit.tif", "u2", {"bitspersample": 12}),
    ]
    for name, dtype, options in codecs:
        tifffile.imwrite(*pattern(name, dtype, (21, 18, 1), scale=(50, 3)), **options)
    path, values = pattern("white-is-zero.tif")
    tifffile.imwrite(path, 255 - values, photometric="miniswhite")
    for name, axes in [("channels.ome.tif", "CZYX"), ("interleaved.ome.tif", "ZCYX"), ("shaped.tif", "CZYX")]:
        path, values = pattern(name, size=(6, 5, 3), channels=2)
        stored = values.transpose(["ZYXC".index(axis) for axis in axes])
        tifffile.imwrite(path, stored, photometric="minisblack", metadata={"axes": axes})
    path, values = pattern("four-channels.tif", "u2", channels=4, scale=(9, 0))
    tifffile.imwrite(path, values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    stack = pattern("one-directory.tif", "u2", (6, 5, 4))
    tifffile.imwrite(*stack, imagej=True, truncate=True, metadata={"axes": "ZYX"})

    stripes = np.indices((5, 6))[1] >= 3
    tifffile.imwrite(FOLDER / "mask-bool.tif", stripes)
    Image.fromarray(stripes).save(FOLDER / "mask-white-is-zero.tif", tiffinfo={262: 0})
    for name in ["tiff_ccitt", "group3", "group4"]:
        Image.fromarray(stripes).save(FOLDER / f"mask-{name.removeprefix('tiff_')}.tif", compression=name)
    # The tiff crate's own reader takes the last rows of this tile to be missing.
    y, x = np.indices((256, 256))
    discs = ((x - 40) ** 2 + (y - 40) ** 2 < 62**2).astype("u1") * 255
    tifffile.imwrite(FOLDER / "mask-lzw-tile.tif", np.hstack([discs, discs]), compression="lzw", tile=(256, 256))


def volume_layouts() -> None:
    path, values = volume("second.nii")
    nibabel.Nifti2Image(values.T, AFFINE).to_filename(path)
    path, values = volume("second-big-endian.nii.gz")
    image = nibabel.Nifti2Image(values.T, None, nibabel.Nifti2Header(endianness=">"))
    image.set_qform(AFFINE, 1)
    image.to_filename(path)
    path, values = volume("pair.hdr")
    nibabel.Nifti1Pair(values.T, AFFINE).to_filename(path)
    path, values = pattern("analyze.hdr", "i2", (6, 5, 4))
    nibabel.AnalyzeImage(values.T, np.diag([*SPACING, 1])).to_filename(path)
    for name in ["four-axes.nrrd", "four-axes.mha"]:
        path, values = volume(name, channels=2)
        image = SimpleITK.GetImageFromArray(values.transpose(3, 0, 1, 2), isVector=False)
        image.SetSpacing([*SPACING, 1])
        image.SetOrigin([*LPS[:3, 3], 0])
        direction = np.eye(4)
        direction[:3, :3] = LPS[:3, :3] / SPACING
        image.SetDirection(direction.ravel().tolist())
        SimpleITK.WriteImage(image, path)
    path, values = pattern("half.h5", "f2", (6, 5, 4))
    with h5py.File(path, "w") as file:
        file.create_dataset("image", data=values, track_times=False)
    # HDF5 2.0's chunk layout, which the reader lacks. Its name keeps it out of the files that must decode.
    with h5py.File(FOLDER / "latest-h5", "w", libver="latest") as file:
        file.create_dataset("image", data=values, compression="gzip", track_times=False)
    # Floats under a header for bytes get a slope, and 1 comes back as 0.996.
    header = nibabel.Nifti1Header()
    header.set_data_dtype("u1")
    labels = (np.indices((5, 6))[1] // 2).astype("f8")
    nibabel.Nifti1Image(labels.T, AFFINE, header).to_filename(FOLDER / "mask-scaled.nii")


def dicom_layouts() -> None:
    def save(path: Path, file: pydicom.Dataset, syntax: uid.UID | None = None, stream: bytes = b"") -> None:
        if syntax:
            file.file_meta.TransferSyntaxUID, file.PixelData = syntax, pydicom.encaps.encapsulate([stream])
        file.save_as(path, enforce_file_format=True)

    path, values = volume("private.dcm")
    file = pydicom.dcmread(FOLDER / "enhanced.dcm")
    for frame in file.PerFrameFunctionalGroupsSequence:
        frame.add_new(0x20050014, "LO", "Philips MR Imaging DD 005")
        frame.add_new(0x2005140F, "SQ", item(ImagePositionPatient=[1, 2, 3], PixelSpacing=[9, 9], RescaleSlope=7))
    save(path, file)

    for name in ["palette.dcm", "palette-segments.dcm"]:
        path, values = pattern(name, channels=3)
        file = instance(values[..., 0] + 10, "PALETTE COLOR", 8)
        for part in range(3):
            file.add_new(0x00281101 + part, "US", [32, 10, 16])
            table = (np.arange(32) + 40 * part) * 257
            tag, words = (
                (0x00281201, table) if name == "palette.dcm" else (0x00281221, [0, 1, table[0], 1, 31, table[-1]])
            )
            file.add_new(tag + part, "OW", np.array(words, "<u2").tobytes())
        save(path, file)
    path, values = pattern("ybr-422.dcm", channels=3, tolerance=1)
    ybr = pydicom.pixels.convert_color_space(values, "RGB", "YBR_FULL").reshape(-1, 6)
    save(
        path,
        instance(values, "RGB", 8, PhotometricInterpretation="YBR_FULL_422", PixelData=ybr[:, [0, 3, 1, 2]].tobytes()),
    )
    for name, implicit in [("no-preamble.dcm", True), ("no-preamble-explicit.dcm", False)]:
        path, values = pattern(name, "i2", scale=(20, -100))
        file = instance(values)
        del file.file_meta
        file.save_as(path, implicit_vr=implicit, little_endian=True)

    path, values = pattern("jfif-called-rgb.dcm", size=(16, 16, 1), channels=3, tolerance=3)
    Image.fromarray(values).save(stream := io.BytesIO(), "JPEG", quality=98, optimize=True)
    save(path, instance(values, "RGB", 8), uid.JPEGBaseline8Bit, stream.getvalue())
    path, values = pattern("jpeg-2000-14-bits.dcm", "i2", (33, 32, 1), scale=(20, -2000))
    packed = imagecodecs.jpeg2k_encode(values.view("u2") & 0x3FFF, level=0, codecformat="j2k", bitspersample=14)
    save(path, instance(values), uid.JPEG2000Lossless, packed)


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    (FOLDER / ".gitattributes").write_text("* binary\n")
    for write in (pictures, nifti, itk, arrays, dicom, tiff_layouts, volume_layouts, dicom_layouts):
        write()
    with (FOLDER / "expected.csv").open("w", newline="") as file:
        header = ["file", "width", "height", "depth", "channels", "gain", "offset", "tolerance", "placed"]
        csv.writer(file, lineterminator="\n").writerows([header, *ROWS])


if __name__ == "__main__":
    main()
