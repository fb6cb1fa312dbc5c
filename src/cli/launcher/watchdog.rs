//! Notices a lost rank. NCCL would wait for one for ever, inside a kernel, where no error can reach the caller.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread;
use std::time::Duration;

use crate::messages::duration;

const TICK: Duration = Duration::from_millis(100);
/// A known cause counts only after this much silence, so that ranks which part in good order raise no alarm.
const GRACE: Duration = Duration::from_secs(2);

/// A thread that must be fed. It ends when this is dropped.
pub struct Watchdog(Sender<()>);

impl Watchdog {
    /// Calls `alarm` with the cause, once there has been no feeding for `limit`, or sooner if `probe` finds a cause.
    pub fn start(
        limit: Duration,
        probe: impl Fn() -> Option<String> + Send + 'static,
        alarm: impl FnOnce(String) + Send + 'static,
    ) -> Self {
        let (feed, fed) = channel();
        thread::spawn(move || {
            // Ticks are counted, and not the clock read, so that a job which was suspended as a whole goes on.
            let mut silence = Duration::ZERO;
            let cause = loop {
                silence = match fed.recv_timeout(TICK) {
                    Ok(()) => Duration::ZERO,
                    Err(RecvTimeoutError::Timeout) => silence + TICK,
                    Err(RecvTimeoutError::Disconnected) => return,
                };
                if let Some(cause) = (silence >= GRACE).then(&probe).flatten() {
                    break cause;
                }
                if silence >= limit {
                    break format!("a rank has not answered for {}", duration(limit.as_secs_f64()));
                }
            };
            alarm(cause);
        });
        Self(feed)
    }

    /// Says that all ranks have just answered.
    pub fn feed(&self) {
        // After an alarm there is no one to tell.
        let _ = self.0.send(());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alarm_of(seconds: u64, cause: Option<&'static str>, dropped: bool) -> Option<String> {
        let (tell, told) = channel();
        let alarm = move |cause| tell.send(cause).unwrap();
        let watchdog = Watchdog::start(Duration::from_secs(seconds), move || cause.map(String::from), alarm);
        let _kept = (!dropped).then_some(watchdog);
        told.recv().ok()
    }

    #[test]
    fn silence_or_a_known_cause_raises_the_alarm_and_parting_does_not() {
        assert_eq!(alarm_of(1, None, false).unwrap(), "a rank has not answered for 1s");
        assert_eq!(alarm_of(3600, Some("rank 1 was killed"), false).unwrap(), "rank 1 was killed");
        assert_eq!(alarm_of(1, Some("rank 1 has exited"), true), None);
    }
}
