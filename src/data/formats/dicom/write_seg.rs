//! Writes a binary DICOM Segmentation (PS3.3 A.51) that refers to the images that it was made from.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dicom_core::value::DataSetSequence;
use dicom_core::{DataElement, PrimitiveValue, Tag, VR};
use dicom_dictionary_std::{tags, uids};
use dicom_object::mem::InMemElement;
use dicom_object::{FileMetaTableBuilder, InMemDicomObject};
use nalgebra::Vector3;

use super::placement::Placement;
use super::tags::Attributes;
use crate::atomic;
use crate::data::voxels::{Class, Classes, Mask};

/// What a segmentation repeats of its images, so that an archive files it with them. Any of these may be empty.
const OF_THE_STUDY: [(Tag, VR); 10] = [
    (tags::PATIENT_NAME, VR::PN),
    (tags::PATIENT_ID, VR::LO),
    (tags::PATIENT_BIRTH_DATE, VR::DA),
    (tags::PATIENT_SEX, VR::CS),
    (tags::STUDY_INSTANCE_UID, VR::UI),
    (tags::STUDY_DATE, VR::DA),
    (tags::STUDY_TIME, VR::TM),
    (tags::REFERRING_PHYSICIAN_NAME, VR::PN),
    (tags::STUDY_ID, VR::SH),
    (tags::ACCESSION_NUMBER, VR::SH),
];

fn text(tag: Tag, vr: VR, value: impl ToString) -> InMemElement {
    DataElement::new(tag, vr, value.to_string())
}

fn short(tag: Tag, value: usize) -> InMemElement {
    DataElement::new(tag, VR::US, PrimitiveValue::from(value as u16))
}

/// A decimal string has at most 16 characters.
fn decimals(tag: Tag, values: &[f64]) -> InMemElement {
    let digits =
        |value: &f64| Some(value.to_string()).filter(|text| text.len() <= 16).unwrap_or(format!("{value:.8e}"));
    DataElement::new(tag, VR::DS, PrimitiveValue::Strs(values.iter().map(digits).collect()))
}

fn sequence(tag: Tag, items: impl IntoIterator<Item = Vec<InMemElement>>) -> InMemElement {
    DataElement::new(
        tag,
        VR::SQ,
        DataSetSequence::from(Vec::from_iter(items.into_iter().map(InMemDicomObject::from_element_iter))),
    )
}

fn code(tag: Tag, [value, scheme, meaning]: [&str; 3]) -> InMemElement {
    let parts = [
        (tags::CODE_VALUE, VR::SH, value),
        (tags::CODING_SCHEME_DESIGNATOR, VR::SH, scheme),
        (tags::CODE_MEANING, VR::LO, meaning),
    ];
    sequence(tag, [parts.map(|(tag, vr, part)| text(tag, vr, part)).into()])
}

/// A random UUID, under the root that is set aside for them.
fn new_uid() -> String {
    const VERSION_AND_VARIANT: u128 = 0xf000_c000 << 48;
    format!("2.25.{}", rand::random::<u128>() & !VERSION_AND_VARIANT | 0x4000_8000 << 48)
}

fn reference(file: &Attributes) -> Vec<InMemElement> {
    vec![
        text(tags::REFERENCED_SOP_CLASS_UID, VR::UI, file.text(tags::SOP_CLASS_UID)),
        text(tags::REFERENCED_SOP_INSTANCE_UID, VR::UI, file.text(tags::SOP_INSTANCE_UID)),
    ]
}

/// sRGB as CIELab with a white of D65, as viewers convert it back, scaled to 16 bits.
fn lab(colour: [u8; 3]) -> [u16; 3] {
    const TO_XYZ: [[f64; 3]; 3] = [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]];
    let linear = colour
        .map(|part| f64::from(part) / 255.0)
        .map(|c| if c > 0.04045 { ((c + 0.055) / 1.055).powf(2.4) } else { c / 12.92 });
    let relative = TO_XYZ.map(|row| (0..3).map(|part| row[part] * linear[part]).sum::<f64>() / row.iter().sum::<f64>());
    let [x, y, z] = relative.map(|t| if t > 0.008856 { t.cbrt() } else { 7.787 * t + 16.0 / 116.0 });
    let shares = [(116.0 * y - 16.0) / 100.0, (500.0 * (x - y) + 128.0) / 255.0, (200.0 * (y - z) + 128.0) / 255.0];
    shares.map(|share| (65535.0 * share).round() as u16)
}

