//! Trains one model in one folder: steps, validation, checkpoints, and the test at the end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{HumanBytes, HumanCount};
use serde::{Deserialize, Serialize};

use super::clock::Clock;
use super::events::Events;
use super::folder::{CONFIG, HISTORY, REPORT, RunFolder, TEST};
use super::history::{History, Row};
use super::job::Job;
use super::meter::{Meter, Pace};
use super::page::Page;
use super::prefetch::Prefetch;
use super::recipe::{Keep, Length, Recipe, Schedule};
use super::saver::{Kind, Saver};
use super::timeline::Timeline;
use super::validation::{INFERENCE_COST, Validation, voxels};
use super::{Options, Outcome};
use crate::backend::Pending;
use crate::checkpoint::{BEST, Checkpoint, Header, LAST};
use crate::data::{Sampler, Split, Summary};
use crate::engine;
use crate::interrupt::{self, Interrupted};
use crate::messages::{counted, duration, say, usage};
use crate::nets::Network;
use crate::predict::{Member, Predictor, check_scoring_memory};
use crate::report::Results;

const SAVE_EVERY: Duration = Duration::from_secs(60);
/// Distances and pictures cost more than Dice, so the report's validation scores are renewed only this often.
const ASSESS_EVERY: Duration = Duration::from_secs(60);
/// This many skipped steps in a row, or a whole epoch of them, mean that training has diverged.
const MOST_SKIPPED: usize = 50;

/// Validations that choose the weights may take this many times as long as those that draw the curve.
const CHOOSING_COST: usize = 4;
/// For the time that the last checkpoints take: weights twice and two moments, to an ordinary disk.
const SAVED_PARAMETERS_PER_SECOND: f64 = 3e7;

/// Where training stands. With the tensors of [`LAST`] and the settings, it decides every later step.
#[derive(Default, Serialize, Deserialize)]
struct Progress {
    /// [`Dataset::fingerprint`](crate::data::Dataset::fingerprint), as text since JSON readers round large numbers.
    dataset: String,
    /// The same for the scans' spacings. Checkpoints of version 1 have none.
    #[serde(default)]
    spacings: Option<String>,
    history: History,
    /// The row that is under way.
    current: Tally,
}

