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
pub enum Kind {
    Best,
    Last,
}

/// The thread takes all that waits at once, writes `best` before `last`, and ends at the first failure. So a `last` on
/// disk never speaks of a `best` that is later than the one on disk.
pub struct Saver {
    folder: PathBuf,
    tray: Arc<Mutex<Tray>>,
    worker: Option<Worker>,
    has_failed: bool,
}

struct Worker {
    bell: SyncSender<()>,
    thread: JoinHandle<Result<()>>,
}

/// What waits to be written. The arrays have an entry for each [`Kind`].
#[derive(Default)]
struct Tray {
    texts: BTreeMap<&'static str, Vec<u8>>,
    checkpoints: [Option<(Header, Snapshot)>; 2],
    /// The memory of those that have been written.
    spare: [Vec<Snapshot>; 2],
    holds_last: bool,
}

impl Saver {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), tray: Arc::default(), worker: None, has_failed: false }
    }

    /// Has a small file written.
    pub fn write(&mut self, name: &'static str, contents: Vec<u8>) {
        lock(&self.tray).texts.insert(name, contents);
        self.ring();
    }

    /// Has a checkpoint written, with the arrays that `fill` gives it.
    pub fn save(&mut self, kind: Kind, header: Header, fill: impl FnOnce(&mut Snapshot) -> Result<()>) -> Result<()> {
        ensure!(!self.has_failed, "an earlier checkpoint could not be written");
        // Held throughout, or the thread could take a `last` while the `best` that must go before it is out of the tray.
        let mut tray = lock(&self.tray);
        let waiting = tray.checkpoints[kind as usize].take().map(|(_, snapshot)| snapshot);
        let mut snapshot = waiting.or_else(|| tray.spare[kind as usize].pop()).unwrap_or_default();
        let last = tray.checkpoints[Kind::Last as usize].take();
        fill(&mut snapshot)?;
        // After a failure it stays out, since its `best` may be the one that was lost.
        tray.checkpoints[Kind::Last as usize] = last;
        tray.checkpoints[kind as usize] = Some((header, snapshot));
        tray.holds_last |= kind == Kind::Last;
        drop(tray);
        self.ring();
        Ok(())
    }

    /// Whether a `last` is still to be written. Saving another before then would take its memory a second time.
    pub fn holds_last(&self) -> bool {
        lock(&self.tray).holds_last
    }

    /// Reports a write that has failed, without waiting for any.
    pub fn check(&mut self) -> Result<()> {
        if self.worker.as_ref().is_some_and(|worker| worker.thread.is_finished()) { self.flush() } else { Ok(()) }
    }

    /// Waits until everything is on disk.
    pub fn flush(&mut self) -> Result<()> {
        let Some(Worker { bell, thread }) = self.worker.take() else { return Ok(()) };
        drop(bell);
        let written = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.has_failed |= written.is_err();
        written.context("the run cannot be saved; its earlier checkpoints are whole, and --resume continues from them")
    }

    /// [`Saver::flush`], after which the checkpoints' memory is given back.
    pub fn close(&mut self) -> Result<()> {
        self.flush().inspect(|()| self.tray = Arc::default())
    }

    fn ring(&mut self) {
        let worker = self.worker.get_or_insert_with(|| {
            let ((bell, rings), folder, tray) = (sync_channel(1), self.folder.clone(), self.tray.clone());
            Worker { bell, thread: thread::spawn(move || rings.into_iter().try_for_each(|()| empty(&tray, &folder))) }
        });
        // Either an earlier ring is still to be heard, or the thread has failed, which `check` reports.
        let _ = worker.bell.try_send(());
    }
}

impl Drop for Saver {
    /// When training fails for another reason, what waits is still worth having.
    fn drop(&mut self) {
        let _ = self.flush();
    }
}

fn lock(tray: &Mutex<Tray>) -> MutexGuard<'_, Tray> {
    tray.lock().unwrap_or_else(PoisonError::into_inner)
}

fn empty(tray: &Mutex<Tray>, folder: &Path) -> Result<()> {
    let (texts, checkpoints) = {
        let tray = &mut *lock(tray);
        (mem::take(&mut tray.texts), mem::take(&mut tray.checkpoints))
    };
    for ((kind, name), waiting) in [(Kind::Best, BEST), (Kind::Last, LAST)].into_iter().zip(checkpoints) {
        let Some((header, mut snapshot)) = waiting else { continue };
        checkpoint::write(&folder.join(name), &header, &snapshot.arrays())?;
        let mut tray = lock(tray);
        tray.spare[kind as usize].push(snapshot);
        tray.holds_last &= kind != Kind::Last;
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
        let mut saver = Saver::new(folder.path());
        for epoch in 1..=200 {
            for kind in [Kind::Best, Kind::Last] {
                saver.save(kind, Header { epoch, ..header.clone() }, |_| Ok(())).unwrap();
            }
            assert!(epoch_of(LAST) <= epoch_of(BEST));
        }
        saver.flush().unwrap();
        assert_eq!([BEST, LAST].map(epoch_of), [Some(200); 2]);
        assert!(lock(&saver.tray).spare.iter().all(|spare| spare.len() <= 2));
    }

    #[test]
    fn no_last_follows_a_best_that_could_not_be_written() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join(BEST)).unwrap();
        let mut saver = Saver::new(folder.path());
        [Kind::Best, Kind::Last].into_iter().for_each(|kind| saver.save(kind, header(1), |_| Ok(())).unwrap());
        assert!(format!("{:#}", saver.flush().unwrap_err()).contains(BEST));
        drop(saver);
        assert!(!folder.path().join(LAST).exists());
    }
}
