//! Builds the launches of one call: scratch memory, and each kernel's arguments with the bytes that they name.

use std::ops::Range;

use anyhow::Result;

use super::args::common::THREADS;
use super::args::{Field, Pointer};
use super::gpu::{Chip, Gpu, Launch, Reduction, TensorMapSpec};
use super::merge::{Access, Job, Joining};
use crate::backend::call::AllReduce;
use crate::backend::{Layout, Part, Placement, Precision, Shape, Step, View};

/// The buffer of a view that lies in the step's scratch.
const SCRATCH: usize = usize::MAX;
/// No memory. Every all-reduce claims to write it, which keeps them in the plan's order, and so in one on all ranks.
const COMMUNICATOR: Range<u64> = u64::MAX - 1..u64::MAX;

/// Where a step is to run.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    /// Without one, tensor maps are zeros.
    pub gpu: Option<&'a dyn Gpu>,
    /// The address of the backend's memory.
    pub base: u64,
    pub placement: &'a Placement,
    pub step: &'a Step,
}

/// Collects a call's launches.
pub struct Launcher<'a> {
    chip: &'a Chip,
    pub part: Part,
    /// Without one, all addresses are 0.
    place: Option<Place<'a>>,
    scratch_len: usize,
    launches: Vec<Result<Job>>,
}

impl<'a> Launcher<'a> {
    pub fn new(chip: &'a Chip, part: Part, place: Option<Place<'a>>) -> Self {
        Self { chip, part, place, scratch_len: 0, launches: Vec::new() }
    }

    pub fn chip(&self) -> &Chip {
        self.chip
    }

    /// Takes `len` 4-byte words of the step's scratch.
    pub fn scratch(&mut self, len: usize) -> View {
        let view = View { offset: self.scratch_len, ..View::whole(SCRATCH, Layout::Contiguous, Shape::vector(len)) };
        self.scratch_len += len.next_multiple_of(64);
        view
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch_len * Precision::GPU.contiguous
    }

    /// Launches a kernel with blocks of [`THREADS`].
    pub fn launch(&mut self, name: &str, grid: [usize; 3], args: impl Field) {
        self.push(kernel(name, grid, THREADS), Joining::Never, |packer| packer.field(&args));
    }

    /// Adds one of the `Jobs` of a kernel that takes several.
    pub fn job(&mut self, name: &str, blocks: usize, args: impl Field) {
        self.push(kernel(name, [blocks, 1, 1], THREADS), Joining::SideBySide, |packer| packer.field(&args));
    }

    /// Adds any launch, whose arguments `pack` gives.
    pub fn push(&mut self, mut launch: Launch, joining: Joining, pack: impl FnOnce(&mut Packer)) {
        launch.label = self.place.map_or_else(String::new, |place| place.step.label.to_string());
        let mut packer = Packer { launcher: self, job: Job { launch, joining }, error: None };
        pack(&mut packer);
        let Packer { job, error, .. } = packer;
        self.launches.push(error.map_or(Ok(job), Err));
    }

    pub fn all_reduce(&mut self, call: &AllReduce) {
        let address = |view| self.ranges(view).first().map_or(0, |range| range.start);
        let reduction =
            |(part, sum): (View, View)| Reduction { part: address(part), sum: address(sum), len: sum.stored_len() };
        let ranges = |views: &[View]| views.iter().flat_map(|&view| self.ranges(view)).collect::<Vec<_>>();
        let launch = Launch {
            reductions: call.pairs().map(reduction).collect(),
            reads: ranges(&call.parts),
            writes: [ranges(&call.sums), vec![COMMUNICATOR]].concat(),
            ..kernel("ncclAllReduce", [1; 3], THREADS)
        };
        self.push(launch, Joining::Never, |_| {});
    }

    pub fn finish(self) -> Result<Vec<Job>> {
        self.launches.into_iter().collect()
    }

    fn ranges(&self, view: View) -> Vec<Range<u64>> {
        let Some(Place { base, placement, step, .. }) = self.place else { return Vec::new() };
        let on_device = |range: Range<usize>| base + range.start as u64..base + range.end as u64;
        if view.buffer != SCRATCH {
            return placement.ranges(view).map(on_device).collect();
        }
        let start = step.scratch.start + view.offset * Precision::GPU.contiguous;
        vec![on_device(start..start + view.stored_len() * Precision::GPU.contiguous)]
    }
}

/// A launch with no arguments yet.
pub fn kernel(name: &str, grid: [usize; 3], threads: usize) -> Launch {
    Launch { kernel: name.into(), grid: grid.map(|len| len as u32), threads: threads as u32, ..Launch::default() }
}

/// Lays out a launch's arguments as C does, and notes the memory that they name.
pub struct Packer<'a> {
    launcher: &'a Launcher<'a>,
    job: Job,
    error: Option<anyhow::Error>,
}

impl Packer<'_> {
    /// Appends a value, with the padding before and after it.
    pub fn field<F: Field>(&mut self, value: &F) {
        let pad = |args: &mut Vec<u8>| args.resize(args.len().next_multiple_of(F::ALIGN), 0);
        pad(&mut self.job.launch.args);
        value.pack(self);
        pad(&mut self.job.launch.args);
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.job.launch.args.extend(bytes);
    }

    pub fn pointer(&mut self, Pointer { view, writes, by_sample }: Pointer) {
        let (Job { launch, joining }, ranges) = (&mut self.job, view.map_or(vec![], |view| self.launcher.ranges(view)));
        let address = ranges.first().map_or(0, |range| range.start);
        if let (Joining::InTurn(accesses), Some(view), Some(last)) = (joining, view, ranges.last()) {
            let is_sliced = by_sample && view.shape.n == launch.grid[0] as usize;
            let stride = is_sliced.then_some((view.stride * Precision::GPU.contiguous) as u64);
            accesses.push(Access { span: address..last.end, stride, writes });
        }
        if writes { &mut launch.writes } else { &mut launch.reads }.extend(ranges);
        self.bytes(&address.to_le_bytes());
    }

    /// The bytes of a tensor map over a view. A chip without TMA has none.
    pub fn encode(&mut self, view: View, spec: TensorMapSpec) -> Option<[u8; 128]> {
        let gpu = self.launcher.place?.gpu.filter(|_| self.launcher.chip.has_wgmma)?;
        let spec = TensorMapSpec { address: self.launcher.ranges(view).first()?.start, ..spec };
        gpu.encode(&spec).map_err(|error| self.error = Some(error)).ok()
    }
}
