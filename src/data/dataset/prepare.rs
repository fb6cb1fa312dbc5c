//! The two passes that fill the cache. Each file is decoded once.
//!
//! The first reads the masks, from which the label rule and the sizing follow. The second reads the images, checks them
//! against their masks, and stores every slice at its training size. Normalization is left to the reader, so one store
//! serves every split and fold.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::cache::{Record, Store, Writer, stable_hash};
use super::copies;
use super::sizing::Sizing;
use crate::backend::IGNORED;
use crate::data::cases::{DataOptions, Fit, Intake, LabelRule, MaskSet, Pair, Undrawn};
use crate::data::formats;
use crate::data::refusal::all_or_refuse;
use crate::data::voxels::{
    Axes, Grid, Intensities, Mask, Modality, Moments, Names, Outliers, Plane, Samples, Scan, Size, foreground_runs,
    resize,
};
use crate::messages::Progress;

const UNUSABLE: &str = "these files cannot be used; repair or remove them, or leave them out with --exclude";

/// Runs `work` on every pair in parallel. `bytes` is what one of them may need, which bounds how many run at once.
fn for_each_pair<T: Send>(what: &str, count: usize, bytes: usize, work: impl Fn(usize) -> T + Sync) -> Result<Vec<T>> {
    const BUDGET: usize = 4 << 30;
    let threads = (BUDGET / bytes.max(1)).clamp(1, rayon::current_num_threads());
    let progress = Progress::new(format!("reading {what}"), count);
    let counted = |index| (work(index), progress.advance(1)).0;
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
    Ok(pool.install(|| (0..count).into_par_iter().map(counted).collect()))
}

/// The index of the masks' store.
#[derive(Serialize, Deserialize)]
pub(crate) struct MaskIndex {
    pub set: MaskSet,
    pub cases: Vec<StoredMasks>,
}

/// The mask files of one case, at their own size and before any rule.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredMasks {
    /// The grid of the first file, with the image's spacing where that file has none.
    pub grid: Grid,
    /// Each file's runs, its shape, and how it is laid on the first.
    files: Vec<(Record, [usize; 3], Axes)>,
    /// A hash of the values.
    pub content: u64,
}

/// `fixed` are the names that the dataset gives its values, or `None` if the masks' own names are not to be used.
pub(crate) fn store_masks(
    pairs: &[Pair],
    fixed: Option<&Names>,
    options: &DataOptions,
    writer: &Writer,
) -> Result<MaskIndex> {
    let store = |pair: &Pair, intake: &Intake| -> Result<StoredMasks> {
        let (mut grid, mut files, mut content) = (None, Vec::new(), 0);
        let image = pair.image.grid();
        for file in &pair.masks {
            let mut raw = file.read(&pair.image, image.as_ref(), options)?;
            let axes = raw
                .grid
                .axes_onto(grid.get_or_insert_with(|| raw.grid.clone()))
                .with_context(|| format!("{} does not fit {}", file.path.display(), pair.masks[0].path.display()))?;
            content = xxh3_64_with_seed(bytemuck::cast_slice(&raw.runs), content);
            raw.names.retain(|_, _| fixed.is_some());
            intake.add(&mut raw, &file.path)?;
            files.push((writer.put(bytemuck::cast_slice(&raw.runs)), raw.grid.shape, axes));
        }
        let mut grid = grid.context("a case has no mask")?;
        if let Some(image) = image.filter(|image| grid.spacing.is_none() && image.shape == grid.shape) {
            grid = image;
        }
        Ok(StoredMasks { grid, files, content })
    };
    // Sizes are not known yet, so allow for a large volume wherever there may be one.
    let bytes = if pairs.iter().any(|pair| formats::may_have_spacing(pair.image.path())) { 1 << 29 } else { 1 << 26 };
    let pass = |intake: &Intake| {
        readable_masks(pairs, for_each_pair("masks", pairs.len(), bytes, |at| store(&pairs[at], intake))?)
    };
    let (set, cases) = MaskSet::gather(fixed.unwrap_or(&Names::new()), Names::new(), pass)?;
    Ok(MaskIndex { set, cases })
}

