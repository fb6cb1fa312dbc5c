//! From options to a job: the data is read, the split made, and every default decided. Nothing is trained here.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};

use super::folder::{DEMO_DATA, RunFolder};
use super::model_options::{ModelOptions, describe, spelling};
use super::page::Page;
use super::planner::{Plan, Planner};
use super::recipe::{Length, Recipe};
use super::splits;
use super::start::Start;
use super::{Options, Team, timeline};
use crate::backend::Device;
use crate::checkpoint::{Checkpoint, LAST};
use crate::data::{Augmenter, Dataset, Preprocessing, Sampler, Size, Split, write_demo};
use crate::messages::{Usage, usage};
use crate::nets::{Architecture, BatchShape, Network};
use crate::predict::Workload;

/// A planned batch leaves a small dataset at least this many steps an epoch, where those are counted.
const LEAST_STEPS: usize = 8;

/// All that the models of one `d2hu train` share.
pub struct Job {
    /// With every default spelled out.
    pub options: Options,
    pub recipe: Recipe,
    pub architecture: Architecture,
    pub start: Start,
    pub device: Device,
    pub team: Team,
    /// Where the dataset is.
    pub data: PathBuf,
    pub dataset: Dataset,
    /// One, or one for each fold that is to be trained.
    pub splits: Vec<Split>,
    pub deadline: Option<Instant>,
    /// Whether the steps are still to be fitted to the deadline.
    pub is_fitted: bool,
}

impl Job {
    /// `stored` holds the settings of the run that is resumed.
    pub fn new(mut options: Options, stored: Option<&Options>, folder: &RunFolder, team: Team) -> Result<Self> {
        let deadline = options.time_limit.and_then(|limit| Instant::now().checked_add(limit));
        let device = team.device(options.device)?;
        for path in [&mut options.data, &mut options.init, &mut options.encoder_weights, &mut options.split]
            .into_iter()
            .flatten()
        {
            *path = path.canonicalize().unwrap_or_else(|_| path.clone());
            let remedy = "config.toml cannot hold it, so rename that folder";
            ensure!(path.to_str().is_some(), "the path {} is not UTF-8; {remedy}", path.display());
        }
        if let Some(&own) = options.fold.and_then(|fold| options.pacing.get(fold - 1)) {
            options.record_pacing(vec![own]);
        }
        // A run that has weights of its own goes on even if those that it started from are gone.
        let trains_one = options.folds.is_none() || options.fold.is_some();
        let (start, base) = if trains_one
            && folder.file(LAST).exists()
            && (options.init.is_some() || options.encoder_weights.is_some())
        {
            let own = Checkpoint::read(&folder.file(LAST))?.header.network.architecture;
            (Start::Random, options.network.architecture(own)?)
        } else {
            Start::load(&options)?
        };
        // What no data could make possible is refused before the data is read, which can take minutes.
        base.check().map_err(|error| Usage(error.to_string()))?;
        let Size { width, height } = options.reading.size.unwrap_or(Size::square(1)).padded(base.multiple());
        let least = BatchShape { batch: options.batch.map_or(1, usize::from), height, width };
        Network { channels: 1, classes: 1, architecture: base }
            .check(least)
            .map_err(|error| Usage(error.to_string()))?;
        options.batch.map_or(Ok(()), |batch| team.check_batch(batch.get()))?;

        let data = options.data.clone().unwrap_or_else(|| folder.file(DEMO_DATA));
        prepare_folder(&data, &options, folder)?;
        let planner = Planner { options: &options, base, device: &device, deadline, announces: stored.is_none() };
        let (dataset, Plan { architecture, batch, length, test_mirror, .. }) = planner.open(&data)?;
        let recipe = Recipe { batch, length, ..options.recipe_for(architecture) };
        let (is_fitted, batch_adapts) = (planner.fits_steps(), options.batch.is_none() && planner.is_free());
        (options.network, options.reading) = (ModelOptions::of(architecture), dataset.resolved_options());
        if stored.is_none() {
            dataset.check_alike()?;
        }
        let splits = splits::choose(&options, recipe.ratios, &dataset, folder.path())?;

        let mut job =
            Self { options, recipe, architecture, start, device, team, data, dataset, splits, deadline, is_fitted };
        let preprocessing = job.start.preprocessing(&job.dataset, &job.splits[0])?;
        let may_mirror = preprocessing.mirror || job.options.test_mirror != Some(true);
        usage(may_mirror, "mirroring could swap this dataset's left and right classes; give --test-mirror false")?;
        job.options.test_mirror = Some(test_mirror && preprocessing.mirror);
        let fitting = batch_adapts.then(|| job.fitting_batch(&preprocessing)).transpose()?;
        job.recipe.batch = fitting.map_or(batch, |fitting| fitting.max(1));
        // Before version 3, --steps was rounded up to epochs, and the command that began such a run must still resume it.
        if let (Some(Options { version: Some(..3), epochs: Some(epochs), .. }), Length::Steps(steps)) = (stored, length)
            && steps.div_ceil(job.sampler(&job.splits[0], &preprocessing)?.steps_per_epoch()) == epochs.get()
        {
            job.recipe.length = Length::Epochs(epochs.get());
        }
        job.options.record(&job.recipe);
        if let Length::Steps(steps) = length
            && is_fitted
        {
            job.options.record_pacing(vec![timeline::even(steps); job.splits.len()]);
        }
        stored.map_or(Ok(()), |stored| job.options.check_continues(stored))?;
        // A batch that has been seen to fit is not placed again, since that takes a good part of the start.
        if fitting.is_none_or(|fitting| fitting < job.device.rank().count) {
            job.workload(job.network(&preprocessing), &preprocessing).blueprint(job.recipe.batch)?;
        }
        job.team.check_batch(job.recipe.batch)?;
        Ok(job)
    }

