//! Sums, products and gradients of gated feature maps. A gate is never stored at full size.

use super::lanes::{Float, Lanes, Totals};
use super::memory::{Memory, Rows, over_rows, tasks};
use super::pool::unpool;
use crate::backend::call::{Combine, Dot, GateGradient};
use crate::backend::{LANES, Shape, Term, View};

/// Calls `each(y, x, value)` with a term's values over some rows.
#[inline(always)]
fn evaluate<T: Float>(memory: &Memory<T>, term: &Term, at: &Rows, mut each: impl FnMut(usize, usize, Lanes<T>)) {
    let (Shape { c, h, w, .. }, n) = (term.map.shape, at.n);
    let vector = |view: Option<View>| view.map(|view| memory.block_of(view, c, n, at.block));
    let scale = vector(term.scale).unwrap_or(Lanes::splat(T::one()));
    let shift = vector(term.mean_gradient).unwrap_or_default() * T::of(h * w).recip();
    let lines = at.rows.clone().zip(memory.rows(term.map, at).chunks(w));
    let Some(gate) = term.gate else {
        for (y, line) in lines {
            for (x, &value) in line.iter().enumerate() {
                each(y, x, value * scale + shift);
            }
        }
        return;
    };
    let along = |view: Option<View>, len: usize, i: usize| {
        let values = view.map(|view| &memory.dense(view)[n * c * len + i..]);
        values.map_or(Lanes::default(), |values| Lanes::of_block(at.block, c, |channel| values[channel * len]))
    };
    let columns: Vec<_> = (0..w).map(|x| along(gate.columns, w, x)).collect();
    let no_pixels = vec![T::zero(); if gate.pixels.is_some() { 0 } else { w }];
    for (y, line) in lines {
        let row = vector(gate.channels).unwrap_or_default() + along(gate.rows, h, y);
        let pixels = gate.pixels.map_or(&no_pixels[..], |view| &memory.dense(view)[(n * h + y) * w..]);
        for (x, ((&value, &column), &pixel)) in line.iter().zip(&columns).zip(pixels).enumerate() {
            each(y, x, (value * scale + shift) * (row + column + pixel));
        }
    }
}

pub fn combine<T: Float>(call: &Combine, memory: &Memory<T>) {
    let shape = call.out.shape;
    memory.fill(call.out, |at, out| {
        out.fill(Lanes::default());
        vectorized!({
            for term in &call.terms {
                evaluate(
                    memory,
                    term,
                    at,
                    #[inline(always)]
                    |y, x, value| out[(y - at.rows.start) * shape.w + x] += value,
                );
            }
            if let Some(unpooling) = &call.unpooling {
                unpool(memory, unpooling, shape, at, out);
            }
        });
    });
}

pub fn dot<T: Float>(call: &Dot, memory: &Memory<T>) {
    let shape = call.term.map.shape;
    let parts = over_rows(shape, |at| {
        let (other, mut sum) = (call.other.map(|other| memory.plane(other, at.n, at.block)), Lanes::<T>::default());
        vectorized!(evaluate(
            memory,
            &call.term,
            at,
            #[inline(always)]
            |y, x, value| match other {
                Some(other) => sum += value * other[y * shape.w + x],
                None => sum += value,
            }
        ));
        Totals([Lanes::from_fn(|lane| sum.0[lane].as_())])
    });
    let out = memory.dense_mut(call.out);
    for (plane, parts) in parts.chunks(parts.len() / (shape.n * shape.blocks())).enumerate() {
        let [total] = parts.iter().copied().sum::<Totals<1>>().0;
        let sample = &mut out[plane % shape.n * shape.c..][..shape.c];
        Lanes::from_fn(|lane| T::from_f64(total.0[lane] * call.factor)).store(&mut sample[plane / shape.n * LANES..]);
    }
}

pub fn gradient<T: Float>(call: &GateGradient, memory: &Memory<T>) {
    let shape @ Shape { c, h, w, .. } = call.x.shape;
    tasks(shape.n, shape.blocks() * shape.area(), |n| {
        let pixels = memory.part_mut(call.out.pixels, n * h * w..(n + 1) * h * w);
        pixels.fill(T::zero());
        for block in 0..shape.blocks() {
            let (mut rows, mut columns) = (vec![Lanes::<T>::default(); h], vec![Lanes::<T>::default(); w]);
            let input = memory.plane(call.x, n, block);
            vectorized!(evaluate(
                memory,
                &call.dy,
                &Rows { n, block, rows: 0..h },
                #[inline(always)]
                |y, x, dy| {
                    let product = dy * input[y * w + x];
                    rows[y] += product;
                    columns[x] += product;
                    pixels[y * w + x] += product.sum();
                }
            ));
            let whole = [rows.iter().fold(Lanes::default(), |sum, &row| sum + row)];
            for (view, lines) in [(call.out.channels, &whole[..]), (call.out.rows, &rows), (call.out.columns, &columns)]
            {
                for (lane, channel) in (n * c + block * LANES..(n + 1) * c).take(LANES).enumerate() {
                    let out = memory.part_mut(view, channel * lines.len()..(channel + 1) * lines.len());
                    out.iter_mut().zip(lines).for_each(|(out, line)| *out = line.0[lane]);
                }
            }
        }
    });
}
