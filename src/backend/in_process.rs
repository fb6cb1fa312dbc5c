//! Threads of one process that stand in for NCCL, so that sharding and reductions can be tested with no GPU.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::call::AllReduce;
use super::{Backend, Call, Collective, Device, Loaded, Placement, Plan, Precision, Rank, Step};

/// One thread's end of a group. Sums are taken in the order of the ranks, and fail once any end has been dropped.
pub struct InProcess {
    rank: Rank,
    to: Vec<Sender<Arc<[f64]>>>,
    from: Mutex<Vec<Receiver<Arc<[f64]>>>>,
}

impl InProcess {
    /// The ends of a group of `count` ranks.
    pub fn group(count: usize) -> Vec<Arc<Self>> {
        let mut senders = vec![Vec::new(); count];
        let mut listen = || senders.iter_mut().map(listen_to).collect();
        let receivers: Vec<Vec<_>> = (0..count).map(|_| listen()).collect();
        let end = |(index, (to, from))| Arc::new(Self { rank: Rank { index, count }, to, from: Mutex::new(from) });
        senders.into_iter().zip(receivers).enumerate().map(end).collect()
    }

    /// Lets any backend run all-reduces, by way of main memory.
    pub fn around(self: Arc<Self>, inner: Box<dyn Backend>) -> Box<dyn Backend> {
        Box::new(Reducing { inner, group: self, plans: Vec::new() })
    }
}

fn listen_to<T>(senders: &mut Vec<Sender<T>>) -> Receiver<T> {
    let (sender, receiver) = channel();
    senders.push(sender);
    receiver
}

impl Collective for InProcess {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn sum(&self, values: &mut [f64]) -> Result<()> {
        let (own, from) = (Arc::<[f64]>::from(&*values), self.from.lock().expect("summing does not panic"));
        // A rank that is gone shows below.
        self.to.iter().for_each(|rank| drop(rank.send(own.clone())));
        values.fill(0.0);
        for (index, rank) in from.iter().enumerate() {
            let part = rank.recv().ok().with_context(|| format!("rank {index} is lost"))?;
            ensure!(part.len() == values.len(), "ranks {index} and {} are at different sums", self.rank.index);
            values.iter_mut().zip(&*part).for_each(|(sum, value)| *sum += value);
        }
        Ok(())
    }

    fn backend(self: Arc<Self>, device: &Device) -> Result<Box<dyn Backend>> {
        Ok(self.around(device.backend_alone()?))
    }
}

/// A stretch of a plan.
enum Leg {
    Inner(Loaded),
    Reduce(AllReduce),
}

/// Cuts each plan at its all-reduces.
struct Reducing {
    inner: Box<dyn Backend>,
    group: Arc<InProcess>,
    plans: Vec<(Vec<Leg>, Placement)>,
}

impl Reducing {
    /// Returns the milliseconds of each step, if they are to be `timed`.
    fn run_legs(&mut self, plan: Loaded, timed: bool) -> Result<Vec<f64>> {
        let ((legs, placement), mut milliseconds) = (&self.plans[plan.0], Vec::new());
        for leg in legs {
            match leg {
                Leg::Inner(plan) if timed => milliseconds.extend(self.inner.run_timed(*plan)?),
                Leg::Inner(plan) => self.inner.run(*plan)?,
                Leg::Reduce(call) => {
                    let started = Instant::now();
                    for (part, sum) in call.pairs() {
                        let mut values = self.inner.fetch(placement, part)?;
                        self.group.sum(&mut values)?;
                        self.inner.store(placement, sum, &values)?;
                    }
                    milliseconds.push(1e3 * started.elapsed().as_secs_f64());
                }
            }
        }
        Ok(milliseconds)
    }
}

impl Backend for Reducing {
    fn precision(&self) -> Precision {
        self.inner.precision()
    }

    fn rank(&self) -> Option<Rank> {
        Some(self.group.rank)
    }

    fn overlaps_calls(&self) -> bool {
        self.inner.overlaps_calls()
    }

    fn scratch_bytes(&self, call: &Call) -> usize {
        self.inner.scratch_bytes(call)
    }

    fn kernel_count(&self, plan: &Plan) -> usize {
        self.inner.kernel_count(plan)
    }

    fn allocate(&mut self, bytes: usize) -> Result<()> {
        self.plans.clear();
        self.inner.allocate(bytes)
    }

    fn load(&mut self, plan: &Plan) -> Result<Loaded> {
        let is_local = |step: &Step| !matches!(step.call, Call::AllReduce(_));
        let leg = |steps: &[Step]| match &steps[0].call {
            Call::AllReduce(call) => Ok(Leg::Reduce((**call).clone())),
            _ => {
                let part = Plan { steps: steps.to_vec(), placement: plan.placement.clone(), bytes: plan.bytes };
                self.inner.load(&part).map(Leg::Inner)
            }
        };
        let legs = plan.steps.chunk_by(|a, b| is_local(a) && is_local(b)).map(leg).collect::<Result<_>>()?;
        self.plans.push((legs, plan.placement.clone()));
        Ok(Loaded(self.plans.len() - 1))
    }

    fn run(&mut self, plan: Loaded) -> Result<()> {
        self.run_legs(plan, false).map(drop)
    }

    fn run_timed(&mut self, plan: Loaded) -> Result<Vec<f64>> {
        self.run_legs(plan, true)
    }

    fn write(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        self.inner.write(address, bytes)
    }

    fn read(&mut self, address: usize, bytes: &mut [u8]) -> Result<()> {
        self.inner.read(address, bytes)
    }
}