/// Every case's masks, and the rule that gives them meaning.
pub(crate) struct Truths {
    pub store: Store,
    pub cases: Vec<StoredMasks>,
    pub rule: LabelRule,
    /// In which volumes are sliced, and why.
    pub plane: Option<(Plane, &'static str)>,
    /// For the cases whose masks have their photograph's size, and yet turn with it.
    pub turns: BTreeMap<usize, Axes>,
    /// What the options give scans that have none.
    pub spacing: Option<[f64; 3]>,
}

impl Truths {
    pub fn plane(&self) -> Option<Plane> {
        self.plane.map(|(plane, _)| plane)
    }

    /// The masks of one case joined, on the grid of the first. Where they overlap the smaller one wins, so that an organ
    /// does not erase its lesion.
    pub fn joined(&self, case: usize, pair: &Pair) -> Result<Mask> {
        let stored = &self.cases[case];
        let mut joined: Option<Mask> = None;
        let mut files = Vec::new();
        for (&(record, shape, axes), file) in stored.files.iter().zip(&pair.masks) {
            files.push((bytemuck::cast_slice(self.store.get(record)?), shape, axes, file));
        }
        files.sort_by_cached_key(|&(runs, shape, ..)| Reverse(self.rule.foreground_size(runs, shape[0])));
        for (runs, shape, axes, file) in files {
            let mask = self.rule.apply(&Grid::plain(shape), runs);
            let mut mask = mask.reordered(axes, &stored.grid);
            if let Some(own) = file.class {
                mask.classes.iter_mut().filter(|class| ![0, IGNORED].contains(class)).for_each(|class| *class = own);
            }
            match &mut joined {
                None => joined = Some(mask),
                Some(joined) => joined.classes.iter_mut().zip(mask.classes).for_each(|(old, new)| {
                    *old = if new != 0 && (new != IGNORED || *old == 0) { new } else { *old };
                }),
            }
        }
        let turn = self.turns.get(&case).copied().unwrap_or(Axes::SAME);
        Ok(joined.context("a case has no mask")?.reordered(turn, &stored.grid))
    }
}

/// Where some masks are unreadable: names them, and with them every other file that is unusable.
fn readable_masks(pairs: &[Pair], cases: Vec<Result<StoredMasks>>) -> Result<Vec<StoredMasks>> {
    if cases.iter().any(Result::is_err) {
        let check = |at: usize| -> Vec<Result<()>> {
            match &cases[at] {
                Ok(masks) => vec![read_image(&pairs[at], &masks.grid).map(drop)],
                Err(problem) => {
                    let problem = format!("{problem:#}");
                    let image = pairs[at].image.read().map(drop).or_else(|error| {
                        // One file may hold both the image and the mask.
                        if format!("{error:#}") == problem { Ok(()) } else { Err(error) }
                    });
                    vec![Err(anyhow!("{problem}")), image]
                }
            }
        };
        all_or_refuse(UNUSABLE, for_each_pair("images", pairs.len(), 1 << 29, check)?.into_iter().flatten().collect())?;
    }
    Ok(cases.into_iter().flatten().collect())
}

/// Reads a pair's image, and finds how its mask is laid on it.
pub(crate) fn read_image(pair: &Pair, mask: &Grid) -> Result<(Scan, Axes)> {
    let scan = pair.image.read()?;
    // A mask drawn in a program that ignores EXIF has the photograph's stored size, and turns with it.
    if mask.shape != scan.grid.shape && scan.turned.pick(mask.shape) == scan.grid.shape {
        let turned = scan.turned;
        return Ok((scan, turned));
    }
    let axes = mask.axes_onto(&scan.grid).map_err(|fault| misfit(pair, fault, mask.shape == scan.grid.shape))?;
    Ok((scan, axes))
}

/// Says that a mask does not fit its image, with the remedy for one that has only lost its header.
pub(crate) fn misfit(pair: &Pair, fault: anyhow::Error, same_size: bool) -> anyhow::Error {
    let remedy = if same_size { "; if only its header is wrong, give --ignore-mask-geometry" } else { "" };
    anyhow!("{} does not fit {}: {fault}{remedy}", pair.masks[0].path.display(), pair.image.path().display())
}

/// A pixel of some class, on which a patch can be placed.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Anchor {
    pub class: u32,
    pub x: u32,
    pub y: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PreparedSlice {
    pub image: Record,
    pub labels: Record,
    pub anchors: Record,
    /// The classes that have anchors. Only patches need any.
    pub classes: Vec<u8>,
}

/// How much of a case one class takes, and where.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub class: u8,
    pub pixels: u64,
    /// Its centre in the slices, from 0 to 1 across and down.
    pub centre: [f64; 2],
}

