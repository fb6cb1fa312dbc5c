//! Every setting of a run. The same names are the flags of `d2hu train` and the keys of `config.toml`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use humantime_serde::re::humantime::parse_duration;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Backbone, Keep, Length, ModelName, ModelOptions, OptimizerName, RecipeName};
use crate::backend::DeviceChoice;
use crate::data::{Augment, DataOptions, Fit, Plane};
use crate::merge::merge;
use crate::messages::usage;
use crate::nets::Architecture;
use crate::train::Schedule;
use crate::train::timeline::{PARTS, Pacing};

/// Raise this when a key changes its meaning, and keep reading every older version.
pub const VERSION: u32 = 3;

/// What `--resume` may change: these decide when training ends and where things are, not what a step does.
const ADJUSTABLE: [&str; 10] =
    ["memory", "epochs", "steps", "pacing", "patience", "time-limit", "save-every", "device", "data", "split"];

/// The settings of a run. Whatever is left unset comes from the recipe or from the data.
#[derive(clap::Args, Clone, Debug, Default, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Options {
    /// The format of the file that these were read from.
    #[arg(skip)]
    pub version: Option<u32>,
    /// A folder of scans and masks, or a CSV file that lists them
    pub data: Option<PathBuf>,
    /// Train a small network on synthetic images, in place of DATA
    #[arg(long, conflicts_with = "data")]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub demo: bool,
    /// auto, cpu, cuda, cuda:N, or to train on several GPUs, cuda:0,1,2,3 [default: auto]
    #[arg(long)]
    pub device: Option<DeviceChoice>,
    /// The most device memory to take, such as 7GiB. Less than a step needs makes it slower, and changes no result
    /// [default: what is free]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<ByteSize>,
    /// The defaults for everything else [default: default]
    #[arg(long, help_heading = "Training")]
    pub recipe: Option<RecipeName>,
    /// The length of the run in passes over the training cases [default: from the recipe]
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub epochs: Option<NonZeroUsize>,
    /// The length of the run in steps [default: what fits the time]
    #[arg(long, value_name = "N", help_heading = "Training", conflicts_with = "epochs")]
    pub steps: Option<NonZeroUsize>,
    /// For each fold of a run that was fitted to a time limit, the steps at which the twentieths of its schedule ended.
    #[arg(skip)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pacing: Vec<Pacing>,
    /// What turns gradients into updates [default: from the recipe]
    #[arg(long, help_heading = "Training")]
    pub optimizer: Option<OptimizerName>,
    /// How training samples are varied [default: from the recipe]
    #[arg(long, help_heading = "Training")]
    pub augment: Option<Augment>,
    /// Validate and keep an average of the weights over the last steps [default: in the default recipe, with
    /// --patience or a --schedule that does not end at 0]
    #[arg(long, value_name = "BOOL", help_heading = "Training")]
    pub average: Option<bool>,
    /// The weights that a finished run keeps [default: last, or best in a paper's recipe and wherever --average is on by default]
    #[arg(long, help_heading = "Training")]
    pub keep: Option<Keep>,
    /// Images in a step [default: planned]
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub batch: Option<NonZeroUsize>,
    /// The highest learning rate [default: from the recipe]
    #[arg(long, visible_alias = "lr", help_heading = "Training")]
    pub rate: Option<f64>,
    /// How the rate changes [default: from the recipe]
    #[arg(long, help_heading = "Training")]
    pub schedule: Option<Schedule>,
    /// Adam's L2 decay, or with Muon, AdamW's [default: from the recipe]
    #[arg(long, value_name = "DECAY", help_heading = "Training")]
    pub weight_decay: Option<f64>,
    /// Decides the split, the first weights, the batches and their augmentation [default: 0]
    #[arg(long, value_name = "N", help_heading = "Training", value_parser = clap::value_parser!(u64).range(..=i64::MAX as u64))]
    pub seed: Option<u64>,
    /// Take the split from the split.csv of another run, whatever the seed
    #[arg(long, value_name = "FILE", help_heading = "Training")]
    pub split: Option<PathBuf>,
    /// The share of the cases to hold out for the test. With 0 and --folds, every case is cross-validated [default: 0.2]
    #[arg(long, value_name = "SHARE", help_heading = "Training", conflicts_with = "split")]
    pub test_share: Option<f64>,
    /// Epochs from one validation to the next [default: 1 with --epochs, and else 20 validations a run]
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub validate_every: Option<NonZeroUsize>,
    /// Stop once validation Dice has not risen for this many epochs
    #[arg(long, value_name = "EPOCHS", help_heading = "Training")]
    pub patience: Option<NonZeroUsize>,
    /// The time for the whole command, such as 5m or 2h. More buys a larger network, a finer resolution and more steps
    /// [default: a plan for ten minutes on two cores, or five on an H100]
    #[arg(long, value_name = "TIME", help_heading = "Training", value_parser = parse_duration)]
    #[serde(with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    pub time_limit: Option<Duration>,
    /// Test and predict with the mean of four mirrored views [default: where whole images go through a planned network]
    #[arg(long, value_name = "BOOL", help_heading = "Training")]
    pub test_mirror: Option<bool>,
    /// Try other thresholds and the removal of components on the validation cases, and keep what clearly helps
    /// [default: in the default recipe]
    #[arg(long, value_name = "BOOL", help_heading = "Training")]
    pub postprocess: Option<bool>,
    /// The least time between two writes of last.safetensors [default: 1m]
    #[arg(long, value_name = "TIME", help_heading = "Training", value_parser = parse_duration)]
    #[serde(with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    pub save_every: Option<Duration>,
    /// Cross-validate: train this many models, and test their ensemble
    #[arg(long, value_name = "N", help_heading = "Training")]
    pub folds: Option<usize>,
    /// Train only this one of the folds, counted from 1
    #[arg(long, value_name = "K", help_heading = "Training")]
    pub fold: Option<usize>,
    /// Fine-tune: start from the weights of a run or checkpoint, which may have other classes
    #[arg(long, value_name = "RUN", help_heading = "Training")]
    pub init: Option<PathBuf>,
    /// Start DoubleU-NetPlus's encoder from timm weights: a safetensors file, or a Hugging Face name such as
    /// timm/efficientnet_b0.ra_in1k
    #[arg(long, value_name = "FILE|NAME", help_heading = "Training")]
    pub encoder_weights: Option<PathBuf>,
    /// Which network.
    #[command(flatten)]
    #[serde(flatten)]
    pub network: ModelOptions,
    /// How the data is read.
    #[command(flatten)]
    #[serde(flatten)]
    pub reading: DataOptions,
}

