//! A contact sheet: some cases with their masks drawn over them, to see at a glance that they were read rightly.

use anyhow::Result;
use image::{GenericImage, Rgb, RgbImage};
use rayon::prelude::*;

use crate::backend::IGNORED;
use crate::data::dataset::Dataset;
use crate::data::voxels::{Axes, Grid, Samples, Scan, Size, resize};

const TILE: usize = 256;
const GAP: usize = 4;
const COLUMNS: usize = 6;
const MOST_TILES: usize = 24;

impl Dataset {
    /// Up to 24 cases, spread evenly over the list, in rows of 6. Each shows its fullest slice, with the classes tinted
    /// and outlined and ignored pixels darkened.
    pub fn contact_sheet(&self) -> Result<RgbImage> {
        let count = self.cases().len().min(MOST_TILES);
        let shown: Vec<usize> = (0..count).map(|at| at * self.cases().len() / count).collect();
        let side = |tiles: usize| (tiles * (TILE + GAP) + GAP) as u32;
        let mut sheet = RgbImage::from_pixel(side(count.min(COLUMNS)), side(count.div_ceil(COLUMNS)), Rgb([40; 3]));
        // A few at a time, as each may be a whole volume.
        for (row, cases) in shown.chunks(COLUMNS).enumerate() {
            let tiles: Vec<RgbImage> = cases.par_iter().map(|&case| self.tile(case)).collect::<Result<_>>()?;
            for (column, tile) in tiles.iter().enumerate() {
                let margin = |length: u32| (TILE as u32 - length) / 2;
                sheet.copy_from(tile, side(column) + margin(tile.width()), side(row) + margin(tile.height()))?;
            }
        }
        Ok(sheet)
    }

    fn tile(&self, case: usize) -> Result<RgbImage> {
        let truth = self.truth(case)?;
        let (slice, own, [classes]) = self.fullest_slice(case, [&truth]);
        let picture = self.picture(case, slice)?;
        let [x, y, _] = truth.grid.reordered(self.prepared(case).slicing).spacing.unwrap_or([1.0; 3]);
        let extent = [own.width as f64 * x, own.height as f64 * y];
        let [width, height] =
            extent.map(|side| ((TILE as f64 * side / extent[0].max(extent[1])) as usize).clamp(1, TILE));
        let grid = Grid::plain([picture.width() as usize, picture.height() as usize, 1]);
        let picture = Scan::new(grid, 3, Samples::U8(picture.into_raw()))?;
        let colours = resize::scan_slice(&picture, Axes::SAME, 0, Size { width, height });
        let classes = resize::labels(&classes, own, Size { width, height });
        Ok(RgbImage::from_fn(width as u32, height as u32, |x, y| {
            let (x, y) = (x as usize, y as usize);
            let class_at = |x: usize, y: usize| classes[y.min(height - 1) * width + x.min(width - 1)];
            let around = [(x.saturating_sub(1), y), (x + 1, y), (x, y.saturating_sub(1)), (x, y + 1)];
            let class = class_at(x, y);
            let outline = around.into_iter().any(|(x, y)| class_at(x, y) != class);
            let (tint, share) = match class {
                0 => ([0; 3], 0.0),
                IGNORED => ([0; 3], 0.7),
                _ => (self.classes().foreground[usize::from(class) - 1].colour, if outline { 1.0 } else { 0.25 }),
            };
            let blend =
                |part: usize| colours.at(3 * (y * width + x) + part) * (1.0 - share) + f32::from(tint[part]) * share;
            Rgb([0, 1, 2].map(|part| blend(part) as u8))
        }))
    }
}
