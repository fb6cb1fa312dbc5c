//! Prepares batches on a thread of their own, ahead of the step that needs them.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use anyhow::{Context, Result};

use crate::data::{Batch, Sampler};
use crate::engine::Model;

/// Besides the current one: one ready, and one being filled. They go round, so only the first are allocated.
const BUFFERS: usize = 2;

/// The batches of a run, in order. The thread ends when this is dropped.
pub struct Prefetch {
    filled: Receiver<Result<Batch>>,
    spent: Sender<Batch>,
    current: Batch,
}

impl Prefetch {
    /// Starts at the run's step `first`, counted over all epochs.
    pub fn start(sampler: Arc<Sampler>, seed: u64, first: usize) -> Self {
        let ((spent, empty), (ready, filled)) = (channel(), channel());
        thread::spawn(move || {
            let (buffers, steps) = (std::iter::repeat_n(Batch::default(), BUFFERS), sampler.steps_per_epoch());
            buffers.chain(empty).zip(first..).try_for_each(|(mut batch, step)| {
                ready.send(sampler.fill(seed, step / steps, step % steps, &mut batch).map(|()| batch)).ok()
            })
        });
        Self { filled, spent, current: Batch::default() }
    }

    /// Waits for the next batch, which becomes the current one.
    pub fn advance(&mut self) -> Result<&Self> {
        let next = self.filled.recv().context("the thread that prepares batches has stopped")??;
        // A thread that has stopped is reported by the next call.
        let _ = self.spent.send(std::mem::replace(&mut self.current, next));
        Ok(self)
    }

    /// Queues the current batch for the next step.
    pub fn feed(&self, model: &mut Model) -> Result<()> {
        model.feed(&self.current.images, &self.current.labels, &self.current.warps)
    }
}
