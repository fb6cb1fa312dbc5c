//! Draws the random augmentation of each training sample. The device applies it.

use std::f32::consts::PI;

use nalgebra::{Matrix3, Rotation3};
use rand::{Rng, RngExt};
use serde::{Deserialize, Serialize};

use super::preprocessing::Preprocessing;
use crate::backend::Augmentation;
use crate::data::dataset::THICK;
use crate::data::voxels::Normalization;

/// How much training samples are changed.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Augment {
    /// The papers' rotation, flip and enlargement
    Paper,
    /// Also shrinking, shifts, shear and elastic bends
    Shape,
    /// Also brightness, contrast, gamma, colour, blur and noise
    Full,
}

/// How samples are augmented. Each further change is made to some of the samples only, so that many stay near the
/// images that the model will be given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Augmenter {
    /// The largest turn either way, in radians.
    pub rotation: f32,
    /// Whether half of the samples are flipped horizontally.
    pub flip: bool,
    /// The side of a sample in pixels, if shapes are changed.
    pub shape: Option<f32>,
    /// How far intensities are changed, from 0 to 1.
    pub intensity: f32,
    /// Whether the channels are colours, which may change against each other.
    pub colour: bool,
    /// For 3D patches that also change across slices: how many times thicker than wide a voxel is, and their slices.
    pub volume: Option<(f32, usize)>,
}

/// Things come out up to a quarter larger.
const ENLARGEMENT: f32 = 0.25;
/// The most that a sample is turned where it has an upright.
const UPRIGHT_ROTATION: f32 = PI / 6.0;
/// The most that a 3D patch is tilted out of its plane, about either axis.
const TILT: f32 = PI / 12.0;
/// CT's values are calibrated, and tell tissues apart.
const CT_INTENSITY: f32 = 0.3;

impl Augmenter {
    /// The augmentation of that kind which suits the data.
    pub fn new(kind: Augment, preprocessing: &Preprocessing) -> Self {
        // Only CT is windowed. In CT and MRI, the patients all lie the same way.
        let is_ct =
            preprocessing.normalization.iter().any(|rule| matches!(rule, Normalization::Fixed { window: Some(_), .. }));
        let is_scan = is_ct || preprocessing.normalization.contains(&Normalization::PerScan);
        // A flip or a half turn would also swap classes that are told apart by their side.
        let upright = !preprocessing.mirror || is_scan && kind != Augment::Paper;
        let anisotropy = preprocessing.sizing.anisotropy().filter(|_| kind != Augment::Paper);
        let side = (preprocessing.window().pixels() as f32).sqrt();
        let intensity = if is_ct { CT_INTENSITY } else { 1.0 };
        Self {
            rotation: if upright { UPRIGHT_ROTATION } else { PI },
            flip: preprocessing.mirror,
            shape: (kind != Augment::Paper).then_some(side),
            intensity: if kind == Augment::Full { intensity } else { 0.0 },
            colour: preprocessing.channels == 3 && !is_scan,
            // As in nnU-Net, thick slices are changed within their plane alone.
            volume: anisotropy.filter(|&own| own < THICK).map(|own| (own as f32, preprocessing.sizing.depth())),
        }
    }

    /// One sample's augmentation.
    pub fn draw(&self, random: &mut impl Rng) -> Augmentation {
        let [turn, zoom, flip]: [f32; 3] = random.random();
        let (sin, cos) = (self.rotation * (2.0 * turn - 1.0)).sin_cos();
        let scale = 1.0 / (1.0 + ENLARGEMENT * zoom);
        let sign = if self.flip && flip < 0.5 { -1.0 } else { 1.0 };
        let affine = [sign * scale * cos, -scale * sin, 0.0, sign * scale * sin, scale * cos, 0.0];
        let mut sample = Augmentation { affine, ..Augmentation::NONE };
        if let Some(side) = self.shape {
            change_shape(&mut sample, side, random);
        }
        if let Some((anisotropy, slices)) = self.volume {
            change_depth(&mut sample, anisotropy, slices, random);
        }
        if self.intensity > 0.0 {
            self.change_intensity(&mut sample, random);
        }
        sample
    }