fn segment((index, class): (usize, &Class)) -> Vec<InMemElement> {
    // A class has a name and no code, so it gets the most general one.
    const TISSUE: [&str; 3] = ["85756007", "SCT", "Tissue"];
    let label = class.name.replace(|c: char| c.is_control() || c == '\\', " ");
    vec![
        short(tags::SEGMENT_NUMBER, index + 1),
        text(tags::SEGMENT_LABEL, VR::LO, &label[..label.floor_char_boundary(64)]),
        text(tags::SEGMENT_ALGORITHM_TYPE, VR::CS, "AUTOMATIC"),
        text(tags::SEGMENT_ALGORITHM_NAME, VR::LO, "d2hu"),
        code(tags::SEGMENTED_PROPERTY_CATEGORY_CODE_SEQUENCE, TISSUE),
        code(tags::SEGMENTED_PROPERTY_TYPE_CODE_SEQUENCE, TISSUE),
        DataElement::new(tags::RECOMMENDED_DISPLAY_CIE_LAB_VALUE, VR::US, PrimitiveValue::from(lab(class.colour))),
    ]
}

/// The DICOM files of a scan, as a segmentation refers to them.
pub struct SourceImages {
    files: Vec<Attributes>,
    placement: Placement,
    /// For each slice of the scan, its number among the frames of all the files.
    order: Vec<usize>,
    frames_per_file: usize,
    /// Across the slices, or `None` if they have no position in the patient.
    thickness: Option<f64>,
}

