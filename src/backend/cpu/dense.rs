//! Small dense tensors: matrix products, gates, channel mixes and softmax.

use std::borrow::Cow;

use super::lanes::{Float, Lanes};
use super::memory::{Inputs, Memory, tasks};
use crate::backend::call::{ChannelMix, Matmul, Softmax, SoftmaxGradient};
use crate::backend::{Activation, Gating, LANES, Matrix, Shape, View};

fn activated<'a, T: Float>(inputs: &'a Inputs<T>, matrix: Matrix) -> Cow<'a, [T]> {
    let mut values = Cow::from(inputs.dense(matrix.view));
    if matrix.activation != Activation::Identity {
        values
            .to_mut()
            .chunks_mut(LANES)
            .for_each(|chunk| Lanes::load(chunk).activated(matrix.activation).store(chunk));
    }
    values
}

pub fn matmul<T: Float>(call: &Matmul, memory: &mut Memory<T>) {
    const ROWS_PER_TASK: usize = 256;
    let ([rows, depth], [b_depth, columns]) = (call.a.size(), call.b.size());
    assert_eq!(depth, b_depth);
    let (inputs, [out, row_sums]) = memory.split([Some(call.out), call.row_sums]);
    let (a, b, out) =
        (activated(&inputs, call.a), activated(&inputs, call.b), out.chunks::<T>(ROWS_PER_TASK * columns));
    let ([a_row, a_column], [b_row, b_column]) = (call.a.strides(), call.b.strides());
    tasks(rows.div_ceil(ROWS_PER_TASK), ROWS_PER_TASK * columns * depth / 256, |task| {
        let (first, count) = (task * ROWS_PER_TASK, ROWS_PER_TASK.min(rows - task * ROWS_PER_TASK));
        let out = out.take(first * columns..(first + count) * columns);
        // SAFETY: each matrix fills its slice, with these sizes and strides.
        unsafe {
            #[rustfmt::skip]
            gemm::gemm(
                count, columns, depth,
                out.as_mut_ptr(), 1, columns as isize, false,
                a[first * a_row..].as_ptr(), a_column as isize, a_row as isize,
                b.as_ptr(), b_column as isize, b_row as isize,
                T::zero(), T::one(), false, false, false, gemm::Parallelism::None,
            );
        }

        if let Some(bias) = call.bias {
            out.iter_mut().zip(inputs.dense(bias).iter().cycle()).for_each(|(out, &bias)| *out += bias);
        }
        if let Some(at) = call.slope_at {
            for (out, x) in out.chunks_mut(LANES).zip(inputs.dense(at.view)[first * columns..].chunks(LANES)) {
                (Lanes::load(out) * Lanes::load(x).slope(at.activation)).store(out);
            }
        }
    });
    for (row, sum) in row_sums.whole::<T>().iter_mut().enumerate() {
        *sum = (0..depth).map(|k| a[row * a_row + k * a_column]).sum();
    }
    finish_gating(call.out, call.gating, memory);
}

/// For a call that has written its `scores`.
pub fn finish_gating<T: Float>(scores: View, gating: Option<Gating>, memory: &mut Memory<T>) {
    let Some(Gating { out, factor }) = gating else { return };
    memory.fill_values(out, |inputs, range, out| {
        let scores = &inputs.dense(scores)[range];
        vectorized!({
            for (out, scores) in out.chunks_mut(LANES).zip(scores.chunks(LANES)) {
                (Lanes::load(scores).sigmoid() * T::from_f64(factor)).store(out);
            }
        });
    });
}

pub fn channel_mix<T: Float>(call: &ChannelMix, memory: &mut Memory<T>) {
    let (inputs, [out]) = memory.split([call.out]);
    let (shape, out) = (call.out.shape, out.whole::<T>());
    match call.addend {
        Some(addend) => {
            out.iter_mut().zip(inputs.dense(addend)).for_each(|(out, &a)| *out = a + T::from_f64(call.constant))
        }
        None => out.fill(T::from_f64(call.constant)),
    }
    let Some(x) = call.x else { return };
    for (index, out) in out.chunks_mut(shape.area()).enumerate() {
        let sample = inputs.dense(x)[index / shape.c * x.sample_len()..][..x.sample_len()].chunks(shape.area());
        for (plane, weight) in sample.zip(call.weights[index % shape.c].map(T::from_f64)) {
            out.iter_mut().zip(plane).for_each(|(out, &x)| *out += weight * x);
        }
    }
}

/// The indices of the channels of each sample and pixel.
fn channel_runs(shape: Shape) -> impl Iterator<Item = impl Iterator<Item = usize> + Clone> {
    let area = shape.area();
    (0..shape.n * area).map(move |run| (0..shape.c).map(move |c| (run / area * shape.c + c) * area + run % area))
}

pub fn softmax<T: Float>(call: &Softmax, memory: &mut Memory<T>) {
    let (inputs, [out]) = memory.split([call.out]);
    let (x, out) = (inputs.dense(call.x), out.whole::<T>());
    for run in channel_runs(call.x.shape) {
        let max = run.clone().map(|i| x[i]).fold(T::neg_infinity(), T::max);
        run.clone().for_each(|i| out[i] = (x[i] - max).exp());
        let total: T = run.clone().map(|i| out[i]).sum();
        run.for_each(|i| out[i] /= total);
    }
}

pub fn softmax_gradient<T: Float>(call: &SoftmaxGradient, memory: &mut Memory<T>) {
    let (inputs, [out]) = memory.split([call.out]);
    let (y, dy, out) = (inputs.dense(call.y), inputs.dense(call.dy), out.whole::<T>());
    for run in channel_runs(call.y.shape) {
        let expected: T = run.clone().map(|i| y[i] * dy[i]).sum();
        run.for_each(|i| out[i] = y[i] * (dy[i] - expected));
    }
}
