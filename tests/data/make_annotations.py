"""Writes tests/data/annotations with each format's own library, and the label maps that those libraries read back.

pip install highdicom pydicom pyjpegls pycocotools pillow scikit-image
python tests/data/make_annotations.py
"""

import base64
import io
import json
import shutil
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
from PIL import Image, ImageDraw
from pycocotools import mask as coco
from pydicom import uid
from pydicom.sr.codedict import codes
from skimage.draw import polygon2mask

FOLDER = Path(__file__).with_name("annotations")
# The pixels of a frame do not fill whole bytes.
DEPTH, HEIGHT, WIDTH = 4, 11, 13
ACROSS, DOWN = np.array([0.8, 0.6, 0]), np.array([-0.6, 0.8, 0])
BETWEEN_ROWS, BETWEEN_COLUMNS = 0.75, 0.5
# The gap changes halfway.
HEIGHTS = [0, 2, 4, 7]


def make_uid(name: str) -> uid.UID:
    return uid.generate_uid(entropy_srcs=[name])


def position(x: float, y: float, z: int) -> list[float]:
    point = np.array([10, -20, 30 + HEIGHTS[z]]) + x * BETWEEN_COLUMNS * ACROSS + y * BETWEEN_ROWS * DOWN
    return [round(float(part), 4) for part in point]


def dataset(**values: object) -> pydicom.Dataset:
    made = pydicom.Dataset()
    made.update(values)
    return made


def instance(name: str, syntax: uid.UID = uid.ExplicitVRLittleEndian, **values: object) -> pydicom.Dataset:
    blank = "PatientName PatientBirthDate PatientSex StudyID StudyDate StudyTime AccessionNumber".split()
    made = dataset(SOPInstanceUID=make_uid(name), StudyInstanceUID=make_uid("study"), PatientID="1", **values)
    made.update(dict.fromkeys(blank, ""))
    made.file_meta = pydicom.dataset.FileMetaDataset()
    made.file_meta.TransferSyntaxUID = syntax
    return made


def series(name: str) -> list[pydicom.Dataset]:
    """Both series have one frame of reference, and the same grid."""
    (FOLDER / name).mkdir()
    slices = []
    for z in range(DEPTH):
        file = instance(
            f"{name} {z}",
            SOPClassUID=uid.CTImageStorage,
            Modality="CT",
            SeriesInstanceUID=make_uid(name),
            FrameOfReferenceUID=make_uid("frame"),
            ImagePositionPatient=position(0, 0, z),
            ImageOrientationPatient=[*ACROSS, *DOWN],
            PixelSpacing=[BETWEEN_ROWS, BETWEEN_COLUMNS],
            SliceThickness=2,
        )
        values = np.arange(HEIGHT * WIDTH).reshape(HEIGHT, WIDTH) * len(name) + z - 1000
        file.set_pixel_data(values.astype("i2"), "MONOCHROME2", 16, generate_instance_uid=False)
        file.save_as(FOLDER / name / f"{DEPTH - z}.dcm", enforce_file_format=True)
        slices.append(file)
    return slices