impl SourceImages {
    /// Fails unless `paths` are DICOM files of one series that can be referred to.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        const NEEDED: &str =
            "a DICOM SEG refers to one series of DICOM images, and this is none; use --format seg-nrrd";
        let files: Vec<Attributes> =
            paths.iter().map(|path| Attributes::read(path, false).ok()).collect::<Option<_>>().context(NEEDED)?;
        ensure!(
            files.iter().all(|file| file.text(tags::SERIES_INSTANCE_UID) == files[0].text(tags::SERIES_INSTANCE_UID)),
            NEEDED
        );
        let needed = [tags::SOP_CLASS_UID, tags::SOP_INSTANCE_UID, tags::SERIES_INSTANCE_UID, tags::STUDY_INSTANCE_UID];
        let has_uids = files.iter().all(|file| needed.iter().all(|&tag| !file.text(tag).is_empty()));
        ensure!(has_uids, "it lacks the UIDs that a DICOM SEG refers to; use --format seg-nrrd");
        let ([width, height, frames_per_file], mut placement) = (files[0].shape()?, Placement::of(&files[0]));
        placement.frames.extend(files[1..].iter().flat_map(|file| Placement::of(file).frames));
        let (grid, order) = placement.arrange([width, height, frames_per_file * files.len()])?;
        let across = |[along, down]: [Vector3<f64>; 2]| {
            let ([x, y, z], normal) = (grid.affine?.map(|row| row[2]), along.cross(&down));
            Some(normal.dot(&Vector3::new(-x, -y, z)).abs())
        };
        Ok(Self { thickness: placement.directions.and_then(across), files, placement, order, frames_per_file })
    }

    /// Writes a mask that lies on these images.
    pub fn write_seg(&self, path: &Path, mask: &Mask, classes: &Classes) -> Result<()> {
        let ([width, height, _], first) = (mask.grid.shape, &self.files[0]);
        let slices: Vec<&[u8]> = mask.classes.chunks(width * height).collect();
        let all = (1..=classes.count() as u8).flat_map(|class| (0..slices.len()).map(move |slice| (class, slice)));
        // Empty frames are left out, but there must be one frame.
        let mut frames = Vec::from_iter(all.filter(|(class, slice)| slices[*slice].contains(class)));
        frames.extend(frames.is_empty().then_some((1, 0)));
        // The bits of all frames follow each other with no padding, from the lowest of each byte.
        let mut pixels = vec![0u8; 2 * (frames.len() * width * height).div_ceil(16)];
        ensure!(u32::try_from(pixels.len()).is_ok(), "its frames would pass DICOM's 4 GiB; use --format seg-nrrd");
        let bits = frames.iter().flat_map(|&(class, slice)| slices[slice].iter().map(move |&own| own == class));
        bits.enumerate().for_each(|(at, bit)| pixels[at / 8] |= u8::from(bit) << (at % 8));

        let (now, version) = (dicom_core::chrono::Local::now(), env!("CARGO_PKG_VERSION"));
        let is_lossy = self.files.iter().any(|file| file.text(tags::LOSSY_IMAGE_COMPRESSION) == "01");
        let series = vec![
            text(tags::SERIES_INSTANCE_UID, VR::UI, first.text(tags::SERIES_INSTANCE_UID)),
            sequence(tags::REFERENCED_INSTANCE_SEQUENCE, self.files.iter().map(reference)),
        ];
        let fixed = [
            (tags::SPECIFIC_CHARACTER_SET, VR::CS, "ISO_IR 192"),
            (tags::SOP_CLASS_UID, VR::UI, uids::SEGMENTATION_STORAGE),
            (tags::IMAGE_TYPE, VR::CS, "DERIVED\\PRIMARY"),
            (tags::MODALITY, VR::CS, "SEG"),
            (tags::SERIES_NUMBER, VR::IS, "300"),
            (tags::SERIES_DESCRIPTION, VR::LO, "d2hu segmentation, for research"),
            (tags::INSTANCE_NUMBER, VR::IS, "1"),
            (tags::MANUFACTURER, VR::LO, "d2hu"),
            (tags::MANUFACTURER_MODEL_NAME, VR::LO, "d2hu"),
            (tags::DEVICE_SERIAL_NUMBER, VR::LO, "0"),
            (tags::SOFTWARE_VERSIONS, VR::LO, version),
            (tags::CONTENT_LABEL, VR::CS, "SEGMENTATION"),
            (tags::CONTENT_DESCRIPTION, VR::LO, ""),
            (tags::CONTENT_CREATOR_NAME, VR::PN, ""),
            (tags::PHOTOMETRIC_INTERPRETATION, VR::CS, "MONOCHROME2"),
            (tags::LOSSY_IMAGE_COMPRESSION, VR::CS, if is_lossy { "01" } else { "00" }),
            (tags::SEGMENTATION_TYPE, VR::CS, "BINARY"),
            (tags::SEGMENTS_OVERLAP, VR::CS, "NO"),
        ];
        let image = [
            (tags::SAMPLES_PER_PIXEL, 1),
            (tags::ROWS, height),
            (tags::COLUMNS, width),
            (tags::BITS_ALLOCATED, 1),
            (tags::BITS_STORED, 1),
            (tags::HIGH_BIT, 0),
            (tags::PIXEL_REPRESENTATION, 0),
        ];
        let mut elements = vec![
            text(tags::SOP_INSTANCE_UID, VR::UI, new_uid()),
            text(tags::SERIES_INSTANCE_UID, VR::UI, new_uid()),
            text(tags::CONTENT_DATE, VR::DA, now.format("%Y%m%d")),
            text(tags::CONTENT_TIME, VR::TM, now.format("%H%M%S")),
            text(tags::NUMBER_OF_FRAMES, VR::IS, frames.len()),
            sequence(tags::REFERENCED_SERIES_SEQUENCE, [series]),
            sequence(tags::SOURCE_IMAGE_SEQUENCE, self.files.iter().map(reference)),
            sequence(tags::SEGMENT_SEQUENCE, classes.foreground.iter().enumerate().map(segment)),
            sequence(tags::PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE, self.frames(&frames)),
            DataElement::new(tags::PIXEL_DATA, VR::OB, PrimitiveValue::from(pixels)),
        ];
        elements.extend(fixed.map(|(tag, vr, value)| text(tag, vr, value)));
        elements.extend(image.map(|(tag, value)| short(tag, value)));
        elements.extend(OF_THE_STUDY.map(|(tag, vr)| text(tag, vr, first.decoded_text(tag))));
        elements.extend(self.geometry());
        let meta = FileMetaTableBuilder::new()
            .transfer_syntax(uids::EXPLICIT_VR_LITTLE_ENDIAN)
            .media_storage_sop_class_uid(uids::SEGMENTATION_STORAGE);
        let mut bytes = Vec::new();
        let object = InMemDicomObject::from_element_iter(elements).with_meta(meta)?;
        object.write_all(&mut bytes).with_context(|| format!("cannot write {}", path.display()))?;
        atomic::write(path, bytes)
    }

    /// What all frames share, and the dimensions that index them.
    fn geometry(&self) -> Vec<InMemElement> {
        let organization = text(tags::DIMENSION_ORGANIZATION_UID, VR::UI, new_uid());
        let dimension = |pointers: [Tag; 2]| {
            let keys = [tags::DIMENSION_INDEX_POINTER, tags::FUNCTIONAL_GROUP_POINTER].into_iter().zip(pointers);
            keys.map(|(key, tag)| DataElement::new(key, VR::AT, PrimitiveValue::from(tag)))
                .chain([organization.clone()])
                .collect()
        };
        let mut dimensions = vec![dimension([tags::REFERENCED_SEGMENT_NUMBER, tags::SEGMENT_IDENTIFICATION_SEQUENCE])];
        let (mut elements, mut shared) = (Vec::new(), Vec::new());
        if let Some((thickness, [along, down])) = self.thickness.zip(self.placement.directions) {
            let [between_columns, between_rows, _] = self.placement.spacing;
            let measures = vec![
                decimals(tags::PIXEL_SPACING, &[between_rows, between_columns]),
                decimals(tags::SLICE_THICKNESS, &[thickness]),
                decimals(tags::SPACING_BETWEEN_SLICES, &[thickness]),
            ];
            let orientation = decimals(tags::IMAGE_ORIENTATION_PATIENT, &[along.as_slice(), down.as_slice()].concat());
            shared = vec![
                sequence(tags::PIXEL_MEASURES_SEQUENCE, [measures]),
                sequence(tags::PLANE_ORIENTATION_SEQUENCE, [vec![orientation]]),
            ];
            dimensions.push(dimension([tags::IMAGE_POSITION_PATIENT, tags::PLANE_POSITION_SEQUENCE]));
            let frame = Some(self.files[0].text(tags::FRAME_OF_REFERENCE_UID)).filter(|uid| !uid.is_empty());
            elements.push(text(tags::FRAME_OF_REFERENCE_UID, VR::UI, frame.unwrap_or_else(new_uid)));
            elements.push(text(tags::POSITION_REFERENCE_INDICATOR, VR::LO, ""));
        } else {
            elements.push(text(tags::PATIENT_ORIENTATION, VR::CS, self.files[0].text(tags::PATIENT_ORIENTATION)));
        }
        elements.push(sequence(tags::SHARED_FUNCTIONAL_GROUPS_SEQUENCE, [shared]));
        elements.push(sequence(tags::DIMENSION_INDEX_SEQUENCE, dimensions));
        elements.push(sequence(tags::DIMENSION_ORGANIZATION_SEQUENCE, [vec![organization]]));
        elements
    }

    /// The functional groups of each frame, which is one class in one slice.
    fn frames(&self, frames: &[(u8, usize)]) -> Vec<Vec<InMemElement>> {
        let used = Vec::from_iter(frames.iter().map(|frame| frame.1).collect::<std::collections::BTreeSet<_>>());
        let groups = |&(class, slice): &(u8, usize)| {
            let number = self.order[slice];
            let mut source = reference(&self.files[number / self.frames_per_file]);
            source.extend(
                (self.frames_per_file > 1)
                    .then(|| text(tags::REFERENCED_FRAME_NUMBER, VR::IS, number % self.frames_per_file + 1)),
            );
            source.push(text(tags::SPATIAL_LOCATIONS_PRESERVED, VR::CS, "YES"));
            source.push(code(
                tags::PURPOSE_OF_REFERENCE_CODE_SEQUENCE,
                ["121322", "DCM", "Source image for image processing operation"],
            ));
            let derivation = vec![
                sequence(tags::SOURCE_IMAGE_SEQUENCE, [source]),
                code(tags::DERIVATION_CODE_SEQUENCE, ["113076", "DCM", "Segmentation"]),
            ];
            let place = self.thickness.map(|_| used.partition_point(|&other| other < slice) as u32 + 1);
            let indices = PrimitiveValue::U32([class.into()].into_iter().chain(place).collect());
            let mut groups = vec![
                sequence(tags::DERIVATION_IMAGE_SEQUENCE, [derivation]),
                sequence(
                    tags::FRAME_CONTENT_SEQUENCE,
                    [vec![DataElement::new(tags::DIMENSION_INDEX_VALUES, VR::UL, indices)]],
                ),
                sequence(
                    tags::SEGMENT_IDENTIFICATION_SEQUENCE,
                    [vec![short(tags::REFERENCED_SEGMENT_NUMBER, class.into())]],
                ),
            ];
            let position =
                |_| vec![decimals(tags::IMAGE_POSITION_PATIENT, self.placement.frames[number].position.as_slice())];
            groups.extend(place.map(position).map(|item| sequence(tags::PLANE_POSITION_SEQUENCE, [item])));
            groups
        };
        frames.iter().map(groups).collect()
    }
}
