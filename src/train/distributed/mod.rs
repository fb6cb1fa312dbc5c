//! Data-parallel training. Rank 0 runs the job as it would alone, and sends the others a [`Command`] for all that they
//! must do with it. They read no run folder and decide nothing, so a run resumes on any number of them.

mod heartbeat;
mod loss;
mod worker;

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{Config, Job};
use crate::backend::{Augmentation, Call, Collective, Device, DeviceChoice, Plan};
use crate::data::{Batch, Preprocessing, Sampler, Split};
use crate::engine::{Blueprint, Model};
use crate::messages::usage;
use crate::{CancellationToken, Cancelled};
use heartbeat::{Heartbeat, Synchronized};
pub use loss::validation_loss;
use worker::Assignment;

#[derive(Serialize, Deserialize)]
enum Command {
    /// Make ready to train another model.
    Assign(Box<Assignment>),
    Step {
        rate: f64,
    },
    UpdateBn {
        batches: usize,
    },
}

/// The ranks of a job, as one of them sees them. Where it is alone, each method does just what its name says.
#[derive(Clone, Default)]
pub struct ProcessGroup {
    /// With this rank's own device.
    ranks: Option<(Arc<Heartbeat>, DeviceChoice)>,
    token: CancellationToken,
}

impl ProcessGroup {
    pub fn alone(token: &CancellationToken) -> Self {
        Self { ranks: None, token: token.clone() }
    }

    /// Cancelling the `token` of any rank stops all.
    pub fn new(collective: Arc<dyn Collective>, device: DeviceChoice, token: &CancellationToken) -> Self {
        Self { ranks: Some((Arc::new(Heartbeat::start(collective, token.clone())), device)), token: token.clone() }
    }

    pub fn token(&self) -> &CancellationToken {
        &self.token
    }

    fn heartbeat(&self) -> Option<&Heartbeat> {
        self.ranks.as_ref().map(|(heartbeat, _)| &**heartbeat)
    }

    pub fn is_rank_0(&self) -> bool {
        self.heartbeat().is_none_or(|own| own.collective().rank().index == 0)
    }

    /// This rank's device, or where it is alone, the one that is `chosen`.
    pub(super) fn device(&self, chosen: Option<DeviceChoice>) -> Result<Device> {
        let Some((heartbeat, device)) = &self.ranks else { return Device::open(chosen.unwrap_or_default()) };
        Ok(Device::open(*device)?.among(heartbeat.collective().clone()))
    }

    /// Refuses a batch that would leave a rank with nothing.
    pub(super) fn check_batch(&self, batch: usize) -> Result<()> {
        let count = self.heartbeat().map_or(1, |own| own.collective().rank().count);
        let remedy = format!("give --batch {count} or more, or use fewer GPUs");
        usage(batch >= count, format!("a batch of {batch} cannot be shared among {count} GPUs; {remedy}"))
    }

    /// Has the other ranks prepare to train on `split` from the run's step `first`. [`ProcessGroup::build`] comes next.
    pub(super) fn assign(
        &self,
        job: &Job,
        config: &Config,
        split: &Split,
        preprocessing: &Preprocessing,
        first: usize,
    ) -> Result<()> {
        let Some(heartbeat) = self.heartbeat() else { return Ok(()) };
        let assignment = Assignment {
            config: config.clone(),
            preprocessing: preprocessing.clone(),
            data: job.data.canonicalize().unwrap_or_else(|_| job.data.clone()),
            fingerprint: job.dataset.fingerprint(),
            cases: split.train.clone(),
            first,
        };
        send(heartbeat, &Command::Assign(assignment.into()), |_| Ok(()))
    }

    /// Builds the model on every rank.
    pub(super) fn build(&self, blueprint: Blueprint, seed: u64) -> Result<Model> {
        let Some(heartbeat) = self.heartbeat() else { return blueprint.build(seed) };
        heartbeat.barrier(&[], |_| {
            let rank = heartbeat.collective().rank();
            let mut plans = vec![0.0; rank.count];
            plans[rank.index] = collectives_digest(blueprint.plan());
            heartbeat.collective().sum(&mut plans)?;
            ensure!(
                plans.iter().all(|&plan| plan == plans[0]),
                "the ranks have planned different steps; use one release of d2hu, and a --batch that divides among them"
            );
            blueprint.build(seed)
        })
    }

