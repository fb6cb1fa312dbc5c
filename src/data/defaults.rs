//! The choices that come from the data unless the user makes them. Each is returned with its reason.

use std::collections::BTreeMap;

use anyhow::Result;
use rayon::prelude::*;

use super::intensity::{Modality, quantiles};
use super::labels::Classes;
use super::layout::Pair;
use super::mask::foreground_runs;
use super::median;
use super::options::{DataOptions, Fit, Size};
use super::prepare::{PreparedCase, Truths};
use super::preprocessing::Sizing;

const CHOSEN: &str = "as chosen";
/// The side of a patch, and of a resized image, unless the images are smaller.
const PATCH_SIDE: usize = 256;
const RESIZED_SIDE: usize = 256;
/// The side of a patch of a volume, which shows a whole slice where it can: organs are known by their surroundings.
const SLICE_SIDE: usize = 512;
/// Structures thinner than this share of the image's side are trained at full resolution.
const THINNEST: f32 = 1.0 / 16.0;
/// How many cases are measured for that.
const MEASURED: usize = 32;

pub(super) fn sizing(options: &DataOptions, pairs: &[Pair], truths: &Truths) -> Result<(Sizing, String)> {
    let grids: Vec<_> = truths.cases.iter().map(|case| case.grid.reordered(case.grid.slicing())).collect();
    let volumes = truths.cases.iter().any(|case| case.grid.is_volume());
    let along = |axis: usize| median(grids.iter().filter_map(|grid| Some(grid.spacing?[axis])));
    let spacing = along(0).zip(along(1)).map(<[f64; 2]>::from);
    let typical = |spacing: Option<[f64; 2]>, share: f64, longest: usize| {
        let side = |axis: usize| {
            let scale = |own: Option<[f64; 3]>| own.zip(spacing).map_or(1.0, |(own, new)| own[axis] / new[axis]);
            let sides = grids.iter().map(|grid| (grid.shape[axis] as f64 * scale(grid.spacing)).round() as f32);
            let [side] = quantiles(sides.collect(), [share]);
            (side as usize).min(longest)
        };
        Size { width: side(0), height: side(1) }.padded()
    };

    let resized = options.size.unwrap_or_else(|| typical(None, 0.5, RESIZED_SIDE));
    let (fit, reason) = match options.fit {
        Some(fit) => (fit, CHOSEN.into()),
        None if volumes => (Fit::Patches, "volumes keep their scale".into()),
        None => match thickness(pairs, truths, resized)? {
            Some(thickness) if thickness < THINNEST => {
                (Fit::Patches, format!("structures are as thin as {:.1}% of the image", 100.0 * thickness))
            }
            _ => (Fit::Resize, "resizing loses no thin structures".into()),
        },
    };
    let sizing = match fit {
        Fit::Resize => Sizing { fit, size: resized, spacing: None },
        Fit::Patches => {
            let own = if volumes { typical(spacing, 0.9, SLICE_SIDE) } else { typical(spacing, 0.5, PATCH_SIDE) };
            Sizing { fit, size: options.size.map_or(own, Size::padded), spacing }
        }
    };
    Ok((sizing, reason))
}

/// The thinnest class's thickness as a share of the image's side, at the lower quartile of the cases. `None` if
/// resizing to `size` shrinks no case.
///
/// Thickness is the mean length of a class's stretches along rows or along columns, whichever is less.
fn thickness(pairs: &[Pair], truths: &Truths, size: Size) -> Result<Option<f32>> {
    let shrinks = |shape: [usize; 3]| shape[0] > size.width || shape[1] > size.height;
    if !truths.cases.iter().any(|case| shrinks(case.grid.shape)) {
        return Ok(None);
    }
    let measure = |case: usize| -> Result<Vec<(u8, f32)>> {
        let mask = truths.joined(case, &pairs[case])?;
        let [width, height, _] = mask.grid.shape;
        let mut counts = BTreeMap::<u8, [usize; 3]>::new();
        for (class, columns, y) in foreground_runs(&mask.classes, width) {
            let above = y.checked_sub(1).map_or(&[][..], |y| &mask.classes[y * width..][columns.clone()]);
            let started = columns.len() - above.iter().filter(|&&other| other == class).count();
            let [pixels, across, down] = counts.entry(class).or_default();
            (*pixels, *across, *down) = (*pixels + columns.len(), *across + 1, *down + started);
        }

        let thickness = |[pixels, across, down]: [usize; 3]| pixels as f32 / (across * width).max(down * height) as f32;
        Ok(counts.into_iter().map(|(class, counts)| (class, thickness(counts))).collect())
    };
    let cases = (0..pairs.len()).into_par_iter().step_by(pairs.len().div_ceil(MEASURED));
    let mut by_class = BTreeMap::<u8, Vec<f32>>::new();
    for (class, thickness) in cases.map(measure).collect::<Result<Vec<_>>>()?.into_iter().flatten() {
        by_class.entry(class).or_default().push(thickness);
    }
    Ok(by_class.into_values().map(|all| quantiles(all, [0.25])[0]).reduce(f32::min))
}