impl Progress {
    fn steps(&self) -> usize {
        self.history.steps() + self.current.steps
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Tally {
    steps: usize,
    skipped: usize,
    loss_sum: f64,
    seconds: f64,
}

impl Tally {
    fn loss(&self) -> Option<f64> {
        (self.steps > self.skipped).then(|| self.loss_sum / (self.steps - self.skipped) as f64)
    }
}

/// The steps that have been started, and that [`Tally`] does not count yet.
struct Flight {
    outcomes: VecDeque<Pending<engine::Outcome>>,
    /// Up to when the tally has counted the time.
    counted: Instant,
}

pub struct Session<'a> {
    job: &'a Job,
    options: Options,
    split: &'a Split,
    folder: &'a RunFolder,
    network: Network,
    learner: Member,
    progress: Progress,
    /// The steps that the model has been given. Unless `progress` has counted as many, its state is unknown.
    started: usize,
    skipped_in_a_row: usize,
    timeline: Timeline,
    pace: Pace,
    clock: Option<Clock>,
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
        options: Options,
        split: &'a Split,
        folder: &'a RunFolder,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let last = folder.file(LAST);
        let stored = last.exists().then(|| Checkpoint::read(&last)).transpose()?;
        let fingerprint = format!("{:016x}", job.dataset.fingerprint());
        let (preprocessing, mut progress) = match &stored {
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
        let spacings = format!("{:016x}", job.dataset.spacings_fingerprint());
        let is_same = *progress.spacings.get_or_insert(spacings.clone()) == spacings;
        ensure!(is_same, "a scan's spacing has changed since this run began; {remedy}");

        let (sampler, batch) = (Arc::new(job.sampler(split, &preprocessing)?), job.recipe.batch);
        let recipe = Recipe { length: options.length().unwrap_or(job.recipe.length), ..job.recipe };
        let timeline = Timeline::new(&recipe, sampler.steps_per_epoch(), options.pacing.first().copied());
        for row in progress.history.0.iter_mut().filter(|row| row.step == 0) {
            row.step = row.epoch * timeline.steps_per_epoch;
        }
        let first = progress.steps();
        let reached = match recipe.length {
            Length::Epochs(_) => format!("epoch {}, so --epochs", timeline.epoch(first)),
            Length::Steps(_) => format!("step {first}, so --steps"),
        };
        usage(first <= timeline.total(), format!("this run has reached {reached} cannot be less"))?;

        let network = job.network(&preprocessing);
        let blueprint = job.workload(network, &preprocessing).blueprint(batch)?;
        let (footprint, mut page) = (blueprint.footprint(), job.page(&options)?);
        let (held_out, model) =
            ([&split.val[..], &split.test].concat(), if job.device.is_gpu() { 0 } else { footprint.bytes });
        check_scoring_memory(&job.dataset, &held_out, &preprocessing, job.splits.len(), model)?;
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

        job.team.assign(job, split, &preprocessing, first)?;
        let mut model = job.team.build(blueprint, job.seed())?;
        if let Some(Checkpoint { arrays, .. }) = stored {
            let restored = model.set_weights(&arrays).and_then(|()| model.set_optimizer_state(&arrays));
            restored.with_context(|| format!("cannot resume from {}", last.display()))?;
            say(format!("resuming   after {}", counted(first, "step")));
        } else if let Some(note) = job.start.apply(&mut model)? {
            say(format!("start      {note}"));
        }
        job.team.share(&mut model, first)?;
        folder.write(CONFIG, &page.config)?;
        super::splits::record(job, split, folder)?;

        let validation = INFERENCE_COST * (split.val.len() * timeline.steps_per_epoch) as f64
            / (split.train.len() as f64 * timeline.validation_interval() as f64);
        let pace = Pace { batch, validation: validation.min(0.1), deadline, is_fitted: job.is_fitted };
        let mirror = options.test_mirror == Some(true);
        Ok(Self {
            job,
            options,
            split,
            folder,
            network,
            learner: Member { model, preprocessing, batch: sampler.samples.len(), mirror },
            progress,
            started: first,
            skipped_in_a_row: 0,
            timeline,
            pace,
            clock: deadline.map(|deadline| Clock::new(deadline, first)),
            batches: Prefetch::start(sampler.clone(), job.seed(), first),
            sampler,
            page,
            saver: Saver::new(folder.path()),
            saved: Instant::now(),
            assessed: None,
        })
    }

    /// Trains to the end and tests. A signal saves the run and fails with [`Interrupted`], and an error saves it too.
    pub fn run(mut self) -> Result<Outcome> {
        let ending = match self.train() {
            Err(error) if !error.is::<Interrupted>() => {
                // The first error is the one to report.
                let _ = self.save_last();
                return Err(error);
            }
            ending => ending,
        };
        self.save_last()?;
        // Without any validation the latest weights stand in, until a validation replaces them. Calibrating them takes
        // time that a job which is being stopped may not have, so `last` is written first.
        if self.progress.history.best().is_none() || self.keeps_latest() && self.progress.current.steps > 0 {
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
        let mut meter = Meter::new(self.pace, self.progress.steps());
        loop {
            let history = &self.progress.history;
            if !history.0.is_empty() {
                self.saver.write(HISTORY, history.to_csv()?);
            }
            if history.steps() == self.timeline.total() {
                return Ok("Finished");
            }
            if self.options.patience.is_some_and(|patience| history.epochs_without_gain() >= patience.get()) {
                return Ok("Stopped for lack of progress");
            }
            // Scores of a shorter run must not pass for those of this one.
            self.folder.remove(TEST)?;
            self.saver.write(REPORT, self.page.to_html(&format!("Training, {}.", self.place()), history).into());
            if !self.run_row(&mut meter)? {
                return Ok("Stopped at the time limit");
            }
            let row = self.close_row()?;
            self.progress.history.0.push(row.clone());
            self.progress.current = Tally::default();
            let best = self.progress.history.best() == Some(&row);
            let is_end =
                self.job.recipe.keep == Keep::Last && row.step == self.timeline.total() && row.val_dice.is_some();
            if best || is_end || self.keeps_latest() && row.val_dice.is_some() {
                self.save(Kind::Best)?;
            }
            meter.row(&self.timeline, &row, best && self.job.recipe.keep == Keep::Best);
            events.record(&row)?;
        }
    }

    /// Runs the rest of the row's steps. Returns false if the time ran out first.
    fn run_row(&mut self, meter: &mut Meter) -> Result<bool> {
        loop {
            let step = self.progress.steps();
            let end = self.timeline.row_end(step.max(self.progress.history.steps() + 1));
            if step == end {
                return Ok(true);
            }
            let part_end = self.job.is_fitted.then(|| self.timeline.part_end(step + 1));
            let mut flight = Flight { outcomes: VecDeque::new(), counted: Instant::now() };
            let in_time = self.start_steps(part_end.map_or(end, |own| own.min(end)), &mut flight, meter);
            self.count_steps(&mut flight, 0, meter)?;
            self.check_finite()?;
            if !in_time? {
                return Ok(false);
            }
            self.time_closing()?;
            if part_end == Some(self.progress.steps()) {
                self.refit()?;
            }
        }
    }

    /// Starts the steps up to `end`, or until the clock needs the model. Returns false if the time has run out.
    fn start_steps(&mut self, end: usize, flight: &mut Flight, meter: &mut Meter) -> Result<bool> {
        // A step that is queued behind the running one spares a GPU the wait for its launch.
        let running = usize::from(self.job.device.is_gpu() && self.job.team.queues_steps());
        while self.started < end && self.clock.as_ref().and_then(Clock::wants_closing).is_none() {
            // The batch travels while earlier steps run.
            self.batches.advance()?.feed(&mut self.learner.model)?;
            self.count_steps(flight, running, meter)?;
            self.check_finite()?;
            interrupt::check()?;
            if !self.job.is_fitted && self.clock.as_ref().is_some_and(|clock| clock.left().is_zero()) {
                return Ok(false);
            }
            self.saver.check()?;
            let is_due = self.saved.elapsed() >= self.options.save_every.unwrap_or(SAVE_EVERY);
            if is_due && !self.saver.holds_last() {
                self.count_steps(flight, 0, meter)?;
                self.save(Kind::Last)?;
            }
            let rate = self.job.recipe.rate_at(&self.progress.history, self.timeline.done(self.started + 1));
            let began = self.job.team.start_step(&mut self.learner.model, rate);
            self.started += usize::from(!began.as_ref().is_err_and(|error| error.is::<Interrupted>()));
            began?;
            flight.outcomes.push_back(self.learner.model.outcome()?);
        }
        Ok(true)
    }

    /// Waits until no more than `running` steps are unfinished, and counts the others.
    fn count_steps(&mut self, flight: &mut Flight, running: usize, meter: &mut Meter) -> Result<()> {
        let (Flight { outcomes, counted }, current) = (flight, &mut self.progress.current);
        for outcome in outcomes.drain(..outcomes.len().saturating_sub(running)) {
            let outcome = outcome.wait()?;
            current.steps += 1;
            current.skipped += usize::from(!outcome.applied);
            current.loss_sum += if outcome.applied { outcome.loss } else { 0.0 };
            current.seconds += std::mem::replace(counted, Instant::now()).elapsed().as_secs_f64();
            self.skipped_in_a_row = if outcome.applied { 0 } else { self.skipped_in_a_row + 1 };
            meter.step(&self.timeline, current.loss());
        }
        Ok(())
    }

    fn check_finite(&self) -> Result<()> {
        ensure!(
            self.skipped_in_a_row < MOST_SKIPPED.min(self.timeline.steps_per_epoch).min(self.timeline.total()),
            "the loss or its gradient stays infinite or NaN. Those steps changed no weight; start a run with a lower --rate"
        );
        Ok(())
    }

    /// Tells the clock, once it asks, how long the last validation, the checkpoints and the test will take.
    fn time_closing(&mut self) -> Result<()> {
        let Some(patience) = self.clock.as_ref().and_then(Clock::wants_closing) else { return Ok(()) };
        let (started, Split { train, val, test }) = (Instant::now(), self.split);
        let sample = Validation { cases: if val.is_empty() { train } else { val }, ..self.validation() };
        let per_voxel = sample.seconds_per_voxel(&mut self.predictor(), patience)?;
        // Each fold's cases are scored once more for the whole run.
        let times = if self.job.splits.len() > 1 { 2.0 } else { 1.0 };
        let scoring = times * per_voxel * (voxels(sample.dataset, val) + voxels(sample.dataset, test)) as f64;
        let saving = self.learner.model.blueprint().parameters() as f64 / SAVED_PARAMETERS_PER_SECOND;
        let closing = Duration::from_secs_f64(scoring + saving);
        self.clock.iter_mut().for_each(|clock| clock.set_closing(closing, started.elapsed()));
        Ok(())
    }

    /// Gives the rest of the schedule the steps that there is time for. The settings have them before any checkpoint does.
    fn refit(&mut self) -> Result<()> {
        let step = self.progress.steps();
        self.timeline.refit(step, self.clock.as_mut().map_or(0, |clock| clock.steps_left(step)));
        self.options.record_pacing(vec![self.timeline.pacing()]);
        self.page.config = self.options.to_toml()?;
        self.folder.write(CONFIG, &self.page.config)
    }

    /// Validates if that is due, and sums up the row.
    fn close_row(&mut self) -> Result<Row> {
        let (started, recipe, step) = (Instant::now(), self.job.recipe, self.progress.steps());
        let due = !self.split.val.is_empty() && self.timeline.validates(step);
        due.then(|| interrupt::check().and_then(|()| self.calibrate())).transpose()?;
        let is_scored = due && self.validation().has_foreground();
        let val_dice = is_scored.then(|| self.validation_dice(step)).transpose()?.flatten();
        let has_loss = due && recipe.schedule == Schedule::Plateau;
        let val_loss = has_loss.then(|| self.validation().loss(&mut self.learner, recipe.batch)).transpose()?.flatten();
        let Progress { history, current, .. } = &self.progress;
        Ok(Row {
            epoch: self.timeline.epoch(step),
            loss: current.loss(),
            val_loss,
            val_dice,
            rate: recipe.rate_at(history, self.timeline.done(step)),
            skipped: current.skipped,
            step,
            seconds: current.seconds + started.elapsed().as_secs_f64(),
            images_per_second: (current.steps * recipe.batch) as f64 / current.seconds,
        })
    }

    /// Averaged weights need statistics of their own before they can predict.
    fn calibrate(&mut self) -> Result<()> {
        let Job { recipe, team, .. } = self.job;
        let batches = recipe.average.then(|| Recipe::calibration_batches(&self.timeline));
        batches
            .map_or(Ok(()), |batches| team.calibrate(&mut self.learner.model, &self.sampler, self.job.seed(), batches))
    }

    /// Whether the validations on the way may be mere samples, which must choose no weights.
    fn keeps_latest(&self) -> bool {
        self.job.recipe.keep == Keep::Last && !self.timeline.logs_epochs()
    }

    fn validation(&self) -> Validation<'a> {
        Validation { dataset: &self.job.dataset, cases: &self.split.val, seed: self.job.seed() }
    }

    fn predictor(&mut self) -> Predictor<'_> {
        Predictor::new(std::slice::from_mut(&mut self.learner))
    }

