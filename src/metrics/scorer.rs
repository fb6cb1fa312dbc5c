//! Scores a set of cases, on as many threads as there are, and then summarizes them.

use std::sync::{Mutex, PoisonError};

use super::roc::Roc;
use super::{CaseScores, ClassName, DEFAULT_TOLERANCE, Evaluation, Lattice, VoxelSize, score_with};
use crate::data::{Classes, IGNORED, Mask};

/// The choices in scoring.
#[derive(clap::Args, Clone, Copy, Debug)]
#[command(about = None, long_about = None)]
pub struct ScoreOptions {
    /// The distance up to which surface Dice takes two surfaces to agree, in mm or pixels
    #[arg(long, value_name = "DISTANCE", default_value_t = DEFAULT_TOLERANCE, value_parser = distance)]
    pub tolerance: f64,
    /// Also give clDice, the overlap of centre lines, for vessels and other tubes
    #[arg(long = "cldice")]
    pub cl_dice: bool,
}

fn distance(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0).ok_or("it must be 0 or more")
}

impl Default for ScoreOptions {
    fn default() -> Self {
        Self { tolerance: DEFAULT_TOLERANCE, cl_dice: false }
    }
}

/// Scores masks of one set of classes.
pub struct Scorer {
    classes: Vec<ClassName>,
    options: ScoreOptions,
    /// For each class, over every case that had probabilities.
    pooled: Mutex<Vec<Option<Roc>>>,
}

impl Scorer {
    pub fn new(classes: &Classes, options: ScoreOptions) -> Self {
        Self { classes: ClassName::all(classes), options, pooled: Mutex::new(vec![None; classes.count()]) }
    }

    /// Scores a mask that lies on the grid of `truth`.
    pub fn score(&self, name: &str, predicted: &Mask, truth: &Mask) -> CaseScores {
        let (predicted, truth) = (predicted.evened(), truth.evened());
        let lattice = Lattice::of(&truth.grid);
        CaseScores {
            name: name.to_owned(),
            unit: if truth.grid.spacing.is_some() { "mm" } else { "px" },
            voxel: VoxelSize::of(&truth.grid),
            voxels: truth.classes.iter().filter(|&&class| class != IGNORED).count() as u64,
            classes: score_with(&predicted.classes, &truth.classes, lattice, self.classes.len(), self.options),
        }
    }

    /// Adds the AUC of the class at `index` to `case`. `probabilities` lie as `truth` does, and 65535 stands for 1.
    pub fn add_auc(&self, case: &mut CaseScores, index: usize, probabilities: &[u16], truth: &Mask) {
        let roc = Roc::of(probabilities, &truth.classes, index as u8 + 1);
        if let Some(scores) = &mut case.classes[index] {
            scores.metrics.auc = roc.area();
        }
        self.pooled.lock().unwrap_or_else(PoisonError::into_inner)[index].get_or_insert_default().add(&roc);
    }

    /// Summarizes `cases`, which are all that this has scored.
    pub fn finish(self, cases: &[CaseScores]) -> Evaluation {
        let mut evaluation = Evaluation::new(cases, &self.classes, self.options.tolerance);
        let pooled = self.pooled.into_inner().unwrap_or_else(PoisonError::into_inner);
        for (class, roc) in evaluation.classes.iter_mut().zip(&pooled) {
            class.summary.pooled_auc = roc.as_ref().and_then(Roc::area);
        }
        let mut all = Roc::default();
        pooled.iter().flatten().for_each(|roc| all.add(roc));
        evaluation.overall.pooled_auc = all.area();
        evaluation
    }
}
