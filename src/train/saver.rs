//! Writes checkpoints on a thread of their own, in the order given.

use std::path::PathBuf;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

use crate::checkpoint::Checkpoint;

/// The first failure ends the thread, so a `last` on disk never speaks of a `best` that was not written.
#[derive(Default)]
pub struct Saver(Option<Worker>);

struct Worker {
    queue: SyncSender<(PathBuf, Checkpoint)>,
    thread: JoinHandle<Result<()>>,
}

impl Saver {
    /// Queues a checkpoint. This waits only when one is being written and another is queued, which bounds memory.
    pub fn save(&mut self, path: PathBuf, checkpoint: Checkpoint) -> Result<()> {
        let worker = self.0.get_or_insert_with(|| {
            let (queue, jobs) = sync_channel::<(PathBuf, Checkpoint)>(1);
            let thread = thread::spawn(|| jobs.into_iter().try_for_each(|(path, checkpoint)| checkpoint.write(&path)));
            Worker { queue, thread }
        });
        worker.queue.send((path, checkpoint)).or_else(|_| self.flush())
    }

    /// Reports a write that has failed, without waiting for any.
    pub fn check(&mut self) -> Result<()> {
        if self.0.as_ref().is_some_and(|worker| worker.thread.is_finished()) { self.flush() } else { Ok(()) }
    }

    /// Waits until everything queued is on disk.
    pub fn flush(&mut self) -> Result<()> {
        let Some(Worker { queue, thread }) = self.0.take() else { return Ok(()) };
        drop(queue);
        let written = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        written.context("the run cannot be saved; its earlier checkpoints are whole, and --resume continues from them")
    }
}

impl Drop for Saver {
    /// When training fails for another reason, what was queued is still worth having.
    fn drop(&mut self) {
        let _ = self.flush();
    }
}
