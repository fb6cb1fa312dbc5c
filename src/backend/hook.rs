//! A backend that hands some steps of each plan to the host, and the stretches between them to another backend.

use std::time::Instant;

use anyhow::Result;

use super::{Backend, Call, Loaded, Plan, Precision, Rank, Step};

/// Runs some steps in a backend's place.
pub trait Hook: Send + 'static {
    /// Whether it takes this step. It is asked once, when the plan is first run.
    fn takes(&mut self, backend: &dyn Backend, step: &Step) -> bool;

    /// Runs a step that it took.
    fn run(&mut self, backend: &mut dyn Backend, plan: &Plan, step: &Step) -> Result<()>;

    /// As [`Backend::rank`].
    fn rank(&self) -> Option<Rank> {
        None
    }
}

/// `inner`, but for the steps that `hook` takes.
pub fn hooked(inner: Box<dyn Backend>, hook: impl Hook) -> Box<dyn Backend> {
    Box::new(Hooked { inner, hook, plans: Vec::new() })
}

enum Segment {
    Inner(Loaded),
    Hook(Step),
}

struct Hooked<H> {
    inner: Box<dyn Backend>,
    hook: H,
    plans: Vec<(Plan, Vec<Segment>)>,
}

impl<H: Hook> Hooked<H> {
    /// Returns the milliseconds of each step, if they are to be `timed`.
    fn run_segments(&mut self, plan: Loaded, timed: bool) -> Result<Vec<f64>> {
        let ((plan, segments), mut milliseconds) = (&mut self.plans[plan.0], Vec::new());
        if segments.is_empty() {
            let mut rest = &plan.steps[..];
            while !rest.is_empty() {
                let taken = rest.iter().position(|step| self.hook.takes(&*self.inner, step));
                let (stretch, after) = rest.split_at(taken.unwrap_or(rest.len()));
                if !stretch.is_empty() {
                    segments.push(Segment::Inner(self.inner.load(&plan.of(stretch))?));
                }
                rest = after;
                segments.extend(rest.split_off_first().cloned().map(Segment::Hook));
            }
        }
        for segment in segments {
            match segment {
                Segment::Inner(plan) if timed => milliseconds.extend(self.inner.run_timed(*plan)?),
                Segment::Inner(plan) => self.inner.run(*plan)?,
                Segment::Hook(step) => {
                    let started = Instant::now();
                    self.hook.run(&mut *self.inner, plan, step)?;
                    milliseconds.push(1e3 * started.elapsed().as_secs_f64());
                }
            }
        }
        Ok(milliseconds)
    }
}

impl<H: Hook> Backend for Hooked<H> {
    fn precision(&self) -> Precision {
        self.inner.precision()
    }

    fn rank(&self) -> Option<Rank> {
        self.hook.rank()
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
        self.plans.push((plan.clone(), Vec::new()));
        Ok(Loaded(self.plans.len() - 1))
    }

    fn run(&mut self, plan: Loaded) -> Result<()> {
        self.run_segments(plan, false).map(drop)
    }

    fn run_timed(&mut self, plan: Loaded) -> Result<Vec<f64>> {
        self.run_segments(plan, true)
    }

    fn write(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        self.inner.write(address, bytes)
    }

    fn read(&mut self, address: usize, bytes: &mut [u8]) -> Result<()> {
        self.inner.read(address, bytes)
    }
}
