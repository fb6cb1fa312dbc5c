//! A small generated dataset, for trying the program without any data.

use std::f32::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result};
use image::{GrayImage, RgbImage};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

const CASES: u64 = 160;
const SIDE: u32 = 64;

/// Writes 160 synthetic 64x64 pairs into `folder/images` and `folder/masks`, the same ones each time.
///
/// The task is to outline reddish lobed blobs on an unevenly lit, noisy ground, and to leave out the streaks of the same
/// colour and the bluish blobs of the same shape.
pub fn write_demo(folder: &Path) -> Result<()> {
    let write = || -> Result<()> {
        let (images, masks) = (folder.join("images"), folder.join("masks"));
        std::fs::create_dir_all(&images)?;
        std::fs::create_dir_all(&masks)?;
        for case in 0..CASES {
            let (image, mask) = draw_case(&mut ChaCha8Rng::seed_from_u64(case));
            let name = format!("synthetic_{case:03}.png");
            image.save(images.join(&name))?;
            mask.save(masks.join(&name))?;
        }
        Ok(())
    };
    write().with_context(|| format!("cannot write the demo data to {}", folder.display()))
}

/// An ellipse with a wavy outline.
struct Blob {
    centre: [f32; 2],
    radii: [f32; 2],
    angle: f32,
    lobes: f32,
}

impl Blob {
    fn new(random: &mut ChaCha8Rng, radii: [std::ops::Range<f32>; 2]) -> Self {
        Self {
            centre: [(); 2].map(|()| random.random_range(14.0..50.0)),
            radii: radii.map(|range| random.random_range(range)),
            angle: random.random_range(0.0..TAU),
            lobes: random.random_range(3..6) as f32,
        }
    }

    /// How much of the pixel the blob covers, from 0 to 1.
    fn cover(&self, x: f32, y: f32) -> f32 {
        let (dx, dy, (sin, cos)) = (x - self.centre[0], y - self.centre[1], self.angle.sin_cos());
        let (u, v) = ((cos * dx + sin * dy) / self.radii[0], (cos * dy - sin * dx) / self.radii[1]);
        let outline = 1.0 + 0.12 * (self.lobes * v.atan2(u)).sin();
        (0.5 + (outline - u.hypot(v)) * self.radii[1] / 1.5).clamp(0.0, 1.0)
    }
}

fn draw_case(random: &mut ChaCha8Rng) -> (RgbImage, GrayImage) {
    let targets: Vec<Blob> =
        (0..random.random_range(1..3)).map(|_| Blob::new(random, [8.0..15.0, 7.0..12.0])).collect();
    let (streak, decoy) = (Blob::new(random, [12.0..22.0, 0.8..1.4]), Blob::new(random, [5.0..10.0, 5.0..9.0]));
    let ground: f32 = random.random_range(90.0..140.0);
    let slope: [f32; 2] = [(); 2].map(|()| random.random_range(-0.6..0.6));
    let contrast: f32 = random.random_range(0.7..1.2);
    let mut mask = GrayImage::new(SIDE, SIDE);
    let image = RgbImage::from_fn(SIDE, SIDE, |column, row| {
        let (x, y) = (column as f32, row as f32);
        let target = targets.iter().map(|blob| blob.cover(x, y)).fold(0.0, f32::max);
        mask.put_pixel(column, row, [if target >= 0.5 { 255 } else { 0 }].into());
        let (red, blue) = (target.max(streak.cover(x, y)), decoy.cover(x, y) * (1.0 - target));
        let light = ground + slope[0] * (x - 32.0) + slope[1] * (y - 32.0);
        let tints = [55.0 * red + 10.0 * blue, 10.0 * (red + blue), 50.0 * blue - 10.0 * red];
        tints.map(|tint| (light + contrast * tint + random.random_range(-25.0..25.0)) as u8).into()
    });
    (image, mask)
}
