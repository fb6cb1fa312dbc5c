//! A call's access to the backend's memory, and the ways in which its work is spread over threads.

use std::marker::PhantomData;
use std::ops::Range;

use anyhow::{Result, ensure};
use bytemuck::Pod;
use rayon::prelude::*;

use super::lanes::{Float, Lanes, Totals};
use crate::backend::{LANES, Moments, Placement, Shape, Step, View};

/// Pixel blocks that are worth a task of their own.
pub const TASK_PIXELS: usize = 4096;

/// Checks what [`Memory`] relies on: all in bounds, and nothing that a step writes is otherwise used by it.
pub fn check_disjoint(step: &Step, placement: &Placement, bytes: usize) -> Result<()> {
    let ranges = |views: Vec<View>| views.into_iter().flat_map(|view| placement.ranges(view));
    let written = ranges(step.call.writes()).chain([step.scratch.clone()]).map(|range| (range, true));
    let mut all: Vec<_> = written.chain(ranges(step.call.reads()).map(|range| (range, false))).collect();
    all.retain(|(range, _)| !range.is_empty());
    all.sort_by_key(|(range, _)| range.start);
    let (mut used_to, mut written_to) = (0, 0);
    for (range, writes) in all {
        let free_from = if writes { used_to } else { written_to };
        ensure!(
            range.start >= free_from && range.end <= bytes,
            "{} of {} overlaps itself",
            step.call.name(),
            step.label
        );
        used_to = used_to.max(range.end);
        written_to = if writes { range.end } else { written_to };
    }
    Ok(())
}

/// The memory during one step that has passed [`check_disjoint`].
///
/// A kernel takes shared slices of what its call reads, and takes each part of what it writes once. It may take
/// a part again once it is done with it.
pub struct Memory<'a, T> {
    base: *mut u8,
    placement: &'a Placement,
    scratch: Range<usize>,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads only ever write disjoint parts, as the type's contract says.
unsafe impl<T: Sync> Sync for Memory<'_, T> {}

/// Some rows of one channel block of one sample.
pub struct Rows {
    pub n: usize,
    pub block: usize,
    pub rows: Range<usize>,
}

#[allow(clippy::mut_from_ref, reason = "outputs are disjoint, see the type's contract")]
impl<'a, T: Float> Memory<'a, T> {
    pub fn new(bytes: &'a mut [u8], placement: &'a Placement, step: &Step) -> Self {
        Self { base: bytes.as_mut_ptr(), placement, scratch: step.scratch.clone(), borrow: PhantomData }
    }

    /// Elements `range` of sample `n`, counted in `E`s.
    #[inline(always)]
    fn locate<E>(&self, view: View, n: usize, range: Range<usize>, samples: usize) -> *mut [E] {
        let size = self.placement.precision.bytes(view.layout);
        assert!(n + samples <= view.shape.n && range.end * size_of::<E>() <= samples * view.sample_len() * size);
        let start = self.base.wrapping_add(self.placement.address(view) + n * view.stride * size).cast::<E>();
        assert!(start.is_aligned());
        std::ptr::slice_from_raw_parts_mut(start.wrapping_add(range.start), range.len())
    }

    /// A dense tensor of any element type.
    #[inline(always)]
    pub fn values<E: Pod>(&self, view: View) -> &[E] {
        // SAFETY: in bounds and aligned, and this step does not write what it reads.
        unsafe { &*self.locate(view, 0, 0..view.shape.count(), view.shape.n) }
    }

    /// Part of a dense output.
    #[inline(always)]
    pub fn part_mut<E: Pod>(&self, view: View, range: Range<usize>) -> &mut [E] {
        // SAFETY: in bounds and aligned, and each part of an output is taken once.
        unsafe { &mut *self.locate(view, 0, range, view.shape.n) }
    }

    #[inline(always)]
    pub fn dense(&self, view: View) -> &[T] {
        self.values(view)
    }

    #[inline(always)]
    pub fn dense_mut(&self, view: View) -> &mut [T] {
        self.part_mut(view, 0..view.shape.count())
    }

    /// One sample of a dense output, which may be strided.
    pub fn sample_mut(&self, view: View, n: usize) -> &mut [T] {
        // SAFETY: as for `part_mut`.
        unsafe { &mut *self.locate(view, n, 0..view.sample_len(), 1) }
    }

    fn locate_scratch(&self, range: Range<usize>) -> *mut [T] {
        assert!(range.end * size_of::<T>() <= self.scratch.len());
        let start = self.base.wrapping_add(self.scratch.start).cast::<T>();
        std::ptr::slice_from_raw_parts_mut(start.wrapping_add(range.start), range.len())
    }

