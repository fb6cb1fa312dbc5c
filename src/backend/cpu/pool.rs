//! The maximum and mean along each axis, and the way back for their gradients.

use std::hint::select_unpredictable;

use super::lanes::{Float, Lanes};
use super::memory::{Inputs, Memory, Parts, Rows, TASK_PIXELS, tasks};
use crate::backend::call::Pool;
use crate::backend::{LANES, Shape, Unpooling, View};

/// A running maximum with its first position, and a running sum. Positions are floats, to share the lanes.
#[derive(Clone, Copy)]
struct Pooled<T: Float> {
    max: Lanes<T>,
    position: Lanes<T>,
    sum: Lanes<T>,
}

impl<T: Float> Pooled<T> {
    #[inline(always)]
    fn new() -> Self {
        Self { max: Lanes::splat(T::neg_infinity()), position: Lanes::default(), sum: Lanes::default() }
    }

    #[inline(always)]
    fn take(&mut self, value: Lanes<T>, position: T, addend: Lanes<T>) {
        self.position = value.pick(T::gt, self.max, Lanes::splat(position), self.position);
        self.max = value.pick(T::gt, self.max, value, self.max);
        self.sum += addend;
    }
}

/// Stores a block's pooled lines in a `[N, 2, C, len]` plane.
fn store_lines<T: Float>(
    (pooled, positions): &(Parts<T>, Parts<u32>),
    (x, n, block): (Shape, usize, usize),
    lines: &[Pooled<T>],
    position: impl Fn(&Pooled<T>, usize) -> u32,
) {
    let (len, inverse_count) = (lines.len(), T::of(lines.len()) / T::of(x.area()));
    let span = |plane: usize| (plane * x.c + block * LANES) * len..(plane * x.c + x.c.min((block + 1) * LANES)) * len;
    let (max, mean) = (pooled.take(span(2 * n)), pooled.take(span(2 * n + 1)));
    for (lane, positions) in positions.take(span(n)).chunks_mut(len).enumerate() {
        let (max, mean) = (&mut max[lane * len..], &mut mean[lane * len..]);
        for (i, (line, at)) in lines.iter().zip(positions).enumerate() {
            (max[i], mean[i], *at) = (line.max[lane], line.sum[lane] * inverse_count, position(line, lane));
        }
    }
}

pub fn pool<T: Float>(call: &Pool, memory: &mut Memory<T>) {
    let (shape @ Shape { c, h, w, .. }, &Pool { pooled, positions, .. }) = (call.x.shape, call);
    let (inputs, [channels, rows, columns, in_channels, in_rows, in_columns]) = memory.split([
        pooled.channels,
        pooled.rows,
        pooled.columns,
        positions.channels,
        positions.rows,
        positions.columns,
    ]);
    let [of_channels, of_rows, of_columns] = [(channels, in_channels, 1), (rows, in_rows, h), (columns, in_columns, w)]
        .map(|(pooled, positions, len)| (pooled.parts(c * len, LANES * len), positions.parts(c * len, LANES * len)));
    let index = |line: &Pooled<T>, lane: usize| line.position[lane].as_() as u32;
    tasks(shape.n * shape.blocks(), shape.area(), |task| {
        let (n, block) = (task / shape.blocks(), task % shape.blocks());
        let (mut rows, mut columns, mut whole) = (vec![Pooled::new(); h], vec![Pooled::new(); w], Pooled::new());
        vectorized!({
            for (y, line) in inputs.plane(call.x, n, block).chunks(w).enumerate() {
                let (mut row, mut x, down) = (Pooled::new(), T::zero(), T::of(y));
                for (&value, column) in line.iter().zip(&mut columns) {
                    row.take(value, x, value);
                    column.take(value, down, value);
                    x += T::one();
                }
                whole.take(row.max, down, row.sum);
                rows[y] = row;
            }
        });
        let at = (shape, n, block);
        store_lines(&of_rows, at, &rows, index);
        store_lines(&of_columns, at, &columns, index);
        store_lines(&of_channels, at, &[whole], |whole, lane| {
            let y = index(whole, lane);
            y * w as u32 + index(&rows[y as usize], lane)
        });
    });
    across_channels(call, memory);
}

