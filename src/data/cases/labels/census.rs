//! Counts how each value behaves in a set of masks: whether it fills areas, or only lines edges.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::runs::{RawMask, Run, rows, spans};
use crate::data::voxels::Label;

/// More different values than this make a photograph, not a mask.
const MAX_VALUES: usize = 1 << 16;
/// Values that span less than this are class numbers, never the two sides of a soft edge.
pub const GREY_SPAN: i32 = 32;
/// How far JPEG usually moves a value.
const NOISE: i32 = 16;
/// The side of a JPEG block, which is as far as its ringing reaches.
const TILE: usize = 8;

/// What is known of one value.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub pixels: u64,
    /// Pixels whose eight neighbours all have the same value.
    pub interior: u64,
    /// Pixels with no edge from something darker to something brighter within a JPEG block or two. Exact files only.
    pub detached: u64,
    /// Pixels of runs that start at a sharp step. Not counted for values near a file's lowest or highest.
    pub sharp: u64,
    /// Pixels with no equal one to the left, to the right, above or below. Exact files only.
    pub specks: u64,
    /// Squares of 2x2 pixels beside a much brighter or darker one. An edge is too steep for those. Exact files only.
    pub blocks: u64,
    /// How many files hold it.
    pub masks: u64,
    /// Whether it occurs in a file whose values compression has not changed.
    pub exact: bool,
    /// Its colour, where it is a palette index.
    pub colour: Option<[u8; 3]>,
    /// The first file, by name, that holds it.
    pub example: String,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        if self.pixels == 0 || other.example < self.example {
            self.example.clone_from(&other.example);
        }
        self.pixels += other.pixels;
        self.interior += other.interior;
        self.detached += other.detached;
        self.sharp += other.sharp;
        self.specks += other.specks;
        self.blocks += other.blocks;
        self.masks += other.masks;
        self.exact |= other.exact;
        self.colour = self.colour.max(other.colour);
    }
}

pub type Tallies = BTreeMap<Label, Tally>;

/// The values of a set of masks. Adding masks in any order gives the same census.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Census {
    /// Masks that hold nothing but 0 and 1, or 0 and 65535. They may be other spellings of 0 and 255.
    pub two_level: Tallies,
    pub others: Tallies,
    /// For each palette colour, the indices that it has, each with a file.
    pub indices: BTreeMap<Label, BTreeMap<Label, String>>,
    pub numberings: Numberings,
}

/// Whether a mask with these runs belongs to [`Census::two_level`].
pub fn is_two_level(runs: &[Run]) -> bool {
    [1, 65535].into_iter().any(|top| runs.iter().all(|run| run.label().0 == 0 || run.label().0 == top))
}

impl Census {
    pub fn of(mask: &RawMask, path: &Path) -> Result<Self> {
        let mut counter = Counter::default();
        let bounds = mask.runs.iter().fold(Bounds::EMPTY, |bounds, run| bounds.with(run.label()));
        let all_rows: Vec<&[Run]> = rows(&mask.runs, mask.grid.shape[0]).collect();
        for slice in all_rows.chunks(mask.grid.shape[1]) {
            counter.add_slice(slice, mask, bounds);
            let few = counter.rare.len() <= MAX_VALUES;
            ensure!(few, "{}: it holds over {MAX_VALUES} different values, so it is not a mask", path.display());
        }
        let mut census = Self::default();
        let tallies = if is_two_level(&mask.runs) { &mut census.two_level } else { &mut census.others };
        for (label, [pixels, interior, detached, sharp, specks, blocks]) in counter.into_counts() {
            let (colour, example) = (mask.palette.get(label.0 as usize).copied(), path.display().to_string());
            if let Some(colour) = colour {
                census.indices.entry(Label::colour(colour)).or_default().insert(label, example.clone());
            }
            let exact = !mask.lossy;
            tallies.insert(
                label,
                Tally { pixels, interior, detached, sharp, specks, blocks, masks: 1, exact, colour, example },
            );
        }
        let values: Vec<i32> = tallies.keys().map(|label| label.0).filter(|&value| value > 0).collect();
        census.numberings = Numberings::of(&values);
        Ok(census)
    }