    /// Values are normalized, so a shift counts standard deviations.
    fn change_intensity(&self, sample: &mut Augmentation, random: &mut impl Rng) {
        let [contrast, brightness, gamma] = [0.3, 0.3, 0.3].map(|most| sometimes(0.5, most * self.intensity, random));
        let tint = if self.colour && random.random_bool(0.5) { 0.1 * self.intensity } else { 0.0 };
        sample.gain.fill_with(|| (contrast + tint * signed(random)).exp());
        sample.shift.fill_with(|| brightness + tint * signed(random));
        sample.gamma = gamma.exp();
        sample.blur = sometimes(0.15, self.intensity, random).abs();
        sample.noise = sometimes(0.15, 0.15 * self.intensity, random).abs();
        sample.seed = random.random_range(0..1 << 24) as f32;
    }
}

fn change_shape(sample: &mut Augmentation, side: f32, random: &mut impl Rng) {
    let [a, b, _, c, d, _] = sample.affine;
    let (shrink, shear) = (sometimes(0.5, 0.3, random).abs().exp(), sometimes(0.5, 0.15, random));
    let [across, down] = [(); 2].map(|()| sometimes(0.5, 0.1 * side, random));
    sample.affine = [shrink * a, shrink * (b + shear * a), across, shrink * c, shrink * (d + shear * c), down];
    if random.random_bool(0.3) {
        sample.bend.as_flattened_mut().as_flattened_mut().fill_with(|| 0.15 * side * signed(random));
    }
}

/// Tilts a patch, shifts it across slices, and scales it there as it is scaled within them.
fn change_depth(augmentation: &mut Augmentation, anisotropy: f32, slices: usize, random: &mut impl Rng) {
    let [a, b, across, c, d, down] = augmentation.affine;
    let planar = Matrix3::new(a, b, 0.0, c, d, 0.0, 0.0, 0.0, (a * d - b * c).abs().sqrt() / anisotropy);
    let tilt = Rotation3::from_euler_angles(sometimes(0.5, TILT, random), sometimes(0.5, TILT, random), 0.0);
    let m = planar * tilt * Matrix3::from_diagonal(&[1.0, 1.0, anisotropy].into());
    augmentation.affine = [m.m11, m.m12, across, m.m21, m.m22, down];
    augmentation.depth = [m.m13, m.m23, m.m31, m.m32, m.m33, sometimes(0.5, 0.1 * slices as f32, random)];
}

fn signed(random: &mut impl Rng) -> f32 {
    random.random_range(-1.0..1.0)
}

/// With this `chance`, a value of up to `most` either way, and else 0.
fn sometimes(chance: f64, most: f32, random: &mut impl Rng) -> f32 {
    if random.random_bool(chance) { most * signed(random) } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::checkpoint::{BEST, Checkpoint};

    #[test]
    fn the_kind_of_data_decides_turns_and_intensities() {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/fixture").join(BEST);
        let photographs = Checkpoint::read(&fixture).unwrap().header.preprocessing;
        let of = |rule| Preprocessing { normalization: vec![rule; 3], ..photographs.clone() };
        let ct = of(Normalization::Fixed { mean: 40.0, std: 80.0, window: Some([-100.0, 300.0]) });
        let choices = |kind, preprocessing: &Preprocessing| {
            let Augmenter { rotation, intensity, colour, .. } = Augmenter::new(kind, preprocessing);
            (rotation.to_degrees().round(), intensity, colour)
        };
        assert_eq!(choices(Augment::Full, &photographs), (180.0, 1.0, true));
        assert_eq!(choices(Augment::Full, &of(Normalization::PerScan)), (30.0, 1.0, false));
        assert_eq!(choices(Augment::Full, &ct), (30.0, 0.3, false));
        assert_eq!(choices(Augment::Shape, &ct), (30.0, 0.0, false));
        assert_eq!(choices(Augment::Paper, &ct), (180.0, 0.0, false));
    }
}
