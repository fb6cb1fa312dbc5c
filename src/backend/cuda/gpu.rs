//! The launch interface. The CUDA driver sits behind it in the product, and an emulator in the tests.

use std::fmt;
use std::ops::Range;

use anyhow::Result;

use crate::backend::transfer::read_at_once;
use crate::backend::{Rank, Reading};

/// One kernel launch. Addresses are the device's.
#[derive(Clone, Debug, Default)]
pub struct Launch {
    /// The kernel's `extern "C"` name.
    pub kernel: String,
    /// Blocks along x, y and z. None may be 0, and y and z are at most 65,535.
    pub grid: [u32; 3],
    /// Threads in a block, all along x. More than 256 need `__launch_bounds__` on the kernel.
    pub threads: u32,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    /// The kernel's one struct, with its padding: exactly `sizeof(Args)` bytes.
    pub args: Vec<u8>,
    /// What the kernel may read, besides `writes`.
    pub reads: Vec<Range<u64>>,
    /// What the kernel may write.
    pub writes: Vec<Range<u64>>,
    /// The layer that this launch belongs to, for profiles and errors.
    pub label: String,
    /// If there are any, the launch is these and no kernel of ours.
    pub reductions: Vec<Reduction>,
}

/// Sums `len` numbers over all ranks, from the address `part` to the address `sum`, which may be the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reduction {
    pub part: u64,
    pub sum: u64,
    pub len: usize,
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kernel {} ({})", self.kernel, self.label)
    }
}

/// A tensor of 4-byte elements that TMA cuts boxes from, with zeros outside it. Axis 0 is contiguous.
#[derive(Clone, Copy, Debug)]
pub struct TensorMapSpec {
    /// A multiple of 16.
    pub address: u64,
    /// Elements along each axis, at least 1.
    pub dims: [u64; 5],
    /// Bytes between neighbours along axes 1 to 4: multiples of 16, in any order of size.
    pub strides: [u64; 4],
    /// The span of a box along each axis, from 1 to 256. Along axis 0 it is a multiple of 4.
    pub box_dims: [u32; 5],
    /// The step along each axis, from 1 to 8, and 1 along axis 0. A box holds `ceil(span / step)` elements.
    pub element_strides: [u32; 5],
}

/// What decides a launch's kernel and shape.
#[derive(Clone, Debug)]
pub struct Chip {
    pub name: String,
    /// Whether the Hopper kernels (wgmma and TMA) can run.
    pub has_wgmma: bool,
    pub multiprocessors: u32,
    /// The most shared memory of one block, static and dynamic together.
    pub shared_bytes: u32,
}

/// A prepared list of launches. It belongs to the [`Gpu`] that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LaunchList(pub usize);

/// One GPU with one stream: writes, runs and reads take effect in the order of the calls.
///
/// Dropping it frees its memory and its lists.
pub trait Gpu: Send {
    fn chip(&self) -> &Chip;

    /// Its place among the ranks, if it can run [`Launch::reductions`].
    fn rank(&self) -> Option<Rank> {
        None
    }

    fn free_bytes(&self) -> Result<u64>;

    /// Returns the address of `bytes` zeros, aligned to 256.
    fn allocate(&mut self, bytes: u64) -> Result<u64>;

    /// Frees a block from [`Gpu::allocate`], once all work has finished.
    fn free(&mut self, address: u64) -> Result<()>;

    /// Queues a copy to the device. It does not wait for running work, unless its staging memory is full.
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()>;

    /// Waits for all work, and copies from the device.
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()>;

    /// Queues a copy of `len` bytes from the device. Waiting for it does not wait for the work that is queued later.
    fn start_read(&mut self, address: u64, len: usize) -> Result<Reading> {
        read_at_once(len, |bytes| self.read(address, bytes))
    }

    /// The bytes of a `TensorMap`, for a 64-aligned place in a kernel's arguments. Needs [`Chip::has_wgmma`].
    fn encode(&self, spec: &TensorMapSpec) -> Result<[u8; 128]>;

    /// `waits_for[i]` lists the launches, all before `i`, that must finish before launch `i` touches memory.
    fn prepare(&mut self, launches: Vec<Launch>, waits_for: Vec<Vec<usize>>) -> Result<LaunchList>;

    /// Frees a list from [`Gpu::prepare`].
    fn release(&mut self, list: LaunchList) -> Result<()>;

    /// Queues the list as one graph, in which launches that do not wait for each other may overlap.
    fn run(&mut self, list: LaunchList) -> Result<()>;

    /// Runs the launches one by one, in order, and returns the milliseconds of each.
    fn run_timed(&mut self, list: LaunchList) -> Result<Vec<f32>>;

    /// Waits for all work. A kernel's failure may first show here, or in [`Gpu::read`].
    fn synchronize(&mut self) -> Result<()>;
}
