use super::TYPICAL_SMS;
use crate::backend::call::Matmul;
use crate::backend::cuda::launcher::{Args, Launcher};
use crate::backend::{Activation, Matrix, View};

const THREADS: usize = 1024;
/// A block for each of more samples than this would mostly idle.
const MOST_SAMPLES: usize = 64;
/// Values of one sample that its block gets through in about the time of a launch.
const MOST_VALUES: usize = 4 * THREADS;
/// The same for the weights of a product. More are shared out among blocks, and that product joins no chain.
const MOST_WEIGHTS: usize = 32 * THREADS;
const WEIGHTS_OF_A_SHARE: usize = 8 * THREADS;
const MOST_WAYS: usize = 128;

/// `Kind` in `cuda/per_sample.cu`.
#[derive(Clone, Copy)]
pub enum Kind {
    Product = 1,
    Pointwise,
    Remix,
    Softmax,
}

/// Whether a pointwise step over this tensor is small enough to be a stage.
pub fn takes(x: View) -> bool {
    x.shape.n <= MOST_SAMPLES && x.sample_len() <= MOST_VALUES
}

pub fn stage<'l, 'a>(launcher: &'l mut Launcher<'a>, kind: Kind, samples: usize) -> Args<'l, 'a> {
    shared_stage(launcher, kind, [samples, 1])
}

fn shared_stage<'l, 'a>(launcher: &'l mut Launcher<'a>, kind: Kind, [samples, shares]: [usize; 2]) -> Args<'l, 'a> {
    launcher.stage("per_sample", [samples, shares, 1]).block(THREADS, 0).ints([kind as i32]).align(8)
}

pub fn pointwise(x: View, [dy, share]: [Option<View>; 2], out: View, activation: Activation, launcher: &mut Launcher) {
    let args = stage(launcher, Kind::Pointwise, x.shape.n).by_sample(|args| args.pointers([Some(x), dy]));
    args.pointer(share).by_sample(|args| args.outputs([out])).ints([x.sample_len(), activation as usize]).launch();
}

/// `Product` in `cuda/per_sample.cu`.
struct Product {
    x: Option<Matrix>,
    weights: View,
    bias: Option<View>,
    slope_at: Option<Matrix>,
    out: View,
    /// Samples, and the rows of each.
    rows: [usize; 2],
    depth: usize,
    columns: usize,
    /// Of the weights, from one sample, column and k to the next.
    strides: [usize; 3],
    out_stride: usize,
    factor: f64,
}

impl Product {
    fn launch(self, launcher: &mut Launcher) {
        let Self { x, weights, bias, slope_at, out, rows: [samples, rows], depth, columns, strides, .. } = self;
        let wanted = if depth * columns <= MOST_WEIGHTS { 1 } else { (depth * columns).div_ceil(WEIGHTS_OF_A_SHARE) };
        let shares = wanted.min(TYPICAL_SMS / samples).clamp(1, columns);
        // Threads that read along k need a few neighbours to use whole sectors.
        let least_ways = if strides[2] == 1 { 4 } else { 1 };
        let ways = (THREADS / columns.div_ceil(shares).next_power_of_two()).clamp(least_ways, MOST_WAYS);
        let [x_view, slope_view] = [x, slope_at].map(|matrix| matrix.map(|matrix| matrix.view));
        shared_stage(launcher, Kind::Product, [samples, shares])
            .by_sample(|args| args.pointer(x_view))
            .pointers([Some(weights), bias])
            .by_sample(|args| args.pointer(slope_view).outputs([out]))
            .ints([rows, depth, columns].into_iter().chain(strides))
            .ints([self.out_stride, ways.min(depth.next_power_of_two())])
            .floats([self.factor])
            .ints([x, slope_at].map(|matrix| matrix.map_or(Activation::Identity, |matrix| matrix.activation) as i32))
            .launch();
    }
}

/// Launches a product whose left factor has a row or two for each sample. Returns false for any other.
pub fn matmul(call: &Matmul, launcher: &mut Launcher) -> bool {
    let (Matmul { a, b, bias, slope_at, out, row_sums }, samples) = (call.clone(), call.a.view.shape.n);
    let ([depth, columns], [depth_stride, column_stride], rows) = (b.size(), b.strides(), a.size()[0] / samples);
    let is_plain = !a.transposed && b.activation == Activation::Identity && row_sums.is_none();
    let suits = is_plain && samples <= MOST_SAMPLES && rows <= 2;
    if suits {
        let (strides, out_stride) = ([0, column_stride, depth_stride], rows * columns);
        Product {
            x: Some(a),
            weights: b.view,
            bias,
            slope_at,
            out,
            rows: [samples, rows],
            depth,
            columns,
            strides,
            out_stride,
            factor: 1.0,
        }
        .launch(launcher);
    }
    suits
}

/// `factor` times the sums of `count` neighbouring `parts`, whose `strides` lead to the next sample and channel.
pub fn sum(parts: View, strides: [usize; 2], count: usize, factor: f64, out: View, launcher: &mut Launcher) {
    let (x, bias, slope_at) = Default::default();
    let (rows, columns, strides) = ([out.shape.n, 1], out.sample_len(), [strides[0], strides[1], 1]);
    Product {
        x,
        weights: parts,
        bias,
        slope_at,
        out,
        rows,
        depth: count,
        columns,
        strides,
        out_stride: out.stride,
        factor,
    }
    .launch(launcher);
}