/// Pools each lane across the blocks first, and only then across the lanes, which is the slow direction.
fn across_channels<T: Float>(call: &Pool, memory: &mut Memory<T>) {
    const RUN: usize = 128;
    let (shape, runs) = (call.x.shape, call.x.shape.area().div_ceil(RUN));
    let (inputs, [pooled, positions]) = memory.split([call.pooled.pixels, call.positions.pixels]);
    let (pooled, positions) = (pooled.parts::<T>(shape.area(), RUN), positions.parts::<u32>(shape.area(), RUN));
    tasks(shape.n * runs, (RUN * shape.blocks()).min(TASK_PIXELS), |task| {
        let (n, pixels) = (task / runs, task % runs * RUN..shape.area().min((task % runs + 1) * RUN));
        let span = |plane: usize| plane * shape.area() + pixels.start..plane * shape.area() + pixels.end;
        let (max, mean) = (pooled.take(span(2 * n)), pooled.take(span(2 * n + 1)));
        let positions = positions.take(span(n));
        vectorized!({
            let mut pooled = [Pooled::new(); RUN];
            for block in 0..shape.blocks() {
                let padding =
                    Lanes::from_fn(|lane| if block * LANES + lane < shape.c { T::zero() } else { T::neg_infinity() });
                for (pooled, &value) in pooled.iter_mut().zip(&inputs.plane(call.x, n, block)[pixels.clone()]) {
                    pooled.take(value + padding, T::of(block * LANES), value);
                }
            }
            let (lanes, last) = (Lanes::from_fn(T::of), Lanes::splat(T::of(shape.c - 1)));
            for (i, pooled) in pooled[..pixels.len()].iter().enumerate() {
                let best = pooled.max.reduce(|a, b| select_unpredictable(b > a, b, a));
                let holders = pooled.max.pick(T::eq, Lanes::splat(best), pooled.position + lanes, last);
                positions[i] = holders.reduce(|a, b| select_unpredictable(b < a, b, a)).as_() as u32;
                (max[i], mean[i]) = (best, pooled.sum.sum() / T::of(shape.c));
            }
        });
    });
}

/// Adds the gradients of the means to all pixels of `out`, and those of the maxima where they were.
#[inline(always)]
pub fn unpool<T: Float>(inputs: &Inputs<T>, from: &Unpooling, shape: Shape, at: &Rows, out: &mut [Lanes<T>]) {
    let (Shape { c, h, w, .. }, n, top) = (shape, at.n, at.rows.start);
    let channels = || (at.block * LANES..c).take(LANES).enumerate();
    // Of the `[N, 2, C, len]` gradients: the part of the mean that each pooled pixel gets.
    let mean = |view: Option<View>, len: usize, i: usize| {
        let Some(values) = view.map(|view| &inputs.dense(view)[(2 * n + 1) * c * len + i..]) else {
            return Lanes::default();
        };
        Lanes::of_block(at.block, c, |channel| values[channel * len]) * (T::of(len) / T::of(h * w))
    };
    let gradients = from.gradients;
    let whole = mean(gradients.channels, 1, 0);
    let columns: Vec<_> = (0..w).map(|x| whole + mean(gradients.columns, w, x)).collect();
    for (y, line) in at.rows.clone().zip(out.chunks_mut(w)) {
        let row = mean(gradients.rows, h, y);
        line.iter_mut().zip(&columns).for_each(|(out, &column)| *out += row + column);
    }
    let mut maxima = |gradient: Option<View>, positions: View, len: usize, pixel: &dyn Fn(usize, usize) -> usize| {
        let Some(gradient) = gradient else { return };
        for (lane, channel) in channels() {
            let positions = &inputs.values::<u32>(positions)[(n * c + channel) * len..][..len];
            for (i, (&position, &value)) in
                positions.iter().zip(&inputs.dense(gradient)[(2 * n * c + channel) * len..]).enumerate()
            {
                if let Some(out) = out.get_mut(pixel(i, position as usize).wrapping_sub(top * w)) {
                    out[lane] += value;
                }
            }
        }
    };
    maxima(gradients.channels, from.positions.channels, 1, &|_, pixel| pixel);
    maxima(gradients.rows, from.positions.rows, h, &|y, x| y * w + x);
    maxima(gradients.columns, from.positions.columns, w, &|x, y| y * w + x);
    if let Some(gradient) = gradients.pixels {
        let (max, mean) = inputs.dense(gradient)[2 * n * h * w + top * w..].split_at(h * w);
        let positions = &inputs.values::<u32>(from.positions.pixels)[(n * h + top) * w..];
        let (fraction, first) = (Lanes::of_block(at.block, c, |_| T::of(c).recip()), (at.block * LANES) as u32);
        for (((out, &max), &mean), &position) in out.iter_mut().zip(max).zip(mean).zip(positions) {
            *out += fraction * mean
                + Lanes::from_fn(|lane| select_unpredictable(position == first + lane as u32, max, T::zero()));
        }
    }
}