/// A slice may be larger than any input of a network, which is all that [`Size`] reads from text.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Size")]
struct AnySize {
    width: usize,
    height: usize,
}

/// One case in the images' store.
#[derive(Serialize, Deserialize)]
pub(crate) struct PreparedCase {
    pub grid: Grid,
    /// Lays the stored masks on `grid`.
    pub mask_axes: Axes,
    /// Turns `grid` into the order of the stored slices.
    pub slicing: Axes,
    pub channels: usize,
    pub modality: Option<Modality>,
    /// A hash of the image's values.
    pub content: u64,
    /// What copies are found by.
    pub signature: Record,
    pub intensities: Intensities,

    /// For each channel, over the stored slices.
    pub moments: Vec<Moments>,
    /// Floats: the values of some foreground voxels, with their channels interleaved.
    pub tissue: Record,
    pub extents: Vec<Extent>,
    pub undrawn: Option<Undrawn>,
    #[serde(with = "AnySize")]
    pub size: Size,
    pub slices: Vec<PreparedSlice>,
}

pub(crate) fn store_images(
    pairs: &[Pair],
    truths: &Truths,
    sizing: &Sizing,
    writer: &Writer,
) -> Result<Vec<PreparedCase>> {
    let store = |case: usize| -> Result<PreparedCase> {
        let pair = &pairs[case];
        let (mut scan, mask_axes) = read_image(pair, &truths.cases[case].grid)?;
        let content = content_hash(&scan);
        scan.grid.spacing = scan.grid.spacing.or(truths.spacing);
        let mask = truths.joined(case, pair)?.reordered(mask_axes, &scan.grid);
        let axes = scan.grid.sliced_in(truths.plane());
        let scan = match Outliers::of(&scan) {
            Some(outliers) => outliers.clamp(scan),
            None => scan,
        };
        let (size, depth) =
            sizing.slices_of(&scan.grid, axes).with_context(|| pair.image.path().display().to_string())?;
        let [width, height, _] = axes.pick(scan.grid.shape);
        let own_size = Size { width, height };

        let (mut slices, mut moments, mut sums) = (Vec::new(), vec![Moments::default(); scan.channels], [[0; 3]; 256]);
        let classes_of = |index| axes.slice(&mask.classes, scan.grid.shape, 1, index);
        for classes in (0..depth.from).map(classes_of) {
            for (class, columns, y) in foreground_runs(&classes, width) {
                let (sum, count) = (&mut sums[usize::from(class)], columns.len());
                *sum = [sum[0] + count, sum[1] + count * (columns.start + columns.end), sum[2] + count * (2 * y + 1)];
            }
        }
        for (index, image) in depth.images(|old| resize::scan_slice(&scan, axes, old, size)).enumerate() {
            Moments::add_channels(&mut moments, &image);
            let labels = depth.labels(index, size.width, |old| resize::labels(&classes_of(old), own_size, size));
            let anchors = if sizing.fit == Fit::Patches { anchors(&labels, size.width) } else { Vec::new() };
            let mut classes: Vec<u8> = anchors.iter().map(|anchor| anchor.class as u8).collect();
            classes.dedup();
            let anchors = writer.put(bytemuck::cast_slice(&anchors));
            slices.push(PreparedSlice {
                image: writer.put(image.bytes()),
                labels: writer.put(&labels),
                anchors,
                classes,
            });
        }
        let extent = |(class, [pixels, x, y]): (u8, [usize; 3])| Extent {
            class,
            pixels: pixels as u64,
            centre: [x as f64 / (2 * pixels * width) as f64, y as f64 / (2 * pixels * height) as f64],
        };
        let extents: Vec<Extent> = (0..=u8::MAX).zip(sums).filter(|(_, sum)| sum[0] > 0).map(extent).collect();
        Ok(PreparedCase {
            mask_axes,
            slicing: axes,
            channels: scan.channels,
            modality: scan.modality,
            content,
            signature: copies::store_signature(&scan, writer),
            intensities: Intensities::of(&scan),

            moments,
            tissue: writer.put(bytemuck::cast_slice(&tissue(&scan, &mask, &extents))),
            extents,
            undrawn: Undrawn::find(&mask),
            size,
            slices,
            grid: scan.grid,
        })
    };
    let largest = truths.cases.iter().map(|case| case.grid.voxels()).max().unwrap_or(0);
    all_or_refuse(UNUSABLE, for_each_pair("images", pairs.len(), 12 * largest, store)?)
}

