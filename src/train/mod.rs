//! Trains a network on a dataset, in a run folder that survives being stopped at any moment.
//!
//! ```text
//! Options ─► Job (data, plan, split) ─► Session (one model; one for each fold) ─► Outcome
//! ```

mod clock;
mod encoder;
mod events;
pub(crate) mod folder;
mod folds;
mod history;
mod hub;
mod job;
mod meter;
mod model_options;
mod options;
mod page;
mod planner;
mod prefetch;
mod recipe;
mod saver;
mod session;
mod splits;
mod start;
mod team;
mod timeline;
mod timing;
mod validation;
mod verdict;

pub use model_options::{Backbone, ModelName, ModelOptions, Part, describe, spelling};
pub use options::Options;
pub use planner::open_as_planned;
pub use recipe::{Keep, Length, Recipe, RecipeName, Schedule};
pub use team::Company;
pub use timing::Stopwatch;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::interrupt::{self, Interrupted};
use crate::messages::{say, usage};
use crate::metrics::Evaluation;
use crate::nets::{Architecture, D2huNet};
use folder::{CONFIG, RunFolder};
pub(crate) use job::Job;
use session::Session;
use team::Team;

/// How a run ended.
pub struct Outcome {
    /// The run folder.
    pub run: PathBuf,
    /// The validation Dice of the weights that were kept, or with folds, that over all of them.
    pub val_dice: Option<f64>,
    /// Their scores, unless the split has no test cases.
    pub test: Option<Evaluation>,
}

/// The network that no flag has changed.
pub fn default_architecture() -> Architecture {
    Architecture::D2hu(D2huNet::default())
}

/// Trains in the folder `out`, or in a new one under `runs/`. Returns `None` if a signal stopped and saved the run.
///
/// With `resume`, a run that is already there continues, and its settings fill in what `options` leave unset.
pub fn train(options: Options, out: Option<PathBuf>, resume: bool) -> Result<Option<Outcome>> {
    train_among(Company::Found { rendezvous: None }, options, out, resume)
}

/// [`train`], with a say in how its ranks meet. All but rank 0 return `None`.
pub fn train_among(
    company: Company,
    mut options: Options,
    out: Option<PathBuf>,
    resume: bool,
) -> Result<Option<Outcome>> {
    // `d2hu train RUN --resume` names the run in place of its data.
    let out = out.or_else(|| {
        let is_run = |path: &Path| {
            path.join(CONFIG).exists() && Options::read(&path.join(CONFIG)).is_ok_and(|own| own.version.is_some())
        };
        options.data.take_if(|data| resume && (is_run(data) || data.join(folder::LOCK).exists()))
    });
    let out = out.unwrap_or_else(|| folder::numbered(&default_folder(&options), resume));
    // Settings that cannot be read are reported once the folder is taken.
    let stored = resume.then(|| Options::read(&out.join(CONFIG)).ok()?.device).flatten();
    let team = Team::form(company, options.device, stored)?;
    if !team.leads() {
        return team.follow().map(|()| None);
    }
    lead(&team, options, &out, resume).inspect(|_| team.finish())
}

/// The work of rank 0, or of a process alone.
fn lead(team: &Team, options: Options, out: &Path, resume: bool) -> Result<Option<Outcome>> {
    let folder = RunFolder::take(out, resume)?;
    if resume && !folder.file(CONFIG).exists() {
        usage(options.demo || options.data.is_some(), format!("{} holds no run to resume", out.display()))?;
        say(format!("{} holds no run yet, so this one starts from the beginning", out.display()));
    }
    match plan_for(team.clone(), &folder, options).and_then(|job| run(&job, &folder)) {
        Err(error) if error.is::<Interrupted>() => {
            say(format!("saved in {}; the same command with --resume continues", out.display()));
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

/// Starts or continues the run in `folder`. A signal saves it and fails with [`Interrupted`].
pub(crate) fn train_in(folder: &RunFolder, options: Options) -> Result<Outcome> {
    run(&plan(folder, options)?, folder)
}

fn run(job: &Job, folder: &RunFolder) -> Result<Outcome> {
    interrupt::listen()?;
    match &job.splits[..] {
        [split] => Session::open(job, job.options.clone(), split, folder, job.deadline).and_then(Session::run),
        _ => folds::cross_validate(job, folder),
    }
}

/// Decides or refuses the run in `folder`, and trains nothing.
pub(crate) fn plan(folder: &RunFolder, options: Options) -> Result<Job> {
    plan_for(Team::default(), folder, options)
}

fn plan_for(team: Team, folder: &RunFolder, mut options: Options) -> Result<Job> {
    let stored = folder.file(CONFIG).exists().then(|| Options::read(&folder.file(CONFIG))).transpose()?;
    if let Some(stored) = &stored {
        // A time limit is for one sitting.
        options = options.or(Options { time_limit: None, ..stored.clone() })?;
    }
    options.check()?;
    if options.demo {
        options = with_demo_defaults(options);
    }
    Job::new(options, stored.as_ref(), folder, team)
}

/// A network and a run that two cores finish in well under a minute.
fn with_demo_defaults(mut options: Options) -> Options {
    let network = &mut options.network;
    match network.model {
        _ if options.init.is_some() || options.encoder_weights.is_some() => {}
        Some(ModelName::DoubleUnetPlus) => network.backbone = network.backbone.or(Some(Backbone::B0)),
        _ => network.max_width = network.max_width.or(network.width).or(Some(32)),
    }
    Options {
        epochs: options.epochs.or(NonZeroUsize::new(6).filter(|_| options.steps.is_none())),
        batch: options.batch.or(NonZeroUsize::new(4)),
        ..options
    }
}

/// `runs/DATASET`, here, or beside the dataset where here is inside it.
pub(crate) fn default_folder(options: &Options) -> PathBuf {
    let Some(data) = &options.data else { return Path::new("runs").join("demo") };
    let data = data.canonicalize().unwrap_or_else(|_| data.clone());
    let inside = std::env::current_dir().is_ok_and(|here| here.starts_with(&data));
    let name = if data.is_file() { data.file_stem() } else { data.file_name() };
    data.parent().filter(|_| inside).unwrap_or(Path::new("")).join("runs").join(name.unwrap_or("run".as_ref()))
}
