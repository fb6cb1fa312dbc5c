//! Shows how training is going: a live bar on a terminal, and plain lines anywhere.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;

use super::terminal;
use crate::messages::duration;
use crate::train::{Event, Keep, Observer, Row, State};

/// A log gets a line this often between two rows of the history.
const LOG_EVERY: Duration = Duration::from_secs(30);
/// The expected time is printed once this many steps after the first have been timed, or after `TIMED_FOR`.
const TIMED_STEPS: usize = 3;
const TIMED_FOR: Duration = Duration::from_secs(3);
/// A run that will take longer than this is told how to be shorter.
const LONG_RUN: Duration = Duration::from_secs(6 * 3600);

#[derive(Default)]
pub struct ProgressDisplay {
    lines_only: bool,
    bar: Option<ProgressBar>,
    /// The first step pays for first touches of memory, so timing starts at its end.
    timed_since: Option<Instant>,
    timed_steps: usize,
    /// When a line was last written, from the expected time on.
    last_line: Option<Instant>,
    val_dice: Option<f64>,
}

impl Observer for ProgressDisplay {
    fn observe(&mut self, event: &mut Event, state: &State) -> Result<()> {
        match event {
            Event::Start if self.lines_only => self.bar = Some(ProgressBar::hidden()),
            Event::Start => self.bar = Some(terminal::bar("{bar:12} {wide_msg}")),
            Event::Step => self.step(state),
            Event::Row(row) => self.row(row, state),
            Event::End => *self = Self { lines_only: self.lines_only, ..Self::default() },
            _ => {}
        }
        Ok(())
    }
}

impl ProgressDisplay {
    /// For a log that is not ours to draw a bar under.
    #[cfg(feature = "python")]
    pub fn lines_only() -> Self {
        Self { lines_only: true, ..Self::default() }
    }

    fn step(&mut self, state: &State) {
        self.timed_steps += usize::from(self.timed_since.is_some());
        let timed = self.timed_since.get_or_insert_with(Instant::now).elapsed();
        let (Some(step_seconds), Some(left)) = (self.step_seconds(), self.seconds_left(state)) else { return };
        if self.last_line.is_none() && (self.timed_steps >= TIMED_STEPS || timed >= TIMED_FOR) {
            self.last_line = Some(Instant::now());
            log::info!(
                "time       about {}, from {:.0} ms a step as timed just now",
                duration(left),
                1e3 * step_seconds
            );
            if !state.is_fitted && left > LONG_RUN.as_secs_f64() {
                log::info!("           to shorten it: a smaller --size or network, fewer --epochs, or a --time-limit");
            }
        }
        let line = self.line(state, state.loss(), self.val_dice, "", state.config.batch as f64 / step_seconds);
        let Some(bar) = &self.bar else { return };
        if let Some(last) = self.last_line.as_mut().filter(|last| bar.is_hidden() && last.elapsed() >= LOG_EVERY) {
            *last = Instant::now();
            log::info!("{line}");
        }
        bar.set_length(state.total_steps() as u64);
        bar.set_position(state.step() as u64);
        bar.set_message(line);
    }

    fn row(&mut self, row: &Row, state: &State) {
        (self.val_dice, self.last_line) = (row.val_dice.or(self.val_dice), self.last_line.map(|_| Instant::now()));
        let best = if state.config.keep == Keep::Best && state.best() == Some(row) { " (best)" } else { "" };
        let mut line = self.line(state, row.loss, row.val_dice, best, row.images_per_second);
        if row.skipped > 0 {
            line += &format!("  {} steps skipped as not finite", row.skipped);
        }
        log::info!("{line}");
    }

    fn line(&self, state: &State, loss: Option<f64>, dice: Option<f64>, remark: &str, speed: f64) -> String {
        let (place, loss) = (state.timeline.place(state.step()), loss.unwrap_or(f64::NAN));
        let dice = dice.map_or(String::new(), |dice| format!("  val Dice {dice:.4}{remark}"));
        let left = self.seconds_left(state).map_or("?".into(), duration);
        format!("{place}  loss {loss:.4}{dice}  {speed:.1} images/s  {left} left")
    }

    fn step_seconds(&self) -> Option<f64> {
        let since = self.timed_since.filter(|_| self.timed_steps > 0)?;
        Some(since.elapsed().as_secs_f64() / self.timed_steps as f64)
    }

    fn seconds_left(&self, state: &State) -> Option<f64> {
        // Once there has been a validation, the time of a step includes them.
        let validation = if self.val_dice.is_some() { 0.0 } else { state.validation_share };
        let seconds =
            state.total_steps().saturating_sub(state.step()) as f64 * self.step_seconds()? * (1.0 + validation);
        let allowed = state.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).as_secs_f64());
        Some(allowed.map_or(seconds, |allowed| if state.is_fitted { allowed } else { allowed.min(seconds) }))
    }
}
