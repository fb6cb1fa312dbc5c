//! Depthwise convolution, over the same padded bands as the dense one.

use super::band::{Bands, with_buffers};
use super::conv::Epilogue;
use super::lanes::{Float, Lanes, Totals};
use super::memory::{Memory, Rows, tasks};
use super::norm::folded;
use super::tile::PIXEL_GROUP;
use crate::backend::LANES;
use crate::backend::call::{Depthwise, DepthwiseGradient};

/// Pixels in a band, which stays in L1 while every tap passes over it.
const BAND_PIXELS: usize = 512;

pub fn depthwise<T: Float>(call: &Depthwise, memory: &Memory<T>) {
    let out = call.out.shape;
    let bands = Bands::new(call.geometry, call.transposed, [call.x.shape, out], BAND_PIXELS);
    let parts = tasks(out.blocks() * out.n, out.area() * call.geometry.size, |task| {
        let (block, n, mut totals) = (task / out.n, task % out.n, Totals::default());
        let (scale, shift) = folded(memory, call.norm, call.out, block);
        let epilogue = Epilogue { out: call.out, addend: call.addend, scale, shift, activation: call.activation };
        let weights: Vec<_> =
            (0..call.weight.shape.h).map(|tap| memory.block_of(call.weight, out.c, tap, block)).collect();
        with_buffers([bands.buffer_len(1), bands.rows * bands.pitch + PIXEL_GROUP], |x, sums| {
            for band in 0..bands.count() {
                bands.gather(memory, call.x, (n, band), block..block + 1, x);
                for (phase, taps) in bands.taps.iter().enumerate() {
                    vectorized!({
                        for start in (0..bands.pixels(band)).step_by(PIXEL_GROUP) {
                            let mut group = [Lanes::default(); PIXEL_GROUP];
                            for &(index, offset) in taps {
                                let (x, weight) = (&x[start + offset..][..PIXEL_GROUP], weights[index]);
                                (0..PIXEL_GROUP).for_each(|pixel| group[pixel] += x[pixel] * weight);
                            }
                            sums[start..][..PIXEL_GROUP].copy_from_slice(&group);
                        }
                    });
                    let at = Rows { n, block, rows: bands.rows_of(band) };
                    epilogue.store(memory, (&bands, phase), at, (sums, 1), &mut totals);
                }
            }
        });
        totals
    });
    if let Some(moments) = call.moments {
        let totals: Vec<_> = parts.chunks(out.n).map(|parts| parts.iter().copied().sum()).collect();
        memory.store_moments(moments, &totals);
    }
}

pub fn gradient<T: Float>(call: &DepthwiseGradient, memory: &Memory<T>) {
    /// Independent sums, which hide the latency of an addition.
    const CHAINS: usize = 4;
    let out = call.dy.shape;
    let bands = Bands::new(call.geometry, false, [call.x.shape, out], BAND_PIXELS);
    tasks(out.blocks(), out.n * out.area() * call.geometry.size, |block| {
        let mut sums = vec![Lanes::<T>::default(); call.d_weight.shape.h];
        with_buffers([bands.buffer_len(1), bands.rows * bands.pitch + CHAINS], |x, dy| {
            // What lies past the band is multiplied by zero, so it must be finite.
            x[bands.block_len()..].fill(Lanes::default());
            for (n, band) in (0..out.n).flat_map(|n| (0..bands.count()).map(move |band| (n, band))) {
                bands.gather(memory, call.x, (n, band), block..block + 1, x);
                dy.fill(Lanes::default());
                let rows = memory.rows(call.dy, &Rows { n, block, rows: bands.rows_of(band) });
                for (line, row) in dy.chunks_mut(bands.pitch).zip(rows.chunks(out.w)) {
                    line[..out.w].copy_from_slice(row);
                }
                let dy = dy[..bands.pixels(band).next_multiple_of(CHAINS)].as_chunks::<CHAINS>().0;
                vectorized!({
                    for &(index, offset) in &bands.taps[0] {
                        let mut chains = [Lanes::default(); CHAINS];
                        for (x, dy) in x[offset..].as_chunks::<CHAINS>().0.iter().zip(dy) {
                            (0..CHAINS).for_each(|chain| chains[chain] += x[chain] * dy[chain]);
                        }
                        chains.into_iter().for_each(|chain| sums[index] += chain);
                    }
                });
            }
        });
        for (tap, sum) in sums.into_iter().enumerate() {
            let channels = tap * out.c + block * LANES..tap * out.c + out.c.min((block + 1) * LANES);
            sum.store(memory.part_mut(call.d_weight, channels));
        }
    });
}
