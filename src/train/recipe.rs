//! The training recipes, and the learning rate that follows from one.

use std::f64::consts::PI;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::history::History;
use crate::data::{Augment, Ratios};
use crate::engine::Optimizer;
use crate::nets::{Architecture, Purpose};

/// A set of defaults. Every flag overrides it.
#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RecipeName {
    /// Muon with warm-up and cosine decay, and a size, batch and length that suit the data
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
    /// Cut tenfold after 10 epochs without a better validation loss
    Plateau,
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

/// The default run sees this many pixels, within the range of steps, and passes over the data at least so often.
const RUN_PIXELS: usize = 1 << 33;
const RUN_STEPS: RangeInclusive<usize> = 2048..=8192;
const LEAST_EPOCHS: usize = 10;
/// A run whose length comes from its steps is validated about this often.
const VALIDATIONS: usize = 40;

/// A forward pass for every eight steps adds about 3% to them.
const STEPS_PER_CALIBRATION: usize = 8;
const CALIBRATION_BATCHES: RangeInclusive<usize> = 8..=32;

/// The default recipe's own rate was found for Muon and random weights. Adam and fine-tuning get at most this one.
pub const CAUTIOUS_RATE: f64 = 1e-3;

const WARM_UP: f64 = 0.05;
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
    /// Whether `batch` is only the most, to be lowered for little memory or few images.
    pub batch_adapts: bool,
    pub epochs: usize,
    /// Whether `epochs` and `validate_every` are to follow from a number of steps.
    pub length_adapts: bool,
    /// The last epoch is validated too.
    pub validate_every: usize,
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
    batch_adapts: false,
    epochs: 200,
    length_adapts: false,
    validate_every: 5,
    side: Some(512),
    ratios: Ratios::new(7, 1, 2),
};

const DOUBLE_UNET_PLUS_PAPER: Recipe = Recipe {
    rate: 1e-4,
    weight_decay: 0.0,
    schedule: Schedule::Plateau,
    batch: 4,
    validate_every: 1,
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
            // One split for every network, so that their test scores can be compared.
            RecipeName::Default => Self {
                optimizer: OptimizerName::Muon,
                augment: Augment::Full,
                rate: 3e-3,
                weight_decay: 1e-2,
                length_adapts: true,
                schedule: Schedule::Cosine,
                batch_adapts: true,
                validate_every: 1,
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
    pub fn calibration_batches(&self, steps_per_epoch: usize) -> usize {
        let affordable = self.validate_every.saturating_mul(steps_per_epoch) / STEPS_PER_CALIBRATION;
        affordable.clamp(*CALIBRATION_BATCHES.start(), *CALIBRATION_BATCHES.end()).min(steps_per_epoch)
    }

    /// The whole epochs that hold `steps`, or else the default number of steps for samples of `pixels`.
    pub fn epochs_for(&self, steps: Option<usize>, steps_per_epoch: usize, pixels: usize) -> usize {
        let suitable = (RUN_PIXELS / (self.batch * pixels)).clamp(*RUN_STEPS.start(), *RUN_STEPS.end());
        steps.unwrap_or(suitable.max(LEAST_EPOCHS * steps_per_epoch)).div_ceil(steps_per_epoch)
    }

    /// Epochs between validations, so that a run of many short epochs does not spend its time on them.
    pub fn suitable_validation(&self) -> usize {
        self.epochs.div_ceil(VALIDATIONS)
    }

    /// The rate of the step that completes `fraction` of the epoch after `history`.
    pub fn rate_at(&self, history: &History, fraction: f64) -> f64 {
        let done = (history.0.len() as f64 + fraction) / self.epochs as f64;
        self.rate
            * match self.schedule {
                Schedule::Constant => 1.0,
                Schedule::Cosine => (done / WARM_UP).min(1.0) * (1.0 + (PI * done).cos()) / 2.0,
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
    fn the_cosine_warms_up_and_ends_at_zero() {
        let recipe = Recipe { rate: 1.0, schedule: Schedule::Cosine, epochs: 10, ..D2HU_PAPER };
        let rates = [(0, 0.25), (4, 1.0), (9, 1.0)]
            .map(|(epochs, part)| recipe.rate_at(&History::of(&vec![None; epochs]), part));
        assert!(
            rates.iter().zip([0.499_229, 0.5, 0.0]).all(|(found, expected)| (found - expected).abs() < 1e-6),
            "{rates:?}"
        );
    }

    #[test]
    fn few_images_and_many_slices_both_get_a_sensible_run() {
        // 20 images in 10 steps, 700 in 43, and 30,000 slices in 1,875.
        let runs = [(10, 256), (43, 256), (43, 512), (1875, 512)];
        let epochs = runs.map(|(steps_per_epoch, side)| D2HU_PAPER.epochs_for(None, steps_per_epoch, side * side));
        assert_eq!(epochs, [820, 191, 48, 10]);
        assert_eq!(D2HU_PAPER.epochs_for(Some(100), 43, 256 * 256), 3);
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
