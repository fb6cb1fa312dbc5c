//! The area under the ROC curve, exactly, from histograms of 16-bit probabilities.

use crate::data::IGNORED;

/// For each probability, the number of voxels outside the class and inside it.
#[derive(Clone)]
pub struct Roc(Vec<[u64; 2]>);

impl Default for Roc {
    fn default() -> Self {
        Self(vec![[0; 2]; 1 << 16])
    }
}

impl Roc {
    pub fn of(probabilities: &[u16], truth: &[u8], class: u8) -> Self {
        assert_eq!(probabilities.len(), truth.len(), "maps of different sizes");
        let mut roc = Self::default();
        for (&probability, &label) in probabilities.iter().zip(truth).filter(|(_, label)| **label != IGNORED) {
            roc.0[usize::from(probability)][usize::from(label == class)] += 1;
        }
        roc
    }

    pub fn add(&mut self, other: &Self) {
        self.0.as_flattened_mut().iter_mut().zip(other.0.as_flattened()).for_each(|(sum, count)| *sum += count);
    }

    /// The chance that a voxel inside outranks one outside, with ties counted half. `None` without both kinds.
    pub fn area(&self) -> Option<f64> {
        let (mut negatives, mut positives, mut pairs) = (0.0, 0.0, 0.0);
        for &[outside, inside] in &self.0 {
            pairs += inside as f64 * (negatives + outside as f64 / 2.0);
            (negatives, positives) = (negatives + outside as f64, positives + inside as f64);
        }
        (negatives * positives > 0.0).then(|| pairs / (negatives * positives))
    }
}
