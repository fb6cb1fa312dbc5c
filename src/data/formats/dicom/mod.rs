//! DICOM files, series of them, and their annotations.

mod palette;
mod pixels;
mod placement;
mod rtstruct;
mod seg;
mod tags;
mod write_seg;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dicom_dictionary_std::tags as tag;
use nalgebra::Vector3;

use super::reading::{DAMAGED, Role, without_panics};
use super::structures::{Structure, Wanted};
use crate::data::refusal::all_or_refuse;
use crate::data::voxels::{Grid, Modality, Samples, Scan, checked_count};
use placement::Placement;
use tags::Attributes;
pub use tags::has_signature;
pub use write_seg::SourceImages;

fn decode(path: &Path, role: Role) -> Result<(Scan, Placement)> {
    let file = Attributes::read(path, true)?;
    ensure!(!is_annotation(&file), "it is a DICOM SEG or RTSTRUCT, and not a scan");
    let modality = match file.text(tag::MODALITY).as_str() {
        "CT" => Some(Modality::Ct),
        "MR" => Some(Modality::Mri),
        _ => None,
    };
    Ok((Scan { modality, ..pixels::decode(&file, role)? }, Placement::of(&file)))
}

/// Puts the frames of `scan` in their order in the patient.
fn placed(scan: Scan, placement: &Placement) -> Result<Scan> {
    let (grid, order) = placement.arrange(scan.grid.shape)?;
    let size = scan.samples.len() / order.len();
    let samples = match order.is_sorted() {
        true => scan.samples,
        false => scan.samples.gather(order.iter().flat_map(|frame| frame * size..(frame + 1) * size)),
    };
    Ok(Scan { grid, samples, ..scan })
}

pub(super) fn read(path: &Path, role: Role) -> Result<Scan> {
    let (scan, placement) = decode(path, role)?;
    placed(scan, &placement)
}

/// The grid of one file or of a series, without decoding any pixels.
pub fn grid(paths: &[PathBuf]) -> Result<Grid> {
    let read = |path: &PathBuf| without_panics(|| Attributes::read(path, false));
    let first = read(&paths[0])?;
    let ([width, height, frames], mut placement) = (first.shape()?, Placement::of(&first));
    for path in &paths[1..] {
        placement.frames.extend(Placement::of(&read(path)?).frames);
    }
    let shape = [width, height, frames.saturating_mul(paths.len())];
    checked_count(shape, 1)?;
    Ok(placement.arrange(shape)?.0)
}

/// A file that may be one slice of a volume.
pub struct Slice {
    pub series: String,
    pub position: Vector3<f64>,
    directions: [Vector3<f64>; 2],
}

impl Slice {
    /// Within the rounding of the directions. A localizer is not.
    pub fn is_parallel_to(&self, other: &Self) -> bool {
        self.directions.iter().zip(&other.directions).all(|(own, other)| (own - other).amax() <= 0.01)
    }
}

pub enum Content {
    Slice(Slice),
    /// A file that stands by itself. Radiographs and ultrasound stills share a series without having a position.
    Whole,
    /// A SEG or an RTSTRUCT.
    Annotation,
}

fn is_annotation(file: &Attributes) -> bool {
    ["SEG", "RTSTRUCT"].contains(&file.text(tag::MODALITY).as_str())
}

pub fn content_of(path: &Path) -> Result<Content> {
    let file = without_panics(|| Attributes::read(path, false))?;
    if is_annotation(&file) {
        return Ok(Content::Annotation);
    }
    // Reports and plans have no rows. A slice that has none has been cut short.
    let sliced = ["", "CT", "MR", "PT"].contains(&file.text(tag::MODALITY).as_str());
    ensure!(file.short(tag::ROWS).is_some() || !sliced, DAMAGED);
    let placement = Placement::of(&file);
    let (Some(directions), [frame]) = (placement.directions, &placement.frames[..]) else { return Ok(Content::Whole) };
    Ok(Content::Slice(Slice { series: file.text(tag::SERIES_INSTANCE_UID), position: frame.position, directions }))
}

