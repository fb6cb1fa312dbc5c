//! A mask's values as they were saved, in runs along each row. That is small enough to cache at full size.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};

use crate::data::formats::{self, Wanted, read_text};
use crate::data::voxels::{Grid, Label, Names, Samples, Scan, stretches};

/// Equal values that follow each other in one row.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    value: i32,
    /// The column after the last.
    pub end: u32,
}

impl Run {
    pub fn label(self) -> Label {
        Label(self.value)
    }

    pub fn set_label(&mut self, label: Label) {
        self.value = label.0;
    }
}

/// The runs of each row in turn.
pub fn rows(runs: &[Run], width: usize) -> impl Iterator<Item = &[Run]> {
    runs.split_inclusive(move |run| run.end as usize == width)
}

/// Each run of a row with the columns that it covers.
pub fn spans(row: &[Run]) -> impl Iterator<Item = (Label, std::ops::Range<usize>)> {
    row.iter().scan(0, |start, run| Some((run.label(), std::mem::replace(start, run.end as usize)..run.end as usize)))
}

/// A mask file before any rule is applied.
pub struct RawMask {
    pub grid: Grid,
    pub runs: Vec<Run>,
    pub palette: Vec<[u8; 3]>,
    pub lossy: bool,
    /// What the mask itself calls its classes.
    pub names: Names,
}

impl RawMask {
    pub fn read(path: &Path, wanted: Wanted) -> Result<Self> {
        Self::of(formats::read_mask(path, None, wanted)?, path)
    }

    /// The label map that has been read from `path`.
    pub fn of(scan: Scan, path: &Path) -> Result<Self> {
        Self::encode(scan, path).with_context(|| path.display().to_string())
    }

    fn encode(scan: Scan, path: &Path) -> Result<Self> {
        let width = scan.grid.shape[0];
        let runs = match (&scan.samples, scan.channels) {
            (Samples::U8(values), 1) => encode(values, width, |value| Label(value.into())),
            (Samples::U8(values), 3) => encode(values.as_chunks().0, width, Label::colour),
            (Samples::F32(values), 1) => {
                let scale = float_scale(values)?;
                encode(values, width, |value| Label((value * scale).round() as i32))
            }
            (Samples::F32(values), 3) if values.iter().all(|value| (0.0..=65535.0).contains(value)) => {
                let highest = values.iter().fold(0.0, |highest: f32, &value| highest.max(value));
                let scale =
                    [1.0, 255.0, 65535.0].into_iter().find(|&top| highest <= top).map_or(1.0, |top| 255.0 / top);
                let colour = |pixel: [f32; 3]| Label::colour(pixel.map(|part| (part * scale).round() as u8));
                encode(values.as_chunks::<3>().0, width, colour)
            }
            (_, channels) => {
                anyhow::bail!("a mask needs one value or colour a pixel, and this has {channels} channels")
            }
        };
        Ok(Self {
            grid: scan.grid,
            runs,
            palette: scan.palette,
            lossy: scan.lossy,
            names: own_names(path, scan.class_names)?,
        })
    }
}

/// 1 for whole numbers, and 255 for fractions from 0 to 1, which are then the greys of a soft edge.
fn float_scale(values: &[f32]) -> Result<f32> {
    let (mut whole, mut low, mut high) = (true, 0.0f32, 0.0f32);
    for run in values.chunk_by(|a, b| a == b) {
        whole &= (run[0] - run[0].round()).abs() < 1e-3;
        (low, high) = (low.min(run[0]), high.max(run[0]));
    }
    ensure!(high.max(-low) < Label::FIRST_COLOUR as f32, "it holds values from {low} to {high}, too large for labels");
    let whole = whole || are_scaled_labels(values, high - low);
    let soft = low > -0.25 && high < 1.25;
    ensure!(
        whole || soft || (low > -64.0 && (200.0..320.0).contains(&high)),
        "it holds fractions from {low} to {high}, which are not labels; resample masks with nearest neighbours"
    );
    Ok(if !whole && soft { 255.0 } else { 1.0 })
}

/// Labels that were stored as 8 bits with a slope lie up to half a step of the whole `range` from their numbers. Unlike
/// the blends of an edge, no two of them lie near the same number.
fn are_scaled_labels(values: &[f32], range: f32) -> bool {
    let (reach, mut seen) = ((range / 500.0).clamp(0.05, 0.45), BTreeMap::new());
    values.chunk_by(|a, b| a == b).all(|run| {
        let (value, number) = (run[0], run[0].round());
        (value - number).abs() < reach && *seen.entry(number as i32).or_insert(value) == value
    })
}

fn encode<T: Copy + PartialEq>(values: &[T], width: usize, label: impl Fn(T) -> Label) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for row in values.chunks(width) {
        let first = runs.len();
        for (value, columns) in stretches(row) {
            let run = Run { value: label(value).0, end: columns.end as u32 };
            match runs[first..].last_mut() {
                Some(last) if last.value == run.value => *last = run,
                _ => runs.push(run),
            }
        }
    }
    runs
}

/// The file in which labelme lists the names of a mask's values, one a line.
pub fn names_file(mask: &Path) -> Option<PathBuf> {
    Some(mask.with_file_name("label_names.txt")).filter(|path| path.is_file())
}

/// The names that a mask gives its values: those `inside` it, or else those of its [`names_file`].
fn own_names(mask: &Path, mut inside: BTreeMap<i32, String>) -> Result<Names> {
    if let Some(path) = names_file(mask).filter(|_| inside.is_empty()) {
        let text = read_text(&path).with_context(|| format!("cannot read {}", path.display()))?;
        inside = (0..).zip(text.lines().map(str::to_owned)).collect();
    }
    // Until a segment is renamed, Slicer calls it by the order in which it was made.
    let says_nothing =
        |name: &str| name.is_empty() || name.strip_prefix("Segment_").is_some_and(|rest| rest.parse::<u32>().is_ok());
    let named = inside.into_iter().filter(|(value, name)| *value != 0 && !says_nothing(name.trim()));
    Ok(named.filter_map(|(value, name)| Some((Label::number(value.into())?, name.trim().to_owned()))).collect())
}
