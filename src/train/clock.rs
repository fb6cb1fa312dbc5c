//! Keeps a run within its time limit.

use std::time::{Duration, Instant};

/// Training gets at least this share of the time, however long testing takes. That is timed at this point too, when
/// predictions look real enough to cost what the last ones will.
pub const LEAST_TRAINING: f64 = 0.25;
/// The share of the time that timing a sample of the test may take.
const SAMPLE_SHARE: f64 = 0.01;

pub struct Clock {
    began: Instant,
    allowed: Duration,
    /// What follows the last step: validation, saving and the test.
    closing: Option<Duration>,
    /// When the pace was last measured, and after which step.
    lap: (Instant, usize),
}

impl Clock {
    /// For a run that has done `step` steps.
    pub fn new(deadline: Instant, step: usize) -> Self {
        let began = Instant::now();
        Self { began, allowed: deadline.saturating_duration_since(began), closing: None, lap: (began, step) }
    }

    /// The time that steps may still take.
    pub fn left(&self) -> Duration {
        let training = self.allowed.saturating_sub(self.closing.unwrap_or_default());
        training.max(self.allowed.mul_f64(LEAST_TRAINING)).saturating_sub(self.began.elapsed())
    }

    /// The steps that fit in that time at the pace since the last call, validations included.
    pub fn steps_left(&mut self, step: usize) -> usize {
        let (since, first) = std::mem::replace(&mut self.lap, (Instant::now(), step));
        ((step - first) as f64 * self.left().as_secs_f64() / since.elapsed().as_secs_f64()) as usize
    }

    /// If it is time to measure what follows the last step: about how long that measurement may take.
    pub fn wants_closing(&self) -> Option<Duration> {
        let is_due = self.closing.is_none() && self.began.elapsed() >= self.allowed.mul_f64(LEAST_TRAINING);
        (is_due && !self.left().is_zero()).then(|| self.allowed.mul_f64(SAMPLE_SHARE))
    }

    /// `measuring` is how long it took to find, which is no part of the pace.
    pub fn set_closing(&mut self, closing: Duration, measuring: Duration) {
        (self.closing, self.lap.0) = (Some(closing), self.lap.0 + measuring);
    }
}
