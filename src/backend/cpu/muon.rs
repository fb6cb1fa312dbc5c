//! Muon's steps before and after its matrix products.

use super::lanes::{Float, Lanes};
use super::memory::{Memory, Rows, tasks};
use crate::backend::call::{MUON_EPSILON, MUON_MOMENTUM, Momentum, MuonUpdate, Polynomial};
use crate::backend::{LANES, Shape};

/// The steps through a matrix for one channel and for one pixel of the feature map that holds it.
fn strides(map: Shape, transposed: bool) -> [usize; 2] {
    if transposed { [1, map.c] } else { [map.area(), 1] }
}

pub fn momentum<T: Float>(call: &Momentum, memory: &mut Memory<T>) {
    let (shape, len, decay) = (call.out.shape, call.velocity.sample_len(), T::from_f64(MUON_MOMENTUM));
    let (inputs, [velocity, out]) = memory.split([call.velocity, call.out]);
    let (velocity, out) = (velocity.chunks::<T>(len), out.chunks::<Lanes<T>>(shape.area()));
    let ([channel_step, pixel_step], finite) =
        (strides(shape, call.transposed), inputs.dense(call.finite)[0] != T::zero());
    tasks(shape.n, len / LANES, |n| {
        let (gradients, velocity) =
            (&inputs.dense(call.gradients)[n * len..][..len], velocity.take(n * len..(n + 1) * len));
        let nesterov =
            |gradient: T, velocity: T| if finite { gradient + decay * (velocity - gradient) } else { T::zero() };
        vectorized!({
            let mut squares = Lanes::<f64>::default();
            for (gradients, velocity) in gradients.chunks(LANES).zip(velocity.chunks_mut(LANES)).filter(|_| finite) {
                let (gradient, earlier) = (Lanes::load(gradients), Lanes::load(velocity));
                let moved = earlier + (gradient - earlier) * (T::one() - decay);
                moved.store(velocity);
                squares += Lanes::from_fn(|lane| nesterov(gradient[lane], moved[lane]).as_().powi(2));
            }
            let scale = T::from_f64((squares.sum().sqrt() + MUON_EPSILON).recip());
            for block in 0..shape.blocks() {
                for (pixel, out) in out.take(Rows { n, block, rows: 0..shape.h }.span(shape)).iter_mut().enumerate() {
                    let at = |channel: usize| channel * channel_step + pixel * pixel_step;
                    *out = Lanes::of_block(block, shape.c, |channel| {
                        nesterov(gradients[at(channel)], velocity[at(channel)])
                    }) * scale;
                }
            }
        });
    });
}

pub fn polynomial<T: Float>(call: &Polynomial, memory: &mut Memory<T>) {
    let (side, [constant, linear, quadratic]) = (call.out.shape.w, call.coefficients.map(T::from_f64));
    memory.fill_values(call.out, |inputs, range, out| {
        let terms = inputs.dense(call.x)[range.clone()].iter().zip(&inputs.dense(call.squared)[range.clone()]);

        out.iter_mut().zip(terms).for_each(|(out, (&x, &squared))| *out = linear * x + quadratic * squared);
        let diagonal = (range.start / side..range.end.div_ceil(side)).map(|row| row * side + row % side);
        diagonal.filter(|index| range.contains(index)).for_each(|index| out[index - range.start] += constant);
    });
}

pub fn update<T: Float>(call: &MuonUpdate, memory: &mut Memory<T>) {
    let (inputs, [weights]) = memory.split([call.weights]);
    if inputs.dense(call.finite)[0] == T::zero() {
        return;
    }
    let (shape, len, rate) =
        (call.x.shape, call.weights.sample_len(), inputs.dense(call.rate)[0] * T::from_f64(call.scale));
    let ([channel_step, pixel_step], weights) = (strides(shape, call.transposed), weights.chunks::<T>(len));
    tasks(shape.n, len / LANES, |n| {
        let weights = weights.take(n * len..(n + 1) * len);
        for channel in 0..shape.c {
            let row = weights[channel * channel_step..].iter_mut().step_by(pixel_step);
            row.zip(inputs.plane(call.x, n, channel / LANES))
                .for_each(|(weight, x)| *weight -= rate * x[channel % LANES]);
        }
    });
}
