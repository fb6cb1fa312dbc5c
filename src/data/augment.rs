//! Draws the random distortion of each training sample. The device applies it.

use std::f32::consts::PI;

use rand::{Rng, RngExt};
use serde::{Deserialize, Serialize};

use super::intensity::Normalization;
use super::preprocessing::Preprocessing;
use crate::backend::Distortion;

/// How much training samples are changed.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Augment {
    /// The papers' rotation, flip and enlargement
    Paper,
    /// Also shrinking, shifts, shear and elastic bends
    Shape,
}

/// How samples are distorted. Each further change is made to some of the samples only, so that many stay near the
/// images that the model will be given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Augmentation {
    /// The largest turn either way, in radians.
    pub rotation: f32,
    /// Whether half of the samples are flipped horizontally.
    pub flip: bool,
    /// The side of a sample in pixels, if shapes are changed.
    pub shape: Option<f32>,
}

/// Things come out up to a quarter larger.
const ENLARGEMENT: f32 = 0.25;
/// The most that a sample is turned where it has an upright.
const UPRIGHT_ROTATION: f32 = PI / 6.0;

impl Augmentation {
    /// The augmentation of that kind which suits the data.
    pub fn new(kind: Augment, preprocessing: &Preprocessing) -> Self {
        // CT is windowed and MRI is normalized for each scan. Their patients all lie the same way.
        let is_scan =
            preprocessing.normalization.iter().any(|rule| !matches!(rule, Normalization::Fixed { window: None, .. }));
        // A flip or a half turn would also swap classes that are told apart by their side.
        let upright = !preprocessing.mirror || is_scan && kind != Augment::Paper;
        let side = (preprocessing.window().pixels() as f32).sqrt();
        let rotation = if upright { UPRIGHT_ROTATION } else { PI };
        Self { rotation, flip: preprocessing.mirror, shape: (kind == Augment::Shape).then_some(side) }
    }

    /// One sample's distortion.
    pub fn draw(&self, random: &mut impl Rng) -> Distortion {
        let [turn, zoom, flip]: [f32; 3] = random.random();
        let (sin, cos) = (self.rotation * (2.0 * turn - 1.0)).sin_cos();
        let scale = 1.0 / (1.0 + ENLARGEMENT * zoom);
        let sign = if self.flip && flip < 0.5 { -1.0 } else { 1.0 };
        let affine = [sign * scale * cos, -scale * sin, 0.0, sign * scale * sin, scale * cos, 0.0];
        let mut distortion = Distortion { affine, ..Distortion::NONE };
        if let Some(side) = self.shape {
            change_shape(&mut distortion, side, random);
        }
        distortion
    }
}

fn change_shape(distortion: &mut Distortion, side: f32, random: &mut impl Rng) {
    let [a, b, _, c, d, _] = distortion.affine;
    let (shrink, shear) = (sometimes(0.5, 0.3, random).abs().exp(), sometimes(0.5, 0.15, random));
    let [across, down] = [(); 2].map(|()| sometimes(0.5, 0.1 * side, random));
    distortion.affine = [shrink * a, shrink * (b + shear * a), across, shrink * c, shrink * (d + shear * c), down];
    if random.random_bool(0.3) {
        distortion.bend.as_flattened_mut().as_flattened_mut().fill_with(|| 0.15 * side * signed(random));
    }
}

fn signed(random: &mut impl Rng) -> f32 {
    random.random_range(-1.0..1.0)
}

/// With this `chance`, a value of up to `most` either way, and else 0.
fn sometimes(chance: f64, most: f32, random: &mut impl Rng) -> f32 {
    if random.random_bool(chance) { most * signed(random) } else { 0.0 }
}
