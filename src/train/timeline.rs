//! A run's steps: how far through its schedule each one is, and after which of them it logs and validates.

use super::{Config, Length};

/// A run that is counted in steps has this many parts. Each is an equal share of the schedule.
pub const PARTS: usize = 20;

/// The step at which each part ends. A run with a time limit sets each as it begins, by the time that is left.
pub type Pacing = [usize; PARTS];

/// Steps are counted from 1.
#[derive(Clone, Copy, Debug)]
pub struct Timeline {
    pub steps_per_epoch: usize,
    ends: Pacing,
    /// Whether the parts may differ in length.
    is_paced: bool,
    /// Where each epoch is logged in place of each part: the epochs between validations.
    validate_every: Option<usize>,
}

impl Timeline {
    pub fn new(config: &Config, steps_per_epoch: usize) -> Self {
        let pacing = config.pacing.first().copied();
        let (total, validate_every) = match config.length {
            Length::Epochs(epochs) => (epochs.saturating_mul(steps_per_epoch), config.validate_every.or(Some(1))),
            Length::Steps(steps) => (steps, config.validate_every),
        };
        Self { steps_per_epoch, ends: pacing.unwrap_or(even(total)), is_paced: pacing.is_some(), validate_every }
    }

    pub fn total(&self) -> usize {
        self.ends[PARTS - 1]
    }

    pub fn pacing(&self) -> Pacing {
        self.ends
    }

    pub fn logs_epochs(&self) -> bool {
        self.validate_every.is_some()
    }

    /// The epoch that `step` is in.
    pub fn epoch(&self, step: usize) -> usize {
        step.div_ceil(self.steps_per_epoch)
    }

    /// `epoch 3/10` or `step 400/2000`, by what is logged.
    pub fn place(&self, step: usize) -> String {
        if self.logs_epochs() {
            format!("epoch {}/{}", self.epoch(step), self.epoch(self.total()))
        } else {
            format!("step {step}/{}", self.total())
        }
    }

    /// The share of the schedule that is done after `step`.
    pub fn done(&self, step: usize) -> f64 {
        if !self.is_paced {
            return step as f64 / self.total() as f64;
        }
        let part = self.ends.partition_point(|&end| end < step);
        let start = part.checked_sub(1).map_or(0, |before| self.ends[before]);
        (part as f64 + (step - start) as f64 / (self.ends[part] - start) as f64) / PARTS as f64
    }

    /// The first step from `step` on that ends a part.
    pub fn part_end(&self, step: usize) -> usize {
        self.ends.into_iter().find(|&end| end >= step).unwrap_or(self.total())
    }

    /// The first step from `step` on that ends a row of the history.
    pub fn row_end(&self, step: usize) -> usize {
        if self.logs_epochs() {
            step.next_multiple_of(self.steps_per_epoch).min(self.total())
        } else {
            self.part_end(step)
        }
    }

    /// Whether the row that ends at `step` is validated.
    pub fn validates(&self, step: usize) -> bool {
        step == self.total() || self.validate_every.is_none_or(|every| self.epoch(step).is_multiple_of(every))
    }

    /// The steps between validations, at first.
    pub fn validation_interval(&self) -> usize {
        self.validate_every.map_or(self.ends[0], |every| every.saturating_mul(self.steps_per_epoch))
    }

    /// Shares `left` steps among the parts after the one that `step` ends. Earlier steps keep their place in the schedule.
    pub fn refit(&mut self, step: usize, left: usize) {
        let next = PARTS.min(self.ends.partition_point(|&end| end < step) + 1);
        // Rounded down, and with at least one step, the schedule's last part is never empty.
        let (count, left) = ((PARTS - next) as u128, left.max(1) as u128);
        for (end, number) in self.ends[next..].iter_mut().zip(1..) {
            *end = step.saturating_add((left * number / count) as usize);
        }
    }
}

/// Equal parts.
pub fn even(total: usize) -> Pacing {
    std::array::from_fn(|part| (total as u128 * (part as u128 + 1)).div_ceil(PARTS as u128) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timeline(length: Length, validate_every: Option<usize>, pacing: Option<Pacing>) -> Timeline {
        let base = Config::new(&Default::default(), Default::default()).unwrap();
        Timeline::new(&Config { length, validate_every, pacing: Vec::from_iter(pacing), ..base }, 30)
    }

    fn validations(timeline: Timeline) -> Vec<usize> {
        (1..=timeline.total()).filter(|&step| timeline.row_end(step) == step && timeline.validates(step)).collect()
    }

    #[test]
    fn steps_are_validated_twenty_times_unless_epochs_are_counted() {
        assert_eq!(validations(timeline(Length::Steps(40), None, None)), Vec::from_iter((2..=40).step_by(2)));
        assert_eq!(validations(timeline(Length::Steps(3), None, None)), [1, 2, 3]);
        assert_eq!(validations(timeline(Length::Steps(130), Some(2), None)), [60, 120, 130]);
        assert_eq!(validations(timeline(Length::Epochs(3), None, None)), [30, 60, 90]);
    }

    #[test]
    fn a_refit_changes_only_the_steps_to_come() {
        let mut paced = timeline(Length::Steps(200), None, Some(even(200)));
        paced.refit(100, 40);
        assert_eq!([5, 100, 102, 120, 140].map(|step| paced.done(step)), [0.025, 0.5, 0.525, 0.75, 1.0]);
        paced.refit(104, 0);
        assert_eq!((paced.total(), paced.done(104)), (105, 0.55));
        assert_eq!(paced.done(105), 1.0);
        // Parts that were left empty are taken up again.
        paced.refit(104, 9);
        assert_eq!((paced.total(), paced.done(104), paced.done(113)), (113, 0.55, 1.0));
    }
}