    fn validation_dice(&mut self, step: usize) -> Result<Option<f64>> {
        let (validation, is_last) = (self.validation(), step == self.timeline.total());
        // Where the last weights are kept, earlier validations only draw the curve, and may be cheaper.
        let is_curve = self.job.recipe.keep == Keep::Last && !is_last;
        if !is_last && !self.timeline.logs_epochs() {
            match validation.cost(&self.learner, self.timeline.validation_interval())? {
                (_, ..=1) => {}
                (batches, _) if is_curve => return validation.sampled_dice(&mut self.learner, batches),
                // Those that choose the weights score whole cases, and are rarer instead.
                (_, times) if !(self.progress.history.0.len() + 1).is_multiple_of(times.div_ceil(CHOOSING_COST)) => {
                    return Ok(None);
                }
                _ => {}
            }
        }
        let is_replaced = is_last && !self.split.test.is_empty();
        let is_fresh = !is_last && self.assessed.is_some_and(|assessed| assessed.elapsed() < ASSESS_EVERY);
        let mut predictor = self.predictor();
        predictor.mirror &= !is_curve;
        if is_replaced || is_fresh {
            return predictor.dice(validation.dataset, validation.cases);
        }
        let (evaluation, examples) = predictor.assess(validation.dataset, validation.cases)?;
        let (dice, weights) = (evaluation.overall.mean.dice, format!("the weights of step {step}"));
        self.page.results = Some(Results { split: "Validation", weights, evaluation, examples });
        self.assessed = Some(Instant::now());
        Ok(dice)
    }

