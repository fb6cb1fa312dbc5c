//! A slice of a scan with masks outlined on it.

use std::io::Cursor;

use anyhow::Result;
use image::imageops::{self, FilterType};
use image::{ImageFormat, Rgb, RgbImage};

use crate::data::{IGNORED, Size};

/// The classes of a slice's pixels, and the colour of each class.
pub type Layer<'a> = (&'a [u8], &'a dyn Fn(u8) -> [u8; 3]);

/// A slice's classes at another size, by the nearest pixel.
pub fn resized_classes(classes: &[u8], from: Size, to: Size) -> Vec<u8> {
    let source = |at: usize, new: usize, own: usize| (2 * at + 1) * own / (2 * new);
    let row = |y: usize| &classes[source(y, to.height, from.height) * from.width..];
    (0..to.height).flat_map(|y| (0..to.width).map(move |x| row(y)[source(x, to.width, from.width)])).collect()
}

/// A PNG of `picture` at `size`, which is that of the layers. Later layers are drawn thinner and on top.
pub fn outlined_png(picture: &RgbImage, size: Size, layers: &[Layer]) -> Result<Vec<u8>> {
    let (width, height) = (size.width as u32, size.height as u32);
    let mut picture = imageops::resize(picture, width, height, FilterType::Triangle);
    for (index, (labels, colour)) in layers.iter().enumerate() {
        let reach = (layers.len() - index) as u32 + width.max(height) / 384;
        let label = |x: u32, y: u32| (x < width && y < height).then(|| labels[y as usize * size.width + x as usize]);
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