    pub fn seed(&self) -> u64 {
        self.options.seed.unwrap_or(0)
    }

    pub fn network(&self, preprocessing: &Preprocessing) -> Network {
        Network {
            channels: preprocessing.channels,
            classes: preprocessing.classes.count(),
            architecture: self.architecture,
        }
    }

    pub fn workload(&self, network: Network, preprocessing: &Preprocessing) -> Workload<'_> {
        Workload {
            network,
            window: preprocessing.window(),
            purpose: self.recipe.purpose(),
            device: &self.device,
            memory: self.options.memory.map(|size| size.0),
        }
    }

    /// A report with the facts that hold for every fold.
    pub fn page(&self, options: &Options) -> Result<Page> {
        let Recipe { optimizer, rate, weight_decay, schedule, batch, average, .. } = self.recipe;
        let data = options.data_name();
        let fold = options.fold.map_or(String::new(), |fold| format!(", fold {fold}"));
        let (name, schedule) = (spelling(&options.recipe.unwrap_or_default()), spelling(&schedule));
        let average = if average { ", weights averaged" } else { "" };
        let recipe =
            format!("{name}: {optimizer:?} at {rate} ({schedule}), decay {weight_decay}, batch {batch}{average}");
        let facts =
            vec![("device", self.device.to_string()), ("network", describe(self.architecture)), ("recipe", recipe)];
        Ok(Page { title: format!("Training on {data}{fold}"), facts, config: options.to_toml()?, results: None })
    }

    pub fn sampler(&self, split: &Split, preprocessing: &Preprocessing) -> Result<Sampler> {
        let mut sampler = Sampler::new(&self.dataset, &split.train, preprocessing, self.recipe.batch)?;
        sampler.augmenter = Augmenter::new(self.recipe.augment, preprocessing);
        sampler.samples = self.device.samples(self.recipe.batch);
        Ok(sampler)
    }

    /// The planned batch, or less if that leaves an epoch few steps or does not fit in memory. It may be 0.
    fn fitting_batch(&self, preprocessing: &Preprocessing) -> Result<usize> {
        let mut most = self.recipe.batch;
        if let Length::Epochs(_) = self.recipe.length {
            let samples = Sampler::new(&self.dataset, &self.splits[0].train, preprocessing, 1)?.steps_per_epoch();
            most = most.min((samples / LEAST_STEPS).max(2));
        }
        self.workload(self.network(preprocessing), preprocessing).largest_batch(most)
    }
}

/// Writes the demo's images, and refuses a run folder inside the dataset.
fn prepare_folder(path: &Path, options: &Options, folder: &RunFolder) -> Result<()> {
    if options.demo {
        write_demo(path)?;
    }
    let inside = |data: PathBuf| folder.path().canonicalize().is_ok_and(|run| run.starts_with(data));
    ensure!(
        !options.data.clone().is_some_and(inside),
        "{} lies inside the dataset, where nothing is written; choose another --out",
        folder.path().display()
    );
    Ok(())
}
