//! Talking to the user: progress on standard error, results on standard output, and wrong usage.

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::{Context, Result};

/// Wrong usage that shows only after parsing, such as a flag that does not suit the chosen model.
#[derive(Debug)]
pub struct Usage(pub String);

impl Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Fails with [`Usage`] unless `valid`.
pub fn usage(valid: bool, message: impl Display) -> Result<()> {
    if valid { Ok(()) } else { Err(Usage(message.to_string()).into()) }
}

/// A line of progress. A log that is closed or full is no reason to stop a run, as it would be for `eprintln!`.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", harmless(line));
}

/// A result. A reader that has seen enough, such as `head`, is no error.
pub fn print(result: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{}", harmless(result).trim_end()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// File and class names must not be able to steer a terminal.
fn harmless(text: impl Display) -> String {
    text.to_string().replace(|c: char| c.is_control() && c != '\n' && c != '\t', "?")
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
