//! The training loop of one model: steps, validation, and the choice of weights. It reads and writes no file, and
//! reports all that happens as an [`Event`].

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::clock::Clock;
use super::event::{Event, Observer, SaveKind, SavePoint, State, Tally};
use super::history::Row;
use super::prefetch::Prefetch;
use super::validation::{Validation, voxels};
use super::{Job, Keep, Schedule};
use crate::Cancelled;
use crate::backend::Pending;
use crate::checkpoint::Header;
use crate::data::{Sampler, SeenImages, Split};
use crate::engine::Outcome;
use crate::predict::{Member, Predictor};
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
/// Averaged weights get their statistics from a forward pass for every eight steps, which adds about 3% to them.
const STEPS_PER_BN_BATCH: usize = 8;
const BN_BATCHES: RangeInclusive<usize> = 8..=32;

pub struct Trainer<'a> {
    pub state: State,
    pub learner: Member,
    job: &'a Job,
    split: &'a Split,
    seen: SeenImages,
    validation: Validation<'a>,
    sampler: Arc<Sampler>,
    batches: Prefetch,
    clock: Option<Clock>,
    /// The steps that the model has been given. Unless `state` has counted as many, its weights are unknown.
    started: usize,
    /// Those of them that `state` does not count yet.
    in_flight: VecDeque<Pending<Outcome>>,
    skipped_in_a_row: usize,
    /// When a step was last counted, a checkpoint offered, and every metric taken.
    counted: Instant,
    saved: Instant,
    assessed: Option<Instant>,
}

impl<'a> Trainer<'a> {
    /// `learner` has the weights and the optimizer's state that belong to `state`.
    pub fn new(
        job: &'a Job,
        split: &'a Split,
        seen: SeenImages,
        state: State,
        learner: Member,
        sampler: Sampler,
    ) -> Result<Self> {
        let (first, seed, sampler) = (state.step(), state.config.seed, Arc::new(sampler));
        let interval = state.timeline.validation_interval();
        Ok(Self {
            validation: Validation::new(&job.dataset, &split.val, seed, &learner, interval, job.group.token())?,
            batches: Prefetch::start(sampler.clone(), seed, first),
            clock: state.deadline.map(|deadline| Clock::new(deadline, first)),
            started: first,
            in_flight: VecDeque::new(),
            skipped_in_a_row: 0,
            counted: Instant::now(),
            saved: Instant::now(),
            assessed: None,
            state,
            learner,
            job,
            split,
            seen,
            sampler,
        })
    }

