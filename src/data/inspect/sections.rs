//! Slices through a scan and its masks, for people to look at.

use anyhow::Result;
use image::RgbImage;

use crate::data::dataset::Dataset;
use crate::data::voxels::{
    Axes, Grid, Intensities, Mask, Modality, Plane, Samples, Scan, Size, foreground_runs, quantiles,
};

/// A level of 40 Hounsfield units, and a width of 400.
const SOFT_TISSUE: [f32; 2] = [-160.0, 240.0];

/// One slice, turned as radiologists view it.
pub struct Section {
    /// At whatever resolution was at hand.
    pub picture: RgbImage,
    /// The size to show it at, which has the slice's true proportions.
    pub size: Size,
    /// Each mask's classes, at that size.
    pub masks: Vec<Vec<u8>>,
}

impl Section {
    /// `side` is the longer side of the result.
    fn new(picture: RgbImage, grid: &Grid, axes: Axes, index: usize, masks: &[&Mask], side: usize) -> Self {
        let ([width, height, _], [x, y, _]) = (axes.pick(grid.shape), axes.pick(grid.spacing.unwrap_or([1.0; 3])));
        let extent = [width as f64 * x, height as f64 * y];
        let shown = extent.map(|own| ((side as f64 * own / extent[0].max(extent[1])).round() as usize).clamp(1, side));
        let resized = |mask: &&Mask| {
            let slice = axes.slice(&mask.classes, grid.shape, 1, index);
            let rows = (0..shown[1]).map(|y| &slice[nearest(y, shown[1], height) * width..]);
            rows.flat_map(|row| (0..shown[0]).map(move |x| row[nearest(x, shown[0], width)])).collect()
        };
        Self { picture, size: Size { width: shown[0], height: shown[1] }, masks: masks.iter().map(resized).collect() }
    }
}

/// Of `other` pixels, the one that holds the centre of pixel `at` of `own`.
fn nearest(at: usize, own: usize, other: usize) -> usize {
    (2 * at + 1) * other / (2 * own)
}

impl Scan {
    /// One slice for people to look at, laid out as [`Mask::slice`]. CT gets a soft-tissue window, and other
    /// values deeper than 8 bits are stretched between their 0.5th and 99.5th percentiles.
    pub fn picture(&self, slice: usize) -> RgbImage {
        let axes = self.grid.slicing();
        let [width, height, _] = axes.pick(self.grid.shape);
        let shown = |channel: usize| if self.channels == 3 { channel } else { 0 };
        let values = match &self.samples {
            Samples::U8(values) => axes.slice(values, self.grid.shape, self.channels, slice).into_owned(),
            Samples::F32(values) => {
                let values = axes.slice(values, self.grid.shape, self.channels, slice);
                let step = if self.channels == 3 { 1 } else { self.channels };
                let own = Intensities::of(self).channels.swap_remove(0);
                let [low, high] = match own.has_air || self.modality == Some(Modality::Ct) && own.may_be_hounsfield() {
                    true => SOFT_TISSUE,
                    false => quantiles(values.iter().step_by(step).copied().collect(), [0.005, 0.995]),
                };
                values.iter().map(|value| (255.0 * (value - low) / (high - low)) as u8).collect()
            }
        };
        RgbImage::from_fn(width as u32, height as u32, |x, y| {
            let at = (y as usize * width + x as usize) * self.channels;
            [0, 1, 2].map(|channel| values[at + shown(channel)]).into()
        })
    }

    /// The fullest slice of a mask of this scan. Its longer side is enlarged to `least_side` if it is shorter.
    pub fn section(&self, mask: &Mask, least_side: usize) -> Section {
        let axes = self.grid.slicing();
        let index = fullest(&[mask], axes, self.grid.shape);
        let picture = self.picture(index);
        let side = least_side.max(picture.width().max(picture.height()) as usize);
        Section::new(picture, &self.grid, axes, index, &[mask], side)
    }
}

impl Dataset {
    /// Up to `most` sections of a case, from the cache alone: in the plane of training, and for a volume in the other
    /// two. Each is the fullest of the first of `guides` that is not empty, and has `side` as its longer side.
    pub fn sections(
        &self,
        case: usize,
        guides: &[&Mask],
        masks: &[&Mask],
        side: usize,
        most: usize,
    ) -> Result<Vec<Section>> {
        let (grid, slicing) = (&self.prepared(case).grid, self.prepared(case).slicing);
        let others = [Plane::Axial, Plane::Coronal, Plane::Sagittal].map(|plane| grid.sliced_in(Some(plane)));
        let section = |axes: Axes| {
            let index = fullest(guides, axes, grid.shape);
            let mut slice =
                if axes == slicing { self.cached_slice(case, index)? } else { self.cut_across(case, axes, index)? };
            slice.modality = self.modalities().0.first().copied();
            Ok(Section::new(slice.picture(0), grid, axes, index, masks, side))
        };
        let others = others.into_iter().filter(|axes| axes.from[2] != slicing.from[2]);
        [slicing].into_iter().chain(others).take(most).map(section).collect()
    }

    fn cached_slice(&self, case: usize, index: usize) -> Result<Scan> {
        let prepared = self.prepared(case);
        let stored = nearest(index, prepared.slicing.pick(prepared.grid.shape)[2], prepared.slices.len());
        let bytes = self.store().get(prepared.slices[stored].image)?;
        let samples = match prepared.intensities.eight_bit {
            true => Samples::U8(bytes.to_vec()),
            false => Samples::F32(bytemuck::cast_slice(bytes).to_vec()),
        };
        Scan::new(Grid::plain([prepared.size.width, prepared.size.height, 1]), prepared.channels, samples)
    }

    /// A slice in another plane than the cached ones, from their nearest pixels.
    fn cut_across(&self, case: usize, axes: Axes, index: usize) -> Result<Scan> {
        let prepared = self.prepared(case);
        let (shape, slicing, channels) = (prepared.grid.shape, prepared.slicing, prepared.channels);
        let ([width, height, _], sides) = (axes.pick(shape), slicing.pick(shape));
        let slices: Vec<&[u8]> =
            prepared.slices.iter().map(|slice| self.store().get(slice.image)).collect::<Result<_>>()?;
        let length = slices[0].len() / prepared.size.pixels();
        let pixel = |voxel: usize| {
            let own = slicing.pick([voxel % shape[0], voxel / shape[0] % shape[1], voxel / (shape[0] * shape[1])]);
            let [x, y, z] =
                [0, 1, 2].map(|axis| if slicing.flip[axis] { sides[axis] - 1 - own[axis] } else { own[axis] });
            let (x, y) = (nearest(x, sides[0], prepared.size.width), nearest(y, sides[1], prepared.size.height));
            &slices[nearest(z, sides[2], slices.len())][(y * prepared.size.width + x) * length..][..length]
        };
        let bytes: Vec<u8> = (0..height).flat_map(|y| axes.row(shape, y, index)).flat_map(pixel).copied().collect();
        let samples = match prepared.intensities.eight_bit {
            true => Samples::U8(bytes),
            false => Samples::F32(bytemuck::pod_collect_to_vec(&bytes)),
        };
        Scan::new(Grid::plain([width, height, 1]), channels, samples)
    }
}

/// The slice with the most foreground in the first of `masks` that has any, or else the middle one.
fn fullest(masks: &[&Mask], axes: Axes, shape @ [width, height, _]: [usize; 3]) -> usize {
    let across = axes.from[2];
    let of_mask = |mask: &&Mask| {
        let mut counts = vec![0; shape[across]];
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
    };
    masks.iter().find_map(of_mask).unwrap_or(shape[across] / 2)
}
