//! The recipes: the layer of settings that lies under all others.

use serde::{Deserialize, Serialize};

use super::{Keep, OptimizerName, Options};
use crate::data::Ratios;
use crate::nets::Architecture;
use crate::train::Schedule;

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

/// The default recipe's own rate was found for Muon and random weights. Adam and fine-tuning get at most this one.
const CAUTIOUS_RATE: f64 = 1e-3;
/// A cosine leaves its peak sooner than the default schedule does, and so has a higher one.
const COSINE_RATE: f64 = 3e-3;

impl RecipeName {
    fn settings(self, architecture: Architecture) -> Options {
        let mut table = toml::toml! { seed = 0 device = "auto" test-mirror = false epochs = 200 };
        table.extend(match (self, architecture) {
            // The planner sets the batch and the length.
            (Self::Default, _) => toml::toml! {
                optimizer = "muon" rate = 0.002 weight-decay = 0.01 schedule = "linear" augment = "full" keep = "last"
                batch = 16
            },
            (Self::Paper, Architecture::DoubleUnetPlus(_)) => toml::toml! {
                optimizer = "adam" rate = 0.0001 weight-decay = 0.0 schedule = "plateau" augment = "paper" keep = "best"
                batch = 4 validate-every = 1 fit = "resize" size = 256
            },
            (Self::Paper, _) => toml::toml! {
                optimizer = "adam" rate = 0.0003 weight-decay = 0.0001 schedule = "constant" augment = "paper" keep = "best"
                batch = 16 validate-every = 5 fit = "resize" size = 512
            },
        });
        Options { recipe: Some(self), ..table.try_into().expect("the recipes are valid settings") }
    }

    /// The default recipe has one split for every network, so that their test scores can be compared.
    pub(super) fn ratios(self, architecture: Architecture) -> Ratios {
        match (self, architecture) {
            (Self::Default, _) => Ratios::default(),
            (Self::Paper, Architecture::DoubleUnetPlus(_)) => Ratios::new(8, 1, 1),
            (Self::Paper, _) => Ratios::new(7, 1, 2),
        }
    }
}

/// The recipe that `given` names, with the settings that must follow the optimizer and the schedule that it gives.
pub fn under(given: &Options, architecture: Architecture) -> Options {
    let name = given.recipe.unwrap_or_default();
    let (recipe, is_default) = (name.settings(architecture), name == RecipeName::Default);
    let is_muon = given.optimizer.or(recipe.optimizer) == Some(OptimizerName::Muon);
    let schedule = given.schedule.or(recipe.schedule);
    // An average gains only over weights that a high rate still shakes, and not once that has fallen to 0.
    let ends_high = !schedule.is_some_and(Schedule::anneals) || given.patience.is_some();
    let rate = if is_default && schedule == Some(Schedule::Cosine) { Some(COSINE_RATE) } else { recipe.rate };
    // The two kinds of decay differ a hundredfold, so each optimizer brings its own.
    let owner = if is_muon { RecipeName::Default } else { RecipeName::Paper };
    Options {
        rate: rate.map(|rate| if is_muon && !given.is_fine_tuning() { rate } else { rate.min(CAUTIOUS_RATE) }),
        weight_decay: owner.settings(architecture).weight_decay,
        postprocess: Some(is_default),
        average: Some(ends_high && is_default),
        keep: if ends_high { Some(Keep::Best) } else { recipe.keep },
        ..recipe
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::Config;

    fn config(settings: &str) -> Config {
        Config::new(&toml::from_str(settings).unwrap(), Architecture::default()).unwrap()
    }

    #[test]
    fn only_muon_from_random_weights_gets_the_high_rate() {
        let settings = [
            "",
            "schedule = 'cosine'",
            "optimizer = 'adam'",
            "init = 'run'",
            "encoder-weights = 'b0'",
            "recipe = 'paper'",
        ];
        assert_eq!(settings.map(|settings| config(settings).rate), [2e-3, 3e-3, 1e-3, 1e-3, 1e-3, 3e-4]);
    }

    #[test]
    fn weights_are_averaged_where_the_default_recipe_may_end_at_a_high_rate() {
        let settings = ["", "schedule = 'constant'", "patience = 5", "recipe = 'paper'\npatience = 5"];
        assert_eq!(settings.map(|settings| config(settings).average), [false, true, true, false]);
    }
}
