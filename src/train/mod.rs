//! Trains a network on a dataset, in a run folder that survives being stopped at any moment.
//!
//! ```text
//! Options ─► Config ─► Trainer ─► events ─► observers: checkpoints, history, TensorBoard, the report, your own
//! ```
//!
//! `job.rs` reads the data and settles the [`Config`]. `trainer.rs` takes the steps, and touches no file. `run.rs` joins
//! one trainer to a folder's observers, and `folds.rs` does that for each fold.

mod clock;
mod config;
mod distributed;
mod event;
pub(crate) mod folder;
mod folds;
mod history;
mod job;
mod methods;
mod observers;
mod planner;
mod prefetch;
mod run;
mod schedule;
mod splits;
mod start;
mod timeline;
mod trainer;
mod validation;

pub use config::{Backbone, Config, Keep, Length, ModelName, ModelOptions, OptimizerName, Options, Part, RecipeName};
pub(crate) use config::{describe, spelling};
pub use distributed::ProcessGroup;
pub use event::{Event, Observer, SavePoint, State};
pub use history::Row;
pub(crate) use job::Job;
pub(crate) use planner::open_as_planned;
pub use schedule::Schedule;
pub(crate) use splits::seen_by;

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::backend::DeviceChoice;
use crate::messages::usage;
use crate::metrics::Evaluation;
use crate::{CancellationToken, Cancelled};
use folder::{CONFIG, RunFolder};
use run::Run;

/// How a run ended.
pub struct Outcome {
    /// The run folder.
    pub run: PathBuf,
    /// The validation Dice of the weights that were kept, or with folds, that over all of them.
    pub val_dice: Option<f64>,
    /// Their scores, unless the split has no test cases.
    pub test: Option<Evaluation>,
    /// The rows of `history.csv`. A cross-validation has none of its own.
    pub history: Vec<Row>,
}

/// What `d2hu train` does: `Training::new(options).out("run").run()?`.
#[must_use]
pub struct Training<'a> {
    options: Options,
    out: Option<PathBuf>,
    resume: bool,
    observers: Vec<Box<dyn Observer + 'a>>,
    group: ProcessGroup,
}

impl<'a> Training<'a> {
    /// A new run, in a new folder under `runs/`.
    pub fn new(options: Options) -> Self {
        Self { options, out: None, resume: false, observers: Vec::new(), group: ProcessGroup::default() }
    }

    /// Trains in this folder, which must be new or empty unless it is resumed.
    pub fn out(self, folder: impl Into<PathBuf>) -> Self {
        Self { out: Some(folder.into()), ..self }
    }

    /// Continues a run that is already in the folder. Its settings fill in what the options leave unset.
    pub fn resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }

    /// Tells `observer` of each [`Event`], before the run's own files are written.
    pub fn observer(mut self, observer: impl Observer + 'a) -> Self {
        self.observers.push(Box::new(observer));
        self
    }

    /// Once `token` is cancelled, the run is saved and [`Training::run`] fails with [`Cancelled`].
    pub fn cancelled_by(self, token: &CancellationToken) -> Self {
        self.among(ProcessGroup::alone(token))
    }

    /// Trains as rank 0 of `group`, whose token then counts.
    pub fn among(self, group: ProcessGroup) -> Self {
        Self { group, ..self }
    }

    /// The device of the run that is resumed. Settings that cannot be read are reported once it starts.
    pub(crate) fn stored_device(&mut self) -> Option<DeviceChoice> {
        let config = self.folder().join(CONFIG);
        self.resume.then(|| Options::read(&config).ok()?.device).flatten()
    }

    /// Plans, trains and tests.
    pub fn run(mut self) -> Result<Outcome> {
        let out = self.folder();
        let (folder, shown) = (RunFolder::take(&out, self.resume)?, out.display());
        if self.resume && !folder.file(CONFIG).exists() {
            usage(self.options.demo || self.options.data.is_some(), format!("{shown} holds no run to resume"))?;
            log::info!("{shown} holds no run yet, so this one starts from the beginning");
        }
        let outcome =
            Job::new(self.options, &folder, &self.group).and_then(|job| job.run(&folder, &mut self.observers));
        match &outcome {
            Err(error) if !error.is::<Cancelled>() => return outcome,
            Err(_) => log::info!("saved in {shown}; the same command with --resume continues"),
            Ok(_) => {}
        }
        self.group.finish();
        outcome
    }

    fn folder(&mut self) -> PathBuf {
        let Self { options, out, resume, .. } = self;
        // `d2hu train RUN --resume` names the run in place of its data.
        let is_run = |path: &Path| {
            Options::read(&path.join(CONFIG)).is_ok_and(|own| own.version.is_some()) || path.join(folder::LOCK).exists()
        };
        let choose = || {
            let named = options.data.take_if(|data| *resume && is_run(data));
            named.unwrap_or_else(|| folder::numbered(&folder::default_for(options.data.as_deref()), *resume))
        };
        out.get_or_insert_with(choose).clone()
    }
}

impl Job {
    /// Starts or continues the run in `folder`.
    pub(crate) fn run(&self, folder: &RunFolder, observer: &mut dyn Observer) -> Result<Outcome> {
        match &self.splits[..] {
            [split] => Run::open(self, self.config.clone(), split, folder, self.deadline)?.finish(observer),
            _ => folds::cross_validate(self, folder, observer),
        }
    }
}
