//! Draws the random warp of each training sample. The device applies it.

use std::f32::consts::PI;

use rand::{Rng, RngExt};

use crate::backend::Distortion;

/// The ranges of the random rotation, enlargement and flip.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Augmentation {
    /// The largest turn either way, in radians.
    pub rotation: f32,
    /// The largest enlargement: 0.25 makes things up to a quarter larger.
    pub enlargement: f32,
    /// Whether half of the samples are flipped horizontally.
    pub flip: bool,
}

impl Augmentation {
    /// D2HU-Net's recipe: any rotation, a flip, and up to a quarter larger.
    pub const FREE: Self = Self { rotation: PI, enlargement: 0.25, flip: true };
    /// For classes that are told apart by their side, which a flip or a half turn would swap.
    pub const UPRIGHT: Self = Self { rotation: PI / 6.0, enlargement: 0.25, flip: false };

    /// One sample's distortion.
    pub fn draw(&self, random: &mut impl Rng) -> Distortion {
        let [turn, zoom, flip]: [f32; 3] = random.random();
        let (sin, cos) = (self.rotation * (2.0 * turn - 1.0)).sin_cos();
        let scale = 1.0 / (1.0 + self.enlargement * zoom);
        let sign = if self.flip && flip < 0.5 { -1.0 } else { 1.0 };
        Distortion {
            affine: [sign * scale * cos, -scale * sin, 0.0, sign * scale * sin, scale * cos, 0.0],
            ..Distortion::NONE
        }
    }
}
