//! Turns Ctrl-C, SIGTERM and a closed terminal into a request that long jobs look at between steps.

use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{fmt, process, thread};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::messages::say;

static LISTENING: OnceLock<()> = OnceLock::new();
static REQUESTED: OnceLock<Instant> = OnceLock::new();

/// `timeout` and some job schedulers send one request as two signals, so only a later one means "at once".
const ONE_REQUEST: Duration = Duration::from_secs(1);

/// The error with which a job unwinds to the place that saves it.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// From now on the signals no longer end the process, unless Ctrl-C comes a second time.
pub fn listen() -> Result<()> {
    start(|| say("stopping after this step; Ctrl-C again stops without saving"))
}

/// As [`listen`], in a process that leaves the talking to another.
pub fn listen_quietly() -> Result<()> {
    start(|| {})
}

fn start(acknowledge: fn()) -> Result<()> {
    if LISTENING.set(()).is_err() {
        return Ok(());
    }
    let mut signals = Signals::new([SIGINT, SIGTERM].into_iter().chain(ends_on_hangup().then_some(SIGHUP)))?;
    thread::spawn(move || {
        for signal in &mut signals {
            if REQUESTED.set(Instant::now()).is_ok() {
                acknowledge();
            } else if signal == SIGINT && REQUESTED.wait().elapsed() > ONE_REQUEST {
                process::exit(128 + signal);
            }
        }
    });
    Ok(())
}

/// False under `nohup`, whose runs must go on. Only Linux tells without `unsafe`.
fn ends_on_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask >> (SIGHUP - 1) & 1 == 0)
}

/// Fails with [`Interrupted`] once a signal has come.
pub fn check() -> Result<()> {
    REQUESTED.get().map_or(Ok(()), |_| Err(Interrupted.into()))
}
