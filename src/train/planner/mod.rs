//! Plans a run from the data, the device and the time, as nnU-Net does from the data and the memory.
//!
//! Each of a few [`TIERS`] is laid over the dataset, and the largest that the time gives enough steps is taken. Whatever
//! the options give stays as it is. Only a run with a time limit times anything.

mod cost;
mod dimensions;
mod tiers;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::clock::LEAST_TRAINING;
use super::validation::INFERENCE_COST;
use super::{Config, Length, ModelOptions, Options, RecipeName, describe};
use crate::backend::{Device, DeviceChoice};
use crate::data::{DataOptions, Dataset, Fit, Sizing, Survey};
use crate::messages::{Usage, counted, duration, usage};
use crate::nets::{Architecture, BatchShape, NetworkSpec};
use crate::predict::Predictor;
use crate::stopwatch::Stopwatch;
use crate::workload::Workload;
use cost::Reference;
use dimensions::Decision;
use tiers::{Choice, TIERS, Tier, VOLUME_TIERS};

/// The share of the cases that is validated and tested at the end.
const HELD_OUT: f64 = 0.3;
/// What validations on the way, augmentation and saving add to the steps.
const OVERHEAD: f64 = 1.06;
/// Weights that have been trained before need this many times fewer steps.
const FINE_TUNING: usize = 4;
/// A plan with fewer steps is warned of.
const FEW_STEPS: usize = 200;
/// Unless the smallest 3D network gets this many steps, a 2D one does at least as well.
const LEAST_STEPS_IN_3D: usize = 2_000;
/// The images are read after the plan is made, and the cost hardly depends on their channels.
const CHANNELS: usize = 3;
/// The steps by which a device is timed, and the share of the time limit that they may take.
const TIMED_STEPS: usize = 5;
const TIMED_SHARE: f64 = 0.005;

/// What is chosen for a run.
struct Plan {
    architecture: Architecture,
    batch: usize,
    length: Length,
    /// Whether to test and predict with mirrored views, if the data allows that.
    test_mirror: bool,
    sizing: (Sizing, String),
    /// On the [`Reference`]: a step, and the last validation with the test.
    step_seconds: f64,
    closing_seconds: f64,
}

pub struct Planner<'a> {
    pub options: &'a Options,
    /// Those over their recipe. Its network has the paper's shape where they are silent.
    pub base: &'a Config,
    pub device: &'a Device,
    pub deadline: Option<Instant>,
    /// Whether to print the plan as soon as it is made.
    pub announces: bool,
}

/// Opens a dataset as `d2hu train` with no further flags would.
pub fn open_as_planned(path: &Path, reading: DataOptions) -> Result<Dataset> {
    // A GPU that cannot be used is no reason not to look at the data.
    let device = Device::open(DeviceChoice::Auto).or_else(|_| Device::open(DeviceChoice::Cpu))?;
    let options = &Options { reading, ..Options::default() };
    let base = &Config::new(options, Architecture::default())?;
    Ok(Planner { options, base, device: &device, deadline: None, announces: false }.open(path)?.0)
}

