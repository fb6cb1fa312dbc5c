//! Keeps the worst cases and the best one while a set is scored, so that none has to be predicted twice.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use rayon::prelude::*;

use crate::data::{Classes, Dataset, IGNORED, Mask, Section};
use crate::metrics::CaseScores;
use crate::report::{Example, picture};

const WORST: usize = 10;
/// The longer side of a picture.
pub const SIDE: usize = 448;

/// From the worst to the best: by Dice, then by the number of wrong voxels, then by the case.
type Rank = (f64, i64, usize);

/// In the order of their ranks.
#[derive(Default)]
pub struct Gallery(Mutex<Vec<(Rank, Vec<Section>)>>);

impl Gallery {
    fn kept(&self) -> MutexGuard<'_, Vec<(Rank, Vec<Section>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn offer(&self, dataset: &Dataset, case: usize, scores: &CaseScores, found: &Mask, truth: &Mask) -> Result<()> {
        let Some(dice) = scores.dice() else { return Ok(()) };
        let errors: u64 = scores
            .classes
            .iter()
            .flatten()
            .map(|own| own.voxels.predicted + own.voxels.truth - 2 * own.voxels.both)
            .sum();
        let rank = (dice, -(errors as i64), case);
        let place = |kept: &[(Rank, _)]| {
            Some(kept.partition_point(|own| own.0 < rank)).filter(|&at| at < WORST || at == kept.len())
        };
        if place(&self.kept()).is_none() {
            return Ok(());
        }
        let wrong = found
            .classes
            .iter()
            .zip(&truth.classes)
            .map(|(&found, &truth)| u8::from(found != truth && truth != IGNORED));
        let wrong = Mask { grid: truth.grid.clone(), classes: wrong.collect() };
        let sections = dataset.sections(case, &[&wrong, truth], &[truth, found], SIDE, 3)?;
        let mut kept = self.kept();
        if let Some(at) = place(&kept) {
            kept.insert(at, (rank, sections));
        }
        if kept.len() > WORST + 1 {
            kept.remove(WORST);
        }
        Ok(())
    }

    pub fn finish(self, dataset: &Dataset, classes: &Classes) -> Result<Vec<Example>> {
        let example = |(at, ((dice, _, case), sections)): (usize, (Rank, Vec<Section>))| {
            let rank = if at < WORST { format!("worst-{:02}", at + 1) } else { "best".into() };
            let (name, png) = (dataset.cases()[case].name.clone(), picture::png(&sections, classes)?);
            Ok(Example { rank, name, dice, is_wide: sections.len() > 1, png })
        };
        let kept = std::mem::take(&mut *self.kept());
        kept.into_par_iter().enumerate().map(example).collect()
    }
}