impl Options {
    /// Reads a `config.toml`. Its relative paths start at its own folder.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let mut options: Self = toml::from_str(&std::fs::read_to_string(path)?)?;
            let is_known = options.version.is_none_or(|version| (2..=VERSION).contains(&version));
            ensure!(is_known, "this release reads versions 2 to {VERSION}; a higher one needs a later release of d2hu");
            if options.version == Some(2) {
                options.keep_second_defaults();
            }
            if options.version.is_some() {
                // A run that names no channels began before files were joined by their names.
                options.reading.channels.get_or_insert_default();
                // And one that does not say was tested without post-processing.
                options.postprocess.get_or_insert(false);
            }
            // Steps that were edited by hand count.
            if options.pacing.first().map(|ends| ends[PARTS - 1]) != options.steps.map(usize::from) {
                options.pacing.clear();
            }
            ensure!(
                options.pacing.iter().all(|ends| ends[0] > 0 && ends.is_sorted()),
                "its pacing must rise from 1 on"
            );
            let folder = path.parent().unwrap_or(path);
            [&mut options.data, &mut options.init, &mut options.split]
                .into_iter()
                .flatten()
                .for_each(|own| *own = folder.join(&own));
            options
                .encoder_weights
                .iter_mut()
                .filter(|own| folder.join(own).exists())
                .for_each(|own| *own = folder.join(&own));
            Ok(options)
        };
        read().with_context(|| format!("cannot read the settings in {}", path.display()))
    }

    /// Spells out what the default recipe of version 2 had, and has changed since.
    pub(crate) fn keep_second_recipe(&mut self) {
        self.keep.get_or_insert(Keep::Best);
        if self.recipe != Some(RecipeName::Paper) {
            self.schedule.get_or_insert(Schedule::Cosine);
            self.augment.get_or_insert(Augment::Full);
        }
    }

    /// And for its runs, which had the papers' networks at full resolution, and a plane for each volume.
    fn keep_second_defaults(&mut self) {
        self.keep_second_recipe();
        if self.reading.fit == Some(Fit::Patches) {
            self.reading.downsample.get_or_insert(1.0);
        }
        self.reading.plane.get_or_insert(Plane::Coarsest);
        self.test_mirror.get_or_insert(false);
        if let Some(architecture) = self.network.model.and(self.network.architecture(Architecture::default()).ok()) {
            self.network = ModelOptions::of(architecture);
        }
    }

    /// The length, if these options give one.
    pub(crate) fn length(&self) -> Option<Length> {
        self.epochs.map(|epochs| Length::Epochs(epochs.get())).or(self.steps.map(|steps| Length::Steps(steps.get())))
    }

    /// Whether the run starts from weights that have been trained before.
    pub(crate) fn is_fine_tuning(&self) -> bool {
        self.init.is_some() || self.encoder_weights.is_some()
    }

    /// These options, with whatever they leave unset taken from `base`.
    pub fn or(self, base: Self) -> Result<Self> {
        self.over(base)
    }

    /// Merges two layers. A setting also replaces those of `base` that it contradicts.
    pub(super) fn over<Merged: DeserializeOwned>(&self, mut base: Self) -> Result<Merged> {
        if self.demo || self.data.is_some() {
            (base.demo, base.data) = (false, None);
        }
        if self.length().is_some() {
            (base.steps, base.epochs, base.pacing) = (None, None, Vec::new());
        }
        if self.reading.dimensions == Some(2) || self.network.model == Some(ModelName::DoubleUnetPlus) {
            (base.reading.dimensions, base.reading.depth, base.network.volume) = (None, None, None);
        }
        if self.reading.fit == Some(Fit::Resize) {
            base.reading.downsample = None;
        }
        if self.network.model.is_some() && base.network.model.is_some() && self.network.model != base.network.model {
            // Another model keeps only those of the old one's settings that it has too.
            let (model, old) = (self.network.model, base.network.architecture(Architecture::default())?);
            base.network = ModelOptions::of(ModelOptions { model, ..ModelOptions::default() }.architecture(old)?);
        }
        merge(self, &base)
    }

    /// With paths that mean the same from any folder.
    pub(crate) fn with_absolute_paths(mut self) -> Result<Self> {
        for path in [&mut self.data, &mut self.init, &mut self.encoder_weights, &mut self.split].into_iter().flatten() {
            *path = path.canonicalize().unwrap_or_else(|_| path.clone());
            let remedy = "config.toml cannot hold it, so rename that folder";
            ensure!(path.to_str().is_some(), "the path {} is not UTF-8; {remedy}", path.display());
        }
        Ok(self)
    }

    /// With a network and a length for `--demo` that two cores finish in well under a minute.
    pub(crate) fn with_demo_defaults(mut self) -> Result<Self> {
        if !self.demo {
            return Ok(self);
        }
        let (is_fine_tuning, network) = (self.is_fine_tuning(), &mut self.network);
        match network.model {
            _ if is_fine_tuning => {}
            Some(ModelName::Custom(_)) => {}
            Some(ModelName::DoubleUnetPlus) => network.backbone = network.backbone.or(Some(Backbone::B0)),
            _ => network.max_width = network.max_width.or(network.width).or(Some(32)),
        }
        self.or(Self { epochs: NonZeroUsize::new(6), batch: NonZeroUsize::new(4), ..Self::default() })
    }

    /// Refuses values and combinations that no run can have.
    pub(crate) fn check(&self) -> Result<()> {
        usage(self.demo != self.data.is_some(), "give a dataset's folder, or --demo to try synthetic images")?;
        usage(self.rate.is_none_or(|rate| rate.is_finite() && rate > 0.0), "--rate must be a number above 0")?;
        usage(
            self.weight_decay.is_none_or(|decay| decay.is_finite() && decay >= 0.0),
            "--weight-decay must be 0 or more",
        )?;
        usage(self.steps.and(self.epochs).is_none(), "give --steps or --epochs, not both")?;
        usage(self.folds.is_none_or(|folds| folds >= 2), "--folds must be 2 or more")?;
        usage(self.test_share.is_none_or(|share| (0.0..=0.9).contains(&share)), "--test-share must be from 0 to 0.9")?;
        let among_folds = self.fold.is_none_or(|fold| (1..=self.folds.unwrap_or(0)).contains(&fold));
        usage(among_folds, "--fold needs --folds, and must be from 1 to that number")?;
        usage(self.init.is_none() || self.encoder_weights.is_none(), "give --init or --encoder-weights, not both")
    }

    /// Refuses to resume the run that has the settings `stored` with any that would change its steps.
    pub(crate) fn check_continues(&self, stored: &Self) -> Result<()> {
        let changes = self.changes_from(stored, &ADJUSTABLE)?;
        let remedy = "leave that out, or start a new run from these weights with --init";
        usage(changes.is_empty(), format!("--resume cannot change {}; {remedy}", changes.join(", ")))
    }

    /// How these settings differ from `stored`, in words, apart from the keys in `exempt`.
    pub(crate) fn changes_from(&self, stored: &Self, exempt: &[&str]) -> Result<Vec<String>> {
        let (new, old) = (self.table()?, stored.table()?);
        let show = |value: Option<&toml::Value>| value.map_or("unset".to_owned(), toml::Value::to_string);
        let keys: std::collections::BTreeSet<&String> = new.keys().chain(old.keys()).collect();
        let changed = keys.into_iter().filter(|key| !exempt.contains(&key.as_str()) && new.get(*key) != old.get(*key));
        Ok(changed.map(|key| format!("{key} from {} to {}", show(old.get(key)), show(new.get(key)))).collect())
    }

    fn table(&self) -> Result<toml::Table> {
        Ok(toml::Table::try_from(Self { version: None, ..self.clone() })?)
    }
}
