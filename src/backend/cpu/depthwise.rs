//! Depthwise convolution, over the same padded bands as the dense one.

use super::band::{Bands, Cut, with_buffers};
use super::epilogue::{Writer, reduce};
use super::lanes::{Float, Lanes};
use super::memory::{Memory, tasks};
use super::norm::folded;
use super::tile::QUAD;
use crate::backend::LANES;
use crate::backend::call::{Depthwise, DepthwiseGradient};

/// A band stays in L1 while every tap passes over it.
const CUT: Cut = Cut { pixels: 512, joins_samples: true, winograd: false };
const BANDS_PER_TASK: usize = 8;

/// Adds `a * b`. As flat numbers, a quad fills vectors of any width.
#[inline(always)]
fn add_product<T: Float>(sums: &mut [T; QUAD * LANES], a: &[Lanes<T>], b: &[Lanes<T>]) {
    let [a, b] = [a, b].map(|quad| bytemuck::cast_slice::<_, T>(&quad[..QUAD]));
    (0..QUAD * LANES).for_each(|i| sums[i] += a[i] * b[i]);
}

pub fn depthwise<T: Float>(call: &Depthwise, memory: &mut Memory<T>) {
    let (out, (inputs, [output])) = (call.out, memory.split([call.out]));
    let bands = Bands::new(call.geometry, call.transposed, [call.x.shape, out.shape], CUT);
    let writer = Writer::new(output, out.shape, &bands, call.epilogue);
    let groups = bands.count().div_ceil(BANDS_PER_TASK);
    let partials = tasks(out.shape.blocks() * groups, bands.sums_len() * call.weight.shape.h, |task| {
        let (block, mut partials) = (task / groups, Vec::new());
        let affine = folded(&inputs, call.epilogue.broadcast, out, block);
        let weights: Vec<_> =
            (0..call.weight.shape.h).map(|tap| [inputs.block_of(call.weight, out.shape.c, tap, block); QUAD]).collect();
        with_buffers([bands.block_len(), bands.sums_len()], |x, sums| {
            for band in (task % groups * BANDS_PER_TASK..bands.count()).take(BANDS_PER_TASK) {
                let band = bands.get(band);
                bands.gather(&inputs, call.x, &band, block..block + 1, x);
                for (taps, sums) in bands.taps.iter().zip(sums.chunks_mut(bands.pass_len())) {
                    let sums = bytemuck::cast_slice_mut::<_, T>(sums).as_chunks_mut().0;
                    vectorized!({
                        for (&quad, out) in bands.quads(&band).iter().zip(sums) {
                            let mut sums = [T::zero(); QUAD * LANES];
                            for &(index, offset) in taps {
                                add_product(&mut sums, &x[quad + offset..], &weights[index]);
                            }
                            *out = sums;
                        }
                    });
                }
                writer.store(&inputs, (&bands, &band, block), (sums, 1), |_| affine, &mut partials);
            }
        });
        partials
    });
    reduce(memory, call.epilogue.reduction, out.shape, partials);
}

pub fn gradient<T: Float>(call: &DepthwiseGradient, memory: &mut Memory<T>) {
    let (out, inputs) = (call.dy.shape, memory.inputs());
    let bands = Bands::new(call.geometry, false, [call.x.shape, out], CUT);
    let totals = tasks(out.blocks(), out.n * out.area() * call.geometry.size, |block| {
        let mut totals = vec![Lanes::<T>::default(); call.d_weight.shape.h];
        with_buffers([bands.block_len(), bands.sums_len()], |x, dy| {
            for band in (0..bands.count()).map(|band| bands.get(band)) {
                bands.gather(&inputs, call.x, &band, block..block + 1, x);
                bands.spread(&inputs, call.dy, &band, block..block + 1, dy);
                vectorized!({
                    for &(index, offset) in &bands.taps[0] {
                        let mut sums = [T::zero(); QUAD * LANES];
                        for (&quad, dy) in bands.quads(&band).iter().zip(dy.chunks_exact(QUAD)) {
                            add_product(&mut sums, &x[quad + offset..], dy);
                        }
                        sums.chunks_exact(LANES).for_each(|sum| totals[index] += Lanes::load(sum));
                    }
                });
            }
        });
        totals
    });
    memory.store(call.d_weight, |_, index| totals[index % out.c / LANES][index / out.c][index % out.c % LANES]);
}
