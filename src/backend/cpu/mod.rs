//! The CPU backend: threaded, vectorized, and generic over its float so that it can be the oracle in `f64`.
//!
//! Sums are cut into parts by shape alone and the parts are added in a fixed order, so the number of threads never
//! changes a result.

/// Compiles a loop body once for each vector width, and picks one at run time.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::backend::cpu::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}

/// The bound makes the closure itself what is inlined. Without it, a shim is, and the body gets no wide vectors.
#[inline(always)]
fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}

mod band;
mod conv;
mod dense;
mod depthwise;
mod epilogue;
mod gate;
mod lanes;
mod loss;
mod memory;
mod muon;
mod norm;
mod optimizer;
mod packing;
mod plane_conv;
mod pool;
mod resample;
mod tile;
mod warp;
mod winograd;

use std::marker::PhantomData;
use std::time::Instant;

use anyhow::{Context, Result};
use memmap2::MmapMut;

pub use lanes::Float;
use memory::Memory;

use super::call::Dot;
use super::{Backend, Call, Loaded, Plan, Precision, Step};

/// Runs plans on all cores, with every number a `T`.
pub struct Cpu<T> {
    memory: Option<MmapMut>,
    plans: Vec<Plan>,
    float: PhantomData<T>,
}

impl<T> Default for Cpu<T> {
    fn default() -> Self {
        Self { memory: None, plans: Vec::new(), float: PhantomData }
    }
}

impl<T: Float> Cpu<T> {
    fn bytes(&mut self) -> &mut [u8] {
        self.memory.as_deref_mut().unwrap_or_default()
    }

    /// Hands `each` every step, with a function that runs it.
    fn run_with(&mut self, plan: Loaded, mut each: impl FnMut(&mut dyn FnMut()) + Send) {
        let (plan, bytes) = (&self.plans[plan.0], self.memory.as_deref_mut().unwrap_or_default());
        // Running on a worker saves each call a hand-over to the pool and back.
        rayon::scope(|_| {
            for step in &plan.steps {
                let mut memory = Memory::<T>::new(bytes, &plan.placement, step);
                each(&mut || execute(step, &mut memory));
            }
        });
    }
}

fn execute<T: Float>(step: &Step, memory: &mut Memory<T>) {
    match &step.call {
        Call::Warp(call) => warp::warp(call, memory),
        Call::Unblock(call) => warp::unblock(call, memory),
        Call::Conv(call) => conv::conv(call, step.part, memory),
        Call::ConvGradient(call) => conv::gradient(call, memory),
        Call::Depthwise(call) => depthwise::depthwise(call, memory),
        Call::DepthwiseGradient(call) => depthwise::gradient(call, memory),
        Call::ChannelSums(call) => norm::channel_sums(call, memory),
        Call::Norm(call) => norm::norm(call, memory),
        Call::NormGradient(call) => norm::norm_gradient(call, memory),
        Call::BatchNorm(call) => norm::batch_norm(call, memory),
        Call::BatchNormGradient(call) => norm::batch_norm_gradient(call, memory),
        Call::Resample(call) => resample::resample(call, memory),
        Call::ResampleGradient(call) => resample::gradient(call, memory),
        Call::PoolDepth(call) => resample::pool_depth(call, memory),
        Call::PoolDepthGradient(call) => resample::pool_depth_gradient(call, memory),
        Call::Pool(call) => pool::pool(call, memory),
        Call::Combine(call) => gate::combine(call, memory),
        Call::Dot(call) => gate::dot(call, memory),
        Call::GateGradient(call) => gate::gradient(call, memory),
        Call::Matmul(call) => dense::matmul(call, memory),
        Call::ChannelMix(call) => dense::channel_mix(call, memory),
        Call::Softmax(call) => dense::softmax(call, memory),
        Call::SoftmaxGradient(call) => dense::softmax_gradient(call, memory),
        Call::PlaneConv(call) => plane_conv::plane_conv(call, memory),
        Call::PlaneConvGradient(call) => plane_conv::gradient(call, memory),
        Call::ActivateSums(call) => norm::activate_sums(call, memory),
        Call::Activate(call) => norm::activate(call, memory),
        Call::ActivateGradient(call) => norm::activate_gradient(call, memory),
        Call::LossSums(call) => loss::sums(call, memory),
        Call::LossValue(call) => loss::value(call, memory),
        Call::LossGradient(call) => loss::gradient(call, memory),
        Call::AllReduce(_) => unreachable!("a plan is cut at its all-reduces before it comes here"),
        Call::FiniteCheck(call) => optimizer::finite_check(call, memory),
        Call::Adam(call) => optimizer::adam(call, memory),
        Call::Momentum(call) => muon::momentum(call, memory),
        Call::Polynomial(call) => muon::polynomial(call, memory),
        Call::MuonUpdate(call) => muon::update(call, memory),
        Call::UpdateRunning(call) => optimizer::update_running(call, memory),
    }
    // A convolution's epilogue gives its own means.
    if !matches!(step.call, Call::Conv(_) | Call::Depthwise(_))
        && let Some((map, means)) = step.call.means()
    {
        gate::dot(&Dot::means(map, means), memory);
    }
}

impl<T: Float> Backend for Cpu<T> {
    fn precision(&self) -> Precision {
        Precision { blocked: size_of::<T>(), contiguous: size_of::<T>() }
    }

    fn overlaps_calls(&self) -> bool {
        false
    }

    fn scratch_bytes(&self, call: &Call) -> usize {
        size_of::<T>() * conv::scratch_len::<T>(call)
    }

    fn kernel_count(&self, plan: &Plan) -> usize {
        plan.steps.len()
    }

    fn allocate(&mut self, bytes: usize) -> Result<()> {
        *self = Self::default();
        let memory = MmapMut::map_anon(bytes.max(1)).with_context(|| format!("cannot allocate {bytes} bytes"))?;
        // Feature maps are read in many streams at once, which small pages slow down. It is only advice.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        self.memory = Some(memory);
        Ok(())
    }

    fn load(&mut self, plan: &Plan) -> Result<Loaded> {
        let bytes = self.bytes().len();
        plan.steps.iter().try_for_each(|step| memory::check_disjoint(step, &plan.placement, bytes))?;
        self.plans.push(plan.clone());
        Ok(Loaded(self.plans.len() - 1))
    }

    fn run(&mut self, plan: Loaded) -> Result<()> {
        self.run_with(plan, |step| step());
        Ok(())
    }

    fn run_timed(&mut self, plan: Loaded) -> Result<Vec<f64>> {
        let mut milliseconds = Vec::new();
        self.run_with(plan, |step| {
            let start = Instant::now();
            step();
            milliseconds.push(1e3 * start.elapsed().as_secs_f64());
        });
        Ok(milliseconds)
    }

    fn write(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        self.bytes()[address..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&mut self, address: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.bytes()[address..][..bytes.len()]);
        Ok(())
    }
}
