//! Max pooling, average pooling and bilinear enlargement, each by a factor of two.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::lanes::{Float, Lanes};
use super::memory::{Inputs, Memory, Rows, over_rows};
use crate::backend::call::{PoolDepth, PoolDepthGradient, Resample, ResampleGradient};
use crate::backend::{Resampling, Shape, View};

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

/// Two bits for each lane: the first of the four pixels that has the largest value.
#[inline(always)]
fn argmax<T: Float>([a, b, c, d]: [Lanes<T>; 4]) -> u32 {
    let [first, second, third, fourth] = [0, 1, 2, 3].map(|index| Lanes::splat(T::of(index)));
    let (top, bottom) = (b.pick(T::gt, a, second, first), d.pick(T::gt, c, fourth, third));
    let indices = larger(c, d).pick(T::gt, larger(a, b), bottom, top);
    (indices * Lanes::from_fn(|lane| T::of(1 << (2 * lane)))).sum().as_() as u32
}

/// Where row `y` of a block's `indices` lies.
fn row_of(indices: View, at: &Rows, y: usize) -> Range<usize> {
    let Shape { c: blocks, h, w, .. } = indices.shape;
    let start = ((at.n * blocks + at.block) * h + y) * w;
    start..start + w
}

/// The two neighbours of `i` along an axis of `len`. At an edge, it stands in for the one that is missing.
#[inline(always)]
fn neighbours(i: usize, len: usize) -> [usize; 2] {
    [i.saturating_sub(1), (i + 1).min(len - 1)]
}

pub fn resample<T: Float>(call: &Resample, memory: &mut Memory<T>) {
    let (Shape { h, w, .. }, quarter, most) = (call.x.shape, T::from_f64(0.25), T::from_f64(0.75));
    let (shape, (inputs, [out, indices])) = (call.out.shape, memory.split([Some(call.out), call.indices]));
    let (out, indices) = (out.rows::<Lanes<T>>(shape), indices.rows::<u32>(shape));
    over_rows(shape, |at| {
        let (plane, out) = (inputs.plane(call.x, at.n, at.block), out.take(at.span(shape)));
        let mut indices = call.indices.map(|_| indices.take(at.span(shape)).chunks_mut(shape.w));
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
                if let Some(line) = indices.as_mut().and_then(Iterator::next) {
                    for (x, out) in line.iter_mut().enumerate() {
                        *out = argmax(window(plane, w, y, x));
                    }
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

/// Fills rows of a max pooling's input with the gradient `dy` of its result.
#[inline(always)]
pub fn max_unpool<T: Float>(inputs: &Inputs<T>, [dy, indices]: [View; 2], at: &Rows, out: &mut [Lanes<T>]) {
    let (w, plane) = (dy.shape.w, inputs.plane(dy, at.n, at.block));
    for (y, line) in at.rows.clone().zip(out.chunks_mut(2 * w)) {
        let indices = &inputs.values::<u32>(indices)[row_of(indices, at, y / 2)];
        for ((pair, &dy), &bits) in line.as_chunks_mut::<2>().0.iter_mut().zip(&plane[y / 2 * w..]).zip(indices) {
            for (column, out) in pair.iter_mut().enumerate() {
                let own = (y % 2 * 2 + column) as u32;
                *out = Lanes::from_fn(|lane| select_unpredictable(bits >> (2 * lane) & 3 == own, dy[lane], T::zero()));
            }
        }
    }
}

#[inline(always)]
fn from_enlarged<T: Float>(dy: &[Lanes<T>], Shape { h, w, .. }: Shape, at: &Rows, out: &mut [Lanes<T>]) {
    for (y, line) in at.rows.clone().zip(out.chunks_mut(w / 2)) {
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
    }
}

#[inline(always)]
fn from_averaged<T: Float>(dy: &[Lanes<T>], w: usize, at: &Rows, out: &mut [Lanes<T>]) {
    for (y, line) in at.rows.clone().zip(out.chunks_mut(2 * w)) {
        for (pair, &dy) in line.as_chunks_mut().0.iter_mut().zip(&dy[y / 2 * w..]) {
            *pair = [dy * T::from_f64(0.25); 2];
        }
    }
}

pub fn gradient<T: Float>(call: &ResampleGradient, memory: &mut Memory<T>) {
    memory.fill(call.out, |inputs, at, out| {
        let dy = inputs.plane(call.dy, at.n, at.block);
        vectorized!({
            match (call.indices, call.mode) {
                (Some(indices), _) => max_unpool(inputs, [call.dy, indices], at, out),
                (None, Resampling::Bilinear) => from_enlarged(dy, call.dy.shape, at, out),
                (None, _) => from_averaged(dy, call.dy.shape.w, at, out),
            }
            if let Some(addend) = call.addend {
                out.iter_mut().zip(inputs.rows(addend, at)).for_each(|(out, &addend)| *out += addend);
            }
        });
    });
}

/// Row `y` of a pooled volume of `rows` to a slice, in each of the two slices of `plane` that it comes from.
#[inline(always)]
fn pair<T: Float>(plane: &[Lanes<T>], [_, rows, w]: [usize; 3], y: usize) -> [&[Lanes<T>]; 2] {
    [0, rows].map(|second| &plane[(y + y / rows * rows + second) * w..][..w])
}

pub fn pool_depth<T: Float>(call: &PoolDepth, memory: &mut Memory<T>) {
    let (sides, half) = (call.out.shape.sides(), T::from_f64(0.5));
    memory.fill(call.out, |inputs, at, out| {
        let plane = inputs.plane(call.x, at.n, at.block);
        vectorized!({
            for (y, line) in at.rows.clone().zip(out.chunks_mut(sides[2])) {
                let [first, second] = pair(plane, sides, y);
                for ((out, &a), &b) in line.iter_mut().zip(first).zip(second) {
                    *out = if call.mode == Resampling::MaxPool { larger(a, b) } else { (a + b) * half };
                }
            }
        });
    });
}

pub fn pool_depth_gradient<T: Float>(call: &PoolDepthGradient, memory: &mut Memory<T>) {
    let (sides @ [_, rows, w], half, zero) = (call.dy.shape.sides(), T::from_f64(0.5), Lanes::default());
    memory.fill(call.out, |inputs, at, out| {
        let (dy, x) = (inputs.plane(call.dy, at.n, at.block), call.x.map(|x| inputs.plane(x, at.n, at.block)));
        vectorized!({
            for (y, line) in at.rows.clone().zip(out.chunks_mut(w)) {
                let (pooled, is_second) = (y / (2 * rows) * rows + y % rows, y / rows % 2 == 1);
                let (dy, x) = (&dy[pooled * w..][..w], x.map(|x| pair(x, sides, pooled)));
                for (i, (out, &dy)) in line.iter_mut().zip(dy).enumerate() {
                    let [if_second, if_first] = if is_second { [dy, zero] } else { [zero, dy] };
                    *out = match x {
                        Some([first, second]) => second[i].pick(T::gt, first[i], if_second, if_first),
                        None => dy * half,
                    };
                }
            }
        });
    });
}
