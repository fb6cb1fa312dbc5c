//! DICOM RT Structure Set (PS3.3 A.19): contours in millimetres, each in one slice.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use dicom_dictionary_std::tags;

use super::placement::index_at;
use super::tags::Attributes;
use crate::data::formats::reading::DAMAGED;
use crate::data::formats::structures::{Line, Structure, Wanted, fill};
use crate::data::voxels::Grid;

/// The regions of interest that have closed contours. Points and lines, such as an isocentre, are passed over.
pub fn structures(file: &Attributes, image: &Grid, wanted: Wanted) -> Result<Vec<Structure>> {
    let (regions, contours) = (file.items(tags::STRUCTURE_SET_ROI_SEQUENCE), file.items(tags::ROI_CONTOUR_SEQUENCE));
    ensure!(!contours.is_empty(), "{DAMAGED}: it holds no contours");
    let numbered: BTreeMap<String, _> =
        regions.iter().zip(1..).map(|(own, value)| (own.text(tags::ROI_NUMBER), (own, value))).collect();
    let mut structures = Vec::new();
    for own in contours {
        let &(region, value) = numbered.get(&own.text(tags::REFERENCED_ROI_NUMBER)).context(DAMAGED)?;
        let name = file.decoded_in(region, tags::ROI_NAME);
        let is_closed = |contour: &&Attributes| contour.text(tags::CONTOUR_GEOMETRIC_TYPE).starts_with("CLOSED");
        let closed: Vec<_> = own.items(tags::CONTOUR_SEQUENCE).iter().filter(is_closed).collect();
        if wanted.includes(&name) && !closed.is_empty() {
            let lines = filled(&closed, image).with_context(|| format!("in its structure {name:?}"))?;
            structures.push(Structure { name, value, lines });
        }
    }
    Ok(structures)
}

fn filled(contours: &[&Attributes], image: &Grid) -> Result<Vec<Line>> {
    /// In slices. Positions are rounded, and the slices of a series may jitter.
    const SLACK: f64 = 0.3;
    let mut slices = BTreeMap::<usize, Vec<Vec<[f64; 2]>>>::new();
    for contour in contours {
        let numbers: Result<Vec<f64>, _> =
            contour.text(tags::CONTOUR_DATA).split('\\').map(|own| own.trim().parse()).collect();
        let numbers = numbers.ok().filter(|numbers| numbers.len().is_multiple_of(3)).context(DAMAGED)?;
        let points: Option<Vec<_>> =
            numbers.as_chunks::<3>().0.iter().map(|&point| index_at(image, point.into())).collect();
        let points = points.context("its image has no position in the patient")?;
        let slice = points[0].z.round();
        ensure!(
            (0.0..image.shape[2] as f64).contains(&slice)
                && points.iter().all(|point| (point.z - slice).abs() <= SLACK),
            "a contour lies in no slice of the image; are slices missing, or was it drawn on another series?"
        );
        // An index is that of a pixel's centre.
        slices
            .entry(slice as usize)
            .or_default()
            .push(points.iter().map(|point| [point.x + 0.5, point.y + 0.5]).collect());
    }
    let lines: Vec<_> = slices.iter().map(|(&slice, rings)| fill(rings, image, slice)).collect::<Result<_>>()?;
    Ok(lines.concat())
}
