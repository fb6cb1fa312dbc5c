//! Trains one model in one folder: steps, validation, checkpoints, and the test at the end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{HumanBytes, HumanCount};
use serde::{Deserialize, Serialize};

use super::events::Events;
use super::folder::{CONFIG, HISTORY, REPORT, RunFolder, SPLIT, TEST};
use super::history::{Epoch, History};
use super::job::Job;
use super::meter::{Meter, Pace};
use super::page::Page;
use super::prefetch::Prefetch;
use super::recipe::Schedule;
use super::saver::{Kind, Saver};
use super::{Options, Outcome, team};
use crate::backend::Pending;
use crate::checkpoint::{BEST, Checkpoint, Header, LAST};
use crate::data::{Batch, Sampler, Split, Summary};
use crate::engine;
use crate::interrupt::{self, Interrupted};
use crate::messages::{counted, duration, say, usage};
use crate::metrics::mean;
use crate::nets::Network;
use crate::predict::{Member, Predictor};
use crate::report::Results;

const SAVE_EVERY: Duration = Duration::from_secs(60);
/// Distances and pictures cost more than Dice, so the report's validation scores are renewed only this often.
const ASSESS_EVERY: Duration = Duration::from_secs(60);
/// This many skipped steps in a row, or a whole epoch of them, mean that training has diverged.
const MOST_SKIPPED: usize = 50;

/// Where training stands. With the tensors of [`LAST`] and the settings, it decides every later step.
#[derive(Default, Serialize, Deserialize)]
struct Progress {
    /// [`Dataset::fingerprint`](crate::data::Dataset::fingerprint), as text since JSON readers round large numbers.
    dataset: String,
    history: History,
    /// The epoch that is under way.
    current: Tally,
}

#[derive(Default, Serialize, Deserialize)]
struct Tally {
    steps: usize,
    skipped: usize,
    loss_sum: f64,
    seconds: f64,
}

impl Tally {
    fn loss(&self) -> f64 {
        self.loss_sum / (self.steps - self.skipped) as f64
    }
}

/// The steps that have been started, and that [`Tally`] does not count yet.
struct Flight {
    outcomes: VecDeque<Pending<engine::Outcome>>,
    /// Up to when the tally has counted the time.
    counted: Instant,
    skipped_in_a_row: usize,
}

pub struct Session<'a> {
    job: &'a Job,
    split: &'a Split,
    folder: &'a RunFolder,
    network: Network,
    learner: Member,
    progress: Progress,
    pace: Pace,
    sampler: Arc<Sampler>,
    batches: Prefetch,
    page: Page,
    saver: Saver,
    saved: Instant,
    assessed: Option<Instant>,
}

