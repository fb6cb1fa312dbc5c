//! What the masks alone tell of a dataset, which is what a run is planned from. nnU-Net calls it the fingerprint.

use std::collections::BTreeMap;

use anyhow::Result;
use rayon::prelude::*;

use super::defaults::CHOSEN;
use super::prepare::Truths;
use super::sizing::{Depth, Sizing, THICK, anisotropy};
use crate::backend::IGNORED;
use crate::data::cases::{DataOptions, Fit, Pair};
use crate::data::voxels::{Axes, Mask, Size, median, quantiles, stretches};
use crate::nets::MAX_SIDE;

/// Pictures whose structures are thinner than this share of their side are cut into patches.
const THINNEST: f64 = 1.0 / 16.0;
/// Structures are measured in at most this many cases, voxels, and slices of a case.
const MEASURED_CASES: usize = 32;
const MEASURED_VOXELS: usize = 1 << 28;
const MEASURED_SLICES: usize = 32;

/// The sizes of a dataset's slices and of the structures in them, in pixels of the common spacing.
#[derive(Clone, Debug)]
pub struct Survey {
    /// Foreground classes.
    pub classes: usize,
    pub volumes: bool,
    /// The median millimetres between columns and between rows, if the scans say.
    pub spacing: Option<[f64; 2]>,
    /// Of the median picture, or of a slice that holds those of nine volumes in ten.
    pub size: Size,
    /// The millimetres between slices that 3D patches start from: the median, or for thick slices the tenth percentile.
    pub slice_spacing: Option<f64>,
    /// The slices at that spacing that hold nine volumes in ten.
    pub depth: usize,
    pub cases: usize,
    /// Of all cases together.
    pub slices: usize,
    /// Of each class that was seen, thinnest first. The background is among them where it is thinner than some class,
    /// as the membranes between cells are.
    pub thicknesses: Vec<Thickness>,
}

/// The mean length of a class's stretches along rows or along columns, whichever is less, at the lower quartile of
/// the cases.
#[derive(Clone, Copy, Debug)]
pub struct Thickness {
    pub pixels: f64,
    /// As a share of the slice's side.
    pub share: f64,
}

impl Survey {
    pub(crate) fn new(pairs: &[Pair], truths: &Truths, classes: usize) -> Result<Self> {
        let grids: Vec<_> =
            truths.cases.iter().map(|case| case.grid.reordered(case.grid.sliced_in(truths.plane()))).collect();
        let volumes = truths.cases.iter().any(|case| case.grid.is_volume());
        let along = |axis: usize| median(grids.iter().filter_map(|grid| Some(grid.spacing?[axis])));
        let spacing = along(0).zip(along(1)).map(<[f64; 2]>::from);
        let sides = |case: usize| {
            let scale = |axis: usize| grids[case].spacing.zip(spacing).map_or(1.0, |(own, new)| own[axis] / new[axis]);
            [0, 1].map(|axis| (grids[case].shape[axis] as f64 * scale(axis)).round())
        };
        let [width, height] = [0, 1].map(|axis| {
            let all = (0..grids.len()).map(|case| sides(case)[axis] as f32).collect();
            (quantiles(all, [if volumes { 0.9 } else { 0.5 }])[0] as usize).max(1)
        });
        let quantile = |all: Vec<f32>, share| f64::from(quantiles(all, [share])[0]);
        let gaps = || grids.iter().filter_map(|grid| Some(grid.spacing?[2] as f32)).collect();
        let slice_spacing = along(2)
            .map(|median| if anisotropy(spacing, Some(median)) >= THICK { quantile(gaps(), 0.1) } else { median });
        let slices = grids.iter().map(|grid| {
            (grid.shape[2] as f64 * grid.spacing.zip(slice_spacing).map_or(1.0, |(own, new)| own[2] / new)).round()
                as f32
        });
        let depth = (quantile(slices.collect(), 0.9) as usize).max(1);

        let voxels = grids.iter().map(|grid| grid.voxels()).sum::<usize>() / grids.len();
        let measured = (MEASURED_VOXELS / voxels.max(1)).clamp(4, MEASURED_CASES);
        let measure = |case: usize| {
            let ([width, height, _], mask) = (grids[case].shape, truths.joined(case, &pairs[case])?);
            Ok(thicknesses(&mask, mask.grid.sliced_in(truths.plane()), Size { width, height }, sides(case)))
        };
        let cases = (0..pairs.len()).into_par_iter().step_by(pairs.len().div_ceil(measured));
        let mut by_class = BTreeMap::<u8, Vec<Thickness>>::new();
        for (class, thickness) in cases.map(measure).collect::<Result<Vec<_>>>()?.into_iter().flatten() {
            by_class.entry(class).or_default().push(thickness);
        }
        let quartile = |all: &[Thickness], part: fn(&Thickness) -> f64| {
            f64::from(quantiles(all.iter().map(|own| part(own) as f32).collect(), [0.25])[0])
        };
        let typical = |all: Vec<Thickness>| Thickness {
            pixels: quartile(&all, |own| own.pixels),
            share: quartile(&all, |own| own.share),
        };
        let background = by_class.remove(&0).map(typical);
        let mut thicknesses: Vec<_> = by_class.into_values().map(typical).collect();
        thicknesses.extend(background.filter(|gaps| thicknesses.iter().any(|own| gaps.pixels < own.pixels)));
        thicknesses.sort_by(|a, b| a.pixels.total_cmp(&b.pixels));
        Ok(Self {
            classes,
            volumes,
            spacing,
            size: Size { width, height },
            slice_spacing,
            depth,
            cases: grids.len(),
            slices: grids.iter().map(|grid| grid.shape[2]).sum(),
            thicknesses,
        })
    }