    /// Gives every rank the weights of rank 0, and its optimizer state unless the `first` step is the run's first.
    pub(super) fn broadcast_state(&self, model: &mut Model, first: usize) -> Result<()> {
        let Some(heartbeat) = self.heartbeat() else { return Ok(()) };
        let mut arrays = model.weights::<f32>()?;
        if first > 0 {
            arrays.append(&mut model.optimizer_state()?);
        }
        let mut values = arrays.values_mut().map(|array| bytemuck::cast_slice_mut(&mut array.values));
        heartbeat.barrier(&[], |_| values.try_for_each(|bytes| heartbeat.collective().broadcast(bytes)))?;
        model.set_weights(&arrays)?;
        if first > 0 { model.set_optimizer_state(&arrays) } else { Ok(()) }
    }

    /// Starts a step on every rank, or fails with [`Cancelled`] if any of them is.
    pub(super) fn start_step(&self, model: &mut Model, rate: f64) -> Result<()> {
        let Some(heartbeat) = self.heartbeat() else { return model.start_step(rate) };
        let start = |all: &Synchronized| (!all.is_cancelled).then(|| model.start_step(rate)).transpose();
        Ok(send(heartbeat, &Command::Step { rate }, start)?.ok_or(Cancelled)?)
    }

    /// Gives averaged weights their statistics, from `batches` that all ranks share as they do a step's. A rank alone
    /// fails if it is cancelled meanwhile.
    pub(super) fn update_bn(&self, model: &mut Model, sampler: &Sampler, seed: u64, batches: usize) -> Result<()> {
        match self.heartbeat() {
            Some(own) => send(own, &Command::UpdateBn { batches }, |_| update_bn(model, sampler, seed, batches, None)),
            // A run that is being stopped already needs them for the weights that it leaves.
            None => update_bn(model, sampler, seed, batches, Some(&self.token).filter(|own| own.check().is_ok())),
        }
    }

    /// Whether a step may be started before the one before it has finished. Among several ranks it may not, since the
    /// barrier that starts it takes its turn after that step's sums.
    pub(super) fn queues_steps(&self) -> bool {
        self.ranks.is_none()
    }

    /// Tells the other ranks that all went well. Without this, they fail once the group is dropped.
    pub(super) fn finish(&self) {
        self.heartbeat().into_iter().for_each(Heartbeat::finish);
    }
}

/// Sends `command` from rank 0, which then does its own part of it.
fn send<R>(heartbeat: &Heartbeat, command: &Command, work: impl FnOnce(&Synchronized) -> Result<R>) -> Result<R> {
    heartbeat.barrier(&serde_json::to_vec(command)?, work)
}

/// On the run's first batches. They are not augmented, since those that the model will be given are not.
fn update_bn(
    model: &mut Model,
    sampler: &Sampler,
    seed: u64,
    batches: usize,
    token: Option<&CancellationToken>,
) -> Result<()> {
    let mut batch = Batch::default();
    (0..batches).try_for_each(|index| {
        token.map_or(Ok(()), CancellationToken::check)?;
        sampler.fill(seed, 0, index, &mut batch)?;
        batch.warps.fill(Augmentation::NONE);
        model.feed(&batch.images, &batch.labels, &batch.warps)?;
        model.update_bn(index)
    })
}

/// A hash of what a plan sums, in order. NCCL would hang on ranks that differ in this, or add unrelated numbers.
fn collectives_digest(plan: &Plan) -> f64 {
    let sums = plan.steps.iter().filter(|step| matches!(step.call, Call::AllReduce(_))).map(|step| {
        let places: Vec<_> = step.call.writes().iter().map(|view| (view.offset, view.stored_len())).collect();
        format!("{} {places:?}", step.label)
    });
    f64::from(xxh3_64(sums.collect::<String>().as_bytes()) as u32)
}
