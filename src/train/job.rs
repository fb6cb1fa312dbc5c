//! From options to a job: the data is read, the split made, and every default decided. Nothing is trained here.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::folder::{DEMO_DATA, RunFolder, SPLIT};
use super::meter::Pace;
use super::model_options::{ModelOptions, describe, spelling};
use super::page::Page;
use super::recipe::{Recipe, Schedule};
use super::start::Start;
use super::{Options, Team};
use crate::backend::Device;
use crate::checkpoint::{Checkpoint, LAST, fold_folder};
use crate::data::{Augmentation, Dataset, Plane, Preprocessing, Sampler, Size, Split, write_demo};
use crate::engine::Optimizer;
use crate::messages::{Usage, counted, say, usage};
use crate::nets::{Architecture, Network, Purpose};
use crate::predict::Workload;

/// An adaptive batch leaves a small dataset at least this many steps an epoch.
const LEAST_STEPS: usize = 8;
/// Predicting an image takes about a third of the time of training on it.
const INFERENCE_COST: f64 = 1.0 / 3.0;
/// A schedule that is fitted to a time limit aims at this share of it, since a few steps time a run only roughly.
const TIME_SHARE: f64 = 0.85;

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
        }
        // A run that has weights of its own goes on even if those that it started from are gone.
        let trains_one = options.folds.is_none() || options.fold.is_some();
        let (start, architecture) = if trains_one
            && folder.file(LAST).exists()
            && (options.init.is_some() || options.encoder_weights.is_some())
        {
            let own = Checkpoint::read(&folder.file(LAST))?.header.network.architecture;
            (Start::Random, options.network.architecture(own)?)
        } else {
            Start::load(&options)?
        };
        let recipe = options.recipe_for(architecture);
        // What no data could make possible is refused before the data is prepared, which can take minutes.
        team.check_batch(recipe.batch)?;
        architecture.check().map_err(|error| Usage(error.to_string()))?;
        let window = options.reading.size.unwrap_or(Size::square(1)).padded(architecture.multiple());
        let least = Network { channels: 1, classes: 1, architecture };
        Workload {
            network: least,
            memory: None,
            window,
            purpose: Purpose::Train(Optimizer::Adam { weight_decay: 0.0 }),
            device: &device,
        }
        .blueprint(1)?;
        let data = options.data.clone().unwrap_or_else(|| folder.file(DEMO_DATA));
        // A run whose settings name no plane began when each volume had its own, and goes on with the same slices.
        let mut stored = stored.cloned();
        let lacks_plane = stored.as_mut().filter(|stored| stored.reading.plane.is_none());
        options.reading.plane = options.reading.plane.or(lacks_plane.is_some().then_some(Plane::Coarsest));
        let dataset = open_dataset(&data, &options, &recipe, architecture, folder)?;
        (options.network, options.reading) = (ModelOptions::of(architecture), dataset.resolved_options());
        if let Some(stored) = lacks_plane {
            stored.reading.plane = options.reading.plane.filter(|&plane| plane == Plane::Coarsest);
        }
        if stored.is_none() {
            dataset.check_alike()?;
        }
        let splits = splits(&options, &recipe, &dataset, folder.path())?;

        let mut job = Self { options, recipe, architecture, start, device, team, data, dataset, splits, deadline };
        let preprocessing = job.start.preprocessing(&job.dataset, &job.splits[0])?;
        job.recipe.batch = job.fitting_batch(&preprocessing)?;
        if job.recipe.batch < job.device.rank().count {
            // Where memory is the cause, its refusal has the right remedy.
            job.workload(job.network(&preprocessing), &preprocessing).blueprint(job.recipe.batch)?;
            job.team.check_batch(job.recipe.batch)?;
        }
        job.choose_length(&preprocessing)?;
        job.options.record(&job.recipe);
        stored.map_or(Ok(()), |stored| job.options.check_continues(&stored))?;
        // An adaptive batch above the least has been seen to fit, and planning takes a good part of the start.
        if !job.recipe.batch_adapts || job.recipe.batch == 1 {
            job.workload(job.network(&preprocessing), &preprocessing).blueprint(job.recipe.batch)?;
        }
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

    pub fn pace(&self, split: &Split, sampler: &Sampler, deadline: Option<Instant>) -> Pace {
        let Recipe { epochs, batch, validate_every, .. } = self.recipe;
        let validation = INFERENCE_COST * split.val.len() as f64 / (split.train.len() * validate_every) as f64;
        Pace { epochs, steps: sampler.steps_per_epoch(), batch, validation, deadline }
    }

    /// A report with the facts that hold for every fold.
    pub fn page(&self, options: &Options) -> Result<Page> {
        let Recipe { optimizer, rate, weight_decay, schedule, batch, epochs, average, .. } = self.recipe;
        let data = options.data_name();
        let fold = options.fold.map_or(String::new(), |fold| format!(", fold {fold}"));
        let (name, schedule) = (spelling(&options.recipe.unwrap_or_default()), spelling(&schedule));
        let (epochs, average) = (counted(epochs, "epoch"), if average { ", weights averaged" } else { "" });
        let recipe = format!(
            "{name}: {optimizer:?} at {rate} ({schedule}), decay {weight_decay}, batch {batch}, {epochs}{average}"
        );
        let facts =
            vec![("device", self.device.to_string()), ("network", describe(self.architecture)), ("recipe", recipe)];
        Ok(Page { title: format!("Training on {data}{fold}"), facts, config: options.to_toml()?, results: None })
    }

    pub fn sampler(&self, split: &Split, preprocessing: &Preprocessing) -> Result<Sampler> {
        let mut sampler = Sampler::new(&self.dataset, &split.train, preprocessing, self.recipe.batch)?;
        sampler.augmentation = Augmentation::new(self.recipe.augment, preprocessing);
        sampler.samples = self.device.samples(self.recipe.batch);
        Ok(sampler)
    }

    /// Decides the epochs, and how often they are validated, where the options leave that open.
    fn choose_length(&mut self, preprocessing: &Preprocessing) -> Result<()> {
        let (steps, is_given) = (self.options.steps.map(usize::from), self.options.epochs.is_some());
        if steps.is_some() || self.recipe.length_adapts && !is_given {
            let steps_per_epoch = self.sampler(&self.splits[0], preprocessing)?.steps_per_epoch();
            self.recipe.epochs = self.recipe.epochs_for(steps, steps_per_epoch, preprocessing.window().pixels());
        }
        if steps.is_none() && !is_given && self.recipe.schedule == Schedule::Cosine {
            self.recipe.epochs = self.fitting_epochs(preprocessing)?;
        }
        // Epochs or patience that the user counts are each validated.
        if self.recipe.length_adapts && !is_given && self.options.validate_every.or(self.options.patience).is_none() {
            self.recipe.validate_every = self.recipe.suitable_validation();
        }
        Ok(())
    }

    fn fitting_batch(&self, preprocessing: &Preprocessing) -> Result<usize> {
        if !self.recipe.batch_adapts {
            return Ok(self.recipe.batch);
        }
        let samples = Sampler::new(&self.dataset, &self.splits[0].train, preprocessing, 1)?.steps_per_epoch();
        let most = (samples / LEAST_STEPS).max(2).min(self.recipe.batch);
        Ok(self.workload(self.network(preprocessing), preprocessing).largest_batch(most)?.max(1))
    }

    /// A cosine that the time limit cut off would end at a high rate, so the run is made as long as fits.
    fn fitting_epochs(&self, preprocessing: &Preprocessing) -> Result<usize> {
        let Some(deadline) = self.deadline else { return Ok(self.recipe.epochs) };
        let split = &self.splits[0];
        let pace = self.pace(split, &self.sampler(split, preprocessing)?, None);
        let left = || deadline.saturating_duration_since(Instant::now());
        let step = self.team.time(self, preprocessing, 5, Duration::from_secs(2).min(left() / 20))?;
        let epoch = step * (pace.steps * self.splits.len()) as f64 * (1.0 + pace.validation);
        let epochs = ((TIME_SHARE * left().as_secs_f64() / epoch) as usize).clamp(1, self.recipe.epochs);
        say(format!("planning {} for the time limit; --epochs sets another number", counted(epochs, "epoch")));
        Ok(epochs)
    }
}