    /// How many times thicker than a pixel is wide the slices are.
    pub fn anisotropy(&self) -> f64 {
        anisotropy(self.spacing, self.slice_spacing)
    }

    /// How many times fewer slices a volume gets whose pixels are made `downsample` times larger: as many as leave its
    /// voxels cubes, unless that is hardly a change.
    pub fn depth_downsample(&self, downsample: f64) -> f64 {
        Some(downsample / self.anisotropy()).filter(|&factor| factor >= 1.25).unwrap_or(1.0)
    }

    /// Whether slices are resized whole or cut into patches, and why. Those that are no larger than `unshrunk` lose
    /// nothing by being resized.
    pub fn fit(&self, options: &DataOptions, unshrunk: Size) -> (Fit, String) {
        let is_small = self.size.width <= unshrunk.width && self.size.height <= unshrunk.height;
        let thinnest = self.thicknesses.iter().map(|own| own.share).reduce(f64::min);
        match (options.fit, thinnest) {
            (Some(fit), _) => (fit, CHOSEN.into()),
            _ if options.downsample.is_some() => (Fit::Patches, CHOSEN.into()),
            _ if self.volumes => (Fit::Patches, "volumes keep their scale".into()),
            (_, Some(share)) if share < THINNEST && !is_small => {
                (Fit::Patches, format!("structures are as thin as {:.1}% of the image", 100.0 * share))
            }
            _ => (Fit::Resize, "resizing loses no thin structures".into()),
        }
    }

    /// The sizing that `options` describe, for a network whose input is a multiple of `multiple`, and the reason for its
    /// fit. Where they give no size, that of the typical slice is kept.
    pub fn sizing(&self, options: &DataOptions, multiple: usize) -> (Sizing, String) {
        let downsample = options.downsample.unwrap_or(1.0);
        let side = |own: usize| ((own as f64 / downsample).ceil() as usize).min(MAX_SIDE);
        let own = Size { width: side(self.size.width), height: side(self.size.height) }.padded(multiple);
        let size = options.size.unwrap_or(own);
        let (fit, reason) = self.fit(options, size);
        let depth =
            |slices| Depth { slices, spacing: self.slice_spacing, downsample: self.depth_downsample(downsample) };
        let sizing = match fit {
            Fit::Resize => Sizing { fit, size, spacing: None, downsample: 1.0, multiple, volume: None },
            Fit::Patches => Sizing {
                fit,
                size: size.padded(multiple),
                spacing: self.spacing,
                downsample,
                multiple,
                volume: options.depth.map(depth),
            },
        };
        (sizing, reason)
    }
}

impl Sizing {
    /// The size at which the network meets the survey's typical slice.
    pub fn typical_slice(&self, survey: &Survey) -> Size {
        let side = |own: usize| ((own as f64 / self.downsample).round() as usize).max(1);
        if self.fit == Fit::Resize {
            self.size
        } else {
            Size { width: side(survey.size.width), height: side(survey.size.height) }
        }
    }
}

/// Of each class in a mask, whose slices have the size `own`, and `sides` at the common spacing.
fn thicknesses(mask: &Mask, slicing: Axes, own: Size, sides: [f64; 2]) -> Vec<(u8, Thickness)> {
    let (count, mut counts) = (mask.classes.len() / own.pixels(), BTreeMap::<u8, [usize; 3]>::new());
    for slice in (0..count)
        .step_by(count.div_ceil(MEASURED_SLICES))
        .map(|index| slicing.slice(&mask.classes, mask.grid.shape, 1, index))
    {
        let runs = slice.chunks(own.width).enumerate().flat_map(|(y, row)| stretches(row).map(move |run| (run, y)));
        for ((class, columns), y) in runs.filter(|((class, _), _)| *class != IGNORED) {
            let above = y.checked_sub(1).map_or(&[][..], |y| &slice[y * own.width..][columns.clone()]);
            let started = columns.len() - above.iter().filter(|&&other| other == class).count();
            let [pixels, across, down] = counts.entry(class).or_default();
            (*pixels, *across, *down) = (*pixels + columns.len(), *across + 1, *down + started);
        }
    }
    let thickness = |[pixels, across, down]: [usize; 3]| {
        let [across, down] = [across * own.width, down * own.height].map(|runs| pixels as f64 / runs as f64);
        Thickness { pixels: f64::min(across * sides[0], down * sides[1]), share: across.min(down) }
    };
    counts.into_iter().map(|(class, counts)| (class, thickness(counts))).collect()
}
