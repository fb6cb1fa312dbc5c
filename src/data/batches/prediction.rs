//! From the logits of each slice back to the scan's own grid.

use std::path::Path;

use anyhow::{Context, Result};

use crate::data::formats::write::{self, Values};
use crate::data::voxels::{Axes, Grid, Mask, Size};

/// A mask that is filled one slice at a time, so that a volume's logits are never all in memory.
pub struct Prediction {
    pub mask: Mask,
    /// If asked for: one map for each foreground class, laid out as the mask, where 65535 stands for 1.
    pub probabilities: Vec<Vec<u16>>,
    /// The logit above which a voxel gets a class. It starts at 0.
    pub threshold: f32,
    slicing: Axes,
    size: Size,
    classes: usize,
}

impl Prediction {
    pub(super) fn new(grid: &Grid, slicing: Axes, size: Size, classes: usize, probabilities: bool) -> Self {
        let probabilities = (0..if probabilities { classes } else { 0 }).map(|_| vec![0; grid.voxels()]).collect();
        Self {
            mask: Mask { grid: grid.clone(), classes: vec![0; grid.voxels()] },
            probabilities,
            threshold: 0.0,
            slicing,
            size,
            classes,
        }
    }

    /// Takes one slice's logits, `[class][y][x]` at [`Slices::size`](crate::data::Slices::size). They are resized
    /// bilinearly, and each voxel gets the class with the highest logit if that is above the threshold.
    pub fn set_slice(&mut self, index: usize, logits: &[f32]) {
        assert_eq!(logits.len(), self.classes * self.size.pixels(), "logits are [class][y][x] at the slices' size");
        let (axes, shape) = (self.slicing, self.mask.grid.shape);
        let [width, height, _] = axes.pick(shape);
        let mut resizer = Bilinear::new(self.size, Size { width, height });
        let (mut line, mut best, mut argmax) = (vec![0.0; width], vec![0.0f32; width], vec![0u8; width]);
        for y in 0..height {
            best.fill(self.threshold);
            argmax.fill(0);
            for (class, plane) in logits.chunks(self.size.pixels()).enumerate() {
                resizer.row(plane, y, &mut line);
                for ((best, chosen), &logit) in best.iter_mut().zip(&mut argmax).zip(&line) {
                    (*best, *chosen) = if logit > *best { (logit, class as u8 + 1) } else { (*best, *chosen) };
                }
                if let Some(map) = self.probabilities.get_mut(class) {
                    for (at, logit) in axes.row(shape, y, index).zip(&line) {
                        map[at] = (65535.0 / (1.0 + (-logit).exp()) + 0.5) as u16;
                    }
                }
            }
            axes.row(shape, y, index).zip(&argmax).for_each(|(at, &class)| self.mask.classes[at] = class);
        }
    }

    /// Writes `probabilities[index]`: as a 16-bit PNG, or as NIfTI whose values read from 0 to 1, by the ending of `path`.
    pub fn write_probabilities(&self, index: usize, path: &Path) -> Result<()> {
        write::write(path, &self.mask.grid, Values::Probabilities(&self.probabilities[index]))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Planes of logits at another size, as [`Prediction::set_slice`] resizes them.
pub(crate) fn resize_logits(logits: Vec<f32>, from: Size, to: Size) -> Vec<f32> {
    if from == to {
        return logits;
    }
    let (mut resizer, mut resized) = (Bilinear::new(from, to), vec![0.0; logits.len() / from.pixels() * to.pixels()]);
    for (plane, out) in logits.chunks(from.pixels()).zip(resized.chunks_mut(to.pixels())) {
        out.chunks_mut(to.width).enumerate().for_each(|(y, line)| resizer.row(plane, y, line));
    }
    resized
}

/// Resizes planes one row at a time.
struct Bilinear {
    rows: Vec<(usize, usize, f32)>,
    columns: Vec<(usize, usize, f32)>,
    /// A new row at the old width.
    between: Vec<f32>,
}

impl Bilinear {
    fn new(from: Size, to: Size) -> Self {
        Self { rows: taps(from.height, to.height), columns: taps(from.width, to.width), between: vec![0.0; from.width] }
    }

    fn row(&mut self, plane: &[f32], y: usize, out: &mut [f32]) {
        let lerp = |first: f32, second: f32, weight: f32| first * (1.0 - weight) + second * weight;
        let ((upper, lower, weight), width) = (self.rows[y], self.between.len());
        for ((value, &above), &below) in
            self.between.iter_mut().zip(&plane[upper * width..]).zip(&plane[lower * width..])
        {
            *value = lerp(above, below, weight);
        }
        for (value, &(left, right, weight)) in out.iter_mut().zip(&self.columns) {
            *value = lerp(self.between[left], self.between[right], weight);
        }
    }
}

/// For each new pixel, its two old neighbours and the second's weight: PyTorch's bilinear with `align_corners=False`.
fn taps(from: usize, to: usize) -> Vec<(usize, usize, f32)> {
    let tap = |at: usize| {
        let centre = ((at as f64 + 0.5) * from as f64 / to as f64 - 0.5).max(0.0);
        (centre as usize, (centre as usize + 1).min(from - 1), centre.fract() as f32)
    };
    (0..to).map(tap).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logits_are_resized_bilinearly_and_not_clamped() {
        let found =
            resize_logits(vec![-8.0, 4.0, 0.0, 4.0], Size { width: 2, height: 1 }, Size { width: 4, height: 1 });
        assert_eq!(found, [-8.0, -5.0, 1.0, 4.0, 0.0, 1.0, 3.0, 4.0]);
    }
}
