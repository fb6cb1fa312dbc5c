//! The list of kernel calls, and the two backends that run it. Nothing here knows of graphs or networks.

mod augmentation;
#[cfg(feature = "internals")]
pub mod call;
#[cfg(not(feature = "internals"))]
pub(crate) mod call;
mod collective;
mod convolution;
#[cfg(feature = "internals")]
pub mod cpu;
#[cfg(not(feature = "internals"))]
pub(crate) mod cpu;
#[cfg(feature = "internals")]
pub mod cuda;
#[cfg(not(feature = "internals"))]
pub(crate) mod cuda;
mod device;
mod geometry;
mod hook;
mod in_process;
mod operand;
mod transfer;
mod view;

use std::fmt;
use std::ops::Range;

use anyhow::Result;

pub use augmentation::Augmentation;
#[doc(hidden)]
pub use call::Call;
#[doc(hidden)]
pub use collective::{Collective, Rank};
#[doc(hidden)]
pub use convolution::{Broadcast, Epilogue, Experts, Filter, Rectifier, Reduction};
pub use device::{Device, DeviceChoice, Gpus};
pub use geometry::{Geometry, MAX_DEPTH_TAPS};
pub(crate) use hook::{Hook, hooked};
#[doc(hidden)]
pub use in_process::InProcess;
pub use operand::{Activation, Resampling};
#[doc(hidden)]
pub use operand::{
    Expansion, FusedOperand, Gating, Matrix, Moments, Normalization, Planes, Prologue, Smoothing, Unpooling,
};
pub(crate) use transfer::copy_in_parallel;
#[doc(hidden)]
pub use transfer::{Number, Pending, Reading};
pub use view::{IGNORED, LANES, Layout, Placement, Precision, Shape, View};

/// How much of its call a step does. A convolution first packs its kernel into its scratch, so where the kernel does
/// not change, that can be done once, by another plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Part {
    /// All of it.
    Whole,
    /// Only a convolution's packing.
    Packing,
    /// All but that.
    AfterPacking,
}

/// The part of a training step that a call belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub enum Phase {
    /// Up to the loss, and all of inference.
    #[default]
    Forward,
    /// The gradients.
    Backward,
    /// A forward call that the backward pass repeats, to save memory.
    Recomputed,
    /// The optimizer, and the running averages.
    Update,
}

/// Where a call comes from. It prints as in `deep.0.block.first/backward`.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub struct Label {
    /// The scope of the layer's parameters.
    pub layer: String,
    /// When it runs.
    pub phase: Phase,
}

impl From<&str> for Label {
    fn from(layer: &str) -> Self {
        Self { layer: layer.into(), phase: Phase::Forward }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.phase {
            Phase::Forward | Phase::Update => "",
            Phase::Backward => "/backward",
            Phase::Recomputed => "/recomputed",
        };
        write!(f, "{}{suffix}", self.layer)
    }
}

/// One call of a [`Plan`].
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Step {
    /// What to compute.
    pub call: Call,
    /// How much of it.
    pub part: Part,
    /// Its layer and phase.
    pub label: Label,
    /// Bytes that the backend may use as it likes during the call.
    pub scratch: Range<usize>,
}

impl Step {
    /// The bytes that it moves: the call's own, and its scratch, written once and read once.
    pub fn bytes(&self, precision: Precision) -> usize {
        self.call.bytes(precision) + self.scratch.len() * if self.part == Part::Whole { 2 } else { 1 }
    }
}

/// A flat list of calls over placed buffers.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Plan {
    /// The calls, in an order that is valid to run.
    pub steps: Vec<Step>,
    /// Where the buffers lie.
    pub placement: Placement,
    /// The memory that the plan needs, from address 0.
    pub bytes: usize,
}

impl Plan {
    /// A plan of some `steps` over the same memory.
    #[must_use]
    pub fn of(&self, steps: &[Step]) -> Self {
        Self { steps: steps.to_vec(), placement: self.placement.clone(), bytes: self.bytes }
    }
}

/// A plan that a backend has made ready to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct Loaded(usize);

/// One block of memory, and a way to run plans on it. Writes, runs and reads take effect in the order of the calls.
#[doc(hidden)]
pub trait Backend: Send {
    /// The sizes of this backend's numbers.
    fn precision(&self) -> Precision;

    /// Its place among the ranks, if it can run an [`AllReduce`](call::AllReduce).
    fn rank(&self) -> Option<Rank> {
        None
    }

    /// Whether calls that use different bytes may run at the same time.
    fn overlaps_calls(&self) -> bool;

    /// The scratch memory that a call needs.
    fn scratch_bytes(&self, call: &Call) -> usize;

    /// How many kernels a plan launches.
    fn kernel_count(&self, plan: &Plan) -> usize;

    /// The names of a step's kernels, where they have any.
    fn kernel_names(&self, _step: &Step) -> Vec<String> {
        Vec::new()
    }

    /// Replaces the memory with `bytes` zeros, and forgets all loaded plans.
    fn allocate(&mut self, bytes: usize) -> Result<()>;

    /// Makes a plan ready to run.
    fn load(&mut self, plan: &Plan) -> Result<Loaded>;

    /// Starts a plan. It may still be running on return; [`Backend::read`] waits for it.
    fn run(&mut self, plan: Loaded) -> Result<()>;

    /// Runs a plan one call at a time, and returns the milliseconds of each step.
    fn run_timed(&mut self, plan: Loaded) -> Result<Vec<f64>>;

    /// Copies bytes into memory.
    fn write(&mut self, address: usize, bytes: &[u8]) -> Result<()>;

    /// Copies bytes out of memory.
    fn read(&mut self, address: usize, bytes: &mut [u8]) -> Result<()>;

    /// Starts a copy of `len` bytes out of memory, which the caller can wait for after it has started more work.
    fn start_read(&mut self, address: usize, len: usize) -> Result<Reading> {
        transfer::read_at_once(len, |bytes| self.read(address, bytes))
    }
}
