//! The CUDA backend. Each call becomes one or a few launches, and a plan becomes one graph whose edges come from
//! the bytes that the launches read and write.

mod args;
pub mod detect;
pub mod driver;
mod error;
pub mod gpu;
mod kernels;
mod launcher;
mod merge;
pub mod nccl;
mod order;
mod staging;

use anyhow::{Context, Result};

use super::{Backend, Call, Loaded, Part, Plan, Precision, Rank, Reading, Step};
use error::explain;
use gpu::{Chip, Gpu, Launch, LaunchList};
use launcher::{Launcher, Place};
use merge::Job;
pub use staging::STAGING_BYTES;

/// Runs plans on a [`Gpu`], with bf16 feature maps and fp32 for all else.
pub struct Cuda {
    chip: Chip,
    gpu: Option<Box<dyn Gpu>>,
    base: Option<u64>,
    /// Each plan, with its launches.
    plans: Vec<(LaunchList, Plan)>,
}

impl Cuda {
    /// A backend with no memory yet.
    pub fn new(gpu: Box<dyn Gpu>) -> Self {
        Self { chip: gpu.chip().clone(), gpu: Some(gpu), base: None, plans: Vec::new() }
    }

    /// A backend that plans for an H100 on a machine that need not have one. It cannot run anything.
    pub fn planning_for_h100() -> Self {
        let chip = Chip { name: "H100".into(), has_wgmma: true, multiprocessors: 132, shared_bytes: 227 << 10 };
        Self { chip, gpu: None, base: None, plans: Vec::new() }
    }

    fn on_gpu<R>(&mut self, work: impl FnOnce(&mut dyn Gpu) -> Result<R>) -> Result<R> {
        work(self.gpu.as_deref_mut().context("this backend only plans")?).map_err(explain)
    }

    fn address(&self, offset: usize) -> u64 {
        self.base.unwrap_or(0) + offset as u64
    }

    /// Lowers a call with no addresses, to learn what it needs.
    fn dry_run(&self, call: &Call, part: Part) -> Launcher<'_> {
        let mut launcher = Launcher::new(&self.chip, part, None);
        kernels::lower(call, &mut launcher);
        launcher
    }

    /// The jobs of each step.
    fn lower(&self, plan: &Plan, gpu: Option<&dyn Gpu>) -> Result<Vec<Vec<Job>>> {
        let jobs_of = |step: &Step| {
            let place = Place { gpu, base: self.address(0), placement: &plan.placement, step };
            let mut launcher = Launcher::new(&self.chip, step.part, Some(place));
            kernels::lower(&step.call, &mut launcher);
            launcher.finish().map_err(explain)
        };
        plan.steps.iter().map(jobs_of).collect()
    }

    fn prepare(&mut self, launches: Vec<Launch>) -> Result<LaunchList> {
        let waits_for = order::dependencies(&launches);
        self.on_gpu(|gpu| gpu.prepare(launches, waits_for))
    }
}

impl Backend for Cuda {
    fn precision(&self) -> Precision {
        Precision::GPU
    }

    fn rank(&self) -> Option<Rank> {
        self.gpu.as_ref()?.rank()
    }

    fn overlaps_calls(&self) -> bool {
        true
    }

    fn scratch_bytes(&self, call: &Call) -> usize {
        self.dry_run(call, Part::Whole).scratch_bytes()
    }

    fn kernel_count(&self, plan: &Plan) -> usize {
        self.lower(plan, None).map_or(0, |jobs| merge::merged(jobs.into_iter().flatten().collect()).len())
    }

    fn kernel_names(&self, step: &Step) -> Vec<String> {
        self.dry_run(&step.call, step.part).finish().into_iter().flatten().map(|job| job.launch.kernel).collect()
    }

    fn allocate(&mut self, bytes: usize) -> Result<()> {
        std::mem::take(&mut self.plans).into_iter().try_for_each(|(list, _)| self.on_gpu(|gpu| gpu.release(list)))?;
        self.base.take().map(|base| self.on_gpu(|gpu| gpu.free(base))).transpose()?;
        self.base = Some(self.on_gpu(|gpu| gpu.allocate(bytes.max(1) as u64))?);
        Ok(())
    }

    fn load(&mut self, plan: &Plan) -> Result<Loaded> {
        let jobs = self.lower(plan, self.gpu.as_deref())?;
        let list = self.prepare(merge::merged(jobs.into_iter().flatten().collect()))?;
        self.plans.push((list, plan.clone()));
        Ok(Loaded(self.plans.len() - 1))
    }

    fn run(&mut self, plan: Loaded) -> Result<()> {
        let list = self.plans[plan.0].0;
        self.on_gpu(|gpu| gpu.run(list))
    }

    fn run_timed(&mut self, plan: Loaded) -> Result<Vec<f64>> {
        let jobs = self.lower(&self.plans[plan.0].1, self.gpu.as_deref())?;
        let counts: Vec<_> = jobs.iter().map(Vec::len).collect();
        let list = self.prepare(jobs.into_iter().flatten().map(Job::alone).collect())?;
        let mut times = self.on_gpu(|gpu| gpu.run_timed(list))?.into_iter().map(f64::from);
        self.on_gpu(|gpu| gpu.release(list))?;
        Ok(counts.iter().map(|&count| times.by_ref().take(count).sum()).collect())
    }

    fn write(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        let address = self.address(address);
        self.on_gpu(|gpu| gpu.write(address, bytes))
    }

    fn read(&mut self, address: usize, bytes: &mut [u8]) -> Result<()> {
        let address = self.address(address);
        self.on_gpu(|gpu| gpu.read(address, bytes))
    }

    fn start_read(&mut self, address: usize, len: usize) -> Result<Reading> {
        let address = self.address(address);
        let reading = self.on_gpu(|gpu| gpu.start_read(address, len))?;
        Ok(Box::new(|bytes| reading(bytes).map_err(explain)))
    }
}
