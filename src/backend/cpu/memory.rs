//! A call's access to the backend's memory, and the ways in which its work is spread over threads.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use bytemuck::Pod;
use rayon::prelude::*;

use super::lanes::{Float, Lanes, Totals};
use crate::backend::{LANES, Moments, Placement, Shape, Step, View};

/// Pixel blocks that are worth a task of their own.
pub const TASK_PIXELS: usize = 4096;

/// The same for dense values.
const TASK_VALUES: usize = TASK_PIXELS * LANES / 2;

/// Checks that all is in bounds, and that nothing which a step writes is otherwise used by it.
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

/// The memory during one step. A kernel splits it into the outputs that it is about to write, and the rest.
pub struct Memory<'a, T> {
    bytes: &'a mut [u8],
    placement: &'a Placement,
    scratch: Range<usize>,
    float: PhantomData<T>,
}

impl<'a, T: Float> Memory<'a, T> {
    pub fn new(bytes: &'a mut [u8], placement: &'a Placement, step: &Step) -> Self {
        Self { bytes, placement, scratch: step.scratch.clone(), float: PhantomData }
    }

    /// All of it, to read.
    pub fn inputs(&self) -> Inputs<'_, T> {
        Inputs {
            stretches: vec![(0, self.bytes)],
            placement: self.placement,
            scratch: self.scratch.clone(),
            float: PhantomData,
        }
    }

    pub fn split<const N: usize>(&mut self, outputs: [impl Into<Option<View>>; N]) -> (Inputs<'_, T>, [Output<'_>; N]) {
        let placement = self.placement;
        self.split_ranges(outputs.map(|view| view.into().map_or(Vec::new(), |view| placement.ranges(view).collect())))
    }

    pub fn split_scratch(&mut self) -> (Inputs<'_, T>, [Output<'_>; 1]) {
        self.split_ranges([vec![self.scratch.clone()]])
    }

    fn split_ranges<const N: usize>(&mut self, ranges: [Vec<Range<usize>>; N]) -> (Inputs<'_, T>, [Output<'_>; N]) {
        let owned =
            ranges.into_iter().enumerate().flat_map(|(owner, own)| own.into_iter().map(move |range| (range, owner)));
        let mut owned: Vec<_> = owned.filter(|(range, _)| !range.is_empty()).collect();
        owned.sort_by_key(|(range, _)| range.start);
        let (mut stretches, mut outputs) = (Vec::new(), [(); N].map(|()| Output(Vec::new())));
        let (mut rest, mut start) = (&mut *self.bytes, 0);
        for (range, owner) in owned {
            let mut next = |len| rest.split_off_mut(..len).expect("the plan was checked as it was loaded");
            stretches.push((start, &*next(range.start - start)));
            outputs[owner].0.push(next(range.len()));
            start = range.end;
        }
        stretches.push((start, rest));
        (Inputs { stretches, placement: self.placement, scratch: self.scratch.clone(), float: PhantomData }, outputs)
    }

    /// Fills a feature map in parallel.
    pub fn fill(&mut self, view: View, f: impl Fn(&Inputs<T>, &Rows, &mut [Lanes<T>]) + Sync) {
        let (inputs, [out]) = self.split([view]);
        let out = out.rows(view.shape);
        over_rows(view.shape, |at| f(&inputs, at, out.take(at.span(view.shape))));
    }

    /// Fills a dense tensor in parallel.
    pub fn fill_values(&mut self, view: View, f: impl Fn(&Inputs<T>, Range<usize>, &mut [T]) + Sync) {
        let (inputs, [out]) = self.split([view]);
        let out = out.values();
        over_values(view.shape.count(), |range| f(&inputs, range.clone(), out.take(range)));
    }

    /// Stores a small dense tensor, which may be strided, from its value at each index.
    pub fn store(&mut self, view: impl Into<Option<View>>, value: impl Fn(&Inputs<T>, usize) -> T) {
        let (inputs, [out]) = self.split([view]);
        let values = out.0.into_iter().flat_map(bytemuck::cast_slice_mut);
        values.enumerate().for_each(|(index, out)| *out = value(&inputs, index));
    }

    /// Stores the first two of each block's totals.
    pub fn store_moments(&mut self, moments: Moments, totals: &[Totals<2>]) {
        for (k, view) in [moments.first, moments.second].into_iter().enumerate() {
            self.store(view, |_, channel| T::from_f64(totals[channel / LANES].0[k][channel % LANES]));
        }
    }
}

/// The memory that is not being written.
pub struct Inputs<'a, T> {
    /// What lies between the outputs, with its address.
    stretches: Vec<(usize, &'a [u8])>,
    placement: &'a Placement,
    scratch: Range<usize>,
    float: PhantomData<T>,
}

