//! Dense convolution, static and dynamic: direct, over padded bands, with kernels packed for the register tile.

use std::ops::Range;

use rayon::prelude::*;

use super::band::{Bands, with_buffers};
use super::lanes::{Float, Lanes, Totals};
use super::memory::{Memory, Rows, TASK_PIXELS, tasks};
use super::norm::folded;
use super::tile::{Operands, PIXEL_GROUP, Tile};
use crate::backend::call::{Conv, ConvGradient, MAX_EXPERTS};
use crate::backend::{Activation, Call, LANES, Part, Shape, View};

/// Pixel blocks in a band of all input channels: a quarter of a megabyte of `f32`, which stays in L2.
const BAND_LEN: usize = 8192;
/// Slabs that one task computes from one copy of a band.
const SLABS_PER_TASK: usize = 4;
/// Input blocks that one task of the weight gradient takes.
const BLOCKS_PER_TASK: usize = 8;
/// Tasks that a weight gradient is cut into, where its samples allow.
const GRADIENT_TASKS: usize = 16;
/// Pixels of `dy` that stay in L1 while every tap passes over them.
const GRADIENT_RUN: usize = 160;
/// Input channels of a master weight that are read or written in a row. Packing transposes them, and this is long
/// enough to stream from memory while the packed side stays in cache.
const WEIGHT_RUN: usize = 256;

/// Kernels, or their gradients, as `[sample][slab][input block][tap][8][width]`. A slab is one tile's output channels.
struct Packing<T: Float> {
    tile: Tile<T>,
    samples: usize,
    slabs: usize,
    blocks: usize,
    taps: usize,
}

impl<T: Float> Packing<T> {
    fn new(x: View, out: View, weight: View, samples: usize) -> Self {
        let tile = T::tile(out.shape.c);
        Self { tile, samples, slabs: out.shape.c.div_ceil(tile.width), blocks: x.shape.blocks(), taps: weight.shape.h }
    }

    fn for_conv(call: &Conv) -> Self {
        Self::new(call.x, call.out, call.weight, call.kernels())
    }

    fn for_gradient(call: &ConvGradient) -> Self {
        let packing = Self::new(call.x, call.dy, call.d_weight, call.kernels());
        // Samples that share a kernel are summed in as few parts as still give every core work.
        let parts = GRADIENT_TASKS.div_ceil(packing.slabs * packing.blocks.div_ceil(BLOCKS_PER_TASK));
        Self { samples: parts.clamp(packing.samples, call.x.shape.n), ..packing }
    }

    fn block_len(&self) -> usize {
        self.taps * LANES * self.tile.width
    }

    fn slab_len(&self) -> usize {
        self.blocks * self.block_len()
    }

    fn len(&self) -> usize {
        self.samples * self.slabs * self.slab_len()
    }

    /// Where the slab's output channels start for one input channel and tap.
    #[inline(always)]
    fn row(&self, input: usize, tap: usize) -> usize {
        ((input / LANES * self.taps + tap) * LANES + input % LANES) * self.tile.width
    }

    fn out_blocks(&self, slab: usize, out: Shape) -> Range<usize> {
        let per_slab = self.tile.width / LANES;
        slab * per_slab..out.blocks().min((slab + 1) * per_slab)
    }
}

pub fn scratch_len<T: Float>(call: &Call) -> usize {
    match call {
        Call::Conv(call) => Packing::<T>::for_conv(call).len(),
        Call::ConvGradient(call) => Packing::<T>::for_gradient(call).len(),
        _ => 0,
    }
}

/// The kernels that a sample mixes, by their indices in the weight, and its share of each.
fn mixture<T: Float>(memory: &Memory<T>, shares: Option<View>, kernels: usize, n: usize) -> (Range<usize>, Lanes<T>) {
    match shares {
        Some(shares) => (0..kernels, Lanes::load(&memory.dense(shares)[n * kernels..][..kernels])),
        None => (n % kernels..n % kernels + 1, Lanes::splat(T::one())),
    }
}

