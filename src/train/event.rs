//! What the trainer reports, and what those who listen can see of it.

use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::history::{History, Row};
use super::timeline::Timeline;
use super::{Config, Length};
use crate::checkpoint::Header;
use crate::engine::Model;
use crate::messages::counted;
use crate::report::Results;

/// Something that has just happened to one model. With folds, each goes from `Start` to `End`.
#[non_exhaustive]
pub enum Event<'a> {
    /// The first step is about to run.
    Start,
    /// A step has finished.
    Step,
    /// The history has a new row, with a validation if one was due.
    Row(&'a Row),
    /// The steps to come were fitted to the time that is left, which changed the config.
    Refit,
    /// The model is in a state that is worth a checkpoint.
    Save(SavePoint<'a>),
    /// No more steps follow, whether the run finished, failed or was cancelled.
    End,
}

/// A model between two steps.
pub struct SavePoint<'a> {
    pub(super) kind: SaveKind,
    pub(super) header: &'a Header,
    pub(super) model: &'a mut Model,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum SaveKind {
    /// The weights that the run would keep if it ended now.
    Best,
    /// All that resuming needs. Another follows before long, so this one may be passed over.
    Periodic,
    /// The same, after the last step.
    Final,
}

/// Listens to a run. A closure that takes `(&Event, &State)` is one.
pub trait Observer {
    /// An error ends the run, which is saved first.
    fn observe(&mut self, event: &mut Event, state: &State) -> Result<()>;
}

impl<F: FnMut(&Event, &State)> Observer for F {
    fn observe(&mut self, event: &mut Event, state: &State) -> Result<()> {
        self(event, state);
        Ok(())
    }
}

impl Observer for Vec<Box<dyn Observer + '_>> {
    fn observe(&mut self, event: &mut Event, state: &State) -> Result<()> {
        self.iter_mut().try_for_each(|observer| observer.observe(event, state))
    }
}

/// Where a run stands.
pub struct State {
    pub(crate) config: Config,
    pub(super) progress: Progress,
    pub(crate) timeline: Timeline,
    pub(crate) deadline: Option<Instant>,
    /// Whether the steps are fitted to the deadline as the run goes on.
    pub(crate) is_fitted: bool,
    /// About what validation adds to the steps' time, as a share of it.
    pub(crate) validation_share: f64,
    /// The latest validation that took every metric.
    pub(super) results: Option<Results>,
}

/// With the tensors of a checkpoint and the config, this decides every later step.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Progress {
    /// [`Dataset::fingerprint`](crate::data::Dataset::fingerprint), as text since JSON readers round large numbers.
    pub dataset: String,
    /// The same for the scans' spacings. Checkpoints of version 1 have none.
    #[serde(default)]
    pub spacings: Option<String>,
    pub history: History,
    /// The row that is under way.
    pub current: Tally,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tally {
    pub steps: usize,
    pub skipped: usize,
    pub loss_sum: f64,
    pub seconds: f64,
}

impl State {
    /// The run's settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The steps that have finished.
    pub fn step(&self) -> usize {
        self.progress.history.steps() + self.progress.current.steps
    }

    /// The steps of the whole run. Under a time limit this changes as it goes on.
    pub fn total_steps(&self) -> usize {
        self.timeline.total()
    }

    /// The mean training loss since the last row.
    pub fn loss(&self) -> Option<f64> {
        let Tally { steps, skipped, loss_sum, .. } = self.progress.current;
        (steps > skipped).then(|| loss_sum / (steps - skipped) as f64)
    }

    /// The rows of `history.csv`.
    pub fn history(&self) -> &[Row] {
        &self.progress.history.0
    }

    /// The row with the highest validation Dice.
    pub fn best(&self) -> Option<&Row> {
        self.progress.history.best()
    }

    /// Why no further row will be trained, if that is so.
    pub(super) fn ending(&self) -> Option<&'static str> {
        let history = &self.progress.history;
        let is_stale = self.config.patience.is_some_and(|patience| history.epochs_without_gain() >= patience);
        (history.steps() == self.total_steps())
            .then_some("Finished")
            .or(is_stale.then_some("Stopped for lack of progress"))
    }

    /// `after 3 of 10 epochs`.
    pub(super) fn place(&self) -> String {
        match self.config.length {
            Length::Epochs(epochs) => {
                format!("after {} of {}", self.step() / self.timeline.steps_per_epoch, counted(epochs, "epoch"))
            }
            Length::Steps(steps) => format!("after {} of {}", self.step(), counted(steps, "step")),
        }
    }
}
