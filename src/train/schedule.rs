//! How the learning rate changes over a run.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

use super::history::History;

const WARM_UP: f64 = 0.05;
const LINEAR_DECAY: f64 = 0.7;
const PLATEAU_EPOCHS: usize = 10;
const PLATEAU_CUT: f64 = 0.1;

/// How the learning rate changes.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Schedule {
    /// Not at all
    Constant,
    /// Up over the first 5% of the run, and down along a cosine to 0 at its end
    Cosine,
    /// Up over the first 5% of the run, level until 30%, and straight down to 0 at its end
    Linear,
    /// Cut tenfold after 10 epochs without a better validation loss
    Plateau,
}

impl Schedule {
    /// Whether a whole run of it ends at a rate of 0.
    pub(super) fn anneals(self) -> bool {
        matches!(self, Self::Cosine | Self::Linear)
    }

    /// The share of the highest rate, for the step after `history` that completes the share `done` of the run.
    pub(super) fn factor(self, history: &History, done: f64) -> f64 {
        let warm = (done / WARM_UP).min(1.0);
        match self {
            Self::Constant => 1.0,
            Self::Cosine => warm * (1.0 + (PI * done).cos()) / 2.0,
            Self::Linear => warm * ((1.0 - done) / LINEAR_DECAY).min(1.0),
            Self::Plateau => PLATEAU_CUT.powi(plateaus(history)),
        }
    }
}

/// How often the validation loss has stood still for long enough. The count starts again after each cut.
fn plateaus(history: &History) -> i32 {
    let (mut lowest, mut since, mut cuts) = (f64::INFINITY, 0, 0);
    for (epoch, loss) in history.0.iter().filter_map(|epoch| Some((epoch.epoch, epoch.val_loss?))) {
        if loss < lowest {
            (lowest, since) = (loss, epoch);
        } else if epoch - since >= PLATEAU_EPOCHS {
            (cuts, since) = (cuts + 1, epoch);
        }
    }
    cuts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn annealing_schedules_warm_up_and_end_at_zero() {
        for (schedule, expected) in
            [(Schedule::Cosine, [0.499_229, 0.853_553, 0.273_005, 0.0]), (Schedule::Linear, [0.5, 1.0, 0.5, 0.0])]
        {
            let rates = [0.025, 0.25, 0.65, 1.0].map(|done| schedule.factor(&History::default(), done));
            assert!(rates.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-6), "{rates:?}");
        }
    }

    #[test]
    fn the_rate_falls_after_each_ten_epochs_without_a_better_loss() {
        let history = |flat: usize| History::of(&[vec![Some(2.0), Some(1.0)], vec![Some(1.0); flat]].concat());
        assert_eq!(
            [9, 10, 19, 20].map(|flat| Schedule::Plateau.factor(&history(flat), 0.5)),
            [1.0, 0.1, 0.1, 0.1 * 0.1]
        );
    }
}
