//! Max pooling, average pooling and bilinear enlargement, each by a factor of two.

use super::lanes::{Float, Lanes};
use super::memory::Memory;
use crate::backend::call::{Resample, ResampleGradient};
use crate::backend::{Resampling, Shape};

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

/// The two neighbours of `i` along an axis of `len`. At an edge, it stands in for the one that is missing.
#[inline(always)]
fn neighbours(i: usize, len: usize) -> [usize; 2] {
    [i.saturating_sub(1), (i + 1).min(len - 1)]
}

pub fn resample<T: Float>(call: &Resample, memory: &Memory<T>) {
    let (Shape { h, w, .. }, quarter, most) = (call.x.shape, T::from_f64(0.25), T::from_f64(0.75));
    memory.fill(call.out, |at, out| {
        let plane = memory.plane(call.x, at.n, at.block);
        vectorized!({
            for (y, line) in at.rows.clone().zip(out.chunks_mut(call.out.shape.w)) {
                if call.mode == Resampling::Bilinear {
                    // An enlarged pixel is three quarters its own source, and one quarter the neighbour on its side.
                    let [near, far] = [y / 2, neighbours(y / 2, h)[y % 2]].map(|y| &plane[y * w..][..w]);
                    let mut own = near[0] * most + far[0] * quarter;
                    let mut left = own;
                    for (x, pair) in line.as_chunks_mut().0.iter_mut().enumerate() {
                        let [_, next] = neighbours(x, w);
                        let right = near[next] * most + far[next] * quarter;
                        *pair = [own * most + left * quarter, own * most + right * quarter];
                        (left, own) = (own, right);
                    }
                    continue;
                }
                for (x, out) in line.iter_mut().enumerate() {
                    let [a, b, c, d] = window(plane, w, y, x);
                    let is_max = call.mode == Resampling::MaxPool;
                    *out = if is_max { larger(larger(a, b), larger(c, d)) } else { (a + b + c + d) * quarter };
                }
            }
        });
    });
}

/// The gradient of a source pixel from the four enlarged ones that it reaches along an axis.
#[inline(always)]
fn reached<T: Float>([before, first, second, after]: [Lanes<T>; 4]) -> Lanes<T> {
    (before + after) * T::from_f64(0.25) + (first + second) * T::from_f64(0.75)
}

/// Hands `dy` to the larger of two values, or on a tie to the first.
#[inline(always)]
fn split<T: Float>(a: Lanes<T>, b: Lanes<T>, dy: Lanes<T>) -> [Lanes<T>; 2] {
    [b.pick(T::gt, a, Lanes::default(), dy), b.pick(T::gt, a, dy, Lanes::default())]
}

pub fn gradient<T: Float>(call: &ResampleGradient, memory: &Memory<T>) {
    let (Shape { h, w, .. }, width) = (call.dy.shape, call.out.shape.w);
    memory.fill(call.out, |at, out| {
        let dy = memory.plane(call.dy, at.n, at.block);
        let input = call.x.map_or(&[][..], |x| memory.plane(x, at.n, at.block));
        vectorized!({
            for (y, line) in at.rows.clone().zip(out.chunks_mut(width)) {
                if call.mode == Resampling::Bilinear {
                    let rows = [neighbours(2 * y, h)[0], 2 * y, 2 * y + 1, neighbours(2 * y + 1, h)[1]];
                    let [a, b, c, d] = rows.map(|y| &dy[y * w..][..w]);
                    let mut first = reached([a[0], b[0], c[0], d[0]]);
                    let mut before = first;
                    for (x, out) in line.iter_mut().enumerate() {
                        let (i, j) = (2 * x + 1, neighbours(2 * x + 1, w)[1]);
                        let (second, after) = (reached([a[i], b[i], c[i], d[i]]), reached([a[j], b[j], c[j], d[j]]));
                        *out = reached([before, first, second, after]);
                        (before, first) = (second, after);
                    }
                    continue;
                }
                for (x, (pair, &dy)) in line.as_chunks_mut().0.iter_mut().zip(&dy[y / 2 * w..]).enumerate() {
                    if call.mode == Resampling::AveragePool {
                        *pair = [dy * T::from_f64(0.25); 2];
                        continue;
                    }
                    let [a, b, c, d] = window(input, width, y / 2, x);
                    let [to_top, to_bottom] = split(larger(a, b), larger(c, d), dy);
                    *pair = if y % 2 == 0 { split(a, b, to_top) } else { split(c, d, to_bottom) };
                }
            }
            if let Some(addend) = call.addend {
                out.iter_mut().zip(memory.rows(addend, at)).for_each(|(out, &addend)| *out += addend);
            }
        });
    });
}
