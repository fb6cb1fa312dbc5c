//! Chooses a model's post-processing on its validation cases.

use anyhow::Result;

use super::{Postprocessing, Predictor, test};
use crate::data::{Dataset, Mask, Prediction};
use crate::metrics::{Lattice, Lesions, Overlap, deviation, mean};

const THRESHOLDS: [f64; 4] = [0.3, 0.4, 0.6, 0.7];
const MIN_SIZES: [usize; 4] = [10, 30, 100, 300];
/// With fewer cases, no gain can be told from chance.
const LEAST_CASES: usize = 8;
/// A gain in mean Dice is clear if it is this large, and this many standard errors. That allows for trying nine.
const LEAST_GAIN: f64 = 0.003;
const STANDARD_ERRORS: f64 = 2.5;

/// How one post-processing did on one case.
#[derive(Clone, Copy)]
struct Trial {
    /// The mean over all classes, in which one that is rightly absent counts as 1.
    dice: f64,
    detected_lesions: usize,
}

impl Trial {
    fn new(found: &Mask, truth: &Mask, classes: usize) -> Self {
        let overlaps = Overlap::count(&found.classes, &truth.classes, classes);
        let lesions = Lesions::count(&found.classes, &truth.classes, Lattice::of(&truth.grid).shape, classes);
        Self {
            dice: mean(overlaps.iter().map(|overlap| overlap.dice().unwrap_or(1.0))).unwrap_or(1.0),
            detected_lesions: lesions.iter().map(|own| own.detected).sum(),
        }
    }
}

impl Predictor<'_> {
    /// Tries other thresholds, least sizes and the largest component on `cases`, one change at a time. Returns the one
    /// that raises Dice most, with its gain, if that is clear and no lesion is lost for it.
    pub fn tune(&mut self, dataset: &Dataset, cases: &[usize]) -> Result<Option<(Postprocessing, f64)>> {
        if cases.len() < LEAST_CASES {
            return Ok(None);
        }
        let (plain, classes) = (Postprocessing::default(), dataset.classes().count());
        let probabilities = test::probabilities_fit(dataset, cases, classes);
        let mut candidates = vec![plain];
        candidates.extend(MIN_SIZES.map(|min_size| Postprocessing { min_size, ..plain }));
        candidates.push(Postprocessing { largest_component: true, ..plain });
        candidates.extend(
            THRESHOLDS.iter().filter(|_| probabilities).map(|&threshold| Postprocessing { threshold, ..plain }),
        );

        let try_all = |_, prediction: Prediction, truth: Mask| {
            let trial = |candidate: &Postprocessing| {
                let mut found = prediction.mask.clone();
                if candidate.threshold != plain.threshold {
                    apply_threshold(&mut found, &prediction.probabilities, candidate.threshold);
                }
                candidate.remove_components(&mut found);
                Trial::new(&found, &truth, classes)
            };
            Ok(Vec::from_iter(candidates.iter().map(trial)))
        };
        let own = std::mem::take(&mut self.postprocessing);
        let trials = self.each(dataset, cases, None, probabilities, try_all);
        self.postprocessing = own;
        Ok(clearly_best(&trials?).map(|(index, gain)| (candidates[index], gain)))
    }
}

fn apply_threshold(mask: &mut Mask, probabilities: &[Vec<u16>], threshold: f64) {
    let mut best = vec![(threshold * 65535.0) as u16; mask.classes.len()];
    mask.classes.fill(0);
    for (map, class) in probabilities.iter().zip(1..=u8::MAX) {
        for ((best, chosen), &own) in best.iter_mut().zip(&mut mask.classes).zip(map) {
            (*best, *chosen) = if own > *best { (own, class) } else { (*best, *chosen) };
        }
    }
}

/// `trials` has each case's results, of which the first is that without post-processing.
fn clearly_best(trials: &[Vec<Trial>]) -> Option<(usize, f64)> {
    let gain = |index: usize| {
        let gains = trials.iter().map(|case| case[index].dice - case[0].dice);
        let (gain, error) = (mean(gains.clone())?, deviation(gains)? / (trials.len() as f64).sqrt());
        let loses_none = trials.iter().all(|case| case[index].detected_lesions >= case[0].detected_lesions);
        (loses_none && gain >= LEAST_GAIN.max(STANDARD_ERRORS * error)).then_some((index, gain))
    };
    // Of equals, the first and mildest.
    (1..trials.first()?.len()).rev().filter_map(gain).max_by(|a, b| a.1.total_cmp(&b.1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_gain_that_loses_no_lesion_is_kept() {
        type Candidate = fn(usize) -> (f64, usize);
        let choose = |candidates: &[Candidate]| {
            let trial = |(dice, detected_lesions)| Trial { dice, detected_lesions };
            let case =
                |case| [trial((0.5, 2))].into_iter().chain(candidates.iter().map(|own| trial(own(case)))).collect();
            clearly_best(&Vec::from_iter((0..10).map(case))).map(|best| best.0)
        };
        let steady = |case| (0.51 + 0.001 * case as f64, 2);
        let tiny = |_| (0.501, 2);
        let lucky_once = |case| (if case == 0 { 1.0 } else { 0.5 }, 2);
        let loses_one = |case| (0.9, if case == 0 { 1 } else { 2 });
        assert_eq!(choose(&[tiny, lucky_once, loses_one]), None);
        assert_eq!(choose(&[tiny, lucky_once, steady, loses_one, steady]), Some(3));
    }
}
