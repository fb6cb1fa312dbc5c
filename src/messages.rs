//! What the library tells the user. It never prints: it fails with an error, or writes to the `log` crate.

use std::fmt::{self, Display};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;

/// Wrong usage that shows only after parsing, such as a flag that does not suit the chosen model.
#[derive(Debug)]
pub struct Usage(pub String);

impl Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

impl From<anyhow::Error> for Usage {
    fn from(error: anyhow::Error) -> Self {
        Self(format!("{error:#}"))
    }
}

/// Fails with [`Usage`] unless `valid`.
pub fn usage(valid: bool, message: impl Display) -> Result<()> {
    if valid { Ok(()) } else { Err(Usage(message.to_string()).into()) }
}

/// The log target of [`Progress`]. Its records have the keys `done` and `total`.
pub const PROGRESS: &str = "d2hu::progress";

/// Logs how many of some files are done. It ends at its total, however the work ends.
pub struct Progress {
    what: String,
    done: Mutex<usize>,
    total: usize,
}

impl Progress {
    pub fn new(what: impl Display, total: usize) -> Self {
        Self { what: what.to_string(), done: Mutex::new(0), total }
    }

    pub fn advance(&self, count: usize) {
        let mut done = self.done.lock().unwrap_or_else(PoisonError::into_inner);
        *done = self.total.min(*done + count);
        log::debug!(target: PROGRESS, done = *done, total = self.total; "{}", self.what);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.advance(self.total);
    }
}

/// `45s`, `3m 20s` or `2h 05m`.
pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// `1 epoch` or `2 epochs`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
