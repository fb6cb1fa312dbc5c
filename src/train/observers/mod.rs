//! The observers that keep a run's folder up to date. None makes training wait for the disk.

mod report;
mod tensorboard;
mod write_queue;

pub use report::{Page, Reporter};
pub use tensorboard::TensorBoard;

use anyhow::Result;

use super::event::{Event, Observer, SaveKind, SavePoint, State};
use super::folder::{CONFIG, HISTORY, RunFolder};
use write_queue::{Slot, WriteQueue};

/// Writes `best.safetensors` and `last.safetensors`.
pub struct Checkpoints(WriteQueue);

impl Checkpoints {
    pub fn new(folder: &RunFolder) -> Self {
        Self(WriteQueue::new(folder.path()))
    }
}

impl Observer for Checkpoints {
    fn observe(&mut self, event: &mut Event, _: &State) -> Result<()> {
        let queue = &mut self.0;
        match event {
            // Saving another before the one that waits is written would take its memory a second time.
            Event::Save(SavePoint { kind: SaveKind::Periodic, .. }) if queue.holds_last() => Ok(()),
            Event::Save(SavePoint { kind, header, model }) => {
                let (is_final, resumable) = (*kind == SaveKind::Final, *kind != SaveKind::Best);
                is_final.then(|| queue.flush()).transpose()?;
                let slot = if resumable { Slot::Last } else { Slot::Best };
                queue.save(slot, header.clone(), |snapshot| model.snapshot(resumable, snapshot))?;
                if is_final { queue.flush() } else { Ok(()) }
            }
            Event::End => queue.flush(),
            _ => queue.check(),
        }
    }
}

/// Writes `history.csv`, and the steps of a run with a time limit into `config.toml`.
pub struct Records<'a>(&'a RunFolder, WriteQueue);

impl<'a> Records<'a> {
    pub fn new(folder: &'a RunFolder) -> Self {
        Self(folder, WriteQueue::new(folder.path()))
    }
}

impl Observer for Records<'_> {
    fn observe(&mut self, event: &mut Event, state: &State) -> Result<()> {
        let Self(folder, queue) = self;
        match event {
            Event::Start | Event::Row(_) if !state.history().is_empty() => {
                queue.write(HISTORY, state.progress.history.to_csv()?)
            }
            // At once, since the settings must have these steps before any checkpoint does.
            Event::Refit => folder.write(CONFIG, state.config.to_toml()?),
            Event::End => queue.flush(),
            _ => Ok(()),
        }
    }
}
