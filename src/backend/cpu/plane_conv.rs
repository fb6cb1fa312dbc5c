//! The 7×7 convolutions between two attention planes and one. Padded rows are laid end to end, so that a tap is
//! one offset and the loops stay long however narrow the plane.

use std::ops::Range;

use super::band::with_buffers;
use super::dense::finish_gating;
use super::lanes::{Float, Lanes};
use super::memory::{Memory, tasks};
use crate::backend::call::{PLANE_KERNEL, PlaneConv, PlaneConvGradient};
use crate::backend::{LANES, Shape};

const TAPS: usize = PLANE_KERNEL * PLANE_KERNEL;
const REACH: usize = PLANE_KERNEL / 2;
/// Values computed at once: four vectors, which hide the latency of an addition.
const RUN: usize = 4 * LANES;

/// The parts of a dense tensor's planes, which are convolved alone.
#[derive(Clone, Copy)]
struct Tiling {
    whole: Shape,
    /// That of one.
    shape: Shape,
}

impl Tiling {
    fn new(whole: Shape, [h, w]: [usize; 2]) -> Self {
        Self { whole, shape: Shape { h, w, ..whole } }
    }

    /// In each plane.
    fn count(self) -> usize {
        self.whole.area() / self.shape.area()
    }

    /// Where each row of one part of a plane lies.
    fn rows(self, plane: usize, part: usize) -> impl Iterator<Item = Range<usize>> {
        let (Shape { h, w, .. }, across) = (self.shape, self.whole.w / self.shape.w);
        let first = plane * self.whole.area() + part / across * h * self.whole.w + part % across * w;
        (0..h).map(move |row| first + row * self.whole.w).map(move |start| start..start + w)
    }

    /// Copies one part to `padded`, `margin` rows down and columns across.
    fn pad<T: Float>(self, values: &[T], [plane, part]: [usize; 2], margin: usize, padded: &mut [T]) {
        padded.fill(T::zero());
        let lines = padded[margin * pitch(self.shape) + margin..].chunks_mut(pitch(self.shape));
        lines.zip(self.rows(plane, part)).for_each(|(line, row)| line[..self.shape.w].copy_from_slice(&values[row]));
    }
}

/// Neighbouring rows share the padding between them.
fn pitch(shape: Shape) -> usize {
    shape.w + REACH
}

/// A padded plane's length in whole runs, with one to spare.
fn padded_len(shape: Shape) -> usize {
    ((shape.h + 2 * REACH + 1) * pitch(shape)).next_multiple_of(RUN) + 2 * RUN
}

#[inline(always)]
fn run_at<T: Float>(values: &[T], start: usize) -> [Lanes<T>; RUN / LANES] {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&values[start..start + RUN]))
}

fn offset(shape: Shape, tap: usize) -> usize {
    tap / PLANE_KERNEL * pitch(shape) + tap % PLANE_KERNEL
}

pub fn plane_conv<T: Float>(call: &PlaneConv, memory: &mut Memory<T>) {
    let (inputs, [out]) = memory.split([call.out]);
    let (parts, channels, weight) = (Tiling::new(call.out.shape, call.part), call.x.shape.c, inputs.dense(call.weight));
    // Only a part that has whole rows of its plane lies in one piece.
    let (shape, joined) = (parts.shape, if parts.shape.w == parts.whole.w { parts.shape.h } else { 1 });
    let out = out.chunks::<T>(joined * shape.w);
    let (area, offsets) = (shape.area(), std::array::from_fn::<_, TAPS, _>(|tap| offset(shape, tap)));
    tasks(shape.n * shape.c * parts.count(), area, |task| {
        let (plane, part) = (task / parts.count(), task % parts.count());
        with_buffers::<T, _>([padded_len(shape) / LANES; 2], |padded, sums| {
            let padded: &mut [T] = bytemuck::cast_slice_mut(padded);
            sums.fill(Lanes::default());
            for input in 0..channels {
                parts.pad(inputs.dense(call.x), [plane / shape.c * channels + input, part], REACH, padded);
                let kernel: [T; TAPS] = std::array::from_fn(|tap| {
                    if call.transposed {
                        weight[plane % shape.c * TAPS + TAPS - 1 - tap]
                    } else {
                        weight[input * TAPS + tap]
                    }
                });
                vectorized!({
                    let runs = sums.as_chunks_mut::<{ RUN / LANES }>().0;
                    for (start, sums) in (0..shape.h * pitch(shape)).step_by(RUN).zip(runs) {
                        let mut run = *sums;
                        for (&offset, &weight) in offsets.iter().zip(&kernel) {
                            run.iter_mut().zip(run_at(padded, start + offset)).for_each(|(sum, x)| *sum += x * weight);
                        }
                        *sums = run;
                    }
                });
            }
            let lines = bytemuck::cast_slice::<_, T>(sums).chunks(pitch(shape));
            let pieces =
                parts.rows(plane, part).step_by(joined).map(|row| out.take(row.start..row.start + joined * shape.w));
            for (row, line) in pieces.flat_map(|piece| piece.chunks_mut(shape.w)).zip(lines) {
                row.copy_from_slice(&line[..shape.w]);
            }
        });
    });
    finish_gating(call.out, call.gating, memory);
}

pub fn gradient<T: Float>(call: &PlaneConvGradient, memory: &mut Memory<T>) {
    let (parts @ Tiling { shape, .. }, inputs) = (Tiling::new(call.x.shape, call.part), memory.inputs());
    let partials = tasks(shape.n * parts.count() * shape.c, shape.area(), |task| {
        let (n, part, channel) = (task / shape.c / parts.count(), task / shape.c % parts.count(), task % shape.c);
        with_buffers::<T, _>([padded_len(shape) / LANES; 2], |x, dy| {
            let (x, dy): (&mut [T], &mut [T]) = (bytemuck::cast_slice_mut(x), bytemuck::cast_slice_mut(dy));
            parts.pad(inputs.dense(call.x), [n * shape.c + channel, part], REACH, x);
            parts.pad(inputs.dense(call.dy), [n, part], 0, dy);
            let mut sums = [T::zero(); TAPS];
            vectorized!({
                for (tap, sum) in sums.iter_mut().enumerate() {
                    let mut run = [Lanes::default(); RUN / LANES];
                    for start in (0..shape.h * pitch(shape)).step_by(RUN) {
                        let (x, dy) = (run_at(x, start + offset(shape, tap)), run_at(dy, start));
                        (0..RUN / LANES).for_each(|i| run[i] += x[i] * dy[i]);
                    }
                    *sum = run.into_iter().map(Lanes::sum).sum();
                }
            });
            sums
        })
    });
    memory.store(call.d_weight, |_, index| {
        partials.iter().skip(index / TAPS).step_by(shape.c).map(|part| part[index % TAPS]).sum()
    });
}
