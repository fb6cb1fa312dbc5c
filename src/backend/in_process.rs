//! A collective among the threads of one process, so that sharding and reductions can be tested with no GPU.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};

use super::{Backend, Call, Collective, Device, Hook, Plan, Rank, Step, hooked};

/// One thread's end of a group. Sums are taken in the order of the ranks, and fail once any end has been dropped.
pub struct InProcess {
    rank: Rank,
    to: Vec<Sender<Arc<[u8]>>>,
    from: Mutex<Vec<Receiver<Arc<[u8]>>>>,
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
        hooked(inner, self)
    }

    /// The `bytes` of every rank, in their order.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Arc<[u8]>>> {
        let (own, from) = (Arc::<[u8]>::from(bytes), self.from.lock().expect("gathering does not panic"));
        // A rank that is gone shows below.
        self.to.iter().for_each(|rank| drop(rank.send(own.clone())));
        let receive = |(index, rank): (usize, &Receiver<Arc<[u8]>>)| {
            let part = rank.recv().ok().with_context(|| format!("rank {index} is lost"))?;
            ensure!(part.len() == bytes.len(), "ranks {index} and {} are at different calls", self.rank.index);
            Ok(part)
        };
        from.iter().enumerate().map(receive).collect()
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
        let parts = self.all_gather(bytemuck::cast_slice(values))?;
        values.fill(0.0);
        for part in parts {
            values.iter_mut().zip(part.as_chunks().0).for_each(|(sum, &value)| *sum += f64::from_ne_bytes(value));
        }
        Ok(())
    }

    fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        self.all_gather(bytes).map(|parts| bytes.copy_from_slice(&parts[0]))
    }

    fn backend(self: Arc<Self>, device: &Device) -> Result<Box<dyn Backend>> {
        Ok(self.around(device.backend_alone()?))
    }
}

impl Hook for Arc<InProcess> {
    fn takes(&mut self, _: &dyn Backend, step: &Step) -> bool {
        matches!(step.call, Call::AllReduce(_))
    }

    fn run(&mut self, backend: &mut dyn Backend, plan: &Plan, step: &Step) -> Result<()> {
        let Call::AllReduce(call) = &step.call else { unreachable!("it takes only all-reduces") };
        call.pairs().try_for_each(|(part, sum)| {
            let mut values = backend.fetch(&plan.placement, part)?;
            self.sum(&mut values)?;
            backend.store(&plan.placement, sum, &values)
        })
    }

    fn rank(&self) -> Option<Rank> {
        Some(self.rank)
    }
}
