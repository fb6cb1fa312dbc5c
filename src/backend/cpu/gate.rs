//! Sums, products and gradients of gated feature maps. A gate is never stored at full size.

use super::lanes::{Float, Lanes, Totals};
use super::memory::{Inputs, Memory, Rows, over_rows, tasks};
use super::pool::unpool;
use crate::backend::call::{Combine, Dot, GateGradient};
use crate::backend::{LANES, Prologue, Shape, View};

/// Calls `each(y, values)` with a prologue's values along each of some rows.
#[inline(always)]
fn evaluate<T: Float>(inputs: &Inputs<T>, term: &Prologue, at: &Rows, mut each: impl FnMut(usize, &[Lanes<T>])) {
    let (Shape { c, h, w, .. }, n) = (term.map.shape, at.n);
    let vector = |view: Option<View>| view.map_or(Lanes::default(), |view| inputs.block_of(view, c, n, at.block));
    let along = |view: Option<View>, len: usize, i: usize| {
        let values = view.map(|view| &inputs.dense(view)[n * c * len + i..]);
        values.map_or(Lanes::default(), |values| Lanes::of_block(at.block, c, |channel| values[channel * len]))
    };
    let (one, is_plain, gate) = (Lanes::splat(T::one()), term.is_plain(), term.gate.unwrap_or_default());
    let scale = if term.scale.is_some() { vector(term.scale) } else { one };
    let shift = vector(term.mean_gradient) * T::of(h * w).recip();
    let channels = if term.gate.is_some() { vector(gate.channels) } else { one };
    let len = if is_plain { 0 } else { w };
    let (columns, no_pixels): (Vec<_>, _) =
        ((0..len).map(|x| along(gate.columns, w, x)).collect(), vec![T::zero(); len]);
    let mut values = columns.clone();
    for (y, mut line) in at.rows.clone().zip(inputs.rows(term.map, at).chunks(w)) {
        if !is_plain {
            let row = channels + along(gate.rows, h, y);
            let pixels = gate.pixels.map_or(&no_pixels[..], |view| &inputs.dense(view)[(n * h + y) * w..]);
            for (((out, &value), &column), &pixel) in values.iter_mut().zip(line).zip(&columns).zip(pixels) {
                *out = (value * scale + shift) * (row + column + pixel);
            }
            line = &values;
        }
        each(y, line);
    }
}

pub fn combine<T: Float>(call: &Combine, memory: &mut Memory<T>) {
    let shape = call.out.shape;
    memory.fill(call.out, |inputs, at, out| {
        if call.terms.is_empty() {
            out.fill(Lanes::default());
        }
        vectorized!({
            for (index, term) in call.terms.iter().enumerate() {
                evaluate(
                    inputs,
                    term,
                    at,
                    #[inline(always)]
                    |y, values| {
                        for (out, &value) in out[(y - at.rows.start) * shape.w..].iter_mut().zip(values) {
                            *out = if index == 0 { value } else { *out + value };
                        }
                    },
                );
            }
            if let Some(unpooling) = &call.unpooling {
                unpool(inputs, unpooling, shape, at, out);
            }
        });
    });
}

pub fn dot<T: Float>(call: &Dot, memory: &mut Memory<T>) {
    let (shape, inputs) = (call.x.map.shape, &memory.inputs());
    let parts = over_rows(shape, |at| {
        let (other, mut totals) = (call.other.map(|other| inputs.plane(other, at.n, at.block)), Totals::default());
        vectorized!(evaluate(
            inputs,
            &call.x,
            at,
            #[inline(always)]
            |y, values| {
                let mut sum = Lanes::default();
                for (x, &value) in values.iter().enumerate() {
                    sum += if let Some(other) = other { value * other[y * shape.w + x] } else { value };
                }
                totals.add([sum]);
            }
        ));
        totals
    });
    let totals: Vec<Totals<1>> =
        parts.chunks(parts.len() / (shape.n * shape.blocks())).map(|parts| parts.iter().copied().sum()).collect();
    memory.store(call.out, |_, index| {
        let (n, channel) = (index / shape.c, index % shape.c);
        T::from_f64(totals[channel / LANES * shape.n + n].0[0][channel % LANES] * call.factor)
    });
}

pub fn gradient<T: Float>(call: &GateGradient, memory: &mut Memory<T>) {
    let shape @ Shape { c, h, w, .. } = call.x.shape;
    let (inputs, [channels, rows, columns, pixels]) = memory.split(call.out.into_array());
    let (inputs, pixels) = (&inputs, pixels.chunks::<T>(h * w));
    let planes = [(channels, 1), (rows, h), (columns, w)].map(|(out, len)| out.parts::<T>(c * len, LANES * len));
    tasks(shape.n, shape.blocks() * shape.area(), |n| {
        let pixels = pixels.take(n * h * w..(n + 1) * h * w);
        pixels.fill(T::zero());
        for block in 0..shape.blocks() {
            let (mut rows, mut columns) = (vec![Lanes::<T>::default(); h], vec![Lanes::<T>::default(); w]);
            let input = inputs.plane(call.x, n, block);
            vectorized!(evaluate(
                inputs,
                &call.dy,
                &Rows { n, block, rows: 0..h },
                #[inline(always)]
                |y, dy| {
                    let mut row = Lanes::default();
                    for (((&dy, &x), column), pixel) in
                        dy.iter().zip(&input[y * w..]).zip(&mut columns).zip(&mut pixels[y * w..])
                    {
                        let product = dy * x;
                        row += product;
                        *column += product;
                        *pixel += product.sum();
                    }
                    rows[y] = row;
                }
            ));
            let whole = [rows.iter().fold(Lanes::default(), |sum, &row| sum + row)];
            for (plane, lines) in planes.iter().zip([&whole[..], &rows, &columns]) {
                let [start, end] =
                    [block * LANES, c.min((block + 1) * LANES)].map(|channel| (n * c + channel) * lines.len());
                for (lane, out) in plane.take(start..end).chunks_mut(lines.len()).enumerate() {
                    out.iter_mut().zip(lines).for_each(|(out, line)| *out = line[lane]);
                }
            }
        }
    });
}
