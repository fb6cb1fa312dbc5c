//! Slices of scans with masks drawn on them.

use std::io::Cursor;

use anyhow::Result;
use image::imageops::{self, FilterType};
use image::{ImageFormat, Rgb, RgbImage};

use crate::data::{Classes, IGNORED, Section};

/// With one class, the truth and the prediction each have a colour. Colour-blind readers can tell these apart.
pub(super) const TRUTH_COLOUR: [u8; 3] = [0, 200, 255];
pub(super) const PREDICTION_COLOUR: [u8; 3] = [255, 200, 0];
const GAP: u32 = 6;

/// The picture with its first mask shaded and its last outlined, each class in its colour. Ignored pixels are darkened.
pub fn draw(section: &Section, classes: &Classes) -> RgbImage {
    let (width, height) = (section.size.width as u32, section.size.height as u32);
    let mut picture = imageops::resize(&section.picture, width, height, FilterType::Triangle);
    let (Some(shaded), Some(outlined)) = (section.masks.first(), section.masks.last()) else { return picture };
    let is_one_pair = classes.count() == 1 && section.masks.len() == 2;
    let colour =
        |class: u8, of_pair| if is_one_pair { of_pair } else { classes.foreground[usize::from(class) - 1].colour };
    let (reach, opacity) = (1 + width.max(height) / 400, if section.masks.len() == 1 { 0.25 } else { 0.4 });
    let at = |x: u32, y: u32| (y * width + x) as usize;
    for (x, y, pixel) in picture.enumerate_pixels_mut() {
        let class = outlined[at(x, y)];
        let around = |by: u32| [(x.wrapping_sub(by), y), (x + by, y), (x, y.wrapping_sub(by)), (x, y + by)];
        let is_outline =
            || (1..=reach).flat_map(around).any(|(x, y)| x >= width || y >= height || outlined[at(x, y)] != class);
        let (tint, opacity) = match shaded[at(x, y)] {
            IGNORED => ([0; 3], 0.7),
            _ if class != 0 && is_outline() => (colour(class, PREDICTION_COLOUR), 1.0),
            0 => continue,
            class => (colour(class, TRUTH_COLOUR), opacity),
        };
        *pixel =
            Rgb([0, 1, 2]
                .map(|part| (f32::from(pixel[part]) * (1.0 - opacity) + f32::from(tint[part]) * opacity) as u8));
    }
    picture
}

/// A PNG of the sections side by side, each as [`draw`] gives it.
pub fn png(sections: &[Section], classes: &Classes) -> Result<Vec<u8>> {
    let pictures: Vec<RgbImage> = sections.iter().map(|section| draw(section, classes)).collect();
    let width = pictures.iter().map(|own| own.width() + GAP).sum::<u32>().saturating_sub(GAP);
    let (mut whole, mut left) = (RgbImage::new(width, pictures.iter().map(RgbImage::height).max().unwrap_or(0)), 0);
    for picture in &pictures {
        let top = (whole.height() - picture.height()) / 2;
        imageops::replace(&mut whole, picture, left, top.into());
        left += i64::from(picture.width() + GAP);
    }
    let mut png = Cursor::new(Vec::new());
    whole.write_to(&mut png, ImageFormat::Png)?;
    Ok(png.into_inner())
}