    /// The scratch, once all of it is written.
    pub fn scratch(&self) -> &[T] {
        // SAFETY: in bounds, aligned by the planner, and apart from every view.
        unsafe { &*self.locate_scratch(0..self.scratch.len() / size_of::<T>()) }
    }

    pub fn scratch_mut(&self, range: Range<usize>) -> &mut [T] {
        // SAFETY: as above, and each part is taken once.
        unsafe { &mut *self.locate_scratch(range) }
    }

    #[inline(always)]
    fn locate_rows(&self, view: View, at: &Rows) -> *mut [Lanes<T>] {
        let Shape { h, w, .. } = view.shape;
        self.locate(view, at.n, (at.block * h + at.rows.start) * w..(at.block * h + at.rows.end) * w, 1)
    }

    /// Rows of a feature map.
    #[inline(always)]
    pub fn rows(&self, view: View, at: &Rows) -> &[Lanes<T>] {
        // SAFETY: as for `values`.
        unsafe { &*self.locate_rows(view, at) }
    }

    /// Rows of a feature map that is an output.
    #[inline(always)]
    pub fn rows_mut(&self, view: View, at: &Rows) -> &mut [Lanes<T>] {
        // SAFETY: as for `part_mut`.
        unsafe { &mut *self.locate_rows(view, at) }
    }

    /// All rows of one block of a feature map.
    #[inline(always)]
    pub fn plane(&self, view: View, n: usize, block: usize) -> &[Lanes<T>] {
        self.rows(view, &Rows { n, block, rows: 0..view.shape.h })
    }

    /// One block of a dense `[N, channels]` tensor.
    #[inline(always)]
    pub fn block_of(&self, view: View, channels: usize, n: usize, block: usize) -> Lanes<T> {
        Lanes::load(&self.dense(view)[n * channels..][block * LANES..channels])
    }

    /// Fills a feature map in parallel.
    pub fn fill(&self, out: View, f: impl Fn(&Rows, &mut [Lanes<T>]) + Sync) {
        over_rows(out.shape, |at| f(at, self.rows_mut(out, at)));
    }

    /// Stores the first two of each block's totals.
    pub fn store_moments(&self, moments: Moments, totals: &[Totals<2>]) {
        for (k, view) in [moments.first, moments.second].into_iter().enumerate() {
            for (channel, value) in self.dense_mut(view).iter_mut().enumerate() {
                *value = T::from_f64(totals[channel / LANES].0[k][channel % LANES]);
            }
        }
    }
}

/// Runs `f` on bands of rows in parallel. The results are ordered by block, then sample, then row.
pub fn over_rows<R: Send>(shape: Shape, f: impl Fn(&Rows) -> R + Sync) -> Vec<R> {
    let height = TASK_PIXELS.div_ceil(shape.w).min(shape.h);
    let bands = shape.h.div_ceil(height);
    tasks(shape.blocks() * shape.n * bands, height * shape.w, |task| {
        let (plane, top) = (task / bands, task % bands * height);
        f(&Rows { n: plane % shape.n, block: plane / shape.n, rows: top..shape.h.min(top + height) })
    })
}

/// The sum of `f` over all samples and rows, for each block.
pub fn sum_by_block<const COUNT: usize>(shape: Shape, f: impl Fn(&Rows) -> Totals<COUNT> + Sync) -> Vec<Totals<COUNT>> {
    let parts = over_rows(shape, f);
    parts.chunks(parts.len() / shape.blocks()).map(|parts| parts.iter().copied().sum()).collect()
}

/// Runs `count` tasks of about `pixels` pixel blocks each, in parallel where that pays.
pub fn tasks<R: Send>(count: usize, pixels: usize, f: impl Fn(usize) -> R + Sync) -> Vec<R> {
    // A trait object keeps rayon's machinery from being compiled again for every kernel.
    let f: &(dyn Fn(usize) -> R + Sync) = &f;
    (0..count).into_par_iter().with_min_len(TASK_PIXELS.div_ceil(pixels.max(1))).map(f).collect()
}

/// Runs `f` on ranges that cover `len` dense values.
pub fn over_values<R: Send>(len: usize, f: impl Fn(Range<usize>) -> R + Sync) -> Vec<R> {
    const CHUNK: usize = TASK_PIXELS * LANES / 2;
    tasks(len.div_ceil(CHUNK), TASK_PIXELS, |task| f(task * CHUNK..len.min((task + 1) * CHUNK)))
}