fn pack<T: Float>(call: &Conv, memory: &Memory<T>, packing: &Packing<T>, packed: &mut [T]) {
    let Shape { n: kernels, c: outputs, h: taps, w: inputs } = call.weight.shape;
    let (weight, width) = (memory.dense(call.weight), packing.tile.width);
    let slabs = packed.par_chunks_mut(packing.slab_len()).enumerate();
    slabs.with_min_len((2 * TASK_PIXELS).div_ceil(packing.slab_len())).for_each(|(index, packed)| {
        let (experts, shares) = mixture(memory, call.shares, kernels, index / packing.slabs);
        let slab = |channels: usize| index % packing.slabs * width..channels.min((index % packing.slabs + 1) * width);
        let (rows, columns) = if call.transposed { (0..outputs, slab(inputs)) } else { (slab(outputs), 0..inputs) };
        packed.fill(T::zero());
        vectorized!({
            for (run, tap) in columns.clone().step_by(WEIGHT_RUN).flat_map(|run| (0..taps).map(move |tap| (run, tap))) {
                for row in rows.clone() {
                    for start in (run..columns.end.min(run + WEIGHT_RUN)).step_by(LANES) {
                        let mut mixed = Lanes::default();
                        for (expert, &share) in experts.clone().zip(shares.iter()) {
                            let at = ((expert * outputs + row) * taps + tap) * inputs;
                            mixed += Lanes::load(&weight[at + start..at + inputs]) * share;
                        }
                        if call.transposed {
                            mixed.store(&mut packed[packing.row(row, tap) + start - columns.start..]);
                        } else {
                            let column = &mut packed[packing.row(start, tap) + row - rows.start..];
                            (0..LANES).for_each(|lane| column[lane * width] = mixed[lane]);
                        }
                    }
                }
            }
        });
    });
}

/// What a convolution does with its sums.
pub struct Epilogue<T: Float> {
    pub out: View,
    pub addend: Option<View>,
    pub scale: Lanes<T>,
    pub shift: Lanes<T>,
    pub activation: Activation,
}

impl<T: Float> Epilogue<T> {
    /// Stores one phase of one block of a band, and adds to its moments. Pixel `q` is at `sums[q * spacing]`.
    pub fn store(
        &self,
        memory: &Memory<T>,
        (bands, phase): (&Bands, usize),
        at: Rows,
        (sums, spacing): (&[Lanes<T>], usize),
        totals: &mut Totals<2>,
    ) {
        let (phases, left) = (bands.phases, phase % bands.phases);
        let columns = (self.out.shape.w - left).div_ceil(phases);
        let rows = at.rows.clone().map(|row| row * phases + phase / phases).filter(|&y| y < self.out.shape.h);
        let Self { scale, shift, activation, .. } = *self;
        vectorized!({
            let (mut sum, mut squares) = (Lanes::default(), Lanes::default());
            for (row, y) in rows.enumerate() {
                let line = Rows { rows: y..y + 1, ..at };
                let (out, addend) =
                    (memory.rows_mut(self.out, &line), self.addend.map(|view| memory.rows(view, &line)));
                let sums = &sums[row * bands.pitch * spacing..];
                for column in 0..columns {
                    let (mut value, x) = (sums[column * spacing] * scale + shift, column * phases + left);
                    if let Some(addend) = addend {
                        value += addend[x];
                    }
                    out[x] = value.activated(activation);
                    sum += value;
                    squares += value * value;
                }
            }
            totals.add([sum, squares]);
        });
    }
}