impl<'a> Session<'a> {
    /// Builds the model, or restores it if `folder` has a [`LAST`], and says what is about to run.
    pub fn open(
        job: &'a Job,
        options: &Options,
        split: &'a Split,
        folder: &'a RunFolder,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let last = folder.file(LAST);
        let stored = last.exists().then(|| Checkpoint::read(&last)).transpose()?;
        let fingerprint = format!("{:016x}", job.dataset.fingerprint());
        let (preprocessing, progress) = match &stored {
            None => (
                job.start.preprocessing(&job.dataset, split)?,
                Progress { dataset: fingerprint.clone(), ..Progress::default() },
            ),
            Some(Checkpoint { header, .. }) => {
                let progress = serde_json::from_value(header.training.clone().unwrap_or_default());
                (
                    header.preprocessing.clone(),
                    progress.with_context(|| format!("{} holds no training state", last.display()))?,
                )
            }
        };
        let remedy = "restore the files, or start a new run from these weights with --init";
        ensure!(progress.dataset == fingerprint, "the dataset has changed since this run began; {remedy}");
        let (done, batch) = (progress.history.0.len(), job.recipe.batch);
        let begun = done + usize::from(progress.current.steps > 0);
        usage(begun <= job.recipe.epochs, format!("this run has reached epoch {begun}, so --epochs cannot be less"))?;

        let network = job.network(&preprocessing);
        let blueprint = job.workload(network, &preprocessing).blueprint(batch)?;
        let (footprint, mut page) = (blueprint.footprint(), job.page(options)?);
        page.facts.extend([
            ("parameters", HumanCount(footprint.parameters as u64).to_string()),
            ("memory", format!("{} at {}", HumanBytes(footprint.bytes), preprocessing.window())),
        ]);
        if footprint.recomputed > 0.0 {
            let extra = 100.0 * footprint.recomputed / (1.0 - footprint.recomputed);
            page.facts.push((
                "to fit",
                format!("activations are recomputed, for about {extra:.0}% more work and the same results"),
            ));
        }
        say(Summary::new(&job.dataset, split, &preprocessing).split_from_file(options.split.is_some()));
        page.facts.iter().for_each(|(name, value)| say(format!("{name:<10} {value}")));
        say(format!("run        {}", folder.path().display()));
        page.facts.push((
            "cases",
            format!("{} train, {} val, {} test", split.train.len(), split.val.len(), split.test.len()),
        ));

        let sampler = Arc::new(job.sampler(split, &preprocessing)?);
        let pace = job.pace(split, &sampler, deadline);
        let first = done * pace.steps + progress.current.steps;
        job.team.assign(job, split, &preprocessing, first)?;
        let mut model = job.team.build(blueprint, job.seed())?;
        if let Some(Checkpoint { arrays, .. }) = stored {
            let restored = model.set_weights(&arrays).and_then(|()| model.set_optimizer_state(&arrays));
            restored.with_context(|| format!("cannot resume from {}", last.display()))?;
            say(format!("resuming   after {} and {}", counted(done, "epoch"), counted(progress.current.steps, "step")));
        } else if let Some(note) = job.start.apply(&mut model)? {
            say(format!("start      {note}"));
        }
        job.team.share(&mut model, first)?;
        folder.write(CONFIG, &page.config)?;
        folder.write(SPLIT, split.to_csv(&job.dataset)?)?;

        let (batch, batches) = (sampler.samples.len(), Prefetch::start(sampler.clone(), job.seed(), first));
        let (learner, saver, saved) =
            (Member { model, preprocessing, batch }, Saver::new(folder.path()), Instant::now());
        Ok(Self {
            job,
            split,
            folder,
            network,
            learner,
            progress,
            pace,
            sampler,
            batches,
            page,
            saver,
            saved,
            assessed: None,
        })
    }

    /// Trains to the end and tests. A signal saves the run and fails with [`Interrupted`].
    pub fn run(mut self) -> Result<Outcome> {
        let ending = match self.train() {
            Err(error) if !error.is::<Interrupted>() => return Err(error),
            ending => ending,
        };
        self.saver.flush()?;
        self.save(Kind::Last)?;
        // Without any validation the latest weights stand in, until a validation replaces them. Calibrating them takes
        // time that a job which is being stopped may not have, so `last` is written first.
        if self.progress.history.best().is_none() {
            self.saver.flush()?;
            self.calibrate()?;
            self.save(Kind::Best)?;
        }
        self.saver.close()?;
        if ending.is_err() {
            self.page.write(self.folder, &format!("Interrupted {}.", self.place()), &self.progress.history)?;
        }
        self.test(ending?)
    }

