//! A slice of a scan with masks outlined on it.

use std::io::Cursor;

use anyhow::Result;
use image::imageops::{self, FilterType};
use image::{ImageFormat, Rgb};

use crate::data::{IGNORED, Mask, Scan};

/// A mask on the scan's grid, and the colour of each of its classes.
pub type Layer<'a> = (&'a Mask, &'a dyn Fn(u8) -> [u8; 3]);

/// A PNG of one slice, at its own size or with a longer side of `side`. Later layers are drawn thinner and on top.
pub fn outlined_png(scan: &Scan, slice: usize, side: Option<u32>, layers: &[Layer]) -> Result<Vec<u8>> {
    let picture = scan.picture(slice);
    let (own_width, own_height) = picture.dimensions();
    let scale = side.map_or(1.0, |side| f64::from(side) / f64::from(own_width.max(own_height)));
    let [width, height] = [own_width, own_height].map(|own| ((f64::from(own) * scale).round() as u32).max(1));
    let mut picture = imageops::resize(&picture, width, height, FilterType::Triangle);
    for (index, (mask, colour)) in layers.iter().enumerate() {
        let (labels, reach) = (mask.slice(slice), (layers.len() - index) as u32 + width.max(height) / 384);
        let source =
            |at: u32, new: u32, own: u32| ((2 * u64::from(at) + 1) * u64::from(own) / (2 * u64::from(new))) as usize;
        let label = |x: u32, y: u32| {
            let inside = x < width && y < height;
            inside.then(|| labels[source(y, height, own_height) * own_width as usize + source(x, width, own_width)])
        };
        for (x, y, pixel) in picture.enumerate_pixels_mut() {
            let Some(class) = label(x, y).filter(|&class| class != 0 && class != IGNORED) else { continue };
            let around = |by: u32| [(x.wrapping_sub(by), y), (x + by, y), (x, y.wrapping_sub(by)), (x, y + by)];
            if (1..=reach).flat_map(around).any(|(x, y)| label(x, y) != Some(class)) {
                *pixel = Rgb(colour(class));
            }
        }
    }
    let mut png = Cursor::new(Vec::new());
    picture.write_to(&mut png, ImageFormat::Png)?;
    Ok(png.into_inner())
}
