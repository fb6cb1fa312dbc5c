//! From a list of calls over unplaced buffers to a [`Plan`]: fusion, then one arena.

mod arena;
mod fuse;

use crate::backend::{Backend, Call, Element, Plan, Shape, View};

/// How long a buffer's contents matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// From its first write to its last read.
    Temporary,
    /// From its first write until another plan runs.
    Output,
    /// Always. Such buffers come first in memory, in the order in which they were made.
    Persistent,
}

#[derive(Clone, Copy, Debug)]
struct Buffer {
    element: Element,
    len: usize,
    lifetime: Lifetime,
}

/// Calls in an order that is valid to run. Each part of a buffer that is not persistent is written once.
#[derive(Clone, Debug, Default)]
pub struct Program {
    buffers: Vec<Buffer>,
    calls: Vec<(Call, String)>,
}

impl Program {
    /// Adds a buffer, and returns the view of all of it.
    pub fn buffer(&mut self, element: Element, shape: Shape, lifetime: Lifetime) -> View {
        let view = View::whole(self.buffers.len(), element, shape);
        self.buffers.push(Buffer { element, len: view.stored_len(), lifetime });
        view
    }

    /// Appends a call.
    pub fn push(&mut self, call: impl Into<Call>, label: &str) {
        self.calls.push((call.into(), label.to_owned()));
    }

    /// Makes a view readable after the run.
    pub fn keep(&mut self, view: View) {
        let lifetime = &mut self.buffers[view.buffer].lifetime;
        if *lifetime == Lifetime::Temporary {
            *lifetime = Lifetime::Output;
        }
    }

    /// Drops the calls whose results nothing reads, and merges calls so as to save passes over memory.
    #[must_use]
    pub fn fused(self) -> Self {
        fuse::fuse(self)
    }

    /// Gives every buffer, and every call's scratch, an address for `backend`.
    pub fn place(&self, backend: &dyn Backend) -> Plan {
        arena::place(self, backend)
    }
}
