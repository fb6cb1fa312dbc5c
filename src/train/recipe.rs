//! The training recipes, and the learning rate that follows from one.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

use super::history::History;
use crate::data::Ratios;
use crate::engine::Optimizer;
use crate::nets::Architecture;

/// A set of defaults. Every flag overrides it.
#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RecipeName {
    /// The paper's optimizer with warm-up and cosine decay, a size from the data, and a batch that fits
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

const WARM_UP: f64 = 0.05;
const PLATEAU_EPOCHS: usize = 10;
const PLATEAU_CUT: f64 = 0.1;

/// How a network is trained. The optimizer is Adam with L2 decay.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub rate: f64,
    pub weight_decay: f64,
    pub schedule: Schedule,
    pub batch: usize,
    /// Whether `batch` is only the most, to be lowered for little memory or few images.
    pub batch_adapts: bool,
    pub epochs: usize,
    /// The last epoch is validated too.
    pub validate_every: usize,
    /// The side to which whole images are resized. Without one, the data decides.
    pub side: Option<usize>,
    pub ratios: Ratios,
}

const D2HU_PAPER: Recipe = Recipe {
    rate: 3e-4,
    weight_decay: 1e-4,
    schedule: Schedule::Constant,
    batch: 16,
    batch_adapts: false,
    epochs: 200,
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
                rate: 1e-3,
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
        Optimizer::Adam { weight_decay: self.weight_decay }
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
    fn the_rate_falls_after_each_ten_epochs_without_a_better_loss() {
        let recipe = Recipe { rate: 1.0, ..DOUBLE_UNET_PLUS_PAPER };
        let rate = |flat: usize| {
            recipe.rate_at(&History::of(&[vec![Some(2.0), Some(1.0)], vec![Some(1.0); flat]].concat()), 0.5)
        };
        assert_eq!([9, 10, 19, 20].map(rate), [1.0, 0.1, 0.1, 0.1 * 0.1]);
    }
}
