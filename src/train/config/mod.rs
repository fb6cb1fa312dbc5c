//! A run's settings. [`Options`] are a layer of them, from flags, a file or a recipe, and a [`Config`] is all layers merged.

mod model;
mod options;
mod recipe;

pub use model::{Backbone, ModelName, ModelOptions, Part, describe, spelling};
pub use options::Options;
pub use recipe::RecipeName;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::Schedule;
use super::timeline::{PARTS, Pacing};
use crate::backend::{Device, DeviceChoice};
use crate::data::{Augment, Augmenter, DataOptions, Dataset, Preprocessing, Ratios, Sampler};
use crate::engine::Optimizer;
use crate::messages::usage;
use crate::nets::{Architecture, NetworkSpec, Purpose};
use crate::workload::Workload;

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
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Length {
    /// Passes over the training cases.
    Epochs(usize),
    /// Updates of the weights.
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

/// The settings of a run with every default decided, as its `config.toml` holds them. [`Options`] explains each.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "`Options` has the same fields")]
#[non_exhaustive]
pub struct Config {
    pub data: Option<PathBuf>,
    #[serde(default)]
    pub demo: bool,
    pub device: DeviceChoice,
    pub memory: Option<ByteSize>,
    pub recipe: RecipeName,
    #[serde(flatten)]
    pub length: Length,
    #[serde(default)]
    pub(super) pacing: Vec<Pacing>,
    pub optimizer: OptimizerName,
    pub augment: Augment,
    pub average: bool,
    pub keep: Keep,
    pub batch: usize,
    pub rate: f64,
    pub schedule: Schedule,
    pub weight_decay: f64,
    pub seed: u64,
    pub split: Option<PathBuf>,
    pub test_share: Option<f64>,
    pub validate_every: Option<usize>,
    pub patience: Option<usize>,
    #[serde(default, with = "humantime_serde")]
    pub time_limit: Option<Duration>,
    pub test_mirror: bool,
    pub postprocess: bool,
    #[serde(default, with = "humantime_serde")]
    pub save_every: Option<Duration>,
    pub folds: Option<usize>,
    pub fold: Option<usize>,
    pub init: Option<PathBuf>,
    pub encoder_weights: Option<PathBuf>,
    #[serde(default)]
    pub architecture: Architecture,
    #[serde(flatten)]
    pub reading: DataOptions,
}

impl Config {
    /// `options` over their recipe, for a network that has been settled. The planner may still change it.
    pub(crate) fn new(options: &Options, architecture: Architecture) -> Result<Self> {
        let has_paper = !matches!(architecture, Architecture::Custom { .. });
        usage(has_paper || options.recipe != Some(RecipeName::Paper), "--recipe paper is for the papers' networks")?;
        Ok(Self { architecture, ..options.over(recipe::under(options, architecture))? })
    }

    /// The options that repeat this run, whatever later releases have as defaults.
    pub fn options(&self) -> Result<Options> {
        let mut table = toml::Table::try_from(self)?;
        table.remove("architecture");
        Ok(Options { network: ModelOptions::of(self.architecture), ..table.try_into()? })
    }

    /// The text of `config.toml`.
    pub(super) fn to_toml(&self) -> Result<String> {
        // A repeat of a run whose steps were fitted to a time limit must not be held to that limit.
        let time_limit = self.time_limit.filter(|_| self.pacing.is_empty());
        Ok(toml::to_string(&Options { version: Some(options::VERSION), time_limit, ..self.options()? })?)
    }

    /// Records the steps that were fitted to a time limit, for each fold.
    pub(super) fn set_pacing(&mut self, pacing: Vec<Pacing>) {
        (self.length, self.pacing) = (Length::Steps(pacing[0][PARTS - 1]), pacing);
    }

    /// That of one `fold`, counted from 1.
    pub(super) fn of_fold(&self, fold: usize) -> Self {
        let mut own = Self { fold: Some(fold), ..self.clone() };
        self.pacing.get(fold - 1).into_iter().for_each(|&ends| own.set_pacing(vec![ends]));
        own
    }

    /// What titles call the data.
    pub(crate) fn data_name(&self) -> String {
        let name = self.data.as_deref().and_then(Path::file_name);
        name.map_or("synthetic demo images".into(), |name| name.to_string_lossy().into())
    }

    pub(super) fn ratios(&self) -> Ratios {
        let usual = self.recipe.ratios(self.architecture);
        self.test_share.map_or(usual, |share| usual.with_test_share(share))
    }

    pub(crate) fn update_rule(&self) -> Optimizer {
        match self.optimizer {
            OptimizerName::Adam => Optimizer::Adam { weight_decay: self.weight_decay },
            OptimizerName::Muon => Optimizer::Muon { weight_decay: self.weight_decay },
        }
    }

    pub(crate) fn purpose(&self) -> Purpose {
        if self.average { Purpose::TrainAveraging(self.update_rule()) } else { Purpose::Train(self.update_rule()) }
    }

    pub(super) fn network(&self, preprocessing: &Preprocessing) -> NetworkSpec {
        let (channels, classes) = (preprocessing.channels, preprocessing.classes.count());
        NetworkSpec { channels, classes, architecture: self.architecture }
    }

    pub(crate) fn workload<'a>(&self, preprocessing: &Preprocessing, device: &'a Device) -> Workload<'a> {
        let (network, window) = (self.network(preprocessing), preprocessing.window());
        Workload {
            network,
            window,
            depth: preprocessing.sizing.depth(),
            purpose: self.purpose(),
            device,
            memory: self.memory.map(|size| size.0),
        }
    }

    /// The batches of `cases`, of which `device` gets its own samples.
    pub(super) fn sampler(
        &self,
        dataset: &Dataset,
        cases: &[usize],
        preprocessing: &Preprocessing,
        device: &Device,
    ) -> Result<Sampler> {
        let mut sampler = Sampler::new(dataset, cases, preprocessing, self.batch)?;
        sampler.augmenter = Augmenter::new(self.augment, preprocessing);
        sampler.samples = device.samples(self.batch);
        Ok(sampler)
    }
}
