//! The training recipes, and the learning rate that follows from one.

use std::f64::consts::PI;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::history::History;
use super::timeline::Timeline;
use crate::data::{Augment, Ratios};
use crate::engine::Optimizer;
use crate::nets::{Architecture, Purpose};

/// A set of defaults. Every flag overrides it.
#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RecipeName {
    /// Muon with warm-up and decay, and a network, size, batch and length that suit the data and the time
    #[default]
    Default,
    /// Exactly the model's paper
    Paper,
}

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
    pub fn anneals(self) -> bool {
        matches!(self, Self::Cosine | Self::Linear)
    }
}

/// Which weights a run keeps and tests. One that validates by epochs and is stopped early keeps the best.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Keep {
    /// Those with the highest validation Dice
    Best,
    /// Those of the last step
    Last,
}

/// How long a run is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    Epochs(usize),
    Steps(usize),
}

/// What turns gradients into updates.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OptimizerName {
    /// Adam with L2 decay
    Adam,
    /// Muon for convolution kernels, and AdamW for the rest
    Muon,
}

/// A forward pass for every eight steps adds about 3% to them.
const STEPS_PER_CALIBRATION: usize = 8;
const CALIBRATION_BATCHES: RangeInclusive<usize> = 8..=32;

/// The default recipe's own rate was found for Muon and random weights. Adam and fine-tuning get at most this one.
pub const CAUTIOUS_RATE: f64 = 1e-3;

/// A cosine leaves its peak sooner than the default schedule does, and so has a higher one.
pub const COSINE_RATE: f64 = 3e-3;

const WARM_UP: f64 = 0.05;
const LINEAR_DECAY: f64 = 0.7;
const PLATEAU_EPOCHS: usize = 10;
const PLATEAU_CUT: f64 = 0.1;

/// How a network is trained.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub optimizer: OptimizerName,
    pub augment: Augment,
    /// Whether an average of the weights is what is validated and kept.
    pub average: bool,
    pub rate: f64,
    pub weight_decay: f64,
    pub schedule: Schedule,
    pub batch: usize,
    pub length: Length,
    /// Epochs between validations; the last step is validated too. Without it, each epoch or each twentieth is.
    pub validate_every: Option<usize>,
    pub keep: Keep,
    /// The side to which whole images are resized. Without one, the data decides.
    pub side: Option<usize>,
    pub ratios: Ratios,
}

const D2HU_PAPER: Recipe = Recipe {
    optimizer: OptimizerName::Adam,
    augment: Augment::Paper,
    average: false,
    rate: 3e-4,
    weight_decay: 1e-4,
    schedule: Schedule::Constant,
    batch: 16,
    length: Length::Epochs(200),
    validate_every: Some(5),
    keep: Keep::Best,
    side: Some(512),
    ratios: Ratios::new(7, 1, 2),
};

const DOUBLE_UNET_PLUS_PAPER: Recipe = Recipe {
    rate: 1e-4,
    weight_decay: 0.0,
    schedule: Schedule::Plateau,
    batch: 4,
    validate_every: Some(1),
    side: Some(256),
    ratios: Ratios::new(8, 1, 1),
    ..D2HU_PAPER
};

impl Recipe {
    pub fn new(name: RecipeName, architecture: Architecture) -> Self {
        let paper = match architecture {
            Architecture::D2hu(_) => D2HU_PAPER,
            Architecture::DoubleUnetPlus(_) => DOUBLE_UNET_PLUS_PAPER,
        };
        match name {
            RecipeName::Paper => paper,
            // One split for every network, so that their test scores can be compared. The planner sets the batch and length.
            RecipeName::Default => Self {
                optimizer: OptimizerName::Muon,
                augment: Augment::Full,
                rate: 2e-3,
                weight_decay: 1e-2,
                schedule: Schedule::Linear,
                validate_every: None,
                keep: Keep::Last,
                side: None,
                ratios: Ratios::default(),
                ..paper
            },
        }
    }

    pub fn optimizer(&self) -> Optimizer {
        match self.optimizer {
            OptimizerName::Adam => Optimizer::Adam { weight_decay: self.weight_decay },
            OptimizerName::Muon => Optimizer::Muon { weight_decay: self.weight_decay },
        }
    }

    pub fn purpose(&self) -> Purpose {
        if self.average { Purpose::TrainAveraging(self.optimizer()) } else { Purpose::Train(self.optimizer()) }
    }

    /// The batches from which averaged weights get their statistics before each validation.
    pub fn calibration_batches(timeline: &Timeline) -> usize {
        let affordable = timeline.validation_interval() / STEPS_PER_CALIBRATION;
        affordable.clamp(*CALIBRATION_BATCHES.start(), *CALIBRATION_BATCHES.end()).min(timeline.steps_per_epoch)
    }

    /// The rate of the step after `history` that completes the share `done` of the schedule.
    pub fn rate_at(&self, history: &History, done: f64) -> f64 {
        let warm = (done / WARM_UP).min(1.0);
        self.rate
            * match self.schedule {
                Schedule::Constant => 1.0,
                Schedule::Cosine => warm * (1.0 + (PI * done).cos()) / 2.0,
                Schedule::Linear => warm * ((1.0 - done) / LINEAR_DECAY).min(1.0),
                Schedule::Plateau => PLATEAU_CUT.powi(plateaus(history)),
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
            let recipe = Recipe { rate: 1.0, schedule, ..D2HU_PAPER };
            let rates = [0.025, 0.25, 0.65, 1.0].map(|done| recipe.rate_at(&History::default(), done));
            assert!(rates.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-6), "{rates:?}");
        }
    }

    #[test]
    fn the_rate_falls_after_each_ten_epochs_without_a_better_loss() {
        let recipe = Recipe { rate: 1.0, ..DOUBLE_UNET_PLUS_PAPER };
        let rate = |flat: usize| {
            recipe.rate_at(&History::of(&[vec![Some(2.0), Some(1.0)], vec![Some(1.0); flat]].concat()), 0.5)
        };
        assert_eq!([9, 10, 19, 20].map(rate), [1.0, 0.1, 0.1, 0.1 * 0.1]);
    }
}
