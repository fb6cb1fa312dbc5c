//! A backend that runs each call alone, and compares it with its CPU twin.

mod twin;

use anyhow::{Context, Result};

use crate::backend::{Backend, Call, Loaded, Plan, Precision, Step, View};
use twin::Values;
pub use twin::is_padding;

/// NaN as bf16 and as f32, and out of range as an index.
pub const POISON: u8 = 0xff;

pub struct Checked {
    inner: Box<dyn Backend>,
    plans: Vec<(Loaded, Plan)>,
}

impl Checked {
    pub fn new(inner: Box<dyn Backend>) -> Self {
        Self { inner, plans: vec![] }
    }
}

/// Runs one step of a plan that `backend` has the memory for.
pub fn check_step(backend: &mut dyn Backend, plan: &Plan, step: &Step) -> Result<()> {
    let (layout, call) = (&plan.layout, &step.call);
    let fetch = |backend: &mut dyn Backend, views: Vec<View>| -> Result<Values> {
        views.into_iter().map(|view| backend.fetch(layout, view)).collect()
    };
    let fresh = call.writes().into_iter().filter(|view| !call.updates().contains(view));
    let inputs = fetch(backend, [call.reads(), call.updates()].concat())?;
    for range in fresh.flat_map(|view| layout.ranges(view)).chain([step.scratch.clone()]) {
        backend.write(range.start, &vec![POISON; range.len()])?;
    }
    let alone = backend.load(&Plan { steps: vec![step.clone()], layout: layout.clone(), bytes: plan.bytes })?;
    backend.run(alone)?;
    twin::check(call, &inputs, &fetch(backend, call.writes())?)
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

    fn kernel_count(&self, step: &Step) -> usize {
        self.inner.kernel_count(step)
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
        plan.steps.iter().try_for_each(|step| {
            check_step(&mut *self.inner, plan, step).with_context(|| format!("{}: {:?}", step.label, step.call))
        })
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
