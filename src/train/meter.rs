//! Shows how training is going: a live bar on a terminal, and plain lines anywhere.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::history::Row;
use super::timeline::Timeline;
use crate::messages::{duration, say};

/// A log gets a line this often between two rows of the history.
const LOG_EVERY: Duration = Duration::from_secs(30);
/// The expected time is printed once this many steps after the first have been timed, or after `TIMED_FOR`.
const TIMED_STEPS: usize = 3;
const TIMED_FOR: Duration = Duration::from_secs(3);
/// A run that will take longer than this is told how to be shorter.
const LONG_RUN: Duration = Duration::from_secs(6 * 3600);

/// What the time that a run still takes follows from, besides its steps.
#[derive(Clone, Copy)]
pub struct Pace {
    pub batch: usize,
    /// What validation adds to the steps' time, as a share of it.
    pub validation: f64,
    pub deadline: Option<Instant>,
    /// Whether the run is made to end at its deadline.
    pub is_fitted: bool,
}

pub struct Meter {
    bar: ProgressBar,
    pace: Pace,
    /// The first step pays for first touches of memory, so timing starts at its end.
    timed_since: Option<Instant>,
    timed_steps: usize,
    announced: bool,
    /// Whether the time so far includes a validation.
    validated: bool,
    last_line: Instant,
    val_dice: String,
}

impl Meter {
    /// For a run that has done `done` steps.
    pub fn new(pace: Pace, done: usize) -> Self {
        let style = ProgressStyle::with_template("{bar:12} {wide_msg}").expect("the template is valid");
        let bar = ProgressBar::no_length().with_position(done as u64);
        let (bar, last_line) = (bar.with_style(style).with_finish(ProgressFinish::AndClear), Instant::now());
        Self {
            bar,
            pace,
            timed_since: None,
            timed_steps: 0,
            announced: false,
            validated: false,
            last_line,
            val_dice: String::new(),
        }
    }

    /// After a step of a row whose mean loss so far is `loss`.
    pub fn step(&mut self, timeline: &Timeline, loss: Option<f64>) {
        self.bar.set_length(timeline.total() as u64);
        self.bar.inc(1);
        self.timed_steps += usize::from(self.timed_since.is_some());
        let timed = self.timed_since.get_or_insert_with(Instant::now).elapsed();
        let Some(step_seconds) = self.step_seconds() else { return };
        if !self.announced && (self.timed_steps >= TIMED_STEPS || timed >= TIMED_FOR) {
            self.announced = true;
            let (left, ms) = (self.left(), 1e3 * step_seconds);
            self.say(format!("time       about {left}, from {ms:.0} ms a step as timed just now"));
            if !self.pace.is_fitted && self.seconds_left() > Some(LONG_RUN.as_secs_f64()) {
                self.say(
                    "           to shorten it: a smaller --size or network, fewer --epochs, or a --time-limit".into(),
                );
            }
        }
        let line = self.line(timeline, loss, &self.val_dice, self.pace.batch as f64 / step_seconds);
        if self.bar.is_hidden() && self.last_line.elapsed() >= LOG_EVERY {
            self.say(line.clone());
        }
        self.bar.set_message(line);
    }

    pub fn row(&mut self, timeline: &Timeline, row: &Row, best: bool) {
        let mut dice = String::new();
        if let Some(own) = row.val_dice {
            (self.val_dice, self.validated) = (format!("  val Dice {own:.4}"), true);
            dice = format!("{}{}", self.val_dice, if best { " (best)" } else { "" });
        }
        let mut line = self.line(timeline, row.loss, &dice, row.images_per_second);
        if row.skipped > 0 {
            line += &format!("  {} steps skipped as not finite", row.skipped);
        }
        self.say(line);
    }

    fn line(&self, timeline: &Timeline, loss: Option<f64>, dice: &str, speed: f64) -> String {
        let (place, loss) = (timeline.place(self.bar.position() as usize), loss.unwrap_or(f64::NAN));
        format!("{place}  loss {loss:.4}{dice}  {speed:.1} images/s  {} left", self.left())
    }

    fn step_seconds(&self) -> Option<f64> {
        self.timed_since
            .filter(|_| self.timed_steps > 0)
            .map(|since| since.elapsed().as_secs_f64() / self.timed_steps as f64)
    }

    fn left(&self) -> String {
        self.seconds_left().map_or("?".into(), duration)
    }

    fn seconds_left(&self) -> Option<f64> {
        let step_seconds = self.step_seconds()?;
        let steps = self.bar.length().unwrap_or(0).saturating_sub(self.bar.position());
        let seconds = steps as f64 * step_seconds * if self.validated { 1.0 } else { 1.0 + self.pace.validation };
        let allowed =
            self.pace.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).as_secs_f64());
        Some(allowed.map_or(seconds, |allowed| if self.pace.is_fitted { allowed } else { allowed.min(seconds) }))
    }

    fn say(&mut self, line: String) {
        self.last_line = Instant::now();
        self.bar.suspend(|| say(line));
    }
}