/// The modality of each channel. `declared` is what the dataset's own description says of them.
pub(super) fn modalities(
    options: &DataOptions,
    declared: &[Modality],
    cases: &[PreparedCase],
    channels: usize,
) -> (Vec<Modality>, &'static str) {
    let most = |test: &dyn Fn(&PreparedCase) -> bool| 2 * cases.iter().filter(|case| test(case)).count() > cases.len();
    let highest = || cases.iter().map(|case| case.intensities.range[1]).filter(|&highest| highest > 0.0);
    let (top, eight_bit) =
        (highest().fold(0.0, f32::max), cases.iter().filter(|case| case.intensities.eight_bit).count());
    // Eight bits share a scale, and so do values that someone has already brought to 0..1.
    let fixed_scale = eight_bit == cases.len() || top <= 1.0;
    let scales_differ =
        !fixed_scale && top > highest().fold(f32::MAX, f32::min) * if eight_bit > 0 { 4.0 } else { 16.0 };
    let (modality, reason) = match options.modality {
        Some(modality) => (modality, CHOSEN),
        None if declared.len() == channels => return (declared.to_vec(), "by dataset.json"),
        None if most(&|case| case.modality == Some(Modality::Ct)) => (Modality::Ct, "by its DICOM tag"),
        None if most(&|case| case.modality == Some(Modality::Mri)) => (Modality::Mri, "by its DICOM tag"),
        None if most(&|case| case.intensities.has_air) => (Modality::Ct, "air lies near -1000"),
        None if most(&|case| case.grid.is_volume() && case.grid.spacing.is_some()) => {
            (Modality::Mri, "volumes without air at -1000")
        }
        None if scales_differ => (Modality::Mri, "the scans' scales differ"),
        None => (Modality::Picture, "the images share one scale"),
    };
    (vec![modality; channels], reason)
}

/// Whether images may be mirrored: not if a class is named after a side, or two classes keep to their sides.
pub(super) fn mirror(options: &DataOptions, classes: &Classes, cases: &[PreparedCase]) -> (bool, String) {
    if let Some(mirror) = options.mirror {
        return (mirror, CHOSEN.into());
    }
    let sided = |name: &str| {
        let mut words = name.split(|c: char| !c.is_alphabetic()).map(str::to_lowercase);
        words.any(|word| word.starts_with("left") || word.starts_with("right") || word == "l" || word == "r")
    };
    if let Some(class) = classes.foreground.iter().find(|class| sided(&class.name)) {
        return (false, format!("the class {} is named after a side", class.name));
    }
    // For each two classes and each axis: how often the first lies clearly before, beside or after the second.
    let mut orders = BTreeMap::<(u8, u8, usize), [usize; 3]>::new();
    for case in cases {
        for (at, first) in case.extents.iter().enumerate() {
            for (second, axis) in case.extents[at + 1..].iter().flat_map(|second| [(second, 0), (second, 1)]) {
                let gap = second.centre[axis] - first.centre[axis];
                let order = usize::from(gap > -0.02) + usize::from(gap > 0.02);
                orders.entry((first.class, second.class, axis)).or_default()[order] += 1;
            }
        }
    }
    let name = |class: u8| &classes.foreground[usize::from(class) - 1].name;
    match orders.iter().find(|(_, counts)| 5 * counts[0].max(counts[2]) >= 4 * counts.iter().sum::<usize>()) {
        Some((&(first, second, _), _)) => {
            (false, format!("classes {} and {} keep to their sides", name(first), name(second)))
        }
        None => (true, "no class is known by its side".into()),
    }
}
