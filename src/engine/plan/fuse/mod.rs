//! Rewrites that save passes over memory. They rest on each temporary being written once: a call may then move
//! to any later place before its first reader.

mod gates;
mod means;
mod norms;
mod sums;

use super::{Buffer, Lifetime, Program};
use crate::backend::{Call, Label, Layout, Shape, View};

/// Each is tried at every call in turn, and gives `None` where it does not apply.
const RULES: [fn(&mut Calls, usize) -> Option<()>; 12] = [
    sums::fold_sum,
    norms::fold_norm,
    norms::fold_relu,
    norms::take_own_moments,
    norms::fold_moments,
    sums::inline_prologue,
    norms::join_gradient,
    norms::inline_operand,
    sums::write_in_place,
    means::fold_means,
    gates::fold_sigmoid,
    gates::fold_factor,
];

pub fn fuse(program: Program) -> Program {
    let mut calls = Calls::new(program);
    let count = calls.slots.len();
    (0..count).rev().for_each(|index| calls.drop_if_dead(index));
    for rule in RULES {
        for index in 0..count {
            rule(&mut calls, index);
        }
    }
    Program { buffers: calls.buffers, calls: calls.slots.into_iter().flatten().collect() }
}

/// The calls, with who reads and writes each buffer. A removed call leaves an empty slot.
struct Calls {
    buffers: Vec<Buffer>,
    slots: Vec<Option<(Call, Label)>>,
    /// One entry for each view, so a call that reads a buffer twice is listed twice.
    readers: Vec<Vec<usize>>,
    writers: Vec<Vec<usize>>,
}

impl Calls {
    fn new(program: Program) -> Self {
        let users = vec![Vec::new(); program.buffers.len()];
        let slots = vec![None; program.calls.len()];
        let mut calls = Self { buffers: program.buffers, slots, readers: users.clone(), writers: users };
        program.calls.into_iter().enumerate().for_each(|(index, entry)| calls.put(index, entry));
        calls
    }

    /// A new dense temporary.
    fn vector(&mut self, len: usize) -> View {
        self.buffers.push(Buffer { layout: Layout::Contiguous, len, lifetime: Lifetime::Temporary });
        self.readers.push(Vec::new());
        self.writers.push(Vec::new());
        View::whole(self.buffers.len() - 1, Layout::Contiguous, Shape::vector(len))
    }

    fn is_unread(&self, view: View) -> bool {
        self.buffers[view.buffer].lifetime == Lifetime::Temporary && self.readers[view.buffer].is_empty()
    }

    fn get(&self, index: usize) -> Option<Call> {
        self.slots[index].as_ref().map(|(call, _)| call.clone())
    }

    fn put(&mut self, index: usize, entry: (Call, Label)) {
        entry.0.reads().iter().for_each(|view| self.readers[view.buffer].push(index));
        entry.0.writes().iter().for_each(|view| self.writers[view.buffer].push(index));
        self.slots[index] = Some(entry);
    }

    /// Removes a call and returns its label.
    fn remove(&mut self, index: usize) -> Label {
        let (call, label) = self.slots[index].take().expect("only calls that are there are removed");
        for view in call.reads().into_iter().chain(call.writes()) {
            self.readers[view.buffer].retain(|&user| user != index);
            self.writers[view.buffer].retain(|&user| user != index);
        }
        label
    }

    fn replace(&mut self, index: usize, call: Call) {
        let label = self.remove(index);
        self.put(index, (call, label));
    }

    /// Puts `fused` in the place of `reader`, for that call and its `producer`.
    fn sink(&mut self, producer: usize, reader: usize, fused: Call) {
        let label = self.remove(producer);
        self.remove(reader);
        self.put(reader, (fused, label));
    }

    fn drop_if_dead(&mut self, index: usize) {
        if self.get(index).is_some_and(|call| call.writes().iter().all(|&view| self.is_unread(view))) {
            self.remove(index);
        }
    }

    fn is_whole_temporary(&self, view: View) -> bool {
        let buffer = self.buffers[view.buffer];
        buffer.lifetime == Lifetime::Temporary && buffer.len == view.stored_len()
    }

    fn is_read_only_by(&self, view: View, reader: usize) -> bool {
        self.is_whole_temporary(view) && self.readers[view.buffer] == [reader]
    }

    /// The one call that writes all of `view`.
    fn producer(&self, view: View) -> Option<usize> {
        let &[index] = &self.writers[view.buffer][..] else { return None };
        Some(index).filter(|_| self.buffers[view.buffer].len == view.stored_len())
    }

    /// The producer of `view`, if only the call at `reader` needs anything of it before that call has run.
    fn movable_producer(&self, view: View, reader: usize) -> Option<usize> {
        let index = self.producer(view).filter(|_| self.is_read_only_by(view, reader))?;
        let read_later = |other: &View| self.readers[other.buffer].iter().all(|&at| at > reader);
        self.get(index)?.writes().iter().filter(|other| other.buffer != view.buffer).all(read_later).then_some(index)
    }
}
