//! DICOM Segmentation (PS3.3 A.51): binary, fractional, or a label map. Its frames cover only the slices that hold
//! something, in any order, so each is laid on the image by its own position.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use dicom_core::Tag;
use dicom_dictionary_std::tags;
use nalgebra::Vector3;

use super::pixels::Frames;
use super::placement::index_at;
use super::tags::Attributes;
use crate::data::formats::reading::DAMAGED;
use crate::data::formats::structures::{Line, Structure, Wanted};
use crate::data::voxels::{Grid, stretches};

const OTHER_GRID: &str = "its frames do not lie on the voxels of its image; resample it, and save it as NIfTI";

pub fn structures(file: &Attributes, image: &Grid, wanted: Wanted) -> Result<Vec<Structure>> {
    let (frames, [width, height, count]) = (Frames::of(file)?, file.shape()?);
    let own_groups = file.items(tags::PER_FRAME_FUNCTIONAL_GROUPS_SEQUENCE);
    ensure!(
        own_groups.len() == count,
        "it does not say where each frame lies, as those of slides do not; save it as PNG"
    );
    ensure!(file.short(tags::SAMPLES_PER_PIXEL).unwrap_or(1) == 1, DAMAGED);
    let kind = file.text(tags::SEGMENTATION_TYPE);
    let is_map = kind == "LABELMAP";
    let full = if kind == "FRACTIONAL" { file.short(tags::MAXIMUM_FRACTIONAL_VALUE).unwrap_or(255) } else { 1 };
    let background = file.short(tags::PIXEL_PADDING_VALUE).filter(|_| is_map).unwrap_or(0);

    let mut segments = BTreeMap::new();
    for segment in file.items(tags::SEGMENT_SEQUENCE) {
        let (number, name) =
            (segment.short(tags::SEGMENT_NUMBER).context(DAMAGED)?, file.decoded_in(segment, tags::SEGMENT_LABEL));
        let value = if number == 0 { background } else { number } as i32;
        let is_wanted = number != background && wanted.includes(&name);
        segments.insert(number, is_wanted.then_some(Structure { name, value, lines: Vec::new() }));
    }
    segments.entry(background).or_insert(None);
    for (at, own) in own_groups.iter().enumerate() {
        let groups = Groups([Some(own), file.items(tags::SHARED_FUNCTIONAL_GROUPS_SEQUENCE).first()]);
        let number = groups
            .get(tags::SEGMENT_IDENTIFICATION_SEQUENCE)
            .and_then(|own| own.short(tags::REFERENCED_SEGMENT_NUMBER));
        let number = if is_map { None } else { Some(number.context(DAMAGED)?) };
        if number.is_some_and(|number| matches!(segments.get(&number), Some(None))) {
            continue;
        }
        let [first, across, down] = groups.place([width, height], image)?;
        for (y, row) in frames.get(at)?.chunks(width).enumerate() {
            for (value, columns) in stretches(row) {
                let inside = value > 0 && 2 * value as usize >= full;
                let number = number.map_or(value as usize, |number| if inside { number } else { background });
                let segment = segments.get_mut(&number).context("it holds a segment that it does not describe")?;
                if let Some(segment) = segment {
                    let [start, end] =
                        [columns.start, columns.end - 1].map(|x| first + x as isize * across + y as isize * down);
                    let step = across.unsigned_abs().max(1);
                    segment.lines.push(Line { first: start.min(end) as usize, step, count: columns.len() });
                }
            }
        }
    }
    Ok(segments.into_values().flatten().collect())
}

/// A frame's own functional groups, and those that all frames share.
struct Groups<'a>([Option<&'a Attributes>; 2]);

impl Groups<'_> {
    fn get(&self, sequence: Tag) -> Option<&Attributes> {
        self.0.iter().flatten().find_map(|groups| groups.items(sequence).first())
    }

    /// The positions in the patient of the frame's first pixel, of its neighbour in the row, and of that in the column.
    fn positions(&self) -> Option<[Vector3<f64>; 3]> {
        let first =
            Vector3::from(self.get(tags::PLANE_POSITION_SEQUENCE)?.decimals(tags::IMAGE_POSITION_PATIENT).pop()?);
        let [a, b, c, d, e, f] =
            self.get(tags::PLANE_ORIENTATION_SEQUENCE)?.decimals(tags::IMAGE_ORIENTATION_PATIENT).pop()?;
        let [between_rows, between_columns] =
            self.get(tags::PIXEL_MEASURES_SEQUENCE)?.decimals(tags::PIXEL_SPACING).pop()?;
        Some([first, first + Vector3::new(a, b, c) * between_columns, first + Vector3::new(d, e, f) * between_rows])
    }

    /// Where the frame's first pixel lies in the data of `image`, and the steps there along a row and down a column.
    fn place(&self, [width, height]: [usize; 2], image: &Grid) -> Result<[isize; 3]> {
        /// In voxels. Positions are rounded, and the slices of a series may jitter.
        const SLACK: f64 = 0.3;
        let Some([first, right, below]) = self.positions().filter(|_| image.affine.is_some()) else {
            // Radiographs and ultrasound have no position, so the frame covers the one that it was made from.
            let source = self
                .get(tags::DERIVATION_IMAGE_SEQUENCE)
                .and_then(|own| own.items(tags::SOURCE_IMAGE_SEQUENCE).first());
            let number = source.and_then(|source| source.decimals(tags::REFERENCED_FRAME_NUMBER).pop());
            let number = number.map(|[number]| number as usize).or((!image.is_volume()).then_some(1));
            let fits = |number: &usize| (1..=image.shape[2]).contains(number) && image.shape[..2] == [width, height];
            let slice =
                number.filter(|_| image.affine.is_none() || !image.is_volume()).filter(fits).context(OTHER_GRID)? - 1;
            return Ok([slice * width * height, 1, width].map(|at| at as isize));
        };
        let index =
            |x: f64, y: f64| index_at(image, first + (right - first) * x + (below - first) * y).context(OTHER_GRID);
        let start = index(0.0, 0.0)?.map(f64::round);
        let [across, down] = [index(1.0, 0.0)?, index(0.0, 1.0)?].map(|next| next.map(f64::round) - start);
        ensure!(across.abs().sum() == 1.0 && down.abs().sum() == 1.0, OTHER_GRID);
        for [x, y] in
            [[0, 0], [width - 1, 0], [0, height - 1], [width - 1, height - 1]].map(|own| own.map(|at| at as f64))
        {
            let voxel = start + across * x + down * y;
            let inside = (0..3).all(|axis| (0.0..image.shape[axis] as f64).contains(&voxel[axis]));
            ensure!(inside, "it reaches beyond its image; are slices of the series missing?");
            ensure!((index(x, y)? - voxel).amax() <= SLACK, OTHER_GRID);
        }
        let strides = Vector3::new(1, image.shape[0], image.shape[0] * image.shape[1]).map(|stride| stride as f64);
        Ok([start, across, down].map(|indices| indices.dot(&strides) as isize))
    }
}
