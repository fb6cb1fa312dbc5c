//! Builds the launches of one call: scratch memory, and each kernel's arguments with the bytes that they name.

use std::ops::Range;

use anyhow::Result;

use super::gpu::{Chip, Gpu, Launch, Reduction, TensorMapSpec};
use super::merge::{Access, Job, Joining};
use crate::backend::call::AllReduce;
use crate::backend::{LANES, Layout, Part, Placement, Precision, Shape, Step, View};

/// `THREADS` in `cuda/common.cuh`.
pub const THREADS: usize = 256;
/// Warps in such a block.
pub const WARPS: usize = THREADS / 32;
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

    /// Starts the arguments of a launch with blocks of [`THREADS`].
    pub fn kernel<'l>(&'l mut self, name: &str, grid: [usize; 3]) -> Args<'l, 'a> {
        let label = self.place.map_or_else(String::new, |place| place.step.label.to_string());
        let launch = Launch {
            kernel: name.into(),
            grid: grid.map(|len| len as u32),
            threads: THREADS as u32,
            label,
            ..Launch::default()
        };
        Args {
            launcher: self,
            launch,
            joining: Joining::Never,
            alignment: 1,
            writing: false,
            by_sample: false,
            error: None,
        }
    }

    /// Starts one of the `Jobs` of a kernel that takes several.
    pub fn job<'l>(&'l mut self, name: &str, blocks: usize) -> Args<'l, 'a> {
        Args { joining: Joining::SideBySide, ..self.kernel(name, [blocks, 1, 1]) }
    }

    /// Starts one stage of a kernel that runs several in turn, with one row of the grid for each sample.
    pub fn stage<'l>(&'l mut self, name: &str, grid: [usize; 3]) -> Args<'l, 'a> {
        Args { joining: Joining::InTurn(Vec::new()), ..self.kernel(name, grid) }
    }

    pub fn all_reduce(&mut self, call: &AllReduce) {
        let address = |view| self.ranges(view).first().map_or(0, |range| range.start);
        let reduction =
            |(part, sum): (View, View)| Reduction { part: address(part), sum: address(sum), len: sum.stored_len() };
        let reductions = call.pairs().map(reduction).collect();
        let mut args = self.kernel("ncclAllReduce", [1; 3]).pointers(call.parts.clone()).outputs(call.sums.clone());
        args.launch.reductions = reductions;
        args.launch.writes.push(COMMUNICATOR);
        args.launch();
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

/// A kernel's struct, packed field by field with C's alignment.
#[must_use = "a launch ends with `launch`"]
pub struct Args<'l, 'a> {
    launcher: &'l mut Launcher<'a>,
    launch: Launch,
    joining: Joining,
    alignment: usize,
    writing: bool,
    by_sample: bool,
    error: Option<anyhow::Error>,
}

impl Args<'_, '_> {
    /// Pads to where a struct with this alignment starts or ends.
    pub fn align(mut self, alignment: usize) -> Self {
        self.alignment = self.alignment.max(alignment);
        self.launch.args.resize(self.launch.args.len().next_multiple_of(alignment), 0);
        self
    }

    fn field(self, bytes: &[u8], alignment: usize) -> Self {
        let mut args = self.align(alignment);
        args.launch.args.extend(bytes);
        args
    }

    pub fn ints<I: TryInto<i32>>(self, values: impl IntoIterator<Item = I>) -> Self {
        let int = |value: I| value.try_into().ok().expect("the limits on a network keep this within 32 bits");
        values.into_iter().fold(self, |args, value| args.field(&int(value).to_le_bytes(), 4))
    }

    /// Integers of a type narrower than `int`.
    pub fn narrow<T: TryFrom<isize> + bytemuck::Pod>(self, values: impl IntoIterator<Item = isize>) -> Self {
        let narrowed = |value| T::try_from(value).ok().expect("a kernel reaches less far than this");
        values.into_iter().fold(self, |args, value| args.field(bytemuck::bytes_of(&narrowed(value)), size_of::<T>()))
    }

    pub fn long(self, value: usize) -> Self {
        self.field(&(value as u64).to_le_bytes(), 8)
    }

    pub fn floats(self, values: impl IntoIterator<Item = f64>) -> Self {
        values.into_iter().fold(self, |args, value| args.field(&(value as f32).to_le_bytes(), 4))
    }

    /// The fields that `add` packs are written by the kernel. All others are only read.
    pub fn writes(mut self, add: impl FnOnce(Self) -> Self) -> Self {
        self.writing = true;
        Self { writing: false, ..add(self) }
    }

    /// Of the tensors that `add` packs, a stage's block touches only its own sample.
    pub fn by_sample(mut self, add: impl FnOnce(Self) -> Self) -> Self {
        self.by_sample = true;
        Self { by_sample: false, ..add(self) }
    }

    /// A pointer, which is null for `None`.
    pub fn pointer(mut self, view: impl Into<Option<View>>) -> Self {
        let view = view.into();
        let ranges = view.map_or_else(Vec::new, |view| self.launcher.ranges(view));
        let address = ranges.first().map_or(0, |range| range.start);
        if let (Joining::InTurn(accesses), Some(view), Some(last)) = (&mut self.joining, view, ranges.last()) {
            let is_sliced = self.by_sample && view.shape.n == self.launch.grid[0] as usize;
            let stride = is_sliced.then_some((view.stride * Precision::GPU.contiguous) as u64);
            accesses.push(Access { span: address..last.end, stride, writes: self.writing });
        }
        if self.writing { &mut self.launch.writes } else { &mut self.launch.reads }.extend(ranges);
        self.field(&address.to_le_bytes(), 8)
    }

    pub fn pointers<V: Into<Option<View>>>(self, views: impl IntoIterator<Item = V>) -> Self {
        views.into_iter().fold(self, Self::pointer)
    }

    /// Pointers that the kernel writes through.
    pub fn outputs<V: Into<Option<View>>>(self, views: impl IntoIterator<Item = V>) -> Self {
        self.writes(|args| args.pointers(views))
    }

    /// A `Map`.
    pub fn map(self, view: impl Into<Option<View>>) -> Self {
        let view = view.into();
        let (stride, Shape { n, c, h, w }) = view.map_or((0, Shape::new(0, 0, 0, 0)), |view| (view.stride, view.shape));
        self.pointer(view).ints([stride / LANES, n, c, h, w]).align(8)
    }

    /// A `Map` that the kernel writes.
    pub fn output_map(self, view: impl Into<Option<View>>) -> Self {
        self.writes(|args| args.map(view))
    }

    /// A `TensorMap` over a view, from its spec at the view's address. It is zeros on a chip without TMA.
    pub fn tensor_map(mut self, view: View, spec: impl FnOnce(u64) -> TensorMapSpec) -> Self {
        let address =
            self.launcher.ranges(view).first().map(|range| range.start).filter(|_| self.launcher.chip().has_wgmma);
        let encoded = address.and_then(|address| {
            self.launcher.place?.gpu?.encode(&spec(address)).map_err(|error| self.error = Some(error)).ok()
        });
        self.field(&encoded.unwrap_or([0; 128]), 64)
    }

    /// Sets the size of a block, and its dynamic shared memory.
    pub fn block(mut self, threads: usize, shared_bytes: usize) -> Self {
        (self.launch.threads, self.launch.shared_bytes) = (threads as u32, shared_bytes as u32);
        self
    }

    pub fn launch(self) {
        let alignment = self.alignment;
        let Args { launcher, launch, joining, error, .. } = self.align(alignment);
        launcher.launches.push(error.map_or(Ok(Job { launch, joining }), Err));
    }
}
