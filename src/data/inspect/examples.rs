//! One slice of a case for people to look at, as the network sees it. It comes from the cache alone.

use anyhow::Result;
use image::RgbImage;

use crate::data::dataset::Dataset;
use crate::data::voxels::{Axes, Grid, Mask, Samples, Scan, Size, foreground_runs};

impl Dataset {
    /// The slice with the most foreground in the first of `masks` that has any, or else the middle one. Also its size,
    /// and each mask's classes in it. The masks lie on the case's grid.
    pub fn fullest_slice<const N: usize>(&self, case: usize, masks: [&Mask; N]) -> (usize, Size, [Vec<u8>; N]) {
        let (axes, shape) = (self.prepared(case).slicing, self.prepared(case).grid.shape);
        let [width, height, count] = axes.pick(shape);
        let index = masks.iter().find_map(|mask| fullest(mask, axes)).unwrap_or(count / 2);
        (index, Size { width, height }, masks.map(|mask| axes.slice(&mask.classes, shape, 1, index).into_owned()))
    }

    /// A slice at the size at which it is trained on, drawn as by [`Scan::picture`].
    pub fn picture(&self, case: usize, slice: usize) -> Result<RgbImage> {
        let prepared = self.prepared(case);
        let bytes = self.store().get(prepared.slices[slice].image)?;
        let samples = match prepared.intensities.eight_bit {
            true => Samples::U8(bytes.to_vec()),
            false => Samples::F32(bytemuck::cast_slice(bytes).to_vec()),
        };
        Ok(Scan::new(Grid::plain([prepared.size.width, prepared.size.height, 1]), prepared.channels, samples)?
            .picture(0))
    }
}

fn fullest(mask: &Mask, axes: Axes) -> Option<usize> {
    let ([width, height, _], across) = (mask.grid.shape, axes.from[2]);
    let mut counts = vec![0; mask.grid.shape[across]];
    for (_, columns, row) in foreground_runs(&mask.classes, width) {
        match across {
            0 => counts[columns].iter_mut().for_each(|count| *count += 1),
            1 => counts[row % height] += columns.len(),
            _ => counts[row / height] += columns.len(),
        }
    }
    if axes.flip[2] {
        counts.reverse();
    }
    (0..counts.len()).filter(|&index| counts[index] > 0).max_by_key(|&index| counts[index])
}
