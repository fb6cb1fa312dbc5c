//! One model in one folder: restores it, has the [`Trainer`] fit it with the folder's observers, and tests it.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use indicatif::{HumanBytes, HumanCount};

use super::event::{Event, Observer, Progress, State};
use super::folder::{CONFIG, RunFolder};
use super::observers::{Checkpoints, Page, Records, Reporter, TensorBoard};
use super::timeline::Timeline;
use super::trainer::Trainer;
use super::validation::INFERENCE_COST;
use super::{Config, Job, Length, Outcome, splits};
use crate::Cancelled;
use crate::checkpoint::{BEST, Checkpoint, Header, LAST};
use crate::data::{Dataset, Split, Summary};
use crate::messages::{counted, duration, usage};
use crate::predict::{Member, check_scoring_memory};

pub struct Run<'a> {
    job: &'a Job,
    split: &'a Split,
    folder: &'a RunFolder,
    trainer: Trainer<'a>,
    page: Page,
}

impl<'a> Run<'a> {
    /// Builds the model, or restores it if `folder` has a [`LAST`], and says what is about to run.
    pub fn open(
        job: &'a Job,
        config: Config,
        split: &'a Split,
        folder: &'a RunFolder,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let last = folder.file(LAST);
        let stored = last.exists().then(|| Checkpoint::read(&last)).transpose()?;
        let preprocessing = match &stored {
            Some(stored) => stored.header.preprocessing.clone(),
            None => job.start.preprocessing(&job.dataset, split)?,
        };
        let sampler = config.sampler(&job.dataset, &split.train, &preprocessing, &job.device)?;
        let timeline = Timeline::new(&config, sampler.steps_per_epoch());
        let progress = progress(stored.as_ref(), &job.dataset, &timeline)?;
        let validated = (split.val.len() * timeline.steps_per_epoch) as f64 / timeline.validation_interval() as f64;
        let validation_share = (INFERENCE_COST * validated / split.train.len() as f64).min(0.1);
        let state =
            State { config, progress, timeline, deadline, is_fitted: job.is_fitted, validation_share, results: None };
        let (config, first) = (&state.config, state.step());
        let reached = match config.length {
            Length::Epochs(_) => format!("epoch {}, so --epochs", timeline.epoch(first)),
            Length::Steps(_) => format!("step {first}, so --steps"),
        };
        usage(first <= timeline.total(), format!("this run has reached {reached} cannot be less"))?;

        let workload = config.workload(&preprocessing, &job.device);
        let blueprint = workload.blueprint(config.batch)?;
        let (footprint, mut page) = (blueprint.footprint(), Page::new(config, &job.device));
        let (held_out, model) =
            ([&split.val[..], &split.test].concat(), if job.device.is_gpu() { 0 } else { footprint.bytes });
        check_scoring_memory(&job.dataset, &held_out, &preprocessing, job.splits.len(), model)?;
        page.facts.push(("parameters", HumanCount(footprint.parameters as u64).to_string()));
        page.facts.push(("memory", format!("{} at {}", HumanBytes(footprint.bytes), workload.input())));
        if footprint.recomputed > 0.0 {
            let extra = 100.0 * footprint.recomputed / (1.0 - footprint.recomputed);
            let note = format!("activations are recomputed, for about {extra:.0}% more work and the same results");
            page.facts.push(("to fit", note));
        }
        log::info!("{}", Summary::new(&job.dataset, split, &preprocessing).split_from_file(config.split.is_some()));
        page.facts.iter().for_each(|(name, value)| log::info!("{name:<10} {value}"));
        log::info!("run        {}", folder.path().display());
        let [train, val, test] = [&split.train, &split.val, &split.test].map(Vec::len);
        page.facts.push(("cases", format!("{train} train, {val} val, {test} test")));

        job.group.assign(job, config, split, &preprocessing, first)?;
        let mut model = job.group.build(blueprint, config.seed)?;
        if let Some(Checkpoint { arrays, .. }) = stored {
            let restored = model.set_weights(&arrays).and_then(|()| model.set_optimizer_state(&arrays));
            restored.with_context(|| format!("cannot resume from {}", last.display()))?;
            log::info!("resuming   after {}", counted(first, "step"));
        } else if let Some(note) = job.start.apply(&mut model)? {
            log::info!("start      {note}");
        }
        job.group.broadcast_state(&mut model, first)?;
        let learner = Member {
            model,
            preprocessing,
            batch: sampler.samples.len(),
            mirror: config.test_mirror,
            postprocessing: Default::default(),
        };
        let seen = splits::will_see(job, split, folder)?;
        let trainer = Trainer::new(job, split, seen.images.clone(), state, learner, sampler)?;
        folder.write(CONFIG, trainer.state.config.to_toml()?)?;
        splits::record(job, split, &seen, folder)?;
        Ok(Self { job, split, folder, trainer, page })
    }

