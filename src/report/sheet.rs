//! A contact sheet: some cases with their masks drawn over them, to see at a glance that they were read rightly.

use anyhow::Result;
use image::{Rgb, RgbImage, imageops};
use noto_sans_mono_bitmap::{FontWeight, RasterHeight, get_raster, get_raster_width};
use rayon::prelude::*;

use super::picture::draw;
use crate::data::Dataset;

const TILE: usize = 256;
const GAP: usize = 4;
const COLUMNS: usize = 6;
const MOST_TILES: usize = 24;
const LINE: usize = 20;
const LETTER: usize = get_raster_width(FontWeight::Regular, RasterHeight::Size16);
const BACKGROUND: u8 = 40;

/// Up to 24 cases, spread evenly over the list, in rows of 6 under a legend of the classes. Each shows its name and its
/// fullest slice, with the classes shaded and outlined and ignored pixels darkened.
pub fn contact_sheet(dataset: &Dataset) -> Result<RgbImage> {
    let (cases, classes) = (dataset.cases(), dataset.classes());
    let count = cases.len().min(MOST_TILES);
    let (shown, columns) = (Vec::from_iter((0..count).map(|at| at * cases.len() / count)), count.clamp(1, COLUMNS));
    let left = |column: usize| column * (TILE + GAP) + GAP;
    let top = |row: usize| row * (TILE + LINE + GAP) + classes.count().div_ceil(columns) * LINE + 2 * GAP;
    let mut sheet =
        RgbImage::from_pixel(left(columns) as u32, top(count.div_ceil(COLUMNS)) as u32, Rgb([BACKGROUND; 3]));
    for (at, class) in classes.foreground.iter().enumerate() {
        let (x, y, value) = (left(at % columns), GAP + at / columns * LINE, class.value.to_string());
        imageops::replace(&mut sheet, &RgbImage::from_pixel(14, 14, Rgb(class.colour)), x as i64, y as i64 + 1);
        let text = if class.name == value { format!("class {value}") } else { format!("{} ({value})", class.name) };
        write(&mut sheet, &text, [x + LINE, y], TILE - LINE);
    }
    let tile = |&case: &usize| {
        let truth = dataset.truth(case)?;
        Ok(draw(&dataset.sections(case, &[&truth], &[&truth], TILE, 1)?[0], classes))
    };
    // A few at a time, as each may be a whole volume.
    for (row, shown) in shown.chunks(COLUMNS).enumerate() {
        let tiles: Vec<RgbImage> = shown.par_iter().map(tile).collect::<Result<_>>()?;
        for (column, (tile, &case)) in tiles.iter().zip(shown).enumerate() {
            let place = |start: usize, length: u32| (start + (TILE - length as usize) / 2) as i64;
            imageops::replace(&mut sheet, tile, place(left(column), tile.width()), place(top(row), tile.height()));
            write(&mut sheet, &cases[case].name, [left(column), top(row) + TILE + 2], TILE);
        }
    }
    Ok(sheet)
}

/// Text that is wider than `room` loses its middle. A letter that the font lacks becomes a question mark.
fn write(sheet: &mut RgbImage, text: &str, [left, top]: [usize; 2], room: usize) {
    let (mut letters, most) = (Vec::from_iter(text.chars()), room / LETTER);
    if letters.len() > most {
        letters.splice(most / 2 - 1..letters.len() - most / 2 + 1, ['.'; 2]);
    }
    let raster = |letter| get_raster(letter, FontWeight::Regular, RasterHeight::Size16);
    for (at, glyph) in letters.into_iter().filter_map(|letter| raster(letter).or_else(|| raster('?'))).enumerate() {
        for (y, row) in glyph.rows().enumerate() {
            for (x, &ink) in row.iter().enumerate() {
                sheet.put_pixel((left + at * LETTER + x) as u32, (top + y) as u32, Rgb([ink.max(BACKGROUND); 3]));
            }
        }
    }
}
