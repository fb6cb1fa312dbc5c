//! Judging a backend by the CPU's results, for the kernel tests and for `d2hu doctor`.

mod reference;
mod self_test;
mod trial;

use std::fmt;

use anyhow::{Context, Result};

use crate::backend::{Backend, Call, Loaded, Plan, Precision, Step, View};
use reference::Values;
pub use reference::is_padding;
pub use self_test::{Findings, self_test};
pub use trial::Trial;

/// NaN as bf16 and as f32, and out of range as an index.
pub const POISON: u8 = 0xff;

/// A backend that runs calls alone, and compares each with its CPU reference.
pub struct Checked {
    inner: Box<dyn Backend>,
    plans: Vec<(Loaded, Plan)>,
    choose: Box<Choice>,
}

/// Whether a step is to be compared.
type Choice = dyn FnMut(&dyn Backend, &Step) -> bool + Send;

impl Checked {
    /// Compares every call.
    pub fn new(inner: Box<dyn Backend>) -> Self {
        Self::choosing(inner, |_, _| true)
    }

    fn choosing(inner: Box<dyn Backend>, choose: impl FnMut(&dyn Backend, &Step) -> bool + Send + 'static) -> Self {
        Self { inner, plans: vec![], choose: Box::new(choose) }
    }
}

/// The step at which a [`Checked`] run failed, as the context of its error.
#[derive(Debug)]
struct FailedStep(Step);

impl fmt::Display for FailedStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:?}", self.0.label, self.0.call)
    }
}

/// Runs some of a plan's steps to their end, so that a fault in them is not laid on the next.
fn run_steps(backend: &mut dyn Backend, plan: &Plan, steps: &[Step]) -> Result<()> {
    if !steps.is_empty() {
        let loaded =
            backend.load(&Plan { steps: steps.to_vec(), placement: plan.placement.clone(), bytes: plan.bytes })?;
        backend.run(loaded)?;
    }
    backend.read(0, &mut [0])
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
    run_steps(backend, plan, std::slice::from_ref(step))?;
    reference::check(call, &inputs, &fetch(backend, call.writes())?)
}

impl Backend for Checked {
    fn precision(&self) -> Precision {
        self.inner.precision()
    }

    fn overlaps_calls(&self) -> bool {
        self.inner.overlaps_calls()
    }

    fn scratch_bytes(&self, call: &Call) -> usize {
        self.inner.scratch_bytes(call)
    }

    fn kernel_count(&self, plan: &Plan) -> usize {
        self.inner.kernel_count(plan)
    }

    fn allocate(&mut self, bytes: usize) -> Result<()> {
        self.plans.clear();
        self.inner.allocate(bytes)
    }

    fn load(&mut self, plan: &Plan) -> Result<Loaded> {
        Ok(self.plans.push_mut((self.inner.load(plan)?, plan.clone())).0)
    }

    fn run(&mut self, loaded: Loaded) -> Result<()> {
        let (_, plan) = self.plans.iter().find(|(known, _)| *known == loaded).context("the plan is not loaded")?;
        let (inner, mut done) = (&mut *self.inner, 0);
        for (at, step) in plan.steps.iter().enumerate() {
            if (self.choose)(inner, step) {
                run_steps(inner, plan, &plan.steps[done..at])?;
                check_step(inner, plan, step).with_context(|| FailedStep(step.clone()))?;
                done = at + 1;
            }
        }
        run_steps(inner, plan, &plan.steps[done..])
    }

    fn run_timed(&mut self, plan: Loaded) -> Result<Vec<f64>> {
        self.inner.run_timed(plan)
    }

    fn write(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        self.inner.write(address, bytes)
    }

    fn read(&mut self, address: usize, bytes: &mut [u8]) -> Result<()> {
        self.inner.read(address, bytes)
    }
}
