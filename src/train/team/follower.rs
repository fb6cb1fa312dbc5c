//! All that a rank other than 0 does.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::roll::{Dismissed, Meeting, Order, Roll};
use super::{Team, calibrate, step_unless_stopped};
use crate::data::{Dataset, Preprocessing, Split};
use crate::interrupt;
use crate::nets::Architecture;
use crate::train::prefetch::Prefetch;
use crate::train::start::Start;
use crate::train::{Job, Options};

/// What rank 0 has decided about one model.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    options: Options,
    architecture: Architecture,
    preprocessing: Preprocessing,
    data: PathBuf,
    fingerprint: u64,
    /// Those to train on.
    cases: Vec<usize>,
    /// The step of the run to begin with.
    first: usize,
}

impl Assignment {
    pub fn new(job: &Job, preprocessing: &Preprocessing, cases: Vec<usize>, first: usize) -> Self {
        let mut options = job.options.clone();
        options.record(&job.recipe);
        let (architecture, preprocessing) = (job.architecture, preprocessing.clone());
        Self {
            options,
            architecture,
            preprocessing,
            data: job.data.canonicalize().unwrap_or_else(|_| job.data.clone()),
            fingerprint: job.dataset.fingerprint(),
            cases,
            first,
        }
    }

    pub fn send(&self, roll: &Roll) -> Result<()> {
        let mut bytes: Vec<f64> = serde_json::to_vec(self)?.into_iter().map(f64::from).collect();
        roll.meet(Order { bytes: bytes.len(), ..Order::default() }, |meeting| meeting.broadcast(&mut bytes))
    }

    fn receive(meeting: &Meeting) -> Result<Self> {
        let mut bytes = vec![0.0; meeting.order.bytes];
        meeting.broadcast(&mut bytes)?;
        let bytes: Vec<u8> = bytes.into_iter().map(|byte| byte as u8).collect();
        serde_json::from_slice(&bytes).context("rank 0 runs another release of d2hu")
    }

    /// Trains, and returns the next assignment.
    fn carry_out(self, team: &Team, roll: &Roll) -> Result<Self> {
        let Self { options, architecture, preprocessing, data, fingerprint, cases, first } = self;
        let remedy = "every machine must have the same data at the same path";
        let dataset = Dataset::open_planned(&data, &options.reading, |_, _| Ok((preprocessing.sizing, String::new())))
            .context(remedy)?;
        ensure!(dataset.fingerprint() == fingerprint, "{} is not what rank 0 has there; {remedy}", data.display());
        let job = Job {
            recipe: options.recipe_for(architecture),
            options,
            architecture,
            start: Start::Random,
            device: team.device(None)?,
            team: team.clone(),
            data,
            dataset,
            splits: Vec::new(),
            deadline: None,
            is_fitted: false,
        };
        train(&job, roll, &preprocessing, &Split { train: cases, ..Split::default() }, first)
    }
}

/// Takes steps until another assignment comes.
fn train(job: &Job, roll: &Roll, preprocessing: &Preprocessing, split: &Split, first: usize) -> Result<Assignment> {
    interrupt::listen_quietly()?;
    let sampler = Arc::new(job.sampler(split, preprocessing)?);
    let mut batches = Prefetch::start(sampler.clone(), job.seed(), first);
    let blueprint = job.workload(job.network(preprocessing), preprocessing).blueprint(job.recipe.batch)?;
    let mut model = job.team.build(blueprint, job.seed())?;
    job.team.share(&mut model, first)?;
    batches.advance()?.feed(&mut model)?;
    loop {
        let (started, next) = roll.meet(Order::default(), |meeting| match meeting.order {
            Order { bytes: 1.., .. } => Ok((false, Some(Assignment::receive(meeting)?))),
            Order { calibrations: count @ 1.., .. } => {
                calibrate(&mut model, &sampler, job.seed(), count, || Ok(()))?;
                batches.feed(&mut model).map(|()| (false, None))
            }
            _ => Ok((step_unless_stopped(meeting, &mut model)?, None)),
        })?;
        if let Some(next) = next {
            return Ok(next);
        }
        if started {
            batches.advance()?.feed(&mut model)?;
            model.finish_step()?;
        }
    }
}

impl Team {
    /// Works for rank 0 until that has finished.
    pub fn follow(&self) -> Result<()> {
        let Some(roll) = self.roll() else { return Ok(()) };
        let mut next = roll.meet(Order::default(), Assignment::receive);
        loop {
            next = match next {
                Ok(assignment) => assignment.carry_out(self, roll),
                Err(error) if error.is::<Dismissed>() => return Ok(()),
                Err(error) => return Err(error.context(format!("rank {}", roll.collective().rank().index))),
            }
        }
    }
}