    fn save_last(&mut self) -> Result<()> {
        ensure!(self.started == self.progress.steps(), "a step has failed");
        self.saver.flush()?;
        self.save(Kind::Last)
    }

    /// Copies the state off the device, and has it written. Every step that was started must have been counted.
    fn save(&mut self, kind: Kind) -> Result<()> {
        let (Member { model, preprocessing, mirror, .. }, resumable) = (&mut self.learner, kind == Kind::Last);
        let step = self.progress.steps();
        let header = Header {
            network: self.network,
            preprocessing: preprocessing.clone(),
            epoch: step / self.timeline.steps_per_epoch,
            step,
            mirror: *mirror,
            training: resumable.then(|| serde_json::to_value(&self.progress)).transpose()?,
        };
        self.saver.save(kind, header, |snapshot| model.snapshot(resumable, snapshot))?;
        if resumable {
            self.saved = Instant::now();
        }
        Ok(())
    }

    /// Scores the weights that were kept, read back from their file, on the test cases.
    fn test(mut self, ending: &str) -> Result<Outcome> {
        let Checkpoint { header, arrays } = Checkpoint::read(&self.folder.file(BEST))?;
        self.learner.model.set_weights(&arrays)?;
        let (rows, step) = (&self.progress.history.0, header.step.max(header.epoch * self.timeline.steps_per_epoch));
        let seconds = rows.iter().map(|row| row.seconds).sum::<f64>() + self.progress.current.seconds;
        let mut status = format!("{ending} {}, in {}.", self.place(), duration(seconds));
        let val_dice = rows.iter().find(|row| row.step == step).and_then(|row| row.val_dice);
        let weights = if step == self.progress.steps() {
            "the last weights".to_owned()
        } else {
            format!("the weights of step {step} (epoch {})", self.timeline.epoch(step))
        };
        if let Some(dice) = val_dice {
            status += &format!(" The run keeps {weights}, whose validation Dice is {dice:.4}.");
        }
        say(&status);
        let mut predictor = Predictor::new(std::slice::from_mut(&mut self.learner));
        let test = self.page.finish(self.folder, &mut predictor, self.job, self.split, weights)?;
        self.page.write(self.folder, &status, &self.progress.history)?;
        Ok(Outcome { run: self.folder.path().into(), val_dice, test })
    }

    fn place(&self) -> String {
        let (timeline, step) = (&self.timeline, self.progress.steps());
        match self.job.recipe.length {
            Length::Epochs(epochs) => {
                format!("after {} of {}", step / timeline.steps_per_epoch, counted(epochs, "epoch"))
            }
            Length::Steps(_) => format!("after {step} of {}", counted(timeline.total(), "step")),
        }
    }
}
