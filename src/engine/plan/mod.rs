//! From a list of calls over unplaced buffers to a [`Plan`]: fusion, then one arena.

mod arena;
mod buckets;
mod fuse;
mod recompute;

use crate::backend::{Backend, Call, Label, Layout, Part, Plan, Shape, Step, View};

/// How long a buffer's contents matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// From its first write to its last read.
    Temporary,
    /// From its first write until another plan runs.
    Output,
    /// Between runs, and within one unless the run overwrites them before it reads them. Such buffers come first in
    /// memory, in the order in which they were made.
    Persistent,
}

#[derive(Clone, Copy, Debug)]
struct Buffer {
    layout: Layout,
    len: usize,
    lifetime: Lifetime,
}

/// Calls in an order that is valid to run. Each part of a buffer that is not persistent is written once.
#[derive(Clone, Debug, Default)]
pub struct Program {
    buffers: Vec<Buffer>,
    calls: Vec<(Call, Label)>,
}

impl Program {
    /// Adds a buffer, and returns the view of all of it.
    pub fn buffer(&mut self, layout: Layout, shape: Shape, lifetime: Lifetime) -> View {
        let view = View::whole(self.buffers.len(), layout, shape);
        self.buffers.push(Buffer { layout, len: view.stored_len(), lifetime });
        view
    }

    /// Appends a call.
    pub fn push(&mut self, call: impl Into<Call>, label: impl Into<Label>) {
        self.calls.push((call.into(), label.into()));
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
        self.place_sparing(backend, usize::MAX)
    }

    /// As [`Program::place`], but with no bytes to spare if that would take more than `bytes`.
    pub fn place_sparing(&self, backend: &dyn Backend, bytes: usize) -> Plan {
        self.place_roomily(backend, &[], bytes)
    }

    /// Calls that share bytes must wait for each other. A small plan is bound by that waiting and not by its memory, so
    /// where calls can overlap it takes up to twice the bytes, and shares only its large buffers.
    fn place_roomily(&self, backend: &dyn Backend, lasting: &[usize], most: usize) -> Plan {
        const SMALL_PLAN: usize = 4 << 30;
        let tight = arena::place(self, backend, lasting, 0);
        if !backend.overlaps_calls() {
            return tight;
        }
        let spare = tight.bytes.min(SMALL_PLAN.saturating_sub(tight.bytes)).max(tight.bytes / 64);
        Some(arena::place(self, backend, lasting, spare)).filter(|roomy| roomy.bytes <= most).unwrap_or(tight)
    }

    /// As [`Program::place`], for a training step that should take at most `bytes`. As few feature maps as that
    /// needs are computed again in the backward pass. If no plan fits, this is the smallest that was found.
    pub fn place_within(&self, backend: &dyn Backend, bytes: usize) -> Plan {
        const TRIES: usize = 12;
        let precision = backend.precision();
        let persistent = self.buffers.iter().filter(|buffer| buffer.lifetime == Lifetime::Persistent);
        let mut room = bytes.saturating_sub(persistent.map(|buffer| buffer.len * precision.bytes(buffer.layout)).sum());
        let mut best = arena::place(self, backend, &[], 0);
        // Scratch and gaps between buffers are only known once a plan is placed, so each try allows for the last one's.
        for _ in 0..TRIES {
            if best.bytes <= bytes {
                break;
            }
            let plan = arena::place(&recompute::within(self, precision, room), backend, &[], bytes / 256);
            let smaller = room.saturating_sub(plan.bytes.saturating_sub(bytes).max(room / 32));
            best = if plan.bytes < best.bytes { plan } else { best };
            if std::mem::replace(&mut room, smaller) == 0 {
                break;
            }
        }
        best
    }

    /// As [`Program::place_sparing`], for calls whose `constants` seldom change. Returns a plan to run once they have, which
    /// takes all that depends on them alone, and the plan for the rest.
    pub fn place_with_setup(&self, backend: &dyn Backend, constants: &[View], bytes: usize) -> [Plan; 2] {
        let mut constant = vec![false; self.buffers.len()];
        constants.iter().for_each(|view| constant[view.buffer] = true);
        let (setup, rest): (Vec<_>, Vec<_>) = self.calls.iter().cloned().partition(|(call, _)| {
            let is_setup = call.reads().iter().all(|view| constant[view.buffer])
                && call.writes().iter().all(|view| view.layout != Layout::Blocked);
            call.writes().iter().for_each(|view| constant[view.buffer] = is_setup);
            is_setup
        });
        let setup_len = setup.len();
        let mut program = Self { buffers: self.buffers.clone(), calls: [setup, rest.clone()].concat() };
        rest.iter()
            .flat_map(|(call, _)| call.reads())
            .filter(|view| constant[view.buffer])
            .for_each(|view| program.keep(view));
        let is_static = |call: &Call| matches!(call, Call::Conv(conv) if conv.filter.routing.is_none() && constant[conv.filter.weight.buffer]);
        let packed_once: Vec<_> =
            (setup_len..program.calls.len()).filter(|&index| is_static(&program.calls[index].0)).collect();

        let mut plan = program.place_roomily(backend, &packed_once, bytes);
        let mut setup = plan.steps[..setup_len].to_vec();
        for index in packed_once {
            setup.push(Step { part: Part::Packing, ..plan.steps[index].clone() });
            plan.steps[index].part = Part::AfterPacking;
        }
        plan.steps.drain(..setup_len);
        [Plan { steps: setup, ..plan.clone() }, plan]
    }
}
