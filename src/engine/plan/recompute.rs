//! Trades time for memory: chosen feature maps are not kept for the backward pass, but computed again when it first
//! needs them. The same calls run on the same values, so no bit of the result changes.
//!
//! Each forward call runs at most once more. Maps are chosen greedily, by the memory over budget that they save for
//! the time that they cost, which takes cheap activations first and convolutions last.

use super::{Buffer, Lifetime, Program};
use crate::backend::{Layout, Phase, Precision, View};

/// A map this many times smaller than the largest is always kept.
const SMALL: usize = 256;

/// What the search needs to know of a program, in a form that is quick to go through many times.
struct Search<'a> {
    program: &'a Program,
    bytes: Vec<usize>,
    /// For each call, the buffers that it reads or writes.
    uses: Vec<Vec<usize>>,
    /// For each call, each buffer that it reads with a forward call that wrote the part that it reads.
    sources: Vec<Vec<(usize, usize)>>,
    seconds: Vec<f64>,
    forward_len: usize,
}

/// The order of calls that a choice leads to, and whether each is a repeat.
type Schedule = Vec<(usize, bool)>;

fn overlap(a: View, b: View) -> bool {
    a.buffer == b.buffer && a.offset < b.offset + b.sample_len() && b.offset < a.offset + a.sample_len()
}

impl<'a> Search<'a> {
    fn new(program: &'a Program, precision: Precision) -> Self {
        let calls = || program.calls.iter().map(|(call, _)| call);
        let forward_len = program.calls.iter().take_while(|(_, label)| label.phase == Phase::Forward).count();
        let mut writers = vec![Vec::new(); program.buffers.len()];
        for (index, call) in calls().take(forward_len).enumerate() {
            call.writes()
                .into_iter()
                .filter(|view| view.layout == Layout::Blocked)
                .for_each(|view| writers[view.buffer].push((index, view)));
        }
        let sources_of = |read: View| {
            writers[read.buffer]
                .iter()
                .filter(move |(_, written)| overlap(read, *written))
                .map(move |&(index, _)| (read.buffer, index))
        };
        let bytes = |b: &Buffer| if b.lifetime == Lifetime::Persistent { 0 } else { b.len * precision.bytes(b.layout) };
        Self {
            program,
            bytes: program.buffers.iter().map(bytes).collect(),
            uses: calls()
                .map(|call| call.reads().into_iter().chain(call.writes()).map(|view| view.buffer).collect())
                .collect(),
            sources: calls().map(|call| call.reads().into_iter().flat_map(sources_of).collect()).collect(),
            seconds: calls().map(|call| call.floor_seconds()).collect(),
            forward_len,
        }
    }

    fn schedule(&self, dropped: &[bool]) -> Schedule {
        let mut schedule: Schedule = (0..self.forward_len).map(|index| (index, false)).collect();
        let mut repeated = vec![false; self.forward_len];
        for index in self.forward_len..self.uses.len() {
            self.restore_inputs(index, dropped, &mut repeated, &mut schedule);
            schedule.push((index, false));
        }
        schedule
    }

    fn restore_inputs(&self, call: usize, dropped: &[bool], repeated: &mut [bool], schedule: &mut Schedule) {
        for &(buffer, writer) in &self.sources[call] {
            if dropped[buffer] && !std::mem::replace(&mut repeated[writer], true) {
                self.restore_inputs(writer, dropped, repeated, schedule);
                schedule.push((writer, true));
            }
        }
    }

    /// The bytes over `budget`, summed over the original calls, and the seconds that the repeats take.
    fn judge(&self, dropped: &[bool], budget: usize) -> (f64, f64) {
        let (schedule, count) = (self.schedule(dropped), self.bytes.len());
        // A dropped buffer has a second life, numbered after all the first ones.
        let mut lives = vec![(usize::MAX, 0); 2 * count];
        for (step, &(call, _)) in schedule.iter().enumerate() {
            for &buffer in &self.uses[call] {
                let life = &mut lives[buffer + count * usize::from(dropped[buffer] && step >= self.forward_len)];
                *life = (life.0.min(step), step + 1);
            }
        }
        let mut changes = vec![0; schedule.len() + 1];
        for (life, &(start, end)) in lives.iter().enumerate().filter(|(_, (start, end))| start < end) {
            changes[start] += self.bytes[life % count] as isize;
            changes[end] -= self.bytes[life % count] as isize;
        }
        let (mut live, mut highest, mut excess, mut seconds) = (0, 0, 0.0, 0.0);
        for (&(call, is_repeat), change) in schedule.iter().zip(changes) {
            live += change;
            highest = highest.max(live);
            if is_repeat {
                seconds += self.seconds[call];
            } else {
                // Squaring makes the peak count for more than a long stretch just over the budget.
                excess += ((std::mem::take(&mut highest) as usize).saturating_sub(budget) as f64).powi(2);
            }
        }
        (excess, seconds)
    }

    fn choose(&self, budget: usize) -> Vec<bool> {
        let least = self.bytes.iter().max().unwrap_or(&0) / SMALL;
        let mut candidates: Vec<_> =
            self.sources.iter().flatten().map(|&(buffer, _)| buffer).filter(|&b| self.bytes[b] > least).collect();
        candidates.sort_unstable();
        candidates.dedup();
        // A map that the backward pass does not read is gone by then anyway, and must not be kept for a repeat's sake.
        let mut dropped = vec![false; self.bytes.len()];
        candidates.iter().for_each(|&buffer| dropped[buffer] = true);
        self.uses[self.forward_len..].iter().flatten().for_each(|&buffer| dropped[buffer] = false);

        let mut now = self.judge(&dropped, budget);
        while now.0 > 0.0 {
            let trials = candidates.iter().map(|&buffer| {
                dropped[buffer] ^= true;
                let then = self.judge(&dropped, budget);
                dropped[buffer] ^= true;
                ((now.0 - then.0) / (then.1 - now.1).max(f64::EPSILON), buffer, then)
            });
            let Some((_, buffer, then)) = trials.filter(|trial| trial.0 > 0.0).max_by(|a, b| a.0.total_cmp(&b.0))
            else {
                break;
            };
            dropped[buffer] ^= true;
            now = then;
        }
        dropped
    }

    fn rewrite(&self, dropped: &[bool]) -> Program {
        let mut program = Program { buffers: self.program.buffers.repeat(2), calls: Vec::new() };
        let count = self.bytes.len();
        program.buffers[count..].iter_mut().for_each(|buffer| buffer.lifetime = Lifetime::Temporary);
        for (step, (index, is_repeat)) in self.schedule(dropped).into_iter().enumerate() {
            let (mut call, mut label) = self.program.calls[index].clone();
            let (reads, mut writes) = call.views_mut();
            // A repeat must leave the statistics as they are, so it writes them where nothing reads.
            for view in writes.iter_mut().filter(|view| is_repeat && !dropped[view.buffer]) {
                **view = program.buffer(view.layout, view.shape, Lifetime::Temporary);
            }
            for view in reads
                .into_iter()
                .chain(writes)
                .filter(|view| step >= self.forward_len && dropped.get(view.buffer) == Some(&true))
            {
                view.buffer += count;
            }
            label.phase = if is_repeat { Phase::Recomputed } else { label.phase };
            program.calls.push((call, label));
        }
        program
    }
}

/// A program whose temporaries never take more than `budget` bytes at once, or as near to that as the search comes.
pub fn within(program: &Program, precision: Precision, budget: usize) -> Program {
    let search = Search::new(program, precision);
    search.rewrite(&search.choose(budget))
}