    pub fn add(&mut self, other: &Self) {
        for (own, other) in [(&mut self.two_level, &other.two_level), (&mut self.others, &other.others)] {
            other.iter().for_each(|(label, tally)| own.entry(*label).or_default().add(tally));
        }
        self.numberings.add(&other.numberings);
        for (colour, indices) in &other.indices {
            for (index, file) in indices {
                let known = self.indices.entry(*colour).or_default().entry(*index).or_insert_with(|| file.clone());
                if file < known {
                    known.clone_from(file);
                }
            }
        }
    }
}

/// The counts of pixels of a [`Tally`] by value. Nearly all values are bytes, which need no search.
struct Counter {
    bytes: [[u64; 6]; 256],
    rare: BTreeMap<Label, [u64; 6]>,
}

impl Default for Counter {
    fn default() -> Self {
        Self { bytes: [[0; 6]; 256], rare: BTreeMap::new() }
    }
}

impl Counter {
    fn of(&mut self, label: Label) -> &mut [u64; 6] {
        match self.bytes.get_mut(label.0 as usize) {
            Some(counts) => counts,
            None => self.rare.entry(label).or_default(),
        }
    }

    fn into_counts(self) -> impl Iterator<Item = (Label, [u64; 6])> {
        (0..).map(Label).zip(self.bytes).chain(self.rare).filter(|(_, counts)| counts[0] > 0)
    }

    /// `bounds` are those of the whole mask.
    fn add_slice(&mut self, rows: &[&[Run]], mask: &RawMask, bounds: Bounds) {
        let edges = std::cell::LazyCell::new(|| Edges::of(rows, mask.grid.shape[0]));
        for (y, row) in rows.iter().enumerate() {
            let mut above = Cursor { runs: rows[y.saturating_sub(1)], start: 0 };
            let mut below = Cursor { runs: rows[(y + 1).min(rows.len() - 1)], start: 0 };
            let mut under = Cursor { runs: below.runs, start: 0 };
            for (label, span) in spans(row) {
                let counts = self.of(label);
                counts[0] += span.len() as u64;
                if span.len() >= 3 && y > 0 && y + 1 < rows.len() {
                    above.matches(label, span.clone(), |span| {
                        below.matches(label, span, |span| counts[1] += span.len().saturating_sub(2) as u64);
                    });
                }
                if span.len() == 1 && !mask.lossy {
                    let mut alone = true;
                    for (cursor, _) in
                        [(&mut above, y > 0), (&mut below, y + 1 < rows.len())].into_iter().filter(|row| row.1)
                    {
                        cursor.matches(label, span.clone(), |_| alone = false);
                    }
                    counts[4] += u64::from(alone);
                }
                if span.len() >= 2 && y + 1 < rows.len() && !mask.lossy && bounds.straddle(label, 0) {
                    under.matches(label, span.clone(), |span| {
                        let mut around = neighbours(rows, span.start, y).chain(neighbours(rows, span.end - 1, y + 1));
                        if span.len() >= 2 && around.any(|other| other.distance(label) > NOISE) {
                            counts[5] += span.len() as u64 - 1;
                        }
                    });
                }
                let on_edge = || bounds.straddle(label, 0) && edges.around(span.start, y).straddle(label, 0);
                if !mask.lossy && !on_edge() {
                    counts[2] += span.len() as u64;
                }
                // At the border, half of a soft edge looks like a step.
                let inside = (1..rows.len() - 1).contains(&y) && (1..mask.grid.shape[0] - 1).contains(&span.start);
                if inside && bounds.straddle(label, NOISE) && is_step(rows, span.start, y, label, mask.lossy) {
                    counts[3] += span.len() as u64;
                }
            }
        }
    }
}

/// The values of a pixel and of the eight around it.
fn neighbours(rows: &[&[Run]], x: usize, y: usize) -> impl Iterator<Item = Label> {
    rows[y.saturating_sub(1)..rows.len().min(y + 2)].iter().flat_map(move |row| {
        let holding = |x: usize| row.partition_point(|run| run.end as usize <= x).min(row.len() - 1);
        row[holding(x.saturating_sub(1))..=holding(x + 1)].iter().map(|run| run.label())
    })
}

