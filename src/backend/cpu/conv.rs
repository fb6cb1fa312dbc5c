//! Dense convolution, static and dynamic: over padded bands, with kernels packed for the register tile.

use std::ops::Range;

use super::band::{Bands, Cut, even_share, with_buffers};
use super::epilogue::{Writer, reduce};
use super::lanes::{Float, Lanes};
use super::memory::{Inputs, Memory, TASK_PIXELS, tasks};
use super::norm::folded;
use super::packing::{Packing, pack, unmix};
use super::tile::{Operands, QUAD};
use super::winograd;
use crate::backend::call::{Conv, ConvGradient};
use crate::backend::{Call, Part, View};

/// Pixel blocks of a band's input, and of its sums: a quarter of a megabyte of `f32` each, which stays in L2.
const BAND_LEN: usize = 8192;
/// Output pixels in a band, unless there would be too few bands.
const BAND_PIXELS: usize = 512;
/// The fewest pixels that a pass over a kernel is worth.
const LEAST_PIXELS: usize = 64;
/// Pairs of a band and a slab that a sample is cut into, where its size allows.
const FORWARD_TASKS: usize = 8;
/// The weights that stay in L1 while all of a band's pixels pass them.
const RESIDENT_WEIGHT_BYTES: usize = 20 << 10;
/// Input blocks that one task of the weight gradient takes.
const BLOCKS_PER_TASK: usize = 8;
/// Tasks that a weight gradient is cut into, where its bands allow.
const GRADIENT_TASKS: usize = 16;
/// Quads of `dy` that stay in L1 while every tap passes over them.
const GRADIENT_RUN: usize = 32;

fn forward_packing<T: Float>(call: &Conv) -> Packing<T> {
    Packing::new(call.x, call.out, call.geometry, call.kernels())
}

/// Each of the packing's samples takes an equal run of the bands.
fn gradient_packing<T: Float>(call: &ConvGradient) -> (Packing<T>, Bands) {
    let mut packing = Packing::new(call.x, call.dy, call.geometry, call.kernels());
    let joins_samples = call.experts.is_none() && call.kernels() == 1;
    let cut = Cut { pixels: BAND_PIXELS, joins_samples, winograd: packing.winograd };
    let bands = Bands::new(call.geometry, false, [call.x.shape, call.dy.shape], cut);
    if joins_samples || call.dy.shape.d > 1 {
        // Bands that share a kernel are summed in as few parts as still give every core work.
        let tasks = call.kernels() * packing.slabs * packing.blocks.div_ceil(BLOCKS_PER_TASK);
        packing.samples *= GRADIENT_TASKS.div_ceil(tasks).min(bands.count() / call.kernels());
    }
    (packing, bands)
}

pub fn scratch_len<T: Float>(call: &Call) -> usize {
    match call {
        Call::Conv(call) => forward_packing::<T>(call).len(),
        Call::ConvGradient(call) => gradient_packing::<T>(call).0.len(),
        _ => 0,
    }
}

pub fn conv<T: Float>(call: &Conv, part: Part, memory: &mut Memory<T>) {
    let packing = forward_packing(call);
    if part != Part::AfterPacking {
        pack(call, memory, &packing);
    }
    if part != Part::Packing {
        convolve(call, memory, &packing);
    }
}