    /// Trains to the end and tests.
    pub fn finish(mut self, observer: &mut dyn Observer) -> Result<Outcome> {
        let mut observers: Vec<Box<dyn Observer>> = vec![
            Box::new(Lent(observer)),
            Box::new(Checkpoints::new(self.folder)),
            Box::new(Records::new(self.folder)),
            Box::new(TensorBoard::new(self.folder)),
            Box::new(Reporter::new(self.folder, &self.page)),
        ];
        let ending = self.trainer.fit(&mut observers);
        drop(observers);
        let state = &self.trainer.state;
        if ending.as_ref().is_err_and(|error| error.is::<Cancelled>()) {
            self.page.write_for(self.folder, &format!("Interrupted {}.", state.place()), state)?;
        }
        self.test(ending?)
    }

    /// Gives the model the weights that were kept, and both it and their file the post-processing that suits them.
    fn keep_best(&mut self) -> Result<Header> {
        let mut best = Checkpoint::read(&self.folder.file(BEST))?;
        self.trainer.learner.model.set_weights(&best.arrays)?;
        let cases = if self.trainer.state.config.postprocess { &self.split.val[..] } else { &[] };
        let tuned = self.trainer.predictor().tune(&self.job.dataset, cases)?;
        if let Some((chosen, gain)) = tuned {
            let fact = format!("at {chosen}, which raised validation Dice by {gain:.4}");
            log::info!("masks      {fact}");
            self.page.facts.push(("masks", fact));
        }
        let chosen = tuned.unwrap_or_default().0;
        if std::mem::replace(&mut best.header.postprocessing, chosen) != chosen {
            best.write(&self.folder.file(BEST))?;
        }
        self.trainer.learner.postprocessing = chosen;
        Ok(best.header)
    }

    /// Scores the weights that were kept, read back from their file, on the test cases.
    fn test(mut self, ending: &str) -> Result<Outcome> {
        let header = self.keep_best()?;
        let state = &self.trainer.state;
        let step = header.step.max(header.epoch * state.timeline.steps_per_epoch);
        let seconds = state.history().iter().map(|row| row.seconds).sum::<f64>() + state.progress.current.seconds;
        let mut status = format!("{ending} {}, in {}.", state.place(), duration(seconds));
        let val_dice = state.history().iter().find(|row| row.step == step).and_then(|row| row.val_dice);
        let weights = if step == state.step() {
            "the last weights".to_owned()
        } else {
            format!("the weights of step {step} (epoch {})", state.timeline.epoch(step))
        };
        if let Some(dice) = val_dice {
            status += &format!(" The run keeps {weights}, whose validation Dice is {dice:.4}.");
        }
        log::info!("{status}");
        let (config, steps) = (state.config.clone(), [state.step()]);
        let test = self.page.test(
            self.folder,
            &mut self.trainer.predictor(),
            self.job,
            &config,
            self.split,
            &steps,
            weights,
        )?;
        self.page.write_for(self.folder, &status, &self.trainer.state)?;
        Ok(Outcome { run: self.folder.path().into(), val_dice, test, history: self.trainer.state.history().to_vec() })
    }
}

/// The caller's observer, which outlives each fold.
struct Lent<'a>(&'a mut dyn Observer);

impl Observer for Lent<'_> {
    fn observe(&mut self, event: &mut Event, state: &State) -> Result<()> {
        self.0.observe(event, state)
    }
}

/// Where the `stored` run stands, if it is of this dataset, or else the start of one.
fn progress(stored: Option<&Checkpoint>, dataset: &Dataset, timeline: &Timeline) -> Result<Progress> {
    let [cases, spacings] = [dataset.fingerprint(), dataset.spacings_fingerprint()].map(|hash| format!("{hash:016x}"));
    let mut progress = match stored {
        None => Progress { dataset: cases.clone(), ..Progress::default() },
        Some(stored) => serde_json::from_value(stored.header.training.clone().unwrap_or_default())
            .with_context(|| format!("{LAST} holds no training state"))?,
    };
    let remedy = "restore the files, or start a new run from these weights with --init";
    ensure!(progress.dataset == cases, "the dataset has changed since this run began; {remedy}");
    let is_same = *progress.spacings.get_or_insert(spacings.clone()) == spacings;
    ensure!(is_same, "a scan's spacing has changed since this run began; {remedy}");
    // Checkpoints of version 1 count in epochs alone.
    for row in progress.history.0.iter_mut().filter(|row| row.step == 0) {
        row.step = row.epoch * timeline.steps_per_epoch;
    }
    Ok(progress)
}
