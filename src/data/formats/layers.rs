//! Masks whose channels are layers of labels: Slicer's overlapping segments, and one-hot masks.

use anyhow::{Result, ensure};

use super::reading::DAMAGED;
use super::structures::{Structure, Wanted, label_map, marked};
use crate::data::voxels::Scan;

/// A segment of a `.seg.nrrd`.
pub struct Segment {
    pub name: String,
    pub layer: usize,
    /// Its value in that layer.
    pub value: i32,
}

fn layer(mask: &Scan, layer: usize) -> Vec<f32> {
    mask.samples.gather((layer..mask.samples.len()).step_by(mask.channels)).into_f32()
}

/// One label map, in which the segments are numbered in their order.
pub fn flatten(mask: &Scan, segments: &[Segment], wanted: Wanted) -> Result<Scan> {
    ensure!(segments.iter().all(|own| own.layer < mask.channels), "{DAMAGED}: a segment lies in a layer that it lacks");
    let mut structures = Vec::new();
    for at in 0..mask.channels {
        let values = layer(mask, at);
        for (own, number) in segments.iter().zip(1..).filter(|(own, _)| own.layer == at && wanted.includes(&own.name)) {
            let lines = marked(&values, 0, |value| value == own.value as f32).collect();
            structures.push(Structure { name: own.name.clone(), value: number, lines });
        }
    }
    label_map(&mask.grid, structures)
}

/// The classes of a mask with a channel of 0 and 1 for each, or `None` for any other mask. Where the channels leave
/// nothing uncovered, one of them is the background.
pub fn one_hot(mask: &Scan) -> Result<Option<Vec<Segment>>> {
    let (channels, voxels) = (mask.channels, mask.grid.voxels());
    if channels == 1 || !(0..mask.samples.len()).all(|at| [0.0, 1.0].contains(&mask.samples.at(at))) {
        return Ok(None);
    }
    let holds = |voxel: usize, channel: usize| mask.samples.at(voxel * channels + channel) == 1.0;
    // Resampling leaves a few gaps between the classes.
    let covered = 100 * (0..voxels).filter(|&voxel| (0..channels).any(|own| holds(voxel, own))).count() >= 99 * voxels;
    if channels == 3 && !covered {
        // These are colours on black, and each mixture of them is a class.
        return Ok(None);
    }
    let width = mask.grid.shape[0];
    let at_rim = |&channel: &usize| {
        (0..voxels).step_by(width).flat_map(|at| [at, at + width - 1]).filter(|&at| holds(at, channel)).count()
    };
    let background = (0..channels).rev().max_by_key(at_rim).filter(|_| covered);
    ensure!(
        background.is_none_or(|own| own == 0),
        "its channels are one-hot, and the first does not seem to be the background; save it as a label map"
    );
    let layers = (0..channels).filter(|&layer| Some(layer) != background);
    Ok(Some(layers.map(|layer| Segment { name: String::new(), layer, value: 1 }).collect()))
}