    /// Trains to the end, and returns why it ended. A run that fails or is cancelled is offered for saving too.
    pub fn fit(&mut self, observer: &mut dyn Observer) -> Result<&'static str> {
        let ending = observer.observe(&mut Event::Start, &self.state).and_then(|()| self.run_rows(observer));
        let has_failed = ending.as_ref().is_err_and(|error| !error.is::<Cancelled>());
        let mut saved = self.save(SaveKind::Final, observer);
        // Without any validation the latest weights stand in, until a validation replaces them. Their statistics take
        // time that a job which is being stopped may not have, so the final checkpoint went first.
        if !has_failed && (self.state.best().is_none() || self.keeps_latest() && self.state.progress.current.steps > 0)
        {
            saved = saved.and_then(|()| self.update_bn()).and_then(|()| self.save(SaveKind::Best, observer));
        }
        let closed = saved.and(observer.observe(&mut Event::End, &self.state));
        if has_failed { ending } else { closed.and(ending) }
    }

    pub fn predictor(&mut self) -> Predictor<'_> {
        Predictor::new(std::slice::from_mut(&mut self.learner)).cancelled_by(self.job.group.token())
    }

    fn run_rows(&mut self, observer: &mut dyn Observer) -> Result<&'static str> {
        loop {
            if let Some(ending) = self.state.ending() {
                return Ok(ending);
            }
            if !self.run_row(observer)? {
                return Ok("Stopped at the time limit");
            }
            let row = self.close_row()?;
            self.state.progress.history.0.push(row.clone());
            self.state.progress.current = Tally::default();
            let is_end = self.state.config.keep == Keep::Last && row.step == self.state.total_steps();
            if self.state.best() == Some(&row) || row.val_dice.is_some() && (is_end || self.keeps_latest()) {
                self.save(SaveKind::Best, observer)?;
            }
            observer.observe(&mut Event::Row(&row), &self.state)?;
        }
    }

    /// Runs the rest of the row's steps. Returns false if the time ran out first.
    fn run_row(&mut self, observer: &mut dyn Observer) -> Result<bool> {
        loop {
            let (step, State { timeline, progress, is_fitted, .. }) = (self.state.step(), &self.state);
            let end = timeline.row_end(step.max(progress.history.steps() + 1));
            if step == end {
                return Ok(true);
            }
            let part_end = is_fitted.then(|| timeline.part_end(step + 1));
            self.counted = Instant::now();
            let in_time = self.start_steps(part_end.map_or(end, |own| own.min(end)), observer);
            self.count_steps(0, observer)?;
            if !in_time? {
                return Ok(false);
            }
            self.time_closing()?;
            if part_end == Some(self.state.step()) {
                let (step, state) = (self.state.step(), &mut self.state);
                state.timeline.refit(step, self.clock.as_mut().map_or(0, |clock| clock.steps_left(step)));
                state.config.set_pacing(vec![state.timeline.pacing()]);
                observer.observe(&mut Event::Refit, state)?;
            }
        }
    }

    /// Starts the steps up to `end`, or until the clock needs the model. Returns false if the time has run out.
    fn start_steps(&mut self, end: usize, observer: &mut dyn Observer) -> Result<bool> {
        // A step that is queued behind the running one spares a GPU the wait for its launch.
        let (group, seconds) = (&self.job.group, self.state.config.save_every.unwrap_or(SAVE_EVERY));
        let running = usize::from(self.job.device.is_gpu() && group.queues_steps());
        while self.started < end && self.clock.as_ref().and_then(Clock::wants_closing).is_none() {
            // The batch travels while earlier steps run.
            self.batches.advance()?.feed(&mut self.learner.model)?;
            self.count_steps(running, observer)?;
            group.token().check()?;
            if !self.state.is_fitted && self.clock.as_ref().is_some_and(|clock| clock.left().is_zero()) {
                return Ok(false);
            }
            if self.saved.elapsed() >= seconds {
                self.count_steps(0, observer)?;
                self.save(SaveKind::Periodic, observer)?;
                self.saved = Instant::now();
            }
            let rate = self.rate(self.started + 1);
            let began = group.start_step(&mut self.learner.model, rate);
            self.started += usize::from(!began.as_ref().is_err_and(|error| error.is::<Cancelled>()));
            began?;
            self.in_flight.push_back(self.learner.model.outcome()?);
        }
        Ok(true)
    }

    /// Waits until no more than `running` steps are unfinished, and counts the others.
    fn count_steps(&mut self, running: usize, observer: &mut dyn Observer) -> Result<()> {
        while let Some(outcome) = (self.in_flight.len() > running).then(|| self.in_flight.pop_front()).flatten() {
            let (outcome, current) = (outcome.wait()?, &mut self.state.progress.current);
            current.steps += 1;
            current.skipped += usize::from(!outcome.applied);
            current.loss_sum += if outcome.applied { outcome.loss } else { 0.0 };
            current.seconds += std::mem::replace(&mut self.counted, Instant::now()).elapsed().as_secs_f64();
            self.skipped_in_a_row = if outcome.applied { 0 } else { self.skipped_in_a_row + 1 };
            observer.observe(&mut Event::Step, &self.state)?;
        }
        let timeline = &self.state.timeline;
        ensure!(
            self.skipped_in_a_row < MOST_SKIPPED.min(timeline.steps_per_epoch).min(timeline.total()),
            "the loss or its gradient stays infinite or NaN. Those steps changed no weight; start a run with a lower --rate"
        );
        Ok(())
    }

    fn rate(&self, step: usize) -> f64 {
        let State { config, progress, timeline, .. } = &self.state;
        config.rate * config.schedule.factor(&progress.history, timeline.done(step))
    }

    /// Tells the clock, once it asks, how long the last validation, the checkpoints and the test will take.
    fn time_closing(&mut self) -> Result<()> {
        let Some(patience) = self.clock.as_ref().and_then(Clock::wants_closing) else { return Ok(()) };
        let (started, Split { train, val, test }) = (Instant::now(), self.split);
        let sample = Validation { cases: if val.is_empty() { train } else { val }, ..self.validation };
        let per_voxel = sample.seconds_per_voxel(&mut self.predictor(), patience)?;
        // Each fold's cases are scored once more for the whole run.
        let times = if self.job.splits.len() > 1 { 2.0 } else { 1.0 };
        let [val, test] = [val, test].map(|cases| voxels(sample.dataset, cases) as f64);
        let tuning = if self.state.config.postprocess { val } else { 0.0 };
        let scoring = per_voxel * (times * (val + test) + tuning);
        let saving = self.learner.model.blueprint().parameters() as f64 / SAVED_PARAMETERS_PER_SECOND;
        let closing = Duration::from_secs_f64(scoring + saving);
        self.clock.iter_mut().for_each(|clock| clock.set_closing(closing, started.elapsed()));
        Ok(())
    }

    /// Validates if that is due, and sums up the row.
    fn close_row(&mut self) -> Result<Row> {
        let (started, step, batch) = (Instant::now(), self.state.step(), self.state.config.batch);
        let (mut val_dice, mut val_loss) = (None, None);
        if !self.split.val.is_empty() && self.state.timeline.validates(step) {
            self.job.group.token().check()?;
            self.update_bn()?;
            if self.validation.has_foreground() {
                val_dice = self.validation_dice(step)?;
            }
            if self.state.config.schedule == Schedule::Plateau {
                val_loss = self.validation.loss(&mut self.learner, batch)?;
            }
        }
        let Tally { steps, skipped, seconds, .. } = self.state.progress.current;
        Ok(Row {
            epoch: self.state.timeline.epoch(step),
            loss: self.state.loss(),
            val_loss,
            val_dice,
            rate: self.rate(step),
            skipped,
            step,
            seconds: seconds + started.elapsed().as_secs_f64(),
            images_per_second: (steps * batch) as f64 / seconds,
        })
    }

    /// Averaged weights need statistics of their own before they can predict.
    fn update_bn(&mut self) -> Result<()> {
        let State { config, timeline, .. } = &self.state;
        if !config.average {
            return Ok(());
        }
        let affordable = timeline.validation_interval() / STEPS_PER_BN_BATCH;
        let batches = affordable.clamp(*BN_BATCHES.start(), *BN_BATCHES.end()).min(timeline.steps_per_epoch);
        self.job.group.update_bn(&mut self.learner.model, &self.sampler, config.seed, batches)
    }

    /// Whether the validations on the way may be mere samples, which must choose no weights.
    fn keeps_latest(&self) -> bool {
        self.state.config.keep == Keep::Last && !self.state.timeline.logs_epochs()
    }

    fn validation_dice(&mut self, step: usize) -> Result<Option<f64>> {
        let (validation, is_last) = (self.validation, step == self.state.total_steps());
        // Where the last weights are kept, earlier validations only draw the curve, and may be cheaper.
        let is_curve = self.state.config.keep == Keep::Last && !is_last;
        if !is_last && !self.state.timeline.logs_epochs() && validation.excess > 1 {
            if is_curve {
                return validation.sampled_dice(&mut self.learner);
            }
            // Those that choose the weights score whole cases, and are rarer instead.
            if !(self.state.history().len() + 1).is_multiple_of(validation.excess.div_ceil(CHOOSING_COST)) {
                return Ok(None);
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
        self.state.results = Some(Results { split: "Validation", weights, evaluation, examples });
        self.assessed = Some(Instant::now());
        Ok(dice)
    }

    fn save(&mut self, kind: SaveKind, observer: &mut dyn Observer) -> Result<()> {
        let (step, Member { model, preprocessing, mirror, .. }) = (self.state.step(), &mut self.learner);
        ensure!(self.started == step, "a step has failed");
        let header = &Header {
            postprocessing: Default::default(),
            network: self.state.config.network(preprocessing),
            preprocessing: preprocessing.clone(),
            epoch: step / self.state.timeline.steps_per_epoch,
            step,
            mirror: *mirror,
            seen: Some(self.seen.clone()),
            training: (kind != SaveKind::Best).then(|| serde_json::to_value(&self.state.progress)).transpose()?,
        };
        observer.observe(&mut Event::Save(SavePoint { kind, header, model }), &self.state)
    }
}
