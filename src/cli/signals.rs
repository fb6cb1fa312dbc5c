//! Turns Ctrl-C, SIGTERM and a closed terminal into a cancellation.

use std::sync::{Once, OnceLock};
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::CancellationToken;

/// `timeout` and some job schedulers send one request as two signals, so only a later one means "at once".
const ONE_REQUEST: Duration = Duration::from_secs(1);

/// From now on the signals cancel `token` and no longer end the process, unless Ctrl-C comes a second time. Only one
/// of several ranks `speaks`.
pub fn listen(token: &CancellationToken, speaks: bool) -> Result<()> {
    static LISTENING: Once = Once::new();
    if LISTENING.is_completed() {
        return Ok(());
    }
    let mut signals = Signals::new([SIGINT, SIGTERM].into_iter().chain(ends_on_hangup().then_some(SIGHUP)))?;
    let (token, requested) = (token.clone(), OnceLock::new());
    let handle = move || {
        for signal in &mut signals {
            if requested.set(Instant::now()).is_ok() {
                token.cancel();
                speaks.then(|| log::info!("stopping after this step; Ctrl-C again stops without saving"));
            } else if signal == SIGINT && requested.wait().elapsed() > ONE_REQUEST {
                process::exit(128 + signal);
            }
        }
    };
    LISTENING.call_once(|| drop(thread::spawn(handle)));
    Ok(())
}

/// False under `nohup`, whose runs must go on. Only Linux tells without `unsafe`.
fn ends_on_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask >> (SIGHUP - 1) & 1 == 0)
}
