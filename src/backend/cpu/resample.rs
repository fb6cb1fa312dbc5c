//! Max pooling, average pooling and bilinear enlargement, each by a factor of two.

use super::lanes::{Float, Lanes};
use super::memory::Memory;
use crate::backend::Resampling;
use crate::backend::call::{Resample, ResampleGradient};

/// The 2×2 pixels that pool into `(y, x)`, in reading order.
#[inline(always)]
fn window<T: Float>(plane: &[Lanes<T>], width: usize, y: usize, x: usize) -> [Lanes<T>; 4] {
    let at = 2 * (y * width + x);
    [plane[at], plane[at + 1], plane[at + width], plane[at + width + 1]]
}

#[inline(always)]
fn larger<T: Float>(a: Lanes<T>, b: Lanes<T>) -> Lanes<T> {
    b.pick(T::gt, a, b, a)
}

pub fn resample<T: Float>(call: &Resample, memory: &Memory<T>) {
    let (input, quarter, most) = (call.x.shape, T::from_f64(0.25), T::from_f64(0.75));
    // An enlarged pixel is three quarters its own source, and one quarter the neighbour on its side.
    let neighbour = |i: usize, len: usize| (i / 2 + i % 2 * 2).saturating_sub(1).min(len - 1);
    memory.fill(call.out, |at, out| {
        let plane = memory.plane(call.x, at.n, at.block);
        vectorized!({
            for (y, line) in at.rows.clone().zip(out.chunks_mut(call.out.shape.w)) {
                for (x, out) in line.iter_mut().enumerate() {
                    *out = if call.mode == Resampling::Bilinear {
                        let (near, far) = (&plane[y / 2 * input.w..], &plane[neighbour(y, input.h) * input.w..]);
                        let side = neighbour(x, input.w);
                        (near[x / 2] * most + near[side] * quarter) * most
                            + (far[x / 2] * most + far[side] * quarter) * quarter
                    } else {
                        let [a, b, c, d] = window(plane, input.w, y, x);
                        if call.mode == Resampling::MaxPool {
                            larger(larger(a, b), larger(c, d))
                        } else {
                            (a + b + c + d) * quarter
                        }
                    };
                }
            }
        });
    });
}

pub fn gradient<T: Float>(call: &ResampleGradient, memory: &Memory<T>) {
    let (size, width, quarter) = (call.dy.shape, call.out.shape.w, T::from_f64(0.25));
    // The four enlarged pixels that a source pixel reaches. At an edge, the clamped one counts twice.
    let reached = |i: usize, len: usize| [(2 * i).saturating_sub(1), 2 * i, 2 * i + 1, (2 * i + 2).min(len - 1)];
    let weights = [0.25, 0.75, 0.75, 0.25].map(T::from_f64);
    memory.fill(call.out, |at, out| {
        let dy = memory.plane(call.dy, at.n, at.block);
        let input = call.x.map_or(&[][..], |x| memory.plane(x, at.n, at.block));
        vectorized!({
            for (y, line) in at.rows.clone().zip(out.chunks_mut(width)) {
                for (x, out) in line.iter_mut().enumerate() {
                    *out = match call.mode {
                        Resampling::AveragePool => dy[y / 2 * size.w + x / 2] * quarter,
                        Resampling::MaxPool => {
                            let (window, own) = (window(input, width, y / 2, x / 2), y % 2 * 2 + x % 2);
                            let (mine, mut kept) = (window[own], dy[y / 2 * size.w + x / 2]);
                            for (index, other) in window.into_iter().enumerate() {
                                let lost = Lanes::default();
                                kept = if index < own {
                                    other.pick(T::ge, mine, lost, kept)
                                } else {
                                    other.pick(T::gt, mine, lost, kept)
                                };
                            }
                            kept
                        }
                        Resampling::Bilinear => {
                            let mut sum = Lanes::default();
                            for (row, down) in reached(y, size.h).into_iter().zip(weights) {
                                for (column, across) in reached(x, size.w).into_iter().zip(weights) {
                                    sum += dy[row * size.w + column] * (down * across);
                                }
                            }
                            sum
                        }
                    };
                }
            }
            if let Some(addend) = call.addend {
                out.iter_mut().zip(memory.rows(addend, at)).for_each(|(out, &addend)| *out += addend);
            }
        });
    });
}
