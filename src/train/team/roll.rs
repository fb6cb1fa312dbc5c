//! The roll call: one small sum, by which the ranks meet, hear rank 0's orders, and know each other to be alive.
//!
//! While a rank is busy alone, as rank 0 is in a validation of any length, a thread answers for it. So a roll call
//! never takes long, and one that does means a lost rank.

use std::fmt;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::watchdog::Watchdog;
use crate::backend::{Collective, Rank};
use crate::interrupt;

const HEARTBEAT: Duration = Duration::from_millis(250);

/// What rank 0 tells the others as they meet. Theirs is the default.
#[derive(Clone, Copy, Default)]
pub struct Order {
    /// Of the step to take.
    pub rate: f64,
    /// The length of an assignment that follows, or 0.
    pub bytes: usize,
    /// The batches on which to calibrate in place of a step, or 0.
    pub calibrations: usize,
}

/// All ranks at the same point, with no other sum in between.
pub struct Meeting<'a> {
    line: &'a Line,
    pub order: Order,
    /// Whether a signal has asked any rank to stop.
    pub stop: bool,
}

impl Meeting<'_> {
    /// As [`Collective::sum`].
    pub fn sum(&self, values: &mut [f64]) -> Result<()> {
        self.line.sum(values)
    }

    /// Gives every rank the `values` of rank 0.
    pub fn broadcast(&self, values: &mut [f64]) -> Result<()> {
        if self.line.collective.rank().index > 0 {
            values.fill(0.0);
        }
        self.sum(values)
    }
}

/// The error with which the other ranks learn that rank 0 has finished.
#[derive(Debug)]
pub struct Dismissed;

impl fmt::Display for Dismissed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("rank 0 has finished")
    }
}

impl std::error::Error for Dismissed {}

/// Each rank's entry in a roll call.
#[derive(Clone, Copy)]
enum Answer {
    Busy,
    Here,
    Stopping,
    Finished,
    Failed,
}

/// Why there will be no more roll calls.
#[derive(Clone, Copy)]
enum Ending {
    Finished,
    Failed(usize),
    /// This rank failed in the middle of a meeting, so its next sum would not be the others' next.
    Broken,
}

struct Turn {
    last_call: Instant,
    ending: Option<Ending>,
}

struct Line {
    collective: Arc<dyn Collective>,
    watchdog: Option<Watchdog>,
    /// Held for each roll call and for the whole of a meeting.
    turn: Mutex<Turn>,
}

impl Line {
    fn sum(&self, values: &mut [f64]) -> Result<()> {
        self.collective.sum(values)?;
        self.watchdog.iter().for_each(Watchdog::feed);
        Ok(())
    }

    /// One roll call. It gives a meeting unless a rank is busy.
    fn call(&self, turn: &mut Turn, answer: Answer, order: Order) -> Result<Option<Meeting<'_>>> {
        let Rank { index, count } = self.collective.rank();
        let mut values = [vec![0.0; count], vec![order.rate, order.bytes as f64, order.calibrations as f64]].concat();
        values[index] = f64::from(answer as u8);
        if turn.ending.is_none() {
            self.sum(&mut values).inspect_err(|_| turn.ending = Some(Ending::Broken))?;
        }
        let who = |answer: Answer| values[..count].iter().position(|&value| value == f64::from(answer as u8));
        let heard = who(Answer::Failed).map(Ending::Failed).or(who(Answer::Finished).map(|_| Ending::Finished));
        *turn = Turn { last_call: Instant::now(), ending: turn.ending.or(heard) };
        match turn.ending {
            Some(Ending::Finished) => Err(Dismissed.into()),
            Some(Ending::Failed(rank)) => Err(anyhow!("rank {rank} has failed, and its own message says why")),
            Some(Ending::Broken) => Err(anyhow!("a rank is lost; --resume continues from the last save")),
            None => {
                let [bytes, calibrations] = [1, 2].map(|at| values[count + at] as usize);
                let order = Order { rate: values[count], bytes, calibrations };
                let meeting = Meeting { line: self, order, stop: who(Answer::Stopping).is_some() };
                Ok(who(Answer::Busy).is_none().then_some(meeting))
            }
        }
    }
}

/// One rank's part in the roll calls. Dropping it without [`Roll::finish`] tells the others that this rank has failed.
pub struct Roll {
    line: Arc<Line>,
    heartbeat: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Roll {
    pub fn new(collective: Arc<dyn Collective>, watchdog: Option<Watchdog>) -> Self {
        let turn = Mutex::new(Turn { last_call: Instant::now(), ending: None });
        let (line, (stop, stopped)) = (Arc::new(Line { collective, watchdog, turn }), channel());
        let own = line.clone();
        let thread = thread::spawn(move || {
            while stopped.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                if let Ok(mut turn) = own.turn.try_lock()
                    && turn.last_call.elapsed() >= HEARTBEAT
                {
                    // The turn keeps a failure for the next meeting to report.
                    let _ = own.call(&mut turn, Answer::Busy, Order::default());
                }
            }
        });
        Self { line, heartbeat: Some((stop, thread)) }
    }

    pub fn collective(&self) -> &Arc<dyn Collective> {
        &self.line.collective
    }

    /// Waits for all ranks, for as long as they are alive, and then does `work`. Whatever makes sums, or starts or
    /// loads a plan that does, must be such work.
    pub fn meet<R>(&self, order: Order, work: impl FnOnce(&Meeting) -> Result<R>) -> Result<R> {
        let mut turn = self.line.turn.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            let answer = if interrupt::check().is_ok() { Answer::Here } else { Answer::Stopping };
            if let Some(meeting) = self.line.call(&mut turn, answer, order)? {
                turn.ending = Some(Ending::Broken);
                return work(&meeting).inspect(|_| turn.ending = None);
            }
        }
    }

    /// Dismisses the others.
    pub fn finish(&self) {
        self.part(Answer::Finished);
    }

    /// Gives a last answer, unless the roll calls have ended already.
    fn part(&self, answer: Answer) -> Option<Ending> {
        let mut turn = self.line.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = self.line.call(&mut turn, answer, Order::default());
        turn.ending
    }
}

impl Drop for Roll {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.heartbeat.take() {
            drop(stop);
            let _ = thread.join();
        }
        if !matches!(self.part(Answer::Failed), Some(Ending::Broken)) {
            self.line.collective.close();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::InProcess;

    #[test]
    fn a_busy_rank_is_answered_for_and_a_failed_one_is_named() {
        let mut ends = InProcess::group(2);
        let (tell, told) = channel();
        let watchdog = Watchdog::start(Duration::from_secs(2), || None, move |cause| tell.send(cause).unwrap());
        let (second, first) = (Roll::new(ends.remove(1), Some(watchdog)), Roll::new(ends.remove(0), None));
        thread::spawn(move || {
            thread::sleep(Duration::from_secs(3));
            first.meet(Order { rate: 0.5, bytes: 7, calibrations: 3 }, |_| Ok(())).unwrap();
        });
        let order = second.meet(Order::default(), |meeting| Ok(meeting.order)).unwrap();
        assert_eq!((order.rate, order.bytes, order.calibrations, told.try_recv().ok()), (0.5, 7, 3, None));
        assert!(second.meet(Order::default(), |_| Ok(())).unwrap_err().to_string().starts_with("rank 0 has failed"));
    }
}