pub fn conv<T: Float>(call: &Conv, part: Part, memory: &Memory<T>) {
    let (packing, packed) = (Packing::<T>::for_conv(call), memory.scratch());
    if part != Part::AfterPacking {
        pack(call, memory, &packing, packed);
    }
    if part == Part::Packing {
        return;
    }
    let (packed, out, tile, blocks) = (&*packed, call.out.shape, packing.tile, packing.blocks);
    let bands = Bands::new(call.geometry, call.transposed, [call.x.shape, out], (BAND_LEN / blocks).clamp(128, 1024));
    let (groups, spacing) = (packing.slabs.div_ceil(SLABS_PER_TASK), tile.width / LANES);
    let work = bands.rows * bands.pitch * blocks * packing.taps;
    let parts = tasks(groups * out.n * bands.count(), work, |task| {
        let (group, n, band) = (task / bands.count() / out.n, task / bands.count() % out.n, task % bands.count());
        let mut totals = Vec::new();
        with_buffers([bands.buffer_len(blocks), (bands.pixels(band) + PIXEL_GROUP) * spacing], |x, sums| {
            bands.gather(memory, call.x, (n, band), 0..blocks, x);
            for slab in (group * SLABS_PER_TASK..packing.slabs).take(SLABS_PER_TASK) {
                let kernel = &packed[(n % packing.samples * packing.slabs + slab) * packing.slab_len()..];
                let (first_total, out_blocks) = (totals.len(), packing.out_blocks(slab, out));
                totals.extend(out_blocks.clone().map(|block| (block, Totals::default())));
                for (phase, taps) in bands.taps.iter().enumerate() {
                    let (block_len, pixels) = (bands.block_len(), bands.pixels(band));
                    let input = Operands { x, blocks, block_len, taps, kernel_taps: packing.taps, pixels };
                    tile.forward(&input, kernel, bytemuck::cast_slice_mut(sums));
                    for (lane_block, (block, totals)) in totals[first_total..].iter_mut().enumerate() {
                        let vector = |view: Option<View>, n| view.map(|view| memory.block_of(view, out.c, n, *block));
                        let from_mean = vector(call.mean_gradient, n).unwrap_or_default() * T::of(out.area()).recip();
                        let (scale, shift) = folded(memory, call.norm, call.out, *block);
                        let shift = shift + vector(call.bias, 0).unwrap_or_default() + from_mean;
                        let at = Rows { n, block: *block, rows: bands.rows_of(band) };
                        let epilogue =
                            Epilogue { out: call.out, addend: call.addend, scale, shift, activation: call.activation };
                        epilogue.store(memory, (&bands, phase), at, (&sums[lane_block..], spacing), totals);
                    }
                }
            }
        });
        totals
    });
    if let Some(moments) = call.moments {
        let mut totals = vec![Totals::default(); out.blocks()];
        for (block, part) in parts.into_iter().flatten() {
            totals[block] = [totals[block], part].into_iter().sum();
        }
        memory.store_moments(moments, &totals);
    }
}

pub fn gradient<T: Float>(call: &ConvGradient, memory: &Memory<T>) {
    let (packing, packed) = (Packing::<T>::for_gradient(call), memory.scratch());
    let bands = Bands::new(call.geometry, false, [call.x.shape, call.dy.shape], BAND_LEN / BLOCKS_PER_TASK);
    let slabs = packed.par_chunks_mut(packing.slab_len()).enumerate();
    slabs.for_each(|(index, slab)| {
        slab.par_chunks_mut(BLOCKS_PER_TASK * packing.block_len()).enumerate().for_each(|(group, kernel)| {
            let first = group * BLOCKS_PER_TASK;
            let blocks = first..first + kernel.len() / packing.block_len();
            partial_gradient(
                call,
                memory,
                &packing,
                &bands,
                (index / packing.slabs, index % packing.slabs),
                blocks,
                kernel,
            );
        });
    });
    unmix(call, memory, &packing, packed);
}