fn convolve<T: Float>(call: &Conv, memory: &mut Memory<T>, packing: &Packing<T>) {
    let (inputs, [output]) = memory.split([call.out]);
    let (packed, out, tile, blocks) = (inputs.scratch(), call.out.shape, packing.tile, packing.blocks);
    let least = LEAST_PIXELS * if packing.winograd { winograd::ROWS } else { 1 };
    // A sample is cut alike in any batch, so that its means are the same.
    let pixels = (out.area() * packing.slabs / FORWARD_TASKS).clamp(least, BAND_PIXELS);
    let cut = Cut { pixels, joins_samples: packing.samples == 1, winograd: packing.winograd };
    let bands = Bands::new(call.geometry, call.transposed, [call.x.shape, out], cut);
    let (spacing, block_len) = (packing.spacing(), bands.block_len());
    let sums_len = bands.sums_len() * spacing;
    // A task copies a few blocks at a time, and uses each copy for a few slabs. Neither count changes a result.
    let pass_bytes = size_of::<T>() * packing.block_len() / bands.taps.len();
    let blocks_at_once = (RESIDENT_WEIGHT_BYTES / pass_bytes).clamp(1, (BAND_LEN / block_len).max(4));
    let blocks_at_once = even_share(blocks, blocks_at_once);
    let fair_share = packing.slabs * bands.count() / (2 * rayon::current_num_threads());
    let slabs_at_once = even_share(packing.slabs, fair_share.min(BAND_LEN / sums_len).max(1));

    let writer = Writer::new(output, out, &bands, call.epilogue);
    let count = packing.slabs.div_ceil(slabs_at_once) * bands.count();
    let partials = tasks(count, bands.pass_len() * blocks * packing.taps * slabs_at_once, |task| {
        let (band, slabs) = (bands.get(task % bands.count()), task / bands.count() * slabs_at_once..packing.slabs);
        let (quads, mut partials) = (bands.quads(&band), Vec::new());
        with_buffers([blocks_at_once * block_len, slabs_at_once * sums_len], |x, sums| {
            for (round, blocks) in bands.input_blocks(&band, call.x.shape.blocks(), blocks_at_once).enumerate() {
                bands.gather(&inputs, call.x, &band, blocks.clone(), x);
                for (slab, sums) in slabs.clone().zip(sums.chunks_exact_mut(sums_len)) {
                    let kernel = &packed[packing.span(bands.sample(&band) % packing.samples, slab, blocks.clone())];
                    for (taps, sums) in bands.taps.iter().zip(sums.chunks_mut(bands.pass_len() * spacing)) {
                        let input =
                            Operands { x, blocks: blocks.len(), block_len, taps, kernel_taps: packing.taps, quads };
                        tile.forward(&input, kernel, bytemuck::cast_slice_mut(sums), round > 0);
                    }
                }
            }
            for (slab, sums) in slabs.zip(sums.chunks_exact_mut(sums_len)) {
                if bands.winograd {
                    winograd::output(sums);
                }
                for (lane_block, block) in packing.out_blocks(slab, out).enumerate() {
                    let vector = |view: Option<View>, n| {
                        view.map_or(Lanes::default(), |view| inputs.block_of(view, out.c, n, block))
                    };
                    let (scale, shift) = folded(&inputs, call.epilogue.norm(), call.out, block);
                    let shift = shift + vector(call.epilogue.bias(), 0);
                    let affine =
                        |n| (scale, shift + vector(call.epilogue.mean_gradient(), n) * T::of(out.area()).recip());
                    let sums = (&sums[lane_block..], spacing);
                    writer.store(&inputs, (&bands, &band, block), sums, affine, &mut partials);
                }
            }
        });
        partials
    });
    reduce(memory, call.epilogue.reduction, out, partials);
}

pub fn gradient<T: Float>(call: &ConvGradient, memory: &mut Memory<T>) {
    let (packing, bands) = gradient_packing(call);
    let (groups, (inputs, [scratch])) = (packing.blocks.div_ceil(BLOCKS_PER_TASK), memory.split_scratch());
    let kernels = scratch.parts(packing.blocks * packing.block_len(), BLOCKS_PER_TASK * packing.block_len());
    tasks(packing.samples * packing.slabs * groups, TASK_PIXELS, |task| {
        let (at, first) = (task / groups, task % groups * BLOCKS_PER_TASK);
        let blocks = first..packing.blocks.min(first + BLOCKS_PER_TASK);
        let (part, slab) = (at / packing.slabs, at % packing.slabs);
        let kernel = kernels.take(packing.span(part, slab, blocks.clone()));
        partial_gradient(call, &inputs, &packing, &bands, (part, slab, blocks), kernel);
    });
    unmix(call, memory, &packing);
}

/// One part of the gradient of the kernel between some input blocks and one slab.
fn partial_gradient<T: Float>(
    call: &ConvGradient,
    inputs: &Inputs<T>,
    packing: &Packing<T>,
    bands: &Bands,
    (part, slab, blocks): (usize, usize, Range<usize>),
    kernel: &mut [T],
) {
    let (spacing, block_len) = (packing.spacing(), bands.block_len());
    kernel.fill(T::zero());
    with_buffers([blocks.len() * block_len, bands.sums_len() * spacing], |x, dy| {
        for band in part * bands.count() / packing.samples..(part + 1) * bands.count() / packing.samples {
            let band = bands.get(band);
            bands.gather(inputs, call.x, &band, blocks.clone(), x);
            bands.spread(inputs, call.dy, &band, packing.out_blocks(slab, call.dy.shape), dy);
            for (taps, dy) in bands.taps.iter().zip(dy.chunks(bands.pass_len() * spacing)) {
                for (quads, dy) in bands.quads(&band).chunks(GRADIENT_RUN).zip(dy.chunks(GRADIENT_RUN * QUAD * spacing))
                {
                    let input = Operands { x, blocks: blocks.len(), block_len, taps, kernel_taps: packing.taps, quads };
                    packing.tile.gradient(&input, bytemuck::cast_slice(dy), kernel);
                }
            }
        }
    });
    if packing.winograd {
        for block in kernel.chunks_exact_mut(packing.block_len()) {
            winograd::kernel_gradient::<T>(bytemuck::cast_slice_mut(block));
        }
    }
}
