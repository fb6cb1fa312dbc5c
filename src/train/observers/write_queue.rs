//! Writes a run's files on a thread of their own. Training never waits for the disk: a file that is still waiting its
//! turn is replaced by its next version.

use std::collections::BTreeMap;
use std::mem;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};

use crate::atomic;
use crate::checkpoint::{self, BEST, Header, LAST};
use crate::engine::Snapshot;

/// The checkpoints, in the order in which they are written.
#[derive(Clone, Copy, PartialEq)]
pub enum Slot {
    Best,
    Last,
}

/// The thread takes all that waits at once, writes `best` before `last`, and ends at the first failure. So a `last` on
/// disk never speaks of a `best` that is later than the one on disk.
pub struct WriteQueue {
    folder: PathBuf,
    waiting: Arc<Mutex<Waiting>>,
    worker: Option<Worker>,
    has_failed: bool,
}

struct Worker {
    wake: SyncSender<()>,
    thread: JoinHandle<Result<()>>,
}

/// What waits to be written. The arrays have an entry for each [`Slot`].
#[derive(Default)]
struct Waiting {
    texts: BTreeMap<&'static str, Vec<u8>>,
    checkpoints: [Option<(Header, Snapshot)>; 2],
    /// The memory of those that have been written.
    spare: [Vec<Snapshot>; 2],
    holds_last: bool,
}

impl WriteQueue {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), waiting: Arc::default(), worker: None, has_failed: false }
    }

    /// Has a small file written.
    pub fn write(&mut self, name: &'static str, contents: Vec<u8>) -> Result<()> {
        self.check()?;
        lock(&self.waiting).texts.insert(name, contents);
        self.wake();
        Ok(())
    }

    /// Has a checkpoint written, with the arrays that `fill` gives it.
    pub fn save(&mut self, slot: Slot, header: Header, fill: impl FnOnce(&mut Snapshot) -> Result<()>) -> Result<()> {
        ensure!(!self.has_failed, "an earlier checkpoint could not be written");
        // Held throughout, or the thread could take a `last` while the `best` that must go before it is out of the queue.
        let mut waiting = lock(&self.waiting);
        let earlier = waiting.checkpoints[slot as usize].take().map(|(_, snapshot)| snapshot);
        let mut snapshot = earlier.or_else(|| waiting.spare[slot as usize].pop()).unwrap_or_default();
        let last = waiting.checkpoints[Slot::Last as usize].take();
        fill(&mut snapshot)?;
        // After a failure it stays out, since its `best` may be the one that was lost.
        waiting.checkpoints[Slot::Last as usize] = last;
        waiting.checkpoints[slot as usize] = Some((header, snapshot));
        waiting.holds_last |= slot == Slot::Last;
        drop(waiting);
        self.wake();
        Ok(())
    }

    /// Whether a `last` is still to be written.
    pub fn holds_last(&self) -> bool {
        lock(&self.waiting).holds_last
    }

    /// Reports a write that has failed, without waiting for any.
    pub fn check(&mut self) -> Result<()> {
        if self.worker.as_ref().is_some_and(|worker| worker.thread.is_finished()) { self.flush() } else { Ok(()) }
    }

    /// Waits until everything is on disk.
    pub fn flush(&mut self) -> Result<()> {
        let Some(Worker { wake, thread }) = self.worker.take() else { return Ok(()) };
        drop(wake);
        let written = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.has_failed |= written.is_err();
        written.context("the run cannot be saved; its earlier checkpoints are whole, and --resume continues from them")
    }

    fn wake(&mut self) {
        let worker = self.worker.get_or_insert_with(|| {
            let ((wake, wakes), folder, waiting) = (sync_channel(1), self.folder.clone(), self.waiting.clone());
            Worker {
                wake,
                thread: thread::spawn(move || wakes.into_iter().try_for_each(|()| write_all(&waiting, &folder))),
            }
        });
        // Either the thread is still to wake, or the thread has failed, which `check` reports.
        let _ = worker.wake.try_send(());
    }
}

impl Drop for WriteQueue {
    /// When training fails for another reason, what waits is still worth having.
    fn drop(&mut self) {
        let _ = self.flush();
    }
}

fn lock(waiting: &Mutex<Waiting>) -> MutexGuard<'_, Waiting> {
    waiting.lock().unwrap_or_else(PoisonError::into_inner)
}

fn write_all(waiting: &Mutex<Waiting>, folder: &Path) -> Result<()> {
    let (texts, checkpoints) = {
        let waiting = &mut *lock(waiting);
        (mem::take(&mut waiting.texts), mem::take(&mut waiting.checkpoints))
    };
    for ((slot, name), checkpoint) in [(Slot::Best, BEST), (Slot::Last, LAST)].into_iter().zip(checkpoints) {
        let Some((header, mut snapshot)) = checkpoint else { continue };
        checkpoint::write(&folder.join(name), &header, &snapshot.arrays())?;
        let mut waiting = lock(waiting);
        waiting.spare[slot as usize].push(snapshot);
        waiting.holds_last &= slot != Slot::Last;
    }
    texts.into_iter().try_for_each(|(name, contents)| atomic::write(&folder.join(name), contents))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Checkpoint;

    fn header(epoch: usize) -> Header {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/fixture").join(BEST);
        Header { epoch, ..Checkpoint::read(&fixture).unwrap().header }
    }

    #[test]
    fn the_best_on_disk_is_never_behind_the_last_and_the_final_ones_arrive() {
        let (folder, header) = (tempfile::tempdir().unwrap(), header(0));
        let epoch_of = |name| Checkpoint::read(&folder.path().join(name)).ok().map(|found| found.header.epoch);
        let mut queue = WriteQueue::new(folder.path());
        for epoch in 1..=200 {
            for slot in [Slot::Best, Slot::Last] {
                queue.save(slot, Header { epoch, ..header.clone() }, |_| Ok(())).unwrap();
            }
            assert!(epoch_of(LAST) <= epoch_of(BEST));
        }
        queue.flush().unwrap();
        assert_eq!([BEST, LAST].map(epoch_of), [Some(200); 2]);
        assert!(lock(&queue.waiting).spare.iter().all(|spare| spare.len() <= 2));
    }

    #[test]
    fn no_last_follows_a_best_that_could_not_be_written() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join(BEST)).unwrap();
        let mut queue = WriteQueue::new(folder.path());
        [Slot::Best, Slot::Last].into_iter().for_each(|slot| queue.save(slot, header(1), |_| Ok(())).unwrap());
        assert!(format!("{:#}", queue.flush().unwrap_err()).contains(BEST));
        drop(queue);
        assert!(!folder.path().join(LAST).exists());
    }
}