/// Equal for equal pictures, whatever their format, and for equal volumes, however they are oriented in the file.
fn content_hash(scan: &Scan) -> u64 {
    // Stopped runs know their data by this hash, so its order stays whatever plane is trained on.
    let grid = scan.grid.stated.hashed_as.as_deref().unwrap_or(&scan.grid);
    let (axes, shape) = (grid.sliced_in(Some(Plane::Coarsest)), grid.shape);
    (0..axes.pick(shape)[2]).fold(stable_hash(&axes.pick(shape)), |hash, index| match &scan.samples {
        Samples::U8(values) => xxh3_64_with_seed(&axes.slice(values, shape, scan.channels, index), hash),
        Samples::F32(values) => {
            xxh3_64_with_seed(bytemuck::cast_slice(&axes.slice(values, shape, scan.channels, index)), hash)
        }
    })
}

/// Some pixels of each class, spread evenly over its area, sorted by class.
fn anchors(labels: &[u8], width: usize) -> Vec<Anchor> {
    const PER_CLASS: usize = 64;
    let mut runs: Vec<_> = foreground_runs(labels, width).collect();
    runs.sort_by_key(|run| run.0);
    let mut anchors = Vec::new();
    for runs in runs.chunk_by(|a, b| a.0 == b.0) {
        let step = runs.iter().map(|run| run.1.len()).sum::<usize>().div_ceil(PER_CLASS);
        let mut skip = 0;
        for (class, columns, y) in runs {
            let picked = (columns.start + skip..columns.end).step_by(step);
            skip = skip + picked.len() * step - columns.len();
            anchors.extend(picked.map(|x| Anchor { class: (*class).into(), x: x as u32, y: *y as u32 }));
        }
    }
    anchors
}

/// The values of some foreground voxels, evenly spread. CT's window comes from them. Eight bits have been
/// windowed already, and give none.
fn tissue(scan: &Scan, mask: &Mask, extents: &[Extent]) -> Vec<f32> {
    const VOXELS: u64 = 1024;
    if matches!(scan.samples, Samples::U8(_)) {
        return Vec::new();
    }
    let step = extents.iter().map(|extent| extent.pixels).sum::<u64>().div_ceil(VOXELS).max(1) as usize;
    let width = scan.grid.shape[0];
    let voxels = foreground_runs(&mask.classes, width).flat_map(|(_, x, y)| y * width + x.start..y * width + x.end);
    voxels
        .step_by(step)
        .flat_map(|at| at * scan.channels..(at + 1) * scan.channels)
        .map(|at| scan.samples.at(at))
        .collect()
}
