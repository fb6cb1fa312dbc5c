//! The heartbeat: one small all-reduce of each rank's status. It is the ranks' barrier, and shows that all are alive.
//!
//! While a rank is busy alone, as rank 0 is in a validation of any length, a thread beats for it. So a beat never takes
//! long, and one that does means a lost rank.

use std::fmt;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use crate::CancellationToken;
use crate::backend::{Collective, Rank};

const INTERVAL: Duration = Duration::from_millis(250);

/// All ranks are at the same barrier.
pub struct Synchronized {
    /// The bytes that rank 0 brought to it.
    pub message: Vec<u8>,
    /// Whether any rank has been asked to stop.
    pub is_cancelled: bool,
}

/// The error with which the other ranks learn that rank 0 has finished.
#[derive(Debug)]
pub struct Finished;

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("rank 0 has finished")
    }
}

impl std::error::Error for Finished {}

#[derive(Clone, Copy)]
enum Status {
    Busy,
    Ready,
    Cancelled,
    Finished,
    Failed,
}

/// Why there will be no more beats.
#[derive(Clone, Copy)]
enum Ending {
    Finished,
    Failed(usize),
    /// This rank failed within a barrier's work, so its next collective call would not be the others' next.
    Broken,
}

/// Locked for each beat, and for all of a barrier's work.
struct Beats {
    collective: Arc<dyn Collective>,
    last: Instant,
    ending: Option<Ending>,
}

impl Beats {
    /// One beat. Unless a rank is busy, all then get the `message` of rank 0. The others give an empty one.
    fn beat(&mut self, status: Status, message: &[u8]) -> Result<Option<Synchronized>> {
        let Rank { index, count } = self.collective.rank();
        let mut values = vec![0.0; count + 1];
        (values[index], values[count]) = (f64::from(status as u8), message.len() as f64);
        if self.ending.is_none() {
            self.collective.sum(&mut values).inspect_err(|_| self.ending = Some(Ending::Broken))?;
        }
        let who = |status: Status| values[..count].iter().position(|&value| value == f64::from(status as u8));
        let heard = who(Status::Failed).map(Ending::Failed).or(who(Status::Finished).map(|_| Ending::Finished));
        (self.last, self.ending) = (Instant::now(), self.ending.or(heard));
        match self.ending {
            Some(Ending::Finished) => Err(Finished.into()),
            Some(Ending::Failed(rank)) => Err(anyhow!("rank {rank} has failed, and its own message says why")),
            Some(Ending::Broken) => Err(anyhow!("a rank is lost; --resume continues from the last save")),
            None if who(Status::Busy).is_some() => Ok(None),
            None => {
                let mut message = message.to_vec();
                message.resize(values[count] as usize, 0);
                self.collective.broadcast(&mut message).inspect_err(|_| self.ending = Some(Ending::Broken))?;
                Ok(Some(Synchronized { message, is_cancelled: who(Status::Cancelled).is_some() }))
            }
        }
    }
}

/// One rank's heartbeat. Dropping it without [`Heartbeat::finish`] tells the others that this rank has failed.
pub struct Heartbeat {
    collective: Arc<dyn Collective>,
    token: CancellationToken,
    beats: Arc<Mutex<Beats>>,
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Heartbeat {
    pub fn start(collective: Arc<dyn Collective>, token: CancellationToken) -> Self {
        let beats = Arc::new(Mutex::new(Beats { collective: collective.clone(), last: Instant::now(), ending: None }));
        let (own, (stop, stopped)) = (beats.clone(), channel());
        let thread = thread::spawn(move || {
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if let Ok(mut beats) = own.try_lock()
                    && beats.last.elapsed() >= INTERVAL
                {
                    // A failure is kept for the next barrier to report.
                    let _ = beats.beat(Status::Busy, &[]);
                }
            }
        });
        Self { collective, token, beats, thread: Some((stop, thread)) }
    }

    pub fn collective(&self) -> &Arc<dyn Collective> {
        &self.collective
    }

    /// Waits for all ranks, for as long as they are alive, and then does `work`. Whatever makes a collective call, or
    /// starts or loads a plan that does, must be such work.
    pub fn barrier<R>(&self, message: &[u8], work: impl FnOnce(&Synchronized) -> Result<R>) -> Result<R> {
        let mut beats = self.beats.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            let status = if self.token.check().is_ok() { Status::Ready } else { Status::Cancelled };
            if let Some(all) = beats.beat(status, message)? {
                beats.ending = Some(Ending::Broken);
                return work(&all).inspect(|_| beats.ending = None);
            }
        }
    }

    /// Tells the others that all went well.
    pub fn finish(&self) {
        self.leave(Status::Finished);
    }

    /// Beats a last time, unless the beats have ended already.
    fn leave(&self, status: Status) -> Option<Ending> {
        let mut beats = self.beats.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = beats.beat(status, &[]);
        beats.ending
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
        if !matches!(self.leave(Status::Failed), Some(Ending::Broken)) {
            self.collective.close();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::InProcess;

    #[test]
    fn a_busy_rank_keeps_beating_and_a_failed_one_is_named() {
        let mut ranks = InProcess::group(2).into_iter().map(|end| Heartbeat::start(end, CancellationToken::default()));
        let (first, second) = (ranks.next().unwrap(), ranks.next().unwrap());
        // A beat needs both ranks, so this one returns only because a thread answers for the first.
        assert!(second.beats.lock().unwrap().beat(Status::Ready, &[]).unwrap().is_none());
        thread::spawn(move || first.barrier(b"step", |_| Ok(())).unwrap());
        assert_eq!(second.barrier(&[], |all| Ok(all.message.clone())).unwrap(), b"step");
        assert!(second.barrier(&[], |_| Ok(())).unwrap_err().to_string().starts_with("rank 0 has failed"));
    }
}