/// Whether a pixel is one side of a sharp step: among its eight neighbours nothing lies between the two sides.
fn is_step(rows: &[&[Run]], x: usize, y: usize, label: Label, lossy: bool) -> bool {
    let neighbours = || neighbours(rows, x, y);
    let (noise, height) = if lossy { (NOISE, 4 * NOISE) } else { (0, 2 * NOISE) };
    let other_side = neighbours().max_by_key(|other| other.distance(label)).unwrap_or(label);
    other_side.distance(label) > height
        && neighbours().all(|other| other.distance(label).min(other.distance(other_side)) <= noise)
}

/// Walks along a row from left to right.
struct Cursor<'a> {
    runs: &'a [Run],
    start: usize,
}

impl Cursor<'_> {
    /// Calls `found` with each part of `span` where this row holds `label`.
    fn matches(&mut self, label: Label, span: Range<usize>, mut found: impl FnMut(Range<usize>)) {
        while let Some((run, rest)) = self.runs.split_first() {
            let end = run.end as usize;
            if run.label() == label && self.start.max(span.start) < end.min(span.end) {
                found(self.start.max(span.start)..end.min(span.end));
            }
            if end >= span.end {
                break;
            }
            (self.runs, self.start) = (rest, end);
        }
    }
}

/// The lowest and highest red, green and blue.
#[derive(Clone, Copy)]
struct Bounds([i32; 3], [i32; 3]);

impl Bounds {
    const EMPTY: Self = Self([i32::MAX; 3], [i32::MIN; 3]);

    fn with(self, label: Label) -> Self {
        self.join(Self(label.parts(), label.parts()))
    }

    /// Whether these are the bounds of a strong edge, with `label` more than `margin` inside them.
    fn straddle(self, label: Label, margin: i32) -> bool {
        let (Self(low, high), parts) = (self, label.parts());
        (0..3)
            .any(|at| low[at] + margin < parts[at] && parts[at] + margin < high[at] && high[at] - low[at] >= GREY_SPAN)
    }

    fn join(self, other: Self) -> Self {
        Self(
            [0, 1, 2].map(|part| self.0[part].min(other.0[part])),
            [0, 1, 2].map(|part| self.1[part].max(other.1[part])),
        )
    }
}

/// For each tile of a slice, the bounds of the values in it and in the eight tiles around it.
struct Edges {
    around: Vec<Bounds>,
    columns: usize,
}

impl Edges {
    fn of(rows: &[&[Run]], width: usize) -> Self {
        let columns = width.div_ceil(TILE);
        let mut tiles = vec![Bounds::EMPTY; columns * rows.len().div_ceil(TILE)];
        for (band, tiles) in rows.chunks(TILE).zip(tiles.chunks_mut(columns)) {
            // A long run mostly repeats the one above it, which has already been entered.
            let mut last = vec![None; columns];
            for (label, span) in band.iter().flat_map(|row| spans(row)) {
                let covered = span.start / TILE..span.end.div_ceil(TILE);
                for (tile, last) in tiles[covered.clone()].iter_mut().zip(&mut last[covered]) {
                    if last.replace(label) != Some(label) {
                        *tile = tile.with(label);
                    }
                }
            }
        }
        let widen = |tiles: Vec<Bounds>, step: usize, joins: &dyn Fn(usize) -> bool| {
            let mut wide = tiles.clone();
            for at in (step..tiles.len()).filter(|&at| joins(at)) {
                (wide[at], wide[at - step]) = (wide[at].join(tiles[at - step]), wide[at - step].join(tiles[at]));
            }
            wide
        };
        Self { around: widen(widen(tiles, 1, &|at| at % columns != 0), columns, &|_| true), columns }
    }

    fn around(&self, x: usize, y: usize) -> Bounds {
        self.around[y / TILE * self.columns + x / TILE]
    }
}

/// How the masks that are not empty number what they hold.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Numberings {
    pub masks: u64,
    /// Those that count from 1 with few gaps, by their highest value.
    pub counting: BTreeMap<i32, u64>,
}

impl Numberings {
    /// Of one mask, from its values other than 0 in rising order.
    pub fn of(values: &[i32]) -> Self {
        let counts = values.last().filter(|&&highest| 3 * values.len() as i64 >= 2 * i64::from(highest));
        Self { masks: (!values.is_empty()).into(), counting: counts.map(|&highest| (highest, 1)).into_iter().collect() }
    }

    pub fn add(&mut self, other: &Self) {
        self.masks += other.masks;
        other.counting.iter().for_each(|(&highest, masks)| *self.counting.entry(highest).or_default() += masks);
    }
}