def segmentations(slices: list[pydicom.Dataset]) -> None:
    z, y, x = np.indices((DEPTH, HEIGHT, WIDTH))
    liver = ((x - 5 - z) ** 2 + (y - 4) ** 2 < 14) & (z != 1)
    lesion = (abs(x - 7) < 2) & (y == z + 1) & (z > 1)
    # The lesion comes first, and must still win.
    layers = np.stack([lesion, liver], -1)
    expected = np.where(lesion, 1, 2 * liver).astype("u1")
    np.save(FOLDER / "seg.npy", expected)
    kinds = [
        ("binary", "BINARY", layers, uid.ExplicitVRLittleEndian),
        ("implicit", "BINARY", layers, uid.ImplicitVRLittleEndian),
        ("fractional", "FRACTIONAL", np.where(layers, 0.55, 0.45), uid.RLELossless),
        ("labelmap", "LABELMAP", expected, uid.JPEGLSLossless),
        ("turned", "BINARY", layers.transpose(0, 2, 1, 3)[:, :, ::-1], uid.ExplicitVRLittleEndian),
    ]
    # Its rows run up the image's columns.
    turned = {
        "plane_orientation": hd.PlaneOrientationSequence("PATIENT", [*-DOWN, *ACROSS]),
        "plane_positions": [hd.PlanePositionSequence("PATIENT", position(0, HEIGHT - 1, z)) for z in range(DEPTH)],
        "pixel_measures": hd.PixelMeasuresSequence([BETWEEN_COLUMNS, BETWEEN_ROWS], 2),
    }
    for name, kind, values, syntax in kinds:
        segments = [
            hd.seg.SegmentDescription(number, label, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
            for number, label in [(1, "lesion"), (2, "liver")]
        ]
        identity = make_uid(f"{name} series"), 2, make_uid(name), 1, "d2hu", "tests", "1", "1"
        more = turned if name == "turned" else {}
        made = hd.seg.Segmentation(slices, values, kind, segments, *identity, transfer_syntax_uid=syntax, **more)
        made.save_as(path := FOLDER / f"seg-{name}.dcm")
        if not more:
            sources = [own.SOPInstanceUID for own in slices]
            read = hd.seg.segread(path).get_pixels_by_source_instance(sources, assert_missing_frames_are_empty=True)
            assert (np.where(read[..., 0] > 0.5, 1, 2 * (read[..., 1] > 0.5)) == expected).all()


def structure_set() -> None:
    outer = [(0.7, 0.6), (11.4, 1.3), (10.3, 9.6), (5.2, 7.3), (1.4, 9.2)]
    hole = [(2.6, 2.4), (5.4, 2.6), (4.3, 5.7)]
    small = [(6.6, 2.6), (9.3, 3.4), (8.4, 6.3)]
    regions: dict[str, list[tuple[int, list[tuple[float, float]]]]] = {
        "Körper": [(0, outer), (3, outer), (3, hole)],
        "GTV": [(3, small)],
        "isocentre": [(1, [(3, 3)])],
    }
    expected = np.zeros((DEPTH, HEIGHT, WIDTH), "u1")
    listed: list[pydicom.Dataset] = []
    drawn: list[pydicom.Dataset] = []
    for number, (name, contours) in enumerate(regions.items(), 1):
        inside, items = np.zeros(expected.shape, bool), []
        for z, points in contours:
            kind = "CLOSED_PLANAR" if len(points) > 1 else "POINT"
            data = [part for x, y in points for part in position(x, y, z)]
            items.append(dataset(ContourGeometricType=kind, NumberOfContourPoints=len(points), ContourData=data))
            if len(points) > 1:
                inside[z] ^= polygon2mask((HEIGHT, WIDTH), [(y, x) for x, y in points])
        expected[inside] = number
        listed.append(dataset(ROINumber=10 * number, ROIName=name))
        drawn.insert(0, dataset(ReferencedROINumber=10 * number, ContourSequence=items))
    study = dataset(RTReferencedSeriesSequence=[dataset(SeriesInstanceUID=make_uid("ct"))])
    frame = dataset(FrameOfReferenceUID=make_uid("frame"), RTReferencedStudySequence=[study])
    file = instance(
        "rtstruct",
        uid.ImplicitVRLittleEndian,
        SpecificCharacterSet="ISO_IR 100",
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        SeriesInstanceUID=make_uid("rtstruct series"),
        ReferencedFrameOfReferenceSequence=[frame],
        StructureSetROISequence=listed,
        ROIContourSequence=drawn,
    )
    file["ROIContourSequence"].is_undefined_length = True
    drawn[1].is_undefined_length_sequence_item = True
    file.save_as(FOLDER / "rtstruct.dcm", enforce_file_format=True)
    np.save(FOLDER / "rtstruct.npy", expected)


def drawings() -> None:
    height, width = 30, 40
    y, x = np.indices((height, width))
    blob = ((x - 12) ** 2 + (y - 15) ** 2 < 90) ^ ((x * y) % 23 == 1) | (x > 36)
    speck = (abs(x - 12) < 3) & (abs(y - 16) < 2)
    corners = [3.2, 2.5, 36.7, 6.1, 30.4, 27.3, 19.5, 14.8, 6.1, 24.9]
    packed = coco.encode(np.asfortranarray(blob.astype("u1")))
    changes = np.flatnonzero(np.diff(speck.ravel("F"), prepend=False))
    listed = {"size": [height, width], "counts": np.diff([0, *changes, speck.size]).tolist()}
    objects = [(1, 7, listed), (1, 3, {**packed, "counts": packed["counts"].decode()}), (2, 3, [corners])]
    file = {
        "images": [
            {"id": number, "file_name": f"{name}.png", "width": width, "height": height}
            for number, name in enumerate(["runs", "polygon", "empty"], 1)
        ],
        "annotations": [{"image_id": image, "category_id": kind, "segmentation": own} for image, kind, own in objects],
        "categories": [{"id": 3, "name": "polyp"}, {"id": 7, "name": "tool"}],
    }
    (FOLDER / "coco.json").write_text(json.dumps(file))
    runs = np.where(coco.decode(coco.frPyObjects(listed, height, width)), 2, coco.decode(packed))
    np.save(FOLDER / "runs.npy", runs.astype("u1"))
    np.save(FOLDER / "polygon.npy", coco.decode(coco.frPyObjects([corners], height, width))[..., 0])

    # labelme draws its shapes with Pillow.
    canvas, bitmap = Image.new("L", (width, height)), io.BytesIO()
    draw, patch = ImageDraw.Draw(canvas), Image.fromarray(blob[8:14, :9].astype("u1"))
    draw.polygon(corners, fill=1)
    draw.ellipse([18, 4, 28, 14], fill=2)
    draw.rectangle([8, 8, 13, 15], fill=0)
    canvas.paste(2, (12, 23), patch.point(lambda value: 255 * value))
    patch.save(bitmap, "PNG")
    shapes = [
        ("tool", "circle", [[23, 9], [26, 13]], None),
        ("polyp", "polygon", np.reshape(corners, (-1, 2)).tolist(), None),
        ("_background_", "rectangle", [[13, 15], [8, 8]], None),
        ("tool", "mask", [[12, 23], [20, 28]], base64.b64encode(bitmap.getvalue()).decode()),
    ]
    entries = [dict(zip(["label", "shape_type", "points", "mask"], shape, strict=True)) for shape in shapes]
    own = {"flags": {}, "shapes": entries, "imagePath": "..\\old\\a.png", "imageHeight": height, "imageWidth": width}
    (FOLDER / "labelme.json").write_text(json.dumps(own))
    np.save(FOLDER / "labelme.npy", np.array(canvas))


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    (FOLDER / ".gitattributes").write_text("* binary\n")
    series("decoy")
    segmentations(series("ct"))
    structure_set()
    drawings()


if __name__ == "__main__":
    main()
