//! Data-parallel training. Rank 0 runs the job as it would alone, and the others only take steps with it: they read
//! no run folder and decide nothing, so a run resumes on any number of them.

mod follower;
mod launch;
mod loss;
mod roll;
mod watchdog;

use std::sync::Arc;

use anyhow::{Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::Job;
use crate::backend::{Augmentation, Call, Collective, Device, DeviceChoice, Plan};
use crate::data::{Batch, Preprocessing, Sampler, Split};
use crate::engine::{Arrays, Blueprint, Model};
use crate::interrupt::{self, Interrupted};
use crate::messages::usage;
use follower::Assignment;
use launch::{Children, Place};
pub use loss::validation_loss;
use roll::{Meeting, Order, Roll};

/// Weights travel this many at a time.
const CHUNK: usize = 1 << 20;

/// How a run finds its other ranks.
pub enum Company {
    /// From a launcher's variables, or from a device that names several GPUs. In the second case this program is
    /// started again for each further GPU, with the same arguments. Once a rank is lost, the process exits.
    Found {
        /// Where rank 0 listens, as `HOST:PORT`.
        rendezvous: Option<String>,
    },
    /// The caller's own group, such as a [`InProcess`](crate::backend::InProcess).
    Given(Arc<dyn Collective>),
}

/// The ranks of a job, as one of them sees them. By default it is alone, and each method does just what its name says.
#[derive(Clone, Default)]
pub struct Team(Option<Arc<Ranks>>);

struct Ranks {
    roll: Roll,
    device: DeviceChoice,
    /// Dropped after the roll, which tells them to end.
    _children: Children,
}

impl Team {
    /// `stored` is the device of a run that is resumed.
    pub fn form(company: Company, device: Option<DeviceChoice>, stored: Option<DeviceChoice>) -> Result<Self> {
        let (device, (roll, _children)) = match company {
            Company::Given(group) => (device.unwrap_or_default(), (Roll::new(group, None), Children::default())),
            Company::Found { rendezvous } => match Place::find(device, stored, rendezvous)? {
                Some(place) => (DeviceChoice::Cuda(place.gpu), place.join()?),
                None => return Ok(Self(None)),
            },
        };
        Ok(Self(Some(Arc::new(Ranks { roll, device, _children }))))
    }

    fn roll(&self) -> Option<&Roll> {
        self.0.as_ref().map(|ranks| &ranks.roll)
    }

    pub fn leads(&self) -> bool {
        self.roll().is_none_or(|roll| roll.collective().rank().index == 0)
    }

    /// This rank's device, or without a team, the one that is `chosen`.
    pub fn device(&self, chosen: Option<DeviceChoice>) -> Result<Device> {
        let Some(ranks) = &self.0 else { return Device::open(chosen.unwrap_or_default()) };
        Ok(Device::open(ranks.device)?.among(ranks.roll.collective().clone()))
    }

    /// Refuses a batch that would leave a rank with nothing.
    pub fn check_batch(&self, batch: usize) -> Result<()> {
        let count = self.roll().map_or(1, |roll| roll.collective().rank().count);
        let remedy = format!("give --batch {count} or more, or use fewer GPUs");
        usage(batch >= count, format!("a batch of {batch} cannot be shared among {count} GPUs; {remedy}"))
    }

    /// Has the other ranks prepare to train on `split` from the run's step `first`. [`Team::build`] comes next.
    pub fn assign(&self, job: &Job, split: &Split, preprocessing: &Preprocessing, first: usize) -> Result<()> {
        self.roll().map_or(Ok(()), |roll| Assignment::new(job, preprocessing, split.train.clone(), first).send(roll))
    }

    /// Builds the model on every rank.
    pub fn build(&self, blueprint: Blueprint, seed: u64) -> Result<Model> {
        let Some(roll) = self.roll() else { return blueprint.build(seed) };
        roll.meet(Order::default(), |meeting| {
            let rank = roll.collective().rank();
            let mut plans = vec![0.0; rank.count];
            plans[rank.index] = collectives_digest(blueprint.plan());
            meeting.sum(&mut plans)?;
            ensure!(
                plans.iter().all(|&plan| plan == plans[0]),
                "the ranks have planned different steps; use one release of d2hu, and a --batch that divides among them"
            );
            blueprint.build(seed)
        })
    }

    /// Gives every rank the weights of rank 0, and its optimizer state unless the `first` step is the run's first.
    pub fn share(&self, model: &mut Model, first: usize) -> Result<()> {
        let Some(roll) = self.roll() else { return Ok(()) };
        let mut arrays = model.weights()?;
        if first > 0 {
            arrays.append(&mut model.optimizer_state()?);
        }
        roll.meet(Order::default(), |meeting| broadcast(meeting, &mut arrays))?;
        model.set_weights(&arrays)?;
        if first > 0 { model.set_optimizer_state(&arrays) } else { Ok(()) }
    }

    /// Starts a step on every rank, or fails with [`Interrupted`] if a signal has reached any of them.
    pub fn start_step(&self, model: &mut Model, rate: f64) -> Result<()> {
        let Some(roll) = self.roll() else { return model.start_step(rate) };
        let started = roll.meet(Order { rate, ..Order::default() }, |meeting| step_unless_stopped(meeting, model))?;
        if started { Ok(()) } else { Err(Interrupted.into()) }
    }

    /// Gives averaged weights their statistics, from `batches` that all ranks share as they do a step's. A rank alone
    /// fails with [`Interrupted`] if a signal comes meanwhile.
    pub fn calibrate(&self, model: &mut Model, sampler: &Sampler, seed: u64, batches: usize) -> Result<()> {
        if let Some(roll) = self.roll() {
            let order = Order { calibrations: batches, ..Order::default() };
            return roll.meet(order, |_| calibrate(model, sampler, seed, batches, || Ok(())));
        }
        let is_stopping = interrupt::check().is_err();
        calibrate(model, sampler, seed, batches, || if is_stopping { Ok(()) } else { interrupt::check() })
    }

    /// Whether a step may be started before the one before it has finished. Among several ranks it may not, since the
    /// meeting that starts it takes its turn after that step's sums.
    pub fn queues_steps(&self) -> bool {
        self.0.is_none()
    }

    /// Tells the other ranks that all went well. Without this, they fail once the team is dropped.
    pub fn finish(&self) {
        self.roll().into_iter().for_each(Roll::finish);
    }
}

/// Returns whether the step was started.
fn step_unless_stopped(meeting: &Meeting, model: &mut Model) -> Result<bool> {
    if meeting.stop { Ok(false) } else { model.start_step(meeting.order.rate).map(|()| true) }
}

/// On the run's first batches. They are not distorted, since those that the model will be given are not.
fn calibrate(
    model: &mut Model,
    sampler: &Sampler,
    seed: u64,
    batches: usize,
    may_go_on: impl Fn() -> Result<()>,
) -> Result<()> {
    let mut batch = Batch::default();
    (0..batches).try_for_each(|index| {
        may_go_on()?;
        sampler.fill(seed, 0, index, &mut batch)?;
        batch.warps.fill(Augmentation::NONE);
        model.feed(&batch.images, &batch.labels, &batch.warps)?;
        model.update_bn(index)
    })
}

fn broadcast(meeting: &Meeting, arrays: &mut Arrays) -> Result<()> {
    let mut values = arrays.values_mut().flat_map(|array| &mut array.values).peekable();
    while values.peek().is_some() {
        let places: Vec<&mut f32> = values.by_ref().take(CHUNK).collect();
        let mut chunk: Vec<f64> = places.iter().map(|value| f64::from(**value)).collect();
        meeting.broadcast(&mut chunk)?;
        places.into_iter().zip(chunk).for_each(|(place, value)| *place = value as f32);
    }
    Ok(())
}

/// A hash of what a plan sums, in order. NCCL would hang on ranks that differ in this, or add unrelated numbers.
fn collectives_digest(plan: &Plan) -> f64 {
    let sums = plan.steps.iter().filter(|step| matches!(step.call, Call::AllReduce(_))).map(|step| {
        let places: Vec<_> = step.call.writes().iter().map(|view| (view.offset, view.stored_len())).collect();
        format!("{} {places:?}", step.label)
    });
    f64::from(xxh3_64(sums.collect::<String>().as_bytes()) as u32)
}
