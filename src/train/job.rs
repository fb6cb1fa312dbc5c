//! From options to a job: the data is read, the split made, and every default decided. Nothing is trained here.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::folder::{CONFIG, DEMO_DATA, RunFolder};
use super::planner::Planner;
use super::start::Start;
use super::{Config, Length, Options, ProcessGroup, splits, timeline};
use crate::backend::Device;
use crate::checkpoint::{Checkpoint, LAST};
use crate::data::{Dataset, Preprocessing, Sampler, Size, Split, write_demo};
use crate::messages::{Usage, usage};
use crate::nets::{BatchShape, NetworkSpec};

/// A planned batch leaves a small dataset at least this many steps an epoch, where those are counted.
const LEAST_STEPS: usize = 8;

/// All that the models of one `d2hu train` share.
pub struct Job {
    pub config: Config,
    pub start: Start,
    pub device: Device,
    pub group: ProcessGroup,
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
    /// Decides or refuses the run in `folder`. One that is there already fills in what `options` leave unset.
    pub fn new(options: Options, folder: &RunFolder, group: &ProcessGroup) -> Result<Self> {
        let stored = folder.file(CONFIG).exists().then(|| Options::read(&folder.file(CONFIG))).transpose()?;
        // A time limit is for one sitting.
        let base = stored.clone().map(|stored| Options { time_limit: None, ..stored });
        let options = options.with_absolute_paths()?.or(base.unwrap_or_default())?.with_absolute_paths()?;
        options.check()?;
        let options = options.with_demo_defaults()?;
        let deadline = options.time_limit.and_then(|limit| Instant::now().checked_add(limit));
        let device = group.device(options.device)?;
        // A run that has weights of its own goes on even if those that it started from are gone.
        let trains_one = options.folds.is_none() || options.fold.is_some();
        let (start, architecture) = if trains_one && folder.file(LAST).exists() && options.is_fine_tuning() {
            let own = Checkpoint::read(&folder.file(LAST))?.header.network.architecture;
            (Start::Random, options.network.architecture(own)?)
        } else {
            Start::load(&options)?
        };
        // What no data could make possible is refused before the data is read, which can take minutes.
        architecture.check().map_err(Usage::from)?;
        let size = options.reading.size.unwrap_or(Size::square(1)).padded(architecture.multiple());
        let (batch, depth) = (options.batch.map_or(1, usize::from), architecture.depth_multiple().unwrap_or(1));
        let least = BatchShape { batch, depth, height: size.height, width: size.width };
        NetworkSpec { channels: 1, classes: 1, architecture }.check(least).map_err(Usage::from)?;
        options.batch.map_or(Ok(()), |batch| group.check_batch(batch.get()))?;

        let data = options.data.clone().unwrap_or_else(|| folder.file(DEMO_DATA));
        if options.demo {
            write_demo(&data)?;
        }
        let is_inside = !options.demo && folder.path().canonicalize().is_ok_and(|run| run.starts_with(&data));
        let shown = folder.path().display();
        ensure!(!is_inside, "{shown} lies inside the dataset, where nothing is written; choose another --out");

        let base = Config::new(&options, architecture)?;
        let planner =
            Planner { options: &options, base: &base, device: &device, deadline, announces: stored.is_none() };
        let (dataset, config) = planner.open(&data)?;
        let (is_fitted, batch_adapts) = (planner.fits_steps(), planner.plans_batch());
        if stored.is_none() {
            dataset.check_alike()?;
        }
        let splits = splits::choose(&config, &dataset, folder.path())?;
        let mut job = Self { config, start, device, group: group.clone(), data, dataset, splits, deadline, is_fitted };

        let preprocessing = job.start.preprocessing(&job.dataset, &job.splits[0])?;
        let may_mirror = preprocessing.mirror || options.test_mirror != Some(true);
        usage(may_mirror, "mirroring could swap this dataset's left and right classes; give --test-mirror false")?;
        job.config.test_mirror &= preprocessing.mirror;
        let fitting = batch_adapts.then(|| job.fitting_batch(&preprocessing)).transpose()?;
        job.config.batch = fitting.map_or(job.config.batch, |fitting| fitting.max(1));
        job.settle_length(stored.as_ref(), &preprocessing)?;
        stored.map_or(Ok(()), |stored| job.config.options()?.check_continues(&stored))?;
        // A batch that has been seen to fit is not placed again, since that takes a good part of the start.
        if fitting.is_none_or(|fitting| fitting < job.device.rank().count) {
            job.config.workload(&preprocessing, &job.device).blueprint(job.config.batch)?;
        }
        group.check_batch(job.config.batch).map(|()| job)
    }

    fn steps_per_epoch(&self, preprocessing: &Preprocessing, batch: usize) -> Result<usize> {
        Ok(Sampler::new(&self.dataset, &self.splits[0].train, preprocessing, batch)?.steps_per_epoch())
    }

    /// The planned batch, or less if that leaves an epoch few steps or does not fit in memory. It may be 0.
    fn fitting_batch(&self, preprocessing: &Preprocessing) -> Result<usize> {
        let mut most = self.config.batch;
        if let Length::Epochs(_) = self.config.length {
            most = most.min((self.steps_per_epoch(preprocessing, 1)? / LEAST_STEPS).max(2));
        }
        self.config.workload(preprocessing, &self.device).largest_batch(most)
    }

    fn settle_length(&mut self, stored: Option<&Options>, preprocessing: &Preprocessing) -> Result<()> {
        let Length::Steps(steps) = self.config.length else { return Ok(()) };
        if self.is_fitted {
            self.config.set_pacing(vec![timeline::even(steps); self.splits.len()]);
        } else if let Some(epochs) = stored.and_then(|stored| stored.epochs)
            && steps.div_ceil(self.steps_per_epoch(preprocessing, self.config.batch)?) == epochs.get()
        {
            // Release 0.1 stored --steps rounded up to epochs, and the command that began such a run must resume it.
            self.config.length = Length::Epochs(epochs.get());
        } else if let Some(fold) = self.config.fold {
            self.config = self.config.of_fold(fold);
        }
        Ok(())
    }
}
