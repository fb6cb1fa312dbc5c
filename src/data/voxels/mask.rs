//! A map of classes on a grid.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;

use super::grid::{Axes, Grid};
use crate::backend::IGNORED;

/// One class for each voxel.
#[derive(Clone, Debug, PartialEq)]
pub struct Mask {
    pub grid: Grid,
    /// `[z][y][x]`: 0 is background, `k` the k-th foreground class, and [`IGNORED`] is left out of losses and scores.
    pub classes: Vec<u8>,
}

impl Mask {
    /// This mask in the storage order of `grid`. Fails, saying how, if the two do not cover the same voxels. A mask that
    /// was cropped from `grid` is padded with background.
    pub fn onto(self, grid: &Grid) -> Result<Self> {
        let mask = self.spread_over(grid);
        let axes = mask.grid.axes_onto(grid)?;
        Ok(mask.reordered(axes, grid))
    }

    /// This mask on `grid`, if it was cropped from it or written for its uneven slices. Any other stays as it is.
    pub(crate) fn spread_over(self, grid: &Grid) -> Self {
        let classes = self.grid.lookup_from(grid).and_then(|lookup| lookup.apply(&self.classes, 1));
        classes.map_or(self, |classes| Self { grid: grid.clone(), classes })
    }

    /// This mask as it is written: with evenly spaced slices, so that its spacing gives true distances and volumes.
    pub(crate) fn evened(&self) -> Cow<'_, Self> {
        match self.grid.evened(&self.classes) {
            (Cow::Owned(grid), classes) => Cow::Owned(Self { grid, classes: classes.into_owned() }),
            _ => Cow::Borrowed(self),
        }
    }

    pub(crate) fn reordered(self, axes: Axes, grid: &Grid) -> Self {
        Self { classes: axes.apply(self.classes, self.grid.shape, 1), grid: grid.clone() }
    }

    /// One slice in the grid's own plane, as [`Scan::picture`](crate::data::Scan::picture) shows it.
    pub fn slice(&self, index: usize) -> Vec<u8> {
        self.grid.slicing().slice(&self.classes, self.grid.shape, 1, index).into_owned()
    }
}

/// Each stretch of one class other than background: the class, its columns and its row.
pub(crate) fn class_runs(classes: &[u8], width: usize) -> impl Iterator<Item = (u8, Range<usize>, usize)> {
    let rows = classes.chunks(width).enumerate().filter(|(_, row)| row.iter().fold(0, |any, class| any | class) != 0);
    rows.flat_map(|(y, row)| stretches(row).filter(|run| run.0 != 0).map(move |(class, columns)| (class, columns, y)))
}

/// [`class_runs`] without the ignored pixels.
pub(crate) fn foreground_runs(classes: &[u8], width: usize) -> impl Iterator<Item = (u8, Range<usize>, usize)> {
    class_runs(classes, width).filter(|run| run.0 != IGNORED)
}

/// Each stretch of equal values, with the columns that it covers.
pub(crate) fn stretches<T: Copy + PartialEq>(row: &[T]) -> impl Iterator<Item = (T, std::ops::Range<usize>)> {
    const STRIDE: usize = 32;
    let mut end = 0;
    std::iter::from_fn(move || {
        let (start, value) = (end, *row.get(end)?);
        let same = |block: &&[T; STRIDE]| block.iter().fold(true, |same, &other| same & (other == value));
        end += 1;
        if row.get(end) == Some(&value) {
            end += STRIDE * row[end..].as_chunks().0.iter().take_while(same).count();
            end += row[end..].iter().take_while(|&&other| other == value).count();
        }
        Some((value, start..end))
    })
}
