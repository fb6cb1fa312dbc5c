//! What is measured on the validation cases while a model trains.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::distributed;
use crate::CancellationToken;
use crate::data::{Batch, Dataset, Sampler};
use crate::metrics::{Overlap, mean};
use crate::predict::{Member, Predictor};

/// Predicting a sample takes about a third of the time of training on it.
pub const INFERENCE_COST: f64 = 1.0 / 3.0;
/// What validations on the way may add to the steps between them.
const AFFORDABLE_SHARE: f64 = 0.04;
const LEAST_BATCHES: usize = 2;

/// The validation cases of a run.
#[derive(Clone, Copy)]
pub struct Validation<'a> {
    pub dataset: &'a Dataset,
    pub cases: &'a [usize],
    pub seed: u64,
    pub token: &'a CancellationToken,
    /// The batches that a validation on the way may take.
    pub affordable: usize,
    /// How many times that the whole cases take.
    pub excess: usize,
}

impl<'a> Validation<'a> {
    /// For a `member` that is validated after every `interval` steps.
    pub fn new(
        dataset: &'a Dataset,
        cases: &'a [usize],
        seed: u64,
        member: &Member,
        interval: usize,
        token: &'a CancellationToken,
    ) -> Result<Self> {
        let affordable = ((AFFORDABLE_SHARE * interval as f64 / INFERENCE_COST) as usize).max(LEAST_BATCHES);
        let windows = cases.iter().map(|&case| {
            dataset
                .slices(case, &member.preprocessing)
                .map(|own| Predictor::windows(own.size(), own.count(), &member.preprocessing.sizing))
        });
        let excess = windows.sum::<Result<usize>>()?.div_ceil(affordable.saturating_mul(member.batch));
        Ok(Self { dataset, cases, seed, token, affordable, excess })
    }

    /// Without any, a false positive would score 0 and a correct empty mask nothing, which ranks no weights.
    pub fn has_foreground(self) -> bool {
        self.cases.iter().any(|&case| self.dataset.has_foreground(case))
    }

    /// nnU-Net's pseudo Dice: each class's Dice over the same unwarped batches every time, and the mean of those.
    pub fn sampled_dice(self, member: &mut Member) -> Result<Option<f64>> {
        let (classes, pixels) = (
            member.preprocessing.classes.count(),
            member.preprocessing.sizing.depth() * member.preprocessing.window().pixels(),
        );
        let (sampler, mut batch) = (self.sampler(member, member.batch)?, Batch::default());
        let mut counts = Vec::new();
        for step in 0..self.affordable {
            self.token.check()?;
            sampler.fill(self.seed, 0, step, &mut batch)?;
            let logits = member.model.start_logits(&batch.images)?.wait()?;
            let found: Vec<u8> = logits.chunks(classes * pixels).flat_map(|own| argmax(own, pixels)).collect();
            counts.push(Overlap::count(&found, &batch.labels, classes));
        }
        Ok(mean((0..classes).filter_map(|class| counts.iter().map(|own| own[class]).sum::<Overlap>().dice())))
    }

    /// The training loss in inference mode, over the same unwarped whole batches every time.
    pub fn loss(self, member: &mut Member, whole_batch: usize) -> Result<Option<f64>> {
        let (sampler, mut batch) = (self.sampler(member, whole_batch)?, Batch::default());
        let losses = (0..sampler.steps_per_epoch()).map(|step| {
            self.token.check()?;
            sampler.fill(self.seed, 0, step, &mut batch)?;
            distributed::validation_loss(&mut member.model, member.batch, &batch)
        });
        Ok(mean(losses.collect::<Result<Vec<_>>>()?).filter(|loss| loss.is_finite()))
    }

    /// The seconds that scoring takes for each voxel, from as many of the cases as are scored in about `patience`.
    pub fn seconds_per_voxel(self, predictor: &mut Predictor, patience: Duration) -> Result<f64> {
        const GROWTH: usize = 4;
        let mut count = 1;
        loop {
            let (started, cases) = (Instant::now(), &self.cases[..count.min(self.cases.len())]);
            predictor.score(self.dataset, cases)?;
            if count >= self.cases.len() || started.elapsed() * GROWTH as u32 > patience {
                return Ok(started.elapsed().as_secs_f64() / voxels(self.dataset, cases) as f64);
            }
            count *= GROWTH;
        }
    }

    fn sampler(self, member: &Member, batch: usize) -> Result<Sampler> {
        Sampler::new(self.dataset, self.cases, &member.preprocessing, batch)
    }
}

pub fn voxels(dataset: &Dataset, cases: &[usize]) -> usize {
    cases.iter().map(|&case| dataset.cases()[case].grid.voxels()).sum()
}

/// Each pixel's class with the highest logit, or background where none is above 0.
fn argmax(logits: &[f32], pixels: usize) -> Vec<u8> {
    let (mut highest, mut classes) = (vec![0.0; pixels], vec![0; pixels]);
    for (plane, class) in logits.chunks(pixels).zip(1..) {
        for ((highest, chosen), &logit) in highest.iter_mut().zip(&mut classes).zip(plane) {
            (*highest, *chosen) = if logit > *highest { (logit, class) } else { (*highest, *chosen) };
        }
    }
    classes
}
