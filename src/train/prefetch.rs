//! Prepares batches on a thread of their own, ahead of the step that needs them.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use anyhow::{Context, Result};

use crate::data::{Batch, Sampler};

/// One being fed, one ready, and one being filled. They go round, so nothing is allocated after the first three.
const BUFFERS: usize = 3;

/// The batches of a run, in order. The thread ends when this is dropped.
pub struct Prefetch {
    filled: Receiver<Result<Batch>>,
    spent: Sender<Batch>,
}

impl Prefetch {
    /// Starts at the run's step `first`, counted over all epochs.
    pub fn start(sampler: Sampler, seed: u64, first: usize) -> Self {
        let ((spent, empty), (ready, filled)) = (channel(), channel());
        thread::spawn(move || {
            let (buffers, steps) = (std::iter::repeat_n(Batch::default(), BUFFERS), sampler.steps_per_epoch());
            buffers.chain(empty).zip(first..).try_for_each(|(mut batch, step)| {
                ready.send(sampler.fill(seed, step / steps, step % steps, &mut batch).map(|()| batch)).ok()
            })
        });
        Self { filled, spent }
    }

    /// Waits for the next batch and lends it to `feed`.
    pub fn next(&self, feed: impl FnOnce(&Batch) -> Result<()>) -> Result<()> {
        let batch = self.filled.recv().context("the thread that prepares batches has stopped")??;
        feed(&batch)?;
        // A thread that has stopped is reported by the next call.
        let _ = self.spent.send(batch);
        Ok(())
    }
}
