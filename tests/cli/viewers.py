"""Checks the formats for viewers with their own libraries. It takes the path of d2hu, and needs the run `named`."""

import subprocess
import sys
from pathlib import Path

import highdicom
import nrrd
import numpy as np
import pydicom
import SimpleITK as sitk
from highdicom._standard_utils import check_required_attributes
from PIL import Image
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

NAME, COLOUR = "Läsion <1>", (200, 30, 90)


def write_series(folder: Path) -> list[pydicom.Dataset]:
    """Oblique slices whose pixel count is no multiple of 8, in files that are out of order. One slice is blank."""
    picture = np.array(Image.open("fixture/image.png").convert("RGB"))[:61, :63]
    along, down = np.array([0.8, 0.6, 0.0]), np.array([0.0, 0.0, -1.0])
    shared = {key: generate_uid() for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    slices = []
    folder.mkdir()
    for index, name in enumerate("cadb"):
        file = pydicom.Dataset()
        file.update(shared)
        file.SpecificCharacterSet, file.PatientName, file.PatientID = "ISO_IR 100", "Müller^Jo", "p1"
        file.SOPClassUID, file.SOPInstanceUID, file.Modality = MRImageStorage, generate_uid(), "MR"
        file.ImageOrientationPatient, file.PixelSpacing = [*along, *down], [0.7, 0.9]
        file.ImagePositionPatient = list(np.round([10, -20, 30] + 2.5 * index * np.cross(along, down), 4))
        pixels = np.roll(picture, 3 * index, 1) if index != 2 else np.full_like(picture, [60, 61, 62])
        file.set_pixel_data(pixels, "RGB", 8, generate_instance_uid=False)
        file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        file.save_as(folder / f"{name}.dcm", enforce_file_format=True)
        slices.append(file)
    return slices


def assert_placed(image: sitk.Image, slices: list[pydicom.Dataset]) -> None:
    for index, file in enumerate(slices):
        along, down = np.reshape(file.ImageOrientationPatient, (2, 3)).astype(float)
        expected = np.array(file.ImagePositionPatient, float) + 5 * 0.9 * along + 7 * 0.7 * down
        np.testing.assert_allclose(image.TransformIndexToPhysicalPoint((5, 7, index)), expected, atol=1e-3)


def main() -> None:
    slices = write_series(Path("series"))
    for flags in ("--out plain", "--out slicer --format seg-nrrd", "--out archive --format dicom-seg"):
        subprocess.run([sys.argv[1], "predict", "named", "series", "--unchecked", *flags.split()], check=True)
    mask = sitk.GetArrayFromImage(sitk.ReadImage("plain/series.nii.gz"))
    assert 0 < (mask == 255).mean() < 0.5

    voxels, header = nrrd.read("slicer/series.seg.nrrd", index_order="C")
    assert np.array_equal(voxels, mask) and header["Segment0_LabelValue"] == "255"
    assert tuple(round(255 * float(part)) for part in header["Segment0_Color"].split()) == COLOUR
    slicer = sitk.ReadImage("slicer/series.seg.nrrd")
    assert slicer.GetMetaData("Segment0_Name") == NAME
    assert_placed(slicer, slices)

    seg = highdicom.seg.segread("archive/series.seg.dcm")
    modules = "patient general-study segmentation-series enhanced-general-equipment segmentation-image sop-common"
    for module in [*modules.split(), "frame-of-reference", "multi-frame-dimension"]:
        check_required_attributes(seg, module)
    sources = [file.SOPInstanceUID for file in slices]
    found = seg.get_pixels_by_source_instance(sources, combine_segments=True, assert_missing_frames_are_empty=True)
    assert np.array_equal(found * 255, mask)
    for frame in seg.PerFrameFunctionalGroupsSequence:
        source = slices[sources.index(frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID)]
        assert frame.PlanePositionSequence[0].ImagePositionPatient == source.ImagePositionPatient
    shared = seg.SharedFunctionalGroupsSequence[0]
    assert shared.PlaneOrientationSequence[0].ImageOrientationPatient == slices[0].ImageOrientationPatient
    assert shared.PixelMeasuresSequence[0].PixelSpacing == slices[0].PixelSpacing
    assert all(
        seg[key].value == slices[0][key].value for key in ("PatientName", "StudyInstanceUID", "FrameOfReferenceUID")
    )
    segment = seg.get_segment_description(1)
    assert segment.segment_label == NAME
    expected = highdicom.color.CIELabColor.from_rgb(*COLOUR).value
    np.testing.assert_allclose(segment.RecommendedDisplayCIELabValue, expected, atol=50)


if __name__ == "__main__":
    main()
