//! Judging a backend by the CPU's results, for the kernel tests and for `d2hu doctor`.

mod reference;
mod self_test;
mod tiles;
mod trial;

use std::fmt;

use anyhow::{Context, Result};

use crate::backend::{Backend, Hook, Plan, Step, View, hooked};
use reference::Values;
pub use reference::is_padding;
pub use self_test::{Findings, self_test};
pub use trial::Trial;

/// NaN as bf16 and as f32, and out of range as an index.
pub const POISON: u8 = 0xff;

/// A backend that runs each call alone, and compares it with its CPU reference.
pub fn checked(inner: Box<dyn Backend>) -> Box<dyn Backend> {
    hooked(inner, Check(|_: &dyn Backend, _: &Step| true))
}

/// Compares the steps that its function chooses.
struct Check<F>(F);

impl<F: FnMut(&dyn Backend, &Step) -> bool + Send + 'static> Hook for Check<F> {
    fn takes(&mut self, backend: &dyn Backend, step: &Step) -> bool {
        self.0(backend, step)
    }

    fn run(&mut self, backend: &mut dyn Backend, plan: &Plan, step: &Step) -> Result<()> {
        // The wait keeps an earlier step's fault from being laid on this one.
        backend.read(0, &mut [0])?;
        check_step(backend, plan, step).with_context(|| FailedStep(step.clone()))
    }
}

/// The step at which a [`checked`] run failed, as the context of its error.
#[derive(Debug)]
struct FailedStep(Step);

impl fmt::Display for FailedStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:?}", self.0.label, self.0.call)
    }
}

/// Runs one step of a plan that `backend` has the memory for.
pub fn check_step(backend: &mut dyn Backend, plan: &Plan, step: &Step) -> Result<()> {
    let (placement, call) = (&plan.placement, &step.call);
    let fetch = |backend: &mut dyn Backend, views: Vec<View>| -> Result<Values> {
        views.into_iter().map(|view| backend.fetch(placement, view)).collect()
    };
    let fresh = call.writes().into_iter().filter(|view| !call.updates().contains(view));
    let inputs = fetch(backend, [call.reads(), call.updates()].concat())?;
    for range in fresh.flat_map(|view| placement.ranges(view)).chain([step.scratch.clone()]) {
        backend.write(range.start, &vec![POISON; range.len()])?;
    }
    let loaded = backend.load(&plan.of(std::slice::from_ref(step)))?;
    backend.run(loaded)?;
    reference::check(call, &inputs, &fetch(backend, call.writes())?)
}