/// The UIDs by which an annotation refers to an image.
pub struct Identity {
    pub series: String,
    pub instance: String,
    pub frame_of_reference: String,
}

pub fn identity_of(path: &Path) -> Option<Identity> {
    let file = without_panics(|| Attributes::read(path, false)).ok()?;
    let [series, instance, frame_of_reference] =
        [tag::SERIES_INSTANCE_UID, tag::SOP_INSTANCE_UID, tag::FRAME_OF_REFERENCE_UID].map(|tag| file.text(tag));
    Some(Identity { series, instance, frame_of_reference })
}

/// What an annotation says of its images.
pub struct References {
    /// What sets it apart from others of the same images, such as `SEG/Nodule 1`.
    pub kind: String,
    pub series: HashSet<String>,
    pub instances: HashSet<String>,
    pub frames_of_reference: HashSet<String>,
}

pub fn references_of(path: &Path) -> Result<References> {
    let file = without_panics(|| Attributes::read_tree(path, false)).with_context(|| path.display().to_string())?;
    let known = |texts: Vec<String>| texts.into_iter().filter(|text| !text.is_empty());
    let kind = [tag::MODALITY, tag::SERIES_DESCRIPTION, tag::CONTENT_CREATOR_NAME].map(|tag| file.decoded_text(tag));
    let frames = [file.nested(tag::FRAME_OF_REFERENCE_UID), vec![file.text(tag::FRAME_OF_REFERENCE_UID)]].concat();
    Ok(References {
        kind: Vec::from_iter(known(kind.into())).join("/"),
        series: known(file.nested(tag::SERIES_INSTANCE_UID)).collect(),
        instances: known(file.nested(tag::REFERENCED_SOP_INSTANCE_UID)).collect(),
        frames_of_reference: known(frames).collect(),
    })
}

/// The structures of a SEG or an RTSTRUCT, on the grid of its `image`.
pub(super) fn read_annotation(path: &Path, image: &Grid, wanted: Wanted) -> Result<Vec<Structure>> {
    let file = Attributes::read_tree(path, true)?;
    match file.text(tag::MODALITY).as_str() {
        "SEG" => seg::structures(&file, image, wanted),
        _ => rtstruct::structures(&file, image, wanted),
    }
}

/// The PatientID, unless it is missing or the file cannot be read.
pub fn patient_of(path: &Path) -> Option<String> {
    let file = without_panics(|| Attributes::read(path, false)).ok()?;
    Some(file.text(tag::PATIENT_ID)).filter(|id| !id.is_empty())
}

/// Reads slices in any order into one volume. An error names the folder or the files.
pub fn read_series(paths: &[PathBuf]) -> Result<Scan> {
    let folder = paths[0].parent().unwrap_or(&paths[0]).display();
    let read =
        |path: &PathBuf| without_panics(|| decode(path, Role::Image)).with_context(|| path.display().to_string());
    let mut volume: Option<(Scan, Placement)> = None;
    let mut values = Vec::new();
    let mut add = |path: &PathBuf| -> Result<()> {
        let (slice, own) = read(path)?;
        let (first, placement) = volume.get_or_insert_with(|| (slice.clone(), Placement { frames: Vec::new(), ..own }));
        let [width, height, _] = first.grid.shape;
        checked_count([width, height, paths.len()], first.channels).with_context(|| folder.to_string())?;
        let alike = slice.grid.shape == [width, height, 1] && slice.channels == first.channels;
        ensure!(alike, "{}: it differs in size or colour from the other slices", path.display());
        placement.frames.extend(own.frames);
        values.extend(slice.samples.into_f32());
        Ok(())
    };
    all_or_refuse(&format!("the series in {folder} cannot be read"), paths.iter().map(&mut add).collect())?;
    let (first, placement) = volume.context("a series has slices")?;
    let grid = Grid::plain([first.grid.shape[0], first.grid.shape[1], paths.len()]);
    let stack = Scan { modality: first.modality, ..Scan::new(grid, first.channels, Samples::F32(values))? };
    placed(stack, &placement).with_context(|| format!("the series in {folder}"))
}