/// One part of the gradient of the kernel between some input blocks and one slab.
fn partial_gradient<T: Float>(
    call: &ConvGradient,
    memory: &Memory<T>,
    packing: &Packing<T>,
    bands: &Bands,
    (part, slab): (usize, usize),
    blocks: Range<usize>,
    kernel: &mut [T],
) {
    let spacing = packing.tile.width / LANES;
    kernel.fill(T::zero());
    with_buffers([bands.buffer_len(blocks.len()), bands.rows * bands.pitch * spacing], |x, dy| {
        // The columns past the width, and the channels past the last, stay zero.
        dy.fill(Lanes::default());
        let samples = (part..call.x.shape.n).step_by(packing.samples);
        for (n, band) in samples.flat_map(|n| (0..bands.count()).map(move |band| (n, band))) {
            bands.gather(memory, call.x, (n, band), blocks.clone(), x);
            for (lane_block, block) in packing.out_blocks(slab, call.dy.shape).enumerate() {
                let rows = memory.rows(call.dy, &Rows { n, block, rows: bands.rows_of(band) });
                vectorized!({
                    for (line, row) in dy.chunks_mut(bands.pitch * spacing).zip(rows.chunks(bands.width)) {
                        line.chunks_exact_mut(spacing).zip(row).for_each(|(to, from)| to[lane_block] = *from);
                    }
                });
            }
            for start in (0..bands.pixels(band)).step_by(GRADIENT_RUN) {
                let input = Operands {
                    x: &x[start..],
                    blocks: blocks.len(),
                    block_len: bands.block_len(),
                    taps: &bands.taps[0],
                    kernel_taps: packing.taps,
                    pixels: GRADIENT_RUN.min(bands.pixels(band) - start),
                };
                packing.tile.gradient(&input, bytemuck::cast_slice(&dy[start * spacing..]), kernel);
            }
        }
    });
}

/// From each sample's gradient G: `d_weight[k] = Σ shares[n, k] * G[n]` and `d_shares[n, k] = ⟨G[n], weight[k]⟩`.
fn unmix<T: Float>(call: &ConvGradient, memory: &Memory<T>, packing: &Packing<T>, packed: &[T]) {
    let Shape { n: kernels, c: outputs, h: taps, w: inputs } = call.d_weight.shape;
    let (weight, width, runs) =
        (call.weight.map(|view| memory.dense(view)), packing.tile.width, inputs.div_ceil(WEIGHT_RUN));
    let mixtures: Vec<_> = (0..packing.samples).map(|n| mixture(memory, call.shares, kernels, n)).collect();
    let parts = tasks(packing.slabs * taps * runs, packing.samples * width * packing.blocks, |task| {
        let (slab, tap, run) = (task / runs / taps, task / runs % taps, task % runs * WEIGHT_RUN);
        let starts = (run..inputs.min(run + WEIGHT_RUN)).step_by(LANES);
        let (mut products, mut sums) =
            (vec![[Lanes::<T>::default(); MAX_EXPERTS]; packing.samples], vec![Lanes::default(); kernels]);
        vectorized!({
            for (row, start) in
                (slab * width..outputs).take(width).flat_map(|row| starts.clone().map(move |start| (row, start)))
            {
                let span = |kernel: usize| {
                    let at = ((kernel * outputs + row) * taps + tap) * inputs;
                    at + start..at + inputs.min(start + LANES)
                };
                for (n, (experts, shares)) in mixtures.iter().enumerate() {
                    let column = &packed[(n * packing.slabs + slab) * packing.slab_len() + packing.row(start, tap)..];
                    let g = Lanes::from_fn(|lane| column[lane * width + row - slab * width]);
                    for (expert, &share) in experts.clone().zip(shares.iter()) {
                        sums[expert] += g * share;
                        if let Some(weight) = weight {
                            products[n][expert] += g * Lanes::load(&weight[span(expert)]);
                        }
                    }
                }
                for (kernel, sum) in sums.iter_mut().enumerate() {
                    std::mem::take(sum).store(memory.part_mut(call.d_weight, span(kernel)));
                }
            }
        });
        products
    });
    if let Some(d_shares) = call.d_shares {
        for (index, out) in memory.dense_mut(d_shares).iter_mut().enumerate() {
            *out = parts.iter().map(|part| part[index / kernels][index % kernels].sum()).sum();
        }
    }
}