impl<T: Float> Inputs<'_, T> {
    #[inline(always)]
    fn slice<E: Pod>(&self, address: usize, len: usize) -> &[E] {
        let (start, bytes) = self.stretches[self.stretches.partition_point(|&(start, _)| start <= address) - 1];
        bytemuck::cast_slice(&bytes[address - start..][..len * size_of::<E>()])
    }

    /// A dense tensor of any element type.
    #[inline(always)]
    pub fn values<E: Pod>(&self, view: View) -> &[E] {
        self.slice(self.placement.address(view), view.shape.count())
    }

    #[inline(always)]
    pub fn dense(&self, view: View) -> &[T] {
        self.values(view)
    }

    pub fn scratch(&self) -> &[T] {
        self.slice(self.scratch.start, self.scratch.len() / size_of::<T>())
    }

    /// Rows of a feature map.
    #[inline(always)]
    pub fn rows(&self, view: View, at: &Rows) -> &[Lanes<T>] {
        let Shape { n, h, w, .. } = view.shape;
        assert!(at.n < n && at.block < view.shape.blocks() && at.rows.end <= h);
        let first = at.n * view.stride + (at.block * h + at.rows.start) * w * LANES;
        self.slice(self.placement.address(view) + first * size_of::<T>(), at.rows.len() * w)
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
}

/// The bytes of a tensor that is being written: one run, or one for each sample if it is strided.
pub struct Output<'a>(Vec<&'a mut [u8]>);

impl<'a> Output<'a> {
    /// All of one that is not strided. One that is absent is empty.
    pub fn whole<E: Pod>(mut self) -> &'a mut [E] {
        assert!(self.0.len() <= 1);
        self.0.pop().map(bytemuck::cast_slice_mut).unwrap_or_default()
    }

    /// Cuts each `plane` of elements into parts of `len`.
    pub fn parts<E: Pod>(self, plane: usize, len: usize) -> Parts<'a, E> {
        let planes = self.0.into_iter().flat_map(|run| bytemuck::cast_slice_mut(run).chunks_mut(plane));
        let parts = planes.flat_map(|plane| plane.chunks_mut(len)).map(|part| Mutex::new(Some(part))).collect();
        Parts { parts, plane, len }
    }

    /// Cuts all of it into parts of `len`.
    pub fn chunks<E: Pod>(self, len: usize) -> Parts<'a, E> {
        self.parts(len, len)
    }

    /// The parts of [`over_rows`].
    pub fn rows<E: Pod>(self, shape: Shape) -> Parts<'a, E> {
        self.parts(shape.area(), task_rows(shape) * shape.w)
    }

    /// The parts of [`over_values`].
    pub fn values<E: Pod>(self) -> Parts<'a, E> {
        self.chunks(TASK_VALUES)
    }
}

/// The parts of an [`Output`], each of which goes to the one task that asks for it.
pub struct Parts<'a, E> {
    parts: Vec<Mutex<Option<&'a mut [E]>>>,
    plane: usize,
    len: usize,
}

impl<'a, E> Parts<'a, E> {
    /// Moves out the part with these elements, counted as if the tensor were not strided.
    pub fn take(&self, range: Range<usize>) -> &'a mut [E] {
        let (plane, within) = (range.start / self.plane, range.start % self.plane);
        let slot = &self.parts[plane * self.plane.div_ceil(self.len) + within / self.len];
        let part = slot.lock().ok().and_then(|mut slot| slot.take()).expect("each part is taken once");
        assert!(within.is_multiple_of(self.len) && part.len() == range.len());
        part
    }
}

/// Some rows of one channel block of one sample.
pub struct Rows {
    pub n: usize,
    pub block: usize,
    pub rows: Range<usize>,
}

impl Rows {
    /// Their pixels, among all of a feature map's.
    pub fn span(&self, shape: Shape) -> Range<usize> {
        let first = (self.n * shape.blocks() + self.block) * shape.h;
        (first + self.rows.start) * shape.w..(first + self.rows.end) * shape.w
    }
}

fn task_rows(shape: Shape) -> usize {
    TASK_PIXELS.div_ceil(shape.w).min(shape.h)
}

/// Runs `f` on bands of rows in parallel. The results are ordered by block, then sample, then row.
pub fn over_rows<R: Send>(shape: Shape, f: impl Fn(&Rows) -> R + Sync) -> Vec<R> {
    let height = task_rows(shape);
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
    tasks(len.div_ceil(TASK_VALUES), TASK_PIXELS, |task| f(task * TASK_VALUES..len.min((task + 1) * TASK_VALUES)))
}