fn open_dataset(
    path: &Path,
    options: &Options,
    recipe: &Recipe,
    architecture: Architecture,
    folder: &RunFolder,
) -> Result<Dataset> {
    if options.demo {
        write_demo(path)?;
    }
    let inside = |data: PathBuf| folder.path().canonicalize().is_ok_and(|run| run.starts_with(data));
    ensure!(
        !options.data.clone().is_some_and(inside),
        "{} lies inside the dataset, where nothing is written; choose another --out",
        folder.path().display()
    );
    let reading = options.reading.clone();
    let reading = recipe.side.map_or(reading.clone(), |side| reading.or_resize_to(side));
    Dataset::open_planned(path, &reading, |reading, survey| Ok(survey.sizing(reading, architecture.multiple())))
}

/// New splits, or those that the run folder has: a later release may deal the cases differently.
fn splits(options: &Options, recipe: &Recipe, dataset: &Dataset, run: &Path) -> Result<Vec<Split>> {
    let (seed, own) = (options.seed.unwrap_or(0), run.join(SPLIT));
    // A run that has its own copy goes on even if the file that it was given is gone.
    if let Some(path) = options.split.as_ref().filter(|path| path.exists() || !own.exists()) {
        let given = Split::read_csv(path, dataset)?;
        let same = !own.exists() || Split::read_csv(&own, dataset)? == given;
        usage(
            same,
            format!("{} began with another split than {}; choose another --out", run.display(), path.display()),
        )?;
        return Ok(vec![given]);
    }
    let homes: Vec<(PathBuf, Split)> = match (options.folds, options.fold) {
        (None, _) => vec![(run.into(), dataset.split(recipe.ratios, seed)?)],
        (Some(folds), Some(fold)) => {
            vec![(run.into(), dataset.folds(folds, recipe.ratios, seed)?.swap_remove(fold - 1))]
        }
        (Some(folds), None) => {
            (1..).map(|fold| fold_folder(run, fold)).zip(dataset.folds(folds, recipe.ratios, seed)?).collect()
        }
    };
    let stored = |(home, new): (PathBuf, Split)| match home.join(SPLIT) {
        path if path.exists() => Split::read_csv(&path, dataset).context("cannot resume"),
        _ => Ok(new),
    };
    let splits: Vec<Split> = homes.into_iter().map(stored).collect::<Result<_>>()?;
    // Or the ensemble would be tested on cases that a fold has trained on.
    let agree = splits.iter().all(|split| split.test == splits[0].test);
    usage(agree, format!("the folds in {} began with other test cases; choose another --out", run.display()))?;
    Ok(splits)
}