impl Planner<'_> {
    /// Plans from the masks, and then reads the images at the size that was chosen.
    pub fn open(&self, path: &Path) -> Result<(Dataset, Config)> {
        let mut made = None;
        let dataset = Dataset::open_planned(path, &self.base.reading, |reading, survey| {
            let (plan, decision) = self.plan(reading, survey)?;
            self.announces.then(|| self.announce(&plan, survey.volumes.then_some(decision)));
            Ok(made.insert(plan).sizing.clone())
        })?;
        let Plan { architecture, batch, length, test_mirror, .. } =
            made.expect("a dataset that has opened was planned");
        let reading = dataset.resolved_options();
        Ok((dataset, Config { architecture, batch, length, test_mirror, reading, ..self.base.clone() }))
    }

    /// False for a paper's recipe, which leaves nothing to choose.
    fn is_free(&self) -> bool {
        self.base.recipe != RecipeName::Paper
    }

    pub fn plans_batch(&self) -> bool {
        self.is_free() && self.options.batch.is_none()
    }

    /// Whether the run's steps are to be whatever fits its time limit.
    pub fn fits_steps(&self) -> bool {
        self.deadline.is_some() && self.plans_steps()
    }

    /// A schedule that a time limit cut off would end at a high rate, so it is fitted in a paper's recipe too.
    fn plans_steps(&self) -> bool {
        let is_cut_off = self.deadline.is_some() && self.base.schedule.anneals();
        self.options.length().is_none() && (self.is_free() || is_cut_off)
    }

    /// The flags that choose a network, if the planner shapes it. `--max-width` and `--backbone` name one of the papers'.
    fn given(&self) -> Option<ModelOptions> {
        let Options { network, init, encoder_weights, .. } = self.options;
        let is_named = network.max_width.is_some()
            || network.backbone.is_some()
            || init.is_some()
            || matches!(self.base.architecture, Architecture::Custom { .. });
        let backbone = encoder_weights.as_ref().and(ModelOptions::of(self.base.architecture).backbone);
        (self.is_free() && !is_named).then(|| ModelOptions { backbone, ..network.clone() })
    }

    /// The models that this command trains.
    fn models(&self) -> usize {
        self.options.folds.filter(|_| self.options.fold.is_none()).unwrap_or(1)
    }

    fn plan(&self, reading: &DataOptions, survey: &Survey) -> Result<(Plan, Decision)> {
        let is_ignored = reading.fit == Some(Fit::Resize) && reading.downsample.is_some_and(|factor| factor != 1.0);
        usage(!is_ignored, "--downsample is for --fit patches; --size sets the size of resized images")?;
        let (given, reference) = (self.given(), Reference::of(self.device));
        let choice = Choice { survey, reading, base: self.base.architecture, given: given.as_ref(), is_3d: true };
        let until = |deadline: Instant| deadline.saturating_duration_since(Instant::now()).as_secs_f64();
        let left = || self.deadline.map_or(reference.default_seconds(), |end| until(end) / self.models() as f64);
        let decision = match dimensions::given(choice, self.options.init.is_some())? {
            Some(decision) => decision,
            None => {
                let (plan, least) = (self.within(choice, left())?, self.lay_out(&VOLUME_TIERS[0], choice, left())?);
                let pixel = plan.sizing.0.downsample * plan.architecture.stride() as f64;
                dimensions::suited(choice, pixel, least.steps_in(left()) >= LEAST_STEPS_IN_3D)
            }
        };
        let choice = Choice { is_3d: decision.is_ok(), ..choice };
        let first = self.within(choice, left())?;
        if !self.fits_steps() {
            return Ok((first, decision));
        }
        // In powers of two, so that a machine's noise seldom changes the network.
        let speed = self.speed(&first, survey, Duration::from_secs_f64(TIMED_SHARE * left()));
        let plan = self.within(choice, left() * speed.log2().round().exp2())?;
        Ok((Plan { length: Length::Steps(plan.steps_in(left() * speed)), ..plan }, decision))
    }

    /// The plan for `seconds` on the reference.
    fn within(&self, choice: Choice, seconds: f64) -> Result<Plan> {
        let is_trained = self.options.is_fine_tuning();
        // The tier is that of the whole D2HU-Net, so that its ablations differ from it in nothing else.
        let whole = ModelOptions { model: Some(super::ModelName::D2hu), ..ModelOptions::default() };
        let base = if let Architecture::D2hu(_) = choice.base { whole.architecture(choice.base)? } else { choice.base };
        let affords = |tier: &&Tier| {
            let least = tier.least_steps / if is_trained { FINE_TUNING } else { 1 };
            self.lay_out(tier, Choice { base, ..choice }, seconds).is_ok_and(|plan| plan.steps_in(seconds) >= least)
        };
        let tiers: &[Tier] = if choice.is_3d { &VOLUME_TIERS } else { &TIERS };
        self.lay_out(tiers.iter().rev().find(affords).unwrap_or(&tiers[0]), choice, seconds)
    }

    fn lay_out(&self, tier: &Tier, choice: Choice, seconds: f64) -> Result<Plan> {
        let survey = choice.survey;
        let (architecture, reading, reason) = tier.lay_out(choice);
        let reading = if self.is_free() { &reading } else { choice.reading };
        let (sizing, _) = survey.sizing(reading, architecture.multiple());
        let batch = if self.plans_batch() { tier.batch.max(self.device.rank().count) } else { self.base.batch };
        let test_mirror = self.options.test_mirror.unwrap_or(choice.given.is_some() && sizing.fit == Fit::Resize);

        let (window, network) =
            (sizing.window(), NetworkSpec { channels: CHANNELS, classes: survey.classes.max(1), architecture });
        let shape = BatchShape { batch, depth: sizing.depth(), height: window.height, width: window.width };
        let step_seconds = Reference::of(self.device).step_seconds(network, shape, self.base.update_rule());
        let step_seconds = step_seconds.map_err(Usage::from)?;
        let slices = sizing
            .volume
            .map_or(survey.slices as f64 / survey.cases as f64, |depth| survey.depth as f64 / depth.downsample);
        let windows = Predictor::windows(sizing.typical_slice(survey), (slices.round() as usize).max(1), &sizing);
        let passes = survey.cases * windows * if test_mirror { 4 } else { 1 };
        let closing_seconds = HELD_OUT * passes as f64 * INFERENCE_COST * step_seconds / batch as f64;
        let (length, sizing) = (self.base.length, (sizing, reason));
        let plan = Plan { architecture, batch, length, test_mirror, sizing, step_seconds, closing_seconds };
        Ok(if self.plans_steps() { Plan { length: Length::Steps(plan.steps_in(seconds)), ..plan } } else { plan })
    }

    /// How many times as fast as the reference this device takes the steps of `plan`. One that it cannot take is
    /// refused, or given a smaller batch, once the images are known.
    fn speed(&self, plan: &Plan, survey: &Survey, patience: Duration) -> f64 {
        let time = || {
            let workload = Workload {
                network: NetworkSpec {
                    channels: CHANNELS,
                    classes: survey.classes.max(1),
                    architecture: plan.architecture,
                },
                window: plan.sizing.0.window(),
                depth: plan.sizing.0.depth(),
                purpose: self.base.purpose(),
                device: &self.device.alone()?,
                memory: self.options.memory.map(|size| size.0),
            };
            Stopwatch::new(workload, self.device.samples(plan.batch).len())?.median(TIMED_STEPS, patience)
        };
        time().map_or(1.0, |seconds| plan.step_seconds / seconds)
    }

    fn announce(&self, plan: &Plan, decision: Option<Decision>) {
        let (reference, each) = (Reference::of(self.device), if self.models() > 1 { " for each fold" } else { "" });
        let length = match plan.length {
            Length::Epochs(epochs) => counted(epochs, "epoch"),
            Length::Steps(steps) => {
                format!("{}{}", if self.fits_steps() { "about " } else { "" }, counted(steps, "step"))
            }
        };
        log::info!("plan       {}", describe(plan.architecture));
        log::info!("           {}, batch {}, {length}{each}", plan.sizing.0, plan.batch);
        match decision {
            Some(Ok(reason)) => log::info!("           in 3D ({reason}); --dimensions 2 trains on slices"),
            Some(Err(reason)) => log::info!("           on slices ({reason}); --dimensions 3 trains in 3D"),
            None => {}
        }
        if self.plans_steps() && matches!(plan.length, Length::Steps(..FEW_STEPS)) {
            log::info!(
                "           That is too few steps for a good model. Give it more time, or a smaller network or --size"
            );
        }
        match (self.options.time_limit, plan.length) {
            (Some(limit), _) if self.fits_steps() => {
                log::info!("expected   {}, the time limit", duration(limit.as_secs_f64()))
            }
            (_, Length::Steps(steps)) => {
                let seconds =
                    self.models() as f64 * (OVERHEAD * steps as f64 * plan.step_seconds + plan.closing_seconds);
                let more =
                    if self.plans_steps() { ". For a better model, give it more time: --time-limit 1h" } else { "" };
                log::info!("expected   about {} on {}{more}", duration(seconds), reference.name());
            }
            // The steps of an epoch are known once the cases are split.
            (_, Length::Epochs(_)) => {}
        }
    }
}

impl Plan {
    /// Rounded to two digits, so that the last bits of the cost change no run.
    fn steps_in(&self, seconds: f64) -> usize {
        let training = (seconds - self.closing_seconds).max(LEAST_TRAINING * seconds);
        let steps = ((training / (OVERHEAD * self.step_seconds)) as usize).max(1);
        let unit = 10usize.pow(steps.ilog10().saturating_sub(1));
        steps / unit * unit
    }
}