    /// Returns why training ended.
    fn train(&mut self) -> Result<&'static str> {
        let mut events = Events::start(self.folder.path(), &self.progress.history)?;
        let mut meter =
            Meter::new(self.pace, self.progress.history.0.len() * self.pace.steps + self.progress.current.steps);
        loop {
            let history = &self.progress.history;
            if !history.0.is_empty() {
                self.saver.write(HISTORY, history.to_csv()?);
            }
            if history.0.len() == self.pace.epochs {
                return Ok("Finished");
            }
            if self.job.options.patience.is_some_and(|patience| history.epochs_without_gain() >= patience.get()) {
                return Ok("Stopped for lack of progress");
            }
            // Scores of a shorter run must not pass for those of this one.
            self.folder.remove(TEST)?;
            self.saver.write(REPORT, self.page.to_html(&format!("Training, {}.", self.place()), history).into());
            if !self.run_steps(&mut meter)? {
                return Ok("Stopped at the time limit");
            }
            let epoch = self.close_epoch()?;
            self.progress.history.0.push(epoch.clone());
            self.progress.current = Tally::default();
            let best = self.progress.history.best() == Some(&epoch);
            if best {
                self.save(Kind::Best)?;
            }
            meter.epoch(&epoch, best);
            events.record(&epoch)?;
        }
    }

    /// Runs the rest of the epoch's steps. Returns false if the time ran out first.
    fn run_steps(&mut self, meter: &mut Meter) -> Result<bool> {
        let mut flight = Flight { outcomes: VecDeque::new(), counted: Instant::now(), skipped_in_a_row: 0 };
        let in_time = match self.start_steps(&mut flight, meter) {
            Err(error) if !error.is::<Interrupted>() => return Err(error),
            in_time => in_time,
        };
        self.count_steps(&mut flight, 0, meter)?;
        in_time
    }

    fn start_steps(&mut self, flight: &mut Flight, meter: &mut Meter) -> Result<bool> {
        // A step that is queued behind the running one spares a GPU the wait for its launch.
        let running = usize::from(self.job.device.is_gpu() && self.job.team.queues_steps());
        for step in self.progress.current.steps..self.pace.steps {
            // The batch travels while earlier steps run.
            self.batches.advance()?.feed(&mut self.learner.model)?;
            self.count_steps(flight, running, meter)?;
            interrupt::check()?;
            if self.pace.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(false);
            }
            self.saver.check()?;
            let is_due = self.saved.elapsed() >= self.job.options.save_every.unwrap_or(SAVE_EVERY);
            if is_due && !self.saver.holds_last() {
                self.count_steps(flight, 0, meter)?;
                self.save(Kind::Last)?;
            }
            let rate = self.job.recipe.rate_at(&self.progress.history, (step + 1) as f64 / self.pace.steps as f64);
            self.job.team.start_step(&mut self.learner.model, rate)?;
            flight.outcomes.push_back(self.learner.model.outcome()?);
        }
        Ok(true)
    }

    /// Waits until no more than `running` steps are unfinished, and counts the others.
    fn count_steps(&mut self, flight: &mut Flight, running: usize, meter: &mut Meter) -> Result<()> {
        let Flight { outcomes, counted, skipped_in_a_row } = flight;
        let Progress { history, current, .. } = &mut self.progress;
        for outcome in outcomes.drain(..outcomes.len().saturating_sub(running)) {
            let outcome = outcome.wait()?;
            current.steps += 1;
            current.skipped += usize::from(!outcome.applied);
            current.loss_sum += if outcome.applied { outcome.loss } else { 0.0 };
            current.seconds += std::mem::replace(counted, Instant::now()).elapsed().as_secs_f64();
            *skipped_in_a_row = if outcome.applied { 0 } else { *skipped_in_a_row + 1 };
            ensure!(
                *skipped_in_a_row < MOST_SKIPPED && current.skipped < self.pace.steps,
                "the loss or its gradient stays infinite or NaN. Those steps changed no weight; start a run with a lower --rate"
            );
            meter.step(history.0.len() + 1, current.loss());
        }
        Ok(())
    }

    /// Validates if that is due, and sums up the epoch.
    fn close_epoch(&mut self) -> Result<Epoch> {
        let (started, recipe, epoch) = (Instant::now(), self.job.recipe, self.progress.history.0.len() + 1);
        let due = !self.split.val.is_empty() && (epoch.is_multiple_of(recipe.validate_every) || epoch == recipe.epochs);
        due.then(|| interrupt::check().and_then(|()| self.calibrate())).transpose()?;
        let val_dice = due.then(|| self.validation_dice(epoch)).transpose()?.flatten();
        let val_loss =
            (due && recipe.schedule == Schedule::Plateau).then(|| self.validation_loss()).transpose()?.flatten();
        let Progress { history, current, .. } = &self.progress;
        Ok(Epoch {
            epoch,
            loss: current.loss(),
            val_loss,
            val_dice,
            rate: recipe.rate_at(history, 1.0),
            skipped: current.skipped,
            seconds: current.seconds + started.elapsed().as_secs_f64(),
            images_per_second: (current.steps * recipe.batch) as f64 / current.seconds,
        })
    }

    /// Averaged weights need statistics of their own before they can predict.
    fn calibrate(&mut self) -> Result<()> {
        let Job { recipe, team, .. } = self.job;
        let batches = recipe.average.then(|| recipe.calibration_batches(self.pace.steps));
        batches
            .map_or(Ok(()), |batches| team.calibrate(&mut self.learner.model, &self.sampler, self.job.seed(), batches))
    }

    fn validation_dice(&mut self, epoch: usize) -> Result<Option<f64>> {
        let (dataset, cases) = (&self.job.dataset, &self.split.val);
        let mut predictor = Predictor { members: std::slice::from_mut(&mut self.learner), mirror: false };
        if self.assessed.is_some_and(|assessed| assessed.elapsed() < ASSESS_EVERY) {
            return predictor.dice(dataset, cases);
        }
        let (evaluation, examples) = predictor.assess(dataset, cases)?;
        let (dice, weights) = (evaluation.overall.mean.dice, format!("the weights of epoch {epoch}"));
        self.page.results = Some(Results { split: "Validation", weights, evaluation, examples });
        self.assessed = Some(Instant::now());
        Ok(dice)
    }

    /// The training loss in inference mode, over the same unwarped validation batches every time.
    fn validation_loss(&mut self) -> Result<Option<f64>> {
        let Member { model, preprocessing, batch: samples } = &mut self.learner;
        let (sampler, mut batch) =
            (Sampler::new(&self.job.dataset, &self.split.val, preprocessing, self.job.recipe.batch)?, Batch::default());
        let losses = (0..sampler.steps_per_epoch()).map(|step| {
            interrupt::check()?;
            sampler.fill(self.job.seed(), 0, step, &mut batch)?;
            team::validation_loss(model, *samples, &batch)
        });
        Ok(mean(losses.collect::<Result<Vec<_>>>()?).filter(|loss| loss.is_finite()))
    }

    /// Copies the state off the device, and has it written. Every step that was started must have been counted.
    fn save(&mut self, kind: Kind) -> Result<()> {
        let (Member { model, preprocessing, .. }, resumable) = (&mut self.learner, kind == Kind::Last);
        let header = Header {
            network: self.network,
            preprocessing: preprocessing.clone(),
            epoch: self.progress.history.0.len(),
            training: resumable.then(|| serde_json::to_value(&self.progress)).transpose()?,
        };
        self.saver.save(kind, header, |snapshot| model.snapshot(resumable, snapshot))?;
        if resumable {
            self.saved = Instant::now();
        }
        Ok(())
    }

    /// Scores the best weights, read back from their file, on the test cases.
    fn test(mut self, ending: &str) -> Result<Outcome> {
        let Checkpoint { header, arrays } = Checkpoint::read(&self.folder.file(BEST))?;
        self.learner.model.set_weights(&arrays)?;
        let (seconds, place) = (self.progress.history.0.iter().map(|epoch| epoch.seconds).sum::<f64>(), self.place());
        let mut status = format!("{ending} {place}, in {}.", duration(seconds + self.progress.current.seconds));
        let val_dice = self.progress.history.best().and_then(|best| best.val_dice);
        if let Some(dice) = val_dice {
            status += &format!(" The best validation Dice is {dice:.4}, at epoch {}.", header.epoch);
        }
        say(&status);
        let mut predictor = Predictor { members: std::slice::from_mut(&mut self.learner), mirror: false };
        let weights =
            val_dice.map_or("the latest weights".into(), |_| format!("the weights of epoch {}", header.epoch));
        let test = self.page.finish(self.folder, &mut predictor, &self.job.dataset, &self.split.test, weights)?;
        self.page.write(self.folder, &status, &self.progress.history)?;
        Ok(Outcome { run: self.folder.path().into(), val_dice, test })
    }

    fn place(&self) -> String {
        format!("after {} of {}", self.progress.history.0.len(), counted(self.pace.epochs, "epoch"))
    }
}
